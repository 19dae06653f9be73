"""Decide whether prompts get unfused attention, which needs much memory and ignores windows."""

from llmconv.build.flags import Flags
from llmconv.kernels import is_blackwell_server
from llmconv.trtllm.classes import graph_of
from llmconv.trtllm.config import CheckpointConfig

_UNFUSED_HEAD_SIZES = (112, 144, 224)
_FUSED_ON_BLACKWELL_SERVERS = (32, 64, 80, 128, 256)


def why_unfused(config: CheckpointConfig, flags: Flags, sm: int | None = None) -> str | None:
    """Return why attention would be unfused, or None. `sm` is the compute capability, if known."""
    size = graph_of(config).head_size
    if config.dtype == "float32":
        return "there is no fused kernel for float32"
    # Trust the flag: a release may have more kernels than we know, and its log reports a fallback.
    if "--context_fmha" in flags:
        return "--context_fmha is disabled" if flags["--context_fmha"] == ["disable"] else None
    if size in _UNFUSED_HEAD_SIZES:
        return f"there is no fused kernel for a head size of {size}"
    if sm and is_blackwell_server(sm):
        if config.position_embedding_type.startswith("alibi"):
            return "this GPU has no fused kernel for ALiBi"
        if size not in _FUSED_ON_BLACKWELL_SERVERS:
            return f"this GPU has no fused kernel for a head size of {size}"
    return None
