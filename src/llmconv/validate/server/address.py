"""The server's address, its API key and the proxy before it. No error here ever prints a secret."""

import ipaddress
import os
import re
from dataclasses import dataclass, field
from urllib.parse import unquote_to_bytes, urlsplit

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


@dataclass(frozen=True)
class Proxy:
    url: str  # without the credentials
    user: str = field(repr=False)
    password: str = field(repr=False)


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


def proxy_for(address: Address) -> Proxy | None:
    """Return the proxy that the usual variables name. A proxy could not reach this machine."""
    from urllib.request import getproxies, proxy_bypass  # its import slows every command's start

    server, named = urlsplit(address.root), getproxies()
    url = named.get(server.scheme) or named.get("all")
    if not url or _is_this_machine(server.hostname or "") or proxy_bypass(server.netloc):
        return None
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_usable = False
    # An unescaped / ? or # in a password would move the rest of it out of the credentials.
    if not is_usable or "@" in parts.path + parts.query + parts.fragment:
        raise InputError(
            f"the proxy for {address.root} is not an http or https address",
            fix=f"set {server.scheme.upper()}_PROXY like http://USER:PASSWORD@HOST:PORT with the "
            f"password percent-encoded, or add {server.hostname} to NO_PROXY",
        )
    url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    # urllib3 encodes the credentials as Latin-1, so this decoding keeps their bytes.
    user, password = (unquote_to_bytes(part or "") for part in (parts.username, parts.password))
    return Proxy(url, user.decode("latin-1"), password.decode("latin-1"))


def _is_this_machine(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
