"""llmconv inspect."""

import os
from dataclasses import asdict
from pathlib import Path

from llmconv.adapters.keys import sort_keys
from llmconv.adapters.settings import read_settings
from llmconv.adapters.vetting import check_headers
from llmconv.build.plan import for_gpu
from llmconv.commands.build import BuildJob
from llmconv.commands.inspect.capacity import (
    Demand,
    check_capacity_options,
    converted_capacity,
    demand_of,
)
from llmconv.commands.inspect.model import describe_model
from llmconv.convert.heads import HeadLayout
from llmconv.errors import InputError, MachineError
from llmconv.events import warn
from llmconv.files.documents import Json
from llmconv.files.folders import Folder, is_hub_id, open_folder
from llmconv.files.kinds import ADAPTER_WEIGHTS, kind_of
from llmconv.hf.adapter import open_adapter
from llmconv.hf.names import layer_of
from llmconv.hf.side_files import check_beside_adapter
from llmconv.hf.stored import BNB_REPOSITORY, float_original
from llmconv.hf.tokenizer import tokenizer_files
from llmconv.inputs.fine_tune import FineTune
from llmconv.merge.tokens import check_vocabulary
from llmconv.options import (
    BuildOptions,
    FineTuneOptions,
    InspectOptions,
    MergeOptions,
    ValidateOptions,
)
from llmconv.results import InspectResult
from llmconv.store.manifest import read_manifest
from llmconv.text import command
from llmconv.trtllm.checkpoint import check_tensors, open_checkpoint
from llmconv.trtllm.classes import graph_of
from llmconv.trtllm.config import CheckpointConfig
from llmconv.trtllm.engine import TUNED_MODEL, Engine, open_engine
from llmconv.trtllm.engine_checks import check_unvalidated_engine
from llmconv.trtllm.memory import kv_bytes_of, loaded_bytes
from llmconv.weights.dtypes import FLOAT_NAMES
from llmconv.weights.files import find_entry
from llmconv.weights.source import main_dtype

_WEIGHT_SCALES = (".weights_scaling_factor", ".per_channel_scale")
_FEATURES = (
    "use_dora",
    "use_rslora",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "ensure_weight_tying",
    "trainable_token_indices",
)


def inspect_folder(options: InspectOptions) -> InspectResult:
    check_capacity_options(options)
    if os.path.isfile(path := os.path.expanduser(options.path)):
        from llmconv.commands.inspect.golden import inspect_golden
        from llmconv.validate.golden.loading import is_golden

        if is_golden(Path(path)):
            _warn_if_gpu_named(options, "a golden file")
            return inspect_golden(Path(path))
    folder = open_folder(options.path, options.revision)
    kind = kind_of(folder)
    if kind in ("checkpoint", "engine") and folder.root is None:
        raise InputError(
            f"{folder.label} is a TensorRT-LLM {kind} on the Hub",
            fix=f"fetch it with `{command('hf', 'download', folder.label)}`, "
            "and inspect that folder",
        )
    if kind == "model":
        facts, next_command = describe_model(folder, options)
    elif kind == "adapter":
        _warn_if_gpu_named(options, "an adapter")
        facts, next_command = _adapter(folder, options.revision)
    else:
        facts, next_command = (_checkpoint if kind == "checkpoint" else _engine)(folder, options)
    if folder.commit:
        facts["commit"] = folder.commit
    if manifest := read_manifest(folder):
        facts["provenance"] = {
            "created": manifest.created,
            "inputs": [f"{origin.role} {origin.location}" for origin in manifest.inputs],
            "versions": [f"{name} {version}" for name, version in manifest.versions.items()],
            "gpu": manifest.gpu and manifest.gpu.get("name"),
        }
    return InspectResult(path=folder.label, kind=kind, facts=facts, next_command=next_command)


def _warn_if_gpu_named(options: InspectOptions, subject: str) -> None:
    if options.gpu or options.gpu_memory:
        warn(f"{subject} does not say what fits on a GPU; inspect its model for that")


def _adapter(folder: Folder, revision: str | None) -> tuple[Json, str | None]:
    config = folder.json("adapter_config.json")
    facts: Json = {
        "type": config.get("peft_type"),
        "base_model": config.get("base_model_name_or_path"),
        "rank": config.get("r"),
        "alpha": config.get("lora_alpha"),
        "features": [name for name in _FEATURES if config.get(name)],
    }
    has_header = folder.root or "safetensors" in find_entry(folder, ADAPTER_WEIGHTS)
    if adapter := open_adapter(folder) if has_header else None:
        tensors, (modules, _) = adapter.weights.tensors, sort_keys(adapter)
        saved = [item for item in modules if item.keys.keys() <= {"weight", "bias"}]
        facts |= {
            "parameters": sum(info.elements for info in tensors.values()),
            "dtype": FLOAT_NAMES.get(main_dtype(tensors)),
            "adapts": sorted(
                {item.module.rpartition(".")[2] for item in modules if item not in saved}
            ),
            "replaces": sorted({item.module.rpartition(".")[2] for item in saved}),
            "layers_touched": len({layer_of(key) for key in tensors} - {None}),
        }
    facts["has_tokenizer"] = any(name.startswith("tokenizer") for name in folder.names)
    given: Json = {"adapter_dir": folder.label, "adapter_revision": folder.commit and revision}
    base = str(config.get("base_model_name_or_path"))
    on_the_hub = "/" in base and is_hub_id(base)
    if on_the_hub and BNB_REPOSITORY.fullmatch(base):
        given = {"model_dir": float_original(base)} | given
    try:
        settings = read_settings(config, folder.describe("adapter_config.json"))
        if adapter:
            check_headers(adapter, settings)
        if adapter and not on_the_hub:  # describing an adapter needs no network for its base
            fine_tune = FineTune(FineTuneOptions(**given))
            check_vocabulary(fine_tune.merged, tokenizer_files([fine_tune.base_folder, folder]))
        elif adapter:
            check_beside_adapter(adapter, None)
    except InputError as error:
        return facts | {"cannot_merge": str(error)}, None
    return facts, MergeOptions.command_line(**given)


def _checkpoint(folder: Folder, options: InspectOptions) -> tuple[Json, str | None]:
    checkpoint = open_checkpoint(folder)
    config, ranks = checkpoint.config, [rank.tensors for rank in checkpoint.ranks]
    weights = max(loaded_bytes(config, tensors) for tensors in ranks)
    demand = demand_of(options, config.max_position_embeddings)
    facts = _from_config(config, weights, demand)
    # Quantized weights may be packed, and come with scales, so their elements cannot be counted.
    has_codes = any(name.endswith(_WEIGHT_SCALES) for name in ranks[0])
    facts["parameters"] = None if has_codes else sum(i.elements for r in ranks for i in r.values())
    facts["attention_windows"] = checkpoint.config.windows
    building: Json = {"checkpoint_dir": folder.label, "max_seq_len": options.max_seq_len}
    try:
        if checkpoint.unmodelled is None:
            check_tensors(checkpoint)
            facts["attention"]["evidence"] += "; the QKV shapes agree"
        plan = BuildJob(BuildOptions(**building, dry_run=True)).plan
        if demand and demand.sm:
            for_gpu(plan, str(demand.gpu), demand.sm)
    except (InputError, MachineError) as error:
        return facts | {"cannot_build": str(error)}, None
    return facts, BuildOptions.command_line(**building)


def _engine(folder: Folder, options: InspectOptions) -> tuple[Json, str | None]:
    engine = open_engine(folder)
    build = engine.build
    demand = demand_of(options, build.max_seq_len, (build.max_seq_len, build.max_batch_size))
    facts = _from_config(engine.config, engine.weight_bytes, demand, engine)
    if build.takes_lora:
        facts["gpu_memory"]["lora_cache_bytes"] = engine.lora_cache_bytes
    facts |= {
        "attention_windows": engine.windows,
        "tensorrt_llm": engine.version,
        "build": build.model_dump(exclude={"plugin_config", "lora_config"}),
        "max_lora_rank": build.lora_config.max_lora_rank if build.takes_lora else None,
        "has_tokenizer": engine.tokenizer is not None,
    }
    try:
        check_unvalidated_engine(engine)
    except InputError as error:
        return facts | {"serve_command": None, "cannot_serve": str(error)}, None
    facts["serve_command"] = engine.serve_command()
    return facts, ValidateOptions.command_line(model_dir=TUNED_MODEL, engine_dir=folder.label)


def _from_config(
    config: CheckpointConfig, weight_bytes: int, demand: Demand | None, engine: Engine | None = None
) -> Json:
    graph, mapping, layers = graph_of(config), config.mapping, config.num_hidden_layers
    heads = HeadLayout(graph.heads, graph.kv_heads, graph.head_size)
    algorithm, per_token = config.quantization.quant_algo, kv_bytes_of(config)
    facts: Json = {
        "architecture": config.architecture,
        "dtype": config.dtype,
        "quantization": algorithm and {"kind": algorithm, "evidence": "quant_algo in its config"},
        "kv_cache_dtype": (config.quantization.kv_cache_quant_algo or config.dtype).lower(),
        "layers": layers,
        "vocab_size": config.vocab_size,
        "attention": {"kind": heads.kind, **asdict(heads), "evidence": "its config"},
        "tp_size": mapping.tp_size,
        "pp_size": mapping.pp_size,
        "gpu_memory": {"weight_bytes": weight_bytes, "kv_cache_bytes_per_token": per_token},
    }
    if demand:
        facts["weights_fit"] = weight_bytes <= demand.memory
        facts["capacity"] = converted_capacity(config, weight_bytes, demand, engine)
    return facts
