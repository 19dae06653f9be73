"""Configs and tokenizers as transformers reads them. No remote code is ever run."""

import logging
import re
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from llmconv.documents import Json, json_bytes
from llmconv.errors import InputError, MachineError
from llmconv.events import warn
from llmconv.folders import Folder
from llmconv.hf.model import Model
from llmconv.hf.naming import NAMINGS
from llmconv.hf.rope import read_rope
from llmconv.hf.tokenizer import tokenizer_files
from llmconv.hf.windows import layer_windows
from llmconv.validate.facts import Facts
from llmconv.weights.source import FLOAT_NAMES, main_dtype

_ROTARY = ("falcon", "gpt_neox", "llama", "mistral", "phi3", "qwen2", "qwen3")
_BIASES = {"QKV": re.compile(r"q_proj|query_key_value|c_attn"), "MLP": re.compile(r"\.mlp\.|\.fc1")}
_EPSILONS = ("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps")


@contextmanager
def quietly() -> Iterator[None]:
    """transformers and PEFT talk a lot about things that we check ourselves."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    logging.getLogger("bitsandbytes").setLevel(
        logging.ERROR
    )  # PEFT imports it, and we never use it
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def require_device(device: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise MachineError(
            "--device cuda needs a GPU that torch can use, and there is none",
            found=f"torch {torch.__version__}",
            fix="use --device cpu, or install a CUDA build of torch on a machine with a GPU",
        )


def load_config(config: Json, where: str) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "config.json").write_bytes(json_bytes(config))
        try:
            return transformers.AutoConfig.from_pretrained(scratch, trust_remote_code=False)
        except Exception as error:  # each config class has its own errors
            raise unusable(where, error) from error


def unusable(where: str, error: Exception) -> InputError:
    return InputError(
        f"transformers {transformers.__version__} cannot make a causal language model of {where}",
        found=" ".join(str(error).split())[:300],
        cause="the reference is transformers' own model, and llmconv never runs remote code",
        fix="correct the config, or install a transformers that has this model",
    )


def load_tokenizer(config: Json, folders: Sequence[Folder]) -> Any:
    files = tokenizer_files(folders)
    if files.vocabulary_owner is None:
        return None
    with tempfile.TemporaryDirectory() as scratch:
        for name, data in (files.contents() | {"config.json": json_bytes(config)}).items():
            (Path(scratch) / name).parent.mkdir(exist_ok=True)
            (Path(scratch) / name).write_bytes(data)
        try:
            return transformers.AutoTokenizer.from_pretrained(scratch, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises plain Exceptions
            warn(f"the tokenizer in {files.vocabulary_owner.label} does not load: {error!s:.200}")
            return None


def facts_of(model: Model, config: Json) -> Facts:
    where, model_type = model.config_label, model.model_type
    loaded = load_config(config, where).get_text_config()
    try:
        layers = loaded.num_hidden_layers
        facts: Json = {
            "model_type": model_type,
            "dtype": FLOAT_NAMES[main_dtype(model.weights.tensors)],
            "vocab_size": loaded.vocab_size,
            "hidden_size": loaded.hidden_size,
            "layers": layers,
            "heads": getattr(loaded, "num_attention_heads", 1),
            "positions": getattr(loaded, "max_position_embeddings", 2048),
            "parameters": model.parameters,
            "windows": layer_windows(config, layers, where),
            "norm_epsilon": next(
                (getattr(loaded, k) for k in _EPSILONS if hasattr(loaded, k)), None
            ),
        }
    except AttributeError as error:
        raise unusable(where, error) from error
    names = [name for name in model.weights.tensors if name.endswith(".bias")]
    facts["biases"] = [part for part, pattern in _BIASES.items() if any(map(pattern.search, names))]
    if model_type not in NAMINGS:
        facts["windows"] = [getattr(loaded, "sliding_window", None)] * layers
    if model_type == "gptj":
        facts |= {"rotary_style": "rope_gptj", "rotary_base": 10000}
    elif model_type in _ROTARY and not config.get("alibi"):
        rope = read_rope(config, where)
        facts |= {"rotary_style": "rope_gpt_neox", "rotary_base": rope.base}
        if rope.kind == "longrope":
            length = rope.scaling.get("original_max_position_embeddings")
            facts |= {"rotary_style": "long_rope", "longrope_length": length}
        elif rope.kind != "default":
            facts["rotary_scaling"] = rope.kind
    return Facts.model_validate(facts)
