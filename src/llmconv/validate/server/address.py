"""The server's address and API key. No error here ever prints a secret."""

import ipaddress
import os
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from llmconv.errors import InputError
from llmconv.events import warn

KEY_VARIABLE = "OPENAI_API_KEY"
_ROUTE = re.compile(r"(/v1(/(chat/completions|completions|models))?)?/*$")
_VISIBLE_ASCII = re.compile(r"[!-~]+")
_EXAMPLE = "write it like http://localhost:8000"


@dataclass(frozen=True)
class Address:
    root: str  # what comes before /v1
    is_exposed: bool  # whether requests cross a network unencrypted


def parse_address(url: str) -> Address:
    """Parse --url. A trailing /v1 is optional, since clients differ on that."""
    url = url.strip()
    if re.search(r"[@?#]", url):
        raise InputError(
            "--url must not hold a user name, a password, a query or a fragment",
            cause="the address is printed, and stored in reports",
            fix=f"leave them out, and put an API key in {KEY_VARIABLE}",
        )
    try:
        parts = urlsplit(url)
        host = parts.hostname if parts.port != 0 and _VISIBLE_ASCII.fullmatch(url) else None
    except ValueError:
        host = None
    if not host or parts.scheme not in ("http", "https"):
        raise InputError("--url is not an http or https address", fix=_EXAMPLE)
    root = f"{parts.scheme}://{parts.netloc}{_ROUTE.sub('', parts.path)}"
    return Address(root, is_exposed=parts.scheme == "http" and not _is_this_machine(host))


def api_key(address: Address) -> str | None:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if key and not _VISIBLE_ASCII.fullmatch(key):
        raise InputError(
            f"{KEY_VARIABLE} holds a space, or a character that a header cannot carry",
            fix="set it to the key alone, without the word Bearer",
        )
    if key and address.is_exposed:
        warn(f"{KEY_VARIABLE} goes to {address.root} unencrypted; use https, or unset it")
    return key or None


def _is_this_machine(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
