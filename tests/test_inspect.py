from pathlib import Path

import pytest
from support.models import edit_json, lora, make_adapter
from support.sparse import REAL_MODELS, sparse_model

import llmconv


def test_falcon_7b(cli):
    shapes = sparse_model(Path("model"), *REAL_MODELS["falcon-7b"])
    facts = llmconv.inspect("model").facts
    assert facts["parameters"] == sum(shape.numel() for shape in shapes.values())
    assert (facts["family"], facts["dtype"], facts["quantization"]) == ("falcon", "bfloat16", None)
    assert (facts["attention"]["kind"], facts["tp_sizes"], facts["max_pp_size"]) == (
        "MQA",
        [1, 71],
        32,
    )
    assert "num_kv_heads = 71 misleads" in facts["attention"]["evidence"]
    assert facts["gpu_memory"]["kv_cache_bytes_per_token"] == 2 * 32 * 64 * 2
    assert cli("inspect", "model", "--gpu-memory", "12GiB").out.endswith(
        "--model-dir model --pp-size 2\n"
    )


@pytest.mark.parametrize(
    ("memory", "layout"), [(192, (1, 1)), (80, (2, 1)), (64, (1, 3)), (48, (4, 1)), (1, None)]
)
def test_the_smallest_layout_for_llama_70b(memory, layout):
    sparse_model(Path("model"), *REAL_MODELS["llama-3-70b"])
    found = llmconv.inspect("model", gpu_memory=memory).facts["smallest_layout"]
    assert (
        found == "none fits" if layout is None else (found["tp_size"], found["pp_size"]) == layout
    )


def test_a_model_that_cannot_be_converted_is_still_described(cli, base):
    edit_json(base / "config.json", num_key_value_heads=4)
    assert "which fits 2 KV heads" in cli("inspect", base).out
    edit_json(base / "config.json", model_type="mamba")
    assert cli("inspect", base, "--json").json["facts"]["parameters"] > 0


def test_an_adapter(cli, base):
    make_adapter(
        Path("lora"),
        base,
        lora(target_modules=["q_proj"], use_dora=True, modules_to_save=["lm_head"]),
    )
    result = llmconv.inspect("lora")
    expected = {
        "rank": 4,
        "features": ["use_dora"],
        "adapts": ["q_proj"],
        "replaces": ["lm_head"],
        "layers_touched": 2,
    }
    assert expected.items() <= result.facts.items()
    assert (result.kind, result.next_command) == ("adapter", "llmconv merge --adapter-dir lora")
    edit_json(Path("lora/adapter_config.json"), init_lora_weights="pissa")
    assert "PiSSA" in cli("inspect", "lora").out


def test_each_output_has_its_provenance(cli, base, adapter, doubles):
    cli("merge", "--model-dir", base, "--adapter-dir", adapter)
    cli("convert", "--model-dir", "merged-bf16", "--tp-size", 2)
    cli("build")
    merged, checkpoint, engine = map(llmconv.inspect, ("merged-bf16", "trt_ckpt", "trt_engine"))
    assert [result.kind for result in (merged, checkpoint, engine)] == [
        "model",
        "checkpoint",
        "engine",
    ]
    assert merged.facts["provenance"]["inputs"] == [f"model {base}", f"adapter {adapter}"]
    assert (checkpoint.facts["tp_size"], checkpoint.facts["attention"]["kind"]) == (2, "GQA")
    assert (engine.facts["tensorrt_llm"], engine.facts["build"]["max_seq_len"]) == ("1.2.1", 160)
    assert "Test Double" in cli("inspect", "trt_engine").out
