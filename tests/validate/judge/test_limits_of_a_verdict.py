"""What no flag can verify, what a verdict says that it lacks, and odd models that are right."""

from pathlib import Path

import pytest
import torch
import transformers
from support.bpe import make_bpe_tokenizer
from support.models import FAMILIES, MIXTURES, edit_json, edited_tensors, make_adapter, make_model
from support.quantized import SAMPLES, make_quantizable, write_samples
from support.verdicts import failed

import llmconv
from llmconv.validate.golden.loading import load_golden
from llmconv.validate.subjects import engine


@pytest.mark.parametrize(
    ("flag", "value", "check"),
    [
        ("max_kl", 1e-6, "kl"),
        ("max_logit_error", 1e-3, "max_logit_error"),
        ("max_hidden_error", 1e-4, "hidden_error"),
    ],
)
def test_a_users_bound_applies_to_the_whole_distance(base, adapter, flag, value, check):
    llmconv.merge(adapter_dir=adapter)
    assert llmconv.validate(adapter_dir=adapter, merged_dir="merged-bf16").verified
    assert check in failed(
        llmconv.validate(adapter_dir=adapter, merged_dir="merged-bf16", **{flag: value})
    )


def test_a_small_max_kl_does_not_verify_a_model_that_is_too_noisy():
    make_model(base := Path("base"), dtype=torch.float32, std=0.8)
    llmconv.convert(model_dir=base, dtype="bfloat16")
    verdicts = [
        llmconv.validate(model_dir=base, checkpoint_dir="trt_ckpt", max_kl=bound).verdict
        for bound in (None, 1e-4, 100)
    ]
    assert verdicts == ["inconclusive", "mismatch", "verified"]


def test_an_engine_whose_settings_cannot_be_compared(base, doubles, forked, monkeypatch):
    llmconv.convert(model_dir=base)
    llmconv.build()
    assert llmconv.validate(model_dir=base, engine_dir="trt_engine").verified
    monkeypatch.setattr(engine, "settings_of", lambda *_: None)
    assert llmconv.validate(model_dir=base, engine_dir="trt_engine").verdict == "inconclusive"


def test_another_tools_folder_verifies_and_says_what_it_lacks():
    make_bpe_tokenizer(make_model(base := Path("base"), vocab_size=272))
    make_adapter(Path("lora"), base).merge_and_unload().bfloat16().save_pretrained("theirs")
    edit_json(Path("theirs/generation_config.json"), do_sample=True, temperature=0.6)
    result = llmconv.validate(adapter_dir="lora", merged_dir="theirs")
    assert result.verified
    assert "it has no tokenizer" in result.summary
    assert any("temperature is 0.6" in note for note in result.notes)
    transformers.AutoTokenizer.from_pretrained(base, pad_token="</s>").save_pretrained("theirs")
    result = llmconv.validate(adapter_dir="lora", merged_dir="theirs")
    assert (result.verdict, result.limits) == ("verified", ())


@pytest.mark.slow_except("gpt2", "gemma2")
@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - MIXTURES.keys()))
def test_each_familys_settings_are_checked_apart_from_noise(family):
    make_quantizable(base := Path("base"), family)
    llmconv.golden(model_dir=base, output="golden", prompts=write_samples(Path("p"), [[5, 6] * 9]))
    # A random model repeats one token, which the scales must cover.
    answered = [list(prompt.fed) for prompt in load_golden(Path("golden")).rows.prompts]
    samples = write_samples(Path("samples"), SAMPLES + answered)
    llmconv.convert(model_dir=base, quantize="fp8", calibration=samples)
    result = llmconv.validate(golden="golden", checkpoint_dir="trt_ckpt", max_kl=100)
    assert result.verified, result.causes
    assert "settings_logit_error" in {check.name for check in result.checks}
    if family == "phi3":  # any other activation would not fit its fused matrix, and is refused
        return
    edit_json(Path("trt_ckpt/config.json"), hidden_act="quick_gelu")  # within 2% of GELU
    result = llmconv.validate(golden="golden", checkpoint_dir="trt_ckpt", max_kl=100)
    assert "settings_logit_error" in failed(result)
    assert any("the activation function" in cause for cause in result.causes)


@pytest.mark.parametrize(
    ("options", "factors"),
    [
        ({"quantize": "fp8", "kv_cache_dtype": "fp8"}, torch.zeros(256)),
        ({"quantize": "int4", "dtype": "float16"}, torch.logspace(0, -9, 256)),
    ],
    ids=["a silent MLP", "rows that are nearly zero"],
)
def test_dead_neurons_are_no_fault(options, factors):
    make_quantizable(base := Path("base"))
    with edited_tensors(base / "model.safetensors") as tensors:
        tensors["model.layers.0.mlp.up_proj.weight"] *= factors[:, None].bfloat16()
    llmconv.convert(model_dir=base, calibration=write_samples(Path("samples")), **options)
    llmconv.golden(model_dir=base, output="golden")
    for reference in ({"model_dir": base}, {"golden": "golden"}):
        result = llmconv.validate(**reference, checkpoint_dir="trt_ckpt", max_kl=100)
        assert result.verified, result.causes
