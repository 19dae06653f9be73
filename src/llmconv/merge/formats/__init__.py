"""The formats in which a Hugging Face folder stores quantized weights."""
