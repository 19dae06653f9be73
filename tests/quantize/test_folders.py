"""What `merge --quantize` writes, held against transformers and the real compressed-tensors."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import model_types
from support.model_types import load_whole, make_tiny
from support.models import (
    IDS,
    contents,
    edited_tensors,
    load,
    logits,
    make_adapter,
    read_json,
)
from support.quantized import SAMPLES, folder_matrix, make_quantizable, write_samples

import llmconv
from llmconv.files.folders import local_folder
from llmconv.quantize import e4m3, streamed
from llmconv.schemes import FOLDER_SCHEMES, SCHEMES
from llmconv.validate.golden.loading import load_golden
from llmconv.validate.stored.simulation import rounding_activations
from llmconv.validate.subjects.merged import MergedSubject

pytestmark = pytest.mark.usefixtures("short_answers")

IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")
FORMS = [(name, None) for name in FOLDER_SCHEMES] + [("int4", "vllm")]
LARGEST_ERROR = {8: 0.04, 4: 0.2}  # of a matrix's norm, by the bits of a weight
WIDE_HEADS = {"head_dim": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
MIXTURE = WIDE_HEADS | {"moe_intermediate_size": 128}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """An adapter, and PEFT's float32 merge of it."""
    folder = tmp_path_factory.mktemp("tuned")
    base = make_quantizable(folder / "base", **WIDE_HEADS)
    return folder / "lora", make_adapter(folder / "lora", base, strength=0.03).merge_and_unload()


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return make_quantizable(tmp_path_factory.mktemp("mixture") / "base", "qwen3_moe", **MIXTURE)


@pytest.fixture
def wide(monkeypatch):
    """Makes the tiny models of any type wide enough for the kernels."""
    for key, size in model_types._SIZES.items():
        monkeypatch.setitem(model_types._SIZES, key, {48: 64, 24: 32}.get(size, size))
    for key, size in {"n_heads": 16, "num_heads": 16, "d_head": 4, "head_dim": 4}.items():
        monkeypatch.setitem(model_types._SIZES, f"mamba_{key}", size)
    monkeypatch.setitem(model_types._SIZES, "n_mamba_heads", 16)
    monkeypatch.setitem(model_types._OWN_SETTINGS, "mamba2", {"num_heads": 16, "head_dim": 4})


def merge(scheme, output="out", samples=SAMPLES, **options):
    if SCHEMES[scheme].is_calibrated or "kv_cache_dtype" in options:
        options["calibration"] = write_samples(Path("samples"), samples)
    return llmconv.merge(quantize=scheme, output_dir=output, **options)


def error(found, expected):
    return float((found - expected).norm() / expected.float().norm())


def test_e4m3_is_torchs():
    every = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    finite = every.isfinite()
    assert torch.from_numpy(e4m3.decode(np.arange(256, dtype=np.uint8)))[finite].equal(
        every[finite]
    )
    points = every[finite].sort().values
    ties = (points[1:] + points[:-1]) / 2
    near = [ties.nextafter(torch.tensor(end)) for end in (-1e9, 1e9)]
    values = torch.cat([points, ties, *near, torch.tensor([1e-40, -1e-9, 448.001])])
    expected = values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    assert torch.from_numpy(e4m3.encode(values.numpy())).equal(expected)


@pytest.mark.parametrize(("scheme", "runtime"), FORMS)
def test_each_form_holds_the_merged_model(tuned, scheme, runtime):
    adapter, live = tuned
    result = merge(scheme, adapter_dir=adapter, runtime=runtime)
    stored = load_file("out/model.safetensors")
    for name, module in live.named_modules():
        if name.endswith("_proj"):
            found = error(folder_matrix(stored, name), module.weight)
            assert 0 < found < LARGEST_ERROR[SCHEMES[scheme].weights.bits], name
    assert stored["lm_head.weight"].dtype == torch.bfloat16
    assert result.change_kept == pytest.approx(1, abs=0.08)
    for kind in {"fp8": ["weight_scale"], "nvfp4": ["weight_scale_2"]}.get(scheme, []):
        for fused in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]):
            for scale in (kind, "input_scale"):
                assert len({float(stored[f"model.layers.1.{n}_proj.{scale}"]) for n in fused}) == 1
    expected = {"fp8-dynamic": ["vllm"], "int4": [runtime or "trtllm"]}
    assert list(result.runtimes) == expected.get(scheme, ["trtllm", "vllm"])
    has_side_header = scheme in ("fp8", "nvfp4") or (scheme, runtime) == ("int4", None)
    assert Path("out/hf_quant_config.json").exists() == has_side_header
    base, config = (read_json(f / "config.json") for f in (adapter.parent / "base", Path("out")))
    assert base.items() <= config.items()


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("scheme", ["fp8", "fp8-dynamic", "fp8-block", "int4"])
def test_transformers_computes_the_model(tuned, mixture, family, scheme):
    if IS_TRANSFORMERS_4 and (scheme == "fp8-block" or family != "llama"):
        pytest.skip("transformers 4 needs a GPU for blocks, and the fixture's config is of 5")
    base = tuned[0].parent / "base" if family == "llama" else mixture
    merge(scheme, model_dir=base, runtime="vllm")
    quantized = transformers.AutoModelForCausalLM.from_pretrained("out")
    found, expected = logits(quantized).float(), logits(load(base))
    assert 0.005 < error(found, expected) < (0.3 if scheme == "int4" else 0.15)


@pytest.mark.parametrize("scheme", ["fp8-dynamic", "fp8-block"])
def test_streaming_needs_no_torch_and_gives_the_same_bytes_in_any_strips(
    tuned, scheme, monkeypatch
):
    code = (
        f"import llmconv, sys; llmconv.merge(adapter_dir={str(tuned[0])!r}, quantize={scheme!r});"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    monkeypatch.setattr(streamed, "_STRIP_VALUES", 1)
    merge(scheme, adapter_dir=tuned[0], threads=1)
    assert contents(Path("out")) == contents(Path(f"merged-{scheme}"))


def test_experts_share_their_input_scales_and_routers_stay_in_floats(mixture):
    merge("fp8", model_dir=mixture)
    stored, floats = load_file("out/model.safetensors"), load_file(mixture / "model.safetensors")
    live, seen, mlp = load(mixture), [], "model.layers.1.mlp"
    with (
        torch.no_grad(),
        live.get_submodule(mlp).register_forward_pre_hook(
            lambda _, x: seen.append(x[0].flatten(0, 1))
        ),
    ):
        live(input_ids=torch.tensor(SAMPLES))
    x, experts = seen[0], range(len(floats[f"{mlp}.gate.weight"]))
    chosen = (x @ floats[f"{mlp}.gate.weight"].float().T).topk(live.config.num_experts_per_tok)
    peak = 0
    for n in experts:
        own = x[(chosen.indices == n).any(1)]
        gate, up = (
            own @ floats[f"{mlp}.experts.{n}.{p}_proj.weight"].float().T for p in ("gate", "up")
        )
        peak = max(peak, float((torch.nn.functional.silu(gate) * up).abs().max()))
    for part, expected in (("up", float(x.abs().max())), ("down", peak)):
        scales = [float(stored[f"{mlp}.experts.{n}.{part}_proj.input_scale"]) for n in experts]
        assert scales == pytest.approx([expected / 448] * len(experts), rel=1e-4)
    assert stored[f"{mlp}.gate.weight"].equal(floats[f"{mlp}.gate.weight"])
    ignored = ["lm_head", "model.layers.0.mlp.gate", f"{mlp}.gate"]
    assert read_json(Path("out/config.json"))["quantization_config"]["ignore"] == ignored
    assert read_json(Path("out/hf_quant_config.json"))["quantization"]["exclude_modules"] == ignored


def test_an_expert_is_fitted_to_its_own_tokens_and_rounded_well_without_any(tmp_path):
    base, mlp = make_quantizable(tmp_path / "base", "qwen3_moe", **MIXTURE), "model.layers.0.mlp"
    with edited_tensors(base / "model.safetensors") as floats:
        floats["model.embed_tokens.weight"][:, :8] += 2  # large channels, as in a real model
        floats[f"{mlp}.gate.weight"][0] = 0
        floats[f"{mlp}.gate.weight"][0, :8] = -5  # so no token reaches expert 0
    merge("int4", model_dir=base)
    stored, live, seen = load_file("out/model.safetensors"), load(base), []
    with live.get_submodule(mlp).register_forward_pre_hook(lambda _, x: seen.append(x[0])):
        logits(live, torch.tensor(SAMPLES))
    x = seen[0].flatten(0, 1)
    chosen = (x @ floats[f"{mlp}.gate.weight"].float().T).topk(2).indices
    assert 0 not in chosen

    def ratio_to_nearest(expert, part, x):
        weight = floats[f"{mlp}.experts.{expert}.{part}_proj.weight"].float()
        steps = weight.abs().amax(1, keepdim=True) / 7
        ours = folder_matrix(stored, f"{mlp}.experts.{expert}.{part}_proj")
        nearest = (weight / steps).round() * steps
        return (x @ (ours - weight).T).norm() / (x @ (nearest - weight).T).norm()

    assert ratio_to_nearest(0, "up", x) < 0.7
    assert ratio_to_nearest(0, "down", torch.eye(128)) < 1
    busiest = int(chosen.flatten().mode().values)
    own = x[(chosen == busiest).any(1)]
    gate, up = (
        own @ floats[f"{mlp}.experts.{busiest}.{p}_proj.weight"].float().T for p in ("gate", "up")
    )
    assert ratio_to_nearest(busiest, "down", torch.nn.functional.silu(gate) * up) < 0.7


@pytest.mark.parametrize(
    ("family", "expert"),
    [
        ("granitemoe", "block_sparse_moe.experts.1.up_proj"),
        ("mixtral", "block_sparse_moe.experts.1.w3"),
        ("qwen2_moe", "mlp.experts.1.up_proj"),
    ],
)
@pytest.mark.parametrize("scheme", ["fp8-dynamic", "nvfp4"])
def test_stacks_are_written_one_by_one(family, expert, scheme):
    if IS_TRANSFORMERS_4:
        pytest.skip("only transformers 5 saves every family's experts as stacks")
    sizes = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    base = make_quantizable(Path("base"), family, **(sizes if family == "qwen2_moe" else {}))
    live = load(base)
    live.save_pretrained("stacked", save_original_format=False)
    merge(scheme, model_dir=base, dtype="bfloat16")
    merge(scheme, "other", model_dir="stacked", dtype="bfloat16")
    stored, other = load_file("out/model.safetensors"), load_file("other/model.safetensors")
    (stack,) = [p for n, p in live.model.layers[1].named_parameters() if "experts.gate_up" in n]
    for each in (stored, other):
        assert error(folder_matrix(each, f"model.layers.1.{expert}"), stack[1].chunk(2)[1]) < 0.2
    assert {n for n in stored if "router" not in n} == {n for n in other if "router" not in n}


def test_qwen3_5s_stacks_give_the_folder_that_its_single_experts_do(wide):
    """It is published with stacks, and transformers saves it one expert at a time."""
    base = make_tiny(Path("base"), "qwen3_5_moe")
    load_whole(base).bfloat16().save_pretrained("stacked", save_original_format=False)
    assert any(name.endswith(".gate_up_proj") for name in load_file("stacked/model.safetensors"))
    merge("fp8-dynamic", model_dir=base)
    merge("fp8-dynamic", "other", model_dir="stacked")
    stored, other = load_file("out/model.safetensors"), load_file("other/model.safetensors")
    for name in (name for name in stored if ".experts." in name):
        assert torch.equal(stored[name].float(), other[name].float())
    assert model_types.validate(model_dir="stacked", merged_dir="other", max_kl=100).verified


OTHER_TYPES = """
    deepseek_v3 exaone4 falcon falcon_h1 gemma3 gemma3n_text gemma4_text glm4 glm4_moe glm_moe_dsa
    gpt_neox granitemoehybrid jamba lfm2 lfm2_moe mamba2 minimax_m2 nemotron_h olmo2 olmoe opt phi3
    phimoe qwen3_5 qwen3_next sarvam_moe zamba2
"""


@pytest.mark.slow_except("deepseek_v3", "gemma3", "qwen3_next")
@pytest.mark.parametrize("model_type", OTHER_TYPES.split())
def test_any_model_is_calibrated_as_transformers_runs_it(model_type, wide):
    base = make_tiny(Path("base"), model_type)
    if model_type == "zamba2":  # its layers share modules, some of which each layer never calls
        with pytest.raises(llmconv.InputError, match="saw no input"):
            merge("fp8", model_dir=base)
        return
    merge("fp8", model_dir=base, samples=IDS.tolist())
    stored, floats = load_file("out/model.safetensors"), load_file(base / "model.safetensors")
    scales = {n.removesuffix(".input_scale"): s for n, s in stored.items() if "input_scale" in n}
    ignored = read_json(Path("out/config.json"))["quantization_config"]["ignore"]
    live, peaks = load_whole(base), {}
    unsplit = (name for name in scales if f"{name}.weight" in floats)
    by_values = {float(floats[f"{name}.weight"].float().sum()): name for name in unsplit}
    for name, module in live.named_modules():
        if isinstance(module, torch.nn.Linear):
            own = by_values.get(float(module.weight.sum()))
            assert (name in ignored) == (own is None), name
            assert not own or not any(word in name for word in ("vision", "visual", "router"))
            module.register_forward_pre_hook(
                lambda _, x, own=own: peaks.update({own: max(peaks.get(own, 0), x[0].abs().max())})
            )
    logits(live)
    dense = [name for name in scales if ".experts." not in name]
    assert len(dense) >= 4
    for name in dense:
        assert float(scales[name]) == pytest.approx(float(peaks[name]) / 448, rel=2e-3), name
    experts = [name for name in stored if ".experts." in name and name.endswith(".weight")]
    assert bool(experts) == any(".experts." in name for name, _ in live.named_parameters())
    assert all(stored[name].dtype == torch.float8_e4m3fn for name in experts)


@pytest.mark.slow_except("deepseek_v3", "gemma3")
@pytest.mark.parametrize("model_type", [*OTHER_TYPES.split(), "granitemoe", "mixtral", "qwen2_moe"])
def test_any_models_folder_verifies_but_not_with_a_wrong_scale(model_type, wide):
    base = make_tiny(Path("base"), model_type)
    has_nvfp4 = model_type in ("falcon", "gemma3", "glm4_moe", "granitemoe", "mixtral", "olmoe")
    scheme = "nvfp4" if has_nvfp4 else "fp8-dynamic" if model_type == "zamba2" else "fp8"
    prompts = write_samples(Path("prompts"), [list(range(5, 45)), [9, 8, 7]])
    llmconv.golden(model_dir=base, prompts=prompts, output="golden")
    # A random model repeats one token, which the scales must cover.
    answered = [list(prompt.fed) for prompt in load_golden(Path("golden")).rows.prompts]
    merge(scheme, model_dir=base, samples=SAMPLES + answered)
    for reference in ({"model_dir": base, "prompts": "prompts"}, {"golden": "golden"}):
        result = llmconv.validate(**reference, merged_dir="out", max_kl=100)
        assert result.verified, result.causes
    with edited_tensors(Path("out/model.safetensors")) as tensors:
        last = max(name for name in tensors if name.endswith(".weight_scale")).rpartition(".")[0]
        tensors[f"{last}.weight_scale" + "_2" * (scheme == "nvfp4")] *= 1.05
    result = llmconv.validate(golden="golden", merged_dir="out", max_kl=100)
    assert [fault.tensor for fault in result.weight_faults] == [f"{last}.weight"]


def test_a_cache_that_needs_scales_is_only_for_vllm(refused, tmp_path):
    base = make_quantizable(tmp_path / "base")
    assert list(merge("fp8", "small", model_dir=base, kv_cache_dtype="fp8").runtimes) == [
        "trtllm",
        "vllm",
    ]
    with edited_tensors(base / "model.safetensors") as tensors:
        tensors["model.layers.1.self_attn.v_proj.weight"] *= 1024
    assert list(merge("fp8", model_dir=base, kv_cache_dtype="fp8").runtimes) == ["vllm"]
    assert load_file("out/model.safetensors")["model.layers.1.self_attn.v_scale"] > 2
    flags = ["--quantize", "fp8", "--kv-cache-dtype", "fp8", "--calibration", "samples"]
    assert "would clip" in refused("merge", "--model-dir", base, *flags, "--runtime", "trtllm")


@pytest.mark.parametrize(
    ("family", "flags", "expected"),
    [
        (
            "llama",
            "--quantize fp8-dynamic --runtime trtllm",
            "--runtime vllm, or pass --quantize fp8",
        ),
        ("llama", "--quantize fp8-block", "multiples of [128, 128]"),
        ("llama", "--quantize fp8 --dtype float32", "--dtype bfloat16"),
        ("llama", "--quantize fp8-dynamic --calibration x", "no effect"),
        ("llama", "--quantize nvfp4 --group-size 64", "only to --quantize int4"),
        ("llama", "--runtime vllm", "needs --quantize"),
        ("mixtral", "--quantize int4 --runtime trtllm", "pass --runtime vllm"),
        ("falcon", "--quantize fp8 --runtime trtllm", "pass --runtime vllm"),
        ("phi3", "--quantize nvfp4 --kv-cache-dtype fp8", "leave out --kv-cache-dtype"),
        ("phi3", "--quantize int4 --runtime trtllm", "pass --runtime vllm"),
        ("gpt2", "--quantize fp8", "convert --quantize fp8"),
        ("mpt", "--quantize fp8", "vLLM has no MptForCausalLM"),
    ],
)
def test_what_cannot_be_served_is_refused_with_what_can(refused, family, flags, expected):
    base = make_quantizable(Path("base"), family)
    assert expected in refused("merge", "--model-dir", base, *flags.split())


@pytest.mark.parametrize("model_type", ["dbrx", "gpt_oss", "llama4_text"])
def test_experts_in_a_form_of_their_own_are_refused(refused, model_type):
    said = refused("merge", "--model-dir", make_tiny(Path("base"), model_type), "--quantize", "fp8")
    assert "no stored form for quantized experts" in said


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_broken_weights_are_not_streamed(refused, value):
    base = make_quantizable(Path("base"))
    with edited_tensors(base / "model.safetensors") as tensors:
        tensors["model.layers.1.mlp.down_proj.weight"][3, 4] = value
    assert "NaN" in refused("merge", "--model-dir", base, "--quantize", "fp8-dynamic")


def test_a_recipe_ends_in_a_verified_folder(tuned, refused):
    write_samples(Path("prompts"), SAMPLES[:1])
    write_samples(Path("samples"))
    Path("r.yaml").write_text(
        f"adapter_dir: {tuned[0]}\nvalidate: {{prompts: prompts}}\n"
        "merge: {quantize: int4, runtime: vllm, group_size: 64, calibration: samples}"
    )
    result = llmconv.run("r.yaml")
    assert [(s.stage, s.verdict) for s in result.stages] == [
        ("merge", "done"),
        ("validate", "verified"),
    ]
    assert result.next_command == "vllm serve out/r/merged"
    assert [stage.reused for stage in llmconv.run("r.yaml").stages] == [True, True]
    write_samples(Path("samples"), SAMPLES[1:])
    assert not llmconv.run("r.yaml", until="merge").stages[0].reused
    assert "no build stage" in refused("run", "r.yaml", "--until", "build")
    assert "both merge.quantize and convert" in refused(
        "run", "r.yaml", "--set", "convert.tp_size=2"
    )


@pytest.mark.slow_except("fp8-dynamic")
@pytest.mark.parametrize("scheme", FOLDER_SCHEMES)
def test_dead_rows_and_columns_are_no_fault(scheme):
    """Weight decay leaves such weights in real mixtures."""
    base = make_quantizable(Path("base"), **WIDE_HEADS)
    with edited_tensors(base / "model.safetensors") as tensors:
        for row, size in enumerate((0, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-15, 1e-22, 1e-28, 1e-35)):
            for name in ("gate", "up"):
                tensors[f"model.layers.0.mlp.{name}_proj.weight"][row] *= size
            tensors["model.layers.0.mlp.down_proj.weight"][:, row] *= size
    merge(scheme, model_dir=base)
    prompts = write_samples(Path("prompts"), SAMPLES[:1])
    result = llmconv.validate(model_dir=base, merged_dir="out", prompts=prompts)
    assert result.verified, result.causes


def test_the_simulation_never_holds_the_whole_model(mixture, monkeypatch):
    merge("fp8-dynamic", model_dir=mixture)
    subject = MergedSubject(local_folder("out"))
    live = subject._model.rounded_to("float32")
    monkeypatch.setattr(live.weights, "read", None)  # preparing it must read no weight
    with rounding_activations(live, *subject.decoded):
        assert not live.order_of_use


def test_rows_that_share_a_large_weight_are_no_fault():
    """As in some experts of granite-3.1-1b-a400m. Clipping then errs alike in every row."""
    base = make_quantizable(Path("base"), intermediate_size=1024)
    with edited_tensors(base / "model.safetensors") as tensors:
        tensors["model.embed_tokens.weight"][:, 1::2] = tensors["model.embed_tokens.weight"][:, ::2]
        tensors["model.layers.0.self_attn.o_proj.weight"] *= 0.01
        tensors["model.layers.0.mlp.gate_proj.weight"][:, 6] += 0.3
    merge("int4", model_dir=base)
    prompts = write_samples(Path("prompts"), SAMPLES[:1])
    result = llmconv.validate(model_dir=base, merged_dir="out", prompts=prompts)
    assert result.verified, result.causes


@pytest.mark.parametrize(
    ("family", "settings", "scheme", "in_floats"),
    [
        ("bloom", {}, "fp8", True),
        ("bloom", {}, "fp8-dynamic", False),
        ("phi3", {"num_key_value_heads": 2}, "fp8-block", True),  # K and V share a block
        ("phi3", {"num_key_value_heads": 4}, "fp8-block", False),
    ],
)
def test_qkv_stays_in_floats_where_vllm_could_not_split_its_scales(
    family, settings, scheme, in_floats
):
    merge(scheme, model_dir=make_quantizable(Path("base"), family, **settings))
    stored = load_file("out/model.safetensors")
    kinds = {
        name.split(".")[-2]
        for name, t in stored.items()
        if t.ndim == 2 and t.itemsize > 1 and name.endswith(".weight")
    }
    assert bool(kinds & {"query_key_value", "qkv_proj"}) == in_floats
    assert not kinds & {"dense", "o_proj"}


def test_gemma3ns_projections_are_ignored_under_vllms_names_too(wide):
    merge("fp8-dynamic", model_dir=make_tiny(Path("base"), "gemma3n_text"))
    ignored = read_json(Path("out/config.json"))["quantization_config"]["ignore"]
    for module in ("altup_projections.0", "per_layer_model_projection"):
        assert {f"model.{module}", f"model.self_decoder.{module}"} <= set(ignored)
