"""Check that a model and its layout suit a quantization scheme, and suggest what would."""

from collections.abc import Iterator
from dataclasses import replace

from llmconv.convert.experts import ExpertStack
from llmconv.convert.layouts import most_stages_within, valid_ep_sizes, valid_tp_sizes
from llmconv.convert.qkv import QKV
from llmconv.convert.rules import Linear, ShardContext
from llmconv.convert.spec import ModelSpec
from llmconv.errors import InputError
from llmconv.kernels import EXPERT_SCHEMES, SplitMatrix, expert_misfit, misfit
from llmconv.options import Layout
from llmconv.schemes import CHECKPOINT_SCHEMES, DEFAULT_SCHEME, SCHEMES, Scheme


def quantized_linears(spec: ModelSpec) -> dict[str, Linear]:
    """Return a layer's linears. Embeddings, norms, biases and the head are never quantized."""
    return {name: rule for name, rule in spec.layer.items() if isinstance(rule, Linear)}


def quantized_rules(spec: ModelSpec) -> dict[str, Linear | ExpertStack]:
    """Return a layer's linears and its stacks of experts. Routers are never quantized."""
    return {n: rule for n, rule in spec.layer.items() if isinstance(rule, Linear | ExpertStack)}


def fitted(wanted: Scheme, spec: ModelSpec, layout: Layout, dtype: str = "float16") -> Scheme:
    """Return the scheme with its group size chosen. Refuse a model or layout that does not fit."""
    if not wanted:
        return wanted
    if dtype == "float32":
        raise InputError(
            f"{wanted} cannot be used with float32",
            cause="TensorRT-LLM's quantized kernels compute in 16 bits",
            fix="pass --dtype bfloat16 or --dtype float16",
        )
    if spec.sizes.experts and wanted.weights and wanted.name not in EXPERT_SCHEMES:
        raise InputError(
            f"llmconv writes no {wanted.name} checkpoint for a mixture of experts",
            fix=f"write a folder for a server, with `llmconv merge --quantize {wanted.name}`; "
            f"or, for an engine, use --quantize {' or '.join(EXPERT_SCHEMES)}",
        )
    sizes = [wanted.group_size] if wanted.group_size else wanted.group_sizes
    for scheme in [wanted.in_groups_of(size) for size in sizes] or [wanted]:
        if suits(scheme, spec, layout):
            return scheme
    raise InputError(
        f"this model's shapes do not suit {scheme} with --tp-size {layout.tp_size}",
        found=_misfit(scheme, spec, with_expert_groups(scheme, spec, layout)) or "",
        cause="TensorRT-LLM's kernels take no other sizes, and its loader does not pad them",
        fix=_what_fits(scheme, spec, layout),
    )


def suits(scheme: Scheme, spec: ModelSpec, layout: Layout) -> bool:
    return not _misfit(scheme, spec, with_expert_groups(scheme, spec, layout))


def with_expert_groups(scheme: Scheme, spec: ModelSpec, layout: Layout) -> Layout:
    """Return the layout with the fewest groups of experts that suits the scheme's kernels.

    More groups leave each rank a wider slice of each expert. The user's own choice is kept.
    """
    if not spec.sizes.experts or layout.moe_ep_size or layout.moe_tp_size:
        return layout
    layouts = (replace(layout, moe_ep_size=size) for size in valid_ep_sizes(spec, layout.tp_size))
    return next((each for each in layouts if not _expert_misfit(scheme, spec, each)), layout)


def split_matrices(spec: ModelSpec, tp_size: int) -> Iterator[SplitMatrix]:
    """Yield a layer's linears, with the shapes that they have before they are split."""
    context = ShardContext(spec.sizes, layout=Layout(tp_size=tp_size))
    for name, rule in quantized_linears(spec).items():
        sides = list(rule.shard(context, "weight").shape)
        sides[rule.split_axis] *= tp_size
        has_copies = isinstance(rule, QKV) and spec.sizes.heads.kv_heads < tp_size
        yield SplitMatrix(name, (sides[0], sides[1]), rule.split_axis, has_copies)


def _misfit(scheme: Scheme, spec: ModelSpec, layout: Layout) -> str | None:
    in_linears = misfit(scheme, split_matrices(spec, layout.tp_size), layout.tp_size)
    return in_linears or _expert_misfit(scheme, spec, layout)


def _expert_misfit(scheme: Scheme, spec: ModelSpec, layout: Layout) -> str | None:
    sizes = spec.sizes
    count, width = sizes.experts // layout.expert_groups, sizes.intermediate // layout.expert_slices
    return expert_misfit(scheme, count, sizes.hidden, width) if sizes.experts else None


def _what_fits(scheme: Scheme, spec: ModelSpec, layout: Layout) -> str:
    """Return the fix: a finer group size, another layout, or another scheme."""
    ways, ranks = [], layout.tp_size
    finest = scheme.in_groups_of(min(scheme.group_sizes, default=None))
    if suits(finest, spec, layout):
        ways.append(f"--group-size {finest.group_size}")
    elif suits(scheme, spec, by_default := Layout(tp_size=ranks)):
        chosen = with_expert_groups(scheme, spec, by_default)
        ways.append(f"--moe-ep-size {chosen.expert_groups} --moe-tp-size {chosen.expert_slices}")
    others = [Layout(tp_size=size) for size in valid_tp_sizes(spec) if size != ranks]
    if fitting := [other for other in others if suits(finest, spec, other)]:
        nearest = next((other for other in fitting[::-1] if other.tp_size < ranks), fitting[0])
        way = f"--tp-size {nearest.tp_size}"
        stages = most_stages_within(spec, nearest.tp_size, layout.world_size)
        if stages != layout.pp_size:
            way += f" --pp-size {stages}"
        if not suits(scheme, spec, nearest):
            way += f" --group-size {finest.group_size}"
        if layout.moe_ep_size or layout.moe_tp_size:
            way += " without --moe-ep-size and --moe-tp-size"
        ways.append(way)
    written = EXPERT_SCHEMES if spec.sizes.experts else CHECKPOINT_SCHEMES
    schemes = (name for name in (DEFAULT_SCHEME, *written) if name != scheme.name)
    ways += [f"--quantize {name}" for name in schemes if suits(SCHEMES[name], spec, layout)][:1]
    return f"use {', or '.join(ways)}" if ways else "convert it in 16 bits"
