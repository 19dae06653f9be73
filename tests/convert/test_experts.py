"""Mixtures of experts: every way of storing them, adapters on them, and routers near a tie."""

from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.models import (
    MIXTURES,
    contents,
    edit_json,
    edited_tensors,
    load,
    logits,
    lora,
    make_adapter,
    make_model,
)

import llmconv
from llmconv.hf.live.weights import Weights
from llmconv.weights.safetensors_file import SafetensorsFile

pytestmark = pytest.mark.usefixtures("short_answers")

NEW_TRANSFORMERS = not transformers.__version__.startswith("4.")
needs_stacks = pytest.mark.skipif(not NEW_TRANSFORMERS, reason="4.57 has a module for each expert")
ROUTER = "model.layers.0.block_sparse_moe.gate.weight"


def validate(**given):
    Path("p.jsonl").write_text(f"{list(range(5, 45))}\n[9, 8, 7]")
    return llmconv.validate(**given, prompts="p.jsonl")


def assert_merges_and_validates(live, **layout):
    merged = llmconv.merge(adapter_dir="lora", dtype="float32").output_dir
    assert (logits(load(merged)) - logits(live)).abs().max() < 1e-4
    assert (
        load_file(merged / "model.safetensors").keys() == load_file("base/model.safetensors").keys()
    )
    llmconv.convert(adapter_dir="lora", **layout)
    llmconv.convert(model_dir="base", output_dir="bare")
    for subject in ({"merged_dir": merged}, {"checkpoint_dir": "trt_ckpt"}):
        result = validate(adapter_dir="lora", **subject)
        assert result.verified, result.causes
    assert "adapter is missing" in validate(adapter_dir="lora", checkpoint_dir="bare").causes[0]


@pytest.mark.slow_except("mixtral")
@needs_stacks
@pytest.mark.parametrize("family", MIXTURES)
def test_stacks_on_disk_give_the_same_checkpoint(family):
    apart = make_model(Path("apart"), family)
    load(apart).bfloat16().save_pretrained("stacked", save_original_format=False)
    assert any(name.endswith("gate_up_proj") for name in load_file("stacked/model.safetensors"))
    outputs = [
        llmconv.convert(model_dir=name, output_dir=f"{name}-out", tp_size=4, moe_ep_size=2)
        for name in ("apart", "stacked")
    ]
    assert contents(outputs[0].output_dir) == contents(outputs[1].output_dir)
    assert validate(model_dir="stacked", checkpoint_dir="apart-out").verified
    assert validate(model_dir="apart", merged_dir="stacked").verified


@pytest.mark.slow_except("qwen3_moe")
@pytest.mark.parametrize("family", MIXTURES)
def test_all_linear_in_the_form_of_the_installed_peft(family):
    live = make_adapter(Path("lora"), make_model(Path("base"), family), strength=0.05)
    assert_merges_and_validates(live, tp_size=2, moe_ep_size=2)


@pytest.mark.slow_except("settings2-square")
@needs_stacks
@pytest.mark.parametrize("width", [48, 32], ids=["oblong", "square"])
@pytest.mark.parametrize(
    "settings",
    [
        {"target_parameters": ["experts.down_proj"]},
        {"target_parameters": ["gate_up_proj", "mlp.gate.weight"], "use_rslora": True},
        {"target_parameters": ["down_proj", "gate_up_proj"], "alpha_pattern": {"down_proj": 20}},
    ],
)
def test_a_pair_for_a_whole_stack(settings, width):
    base = make_model(Path("base"), "mixtral", intermediate_size=width)
    config = lora(target_modules=["q_proj"], **settings)
    assert_merges_and_validates(make_adapter(Path("lora"), base, config, strength=0.05))


@pytest.mark.slow_except("square")
@pytest.mark.skipif(NEW_TRANSFORMERS, reason="the order of PEFT 0.18, on Granite's own stacks")
@pytest.mark.parametrize("width", [48, 32], ids=["oblong", "square"])
def test_a_pair_in_the_earlier_order(width):
    base = make_model(Path("base"), "granitemoe", intermediate_size=width)
    config = lora(
        target_modules=[], target_parameters=["input_linear.weight", "output_linear.weight"]
    )
    assert_merges_and_validates(make_adapter(Path("lora"), base, config, strength=0.05))


@pytest.mark.slow_except("mixtral-*")
@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("mixtral", ["w1", "w2", "w3", "gate"]),
        ("qwen3_moe", ["gate_proj", "up_proj", "down_proj", "gate"]),
    ],
)
def test_a_pair_for_each_matrix_as_transformers_4_trains_it(family, targets):
    """The expected model is B @ A added to the file by hand, so this runs in both generations."""
    base, factors = make_model(Path("base"), family), {}
    with edited_tensors(make_model(Path("expected"), family) / "model.safetensors") as tensors:
        for name, weight in tensors.items():
            if name.split(".")[-2] in targets:
                up, down = 0.1 * torch.randn(len(weight), 4), 0.1 * torch.randn(4, weight.shape[1])
                module = f"base_model.model.{name.removesuffix('.weight')}"
                factors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
                tensors[name] = weight.float() + 1.5 * up @ down
    lora(target_modules=targets, base_model_name_or_path=str(base)).save_pretrained("lora")
    save_file(factors, "lora/adapter_model.safetensors")
    expected = load(Path("expected"))
    assert (
        logits(peft.PeftModel.from_pretrained(load(base), "lora")) - logits(expected)
    ).abs().max() < 1e-4
    assert_merges_and_validates(expected)


@pytest.fixture
def near_ties():
    """Three of the first layer's four experts score alike but for the last bits, at every token."""
    base = make_model(Path("base"), "mixtral", torch.float32, hidden_size=128)
    with edited_tensors(base / "model.safetensors") as tensors:
        tensors[ROUTER][1:] = tensors[ROUTER][1] * (1 + 2e-7 * torch.randn(3, 128))
    return base


def test_a_router_near_a_tie_raises_no_alarm(near_ties):
    llmconv.convert(model_dir=near_ties, dtype="float32", tp_size=2)
    assert validate(model_dir=near_ties, checkpoint_dir="trt_ckpt").verified
    assert validate(model_dir=near_ties, merged_dir=near_ties).verified
    with edited_tensors(Path("trt_ckpt/rank1.safetensors")) as tensors:
        tensors["transformer.layers.1.mlp.router.weight"][2, 7] += 0.01
    (fault,) = validate(model_dir=near_ties, checkpoint_dir="trt_ckpt").weight_faults
    assert (fault.ranks, fault.rows) == ((1,), "2")


def test_a_long_prompt_is_routed_alike_in_parts(near_ties):
    edit_json(near_ties / "config.json", max_position_embeddings=1200)
    Path("long.jsonl").write_text(str([3 + n * n % 120 for n in range(1100)]))
    llmconv.convert(model_dir=near_ties, dtype="float32")
    for subject in ({"checkpoint_dir": "trt_ckpt"}, {"merged_dir": near_ties}):
        assert llmconv.validate(model_dir=near_ties, prompts="long.jsonl", **subject).verified


def test_an_engine_routes_for_itself(doubles, forked):
    base = make_model(Path("base"), "mixtral", hidden_size=128)
    llmconv.convert(model_dir=base, dtype="float16")
    llmconv.build(gather_context_logits=True)
    assert validate(model_dir=base, engine_dir="trt_engine").verified
    with edited_tensors(Path("trt_engine/rank0.engine")) as tensors:
        name = "transformer.layers.0.mlp.proj.weight"
        tensors[name] = tensors[name].roll(1, 0)
    assert validate(model_dir=base, engine_dir="trt_engine").verdict == "mismatch"


def test_a_fault_in_an_expert_that_no_token_reaches():
    base = make_model(Path("base"), "mixtral", num_local_experts=64, intermediate_size=8)
    llmconv.convert(model_dir=base, tp_size=2, moe_ep_size=2)
    llmconv.golden(model_dir=base, output="g", prompts=one_short_prompt())
    used = set(load_file("g")["routing.0"][0].flatten().tolist())
    expert = next(number for number in range(32, 64) if number not in used)
    with edited_tensors(Path("trt_ckpt/rank1.safetensors")) as tensors:
        tensors["transformer.layers.0.mlp.fc.weight"][expert - 32, 3, 5] += 0.05
    result = llmconv.validate(golden="g", checkpoint_dir="trt_ckpt")
    assert [check.name for check in result.checks if not check.passed] == ["wrong_weight_rows"]
    (fault,) = result.weight_faults
    assert (fault.ranks, fault.reference) == (
        (1,),
        f"model.layers.0.mlp.experts.{expert}.up_proj.weight",
    )


def one_short_prompt():
    Path("p.jsonl").write_text("[5, 6]")
    return "p.jsonl"


@pytest.mark.parametrize(
    ("family", "flags", "named"),
    [
        ("mixtral", ["--tp-size", 4, "--moe-tp-size", 3], "among 1, 2, 4"),
        ("mixtral", ["--tp-size", 2, "--moe-tp-size", 2, "--moe-ep-size", 2], "multiply to"),
        ("llama", ["--tp-size", 2, "--moe-ep-size", 2], "has no experts"),
        ("cohere", ["--tp-size", 2, "--embedding-sharding-dim", 1], "only by vocabulary"),
    ],
)
def test_layouts_that_the_class_cannot_take(refused, family, flags, named):
    assert named in refused("convert", "--model-dir", make_model(Path("base"), family), *flags)


@pytest.mark.parametrize(
    ("family", "tp_size", "flags", "named"),
    [
        ("mixtral", 4, [], "multiples of 8"),
        ("qwen2_moe", 1, ["--", "--moe_plugin", "disable"], "shared expert"),
    ],
)
def test_builds_that_would_fail_or_be_wrong(refused, family, tp_size, flags, named):
    llmconv.convert(model_dir=make_model(Path("base"), family, hidden_size=128), tp_size=tp_size)
    assert named in refused("build", "--dry-run", *flags)


def test_a_stack_is_never_held_whole(monkeypatch):
    base = make_model(Path("base"), "granitemoe", num_local_experts=16)
    read, load_whole, sizes = SafetensorsFile.read, Weights.load, []

    def reading(file, name, rows):
        sizes.append(len(rows) * (len(file.tensors[name].shape) == 3 and "_linear" in name))
        return read(file, name, rows)

    def loading(weights, name, shape, *rest):
        assert len(shape) < 3, name
        return load_whole(weights, name, shape, *rest)

    monkeypatch.setattr(SafetensorsFile, "read", reading)
    monkeypatch.setattr(Weights, "load", loading)
    llmconv.convert(model_dir=base)
    assert validate(model_dir=base, checkpoint_dir="trt_ckpt").verified
    assert max(sizes) == 96  # one expert's gate and up rows


def test_gemma3_with_rope_scaling_raises_no_alarm(cli):
    base = make_model(Path("base"), "gemma3_text")
    scaling = {"rope_type": "linear", "factor": 8.0}
    edit_json(base / "config.json", "rope_parameters", rope_theta=1e6, rope_scaling=scaling)
    steps = [["convert", "--model-dir", base], ["build", "--dry-run"]]
    for words in [*steps, ["validate", "--model-dir", base, "--checkpoint-dir", "trt_ckpt"]]:
        assert cli(*words, "--json").json["warnings"] == []
