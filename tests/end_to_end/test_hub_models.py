"""Real models from the Hub: `make test-hub`."""

import shutil

import pytest

import llmconv

pytestmark = pytest.mark.hub

WIDER = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": {"tp_size": 3, "pp_size": 4},
    "openai-community/gpt2": {"tp_size": 4, "use_parallel_embedding": True},
    "distilbert/distilgpt2": {"tp_size": 2, "pp_size": 2},
    "EleutherAI/pythia-70m": {"tp_size": 2},
    "EleutherAI/gpt-neo-125m": {"tp_size": 2, "pp_size": 2},
}


@pytest.mark.parametrize("model", WIDER)
def test_no_false_alarm(model):
    recorded = llmconv.golden(model_dir=model, output="golden")
    assert recorded.total_bytes < 8e6
    for dtype in ("float16", "bfloat16"):
        for layout in ({}, WIDER[model]):
            llmconv.convert(model_dir=model, dtype=dtype, **layout)
            result = llmconv.validate(golden="golden", checkpoint_dir="trt_ckpt")
            shutil.rmtree("trt_ckpt")
            print(model, dtype, layout, result.verdict, {c.name: c.value for c in result.checks})
            too_noisy = "pythia" in model and dtype == "bfloat16"
            assert result.verdict == ("inconclusive" if too_noisy else "verified"), result.checks
    if "gpt-neo" in model:
        assert max(item.position for item in result.positions if item.phase == "prompt") > 256
