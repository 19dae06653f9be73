"""validate --url against mock servers: which models it catches, and what it will not claim."""

import math
import re
import shutil
from pathlib import Path

import pytest
import torch
from support.chat_model import (
    END_OF_TEXT,
)
from support.mock_server import FLAVOURS
from support.models import edit_json
from support.server_world import KINDS, failed, make_world, noisy, value

import llmconv
from llmconv.validate.golden.file import EXACT
from llmconv.validate.golden.loading import load_golden
from llmconv.validate.golden.measures import distance
from llmconv.validate.server import probabilities
from llmconv.validate.server.replies import Completion


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return make_world(tmp_path_factory.mktemp("server"))


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_the_right_model_is_verified(world, flavour):
    result = world.check(flavour)
    assert result.verified, (result.causes, result.checks)
    has_logprobs = FLAVOURS[flavour].most_logprobs > 0
    basis = "log-probabilities; a model within a KL of" if has_logprobs else "greedy tokens only; a"
    assert basis in result.summary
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


@pytest.mark.parametrize("flavour", KINDS)
def test_a_default_penalty(world, flavour):
    result = world.check(flavour, default_penalty=1.5)
    assert result.verdict == "mismatch"
    assert "wrong_generation_settings" in failed(result) or "text only" in flavour


def test_the_references_own_penalty_is_no_fault(world, tmp_path):
    base = shutil.copytree(world.folder / "base", tmp_path / "base")
    edit_json(base / "generation_config.json", repetition_penalty=1.5)
    golden = world.record(tmp_path / "golden", base=base)
    for penalty, verdict in ((1.5, "verified"), (1, "verified"), (4, "mismatch")):
        assert world.check(golden=golden, default_penalty=penalty).verdict == verdict


@pytest.mark.parametrize("broken", [math.nan, None])
def test_a_nan_among_the_listed_log_probabilities(world, broken):
    def poisoned(route, request, reply):
        if route == "/v1/completions" and (scores := reply["choices"][0]["logprobs"]):
            for chosen, top in zip(scores["tokens"], scores["top_logprobs"], strict=True):
                top.update({name: broken for name in top if name != chosen})

    assert "nonfinite_positions" in failed(world.check(intercept=poisoned))


def test_max_kl_admits_a_quantized_server_and_still_not_the_base(world):
    quantized = noisy(world.tuned, 0.15)
    refused = world.check(logits=quantized)
    assert "kl" in failed(refused)
    assert "--served-dir" in refused.fixes[-1]
    options = {"max_kl": 2 * value(refused, "kl")}
    admitted = world.check(logits=quantized, options=options)
    assert admitted.verified, admitted.checks
    assert "bounds overridden: --max-kl" in admitted.summary
    for max_kl in (0.1, 1000):
        checks = world.check(options={"max_kl": max_kl}).checks
        assert next(check.bound for check in checks if check.name == "top1_agreement") >= 0.5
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
    assert "by its greedy tokens only;" in result.summary, result.causes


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
    for flavour in ("trtllm, text only", "trtllm 1.2.1", "classic"):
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
