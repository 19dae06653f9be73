"""How much GPU memory a model takes in each layout and scheme, and how much KV cache is left."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import ceil

from llmconv.convert.gpu_needs import kernels_of, kv_bytes, weight_bytes
from llmconv.convert.layouts import (
    valid_pp_sizes,
    valid_tp_sizes,
)
from llmconv.convert.plan import runtime_windows
from llmconv.convert.scheme_fit import fitted
from llmconv.convert.spec import ModelSpec
from llmconv.errors import InputError
from llmconv.events import warn
from llmconv.files.documents import Json
from llmconv.kernels import GPU_KINDS, Kernels
from llmconv.options import InspectOptions, Layout
from llmconv.schemes import Scheme, usual_schemes
from llmconv.trtllm.config import CheckpointConfig
from llmconv.trtllm.engine import Engine
from llmconv.trtllm.memory import KVCache, kv_cache_of
from llmconv.trtllm.quantization import scheme_of
from llmconv.trtllm.shapes import kernels_for

_DEFAULT_TOKENS = 4096
_USUAL_GPU_COUNTS = (1, 2, 4, 8)


@dataclass(frozen=True)
class Demand:
    """The GPU that the user asked about, and the sequences that its KV cache must hold."""

    gpu: str | None
    sm: int | None  # None if only --gpu-memory was given
    memory: int
    max_seq_len: int
    concurrency: int
    build_length: int  # an engine's own length; or else --max-seq-len, or the longest possible

    @property
    def tokens(self) -> int:
        return self.max_seq_len * self.concurrency

    def lacks(self, kernels: Kernels) -> str | None:
        lacking = kernels.lacking_on(self.sm) if self.sm else None
        return lacking and f"the {self.gpu} cannot run {lacking}"

    def row(
        self, scheme: str, tp_size: int, pp_size: int, weights: int, cache: KVCache, others: int = 0
    ) -> Json:
        """`others` are the bytes that a GPU holds besides the weights and the KV cache."""
        tokens = cache.tokens_in(self.memory, weights + others)
        return {
            "scheme": scheme,
            "tp_size": tp_size,
            "pp_size": pp_size,
            "weight_bytes": weights,
            "kv_cache_bytes_per_token": cache.bytes_per_token,
            "kv_cache_tokens": tokens,
            "sequences": tokens // self.max_seq_len,
            "fits": tokens >= self.tokens,
        }

    def table(self, rows: list[Json], unavailable: Mapping[str, str]) -> Json:
        return {
            "gpu": self.gpu,
            "gpu_bytes": self.memory,
            "max_seq_len": self.max_seq_len,
            "concurrency": self.concurrency,
            "layouts": rows,
            "unavailable": [{"scheme": name, "reason": why} for name, why in unavailable.items()],
        }


def check_capacity_options(options: InspectOptions) -> None:
    if (options.max_seq_len or options.concurrency) and not (options.gpu or options.gpu_memory):
        raise InputError(
            "--max-seq-len and --concurrency need a GPU to fit on",
            fix="add --gpu NAME, or --gpu-memory GB",
        )


def demand_of(
    options: InspectOptions, longest: int, built: tuple[int, int] | None = None
) -> Demand | None:
    """Return what the options ask to fit, or None if they name no GPU.

    `built` is an engine's sequence length and batch size, which are then the defaults.
    """
    usual = built or (_DEFAULT_TOKENS, 1)
    kind = next((kind for kind in GPU_KINDS if kind.name == options.gpu), None)
    if not (gibibytes := options.gpu_memory or (kind and kind.gibibytes)):
        return None
    length = options.max_seq_len or min(longest, usual[0])
    if length > longest:
        warn(f"--max-seq-len {length} is more than the {longest} positions that are supported")
    memory = int(gibibytes * 2**30)
    sm, concurrency = kind.sm if kind else None, options.concurrency or usual[1]
    build_length = longest if built else options.max_seq_len or longest
    return Demand(options.gpu, sm, memory, length, concurrency, build_length)


def smallest_layout(spec: ModelSpec, demand: Demand) -> Json:
    """Return the options of the 16-bit layout that fits on the fewest GPUs. Empty if none does."""
    rows = _rows(spec, demand, Scheme(), _layouts(spec, demand))
    row = next((row for row in rows if row["fits"]), None)
    return {name: row[name] for name in ("tp_size", "pp_size")} if row else {}


def model_capacity(spec: ModelSpec, demand: Demand) -> Json:
    """Return the capacity table: each scheme on 1, 2, 4 and 8 GPUs.

    The table also has each layout that is the smallest in which some scheme fits.
    """
    layouts, schemes, unavailable = _layouts(spec, demand), [], {}
    for scheme in usual_schemes():
        try:
            fitted(scheme, spec, Layout())
            reason = demand.lacks(kernels_of(spec, scheme))
        except InputError as error:
            reason = error.found or error.message
        if reason:
            unavailable[_name(scheme)] = reason
        else:
            schemes.append(scheme)
    shown = set()
    for scheme in schemes:
        groups = [[it for it in layouts if it.world_size == count] for count in _USUAL_GPU_COUNTS]
        firsts = [next(_rows(spec, demand, scheme, group), None) for group in groups]
        firsts.append(next((r for r in _rows(spec, demand, scheme, layouts) if r["fits"]), None))
        shown |= {(row["tp_size"], row["pp_size"]) for row in firsts if row}
    layouts = [layout for layout in layouts if (layout.tp_size, layout.pp_size) in shown]
    rows = [row for scheme in schemes for row in _rows(spec, demand, scheme, layouts)]
    return demand.table(rows, unavailable)


def converted_capacity(
    config: CheckpointConfig, weights: int, demand: Demand, engine: Engine | None
) -> Json:
    """Return the capacity table of a checkpoint or engine, which has one layout and scheme."""
    name, mapping = _name(scheme_of(config.quantization), config.dtype), config.mapping
    if reason := demand.lacks(kernels_for(config)):
        return demand.table([], {name: reason})
    cache, others = kv_cache_of(config, config.windows, demand.build_length), 0
    if engine:  # its build and its serve.yaml settle what else it needs
        loaded = engine.loaded_bytes(engine.build.max_batch_size) + engine.lora_cache_bytes
        cache, others = engine.kv_cache, loaded - weights
    row = demand.row(name, mapping.tp_size, mapping.pp_size, weights, cache, others)
    return demand.table([row], {})


def _name(scheme: Scheme, in_floats: str = "16 bits") -> str:
    weights = scheme.name or in_floats
    return f"{weights} + {scheme.kv_cache.name} cache" if scheme.kv_cache else weights


def _layouts(spec: ModelSpec, demand: Demand) -> list[Layout]:
    """Return the layouts that `build` accepts, sorted by GPU count and then by PP size."""
    layouts = [
        Layout(tp_size=ranks, pp_size=stages)
        for ranks in valid_tp_sizes(spec)
        for stages in valid_pp_sizes(spec, ranks, demand.build_length)
    ]
    return sorted(layouts, key=lambda layout: (layout.world_size, layout.pp_size))


def _rows(spec: ModelSpec, demand: Demand, wanted: Scheme, layouts: list[Layout]) -> Iterator[Json]:
    """Yield a table row for each layout in which the scheme's kernels take the model's shapes."""
    windows = runtime_windows(spec)
    for layout in layouts:
        try:
            scheme = fitted(wanted, spec, layout)
        except InputError:
            continue
        per_token, layers = kv_bytes(spec, layout, scheme), ceil(spec.sizes.layers / layout.pp_size)
        cache = KVCache.of(per_token, layers, windows, demand.build_length)
        weights = weight_bytes(spec, layout, scheme)
        row = demand.row(_name(wanted), layout.tp_size, layout.pp_size, weights, cache)
        yield row | {"group_size": scheme.group_size}
