"""Faults in a quantized checkpoint are mismatches whatever the budget. Honest loss is not."""

import shutil
from pathlib import Path

import pytest
import torch
from support.forked import run_forked
from support.models import edit_json, edited_tensors, load, lora, make_adapter, read_json
from support.processes import SHARED, needs_shared
from support.quantized import make_quantizable, write_samples

import llmconv
from llmconv.validate.golden.loading import load_golden
from llmconv.validate.subjects import launch

pytestmark = pytest.mark.usefixtures("short_answers")

PROJ, OTHER = "transformer.layers.1.mlp.proj", "transformer.layers.0.mlp.proj"
SCALES, INPUT_SCALE = "weights_scaling_factor", "activation_scaling_factor"
KV_SCALE = "transformer.layers.1.attention.kv_cache_scaling_factor"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized")
    make_adapter(folder / "lora", make_quantizable(folder / "base"), strength=0.04)
    llmconv.golden(adapter_dir=folder / "lora", output=folder / "golden")
    samples = {"calibration": write_samples(folder / "samples")}
    for name, options in {
        "int8": {},
        "fp8": samples | {"kv_cache_dtype": "fp8"},
        "int4": samples | {"group_size": 64},
    }.items():
        inputs = {"adapter_dir": folder / "lora", "output_dir": folder / name}
        llmconv.convert(**inputs, quantize=name, tp_size=2, **options)
    return folder


@pytest.fixture
def validate(made, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(made / "cache"))  # one recording serves all

    def run(reference, checkpoint="copy", **options):
        inputs = (
            {"golden": made / "golden"} if reference == "golden" else {"adapter_dir": made / "lora"}
        )
        return llmconv.validate(**inputs, checkpoint_dir=checkpoint, **{"max_kl": 100} | options)

    return run


def swap_nibbles(tensors):
    codes = tensors[f"{PROJ}.weight"].view(torch.uint8)
    codes.copy_(codes % 16 * 16 + codes // 16)


def from_another_layer(tensors):
    tensors[f"{PROJ}.{SCALES}"] = tensors[f"{OTHER}.{SCALES}"].clone()


def times(name, factor, rows=slice(None)):
    return lambda tensors: tensors[name][rows].mul_(factor)


def swap_two_rows(tensors):
    codes = tensors[f"{PROJ}.weight"].view(torch.uint8)
    codes[[3, 4]] = codes[[4, 3]]


def flip_one_code(tensors):
    row = tensors[f"{PROJ}.weight"].view(torch.uint8)[5]
    row[row.argmax()] ^= 0x80 if tensors[f"{PROJ}.weight"].is_floating_point() else 0x08


FAULTS = {
    "swapped nibbles": ("int4", swap_nibbles, "layer 1, in the MLP"),
    "another layer's scales": ("int4", from_another_layer, "layer 1, in the MLP"),
    "all scales 10% off": ("int4", times(f"{PROJ}.{SCALES}", 1.1), "layer 1, in the MLP"),
    "one row's scales": ("int4", times(f"{PROJ}.{SCALES}", 3, 7), "layer 1, in the MLP"),
    "a norm": (
        "int4",
        times("transformer.layers.1.input_layernorm.weight", 1.05),
        "layer 1, in att",
    ),
    "a scale 3% off": ("fp8", times(f"{PROJ}.{SCALES}", 1.03), "layer 1, in the MLP"),
    "swapped rows": ("fp8", swap_two_rows, "layer 1, in the MLP"),
    "a saturating input": ("fp8", times(f"{PROJ}.{INPUT_SCALE}", 0.2), "layer 1, in the MLP"),
    "a huge input scale": ("fp8", times(f"{PROJ}.{INPUT_SCALE}", 100), "layer 1, in the MLP"),
    "two scales for one input": (
        "fp8",
        times(f"transformer.layers.1.attention.qkv.{INPUT_SCALE}", 2),
        "layer 1, in attention",
    ),
    "a zero input scale": ("fp8", times(f"{PROJ}.{INPUT_SCALE}", 0), "layer 1, in the MLP"),
    "a saturating cache": ("fp8", times(KV_SCALE, 0.002), "layer 1, in attention"),
    "a float weight": ("int8", times(f"{PROJ}.weight", 1.02, 9), "layer 1, in the MLP"),
}


@pytest.mark.parametrize("reference", ["live", "golden"])
@pytest.mark.parametrize("scheme", ["int8", "fp8", "int4"])
def test_honest_loss_is_faithful_and_has_a_budget(made, validate, scheme, reference):
    result = validate(reference, made / scheme, max_kl=None)
    assert (result.verdict, result.faithful) == ("verified", True)
    result = validate(reference, made / scheme, max_kl=result.quantization.kl / 2)
    assert (result.verdict, result.faithful) == ("mismatch", True)
    assert [check.name for check in result.checks if not check.passed] == ["quantization_kl"]
    assert "faithful, but costs too much" in result.summary


@pytest.mark.slow_except("*-live", "swapped nibbles-golden")
@pytest.mark.parametrize("reference", ["live", "golden"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_a_mismatch_that_names_its_layer(made, validate, fault, reference):
    scheme, damage, place = FAULTS[fault]
    with edited_tensors(shutil.copytree(made / scheme, Path("copy")) / "rank1.safetensors") as each:
        damage(each)
    result = validate(reference)
    assert (result.verdict, result.faithful) == ("mismatch", False)
    assert place in result.summary


@pytest.mark.parametrize("scheme", ["fp8", "int4"])
def test_a_live_reference_sees_one_code_and_a_subtle_setting(made, validate, scheme):
    copy = shutil.copytree(made / scheme, Path("copy"))
    edit_json(copy / "config.json", hidden_act="gelu")
    assert "layer 0, in the MLP" in validate("live").summary
    edit_json(copy / "config.json", hidden_act="silu")
    with edited_tensors(copy / "rank0.safetensors") as tensors:
        flip_one_code(tensors)
    (fault,) = validate("live").weight_faults
    assert (fault.tensor, fault.count) == (f"{PROJ}.weight", 1)


def test_a_live_reference_sees_rows_that_shrink_by_less_than_clipping_may(made, validate):
    copy = shutil.copytree(made / "int4", Path("copy"))
    with edited_tensors(copy / "rank0.safetensors") as tensors:
        tensors[f"transformer.layers.1.mlp.fc.{SCALES}"][:8] *= 0.7
    assert validate("live").faithful is False


def heavy_tails(tensors):
    torch.manual_seed(0)
    for weight in (tensor for name, tensor in tensors.items() if "proj.weight" in name):
        weight.copy_(0.03 * torch.distributions.StudentT(3).sample(weight.shape))


def a_massive_neuron(tensors):
    for name in ("gate", "up"):
        tensors[f"model.layers.0.mlp.{name}_proj.weight"][3] *= 20
    tensors["model.layers.0.mlp.down_proj.weight"][:, 3] /= 400


@pytest.mark.parametrize(("trait", "scheme"), [(heavy_tails, "int4"), (a_massive_neuron, "fp8")])
def test_outliers_raise_no_alarm(made, trait, scheme):
    with edited_tensors(make_quantizable(Path("model")) / "model.safetensors") as tensors:
        trait(tensors)
    layout = {"tp_size": 2} if scheme == "fp8" else {}
    llmconv.convert(model_dir="model", quantize=scheme, calibration=made / "samples", **layout)
    assert llmconv.validate(model_dir="model", checkpoint_dir="trt_ckpt", max_kl=100).verified


def test_int4_with_an_adapter_that_the_reference_lacks_is_not_verified(made, doubles, forked):
    make_adapter(Path("faint"), made / "base", strength=0.01)
    llmconv.convert(adapter_dir="faint", quantize="int4", calibration=made / "samples")
    result = llmconv.validate(model_dir=made / "base", checkpoint_dir="trt_ckpt")
    assert result.verdict == "mismatch"
    assert "was quantized from other weights" in result.causes[0]
    assert "faint" in result.causes[-1]
    llmconv.build()
    result = llmconv.validate(model_dir=made / "base", engine_dir="trt_engine")
    assert result.verdict == "mismatch"
    assert any("faint" in cause for cause in result.causes)
    # As an earlier llmconv wrote it, the manifest is all that shows the adapter.
    manifest = read_json(Path("trt_ckpt/llmconv.json"))
    del manifest["files"]["llmconv.sketches"]
    edit_json(Path("trt_ckpt/llmconv.json"), **manifest)
    result = llmconv.validate(model_dir=made / "base", checkpoint_dir="trt_ckpt")
    assert result.verdict == "inconclusive"
    assert "faint" in result.causes[0]


def test_a_mismatch_names_the_adapter_that_the_reference_lacks(made):
    result = llmconv.validate(model_dir=made / "base", checkpoint_dir=made / "int8")
    assert result.verdict == "mismatch"
    assert f"made with the adapter {made / 'lora'}" in result.causes[-1]


def test_inspect_suggests_no_build_for_a_gpu_without_the_kernels(made):
    assert llmconv.inspect(made / "fp8", gpu="A100").next_command is None
    assert "build" in llmconv.inspect(made / "fp8", gpu="H100").next_command


@pytest.mark.parametrize("name", ["input_scale", "pre_quant_scale"])
def test_an_fp8_folder_with_a_scale_too_few_or_too_many(made, refused, name):
    llmconv.merge(
        model_dir=made / "base", quantize="fp8", calibration=made / "samples", output_dir="fp8"
    )
    assert "serves it as it is" in llmconv.inspect("fp8").facts["cannot_convert"]
    with edited_tensors(Path("fp8/model.safetensors")) as tensors:
        if tensors.pop(key := f"model.layers.0.self_attn.k_proj.{name}", None) is None:
            tensors[key] = torch.ones(128)
    assert name in refused("validate", "--model-dir", made / "base", "--merged-dir", "fp8")


def test_a_few_tokens_of_calibration_get_a_warning(made, cli):
    samples = write_samples(Path("few"), [list(range(5, 17))])
    words = ["--model-dir", made / "base", "--quantize", "fp8", "--calibration", samples]
    assert "so few tokens" in cli("convert", *words).err


def test_a_golden_file_sees_a_setting_that_outweighs_the_noise(made, validate):
    edit_json(shutil.copytree(made / "int4", Path("copy")) / "config.json", residual_multiplier=0.5)
    assert validate("golden").verdict == "mismatch"


@pytest.mark.parametrize("strength", [0.01, 1e-4])
def test_a_faint_adapter_is_never_taken_to_be_in_the_bare_base(made, strength):
    make_adapter(Path("faint"), made / "base", lora(target_modules=["v_proj"]), strength=strength)
    llmconv.golden(adapter_dir="faint", output="golden")
    llmconv.convert(model_dir=made / "base", quantize="int4", calibration=made / "samples")
    for reference in ({"adapter_dir": "faint"}, {"golden": "golden"}):
        assert not llmconv.validate(**reference, checkpoint_dir="trt_ckpt", max_kl=100).verified


@pytest.mark.parametrize("reference", ["live", "golden"])
def test_the_bare_base_is_named(made, validate, reference):
    llmconv.convert(model_dir=made / "base", quantize="fp8", calibration=made / "samples")
    assert "adapter is missing" in validate(reference, "trt_ckpt").causes[0]


def test_the_cost_is_transformers_own_and_is_in_every_report(made, validate):
    reports = [Path(f"r.{suffix}") for suffix in ("json", "md", "html", "xml")]
    cost = validate("golden", made / "int4", report=reports).quantization
    llmconv.merge(adapter_dir=made / "lora", dtype="float32", output_dir="merged")
    ids = torch.tensor(load_golden(made / "golden").description.prompts)
    with torch.no_grad():
        loss = load(Path("merged"))(ids, labels=ids).loss
    assert cost.reference_perplexity == pytest.approx(float(loss.exp()), rel=1e-4)
    assert cost.perplexity != cost.reference_perplexity
    assert read_json(reports[0])["quantization"]["kl"] == cost.kl
    assert all("Layers that lose most" in report.read_text() for report in reports[1:])


@needs_shared
@pytest.mark.parametrize("dropped", ["flag", "tensors"])
def test_dropped_prequant_scales(dropped):
    case = SHARED / "conformance/quantized/llama-awq-g64-tp2"
    copy = shutil.copytree(case / "checkpoint", Path("copy"), copy_function=shutil.copyfile)
    copy.chmod(0o755)
    if dropped == "flag":
        settings = read_json(copy / "config.json")["quantization"] | {"pre_quant_scale": False}
        edit_json(copy / "config.json", quantization=settings)
    else:
        with edited_tensors(copy / "rank1.safetensors") as tensors:
            del tensors["transformer.layers.0.mlp.proj.prequant_scaling_factor"]
    model = case / read_json(case / "case.json")["hf"]
    result = llmconv.validate(model_dir=model, checkpoint_dir=copy, max_kl=100)
    assert (result.verdict, result.first_divergence.layer) == ("mismatch", 0)
    assert any("prequant_scaling_factor" in cause for cause in result.causes)


@needs_shared
def test_a_golden_file_holds_awq_to_nearest_rounding():
    case = SHARED / "conformance/quantized/llama-awq-g64-tp2"
    copy = shutil.copytree(case / "checkpoint", Path("copy"), copy_function=shutil.copyfile)
    copy.chmod(0o755)
    llmconv.golden(model_dir=case / read_json(case / "case.json")["hf"], output="golden")
    assert llmconv.validate(golden="golden", checkpoint_dir=copy, max_kl=100).verified
    with edited_tensors(copy / "rank0.safetensors") as tensors:
        scales = tensors["transformer.layers.1.mlp.fc.prequant_scaling_factor"].view(-1, 2)
        scales *= torch.tensor([0.82, 1.15])  # which leaves each row's length as it was
    assert llmconv.validate(golden="golden", checkpoint_dir=copy, max_kl=100).faithful is False


def test_plain_int8_codes_under_the_plugin_are_garbage(made, validate):
    copy = shutil.copytree(made / "int8", Path("copy"))
    for file in copy.glob("rank*"):
        with edited_tensors(file) as tensors:
            for name in [n for n, t in tensors.items() if ".layers." in n and t.ndim == 2]:
                scales = tensors[name].float().abs().amax(1) / 128
                codes = (tensors[name] / scales[:, None]).round().clamp(-128, 127)
                tensors[name] = codes.T.to(torch.int8)
                tensors[name.replace("weight", "per_channel_scale")] = scales.bfloat16()
    assert validate("live").verdict == "mismatch"
    edit_json(copy / "config.json", disable_weight_only_quant_plugin=True)
    assert validate("live").verified


@pytest.mark.parametrize("scheme", ["fp8", "int4"])
def test_an_engine_is_held_to_its_simulations_distance(made, cli, doubles, monkeypatch, scheme):
    """The double of the runner rounds to 16 bits besides, and so strays from the simulation."""
    monkeypatch.setattr(launch, "run_logged", run_forked)
    llmconv.convert(model_dir=made / "base", quantize=scheme, calibration=made / "samples")
    llmconv.build(gather_context_logits=True)
    write_samples(Path("prompts"), [list(range(5, 45)), list(range(90, 60, -1))])
    words = [
        "validate",
        "--model-dir",
        made / "base",
        "--prompts",
        "prompts",
        "--engine-dir",
        "trt_engine",
    ]
    result = cli(*words, "--json").json
    checks = {check["name"]: check for check in result["checks"]}
    assert checks["kl"]["bound"] / 3 < checks["kl"]["value"] < checks["kl"]["bound"]
    doubles.set(runner="loses a layer")
    assert "does not compute the reference" in cli(*words, "--max-kl", 100, code=1).out
    if scheme == "int4":
        doubles.set(runner="")
        shutil.rmtree("trt_ckpt")
        assert "put the checkpoint beside the engine" in cli(*words, code=2).err
        assert "without its checkpoint" in cli(*words, "--max-kl", 0.4, "--verbose").out
        cli(*words, "--max-kl", 1e-4, code=1)
