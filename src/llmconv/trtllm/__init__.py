"""TensorRT-LLM's formats, its model classes, its log, and its presence on this machine."""
