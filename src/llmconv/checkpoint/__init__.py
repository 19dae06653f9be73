"""TensorRT-LLM checkpoints as TensorRT-LLM reads them. Nothing here is shared with `convert`."""
