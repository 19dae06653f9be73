"""What llmconv knows of TensorRT-LLM: its formats, model classes, logs and installation."""
