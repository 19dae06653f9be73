"""Quantized experts and NVFP4, read from the files with torch alone, against their source."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.models import contents, load, read_json
from support.quantized import SAMPLES, make_quantizable, write_samples
from support.quantized_mixtures import make_mixture

import llmconv
from llmconv.cli.nvidia_flags import in_our_spelling

OURS, THEIRS = "transformer.layers.0.mlp", "model.layers.1.mlp"  # the second stage's first layer


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return make_mixture(tmp_path_factory.mktemp("mixture") / "base", "qwen2_moe")


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return make_quantizable(tmp_path_factory.mktemp("dense") / "base")


def inputs_of(model, module):
    live, seen = load(model), []
    live.get_submodule(module).register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    with torch.no_grad():
        live(input_ids=torch.tensor(SAMPLES))
    return seen[0].flatten(0, -2)


def assert_is_fp8(rank, module, index, weight, largest):
    scale = rank[f"{module}.weights_scaling_factor"][index]
    assert scale.tolist() == [float(largest / 448)]
    expected = (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    assert rank[f"{module}.weight"][index].view(torch.uint8).equal(expected.view(torch.uint8))


@pytest.mark.parametrize(("ranks", "groups"), [(1, 1), (2, 1), (2, 2), (4, 2)])
def test_fp8_experts(mixture, ranks, groups):
    llmconv.convert(
        model_dir=mixture,
        quantize="fp8",
        calibration=write_samples(Path("samples")),
        tp_size=ranks,
        moe_ep_size=groups,
        pp_size=2,
    )
    source = {name: t.float() for name, t in load_file(mixture / "model.safetensors").items()}

    def matrices(expert):
        return [source[f"{THEIRS}.{expert}.{name}_proj.weight"] for name in ("up", "gate", "down")]

    def largest_activation(expert, x):
        up, gate, _ = matrices(expert)
        return (x @ up.T * torch.nn.functional.silu(x @ gate.T)).abs().max()

    x = inputs_of(mixture, THEIRS)
    picks = (x @ source[f"{THEIRS}.gate.weight"].T).topk(2).indices
    peaks = {
        "fc": x.abs().max(),
        "proj": max(largest_activation(f"experts.{n}", x[(picks == n).any(1)]) for n in range(4)),
        "shared_expert.fc": x.abs().max(),
        "shared_expert.proj": largest_activation("shared_expert", x),
    }
    held, slices = 4 // groups, ranks // groups
    for t in range(ranks):
        rank = load_file(f"trt_ckpt/rank{ranks + t}.safetensors")

        def assert_holds(module, index, expert, which, count, rank=rank):
            up, gate, down = matrices(expert)
            both = torch.cat([up.chunk(count)[which], gate.chunk(count)[which]])
            assert_is_fp8(rank, f"{module}.fc", index, both, torch.cat([up, gate]).abs().max())
            own = down.chunk(count, 1)[which]
            assert_is_fp8(rank, f"{module}.proj", index, own, down.abs().max())

        for index in range(held):
            assert_holds(OURS, index, f"experts.{t % groups * held + index}", t // groups, slices)
        assert_holds(f"{OURS}.shared_expert", ..., "shared_expert", t, ranks)
        for module, peak in peaks.items():
            found = rank[f"{OURS}.{module}.activation_scaling_factor"]
            assert found.tolist() == [pytest.approx(float(peak) / 448, rel=1e-4)]
        described = {
            name.removeprefix(f"{OURS}."): (str(tensor.dtype)[6:], *tensor.shape)
            for name, tensor in rank.items()
            if name.startswith(OURS) and ".shared_expert." not in name
        }
        assert described == {
            "router.weight": ("float32", 4, 128),
            "shared_expert_gate.weight": ("bfloat16", 1, 128),
            "fc.weight": ("float8_e4m3fn", held, 256 // slices, 128),
            "fc.weights_scaling_factor": ("float32", held, 1),
            "fc.activation_scaling_factor": ("float32", 1),
            "proj.weight": ("float8_e4m3fn", held, 128, 128 // slices),
            "proj.weights_scaling_factor": ("float32", held, 1),
            "proj.activation_scaling_factor": ("float32", 1),
        }
    settings = read_json(Path("trt_ckpt/config.json"))["quantization"]
    assert settings == {"quant_algo": "FP8", "kv_cache_quant_algo": None}


def test_an_expert_that_calibration_never_reaches_is_quantized_like_the_others(tmp_path):
    model = make_mixture(tmp_path / "base", num_local_experts=16)
    one_token = write_samples(Path("samples"), [[5]])
    llmconv.convert(model_dir=model, quantize="fp8", calibration=one_token)
    source, rank = load_file(model / "model.safetensors"), load_file("trt_ckpt/rank0.safetensors")
    for expert in range(16):
        down = source[f"model.layers.0.block_sparse_moe.experts.{expert}.w2.weight"].float()
        assert_is_fp8(rank, f"{OURS}.proj", expert, down, down.abs().max())


def test_int8_experts_stay_in_floats_for_the_loader(mixture):
    layout = {"model_dir": mixture, "tp_size": 2}
    llmconv.convert(**layout, output_dir="floats")
    llmconv.convert(**layout, quantize="int8")
    floats, int8 = contents(Path("floats")), contents(Path("trt_ckpt"))
    assert {name for name in int8 if int8[name] != floats[name]} == {"config.json"}
    assert read_json(Path("trt_ckpt/config.json"))["quantization"]["quant_algo"] == "W8A16"


def test_the_experts_are_grouped_as_the_kernels_need_unless_the_user_chose(cli, refused, tmp_path):
    model = make_mixture(tmp_path / "base", intermediate_size=64)
    words = ["convert", "--model-dir", model, "--tp-size", 2, "--quantize"]
    said = refused(*words, "int8", "--moe-ep-size", 1)
    assert "is [128, 32] on each rank; both sides must be multiples of 64" in said
    assert "use --moe-ep-size 2 --moe-tp-size 1, or --tp-size 1" in said
    assert "each rank has 1/2 of 4 of them" in cli(*words, "fp8", "--dry-run").err
    cli(*words, "int8")
    mapping = read_json(Path("trt_ckpt/config.json"))["mapping"]
    assert (mapping["moe_ep_size"], mapping["moe_tp_size"]) == (2, 1)
    cli("build", "--dry-run")


@pytest.mark.parametrize("scheme", ["int4", "nvfp4"])
def test_four_bit_experts_are_for_folders(refused, mixture, scheme):
    said = refused("convert", "--model-dir", mixture, "--quantize", scheme)
    assert f"`llmconv merge --quantize {scheme}`" in said


def test_nvfp4(cli, dense):
    words = ["--use_nvfp4", "--calibration", write_samples(Path("samples")), "--tp-size", 2]
    ran = cli("convert", "--model-dir", dense, *words, "--kv_cache_dtype", "fp8", "--json")
    assert (ran.json["quantize"], ran.json["group_size"]) == ("nvfp4", None)
    assert "Blackwell" in ran.err
    assert "no block reuse" not in ran.err
    settings = read_json(Path("trt_ckpt/config.json"))["quantization"]
    assert settings == {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}
    ranks = [load_file(f"trt_ckpt/rank{rank}.safetensors") for rank in (0, 1)]
    source = {name: t.float() for name, t in load_file(dense / "model.safetensors").items()}
    q, k, v = (source[f"model.layers.1.self_attn.{part}_proj.weight"].chunk(2) for part in "qkv")
    expected = {
        "attention.qkv": ("self_attn.q_proj", [*map(torch.cat, zip(q, k, v, strict=True))]),
        "mlp.proj": ("mlp.down_proj", source[f"{THEIRS}.down_proj.weight"].chunk(2, 1)),
    }
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    for ours, (theirs, shards) in expected.items():
        x = inputs_of(dense, f"model.layers.1.{theirs}")
        for rank, weight in zip(ranks, shards, strict=True):
            prefix, (rows, columns) = f"transformer.layers.1.{ours}.", weight.shape
            own = {name.removeprefix(prefix): t for name, t in rank.items() if prefix in name}
            assert {name: (t.dtype, *t.shape) for name, t in own.items()} == {
                "weight": (torch.uint8, rows, columns // 2),
                "weights_scaling_factor": (torch.float8_e4m3fn, rows, columns // 16),
                "weights_scaling_factor_2": (torch.float32, 1),
                "activation_scaling_factor": (torch.float32, 1),
            }
            whole = float(own["weights_scaling_factor_2"])
            assert whole * 6 * 448 == pytest.approx(float(torch.cat(shards).abs().max()))
            peak = float(own["activation_scaling_factor"]) * 6 * 448
            assert peak == pytest.approx(float(x.abs().max()), rel=1e-4)
            decoded = torch.empty_like(weight)
            decoded[:, 0::2] = values[own["weight"].long() & 15]
            decoded[:, 1::2] = values[own["weight"].long() >> 4]
            decoded *= own["weights_scaling_factor"].float().repeat_interleave(16, 1) * whole
            assert (decoded - weight).norm() < 0.13 * weight.norm()


def test_nvfp4_needs_32_inputs_on_each_rank(refused, tmp_path):
    model = make_quantizable(tmp_path / "base", intermediate_size=96)
    said = refused("convert", "--model-dir", model, "--quantize", "nvfp4", "--tp-size", 2)
    assert "mlp.proj is [128, 48] on each rank; its sides must be multiples of 8 and 32" in said
    assert "use --tp-size 1, or --quantize fp8" in said


@pytest.mark.parametrize("theirs", ["--qformat nvfp4", "--use_nvfp4", "--quantize=nvfp4"])
def test_nvidias_spellings_of_nvfp4(theirs):
    assert in_our_spelling(theirs.split()) == ["--quantize", "nvfp4"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--quantize fp8-dynamic", "`llmconv merge --quantize fp8-dynamic`"),
        ("--quantize fp8-block", "`llmconv merge --quantize fp8-block`"),
        ("--qformat nvfp4_awq", "nearest is --quantize nvfp4"),
    ],
)
def test_schemes_that_no_checkpoint_holds(refused, dense, flags, expected):
    assert expected in refused("convert", "--model-dir", dense, *flags.split())


def test_inspect_sizes_quantized_experts_as_their_files_do(mixture):
    llmconv.convert(model_dir=mixture, quantize="fp8", calibration=write_samples(Path("samples")))
    stored = load_file("trt_ckpt/rank0.safetensors")
    in_files = sum(t.nbytes for name, t in stored.items() if "scaling_factor" not in name)
    capacity = llmconv.inspect(mixture, gpu="H100").facts["capacity"]
    on_one = (row for row in capacity["layouts"] if row["tp_size"] == row["pp_size"] == 1)
    sizes = {row["scheme"]: row["weight_bytes"] for row in on_one}
    assert sizes["fp8"] == in_files
    assert [item["scheme"] for item in capacity["unavailable"]] == ["int4", "nvfp4"]
    llmconv.convert(model_dir=mixture, quantize="int8", force=True)
    assert llmconv.inspect("trt_ckpt").facts["gpu_memory"]["weight_bytes"] == sizes["int8"]
