"""Turn float matrices into quantized values and scales, regardless of ranks and files."""
