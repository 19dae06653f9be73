"""validate --url with requests side by side, and when its time runs out."""

import json
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
from support.mock_server import serving
from support.server_world import failed, make_world

import llmconv
from llmconv.validate.server import transport


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return make_world(tmp_path_factory.mktemp("server"))


@pytest.fixture
def ends_time(monkeypatch):
    """Makes an intercept that moves llmconv's clock past any deadline, at a chosen request."""
    late = threading.Event()
    monkeypatch.setattr(transport, "monotonic", lambda: time.monotonic() + 1e6 * late.is_set())

    def at(is_last):
        late.clear()
        return lambda route, request, reply: late.set() if is_last(route, request) else None

    return at


def after(count):
    numbers = iter(range(10**6))
    return lambda *_: next(numbers) == count


@pytest.mark.parametrize(("concurrency", "expected"), [(None, 4), (1, 1), (7, 7)])
def test_as_many_requests_are_open_as_was_asked(world, concurrency, expected):
    all_open, changed, open_now, most = threading.Event(), threading.Lock(), [], []

    def hold(route, request, reply):
        if not request or request.get("max_tokens") != 1 or len(request["prompt"]) > 10:
            return
        with changed:
            open_now.append(request)
            most.append(len(open_now))
            if len(open_now) == expected:
                all_open.set()
        all_open.wait(30)
        with changed:
            open_now.pop()

    assert world.check(intercept=hold, options={"concurrency": concurrency}).verified
    assert max(most) == expected


@pytest.mark.parametrize("flavour", ["vllm", "trtllm, text only"])
def test_the_result_does_not_depend_on_the_concurrency(world, flavour):
    def cached(ids, length, known={}):  # noqa: B006
        return known.setdefault(tuple(ids), world.base(ids, length))

    with serving(world.mock(flavour, logits=cached, context=48)) as url:
        one, many = (llmconv.validate(golden=world.golden, url=url, concurrency=n) for n in (1, 8))
    assert replace(one, created="") == replace(many, created="")


def test_a_timeout_reports_what_was_compared(world, cli, ends_time):
    with serving(world.mock(intercept=ends_time(after(12)))) as url:
        words = ["--golden", world.golden, "--url", url, "--timeout", 60, "--report", "r.json"]
        assert "did not finish within 60 seconds" in cli("validate", *words, code=1).out
    result = json.loads(Path("r.json").read_text())
    assert result["verdict"] == "inconclusive"
    assert f"compared {len(result['positions'])} positions" in result["causes"][0]
    assert "kl" in {check["name"] for check in result["checks"]}
    reasons = {check["name"]: check["reason"] for check in result["not_run"]}
    assert reasons["wrong_chat_template"] == "the time ran out"


def test_a_fault_that_was_seen_before_the_timeout_stands(world, ends_time):
    result = world.check(logits=world.base, intercept=ends_time(after(12)))
    assert (result.verdict, "kl" in failed(result)) == ("mismatch", True)
    assert any("did not finish" in note for note in result.notes)


@pytest.mark.parametrize("flavour", ["vllm", "trtllm 1.2.1"])
def test_a_right_server_is_inconclusive_wherever_the_time_ends(world, ends_time, flavour):
    def requests(intercept):
        mock = world.mock(flavour, intercept=intercept)
        with serving(mock) as url:
            return llmconv.validate(golden=world.golden, url=url, concurrency=1), mock.requests

    _, sent = requests(lambda *_: None)
    prompts = [request.get("prompt") or request.get("prompt_token_ids") for *_, request in sent[1:]]
    first = next(n for n, ids in enumerate(prompts, 1) if len(ids) > 4)  # after the negotiation
    for last in [*range(first, len(sent) - 2, 9), len(sent) - 2]:
        result, _ = requests(ends_time(after(last)))
        assert result.verdict == "inconclusive", (last, result.causes)
        assert "did not finish" in result.causes[0]


def test_a_timeout_before_any_token_is_an_error(world, ends_time):
    with pytest.raises(llmconv.RunError, match="did not finish"):
        world.check(intercept=ends_time(after(1)))


def test_an_error_does_not_wait_for_the_other_requests(world):
    waiting, released, before = threading.Event(), threading.Event(), set(threading.enumerate())

    def one_fails(route, request, reply):
        length = len(request["prompt"]) if request else 0
        if length == 24:
            waiting.set()
            released.wait()
        return (500, b"broken", {}) if length == 12 and waiting.wait() else None

    try:
        with pytest.raises(llmconv.RunError, match="broken"):
            world.check(intercept=one_fails)
        for thread in set(threading.enumerate()) - before:
            if not thread.daemon:  # Python would wait for it before it exits
                thread.join(30)
                assert not thread.is_alive()
    finally:
        released.set()
