"""What can be validated: a folder on the CPU, a folder that TensorRT-LLM runs, or a server."""
