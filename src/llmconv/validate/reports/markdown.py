"""Markdown, sized for a GitHub job summary."""

import re
from collections.abc import Sequence

from llmconv.results import ValidationResult
from llmconv.text import figure, printable
from llmconv.validate.reports.context import context_lines

_SHOWN = 10
_MARKUP = re.compile(r"[\\`*_\[\]<>&|~$#@!]|:(?=\S)|(?<=www)\.")


def render(result: ValidationResult) -> str:
    lines = [f"## llmconv: {result.verdict}", "", f"**{_text(result.summary)}**", ""]
    lines += [f"- **Cause:** {_text(cause)}" for cause in result.causes]
    lines += [f"- **Fix:** {_text(fix)}" for fix in result.fixes]
    lines += [f"- {label}: {_text(text)}" for label, text in context_lines(result)]
    checks = []
    for check in result.checks:
        bound = f"{'at most' if check.comparison == '<=' else 'at least'} {figure(check.bound)}"
        outcome = "pass" if check.passed else "**FAIL**"
        outcome += f"; would pass with {check.would_pass}" if check.would_pass else ""
        checks.append((check.name, figure(check.value), bound, outcome, check.description))
    checks += [(check.name, "", "", "not run", _text(check.reason)) for check in result.not_run]
    lines += _table(("Check", "Value", "Bound", "Result", "Meaning"), checks)
    answers = [(a.prompt, *_quoted(a.context, a.expected, a.found)) for a in result.answers]
    lines += _table(
        ("Prompt", "After", "The reference answers", "The subject answers"), answers[:_SHOWN]
    )
    disagreements = [
        (
            d.prompt,
            f"{d.position} ({d.phase})",
            *_quoted(d.context, d.expected, d.found),
            figure(d.margin),
        )
        for d in result.disagreements[:_SHOWN]
    ]
    lines += _table(("Prompt", "Position", "After", "Expected", "Found", "Margin"), disagreements)
    return "\n".join(lines) + "\n"


def _table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    cells = (headings, ["---"] * len(headings), *rows) if rows else ()
    return ["", *(f"| {' | '.join(map(str, row))} |" for row in cells)]


def _quoted(*texts: str) -> list[str]:
    return [_text(f'"{text}"') for text in texts]


def _text(text: str) -> str:
    """Escape markup with character references, which work both inside and outside tables."""
    return _MARKUP.sub(
        lambda match: f"&#{ord(match.group())};", printable(text).replace("\n", "\\n")
    )
