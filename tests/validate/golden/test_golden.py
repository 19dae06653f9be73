"""Golden files, and the cache of recorded references."""

import multiprocessing
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers
from support.models import (
    edit_json,
    make_adapter,
    make_model,
    make_tokenizer,
)

import llmconv
from llmconv.validate.golden import cache
from llmconv.validate.golden.loading import load_golden

CHECKPOINT = ["--checkpoint-dir", "trt_ckpt"]


def test_a_golden_file_needs_no_model(cli, refused, base, adapter):
    words = [
        "golden",
        "--model-dir",
        base,
        "--adapter-dir",
        adapter,
        "--output",
        "new/g.safetensors",
    ]
    recorded = cli(*words, "--json").json
    assert recorded["noise"]["bfloat16"]["kl"] > 10 * recorded["noise"]["float16"]["kl"] > 0
    assert "--force" in refused(*words)
    assert "never replaced" in refused(*words[:-1], base / "model.safetensors", "--force")
    cli("merge", "--model-dir", base, "--adapter-dir", adapter)
    cli("convert", "--model-dir", "merged-bf16")
    shutil.rmtree(base)
    shutil.rmtree(adapter)
    for subject in (CHECKPOINT, ["--merged-dir", "merged-bf16"]):
        result = cli("validate", "--golden", "new/g.safetensors", *subject, "--json").json
        assert result["prompt_positions"] >= 512
        assert result["decode_positions"] == 60


def test_a_golden_file_is_small(tmp_path):
    make_adapter(tmp_path / "lora", make_model(tmp_path / "base"))
    assert llmconv.golden(adapter_dir="lora", output="golden").total_bytes < 1e6


@pytest.mark.slow
def test_a_golden_file_stays_small_with_a_large_vocabulary(tmp_path):
    model = make_model(tmp_path / "model", hidden_size=16, vocab_size=128256)
    assert llmconv.golden(model_dir=model, output="golden").total_bytes < 5e6
    assert len(np.unique(load_golden(Path("golden")).columns)) == 128256


@pytest.mark.parametrize(
    ("other", "said"),
    [
        ({"vocab_size": 140}, "vocabulary"),
        ({"family": "qwen2"}, "architecture"),
        ({"num_hidden_layers": 3}, "layer count"),
    ],
)
def test_a_golden_file_of_another_model(cli, refused, base, other, said):
    cli(
        "golden",
        "--model-dir",
        make_model(Path("other"), hidden_size=128, **other),
        "--output",
        "golden",
    )
    cli("convert", "--model-dir", base)
    for subject in (CHECKPOINT, ["--merged-dir", base]):
        assert said in refused("validate", "--golden", "golden", *subject)


def test_files_that_are_no_golden_files(cli, refused, base):
    cli("convert", "--model-dir", base)
    cli("golden", "--model-dir", base, "--output", "golden")
    whole = Path("golden").read_bytes()
    damaged = {
        "is truncated": whole[:-9],
        "golden format 7": whole.replace(b'format\\": 2', b'format\\": 7'),
        "do not fit together": whole.replace(b"exact.rest", b"exact.pest"),
        "not a golden file": (base / "model.safetensors").read_bytes(),
    }
    for said, data in damaged.items():
        Path("golden").write_bytes(data)
        assert said in refused("validate", "--golden", "golden", *CHECKPOINT)


def was_reused(cli, *words, code=0):
    return "reused from the cache" in cli(*words, code=code).err


def test_a_reference_is_recorded_once(cli, base, adapter):
    cli("convert", "--adapter-dir", adapter)
    words = ["validate", "--adapter-dir", adapter, *CHECKPOINT]
    assert not was_reused(cli, *words, "--no-cache")
    first = cli(*words, "--json")
    second = cli(*words, "--json")
    assert ["reused" in ran.err for ran in (first, second)] == [False, True]
    assert first.json["checks"] == second.json["checks"]
    assert "reference:" not in second.err
    assert not was_reused(cli, *words, "--no-cache")

    Path("p.jsonl").write_text("[5, 6, 7]")
    assert not was_reused(cli, *words, "--prompts", "p.jsonl")
    cli("convert", "--adapter-dir", adapter, "--dtype", "float16", "--force")
    assert not was_reused(cli, *words)  # that takes runs which the first recording lacks
    make_adapter(adapter, base, seed=9)  # retrained into the same folder
    assert not was_reused(cli, *words, code=1)


def test_the_cache_is_bounded_and_may_be_damaged_or_unwritable(cli, base, monkeypatch):
    folder = Path(os.environ["XDG_CACHE_HOME"]) / "llmconv/references"
    words = ["validate", "--model-dir", base, "--merged-dir", base, "--prompts", "p.jsonl"]
    for token in (5, 6, 7):
        Path("p.jsonl").write_text(f"[{token}, 8]")
        cli(*words)
        size = max(path.stat().st_size for path in folder.iterdir())
        monkeypatch.setattr(cache, "MOST_BYTES", 2.5 * size)
    assert len(list(folder.iterdir())) == 2
    assert was_reused(cli, *words)
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:-5])
    assert not was_reused(cli, *words)
    monkeypatch.setenv("XDG_CACHE_HOME", str(base / "config.json"))
    assert not was_reused(cli, *words)


def test_a_cached_recording_with_one_wrong_value_is_recorded_again(cli, base):
    Path("p.jsonl").write_text("[5, 6, 7]")
    words = ["validate", "--model-dir", base, "--merged-dir", base, "--prompts", "p.jsonl"]
    cli(*words)
    (path,) = Path(os.environ["XDG_CACHE_HOME"]).rglob("*.safetensors")
    logits = load_golden(path).traces["exact"].logits.tobytes()
    path.write_bytes(path.read_bytes().replace(logits, bytes(4) + logits[4:]))
    assert [was_reused(cli, *words), was_reused(cli, *words)] == [False, True]


def test_a_tokenizer_that_fails_to_load_is_not_cached_and_proves_nothing(cli, base, monkeypatch):
    def fail(*_, **__):
        raise ImportError("install sentencepiece")

    make_tokenizer(base, chat_template="{{ messages }}")
    edit_json(base / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    Path("p.jsonl").write_text("[5, 6, 7]")
    cli("convert", "--model-dir", base)
    words = ["validate", "--model-dir", base, *CHECKPOINT, "--prompts", "p.jsonl"]
    with monkeypatch.context() as patch:
        patch.setattr(transformers.AutoTokenizer, "from_pretrained", fail)
        cli(*words)  # equal files need not load
        Path("trt_ckpt/tokenizer/chat_template.jinja").write_text("another")
        assert cli(*words, "--json", code=1).json["verdict"] == "inconclusive"
    assert "chat template is not the reference's" in cli(*words, code=1).out


def test_what_a_killed_run_left_of_a_golden_file_is_removed(base, monkeypatch):
    def die(*_):
        os._exit(137)

    Path("p.jsonl").write_text("[5, 6, 7]")
    recording = {"model_dir": base, "prompts": "p.jsonl", "output": "golden", "force": True}
    llmconv.golden(**recording)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", die)
        child = multiprocessing.get_context("fork").Process(target=llmconv.golden, kwargs=recording)
        child.start()
        child.join()
    assert (child.exitcode, bool(list(Path().glob(".golden*")))) == (137, True)
    llmconv.golden(**recording)
    assert list(Path().glob(".golden*")) == []
