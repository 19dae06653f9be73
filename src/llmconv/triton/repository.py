"""The files of a Triton model repository for one engine.

It has three models. `tensorrt_llm` is the engine in NVIDIA's backend, and takes token ids. `text`
and `text_stream` are llmconv's own, in Python. They take text and call the first.
"""

import hashlib
import math
from collections.abc import Sequence
from importlib import resources

from llmconv.files.documents import Json, read_bytes
from llmconv.triton.capacity import LoraCache
from llmconv.triton.pbtxt import Name, to_pbtxt
from llmconv.trtllm.engine import Engine

ENGINE_MODEL = "tensorrt_llm"  # NVIDIA's launcher loads only this name on ranks above 0
TEXT_MODEL, STREAMING_MODEL = "text", "text_stream"

_TRITON_TYPES = {"float16": "FP16", "bfloat16": "BF16", "float32": "FP32"}
_ENGINE_SETTINGS = {
    "end_id": "INT32",
    "pad_id": "INT32",
    "temperature": "FP32",
    "runtime_top_k": "INT32",
    "runtime_top_p": "FP32",
    "repetition_penalty": "FP32",
    "seed": "UINT64",
    "return_log_probs": "BOOL",
    "streaming": "BOOL",
    "stop": "BOOL",
}
_TEXT_INPUTS = {
    "text_input": "STRING",
    "chat": "BOOL",
    "messages": "STRING",
    "max_tokens": "INT32",
    "temperature": "FP32",
    "top_k": "INT32",
    "top_p": "FP32",
    "repetition_penalty": "FP32",
    "seed": "UINT64",
}
_NO_BYTECODE = (
    b"This file keeps Python from writing a folder of this name, which llmconv would not replace.\n"
)


def repository_files(engine: Engine, engine_path: str, lora: LoraCache | None) -> dict[str, bytes]:
    """Return each file's contents, by its path. `engine_path` is where Triton finds the engine."""
    files = {
        f"{ENGINE_MODEL}/config.pbtxt": _config_bytes(_engine_config(engine, engine_path, lora)),
        # Triton needs a version's folder, and many tools do not copy an empty one.
        f"{ENGINE_MODEL}/1/README": b"The engine is at gpt_model_path, in ../config.pbtxt.\n",
    }
    source = resources.files(__package__).joinpath("text_model.py").read_bytes()
    for name in (TEXT_MODEL, STREAMING_MODEL):
        files[f"{name}/config.pbtxt"] = _config_bytes(_text_config(name, engine, engine_path))
        files[f"{name}/1/model.py"] = source
        files[f"{name}/1/__pycache__"] = _NO_BYTECODE
    return files


def _engine_config(engine: Engine, engine_path: str, lora: LoraCache | None) -> Json:
    batch, ragged = engine.build.max_batch_size, {"allow_ragged_batch": True}
    scalar: Json = {"reshape": {"shape": []}}
    inputs = [
        _tensor("input_ids", "INT32", [-1], **ragged),
        _tensor("input_lengths", "INT32", [1], **scalar),
        _tensor("request_output_len", "INT32", [1], **scalar),
        _optional("stop_words_list", "INT32", [2, -1], **ragged),
        *(_optional(name, kind, [1], **scalar) for name, kind in _ENGINE_SETTINGS.items()),
    ]
    parameters = {
        "gpt_model_type": "inflight_fused_batching",
        "gpt_model_path": engine_path,
        "exclude_input_in_output": "true",
        "enable_kv_cache_reuse": str(engine.served.kv_cache_config.enable_block_reuse).lower(),
        # The backend does not start without these three, though only guided decoding uses them.
        "tokenizer_dir": "",
        "xgrammar_tokenizer_info_path": "",
        "guided_decoding_backend": "",
    }
    if engine.windows:
        parameters["max_attention_window_size"] = ",".join(map(str, engine.windows))
    if lora:
        inputs += [
            _optional("lora_task_id", "UINT64", [1], **scalar),
            _optional("lora_weights", _TRITON_TYPES[engine.config.dtype], [-1, -1], **ragged),
            _optional("lora_config", "INT32", [-1, 3], **ragged),
        ]
        parameters |= {
            "lora_cache_max_adapter_size": str(lora.max_rank),
            "lora_cache_gpu_memory_fraction": f"{math.ceil(lora.gpu_share * 1e6) / 1e6:.6f}",
            "lora_cache_host_memory_bytes": str(lora.host_bytes),
        }
    return {
        "name": ENGINE_MODEL,
        "backend": "tensorrtllm",
        "max_batch_size": batch,
        "model_transaction_policy": {"decoupled": True},
        "dynamic_batching": {"preferred_batch_size": [batch], "max_queue_delay_microseconds": 0},
        "input": inputs,
        "output": [
            _tensor("output_ids", "INT32", [-1, -1]),
            _tensor("sequence_length", "INT32", [-1]),
            _tensor("cum_log_probs", "FP32", [-1]),
            _tensor("output_log_probs", "FP32", [-1, -1]),
        ],
        "parameters": _parameters(parameters),
    }


def _text_config(name: str, engine: Engine, engine_path: str) -> Json:
    """Return a text model's config. Triton streams only from a model that is decoupled."""
    inputs = [_optional(key, kind, [1]) for key, kind in _TEXT_INPUTS.items()]
    if engine.build.takes_lora:  # these have the shapes of an exported adapter's two files
        inputs += [
            _optional("lora_task_id", "UINT64", [1]),
            _optional("lora_weights", _TRITON_TYPES[engine.config.dtype], [1, -1, -1]),
            _optional("lora_config", "INT32", [1, -1, 3]),
        ]
    build, engine_config = engine.build, read_bytes(engine.folder.path("config.json"))
    parameters = {
        "engine_model": ENGINE_MODEL,
        "engine_path": engine_path,
        "engine_config_sha256": hashlib.sha256(engine_config).hexdigest(),
        "max_batch_size": str(build.max_batch_size),
        "max_seq_len": str(build.max_seq_len),
        "max_prompt_len": str(min(build.longest_prompt, build.max_seq_len - 1)),
    }
    return {
        "name": name,
        "backend": "python",
        "max_batch_size": 0,  # a request is one prompt; the engine batches them
        "model_transaction_policy": {"decoupled": name == STREAMING_MODEL},
        "input": inputs,
        "output": [_tensor("text_output", "STRING", [1]), _tensor("finish_reason", "STRING", [1])],
        "parameters": _parameters(parameters),
    }


def _config_bytes(config: Json) -> bytes:
    one_instance = {"instance_group": [{"count": 1, "kind": Name("KIND_CPU")}]}
    return f"# Written by llmconv export-triton.\n{to_pbtxt(config | one_instance)}".encode()


def _tensor(name: str, kind: str, dims: Sequence[int], **settings: object) -> Json:
    return {"name": name, "data_type": Name(f"TYPE_{kind}"), "dims": list(dims), **settings}


def _optional(name: str, kind: str, dims: Sequence[int], **settings: object) -> Json:
    return _tensor(name, kind, dims, optional=True, **settings)


def _parameters(values: dict[str, str]) -> list[Json]:
    return [{"key": key, "value": {"string_value": text}} for key, text in values.items()]
