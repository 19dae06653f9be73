# A QLoRA adapter goes into the original bfloat16 weights, not the 4-bit model it was trained on.
format: 1
model_dir: tiiuae/falcon-7b-instruct
adapter_dir: ./adapter  # yours: edit this, or pass --set adapter_dir=PATH
output_dir: ../out/falcon-7b-qlora
merge:
  dtype: bfloat16
convert:
  pp_size: 1  # its 71 heads rule out tensor parallelism; raise this for more GPUs
validate:
  report: ../out/falcon-7b-qlora/checkpoint.html
build:
  max_batch_size: 8
  max_seq_len: 2048
