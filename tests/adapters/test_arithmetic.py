"""Merging against the live PEFT model. test_adapter_combinations.py draws the forms at random.

Those named here go through validate too, or pin whether the head stays tied.
"""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file
from support.models import contents, load, logits, lora, make_adapter, make_model, read_json

import llmconv

TIED, BIASED = {"tie_word_embeddings": True}, {"attention_bias": True, "mlp_bias": True}
NOT_IN_PEFT_0_18 = ("bias lora_only", "tied ensured", "tokens and head")
BOTH_ENDS = ["embed_tokens", "lm_head"]
GPT2, NEOX = {"family": "gpt2"}, {"family": "gpt_neox"}
OLMO = {"family": "olmo2", "intermediate_size": 96, "num_key_value_heads": 2}
OLMO |= {"tie_word_embeddings": True}


def form(name, config, model=None, tied=None, vocab_size=None):
    too_old = name in NOT_IN_PEFT_0_18 and peft.__version__.startswith("0.18")
    marks = pytest.mark.skipif(too_old, reason="PEFT 0.18 cannot train and save this form")
    return pytest.param(config, model or {}, tied, vocab_size, id=name, marks=marks)


def ia3(targets, feedforward):
    return peft.IA3Config(target_modules=targets, feedforward_modules=feedforward)


FORMS = [
    form("plain", lora()),
    form("rslora", lora(use_rslora=True)),
    form("dora", lora(use_dora=True), BIASED),
    form(
        "patterns",
        lora(
            rank_pattern={"layers.1.*q_proj": 2, "q_proj": 8, "proj": 3},
            alpha_pattern={"(up|v)_proj": 20},
        ),
    ),
    form("some layers", lora(target_modules=["v_proj"], layers_to_transform=[1])),
    form("conv1d", lora(), GPT2, tied=True),
    form("conv1d and head", lora(target_modules=["c_attn", "c_proj", "lm_head"]), GPT2, tied=False),
    form("conv1d dora", lora(use_dora=True), GPT2),
    form("positions", lora(target_modules=["wpe", "c_fc"]), GPT2),
    form("lora_bias", lora(lora_bias=True), BIASED),
    form("bias all", lora(target_modules=["q_proj"], bias="all"), BIASED),
    form("bias lora_only", lora(target_modules=["q_proj", "up_proj"], bias="lora_only"), BIASED),
    form(
        "saved modules", lora(target_modules=["q_proj"], modules_to_save=["mlp", "norm", "lm_head"])
    ),
    form("embedding", lora(target_modules=["embed_tokens", "q_proj"])),
    form("embedding dora", lora(target_modules=["embed_tokens"], use_dora=True)),
    form("tied embedding", lora(target_modules=["embed_tokens"]), TIED, tied=False),
    form("tied head", lora(target_modules=["lm_head"]), TIED, tied=False),
    form("tied both", lora(target_modules=BOTH_ENDS), TIED, tied=False),
    form("tied ensured", lora(target_modules=BOTH_ENDS, ensure_weight_tying=True), TIED, tied=True),
    form("tied saved embedding", lora(modules_to_save=["embed_tokens"]), TIED, tied=False),
    form("tied saved head", lora(modules_to_save=["lm_head"]), TIED, tied=False),
    form(
        "tied saved ensured",
        lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True),
        TIED,
        tied=True,
    ),
    form("tokens", lora(trainable_token_indices=[40, 5, 17])),
    form("tokens tied", lora(trainable_token_indices=[40, 5, 17]), TIED, tied=True),
    form(
        "tokens by module", lora(trainable_token_indices={"embed_tokens": [9, 4], "lm_head": [7]})
    ),
    form(
        "tokens and head",
        lora(target_modules=["lm_head"], trainable_token_indices=[9, 4]),
        TIED,
        tied=False,
    ),
    form("resized", lora(), vocab_size=140),
    form("resized tied", lora(), TIED, tied=True, vocab_size=140),
    form("resized tokens", lora(trainable_token_indices=[139, 5]), TIED, tied=True, vocab_size=140),
    form("resized saved", lora(modules_to_save=["embed_tokens"]), TIED, tied=False, vocab_size=140),
    form(
        "resized embedding", lora(target_modules=["embed_tokens"]), TIED, tied=False, vocab_size=140
    ),
    form("resized head bias", lora(), {"family": "gptj"}, vocab_size=140),
    form("parameters", lora(target_modules=[], target_parameters=["k_proj.weight"])),
    form("ia3", ia3(["k_proj", "v_proj", "down_proj"], ["down_proj"]), BIASED),
    form("ia3 conv1d", ia3(["c_attn", "mlp.c_proj"], ["mlp.c_proj"]), GPT2),
    form(
        "adalora", peft.AdaLoraConfig(target_modules=["q_proj", "up_proj"], init_r=6, total_step=9)
    ),
    form("neox head", lora(target_modules=r".*(dense|lm_head|embed_out)"), NEOX),
    form("unknown family", lora(), OLMO, tied=True),
    form(
        "unknown family untied", lora(target_modules=["embed_tokens", "q_proj"]), OLMO, tied=False
    ),
]


@pytest.mark.slow_except(
    "plain", "dora", "conv1d", "tied head", "tokens", "resized saved", "ia3", "adalora"
)
@pytest.mark.parametrize(("config", "model", "tied", "vocab_size"), FORMS)
def test_the_merge_computes_what_live_peft_does(tmp_path, config, model, tied, vocab_size):
    base = make_model(tmp_path / "base", **model)
    live = make_adapter(tmp_path / "lora", base, config, vocab_size)
    result = llmconv.merge(adapter_dir="lora", dtype="float32")

    assert (logits(load(result.output_dir)) - logits(live)).abs().max() < 1e-4
    assert result.vocab_size == (vocab_size or 131)
    if tied is not None:
        assert read_json(result.output_dir / "config.json")["tie_word_embeddings"] is tied
        assert ("lm_head.weight" in load_file(result.output_dir / "model.safetensors")) is not tied

    # The streamed reference must load each form as PEFT does, or validate would be unusable.
    (tmp_path / "p.jsonl").write_text(json.dumps(list(range(3, 131))))
    checked = llmconv.validate(
        model_dir=base, adapter_dir="lora", merged_dir=result.output_dir, prompts="p.jsonl"
    )
    assert checked.verified, checked
    assert "adapter_missing_in_weights" in [check.name for check in checked.checks]


def test_pruned_adalora_keeps_its_first_scale(tmp_path, base):
    config = peft.AdaLoraConfig(target_modules=["q_proj"], init_r=4, total_step=9)
    live = make_adapter(tmp_path / "unpruned", base, config)
    masks = {0: [True, False, True, False], 1: [False] * 4}
    pattern = {}
    for layer, mask in masks.items():
        live.model.model.layers[layer].self_attn.q_proj.lora_E["default"].data[
            ~torch.tensor(mask)
        ] = 0
        pattern[f"model.layers.{layer}.self_attn.q_proj.lora_E.default"] = mask
    live.peft_config["default"].rank_pattern = pattern
    live.save_pretrained("lora")
    assert {
        tuple(t.shape)
        for n, t in load_file("lora/adapter_model.safetensors").items()
        if "lora_E" in n
    } == {(2, 1), (0, 1)}

    result = llmconv.merge(adapter_dir="lora", dtype="float32")
    assert (logits(load(result.output_dir)) - logits(live)).abs().max() < 1e-4
    assert result.tensors_changed == 1


def test_plain_lora_has_the_weights_of_pefts_bfloat16_merge(base, adapter):
    theirs = peft.PeftModel.from_pretrained(load(base).bfloat16(), adapter).merge_and_unload()
    result = llmconv.merge(model_dir=base, adapter_dir=adapter)
    ours = load_file(result.output_dir / "model.safetensors")
    assert ours.keys() == theirs.state_dict().keys()
    for name, weight in theirs.state_dict().items():
        assert torch.equal(ours[name], weight), name
    assert (result.tensors_changed, result.tensors) == (14, 21)


def test_several_adapters_apply_in_order(tmp_path, base, adapter):
    first = llmconv.merge(model_dir=base, adapter_dir=adapter, output_dir="first", dtype="float32")
    live = make_adapter(
        tmp_path / "second", first.output_dir, lora(use_dora=True), vocab_size=140, seed=2
    )
    both = llmconv.merge(model_dir=base, adapter_dir=[adapter, "second"], dtype="float32")
    assert (logits(load(both.output_dir)) - logits(live)).abs().max() < 1e-4
    assert llmconv.validate(
        model_dir=base, adapter_dir=[adapter, "second"], merged_dir=both.output_dir
    ).verified
    swapped = llmconv.validate(
        model_dir=base, adapter_dir=["second", adapter], merged_dir=both.output_dir
    )
    assert swapped.verdict == "mismatch"


@pytest.mark.slow_except("*-float16")
@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        ({"family": "falcon", "hidden_size": 512}, "bfloat16"),  # several blocks to a matrix
        (
            {"family": "gpt2", "scale_attn_by_inverse_layer_idx": True, "dtype": torch.float32},
            "float16",
        ),
        ({"family": "opt", "word_embed_proj_dim": 32}, "bfloat16"),
    ],
)
def test_one_pass_gives_the_bytes_of_two_at_any_thread_count(tmp_path, model, dtype):
    base = make_model(tmp_path / "base", **model)
    make_adapter(tmp_path / "lora", base, lora(use_dora=True), strength=0.02)
    llmconv.merge(adapter_dir="lora", dtype=dtype, threads=3)
    two = llmconv.convert(model_dir="merged-bf16", output_dir="two", tp_size=2, threads=2)
    for threads in (1, 4):
        one = llmconv.convert(
            model_dir=base, adapter_dir="lora", tp_size=2, threads=threads, force=True
        )
        assert contents(one.output_dir) == contents(two.output_dir)
    assert llmconv.validate(model_dir=base, adapter_dir="lora", checkpoint_dir="two").verified


def test_an_untrained_adapter_warns(cli, tmp_path, base):
    make_adapter(tmp_path / "lora", base, strength=0)
    ran = cli("merge", "--adapter-dir", "lora", "--json")
    assert "all zero" in ran.err
    assert (ran.json["tensors_changed"], ran.json["change_kept"]) == (0, None)
    checked = cli(
        "validate", "--model-dir", base, "--adapter-dir", "lora", "--merged-dir", "merged-bf16"
    )
    assert "changes nothing" in checked.out
