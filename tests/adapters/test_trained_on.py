"""--trained-on, against real bitsandbytes."""

from pathlib import Path

import bitsandbytes as bnb
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.models import contents, load, logits, lora, make_adapter, make_model, read_json

import llmconv
from llmconv.adapters import nf4

OLD_TRANSFORMERS = transformers.__version__.startswith("4.")
KINDS = ["nf4", "nf4-double"]


def load_in_4bit(folder, kind):
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=kind != "nf4"
    )
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        quantization_config=settings,
        dtype=torch.float32,
        device_map="cpu",
        attn_implementation="eager",
    )


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("shape", [(1, 5), (33, 7), (96, 100), (1536, 576), (2100, 4544)])
def test_the_round_trip_has_bitsandbytes_bits(shape, double):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    weight[1::40] = 0
    packed, state = bnb.functional.quantize_4bit(
        weight, quant_type="nf4", compress_statistics=double
    )
    theirs = bnb.functional.dequantize_4bit(packed, state).numpy().ravel()
    flat = weight.numpy().ravel()
    ours = nf4.round_trip(flat, nf4.double_quantized(nf4.scales_of(flat)) if double else None)
    assert np.array_equal(ours, theirs)


@pytest.mark.slow_except("llama-*", "gpt2-*", "falcon-*")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "model",
    [
        {"hidden_size": 72, "intermediate_size": 4002},  # groups straddle rows, and blocks
        {"family": "gpt2", "hidden_size": 264},
        {"family": "opt", "word_embed_proj_dim": 32},
        {"family": "gpt_neox"},
        {"family": "gptj"},
        {"family": "phi3"},
        {"family": "gemma2"},
        {"family": "cohere"},
        {"family": "mpt"},
        pytest.param(
            {"family": "falcon"},
            marks=pytest.mark.skipif(not OLD_TRANSFORMERS, reason="5 leaves Falcon unquantized"),
        ),
    ],
    ids=lambda model: model.get("family", "llama"),
)
def test_exactly_the_weights_that_transformers_quantizes_are_rounded(model, kind):
    base = make_model(Path("base"), **model)
    make_adapter(Path("lora"), base, strength=0)
    merged = llmconv.merge(adapter_dir="lora", dtype="float32", trained_on=kind).output_dir
    ours, quantized = load(merged), 0
    for name, theirs in load_in_4bit(base, kind).named_parameters():
        if isinstance(theirs, bnb.nn.Params4bit):
            # Decode it as one row: with AVX-512, a group that spans two is decoded wrongly.
            shape, state = theirs.quant_state.shape, theirs.quant_state
            state.shape = torch.Size([1, shape.numel()])
            theirs = bnb.functional.dequantize_4bit(theirs.data, state).view(shape)
            theirs = theirs.T if model.get("family") == "gpt2" else theirs
            quantized += 1
        assert torch.equal(ours.get_parameter(name), theirs), name
    assert quantized >= 8


@pytest.mark.parametrize(("kind", "use_dora"), [("nf4", True), ("nf4-double", False)])
def test_the_merge_is_the_model_that_was_trained(kind, use_dora):
    base = make_model(Path("base"), intermediate_size=128)  # so that no group spans two rows
    make_adapter(Path("lora"), base, lora(use_dora=use_dora), strength=0.05)
    # In training mode, since some processors repack the weights for inference.
    live = logits(peft.PeftModel.from_pretrained(load_in_4bit(base, kind), "lora").train())
    llmconv.merge(adapter_dir="lora", dtype="float32", trained_on=kind, output_dir="rounded")
    llmconv.merge(adapter_dir="lora", dtype="float32", output_dir="plain")
    assert (logits(load(Path("rounded"))) - live).abs().max() < 1e-3
    assert (logits(load(Path("plain"))) - live).abs().max() > 0.1


def test_one_pass_gives_the_bytes_of_two_and_next_commands_keep_the_flag(base, adapter):
    given = {"model_dir": base, "adapter_dir": adapter, "trained_on": "nf4-double"}
    plan = llmconv.merge(**given, dry_run=True)
    merged = llmconv.merge(**given).output_dir
    two = llmconv.convert(model_dir=merged, output_dir="two")
    one = llmconv.convert(**given, threads=1)
    assert contents(one.output_dir) == contents(two.output_dir)
    builds = [llmconv.build(checkpoint_dir=r.output_dir, dry_run=True) for r in (one, two)]
    for result in (plan, one, two, *builds):
        assert "--trained-on nf4-double" in result.next_command


@pytest.mark.slow_except("*gpt2*-nf4")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "model",
    [{"hidden_size": 72, "intermediate_size": 4002}, {"family": "gpt2", "hidden_size": 24}],
    ids=str,
)
def test_validate_tells_the_rounded_base_from_the_others(cli, model, kind):
    make_adapter(Path("lora"), make_model(Path("base"), **model), strength=0.05)
    given = ["--adapter-dir", "lora", "--trained-on", kind]
    cli("convert", *given, "--tp-size", 2)
    Path("p.jsonl").write_text("[5, 6, 7, 8]")
    cli("golden", *given, "--output", "g", "--prompts", "p.jsonl")
    assert cli("inspect", "g", "--json").json["facts"]["trained_on"] == kind
    cli("validate", *given, "--checkpoint-dir", "trt_ckpt", "--prompts", "p.jsonl")
    for other in {None, *KINDS} - {kind}:
        wrong = llmconv.merge(adapter_dir="lora", trained_on=other, force=True).output_dir
        result = llmconv.validate(golden="g", merged_dir=wrong)
        assert result.verdict == "mismatch"
        assert any("--trained-on" in warning for warning in result.warnings)


def test_the_cache_keeps_the_two_bases_apart(base, adapter):
    given = {"model_dir": base, "adapter_dir": adapter}
    merged = llmconv.merge(**given).output_dir
    assert llmconv.validate(**given, merged_dir=merged).verified
    assert not llmconv.validate(**given, merged_dir=merged, trained_on="nf4").verified


def test_a_recipe_merges_again_when_the_key_is_added(base, adapter):
    Path("r.yaml").write_text("model_dir: base\nadapter_dir: lora\noutput_dir: out\n")
    weights, options = [], []
    for overrides in ({}, {"trained_on": "nf4"}):
        assert not llmconv.run("r.yaml", overrides=overrides, until="merge").stages[0].reused
        weights.append(load_file("out/merged/model.safetensors"))
        options.append(read_json(Path("out/merged/llmconv.json"))["options"])
    assert options == [{"dtype": "bfloat16"}, {"dtype": "bfloat16", "trained_on": "nf4"}]
    assert sum(not tensor.equal(weights[1][name]) for name, tensor in weights[0].items()) == 14


def test_what_cannot_be_rounded(refused, base):
    assert "no adapter" in refused("convert", "--model-dir", base, "--trained-on", "nf4")
    experts = make_model(Path("moe"), "mixtral", intermediate_size=32, num_key_value_heads=2)
    make_adapter(Path("lora"), experts, lora(target_modules=["q_proj"]))
    assert "dequantize()" in refused("merge", "--adapter-dir", "lora", "--trained-on", "nf4")
