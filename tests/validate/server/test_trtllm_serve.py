"""validate --url against the habits of trtllm-serve: its refusals, stop ids and lora_request."""

from pathlib import Path

import pytest
from support.chat_model import END_OF_TEXT, END_OF_TURN, TEMPLATE
from support.mock_server import serving
from support.server_world import failed, make_world

import llmconv
from llmconv.files.folders import local_folder
from llmconv.trtllm.lora import lora_request
from llmconv.validate.golden.loading import load_golden
from llmconv.validate.golden.passages import PASSAGES

ASSERTION = "token_ids and logprobs have different lengths"
RELEASES = ["trtllm", "trtllm 1.2.1", "trtllm 1.2.1, gathered logits", "trtllm 1.2.1, EOS kept"]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return make_world(tmp_path_factory.mktemp("server"))


@pytest.fixture(scope="module")
def with_endings(world):
    """A golden file whose answers reach a stop id, a few tokens in."""
    endings = load_golden(world.golden).description.serving.endings
    prompts = world.folder / "endings.jsonl"
    prompts.write_text("\n".join(str(ending.ids[:-3]) for ending in endings))
    inputs = {"model_dir": world.folder / "base", "prompts": prompts}
    golden = llmconv.golden(**inputs, output=world.folder / "endings").output
    assert any(END_OF_TURN in prompt.continuation for prompt in load_golden(golden).rows.prompts)
    return golden


def refusing(message, when):
    def intercept(route, request, reply):
        return (400, {"message": message}, {}) if request and when(route, request) else None

    return intercept


@pytest.mark.parametrize("flavour", RELEASES)
@pytest.mark.parametrize("end_id", [END_OF_TURN, END_OF_TEXT], ids=["EOS", "stop word"])
def test_answers_that_end_are_verified(world, with_endings, flavour, end_id):
    result = world.check(flavour, with_endings, logits=world.base, end_id=end_id)
    assert result.verified, result.causes
    assert {"kl_decode", "wrong_stop_ids"} <= {check.name for check in result.checks}


def test_the_mock_fails_as_the_real_server_does_without_the_field(world, with_endings):
    ending = load_golden(with_endings).description.serving.endings[0]
    request = {"model": "x", "prompt": ending.ids, "max_tokens": 3, "temperature": 0, "logprobs": 1}
    mock = world.mock("trtllm", logits=world.base, end_id=END_OF_TEXT)
    assert mock.respond("/v1/completions", request)[1]["message"] == ASSERTION


@pytest.mark.parametrize("flavour", RELEASES[1:3])
def test_1_2_1_is_judged_by_the_log_probabilities_of_its_chat_route(world, flavour):
    result = world.check(flavour, logits=lambda *arguments: 1.3 * world.tuned(*arguments))
    assert "kl" in failed(result)
    assert "greedy_margin" not in failed(result)
    same_length = TEMPLATE.replace("assistant\n", "assistant.")
    assert failed(world.check(flavour, template=same_length)) == {"wrong_chat_template"}


@pytest.mark.parametrize("end_id", [END_OF_TURN, END_OF_TEXT], ids=["EOS", "stop word"])
def test_1_2_1_that_stops_too_early_or_never(world, end_id):
    token = load_golden(world.golden).rows.prompts[0].continuation[3]
    end_id = token if end_id == END_OF_TEXT else end_id
    early = world.check("trtllm 1.2.1", stop_ids=(END_OF_TURN, token), end_id=end_id)
    assert (early.verdict, "cut short" in early.causes[0]) == ("mismatch", True)
    assert failed(world.check("trtllm 1.2.1", stop_ids=(END_OF_TEXT,))) == {"wrong_stop_ids"}


def test_a_chat_route_that_ignores_the_ids_is_not_used(world):
    mock = world.mock("trtllm 1.2.1")

    def without_ids(route, request, reply):
        if request and "prompt_token_ids" in request:
            return *mock.respond(route, request | {"prompt_token_ids": None}), {}
        return None

    result = world.check("trtllm 1.2.1", intercept=without_ids)
    assert result.verified
    assert "by its greedy tokens only" in result.summary


@pytest.mark.parametrize(
    ("message", "is_too_long"),
    [
        (ASSERTION, False),
        ("The sum of prompt length (80) should not exceed max_num_tokens (64)", True),
        ("Prompt length (80) exceeds maximum input length (64).", True),
        ("The decoder prompt (length 80) is longer than the maximum model length of 64.", True),
        ("request (80 tokens) exceeds the available context size (64 tokens)", True),
    ],
    ids=range(5),
)
def test_only_a_real_length_message_excuses_a_prompt(world, message, is_too_long):
    ids = world.tokenizer.encode(PASSAGES[1])
    golden = world.folder / "long"
    if not golden.exists():
        Path("p.jsonl").write_text(f"{ids[:12]}\n{ids[:80]}")
        llmconv.golden(model_dir=world.folder / "base", prompts="p.jsonl", output=golden)
    intercept = refusing(message, lambda _, request: request.get("prompt") == ids[:80])
    if is_too_long:
        result = world.check("trtllm", golden, logits=world.base, intercept=intercept)
        assert result.verified
        assert any("refused a prompt of 80 tokens" in note for note in result.notes)
    else:
        with pytest.raises(llmconv.RunError, match=ASSERTION):
            world.check("trtllm", golden, logits=world.base, intercept=intercept)


@pytest.mark.parametrize("message", [ASSERTION, "'NoneType' object has no attribute 'model_type'"])
def test_the_servers_own_fault_is_not_blamed_on_the_template(world, message):
    with pytest.raises(llmconv.RunError, match="chat/completions refused a request"):
        world.check("trtllm", intercept=refusing(message, lambda route, _: "chat" in route))


@pytest.mark.parametrize("flavour", ["trtllm", "trtllm 1.2.1", "trtllm, no logprobs"])
def test_an_adapter_that_is_sent_with_each_request(world, flavour):
    lora = world.folder / "lora"
    mock = world.mock(flavour, logits=world.base, loras={str(lora): world.tuned})
    with serving(mock) as url:
        result = llmconv.validate(golden=world.golden, url=url, lora_dir=lora)
        sent = [request["lora_request"] for _, _, request in mock.requests if request]
        unasked = llmconv.validate(golden=world.golden, url=url)
    assert result.summary.startswith(f"server with the adapter in {lora} verified")
    assert sent == [lora_request(local_folder(lora))] * len(sent)
    assert "this is the bare base" in unasked.causes[0]
    assert "--lora-dir" in unasked.fixes[0]


def test_an_adapter_that_the_server_drops_or_cannot_find(world):
    lora = world.folder / "lora"
    dropped = world.check("trtllm", options={"lora_dir": lora}, loras={str(lora): world.base})
    assert "this is the bare base" in dropped.causes[0]
    with pytest.raises(llmconv.RunError, match="the same path on the server"):
        world.check("trtllm", options={"lora_dir": lora})


def test_an_adapter_that_cannot_be_checked(world, with_endings):
    lora = {"lora_dir": world.folder / "lora"}
    with pytest.raises(llmconv.InputError, match="name the adapter with --served-model"):
        world.check("vllm", options=lora)
    with pytest.raises(llmconv.InputError, match="needs a reference that has the same adapter"):
        world.check("trtllm", with_endings, options=lora)
    with pytest.raises(llmconv.InputError, match="not a"):
        world.check("trtllm", options={"lora_dir": world.folder / "base"})
