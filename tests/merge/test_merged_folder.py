"""The merged folder's other files, and what both generations of transformers make of them."""

import json
import os
from pathlib import Path

import pytest
import transformers
from support.models import (
    edit_json,
    load,
    logits,
    lora,
    make_adapter,
    make_model,
    make_tokenizer,
    read_json,
)
from support.processes import TESTS, run, skip_unless

import llmconv
from llmconv.merge import folder as merged_folder

OTHER_PYTHON = os.environ.get("LLMCONV_OTHER_PYTHON")


def test_the_adapters_tokens_win(tmp_path, base):
    make_tokenizer(base, chat_template="base {{ messages }}")
    (base / "merges.txt").write_text("stale")
    make_adapter(tmp_path / "lora", base, lora(modules_to_save=["embed_tokens", "lm_head"]), 136)
    make_tokenizer("lora", ["<tool>"], eos_token="<end>", chat_template="tuned {{ messages }}")
    merged = llmconv.merge(adapter_dir="lora").output_dir

    tokenizer = transformers.AutoTokenizer.from_pretrained(merged)
    assert (tokenizer.eos_token_id, len(tokenizer)) == (131, 133)
    assert tokenizer.chat_template.startswith("tuned")
    assert read_json(merged / "config.json")["vocab_size"] == 136
    assert read_json(merged / "config.json")["eos_token_id"] == 131
    assert read_json(merged / "generation_config.json")["eos_token_id"] == [131, 2]
    assert not (merged / "merges.txt").exists()


def test_the_bases_files_stay_where_the_adapter_has_none(base, adapter):
    make_tokenizer(base, chat_template="base {{ messages }}")
    make_tokenizer(adapter)
    edit_json(base / "generation_config.json", eos_token_id=[2, 7], temperature=0.5, do_sample=True)
    merged = llmconv.merge(model_dir=base, adapter_dir=adapter).output_dir
    assert transformers.AutoTokenizer.from_pretrained(merged).chat_template.startswith("base")
    assert read_json(merged / "generation_config.json") == read_json(
        base / "generation_config.json"
    )


def test_the_adapters_generation_config_wins(base, adapter):
    (adapter / "generation_config.json").write_text('{"eos_token_id": [2, 9]}')
    merged = llmconv.merge(model_dir=base, adapter_dir=adapter).output_dir
    assert read_json(merged / "generation_config.json")["eos_token_id"] == [2, 9]


@pytest.mark.parametrize("command", ["merge", "convert"])
def test_more_ids_than_rows(refused, base, adapter, command):
    make_tokenizer(adapter, ["<tool>"])
    assert "132 ids" in refused(command, "--model-dir", base, "--adapter-dir", adapter)


@pytest.mark.parametrize(
    ("settings", "legacy"),
    [
        ({}, {"model_type": "RefinedWebModel", "multi_query": True}),
        (
            {"new_decoder_architecture": True, "num_kv_heads": 2},
            {"model_type": "RefinedWeb", "n_head_kv": 2},
        ),
    ],
)
def test_a_legacy_falcon_comes_out_native(tmp_path, settings, legacy):
    base = make_model(tmp_path / "base", "falcon", **settings)
    live = make_adapter(tmp_path / "lora", base)
    shared = {
        "architectures": ["RWForCausalLM"],
        "auto_map": {"AutoConfig": "configuration_RW.RWConfig"},
    }
    shared |= {
        "n_layer": 2,
        "n_head": 4,
        "hidden_size": 64,
        "vocab_size": 131,
        "parallel_attn": True,
    }
    (base / "config.json").write_text(json.dumps(shared | legacy))
    (base / "configuration_RW.py").write_text("raise SystemExit('remote code ran')")
    merged = llmconv.merge(adapter_dir="lora", dtype="float32").output_dir

    config = read_json(merged / "config.json")
    assert (config["model_type"], config["architectures"]) == ("falcon", ["FalconForCausalLM"])
    assert "auto_map" not in config
    assert (logits(load(merged)) - logits(live)).abs().max() < 1e-4


def test_a_large_model_is_sharded(monkeypatch, base, adapter):
    whole = llmconv.merge(model_dir=base, adapter_dir=adapter, output_dir="whole").output_dir
    monkeypatch.setattr(merged_folder, "SHARD_BYTES", 100_000)
    sharded = llmconv.merge(model_dir=base, adapter_dir=adapter).output_dir
    assert len(list(sharded.glob("model-*-of-*.safetensors"))) > 2
    assert logits(load(sharded)).equal(logits(load(whole)))


@skip_unless(OTHER_PYTHON, "LLMCONV_OTHER_PYTHON, a Python with the other transformers")
def test_the_other_transformers_loads_the_same_model():
    """CI runs this from both sides, so each generation writes bases and reads the merges."""
    longrope = {"type": "longrope", "short_factor": [1.1] * 6, "long_factor": [3.0] * 6}
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}
    gemma = {
        "head_dim": 16,
        "intermediate_size": 96,
        "num_key_value_heads": 2,
        "rope_local_base_freq": 50.0,
    }
    models = {
        "llama": {"rope_theta": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        "mistral": {"rope_theta": 500.0},
        "qwen2": {"rope_theta": 500.0, "rope_scaling": yarn},
        "qwen3": {"rope_theta": 500.0, "tie_word_embeddings": True},
        "phi3": {
            "rope_theta": 500.0,
            "partial_rotary_factor": 0.75,
            "rope_scaling": longrope,
            "original_max_position_embeddings": 16,
        },
        "gpt_neox": {"rotary_emb_base": 500, "rotary_pct": 0.5},
        "falcon": {"rope_theta": 500.0},
        "gpt2": {},
        "gemma3_text": gemma
        | {"rope_theta": 500.0, "layer_types": ["sliding_attention", "full_attention"]},
    }
    text, expected = "the <tool> w7 a", {}
    for family, settings in models.items():
        base = make_model(Path(family), family, vocab_size=140, **settings)
        tokenizer = make_tokenizer(base, ["<tool>"])
        live = make_adapter(Path(f"{family}-lora"), base)
        llmconv.merge(adapter_dir=f"{family}-lora", output_dir=f"merged/{family}", dtype="float32")
        expected[family] = (
            logits(live),
            transformers.AutoTokenizer.from_pretrained(base).encode(text),
        )
    assert tokenizer.encode(text) == [3, 131, 16, 4]

    ran = run(
        OTHER_PYTHON,
        TESTS / "support" / "load_merged.py",
        "merged",
        text,
        env=os.environ | {"PYTHONPATH": str(TESTS)},
    )
    assert ran.returncode == 0, ran.stderr
    theirs = read_json(Path("loaded.json"))
    assert theirs["version"][0] != transformers.__version__[0]
    for family, (ours, ids) in expected.items():
        assert (ours.new_tensor(theirs[family]["logits"]) - ours).abs().max() < 1e-4, family
        if family != "qwen2":  # transformers 5 forces Qwen's own BPE on our word-level tokenizer
            assert theirs[family]["ids"] == ids, family


def test_rope_by_layer_type_is_warned_of_once_and_only_by_merge(caplog):
    base = make_model(Path("base").absolute(), "olmo3", intermediate_size=96, num_hidden_layers=4)
    if not (rope := read_json(base / "config.json").get("rope_parameters")):
        pytest.skip("transformers 4 writes no rope_parameters")
    make_adapter(Path("lora"), base)
    edit_json(base / "config.json", rope_scaling=rope)  # every load then translates the config
    Path("prompts").write_text(str(list(range(5, 25))))
    merged = llmconv.merge(adapter_dir="lora").output_dir
    llmconv.validate(adapter_dir="lora", merged_dir=merged, prompts="prompts")
    assert caplog.text.count("by layer type") == 1
