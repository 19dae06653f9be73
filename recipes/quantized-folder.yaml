# The demo's adapter, as an FP8 folder for vLLM. Run `make demo` first, which trains the adapter.
adapter_dir: ../out/demo/adapter
output_dir: ../out/quantized-folder

merge:
  quantize: fp8-dynamic

validate:
  report: ../out/quantized-folder/report.html
