"""Faults in models that only transformers knows, routers of every kind, and memory."""

import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.model_types import load_whole, make_tiny, tiny_config, tune, validate
from support.models import edit_json, edited_tensors, read_json
from support.verdicts import failed

import llmconv
from llmconv.hf.live.streaming import skeleton
from llmconv.hf.live.structure import stored_shapes
from llmconv.hf.live.weights import Weights
from llmconv.weights.safetensors_file import SafetensorsFile

pytestmark = pytest.mark.usefixtures("short_answers")

BASE, LORA, MERGED = Path("base"), Path("lora"), Path("merged-bf16")
GIVEN = {"model_dir": BASE, "adapter_dir": LORA}
IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")


def merged(model_type, **changes):
    tune(load_whole(make_tiny(BASE, model_type, **changes)), LORA)
    return llmconv.merge(**GIVEN).output_dir / "model.safetensors"


@pytest.mark.slow_except("gpt_oss")
@pytest.mark.parametrize("model_type", ["gpt_oss", "deepseek_v3", "nemotron_h", "llama4", "gemma4"])
def test_swapped_experts_and_a_dropped_adapter_are_found(model_type):
    file = merged(model_type)
    right = shutil.copy(file, "right")
    with edited_tensors(file) as tensors:
        name = [
            n for n in sorted(tensors) if ".experts." in n and "down_proj" in n and "bias" not in n
        ][-1]
        if tensors[name].ndim == 3:
            tensors[name][[6, 7]] = tensors[name][[7, 6]]
        else:
            other = name.replace("experts.7", "experts.6")
            tensors[name], tensors[other] = tensors[other], tensors[name]
    result = validate(**GIVEN, merged_dir=MERGED)
    assert [fault.reference.split(".")[-3] for fault in result.weight_faults] in (
        ["6", "7"],
        ["7", "6"],
    )

    shutil.copy(right, file)
    bare = load_file(BASE / "model.safetensors")
    with edited_tensors(file) as tensors:
        tensors |= {name: tensor for name, tensor in bare.items() if ".experts." in name}
    result = validate(**GIVEN, merged_dir=MERGED)
    assert "adapter is missing" in result.causes[0]
    assert all(".experts." in fault.tensor for fault in result.weight_faults)


@pytest.mark.slow_except("llama4_text-*")
@pytest.mark.parametrize(
    ("model_type", "right", "wrong"),
    [
        ("llama4_text", {"attention_chunk_size": 100}, {"attention_chunk_size": 120}),
        ("deepseek_v3", {"topk_group": 1}, {"topk_group": 2}),
        ("phimoe", {"router_jitter_noise": 0.01}, {"router_jitter_noise": 0.2}),
    ],
)
def test_a_setting_that_the_prompts_cannot_show(model_type, right, wrong):
    """The prompts are shorter than a chunk, and the subject is routed as the reference was."""
    merged(model_type, **right)
    edit_json(MERGED / "config.json", **wrong)
    result = validate(**GIVEN, merged_dir=MERGED)
    assert "wrong_settings" in failed(result)
    assert any(next(iter(wrong)) in cause for cause in result.causes)


@pytest.mark.slow_except("deepseek_v3")
@pytest.mark.parametrize(
    "model_type", ["deepseek_v3", "gemma4_text", "gpt_oss", "jetmoe", "llama4_text", "phimoe"]
)
def test_any_router_near_a_tie_raises_no_alarm(model_type):
    """All experts score alike but for the last bits, so two float32 runs would choose others."""
    with edited_tensors(make_tiny(BASE, model_type) / "model.safetensors") as tensors:
        for name, tensor in tensors.items():
            tensors[name] = tensor = tensor.float()
            if (".router." in name or ".gate." in name) and len(tensor) == 8:
                tensors[name] = tensor[0] * (1 + 2e-7 * torch.randn_like(tensor))
    result = validate(model_dir=BASE, merged_dir=BASE)
    assert result.verified, result.causes


@pytest.mark.slow
def test_a_golden_file_keeps_the_choices_of_a_grouped_router():
    merged("deepseek_v3")
    Path("p.jsonl").write_text(str(list(range(5, 45))))
    llmconv.golden(**GIVEN, prompts="p.jsonl", output="golden")
    choices = load_file("golden")["routing.0"]
    assert (choices[0] == -1).all()  # the first layer is dense
    assert (choices[1:] >= 0).all()
    assert llmconv.validate(golden="golden", merged_dir=MERGED).verified


@pytest.mark.slow_except("llama4_text")
@pytest.mark.parametrize("model_type", ["llama4_text", "gpt_oss", "qwen3_vl_moe"])
def test_a_stack_is_never_held_whole(model_type, monkeypatch):
    read, load, sizes = SafetensorsFile.read, Weights.load, []

    def reading(file, name, rows):
        sizes.append(len(rows) * file.tensors[name].columns * (len(file.tensors[name].shape) == 3))
        return read(file, name, rows)

    def loading(weights, name, shape, *rest):
        sizes.append(math.prod(shape) * (".experts." in name))
        return load(weights, name, shape, *rest)

    file = merged(model_type)
    stack = max(t.numel() for name, t in load_file(file).items() if ".experts." in name)
    monkeypatch.setattr(SafetensorsFile, "read", reading)
    monkeypatch.setattr(Weights, "load", loading)
    Path("p.jsonl").write_text("[5, 6, 7]")
    llmconv.golden(**GIVEN, prompts="p.jsonl", output="golden")  # this has the 16-bit runs too
    assert llmconv.validate(golden="golden", merged_dir=MERGED).verified
    assert max(sizes) == stack // 8


def test_a_skeleton_allocates_no_stack():
    """Each stack would take four terabytes."""
    config = tiny_config("llama4_text", num_local_experts=1 << 18, intermediate_size=1 << 16)
    shapes = stored_shapes(skeleton(config.to_dict(), "config.json"))
    assert max(map(math.prod, shapes.values())) == 1 << 40


@pytest.mark.slow_except("lfm2")
@pytest.mark.parametrize("model_type", ["lfm2", "gemma3n_text", "gemma4_text", "deepseek_v3"])
def test_blocks_of_rows_and_runs_of_tokens_change_nothing(model_type, monkeypatch):
    merged(model_type)
    Path("p.jsonl").write_text(str(list(range(5, 45))))
    llmconv.golden(**GIVEN, prompts="p.jsonl", output="golden")
    monkeypatch.setattr("llmconv.weights.torch_io._BLOCK_ELEMENTS", 700)
    monkeypatch.setattr("llmconv.weights.torch_io._FEWEST_ROWS", 1)
    monkeypatch.setattr("llmconv.hf.live.long_inputs.TOKENS_AT_ONCE", 16)
    monkeypatch.setattr("llmconv.hf.live.long_inputs.SCORES_AT_ONCE", 4000)
    assert llmconv.validate(golden="golden", merged_dir=MERGED).verified


@pytest.mark.skipif(IS_TRANSFORMERS_4, reason="4.57 calls dt_proj")
def test_a_lora_that_transformers_bypasses_gives_no_reference(refused):
    tune(load_whole(make_tiny(BASE, "mamba")), LORA, target_modules=["in_proj", "dt_proj"])
    with edited_tensors(LORA / "adapter_model.safetensors") as tensors:
        tensors["base_model.model.backbone.layers.1.mixer.dt_proj.lora_B.weight"] += 0.01
    llmconv.merge(**GIVEN)
    message = refused("validate", "--adapter-dir", LORA, "--merged-dir", MERGED, "--no-cache")
    assert "layers.1.mixer.dt_proj" in message


def test_only_another_version_of_peft_is_blamed(base, adapter, refused, monkeypatch):
    monkeypatch.setattr(peft, "get_peft_model", None)
    words = ["validate", "--model-dir", base, "--adapter-dir", adapter, "--merged-dir", base]
    assert read_json(adapter / "adapter_config.json")["peft_version"] == peft.__version__
    assert "install" not in refused(*words)
    edit_json(adapter / "adapter_config.json", peft_version="0.30.0")
    assert "install the PEFT (0.30.0)" in refused(*words)
