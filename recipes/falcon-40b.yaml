# For two 80 GB GPUs.
format: 1
model_dir: tiiuae/falcon-40b-instruct
output_dir: ../out/falcon-40b
convert:
  tp_size: 2
build:
  max_batch_size: 8
  max_seq_len: 2048
  extra_args: [--workers, 2]
