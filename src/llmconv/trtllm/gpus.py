"""The GPUs that llmconv knows by name, and the quantization that each generation can run."""

from dataclasses import dataclass

OLDEST_SM = 80  # Ampere


@dataclass(frozen=True)
class GPUKind:
    name: str
    sm: int  # its compute capability, without the dot
    gibibytes: float  # as nvidia-smi reports it


GPU_KINDS = (
    GPUKind("L4", 89, 22.5),
    GPUKind("A10G", 86, 22.5),
    GPUKind("L40S", 89, 45),
    GPUKind("A100", 80, 80),
    GPUKind("H100", 90, 79.6),
    GPUKind("H200", 90, 140.4),
    GPUKind("B200", 100, 179),
)


def is_blackwell_server(sm: int) -> bool:
    """The B200 and its kin, whose kernels are a separate and smaller set."""
    return 100 <= sm < 120


def can_run(sm: int, quant_algo: str | None, kv_cache_quant_algo: str | None = None) -> bool:
    """An algorithm that llmconv does not know is left to trtllm-build."""
    weights = quant_algo or ""
    if "FP4" in weights:
        oldest = 100
    else:
        oldest = 89 if weights.startswith(("FP8", "W4A8_AWQ")) else OLDEST_SM
    integer_or_rowwise = weights.startswith(("W4A16", "W8A", "W4A8_AWQ", "FP8_PER_CHANNEL"))
    lacks_kernels = is_blackwell_server(sm) and (
        integer_or_rowwise or kv_cache_quant_algo == "INT8"
    )
    return sm >= oldest and not lacks_kernels


def scheme_name(quant_algo: str | None, kv_cache_quant_algo: str | None) -> str:
    cache = kv_cache_quant_algo and f"{kv_cache_quant_algo} cache"
    return " + ".join(filter(None, (quant_algo, cache)))
