# For two GPUs of 48 GB or more. Each holds 64 of the 128 experts, whole.
format: 1
model_dir: Qwen/Qwen3-30B-A3B
output_dir: ../out/qwen3-30b-a3b
convert:
  tp_size: 2
  moe_ep_size: 2
build:
  max_seq_len: 8192
  extra_args: [--workers, 2]
