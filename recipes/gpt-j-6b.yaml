format: 1
model_dir: EleutherAI/gpt-j-6b
output_dir: ../out/gpt-j-6b
convert:
  dtype: float16
build:
  max_seq_len: 2048
