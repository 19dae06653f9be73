"""No verdict, report or export outlives a change to what it was made from."""

import os
import shutil
from pathlib import Path

import pytest
from support.models import edit_json, lora, make_adapter, make_tokenizer, read_json
from support.moments import when
from support.quantized import SAMPLES, make_quantizable, write_samples

import llmconv
from llmconv.files.folders import local_folder
from llmconv.store.manifest import InputSnapshot

VALIDATING = """
output_dir: out
validate: {prompts: prompts, report: c.json}
validate_engine: {prompts: prompts, report: e.json}
build: {gather_context_logits: true}
"""
MERGING = "model_dir: base\nadapter_dir: alice" + VALIDATING
SERVING = "model_dir: base\nserve_adapters: [alice, bob]" + VALIDATING
PROMPTS = [list(range(start, start + 20)) for start in (5, 40, 80)]


@pytest.fixture(scope="module")
def _inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("staleness")
    base = make_quantizable(folder / "base", "mistral", num_hidden_layers=1)
    make_tokenizer(base, chat_template="{{ messages }}")
    for seed, name in enumerate(("alice", "bob")):
        make_adapter(folder / name, base, strength=0.05, seed=seed)
    write_samples(folder / "prompts", PROMPTS)
    return folder


@pytest.fixture(autouse=True)
def _own_copy(_inputs, tmp_path):
    shutil.copytree(_inputs, tmp_path, dirs_exist_ok=True)
    Path("r.yaml").write_text(MERGING)


def run(until="validate", **overrides):
    """The stages that did their work, those of the served adapters included."""
    result = llmconv.run("r.yaml", until=until, overrides=overrides)
    assert not result.failed
    stages = [*result.stages, *(stage for each in result.adapters for stage in each.stages)]
    return [stage.stage for stage in stages if stage.verdict != "not run" and not stage.reused]


def flip_a_bit(name):
    """Near the end of the file, which keeps its size and its modification time."""
    path = Path(name)
    before, data = path.stat(), bytearray(path.read_bytes())
    data[-2] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def green():
    return {path.name for path in Path().glob("*.json") if read_json(path)["verdict"] == "verified"}


@pytest.mark.parametrize("hashed_whole", [1 << 22, 1000], ids=["small", "large"])
def test_an_edited_output_is_written_again(hashed_whole, monkeypatch):
    monkeypatch.setattr("llmconv.store.fingerprints._HASHED_WHOLE", hashed_whole)
    monkeypatch.setattr("llmconv.store.fingerprints._SAMPLE_BYTES", 1)
    assert [run("convert"), run("convert")] == [["merge", "convert"], []]
    for stage, name in [
        ("merge", "out/merged/model.safetensors"),
        ("merge", "out/merged/chat_template.jinja"),
        ("convert", "out/trt_ckpt/rank0.safetensors"),
        ("convert", "out/trt_ckpt/tokenizer/tokenizer.json"),
    ]:
        right = Path(name).read_bytes()
        flip_a_bit(name)
        assert (run("convert")[:1], Path(name).read_bytes() == right) == ([stage], True)
    edit_json(Path("out/trt_ckpt/llmconv.json"), attention_windows=[9])
    assert run("convert") == ["convert"]


def test_an_edited_engine_is_built_again(doubles, forked):
    run(None)
    for name in ("serve.yaml", "tokenizer/chat_template.jinja"):
        flip_a_bit(f"out/trt_engine/{name}")
        assert run(None)[:1] == ["build"]


def test_an_edited_export_is_written_again():
    Path("r.yaml").write_text(SERVING)
    for_triton = {"export_lora.triton": True, "convert.dtype": "float16"}
    run("convert", **for_triton)
    flip_a_bit("out/trt_lora/bob/model.lora_weights.npy")
    assert run("convert", **for_triton) == ["export-lora"]


@pytest.mark.parametrize("name", ["normalizer.json", "words.dat"])
def test_every_file_that_a_merge_copies_counts(name):
    edit_json(Path("base/tokenizer_config.json"), auto_map={"AutoTokenizer": ["own.Own", None]})
    Path("base/own.py").write_text("FILE = 'words.dat'")
    for text in ("{}", "[]"):
        Path("base", name).write_text(text)
        assert (run("merge"), Path("out/merged", name).read_text()) == (["merge"], text)


def test_a_digest_is_what_stored_manifests_hold():
    names = ["config.json", "rank0.safetensors", "tokenizer/a/b", "tokenizer/c.py", "own.py"]
    for name in [*names, "serve.yaml", "llmconv.json", "x.npy", "dict.txt", "build.log"]:
        Path("folder", name).parent.mkdir(parents=True, exist_ok=True)
        Path("folder", name).write_text(name)
    Path("folder/large.bin").write_bytes(bytes(range(251)) * 20000)
    assert (
        InputSnapshot.of("model", local_folder("folder")).record().digest
        == "4fae0b69e2efd4bb3d5443f11f76fb10"
    )


def test_data_counts_as_it_was_read():
    def edit():
        write_samples(Path("samples"), SAMPLES[::-1])
        write_samples(Path("prompts"), PROMPTS[::-1])

    write_samples(Path("samples"))
    with when("stage merge", edit):
        run(**{"convert.kv_cache_dtype": "fp8", "convert.calibration": "samples"})
    again = run(**{"convert.kv_cache_dtype": "fp8", "convert.calibration": "samples"})
    assert again == ["convert", "validate"]


@pytest.mark.parametrize("name", ["prompts", "golden"])
def test_a_reference_that_was_edited_during_an_earlier_stage_is_not_up_to_date(name):
    llmconv.golden(model_dir="base", adapter_dir="alice", prompts="prompts", output="golden")
    reference = {"validate.prompts": None, f"validate.{name}": name}
    with when("stage convert", lambda: flip_a_bit(name) if name == "golden" else edit_prompts()):
        run(**reference)
    assert not llmconv.run("r.yaml", until="validate", overrides=reference).stages[2].reused


def edit_prompts():
    write_samples(Path("prompts"), PROMPTS[1:])


@pytest.mark.parametrize("key", ["convert.calibration", "validate.prompts"])
def test_data_from_a_pipe(key):
    def from_a_pipe(rows):
        source, sink = os.pipe()
        os.write(sink, write_samples(Path("rows"), rows).read_bytes())
        os.close(sink)
        with os.fdopen(source):
            return run(key.partition(".")[0], **more, **{key: f"/dev/fd/{source}"})

    Path("r.yaml").write_text(SERVING.replace("alice, bob", "alice"))
    more = {"convert.quantize": "fp8"} if key == "convert.calibration" else {}
    worked = [bool(from_a_pipe(rows)) for rows in (PROMPTS, PROMPTS, PROMPTS[::-1])]
    assert worked == [True, False, True]


CHANGES = {
    "edited": lambda: flip_a_bit("trt_ckpt/rank0.safetensors"),
    "cut": lambda: os.truncate("trt_ckpt/rank0.safetensors", 5000),
    "added": lambda: Path("trt_ckpt/tokenizer/added_tokens.json").write_text("{}"),
    "gone": lambda: shutil.rmtree("trt_ckpt"),
    "replaced": lambda: shutil.copytree(Path("trt_ckpt").rename("old"), "trt_ckpt"),
    "export": lambda: flip_a_bit("trt_lora/alice/adapter_model.safetensors"),
    "reference": lambda: flip_a_bit("alice/adapter_model.safetensors"),
}


@pytest.mark.slow_except("cut", "added", "export")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_during_a_validation_is_exit_4(change):
    llmconv.convert(model_dir="base")
    llmconv.export_lora(model_dir="base", adapter_dir="alice")
    options = {"model_dir": "base", "adapter_dir": "alice", "prompts": "prompts"}
    options |= {"checkpoint_dir": "trt_ckpt", "lora_dir": "trt_lora/alice", "report": "c.json"}
    with when("reference:", lambda: Path("trt_ckpt/validate.log").write_text("a log may grow")):
        assert llmconv.validate(**options).verified
    with when("the reference is reused", CHANGES[change]), pytest.raises(llmconv.RunError) as error:
        llmconv.validate(**options)
    assert ("changed while" in error.value.message, green()) == (True, set())


@pytest.mark.slow_except("trt_ckpt*")
@pytest.mark.parametrize("name", ["trt_ckpt/rank0.safetensors", "trt_engine/serve.yaml"])
def test_a_change_during_a_quantized_engines_validation_is_exit_4(name, doubles, forked):
    llmconv.convert(model_dir="base", quantize="int8")
    llmconv.build()
    with when("reference:", lambda: flip_a_bit(name)), pytest.raises(llmconv.RunError) as error:
        llmconv.validate(model_dir="base", prompts="prompts", engine_dir="trt_engine")
    assert f"{name} changed while" in error.value.message


def test_a_checkpoint_that_changes_after_its_stage_fails_the_recipe(doubles):
    with (
        when("stage build", lambda: flip_a_bit("out/trt_ckpt/rank0.safetensors")),
        pytest.raises(llmconv.RunError, match="changed while"),
    ):
        run("build")
    assert green() == set()


def test_a_folder_that_lost_its_tokenizer_is_a_mismatch():
    llmconv.convert(model_dir="base")
    shutil.rmtree("trt_ckpt/tokenizer")
    result = llmconv.validate(model_dir="base", prompts="prompts", checkpoint_dir="trt_ckpt")
    assert (result.verdict, "tokenizer/" in result.causes[0]) == ("mismatch", True)


def test_reports_are_red_from_the_start_and_come_back_if_nothing_changed(doubles, forked):
    Path("r.yaml").write_text(SERVING.replace("alice, bob", "alice"))
    run(None)
    every, seen = {"c.json", "e.json", "c-alice.json", "e-alice.json", "c-copy.json"}, []
    shutil.copy("c-alice.json", "c-copy.json")
    with when("stage convert", lambda: seen.append(green())):  # what a kill would leave
        assert run(None) == []
    assert (seen, green()) == ([{"c-copy.json"}], every)
    assert (run("convert"), green()) == ([], every)
    assert run("validate", **{"convert.dtype": "float16"})
    assert green() == every - {"e.json", "e-alice.json"}
    run("convert")
    assert green() == {"c-copy.json"}


@pytest.mark.slow_except("json")
@pytest.mark.parametrize("kind", ["json", "md", "html", "xml"])
def test_a_refused_adapter_leaves_no_green_report(kind):
    Path("alice").rename("é_1")
    Path("r.yaml").write_text(SERVING.replace("alice, bob", "é_1").replace(".json", f".{kind}"))
    run()
    shutil.rmtree("out")
    make_adapter(Path("é_1"), Path("base").absolute(), lora(use_dora=True))
    with pytest.raises(llmconv.InputError):
        run()
    assert "not verified" in Path(f"c-é_1.{kind}").read_text()


def test_a_report_that_would_replace_a_users_file_stops_the_recipe_at_once(refused):
    Path("r.yaml").write_text(SERVING)
    write_samples(Path("c-bob.json"))
    assert "c-bob.json exists" in refused("run", "r.yaml", "--until", "validate")


def test_a_dropped_adapter_leaves_no_export_and_no_report():
    Path("r.yaml").write_text(SERVING)
    run()
    assert run(serve_adapters=["alice"]) == []
    assert (os.listdir("out/trt_lora"), green()) == (["alice"], {"c.json", "c-alice.json"})
    assert not Path("c-bob.json").exists()
    Path("out/trt_lora/alice/notes.txt").write_text("mine")
    shutil.copytree("bob", "out/trt_lora/own")
    run(serve_adapters=None)
    assert os.listdir("out/trt_lora/alice") == ["notes.txt"]
    assert sorted(os.listdir("out/trt_lora/own")) == sorted(os.listdir("bob"))


def test_an_export_that_is_an_input_is_not_removed():
    Path("r.yaml").write_text(SERVING)
    run("convert")
    with pytest.raises(llmconv.InputError, match="holds the input"):
        run("merge", serve_adapters=None, adapter_dir="out/trt_lora/alice")
    assert Path("out/trt_lora/alice/adapter_model.safetensors").exists()
