"""Call the Hugging Face Hub, with retries, a deadline and llmconv's own errors."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from llmconv.errors import InputError, LlmconvError, RunError
from llmconv.events import note

T = TypeVar("T")

DEADLINE_SECONDS = 60
_BUSY = (429, 500, 502, 503, 504)
_PAUSES = (1, 2, 4, 8)  # in seconds, where the Hub does not say how long to wait
_LONGEST_PAUSE = 60


def ask_hub(call: Callable[[], T], repo: str, revision: str | None = None) -> T:
    """Return the result of `call`, retrying while the Hub is busy. Raise llmconv's own errors.

    The Hub client retries downloads, but sends `model_info` and header reads only once. Its
    `http_backoff` takes a URL, so it cannot wrap those calls.
    """
    pauses = iter(_PAUSES)
    while True:
        try:
            return call()
        except Exception as error:  # the client's errors depend on its HTTP library
            response = _response(error)
            status = getattr(response, "status_code", None)
            if status not in _BUSY or (pause := next(pauses, None)) is None:
                raise _translated(error, response, repo, revision) from error
            asked = str(response.headers.get("Retry-After", ""))
            pause = min(int(asked), _LONGEST_PAUSE) if asked.isdecimal() else pause
        note(f"the Hub answered {status}; trying again in {pause} s")
        time.sleep(pause)


def within_deadline(call: Callable[[], T]) -> T:
    """Run a small read that has no timeout of its own. If it stalls, abandon its thread."""
    result: Future[T] = Future()

    def work() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    if not wait([result], DEADLINE_SECONDS).done:
        raise TimeoutError(f"no answer in {DEADLINE_SECONDS} s")
    return result.result()


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and its causes. The client reports a failed download as a cache miss."""
    while error:
        yield error
        error = error.__cause__


def _response(error: Exception) -> Any:
    responses = (getattr(link, "response", None) for link in _chain(error))
    return next((response for response in responses if response is not None), None)


def _translated(error: Exception, response: Any, repo: str, revision: str | None) -> LlmconvError:
    from huggingface_hub import errors

    status = getattr(response, "status_code", None)
    if any(isinstance(link, errors.GatedRepoError) for link in _chain(error)):
        return InputError(
            f"{repo} is a gated repository, and you have no access yet",
            fix=f"accept its terms at https://huggingface.co/{repo}, then run `hf auth login`",
        )
    if status == 403 and "authorization" not in response.request.headers:
        return InputError(
            f"the download of {repo} was refused",
            found="HTTP 403, for a request that carried no token",
            cause="the repository needs a login, or a proxy or mirror does not allow it",
            fix="run `hf auth login`, or download it elsewhere and pass the folder",
        )
    if status == 403:
        return InputError(
            f"your Hub token may not read {repo}",
            cause="a fine-grained token needs a permission for gated and private repositories",
            fix="grant it in the token's settings, or run `hf auth login` with another token",
        )
    if status in (401, 404) or isinstance(error, errors.HFValidationError):
        at = f" at revision {revision}" if revision else ""
        return InputError(
            f"{repo} is not a local folder, and the Hub has no such repository{at}",
            fix="check the spelling; for a private repository, run `hf auth login`",
        )
    fix = "check the network and HF_HUB_OFFLINE, or download it elsewhere and pass the folder"
    if status == 429:
        fix = "the Hub is limiting your requests: wait a few minutes, or run `hf auth login`"
    return RunError(
        f"cannot download {repo} from the Hugging Face Hub",
        found=f"{type(error).__name__}: {error}"[:300],
        fix=fix,
    )
