"""When prompts go through unfused attention, which is large and knows no windows."""

from llmconv.build.flags import Flags
from llmconv.kernels import is_blackwell_server
from llmconv.trtllm.classes import graph_of
from llmconv.trtllm.config import CheckpointConfig

_UNFUSED_HEAD_SIZES = (112, 144, 224)
_FUSED_ON_BLACKWELL_SERVERS = (32, 64, 80, 128, 256)


def why_unfused(config: CheckpointConfig, flags: Flags, sm: int | None = None) -> str | None:
    """None if the fused kernel serves. `sm` is the GPU's compute capability, once it is known."""
    size = graph_of(config).head_size
    if config.dtype == "float32":
        return "there is no fused kernel for float32"
    if "--context_fmha" in flags:  # a release may have more kernels than we know; its log tells
        return "--context_fmha is disabled" if flags["--context_fmha"] == ["disable"] else None
    if size in _UNFUSED_HEAD_SIZES:
        return f"there is no fused kernel for a head size of {size}"
    if sm and is_blackwell_server(sm):
        if config.position_embedding_type.startswith("alibi"):
            return "this GPU has no fused kernel for ALiBi"
        if size not in _FUSED_ON_BLACKWELL_SERVERS:
            return f"this GPU has no fused kernel for a head size of {size}"
    return None
