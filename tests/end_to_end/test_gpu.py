"""Real engines, on a machine with TensorRT-LLM and a GPU: `make test-gpu`."""

from pathlib import Path

import pytest
import torch
from support.models import make_adapter, make_model

import llmconv
from llmconv.trtllm.machine import visible_gpus

pytestmark = pytest.mark.gpu

MODELS = {
    "falcon": {},
    "llama": {"intermediate_size": 512},
    "gptj": {"rotary_dim": 32},
    "mistral": {"intermediate_size": 512, "sliding_window": 64},
}


@pytest.fixture(autouse=True)
def _needs_an_engine_machine():
    stage = next(stage for stage in llmconv.doctor().stages if stage.name.startswith("build"))
    if not stage.ok:
        pytest.skip(f"no engine can be built here: {stage.detail}")


@pytest.mark.parametrize("tp_size", [1, 2])
@pytest.mark.parametrize("family", MODELS)
def test_a_real_engine_is_the_tuned_model_and_not_its_base(family, tp_size):
    if len(visible_gpus()) < tp_size:
        pytest.skip(f"needs {tp_size} GPUs")
    sizes = {"hidden_size": 256, "vocab_size": 512, "max_position_embeddings": 256}
    base = make_model(Path("base"), family, torch.float16, **sizes | MODELS[family])
    make_adapter(Path("lora"), base, strength=0.05)
    llmconv.convert(model_dir=base, adapter_dir="lora", tp_size=tp_size)
    llmconv.build(gather_context_logits=True)

    result = llmconv.validate(model_dir=base, adapter_dir="lora", engine_dir="trt_engine")
    assert result.verified, (result.summary, result.checks, result.causes)
    assert llmconv.validate(model_dir=base, engine_dir="trt_engine").verdict == "mismatch"


def test_the_reference_on_the_gpu_agrees_with_the_cpu_executor():
    base = make_model(Path("base"))
    make_adapter(Path("lora"), base)
    llmconv.convert(model_dir=base, adapter_dir="lora")
    assert llmconv.validate(
        model_dir=base, adapter_dir="lora", checkpoint_dir="trt_ckpt", device="cuda"
    ).verified
