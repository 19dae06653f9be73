"""Other tools' quantized folders are decoded as transformers decodes them, or refused by name."""

import shutil
from pathlib import Path

import pytest
import torch
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from support.compressed import group, load_compressed, make_compressed, write_recipe
from support.models import IDS, edit_json, edited_tensors, load, logits, make_adapter, read_json
from support.processes import SHARED, needs_shared
from support.quantized import make_quantizable, simulated_logits, write_samples

import llmconv
from llmconv.files.folders import local_folder
from llmconv.hf.live.loading import IS_TRANSFORMERS_4
from llmconv.schemes import SCHEMES
from llmconv.validate.stored.scales import rounded_to
from llmconv.validate.subjects.merged import MergedSubject
from llmconv.weights.torch_io import read_tensor

pytestmark = pytest.mark.usefixtures("short_answers")

STATIC = {"strategy": "tensor", "dynamic": False}
FORMS = {
    "fp8": [group("FP8")],
    "fp8-dynamic": [group("FP8_DYNAMIC")],
    "fp8-block": [group("FP8_BLOCK")],
    "w8a8": [group("W8A8")],
    "w8a8-static": [group("W8A8", inputs=STATIC, strategy="tensor")],
    "w8a16": [group("W8A16")],
    "w4a16": [group("W4A16", group_size=32)],
    "w4a16-by-row": [group("W4A16", strategy="channel", group_size=None)],
    "w4a16-asym": [group("W4A16_ASYM")],
    "nvfp4": [group("NVFP4")],
    "nvfp4a16": [group("NVFP4A16")],
    "mixed": [group("W4A16"), group("FP8_DYNAMIC", ["re:.*down_proj"])],
}
FOLDERS = SHARED / "conformance/folders"
REAL = sorted(f"{p.parent.name}/{p.name}" for p in FOLDERS.glob("*/*-*") if "awq" not in p.name)
DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms")
    make_quantizable(folder / "base")
    write_samples(folder / "prompts", IDS.tolist())
    return folder


@pytest.fixture
def copy_of(made, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(made / "cache"))  # one recording serves all

    def copy(form):
        if not (made / form).exists():
            make_compressed(made / form, made / "base", *FORMS[form])
        return shutil.copytree(made / form, Path("out"))

    return copy


def real_copy(name):
    out = shutil.copytree(FOLDERS / name, Path("out"), copy_function=shutil.copyfile)
    out.chmod(0o755)
    if IS_TRANSFORMERS_4 and (count := read_json(out / "config.json").get("num_local_experts")):
        edit_json(out / "config.json", num_experts=count)
    return out


def real_base(name):
    return real_copy(Path(name).parent / "hf").rename("base")


def words(made):
    return "validate", "--model-dir", made / "base", "--merged-dir", "out"


def edit_header(**changes):
    path = Path("out/config.json")
    edit_json(path, quantization_config=read_json(path)["quantization_config"] | changes)


def kl(expected, found):
    expected, found = expected.log_softmax(-1), found.float().log_softmax(-1)
    return float((expected.exp() * (expected - found)).sum(-1).mean())


@pytest.mark.slow_except("fp8-block", "w4a16-asym", "nvfp4", "mixed")
@pytest.mark.parametrize("form", FORMS)
def test_a_form_is_read_as_transformers_reads_it(made, copy_of, form):
    out = copy_of(form)
    dtype = torch.bfloat16 if "nvfp4" in form else torch.float32  # it unpacks FP4 to nothing else
    theirs, (ours,) = load_compressed(out, dtype), MergedSubject(local_folder(out)).decoded
    expected, found = logits(theirs).float(), simulated_logits(out, IDS)
    assert len(ours.matrices) == 14
    for name in ours.matrices:  # transformers has unpacked them by now
        weight, tolerance = theirs.get_parameter(name).float(), 2 * torch.finfo(dtype).eps
        assert torch.allclose(read_tensor(ours, name), weight, rtol=tolerance), name
    cost = kl(logits(load(made / "base")), expected)
    # Kernels divide a token's largest INT8 input by 127, and this library by 127.5. In bfloat16,
    # many FP4 inputs round the other way.
    assert kl(expected, found) < (cost if form in ("w8a8", "nvfp4") else cost / 100)
    result = llmconv.validate(model_dir=made / "base", merged_dir=out, prompts=made / "prompts")
    assert result.verified, result.causes
    assert 0.4 * cost < result.quantization.kl < 1.5 * cost  # ours lumps the unlikely tokens
    assert (form == "mixed") is any("also has FP8" in note for note in result.notes)


@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "FP8_BLOCK", "NVFP4"])
def test_inputs_are_rounded_as_compressed_tensors_rounds_them(preset):
    numbers, seeded = group(preset).input_activations, torch.Generator().manual_seed(0)
    x = torch.randn(1, 40, 256, generator=seeded) ** 3
    whole = torch.tensor([6 * 448 / 20]) if preset == "NVFP4" else None  # some values saturate
    scales = compute_dynamic_scales_and_zp(x, numbers, None, global_scale=whole)
    expected = fake_quantize(x, *scales, numbers, global_scale=whole)[0]
    inputs = SCHEMES[preset.lower().replace("_", "-")].inputs
    found = rounded_to(inputs, x[0], whole and 1 / whole)
    assert torch.allclose(found, expected, rtol=1e-5)


@needs_shared
@pytest.mark.slow_except("llama/modelopt-nvfp4", "qwen3_moe/ct-fp8")
@pytest.mark.parametrize("name", REAL)
def test_a_real_tools_folder_verifies(name):
    base, out = real_base(name), real_copy(name)
    llmconv.golden(model_dir=base, output="golden")
    for reference in ({"model_dir": base}, {"golden": "golden"}):
        result = llmconv.validate(**reference, merged_dir=out)
        assert result.verified, result.causes
        assert "differ by less than" in result.summary
    with edited_tensors(out / "model.safetensors") as tensors:
        scale = max(key for key in tensors if "down_proj.weight" in key and "scale" in key)
        tensors[scale] = (1.5 * tensors[scale].float()).clamp_max(448).to(tensors[scale].dtype)
    for reference in ({"model_dir": base}, {"golden": "golden"}):
        result = llmconv.validate(**reference, merged_dir=out, max_kl=100)
        assert [fault.tensor for fault in result.weight_faults] == [
            f"{scale.rpartition('.')[0]}.weight"
        ]


@needs_shared
@pytest.mark.parametrize(
    ("name", "twin"),
    [
        ("llama/modelopt-fp8-rowwise", "llama/ct-fp8-dynamic"),
        ("llama/modelopt-nvfp4", "llama/ct-nvfp4"),
        ("llama/renamed-fp8-block", "llama/ct-fp8-block"),
    ],
)
def test_two_containers_of_one_scheme_cost_the_same(name, twin):
    exact = logits(load(FOLDERS / "llama/hf"))
    ours = kl(exact, simulated_logits(FOLDERS / name, IDS))
    theirs = kl(exact, logits(load_compressed(FOLDERS / twin, torch.bfloat16)))
    assert ours == pytest.approx(theirs, rel=0.2)


@needs_shared
def test_an_experts_inputs_are_rounded_with_the_layers_largest_scale():
    """The mixture is computed here by its formula, from the stored tensors."""
    out, mlp = real_copy("qwen3_moe/ct-fp8"), "model.layers.0.mlp"
    with edited_tensors(out / "model.safetensors") as stored:
        stored[f"{mlp}.experts.2.down_proj.input_scale"] *= 2.7
    seen = {}

    def record(_, arguments, output):
        seen["x"], seen["y"] = arguments[0], output[0] if isinstance(output, tuple) else output

    def linear(x, expert, name):
        scale = max(stored[f"{mlp}.experts.{e}.{name}.input_scale"] for e in range(4)).float()
        x = (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
        module = f"{mlp}.experts.{expert}.{name}"
        return x @ (stored[f"{module}.weight"].float() * stored[f"{module}.weight_scale"].float()).T

    simulated_logits(out, IDS, lambda model: model.get_submodule(mlp).register_forward_hook(record))
    x = seen["x"]
    shares, chosen = (x @ stored[f"{mlp}.gate.weight"].float().T).softmax(-1).topk(2)
    expected = 0
    for expert in range(4):
        gate, up = (linear(x, expert, name) for name in ("gate_proj", "up_proj"))
        share = (shares * (chosen == expert)).sum(-1, keepdim=True) / shares.sum(-1, keepdim=True)
        expected += share * linear(torch.nn.functional.silu(gate) * up, expert, "down_proj")
    assert (seen["y"] - expected).norm() < 1e-3 * expected.norm()


def with_numbers(part="weights", **changes):
    def edit():
        groups = read_json(Path("out/config.json"))["quantization_config"]["config_groups"]
        (only,) = groups.values()
        only[part] = (only[part] or {}) | changes
        edit_header(config_groups=groups)

    return edit


def with_header(**header):
    return lambda: edit_json(Path("out/config.json"), quantization_config=header)


def with_tensor(name, tensor):
    def edit():
        with edited_tensors(Path("out/model.safetensors")) as tensors:
            tensors[name] = tensor

    return edit


UNREADABLE = {
    "quant_method gptq": with_header(quant_method="gptq", bits=4),
    "quant_method awq": with_header(quant_method="awq", bits=4),
    "quant_method bitsandbytes": with_header(quant_method="bitsandbytes", load_in_4bit=True),
    "quant_method mxfp4": with_header(quant_method="mxfp4"),
    "quant_algo W4A8_AWQ": with_header(quant_method="modelopt", quant_algo="W4A8_AWQ"),
    "scale_fmt ue8m0": with_header(quant_method="fp8", scale_fmt="ue8m0"),
    "INT3": with_numbers(num_bits=3),
    "FP4 with scales by group of 32": with_numbers(type="float"),
    "actorder: group": with_numbers(actorder="group"),
    "activations in INT8 with dynamic scales by token and zero points": with_numbers(
        "input_activations", strategy="token", dynamic=True, symmetric=False
    ),
    "transform_config": lambda: edit_header(transform_config={"config_groups": {"u": {}}}),
    "sparsity_config": lambda: edit_header(sparsity_config={"format": "sparse-24-bitmask"}),
    "a KV cache in INT8": lambda: edit_header(kv_cache_scheme={"num_bits": 8, "type": "int"}),
    "AWQ has rescaled": lambda: write_recipe(Path("out"), "AWQ"),
    "SmoothQuant has rescaled": lambda: write_recipe(Path("out"), "SmoothQuant"),
    "experts in one stack": with_tensor(
        "model.layers.0.mlp.experts.down_proj", torch.zeros(2, 4, 4).to(torch.float8_e4m3fn)
    ),
    # The rest have tensors that are not what the header says.
    "expected a float [128, 4]": with_numbers(group_size=64),
    "has no weight_zero_point": with_numbers(symmetric=False),
    "lm_head has no weight_packed": lambda: edit_header(ignore=[]),
    f"leaves {DOWN} in floats": lambda: edit_header(ignore=["lm_head", DOWN]),
    "an extra weight_g_idx": with_tensor(f"{DOWN}.weight_g_idx", torch.zeros(256).int()),
    "weight_shape is [128, 250]": with_tensor(f"{DOWN}.weight_shape", torch.tensor([128, 250])),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_form_that_cannot_be_read_is_refused_by_name(made, copy_of, refused, name):
    copy_of("w4a16")
    UNREADABLE[name]()
    message = refused(*words(made))
    assert name in message
    assert "--url" in message


@pytest.mark.parametrize(
    "header", [{"ignore": ["re:("]}, {"ignore": 3}, {"config_groups": {"a": {"weights": []}}}]
)
def test_a_malformed_header_is_refused(made, copy_of, refused, header):
    copy_of("w4a16")
    edit_header(**header)
    assert "config.json" in refused(*words(made))


def test_an_adapter_that_a_loader_would_add_is_refused(made, copy_of, refused):
    make_adapter(copy_of("w4a16"), made / "base")
    assert "both a model and an adapter" in refused(*words(made))


def test_rescaled_norms_are_refused_but_one_wrong_norm_is_a_mismatch(made, copy_of, cli):
    factors = torch.linspace(0.5, 2, 128)
    for layer, code in ((0, 1), (1, 2)):
        with edited_tensors((Path("out") if layer else copy_of("w8a8")) / "model.safetensors") as t:
            t[f"model.layers.{layer}.input_layernorm.weight"] *= factors
        ran = cli(*words(made), "--prompts", made / "prompts", code=code)
    assert "AWQ or SmoothQuant" in ran.err
    assert "--url" in ran.err


def test_fused_matrices_must_share_their_nvfp4_scale(made, copy_of):
    """The weights are the same, but a server would decode K with the scale of Q."""
    with edited_tensors(copy_of("nvfp4") / "model.safetensors") as tensors:
        module = "model.layers.0.self_attn.k_proj"
        tensors[f"{module}.weight_global_scale"] /= 2
        halved = tensors[f"{module}.weight_scale"].float() / 2
        tensors[f"{module}.weight_scale"] = halved.to(torch.float8_e4m3fn)
    result = llmconv.validate(model_dir=made / "base", merged_dir="out", prompts=made / "prompts")
    assert [check.name for check in result.checks if not check.passed] == ["wrong_settings"]
    assert f"{module}.weight_global_scale" in result.causes[0]


SIDE = {"quant_algo": "FP8", "kv_cache_quant_algo": None, "exclude_modules": ["lm_head"]}
SIDES = {
    None: {"exclude_modules": ["lm_*", "model.embed_tokens"]},  # the same, in other words
    "scheme": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
    "KV cache": {"kv_cache_quant_algo": "FP8"},
    "ignored modules": {"exclude_modules": ["lm_head", "model.layers.1.mlp"]},
    "method": {"quant_algo": "W4A8_AWQ"},
}


@pytest.mark.parametrize("part", SIDES)
def test_both_headers_must_describe_the_same_model(copy_of, part):
    side = copy_of("fp8") / "hf_quant_config.json"
    side.write_text("{}")
    edit_json(side, quantization=SIDE | SIDES[part])
    found = MergedSubject(local_folder("out")).settings().contradictions
    assert [text.rpartition("quantization's ")[2] for text in found] == [part] * bool(part)


def test_a_folder_with_only_model_optimizers_headers_as_llmconv_0_2_wrote_it(made, copy_of):
    with edited_tensors(copy_of("fp8") / "model.safetensors") as tensors:
        tensors |= {key: value.reshape(()) for key, value in tensors.items() if "_scale" in key}
    with_header(quant_method="modelopt", quant_algo="FP8", ignore=["lm_head"])()
    (side := Path("out/hf_quant_config.json")).write_text("{}")
    edit_json(side, quantization=SIDE)
    result = llmconv.validate(model_dir=made / "base", merged_dir="out", prompts=made / "prompts")
    assert result.verified, result.causes
