"""Which parallel layouts a model can take."""

import math

from llmconv.convert.spec import ModelSpec
from llmconv.errors import InputError
from llmconv.options import Layout
from llmconv.text import counted, listing


def valid_tp_sizes(spec: ModelSpec) -> list[int]:
    sizes = spec.sizes
    common = math.gcd(sizes.heads.query_heads, sizes.intermediate)
    divisors = {
        d for n in range(1, math.isqrt(common) + 1) if common % n == 0 for d in (n, common // n)
    }
    return sorted(size for size in divisors if sizes.heads.splits_over(size))


def most_stages(spec: ModelSpec) -> int:
    return spec.sizes.layers if spec.pipeline_architecture else 1


def stage_layers(layers: int, pp_size: int, pp_rank: int) -> range:
    """The layers of one pipeline stage. With an uneven split, the first stages get one more."""
    each, over = divmod(layers, pp_size)
    start = pp_rank * each + min(pp_rank, over)
    return range(start, start + each + (pp_rank < over))


def check_layout(spec: ModelSpec, layout: Layout, family: str) -> None:
    sizes, valid = spec.sizes, valid_tp_sizes(spec)
    use_tp = f"use a --tp-size among {listing(valid)}"
    if layout.tp_size not in valid:
        # Falcon-7B's 71 heads could go on 71 GPUs, so suggest pipeline stages first.
        stages_only = most_stages(spec) > 1 and not any(1 < size <= 16 for size in valid)
        raise InputError(
            f"this model cannot be split with --tp-size {layout.tp_size}",
            found=f"{sizes.heads}; MLP width {sizes.intermediate}",
            cause="the size must divide the query heads and the MLP width, and must divide the KV "
            "heads or be a multiple of them",
            fix=f"use --pp-size {min(layout.world_size, sizes.layers)} instead, or {use_tp}"
            if stages_only
            else use_tp,
        )
    if layout.pp_size > 1 and spec.pipeline_architecture is None:
        raise InputError(
            f"this {family} model cannot be split with --pp-size {layout.pp_size}",
            cause=f"TensorRT-LLM's {spec.architecture} has no pipeline parallelism",
            fix=f"leave --pp-size at 1, and {use_tp}",
        )
    if layout.pp_size > sizes.layers:
        raise InputError(
            f"this model cannot be split with --pp-size {layout.pp_size}",
            found=counted(sizes.layers, "layer"),
            fix=f"use a --pp-size from 1 to {sizes.layers}",
        )
    by_width = layout.use_parallel_embedding and layout.embedding_sharding_dim == 1
    if by_width and sizes.hidden % layout.tp_size:
        raise InputError(
            f"a hidden size of {sizes.hidden} cannot be split over {layout.tp_size} ranks",
            fix="use --embedding-sharding-dim 0",
        )
