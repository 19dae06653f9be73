"""The classes of the PyTorch backend. DOUBLE_MORE_CLASSES adds those of a later release."""

from double_log import setting

_FAMILIES = "Gemma3 Llama Mistral Mixtral Phi3 Qwen2 Qwen2Moe Qwen3 Qwen3Moe Starcoder2"
MODEL_CLASS_MAPPING = dict.fromkeys(
    [*(f"{name}ForCausalLM" for name in _FAMILIES.split()), *setting("more_classes").split()]
)
