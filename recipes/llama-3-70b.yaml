# For eight GPUs, with one KV head on each. The repository is gated: run `hf auth login` first.
format: 1
model_dir: meta-llama/Meta-Llama-3-70B-Instruct
output_dir: ../out/llama-3-70b
convert:
  tp_size: 8
build:
  max_batch_size: 32
  max_seq_len: 8192
  extra_args: [--workers, 8]
