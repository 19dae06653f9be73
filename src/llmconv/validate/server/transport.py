"""JSON over HTTP, with limits on time, size and retries. No redirect is ever followed."""

import json
import re
from concurrent.futures import Future, wait
from dataclasses import dataclass
from threading import Thread
from time import monotonic, sleep
from typing import Any

import urllib3
from urllib3.exceptions import HTTPError, SSLError

from llmconv.errors import InputError, RunError
from llmconv.files.documents import Json, parse_json
from llmconv.text import byte_size, printable
from llmconv.validate.server.address import KEY_VARIABLE, Address
from llmconv.validate.server.redaction import without_key
from llmconv.validate.server.replies import PART_OF_A_CHARACTER
from llmconv.version import __version__

MOST_BYTES = 8_000_000
RETRY_PAUSES: tuple[float, ...] = (0.5, 1, 2, 4)  # seconds
LONGEST_PAUSE = 15  # whatever Retry-After asks for
_CONNECT_SECONDS = 10
_REQUEST_SECONDS = 300
_MOST_SHOWN = 300
_MOST_SEARCHED = 3000  # characters; more than are shown, since hiding a long word shortens the text
_TOO_LONG = re.compile(r"length|too long|context size|max_(num_tokens|seq_len|input_len)", re.I)
_BUSY = {
    429: ("is limiting requests", "raise its rate limit, or try again later"),
    502: ("is behind a gateway that cannot reach it", "start it, and wait until it has loaded"),
    503: ("is still loading, or overloaded", "wait until its /health answers, and try again"),
    504: ("is behind a gateway that gave up on it", "wait until it has loaded, and try again"),
}


class Refusal(RunError):
    """The server will not do this request, though it may do another."""

    status = 0
    is_of_length = False
    is_of_a_split_character = False  # llama.cpp fails on an answer that is not UTF-8

    @property
    def lacks_route(self) -> bool:
        return self.status in (404, 405, 501)


@dataclass(frozen=True)
class _Response:
    status: int
    headers: urllib3.HTTPHeaderDict
    body: bytes


class Transport:
    def __init__(self, address: Address, key: str | None, seconds: float) -> None:
        self.root, self._key, self._seconds = address.root, key, seconds
        self._headers = {
            "Accept": "application/json",
            "Accept-Encoding": "identity",  # so that the limit on size holds for what is parsed
            "Content-Type": "application/json",
            "User-Agent": f"llmconv/{__version__}",
        } | ({"Authorization": f"Bearer {key}"} if key else {})
        self._pool = urllib3.PoolManager(retries=False)
        self.restart_clock()

    def restart_clock(self) -> None:
        self._deadline = monotonic() + self._seconds

    def close(self) -> None:
        self._pool.clear()

    def shown(self, text: object) -> str:
        """The server's words as one short, inert line. Some servers quote the key in an error."""
        hidden = without_key(str(text)[:_MOST_SEARCHED], self._key) if self._key else str(text)
        line = printable(hidden[:_MOST_SHOWN]).replace("\n", "\\n")
        return line + "..." * (len(hidden) > _MOST_SHOWN)

    def ask(self, route: str, request: Json | None = None) -> Any:
        """POST the request, or GET without one. No request changes anything, so all may repeat."""
        for pause in (*RETRY_PAUSES, None):
            asked_pause = 0.0
            try:
                response = self._in_time(route, request)
            except (HTTPError, OSError) as error:
                failure = self._unreachable(error)
                if isinstance(error, SSLError):
                    break
            else:
                if response.status not in _BUSY:
                    return self._content(route, response)
                state, fix = _BUSY[response.status]
                found = self._evidence(response)
                failure = RunError(f"the server at {self.root} {state}", found=found, fix=fix)
                asked_pause = _retry_after(response)
            if pause is None or monotonic() + max(pause, asked_pause) >= self._deadline:
                break
            sleep(max(pause, asked_pause))
        raise failure

    def malformed(self, route: str, found: object) -> RunError:
        return RunError(
            f"the reply from {self.root}{route} is not what an OpenAI-compatible server sends",
            found=self.shown(found),
            fix="check that --url names the model server, and not a page or gateway before it",
        )

    def _in_time(self, route: str, request: Json | None) -> _Response:
        """A socket's timeout restarts with every byte, so the whole exchange is timed from here."""
        seconds = min(_REQUEST_SECONDS, self._deadline - monotonic())
        outcome: Future[_Response] = Future()

        def exchange() -> None:
            try:
                outcome.set_result(self._exchange(route, request, seconds))
            except Exception as error:
                outcome.set_exception(error)

        if seconds > 0:
            Thread(target=exchange, daemon=True).start()
            if wait([outcome], seconds).done:
                return outcome.result()
        if seconds == _REQUEST_SECONDS:
            raise RunError(
                f"{self.root}{route} did not answer within {seconds} seconds",
                fix="see the server's log, and try again when it is less busy",
            )
        raise RunError(
            f"the check of {self.root} did not finish within {self._seconds:g} seconds",
            found=f"it was waiting for {route}",
            fix="see the server's log; if it is only slow, raise --timeout",
        )

    def _exchange(self, route: str, request: Json | None, seconds: float) -> _Response:
        response = self._pool.request(
            "GET" if request is None else "POST",
            self.root + route,
            body=None if request is None else json.dumps(request).encode(),
            headers=self._headers,
            timeout=urllib3.Timeout(connect=_CONNECT_SECONDS, read=seconds + 1),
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
        if response.status == 200:
            try:
                return parse_json(response.body, route)
            except InputError:
                raise self.malformed(route, response.body.decode(errors="replace")) from None
        if 300 <= response.status < 400:
            target = response.headers.get("Location", "").partition("?")[0]
            raise RunError(
                f"{self.root}{route} redirects, and llmconv follows no redirect",
                found=f"HTTP {response.status}, to {self.shown(target)}",
                cause="the prompts and the key must go only where you sent them",
                fix="if you trust that address, pass it as --url",
            )
        if response.status in (401, 403):
            problem = f"rejects the key in {KEY_VARIABLE}" if self._key else "wants an API key"
            raise RunError(
                f"the server at {self.root} {problem}",
                found=self._evidence(response),
                fix=f"set {KEY_VARIABLE} to a key that it accepts",
            )
        refusal = Refusal(
            f"{self.root}{route} refused a request",
            found=self._evidence(response),
            fix="see the server's log, and check --url and --served-model",
        )
        said = _message(response)[:_MOST_SHOWN]  # hiding the key may hide a telling word
        refusal.status = response.status
        refusal.is_of_length = response.status in (400, 413, 422) and bool(_TOO_LONG.search(said))
        refusal.is_of_a_split_character = response.status == 500 and PART_OF_A_CHARACTER in said
        raise refusal

    def _evidence(self, response: _Response) -> str:
        said = _message(response)
        return f"HTTP {response.status}" + (f": {self.shown(said)}" if said else "")

    def _unreachable(self, error: Exception) -> RunError:
        found = self.shown(error.__cause__ or error)
        if isinstance(error, SSLError):
            return RunError(
                f"no secure connection to {self.root} could be made",
                found=found,
                fix="name its certificate authority in SSL_CERT_FILE; or use http, if it does",
            )
        return RunError(
            f"the server at {self.root} does not answer",
            found=found,
            cause="it is down, it is still loading, or the address is wrong",
            fix="start it, wait until its /health answers, and check --url",
        )


def _message(response: _Response) -> str:
    """From wherever this server nests it."""
    try:
        said = parse_json(response.body, "")
    except InputError:
        said = response.body.decode(errors="replace").strip()
    for key in ("error", "detail", "message"):
        said = said.get(key, said) if isinstance(said, dict) else said
    return str(said or "")


def _retry_after(response: _Response) -> float:
    stated = response.headers.get("Retry-After", "")
    return min(float(stated), LONGEST_PAUSE) if stated.isascii() and stated.isdigit() else 0
