"""The double of TensorRT-LLM's runtime owes nothing to llmconv, yet computes what it expects."""

import ast
from pathlib import Path

import pytest
import torch
from support.models import edited_tensors, make_adapter
from support.processes import TESTS, needs_mpi
from support.quantized import make_quantizable, write_samples
from support.verdicts import failed

import llmconv


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module or ""


@pytest.mark.any_libraries
def test_no_double_imports_llmconv():
    """Otherwise an engine would be compared with itself. The tests' own helpers import it too."""
    files = list((TESTS / "doubles").rglob("*.py"))
    packages = {name.partition(".")[0] for path in files for name in imported_by(path)}
    assert "transformers" in packages
    assert packages.isdisjoint({"llmconv", "support", "conftest"})


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("doubled")
    make_quantizable(folder / "base")
    write_samples(folder / "samples")
    write_samples(folder / "prompts", [list(range(5, 45))])
    llmconv.golden(model_dir=folder / "base", prompts=folder / "prompts", output=folder / "golden")
    return folder


@needs_mpi
@pytest.mark.slow_except("int4")
@pytest.mark.parametrize("scheme", ["int8", "fp8", "int4"])
def test_a_quantized_engine_is_judged_by_its_own_weights(made, doubles, forked, scheme):
    """The checkpoint stays right, so only the engine's logits can show the damage."""
    options = {"int4": {"group_size": 64}}.get(scheme, {})
    options |= {"quantize": scheme, "kv_cache_dtype": "fp8", "calibration": made / "samples"}
    llmconv.convert(model_dir=made / "base", tp_size=2, **options)
    llmconv.build(gather_context_logits=True)
    inputs = {"golden": made / "golden", "engine_dir": "trt_engine"}
    assert llmconv.validate(**inputs).verified
    with edited_tensors(Path("trt_engine/rank1.engine")) as tensors:
        codes = tensors["transformer.layers.0.mlp.proj.weight"].view(torch.uint8)
        codes.copy_(codes.roll(1, 0))
    wrong = failed(llmconv.validate(**inputs))
    assert "kl" in wrong
    assert "checkpoint_faults" not in wrong


@needs_mpi
def test_an_adapter_on_more_ranks_than_kv_heads(made, doubles, forked):
    base = make_quantizable(Path("base").absolute(), num_key_value_heads=1)
    make_adapter(Path("alice"), base, strength=0.05)
    llmconv.convert(model_dir=base, tp_size=2)
    llmconv.export_lora(adapter_dir="alice")
    llmconv.build(lora_dir="trt_lora", gather_context_logits=True)
    subject = {"engine_dir": "trt_engine", "lora_dir": "trt_lora/alice"}
    assert llmconv.validate(adapter_dir="alice", prompts=made / "prompts", **subject).verified
