"""What earlier releases wrote still opens. The samples are never edited."""

import shutil
from pathlib import Path

import pytest
from support.models import make_adapter, read_json
from support.processes import TESTS
from support.quantized import make_quantizable
from support.sample_model import make_sample_model

import llmconv
from llmconv.files.folders import local_folder
from llmconv.store.manifest import read_manifest

SAMPLES = TESTS / "samples"


@pytest.mark.parametrize("version", ["1", "2", "2-lengths", "2-files"])
def test_a_golden_file(version):
    make_sample_model()
    for adapter, verdict in (("lora", "verified"), (None, "mismatch")):
        llmconv.convert(model_dir="base", adapter_dir=adapter, force=True)
        result = llmconv.validate(
            golden=SAMPLES / f"golden-{version}.safetensors", checkpoint_dir="trt_ckpt"
        )
        assert result.verdict == verdict
        assert any("format 1" in note for note in result.notes) is (version == "1")


@pytest.mark.parametrize("sample", ["manifest-1.json", "manifest-1-fp8.json"])
def test_a_manifest_of_format_1(sample):
    shutil.copy(SAMPLES / sample, "llmconv.json")
    manifest = read_manifest(local_folder("."))
    assert manifest.model_dump(exclude_none=True) == read_json(Path("llmconv.json"))


def test_a_recipe_of_format_1(base, adapter):
    result = llmconv.run(shutil.copy(SAMPLES / "recipe-1.yaml", "."), dry_run=True)
    assert [stage.verdict for stage in result.stages] == ["planned"] * 5


def test_a_recipe_that_quantizes_and_serves_adapters():
    make_adapter(Path("alice"), make_quantizable(Path("base").absolute()))
    recipe = shutil.copy(SAMPLES / "recipe-1-served.yaml", ".")
    result = llmconv.run(recipe, dry_run=True)
    assert [(each.name, each.stages[0].verdict) for each in result.adapters] == [
        ("alice", "planned")
    ]


@pytest.mark.parametrize("subject", ["checkpoint_dir", "merged_dir"])
def test_a_qwen3_golden_file_from_before_its_epsilon_was_folded(subject):
    make_sample_model("qwen3", head_dim=8)
    write = llmconv.convert if subject == "checkpoint_dir" else llmconv.merge
    output = write(model_dir="base", adapter_dir="lora").output_dir
    golden = SAMPLES / "golden-1-qwen3.safetensors"
    assert llmconv.validate(golden=golden, **{subject: output}).verified


@pytest.mark.parametrize(("family", "settings"), [("gemma2", {"head_dim": 8}), ("bloom", {})])
def test_a_golden_file_from_before_its_family_could_be_converted(family, settings):
    make_sample_model(family, **settings)
    merged = llmconv.merge(model_dir="base", adapter_dir="lora").output_dir
    golden = SAMPLES / f"golden-1-{family}.safetensors"
    assert llmconv.validate(golden=golden, merged_dir=merged).verified


def test_the_sketches_of_a_quantized_folder():
    make_sample_model()
    folder = llmconv.merge(model_dir="base", adapter_dir="lora", quantize="fp8-dynamic").output_dir
    shutil.copy(SAMPLES / "fp8-dynamic.sketches", folder / "llmconv.sketches")
    result = llmconv.validate(golden=SAMPLES / "golden-2-files.safetensors", merged_dir=folder)
    assert (result.verdict, result.limits) == ("verified", ())
    assert "wrong_source_rows" in [check.name for check in result.checks]
