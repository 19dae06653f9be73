"""The built-in prompts, and the user's prompt files."""

import json
from pathlib import Path

import pytest
from support.models import (
    edit_json,
    make_model,
    make_tokenizer,
)

import llmconv
from llmconv.data.samples import read_data
from llmconv.validate.golden.loading import load_golden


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
        ("p.txt", b'{"text": "the a"}\n{"text": "w1 w2", "id": 7}\n'),
        ("p.jsonl", '{"text": "the a"}\r\n\r\n{"text": "w1 w2"}'.encode("utf-8-sig")),
    ],
)
def test_prompt_files_as_people_save_them(name, data):
    Path(name).write_bytes(data)
    assert [sample.text for sample in read_data(Path(name)).samples] == ["the a", "w1 w2"]


def test_a_long_prompt_is_cut_to_what_fits(base):
    Path("p.jsonl").write_text(json.dumps([1] * 400))
    result = llmconv.validate(model_dir=base, merged_dir=base, prompts="p.jsonl")
    assert (result.verdict, result.prompt_positions) == ("verified", 159)
    assert "cut to the 159 tokens" in result.notes[0]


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
        (b'[1]\n{"txt": "a"}', "cannot tell which columns of p.jsonl line 2"),
        (b"[1]\n[131]", "outside the vocabulary"),
        (b'{"text": "a"}', "no tokenizer"),
        (b'{"messages": [{"role": "user", "content": "a"}], "tools": 5}', "tools is not a list"),
        (b"caf\xe9", "not UTF-8"),
        ("[1]".encode("utf-16"), "save it as UTF-8"),
        (b'{"text": ["a"]}', "line 1 is not a prompt"),
        (b'{"messages": [{"content": "a"}]}', "each have a role"),
    ],
)
def test_bad_prompts(refused, base, data, said):
    Path("p.jsonl").write_bytes(data)
    assert said in refused("golden", "--model-dir", base, "--prompts", "p.jsonl", "--output", "g")
