"""Real models from the Hub, in every scheme: `make test-hub`."""

import pytest

import llmconv

pytestmark = pytest.mark.hub


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_every_scheme_is_faithful_and_within_its_default_budget(model):
    llmconv.golden(model_dir=model, output="golden")
    for scheme, cache in (("int8", None), ("fp8", None), ("fp8", "fp8"), ("int4", None)):
        llmconv.convert(model_dir=model, quantize=scheme, kv_cache_dtype=cache, force=True)
        for reference in ({"model_dir": model}, {"golden": "golden"}):
            result = llmconv.validate(**reference, checkpoint_dir="trt_ckpt")
            assert result.verified, result.causes
        print(model, *result.quantization.lines()[:2])  # shown with ARGS=-s
