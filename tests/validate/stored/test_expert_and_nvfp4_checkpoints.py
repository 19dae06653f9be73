"""`validate` on checkpoints and doubled engines with quantized experts, or in NVFP4."""

from functools import cache
from pathlib import Path

import pytest
import torch
from support.models import MIXTURES, edit_json, edited_tensors, make_adapter, read_json
from support.processes import needs_mpi
from support.quantized import make_quantizable, write_samples
from support.quantized_mixtures import make_mixture
from support.verdicts import CONFIG, RANK0, RANK1, failed

import llmconv

pytestmark = pytest.mark.usefixtures("short_answers")

MLP = "transformer.layers.1.mlp"
PROMPTS = torch.randint(3, 131, (3, 40), generator=torch.Generator().manual_seed(9)).tolist()


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Returns a folder with a family's base, an adapter, samples, prompts and a golden file."""

    @cache
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        base = (make_mixture if family in MIXTURES else make_quantizable)(folder / "base", family)
        make_adapter(folder / "lora", base, strength=0.03)
        write_samples(folder / "samples")
        prompts = write_samples(folder / "prompts", PROMPTS)
        llmconv.golden(adapter_dir=folder / "lora", prompts=prompts, output=folder / "golden")
        return folder

    return make


def convert(made, scheme, **options):
    is_calibrated = scheme != "int8" or "kv_cache_dtype" in options
    options |= {"calibration": made / "samples"} if is_calibrated else {}
    llmconv.convert(**{"adapter_dir": made / "lora"} | options, quantize=scheme)


def validate(made, reference="live", **subject):
    live = {"adapter_dir": made / "lora", "prompts": made / "prompts"}
    given = live if reference == "live" else {"golden": made / "golden"}
    return llmconv.validate(**given, **subject or {"checkpoint_dir": "trt_ckpt"})


def as_another_converters():
    """Without the manifest and the sketches, only the quantized values can show a fault."""
    Path("trt_ckpt/llmconv.json").unlink()


@pytest.mark.slow_except("qwen2_moe-fp8-*", "mixtral-int8-*")
@pytest.mark.parametrize(
    ("family", "scheme", "options"),
    [
        ("mixtral", "fp8", {"tp_size": 2}),
        ("mixtral", "int8", {"tp_size": 2, "moe_ep_size": 2}),
        ("qwen2_moe", "fp8", {"tp_size": 4, "moe_ep_size": 2, "kv_cache_dtype": "fp8"}),
        ("qwen2_moe", "int8", {"tp_size": 2, "kv_cache_dtype": "fp8"}),
        ("qwen3_moe", "fp8", {"tp_size": 4, "moe_ep_size": 4, "pp_size": 2}),
        ("granitemoe", "fp8", {"pp_size": 2}),
        ("llama", "nvfp4", {"tp_size": 2, "pp_size": 2, "kv_cache_dtype": "fp8"}),
        ("falcon", "nvfp4", {"tp_size": 2}),
        ("gpt2", "nvfp4", {"tp_size": 2}),
        ("phi3", "nvfp4", {"tp_size": 2}),
    ],
)
def test_a_right_checkpoint_is_verified(tuned, family, scheme, options):
    convert(made := tuned(family), scheme, **options)
    for reference in ("live", "golden"):
        result = validate(made, reference)
        assert (result.verdict, result.faithful) == ("verified", True), result.causes
        assert result.quantization.kl > 1e-5
        assert not any("could pass" in limit for limit in result.limits)


@pytest.mark.slow_except("fc-1.25-live-ours", "proj-0.8-golden-foreign")
@pytest.mark.parametrize("writer", ["ours", "foreign"])
@pytest.mark.parametrize("reference", ["live", "golden"])
@pytest.mark.parametrize(("matrix", "factor"), [("fc", 1.25), ("proj", 0.8), ("proj", 1.03)])
def test_one_experts_wrong_scale_is_a_mismatch(tuned, matrix, factor, reference, writer):
    convert(made := tuned("mixtral"), "fp8", tp_size=2, moe_ep_size=2)
    if writer == "foreign":
        as_another_converters()
        assert validate(made, reference).verified
    with edited_tensors(RANK1) as tensors:
        tensors[f"{MLP}.{matrix}.weights_scaling_factor"][1] *= factor
    result = validate(made, reference)
    assert (result.verdict, result.faithful) == ("mismatch", False)
    assert {(f.tensor, f.ranks) for f in result.weight_faults} == {(f"{MLP}.{matrix}.weight", (1,))}
    assert {f.rows for f in result.weight_faults} == {"256-511" if matrix == "fc" else "128-255"}
    assert (result.first_divergence.layer, result.first_divergence.part) == (1, "mlp")


@pytest.mark.slow_except("proj-0.05")
@pytest.mark.parametrize(
    ("module", "factor"), [("proj", 0.05), ("fc", 1000), ("shared_expert.proj", 0.05)]
)
def test_a_wrong_input_scale_of_the_experts_is_a_mismatch(tuned, module, factor):
    convert(made := tuned("qwen2_moe"), "fp8", tp_size=2, moe_ep_size=2)
    with edited_tensors(RANK1) as tensors:
        tensors[name := f"{MLP}.{module}.activation_scaling_factor"] *= factor
    result = validate(made)
    assert "wrong_activation_scales" in failed(result)
    assert any(f"{name} on rank 1" in cause for cause in result.causes)


@pytest.mark.slow
def test_one_expert_on_another_rank_may_set_the_input_scale(tmp_path):
    """Trained mixtures have a few experts whose activations dwarf all the others'."""
    base = make_mixture(tmp_path / "base")
    with edited_tensors(base / "model.safetensors") as tensors:
        tensors["model.layers.1.block_sparse_moe.experts.0.w3.weight"] *= 32
        tensors["model.layers.1.block_sparse_moe.experts.0.w1.weight"] *= 32
        tensors["model.layers.1.block_sparse_moe.experts.0.w2.weight"] /= 1024
    samples = write_samples(Path("samples"))
    llmconv.convert(model_dir=base, quantize="fp8", calibration=samples, tp_size=2, moe_ep_size=2)
    result = llmconv.validate(model_dir=base, prompts=samples, checkpoint_dir="trt_ckpt")
    assert result.verified, result.causes


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["fp8", "int8"])
def test_exchanged_groups_of_experts_and_a_lost_adapter_are_mismatches(tuned, scheme):
    convert(made := tuned("mixtral"), scheme, tp_size=2, moe_ep_size=2)
    with edited_tensors(RANK0) as first, edited_tensors(RANK1) as second:
        for name in (name for name in first if name.startswith((f"{MLP}.fc", f"{MLP}.proj"))):
            first[name], second[name] = second[name], first[name]
    faults = validate(made, "golden").weight_faults
    assert {fault.tensor for fault in faults} == {f"{MLP}.fc.weight", f"{MLP}.proj.weight"}
    convert(made, scheme, adapter_dir=None, model_dir=made / "base", force=True)
    assert "The adapter is missing" in " ".join(validate(made).causes)


@pytest.mark.slow
def test_compare_measures_a_mixture_as_validate_does(tuned):
    made = tuned("mixtral")
    inputs = {"calibration": made / "samples", "prompts": made / "prompts"}
    rows = {row.name: row for row in llmconv.compare(adapter_dir=made / "lora", **inputs).schemes}
    assert "convert" in rows["int8"].commands
    assert rows["nvfp4"].commands == ("merge",)
    convert(made, "fp8")
    assert validate(made).quantization.kl == pytest.approx(rows["fp8"].cost.kl, rel=0.05)


@pytest.mark.parametrize("change", [{"exclude_modules": ["lm_head"]}, {"quant_algo": "NVFP4"}])
def test_experts_that_cannot_be_simulated_are_refused(refused, tuned, change):
    """With that list, TensorRT-LLM would want a quantized router."""
    convert(made := tuned("mixtral"), "fp8")
    edit_json(CONFIG, quantization=read_json(CONFIG)["quantization"] | change)
    said = refused("validate", "--golden", made / "golden", "--checkpoint-dir", "trt_ckpt")
    assert "which the CPU executor cannot run" in said


@pytest.mark.parametrize(("family", "scheme"), [("mixtral", "fp8"), ("llama", "nvfp4")])
def test_build_refuses_scales_of_another_shape(cli, refused, tuned, family, scheme):
    convert(tuned(family), scheme)
    cli("build", "--dry-run")
    name = "fc.weights_scaling_factor"
    with edited_tensors(RANK0) as tensors:
        tensors[f"{MLP}.{name}"] = tensors[f"{MLP}.{name}"].flatten()
    assert f"{MLP}.{name} is" in refused("build", "--dry-run")


def test_nvfp4_with_tiled_scales_is_left_to_the_build(cli, refused, tuned):
    convert(made := tuned("llama"), "nvfp4")
    assert "NVFP4 has no LoRA" in refused("export-lora", "--adapter-dir", made / "lora")
    with edited_tensors(RANK0) as tensors:
        scales = tensors.pop(f"{MLP}.fc.weights_scaling_factor")
        tensors[f"{MLP}.fc.weights_block_scaling_factor_interleaved"] = scales
    assert "cannot check its tensors" in cli("build", "--dry-run").err
    said = refused("validate", "--golden", made / "golden", "--checkpoint-dir", "trt_ckpt")
    assert "already tiled" in said


@pytest.mark.slow_except("mixtral-fp8-9.0-1")
@pytest.mark.parametrize(
    ("family", "scheme", "capability", "ranks"),
    [
        ("mixtral", "fp8", "9.0", 1),
        pytest.param("mixtral", "fp8", "9.0", 2, marks=needs_mpi),
        pytest.param("mixtral", "int8", "8.0", 2, marks=needs_mpi),
        pytest.param("llama", "nvfp4", "12.0", 2, marks=needs_mpi),
    ],
)
def test_an_engine(tuned, doubles, forked, family, scheme, capability, ranks):
    """The checkpoint stays right, so only the engine's logits can show the damage."""
    doubles.set(capability=capability)
    groups = {"moe_ep_size": ranks} if scheme == "fp8" else {}
    convert(made := tuned(family), scheme, tp_size=ranks, **groups)
    llmconv.build(gather_context_logits=True)
    result = validate(made, "golden", engine_dir="trt_engine")
    assert result.verified, result.causes
    simulated = validate(made, "golden").quantization.kl
    # A few tokens that go to other experts make up much of a mixture's cost, and they vary.
    assert simulated / 2 < result.quantization.kl < 2 * simulated
    for rank in range(ranks):
        with edited_tensors(Path(f"trt_engine/rank{rank}.engine")) as tensors:
            if scheme == "int8":
                tensors[f"{MLP}.proj.weight"][1] *= -2
            else:
                tensors[f"{MLP}.proj.activation_scaling_factor"] /= 100
    wrong = failed(validate(made, "golden", engine_dir="trt_engine"))
    assert "kl" in wrong
    assert "checkpoint_faults" not in wrong


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "scheme", "capability"), [("mixtral", "fp8", "8.9"), ("llama", "nvfp4", "10.0")]
)
def test_a_recipe(cli, tuned, doubles, forked, family, scheme, capability):
    made = tuned(family)
    Path("r.yaml").write_text(
        f"adapter_dir: {made / 'lora'}\n"
        f"convert: {{quantize: {scheme}, calibration: {made / 'samples'}}}\n"
        f"validate: {{prompts: {made / 'prompts'}}}\n"
        f"validate_engine: {{prompts: {made / 'prompts'}}}\n"
        "build: {gather_context_logits: true}\n"
    )
    doubles.set(capability="8.0")
    assert "cannot run FP" in cli("run", "r.yaml", code=3).err
    doubles.set(capability=capability)
    assert "engine verified" in cli("run", "r.yaml").out


def test_a_16_bit_engine_of_a_checkpoint_with_a_dead_expert(tuned, doubles, forked):
    made = tuned("mixtral")
    llmconv.convert(adapter_dir=made / "lora")
    llmconv.build()
    assert validate(made, engine_dir="trt_engine").verified
    with edited_tensors(RANK0) as tensors:
        tensors[f"{MLP}.proj.weight"][1] *= 0.01
    llmconv.build(force=True)
    assert "checkpoint_faults" in failed(validate(made, "golden", engine_dir="trt_engine"))
    Path("trt_ckpt").rename("elsewhere")
    limits = validate(made, "golden", engine_dir="trt_engine").limits
    assert "without its checkpoint, a wrong expert could pass too" in limits
