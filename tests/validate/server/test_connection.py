"""validate --url on servers that are down, slow or odd, and its care of the key."""

import html
import json
import os
import re
import socket
import threading
import time
import traceback
from base64 import b64encode
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote
from xml.etree import ElementTree

import pytest
from support.mock_server import serving
from support.server_world import make_world

import llmconv
from llmconv.validate.server import transport
from llmconv.validate.server.address import api_key, parse_address, proxy_for

KEY = "sk-0123456789abcdef"


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return make_world(tmp_path_factory.mktemp("server"))


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The seconds that llmconv would have slept."""
    slept = []
    clock = SimpleNamespace(sleep=slept.append, time=time.time)
    monkeypatch.setattr("urllib3.util.retry.time", clock)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    return slept


@pytest.fixture
def fails(world, cli):
    """Runs the command against a mock. Returns its error, and the mock."""

    def run(intercept, *words, code=4):
        mock = world.mock(intercept=intercept)
        with serving(mock) as url:
            message = cli("validate", "--golden", world.golden, "--url", url, *words, code=code).err
        assert "\n  fix " in message
        return message, mock

    return run


def test_the_command_and_its_reports(world, cli, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
    name = f"<script>\x1b[31m[a](b) {KEY}"
    mock = world.mock(logits=world.base, adapters={name: world.tuned})
    reports = [word for kind in ("json", "xml", "md", "html") for word in ("--report", f"r.{kind}")]
    with serving(mock) as url:
        words = ["validate", "--golden", world.golden, "--url", f"{url}/v1/", *reports]
        ran = cli(*words, "--served-model", name)
        assert f"server verified at {url}, by its log-probabilities" in ran.out
        texts = {path.suffix: path.read_text() for path in Path().glob("r.*")}
        assert json.loads(texts[".json"])["url"] == url
        assert ElementTree.fromstring(texts[".xml"]).get("failures") == "0"
        assert "<script>" not in texts[".html"] + texts[".md"]
        assert not re.search(f"{KEY}|\x1b", "".join([*texts.values(), ran.out, ran.err]))
        assert {headers["Authorization"] for _, headers, _ in mock.requests} == {f"Bearer {KEY}"}

        assert "bare base" in cli(*words, "--served-model", "tuned", code=1).out
        assert "has several models" in cli(*words, code=2).err
        assert "has no model named lora" in cli(*words, "--served-model", "lora", code=2).err
    assert json.loads(Path("r.json").read_text())["verdict"] == "error"


def test_a_server_that_lists_no_models_needs_a_name(world, fails):
    def unlisted(route, *_):
        return (404, b"", {}) if route == "/v1/models" else None

    assert "--served-model" in fails(unlisted)[0]
    assert world.check(intercept=unlisted, options={"served_model": "tuned"}).verified


def test_a_server_that_is_down(world, cli, pauses):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        message = cli("validate", "--model-dir", world.folder / "base", "--url", url, code=4).err
    assert "does not answer" in message
    assert "Connection refused" in message
    assert "reference:" not in message
    assert pauses == [1, 2, 4]


def test_a_server_that_is_still_loading(fails, pauses):
    loading = (503, {"error": {"message": "Loading model"}}, {"Retry-After": 86400})
    message, mock = fails(lambda *_: loading)
    assert "is still loading" in message
    assert "HTTP 503: Loading model" in message
    assert pauses == [transport.LONGEST_PAUSE] * (len(mock.requests) - 1) != []


def test_no_retry_waits_past_the_deadline(fails, pauses):
    message, mock = fails(lambda *_: (503, b"", {"Retry-After": 15}), "--timeout", 10)
    assert "is still loading" in message
    assert (len(mock.requests), pauses) == (1, [])


def test_the_body_of_a_reply_that_is_retried_is_not_read(world):
    unfinished = [(503, b"", {"Content-Length": 10**9})]
    options = {"timeout": 60}
    assert world.check(
        intercept=lambda *_: unfinished and unfinished.pop(), options=options
    ).verified


def test_passing_trouble_is_retried(world):
    troubles = [(429, b"", {}), (None, b"", {}), (502, b"", {})]

    def at_first(route, *_):
        return troubles.pop() if troubles and route == "/v1/completions" else None

    assert world.check(intercept=at_first).verified


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (400, {"message": "no\x1b[2J\nverified"}, "HTTP 400: no\\x1b[2J\\nverified"),
        (404, {"detail": "Not Found"}, "needs /v1/completions"),
        (500, b"x" * 100_000, "HTTP 500: xxx"),
        (200, b"<html>Sign in</html>", "is not what an OpenAI-compatible server sends"),
        (200, b"[" * 100_000, "is not what"),
        (200, b" " * (transport.MOST_BYTES + 1), "more than 8.0 MB"),
        (200, {"choices": []}, "choices: List should have at least 1 item"),
        (200, {"choices": [{"token_ids": [10**30]}]}, "token_ids"),
        (200, {"choices": [{"logprobs": {"token_logprobs": ["-1"]}}]}, "token_logprobs"),
    ],
    ids=range(9),
)
def test_a_reply_that_cannot_be_used(fails, status, body, expected):
    message, _ = fails(lambda route, *_: (status, body, {}) if "completions" in route else None)
    assert expected in message
    assert len(message) < 1000


@pytest.mark.parametrize("choice", [{}, {"text": "<b>\x1b"}, {"token_ids": [2**31 - 1] * 99}])
def test_a_reply_without_substance_is_not_verified(world, choice):
    def empty(route, *_):
        return (200, {"choices": [choice]}, {}) if "completions" in route else None

    assert not world.check("trtllm", intercept=empty, context=0).verified


def test_a_server_that_never_answers(fails):
    released = threading.Event()
    message, _ = fails(lambda *_: released.wait() and None, "--timeout", "0.05")
    released.set()
    assert "did not finish within 0.05 seconds" in message


def test_https_to_a_plain_server(world, cli):
    with serving(world.mock()) as url:
        words = ["--golden", world.golden, "--url", url.replace("http", "https"), "--timeout", 60]
        assert "no secure connection" in cli("validate", *words, code=4).err


def test_the_key_is_never_shown_or_sent_on(world, fails, monkeypatch):
    denied = (401, {"error": {"message": f"{'x' * 290}Incorrect key {KEY}"[10:]}}, {})
    assert "wants an API key" in fails(lambda *_: denied)[0]
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    message, _ = fails(lambda *_: denied)
    assert "rejects the key" in message
    assert KEY[:5] not in message

    elsewhere = world.mock()
    with serving(elsewhere) as url:
        message, _ = fails(lambda route, *_: (307, b"", {"Location": f"{url}{route}?k={KEY}"}))
    assert f"HTTP 307, to {url}/v1/models\n" in message
    assert elsewhere.requests == []

    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\r\nX-More: 1")
    message, mock = fails(lambda *_: None, code=2)
    assert (KEY in message, mock.requests) == (False, [])


ODD_KEY = 'Ab/cd+EF01&23456789"secretXYZ='
DISGUISES = {
    "percent": lambda key: quote(key, safe=""),
    "percent twice": lambda key: quote(quote(key, safe=""), safe=""),
    "every character": lambda key: "".join(f"%{ord(c):02X}" for c in key),
    "json twice": lambda key: json.dumps(json.dumps(key).replace("/", "\\/")),
    "unicode escapes": lambda key: "".join(f"\\u{ord(c):04x}" for c in key),
    "html twice": lambda key: html.escape("".join(f"&#x{ord(c):x};" for c in key)),
    "backslashes": lambda key: "\\".join(key),
    "base64": lambda key: b64encode(f"Bearer {key}".encode()).decode(),
    "base64 in a url": lambda key: "?t=" + quote(b64encode(key.encode()), safe=""),
    "hex": lambda key: key.encode().hex(),
    "utf-16": lambda key: key.encode("utf-16-le").decode(),
    "upper case": str.upper,
    "cut": lambda key: key[:12] + "...",
    "masked": lambda key: "*" * 20 + key[-4:],
}


@pytest.mark.parametrize("disguise", DISGUISES)
def test_a_disguised_key_is_hidden(disguise):
    server = transport.Transport(parse_address("http://localhost"), ODD_KEY, 1)  # it sends nothing
    said = server.shown(f"invalid token {DISGUISES[disguise](ODD_KEY)} for this model")
    assert said == "invalid token [key] for this model"


@pytest.mark.parametrize("form", ["{:c} ", "'{:c}', ", "{:02x} ", "{:#X}, ", "{:d} ", "\\{:03o}"])
def test_a_key_that_is_listed_byte_by_byte_is_hidden(form):
    server = transport.Transport(parse_address("http://localhost"), ODD_KEY, 1)
    assert server.shown(f"bad header [{''.join(map(form.format, ODD_KEY.encode()))}]") == "[key]"
    ordinary = "the ids [101, 57, 12, 99, 300] of a prompt exceed max_seq_len (64), with n = 1"
    assert server.shown(ordinary) == ordinary


def test_an_escaped_key_is_in_no_output(world, cli, monkeypatch):
    assert world.check(options={"report": "r.json"}).verified
    monkeypatch.setenv("OPENAI_API_KEY", ODD_KEY)
    page = f"<p>invalid token {quote(ODD_KEY, safe='')}</p>".encode()
    for status in (200, 400, 401, 503):
        with serving(world.mock(intercept=lambda *_, s=status: (s, page, {}))) as url:
            words = ["validate", "--golden", world.golden, "--url", url, "--report", "r.json"]
            with pytest.raises(llmconv.RunError) as raised:
                llmconv.validate(golden=world.golden, url=url)
            ran = cli(*words, "--json", code=4)
        debugging = "".join(traceback.format_exception(raised.value))
        for text in (ran.out, debugging, Path("r.json").read_text()):
            assert ("invalid token [key]" in text, "23456789" in text) == (True, False)


def test_a_key_of_common_words_hides_no_ordinary_message():
    server = transport.Transport(parse_address("http://localhost"), "token-abc123", 1)
    assert server.shown("Bad token: token-abc123") == "Bad token: [key]"


def test_a_key_that_would_cross_the_network_in_the_clear(monkeypatch, caplog):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    for url in (
        "http://localhost:1",
        "http://[::1]:1",
        "https://gpu.invalid",
        "http://gpu.invalid",
    ):
        api_key(parse_address(url))  # neither makes a request
    assert caplog.messages == [
        "OPENAI_API_KEY goes to http://gpu.invalid unencrypted; use https, or unset it"
    ]


@pytest.fixture
def no_proxies(monkeypatch):
    """No proxy is set, and no name can be looked up, so a request can reach only a mock."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    look_up = socket.getaddrinfo

    def only_loopback(host, *arguments):
        assert host == "127.0.0.1"
        return look_up(host, *arguments)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)


def test_requests_go_through_the_proxy(world, no_proxies, monkeypatch):
    proxy = world.mock()
    with serving(proxy) as url:
        monkeypatch.setenv("HTTP_PROXY", url.replace("//", "//me:p%40ss@"))
        assert llmconv.validate(golden=world.golden, url="http://gpu.invalid:8000").verified
    target, headers, _ = proxy.requests[0]
    assert target == "http://gpu.invalid:8000/v1/models"
    assert headers["proxy-authorization"] == f"Basic {b64encode(b'me:p@ss').decode()}"


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_proxy_that_refuses_shows_no_secret(world, cli, no_proxies, monkeypatch, scheme):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    proxy = world.mock(intercept=lambda *_: (407, f"no hunter22 with {KEY}".encode(), {}))
    with serving(proxy) as url:
        monkeypatch.setenv("ALL_PROXY", url.replace("http://", "me:hunter22@"))
        words = ["--golden", world.golden, "--url", f"{scheme}://gpu.invalid"]
        message = cli("validate", *words, code=4).err
    assert f"the proxy {url} does not pass requests on" in message
    assert not re.search(f"hunter22|{KEY}", message)
    ((_, headers, _),) = proxy.requests
    assert (KEY in str(headers)) is (scheme == "http")  # with https, the proxy sees only a tunnel


def test_which_addresses_take_the_proxy(no_proxies, monkeypatch):
    monkeypatch.setenv("https_proxy", "http://proxy.invalid:3128")
    monkeypatch.setenv("NO_PROXY", "other.invalid,.inside.invalid")
    direct = ["http://gpu.invalid", "https://a.inside.invalid", "https://other.invalid:8000"]
    for url in (*direct, "https://localhost:8000", "https://127.0.0.1", "https://[::1]"):
        assert proxy_for(parse_address(url)) is None  # this makes no request
    assert proxy_for(parse_address("https://gpu.invalid")).url == "http://proxy.invalid:3128"


@pytest.mark.parametrize(
    "proxy", ["socks5://me:secret@p.invalid", "http://me:secret/@p.invalid", "me:1/secret@p", "://"]
)
def test_a_proxy_that_cannot_be_used(no_proxies, monkeypatch, proxy):
    monkeypatch.setenv("HTTP_PROXY", proxy)
    with pytest.raises(llmconv.InputError, match="NO_PROXY") as raised:
        proxy_for(parse_address("http://gpu.invalid"))
    assert "secret" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("tail", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_an_address_may_end_in_a_route(tail):
    assert parse_address(f"http://localhost:8000/llm{tail}").root == "http://localhost:8000/llm"


@pytest.mark.parametrize(
    "url",
    [
        "localhost:8000",
        "ftp://localhost",
        "http://",
        "http://localhost:99999",
        "http://[::1",
        "http://local host",
        f"http://me:{KEY}@localhost",
        f"http://localhost/v1?key={KEY}",
    ],
)
def test_a_bad_address(url):
    with pytest.raises(llmconv.InputError) as raised:
        parse_address(url)
    assert KEY not in str(raised.value)
