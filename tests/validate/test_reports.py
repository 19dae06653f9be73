"""What a failure says, and the reports."""

import errno
import html
import json
import os
import re
import shlex
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from support.models import edited_tensors, make_adapter, make_tokenizer
from support.moments import when
from support.quantized import make_quantizable, write_samples

import llmconv
from llmconv.validate import comparison

REPORTS = ["r.json", "r.xml", "r.md", "r.html"]
FLAGS = [word for name in REPORTS for word in ("--report", name)]
VALIDATE = ["validate", "--model-dir", "base", "--checkpoint-dir", "trt_ckpt"]
WIDE = ["--max-kl", 99, "--max-logit-error", 99, "--min-top1", 0, "--max-hidden-error", 99]


def validate(**options):
    Path("p.jsonl").write_text("[5, 6, 7]")
    return llmconv.validate(
        model_dir="base", checkpoint_dir="trt_ckpt", prompts="p.jsonl", **options
    )


def spoil(factor=1.5):
    with edited_tensors(Path("trt_ckpt/rank0.safetensors")) as tensors:
        tensors["transformer.layers.1.mlp.proj.weight"] *= factor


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

    assert json.loads(Path("r.json").read_text()) == ran.json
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


def test_the_page_leads_with_its_plots_and_sums_up_wrong_weights(base):
    llmconv.convert(model_dir=base)
    with edited_tensors(Path("trt_ckpt/rank0.safetensors")) as tensors:
        names = [name for name in tensors if name.endswith(("mlp.proj.weight", "mlp.fc.weight"))]
        for name in names:
            tensors[name] = tensors[name].flip(0)
    result = validate(report="r.html")
    assert len(result.weight_faults) == len(names) > 3
    page = Path("r.html").read_text()
    header, rest = page.split("</header>")
    assert f"{len(names)} tensors are wrong" in header
    assert "mlp.proj.weight" not in header
    assert "more tensor" not in header
    assert "<code>llmconv convert --force</code>" in header
    assert "failed checks: wrong_weight_rows" in rest
    assert rest.rindex("<svg") < rest.index("mlp.proj.weight")
    shown = Page(re.sub(r"(?s)<details>.*?</details>", "", rest)).text
    assert f"transformer.layers.*.mlp.proj.weight0-{len(names) // 2 - 1}" in shown
    assert not any(name in shown for name in names)
    assert all(name in rest for name in names)


def test_a_failure_leads_with_its_cause_and_no_bound_can_hide_it(cli, base):
    cli("convert", "--model-dir", base)
    with edited_tensors(Path("trt_ckpt/rank0.safetensors")) as tensors:
        fc, gate = (f"transformer.layers.1.mlp.{name}.weight" for name in ("fc", "gate"))
        tensors[fc], tensors[gate] = tensors[gate], tensors[fc]
    printed = cli(*VALIDATE, code=1).out
    summary, cause, _, fix = printed.splitlines()[:4]
    assert summary.startswith("mismatch")
    assert cause.startswith(f"  cause  {fc} on rank 0 differs")
    assert fix == "  fix    convert the model again with `llmconv convert --force`"
    assert "--max" not in printed
    assert cli(*VALIDATE, *WIDE, "--json", code=1).json["verdict"] == "mismatch"


def test_a_flag_is_suggested_for_a_near_miss_and_every_report_says_so(cli, base):
    cli("convert", "--model-dir", base)
    checks = {check["name"]: check for check in cli(*VALIDATE, "--json").json["checks"]}
    error = checks["max_logit_error"]["value"]
    assert "would admit" not in cli(*VALIDATE, "--max-logit-error", error / 3, code=1).out
    printed = cli(*VALIDATE, "--max-logit-error", error / 1.5, code=1).out
    flag = next(line for line in printed.splitlines() if "would admit" in line).split(": ")[1]
    assert f"(bounds overridden: {flag})" in cli(*VALIDATE, *shlex.split(flag), *FLAGS).out
    assert all(flag in Path(name).read_text() for name in REPORTS)


def test_reports_say_what_was_checked_and_when(cli, base, adapter):
    make_tokenizer(base)
    cli("convert", "--adapter-dir", adapter)
    result = cli(*VALIDATE, "--adapter-dir", adapter, "--revision", "v1", *FLAGS, "--json").json
    answer = result["answers"][0]
    assert answer["expected"] == answer["found"]
    assert len(answer["found"].split()) == 16
    assert result["version"] == llmconv.__version__
    wanted = [str(base), str(adapter), result["created"][:10], result["version"], "v1 is ignored"]
    wanted += ["mean KL divergence", "the subject has no tokenizer"]
    wanted.append(next(word for word in answer["found"].split() if word[0] == "w"))
    for name in REPORTS:
        report = html.unescape(Path(name).read_text())
        assert [text for text in wanted if text not in report] == [], name


def test_another_adapter_is_not_called_the_bare_base(cli, base, adapter):
    make_adapter(Path("other"), base, strength=0.05, seed=7)
    cli("convert", "--adapter-dir", "other")
    result = cli(*VALIDATE, "--adapter-dir", adapter, "--json", code=1).json
    assert "it has another adapter" in result["causes"][0]
    assert "this is the bare base" not in " ".join(result["causes"])


def verdicts():
    suite = ElementTree.parse("r.xml").find("testsuite")
    return {
        json.loads(Path("r.json").read_text())["verdict"],
        "verified" if suite.get("failures") == "0" else "error",
        Path("r.md").read_text().split()[2],
        Page(Path("r.html").read_text()).text.split()[1],
    }


@pytest.mark.slow_except("words0-*", "*-3", "*-4")
@pytest.mark.parametrize(
    ("words", "code"),
    [
        (["--checkpoint-dir", "./gone"], 2),
        (["--max-kl", "-1"], 2),
        (["--nonsense"], 2),
        (["--prompts", "gone.txt"], 2),
        (["--runtime", "trtllm"], 2),
        (["--device", "cuda"], 3),
        ([], 4),
    ],
)
def test_an_error_turns_an_earlier_green_report_red(cli, base, monkeypatch, words, code):
    cli("convert", "--model-dir", base)
    cli(*VALIDATE, *FLAGS)
    assert verdicts() == {"verified"}
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(comparison, "compare", lambda *_: 1 / 0)
    cli(*VALIDATE, *FLAGS, "--report=new.md", *words, code=code)
    assert verdicts() == {"error"}
    assert f"(exit {code})" in Path("r.md").read_text()
    assert not Path("new.md").exists()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mine.json", '{"verdict": "guilty", "summary": "mine"}'),
        ("notes.md", "## llmconv: my notes"),
        ("base/special_tokens_map.json", "{}"),
    ],
)
def test_a_report_replaces_no_other_file(refused, base, name, text):
    Path(name).write_text(text)
    words = ["validate", "--model-dir", base, "--merged-dir", base, "--report", name]
    assert "is not a report" in refused(*words)
    assert Path(name).read_text() == text


def test_a_report_replaces_no_file_that_arrives_during_the_run(base):
    llmconv.convert(model_dir=base)
    arrival = when("reference: float32", lambda: Path("r.md").write_text("mine"))
    with arrival, pytest.raises(llmconv.InputError):
        validate(report="r.md")
    assert Path("r.md").read_text() == "mine"


def test_a_report_is_written_through_a_link_but_not_over_a_pipe(refused, base):
    llmconv.convert(model_dir=base)
    Path("empty.md").touch()
    Path("link.md").symlink_to("empty.md")
    validate(report="link.md")
    assert Path("empty.md").read_text().startswith("## llmconv: verified")
    os.mkfifo("pipe.md")
    assert "cannot be written as a file" in refused(*VALIDATE, "--report", "pipe.md")


def test_a_full_disk_leaves_no_green_report(cli, base, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    llmconv.convert(model_dir=base)
    validate(report=REPORTS)
    monkeypatch.setattr(Path, "write_bytes", fail)
    cli(*VALIDATE, *FLAGS, "--checkpoint-dir", "./gone", code=2)
    assert {Path(name).read_text() for name in REPORTS} == {""}


def test_a_report_is_red_while_the_run_could_still_be_killed(cli, base, monkeypatch):
    cli("convert", "--model-dir", base)
    cli(*VALIDATE, *FLAGS)
    seen = []
    with when("the revision v1 is ignored", lambda: seen.append(verdicts())):  # as inputs open
        validate(report=REPORTS, revision="v1")
    assert seen == [{"error"}]


def test_a_recipe_that_fails_earlier_turns_its_report_red(cli, base):
    Path("recipe.yaml").write_text(f"model_dir: base\nvalidate: {{report: {REPORTS}}}\n")
    words = ["run", "recipe.yaml", "--until", "validate"]
    cli(*words)
    cli(*words, "--set", "convert.tp_size=3", code=2)
    assert verdicts() == {"error"}
    cli(*words)  # nothing else changed, but the reports must be written again
    assert verdicts() == {"verified"}


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("", ["--set", "convert.tp_size=0"]),
        ("", ["--until", "deploy"]),
        ("", ["--nonsense"]),
        ("model_dir: twice", []),
        ("\tbuild: [", []),
    ],
)
def test_a_recipe_that_is_refused_turns_its_report_red(cli, base, more, words):
    Path("p.jsonl").write_text("[5, 6, 7]")
    recipe = "model_dir: base\nvalidate: {prompts: p.jsonl, report: r.json}\n"
    Path("r.yaml").write_text(recipe, "utf-16")
    cli("run", "r.yaml", "--until", "validate")
    Path("r.yaml").write_text(recipe + more, "utf-8" if words else "utf-16")
    cli("run", "r.yaml", *words, "--dry-run", code=2)
    assert json.loads(Path("r.json").read_text())["verdict"] == "verified"
    cli("run", "r.yaml", *words, code=2)
    assert json.loads(Path("r.json").read_text())["verdict"] == "error"


def test_the_page_says_when_its_plots_leave_out_the_quantization():
    model, samples = make_quantizable(Path("model")), write_samples(Path("samples"))
    llmconv.convert(model_dir=model, quantize="fp8", calibration=samples)
    llmconv.golden(model_dir=model, prompts=samples, output="golden")
    for reference in ({"model_dir": model, "prompts": samples}, {"golden": "golden"}):
        result = llmconv.validate(**reference, checkpoint_dir="trt_ckpt", report="r.html")
        is_exact = max(position.error for position in result.positions) < 1e-3
        assert ("a run without quantization" in Path("r.html").read_text()) == is_exact
        assert is_exact == ("golden" not in reference)
