"""Which parallel layouts a model can take."""

import math
from dataclasses import replace

from llmconv.convert.spec import ModelSpec
from llmconv.errors import InputError
from llmconv.options import Layout
from llmconv.text import counted, listing


def valid_tp_sizes(spec: ModelSpec) -> list[int]:
    """With experts, those that need no --moe-ep-size."""
    sizes = spec.sizes
    common = math.gcd(sizes.heads.query_heads, sizes.intermediate, sizes.shared_expert)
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


def as_the_class_splits(spec: ModelSpec, layout: Layout) -> Layout:
    axes = spec.always_splits_embedding
    if not axes:
        return layout
    if layout.tp_size > 1 and layout.embedding_sharding_dim not in axes:
        raise InputError(
            f"TensorRT-LLM's {spec.architecture} splits its embedding only by vocabulary",
            fix="leave --embedding-sharding-dim at 0",
        )
    return replace(layout, use_parallel_embedding=layout.tp_size > 1)


def check_layout(spec: ModelSpec, layout: Layout, family: str) -> None:
    sizes, valid, ranks = spec.sizes, valid_tp_sizes(spec), layout.tp_size
    use_tp = f"use a --tp-size among {listing(valid)}"
    if sizes.experts and sizes.heads.splits_over(ranks) and not sizes.shared_expert % ranks:
        _check_experts(spec, layout)
    elif ranks not in valid:
        # Falcon-7B's 71 heads could go on 71 GPUs, so suggest pipeline stages first.
        stages_only = most_stages(spec) > 1 and not any(1 < size <= 16 for size in valid)
        raise InputError(
            f"this model cannot be split with --tp-size {layout.tp_size}",
            found=f"{sizes.heads}; MLP width {sizes.shared_expert or sizes.intermediate}",
            cause="the size must divide the query heads and the MLP width, and must divide the KV "
            "heads or be a multiple of them",
            fix=f"use --pp-size {min(layout.world_size, sizes.layers)} instead, or {use_tp}"
            if stages_only
            else use_tp,
        )
    if not sizes.experts and (layout.expert_groups, layout.expert_slices) != (1, ranks):
        raise InputError(
            f"this {family} model has no experts", fix="leave out --moe-tp-size and --moe-ep-size"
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


def _check_experts(spec: ModelSpec, layout: Layout) -> None:
    ranks, count, width = layout.tp_size, spec.sizes.experts, spec.sizes.intermediate
    groups, slices = layout.expert_groups, layout.expert_slices
    divisors = (n for n in range(1, ranks + 1) if ranks % n == 0)
    valid = [n for n in divisors if count % n == 0 and width % (ranks // n) == 0]
    if groups * slices != ranks or groups not in valid:
        raise InputError(
            f"the experts cannot be split with --moe-tp-size {slices} and --moe-ep-size {groups}",
            found=f"{count} experts of width {width}, on --tp-size {ranks}",
            cause="the two must multiply to --tp-size; the first must divide the width, "
            "and the second the number of experts",
            fix=f"give only --moe-ep-size, among {listing(valid)}"
            if valid
            else f"use a --tp-size among {listing(valid_tp_sizes(spec))}",
        )
