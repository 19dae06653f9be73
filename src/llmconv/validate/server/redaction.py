"""Hides the API key in a server's words, even where it is escaped, encoded or shown in part."""

import base64
import html
import re
from collections.abc import Iterator
from urllib.parse import unquote

_HIDDEN = "[key]"
_FRAGMENT = 4  # characters; servers often show a key's last four
# A key such as "token-abc123" must not hide the word "token" in every message.
_PLAIN_WORD, _FRAGMENT_OF_PLAIN_WORD = re.compile(r"[A-Za-z][a-z]*[.,:;]?"), 8
_LAYERS = 3  # of encodings, one inside another
_NUMERIC_ESCAPE = re.compile(r"\\+(?:u00|x)([0-9a-fA-F]{2})")


def without_key(text: str, key: str) -> str:
    """Replace each word that holds a fragment of the key, as it stands or once it is decoded."""

    def shown(match: re.Match[str]) -> str:
        word = match.group()
        is_plain = _PLAIN_WORD.fullmatch(word)
        size = _FRAGMENT_OF_PLAIN_WORD if is_plain else _FRAGMENT
        fragments = {key[start : start + size].lower() for start in range(len(key) - size + 1)}
        readings = {word}
        for _ in range(0 if is_plain else _LAYERS):
            readings |= {decoded for reading in readings for decoded in _decodings(reading)}
        searched = " ".join(readings).lower()
        return _HIDDEN if any(fragment in searched for fragment in fragments) else word

    return re.sub(r"\S+", shown, text).replace(key, _HIDDEN)  # a key may be shorter than a fragment


def _decodings(word: str) -> Iterator[str]:
    """Yield the word with one layer of encoding removed: escapes, base64 or hexadecimal."""
    unescaped = _NUMERIC_ESCAPE.sub(lambda match: chr(int(match[1], 16)), word)
    yield re.sub(r"[\\\0]", "", html.unescape(unquote(unescaped)))  # UTF-16 leaves the zeros
    # The encoded part may begin anywhere in the word, so every alignment is tried.
    letters = re.sub(r"[^A-Za-z0-9+/_-]", "", word)
    for start in range(4):
        whole_groups = (letters[start:] + "AAA")[: (len(letters[start:]) + 3) // 4 * 4]
        yield base64.urlsafe_b64decode(whole_groups).decode("ascii", "ignore")
    digits = re.sub(r"[^0-9a-fA-F]", "", word)
    for start in range(2):
        yield bytes.fromhex("".join(re.findall("..", digits[start:]))).decode("ascii", "ignore")
