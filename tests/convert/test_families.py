"""Every family, against transformers and against NVIDIA's recorded logits."""

import json
import random
import shutil
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from unittest.mock import ANY

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.families import LLAMA3, LONGROPE, YARN, execute
from support.models import (
    FAMILIES,
    IDS,
    MIXTURES,
    contents,
    edit_json,
    edited_tensors,
    load,
    logits,
    make_model,
    read_json,
)
from support.processes import lacks_shared, needs_shared, shared_folders

import llmconv
from llmconv.convert.families import MODEL_TYPES, describe
from llmconv.hf.families import family_of
from llmconv.hf.model import says_tied
from llmconv.trtllm.classes import has_class_for

TANH = {"falcon": {"activation": "gelu_new"}, "gpt_neox": {"hidden_act": "gelu_new"}}


@pytest.mark.slow_except(*map(str, range(len(FAMILIES))))
@pytest.mark.parametrize("seed", range(3 * len(FAMILIES)))
def test_a_random_model_at_a_random_layout_agrees_with_transformers(tmp_path, seed):
    """Against from_pretrained itself, so that nothing of validate's reference is trusted."""
    chance, family = random.Random(seed), list(FAMILIES)[seed % len(FAMILIES)]
    heads, layers = chance.choice([2, 3, 4, 6, 8]), chance.choice([2, 3, 5])
    kv_heads = chance.choice([count for count in range(1, heads + 1) if heads % count == 0])
    settings = {
        "num_attention_heads": heads,
        "hidden_size": 16 * heads,
        "num_hidden_layers": layers,
    }
    settings |= {
        "vocab_size": chance.randrange(64, 99),
        "tie_word_embeddings": family != "gptj" and chance.random() < 0.5,
    }
    if "num_key_value_heads" in FAMILIES[family]:
        settings["num_key_value_heads"] = kv_heads
    settings |= TANH.get(family, {}) | {
        "falcon": {"new_decoder_architecture": True, "num_kv_heads": kv_heads, "bias": True},
        "gpt_bigcode": {"multi_query": kv_heads == 1},
        "gpt_neo": {"attention_types": [[["local"], 1], [["global"], layers - 1]]},
        "gpt_neox": {
            "intermediate_size": 64 * heads,
            "use_parallel_residual": chance.random() < 0.5,
        },
        "cohere": {"use_qk_norm": chance.random() < 0.5},
        "mpt": {"attn_config": {"clip_qkv": chance.choice([None, 1.5])}},
    }.get(family, {})
    model = make_model(tmp_path / "model", family, **settings)
    facts = llmconv.inspect(model).facts
    tp_size = chance.choice(facts["tp_sizes"][1:] or [1])
    groups = chance.choice([n for n in (1, 2, 4) if tp_size % n == 0])
    llmconv.convert(
        model_dir=model,
        dtype="float32" if family.startswith(("gemma", "qwen3")) else "auto",  # they round a fold
        tp_size=tp_size,
        moe_ep_size=groups if family in MIXTURES else None,
        pp_size=chance.randint(1, facts["max_pp_size"]),
        use_parallel_embedding=chance.random() < 0.5,
        embedding_sharding_dim=chance.randint(0, family != "cohere"),
    )
    theirs = load(model)
    for module in theirs.modules():
        if isinstance(module, torch.nn.GELU):  # MPT's config cannot choose the tanh form
            module.approximate = "tanh"
    expected = logits(theirs)[0]
    assert (
        execute("trt_ckpt", IDS[0].tolist(), 16) - expected
    ).abs().max() < 1e-4 * expected.abs().max()


@pytest.mark.parametrize(
    ("family", "old", "new"),
    [
        ("llama", {"rope_theta": 500.0, "rope_scaling": LLAMA3}, LLAMA3 | {"rope_theta": 500.0}),
        ("qwen2", {"rope_theta": 500.0, "rope_scaling": YARN}, YARN | {"rope_theta": 500.0}),
        (
            "gpt_neox",
            {"rotary_emb_base": 500, "rotary_pct": 0.5},
            {"rope_theta": 500.0, "partial_rotary_factor": 0.5},
        ),
        ("phi3", {"rope_scaling": LONGROPE | {"type": "su"}}, LONGROPE | {"rope_type": "longrope"}),
    ],
)
def test_both_rope_spellings_give_the_same_checkpoint(tmp_path, family, old, new):
    model, outputs = make_model(tmp_path / "model", family), []
    every_key = (
        "rope_parameters",
        "rope_theta",
        "rope_scaling",
        "rotary_emb_base",
        "rotary_pct",
        "partial_rotary_factor",
    )
    for spelling in ({}, old, {"rope_parameters": new}):
        edit_json(model / "config.json", *every_key, **spelling)
        checkpoint = llmconv.convert(model_dir=model).output_dir
        (checkpoint / "tokenizer/config.json").unlink()  # the source's own, in its own spelling
        outputs.append(contents(checkpoint))
        shutil.rmtree(checkpoint)
    assert outputs[0] != outputs[1] == outputs[2]


@pytest.mark.parametrize("family", MODEL_TYPES)
def test_an_omitted_key_gets_transformers_default(family):
    spelled_out = json.loads(
        transformers.AutoConfig.for_model(family).to_json_string(use_diff=False)
    )
    bare = {"model_type": family}
    if family == "cohere":  # the two generations disagree on its default, so it is required
        bare["rope_theta"] = spelled_out.get("rope_theta", 5e5)
    assert describe(bare, "config") == replace(describe(spelled_out, "config"), head_evidence=ANY)
    assert says_tied(bare) == transformers.AutoConfig.for_model(family).tie_word_embeddings
    assert hasattr(transformers, family_of(bare).architecture)
    assert family in FAMILIES, "add it to tests/support/models.py"
    assert has_class_for(family), "name it in its class under trtllm/classes/"


@pytest.mark.slow_except("mistral", "qwen3")
@pytest.mark.parametrize("family", ["mistral", "qwen3", "phi3", "gpt_neo"])
def test_a_family_that_forgets_its_window_does_not_verify(tmp_path, monkeypatch, family):
    """The window is too long for a prompt to pass it, so only the reference's facts can tell."""
    settings = {"use_sliding_window": True, "max_window_layers": 1} if family == "qwen3" else {}
    settings |= {"window_size" if family == "gpt_neo" else "sliding_window": 9000}
    model = make_model(tmp_path / "model", family, max_position_embeddings=9100, **settings)
    module = import_module(f"llmconv.convert.families.{family}")
    describe = module.describe
    monkeypatch.setattr(module, "describe", lambda hf: replace(describe(hf), windows=()))
    llmconv.convert(model_dir=model)
    result = llmconv.validate(model_dir=model, checkpoint_dir="trt_ckpt")
    wrong = {check.name: check.value for check in result.checks if not check.passed}
    assert wrong == {"layers_with_wrong_window": 1 if family in ("qwen3", "gpt_neo") else 2}


def test_a_window_that_transformers_ignores_is_no_window(base):
    edit_json(base / "config.json", sliding_window=9000, max_position_embeddings=9100)
    assert llmconv.convert(model_dir=base).attention_windows is None
    assert llmconv.validate(model_dir=base, checkpoint_dir="trt_ckpt").verified


def test_gptj_needs_no_rotary_keys(cli, tmp_path):
    model = make_model(
        tmp_path / "model", "gptj", rotary_dim=64, hidden_size=128, num_attention_heads=2
    )
    edit_json(model / "config.json", "rotary", "rotary_dim")
    cli("convert", "--model-dir", model)
    cli("validate", "--model-dir", model, "--checkpoint-dir", "trt_ckpt")


def test_windows_travel_with_the_checkpoint(cli, tmp_path):
    model = make_model(
        tmp_path / "model",
        "gpt_neo",
        num_hidden_layers=4,
        attention_types=[[["global", "local"], 2]],
    )
    assert "attention windows: [160, 8]" in cli("convert", "--model-dir", model).err
    assert read_json(Path("trt_ckpt/config.json"))["llmconv_attention_windows"] == [160, 8]
    assert read_json(Path("trt_ckpt/llmconv.json"))["attention_windows"] == [160, 8]


def test_qwen3_multi_head_rows_are_interleaved(tmp_path):
    model = make_model(tmp_path / "model", "qwen3", num_key_value_heads=4, rms_norm_eps=1e-5)
    llmconv.convert(model_dir=model)
    parts = [
        load_file(model / "model.safetensors")[f"model.layers.0.self_attn.{p}_proj.weight"]
        for p in "qkv"
    ]
    expected = torch.stack([part.view(4, 32, 64) for part in parts], dim=1).flatten(0, 2)
    assert load_file("trt_ckpt/rank0.safetensors")[
        "transformer.layers.0.attention.qkv.weight"
    ].equal(expected)


@pytest.mark.parametrize(
    ("stored", "chosen"),
    [(torch.float32, "float16"), (torch.float16, "float16"), (torch.bfloat16, "bfloat16")],
)
def test_the_automatic_dtype(tmp_path, stored, chosen):
    model = make_model(tmp_path / "model", dtype=stored)
    with edited_tensors(model / "model.safetensors") as tensors:  # as k-bit training leaves norms
        tensors["model.norm.weight"] = tensors["model.norm.weight"].float()
    assert llmconv.convert(model_dir=model).dtype == chosen
    assert {t.dtype for t in load_file("trt_ckpt/rank0.safetensors").values()} == {
        getattr(torch, chosen)
    }


@needs_shared
@pytest.mark.parametrize(
    "case",
    shared_folders("conformance/cases") + shared_folders("conformance/more-families/cases"),
    ids=lambda path: path.name,
)
def test_the_executor_matches_nvidias_graph(case):
    recorded = load_file(case / "logits.safetensors")
    one_rank = "tp1-pp1.json" if (case / "tp1-pp1.json").exists() else "tp1-pp1-ep1.json"
    for layout in (one_rank, max(case.glob("tp*.json")).name):
        options = read_json(case / layout)["options"]
        if case.name.startswith("gemma"):  # its logits were recorded without rounding 1 + w
            options["dtype"] = "float32"
        llmconv.convert(model_dir=case / "hf", **options)
        found = execute("trt_ckpt", recorded["input_ids"][0].tolist(), 8)
        assert (found - recorded["trtllm_logits"][0]).abs().max() < 1e-4
        shutil.rmtree("trt_ckpt")


def test_in_ci_an_unreadable_shared_folder_is_not_skipped(tmp_path, monkeypatch):
    (broken := tmp_path / "shared").symlink_to("gone")
    monkeypatch.setenv("CI", "true")
    assert not lacks_shared(broken)
    assert [case.exists() for case in shared_folders("conformance/cases", broken)] == [False]
    assert lacks_shared(tmp_path / "absent")
    monkeypatch.delenv("CI")
    assert lacks_shared(broken)
