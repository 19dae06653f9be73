"""Weight faults that no prompt shows, and right subjects that round in other ways."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from support.models import (
    edit_json,
    edited_tensors,
    load,
    lora,
    make_adapter,
    make_model,
)
from support.verdicts import CONFIG, RANK0, RANK1, failed, validate

import llmconv

pytestmark = pytest.mark.usefixtures("short_answers")


def named(result):
    return [(fault.tensor, fault.ranks, fault.rows) for fault in result.weight_faults]


@pytest.mark.parametrize("table", ["vocab_embedding", "position_embedding"])
def test_rows_that_no_prompt_reads(table):
    model = make_model(Path("base"), "opt", vocab_size=301, max_position_embeddings=301)
    llmconv.convert(model_dir=model, tp_size=2, use_parallel_embedding=True)
    with edited_tensors(RANK1) as tensors:
        tensors[name := f"transformer.{table}.weight"][[140, 141, 150]] = torch.nan
    result = validate(model_dir=model)
    assert failed(result) == {"wrong_weight_rows"}
    assert named(result) == [(name, (1,), "140-141, 150")]  # the last is padding
    assert result.first_divergence.part == "embedding"


def test_the_last_bit_of_one_value(base):
    llmconv.convert(model_dir=base, tp_size=2)
    with edited_tensors(RANK1) as tensors:
        row = tensors[name := "transformer.layers.0.mlp.proj.weight"][17]
        row.view(torch.int16)[row.abs().argmax()] ^= 1
    assert named(validate(model_dir=base)) == [(name, (1,), "17")]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_one_value_under_an_adapter(base, adapter, dtype):
    """In float16 that value alone keeps the checkpoint from having the merge's precision."""
    llmconv.merge(adapter_dir=adapter)
    llmconv.convert(model_dir="merged-bf16", dtype=dtype)
    with edited_tensors(RANK0) as tensors:
        tensors[name := "transformer.layers.1.mlp.fc.weight"][5, 100] += 0.0313
    assert named(validate(adapter_dir=adapter)) == [(name, (0,), "5")]


def test_a_faint_adapter_that_one_rank_lacks(tmp_path):
    base = make_model(tmp_path / "base", hidden_size=256, intermediate_size=512)
    make_adapter(tmp_path / "lora", base, strength=0.001)
    llmconv.convert(adapter_dir="lora", tp_size=2)
    llmconv.convert(model_dir=base, tp_size=2, output_dir="bare")
    with edited_tensors(RANK1) as tensors:
        bare = load_file("bare/rank1.safetensors")
        tensors |= {n: t for n, t in bare.items() if ".dense." in n or ".proj." in n}
    result = validate(adapter_dir="lora")
    assert [fault.ranks for fault in result.weight_faults] == [(1,)] * 4


def test_an_adapter_that_is_a_tenth_too_strong(base):
    make_adapter(Path("lora"), base, strength=0.02)
    edit_json(shutil.copytree("lora", Path("other")) / "adapter_config.json", lora_alpha=6.6)
    llmconv.convert(adapter_dir="other")
    result = validate(adapter_dir="lora")
    assert "adapter_missing_in_weights" in failed(result)
    assert "% of its scale" in result.causes[0]


def test_a_float32_folder_is_held_to_float32(base):
    load(base).save_pretrained("wide")
    with edited_tensors(Path("wide/model.safetensors")) as tensors:
        tensors[name := "model.layers.0.mlp.up_proj.weight"][8:] *= 1.0018
    result = validate(model_dir=base, merged_dir="wide")
    assert named(result) == [(name, (), "8-95")]
    assert "1.0018 times" in result.causes[0]


def test_an_adapter_leaves_the_bounds_as_tight(base, adapter):
    bounds = []
    for given in (None, adapter):
        llmconv.convert(model_dir=base, adapter_dir=given, force=True)
        result = llmconv.validate(model_dir=base, adapter_dir=given, checkpoint_dir="trt_ckpt")
        bounds.append({check.name: check.bound for check in result.checks})
    for name in ("kl", "max_logit_error", "hidden_error"):
        assert bounds[1][name] < 2 * bounds[0][name]


@pytest.mark.slow_except("stored0-*-0.01", "*-dora-0.1")
@pytest.mark.parametrize("strength", [0.01, 0.1])
@pytest.mark.parametrize(
    ("stored", "loaded", "how"),
    [
        (torch.bfloat16, torch.bfloat16, "safe"),
        (torch.bfloat16, torch.bfloat16, "all in 16 bits"),
        (torch.bfloat16, torch.bfloat16, "dora"),
        (torch.bfloat16, torch.float16, "all in 16 bits"),
        (torch.float32, torch.float16, "safe"),
    ],
)
def test_a_merge_by_peft_verifies_and_a_fault_in_it_does_not(stored, loaded, how, strength):
    base = make_model(Path("base"), dtype=stored, hidden_size=128)
    make_adapter(Path("lora"), base, lora(use_dora=how == "dora"), strength=strength)
    wide = how != "all in 16 bits"
    live = peft.PeftModel.from_pretrained(
        load(base).to(loaded), "lora", autocast_adapter_dtype=wide
    )
    live.merge_and_unload(safe_merge=how == "safe").save_pretrained("theirs")
    llmconv.convert(model_dir="theirs", dtype="bfloat16", tp_size=2)
    for subject in ({"merged_dir": "theirs"}, {"checkpoint_dir": "trt_ckpt"}):
        result = llmconv.validate(adapter_dir="lora", **subject)
        assert result.verified, (result.causes, failed(result))
    with edited_tensors(RANK1) as tensors:
        tensors["transformer.layers.0.mlp.fc.weight"][3, 9] += 0.2
        tensors["transformer.layers.1.mlp.gate.weight"] *= 1.02
    result = llmconv.validate(adapter_dir="lora", checkpoint_dir="trt_ckpt")
    assert [(fault.layer, fault.count > 1) for fault in result.weight_faults] == [
        (0, False),
        (1, True),
    ]


def test_peft_rounds_an_adapted_embedding_once_more(base):
    make_adapter(Path("lora"), base, lora(target_modules=["q_proj", "v_proj", "embed_tokens"]))
    live = peft.PeftModel.from_pretrained(load(base).bfloat16(), "lora")
    live.merge_and_unload().save_pretrained("theirs")
    assert validate(adapter_dir="lora", merged_dir="theirs").verified


def test_one_merge_after_another(base, adapter):
    make_adapter(Path("second"), base, lora(target_modules=["q_proj", "v_proj"]), seed=2)
    llmconv.merge(model_dir=base, adapter_dir=adapter, output_dir="one")
    llmconv.merge(model_dir="one", adapter_dir="second", output_dir="two")
    assert validate(model_dir=base, adapter_dir=[adapter, "second"], merged_dir="two").verified


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_fold_in_a_finer_dtype_than_the_merge(dtype):
    make_model(Path("base"), "gpt2", scale_attn_by_inverse_layer_idx=True, num_hidden_layers=3)
    make_adapter(Path("lora"), Path("base"))
    llmconv.convert(model_dir=llmconv.merge(adapter_dir="lora").output_dir, dtype=dtype)
    assert validate(adapter_dir="lora").verified


@pytest.mark.parametrize(
    ("fault", "has_manifest"), [("scale", False), ("noise", True), ("noise in checkpoint", True)]
)
def test_a_fault_in_every_adapted_matrix_does_not_pass_as_rounding(
    base, adapter, fault, has_manifest
):
    subject = {"merged_dir": llmconv.merge(model_dir=base, adapter_dir=adapter).output_dir}
    file = subject["merged_dir"] / "model.safetensors"
    if "checkpoint" in fault:
        llmconv.convert(model_dir=subject.pop("merged_dir"))
        file = RANK0
    if not has_manifest:
        (file.parent / "llmconv.json").unlink()
    with edited_tensors(file) as tensors:
        for name, tensor in tensors.items():
            if ".layers." in name and tensor.ndim == 2:
                factor = 1.008 if fault == "scale" else 1 + 0.002 * torch.randn(tensor.shape)
                tensors[name] = (tensor.float() * factor).bfloat16()
    result = validate(model_dir=base, adapter_dir=adapter, **subject)
    assert "wrong_weight_rows" in failed(result)
    assert fault != "scale" or "times the reference's" in result.causes[0]


def test_a_trained_head_that_the_config_calls_tied():
    base = make_model(Path("base"), tie_word_embeddings=True)
    make_adapter(Path("lora"), base, lora(modules_to_save=["lm_head"]))
    merged = llmconv.merge(adapter_dir="lora").output_dir
    assert validate(adapter_dir="lora", merged_dir=merged).verified
    edit_json(merged / "config.json", tie_word_embeddings=True)
    assert "tie_word_embeddings" in validate(adapter_dir="lora", merged_dir=merged).causes[0]


@pytest.mark.parametrize(
    "change",
    [
        {"use_last_layernorm": False},
        {"use_input_layernorm_in_first_layer": False},
        {"layer_idx_offset": 1},
    ],
)
def test_switches_that_the_executor_lacks_are_refused(base, change):
    llmconv.convert(model_dir=base)
    edit_json(CONFIG, **change)
    with pytest.raises(llmconv.InputError, match=next(iter(change))):
        validate(model_dir=base)


@pytest.mark.parametrize(
    ("file", "change", "check"),
    [
        ("config.json", {"sliding_window": 40}, "wrong_settings"),
        ("config.json", {"architectures": ["Qwen2ForCausalLM"]}, "wrong_settings"),
        ("generation_config.json", {"eos_token_id": None}, "wrong_stop_ids"),
    ],
)
def test_keys_that_only_a_server_reads(base, adapter, file, change, check):
    merged = llmconv.merge(model_dir=base, adapter_dir=adapter).output_dir
    edit_json(merged / file, **change)
    assert failed(validate(model_dir=base, adapter_dir=adapter, merged_dir=merged)) == {check}


def test_float32_norms_beside_16_bit_matrices():
    model = make_model(Path("base"))
    with edited_tensors(model / "model.safetensors") as tensors:
        tensors |= {n: t.float() * 1.003 for n, t in tensors.items() if "norm" in n}
    assert llmconv.validate(model_dir=model, merged_dir=model).verified


def test_an_expert_that_no_token_reaches():
    model = make_model(Path("base"), "granitemoe", num_local_experts=64, intermediate_size=8)
    with edited_tensors(model / "model.safetensors") as tensors:
        router = next(name for name in sorted(tensors) if "router" in name)
        tensors[router].zero_()  # ties go to the first experts
    other = shutil.copytree(model, Path("other"))
    with edited_tensors(other / "model.safetensors") as tensors:
        tensors[router.replace("router.layer", "output_linear")][33, 2, 1] += 0.1
    result = validate(model_dir=model, merged_dir=other)
    assert (failed(result), named(result)) == (
        {"wrong_weight_rows"},
        [("model.layers.0.mlp.experts.33.down_proj.weight", (), "2")],
    )
