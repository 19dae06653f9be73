"""Markdown, sized for a GitHub job summary."""

import re

from llmconv.results import ValidationResult
from llmconv.text import figure, printable

_SHOWN = 10
_MARKUP = re.compile(r"[\\`*_\[\]<>&|~$#@!]|:(?=\S)|(?<=www)\.")


def render(result: ValidationResult) -> str:
    lines = [
        f"## llmconv: {result.verdict}",
        "",
        f"**{_text(result.summary)}**",
        "",
        f"- Subject: {_text(str(result.subject_dir))}, {result.precision}",
        f"- Reference: {_text(result.reference)}",
        f"- Positions: {result.prompt_positions} in prompts, {result.decode_positions} decoded",
        *(f"- **{_text(cause)}**" for cause in result.causes),
        "",
        "| Check | Value | Bound | Result | Would pass with |",
        "|---|---|---|---|---|",
    ]
    for check in result.checks:
        bound = f"{'at most' if check.comparison == '<=' else 'at least'} {figure(check.bound)}"
        outcome = "pass" if check.passed else "**FAIL**"
        cells = (check.name, figure(check.value), bound, outcome, check.would_pass or "")
        lines.append(f"| {' | '.join(cells)} |")
    if result.disagreements:
        lines += [
            "",
            "| Prompt | Position | After | Expected | Found | Margin |",
            "|---|---|---|---|---|---|",
        ]
    for item in result.disagreements[:_SHOWN]:
        texts = " | ".join(_text(f'"{text}"') for text in (item.context, item.expected, item.found))
        lines.append(
            f"| {item.prompt} | {item.position} ({item.phase}) | {texts} | {figure(item.margin)} |"
        )
    lines += ["", *(f"- {_text(note)}" for note in result.notes)]
    return "\n".join(lines) + "\n"


def _text(text: str) -> str:
    """Character references are never markup, inside a table or out."""
    return _MARKUP.sub(
        lambda match: f"&#{ord(match.group())};", printable(text).replace("\n", "\\n")
    )
