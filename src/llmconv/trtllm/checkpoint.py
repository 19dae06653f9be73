"""Open a checkpoint from any converter, and check its tensors against its config."""

from dataclasses import dataclass

from llmconv.errors import InputError
from llmconv.files.documents import parse_as
from llmconv.files.folders import Folder
from llmconv.files.kinds import require_kind
from llmconv.store.manifest import Manifest, read_manifest
from llmconv.text import counted, listing
from llmconv.trtllm.classes import class_of, graph_of, unmodelled
from llmconv.trtllm.config import CheckpointConfig
from llmconv.trtllm.graph import Graph
from llmconv.trtllm.quantization import OPTIONAL, as_quantized, unmodelled_tensors
from llmconv.trtllm.tensors import is_computed, required_tensors
from llmconv.weights.dtypes import FLOAT_CODES
from llmconv.weights.safetensors_file import SafetensorsFile
from llmconv.weights.source import Renamed, TensorInfo, TensorSource

CONVERT_AGAIN = "convert the model again with `llmconv convert`"
_EMBEDDING, _HEAD = "transformer.vocab_embedding.weight", "lm_head.weight"


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder
    config: CheckpointConfig
    graph: Graph
    ranks: list[TensorSource]
    manifest: Manifest | None

    @property
    def unmodelled(self) -> str | None:
        """The first feature whose tensors or computation llmconv does not know, if there is one."""
        return unmodelled(self.config) or unmodelled_tensors(self.ranks[0].tensors)

    def float_tensors(self, rank: int) -> dict[str, TensorInfo]:
        """Return the tensors that the config would require of this rank without quantization."""
        dtype = FLOAT_CODES[self.config.dtype]
        return {
            name: TensorInfo("F32" if name.endswith(".router.weight") else dtype, shape)
            for name, shape in required_tensors(self.config, self.graph, rank).items()
        }

    def expected_tensors(self, rank: int) -> dict[str, TensorInfo]:
        return as_quantized(self.float_tensors(rank), self.config, self.ranks[rank].tensors)

    def ignored_tensors(self) -> list[str]:
        """Return the tensors that TensorRT-LLM would drop with only a warning."""
        ignored: set[str] = set()
        for rank, source in enumerate(self.ranks):
            ignored |= source.tensors.keys() - self.expected_tensors(rank).keys()
        return sorted(name for name in ignored if not is_redundant(name))


def is_redundant(name: str) -> bool:
    """Return whether a tensor only repeats what the config or another tensor says."""
    return is_computed(name) or name.endswith(OPTIONAL)


def open_checkpoint(folder: Folder) -> Checkpoint:
    require_kind(folder, "checkpoint")
    where = folder.describe("config.json")
    config = parse_as(CheckpointConfig, folder.json("config.json"), where)
    mapping = config.mapping
    if mapping.world_size != mapping.tp_size * mapping.pp_size * mapping.cp_size:
        raise InputError(
            f"{where} has a mapping that does not add up",
            found=f"world_size {mapping.world_size}, TP {mapping.tp_size}, PP {mapping.pp_size}",
            fix=CONVERT_AGAIN,
        )
    names = [f"rank{rank}.safetensors" for rank in range(mapping.world_size)]
    if missing := [name for name in names if name not in folder.names]:
        raise InputError(
            f"{folder.label} lacks {listing(missing, 3)}",
            cause=f"its config has {counted(mapping.world_size, 'rank')}",
            fix=f"copy the whole folder, or {CONVERT_AGAIN}",
        )
    ranks: list[TensorSource] = [SafetensorsFile(folder.path(name)) for name in names]
    if mapping.pp_size == 1:
        ranks = [_with_shared_head(source) for source in ranks]
    return Checkpoint(folder, config, graph_of(config, where), ranks, read_manifest(folder))


def check_tensors(checkpoint: Checkpoint, may_lack: tuple[str, ...] = ()) -> None:
    """Check that every rank has the tensors that the config requires, with their shapes.

    Tensors whose names end in one of `may_lack` may be missing: the caller reports those itself.
    """
    config, graph = checkpoint.config, checkpoint.graph
    _check_layout(checkpoint)
    for rank, source in enumerate(checkpoint.ranks):
        where = checkpoint.folder.describe(f"rank{rank}.safetensors")
        required = {
            name: info
            for name, info in checkpoint.expected_tensors(rank).items()
            if name in source.tensors or not name.endswith(may_lack)
        }
        if missing := [name for name in required if name not in source.tensors]:
            raise InputError(
                f"{where} lacks {counted(len(missing), 'tensor')} that its config requires",
                found=f"no {listing(missing, 3)}",
                cause="the config was edited, rank files were mixed up, "
                "or the converter dropped them",
                fix=CONVERT_AGAIN,
            )
        for name, expected in required.items():
            if (info := source.tensors[name]) != expected:
                raise InputError(
                    f"{where} does not match its config",
                    found=f"{name} is {info}, expected {expected}",
                    cause=f"the config has {graph.heads} query heads, "
                    f"{graph.kv_heads} KV heads, head "
                    f"size {graph.head_size}, TP {config.mapping.tp_size} and {config.dtype}; "
                    "patching TensorRT-LLM's own check would give an engine that prints junk",
                    fix=CONVERT_AGAIN,
                )


def _check_layout(checkpoint: Checkpoint) -> None:
    config, graph = checkpoint.config, checkpoint.graph
    ranks, stages, model_class = config.mapping.tp_size, config.mapping.pp_size, class_of(config)
    experts = graph.experts
    groups, slices = config.mapping.expert_groups, config.mapping.expert_slices
    width = experts.shared_width if experts else graph.intermediate
    faults = {
        f"{graph.heads} heads or an MLP of {width} over {ranks} ranks": (
            graph.heads % ranks or width % ranks
        ),
        f"{config.moe.num_experts} experts in {groups} groups and {slices} slices": (
            experts
            and (groups * slices != ranks or experts.count % groups or graph.intermediate % slices)
        ),
        f"a top_k of {config.moe.top_k}": experts and not 0 < experts.top_k <= experts.count,
        f"{graph.kv_heads} KV heads for {graph.heads} heads on {ranks} ranks": (
            graph.heads % graph.kv_heads or (graph.kv_heads % ranks and ranks % graph.kv_heads)
        ),
        f"{config.num_hidden_layers} layers in {stages} stages": stages > config.num_hidden_layers,
        f"pipeline stages, which {config.architecture} does not support": (
            stages > 1 and not (model_class and model_class.pipelined)
        ),
        f"{graph.rotary_dim} rotary channels in heads of {graph.head_size}": (
            graph.rotary_dim % 2 or graph.rotary_dim > graph.head_size
        ),
    }
    if found := next((fault for fault, applies in faults.items() if applies), None):
        raise InputError(
            f"{checkpoint.folder.describe('config.json')} describes a model that cannot run",
            found=found,
            fix=CONVERT_AGAIN,
        )


def _with_shared_head(source: TensorSource) -> TensorSource:
    """Where the head is missing, use the embedding for it, as TensorRT-LLM's loader does."""
    if _HEAD in source.tensors or _EMBEDDING not in source.tensors:
        return source
    return Renamed(source, {name: name for name in source.tensors} | {_HEAD: _EMBEDDING})
