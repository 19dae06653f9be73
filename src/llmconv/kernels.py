"""The matrix shapes and GPUs that TensorRT-LLM's kernels support, for each quantization scheme."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from llmconv.errors import MachineError
from llmconv.schemes import CHECKPOINT_SCHEMES, FP4, FP8, INT4, INT8, SCHEMES, Scheme
from llmconv.text import listing

OLDEST_SM = 80  # Ampere
_ADA_SM = 89
HOPPER_SM = 90
_BLACKWELL_DESKTOP_SM = 120  # RTX 50, RTX PRO and DGX Spark
# Weight-only kernels read quantized values in one of two layouts. Each is named by its GPUs.
MOST_GPUS, HOPPER = "compute capability 7.5 to 8.9, or 12.0", "compute capability 9.0"
NO_RIGHT_KERNEL = "TensorRT-LLM has no kernel that computes this correctly on that GPU"
GROUP_SIZES = (64, 128)
EXPERT_SCHEMES = ("int8", "fp8")  # those that llmconv writes for a mixture of experts
_FP4_SMS = (100, 103, 120, 121)
_EXPERT_GROUP_SIZE = 128


@dataclass(frozen=True)
class GPUKind:
    name: str
    sm: int  # the compute capability without its dot: 89 for 8.9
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
    """Return whether this is a data-center Blackwell, such as the B200, with fewer kernels."""
    return 100 <= sm < _BLACKWELL_DESKTOP_SM


def layout_for(sm: int) -> str:
    return HOPPER if sm == HOPPER_SM else MOST_GPUS


def can_run(sm: int, scheme: Scheme) -> bool:
    """Return whether a GPU of this compute capability computes the scheme correctly.

    A scheme whose formats llmconv does not know is left to trtllm-build.
    """
    weights, inputs = scheme.weights, scheme.inputs
    names = {each.name for each in (weights, inputs) if each}
    oldest = _ADA_SM if FP8.name in names else OLDEST_SM
    has_type = sm in _FP4_SMS if FP4.name in names else sm >= oldest
    is_integer_or_by_row = weights and (not weights.is_float or weights.scale_per == "row")
    lacks_kernel = is_blackwell_server(sm) and (is_integer_or_by_row or scheme.kv_cache == INT8)
    # On these GPUs the loader skips a reordering that the kernel needs, and the answers are noise.
    is_grouped_int4 = weights and weights.name == INT4.name and weights.scale_per == "group"
    is_misread = sm >= _BLACKWELL_DESKTOP_SM and is_grouped_int4
    return has_type and not lacks_kernel and not is_misread


@dataclass(frozen=True)
class Kernels:
    """What a model needs of a GPU."""

    scheme: Scheme
    caps_attention: bool  # the model has a soft cap on its attention scores, as Gemma 2 does
    has_experts: bool = False

    def lacking_on(self, sm: int) -> str | None:
        """Describe what a GPU of this compute capability cannot run correctly. None if all runs."""
        if self._loses_cap(sm):
            return "attention with a soft cap"
        return None if can_run(sm, self.scheme) else self.scheme.description

    @property
    def gpus(self) -> tuple[str, ...]:
        return tuple(kind.name for kind in GPU_KINDS if not self.lacking_on(kind.sm))

    def way_out(self, sm: int) -> str:
        """Return the fix for a GPU that lacks these kernels: another scheme, or another GPU."""
        ways = [f"build on one of {listing(self.gpus)}"] if self.gpus else []
        if not self._loses_cap(sm):
            written = EXPERT_SCHEMES if self.has_experts else CHECKPOINT_SCHEMES
            schemes = [name for name in written if can_run(sm, SCHEMES[name])]
            ways.insert(0, f"convert again with --quantize {' or '.join(schemes)}")
        return ", or ".join(ways) or "convert again without --quantize, and build on another GPU"

    def _loses_cap(self, sm: int) -> bool:
        """By TensorRT-LLM's source, the B200's attention kernels silently ignore a soft cap."""
        return self.caps_attention and is_blackwell_server(sm)


def require_kernels(kernels: Kernels, gpu_name: str, sm: int) -> None:
    if lacking := kernels.lacking_on(sm):
        raise MachineError(
            f"the {gpu_name} cannot run {lacking}",
            found=f"compute capability {sm / 10}",
            cause=NO_RIGHT_KERNEL,
            fix=kernels.way_out(sm),
        )


@dataclass(frozen=True)
class SplitMatrix:
    """A linear layer's weight, before the tensor-parallel ranks split it."""

    name: str
    shape: tuple[int, int]  # outputs, inputs
    split_axis: int = 0
    has_kv_copies: bool = False  # some KV heads are repeated, so that each rank gets one


def misfit(scheme: Scheme, matrices: Iterable[SplitMatrix], ranks: int = 1) -> str | None:
    """Describe the first matrix whose shape the scheme's kernels cannot take. None if all fit."""
    weights = scheme.weights
    if weights is None or scheme.inputs == INT8:  # SmoothQuant is left to trtllm-build
        return None
    for matrix in matrices:
        sides = list(matrix.shape)
        if weights.is_float:
            sides[matrix.split_axis] //= ranks
            multiples = (8, 32) if weights.name == FP4.name else (16, 16)
            remark = " on each rank" if ranks > 1 else ""
        else:  # the integer kernels pad both sides of the whole matrix, as if both were split
            multiples = ((weights.group_size or 64) * ranks,) * 2
            remark = ", with the copies of its KV heads" if matrix.has_kv_copies else ""
        if sides[0] % multiples[0] or sides[1] % multiples[1]:
            return f"{matrix.name} is {sides}{remark}; {_must_be(*multiples)}"
    return None


def expert_misfit(scheme: Scheme, count: int, hidden: int, width: int) -> str | None:
    """Describe why the scheme's kernels cannot take a rank's experts. None if they fit.

    The rank has `count` experts, and `width` channels of each.
    """
    weights = scheme.weights
    if weights is None:
        return None
    if weights.is_float:
        multiples = (128, 64) if weights.name == FP4.name else (32, 16)
    elif weights.group_size is None:
        multiples = (64, 64)
    elif weights.group_size != _EXPERT_GROUP_SIZE:
        return f"the experts have groups of {weights.group_size}, and need {_EXPERT_GROUP_SIZE}"
    elif count < 2:  # the loader would drop the experts' axis
        return "each rank has one expert, and experts in groups need at least two"
    else:
        multiples = (_EXPERT_GROUP_SIZE, _EXPERT_GROUP_SIZE)
    if hidden % multiples[0] or width % multiples[1]:
        return f"an expert's mlp.proj is {[hidden, width]} on each rank; {_must_be(*multiples)}"
    return None


def _must_be(outputs: int, inputs: int) -> str:
    if outputs == inputs:
        return f"both sides must be multiples of {outputs}"
    return f"its sides must be multiples of {outputs} and {inputs}"


def kv_bytes_per_token(
    layers: int, kv_heads: int, head_size: int, value_bytes: int, tp_size: int, pp_size: int
) -> int:
    """Return the size of one token's keys and values, on the rank with the most layers."""
    return 2 * math.ceil(layers / pp_size) * math.ceil(kv_heads / tp_size) * head_size * value_bytes
