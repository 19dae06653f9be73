# For two Hopper GPUs. The repository is gated: run `hf auth login` first.
format: 1
model_dir: meta-llama/Meta-Llama-3-70B-Instruct
output_dir: ../out/llama-3-70b-fp8
convert:
  tp_size: 2
  quantize: fp8
  kv_cache_dtype: fp8
  calibration:  # a file of your own prompts is better than the built-in text
build:
  max_batch_size: 32
  max_seq_len: 8192
