"""Exchange JSON with a server, within limits on time and size. Redirects are never followed."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from threading import Thread
from time import monotonic
from typing import Any, TypeVar

import urllib3
from urllib3.exceptions import HTTPError, MaxRetryError, ProxyError, SSLError

from llmconv.errors import InputError, RunError
from llmconv.files.documents import Json, parse_json
from llmconv.text import byte_size, printable
from llmconv.validate.server.address import KEY_VARIABLE, Address, Proxy, proxy_for
from llmconv.validate.server.redaction import without_key
from llmconv.validate.server.replies import PART_OF_A_CHARACTER
from llmconv.version import __version__

MOST_BYTES = 8_000_000
LONGEST_PAUSE = 15  # seconds; a longer Retry-After is cut to this
_CONNECT_SECONDS = 10
_REQUEST_SECONDS = 300  # for one request, with its retries
_MOST_SHOWN = 300
_MOST_SEARCHED = 3000  # characters searched for the key; hiding it may shorten the text
# The word "length" is not enough: trtllm-serve answers 400 to its own failed assertions too.
_TOO_LONG = re.compile(
    r"context[ _](length|size|window)"  # OpenAI, vLLM and llama.cpp
    r"|max(imum)?[ _](model|input|allowed)[ _]len"  # vLLM, and TensorRT-LLM's C++ runtime
    r"|exceed max_(num_tokens|seq_len)|`default_max_tokens`"  # trtllm-serve
    r"|(prompt|input) is too long",
    re.IGNORECASE,
)
_BUSY = {
    429: ("is limiting requests", "raise its rate limit, or lower --concurrency"),
    502: ("is behind a gateway that cannot reach it", "start the server, and let it load"),
    503: ("is still loading, or overloaded", "wait until its /health answers, and try again"),
    504: ("is behind a gateway that gave up on it", "wait until it has loaded, and try again"),
}

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class OutOfTimeError(RunError):
    """The time for the whole check has run out, so every further request fails at once."""


class Refusal(RunError):
    """The server refused one request. It may still accept others."""

    status = 0
    is_of_length = False
    is_of_template = False
    is_of_adapter = False
    is_of_a_split_character = False  # llama.cpp fails on an answer that is not UTF-8

    @property
    def lacks_route(self) -> bool:
        return self.status in (404, 405, 501)


@dataclass(frozen=True)
class _Response:
    status: int
    headers: urllib3.HTTPHeaderDict
    body: bytes


def _retries_until(deadline: float) -> urllib3.Retry:
    """Return the retry policy: up to five tries, none of which starts after `deadline`."""

    class BoundedRetry(urllib3.Retry):
        def increment(self, *args: Any, **kwargs: Any) -> "BoundedRetry":
            retry, response = super().increment(*args, **kwargs), kwargs.get("response")
            pause = (response and retry.get_retry_after(response)) or retry.get_backoff_time()
            if monotonic() + pause >= deadline:
                raise MaxRetryError(kwargs["_pool"], "", kwargs.get("error"))
            if response:
                response.close()  # or urllib3 reads the whole body, with no limit on its size
            return retry

    return BoundedRetry(
        total=4,
        other=0,  # a TLS error does not go away
        allowed_methods=None,  # no request changes the server, so a POST may be repeated too
        status_forcelist=_BUSY,
        raise_on_status=False,
        backoff_factor=0.5,
        retry_after_max=LONGEST_PAUSE,
    )


def _pool(proxy: Proxy | None, connections: int) -> urllib3.PoolManager:
    if proxy is None:
        return urllib3.PoolManager(maxsize=connections)
    credentials = f"{proxy.user}:{proxy.password}" if proxy.user or proxy.password else None
    headers = urllib3.make_headers(proxy_basic_auth=credentials)
    return urllib3.ProxyManager(proxy.url, proxy_headers=headers, maxsize=connections)


class Transport:
    """The connections to one server. All requests together may take `seconds`."""

    def __init__(
        self, address: Address, key: str | None, seconds: float, concurrency: int = 1
    ) -> None:
        self.root, self._key, self._seconds = address.root, key, seconds
        self._concurrency, self._proxy = concurrency, proxy_for(address)
        self._headers = {
            "Accept": "application/json",
            "Accept-Encoding": "identity",  # so that the limit on size holds for what is parsed
            "Content-Type": "application/json",
            "User-Agent": f"llmconv/{__version__}",
        } | ({"Authorization": f"Bearer {key}"} if key else {})
        self._pool = _pool(self._proxy, concurrency)
        self._closed: Future[Any] = Future()
        self.restart_clock()

    def restart_clock(self) -> None:
        self._deadline = monotonic() + self._seconds

    def close(self) -> None:
        """Drop the connections, and release the threads that still wait for a reply."""
        self._deadline = monotonic()
        self._closed.set_result(None)
        self._pool.clear()

    def side_by_side(
        self, work: Callable[[_Item], _Result], items: Iterable[_Item]
    ) -> Iterator[_Result]:
        """Like `map`, for work that sends one request at a time. An error drops the other work."""
        threads = ThreadPoolExecutor(self._concurrency)
        try:
            yield from threads.map(work, items)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def shown(self, text: object) -> str:
        """Return the server's text as one short, printable line, with every secret hidden."""
        hidden = str(text)[:_MOST_SEARCHED]
        for secret in filter(None, (self._key, self._proxy.password if self._proxy else None)):
            hidden = without_key(hidden, secret)
        line = printable(hidden[:_MOST_SHOWN]).replace("\n", "\\n")
        return line + "..." * (len(hidden) > _MOST_SHOWN)

    def ask(self, route: str, request: Json | None = None) -> Any:
        """POST `request` to the route, or GET the route without one. Return the reply's JSON."""
        try:
            response = self._exchange_in_time(route, request)
        except MaxRetryError as error:
            raise self._unreachable(error.reason or error) from None
        except (HTTPError, OSError) as error:
            raise self._unreachable(error) from None
        return self._content(route, response)

    def malformed(self, route: str, found: object) -> RunError:
        return RunError(
            f"the reply from {self.root}{route} is not what an OpenAI-compatible server sends",
            found=self.shown(found),
            fix="check that --url names the model server, and not a page or gateway before it",
        )

    def _exchange_in_time(self, route: str, request: Json | None) -> _Response:
        """Run the exchange in a thread, and stop waiting for it at the deadline.

        A socket's timeout is not enough, because it restarts with every byte.
        """
        seconds = min(_REQUEST_SECONDS, self._deadline - monotonic())
        outcome: Future[_Response] = Future()

        def exchange() -> None:
            try:
                outcome.set_result(self._exchange(route, request, seconds))
            except Exception as error:
                outcome.set_exception(error)

        if seconds > 0:
            Thread(target=exchange, daemon=True).start()
            if outcome in wait([outcome, self._closed], seconds, FIRST_COMPLETED).done:
                return outcome.result()
        if seconds == _REQUEST_SECONDS:
            raise RunError(
                f"{self.root}{route} did not answer within {seconds} seconds",
                fix="see the server's log, and try again when the server is less busy",
            )
        raise OutOfTimeError(
            f"the check of {self.root} did not finish within {self._seconds:g} seconds",
            found=f"llmconv was waiting for {route}",
            fix="see the server's log; if the server is only slow, raise --timeout",
        )

    def _exchange(self, route: str, request: Json | None, seconds: float) -> _Response:
        response = self._pool.request(
            "GET" if request is None else "POST",
            self.root + route,
            body=None if request is None else json.dumps(request).encode(),
            headers=self._headers,
            timeout=urllib3.Timeout(connect=_CONNECT_SECONDS, read=seconds + 1),
            retries=_retries_until(monotonic() + seconds),
            redirect=False,
            preload_content=False,
            decode_content=False,
        )
        body = bytearray()
        for part in response.stream(65536, decode_content=False):
            body += part
            if len(body) > MOST_BYTES:
                response.close()
                raise self.malformed(route, f"more than {byte_size(MOST_BYTES)}")
        return _Response(response.status, response.headers, bytes(body))

    def _content(self, route: str, response: _Response) -> Any:
        """Return the JSON of a successful reply. Raise the matching error for any other reply."""
        if response.status == 200:
            try:
                return parse_json(response.body, route)
            except InputError:
                raise self.malformed(route, response.body.decode(errors="replace")) from None
        if response.status in _BUSY:
            state, fix = _BUSY[response.status]
            raise RunError(
                f"the server at {self.root} {state}", found=self._evidence(response), fix=fix
            )
        if 300 <= response.status < 400:
            target = response.headers.get("Location", "").partition("?")[0]
            raise RunError(
                f"{self.root}{route} redirects, and llmconv follows no redirect",
                found=f"HTTP {response.status}, to {self.shown(target)}",
                cause="the prompts and the key must go only where you sent them",
                fix="if you trust that address, pass it as --url",
            )
        if response.status == 407 and self._proxy:
            raise self._proxy_failure(self._proxy, self._evidence(response))
        if response.status in (401, 403):
            problem = f"rejects the key in {KEY_VARIABLE}" if self._key else "wants an API key"
            raise RunError(
                f"the server at {self.root} {problem}",
                found=self._evidence(response),
                fix=f"set {KEY_VARIABLE} to a key that the server accepts",
            )
        refusal = Refusal(
            f"{self.root}{route} refused a request",
            found=self._evidence(response),
            fix="see the server's log, and check --url and --served-model",
        )
        said = _message(response)[:_MOST_SHOWN]  # not redacted, which could hide the words sought
        refusal.status = response.status
        if response.status in (400, 413, 422):
            refusal.is_of_length = response.status == 413 or bool(_TOO_LONG.search(said))
            refusal.is_of_template = "template" in said.lower()
            refusal.is_of_adapter = "lora" in said.lower()
        refusal.is_of_a_split_character = response.status == 500 and PART_OF_A_CHARACTER in said
        raise refusal

    def _evidence(self, response: _Response) -> str:
        said = _message(response)
        through = f" through the proxy {self._proxy.url}" if self._proxy else ""
        return f"HTTP {response.status}{through}" + (f": {self.shown(said)}" if said else "")

    def _proxy_failure(self, proxy: Proxy, found: str) -> RunError:
        return RunError(
            f"the proxy {proxy.url} does not pass requests on to {self.root}",
            found=found,
            fix="check the address and credentials in HTTP_PROXY, HTTPS_PROXY or ALL_PROXY, "
            "or add the server's host to NO_PROXY",
        )

    def _unreachable(self, error: Exception) -> RunError:
        found = self.shown(error.__cause__ or error)
        if isinstance(error, ProxyError) and self._proxy:
            return self._proxy_failure(self._proxy, found)
        if isinstance(error, SSLError):
            return RunError(
                f"no secure connection to {self.root} could be made",
                found=found,
                fix="name the server's certificate authority in SSL_CERT_FILE; "
                "if the server has no TLS, use http in --url",
            )
        return RunError(
            f"the server at {self.root} does not answer",
            found=found,
            cause="the server is down or still loading, or the address is wrong",
            fix="start the server, wait until its /health answers, and check --url",
        )


def _message(response: _Response) -> str:
    """Return the error message in a reply. Servers nest it under different keys."""
    try:
        said = parse_json(response.body, "")
    except InputError:
        said = response.body.decode(errors="replace").strip()
    for key in ("error", "detail", "message"):
        said = said.get(key, said) if isinstance(said, dict) else said
    return str(said or "")
