"""The containers in which a Hugging Face folder holds quantized weights."""
