"""What earlier releases wrote, and the names that they exported. The samples are never edited."""

import inspect
import json
import shutil
from pathlib import Path

import numpy as np
import torch
from support.models import edited_tensors, make_adapter, make_model, read_json
from support.processes import TESTS

import llmconv
from llmconv.folders import local_folder
from llmconv.manifest import read_manifest

SAMPLES = TESTS / "samples"


def make_sample_model():
    """The model behind the samples. RandomState's numbers are the same in every release."""
    base = make_model(Path("base"), "mistral", hidden_size=32, num_hidden_layers=1, vocab_size=24)
    make_adapter(Path("lora"), base)
    chance = np.random.RandomState(0)
    for file in ("base/model.safetensors", "lora/adapter_model.safetensors"):
        with edited_tensors(Path(file)) as tensors:
            for name in sorted(tensors):
                tensors[name].copy_(torch.from_numpy(chance.normal(0, 0.3, tensors[name].shape)))


def test_a_golden_file_of_format_1():
    make_sample_model()
    for adapter, verdict in (("lora", "verified"), (None, "mismatch")):
        llmconv.convert(model_dir="base", adapter_dir=adapter, force=True)
        result = llmconv.validate(
            golden=SAMPLES / "golden-1.safetensors", checkpoint_dir="trt_ckpt"
        )
        assert result.verdict == verdict


def test_a_manifest_of_format_1():
    shutil.copy(SAMPLES / "manifest-1.json", "llmconv.json")
    manifest = read_manifest(local_folder("."))
    assert manifest.model_dump(exclude_none=True) == read_json(Path("llmconv.json"))


def test_a_recipe_of_format_1(base, adapter):
    result = llmconv.run(shutil.copy(SAMPLES / "recipe-1.yaml", "."), dry_run=True)
    assert [stage.verdict for stage in result.stages] == ["planned"] * 5


def public_names():
    """By exported name: a function's arguments, or a result's fields."""
    exported = {name: getattr(llmconv, name) for name in llmconv.__all__ if name != "__version__"}
    return {name: list(inspect.signature(value).parameters) for name, value in exported.items()}


def test_no_public_name_has_gone():
    now = public_names()
    for name, parts in json.loads((SAMPLES / "interface-1.json").read_text()).items():
        assert set(parts) <= set(now[name]), name
