"""The code blocks and the inline code of the README and the manual."""

import re
import textwrap
from dataclasses import dataclass

from support.processes import TESTS

PAGES = [TESTS.parent / "README.md", *sorted((TESTS.parent / "docs").glob("*.md"))]
_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Code:
    page: str
    language: str | None  # None for inline code
    text: str


def _code_in(page):
    text = page.read_text()
    for language, body in _BLOCK.findall(text):
        yield Code(page.name, language, textwrap.dedent(body))
    for span in re.findall(r"`([^`]+)`", _BLOCK.sub("", text)):
        yield Code(page.name, None, " ".join(span.replace(r"\|", "|").split()))


CODE = list(dict.fromkeys(code for page in PAGES for code in _code_in(page)))
INLINE = [code for code in CODE if code.language is None]


def blocks(*languages):
    found = [code for code in CODE if code.language in languages]
    assert found, f"the manual has no block of {languages}"
    return found


def matches(pattern, codes):
    """Return each match with its page. Finding none means that the pattern has gone stale."""
    found = [(code.page, match) for code in codes for match in re.finditer(pattern, code.text)]
    assert found, f"nothing in the manual matches {pattern}"
    return found
