"""Parallel layouts, dry runs and NVIDIA's flags, on models with real shapes where that matters."""

import shlex
from pathlib import Path

import pytest
from support.models import make_model
from support.sparse import REAL_MODELS, sparse_model


def test_falcon_7b_is_told_to_use_stages(cli, refused):
    sparse_model(Path("model"), *REAL_MODELS["falcon-7b"])
    assert "use --pp-size 2" in refused("convert", "--model-dir", "model", "--tp-size", 2)
    # Three stages would pad its 65,024 tokens wrongly.
    assert "use --pp-size 2" in refused("convert", "--model-dir", "model", "--tp-size", 3)
    plan = cli("convert", "--model-dir", "model", "--pp-size", 3, "--dry-run", "--json").json
    assert (plan["attention"], plan["query_heads"], plan["kv_heads"]) == ("MQA", 71, 1)
    assert [(rank["first_layer"], rank["last_layer"]) for rank in plan["ranks"]] == [
        (0, 10),
        (11, 21),
        (22, 31),
    ]
    assert not Path("trt_ckpt").exists()


def test_llama_70b_is_told_the_valid_sizes(refused):
    sparse_model(Path("model"), *REAL_MODELS["llama-3-70b"])
    assert "1, 2, 4, 8, 16, 32, 64" in refused("convert", "--model-dir", "model", "--tp-size", 3)


@pytest.mark.parametrize(
    ("family", "flags", "said"),
    [
        ("gptj", ["--pp-size", 2], "no pipeline parallelism"),
        ("phi3", ["--pp-size", 2], "no pipeline parallelism"),
        ("gpt_neox", ["--pp-size", 2], "no pipeline parallelism"),
        ("llama", ["--pp-size", 3], "--pp-size among 1\n"),
        ("llama", ["--tp-size", 0], "above zero"),
        ("llama", ["--embedding-sharding-dim", 2], "one of 0, 1"),
        ("llama", ["--dtype", "int8"], "bfloat16, float16, float32"),
        ("llama", ["--use_weight_only"], "shapes do not suit int8"),
        ("llama", ["--smoothquant=0.5"], "nearest is --quantize fp8"),
        ("llama", ["--int8_kv_cache"], "nearest is --kv-cache-dtype fp8"),
    ],
)
def test_impossible_requests(refused, tmp_path, family, flags, said):
    assert said in refused("convert", "--model-dir", make_model(tmp_path / "model", family), *flags)


def test_a_dry_run_predicts_each_ranks_bytes(cli, base):
    words = [
        "convert",
        "--model-dir",
        base,
        "--tp-size",
        4,
        "--pp-size",
        2,
        "--use-parallel-embedding",
    ]
    plan = cli(*words, "--dry-run", "--json").json
    cli(*shlex.split(plan["next_command"])[1:])
    assert [rank["bytes"] for rank in plan["ranks"]] == [
        Path(f"trt_ckpt/rank{rank}.safetensors").stat().st_size for rank in range(8)
    ]


def test_a_pasted_nvidia_command_works(cli, base):
    loading = ["--workers", 4, "--load_by_shard", "--load_model_on_cpu"]
    ran = cli(
        "convert", "--model_dir", base, "--output_dir", "out_1", "--tp_size", 2, *loading, "--json"
    )
    assert (ran.json["tp_size"], ran.json["output_dir"]) == (2, "out_1")
