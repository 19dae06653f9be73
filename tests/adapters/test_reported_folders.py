"""Folders as users have reported them, beyond the kinds in test_trainer_leftovers.py."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support.models import (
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
from support.processes import LLMCONV, run

import llmconv

MERGE = ["merge", "--model-dir", "base", "--adapter-dir", "lora"]


def assert_is(live, folder):
    assert (logits(load(Path(folder))) - logits(live)).abs().max() < 1e-4


def test_merge_refuses_an_alpha_of_zero(refused, base, adapter):
    """verl's merger wrote that for trained weights."""
    edit_json(adapter / "adapter_config.json", lora_alpha=0, task_type=None)
    assert "lora_alpha" in refused(*MERGE)


def test_santacoder_keeps_its_code():
    """Its type is gpt2, whose class in transformers would invent the attention weights."""
    base = make_model(Path("base"), "gpt2")
    make_adapter(Path("lora"), base, lora(target_modules=["c_proj"]))
    with edited_tensors(base / "model.safetensors") as tensors:
        for name in [name for name in tensors if "c_attn" in name]:
            q, k, v = tensors.pop(name).chunk(3, -1)
            tensors[name.replace("c_attn", "q_attn")] = q
            tensors[name.replace("c_attn", "kv_attn")] = torch.cat([k[..., :16], v[..., :16]], -1)
    (base / "own.py").write_text("raise SystemExit('it ran')")
    own = {
        "architectures": ["GPT2LMHeadCustomModel"],
        "auto_map": {"AutoModelForCausalLM": "own.GPT2LMHeadCustomModel"},
    }
    edit_json(base / "config.json", **own)
    merged = llmconv.merge(adapter_dir="lora").output_dir
    assert own.items() <= read_json(merged / "config.json").items()
    assert (merged / "own.py").read_bytes() == (base / "own.py").read_bytes()


def test_a_base_of_an_unknown_type_keeps_its_tiktoken_vocabulary(base, adapter):
    edit_json(base / "config.json", model_type="qwen", auto_map={"AutoModelForCausalLM": "own.Own"})
    files = {"qwen.tiktoken": b"YQ== 0\n", "tokenization_own.py": b"x = 1\n"}
    for name, data in files.items():
        (base / name).write_bytes(data)
    classes = {"AutoTokenizer": ["tokenization_own.Own", None]}
    (base / "tokenizer_config.json").write_text(json.dumps({"auto_map": classes}))
    merged = llmconv.merge(model_dir=base, adapter_dir=adapter).output_dir
    assert files.items() <= contents(merged).items()


def test_a_spare_token_in_the_base_when_the_adapter_has_no_tokenizer(base):
    live = make_adapter(Path("lora"), base)
    make_tokenizer(base, ["<pad>"])
    assert_is(live, llmconv.merge(adapter_dir="lora", dtype="float32").output_dir)


@pytest.mark.slow_except("compiled before PEFT")
@pytest.mark.parametrize(
    "renamed",
    [
        lambda key: f"_orig_mod.{key}",
        lambda key: key.replace("base_model.model.", "base_model.model._orig_mod."),
        lambda key: key.replace(".weight", ".default.weight"),
    ],
    ids=["compiled after PEFT", "compiled before PEFT", "PEFT's default name"],
)
def test_wrapped_keys_for_a_base_whose_keys_are_plain(base, renamed):
    live = make_adapter(Path("lora"), base)
    with edited_tensors(Path("lora/adapter_model.safetensors")) as tensors:
        for key in list(tensors):
            tensors[renamed(key)] = tensors.pop(key)
    merged = llmconv.merge(adapter_dir="lora", dtype="float32").output_dir
    assert_is(live, merged)
    Path("p.jsonl").write_text("[5, 6, 7, 8]")
    assert llmconv.validate(adapter_dir="lora", merged_dir=merged, prompts="p.jsonl").verified


def test_a_mistral_with_layer_types_as_published_and_as_saved_again():
    """transformers may rename its type to ministral."""
    published = make_model(Path("published"), "mistral", head_dim=16)
    edit_json(published / "config.json", layer_types=["full_attention", "sliding_attention"])
    load(published).save_pretrained("again")
    for folder in ("published", "again"):
        llmconv.convert(model_dir=folder, output_dir=f"{folder}-ckpt")
    assert llmconv.validate(model_dir="again", checkpoint_dir="again-ckpt").verified


def test_an_adapter_beside_a_value_head_is_inspected_as_an_adapter(cli, base, adapter):
    head = {"v_head.summary.weight": torch.ones(1, 4), "v_head.summary.bias": torch.ones(1)}
    torch.save(head, adapter / "pytorch_model.bin")
    assert "q_proj" in cli("inspect", "lora").out
    cli(*MERGE)


@pytest.mark.slow
def test_a_cached_four_bit_repository_leads_to_its_float_twin(base, adapter, monkeypatch):
    """Only the repository's name tells. The Hub's client reads its cache's path on import."""
    entry, commit = Path("hub/models--unsloth--tiny-unsloth-bnb-4bit"), "a" * 40
    (entry / "refs").mkdir(parents=True)
    (entry / "refs/main").write_text(commit)
    quantized = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    edit_json(base / "config.json", "_name_or_path", quantization_config=quantized)
    shutil.copytree(base, entry / "snapshots" / commit)
    repository = "unsloth/tiny-unsloth-bnb-4bit"
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=repository)
    monkeypatch.setenv("HF_HUB_CACHE", str(Path("hub").absolute()))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    ran = run(*LLMCONV, "merge", "--adapter-dir", adapter)
    assert (ran.returncode, "--model-dir unsloth/tiny " in ran.stderr) == (2, True), ran.stderr
