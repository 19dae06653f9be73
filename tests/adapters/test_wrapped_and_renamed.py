"""Keys as wrappers leave them, models that transformers renames on loading, and classifiers."""

from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from support.models import (
    IDS,
    contents,
    edit_json,
    edited_tensors,
    load,
    logits,
    lora,
    make_adapter,
    make_model,
    make_tokenizer,
    read_json,
)
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import llmconv

PREFIX = "base_model.model."
WRAPPED = {
    "compiled after PEFT": lambda key: f"_orig_mod.{key}",
    "compiled before PEFT": lambda key: key.replace(PREFIX, f"{PREFIX}_orig_mod."),
    "compiled by layer": lambda key: key.replace(".self_attn.", "._orig_mod.self_attn."),
    "FSDP": lambda key: (
        "_fsdp_wrapped_module." + key.replace(".weight", "._fsdp_wrapped_module.weight")
    ),
    "DeepSpeed": lambda key: f"module.{key}",
    "PEFT twice": lambda key: PREFIX + key,
    "named": lambda key: key.replace(".weight", ".sft.weight"),
}


def rename(path, change):
    with edited_tensors(path) as tensors:
        for key in list(tensors):
            tensors[change(key)] = tensors.pop(key)


def merged_logits():
    merged = llmconv.merge(adapter_dir="lora", dtype="float32").output_dir
    assert llmconv.validate(adapter_dir="lora", merged_dir=merged).verified
    return logits(load(merged))


@pytest.mark.slow_except("FSDP")
@pytest.mark.parametrize("wrapper", WRAPPED)
def test_wrapped_keys_give_the_same_folder(base, adapter, wrapper):
    plain = llmconv.merge(model_dir=base, adapter_dir=adapter, output_dir="plain").output_dir
    rename(adapter / "adapter_model.safetensors", WRAPPED[wrapper])
    if wrapper != "named":
        rename(base / "model.safetensors", WRAPPED[wrapper])
    merged = llmconv.merge(model_dir=base, adapter_dir=adapter).output_dir
    assert contents(merged) == contents(plain)
    assert llmconv.validate(model_dir=base, adapter_dir=adapter, merged_dir=plain).verified


def test_the_raw_state_dict_of_a_named_adapter(base, refused):
    config = lora(
        target_modules=["q_proj", "embed_tokens"], use_dora=True, modules_to_save=["mlp", "lm_head"]
    )
    live = peft.get_peft_model(load(base), config, adapter_name="sft").eval()
    config.save_pretrained("lora")
    for parameter in live.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    layers = live.model.model.layers
    layers[0] = checkpoint_wrapper(layers[0])
    trained = {name: p.data for name, p in live.named_parameters() if p.requires_grad}
    save_file(trained, "lora/adapter_model.safetensors")
    assert (merged_logits() - logits(live)).abs().max() < 1e-4

    both = trained | {name.replace(".sft", ".dpo"): t.clone() for name, t in trained.items()}
    save_file(both, "lora/adapter_model.safetensors")
    assert "dpo, sft" in refused("merge", "--adapter-dir", "lora", "--force")


def test_a_pattern_that_names_the_wrapper_still_counts(base):
    live = make_adapter(Path("lora"), base, lora(alpha_pattern={"model.layers.0.mlp.up_proj": 40}))
    rename(Path("lora/adapter_model.safetensors"), WRAPPED["compiled before PEFT"])
    pattern = {"_orig_mod.model.layers.0.mlp.up_proj": 40}
    edit_json(Path("lora/adapter_config.json"), alpha_pattern=pattern)
    assert (merged_logits() - logits(live)).abs().max() < 1e-4


def multimodal(family):
    text = {"vocab_size": 131, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    text |= {"sliding_window": 8} if family == "gemma3" else {}
    vision = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 14}
    if family == "qwen2_5_vl":
        text["rope_scaling"] = {"rope_type": "default", "mrope_section": [2, 2, 4]}
        vision |= {"depth": 3, "num_heads": 2, "out_hidden_size": 32}
    else:
        vision |= {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 28}
    more = {"mm_tokens_per_image": 4} if family == "gemma3" else {}
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=vision, **more
    )
    return transformers.AutoModelForImageTextToText.from_config(config)


@pytest.mark.slow_except("gemma3")
@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl", "llava"])
def test_a_multimodal_model_merges_and_validates(cli, refused, family):
    multimodal(family).save_pretrained("base")
    read = transformers.AutoModelForImageTextToText.from_pretrained
    live = peft.get_peft_model(read("base"), lora())  # the vision tower and the projector too
    for parameter in live.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    live.save_pretrained("lora")
    assert cli("merge", "--adapter-dir", "lora", "--dtype", "fp32", "--json").json["warnings"] == []
    ours, theirs = read("merged-bf16").state_dict(), live.merge_and_unload().state_dict()
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)
    if family == "gemma3":
        assert "only its text model" in cli("convert", "--adapter-dir", "lora", "--tp-size", 2).err
        cli("validate", "--adapter-dir", "lora", "--checkpoint-dir", "trt_ckpt")
    else:
        assert "multimodal" in refused("convert", "--adapter-dir", "lora")

    cli("validate", "--adapter-dir", "lora", "--merged-dir", "merged-bf16")
    with edited_tensors(Path("merged-bf16/model.safetensors")) as tensors:
        unread = next(
            name for name in tensors if "vis" in name and "mlp" in name and "weight" in name
        )
        tensors[unread][3, 5] += 0.01  # no text prompt reaches the vision tower
    assert (
        unread
        in cli(
            "validate", "--adapter-dir", "lora", "--merged-dir", "merged-bf16", "--json", code=1
        ).out
    )


def make_classifier(base, task="SEQ_CLS", labels=1, **settings):
    kind = "Token" if task == "TOKEN_CLS" else "Sequence"
    read = getattr(transformers, f"AutoModelFor{kind}Classification").from_pretrained
    model = read(base, num_labels=labels, dtype=torch.float32)
    live = peft.get_peft_model(model, lora(task_type=task, **settings)).eval()
    for parameter in live.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    live.save_pretrained("lora")
    return live, read


@pytest.mark.parametrize(
    ("family", "task", "labels", "settings"),
    [
        ("llama", "SEQ_CLS", 1, {}),
        ("gpt2", "SEQ_CLS", 3, {}),
        ("gpt_neox", None, 2, {"modules_to_save": ["score"], "target_modules": ["dense"]}),
        ("qwen2", "TOKEN_CLS", 5, {"target_modules": ["q_proj"]}),
    ],
)
def test_a_classifier_merges_into_its_own_class(cli, refused, family, task, labels, settings):
    live, read = make_classifier(make_model(Path("base"), family), task, labels, **settings)
    ran = cli("merge", "--adapter-dir", "lora", "--dtype", "float32", "--json")
    ours, report = read("merged-bf16", output_loading_info=True)
    assert not any(report.values())
    assert read_json(Path("merged-bf16/config.json"))["architectures"] == [type(ours).__name__]
    assert (logits(ours) - logits(live)).abs().max() < 1e-4
    assert ran.json["next_command"] == "llmconv inspect merged-bf16"
    for words in (["--adapter-dir", "lora"], ["--model-dir", "merged-bf16"]):
        assert "classifier or reward model" in refused("convert", *words)
    for words in (["--adapter-dir", "lora"], ["--model-dir", "base"]):
        assert "classifier or" in refused("validate", *words, "--merged-dir", "merged-bf16")


def test_a_reward_model_pads_as_it_was_trained_to(base):
    live, read = make_classifier(base)
    live.config.pad_token_id = make_tokenizer("lora", pad_token="</s>").pad_token_id
    padded = torch.cat([IDS, torch.full((2, 3), 2)], dim=1)
    ours = read(llmconv.merge(adapter_dir="lora", dtype="float32").output_dir)
    assert (logits(ours, padded) - logits(live, padded)).abs().max() < 1e-4


def test_a_classifier_whose_head_was_not_saved(refused, base):
    make_classifier(base)

    with edited_tensors(Path("lora/adapter_model.safetensors")) as tensors:
        del tensors[f"{PREFIX}score.weight"]
    assert "lacks its trained head" in refused("merge", "--adapter-dir", "lora")
