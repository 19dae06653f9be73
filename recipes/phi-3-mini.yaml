# Its sliding window of 2047 tokens travels with the checkpoint, into the serve command.
format: 1
model_dir: microsoft/Phi-3-mini-4k-instruct
output_dir: ../out/phi-3-mini
build:
  max_seq_len: 4096
