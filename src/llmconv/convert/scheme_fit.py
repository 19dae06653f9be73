"""Check that a model and its layout suit a quantization scheme, and suggest what would."""

from collections.abc import Iterator

from llmconv.convert.layouts import most_stages_within, valid_tp_sizes
from llmconv.convert.qkv import QKV
from llmconv.convert.rules import Linear, ShardContext
from llmconv.convert.spec import ModelSpec
from llmconv.errors import InputError
from llmconv.kernels import SplitMatrix, misfit
from llmconv.options import Layout
from llmconv.schemes import CHECKPOINT_SCHEMES, DEFAULT_SCHEME, SCHEMES, Scheme


def quantized_linears(spec: ModelSpec) -> dict[str, Linear]:
    """Return a layer's linears. Embeddings, norms, biases and the head are never quantized."""
    return {name: rule for name, rule in spec.layer.items() if isinstance(rule, Linear)}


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
    if spec.sizes.experts:
        raise InputError(
            f"llmconv does not quantize a mixture of experts ({spec.architecture})",
            cause="llmconv does not know the form in which TensorRT-LLM loads quantized experts",
            fix="convert it in 16 bits, or run NVIDIA's quantization on the merged folder",
        )
    sizes = [wanted.group_size] if wanted.group_size else wanted.group_sizes
    for scheme in [wanted.in_groups_of(size) for size in sizes] or [wanted]:
        if suits(scheme, spec, layout.tp_size):
            return scheme
    raise InputError(
        f"this model's shapes do not suit {scheme} with --tp-size {layout.tp_size}",
        found=misfit(scheme, split_matrices(spec, layout.tp_size), layout.tp_size) or "",
        cause="TensorRT-LLM's kernels take no other sizes, and its loader does not pad them",
        fix=_what_fits(scheme, spec, layout),
    )


def suits(scheme: Scheme, spec: ModelSpec, tp_size: int) -> bool:
    return not misfit(scheme, split_matrices(spec, tp_size), tp_size)


def split_matrices(spec: ModelSpec, tp_size: int) -> Iterator[SplitMatrix]:
    """Yield a layer's quantized matrices, with the shapes that they have before they are split."""
    context = ShardContext(spec.sizes, layout=Layout(tp_size=tp_size))
    for name, rule in quantized_linears(spec).items():
        sides = list(rule.shard(context, "weight").shape)
        sides[rule.split_axis] *= tp_size
        has_copies = isinstance(rule, QKV) and spec.sizes.heads.kv_heads < tp_size
        yield SplitMatrix(name, (sides[0], sides[1]), rule.split_axis, has_copies)


def _what_fits(scheme: Scheme, spec: ModelSpec, layout: Layout) -> str:
    """Return the fix: a finer group size, another layout, or another scheme."""
    ways, ranks = [], layout.tp_size
    finest = scheme.in_groups_of(min(scheme.group_sizes, default=None))
    if suits(finest, spec, ranks):
        ways.append(f"--group-size {finest.group_size}")
    if sizes := [n for n in valid_tp_sizes(spec) if n != ranks and suits(finest, spec, n)]:
        nearest = max((size for size in sizes if size < ranks), default=sizes[0])
        way = f"--tp-size {nearest}"
        if (stages := most_stages_within(spec, nearest, layout.world_size)) != layout.pp_size:
            way += f" --pp-size {stages}"
        if not suits(scheme, spec, nearest):
            way += f" --group-size {finest.group_size}"
        ways.append(way)
    others = (name for name in (DEFAULT_SCHEME, *CHECKPOINT_SCHEMES) if name != scheme.name)
    ways += [f"--quantize {name}" for name in others if suits(SCHEMES[name], spec, ranks)][:1]
    return f"use {', or '.join(ways)}" if ways else "convert it in 16 bits"
