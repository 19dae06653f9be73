format: 1
model_dir: base
revision:
adapter_dir: lora
adapter_revision:
output_dir: out/tuned
merge:
  dtype: bfloat16
convert:
  dtype: auto
  tp_size: 1
  pp_size: 1
  use_parallel_embedding: false
  embedding_sharding_dim: 0
validate:
  prompts:
  report: [out/checkpoint.html]
  device: cpu
  max_kl:
build:
  optional: true
  max_batch_size: 8
  gather_context_logits: false
  extra_args: [--workers, 1]
  timeout:
validate_engine:
  timeout: 1800
