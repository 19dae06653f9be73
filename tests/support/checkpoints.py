"""Checkpoints for the tests of `build`."""

import shutil
from pathlib import Path

import pytest

import llmconv
from llmconv.build.plan import plan_build
from llmconv.options import BuildOptions
from llmconv.trtllm.config import CheckpointConfig
from support.models import edit_json

CONFIG = Path("trt_ckpt/config.json")
LLAMA_8B = {
    "architecture": "LlamaForCausalLM",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "position_embedding_type": "rope_gpt_neox",
}


def converted_once(make=None, **options):
    """A fixture that puts a copy of one conversion at trt_ckpt. By default it is of `base`."""
    made = []

    @pytest.fixture(autouse=True)
    def _checkpoint(_made_once, _own_folders, tmp_path_factory):
        if not made:
            folder = tmp_path_factory.mktemp("converted")
            model = make(folder / "model") if make else _made_once / "base"
            made.append(llmconv.convert(model_dir=model, output_dir=folder / "ckpt", **options))
        shutil.copytree(made[0].output_dir, CONFIG.parent)

    return _checkpoint


def edit_config(*removed, **changes):
    """As another converter might have written it, so with no manifest to disagree."""
    edit_json(CONFIG, *removed, **changes)
    (CONFIG.parent / "llmconv.json").unlink(missing_ok=True)


def planned(options=None, tp_size=1, pp_size=1, weights=16 * 10**9, **changes):
    """The plan for a Llama 3 8B with these changes to its config."""
    mapping = {"tp_size": tp_size, "pp_size": pp_size, "world_size": tp_size * pp_size}
    config = CheckpointConfig.model_validate(LLAMA_8B | {"mapping": mapping} | changes)
    return plan_build(config, BuildOptions(**options or {}), weights)
