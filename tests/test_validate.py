"""Golden files, prompts, bounds and reports."""

import json
import shlex
import shutil
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from markdown_it import MarkdownIt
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
from llmconv.validate.golden.file import EXACT, load_golden

CHECKPOINT = ["--checkpoint-dir", "trt_ckpt"]


def spoil(factor=1.5):
    with edited_tensors(Path("trt_ckpt/rank0.safetensors")) as tensors:
        tensors["transformer.layers.1.mlp.proj.weight"] *= factor


def test_the_streamed_reference_is_transformers_with_live_peft(tmp_path, base):
    live = make_adapter(tmp_path / "lora", base)
    Path("p.jsonl").write_text("[5, 6, 7]\n[9, 8, 7, 6, 5, 4, 3, 11, 12]\n")  # so one is padded
    llmconv.golden(model_dir=base, adapter_dir="lora", prompts="p.jsonl", output="golden")
    golden = load_golden(Path("golden"))
    expected = np.concatenate([logits(live, torch.tensor([p.fed]))[0] for p in golden.rows.prompts])
    assert (
        np.abs(golden.traces[EXACT].logits - np.take_along_axis(expected, golden.columns, 1)).max()
        < 1e-4
    )
    for index, prompt in enumerate(golden.rows.prompts):
        first = golden.rows.row(index, len(prompt.ids) - 1)
        assert tuple(expected[first : first + 16].argmax(-1)) == prompt.continuation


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


def test_a_golden_file_stays_small_with_a_large_vocabulary(tmp_path):
    model = make_model(tmp_path / "model", hidden_size=16, vocab_size=128256)
    assert llmconv.golden(model_dir=model, output="golden").total_bytes < 20e6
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
        "golden format 7": whole.replace(b'format\\": 1', b'format\\": 7'),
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


def test_the_printed_bounds_would_pass(cli, base):
    cli("convert", "--model-dir", base)
    spoil(1.1)
    words = ["validate", "--model-dir", base, *CHECKPOINT]
    line = next(line for line in cli(*words, code=1).out.splitlines() if "would admit" in line)
    assert "verified" in cli(*words, *shlex.split(line.partition(": ")[2])).out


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
        chat_template="{% for m in messages %}<s> {{ m.content }} "
        "{% endfor %}{% if add_generation_prompt %}a{% endif %}",
    )
    lines = [
        {"text": "the w0"},
        {"messages": [{"role": "user", "content": "w1"}]},
        {"input_ids": [7, 8]},
    ]
    Path("p.jsonl").write_text("\n".join(map(json.dumps, lines)))
    llmconv.golden(model_dir=base, prompts="p.jsonl", output="golden")
    assert load_golden(Path("golden")).description.prompts == [[3, 9], [1, 10, 4], [7, 8]]


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"\n", "no prompts"),
        (b"[1]\n{oops", "line 2 is not valid JSON"),
        (b'[1]\n{"txt": "a"}', "line 2 is not a prompt"),
        (b"[1]\n[131]", "outside the vocabulary"),
        (json.dumps([1] * 160).encode(), "at most 159 fit"),
        (b'{"text": "a"}', "no tokenizer"),
        (b"caf\xe9", "not UTF-8"),
    ],
)
def test_bad_prompts(refused, base, data, said):
    Path("p.jsonl").write_bytes(data)
    assert said in refused("golden", "--model-dir", base, "--prompts", "p.jsonl", "--output", "g")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not {"src", "href"} & dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def test_every_report_keeps_text_as_text(cli, base):
    hostile = "<script>alert(1)</script> a|b \x1b[31m ]]>"
    make_tokenizer(base)
    Path("p.txt").write_text(" ".join([hostile] * 8))
    cli("convert", "--model-dir", base)
    spoil(-3)
    subject = Path("trt_ckpt").rename("<b>[x](y)*&")
    reports = [
        word for name in ("r.json", "r.xml", "r.md", "a/r.html") for word in ("--report", name)
    ]
    ran = cli(
        "validate",
        "--model-dir",
        base,
        "--checkpoint-dir",
        subject,
        "--prompts",
        "p.txt",
        *reports,
        "--json",
        code=1,
    )

    assert json.loads(Path("r.json").read_text()) | {"warnings": []} == ran.json
    assert hostile in ran.json["prompts"][0]
    suite = ElementTree.parse("r.xml").find("testsuite")
    assert int(suite.get("failures")) == len(suite.findall("testcase/failure")) > 1
    assert "<script>alert(1)</script>" in suite.find("system-out").text
    markdown = MarkdownIt().enable("table").render(Path("r.md").read_text())
    for page in (Page(markdown), Page(Path("a/r.html").read_text())):
        assert not {"script", "b", "a", "em"} & set(page.tags)
        assert "<script>alert(1)</script> a|b \\x1b[31m ]]>" in page.text
        assert str(subject) in page.text
        assert "layer 1, in the MLP" in page.text
    assert page.tags.count("svg") == 2
    assert page.tags.count("circle") == len(ran.json["layers"]) + len(ran.json["positions"])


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
