"""From a checkpoint to an engine: the checks, and the call to trtllm-build."""
