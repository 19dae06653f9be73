"""From float matrices to quantized values and scales. It knows nothing of ranks or files."""
