"""Settings, known differences and tokenizer files, whose faults no prompt shows."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support.families import LLAMA3, LONGROPE, YARN, execute
from support.models import (
    IDS,
    edit_json,
    edited_tensors,
    load,
    logits,
    make_adapter,
    make_model,
    make_tokenizer,
    read_json,
)
from support.processes import SHARED, needs_shared
from support.verdicts import CONFIG, RANK1, failed, validate

import llmconv

FAR = {"max_position_embeddings": 131072}
SLOW = LLAMA3 | {"factor": 32.0, "original_max_position_embeddings": 8192}


@pytest.mark.slow_except("*-Wrong length", "*-Wrong rotary base", "qwen2-*")
@pytest.mark.parametrize(
    ("family", "settings", "changes", "cause"),
    [
        (
            "llama",
            FAR | {"rope_scaling": SLOW},
            {"rotary_scaling": SLOW | {"factor": 8}},
            "4 times",
        ),
        ("llama", FAR, {"max_position_embeddings": 64}, "Wrong length"),
        ("llama", {}, {"rotary_base": 10001}, "Wrong rotary base"),
        ("llama", {}, {"norm_epsilon": 1e-5}, "Wrong norm epsilon"),
        (
            "qwen2",
            {"rope_scaling": YARN},
            {"rotary_scaling": YARN | {"mscale": 1.001}},
            "scaled by",
        ),
        ("gpt_neox", {}, {"rotary_emb_base": 100}, "kernel's rotary base is 100"),
        (
            "phi3",
            {"rope_scaling": LONGROPE, "original_max_position_embeddings": 40},
            {"longrope_scaling_long_factors": [2.0] * 8},
            "for long prompts",
        ),
    ],
)
def test_a_setting_that_no_prompt_shows(family, settings, changes, cause):
    model = make_model(Path("base"), family, **json.loads(json.dumps(settings)))
    make_adapter(Path("lora"), model)
    llmconv.convert(adapter_dir="lora")
    assert validate(adapter_dir="lora").verified
    edit_json(CONFIG, **changes)
    result = validate(adapter_dir="lora")
    assert "wrong_settings" in failed(result)
    assert cause in " ".join(result.causes)


@pytest.mark.parametrize(
    ("changes", "check"),
    [
        ({"sliding_window": 9001}, "layers_with_wrong_window"),
        ({"max_position_embeddings": 64}, "wrong_settings"),
        ({"rms_norm_eps": 2e-6}, "wrong_settings"),
        ({"rope_scaling": SLOW | {"rope_theta": 1e4}}, "wrong_settings"),
    ],
)
def test_a_merged_folders_settings(changes, check):
    model = make_model(Path("base"), "mistral", sliding_window=9000, **FAR)
    edit_json(shutil.copytree(model, Path("other")) / "config.json", **changes)
    assert check in failed(validate(model_dir=model, merged_dir="other"))


@needs_shared
@pytest.mark.parametrize("name", ["rotary_inv_freq", "embed_positions_for_gpt_attention"])
def test_a_stored_rotary_table_replaces_the_configs(name):
    case = SHARED / "conformance/foreign/gptj-tp2"
    shutil.copytree(case / "checkpoint", "trt_ckpt", copy_function=shutil.copyfile)
    Path("trt_ckpt").chmod(0o755)
    assert validate(model_dir=case / "hf").verified
    with edited_tensors(RANK1) as tensors:
        tensors[name].view(-1)[-2] *= 1.01
    assert f"{name} on rank 1" in validate(model_dir=case / "hf").causes[0]


@pytest.mark.parametrize("epsilon", [0.01, 1e-6])
def test_qwen3s_epsilon_is_folded_exactly(epsilon):
    model = make_model(Path("base"), "qwen3", rms_norm_eps=epsilon)
    with edited_tensors(model / "model.safetensors") as tensors:  # so that the epsilon matters
        for name in (name for name in tensors if name.endswith(("q_proj.weight", "k_proj.weight"))):
            tensors[name] *= epsilon**0.5
    llmconv.convert(model_dir=model, dtype="float32", tp_size=2)
    assert (execute("trt_ckpt", IDS[0].tolist(), 16) - logits(load(model))[0]).abs().max() < 1e-4
    assert validate(model_dir=model).verified


@pytest.mark.parametrize(("epsilon", "verdict"), [(1e-6, "verified"), (0.01, "mismatch")])
def test_an_unfolded_qwen3_passes_only_within_the_noise(epsilon, verdict):
    """As NVIDIA's converter writes it."""
    model = make_model(Path("base"), "qwen3", torch.float16, rms_norm_eps=1e-5)
    llmconv.convert(model_dir=model)
    edit_json(CONFIG, norm_epsilon=epsilon)
    edit_json(model / "config.json", rms_norm_eps=epsilon)
    result = llmconv.validate(model_dir=model, checkpoint_dir="trt_ckpt")
    assert (result.verdict, result.weight_faults) == (verdict, ())
    assert ("QK norm" in " ".join(result.causes)) is (verdict == "mismatch")


def test_an_epsilon_that_float16_cannot_fold(refused):
    model = make_model(Path("base"), "qwen3", rms_norm_eps=1e-9)
    assert "--dtype bfloat16" in refused("convert", "--model-dir", model, "--dtype", "float16")


def test_tanh_gelu_is_adopted_only_within_the_noise():
    model = make_model(Path("base"), "gpt_neox", torch.float16)
    llmconv.convert(model_dir=model)
    assert "tanh_gelu_kl" in [check.name for check in validate(model_dir=model).checks]
    with edited_tensors(model / "model.safetensors") as tensors:  # the two differ most near -2.7
        tensors["gpt_neox.layers.1.mlp.dense_h_to_4h.weight"] *= 0
        tensors["gpt_neox.layers.1.mlp.dense_h_to_4h.bias"].fill_(-2.7)
        tensors["gpt_neox.layers.1.mlp.dense_4h_to_h.weight"] *= 300
    llmconv.convert(model_dir=model, force=True)
    assert failed(validate(model_dir=model)) == {"tanh_gelu_kl"}
    assert validate(model_dir=model, merged_dir=model).verified  # transformers runs that exactly


@pytest.fixture
def chat(base, adapter):
    """A fine-tune with a new template and a new end of turn."""
    make_tokenizer(base, chat_template="base {{ messages }}")
    make_tokenizer(adapter, eos_token="w7", chat_template="tuned {{ messages }}")
    Path("p.jsonl").write_text("[5, 6, 7, 8]")
    llmconv.golden(adapter_dir=adapter, prompts="p.jsonl", output="golden")
    return llmconv.merge(adapter_dir=adapter).output_dir


def swap_two_ids(folder):
    stored = read_json(folder / "tokenizer.json")
    stored["model"]["vocab"] |= {"w50": 60, "w51": 59}
    (folder / "tokenizer.json").write_text(json.dumps(stored))


def with_the_bases_files(folder):
    for file in Path("base").iterdir():
        if file.suffix != ".safetensors" and file.name != "config.json":
            shutil.copy(file, folder)


TOKENIZER, TEMPLATE, STOPS = "tokenizer_differences", "wrong_chat_template", "wrong_stop_ids"


@pytest.mark.slow_except("*-checks0", "with_the_bases_files-*", "swap_two_ids-*")
@pytest.mark.parametrize(
    ("change", "checks"),
    [
        (lambda folder: None, set()),
        (lambda f: edit_json(f / "tokenizer_config.json", pad_token="<unk>"), set()),
        (with_the_bases_files, {TOKENIZER, TEMPLATE, STOPS}),
        (swap_two_ids, {TOKENIZER}),
        (lambda f: edit_json(f / "tokenizer.json", pre_tokenizer=None), {TOKENIZER}),
        (lambda f: (f / "tokenizer.json").unlink(), {TOKENIZER, "lost_files"}),
        (lambda f: (f / "chat_template.jinja").unlink(), {TEMPLATE, "lost_files"}),
        (lambda f: edit_json(f / "generation_config.json", eos_token_id=2), {STOPS}),
        (lambda f: edit_json(f / "generation_config.json", eos_token_id=[16, 40]), {STOPS}),
    ],
)
def test_the_tokenizer_template_and_stop_ids(chat, change, checks):
    change(chat)
    result = llmconv.validate(golden="golden", merged_dir=chat)
    assert failed(result) == checks
    assert bool(result.fixes) is bool(checks)
