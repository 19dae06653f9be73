# GPT-Neo becomes TensorRT-LLM's GPT class. Every other layer sees only 256 tokens, which is a
# run-time setting: serve it with the command that the run prints.
format: 1
model_dir: EleutherAI/gpt-neo-1.3B
output_dir: ../out/gpt-neo
convert:
  dtype: float16
build:
  max_seq_len: 2048
