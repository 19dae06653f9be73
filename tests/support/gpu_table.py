"""A pytest plugin that ends `make test-gpu` with one Markdown table, to paste into an issue."""

import re
from dataclasses import dataclass

import llmconv

_SHOWN = re.compile(r"GPU \d+|driver|Python|tensorrt|tensorrt_llm|torch|transformers|peft")
_KEPT_AT_EACH_END = 250  # of a long detail. The end of a log names the error


@dataclass
class _Row:
    outcome: str = "interrupted"
    seconds: float = 0
    detail: str = ""


class Table:
    """Has a row for each of `doctor`'s findings on GPUs and versions, and one for each test.

    A test that passes says what it measured, with record_property("detail", text).
    """

    def __init__(self, doctor):
        self._machine = {item.name: item.detail for item in doctor.machine}
        self._rows = {}

    def pytest_runtest_logreport(self, report):
        row = self._rows.setdefault(report.head_line.removeprefix("test_"), _Row())
        row.seconds += report.duration
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            row.outcome, row.detail = "**failed**", crash.message if crash else report.longreprtext
        elif report.skipped:
            row.outcome, row.detail = "skipped", report.longrepr[2].removeprefix("Skipped: ")
        elif report.when == "call":
            row.outcome, row.detail = "passed", dict(report.user_properties).get("detail", "")

    def pytest_unconfigure(self, config):
        """This comes after pytest's own summary, and after Ctrl-C too."""
        versions = {"llmconv": llmconv.__version__}
        versions |= {name: text for name, text in self._machine.items() if _SHOWN.fullmatch(name)}
        lines = ["", "| Check | Outcome | Seconds | Details |", "|---|---|--:|---|"]
        lines += [f"| {_cell(name)} | | | {_cell(text)} |" for name, text in versions.items()]
        lines += [
            f"| {_cell(name)} | {row.outcome} | {row.seconds:.0f} | {_cell(row.detail)} |"
            for name, row in self._rows.items()
        ]
        config.get_terminal_writer().line("\n".join(lines))


def _cell(text):
    """Return the text on one line, with nothing in it that Markdown would act on."""
    text = " ".join(text.split())
    if len(text) > 2 * _KEPT_AT_EACH_END:
        text = f"{text[:_KEPT_AT_EACH_END]} ... {text[-_KEPT_AT_EACH_END:]}"
    return re.sub(r"[\\`*<>|&~$@#\[]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
