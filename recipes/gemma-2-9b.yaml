# For one GPU of 40 GB or more, but not a B200, whose kernels lack this model's attention cap.
# The repository is gated: run `hf auth login` first.
format: 1
model_dir: google/gemma-2-9b-it
output_dir: ../out/gemma-2-9b
build:
  max_seq_len: 8192
