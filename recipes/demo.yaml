# `make demo` trains this adapter, then runs this recipe.
format: 1
model_dir: HuggingFaceTB/SmolLM2-135M-Instruct
adapter_dir: ../out/demo/adapter
output_dir: ../out/demo
validate:
  report: ../out/demo/checkpoint.html
build:
  optional: true
  max_seq_len: 2048
  gather_context_logits: true
validate_engine:
  report: ../out/demo/engine.html
