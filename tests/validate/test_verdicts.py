"""validate's options, its verdicts, and the checks that it runs or lists as not run."""

import shutil
from pathlib import Path

import pytest
import torch
from support.models import (
    edit_json,
    edited_tensors,
    load,
    make_model,
)

import llmconv
from llmconv.validate.subjects import readable

CHECKPOINT = ["--checkpoint-dir", "trt_ckpt"]


@pytest.mark.parametrize(
    "words",
    [
        ["--model-dir", "base"],
        CHECKPOINT,
        ["--model-dir", "base", "--golden", "g", *CHECKPOINT],
        ["--model-dir", "base", "--merged-dir", "base", *CHECKPOINT],
        ["--golden", "g", "--prompts", "p", *CHECKPOINT],
        ["--model-dir", "base", *CHECKPOINT, "--report", "r.pdf"],
        ["--model-dir", "base", *CHECKPOINT, "--report", "base/config.json"],
        ["--model-dir", "base", *CHECKPOINT, "--runtime", "trtllm"],
        ["--model-dir", "base", *CHECKPOINT, "--min-top1", "95"],
    ],
)
def test_wrong_usage(cli, refused, base, words):
    cli("convert", "--model-dir", base)
    assert refused("validate", *words).startswith("error: ")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_never_falls_back_to_the_cpu(cli, base):
    assert (
        "--device cuda needs a GPU"
        in cli("golden", "--model-dir", base, "--output", "g", "--device", "cuda", code=3).err
    )
    cli("validate", "--model-dir", base, "--merged-dir", base, "--device", "cuda", code=3)


def test_a_dtype_that_is_too_noisy_is_inconclusive(cli, tmp_path):
    model = make_model(tmp_path / "model", "gpt_neox", torch.float16)
    with edited_tensors(
        model / "model.safetensors"
    ) as tensors:  # a large common part, as in Pythia
        tensors[
            next(name for name in tensors if name in ("embed_out.weight", "lm_head.weight"))
        ] += 40
    cli("convert", "--model-dir", model, "--dtype", "float16")
    cli("validate", "--model-dir", model, *CHECKPOINT)
    cli("convert", "--model-dir", model, "--dtype", "bfloat16", "--force")
    result = cli("validate", "--model-dir", model, *CHECKPOINT, "--json", code=1).json
    assert result["verdict"] == "inconclusive"
    assert "--dtype float16" in result["causes"][0]


def test_a_folder_is_judged_by_its_contents(cli, base):
    cli("convert", "--model-dir", base)
    words = ["validate", "--model-dir", base, *CHECKPOINT]
    assert "warning" not in cli(*words).err
    edit_json(base / "config.json", use_cache=False)
    assert "names other files" in cli(*words).err
    Path("trt_ckpt/llmconv.json").write_text("{")
    assert "so it is ignored" in cli(*words).err
    Path("trt_ckpt/llmconv.json").unlink()
    assert "warning" not in cli(*words).err


def test_a_merged_folder_with_a_wrong_config_fails(base):
    other = shutil.copytree(base, Path("other"))
    edit_json(other / "config.json", "rope_parameters", rope_theta=500.0)
    assert load(other).config.to_dict() != load(base).config.to_dict()
    result = llmconv.validate(model_dir=base, merged_dir=other)
    assert (result.verdict, result.first_divergence.part) == ("mismatch", "attention")


def test_a_large_model_runs_fewer_tokens_on_the_cpu(base, adapter, monkeypatch):
    monkeypatch.setattr(readable, "_LARGE_MODEL", 0)
    for given, verdict in ((adapter, "verified"), (None, "mismatch")):
        llmconv.convert(model_dir=base, adapter_dir=given, force=True)
        result = llmconv.validate(adapter_dir=adapter, checkpoint_dir="trt_ckpt")
        assert (result.verdict, result.prompt_positions, result.decode_positions) == (
            verdict,
            96,
            6,
        )
        assert "adapter_missing_in_logits" in [check.name for check in result.not_run]
    assert "bare base" in result.causes[0]
    assert llmconv.golden(adapter_dir=adapter, output="golden").positions == 572


def test_hidden_states_are_compared_whatever_the_mlp_is_called(tmp_path):
    model = make_model(tmp_path / "model", "mpt")  # its MLP is "ffn"
    result = llmconv.validate(model_dir=model, merged_dir=model)
    assert result.verified
    assert "hidden_error" in [check.name for check in result.checks]


def test_a_check_that_cannot_run_is_listed(tmp_path):
    model = make_model(tmp_path / "model", "mamba")  # it has no tokenizer
    result = llmconv.validate(model_dir=model, merged_dir=model)
    assert result.verified
    assert "wrong_chat_template" in [check.name for check in result.not_run]
