"""Adapters in the form that TensorRT-LLM applies at run time."""
