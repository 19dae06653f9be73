"""What `validate` prints: a line for each topic by default, and every check with --verbose."""

import re
from pathlib import Path

import pytest
from support.models import make_adapter, make_tokenizer, read_json
from support.quantized import make_quantizable, write_samples

import llmconv
from llmconv.text import figure

TOPICS = ["weights", "settings", "outputs", "adapter", "tokenizer"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("summary")
    base, tuned = make_quantizable(folder / "base"), {"adapter_dir": folder / "lora"}
    make_tokenizer(base)
    make_adapter(folder / "lora", base, strength=0.04)
    samples = write_samples(folder / "samples")
    llmconv.golden(**tuned, prompts=samples, output=folder / "golden")
    llmconv.convert(**tuned, output_dir=folder / "float")
    llmconv.convert(**tuned, output_dir=folder / "fp8", quantize="fp8", calibration=samples)
    llmconv.convert(model_dir=base, output_dir=folder / "bare")
    return folder


@pytest.fixture
def validate(made, cli):
    """Returns what was printed, and the same run's result from its JSON report."""

    def run(checkpoint, *flags, code=0):
        words = ["--golden", made / "golden", "--checkpoint-dir", made / checkpoint, *flags]
        out = cli("validate", *words, "--report", "r.json", code=code).out
        return out, read_json(Path("r.json"))

    return run


def lines_of_topics(out, result):
    """By topic, in the order printed: its first line, and the lines that continue it."""
    names = "|".join(topic["name"] for topic in result["topics"])
    found = re.findall(rf"^(  ({names}) .*(?:\n   .*)*)", out, re.MULTILINE)
    assert [name for _, name in found] == [topic["name"] for topic in result["topics"]]
    return {name: text.splitlines() for text, name in found}


def table_rows(out, result):
    """The words of each row of the table of checks."""
    names = {check["name"] for check in result["checks"]}
    rows = (line.split() for line in out.splitlines())
    return [row for row in rows if len(row) == 5 and row[0] in names]


def test_a_pass_is_the_verdict_and_one_line_for_each_topic(validate):
    out, result = validate("float")
    lines, topics = out.splitlines(), lines_of_topics(out, result)
    assert (result["verdict"], lines[0]) == ("verified", result["summary"])
    assert list(topics) == TOPICS
    assert [[line] for line in lines[1 : 1 + len(TOPICS)]] == list(topics.values())
    for topic in result["topics"]:
        (line,) = topics[topic["name"]]
        assert line.split(maxsplit=2) == [topic["name"], "pass", topic["text"]]
    # Then come only the reference, the notes and the next command.
    assert len(lines) == 1 + len(TOPICS) + 1 + len(result["notes"]) + 1
    assert lines[-1].endswith(result["next_command"])
    assert not [check for check in result["checks"] if re.search(rf"\b{check['name']}\b", out)]


def test_the_cost_of_quantization_is_shown_by_default(validate):
    out, result = validate("fp8")
    cost, topics = result["quantization"], lines_of_topics(out, result)
    assert list(topics) == [*TOPICS, "quantization"]
    budget = next(c["bound"] for c in result["checks"] if c["name"] == "quantization_kl")
    for shown in (
        cost["scheme"],
        f"{cost['kl']:.2g}",
        f"{budget:g}",
        f"{cost['top1_agreement']:.1%}",
        f"{cost['perplexity'] / cost['reference_perplexity'] - 1:+.1%}",
        f"{cost['adapter_effect_left']:.0%}",
    ):
        assert shown in " ".join(topics["quantization"])
    assert not table_rows(out, result)


@pytest.mark.parametrize(
    ("words", "failing"),
    [
        (["bare"], {"weights", "outputs", "adapter"}),
        (["fp8", "--max-kl", 1e-5], {"quantization"}),
    ],
    ids=["wrong weights", "over budget"],
)
def test_a_failed_check_is_shown_in_full_under_its_topic(validate, words, failing):
    out, result = validate(*words, code=1)
    topics = lines_of_topics(out, result)
    assert (result["verdict"], out.splitlines()[0]) == ("mismatch", result["summary"])
    assert {name for name, lines in topics.items() if lines[0].split()[1] == "FAIL"} == failing
    assert result["causes"]
    assert all(text in out for text in result["causes"] + result["fixes"])
    for check in result["checks"]:
        lines = [line for line in topics[check["topic"]] if re.search(rf"\b{check['name']} ", line)]
        if check["passed"]:
            assert not lines
        else:
            (line,) = lines
            parts = (figure(check["value"]), figure(check["bound"]), check["description"])
            assert all(part in line for part in parts)
    assert not table_rows(out, result)


@pytest.mark.parametrize(("checkpoint", "code"), [("fp8", 0), ("bare", 1)])
def test_verbose_adds_the_table_of_all_checks(validate, checkpoint, code):
    brief, _ = validate(checkpoint, code=code)
    out, result = validate(checkpoint, "--verbose", code=code)
    assert set(brief.splitlines()) < set(out.splitlines())
    outcomes = {True: "pass", False: "FAIL"}
    assert table_rows(out, result) == [
        [c["name"], figure(c["value"]), c["comparison"], figure(c["bound"]), outcomes[c["passed"]]]
        for c in result["checks"]
    ]
    assert all(check["name"] in out for check in result["not_run"])


def test_the_json_has_every_check_without_verbose(cli, made):
    words = ["validate", "--golden", made / "golden", "--checkpoint-dir", made / "float", "--json"]
    result = cli(*words).json
    assert result | {"created": ""} == cli(*words, "--verbose").json | {"created": ""}
    assert [topic["name"] for topic in result["topics"]] == TOPICS
    assert {check["topic"] for check in result["checks"]} == set(TOPICS)
    names = {check["name"] for check in result["checks"]}
    assert names >= {"wrong_weight_rows", "wrong_settings", "kl", "hidden_error", "wrong_stop_ids"}
