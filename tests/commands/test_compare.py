"""`compare` must predict what `validate` finds in the output that its command writes."""

import shlex
from pathlib import Path

import pytest
from support.models import make_adapter, make_model
from support.quantized import SAMPLES, make_quantizable, write_samples

import llmconv
from llmconv.commands import compare
from llmconv.kernels import GPU_KINDS, GPUKind

WIDE_HEADS = {"head_dim": 64, "num_attention_heads": 4, "num_key_value_heads": 2}


def compared(base, **more):
    make_adapter(Path("lora"), base.absolute(), strength=0.03)
    data = {
        "calibration": write_samples(Path("s")),
        "prompts": write_samples(Path("p"), SAMPLES[:3]),
    }
    before = set(Path().iterdir())
    result = llmconv.compare(adapter_dir="lora", **data, **more)
    assert set(Path().iterdir()) == before
    return result, {row.name.partition(" in ")[0]: row for row in result.schemes}


def assert_validate_agrees(cli, row):
    samples = [] if "fp8-" in row.flags else ["--calibration", "s"]
    output = ["--output-dir", row.commands[0], "--force"]
    cli(row.commands[0], "--adapter-dir", "lora", *samples, *output, *row.flags.split())
    subject = {"checkpoint_dir" if row.commands[0] == "convert" else "merged_dir": row.commands[0]}
    cost = llmconv.validate(adapter_dir="lora", prompts="p", **subject).quantization
    assert cost.kl == pytest.approx(row.cost.kl, rel=0.1)
    assert cost.adapter_effect_left == pytest.approx(1, abs=0.15)


def test_every_scheme_of_a_model_with_an_engine(cli):
    result, rows = compared(make_quantizable(Path("base"), **WIDE_HEADS), gpu="L4")
    in_order = ["16 bits", "int8", "fp8", "fp8, fp8 KV cache", "int4", "nvfp4"]
    costs = [rows[name].cost.kl for name in in_order]
    assert costs == sorted(costs)
    assert rows["fp8-block"].commands == rows["fp8-dynamic"].commands == ("merge",)
    plain, int8, fp8, with_cache, int4, _ = map(rows.get, in_order)
    assert plain.weight_bytes > int8.weight_bytes > int4.weight_bytes
    assert rows["fp8-dynamic"].weight_bytes == pytest.approx(fp8.weight_bytes, rel=0.03)
    assert rows["fp8-dynamic"].kv_cache_bytes_per_token == fp8.kv_cache_bytes_per_token
    assert 2 * with_cache.kv_cache_bytes_per_token == fp8.kv_cache_bytes_per_token
    assert ("A100" in fp8.gpus, "B200" in fp8.gpus, "B200" in int4.gpus) == (False, True, False)
    assert result.best_fit == "16 bits"
    for row in (with_cache, int4, rows["fp8-block"]):
        assert_validate_agrees(cli, row)


def test_a_mixture_without_an_engine_and_the_best_that_fits(cli, monkeypatch):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_key_value_heads": 2}
    base = make_model(
        Path("base"), "olmoe", std=0.07, num_experts=8, num_experts_per_tok=2, **sizes
    )
    in_floats = (base / "model.safetensors").stat().st_size
    small = GPUKind("A10G", 86, 0.5 * in_floats / 2**30)
    monkeypatch.setattr(compare, "GPU_KINDS", (small, *GPU_KINDS))
    result, rows = compared(base, gpu="a10g")
    assert rows["int8"].refused
    assert rows["16 bits"].cost.kl < rows["fp8-dynamic"].cost.kl < rows["int4"].cost.kl
    assert result.best_fit == "int4 in groups of 128"
    cli(*shlex.split(result.next_command)[1:])
    assert Path("merged-int4/model.safetensors").stat().st_size == rows["int4"].weight_bytes
    assert_validate_agrees(cli, rows["nvfp4"])


def test_compare_says_why_a_scheme_does_not_fit(cli, base):
    out = cli("compare", "--model-dir", base, "--calibration", write_samples(Path("s"))).out
    assert "\n  fp8 " in out
    assert "no int4: " in out
    assert "is [96, 128]" in out
