"""Each family's quantized folders, read by the loaders of the `vllm` on the PATH."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import model_types
from support.models import edited_tensors
from support.processes import TESTS
from support.quantized import write_samples
from support.real_server import VLLM_ON_LOOPBACK

import llmconv
from llmconv.schemes import FOLDER_SCHEMES, SCHEMES

pytestmark = pytest.mark.vllm

TYPES = """
    bloom cohere deepseek_v3 falcon gemma2 gemma3n_text gemma4_text glm4_moe gpt_bigcode gpt_neox
    granitemoe granitemoehybrid granitemoeshared jamba llama mistral3 mixtral olmoe opt phi3 phimoe
    qwen2_moe qwen3_5_moe qwen3_moe qwen3_next qwen3_vl
"""
# What the published configs state, and transformers' defaults leave out.
PUBLISHED = {"deepseek_v3": {"topk_method": "noaux_tc"}, "glm4_moe": {"head_dim": 64}}
REFUSED = {
    "deepseek_v3": ["fp8-block"],
    "granitemoehybrid": ["fp8", "fp8-block", "nvfp4"],  # its tiny in_proj has 1096 rows
    "mistral3": ["fp8-block"],
}
LARGEST_ERROR = {8: 0.06, 4: 0.3}  # of a row's norm, by the bits of a weight


@pytest.fixture(scope="module")
def errors_in_vllm():
    python = Path(shutil.which("vllm")).with_name("python")
    command, pipes = [python, TESTS / "support/vllm_loader.py"], subprocess.PIPE
    environment = os.environ | VLLM_ON_LOOPBACK
    with subprocess.Popen(command, stdin=pipes, stdout=pipes, env=environment, text=True) as child:

        def ask(folder, overrides):
            request = [str(Path("base").absolute()), str(Path(folder).absolute()), overrides]
            print(json.dumps(request), file=child.stdin, flush=True)
            line = next(line for line in child.stdout if line.startswith("ANSWER"))
            answer = json.loads(line.removeprefix("ANSWER"))
            assert "errors" in answer, answer["failure"]
            return answer["errors"]

        yield ask


@pytest.fixture(autouse=True)
def wide_enough_for_blocks(monkeypatch):
    sizes = {131: 256, 48: 256, 32: 256, 24: 128}
    wide = {key: sizes.get(size, size) for key, size in model_types._SIZES.items()}
    wide |= {key: 64 for key in wide if key.endswith(("head_dim", "d_head"))}
    wide |= dict.fromkeys(("kv_lora_rank", "q_lora_rank", "hidden_size_per_layer_input"), 128)
    wide |= {key: 4 for key, size in wide.items() if key.endswith("experts") and size == 8}
    monkeypatch.setattr(model_types, "_SIZES", wide)
    monkeypatch.setitem(model_types._LATENT, "head_dim", 64)
    monkeypatch.setitem(model_types._OWN_SETTINGS, "falcon", {"ffn_hidden_size": 1024})
    monkeypatch.setitem(model_types._MROPE["rope_scaling"], "mrope_section", [8, 12, 12])


def quantize(scheme):
    samples = {"calibration": write_samples(Path("ids"))} if SCHEMES[scheme].is_calibrated else {}
    return llmconv.merge(model_dir="base", quantize=scheme, runtime="vllm", **samples).output_dir


@pytest.mark.parametrize("model_type", TYPES.split())
def test_vllm_loads_the_weights_of_the_float_model(errors_in_vllm, model_type):
    model_types.make_tiny(Path("base"), model_type)
    for scheme in FOLDER_SCHEMES:
        if scheme in REFUSED.get(model_type, ()):
            with pytest.raises(llmconv.InputError, match="cannot be served"):
                quantize(scheme)
            continue
        errors = errors_in_vllm(quantize(scheme), PUBLISHED.get(model_type, {}))
        worst = max(errors, key=errors.get)
        assert 0 < errors[worst] < LARGEST_ERROR[SCHEMES[scheme].weights.bits], (scheme, worst)


def test_swapped_experts_would_be_noticed(errors_in_vllm):
    model_types.make_tiny(Path("base"), "qwen3_moe")
    folder = quantize("fp8-dynamic")
    first, second = (f"model.layers.1.mlp.experts.{number}.up_proj.weight" for number in (0, 1))
    with edited_tensors(folder / "model.safetensors") as tensors:
        tensors[first], tensors[second] = tensors[second], tensors[first]
    assert max(errors_in_vllm(folder, {}).values()) > 1
