"""Read an adapter folder as TensorRT-LLM's loader does, which differs from PEFT.

Follows tensorrt_llm/lora_manager.py. The loader identifies each pair of factors by its layer number
and the last part of its module's name. From the config it applies only lora_alpha and use_rslora.
"""

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from llmconv.errors import InputError
from llmconv.files.folders import Folder
from llmconv.files.kinds import ADAPTER_WEIGHTS, require_kind
from llmconv.store.manifest import InputSnapshot
from llmconv.trtllm.classes import class_of, graph_of
from llmconv.trtllm.config import CheckpointConfig
from llmconv.trtllm.quantization import WITHOUT_LORA
from llmconv.trtllm.stages import require_even_stages
from llmconv.weights.dtypes import FLOAT_NAMES
from llmconv.weights.files import WeightFiles, find_entry

# For each Hugging Face module: TensorRT-LLM's name, and the matrix whose output the update joins.
MODULES = {
    "q_proj": ("attn_q", "attention.qkv"),
    "k_proj": ("attn_k", "attention.qkv"),
    "v_proj": ("attn_v", "attention.qkv"),
    "o_proj": ("attn_dense", "attention.dense"),
    "gate_proj": ("mlp_h_to_4h", "mlp.fc"),
    "up_proj": ("mlp_gate", "mlp.gate"),
    "down_proj": ("mlp_4h_to_h", "mlp.proj"),
}
CUT_BY_INPUT = ("o_proj", "down_proj")  # ranks split these by input, and the others by output
_KEY = re.compile(r".*\.(\d+)\.\w+\.(\w+)\.lora_([AB])\.weight")


@dataclass(frozen=True)
class Factors:
    down: str  # A, of [rank, inputs]
    up: str  # B, of [outputs, rank]
    rank: int
    scale: float


@dataclass(frozen=True)
class LoadedAdapter:
    folder: Folder
    weights: WeightFiles
    factors: dict[tuple[int, str], Factors]  # what would be applied, by layer and module
    failures: list[str]  # why the loader or the runtime would stop
    hazards: list[str]  # what the loader would silently drop or change
    dtype: str  # the engine's, to which the factors are rounded

    @property
    def rank(self) -> int:
        return max((pair.rank for pair in self.factors.values()), default=0)


def why_no_lora(config: CheckpointConfig) -> str | None:
    """Return why this config's engines cannot apply adapters at run time, or None if they can."""
    model_class = class_of(config)
    if model_class is None or not model_class.takes_lora:
        return f"{config.architecture} is not known to apply adapters correctly"
    if graph_of(config).experts:
        return "a mixture of experts is not known to apply adapters correctly"
    return WITHOUT_LORA.get(config.quantization.quant_algo or "")


def require_lora(config: CheckpointConfig, label: object, fix: str = "") -> None:
    if cause := why_no_lora(config):
        raise InputError(
            f"{label} cannot take adapters at run time",
            cause=f"in TensorRT-LLM, {cause}",
            fix=fix or "merge each adapter, with `llmconv merge --adapter-dir ADAPTER`",
        )
    require_even_stages(config)


def lora_request(folder: Folder) -> dict[str, Any]:
    """Return the `lora_request` that selects this adapter in trtllm-serve.

    The server caches adapters by id. The id is a hash of the files, so retraining changes it.
    """
    path = folder.path("adapter_config.json").parent.resolve()
    number = int(InputSnapshot.of("adapter", folder).record().digest, 16) % (2**31 - 1) + 1
    return {"lora_name": path.name, "lora_int_id": number, "lora_path": str(path)}


def load_adapter(folder: Folder, config: CheckpointConfig) -> LoadedAdapter:
    """Read an adapter's headers as an engine that targets all seven modules would, as ours do."""
    require_kind(folder, "adapter")
    weights = WeightFiles(folder, find_entry(folder, ADAPTER_WEIGHTS))
    settings, failures, hazards = folder.json("adapter_config.json"), [], []
    if problem := _unreadable_settings(folder):
        return LoadedAdapter(folder, weights, {}, [problem], [], config.dtype)
    keys: dict[tuple[int, str], dict[str, str]] = defaultdict(dict)
    for key in weights.tensors:
        if (match := _KEY.fullmatch(key)) and match[2] in MODULES:
            keys[int(match[1]), match[2]][match[3]] = key
        elif "lm_head" not in key and "embed_tokens" not in key:
            failures.append(f"the loader has no use for {key}")
        elif "lora_" in key or "trainable_tokens" in key:
            hazards.append(f"the loader drops {key}")
    if saved := {"lm_head", "embed_tokens"} & set(settings.get("modules_to_save") or ()):
        hazards.append(
            f"a saved {min(saved)} is built into the engine for every request, or not at all"
        )
    if settings.get("alpha_pattern"):
        hazards.append("the loader ignores alpha_pattern")
    factors = {}
    for (layer, module), pair in sorted(keys.items()):
        if problem := _misfit(weights, pair, layer, module, config):
            failures.append(f"layer {layer}'s {module} {problem}")
            continue
        rank = weights.tensors[pair["A"]].rows
        scale = float(settings["lora_alpha"]) / (rank**0.5 if settings.get("use_rslora") else rank)
        factors[layer, module] = Factors(pair["A"], pair["B"], rank, scale)
    return LoadedAdapter(folder, weights, factors, failures, hazards, config.dtype)


def _unreadable_settings(folder: Folder) -> str | None:
    try:
        settings = json.loads(folder.path("adapter_config.json").read_text("utf-8"))
        _ = int(settings["r"]), float(settings["lora_alpha"])
    except (ValueError, TypeError, KeyError):
        return "the loader needs r and lora_alpha, in an adapter_config.json that is plain JSON"
    return None


def _misfit(
    weights: WeightFiles, pair: dict[str, str], layer: int, module: str, config: CheckpointConfig
) -> str | None:
    graph, hidden, ranks = graph_of(config), config.hidden_size, config.mapping.tp_size
    queries, keys = graph.heads * graph.head_size, max(graph.kv_heads, ranks) * graph.head_size
    inner = {"q_proj": queries, "k_proj": keys, "v_proj": keys, "o_proj": queries}
    width = inner.get(module, graph.intermediate)
    outputs, inputs = (hidden, width) if module in CUT_BY_INPUT else (width, hidden)
    if len(pair) < 2:
        return "lacks one of its two factors"
    if layer >= config.num_hidden_layers:
        return f"is beyond the model's {config.num_hidden_layers} layers"
    down, up = weights.tensors[pair["A"]], weights.tensors[pair["B"]]
    fits = (down.shape, up.shape) == ((down.rows, inputs), (outputs, down.rows))
    if not fits or not down.rows or not {down.dtype, up.dtype} <= FLOAT_NAMES.keys():
        return f"is {up} times {down}, and at TP {ranks} the loader needs {[outputs, inputs]}"
    if module == "o_proj" and inputs != hidden:
        return "is not square, but the runtime assumes that it is"
    return None
