"""Planted faults: each must be caught, at the right layer, and with its cause where one shows."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.models import edit_json, edited_tensors, make_adapter, make_model

import llmconv
from llmconv.validate.executor import positions

NO_GUESS = None  # nothing is wrong, so no cause may be claimed
LAYER = "transformer.layers.1."
Q, K, V = slice(0, 64), slice(64, 96), slice(96, 128)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    settings = {
        "llama": {"attention_bias": True, "mlp_bias": True},
        "mistral": {},
        "falcon": {"new_decoder_architecture": True, "num_kv_heads": 2},
    }
    for family, more in settings.items():
        make_model(folder / family, family, torch.float32, num_hidden_layers=3, **more)
        llmconv.golden(model_dir=folder / family, output=folder / f"{family}.golden")
    return folder


def swap(tensors, first, second):
    tensors[first], tensors[second] = tensors[second], tensors[first]


def swapped_k_heads(tensors):
    qkv = tensors[f"{LAYER}attention.qkv.weight"]
    qkv[K] = qkv[K].roll(16, 0)


def k_and_v_swapped(tensors):
    qkv = tensors[f"{LAYER}attention.qkv.weight"]
    qkv.copy_(torch.cat([qkv[Q], qkv[V], qkv[K]]))


IN_TENSORS = {
    "swapped K heads": (swapped_k_heads, 1, "attention", "Check Q, K"),
    "K and V swapped": (
        k_and_v_swapped,
        1,
        "attention",
        "qkv.weight on rank 0 differs from the reference in rows 64-127",
    ),
    "fc and gate swapped": (
        lambda t: swap(t, f"{LAYER}mlp.fc.weight", f"{LAYER}mlp.gate.weight"),
        1,
        "mlp",
        "layers.1.mlp.gate.weight on rank 0 differs",
    ),
    "swapped norms": (
        lambda t: swap(t, f"{LAYER}input_layernorm.weight", f"{LAYER}post_layernorm.weight"),
        1,
        "attention",
        "layers.1.post_layernorm.weight on rank 0 differs",
    ),
    "scaled by 1.1": (
        lambda t: t["transformer.layers.2.mlp.proj.weight"].mul_(1.1),
        2,
        "mlp",
        "1.1 times",
    ),
    "a dropped bias": (
        lambda t: t[f"{LAYER}attention.dense.bias"].zero_(),
        1,
        "attention",
        "missing bias",
    ),
    "a NaN": (lambda t: t[f"{LAYER}mlp.fc.weight"][3].fill_(torch.nan), 1, "mlp", "not finite"),
    "one head row": (
        lambda t: t["lm_head.weight"][77].mul_(0.9),
        None,
        "head",
        "lm_head.weight on rank 0 differs from the reference in row 77",
    ),
    "the embedding": (
        lambda t: t["transformer.vocab_embedding.weight"].mul_(1.05),
        None,
        "embedding",
        "1.05 times",
    ),
}


def assert_cause(result, cause):
    if cause is NO_GUESS:
        assert result.causes == ()
    else:
        assert cause
        assert cause in " ".join(result.causes)


def caught(models, family, layer, part, cause):
    result = llmconv.validate(golden=models / f"{family}.golden", checkpoint_dir="trt_ckpt")
    assert result.verdict == "mismatch"
    assert (result.first_divergence.layer, result.first_divergence.part) == (layer, part)
    assert_cause(result, cause)


@pytest.mark.slow_except("*-bfloat16")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("fault", IN_TENSORS)
def test_a_fault_in_the_tensors(models, fault, dtype):
    plant, *expected = IN_TENSORS[fault]
    llmconv.convert(model_dir=models / "llama", dtype=dtype)
    with edited_tensors(Path("trt_ckpt/rank0.safetensors")) as tensors:
        plant(tensors)
    caught(models, "llama", *expected)


@pytest.mark.parametrize("family", ["llama", "mistral", "falcon"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_no_fault_no_alarm(models, family, dtype):
    llmconv.convert(model_dir=models / family, dtype=dtype, tp_size=2)
    assert llmconv.validate(golden=models / f"{family}.golden", checkpoint_dir="trt_ckpt").verified


def test_unreordered_falcon_qkv(models):
    llmconv.convert(model_dir=models / "falcon")
    stored = load_file(models / "falcon/model.safetensors")[
        "transformer.h.1.self_attention.query_key_value.weight"
    ]
    with edited_tensors(Path("trt_ckpt/rank0.safetensors")) as tensors:
        tensors[f"{LAYER}attention.qkv.weight"] = stored.half()
    caught(models, "falcon", 1, "attention", "layers.1.attention.qkv.weight")


@pytest.mark.parametrize(
    ("layout", "files", "place"),
    [({"tp_size": 2}, (0, 1), (None, "head")), ({"tp_size": 2, "pp_size": 3}, (2, 3), None)],
)
def test_two_rank_files_swapped(models, layout, files, place):
    """Ranks are summed, so a swap within a stage shows only where they are joined: in the head."""
    llmconv.convert(model_dir=models / "llama", **layout)
    first, second = (Path(f"trt_ckpt/rank{rank}.safetensors") for rank in files)
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0])
    first.write_bytes(contents[1])
    if place:
        caught(models, "llama", *place, "lm_head.weight on rank 1")
    else:  # a middle stage has no head, and computes the same either way round
        assert llmconv.validate(golden=models / "llama.golden", checkpoint_dir="trt_ckpt").verified


@pytest.mark.parametrize(
    ("family", "changes", "part", "cause"),
    [
        ("llama", {"position_embedding_type": "rope_gptj"}, "attention", "Wrong rotary style"),
        ("llama", {"rotary_base": 12000}, "attention", "Wrong rotary base"),
        ("llama", {"mlp_bias": False}, "mlp", "A missing bias"),
        ("llama", {"norm_epsilon": 0.01}, "attention", "Wrong norm epsilon"),
        (
            "mistral",
            {"llmconv_attention_windows": None},
            "attention",
            "lost or wrong attention window",
        ),
        ("mistral", {"llmconv_attention_windows": [9]}, "attention", "window"),
    ],
)
def test_a_fault_in_the_config(models, family, changes, part, cause):
    llmconv.convert(model_dir=models / family)
    edit_json(Path("trt_ckpt/config.json"), **changes)
    caught(models, family, 0, part, cause)


def test_a_wrong_decode_position(models, monkeypatch):
    def off_by_one(prompt):
        places = torch.arange(len(prompt.fed))
        return places + (places >= len(prompt.ids))

    monkeypatch.setattr(positions, "of", off_by_one)
    llmconv.convert(model_dir=models / "llama")
    caught(models, "llama", 0, "attention", "only decoding is wrong")


@pytest.fixture(scope="module", params=[0.05, 0.002], ids=["strong", "near the rounding noise"])
def tuned(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    make_model(folder / "base", num_hidden_layers=3)
    make_adapter(folder / "lora", folder / "base", strength=request.param)
    llmconv.golden(model_dir=folder / "base", adapter_dir=folder / "lora", output=folder / "golden")
    return folder


@pytest.mark.slow_except("near the rounding noise-*")
@pytest.mark.parametrize("subject", ["checkpoint_dir", "merged_dir"])
@pytest.mark.parametrize(
    ("scales", "layer", "cause"),
    [
        ([1, 1, 1], None, NO_GUESS),
        ([0, 0, 0], 0, "bare base"),
        ([0.5] * 3, 0, "% of its scale"),
        ([1, 0, 1], 1, "missing in model.layers.1."),
    ],
    ids=["whole", "missing", "half scale", "one layer unmerged"],
)
def test_the_adapter_must_arrive(tuned, subject, scales, layer, cause):
    adapter = shutil.copytree(tuned / "lora", Path("lora"))
    with edited_tensors(adapter / "adapter_model.safetensors") as tensors:
        for name, tensor in tensors.items():
            tensor *= scales[int(name.split(".")[4])] if "lora_B" in name else 1
    output = llmconv.merge(model_dir=tuned / "base", adapter_dir=adapter).output_dir
    if subject == "checkpoint_dir":
        output = llmconv.convert(model_dir=output, tp_size=4, pp_size=2).output_dir
    result = llmconv.validate(golden=tuned / "golden", **{subject: output})
    assert result.verified is (layer is None), result.checks
    assert (result.first_divergence and result.first_divergence.layer) == layer
    assert_cause(result, cause)


def test_one_unmerged_layer_below_the_rounding_noise(tmp_path):
    base = make_model(tmp_path / "base", num_hidden_layers=8)
    make_adapter(tmp_path / "lora", base, strength=0.002)
    llmconv.merge(adapter_dir="lora")
    with edited_tensors(Path("merged-bf16/model.safetensors")) as tensors:
        tensors |= {
            name: t
            for name, t in load_file(base / "model.safetensors").items()
            if ".layers.6." in name
        }
    llmconv.convert(model_dir="merged-bf16")
    result = llmconv.validate(model_dir=base, adapter_dir="lora", checkpoint_dir="trt_ckpt")
    failed = {check.name for check in result.checks if not check.passed}
    assert failed >= {"wrong_weight_rows", "adapter_missing_in_weights"}
    assert {fault.layer for fault in result.weight_faults} == {6}
    assert result.first_divergence.layer == 6


def test_a_float16_checkpoint_of_a_bfloat16_merge_is_no_fault(tuned):
    llmconv.merge(model_dir=tuned / "base", adapter_dir=tuned / "lora")
    llmconv.convert(model_dir="merged-bf16", dtype="float16")
    result = llmconv.validate(golden=tuned / "golden", checkpoint_dir="trt_ckpt")
    assert (result.verdict, result.precision) == ("verified", "bfloat16")


def test_a_lost_window_that_no_prompt_reaches(tmp_path):
    model = make_model(
        tmp_path / "model", "mistral", sliding_window=50000, max_position_embeddings=99999
    )
    llmconv.convert(model_dir=model)
    edit_json(Path("trt_ckpt/config.json"), "llmconv_attention_windows")
    result = llmconv.validate(model_dir=model, checkpoint_dir="trt_ckpt")
    assert [check.name for check in result.checks if not check.passed] == [
        "layers_with_wrong_window"
    ]
    assert result.first_divergence is None
