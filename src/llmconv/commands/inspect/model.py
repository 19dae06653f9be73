"""What `inspect` says about a Hugging Face model."""

import math
from dataclasses import asdict

from llmconv.commands.inspect.capacity import demand_of, model_capacity, smallest_layout
from llmconv.convert.families import describe
from llmconv.convert.gpu_needs import kernels_of, kv_bytes, weight_bytes
from llmconv.convert.layouts import most_stages, stage_counts, valid_tp_sizes
from llmconv.convert.plan import runtime_windows
from llmconv.convert.source_check import (
    check_all_used,
    check_required_tensors,
    required_source_tensors,
)
from llmconv.convert.spec import ModelSpec
from llmconv.errors import InputError
from llmconv.files.documents import Json
from llmconv.files.folders import Folder
from llmconv.hf.config import read_config
from llmconv.hf.families import model_type_of
from llmconv.hf.model import HEAD_NAMES, named_model, says_tied
from llmconv.hf.quantization import find_quantization
from llmconv.hf.stored import open_stored_model, repair_command, weights_entry
from llmconv.options import ConvertOptions, InspectOptions, Layout
from llmconv.schemes import Scheme
from llmconv.weights.dtypes import FLOAT_NAMES
from llmconv.weights.files import WeightFiles
from llmconv.weights.source import main_dtype


def describe_model(folder: Folder, options: InspectOptions) -> tuple[Json, str | None]:
    config = read_config(folder, model_type_of)
    entry = weights_entry(folder, config)
    repair = repair_command(config, hub_id=folder.label if folder.commit else "")
    # A pickle has no header that can be read remotely, so on the Hub only the config is used.
    tensors = WeightFiles(folder, entry).tensors if folder.root or "safetensors" in entry else {}
    quantization = find_quantization(config, tensors)
    dtype = main_dtype(tensors) if tensors else config.get("dtype") or config.get("torch_dtype")
    facts: Json = {
        "family": config["model_type"],
        "parameters": None if quantization else sum(info.elements for info in tensors.values()),
        "dtype": FLOAT_NAMES.get(str(dtype), dtype),
        "quantization": quantization and asdict(quantization),
    }
    # Quantized on purpose, so it needs no repair command.
    if "hf_quant_config.json" in folder.names:
        facts["cannot_convert"] = (
            "the model is quantized for TensorRT-LLM 1.3, which serves it as it is"
        )
        return facts, None
    converting: Json = {"model_dir": folder.label, "revision": folder.commit and options.revision}
    try:
        spec = describe(config, folder.describe("config.json"))
        facts |= _from_spec(spec, config)
        if tensors and not quantization:
            model = named_model(open_stored_model(folder, (), model_type_of))
            check_required_tensors(model, spec)
            check_all_used(model, spec)
            facts["attention"]["evidence"] += "; the QKV shapes agree"
    except InputError as error:
        facts["cannot_convert"] = str(error)
        return facts, repair if quantization else None
    if demand := demand_of(options, spec.sizes.positions):
        facts["capacity"] = model_capacity(spec, demand)
        if demand.lacks(kernels_of(spec, Scheme())):
            return facts, None
        converting |= smallest_layout(spec, demand)
    if quantization:
        return facts, repair
    return facts, ConvertOptions.command_line(**converting)


def _from_spec(spec: ModelSpec, config: Json) -> Json:
    sizes, pp_sizes = spec.sizes, stage_counts(spec)
    shapes = {name: shape for _, name, shape in required_source_tensors(spec)}
    shared = [f"{head}.weight" for head in HEAD_NAMES] if says_tied(config) else []
    top_k = spec.config.get("moe", {}).get("top_k")
    experts = {"count": sizes.experts, "per_token": top_k, "width": sizes.intermediate}
    return ({"experts": experts} if top_k else {}) | {
        "parameters": sum(math.prod(shape) for name, shape in shapes.items() if name not in shared),
        "layers": sizes.layers,
        "vocab_size": sizes.vocabulary,
        "max_positions": sizes.positions,
        "attention": {
            "kind": sizes.heads.kind,
            **asdict(sizes.heads),
            "evidence": spec.head_evidence,
        },
        "attention_windows": runtime_windows(spec),
        "tp_sizes": valid_tp_sizes(spec),
        "max_pp_size": max(pp_sizes),
        **({"pp_sizes": pp_sizes} if len(pp_sizes) < most_stages(spec) else {}),
        "gpu_memory": {
            "weight_bytes": weight_bytes(spec, Layout(), Scheme()),
            "kv_cache_bytes_per_token": kv_bytes(spec, Layout(), Scheme()),
        },
    }
