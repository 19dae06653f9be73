"""Where the input leaves the model open, llmconv refuses; and the way out that it names works."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.models import (
    edit_json,
    edited_tensors,
    load,
    logits,
    lora,
    make_adapter,
    make_model,
    read_json,
)

import llmconv

MERGE = ["merge", "--model-dir", "base", "--adapter-dir", "lora"]
CONFIG, WEIGHTS = Path("lora/adapter_config.json"), Path("lora/adapter_model.safetensors")
OLMO = {"family": "olmo", "intermediate_size": 96, "num_key_value_heads": 2}
needs_stacks = pytest.mark.skipif(
    transformers.__version__.startswith("4."), reason="4.57 has a module for each expert"
)


def assert_merges_to(live):
    merged = llmconv.merge(model_dir="base", adapter_dir="lora", dtype="float32", force=True)
    assert (logits(load(merged.output_dir)) - logits(live)).abs().max() < 1e-4


def drop(word):
    with edited_tensors(WEIGHTS) as tensors:
        assert [tensors.pop(name) for name in list(tensors) if word in name]


@pytest.mark.parametrize(
    "own",
    [
        {"auto_map": {"AutoModelForCausalLM": "own.OwnForCausalLM"}},
        {"auto_map": {"AutoModelForCausalLM": "own.LlamaForCausalLM"}},
        {"architectures": ["OwnForCausalLM"]},
    ],
    ids=["code", "code under the usual name", "name alone"],
)
def test_a_models_own_class_is_not_taken_for_its_type(refused, base, own):
    edit_json(base / "config.json", **own)
    model = ["--model-dir", base]
    for words in (["convert"], ["golden", "--output", "g"], ["validate", "--merged-dir", base]):
        assert "its own class" in refused(*words, *model)
    assert "its own class" in llmconv.inspect(base).facts["cannot_convert"]
    edit_json(base / "config.json", "auto_map", "architectures")
    llmconv.convert(model_dir=base)


def test_other_tensors_are_blamed_on_the_own_class(refused):
    base = make_model(Path("base"), "gpt2")
    with edited_tensors(base / "model.safetensors") as tensors:
        for name in [name for name in tensors if "c_attn" in name]:
            tensors[name.replace("c_attn", "kv_attn")] = tensors.pop(name)
    edit_json(base / "config.json", auto_map={"AutoModelForCausalLM": "mq.GPT2CustomModel"})
    assert "its own class, GPT2CustomModel" in refused("convert", "--model-dir", base)


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}}),
        ("llama", {"architectures": ["LLaMAForCausalLM"]}),
        ("llama", {"architectures": ["FSDPLlamaForCausalLM"]}),
    ],
)
def test_names_that_are_known_to_mean_the_usual_class(family, names):
    edit_json(make_model(Path("base"), family) / "config.json", **names)
    llmconv.convert(model_dir="base")


def test_code_that_transformers_has_taken_in_validates(refused):
    base = make_model(Path("base"), **OLMO)
    edit_json(base / "config.json", auto_map={"AutoModelForCausalLM": "own.OlmoForCausalLM"})
    assert llmconv.validate(model_dir=base, merged_dir=base).verified
    edit_json(base / "config.json", auto_map={"AutoModelForCausalLM": "own.OwnForCausalLM"})
    assert "its own class" in refused("validate", "--model-dir", base, "--merged-dir", base)


@pytest.mark.parametrize("change", [{}, {"lora_alpha": None}], ids=["absent", "null"])
def test_a_missing_alpha(refused, base, adapter, change):
    edit_json(CONFIG, "lora_alpha", **change)
    assert "has no lora_alpha" in refused(*MERGE)


def test_alpha_patterns_whose_order_is_lost(refused, base):
    patterns = {"v_proj": 48, "layers.0.self_attn.v_proj": 4}
    live = make_adapter(Path("lora"), base, lora(target_modules=["v_proj"], alpha_pattern=patterns))
    edit_json(CONFIG, alpha_pattern=dict(sorted(patterns.items())), peft_version="0.18.0")
    assert "which alpha model.layers.0.self_attn.v_proj" in refused(*MERGE)
    edit_json(CONFIG, peft_version="0.21.1.dev0@UNKNOWN")
    assert "which alpha" in refused(*MERGE)
    edit_json(CONFIG, peft_version="latest")
    assert "bad value for peft_version" in refused(*MERGE)
    edit_json(CONFIG, "peft_version", alpha_pattern=patterns)
    assert_merges_to(live)
    edit_json(CONFIG, alpha_pattern={"layers.0.self_attn.v_proj": 48, "v_proj": 48})
    assert_merges_to(live)


@pytest.mark.slow_except("a layer", "all-linear", "bias all", "a saved bias")
@pytest.mark.parametrize(
    ("settings", "word"),
    [
        pytest.param({"target_modules": ["q_proj", "up_proj"]}, "layers.1.", id="a layer"),
        pytest.param({"target_modules": ["q_proj", "up_proj"]}, ".mlp.", id="a module"),
        pytest.param({"target_modules": ["q_proj", "lm_head"]}, "lm_head", id="the head"),
        pytest.param({"target_modules": r".*\.(q|up)_proj"}, "1.mlp", id="a regex"),
        pytest.param({"target_modules": "all-linear"}, ".mlp.", id="all-linear"),
        pytest.param(
            {"target_modules": ["q_proj"], "layers_to_transform": [0, 1]}, "layers.1.", id="chosen"
        ),
        pytest.param(
            {"target_modules": [], "target_parameters": ["k_proj.weight"]}, "s.1.", id="parameter"
        ),
        pytest.param({"target_modules": ["q_proj"], "bias": "all"}, "k_proj.bias", id="bias all"),
        pytest.param(
            {"modules_to_save": ["k_proj"], "target_modules": ["q_proj"]},
            "k_proj.bias",
            id="a saved bias",
        ),
        pytest.param({"trainable_token_indices": [4]}, "embed_tokens", id="token rows"),
    ],
)
def test_something_that_the_config_names_and_the_file_lacks(refused, settings, word):
    base = make_model(Path("base"), "qwen2")
    live = make_adapter(Path("lora"), base, lora(**settings))
    edit_json(CONFIG, target_modules=settings.get("target_modules", "all-linear"))
    assert_merges_to(live)
    drop(word)
    assert "in its config calls for" in refused(*MERGE, "--force")


def test_biases_that_lora_only_did_not_save(refused):
    make_adapter(Path("lora"), make_model(Path("base"), "qwen2"), lora(target_modules=["q_proj"]))
    edit_json(CONFIG, bias="lora_only")
    assert "q_proj.bias" in refused(*MERGE)


@pytest.mark.parametrize(
    "settings",
    [
        {"layers_to_transform": 1},
        {"layers_to_transform": [0], "layers_pattern": "layers"},
        {"exclude_modules": ["1.mlp.up_proj"]},
        {"exclude_modules": r".*\.0\..*"},
        {"modules_to_save": ["mlp"]},
    ],
    ids=str,
)
def test_what_the_config_leaves_out_is_no_gap(base, settings):
    config = lora(target_modules=["q_proj", "up_proj", "no_such_module"], **settings)
    assert_merges_to(make_adapter(Path("lora"), base, config))


def test_an_adapter_that_the_base_already_holds(refused, base, adapter):
    make_adapter(Path("second"), base, seed=5, strength=1e-3)
    make_adapter(Path("faint"), base, seed=6, strength=1e-3)
    llmconv.merge(model_dir=base, adapter_dir="faint", output_dir="one")
    llmconv.merge(model_dir="one", adapter_dir="second", output_dir="two")
    shutil.rmtree("one")
    edit_json(shutil.copytree("faint", Path("copy")) / "adapter_config.json", lora_dropout=0.5)
    again = ["convert", "--model-dir", "two", "--adapter-dir", "copy", "--dry-run"]
    assert "two already includes the adapter" in refused(*again)
    assert "applied twice" in refused(*MERGE, "--adapter-dir", "faint", "--adapter-dir", "copy")

    peft.PeftModel.from_pretrained(load(base), adapter).merge_and_unload().save_pretrained("theirs")
    assert "applied twice" in refused("merge", "--model-dir", "theirs", "--adapter-dir", adapter)


@pytest.mark.parametrize("form", ["shards", "pickle", "adapter"])
def test_two_sets_of_weights(refused, base, adapter, form):
    def save(change):
        tensors = load_file(WEIGHTS if form == "adapter" else base / "model.safetensors")
        tensors = {name: tensor.float() for name, tensor in tensors.items()}
        tensors[max(name for name in tensors if "proj" in name)][40, 3] += change
        if form == "shards":
            save_file(tensors, base / "model-00001-of-00001.safetensors")
        else:
            torch.save(
                tensors,
                WEIGHTS.with_suffix(".bin") if form == "adapter" else base / "pytorch_model.bin",
            )

    save(0.05)
    assert "holds other values" in refused(*MERGE)
    assert "holds other values" in refused("golden", *MERGE[1:], "--output", "g")
    save(0)
    llmconv.merge(model_dir=base, adapter_dir=adapter)


@pytest.mark.parametrize("in_base", ["null", "absent"])
def test_a_setting_that_only_the_config_beside_the_adapter_has(refused, in_base):
    base = make_model(Path("base"), **OLMO)
    edit_json(base / "config.json", *["clip_qkv"] * (in_base == "absent"))
    make_adapter(Path("lora"), make_model(Path("used"), **OLMO, clip_qkv=0.5))
    shutil.copy("used/config.json", "lora")
    assert "clip_qkv is 0.5" in refused(*MERGE)
    # A key that one of the two leaves to its default is no change.
    edit_json(Path("lora/config.json"), clip_qkv=None)
    edit_json(base / "config.json", "hidden_act", "attention_bias")
    llmconv.merge(model_dir=base, adapter_dir="lora")


def test_an_export_needs_more_than_the_last_part_of_its_bases_name(refused):
    make_adapter(Path("lora"), make_model(Path("run1/model"), seed=9, hidden_size=128))
    make_adapter(Path("right"), make_model(Path("run2/model"), hidden_size=128))
    llmconv.convert(model_dir="run2/model")
    shutil.rmtree("run1")
    shutil.rmtree("run2")
    assert "--model-dir" in refused("export-lora", "--adapter-dir", "lora")
    edit_json(CONFIG, base_model_name_or_path=None)
    assert "--model-dir" in refused("export-lora", "--adapter-dir", "lora")
    llmconv.export_lora(adapter_dir="right")


@needs_stacks
def test_unsloths_layout_of_stacked_experts(refused):
    config = lora(r=3, target_modules=["q_proj"], target_parameters=["gate_up_proj", "down_proj"])
    live = make_adapter(Path("lora"), make_model(Path("base"), "qwen3_moe"), config)
    edit_json(CONFIG, auto_mapping={"unsloth_fixed": True})
    assert "lora_B_layout" in refused(*MERGE)
    edit_json(CONFIG, lora_B_layout="rank_major")
    assert_merges_to(live)
    with edited_tensors(WEIGHTS) as tensors:
        for name in (name for name in tensors if "experts" in name and "lora_B" in name):
            tensors[name] = torch.cat([tensors[name][:, expert::4] for expert in range(4)], 1)
    checking = {"model_dir": "base", "adapter_dir": "lora", "merged_dir": "merged-bf16"}
    assert not llmconv.validate(**checking).verified
    edit_json(CONFIG, lora_B_layout="grouped_by_expert")
    assert llmconv.validate(**checking).verified
    assert_merges_to(live)
    each = {
        name: {"lora_B_layout": "grouped_by_expert"}
        for name in read_json(CONFIG)["target_parameters"]
    }
    edit_json(CONFIG, "lora_B_layout", unsloth_fused_expert_lora={"parameters": each})
    assert_merges_to(live)


def test_an_old_adapter_on_a_scaled_embedding(refused):
    """PEFT before 0.18 recorded no version, and did not know the embedding's `embed_scale`."""
    base, config = make_model(Path("base"), "gemma3_text"), Path("lora/adapter_config.json")
    live = make_adapter(Path("lora"), base, lora(target_modules=["embed_tokens", "q_proj"]))
    live.get_input_embeddings()._get_embed_scale = lambda: None
    edit_json(config, "peft_version")
    assert "alpha_pattern" in refused("merge", "--adapter-dir", "lora")
    edit_json(config, peft_version="0.18.0", alpha_pattern={"model.embed_tokens": 6 / 64**0.5})
    merged = llmconv.merge(adapter_dir="lora", dtype="float32").output_dir
    assert (logits(load(merged)) - logits(live)).abs().max() < 1e-4

    make_adapter(Path("lora"), base, lora(trainable_token_indices=[5]))
    edit_json(config, "peft_version")
    assert "train again" in refused("convert", "--adapter-dir", "lora")
    make_adapter(Path("lora"), base, lora(modules_to_save=["embed_tokens"]))
    edit_json(config, "peft_version")
    llmconv.merge(adapter_dir="lora", dry_run=True, output_dir="other")
