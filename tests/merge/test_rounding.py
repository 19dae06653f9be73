"""Rounding keeps a faint adapter and the base's precision, and `validate` sees when it does not."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.models import (
    contents,
    edit_json,
    edited_tensors,
    load,
    lora,
    make_adapter,
    make_faint_adapter,
    make_model,
    make_tokenizer,
    read_json,
)

import llmconv

pytestmark = pytest.mark.usefixtures("short_answers")

WEIGHTS = "model.safetensors"
WIDE = {"hidden_size": 128, "intermediate_size": 256, "std": 0.07}
TUNED = {"model_dir": "base", "adapter_dir": "lora"}


def fine_tune(ratio, config=None, **model):
    """Writes base/, lora/ and p.jsonl, and returns the float32 merge."""
    Path("p.jsonl").write_text(str(list(range(5, 45))))
    return make_faint_adapter(Path("lora"), make_model(Path("base"), **WIDE | model), ratio, config)


def kept(exact, stored):
    """The share of the change that is left in these tensors, and its relative error."""
    before, after = load(Path("base")).state_dict(), exact.state_dict()
    true, seen = (
        torch.cat([(side[name].double() - before[name]).flatten() for name in before])
        for side in (after, stored)
    )
    return float(seen @ true / (true @ true)), float((seen - true).norm() / true.norm())


def both_ways(**subject):
    """The results against the live reference, and against its golden file."""
    if not Path("golden").exists():
        llmconv.golden(**TUNED, prompts="p.jsonl", output="golden")
    live = llmconv.validate(**TUNED, prompts="p.jsonl", **subject)
    return live, llmconv.validate(golden="golden", **subject)


def assert_verified(**subject):
    for result in both_ways(**subject):
        assert result.verified, (result.causes, [c for c in result.checks if not c.passed])
        assert "adapter_missing_in_weights" in [check.name for check in result.checks]


def rounded_by_coin(model, dtype=torch.bfloat16):
    """Another tool's stochastic rounding, with torch's own random numbers."""
    torch.manual_seed(3)
    for weight in model.parameters():
        near = weight.data.to(dtype)
        away = torch.where(weight.data > near, torch.inf, -torch.inf).to(dtype)
        far = torch.nextafter(near, away)
        chance = (weight.data - near.float()) / (far.float() - near.float())
        weight.data = torch.where(torch.rand_like(chance) < chance, far, near)
    return model


@pytest.mark.slow_except("0.0005-bfloat16")
@pytest.mark.parametrize(
    ("ratio", "dtype"),
    [*((ratio, "bfloat16") for ratio in (1e-2, 2e-3, 5e-4, 1e-4)), (1e-4, "float16")],
)
def test_a_faint_adapter_is_kept_and_verifies(ratio, dtype):
    exact = fine_tune(ratio)
    result = llmconv.merge(**TUNED, dtype=dtype, output_dir="out")
    share, error = kept(exact, load(Path("out")).state_dict())
    assert 0.97 < share < 1.03
    assert (result.change_kept, result.change_error) == pytest.approx((share, error), rel=0.01)
    assert llmconv.convert(**TUNED, dtype=dtype, tp_size=2).change_kept == result.change_kept
    assert_verified(merged_dir="out")
    assert_verified(checkpoint_dir="trt_ckpt")
    Path("out/llmconv.json").unlink()
    assert_verified(merged_dir="out")


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        {"family": "gpt2", "scale_attn_by_inverse_layer_idx": True},
        {"family": "qwen3"},
        {"family": "gemma2"},
        {"family": "falcon"},
        {"family": "mixtral"},
        {"dtype": torch.float32},
        {"dtype": torch.float16},
    ],
    ids=lambda model: str(next(iter(model.values()))),
)
def test_a_faint_adapter_verifies_in_other_models(model):
    fine_tune(5e-4, **model)
    assert_verified(merged_dir=llmconv.merge(**TUNED, dtype="bfloat16").output_dir)
    assert_verified(checkpoint_dir=llmconv.convert(**TUNED, tp_size=2).output_dir)


def test_values_that_no_adapter_changes_keep_their_bytes():
    fine_tune(5e-4, lora(target_modules=["q_proj"]))
    with edited_tensors(Path("lora/adapter_model.safetensors")) as tensors:
        for name in (name for name in tensors if "lora_B" in name):
            tensors[name][::2] = 0
    before = load_file(f"base/{WEIGHTS}")
    for name, after in load_file(llmconv.merge(**TUNED).output_dir / WEIGHTS).items():
        assert torch.equal(after[::2], before[name][::2])
        assert torch.equal(after, before[name]) is ("q_proj" not in name)


def test_the_bytes_depend_only_on_the_inputs():
    fine_tune(5e-4, intermediate_size=2304)  # two blocks to a matrix
    llmconv.merge(**TUNED, threads=3)
    llmconv.merge(**TUNED, dtype="float32", output_dir="wide")
    expected = contents(llmconv.convert(**TUNED, threads=1).output_dir)
    for merged in ("merged-bf16", "wide"):
        llmconv.convert(model_dir=merged, dtype="bfloat16", threads=4, force=True)
        assert contents(Path("trt_ckpt")) == expected
    name = "transformer.layers.1.mlp.proj.weight"
    llmconv.convert(**TUNED, tp_size=2, output_dir="split")
    halves = [load_file(f"split/rank{rank}.safetensors")[name] for rank in (0, 1)]
    assert torch.equal(torch.cat(halves, 1), load_file("trt_ckpt/rank0.safetensors")[name])


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="4.57 has no stacks")
def test_experts_get_the_same_noise_in_a_stack():
    fine_tune(5e-4, family="mixtral", intermediate_size=48)
    load(Path("base")).bfloat16().save_pretrained("stacked", save_original_format=False)
    apart = llmconv.convert(**TUNED).output_dir
    stacked = llmconv.convert(model_dir="stacked", adapter_dir="lora", output_dir="out").output_dir
    assert contents(apart) == contents(stacked)


def test_another_tools_float32_merge_keeps_its_adapter_in_a_checkpoint():
    exact = fine_tune(1e-4)
    exact.save_pretrained("wide")
    llmconv.convert(model_dir="wide")
    assert_verified(checkpoint_dir="trt_ckpt")
    assert llmconv.validate(model_dir="wide", checkpoint_dir="trt_ckpt", prompts="p.jsonl").verified


def test_faintly_trained_norms_and_tied_tables_are_kept():
    base = make_model(Path("base"), **WIDE, tie_word_embeddings=True)
    Path("p.jsonl").write_text(str(list(range(5, 45))))
    saved = lora(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head", "norm"])
    make_adapter(Path("lora"), base, saved, strength=4e-5)
    with edited_tensors(Path("lora/adapter_model.safetensors")) as tensors:
        table = tensors["base_model.model.model.embed_tokens.weight"]
        tensors["base_model.model.lm_head.weight"] = table.clone()
    result = llmconv.merge(**TUNED)
    assert result.tied_embeddings
    assert 0.9 < result.change_kept < 1.1
    assert_verified(merged_dir=result.output_dir)


@pytest.mark.slow_except("0.0001")
@pytest.mark.parametrize("ratio", [2e-3, 5e-4, 1e-4])
def test_a_merge_that_lost_the_adapter_is_a_mismatch(ratio):
    exact = fine_tune(ratio)
    shutil.copytree("base", "lost")
    with edited_tensors(Path("lost", WEIGHTS)) as tensors:
        tensors |= {name: exact.state_dict()[name].bfloat16() for name in tensors}
    share, _ = kept(exact, load_file(f"lost/{WEIGHTS}"))
    for result in both_ways(merged_dir="lost"):
        assert result.verdict == "mismatch"
        assert result.causes[0].startswith("Rounding to bfloat16 lost the adapter")
        assert int(result.causes[0].split("%")[0].split()[-1]) == pytest.approx(100 * share, abs=6)
    for result in both_ways(merged_dir="base"):
        assert "bare base" in result.causes[0]
    rounded_by_coin(exact).save_pretrained("theirs")
    assert_verified(merged_dir="theirs")


@pytest.mark.slow
def test_pefts_merge_of_a_faint_adapter_into_a_float32_base_that_it_rounded_first():
    fine_tune(5e-4, dtype=torch.float32)
    live = peft.PeftModel.from_pretrained(load(Path("base")).bfloat16(), "lora")
    live.merge_and_unload().save_pretrained("theirs")
    assert [result.verdict for result in both_ways(merged_dir="theirs")] == ["mismatch"] * 2


def test_faults_show_through_stochastic_rounding():
    fine_tune(5e-4)
    llmconv.convert(**TUNED, tp_size=2)
    bare = load_file(
        llmconv.convert(model_dir="base", tp_size=2, output_dir="bare").output_dir
        / "rank1.safetensors"
    )
    file, name = Path("trt_ckpt/rank1.safetensors"), "transformer.layers.1.mlp.proj.weight"
    right = load_file(file)[name].clone()

    def planted(tensor):
        with edited_tensors(file) as tensors:
            tensors[name] = tensor.bfloat16()
        return both_ways(checkpoint_dir="trt_ckpt")

    two_steps, far_off = right.clone(), right.clone()
    two_steps.view(torch.int16)[17, 3] += 2
    far_off[17, 3] += 0.1
    for result in (planted(two_steps)[0], *planted(far_off)):
        assert [(f.tensor, f.ranks, f.rows) for f in result.weight_faults] == [(name, (1,), "17")]
    noisy = right.float() * (1 + 0.006 * torch.randn(right.shape))
    for tensor in (bare[name], right.float() * 1.008, noisy):
        assert [result.verdict for result in planted(tensor)] == ["mismatch"] * 2


def test_a_faint_adapter_at_the_wrong_scale():
    fine_tune(5e-4)
    shutil.copytree("lora", "other")
    edit_json(Path("other/adapter_config.json"), lora_alpha=7.5)
    llmconv.merge(model_dir="base", adapter_dir="other", output_dir="out")
    for result in both_ways(merged_dir="out"):
        assert "% of its scale" in result.causes[0]


@pytest.mark.slow_except("fp8")
@pytest.mark.parametrize("scheme", ["fp8", "int4"])
def test_quantizing_starts_from_the_float32_merge(scheme):
    fine_tune(2e-2)
    make_tokenizer("base")
    llmconv.merge(**TUNED, dtype="float32", output_dir="wide")
    result = llmconv.convert(**TUNED, quantize=scheme)
    llmconv.convert(
        model_dir=llmconv.merge(**TUNED).output_dir, quantize=scheme, output_dir="twice"
    )
    assert contents(result.output_dir) != contents(Path("twice"))
    assert 0.9 < result.change_kept < 1.1
    assert result.change_error > 1  # bfloat16's is below 0.1
    if scheme == "fp8":
        name, stored = "transformer.layers.0.mlp.proj", load_file("trt_ckpt/rank0.safetensors")
        exact = load_file(f"wide/{WEIGHTS}")["model.layers.0.mlp.down_proj.weight"]
        codes = (exact / stored[f"{name}.weights_scaling_factor"]).to(torch.float8_e4m3fn)
        assert torch.equal(stored[f"{name}.weight"].view(torch.uint8), codes.view(torch.uint8))


def test_an_fp8_folder_reports_its_own_rounding():
    exact = fine_tune(2e-2)
    make_tokenizer("base")
    result = llmconv.merge(**TUNED, quantize="fp8")
    assert result.output_dir == Path("merged-fp8")
    stored = load_file(f"merged-fp8/{WEIGHTS}")
    decoded = {n: t.float() * stored.get(f"{n}_scale", 1) for n, t in stored.items()}
    figures = result.change_kept, result.change_error
    assert figures == pytest.approx(kept(exact, decoded), rel=0.01)


@pytest.mark.parametrize(
    ("values", "dtype", "folder"),
    [
        (torch.float16, torch.float16, "merged-fp16"),
        (torch.bfloat16, torch.bfloat16, "merged-bf16"),
    ],
    ids=["finer", "fits"],
)
def test_a_float16_base_is_not_coarsened(values, dtype, folder):
    load(make_model(Path("published"), dtype=values)).half().save_pretrained("base")
    make_adapter(Path("lora"), Path("base"))
    assert llmconv.merge(**TUNED, dry_run=True).output_dir == Path(folder)
    llmconv.merge(**TUNED)
    assert {tensor.dtype for tensor in load_file(f"{folder}/{WEIGHTS}").values()} == {dtype}
    assert f"torch.{read_json(Path(folder, 'config.json'))['dtype']}" == str(dtype)
    asked = llmconv.merge(**TUNED, dtype="bfloat16", force=True)
    assert (asked.dtype, asked.output_dir) == ("bfloat16", Path("merged-bf16"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_routers_float32_bias_stays_so(dtype):
    sizes = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "n_group": 1, "topk_group": 1}
    base = make_model(Path("base"), "glm4_moe", dtype, **sizes, head_dim=16)
    name, bias = (
        "model.layers.1.mlp.gate.e_score_correction_bias",
        7 + torch.linspace(-0.015, 0.015, 8),
    )
    with edited_tensors(base / WEIGHTS) as tensors:
        tensors[name] = bias
        tensors["model.layers.1.mlp.gate.weight"] /= 16
    Path("p.jsonl").write_text(str(list(range(5, 45))))
    make_adapter(Path("lora"), base, lora(target_modules=["q_proj", "v_proj"]))
    merged = llmconv.merge(**TUNED).output_dir
    assert torch.equal(load_file(merged / WEIGHTS)[name], bias)
    assert_verified(merged_dir=merged)
    for rounded in (bias.bfloat16(), bias.bfloat16().float()):
        with edited_tensors(merged / WEIGHTS) as tensors:
            tensors[name] = rounded
        for result in both_ways(merged_dir=merged):
            assert f"{name} is rounded to 16 bits" in result.causes[0]
            assert result.verdict == "mismatch"


def test_a_float32_router_stays_so_in_a_checkpoint():
    base = make_model(Path("base"), "mixtral")
    name = "model.layers.0.block_sparse_moe.gate.weight"
    with edited_tensors(base / WEIGHTS) as tensors:
        router = tensors[name] = tensors[name].float() * 1.001
    Path("p.jsonl").write_text(str(list(range(5, 45))))
    make_adapter(Path("lora"), base, lora(target_modules=["q_proj"]))
    llmconv.convert(**TUNED)
    assert_verified(checkpoint_dir="trt_ckpt")
    with edited_tensors(Path("trt_ckpt/rank0.safetensors")) as tensors:
        ours = "transformer.layers.0.mlp.router.weight"
        assert torch.equal(tensors[ours], router)
        tensors[ours] = router.bfloat16().float()
    assert both_ways(checkpoint_dir="trt_ckpt")[0].weight_faults[0].tensor == ours
