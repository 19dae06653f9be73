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
_NUMBERS = {16: r"\b(?:0x)?[0-9a-f]{2}\b", 10: r"\b[0-9]{2,3}\b", 8: r"\b[0-7]{2,3}\b"}


def without_key(text: str, key: str) -> str:
    """Replace each word that holds a fragment of the key, as it stands or once it is decoded.

    If the text lists the key one character or one byte at a time, all of it is replaced.
    """

    def shown(match: re.Match[str]) -> str:
        word = match.group()
        is_plain = _PLAIN_WORD.fullmatch(word)
        size = _FRAGMENT_OF_PLAIN_WORD if is_plain else _FRAGMENT
        readings = {word}
        for _ in range(0 if is_plain else _LAYERS):
            readings |= {decoded for reading in readings for decoded in _decodings(reading)}
        searched = " ".join(readings).lower()
        return _HIDDEN if any(part in searched for part in _fragments(key, size)) else word

    hidden = re.sub(r"\S+", shown, text).replace(key, _HIDDEN)  # a key may be very short
    letters = re.sub(r"\W", "", key).lower()
    listed = " ".join(re.sub(r"\W", "", reading) for reading in _listings(hidden.lower())).lower()
    return _HIDDEN if any(part in listed for part in _fragments(letters, _FRAGMENT)) else hidden


def _fragments(key: str, size: int) -> set[str]:
    return {key[start : start + size].lower() for start in range(len(key) - size + 1)}


def _listings(text: str) -> Iterator[str]:
    """Yield what the text's single characters spell, and what its numbers spell as bytes."""
    yield "".join(re.findall(r"\b\w\b", text))
    for base, pattern in _NUMBERS.items():
        yield "".join(chr(int(number, base)) for number in re.findall(pattern, text))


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
