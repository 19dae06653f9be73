"""Real models from the Hub, in every scheme: `make test-hub`. ARGS=-s shows the costs."""

import pytest

import llmconv
from llmconv.schemes import CHECKPOINT_SCHEMES, FOLDER_SCHEMES

pytestmark = pytest.mark.hub

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def assert_verifies(model, **subject):
    for reference in ({"model_dir": model}, {"golden": "golden"}):
        result = llmconv.validate(**reference, **subject)
        assert result.verified, result.causes
    print(model, *result.quantization.lines()[:2])


@pytest.mark.parametrize("model", [SMOL, GPT2])
def test_every_checkpoint_is_faithful_and_within_its_default_budget(model):
    llmconv.golden(model_dir=model, output="golden")
    for scheme, cache in [*((name, None) for name in CHECKPOINT_SCHEMES), ("fp8", "fp8")]:
        llmconv.convert(model_dir=model, quantize=scheme, kv_cache_dtype=cache, force=True)
        assert_verifies(model, checkpoint_dir="trt_ckpt")


@pytest.mark.parametrize(("model", "schemes"), [(SMOL, ["fp8-dynamic"]), (MIXTURE, FOLDER_SCHEMES)])
def test_every_folder_is_faithful_and_within_its_default_budget(model, schemes):
    llmconv.golden(model_dir=model, output="golden")
    for scheme in schemes:
        llmconv.merge(model_dir=model, quantize=scheme, output_dir="folder", force=True)
        assert_verifies(model, merged_dir="folder")
