"""validate --url against mock servers: what it catches, and what it will not claim."""

import copy
import json
import math
import re
import socket
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from support.chat_model import (
    END_OF_TEXT,
    END_OF_TURN,
    TEMPLATE,
    make_chat_model,
    make_chat_tokenizer,
)
from support.mock_server import FLAVOURS, Mock, next_logits, serving
from support.models import load, make_adapter
from support.processes import TESTS

import llmconv
from llmconv.validate.golden import cache
from llmconv.validate.golden.file import EXACT, load_golden
from llmconv.validate.golden.measures import distance
from llmconv.validate.golden.passages import PASSAGES
from llmconv.validate.golden.tokenizer import serving_samples
from llmconv.validate.server import probabilities, transport
from llmconv.validate.server.address import api_key, parse_address
from llmconv.validate.server.replies import Completion

KEY = "sk-0123456789abcdef"
# One for each thing that a server can give: rivals by id or by text, one number, ids, and text.
KINDS = ["vllm", "trtllm", "trtllm, no gathered logits", "trtllm, no logprobs", "trtllm, text only"]


@dataclass(frozen=True)
class World:
    folder: Path
    tokenizer: object
    base: object
    tuned: object

    @property
    def golden(self):
        return self.folder / "golden"

    def mock(self, flavour="vllm", **changes):
        return replace(Mock(self.tuned, self.tokenizer, FLAVOURS[flavour]), **changes)

    def check(self, flavour="vllm", golden=None, options=None, **changes):
        with serving(self.mock(flavour, **changes)) as url:
            return llmconv.validate(golden=golden or self.golden, url=url, **options or {})

    def adapted(self, name, dtype=torch.bfloat16, **settings):
        live = make_adapter(self.folder / name, self.folder / "base", **settings)
        return next_logits(live.merge_and_unload(), dtype)

    def record(self, output, adapter="lora", base=None):
        return llmconv.golden(
            model_dir=base or self.folder / "base",
            adapter_dir=adapter and self.folder / adapter,
            prompts=self.folder / "prompts.jsonl",
            output=output,
        ).output


def make_world(folder, sentencepiece=False):
    tokenizer = make_chat_model(folder / "base", sentencepiece)
    prompts = (tokenizer.encode(PASSAGES[1])[:12], tokenizer.encode(PASSAGES[3])[:24])
    (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, prompts)))
    world = World(folder, tokenizer, next_logits(load(folder / "base")), None)
    world = replace(world, tuned=world.adapted("lora", strength=0.12))
    world.record(world.golden)
    return world


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return make_world(tmp_path_factory.mktemp("server"))


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The seconds that llmconv would have slept."""
    slept = []
    monkeypatch.setattr(transport, "sleep", slept.append)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    return slept


def failed(result):
    return {check.name for check in result.checks if not check.passed}


def value(result, name):
    return next(check.value for check in result.checks if check.name == name)


def noisy(logits, size):
    """Like quantization: an error that depends on the input, and is the same each time."""

    def after(ids, prompt_length):
        right = logits(ids, prompt_length)
        chance = torch.Generator().manual_seed(hash(tuple(ids)) % 2**31)
        return right + size * torch.randn(right.shape, generator=chance)

    return after


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_the_right_model_is_verified(world, flavour):
    result = world.check(flavour)
    assert result.verified, (result.causes, result.checks)
    has_logprobs = FLAVOURS[flavour].most_logprobs > 0
    assert result.summary.endswith("log-probabilities" if has_logprobs else "greedy tokens only")
    ran = {check.name for check in result.checks}
    assert ran >= {
        "greedy_margin",
        "tokenizer_differences",
        "wrong_chat_template",
        "wrong_stop_ids",
    }
    assert ({"kl", "kl_decode", "adapter_missing_in_logits"} <= ran) is has_logprobs
    assert result.decode_positions >= 16
    assert result.subject == "server"


@pytest.mark.parametrize("flavour", KINDS)
def test_the_bare_base(world, flavour):
    result = world.check(flavour, logits=world.base, context=48)
    assert result.verdict == "mismatch"
    assert "this is the bare base" in result.causes[0]
    assert failed(result).isdisjoint({"tokenizer_differences", "wrong_chat_template"})


@pytest.fixture(scope="module")
def another_adapter(world):
    return world.adapted("another", strength=0.12, seed=7)


@pytest.mark.parametrize("flavour", ["vllm", "trtllm, no logprobs"])
def test_another_adapter(world, another_adapter, flavour):
    # The short context spares the mock the sample texts.
    result = world.check(flavour, logits=another_adapter, context=48)
    assert "does not compute the reference model" in result.summary


def test_an_adapter_at_half_its_scale(world):
    def halved(ids, length):
        return (world.base(ids, length) + world.tuned(ids, length)) / 2

    share = re.search(r"at (\d+)% of its scale", world.check(logits=halved).causes[0])
    assert 35 <= int(share[1]) <= 65


@pytest.mark.parametrize("flavour", ["vllm", "trtllm, text only"])
def test_a_fault_in_decoding_alone(world, flavour):
    def forgetful(ids, prompt_length):
        return world.tuned(ids if len(ids) == prompt_length else ids[-1:], prompt_length)

    result = world.check(flavour, logits=forgetful, context=48)
    assert "only decoding is wrong" in result.causes[0]


def test_probabilities_that_are_wrong_behind_the_right_tokens(world):
    result = world.check("trtllm, no gathered logits", logits=lambda *a: 1.3 * world.tuned(*a))
    assert "kl" in failed(result)
    assert "greedy_margin" not in failed(result)


def test_logits_that_overflow(world):
    def overflowing(ids, length):
        return world.tuned(ids, length) * (math.nan if len(ids) == 20 else 1)

    result = world.check(logits=overflowing)
    assert "nonfinite_positions" in failed(result)
    assert "NaN" in result.causes[0]


def test_a_server_that_adds_to_the_ids(world):
    assert "it was sent" in world.check(prefix=(END_OF_TEXT,)).causes[0]


def test_max_kl_admits_a_quantized_server_and_still_not_the_base(world):
    quantized = noisy(world.tuned, 0.15)
    refused = world.check(logits=quantized)
    assert "kl" in failed(refused)
    assert "--max-kl" in refused.fixes[0]
    options = {"max_kl": 2 * value(refused, "kl")}
    admitted = world.check(logits=quantized, options=options)
    assert admitted.verified, admitted.checks
    assert "bounds overridden: --max-kl" in admitted.summary
    for max_kl in (options["max_kl"], 1000):
        assert not world.check(logits=world.base, options={"max_kl": max_kl}).verified


def test_a_faint_adapter_needs_log_probabilities_and_a_fine_dtype(world):
    faint = world.adapted("faint", torch.float16, strength=0.0005)
    golden = world.record("g", "faint")
    result = world.check(golden=golden, logits=faint)
    assert (result.verdict, result.precision) == ("verified", "float16")
    for flavour, logits in (("trtllm, no logprobs", faint), ("vllm", world.base)):
        result = world.check(flavour, golden, logits=logits)
        assert result.verdict == "inconclusive"
        assert "The bare base could have passed" in result.causes[0]


def test_a_few_bare_tokens_prove_too_little(world):
    Path("short.txt").write_text("[5, 6]")
    golden = llmconv.golden(model_dir=world.folder / "base", prompts="short.txt", output="g").output
    result = world.check("trtllm, no logprobs", golden, logits=world.base)
    assert result.verdict == "inconclusive"
    assert "no near-tie" in result.causes[0]


def test_log_probabilities_of_the_greedy_sampler_are_not_believed(world):
    def certain(route, request, reply):
        for choice in reply.get("choices", ()) if route == "/v1/completions" else ():
            choice["logprobs"]["token_logprobs"] = [0.0] * len(choice["logprobs"]["tokens"])

    result = world.check("trtllm, no gathered logits", intercept=certain)
    assert result.summary.endswith("by its greedy tokens only"), result.causes


def test_the_kl_from_a_few_tokens_is_below_the_whole_one_and_near_it(world):
    golden = load_golden(world.golden)
    exact, base = golden.traces[EXACT], golden.traces["base"]
    whole = distance(exact, base, golden.top).kl
    shares = []
    for count in (1, 5, 20):
        listed = probabilities.listed_like_a_server(golden, base, count)
        closest = probabilities.closest_trace(golden, listed, base.best)
        seen = distance(exact, closest, golden.top).kl
        assert (seen <= whole + 1e-4).all()
        shares.append(seen.sum() / whole.sum())
    assert 0.1 < shares[0] < shares[1] < shares[2]
    assert shares[2] > 0.8


def test_a_sentencepiece_tokenizer_whose_texts_lose_their_space(tmp_path):
    world = make_world(tmp_path, sentencepiece=True)
    for flavour in ("trtllm, text only", "classic"):
        result = world.check(flavour)
        assert result.verified, (flavour, result.causes, result.checks)


def test_the_tokens_that_llama_cpp_joins_into_one_character_are_not_trusted():
    def entry(token, shown, own):
        rivals = [{"id": token, "token": "?", "bytes": own, "logprob": -0.1}]
        return {"id": token, "token": "?", "bytes": shown, "logprob": -0.1, "top_logprobs": rivals}

    content = [entry(7, [65], [65]), entry(243, [231, 171, 153], [153]), entry(8, [66], [66])]
    reply = Completion.model_validate({"choices": [{"logprobs": {"content": content}}]}).reply()
    assert [token.name for token in reply.tokens] == [7, "\ufffd"]


def test_a_position_that_llama_cpp_cannot_answer_in_utf_8_is_passed_over(world):
    def unparsed(route, request, reply):
        if route == "/v1/completions" and len(request["prompt"]) == 12:
            return 500, {"error": {"message": "Failed to parse input at pos 0: \ufffd"}}, {}
        return None

    result = world.check("llama.cpp", intercept=unparsed)
    assert result.verified
    assert {10, 11, 12} & {p.position for p in result.positions if p.prompt == 0} == {10, 12}


# What surrounds the model


def test_a_busy_server_whose_numbers_never_repeat(world):
    chance = torch.Generator().manual_seed(0)

    def jittery(ids, length):
        logits = world.tuned(ids, length)
        return logits + 0.002 * torch.randn(logits.shape, generator=chance)

    assert world.check("trtllm", logits=jittery).verified
    template = TEMPLATE.replace("assistant\n", "assistant ")
    result = world.check("trtllm", logits=jittery, template=template)
    assert failed(result) == {"wrong_chat_template"}


@pytest.mark.parametrize("flavour", ["ray serve", "trtllm, text only"])
def test_a_wrong_chat_template(world, flavour):
    result = world.check(flavour, template="Be brief.\n" + TEMPLATE)
    assert failed(result) == {"wrong_chat_template"}
    assert result.summary.endswith("does not have the reference's chat template")


@pytest.mark.parametrize("flavour", ["vllm", "trtllm, no gathered logits", "trtllm, no logprobs"])
def test_a_wrong_chat_template_of_the_right_length(world, flavour):
    result = world.check(flavour, template=TEMPLATE.replace("assistant\n", "assistant."))
    if FLAVOURS[flavour].most_logprobs:
        assert failed(result) == {"wrong_chat_template"}
        assert " tokens of a sample" not in result.causes[0]
    else:
        assert result.verdict == "inconclusive"


def test_a_missing_chat_template_and_a_missing_chat_route(world):
    assert "is missing" in world.check("trtllm", template="").causes[0]
    result = world.check(intercept=lambda route, *_: (404, {}, {}) if "chat" in route else None)
    assert result.summary.endswith("not checked: chat template")


def test_a_template_that_prints_the_date(world):
    dated = "{{ strftime_now('%d %b %Y') }}\n" + TEMPLATE
    tokenizer = copy.deepcopy(world.tokenizer)
    tokenizer.chat_template = dated
    load(world.folder / "base").bfloat16().save_pretrained("dated")
    tokenizer.save_pretrained("dated")
    golden = world.record("g", base="dated")
    later = "03 Sep 2140\n" + TEMPLATE
    assert world.check(golden=golden, template=later).verified
    assert not world.check(golden=golden, template=later.replace("assistant", "model")).verified
    assert world.check("trtllm", golden, template=later).verdict != "mismatch"


def test_a_template_that_refuses_a_system_message(world):
    tokenizer = copy.deepcopy(world.tokenizer)
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    tokenizer.chat_template = refusal + TEMPLATE
    chats = serving_samples(tokenizer, len(tokenizer), 256).chats
    assert [len(chat.messages) for chat in chats] == [1, 3]


@pytest.mark.parametrize("flavour", ["vllm", "trtllm"])
def test_a_wrong_tokenizer(world, flavour):
    result = world.check(flavour, tokenizer=make_chat_tokenizer(vocab_size=300))
    assert "tokenizer_differences" in failed(result)


def test_a_tokenizer_that_splits_alike_into_other_ids(world):
    class Shifted:
        def __getattr__(self, name):
            return getattr(world.tokenizer, name)

        def encode(self, text):
            return [max(token - 1, 0) for token in world.tokenizer.encode(text)]

    assert "tokenizer_differences" in failed(world.check("trtllm", tokenizer=Shifted()))


@pytest.mark.parametrize("flavour", ["vllm", "trtllm", "trtllm, text only", "classic"])
def test_answers_that_do_not_stop(world, flavour):
    result = world.check(flavour, stop_ids=(END_OF_TEXT,))
    assert failed(result) == {"wrong_stop_ids"}
    assert f"goes on after id {END_OF_TURN}" in result.causes[0]


@pytest.mark.parametrize("flavour", ["vllm", "trtllm", "trtllm, text only"])
def test_answers_that_are_cut_short(world, flavour):
    token = load_golden(world.golden).rows.prompts[0].continuation[3]
    result = world.check(flavour, stop_ids=(END_OF_TURN, token))
    assert result.verdict == "mismatch"
    assert "cut short" in result.causes[0]


def test_a_server_that_bans_the_stop_id(world):
    def endless(ids, length):
        return world.tuned(ids, length).index_fill(0, torch.tensor(END_OF_TURN), -math.inf)

    assert "wrong_stop_ids" in failed(world.check("trtllm, no logprobs", logits=endless))


def test_a_stop_id_that_no_answer_reaches(world):
    model = load(world.folder / "base").bfloat16()
    model.generation_config.eos_token_id = [END_OF_TURN, END_OF_TEXT]
    model.save_pretrained("two")
    world.tokenizer.save_pretrained("two")
    golden = world.record("g", base="two")
    assert f"goes on after id {END_OF_TEXT}" in world.check(golden=golden).causes[0]
    assert world.check(golden=golden, stop_ids=(END_OF_TURN, END_OF_TEXT)).verified
    assert f"No answer ended with the stop id {END_OF_TEXT}." in world.check("trtllm", golden).notes


# References


def test_a_golden_file_without_samples_is_inconclusive(world):
    golden = load_golden(world.golden)
    earlier = replace(golden, description=golden.description.model_copy(update={"serving": None}))
    Path("g").write_bytes(earlier.to_bytes())
    result = world.check(golden="g", template="anything")
    assert result.verdict == "inconclusive"
    assert "wrong_chat_template" in {check.name for check in result.not_run}
    assert not load_golden(Path("g")).description.coverage.serving


@pytest.mark.parametrize(("version", "verdict"), [(1, "inconclusive"), (2, "verified")])
def test_the_sample_golden_files(world, version, verdict):
    from test_compatibility import make_sample_model

    make_sample_model()
    merged = next_logits(load(llmconv.merge(model_dir="base", adapter_dir="lora").output_dir))
    golden = TESTS / "samples" / f"golden-{version}.safetensors"
    result = world.check(golden=golden, logits=merged)
    assert result.verdict == verdict, result.causes
    assert ("not checked: tokenizer, chat template" in result.summary) is result.verified


def test_a_live_reference_records_samples_only_for_a_server(world):
    inputs = {"model_dir": world.folder / "base", "prompts": world.folder / "prompts.jsonl"}
    llmconv.validate(**inputs, merged_dir=world.folder / "base")
    assert [golden.description.serving for _, golden in cache.recordings("*")] == [None]
    with serving(world.mock(logits=world.base)) as url:
        result = llmconv.validate(**inputs, url=url)
    assert result.summary.endswith("by its log-probabilities")


@pytest.mark.parametrize(("flavour", "note"), [("vllm", "too short"), ("trtllm", "It refused")])
def test_a_prompt_beyond_the_servers_context_is_reported(world, flavour, note):
    ids = world.tokenizer.encode(PASSAGES[1])
    Path("p.jsonl").write_text(f"{ids[:12]}\n{ids[:80]}")
    golden = llmconv.golden(model_dir=world.folder / "base", prompts="p.jsonl", output="g").output
    result = world.check(flavour, golden, logits=world.base, context=64)
    assert result.verified, result.causes
    assert any(note in each for each in result.notes)


# The connection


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
    assert pauses == [*transport.RETRY_PAUSES]


def test_a_server_that_is_still_loading(fails, pauses):
    loading = (503, {"error": {"message": "Loading model"}}, {"Retry-After": 86400})
    message, mock = fails(lambda *_: loading)
    assert "is still loading" in message
    assert "HTTP 503: Loading model" in message
    assert pauses == [transport.LONGEST_PAUSE] * (len(mock.requests) - 1) != []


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
