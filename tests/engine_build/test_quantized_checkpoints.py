"""What `build` makes of quantized checkpoints. No quantized engine is built here."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.checkpoints import converted_once, edit_config, planned
from support.models import edited_tensors, make_model
from support.processes import SHARED, needs_shared
from support.quantized_mixtures import make_mixture
from support.verdicts import validate

import llmconv
from llmconv.build.toolchain import check_machine
from llmconv.kernels import GPU_KINDS, can_run
from llmconv.trtllm.config import Quantization
from llmconv.trtllm.quantization import scheme_of

_checkpoint = converted_once(
    lambda folder: make_model(folder, hidden_size=128, intermediate_size=2048)
)
ROWWISE = "FP8_PER_CHANNEL_PER_TOKEN"
QUANTIZED = SHARED / "conformance/quantized"
FALCON_7B = {"architecture": "FalconForCausalLM", "hidden_size": 4544, "intermediate_size": 18176}
FALCON_7B |= {"num_attention_heads": 71, "num_key_value_heads": 1}
MIXTRAL = {"architecture": "MixtralForCausalLM", "hidden_act": "swiglu"}
MIXTRAL |= {"moe": {"num_experts": 8, "top_k": 2}}
QWEN2_MOE = MIXTRAL | {"architecture": "Qwen2MoeForCausalLM", "qwen_type": "qwen2_moe"}
QWEN2_MOE |= {"moe_intermediate_size": 1408, "moe_shared_expert_intermediate_size": 5632}
AWQ = {"quantization": {"quant_algo": "W4A16_AWQ", "has_zero_point": True}}


def scheme(weights, cache=None, **more):
    return {"quantization": {"quant_algo": weights, "kv_cache_quant_algo": cache, **more}}


@pytest.mark.parametrize(
    ("weights", "cache", "gpus"),
    [
        (None, None, "L4 A10G L40S A100 H100 H200 B200"),
        (None, "FP8", "L4 A10G L40S A100 H100 H200 B200"),
        (None, "INT8", "L4 A10G L40S A100 H100 H200"),
        ("W8A16", None, "L4 A10G L40S A100 H100 H200"),
        ("W4A16_AWQ", None, "L4 A10G L40S A100 H100 H200"),
        ("FP8", "FP8", "L4 L40S H100 H200 B200"),
        (ROWWISE, None, "L4 L40S H100 H200"),
        ("NVFP4", None, "B200"),
    ],
)
def test_the_gpus_of_each_scheme(weights, cache, gpus):
    scheme = scheme_of(Quantization(quant_algo=weights, kv_cache_quant_algo=cache))
    assert [kind.name for kind in GPU_KINDS if can_run(kind.sm, scheme)] == gpus.split()
    assert not can_run(75, scheme)


def test_nvfp4_has_kernels_for_only_some_blackwells():
    scheme = scheme_of(Quantization(quant_algo="NVFP4"))
    assert [sm for sm in range(70, 140) if can_run(sm, scheme)] == [100, 103, 120, 121]


def test_a_mixture_is_offered_only_the_schemes_that_it_can_have(doubles):
    doubles.set(capability="10.0")
    for changes, offered in (({}, "fp8 or nvfp4, or"), (MIXTRAL, "fp8, or")):
        with pytest.raises(llmconv.MachineError, match=f"--quantize {offered} build"):
            check_machine(planned(**changes | scheme("W8A16")))


def test_a_gpu_without_the_schemes_kernels(cli, doubles):
    edit_config(**scheme("W8A16"))
    doubles.set(capability="10.0")
    said = cli("build", code=3).err
    assert "cannot run INT8 weights" in said
    assert "--quantize fp8" in said
    assert not doubles.calls("build")
    doubles.set(capability="8.0")
    with pytest.raises(llmconv.MachineError, match=r"(?s)cannot run FP8.*--quantize int8.*L40S"):
        check_machine(planned(**scheme("FP8")))


def test_int8_is_counted_as_the_gpu_holds_it(cli, doubles):
    tensors = load_file("trt_ckpt/rank0.safetensors")
    matrices = [
        tensor for name, tensor in tensors.items() if ".layers." in name and tensor.ndim == 2
    ]
    saved = sum(matrix.numel() - 2 * len(matrix) for matrix in matrices)
    doubles.set(mebibytes=3)
    assert "weights do not fit" in cli("build", code=3).err
    in_floats = llmconv.build(dry_run=True).gpu_bytes_per_rank
    edit_config(**scheme("W8A16"))
    assert llmconv.build().gpu_bytes_per_rank == in_floats - saved
    facts = llmconv.inspect("trt_ckpt").facts
    assert facts["gpu_memory"]["weight_bytes"] == sum(t.nbytes for t in tensors.values()) - saved


@pytest.mark.parametrize("cache", ["FP8", "INT8"])
def test_a_quantized_cache_has_one_byte_a_value(cache):
    values = 2 * 32 * 8 * 128 * 8192
    assert planned().gpu_bytes - planned(**scheme(None, cache)).gpu_bytes == values


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (FALCON_7B | scheme("W4A16_AWQ", group_size=128), "--tp-size 1 --group-size 64"),
        (scheme("W4A16_AWQ", group_size=32), "groups of 32"),
        (scheme("W8A16") | {"intermediate_size": 11008, "tp_size": 8}, "--tp-size 4"),
        (scheme("W8A16") | {"intermediate_size": 96}, "another scheme"),
        (
            scheme("FP8") | {"intermediate_size": 48, "tp_size": 2},
            "mlp.proj is [4096, 24] on each rank; both sides must be multiples of 16",
        ),
        (scheme("W8A16") | {"dtype": "float32"}, "only 16-bit"),
        (scheme(ROWWISE) | {"architecture": "Qwen2ForCausalLM"}, "arguments of this class"),
        (scheme(ROWWISE) | {"attention_multiplier": 0.5}, "scale of the scores"),
        (scheme(ROWWISE) | {"options": {"extra_args": ["--lora_plugin", "auto"]}}, "no adapters"),
        (scheme("W8A16") | {"options": {"extra_args": ["--gemm_plugin", "fp8"]}}, "suit a W8A16"),
        (scheme("NVFP4") | {"intermediate_size": 96, "tp_size": 2}, "multiples of 8 and 32"),
        (scheme("NVFP4") | {"options": {"extra_args": ["--lora_plugin", "auto"]}}, "no adapters"),
        (MIXTRAL | scheme("FP8") | {"intermediate_size": 24}, "multiples of 32 and 16"),
        (MIXTRAL | scheme("FP8") | {"mlp_bias": True}, "no biases"),
        (MIXTRAL | scheme("NVFP4") | {"intermediate_size": 96}, "multiples of 128 and 64"),
        (MIXTRAL | scheme(ROWWISE), "FP8 by row"),
        (MIXTRAL | scheme("W4A16_AWQ"), "has_zero_point or pre_quant_scale"),
        (MIXTRAL | scheme("W4A16_AWQ", has_zero_point=True, group_size=64), "--group-size 128"),
        (MIXTRAL | AWQ | {"intermediate_size": 768, "tp_size": 4}, "--tp-size 4 --moe-ep-size 2"),
        (
            MIXTRAL | AWQ | {"mapping": {"world_size": 8, "tp_size": 8, "moe_ep_size": 8}},
            "at least two",
        ),
        (
            MIXTRAL | scheme("W8A16") | {"options": {"extra_args": ["--moe_plugin", "disable"]}},
            "need the MoE plugin",
        ),
        (QWEN2_MOE | scheme("W8A16") | {"tp_size": 4}, "--tp-size 4 --moe-ep-size 2"),
        (
            QWEN2_MOE | scheme("W8A16") | {"moe_shared_expert_intermediate_size": 96},
            "mlp.shared_expert.proj is [4096, 96]",
        ),
        (QWEN2_MOE | AWQ, "shared expert does not take weights in groups"),
        (QWEN2_MOE | scheme("NVFP4") | {"tp_size": 2}, "once for each rank"),
    ],
)
def test_what_cannot_be_built(changes, said):
    with pytest.raises(llmconv.InputError, match=re.escape(said)):
        planned(**changes)


@pytest.mark.parametrize(
    ("changes", "flags", "said"),
    [
        (FALCON_7B | scheme("W4A16_AWQ", group_size=64), "", None),
        (FALCON_7B | scheme(ROWWISE), "", "untested since"),
        (scheme("FP8"), "--gemm_plugin fp8", None),
        (scheme("NVFP4"), "--gemm_plugin nvfp4", None),
        (MIXTRAL | AWQ | {"tp_size": 8}, "", None),
        (MIXTRAL | scheme("NVFP4") | {"tp_size": 8}, "", None),
        (QWEN2_MOE | scheme("NVFP4"), "", None),
        (QWEN2_MOE | scheme("W8A16") | {"tp_size": 2}, "", None),
        (scheme("FP8"), "--use_paged_context_fmha disable", "attention in FP8"),
        (scheme("FP8", "FP8"), "", "attention in FP8"),
        (scheme("NVFP4", "FP8"), "", "attention in FP8"),
        (scheme("W4A8_AWQ", "FP8", group_size=64), "", "attention in FP8"),
        (scheme("FP8", "FP8"), "--use_fp8_context_fmha disable", "attention in FP8"),
        (
            scheme("FP8", "FP8"),
            "--use_fp8_context_fmha disable --use_paged_context_fmha disable",
            None,
        ),
        (scheme("W8A16", "FP8"), "", "no chunked prompts"),
        (scheme("FP8", "INT8"), "", "no chunked prompts"),
    ],
)
def test_what_builds_but_has_consequences(caplog, changes, flags, said):
    planned({"extra_args": flags.split()}, **changes)
    assert [said in message for message in caplog.messages] == [True] * bool(said)


@needs_shared
def test_nvidias_checkpoints_pass_and_only_stored_layouts_are_bound_to_a_gpu(cli):
    is_bound = {
        folder.parent.name: "suit only GPUs of compute capability 7.5 to 8.9"
        in cli("build", "--dry-run", "--checkpoint-dir", folder).err
        for folder in QUANTIZED.glob("*/checkpoint")
        if (folder / "rank0.safetensors").exists()
    }
    assert set(is_bound.values()) == {True, False}
    assert is_bound == {name: "-stored" in name for name in is_bound}


def store_int8(order):
    """Rounds trt_ckpt's matrices as --use_weight_only does, and stores `order` of their codes.

    Experts get Ampere's order on every GPU.
    """
    edit_config(**scheme("W8A16"))
    with edited_tensors(Path("trt_ckpt/rank0.safetensors")) as tensors:
        for name in [n for n in tensors if re.search(r"\.(qkv|dense|fc|gate|proj)\.weight", n)]:
            weight = tensors[name].float()
            scale = weight.abs().amax(-1) / 128
            codes = (weight / scale[..., None]).round().clamp(-128, 127)
            codes = order(codes) if codes.ndim == 2 else torch.stack([*map(for_ampere, codes)])
            tensors[name] = codes.reshape(weight.mT.shape).to(torch.int8)
            tensors[name.removesuffix("weight") + "per_channel_scale"] = scale.bfloat16()


def for_hopper(codes):
    taken = [8 * (slot % 4 // 2) + 2 * (slot // 4) + slot % 2 for slot in range(16)]
    words = codes.reshape(-1, 16)[:, taken].reshape(-1, 4)[:, [0, 2, 1, 3]]
    return (words + 128).to(torch.uint8).view(torch.int8)


def for_ampere(codes):
    blocks = for_hopper(codes).reshape(len(codes) // 2, 2, -1, 64)
    return blocks.transpose(1, 2)


@pytest.mark.parametrize(
    ("order", "right", "wrong", "gpu"),
    [(for_hopper, "9.0", "8.0", "A100"), (for_ampere, "8.0", "9.0", "H100")],
)
def test_stored_codes_build_only_on_their_own_gpus(cli, doubles, order, right, wrong, gpu):
    store_int8(order)
    doubles.set(capability=wrong)
    assert "would compute garbage" in cli("build", code=3).err
    assert llmconv.inspect("trt_ckpt", gpu=gpu).next_command is None
    doubles.set(capability=right)
    cli("build")


def test_stored_codes_of_experts_are_built_and_read(cli):
    model = make_mixture(Path("mixture"), "qwen2_moe")
    llmconv.convert(model_dir=model, force=True)
    store_int8(for_hopper)
    assert "compute capability 9.0" in cli("build", "--dry-run").err
    assert validate(model_dir=model).verified
    with edited_tensors(Path("trt_ckpt/rank0.safetensors")) as tensors:
        tensors["transformer.layers.0.mlp.fc.per_channel_scale"][2] *= 1.1
    assert [fault.rows for fault in validate(model_dir=model).weight_faults] == ["512-767"]


def test_stored_codes_of_no_known_order_are_refused(refused):
    store_int8(torch.t)
    assert "do not show their order" in refused("build", "--dry-run")
    edit_config(**scheme("W4A16_GPTQ"))
    with edited_tensors(Path("trt_ckpt/rank0.safetensors")) as tensors:
        tensors["transformer.layers.0.attention.qkv.zero"] = torch.zeros(1, 256)
    assert "do not show their order" in refused("build", "--dry-run")


@needs_shared
def test_int4_scales_take_16_bits_once_loaded():
    folder = QUANTIZED / "falcon-awq-g64/checkpoint"
    tensors = load_file(Path(folder, "rank0.safetensors"))
    scales = [t for name, t in tensors.items() if name.endswith(".weights_scaling_factor")]
    assert {tensor.dtype for tensor in scales} == {torch.float32}
    expected = sum(t.nbytes for t in tensors.values()) - sum(t.nbytes for t in scales) // 2
    facts = llmconv.inspect(folder).facts
    assert (facts["gpu_memory"]["weight_bytes"], facts["parameters"]) == (expected, None)
