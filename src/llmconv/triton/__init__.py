"""A model repository that serves an engine in NVIDIA's Triton Inference Server."""
