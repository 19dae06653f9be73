"""`validate --runtime trtllm`, against the double of that backend, which has its faults."""

import shutil
from pathlib import Path

import pytest
import torch
from support.models import (
    edit_json,
    edited_tensors,
    load,
    logits,
    make_adapter,
    make_model,
    read_json,
)
from support.quantized import make_quantizable, write_samples

import llmconv
from llmconv.files.folders import local_folder
from llmconv.validate.subjects.served_folder import serve_command

LONG_ROPE = {
    "max_position_embeddings": 160,
    "original_max_position_embeddings": 40,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8},
}


@pytest.fixture(autouse=True)
def _release_1_3(doubles, forked):
    doubles.install("1.3.0")
    write_samples(Path("prompts"), [list(range(5, 25)), list(range(30, 100))])


def checking(model, merged=None):
    subject = ["--runtime", "trtllm", "--merged-dir", merged or model]
    return ["validate", "--model-dir", model, "--prompts", "prompts", *subject]


def test_a_merged_folder(cli, doubles, base, adapter):
    llmconv.merge(model_dir=base, adapter_dir=adapter)
    words = [*checking(base, "merged-bf16"), "--adapter-dir", adapter]
    out = cli(*words, "--tp-size", 2).out
    assert "no engine was involved" in out
    assert out.endswith("next: trtllm-serve merged-bf16 --tp_size 2\n")
    assert doubles.calls("shutdown")
    assert "The adapter is missing" in cli(*checking(base), "--adapter-dir", adapter, code=1).out
    doubles.set(runner="short context")
    assert "too few" in cli(*words, code=4).err


@pytest.mark.parametrize(
    ("family", "settings", "length"),
    [("mistral", {"sliding_window": 32}, 32), ("phi3", LONG_ROPE, 40)],
    ids=["window", "longrope"],
)
def test_it_is_checked_and_served_at_the_length_where_it_is_the_same_model(
    cli, doubles, family, settings, length
):
    """One prompt is shorter than that length, and the other longer."""
    result = cli(*checking(make_model(Path("model"), family, **settings)), "--json").json
    assert result["next_command"] == f"trtllm-serve model --max_seq_len {length}"
    assert [call["max_seq_len"] for call in doubles.calls("LLM")] == [length]
    assert any("For longer contexts, build an engine" in note for note in result["notes"])


def test_a_golden_file_with_only_longer_prompts_is_refused(refused):
    model = make_model(Path("model"), "mistral", sliding_window=8)
    llmconv.golden(model_dir=model, prompts="prompts", output="golden")
    words = ["validate", "--golden", "golden", "--runtime", "trtllm", "--merged-dir", model]
    assert "which takes 7 tokens" in refused(*words)


def test_the_installed_release_says_which_classes_it_has(cli, refused, doubles):
    words = checking(make_model(Path("model"), "granite"))
    said = refused(*words)
    assert "has no GraniteForCausalLM" in said
    assert "`vllm serve model`" in said
    assert "`llmconv convert`" in said
    doubles.set(more_classes="GraniteForCausalLM")
    assert cli(*words, "--json").json["next_command"] == "trtllm-serve model"


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_a_float32_folder_is_refused(refused, stored):
    folder = make_model(Path("wide"), "mistral", stored)
    edit_json(folder / "config.json", "torch_dtype", dtype="float32")
    assert "is in float32" in refused(*checking(folder))


def test_an_fp8_folder_needs_its_gpu_and_a_kv_cache_that_is_not_clipped(cli, refused, doubles):
    base = make_quantizable(Path("base").absolute())
    make_adapter(Path("lora"), base)
    quantizing = {"quantize": "fp8", "kv_cache_dtype": "fp8", "calibration": "prompts"}
    llmconv.merge(adapter_dir="lora", output_dir="fp8", **quantizing)
    doubles.set(capability="8.0")
    assert "Ada, Hopper and Blackwell" in cli(*checking(base, "fp8"), code=3).err
    assert serve_command(local_folder("fp8")) == "trtllm-serve fp8"
    with edited_tensors(Path("fp8/model.safetensors")) as tensors:
        tensors[next(name for name in tensors if name.endswith(".v_scale"))].fill_(1.5)
    assert "would clip" in refused(*checking(base, "fp8"))
    assert serve_command(local_folder("fp8")) == "vllm serve fp8"


def test_a_folder_that_no_server_loads_gets_the_reasons_and_no_command(caplog):
    assert serve_command(local_folder(make_model(Path("neo"), "gpt_neo"))) is None
    assert "vLLM has no GPTNeoForCausalLM" in caplog.text


def test_a_gemma_3_from_transformers_5_is_merged_with_only_the_old_rope_keys(cli, refused):
    old = {"rope_theta": 5e4, "rope_local_base_freq": 300.0}
    scaling = {"rope_type": "linear", "factor": 4.0}
    base = make_model(Path("base").absolute(), "gemma3_text", **old, rope_scaling=scaling)
    expected = logits(make_adapter(Path("lora"), base))
    by_layer_type = {
        "full_attention": scaling | {"rope_theta": 5e4},
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    }
    edit_json(base / "config.json", *old, "rope_scaling", rope_parameters=by_layer_type)
    edit_json(shutil.copytree(base, Path("both")) / "config.json", **old, rope_scaling=scaling)
    assert "rope_parameters by layer type" in refused(*checking("both"))
    llmconv.merge(adapter_dir="lora", output_dir="merged", dtype="float32")
    assert "rope_parameters" not in read_json(Path("merged/config.json"))
    assert torch.allclose(logits(load(Path("merged"))), expected, atol=1e-3)
    llmconv.merge(adapter_dir="lora")
    cli(*checking(base, "merged-bf16"), "--adapter-dir", "lora")


def test_a_verified_folder_that_convert_lacks_gets_a_server_that_loads_it(cli):
    model = make_model(Path("model"), "olmo", intermediate_size=96)
    words = ["validate", "--model-dir", model, "--merged-dir", model, "--prompts", "prompts"]
    assert cli(*words).out.endswith("next: vllm serve model\n")
