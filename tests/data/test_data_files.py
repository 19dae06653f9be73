"""Data sets in every format and in the trainers' shapes, and how they are sampled."""

import bz2
import gzip
import json
import lzma
import math
import tarfile
import zipfile
from collections import Counter
from pathlib import Path

import datasets
import pytest
from support.models import make_model, make_tokenizer, read_json

import llmconv
from llmconv.calibrate.samples import users_samples
from llmconv.data import files
from llmconv.data.samples import SampleTokens, read_data
from llmconv.validate.golden.loading import load_golden

TEMPLATE = (
    "{{ bos_token }} {% for tool in tools or [] %}{{ tool.name }} {% endfor %}"
    "{% for m in messages %}{{ {'system': 'w100', 'user': 'w101', 'assistant': 'w102'}[m.role] }} "
    "{{ m.content }} {% endfor %}{% if add_generation_prompt %}w102{% endif %}"
)
SYSTEM, USER, ASSISTANT = (
    {"role": role, "content": text}
    for role, text in (("system", "w0"), ("user", "w1 w2"), ("assistant", "w3"))
)
CHAT = "<s> w101 w1 w2 w102 w3"
TEXTS = ["NA", "007", 'a, "b"; c\nd', "2024-01-01 is é"]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    import tokenizers

    made = make_tokenizer(tmp_path_factory.mktemp("tokenizer"), chat_template=TEMPLATE)
    made.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    return made


def lines_of(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write(rows, name="rows.jsonl"):
    Path(name).write_text(lines_of(rows))
    return Path(name)


def words_of(path, tokenizer, *columns):
    samples = read_data(path, columns).samples
    ids = (SampleTokens(sample, tokenizer, 131).part() for sample in samples)
    return [" ".join(tokenizer.convert_ids_to_tokens(each)) for each in ids]


def zipped(table, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("rows.jsonl", lines_of(table))


def zipped_on_a_mac(table, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data/", "")
        archive.writestr("data/rows.csv", table.to_pandas().to_csv(index=False))
        archive.writestr("__MACOSX/data/._rows.csv", "\0\5")


def one_arrow_file(table, path):
    table.save_to_disk("saved")
    next(Path("saved").glob("*.arrow")).rename(path)


WRITERS = {
    "rows.jsonl": lambda table, path: table.to_json(path),
    "lines.json": lambda table, path: table.to_json(path),
    "array.json": lambda table, path: path.write_text(json.dumps(list(table))),
    "pretty": lambda table, path: path.write_text(json.dumps(list(table), indent=2)),
    "rows [1].csv": lambda table, path: table.to_pandas().to_csv(path, index=False),
    "excel.CSV": lambda table, path: table.to_pandas().to_csv(
        path, sep=";", index=False, encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "rows.tsv": lambda table, path: table.to_csv(path, sep="\t"),
    "rows.csv.gz": lambda table, path: table.to_pandas().to_csv(path),
    "rows.parquet": lambda table, path: table.to_parquet(path),
    "rows.arrow": one_arrow_file,
    "rows.jsonl.gz": lambda table, path: path.write_bytes(gzip.compress(lines_of(table).encode())),
    "rows.jsonl.bz2": lambda table, path: path.write_bytes(bz2.compress(lines_of(table).encode())),
    "rows.jsonl.xz": lambda table, path: path.write_bytes(lzma.compress(lines_of(table).encode())),
    "rows.zip": zipped,
    "Archive.zip": zipped_on_a_mac,
    "folder": lambda table, path: table.save_to_disk(path),
    "splits": lambda table, path: datasets.DatasetDict(
        {"test": table.select([0]), "train": table}
    ).save_to_disk(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_texts(name, monkeypatch):
    table = datasets.Dataset.from_dict({"id": [1, 2, 3, 4, 5], "text": [*TEXTS, ""]})
    WRITERS[name](table, Path(name))
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("it used the network"))
    assert [sample.text for sample in read_data(Path(name)).samples] == TEXTS


SHAPES = {
    "text": ({"text": "w1 w2", "url": "w9"}, "<s> w1 w2"),
    "text with its own BOS": ({"text": CHAT}, CHAT),
    "messages": ({"messages": [USER, ASSISTANT], "prompt": "w1 w2"}, CHAT),
    "an open chat": ({"messages": [USER]}, "<s> w101 w1 w2 w102"),
    "messages in a string": ({"messages": json.dumps([USER, ASSISTANT])}, CHAT),
    "content in parts": (
        {
            "messages": [
                USER | {"content": [{"type": "image"}, {"type": "text", "text": "w1 w2"}]},
                ASSISTANT,
            ]
        },
        CHAT,
    ),
    "tools and a system column": (
        {"messages": [USER, ASSISTANT], "system": "w0", "tools": '[{"name": "w7"}]'},
        "<s> w7 w100 w0 w101 w1 w2 w102 w3",
    ),
    "ShareGPT": (
        {"conversations": [{"from": "human", "value": "w1 w2"}, {"from": "gpt", "value": "w3"}]},
        CHAT,
    ),
    "ShareGPT with a choice": (
        {
            "conversations": [{"from": "human", "value": "w1 w2"}],
            "chosen": {"from": "gpt", "value": "w3"},
        },
        CHAT,
    ),
    "other spellings of the roles": (
        {
            "conversations": [
                {"from": "Human", "value": "w1 w2"},
                {"from": "chatgpt", "value": "w3"},
            ]
        },
        CHAT,
    ),
    "an input that is a chat": ({"input": [USER], "output": "w3"}, CHAT),
    "an output that is a chat": ({"input": "w1 w2", "output": [ASSISTANT]}, CHAT),
    "pandas' empty cell": ({"instruction": "w1", "input": math.nan, "output": "w3"}, "<s> w1 w3"),
    "a mask of booleans": ({"input_ids": [10, 0], "attention_mask": [True, False]}, "w1"),
    "prompt and completion": ({"prompt": "w1 w", "completion": "2 w3"}, "<s> w1 w2 w3"),
    "the same as chats": ({"prompt": [USER], "completion": [ASSISTANT]}, CHAT),
    "chosen": ({"prompt": [USER], "chosen": [ASSISTANT], "rejected": [SYSTEM]}, CHAT),
    "chosen with its prompt": ({"prompt": "w1 w2", "chosen": [USER, ASSISTANT]}, CHAT),
    "chosen alone": ({"chosen": "w1 w2", "rejected": "w3 w4"}, "<s> w1 w2"),
    "a prompt alone": ({"prompt": "w1 w2", "id": "row-7"}, "<s> w1 w2"),
    "Alpaca": ({"instruction": "w1", "input": "w2", "output": "w3"}, "<s> w1 w2 w3"),
    "Alpaca without input": ({"instruction": "w1", "input": "", "output": "w3"}, "<s> w1 w3"),
    "ids": ({"input_ids": [10, 11], "labels": [-100, 11]}, "w1 w2"),
    "padded ids": ({"input_ids": [0, 10, 11, 0], "attention_mask": [0, 1, 1, 0]}, "w1 w2"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_trainers_rows(shape, tokenizer):
    row, expected = SHAPES[shape]
    assert words_of(write([row]), tokenizer) == [expected]
    if "parts" not in shape:  # a table cannot mix text with lists
        datasets.Dataset.from_list([row]).to_parquet("rows.parquet")
        assert words_of(Path("rows.parquet"), tokenizer) == [expected]


def test_one_file_may_mix_all_the_shapes(tokenizer):
    rows, expected = zip(*SHAPES.values(), strict=True)
    assert words_of(write(rows), tokenizer) == list(expected)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "你好吗", "target": "我很好"},
        {"prompt": "w1 w2", "completions": ["w3 w4"]},
        {"instruction": "w1 w2", "question": "w3 w4", "answer": "w5"},
        {"messages": [USER | {"content": [{"type": "text", "value": "w1"}]}]},
        {"text": "half of \ud83d"},
    ],
)
def test_a_row_is_refused_rather_than_read_in_part(row):
    with pytest.raises(llmconv.InputError, match="line 1"):
        read_data(write([row]))


def test_a_file_is_refused_rather_than_read_in_part():
    with zipfile.ZipFile("two.zip", "w") as archive:
        archive.writestr("README.md", "Read me")
        archive.write(write([{"text": "w1"}]))
    with tarfile.open("rows.tar.gz", "w:gz") as archive:
        archive.add("rows.jsonl")
    Path("commas.csv").write_text("id,text\n1,well, well\n")
    for name in ("two.zip", "rows.tar.gz", "commas.csv"):
        with pytest.raises(llmconv.InputError, match=name):
            read_data(Path(name))


def test_a_template_drops_no_message_in_silence(tmp_path):
    """This one is like LLaVA's: it takes only content in parts, and only two roles."""
    template = (
        "{% for m in messages if m.role in ('user', 'assistant') %}w100 "
        "{% for part in m.content if part.type == 'text' %}{{ part.text }} {% endfor %}{% endfor %}"
    )
    tokenizer = make_tokenizer(tmp_path / "tokenizer", chat_template=template)
    chat = [SYSTEM, USER, ASSISTANT]
    assert words_of(write([{"messages": chat}]), tokenizer) == ["w100 w1 w2 w100 w3"]
    with pytest.raises(llmconv.InputError, match="the role critic"):
        words_of(write([{"messages": [USER, ASSISTANT | {"role": "critic"}]}]), tokenizer)


def test_a_template_that_allows_no_text_beside_a_tool_call(tmp_path):
    template = (
        "{% for m in messages %}{{ raise_exception('both') if m.content and m.tool_calls }}"
        "{{ m.content or m.tool_calls[0].name }} {% endfor %}"
    )
    tokenizer = make_tokenizer(tmp_path / "tokenizer", chat_template=template)
    chat = [USER, {"role": "assistant", "tool_calls": [{"name": "w7"}]}]
    assert words_of(write([{"messages": chat}]), tokenizer) == ["w1 w2 w7"]


def test_a_start_of_several_tokens_is_not_added_twice(tmp_path):
    """GLM begins each text with [gMASK]<sop>, and calls neither its BOS."""
    import tokenizers

    tokenizer = make_tokenizer(tmp_path / "tokenizer")
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="the a $A", special_tokens=[("the", 3), ("a", 4)]
    )
    assert words_of(write([{"text": "the a w1"}, {"text": "w1"}]), tokenizer) == ["the a w1"] * 2


def test_a_table_adds_no_null_keys_to_tools():
    tools = [[{"name": "a", "parameters": {key: "x"}}] for key in ("city", "date")]
    datasets.Dataset.from_dict({"messages": [[USER]] * 2, "tools": tools}).to_parquet("t.parquet")
    assert [sample.tools for sample in read_data(Path("t.parquet")).samples] == tools


@pytest.mark.parametrize(
    "row", [{"article": "w1 w2", "summary": "w3 w4"}, {"prompt": "w1 w2", "summary": "w3 w4"}]
)
def test_unclear_columns_are_refused_until_they_are_chosen(cli, refused, base, row):
    make_tokenizer(base)
    first = next(iter(row))
    words = ["convert", "--model-dir", base, "--quantize", "fp8", "--calibration", write([row])]
    said = refused(*words)
    assert f"{first} and summary" in said
    assert "--calibration-columns" in said
    assert "no column title" in refused(*words, "--calibration-columns", "title")
    said = cli(*words, "--calibration-columns", f"{first},summary").err
    assert f"4 tokens from 1 of 1 row of rows.jsonl (columns {first} and summary)" in said
    llmconv.golden(model_dir=base, prompts="rows.jsonl", prompts_columns="summary", output="g")
    assert load_golden(Path("g")).description.prompts == [[12, 13]]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_tokens_come_from_every_source_and_every_part_of_a_row(suffix, monkeypatch):
    """Two sources take turns. Each row has three parts, with a token of its own for each."""
    monkeypatch.setattr(files, "_POOL_ROWS", 300)
    rows = [{"input_ids": [3 * (n % 2) + at // 400 for at in range(1200)]} for n in range(1000)]
    path = Path(f"rows.{suffix}")
    write(rows) if suffix == "jsonl" else datasets.Dataset.from_list(rows).to_parquet(path)
    data = read_data(path)
    assert (len(data.samples), data.rows) == (300, 1000)
    samples = users_samples(data, None, 131, 4096)
    assert 65_000 < samples.tokens <= 65_536
    counts = Counter(token for ids in samples.ids for token in ids)
    assert all(0.1 < counts[token] / samples.tokens < 0.24 for token in range(6))
    assert users_samples(read_data(path), None, 131, 4096) == samples


def test_little_more_is_tokenized_than_is_kept(tokenizer, monkeypatch):
    Path("book.txt").write_text(" ".join(f"w{n // 6000}" for n in range(600_000)))
    made, encode = [], type(tokenizer).encode

    def counting(self, *given, **named):
        made.extend(ids := encode(self, *given, **named))
        return ids

    monkeypatch.setattr(type(tokenizer), "encode", counting)
    samples = users_samples(read_data(Path("book.txt")), tokenizer, 131, 4096)
    assert len(made) < 1.02 * samples.tokens
    assert 0 not in made  # no word was cut in two
    assert len(set(made)) > 60  # of the book's hundred stretches


def test_the_training_file_serves_as_prompts(cli, base):
    make_tokenizer(base)
    write({"text": f"w{n % 100} " * (2 + 7 * n)} for n in range(200))
    llmconv.convert(model_dir=base)
    words = ["validate", "--model-dir", base, "--checkpoint-dir", "trt_ckpt", "--json"]
    ran = cli(*words, "--prompts", "rows.jsonl")
    assert len(ran.json["prompts"]) == 16
    assert "16 of 200 rows" in ran.err


def test_a_file_past_the_limit_is_refused_unread(refused, base):
    with Path("huge.jsonl").open("wb") as file:
        file.truncate(files.MOST_BYTES + 1)
    words = ["convert", "--model-dir", base, "--quantize", "fp8", "--calibration", "huge.jsonl"]
    assert "limit of 4.0 GB" in refused(*words)


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.jsonl.gz", "a.json", "empty"])
def test_a_damaged_file_is_refused(refused, base, name):
    Path(name).mkdir() if name == "empty" else Path(name).write_bytes(b"[{PAR1")
    assert name in refused("golden", "--model-dir", base, "--prompts", name, "--output", "g")


def test_the_manifest_counts_the_tokens_of_a_parquet_file(tmp_path):
    make_tokenizer(model := make_model(tmp_path / "model"), chat_template=TEMPLATE)
    datasets.Dataset.from_list([{"messages": [USER, ASSISTANT]}] * 3).to_parquet("chats.parquet")
    llmconv.convert(model_dir=model, quantize="fp8", calibration="chats.parquet")
    assert read_json(Path("trt_ckpt/llmconv.json"))["calibration"]["tokens"] == 18
