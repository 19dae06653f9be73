"""An engine's folder, as the double of trtllm-serve reads it. No real server is started here."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from support.checkpoints import CONFIG, edit_config
from support.forked import run_forked
from support.models import edit_json, make_adapter, make_model, make_tokenizer, read_json
from support.processes import TESTS, run

import llmconv
from llmconv.validate.subjects import launch

TEMPLATE = "{% for message in messages %}{{ message.content }} w7 {% endfor %}"
AS_TUNED = {
    "model_type": "gemma2",
    "words": 131,
    "chat_template": TEMPLATE,
    "stop_ids": [2, 16],
    "may_shrink_windows": False,
    "max_attention_window": [8, 160],
    "enable_block_reuse": False,
}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Windows that differ by layer, and an adapter with its own chat template and stop ids."""
    folder = tmp_path_factory.mktemp("tuned")
    base, adapter = make_model(folder / "base", "gemma2", head_dim=128), folder / "lora"
    make_tokenizer(base, chat_template="the base's")
    make_adapter(adapter, base)
    make_tokenizer(adapter, chat_template=TEMPLATE)
    (adapter / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 16]}))
    (folder / "p.jsonl").write_text(str(list(range(5, 40))))
    inputs = {"model_dir": base, "adapter_dir": adapter}
    llmconv.golden(**inputs, prompts=folder / "p.jsonl", output=folder / "golden")
    return folder


@pytest.fixture(autouse=True)
def _converted(tuned, doubles, _own_folders):
    for name in ("base", "lora"):
        shutil.copytree(tuned / name, name)
    llmconv.convert(model_dir="base", adapter_dir="lora")


def served(command):
    double = shlex.join([sys.executable, str(TESTS / "doubles/trtllm_serve.py")])
    ran = run("sh", "-c", command.replace("trtllm-serve", double))
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout)


def as_the_first_release_wrote_it():
    shutil.rmtree("trt_ckpt/tokenizer")
    windows = {"max_attention_window": read_json(CONFIG)["llmconv_attention_windows"]}
    edit_json(CONFIG, "llmconv_attention_windows", runtime_defaults=windows)
    files = {path.name: path.stat().st_size for path in CONFIG.parent.glob("[cr]*")}
    edit_json(Path("trt_ckpt/llmconv.json"), files=files)


def test_the_folder_is_served_elsewhere_with_the_printed_command_alone(cli, monkeypatch):
    result = cli("build", "--json").json
    assert result["warnings"] == []
    shutil.copytree("trt_engine", "elsewhere/trt_engine", symlinks=True)
    for name in ("base", "lora", "trt_ckpt", "trt_engine"):
        shutil.rmtree(name)
    monkeypatch.chdir("elsewhere")
    assert served(result["serve_command"]) == AS_TUNED
    assert llmconv.inspect("trt_engine").facts["serve_command"] == result["serve_command"]


def test_the_files_for_serving_stay_out_of_trtllm_builds_way(cli, doubles):
    cli("build")
    cli("build", "--force")
    for call in doubles.calls("build"):
        assert call["in_checkpoint"] == [
            "config.json",
            "llmconv.json",
            "rank0.safetensors",
            "tokenizer",
        ]
        assert call["in_output"] == []
    assert "pretrained_config" in read_json(Path("trt_engine/config.json"))


def test_a_dry_runs_command_works_with_windows_and_its_engine_is_served_with_them(cli, caplog):
    ran = cli("build", "--dry-run")
    assert "crash" not in ran.err
    assert run("sh", "-c", ran.out).returncode == 0
    command = llmconv.inspect("trt_engine").facts["serve_command"]
    assert "No such file" in run("sh", "-c", command).stderr
    assert "has no tokenizer" in caplog.text
    assert "has no generation_config.json" in caplog.text
    shutil.copy("base/config.json", "lora")
    assert served(command.replace("HF_MODEL", "lora")) == AS_TUNED


def test_a_checkpoint_of_the_first_release(cli):
    as_the_first_release_wrote_it()
    ran = cli("build", "--dry-run")
    assert "this command will crash on the runtime_defaults" in ran.err
    assert "RuntimeDefaults" in run("sh", "-c", ran.out).stderr
    result = cli("build", "--json").json
    # The inputs that its manifest names are still there, but they may have changed since.
    assert "has no tokenizer" in result["warnings"][0]
    assert "--tokenizer HF_MODEL " in result["serve_command"]
    assert not Path("trt_engine/tokenizer").exists()
    shutil.copy("base/config.json", "lora")
    assert served(result["serve_command"].replace("HF_MODEL", "lora")) == AS_TUNED
    for name in ("llmconv.json", "serve.yaml"):
        Path("trt_engine", name).unlink()
    assert llmconv.inspect("trt_engine").facts["attention_windows"] == [8, 160]


def test_a_tokenizer_beside_another_converters_weights(cli):
    shutil.rmtree("trt_ckpt/tokenizer")
    edit_config()
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copy(f"lora/{name}", "trt_ckpt")
    shutil.copy("lora/chat_template.jinja", "trt_ckpt")
    edit_json(Path("trt_ckpt/tokenizer_config.json"), auto_map={"AutoTokenizer": ["a.B", None]})
    result = cli("build", "--json").json
    assert "--tokenizer trt_engine/tokenizer " in result["serve_command"]
    no_config, own_code = result["warnings"]
    assert "has no tokenizer/config.json" in no_config
    assert "--trust_remote_code" in own_code
    assert "No such file" in run("sh", "-c", result["serve_command"]).stderr
    assert served(result["serve_command"].replace("HF_MODEL", "base")) == AS_TUNED
    assert read_json(Path("trt_engine/generation_config.json"))["eos_token_id"] == [2, 16]


def test_an_engine_with_adapters_is_never_served_with_the_default_lora_cache(cli):
    llmconv.convert(model_dir=make_model(Path("mistral"), "mistral", hidden_size=128), force=True)
    shutil.copy("lora/tokenizer.json", "trt_ckpt/tokenizer")
    lora = "--lora_plugin auto --lora_target_modules attn_q attn_k attn_v --max_lora_rank 128"
    command = cli("build", "--max-batch-size", 4, "--json", "--", *lora.split()).json[
        "serve_command"
    ]
    assert command.endswith("trt_engine/serve.yaml")
    as_built = served(command)
    assert (as_built["adapters_on_the_gpu"], as_built["max_attention_window"]) == (4, [8])
    options = Path("trt_engine/serve.yaml")
    options.write_text("kv_cache_config: {max_attention_window: [8]}")  # as an earlier llmconv's
    assert served(llmconv.inspect("trt_engine").facts["serve_command"]) == as_built
    options.unlink()
    Path("trt_engine/llmconv.json").unlink()  # as trtllm-build alone leaves it
    assert served(llmconv.inspect("trt_engine").facts["serve_command"]) == as_built
    options.write_text("peft_cache_config: {num_device_module_layer: 767}")
    assert "num_device_module_layer: 768" in llmconv.inspect("trt_engine").facts["cannot_serve"]


@pytest.mark.parametrize(
    ("lost", "command"),
    [
        ("merged/tokenizer.json", "convert --model-dir merged --output-dir other"),
        ("trt_ckpt/tokenizer/tokenizer.json", "build --output-dir other"),
        ("trt_engine/tokenizer/chat_template.jinja", "export-triton"),
    ],
)
def test_a_folder_that_lost_a_file_is_not_made_into_one_that_looks_whole(refused, lost, command):
    llmconv.merge(model_dir="base", adapter_dir="lora", output_dir="merged")
    llmconv.build()
    Path("trt_engine/build.log").unlink()
    assert llmconv.inspect("trt_engine").facts["serve_command"]
    Path(lost).unlink()
    assert f"its manifest lists {lost.partition('/')[2]}\n" in refused(*command.split())
    assert bool(llmconv.inspect("trt_engine").facts["serve_command"]) == ("engine" not in lost)


def test_a_wrong_serve_yaml_and_a_broken_one(cli, refused, tuned):
    cli("build")
    options = Path("trt_engine/serve.yaml")
    options.write_text("kv_cache_config:\n  max_attention_window: [8, 160]\n")
    assert "enable_block_reuse: false" in llmconv.inspect("trt_engine").facts["cannot_serve"]
    validating = ["validate", "--golden", tuned / "golden", "--engine-dir", "trt_engine"]
    assert "enable_block_reuse: false" in refused(*validating)
    options.write_text("reviewed: true")
    facts = llmconv.inspect("trt_engine").facts
    assert facts["serve_command"] is None
    assert "max_attention_window: [8, 160]" in facts["cannot_serve"]
    right = "kv_cache_config: {max_attention_window: [8, 160], enable_block_reuse: false"
    options.write_text(right + ", dtype: auto}\ngather_generation_logits: true")
    assert llmconv.inspect("trt_engine").facts["serve_command"]
    for more, key in [("}\ntokenizer: base", "tokenizer"), (", dtype: fp8}", "dtype")]:
        options.write_text(right + more)
        assert f"serve.yaml sets {key}" in refused(*validating)
    broken = ["kv_cache_config: [", "kv_cache_config: {max_attention_window: [0]}", "[1]"]
    unbuildable = ["reviewed: 2025-31-12", "a: !!bool maybe", "[" * 2000 + "]" * 2000]
    for text in [*broken, *unbuildable, "kv_cache_config: &a [*a]"]:
        options.write_text(text)
        assert "trt_engine/serve.yaml" in refused("inspect", "trt_engine")


@pytest.mark.parametrize(
    ("name", "text", "failing"),
    [
        ("build.log", "", None),
        ("tokenizer/chat_template.jinja", "the base's", "wrong_chat_template"),
        ("generation_config.json", '{"eos_token_id": 2}', "wrong_stop_ids"),
        ("serve.yaml", "kv_cache_config: {max_attention_window: [80]}", "layers_with_wrong_window"),
    ],
)
def test_validation_covers_what_the_server_will_read(tuned, monkeypatch, name, text, failing):
    monkeypatch.setattr(launch, "run_logged", run_forked)
    built = llmconv.build()
    Path("trt_engine", name).write_text(text)
    result = llmconv.validate(golden=tuned / "golden", engine_dir="trt_engine")
    passed = {check.name: check.passed for check in result.checks}
    if failing:
        assert (result.verdict, passed[failing]) == ("mismatch", False)
    else:
        assert (result.verdict, result.next_command) == ("verified", built.serve_command)
        assert {"tokenizer_differences", "wrong_chat_template", "wrong_stop_ids"} <= passed.keys()
