"""Building for adapters, and recipes that serve them, against the doubles. No engine is run."""

import json
import shutil
from pathlib import Path

import pytest
from support.models import edit_json, lora, make_adapter, read_json
from support.quantized import make_quantizable, write_samples

import llmconv

RECIPE = """
model_dir: base
serve_adapters: [alice, bob]
output_dir: out
validate: {prompts: prompts, report: out/report.md}
validate_engine: {prompts: prompts}
build: {gather_context_logits: true}
"""


@pytest.fixture(autouse=True)
def _two_adapters(forked):
    base = make_quantizable(Path("base").absolute())
    make_adapter(Path("alice"), base, lora(target_modules=["q_proj", "v_proj"]))
    make_adapter(Path("bob"), base, lora(r=8), strength=0.05)
    write_samples(Path("prompts"), [list(range(start, start + 20)) for start in (5, 40, 80)])


def exported():
    llmconv.convert(model_dir="base")
    llmconv.export_lora(adapter_dir=["alice", "bob"])


def failed_checks(ran):
    return {check["name"]: check["value"] for check in ran.json["checks"] if not check["passed"]}


def test_the_build_targets_every_module_at_the_largest_rank(cli, refused):
    exported()
    bare = cli("build", "--dry-run", "--json").json
    plan = cli("build", "--lora-dir", "trt_lora/alice", "trt_lora/bob", "--dry-run", "--json").json
    assert plan == cli("build", "--lora_dir", "trt_lora", "--dry-run", "--json").json
    targets = "attn_q attn_k attn_v attn_dense mlp_h_to_4h mlp_gate mlp_4h_to_h"
    flags = f"--lora_plugin auto --lora_target_modules {targets} --max_lora_rank 8"
    assert flags in " ".join(plan["command"])
    largest = Path("trt_lora/bob/adapter_model.safetensors").stat().st_size / 2  # in 16 bits
    added = plan["gpu_bytes_per_rank"] - bare["gpu_bytes_per_rank"]
    assert 8 * largest < added < 2 * 8 * largest  # a batch of adapters, each padded in the cache

    words = ["build", "--dry-run", "--lora-dir"]
    assert (
        cli(*words, "trt_lora", "--json", "--", "--max_lora_rank", 64).json["max_lora_rank"] == 64
    )
    assert "--max_lora_rank" in refused(*words, "trt_lora", "--", "--max_lora_rank", 4)
    edit_json(Path("bob/adapter_config.json"), alpha_pattern={"q_proj": 1})
    assert "llmconv export-lora" in refused(*words, "bob")
    llmconv.convert(model_dir=make_quantizable(Path("gpt"), "gpt2"), force=True)
    assert "GPT" in refused(*words, "trt_lora")


def test_the_build_refuses_factors_whose_rows_are_not_the_checkpoints(cli, refused):
    exported()
    words = ["build", "--dry-run", "--lora-dir"]
    cli(*words, "alice")
    subject = {"checkpoint_dir": "trt_ckpt", "lora_dir": "trt_lora/alice"}
    result = llmconv.validate(adapter_dir="alice", prompts="prompts", **subject)
    assert result.next_command.endswith("--lora-dir trt_lora")
    llmconv.convert(model_dir="base", tp_size=2, force=True)
    assert "export-lora" in refused(*words, "trt_lora")
    make_adapter(Path("raw"), qwen := make_quantizable(Path("qwen"), "qwen3"))
    llmconv.convert(model_dir=qwen, force=True)
    assert "export-lora" in refused(*words, "raw")


def test_an_engine_must_answer_as_the_adapter_that_is_asked_for(cli, doubles):
    exported()
    built = cli("build", "--lora-dir", "trt_lora/alice", "--gather-context-logits").out
    request = json.loads(built.partition('"lora_request": ')[2].splitlines()[0])
    assert request["lora_path"] == str(Path("trt_lora/alice").resolve())
    words = ["validate", "--prompts", "prompts", "--engine-dir", "trt_engine"]
    alice = [*words, "--adapter-dir", "alice", "--lora-dir", "trt_lora/alice"]
    cli(*alice)
    cli(*words, "--model-dir", "base")
    assert [call["lora"] for call in doubles.calls("generate")] == ["0"] * 3 + ["-1"] * 3
    assert "rank 8" in cli(*words, "--adapter-dir", "bob", "--lora-dir", "trt_lora/bob", code=2).err
    doubles.set(runner="ignores the adapter")
    assert failed_checks(cli(*alice, "--json", code=1))[
        "adapter_missing_in_logits"
    ] == pytest.approx(1, abs=0.05)


def test_half_a_gated_mlp_is_dropped_only_by_an_engine_without_the_other_half(cli, doubles):
    llmconv.convert(model_dir="base")
    make_adapter(Path("raw"), Path("base").absolute(), lora(target_modules=["gate_proj"]))
    cli("build", "--lora-dir", "raw", "--gather-context-logits")
    words = ["validate", "--prompts", "prompts", "--engine-dir", "trt_engine"]
    words += ["--adapter-dir", "raw", "--lora-dir", "raw"]
    cli(*words)
    config = Path("trt_engine/config.json")
    built = read_json(config)["build_config"]
    built["lora_config"]["lora_target_modules"].remove("mlp_gate")
    edit_json(config, build_config=built)
    ran = cli(*words, "--json", code=1)
    assert failed_checks(ran).keys() >= {"loader_faults", "adapter_missing_in_logits"}
    assert "mlp_h_to_4h" in " ".join(ran.json["causes"])


def test_uneven_stages_take_no_adapters(cli, refused, doubles):
    deep = make_quantizable(Path("deep").absolute(), num_hidden_layers=3, vocab_size=132)
    make_adapter(Path("raw"), deep)
    llmconv.convert(model_dir=deep, pp_size=2)
    cli("build")
    config = Path("trt_engine/config.json")
    with_plugin = {"plugin_config": {"lora_plugin": "auto"}}
    edit_json(config, build_config=read_json(config)["build_config"] | with_plugin)
    Path("r.yaml").write_text("model_dir: deep\nserve_adapters: [raw]\nconvert: {pp_size: 2}")
    for words in (
        "export-lora --adapter-dir raw",
        "validate --adapter-dir raw --checkpoint-dir trt_ckpt --lora-dir raw",
        "validate --model-dir deep --engine-dir trt_engine",
        "build --dry-run --lora-dir raw",
        "build --dry-run -- --lora_plugin auto",
        "run r.yaml --dry-run",
    ):
        assert "--tp-size 2 --pp-size 1" in refused(*words.split())
    llmconv.convert(model_dir=deep, pp_size=3, force=True)
    cli("build", "--dry-run", "--lora-dir", "raw")


def test_adapters_whose_names_differ_only_in_symbols_or_case():
    llmconv.convert(model_dir="base")
    folders = [shutil.copytree("alice", name) for name in ("C++", "C#", "ALICE")]
    exports = llmconv.export_lora(adapter_dir=[*folders, "alice", "bob"]).adapters
    assert len({export.name.lower() for export in exports}) == 5
    assert [export.name.partition("-")[0] for export in exports] == [
        "C",
        "C",
        "ALICE",
        "alice",
        "bob",
    ]


def test_a_recipe_builds_once_while_its_adapters_fit(cli, doubles):
    Path("r.yaml").write_text(RECIPE)

    def reused():
        result = llmconv.run("r.yaml")
        assert not result.failed
        return {each.name: {stage.reused for stage in each.stages} for each in result.adapters}

    assert "alice    4     planned" in cli("run", "r.yaml", "--dry-run").out
    out = cli("run", "r.yaml").out
    assert "bob      8     done    verified    verified" in out
    assert out.count('"lora_request"') == 2
    assert "trt_lora/bob verified" in Path("out/report-bob.md").read_text().replace("&#95;", "_")
    make_adapter(Path("bob"), Path("base").absolute(), lora(r=2), seed=3)
    assert reused() == {"alice": {True}, "bob": {False}}
    assert len(doubles.calls("build")) == 1
    make_adapter(Path("bob"), Path("base").absolute(), lora(r=16), strength=0.05)
    reused()
    assert len(doubles.calls("build")) == 2


def test_a_recipe_names_an_adapter_that_only_its_values_rule_out(cli):
    Path("r.yaml").write_text(RECIPE)
    make_adapter(Path("bob"), make_quantizable(Path("twin").absolute(), seed=7))
    assert (
        "bob"
        in cli("run", "r.yaml", "--until", "validate", "--json", code=2).json["error"]["message"]
    )


def test_a_recipe_refuses_an_adapter_before_it_converts(refused):
    Path("r.yaml").write_text(RECIPE)
    make_adapter(Path("bob"), Path("base").absolute(), lora(use_dora=True))
    assert "DoRA" in refused("run", "r.yaml", "--until", "validate")
