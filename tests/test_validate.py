"""The reference, golden files, their cache, prompts and bounds."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support.models import (
    edit_json,
    edited_tensors,
    load,
    logits,
    make_adapter,
    make_model,
    make_tokenizer,
)

import llmconv
from llmconv.hf.live.streaming import StreamedModel
from llmconv.hf.prompt_file import read_prompts
from llmconv.validate.golden import cache
from llmconv.validate.golden.file import EXACT, load_golden
from llmconv.validate.judge import bounds

CHECKPOINT = ["--checkpoint-dir", "trt_ckpt"]


def test_the_streamed_reference_is_transformers_with_live_peft(tmp_path, base):
    live = make_adapter(tmp_path / "lora", base)
    Path("p.jsonl").write_text("[5, 6, 7]\n[9, 8, 7, 6, 5, 4, 3, 11, 12]\n")  # so one is padded
    llmconv.golden(model_dir=base, adapter_dir="lora", prompts="p.jsonl", output="golden")
    assert_is_the_live_model(load_golden(Path("golden")), live)


def assert_is_the_live_model(golden, live):
    expected = np.concatenate([logits(live, torch.tensor([p.fed]))[0] for p in golden.rows.prompts])
    assert (
        np.abs(golden.traces[EXACT].logits - np.take_along_axis(expected, golden.columns, 1)).max()
        < 1e-4
    )
    for index, prompt in enumerate(golden.rows.prompts):
        first = golden.rows.row(index, len(prompt.ids) - 1)
        assert tuple(expected[first : first + 16].argmax(-1)) == prompt.continuation


@pytest.mark.parametrize("family", ["mistral", "falcon", "gpt2", "gpt_neox", "opt"])
def test_blocks_of_rows_and_runs_of_tokens_change_nothing(tmp_path, monkeypatch, family):
    """Against from_pretrained with live PEFT, with limits so small that everything is split."""
    monkeypatch.setattr("llmconv.weights.torch_io._BLOCK_ELEMENTS", 1500)
    monkeypatch.setattr("llmconv.weights.torch_io._FEWEST_ROWS", 1)
    monkeypatch.setattr("llmconv.hf.live.long_inputs.TOKENS_AT_ONCE", 16)
    monkeypatch.setattr("llmconv.hf.live.long_inputs.SCORES_AT_ONCE", 4000)
    settings = {"falcon": {"activation": "relu"}, "gpt_neox": {"hidden_act": "relu"}}
    base = make_model(tmp_path / "base", family, **settings.get(family, {}))
    live = make_adapter(tmp_path / "lora", base)
    Path("p.jsonl").write_text(f"{list(range(5, 75))}\n{list(range(60, 99))}\n")
    llmconv.golden(adapter_dir="lora", prompts="p.jsonl", output="golden")
    assert_is_the_live_model(load_golden(Path("golden")), live)
    llmconv.convert(adapter_dir="lora", tp_size=2)
    assert llmconv.validate(golden="golden", checkpoint_dir="trt_ckpt").verified


def test_the_reference_holds_one_layer_at_a_time(tmp_path, monkeypatch):
    model, held, loaded = (
        make_model(tmp_path / "model", num_hidden_layers=6),
        [],
        StreamedModel.loaded,
    )

    def watching(self, parameters):
        held.append(sum(parameter.numel() for parameter in self.module.parameters()))
        return loaded(self, parameters)

    monkeypatch.setattr(StreamedModel, "loaded", watching)
    llmconv.golden(model_dir=model, output="golden")
    assert len(held) > 6
    assert max(held) == 0  # as each part begins to load, nothing else is in memory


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


@pytest.mark.parametrize(
    "words",
    [
        ["--model-dir", "base"],
        CHECKPOINT,
        ["--model-dir", "base", "--golden", "g", *CHECKPOINT],
        ["--model-dir", "base", "--merged-dir", "base", *CHECKPOINT],
        ["--golden", "g", "--prompts", "p", *CHECKPOINT],
        ["--model-dir", "base", *CHECKPOINT, "--report", "r.pdf"],
        ["--model-dir", "base", *CHECKPOINT, "--report", "base/config.json"],
        ["--model-dir", "base", *CHECKPOINT, "--runtime", "trtllm"],
        ["--model-dir", "base", *CHECKPOINT, "--min-top1", "95"],
    ],
)
def test_wrong_usage(cli, refused, base, words):
    cli("convert", "--model-dir", base)
    assert refused("validate", *words).startswith("error: ")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_never_falls_back_to_the_cpu(cli, base):
    assert (
        "--device cuda needs a GPU"
        in cli("golden", "--model-dir", base, "--output", "g", "--device", "cuda", code=3).err
    )
    cli("validate", "--model-dir", base, "--merged-dir", base, "--device", "cuda", code=3)


def test_a_dtype_that_is_too_noisy_is_inconclusive(cli, tmp_path):
    model = make_model(tmp_path / "model", "gpt_neox", torch.float16)
    with edited_tensors(
        model / "model.safetensors"
    ) as tensors:  # a large common part, as in Pythia
        tensors[
            next(name for name in tensors if name in ("embed_out.weight", "lm_head.weight"))
        ] += 40
    cli("convert", "--model-dir", model, "--dtype", "float16")
    cli("validate", "--model-dir", model, *CHECKPOINT)
    cli("convert", "--model-dir", model, "--dtype", "bfloat16", "--force")
    result = cli("validate", "--model-dir", model, *CHECKPOINT, "--json", code=1).json
    assert result["verdict"] == "inconclusive"
    assert "--dtype float16" in result["causes"][0]


def test_a_folder_is_judged_by_its_contents(cli, base):
    cli("convert", "--model-dir", base)
    words = ["validate", "--model-dir", base, *CHECKPOINT]
    assert "warning" not in cli(*words).err
    edit_json(base / "config.json", use_cache=False)
    assert "names other files" in cli(*words).err
    Path("trt_ckpt/llmconv.json").write_text("{")
    assert "so it is ignored" in cli(*words).err
    Path("trt_ckpt/llmconv.json").unlink()
    assert "warning" not in cli(*words).err


def lengths(model):
    llmconv.golden(model_dir=model, output="golden", force=True)
    return [
        (len(prompt.ids), len(prompt.continuation))
        for prompt in load_golden(Path("golden")).rows.prompts
    ]


def test_a_built_in_prompt_passes_the_window_where_that_is_affordable(tmp_path):
    model = make_model(
        tmp_path / "model", "mistral", sliding_window=300, max_position_embeddings=99999
    )
    assert lengths(model) == [(128, 16)] * 4 + [(364, 16)]
    edit_json(model / "config.json", sliding_window=50000)
    llmconv.convert(model_dir=model)
    notes = llmconv.validate(model_dir=model, checkpoint_dir="trt_ckpt").notes
    assert any("attention window of 50000 tokens, so it was not tested" in note for note in notes)


def test_no_continuation_crosses_longropes_original_length(tmp_path):
    scaling = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
    model = make_model(
        tmp_path / "model", "phi3", rope_scaling=scaling, original_max_position_embeddings=40
    )
    assert set(lengths(model)) == {(30, 10), (104, 10)}
    Path("p.jsonl").write_text("\n".join(json.dumps([7] * (n - 1) + [9]) for n in (35, 40, 41)))
    llmconv.convert(model_dir=model)
    for subject in ({"checkpoint_dir": "trt_ckpt"}, {"merged_dir": model}):
        result = llmconv.validate(model_dir=model, prompts="p.jsonl", **subject)
        assert (result.verdict, result.decode_positions) == ("verified", 4 + 0 + 15)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("p.txt", b"the a\n\nw1 w2"),
        ("p.txt", "\ufeffthe a\r\nw1 w2\r\n\r\n".encode()),
        ("p.txt", "the a\r\nw1 w2\r\n".encode("utf-16")),
        ("p.txt", b'{"text": "the a"}\n{"prompt": "w1 w2", "id": 7}\n'),
        ("p.jsonl", b'"the a"\n\n{"text": "w1 w2"}'),
        ("p.json", b'[\n  "the a",\n  {"text": "w1 w2"}\n]'),
    ],
)
def test_prompt_files_as_people_save_them(name, data):
    Path(name).write_bytes(data)
    assert [entry.text for entry in read_prompts(Path(name))] == ["the a", "w1 w2"]


def test_text_chat_and_ids(base):
    make_tokenizer(
        base,
        chat_template="{% for tool in tools or [] %}{{ tool.name }} {% endfor %}"
        "{% for m in messages %}<s> {{ m.content }} "
        "{% endfor %}{% if add_generation_prompt %}a{% endif %}",
    )
    lines = [
        {"text": "the w0"},
        {"messages": [{"role": "user", "content": "w1"}]},
        {"input_ids": [7, 8]},
        {"messages": [{"role": "user", "content": "w1"}], "tools": [{"name": "w5"}]},
        {"messages": [{"role": "user", "content": "w1"}], "tools": '[{"name": "w6"}]'},
    ]
    Path("p.jsonl").write_text("\n".join(map(json.dumps, lines)))
    llmconv.golden(model_dir=base, prompts="p.jsonl", output="golden")
    assert load_golden(Path("golden")).description.prompts == [
        [3, 9],
        [1, 10, 4],
        [7, 8],
        [14, 1, 10, 4],
        [15, 1, 10, 4],
    ]


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"\n", "no prompts"),
        (b"[1]\n{oops", "line 2 is not valid JSON"),
        (b'[1]\n{"txt": "a"}', "line 2 is not a prompt"),
        (b"[1]\n[131]", "outside the vocabulary"),
        (json.dumps([1] * 160).encode(), "at most 159 fit"),
        (b'{"text": "a"}', "no tokenizer"),
        (b'{"messages": [{"role": "user", "content": "a"}], "tools": 5}', "tools on p.jsonl"),
        (b"caf\xe9", "not UTF-8"),
    ],
)
def test_bad_prompts(refused, base, data, said):
    Path("p.jsonl").write_bytes(data)
    assert said in refused("golden", "--model-dir", base, "--prompts", "p.jsonl", "--output", "g")


def test_a_merged_folder_with_a_wrong_config_fails(base):
    other = shutil.copytree(base, Path("other"))
    edit_json(other / "config.json", "rope_parameters", rope_theta=500.0)
    assert load(other).config.to_dict() != load(base).config.to_dict()
    result = llmconv.validate(model_dir=base, merged_dir=other)
    assert (result.verdict, result.first_divergence.part) == ("mismatch", "attention")


def test_a_reference_that_disagrees_with_itself_is_refused(refused, base, adapter, monkeypatch):
    monkeypatch.setattr("peft.tuners.lora.Linear.merge", lambda *_: None)
    words = ["--model-dir", base, "--adapter-dir", adapter, "--merged-dir", base]
    assert "cannot be a reference" in refused("validate", *words)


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


def test_a_large_model_runs_fewer_tokens_on_the_cpu(base, adapter, monkeypatch):
    monkeypatch.setattr(bounds, "_LARGE_MODEL", 0)
    for given, verdict in ((adapter, "verified"), (None, "mismatch")):
        llmconv.convert(model_dir=base, adapter_dir=given, force=True)
        result = llmconv.validate(adapter_dir=adapter, checkpoint_dir="trt_ckpt")
        assert (result.verdict, result.prompt_positions, result.decode_positions) == (
            verdict,
            96,
            6,
        )
        assert "adapter_missing_in_logits" in [check.name for check in result.not_run]
    assert "bare base" in result.causes[0]
    assert llmconv.golden(adapter_dir=adapter, output="golden").positions == 572


def test_hidden_states_are_compared_whatever_the_mlp_is_called(tmp_path):
    model = make_model(tmp_path / "model", "mpt")  # its MLP is "ffn"
    result = llmconv.validate(model_dir=model, merged_dir=model)
    assert result.verified
    assert "hidden_error" in [check.name for check in result.checks]


def test_a_check_that_cannot_run_is_listed(tmp_path):
    model = make_model(tmp_path / "model", "mamba")  # it has neither attention nor an MLP
    result = llmconv.validate(model_dir=model, merged_dir=model)
    assert result.verified
    assert "hidden_error" in [check.name for check in result.not_run]
