"""validate --url on what surrounds the model: its tokenizer, chat template and stop ids."""

import copy
import math
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.chat_model import (
    END_OF_TEXT,
    END_OF_TURN,
    TEMPLATE,
    make_chat_tokenizer,
)
from support.mock_server import FLAVOURS, next_logits, serving
from support.models import load
from support.processes import TESTS
from support.sample_model import make_sample_model
from support.server_world import failed, make_world

import llmconv
from llmconv.validate.golden import cache
from llmconv.validate.golden.loading import load_golden
from llmconv.validate.golden.passages import PASSAGES
from llmconv.validate.golden.tokenizer import serving_samples


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return make_world(tmp_path_factory.mktemp("server"))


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


def test_a_wrong_chat_template_is_quoted_where_the_server_detokenizes(world):
    template = TEMPLATE.replace("<|start|>assistant", "<|start|>resistant")
    cause = world.check(template=template).causes[0]
    assert re.search(r'writes ".*>resistant\\n", where the reference has ".*>assistant\\n"', cause)

    def without_route(route, *_):
        return (404, {}, {}) if route == "/detokenize" else None

    assert "gives the ids" in world.check(template=template, intercept=without_route).causes[0]
    # Another tokenizer would misread the reference's ids.
    other = world.check(template=template, tokenizer=make_chat_tokenizer(vocab_size=300))
    assert "it writes" not in " ".join(other.causes)


@pytest.mark.parametrize("flavour", ["vllm", "trtllm", "trtllm 1.2.1"])
def test_a_chat_route_that_answers_with_an_error_text(world, flavour):
    def fallback(route, request, reply):
        if "chat" in route:
            choice = {"message": {"content": "Service unavailable"}, "finish_reason": "stop"}
            return 200, {"choices": [choice]}, {}
        return None

    assert not world.check(flavour, intercept=fallback).verified


def _filtered(choice):
    choice["message"]["content"] = "[blocked]"


def _cut_short(choice):
    del choice["logprobs"]["content"][1:], choice.get("token_ids", [])[1:]
    choice["message"]["content"], choice["finish_reason"] = "", "stop"


def _as_sure_of_another_token(choice):
    _filtered(choice)
    for entry in choice["logprobs"]["content"]:
        entry["token"] = "[blocked]"
    if "token_ids" in choice:
        choice["token_ids"] = [7] * len(choice["token_ids"])


@pytest.mark.parametrize("flavour", ["vllm", "trtllm"])
@pytest.mark.parametrize("change", [_filtered, _cut_short, _as_sure_of_another_token])
def test_a_chat_route_with_the_right_numbers_and_another_answer(world, flavour, change):
    def gateway(route, request, reply):
        if "chat" in route:
            change(reply["choices"][0])

    assert failed(world.check(flavour, intercept=gateway)) == {"wrong_chat_template"}


def test_a_missing_chat_template_and_a_missing_chat_route(world):
    assert "is missing" in world.check("trtllm", template="").causes[0]
    result = world.check(intercept=lambda route, *_: (404, {}, {}) if "chat" in route else None)
    assert "; not checked: chat template;" in result.summary


def test_a_template_that_prints_the_date(world):
    dated = "{{ strftime_now('%d %b %Y') }}\n" + TEMPLATE
    tokenizer = copy.deepcopy(world.tokenizer)
    tokenizer.chat_template = dated
    load(world.folder / "base").bfloat16().save_pretrained("dated")
    tokenizer.save_pretrained("dated")
    golden = world.record("g", base="dated")
    later = "03 Sep 2140\n" + TEMPLATE
    assert world.check(golden=golden, template=later).verified
    result = world.check(golden=golden, template=later.replace("assistant", "model"))
    assert '<|start|>model\\n", where' in result.causes[0]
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
    assert "by its log-probabilities; a model" in result.summary


@pytest.mark.parametrize(("flavour", "note"), [("vllm", "too short"), ("trtllm", "server refused")])
def test_a_prompt_beyond_the_servers_context_is_reported(world, flavour, note):
    ids = world.tokenizer.encode(PASSAGES[1])
    Path("p.jsonl").write_text(f"{ids[:12]}\n{ids[:80]}")
    golden = llmconv.golden(model_dir=world.folder / "base", prompts="p.jsonl", output="g").output
    result = world.check(flavour, golden, logits=world.base, context=64)
    assert result.verified, result.causes
    assert any(note in each for each in result.notes)
