import shutil
from importlib import import_module
from pathlib import Path

import pytest
from support.models import make_adapter, read_json
from support.processes import TESTS
from support.sparse import REAL_MODELS, sparse_adapter, sparse_model

import llmconv

RECIPE = """\
model_dir: ../base
adapter_dir: ../lora
convert:
  tp_size: 1
validate:
  report: reports/checkpoint.md
  prompts: p.jsonl
validate_engine:
  prompts: p.jsonl
"""
PATH, OUT = Path("ci/tune.yaml"), Path("ci/out/tune")


@pytest.fixture(autouse=True)
def _recipe(base, adapter):
    PATH.parent.mkdir()
    PATH.write_text(RECIPE)
    Path("ci/p.jsonl").write_text(f"{list(range(5, 50))}\n{list(range(60, 99))}\n")


def worked(**options):
    result = llmconv.run(PATH, **{"until": "validate"} | options)
    return [
        stage.stage for stage in result.stages if stage.verdict != "not run" and not stage.reused
    ]


def test_a_stage_runs_again_only_when_something_changed(base, adapter, monkeypatch):
    assert worked() == ["merge", "convert", "validate"]
    assert worked() == []
    assert worked(overrides={"convert.tp_size": 2}) == ["convert", "validate"]
    assert worked() == ["convert", "validate"]
    Path("ci/reports/checkpoint.md").unlink()
    assert worked() == ["validate"]
    Path("ci/p.jsonl").write_text("[5, 6, 7]")
    assert worked() == ["validate"]
    (OUT / "trt_ckpt/rank0.safetensors").unlink()
    assert worked() == ["convert"]  # it comes out the same, so its verdict still holds
    make_adapter(adapter, base, seed=9)  # retrained into the same folder, at the same size
    assert worked() == ["merge", "convert", "validate"]
    assert worked(force=True) == ["merge", "convert", "validate"]
    monkeypatch.setattr("llmconv.store.manifest.__version__", "99")
    assert worked() == ["merge", "convert", "validate"]


def test_a_mismatch_stops_the_run_and_is_never_skipped(cli, doubles):
    llmconv.golden(model_dir="base", prompts="ci/p.jsonl", output="ci/bare")
    PATH.write_text("adapter_dir: ../lora\nvalidate: {golden: bare}\n")
    for _ in range(2):
        stages = cli("run", PATH, "--json", code=1).json["stages"]
        assert [stage["verdict"] for stage in stages] == [
            "done",
            "done",
            "mismatch",
            "not run",
            "not run",
        ]
    assert not doubles.calls("build")


def test_a_failed_run_resumes_and_ends_with_one_table(cli, doubles, forked):
    doubles.set(build="fails")
    cli("run", PATH, code=4)
    doubles.set(build="")
    lines = cli("run", PATH).out.splitlines()
    table = [line.split() for line in lines[-9:-3]]
    assert table[0] == ["stage", "time", "size", "verdict"]
    assert [(row[0], "(skipped:" in row) for row in table[1:]] == [
        ("merge", True),
        ("convert", True),
        ("validate", True),
        ("build", False),
        ("validate-engine", False),
    ]
    assert lines[-1].startswith("next: trtllm-serve ci/out/tune/trt_engine")
    assert worked(until=None) == []
    doubles.set(capability="8.0")
    assert worked(until="build") == ["build"]


def test_a_missing_gpu_is_an_error_unless_the_build_is_optional(cli, no_trtllm):
    assert "--until validate" in cli("run", PATH, code=3).err
    assert not OUT.exists()
    said = cli("run", PATH, "--set", "build.optional=true").out
    assert "Verified: checkpoint verified on the CPU" in said
    assert "Not verified: the engine (building an engine needs TensorRT-LLM" in said


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (
            "tp_size: 1",
            "tp_sise: 1",
            "line 4: unknown key convert.tp_sise\n  fix    did you mean tp_size?",
        ),
        ("validate_engine", "validat_engine", "line 8: unknown key validat_engine"),
        ("convert:\n  tp_size", "tp_size", "did you mean convert.tp_size?"),
        ("tp_size: 1", "tp_size: two", "line 4: convert.tp_size cannot be 'two'"),
        ("tp_size: 1", "tp_size: 1\n  tp_size: 2", "line 5: tp_size is set a second time"),
        ("  tp_size", "\ttp_size", "line 4 is not valid YAML"),
        ("tp_size: 1", "tp_size: 3", "--tp-size among 1, 2, 4"),
        ("checkpoint.md", "checkpoint.pdf", "names no format"),
        ("convert:", "merge: bf16\nconvert:", "give it keys of its own, such as quantize"),
        ("tp_size: 1", "tp_size: [[1]]", "line 4: convert.tp_size cannot be"),
        (
            "validate_engine:\n  prompts: p",
            "validate_engine:\n  prompts: q",
            "cannot read ci/q.jsonl",
        ),
        (
            "convert:",
            "build: {max_input_len: 99, max_seq_len: 9}\nconvert:",
            "more than --max-seq-len",
        ),
        ("convert:", "format: 2\nconvert:", "upgrade llmconv"),
        ("../lora", "./lora", "ci/lora does not exist"),
    ],
)
def test_the_whole_recipe_is_checked_before_any_work(refused, old, new, said):
    PATH.write_text(RECIPE.replace(old, new))
    assert said in refused("run", PATH)


def test_overrides_are_checked_too(refused):
    assert "--set: unknown key convert.tp" in refused("run", PATH, "--set", "convert.tp=2")
    assert "has no value" in refused("run", PATH, "--set", "convert.tp_size")
    assert "one of merge, convert" in refused("run", PATH, "--until", "deploy")


def test_a_recipe_saved_on_windows(cli):
    PATH.write_bytes(RECIPE.replace("tp_size", "tp-size").replace("\n", "\r\n").encode("utf-8-sig"))
    assert (
        cli("run", PATH, "--until", "convert", "--set", "adapter_dir=", "--json").json["stages"][0][
            "stage"
        ]
        == "convert"
    )


SHIPPED = {
    "demo": ("smollm2-135m", 0.33),
    "quantized-folder": ("smollm2-135m", 0.165),
    "falcon-7b-qlora": ("falcon-7b", 14.4),
    "falcon-40b": ("falcon-40b", 84.7),
    "llama-3-70b": ("llama-3-70b", 155.8),
    "llama-3-70b-fp8": ("llama-3-70b", 74.8),  # 68.5 of codes, the head and two embeddings
    "phi-3-mini": ("phi-3-mini", 7.6),
    "gemma-2-9b": ("gemma-2-9b", 20.3),
    "qwen3-30b-a3b": ("qwen3-30b-a3b", 61.8),
    "gpt-j-6b": ("gpt-j-6b", 12.1),
    "gpt-neo": ("gpt-neo-1.3b", 2.8),
}


@pytest.mark.parametrize(
    "path", sorted((TESTS.parent / "recipes").glob("*.yaml")), ids=lambda path: path.stem
)
def test_each_shipped_recipe_plans_on_its_models_shapes(path):
    model, gigabytes = SHIPPED[path.stem]
    shapes, overrides = sparse_model(Path("model"), *REAL_MODELS[model]), {"model_dir": "./model"}
    if "\nadapter_dir" in path.read_text():
        sparse_adapter(Path("adapter"), shapes)
        overrides["adapter_dir"] = "./adapter"
    result = llmconv.run(shutil.copy(path, "."), overrides=overrides, dry_run=True)
    stages = {stage.stage: stage for stage in result.stages}
    assert {stage.verdict for stage in result.stages} == {"planned"}
    assert stages.get("convert", stages.get("merge")).bytes == pytest.approx(
        gigabytes * 1e9, rel=0.02
    )


def test_a_recipe_takes_the_spellings_that_a_flag_takes():
    PATH.write_text("adapter_dir: ../lora\nmerge: {dtype: fp32}\nconvert: {dtype: bf16}\n")
    llmconv.run(PATH, until="convert", overrides={"convert.use_parallel_embedding": "yes"})
    assert read_json(OUT / "merged/config.json")["dtype"] == "float32"
    recorded = read_json(OUT / "trt_ckpt/llmconv.json")["options"]
    assert (recorded["dtype"], recorded["use_parallel_embedding"]) == ("bfloat16", True)


def test_a_recipe_can_name_a_golden_file(base, adapter):
    llmconv.golden(adapter_dir=adapter, prompts="ci/p.jsonl", output="ci/g")
    PATH.write_text("adapter_dir: ../lora\nvalidate: {golden: g}\n")
    checked = llmconv.run(PATH, until="validate").stages[2].validation
    assert (checked.verdict, checked.reference) == ("verified", "the golden file ci/g")
    assert worked() == []
    llmconv.golden(model_dir=base, prompts="ci/p.jsonl", output="ci/g", force=True)
    assert llmconv.run(PATH, until="validate").failed


def test_a_recipe_plans_and_overlays_once(monkeypatch, doubles, forked):
    calls = []

    def count(name):
        module, _, attribute = name.rpartition(".")
        function = getattr(import_module(module), attribute)
        monkeypatch.setattr(
            import_module(module), attribute, lambda *given: calls.append(name) or function(*given)
        )

    steps = [
        "llmconv.adapters.overlay.apply_adapters",
        "llmconv.commands.merge.plan_folder",
        "llmconv.commands.convert.plan_checkpoint",
        "llmconv.commands.build.plan_build",
        "llmconv.commands.build.check_machine",
    ]
    for step in steps:
        count(step)
    llmconv.run(PATH)
    assert calls == steps


def test_both_validations_share_one_recording(cli, doubles, forked):
    said = cli("run", PATH).err
    assert (said.count("reference: greedy tokens"), said.count("reused from the cache")) == (1, 1)


def test_a_merge_section_that_cannot_apply_is_named(cli):
    PATH.write_text("model_dir: ../base\nmerge: {dtype: float16}")
    assert "merge.dtype has no effect" in cli("run", PATH, "--dry-run").err
    assert "no effect" not in cli("run", PATH, "--dry-run", "--set", "adapter_dir=../lora").err
