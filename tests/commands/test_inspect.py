from pathlib import Path

import pytest
from support.models import edit_json, lora, make_adapter, make_model, read_json
from support.sparse import REAL_MODELS, sparse_model

import llmconv
from llmconv.convert.families import describe
from llmconv.convert.gpu_needs import kv_bytes, weight_bytes
from llmconv.options import Layout
from llmconv.schemes import Scheme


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
    result = llmconv.inspect("model", gpu_memory=memory)
    rows = [row for row in result.facts["capacity"]["layouts"] if row["scheme"] == "16 bits"]
    fitting = [(row["tp_size"], row["pp_size"]) for row in rows if row["fits"]]
    assert next(iter(fitting), None) == layout
    for flag, size in zip(("--tp-size", "--pp-size"), layout or (1, 1), strict=True):
        assert (f"{flag} {size}" in result.next_command) is (size > 1)


def capacity_of(path, **options):
    capacity = llmconv.inspect(path, **options).facts["capacity"]
    rows = {(row["scheme"], row["tp_size"], row["pp_size"]): row for row in capacity["layouts"]}
    return rows, {item["scheme"]: item["reason"] for item in capacity["unavailable"]}


def test_the_cache_that_fits_beside_llama_70b(cli):
    shapes = sparse_model(Path("model"), *REAL_MODELS["llama-3-70b"])
    load = {"gpu": "h100", "max_seq_len": 8192, "concurrency": 32}
    rows, unavailable = capacity_of("model", **load)
    assert unavailable.keys() == {"nvfp4"}
    assert rows["16 bits", 1, 1]["kv_cache_tokens"] == 0
    two = rows["16 bits", 2, 1]
    assert two["kv_cache_bytes_per_token"] == 2 * 80 * 4 * 128 * 2
    left = 0.9 * 79.6 * 2**30 - two["weight_bytes"]
    assert two["kv_cache_tokens"] == pytest.approx(0.9 * left / (160 << 10), abs=1)
    assert (two["sequences"], two["fits"], rows["16 bits", 4, 1]["fits"]) == (3, False, True)
    assert (
        rows["fp8 + fp8 cache", 2, 1]["kv_cache_tokens"] // 2
        == rows["fp8", 2, 1]["kv_cache_tokens"]
    )

    matrices = [shape for name, shape in shapes.items() if name.endswith("_proj.weight")]
    count, whole = sum(s.numel() for s in matrices), 2 * sum(s.numel() for s in shapes.values())
    assert {scheme: rows[scheme, 1, 1]["weight_bytes"] for scheme in ("int8", "fp8", "int4")} == {
        "int8": whole - count + 2 * sum(shape[0] for shape in matrices),
        "fp8": whole - count,
        "int4": whole - count * 3 // 2 + 2 * count // 128,
    }
    said = cli("inspect", "model", "--gpu", "H100", "--max-seq-len", 8192, "--concurrency", 32).out
    assert said.endswith("--model-dir model --tp-size 4\n")
    table = [line.split()[:4] for line in said.splitlines()]
    assert ["2", "2", "1", f"{two['kv_cache_tokens']:,}"] in table
    assert "* holds 32 sequences of 8,192" in said


def test_windows_that_differ_by_layer_are_counted_by_their_fullest_pool():
    """Of six layers, five are local. The other pool gets as many bytes as theirs."""
    windows = {"sliding_window": 64, "sliding_window_pattern": 6, "num_hidden_layers": 6}
    llmconv.convert(model_dir=make_model(Path("model"), "gemma3_text", **windows))
    for path, scheme in (("model", "16 bits"), ("trt_ckpt", "bfloat16")):
        two_pools, one_pool = (
            capacity_of(path, gpu="L4", max_seq_len=length)[0][scheme, 1, 1]["kv_cache_tokens"]
            for length in (65, 64)
        )
        assert two_pools / one_pool == pytest.approx(6 / 10)


def test_capacity_offers_only_what_can_be_built():
    sparse_model(Path("model"), *REAL_MODELS["falcon-7b"])
    assert capacity_of("model", gpu="A10G")[1].keys() == {"fp8", "fp8 + fp8 cache", "nvfp4"}
    assert capacity_of("model", gpu="B200")[1].keys() == {"int8", "int4"}
    rows, _ = capacity_of("model", gpu="L4", gpu_memory=6.5)
    assert rows["int4", 1, 1]["group_size"] == 64
    # Three stages would have room, but 65,024 tokens cannot be shared among three.
    assert {stages for _, _, stages in rows} == {1, 2, 4, 8}
    assert llmconv.inspect("model", gpu_memory=6.5).next_command.endswith("--pp-size 4")


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", {"tp_size": 4}),
        ("gemma2", {"tp_size": 2}),
        ("falcon", {"pp_size": 2}),
        ("qwen2_moe", {}),
    ],
)
def test_the_sizes_are_those_of_the_checkpoint(family, layout):
    model = make_model(Path("model"), family, num_hidden_layers=3)
    llmconv.convert(model_dir=model, **layout)
    given = describe(read_json(model / "config.json"), "its config"), Layout(**layout), Scheme()
    assert llmconv.inspect("trt_ckpt").facts["gpu_memory"] == {
        "weight_bytes": weight_bytes(*given),
        "kv_cache_bytes_per_token": kv_bytes(*given),
    }


def test_the_capacity_of_a_checkpoint_and_an_engine(cli, refused, base, adapter, doubles):
    llmconv.convert(model_dir=base, tp_size=2)
    llmconv.build(max_batch_size=3, max_seq_len=100)
    capacity = llmconv.inspect("trt_engine", gpu="L4").facts["capacity"]
    assert (capacity["concurrency"], capacity["max_seq_len"]) == (3, 100)
    assert capacity_of("trt_ckpt", gpu="L4")[0]["bfloat16", 2, 1]["fits"]
    assert not capacity_of("trt_ckpt", gpu="L4", concurrency=10**6)[0]["bfloat16", 2, 1]["fits"]
    edit_json(Path("trt_ckpt/config.json"), quantization={"quant_algo": "W8A16"})
    assert capacity_of("trt_ckpt", gpu="B200") == (
        {},
        {"W8A16": "the B200 cannot run INT8 weights"},
    )
    assert "multiples of 64" in capacity_of(base, gpu="L4")[1]["int4"]
    assert "add --gpu NAME" in refused("inspect", base, "--concurrency", 4)
    assert "160 positions" in cli("inspect", base, "--gpu", "L4", "--max-seq-len", 999).err
    assert "inspect its model" in cli("inspect", adapter, "--gpu", "L4").err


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


def test_an_engines_table_counts_its_lora_cache_and_its_unfused_attention(base, doubles):
    def tokens():
        (row,) = llmconv.inspect("trt_engine", gpu_memory=1).facts["capacity"]["layouts"]
        return row["kv_cache_tokens"]

    llmconv.convert(model_dir=base)
    llmconv.build()
    plain, per_token = tokens(), 2 * 2 * 64 * 2  # keys and values, layers, their width, bfloat16
    llmconv.build(extra_args=["--context_fmha", "disable"], force=True)
    scores = 8 * 4 * 159**2 * (2 + 4)  # batch, heads, the longest prompt squared, two dtypes
    assert plain - tokens() == pytest.approx(0.9 * scores / per_token, abs=1)
    flags = ["--lora_plugin", "auto", "--lora_target_modules", "attn_dense"]
    llmconv.build(extra_args=flags, force=True)
    Path("trt_engine/serve.yaml").write_text("peft_cache_config: {num_device_module_layer: 500000}")
    adapters = 500_000 * (128 + 128) * 2
    assert plain - tokens() == pytest.approx(0.9 * adapters / per_token, abs=1)
    assert llmconv.inspect("trt_engine").facts["gpu_memory"]["lora_cache_bytes"] == adapters
