"""`build`, against the double of trtllm-build. No real engine is made here."""

import json
import os
import shlex
import signal
import sys
from pathlib import Path

import pytest
import torch
import yaml
from doubles.build_options import OPTIONS
from support.checkpoints import CONFIG, converted_once, planned
from support.models import edit_json, edited_tensors, make_model, read_json
from support.processes import LLMCONV, SHARED, is_running, needs_shared, run, start, wait_for

import llmconv
from llmconv.build.flags import KNOWN_IN_1_2

pytestmark = pytest.mark.any_libraries  # build reads only configs, headers and the machine

_checkpoint = converted_once(tp_size=2)


def flags_of(words):
    pairs = zip(words, [*words[1:], "--"], strict=True)
    return {
        flag: None if value.startswith("--") else value
        for flag, value in pairs
        if flag.startswith("--")
    }


@needs_shared
def test_the_double_and_the_product_know_the_documented_options():
    table = read_json(SHARED / "reference/trtllm-build-options.json")["versions"]["1.2"]["options"]
    documented = {
        flag: " ".join(option.get("choices", [option["type"]])) for flag, option in table.items()
    }
    assert {
        f"--{name}": kind for kind, names in OPTIONS.items() for name in names.split()
    } == documented
    assert documented.keys() ^ KNOWN_IN_1_2 == {"--paged_kv_cache", "--max_multimodal_len"}


def test_the_dry_runs_command_can_be_pasted(cli, doubles):
    doubles.set(gpus=0)
    printed = cli("build", "--dry-run", "--output-dir", "it's [an] engine").out
    assert not doubles.calls("build")
    assert run("sh", "-c", printed).returncode == 0
    assert Path("it's [an] engine/rank1.engine").exists()
    assert not Path("model.cache").exists()


def test_a_build(cli, doubles):
    ran = cli("build", "--", "--workers", "2")
    (call,) = doubles.calls("build")
    expected = {
        "--gpt_attention_plugin": "auto",
        "--gemm_plugin": "auto",
        "--max_batch_size": "8",
        "--workers": "2",
    }
    expected |= {"--max_input_len": "159", "--max_seq_len": "160", "--max_num_tokens": "1280"}
    assert expected.items() <= flags_of(call["arguments"]).items()
    assert "rank 2 of 2: built" in ran.err
    assert (
        "trtllm-serve trt_engine --backend tensorrt --tokenizer HF_MODEL --max_batch_size 8 "
        "--max_num_tokens 1280 --fail_fast_on_attention_window_too_large\n" in ran.out
    )
    assert "has no tokenizer, so the serve command takes it from HF_MODEL" in ran.err
    assert sorted(path.name for path in Path().iterdir()) == ["trt_ckpt", "trt_engine"]
    assert "Total time of building all engines" in Path("trt_engine/build.log").read_text()
    manifest = read_json(Path("trt_engine/llmconv.json"))
    assert (manifest["gpu"]["compute_capability"], manifest["versions"]["tensorrt_llm"]) == (
        "9.0",
        "1.2.1",
    )
    assert "tensorrt_llm" not in sys.modules

    cli("build", code=2)


def test_the_serve_command_has_the_windows(cli, doubles):
    llmconv.convert(model_dir=make_model(Path("neo"), "gpt_neo", hidden_size=128), force=True)
    serve = cli("build", "--max-seq-len", 100, "--json").json["serve_command"]
    options = Path(flags_of(shlex.split(serve))["--extra_llm_api_options"])
    assert yaml.safe_load(options.read_text()) == {
        "kv_cache_config": {"max_attention_window": [100, 8], "enable_block_reuse": False}
    }


@pytest.mark.parametrize("separator", [[], ["--"]])
def test_old_spellings_are_translated(cli, doubles, separator):
    old = "--use_gemm_plugin bfloat16 --use_gpt_attention_plugin "
    old += "--enable_context_fmha --remove_input_padding "
    old += "--max_input_len 100 --max_output_len=20 --paged_kv_cache --strongly_typed"
    ran = cli("build", "--checkpoint_dir", "trt_ckpt", *separator, *old.split())
    expected = {
        "--gemm_plugin": "bfloat16",
        "--gpt_attention_plugin": "auto",
        "--context_fmha": "enable",
    }
    expected |= {
        "--remove_input_padding": "enable",
        "--max_seq_len": "120",
        "--kv_cache_type": "paged",
    }
    assert expected.items() <= flags_of(doubles.calls("build")[0]["arguments"]).items()
    assert ran.err.count("old spelling") == 6


@pytest.mark.parametrize(
    ("positions", "flags", "limits"),
    [
        (131072, [], (8191, 8192, 8192)),
        (131072, ["--max-input-len", 30000], (30000, 31024, 30000)),
        (131072, ["--", "--max_seq_len", 32768], (32767, 32768, 32767)),
        (2048, ["--max-num-tokens", 512], (512, 2048, 512)),
        (2048, ["--max_output_len", 48], (2000, 2048, 8192)),
    ],
)
def test_limits_suit_the_model(cli, positions, flags, limits):
    edit_json(CONFIG, max_position_embeddings=positions)
    result = cli("build", "--dry-run", "--json", *flags).json
    assert (result["max_input_len"], result["max_seq_len"], result["max_num_tokens"]) == limits
    lowered = ["--max-input-len is lowered to 512" in line for line in result["warnings"]]
    assert any(lowered) is ("--max-num-tokens" in flags)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--max-input-len", 100, "--max-seq-len", 50], "more than --max-seq-len"),
        (["--max-input-len", 100, "--max-num-tokens", 50], "more than --max-num-tokens"),
        (["--max-batch-size", 0], "above zero"),
        (["--max-batch-size", 2, "--", "--max_batch_size", 4], "both 2 and 4"),
        (["--max-batch-sise", 2], "did you mean --max-batch-size"),
        (["--", "--gemm_plugin", "float16"], "does not suit a bfloat16"),
        (["--", "--gpt_attention_plugin", "disable"], "always builds with"),
        (["--", "--kv_cache_type", "continuous"], "needs --kv_cache_type paged"),
        (["--", "--paged_kv_cache", "disable"], "needs --kv_cache_type paged"),
        (["--", "--remove_input_padding=disable"], "could not be validated or served"),
        (["--", "--tp_size", 2], "choose this when you convert"),
        (["--", "--output_dir", "x"], "before the --"),
        (["--", "--multiple_profile", "enable"], "did you mean --multiple_profiles"),
        (["--", "--context_fmha", "on"], "one of enable, disable"),
    ],
)
def test_bad_flags_stop_it_before_the_slow_step(refused, doubles, flags, said):
    assert said in refused("build", *flags)
    assert not doubles.calls("build")


def change_tensors(change):
    with edited_tensors(Path("trt_ckpt/rank1.safetensors")) as tensors:
        change(tensors)


BAD_CHECKPOINTS = {
    "lacks rank1": lambda: Path("trt_ckpt/rank1.safetensors").unlink(),
    "no transformer.ln_f.weight": lambda: change_tensors(
        lambda t: t.pop("transformer.ln_f.weight")
    ),
    "no lm_head|expected BF16 [66, 128]": lambda: change_tensors(lambda t: t.pop("lm_head.weight")),
    "is F32": lambda: change_tensors(
        lambda t: t.update({"lm_head.weight": t["lm_head.weight"].float()})
    ),
    "silently drop": lambda: change_tensors(lambda t: t.update({"lm_head.bias": torch.ones(66)})),
    "does not match its config": lambda: edit_json(CONFIG, intermediate_size=64),
    "disagree on the attention windows": lambda: edit_json(CONFIG, llmconv_attention_windows=[8]),
    "does not add up": lambda: edit_json(CONFIG, mapping={"world_size": 2}),
    "lacks qwen_type": lambda: edit_json(CONFIG, architecture="Qwen2ForCausalLM"),
    "head size of 16": lambda: llmconv.convert(model_dir=make_model(Path("small")), force=True),
    "need fused attention": lambda: llmconv.convert(
        model_dir=make_model(Path("m"), "mistral", hidden_size=128), dtype="float32", force=True
    ),
}


@pytest.mark.parametrize("said", BAD_CHECKPOINTS)
def test_input_faults_come_before_the_machines(refused, said):
    BAD_CHECKPOINTS[said]()
    assert said.rpartition("|")[2] in refused("build")


def test_a_vocabulary_that_the_runtime_pads_differently(cli, refused, base):
    said = cli("convert", "--model-dir", base, "--pp-size", 2, "--force").err
    assert "`llmconv build` will refuse this layout" in said
    said = refused("build")
    assert "the head has 131 rows, and the runtime expects 132" in said
    layout = said.rpartition("convert again with")[2].split()
    assert "will refuse" not in cli("convert", "--model-dir", base, *layout, "--force").err
    assert (layout, llmconv.build(dry_run=True).dry_run) == (
        ["--tp-size", "2", "--pp-size", "1"],
        True,
    )


def test_the_layout_named_for_a_model_that_only_has_stages():
    falcon = {"num_attention_heads": 71, "num_key_value_heads": 1, "hidden_size": 4544}
    with pytest.raises(llmconv.InputError, match="--tp-size 1 --pp-size 2"):
        planned(pp_size=3, vocab_size=65024, **falcon)
    planned(tp_size=2, pp_size=2, vocab_size=131)  # both pad it to 132


def test_pipeline_stages_cannot_gather_context_logits(cli, refused):
    make_model(Path("even"), hidden_size=128, vocab_size=132)
    llmconv.convert(model_dir="even", pp_size=2, force=True)
    cli("build", "--dry-run")
    Path("r.yaml").write_text(
        "model_dir: even\nconvert: {pp_size: 2}\nbuild: {gather_context_logits: true}"
    )
    for words in (
        "build --gather-context-logits",
        "build -- --gather_all_token_logits",
        "run r.yaml",
    ):
        assert "cannot gather context logits" in refused(*words.split())


@pytest.mark.parametrize("kind", ["learned_absolute", "rope_gpt_neox", "alibi"])
def test_only_alibi_goes_beyond_the_models_positions(kind):
    if kind == "alibi":
        plan = planned({"max_seq_len": 8193}, position_embedding_type=kind)
        assert plan.limits.max_seq_len == 8193
    else:
        with pytest.raises(llmconv.InputError, match="8192 positions"):
            planned({"max_seq_len": 8193}, position_embedding_type=kind)


def test_reduce_fusion_is_refused_only_where_trtllm_build_would_obey_it():
    scaled = {"options": {"extra_args": ["--reduce_fusion", "enable"]}, "residual_multiplier": 0.2}
    assert "--reduce_fusion" in planned(architecture="GraniteForCausalLM", **scaled).flags
    with pytest.raises(llmconv.InputError, match="residual_multiplier"):
        planned(**scaled)


@needs_shared
def test_nvidias_own_checkpoint_passes_the_checks(cli):
    cli(
        "build",
        "--dry-run",
        "--checkpoint-dir",
        SHARED / "conformance/foreign/falcon-7b-style-pp2/checkpoint",
    )


@pytest.mark.parametrize(
    ("version", "settings", "said"),
    [
        ("1.3.0", {}, "--merged-dir MERGED_DIR --runtime trtllm"),
        ("1.1.0", {}, "1.2 or later"),
        ("1.2.0rc4", {}, "1.2 or later"),
        ("1.2.1", {"gpus": 0}, "needs an NVIDIA GPU"),
    ],
)
def test_an_unsuitable_machine(cli, doubles, version, settings, said):
    doubles.install(version)
    doubles.set(**settings)
    assert said in cli("build", code=3).err
    assert not doubles.calls("build")


def test_weights_that_do_not_fit(cli, doubles):
    llmconv.convert(
        model_dir=make_model(Path("wide"), hidden_size=128, vocab_size=4000), force=True
    )
    doubles.set(mebibytes=1)
    assert "larger --tp-size" in cli("build", code=3).err


FAILURES = {
    "first [E] line": ("fails", ""),
    "GPU ran out of memory": ("fails", "OutOfMemory (Requested size was 9 bytes)"),
    "ran out of RAM": ("killed", ""),
    "exited 0 without its output": ("skips a rank", ""),
    "would be wrong": ("", "Provided but not required tensors: {'x.bias'}"),
}


def test_a_failed_build_keeps_its_log_and_the_old_engine(cli, doubles):
    cli("build")
    before, log = Path("trt_engine/llmconv.json").stat().st_ino, Path("trt_engine.build.log")
    for said, (behaviour, line) in FAILURES.items():
        doubles.set(build=behaviour, says=line)
        assert said in cli("build", "--force", code=4).err
        assert "Build TensorRT engine" in log.read_text()
        assert Path("trt_engine/llmconv.json").stat().st_ino == before
        assert not list(Path().glob(".*"))
        log.unlink()


def test_another_converters_surplus_tensors_must_be_redundant(cli, refused, doubles):
    Path("trt_ckpt/llmconv.json").unlink()
    doubles.set(says="Provided but not required tensors: {'embed_positions'}")
    assert json.loads(cli("build", "--json").out)["log"] == "trt_engine/build.log"
    doubles.set(says="Provided but not required tensors: {'embed_positions', 'x.bias'}")
    assert "would be wrong" in cli("build", "--force", code=4).err
    BAD_CHECKPOINTS["silently drop"]()
    assert "lm_head.bias" in refused("build", "--force")


@pytest.mark.parametrize(("stop", "code"), [(None, 4), (signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_hanging_build_is_ended_with_its_workers(doubles, stop, code):
    doubles.set(build="hangs")
    process = start(*LLMCONV, "build", *([] if stop else ["--timeout", 3]))
    wait_for(lambda: doubles.calls("hanging"))
    if stop:
        process.send_signal(stop)
    _, said = process.communicate(timeout=60)
    assert (process.returncode, "Traceback" in said) == (code, False), said
    (call,) = doubles.calls("hanging")
    wait_for(lambda: not is_running(call["pid"]) and not is_running(call["worker"]))
    assert sorted(path.name for path in Path().iterdir()) == ["trt_ckpt", "trt_engine.build.log"]


def test_a_killed_llmconv_takes_trtllm_build_with_it(doubles):
    doubles.set(build="hangs")
    process = start(*LLMCONV, "build")
    wait_for(lambda: doubles.calls("hanging"))
    process.kill()
    process.communicate()
    (call,) = doubles.calls("hanging")
    wait_for(lambda: not is_running(call["pid"]))
    os.kill(call["worker"], signal.SIGKILL)
