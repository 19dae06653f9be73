"""From a Hugging Face model to a TensorRT-LLM checkpoint."""
