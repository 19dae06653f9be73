"""`validate --engine-dir`, against the double of the runner. No real engine is run here."""

import json
import os
from pathlib import Path

import pytest
import torch
from support.models import edit_json, edited_tensors, make_adapter, make_model, read_json
from support.processes import is_running, needs_mpi, wait_for

import llmconv
from llmconv.trtllm.process import run_logged
from llmconv.validate.subjects import launch

pytestmark = pytest.mark.usefixtures("forked")


@pytest.fixture
def real_processes(forked, monkeypatch):
    monkeypatch.setattr(launch, "run_logged", run_logged)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A Mistral with a window, an adapter, an odd vocabulary, and two prompts of unequal length."""
    folder = tmp_path_factory.mktemp("tuned")
    make_model(folder / "base", "mistral", hidden_size=64, num_attention_heads=2)
    make_adapter(folder / "lora", folder / "base")
    (folder / "p.jsonl").write_text(
        "\n".join(json.dumps(list(range(n, 3 * n))) for n in (11, 20, 30))
    )
    llmconv.golden(
        model_dir=folder / "base",
        adapter_dir=folder / "lora",
        prompts=folder / "p.jsonl",
        output=folder / "golden",
    )
    return folder


@pytest.fixture
def engine(tuned, doubles):
    def build(convert=None, **options):
        llmconv.convert(
            **{"model_dir": tuned / "base", "adapter_dir": tuned / "lora"} | (convert or {})
        )
        llmconv.build(**options)
        return ["validate", "--golden", tuned / "golden", "--engine-dir", "trt_engine"]

    return build


@pytest.mark.parametrize(("dtype", "gathers"), [("bfloat16", False), ("float16", True)])
def test_a_right_engine_passes(cli, doubles, engine, dtype, gathers):
    result = cli(*engine({"dtype": dtype}, gather_context_logits=gathers), "--json").json
    assert result["summary"] == "engine verified on the Test Double"
    assert result["prompt_positions"] == (122 if gathers else 3)
    assert result["decode_positions"] > 15
    assert "adapter_missing_in_logits" in [check["name"] for check in result["checks"]]
    assert result["next_command"].endswith("--extra_llm_api_options trt_engine/serve.yaml")
    assert [call["windows"] for call in doubles.calls("from_dir")] == [[8]]
    assert [call["length"] for call in doubles.calls("generate")] == [22, 40, 60]


def test_a_live_reference_fits_its_prompts_to_the_engine(cli, doubles, engine, tuned):
    engine(max_input_len=100, max_seq_len=104)
    cli(
        "validate",
        "--model-dir",
        tuned / "base",
        "--adapter-dir",
        tuned / "lora",
        "--engine-dir",
        "trt_engine",
    )
    assert {call["length"] for call in doubles.calls("generate")} == {88}


def test_golden_prompts_that_do_not_fit_are_reported(cli, engine):
    assert "1 of 3 prompts are too long" in cli(*engine(max_input_len=45, max_seq_len=50)).out


@needs_mpi
def test_two_ranks_under_mpirun(cli, doubles, engine, real_processes, monkeypatch):
    Path("tensorrt_llm.py").write_text("raise SystemExit('imported from the working directory')")
    # As if llmconv itself ran under mpirun, inside which another refuses to start.
    for name in ("OMPI_COMM_WORLD_SIZE", "OMPI_UNIVERSE_SIZE", "PMIX_RANK", "OMPI_MCA_orte_launch"):
        monkeypatch.setenv(name, "1")
    assert (
        "verified on 2 x Test Double"
        in cli(*engine({"tp_size": 2}, gather_context_logits=True)).out
    )
    assert sorted(call["rank"] for call in doubles.calls("generate")) == [0, 0, 0, 1, 1, 1]


def failed_checks(ran):
    return {check["name"] for check in ran.json["checks"] if not check["passed"]}


def edit_build_config(**changes):
    config = Path("trt_engine/config.json")
    edit_json(config, build_config=read_json(config)["build_config"] | changes)


def fill_with_junk():
    with edited_tensors(Path("trt_engine/rank0.engine")) as tensors:
        weight = tensors["transformer.layers.0.attention.qkv.weight"]
        weight.copy_(weight.flip(0))


@needs_mpi
def test_pipeline_stages_are_compared_by_their_tokens(cli, refused, doubles, engine):
    words = engine({"tp_size": 2, "pp_size": 2})  # two stages alone would pad 131 tokens wrongly
    doubles.set(gpus=4)
    assert "by its greedy tokens only" in cli(*words, "--report", "r.html").out
    assert not any(call["logits"] for call in doubles.calls("generate"))
    fill_with_junk()
    assert failed_checks(cli(*words, "--json", code=1)) == {"greedy_margin"}
    edit_build_config(gather_context_logits=True)
    assert "so it would hang" in refused(*words)


def test_junk_weights_fail(cli, engine):
    words = engine()
    fill_with_junk()
    assert cli(*words, "--json", code=1).json["verdict"] == "mismatch"


def test_a_fault_in_decoding_only_fails(cli, doubles, engine):
    doubles.set(runner="wrong decode position")
    assert "only decoding is wrong" in cli(*engine(gather_context_logits=True), code=1).out


def test_the_bare_base_fails(cli, engine):
    assert (
        "The adapter is missing"
        in cli(*engine({"adapter_dir": None}, gather_context_logits=True), code=1).out
    )


def test_a_lost_window_fails(cli, engine):
    words = engine()
    for name in ("llmconv.json", "serve.yaml"):
        Path("trt_engine", name).unlink()
    config = Path("trt_engine/config.json")
    model = read_json(config)["pretrained_config"] | {"llmconv_attention_windows": None}
    edit_json(config, pretrained_config=model)
    assert "lost or wrong attention window" in cli(*words, code=1).out


def test_unfused_attention_would_ignore_the_windows(cli, refused, doubles, engine):
    words = engine()
    doubles.set(runner_says="Fall back to unfused MHA for headSize = 32 in sm_103.")
    assert "ignore the model's attention windows" in cli(*words, code=4).err
    edit_build_config(plugin_config={"context_fmha": False})
    assert "its prompts ignore windows" in refused(*words)


def test_logits_that_are_not_finite_fail(cli, engine):
    words = engine()
    with edited_tensors(Path("trt_engine/rank0.engine")) as tensors:
        tensors["lm_head.weight"][5] = torch.nan
    checks = cli(
        *words, "--json", "--max-kl", 9, "--max-logit-error", 99, "--report", "r.html", code=1
    ).json["checks"]
    assert "nonfinite_positions" in [check["name"] for check in checks if not check["passed"]]


def test_an_adapter_below_the_noise_is_inconclusive(cli, doubles, tuned, tmp_path):
    make_adapter(tmp_path / "faint", tuned / "base", strength=2e-4)
    inputs = ["--model-dir", tuned / "base", "--adapter-dir", "faint"]
    cli("convert", *inputs)
    cli("build")
    result = cli(
        "validate",
        *inputs,
        "--prompts",
        tuned / "p.jsonl",
        "--engine-dir",
        "trt_engine",
        "--json",
        code=1,
    ).json
    assert result["verdict"] == "inconclusive"
    assert "adapter is not proven to be present" in result["causes"][0]


@pytest.mark.parametrize(
    ("behaviour", "said"), [("crashes", "for another GPU"), ("no logits", "no generation logits")]
)
def test_a_failing_runtime(cli, doubles, engine, behaviour, said):
    doubles.set(runner=behaviour)
    assert said in cli(*engine(), code=4).err


def test_a_hanging_runtime_is_stopped(cli, doubles, engine, real_processes):
    doubles.set(runner="hangs")
    assert "did not finish in time" in cli(*engine(), "--timeout", 3, code=4).err
    wait_for(lambda: not any(is_running(call["pid"]) for call in doubles.calls("hanging")))


def test_an_engine_for_another_machine_is_refused(cli, refused, doubles, engine):
    words = engine({"tp_size": 2})
    doubles.set(capability="8.6")
    assert "built for another GPU" in cli(*words, code=3).err
    doubles.set(capability="9.0", gpus=1)
    assert "needs 2 NVIDIA GPUs" in cli(*words, code=3).err
    doubles.set(gpus=2)
    edit_json(Path("trt_engine/config.json"), version="1.1.0")
    assert "built with TensorRT-LLM 1.1.0" in cli(*words, code=3).err
    Path("trt_engine/rank1.engine").unlink()
    assert "did not finish" in refused(*words)
    assert not doubles.calls("from_dir")


def test_the_kv_cache_gets_more_than_half_only_if_a_sequence_needs_it(cli, doubles, engine):
    words = engine()
    cli(*words)
    # One sequence takes 2 layers x 2 x 64 values x 2 bytes x 160 tokens, which is 82 kB.
    os.truncate("trt_engine/rank0.engine", int(0.9 * 2**20) - 110_000)
    doubles.set(free=1, runner="crashes")
    cli(*words, code=4)
    os.truncate("trt_engine/rank0.engine", int(0.9 * 2**20) - 10_000)
    cli(*words, code=4)
    shares = [call["cache_share"] for call in doubles.calls("from_dir")]
    assert shares == [0.5, pytest.approx(81_920 / (110_000 - 8 * 131 * 4), abs=1e-3), 0.9]


def test_rounding_a_float32_base_is_not_taken_for_its_adapter(cli, doubles, tuned, tmp_path):
    base = make_model(tmp_path / "base", dtype=torch.float32, num_attention_heads=2)
    make_adapter(tmp_path / "faint", base, strength=2e-4)
    cli("convert", "--model-dir", base, "--dtype", "bfloat16")
    cli("build", "--gather-context-logits")
    words = ["validate", "--adapter-dir", "faint", "--engine-dir", "trt_engine", "--json"]
    ran = cli(*words, code=1)
    assert failed_checks(ran) == {"adapter_missing_in_logits"}
    assert "The adapter is missing" in ran.json["causes"][0]
