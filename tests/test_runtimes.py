"""Which folders vLLM and TensorRT-LLM's PyTorch backend load, and the commands that serve them."""

import json

import pytest
from support.processes import needs_shared, shared_folders

from llmconv.runtimes import RUNTIMES, gpus_for, obstacle, serve_command

pytestmark = pytest.mark.any_libraries

LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}
STATIC_FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


def model(name, model_type, **keys):
    return LLAMA | {"architectures": [f"{name}ForCausalLM"], "model_type": model_type} | keys


def compressed(weights):
    groups = {"group_0": {"weights": weights}}
    return {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": groups}}


def side(algorithm, **keys):
    return {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm, **keys}}


def loaders(config, side_header=None, has_experts=False, **more):
    return [r for r in RUNTIMES if not obstacle(r, config, side_header, has_experts, **more)]


BOTH, TRTLLM, VLLM = ["trtllm", "vllm"], ["trtllm"], ["vllm"]
MADE_BY_THE_REAL_TOOLS = {
    "llama/hf": BOTH,
    "llama/ct-fp8": VLLM,
    "llama/ct-fp8-block": BOTH,
    "llama/ct-fp8-dynamic": VLLM,
    "llama/ct-nvfp4": VLLM,
    "llama/ct-w4a16": VLLM,
    "llama/ct-w4a16-asym": VLLM,
    "llama/ct-w8a8": VLLM,
    "llama/modelopt-fp8": BOTH,
    "llama/modelopt-fp8-rowwise": BOTH,
    "llama/modelopt-int4-awq": TRTLLM,
    "llama/modelopt-nvfp4": BOTH,
    "llama/renamed-fp8-block": BOTH,
    "qwen3_moe/ct-w4a16": VLLM,
    "qwen3_moe/modelopt-nvfp4": BOTH,
    "qwen3_moe/renamed-fp8-block": BOTH,
}


@needs_shared
@pytest.mark.parametrize(("name", "expected"), MADE_BY_THE_REAL_TOOLS.items())
def test_the_headers_that_the_real_tools_write(name, expected):
    family, scheme = name.split("/")
    (folder,) = [f for f in shared_folders(f"conformance/folders/{family}") if f.name == scheme]
    config, header = (
        json.loads((folder / "config.json").read_text()),
        folder / "hf_quant_config.json",
    )
    side_header = json.loads(header.read_text()) if header.exists() else None
    assert loaders(config, side_header, family == "qwen3_moe") == expected


@pytest.mark.parametrize(
    ("keys", "side_header", "more", "expected"),
    [
        (compressed(STATIC_FP8), side("FP8"), {"has_experts": True}, BOTH),
        (compressed(STATIC_FP8), None, {}, VLLM),
        (
            {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}},
            None,
            {},
            VLLM,
        ),
        ({}, side("W4A16_AWQ", group_size=128), {}, TRTLLM),
        ({}, side("W4A16_AWQ", group_size=128), {"has_experts": True}, []),
        ({}, side("W4A16_AWQ"), {}, []),
        ({"num_key_value_heads": 2}, side("W4A16_AWQ", group_size=64), {"tp_size": 4}, []),
        ({"num_key_value_heads": 2}, side("NVFP4"), {"tp_size": 4}, BOTH),
        ({}, side("FP8", kv_cache_quant_algo="FP8"), {"largest_cache_scale": 0.1}, BOTH),
        ({}, side("FP8", kv_cache_quant_algo="FP8"), {"largest_cache_scale": 1.5}, VLLM),
        ({}, side(None, kv_cache_quant_algo="FP8"), {}, []),
        ({}, {"quantization": ["damaged"]}, {}, []),
        (BLOCKS | {"dtype": "float16"}, None, {}, VLLM),
        (compressed(STATIC_FP8 | {"strategy": "block"}), None, {"has_experts": True}, VLLM),
        (compressed(INT4 | {"actorder": "group"}), None, {}, []),
        ({"dtype": "float32"}, None, {}, VLLM),
        ({"architectures": None}, None, {}, []),
        (model("Gemma2", "gemma2"), None, {}, VLLM),
        (model("Gemma2", "gemma2", dtype="float16"), None, {}, []),
        (model("Ministral", "ministral"), None, {}, VLLM),
        (model("GPTNeo", "gpt_neo"), None, {}, []),
        (model("Mpt", "mpt"), None, {}, []),
        ({"architectures": ["Mistral3ForConditionalGeneration"]} | BLOCKS, None, {}, TRTLLM),
        (model("GptOss", "gpt_oss"), None, {"has_experts": True}, BOTH),
        (model("Gemma3", "gemma3_text", rope_parameters={"full_attention": {}}), None, {}, VLLM),
    ],
)
def test_who_loads_what(keys, side_header, more, expected):
    assert loaders(LLAMA | keys, side_header, **more) == expected


@pytest.mark.parametrize(
    ("runtime", "keys", "side_header", "expected"),
    [
        ("trtllm", {}, None, "Ampere, Ada, Hopper and Blackwell"),
        ("trtllm", {}, side("FP8"), "Ada, Hopper and Blackwell"),
        ("trtllm", {}, side("NVFP4"), "Blackwell"),
        ("trtllm", {}, side("FP8_PER_CHANNEL_PER_TOKEN"), "Hopper"),
        ("trtllm", {}, side("W4A16_AWQ"), "Ampere, Ada, Hopper and data-center Blackwell"),
        ("trtllm", BLOCKS, None, "Hopper and data-center Blackwell"),
        ("vllm", {}, side("FP8"), "Ada, Hopper and Blackwell; weights only on Ampere"),
        ("vllm", {}, side("NVFP4"), "Blackwell; weights only on Ampere, Ada and Hopper"),
        (
            "vllm",
            compressed(INT4) | {"dtype": "float16"},
            None,
            "Turing, Ampere, Ada, Hopper and Blackwell",
        ),
    ],
)
def test_the_gpus(runtime, keys, side_header, expected):
    assert gpus_for(runtime, LLAMA | keys, side_header) == expected


LONG_PHI = {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096}
FACTORS = {"short_factor": [1], "long_factor": [2]}
QWEN = {"sliding_window": 512, "num_hidden_layers": 4}


@pytest.mark.parametrize(
    ("config", "length"),
    [
        (LLAMA, None),
        (model("Mistral", "mistral"), 4096),  # transformers' default window
        (model("Mistral", "mistral", sliding_window=None), None),
        (model("Mixtral", "mixtral", sliding_window=4096, max_position_embeddings=4096), None),
        (model("Phi3", "phi3", sliding_window=2047, max_position_embeddings=4096), 2047),
        (model("Phi3", "phi3", sliding_window=262144, rope_scaling=FACTORS, **LONG_PHI), 4096),
        (model("Phi3", "phi3", sliding_window=2047, rope_parameters=FACTORS, **LONG_PHI), 2047),
        (model("Qwen2", "qwen2", **QWEN), None),
        (model("Qwen2", "qwen2", use_sliding_window=True, max_window_layers=2, **QWEN), 512),
        (model("Qwen2", "qwen2", use_sliding_window=True, max_window_layers=4, **QWEN), None),
        (model("Gemma3", "gemma3_text", sliding_window=512), None),
        (model("Starcoder2", "starcoder2", sliding_window=512), None),
    ],
)
def test_trtllm_serve_stops_where_it_would_compute_another_model(config, length):
    flag = f" --max_seq_len {length}" if length else ""
    assert serve_command("my model", config, None, False) == f"trtllm-serve 'my model'{flag}"


def test_any_other_folder_gets_vllm_or_no_command():
    assert serve_command("m", model("Gemma2", "gemma2"), None, False) == "vllm serve m"
    assert serve_command("m", LLAMA, None, False, runtimes=["vllm"]) == "vllm serve m"
    assert serve_command("m", model("GPTNeo", "gpt_neo"), None, False) is None
