"""The GPUs that llmconv knows by name, and which kernels each generation has."""

from dataclasses import dataclass

from llmconv.errors import MachineError
from llmconv.text import listing
from llmconv.trtllm.config import Quantization
from llmconv.trtllm.quantization import IN_GROUPS

OLDEST_SM = 80  # Ampere
HOPPER_SM = 90
_BLACKWELL_DESKTOP_SM = 120  # RTX 50, RTX PRO and DGX Spark
# The two orders in which weight-only kernels read their codes, each named by its GPUs.
MOST_GPUS, HOPPER = "compute capability 7.5 to 8.9, or 12.0", "compute capability 9.0"
NO_RIGHT_KERNEL = "TensorRT-LLM has no kernel there that computes it rightly"
_PORTABLE = {"fp8": "FP8", "int8": "W8A16"}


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
    return 100 <= sm < _BLACKWELL_DESKTOP_SM


def layout_for(sm: int) -> str:
    return HOPPER if sm == HOPPER_SM else MOST_GPUS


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
    # On these GPUs the loader skips a reordering that the kernel needs, and the answers are noise.
    is_misread = sm >= _BLACKWELL_DESKTOP_SM and weights in IN_GROUPS
    return sm >= oldest and not lacks_kernels and not is_misread


@dataclass(frozen=True)
class Kernels:
    """What a model needs of a GPU."""

    quantization: Quantization
    caps_attention: bool  # it has a soft cap on its attention scores, as Gemma 2 does

    def lacking_on(self, sm: int) -> str | None:
        """What a GPU of this compute capability cannot run, or would run wrongly."""
        if self._loses_cap(sm):
            return "attention with a soft cap"
        scheme = self.quantization.quant_algo, self.quantization.kv_cache_quant_algo
        return None if can_run(sm, *scheme) else scheme_name(*scheme)

    @property
    def gpus(self) -> tuple[str, ...]:
        return tuple(kind.name for kind in GPU_KINDS if not self.lacking_on(kind.sm))

    def way_out(self, sm: int) -> str:
        """The fix for a GPU that lacks them."""
        ways = [f"build on one of {listing(self.gpus)}"] if self.gpus else []
        if not self._loses_cap(sm):
            schemes = (name for name, algo in _PORTABLE.items() if can_run(sm, algo))
            ways.insert(0, f"convert again with --quantize {' or '.join(schemes)}")
        return ", or ".join(ways) or "convert again without --quantize, and build on another GPU"

    def _loses_cap(self, sm: int) -> bool:
        """By their source, the B200's attention kernels have no cap, and report no error."""
        return self.caps_attention and is_blackwell_server(sm)


def require_kernels(kernels: Kernels, gpu_name: str, sm: int) -> None:
    if lacking := kernels.lacking_on(sm):
        raise MachineError(
            f"the {gpu_name} cannot run {lacking}",
            found=f"compute capability {sm / 10}",
            cause=NO_RIGHT_KERNEL,
            fix=kernels.way_out(sm),
        )


def scheme_name(quant_algo: str | None, kv_cache_quant_algo: str | None) -> str:
    cache = kv_cache_quant_algo and f"{kv_cache_quant_algo} cache"
    return " + ".join(filter(None, (quant_algo, cache)))
