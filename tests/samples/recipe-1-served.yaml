format: 1
model_dir: base
serve_adapters: [alice]
output_dir: out/served
convert:
  quantize: int4
  group_size: 64
  kv_cache_dtype: fp8
  calibration:
export_lora:
  triton: true
build:
  optional: true
