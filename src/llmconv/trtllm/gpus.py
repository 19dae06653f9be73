"""The GPUs that llmconv knows by name, and the quantization that each generation can run."""

from dataclasses import dataclass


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


def can_run(sm: int, quant_algo: str | None, kv_cache_quant_algo: str | None = None) -> bool:
    is_blackwell_server = 100 <= sm < 120  # it has none of the integer or rowwise kernels
    if sm < 80 or (is_blackwell_server and kv_cache_quant_algo == "INT8"):
        return False
    if quant_algo in (None, "NVFP4"):
        return quant_algo is None or sm >= 100
    if "FP8" in (quant_algo or "") and sm < 89:
        return False
    return quant_algo == "FP8" or not is_blackwell_server
