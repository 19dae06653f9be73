"""Find the tensor-parallel (TP) and pipeline-parallel (PP) sizes that a model supports."""

import math
from dataclasses import replace

from llmconv.convert.spec import ModelSpec
from llmconv.errors import InputError
from llmconv.options import Layout
from llmconv.text import counted, listing


def valid_tp_sizes(spec: ModelSpec) -> list[int]:
    """Return the TP sizes that can split the model. Experts may allow more, with --moe-ep-size."""
    sizes = spec.sizes
    common = math.gcd(sizes.heads.query_heads, sizes.intermediate, sizes.shared_expert)
    divisors = {
        d for n in range(1, math.isqrt(common) + 1) if common % n == 0 for d in (n, common // n)
    }
    return sorted(size for size in divisors if sizes.heads.splits_over(size))


def valid_ep_sizes(spec: ModelSpec, tp_size: int) -> list[int]:
    """Return the numbers of groups that a mixture's experts can form on so many ranks."""
    count, width = spec.sizes.experts, spec.sizes.intermediate
    divisors = (n for n in range(1, tp_size + 1) if tp_size % n == 0)
    return [n for n in divisors if count % n == 0 and width % (tp_size // n) == 0]


def most_stages(spec: ModelSpec) -> int:
    return spec.sizes.layers if spec.pipeline_architecture else 1


def stage_layers(layers: int, pp_size: int, pp_rank: int) -> range:
    """Return the layers of one pipeline stage. In an uneven split, early stages get one more."""
    each, over = divmod(layers, pp_size)
    start = pp_rank * each + min(pp_rank, over)
    return range(start, start + each + (pp_rank < over))


def stage_counts(spec: ModelSpec, max_seq_len: int | None = None) -> list[int]:
    """Return the PP sizes at which every layer keeps its attention window.

    TensorRT-LLM's KV cache gives every stage the windows of the first stage. So each stage must
    start the window pattern from its beginning, and must contain every window size. Windows are
    capped at `max_seq_len`, by default the model's own length.
    """
    longest = max_seq_len or spec.sizes.positions
    windows = [min(size or longest, longest) for size in spec.windows]
    sizes = set(windows)

    def keeps_windows(stages: int, stage: int) -> bool:
        layers = stage_layers(spec.sizes.layers, stages, stage)
        own = windows[layers.start : layers.stop]
        return own == windows[: len(own)] and set(own) == sizes

    counts = range(1, most_stages(spec) + 1)
    return [n for n in counts if len(sizes) < 2 or all(keeps_windows(n, at) for at in range(n))]


def valid_pp_sizes(spec: ModelSpec, tp_size: int, max_seq_len: int | None = None) -> list[int]:
    """Return the PP sizes that `build` accepts with this TP size."""
    counts = stage_counts(spec, max_seq_len)
    return [stages for stages in counts if pads_alike(spec, tp_size, stages)]


def pads_alike(spec: ModelSpec, tp_size: int, pp_size: int) -> bool:
    """Return whether the LM head's padding (to a multiple of TP) is the runtime's (TP x PP)."""
    return -spec.sizes.vocabulary % tp_size == -spec.sizes.vocabulary % (tp_size * pp_size)


def most_stages_within(spec: ModelSpec, tp_size: int, gpus: int) -> int:
    """Return the largest PP size that `build` accepts with this TP size on `gpus` GPUs, or 1."""
    return max((n for n in valid_pp_sizes(spec, tp_size) if n * tp_size <= gpus), default=1)


def as_the_class_splits(spec: ModelSpec, layout: Layout) -> Layout:
    """Return the layout, adjusted for a TensorRT-LLM class that always splits its embedding."""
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
    if sizes.experts and sizes.heads.splits_over(ranks) and not sizes.shared_expert % ranks:
        _check_experts(spec, layout)
    elif ranks not in valid:
        # Falcon-7B's 71 heads could go on 71 GPUs, so suggest pipeline stages first.
        stages = most_stages_within(spec, 1, layout.world_size)
        stages_only = stages > 1 and not any(1 < size <= 16 for size in valid)
        use_tp = _use_another_tp(spec, layout)
        raise InputError(
            f"this model cannot be split with --tp-size {layout.tp_size}",
            found=f"{sizes.heads}; MLP width {sizes.shared_expert or sizes.intermediate}",
            cause="the size must divide the query heads and the MLP width, and must divide the KV "
            "heads or be a multiple of them",
            fix=f"use --pp-size {stages} instead, or {use_tp}" if stages_only else use_tp,
        )
    if not sizes.experts and (layout.expert_groups, layout.expert_slices) != (1, ranks):
        raise InputError(
            f"this {family} model has no experts", fix="leave out --moe-tp-size and --moe-ep-size"
        )
    if layout.pp_size > 1 and spec.pipeline_architecture is None:
        raise InputError(
            f"this {family} model cannot be split with --pp-size {layout.pp_size}",
            cause=f"TensorRT-LLM's {spec.architecture} has no pipeline parallelism",
            fix=_use_another_tp(spec, layout),
        )
    if layout.pp_size > sizes.layers:
        raise InputError(
            f"this model cannot be split with --pp-size {layout.pp_size}",
            found=counted(sizes.layers, "layer"),
            fix=f"use a --pp-size among {listing(valid_pp_sizes(spec, ranks))}",
        )
    by_width = layout.use_parallel_embedding and layout.embedding_sharding_dim == 1
    if by_width and sizes.hidden % layout.tp_size:
        raise InputError(
            f"a hidden size of {sizes.hidden} cannot be split over {layout.tp_size} ranks",
            fix="use --embedding-sharding-dim 0",
        )


def _use_another_tp(spec: ModelSpec, layout: Layout) -> str:
    """Return a fix that lists the TP sizes valid at this PP size, or at PP 1 if there are none."""
    valid = valid_tp_sizes(spec)
    if staged := [size for size in valid if layout.pp_size in valid_pp_sizes(spec, size)]:
        return f"use a --tp-size among {listing(staged)}"
    return f"leave --pp-size at 1, and use a --tp-size among {listing(valid)}"


def _check_experts(spec: ModelSpec, layout: Layout) -> None:
    ranks, count, width = layout.tp_size, spec.sizes.experts, spec.sizes.intermediate
    groups, slices = layout.expert_groups, layout.expert_slices
    valid = valid_ep_sizes(spec, ranks)
    if groups * slices != ranks or groups not in valid:
        raise InputError(
            f"the experts cannot be split with --moe-tp-size {slices} and --moe-ep-size {groups}",
            found=f"{count} experts of width {width}, on --tp-size {ranks}",
            cause="the two sizes must multiply to --tp-size; --moe-tp-size must divide the width, "
            "and --moe-ep-size must divide the number of experts",
            fix=f"give only --moe-ep-size, among {listing(valid)}"
            if valid
            else _use_another_tp(spec, layout),
        )
