"""Runs a TensorRT-LLM checkpoint on the CPU, from its files alone."""
