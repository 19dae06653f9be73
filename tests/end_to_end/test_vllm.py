"""validate --url against the `vllm` on the PATH, with the demo's model.

`make test-vllm` runs these. With ARGS=-s, they print the rows of the table in docs/servers.md.
"""

import json
import re
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from support.processes import TESTS
from support.real_server import VLLM_ON_LOOPBACK, running
from support.server_world import failed

import llmconv
from llmconv.text import figure

pytestmark = pytest.mark.vllm

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTER = TESTS.parent / "out" / "demo" / "adapter"
SHOWN = ("kl", "kl_decode", "max_logit_error", "top1_agreement", "adapter_missing_in_logits")
SMALL = ["--max-model-len", 1024, "--max-num-seqs", 4, "--max-num-batched-tokens", 512]
SMALL += ["--kv-cache-memory-bytes", "200M", "--gpu-memory-utilization", 0.15, "--enforce-eager"]


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    assert shutil.which("vllm"), "put vllm on the PATH"
    return llmconv.golden(adapter_dir=ADAPTER, output=tmp_path_factory.mktemp("vllm") / "g").output


@pytest.fixture(scope="module")
def merged(golden):
    return llmconv.merge(adapter_dir=ADAPTER, output_dir=golden.with_name("merged")).output_dir


@pytest.fixture
def check(golden):
    def run(label, url, **options):
        result = llmconv.validate(golden=golden, url=url, **options)
        cells = {c.name: f"{figure(c.value)} ({figure(c.bound)})" for c in result.checks}
        values = " | ".join(cells.get(name, "not run") for name in SHOWN)
        print(f"\n| {label} | {values} | {result.verdict} |", *result.causes, sep="\n")
        assert result.ran_on == "vLLM"
        return result

    return run


def vllm(folder, *flags):
    return running(["vllm", "serve", folder, *SMALL, *flags], Path("vllm.log"), VLLM_ON_LOOPBACK)


def test_the_merged_model_is_verified(merged, check):
    with vllm(merged) as url:
        result = check("merged", url)
    assert result.verified
    assert {*SHOWN, "wrong_chat_template", "wrong_stop_ids"} <= {c.name for c in result.checks}


def test_an_adapter_at_run_time_is_verified_and_its_base_is_not(check):
    base = snapshot_download(BASE, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    flags = ["--served-model-name", "base", "--enable-lora", "--lora-modules", f"tuned={ADAPTER}"]
    with vllm(base, *flags) as url:
        assert check("adapter at run time", url, served_model="tuned").verified
        assert "this is the bare base" in check("bare base", url, served_model="base").causes[0]


def test_another_template_and_a_default_penalty_are_named(merged, check):
    template = json.loads((merged / "tokenizer_config.json").read_text())["chat_template"]
    Path("other.jinja").write_text(template.replace("a helpful", "a harmful"))
    penalty = ["--override-generation-config", '{"repetition_penalty": 1.5}']
    with vllm(merged, "--chat-template", "other.jinja", *penalty) as url:
        result = check("another template, and a penalty", url)
    assert failed(result) == {"wrong_chat_template", "wrong_generation_settings"}
    assert re.search("it writes .*a harmful.*the reference has .*a helpful", result.causes[0])


def check_quantized(check, label, url, folder):
    result = check(f"{label}, `--served-dir`", url, served_dir=folder)
    assert result.verified
    assert not result.overridden
    print(f"Simulated on the CPU, it costs a KL of {figure(result.quantization.kl)}.")


def test_dynamic_fp8_needs_no_guessed_bound(check):
    folder = llmconv.merge(adapter_dir=ADAPTER, quantize="fp8-dynamic").output_dir
    with vllm(folder) as url:
        unaided = check("fp8-dynamic", url)
        check_quantized(check, "fp8-dynamic", url, folder)
    assert unaided.verdict == "mismatch"
    assert "--served-dir" in unaided.fixes[-1]


@pytest.fixture(scope="module")
def static_fp8(golden):
    output = golden.with_name("fp8")
    return llmconv.merge(adapter_dir=ADAPTER, quantize="fp8", output_dir=output).output_dir


def test_static_fp8(static_fp8, check):
    with ExitStack() as stack:
        try:
            url = stack.enter_context(vllm(static_fp8))
        except AssertionError as log:
            if "_C::static_scaled_fp8_quant() -> ()" in str(log):
                pytest.skip("this vLLM lacks the kernel that loads compressed-tensors' static FP8")
            raise
        check_quantized(check, "fp8", url, static_fp8)


def test_static_fp8_by_its_modelopt_header(static_fp8, check):
    """vLLM reads hf_quant_config.json only if config.json has no quantization_config."""
    copy = shutil.copytree(static_fp8, Path("served"))
    config = json.loads((copy / "config.json").read_text())
    del config["quantization_config"]
    (copy / "config.json").write_text(json.dumps(config))
    with vllm(copy) as url:
        check_quantized(check, "fp8, by its modelopt header", url, static_fp8)
