import peft
import pytest
import torch
from support.models import edit_json, edited_tensors, lora, make_adapter, make_model

KEY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"init_lora_weights": "pissa"}, "PiSSA"),
        ({"init_lora_weights": "pissa_niter_4"}, "path_initial_model_for_weight_conversion"),
        ({"init_lora_weights": "olora"}, "OLoRA"),
        ({"init_lora_weights": "loftq"}, "LoftQ"),
        ({"init_lora_weights": "corda"}, "CorDA"),
        ({"init_lora_weights": "next_years"}, "next_years"),
        ({"alora_invocation_tokens": [5, 6]}, "aLoRA"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"arrow_config": {"top_k": 2}}, "Arrow"),
        ({"use_bdlora": {"nblocks": 2}}, "BD-LoRA"),
        ({"peft_type": "VERA"}, "VERA"),
        ({"use_next_years_trick": True}, "use_next_years_trick"),
        ({"output_gain": 2.0}, "output_gain"),
        ({"r": 8}, "r is 8"),
        ({"r": "four"}, "bad value for r"),
        ({"use_dora": True}, "DoRA magnitude"),
        ({"rank_pattern": {"(": 4}}, "regular expression"),
    ],
)
def test_configs_that_cannot_be_merged(refused, base, adapter, changes, named):
    edit_json(adapter / "adapter_config.json", **changes)
    for command in ("merge", "convert"):
        assert named in refused(command, "--model-dir", base, "--adapter-dir", adapter)


def test_metadata_from_a_newer_peft_is_harmless(cli, base, adapter):
    newer = {"peft_version": "9.0", "trained_with": "x", "use_shiny": False, "shiny_size": 16}
    edit_json(adapter / "adapter_config.json", **newer, other_config=None, more_modules=[])
    cli("merge", "--model-dir", base, "--adapter-dir", adapter)
    cli("validate", "--model-dir", base, "--adapter-dir", adapter, "--merged-dir", "merged-bf16")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda t: t.update({f"{KEY}x.lora_A.weight": torch.ones(4, 8)}), "matches nothing"),
        (lambda t: t.update({f"{KEY}.lora_C.vector": torch.ones(4)}), "lora_C.vector"),
        (lambda t: t.pop(f"{KEY}.lora_B.weight"), "missing or surplus"),
        (lambda t: t.update({f"{KEY}.lora_A.weight": torch.ones(0)}), "ZeRO-3"),
        (lambda t: t[f"{KEY}.lora_B.weight"].fill_(torch.nan), "non-finite"),
        (lambda t: t[f"{KEY}.lora_A.weight"].fill_(torch.inf), "non-finite"),
        (lambda t: t.clear(), "holds no tensors"),
        (
            lambda t: t.update({"base_model.model.lm_head.weight": torch.ones(140, 128)}),
            "only one of",
        ),
    ],
)
def test_tensors_that_cannot_be_merged(refused, base, adapter, change, named):
    with edited_tensors(adapter / "adapter_model.safetensors") as tensors:
        change(tensors)
    assert named in refused("merge", "--model-dir", base, "--adapter-dir", adapter)


@pytest.mark.parametrize(
    "other",
    [{"hidden_size": 64}, {"family": "falcon"}, {"hidden_size": 128, "num_hidden_layers": 1}],
)
def test_an_adapter_for_another_model(refused, tmp_path, adapter, other):
    model = make_model(tmp_path / "other", **other)
    assert "trained on another model" in refused(
        "merge", "--model-dir", model, "--adapter-dir", adapter
    )


def test_an_adapter_for_a_shallower_model_is_refused(refused, tmp_path, adapter):
    model = make_model(tmp_path / "other", hidden_size=128, num_hidden_layers=3)
    edit_json(adapter / "adapter_config.json", target_modules=["q_proj"])
    assert "model.layers.2." in refused("merge", "--model-dir", model, "--adapter-dir", adapter)


def test_real_prompt_tuning(refused, tmp_path, base):
    make_adapter(
        tmp_path / "soft",
        base,
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
    )
    assert "prompt tuning" in refused("merge", "--adapter-dir", "soft")


def test_lora_bias_needs_a_bias(refused, tmp_path, base):
    make_adapter(tmp_path / "lora", base, lora(lora_bias=True))
    assert "no bias in the base" in refused("merge", "--adapter-dir", "lora")


def test_a_base_that_is_gone_is_named(refused, adapter):
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="/no/such/base")
    assert "--model-dir BASE" in refused("merge", "--adapter-dir", adapter)


@pytest.mark.parametrize("command", ["merge", "convert"])
def test_a_cast_that_overflows(refused, base, adapter, command):
    with edited_tensors(base / "model.safetensors") as tensors:
        tensors["model.norm.weight"][3] = 1e5
    words = ["--model-dir", base, "--adapter-dir", adapter, "--output-dir", "new/parents/out"]
    assert "model.norm.weight overflows float16" in refused(command, *words, "--dtype", "float16")


def test_biases_that_were_never_saved_are_refused(refused, tmp_path):
    make_adapter(tmp_path / "lora", make_model(tmp_path / "base", attention_bias=True))
    edit_json(tmp_path / "lora/adapter_config.json", bias="lora_only")
    assert "k_proj.bias" in refused("merge", "--adapter-dir", "lora")


def test_a_saved_module_cannot_go_missing(refused, base, adapter):
    words = ["merge", "--model-dir", base, "--adapter-dir", adapter]
    edit_json(adapter / "adapter_config.json", modules_to_save=["lm_head"])
    assert "nothing for lm_head.weight" in refused(*words)
    with edited_tensors(adapter / "adapter_model.safetensors") as tensors:
        tensors["base_model.model.lm_head.modules_to_save.weight"] = torch.ones(131, 128)
    assert "matches nothing" in refused(*words)
