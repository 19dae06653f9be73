"""An exported repository, unchanged, in real Triton (make test-triton).

The server, its Python backend and llmconv's text models are real. The TensorRT-LLM backend is a
double, so no engine is run.
"""

import json
import queue
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import DoubledMachine
from support import taught_chat
from support.manual import blocks
from support.processes import wait_for
from support.taught_chat import ANSWERS, BOS, END_OF_TURN, EOS, GREETING, LONG_CHAT, STORY, chat_ids
from support.triton_server import HOST, triton_server

import llmconv

pytestmark = pytest.mark.triton

ENDLESS = 77
HELLO = {"text_input": GREETING[0]["content"], "chat": True}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A bfloat16 engine with a window and adapters, in a folder with an awkward name."""
    folder = tmp_path_factory.mktemp("triton") / 'caf\u00e9 "a" \\b'
    tokenizer, adapted = taught_chat.make_taught_model(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        machine = DoubledMachine(tmp_path_factory.mktemp("machine"), patch)
        llmconv.convert(model_dir="base")
        llmconv.export_lora(adapter_dir="lora", triton=True)
        llmconv.build(lora_dir="trt_lora", max_batch_size=4)
        start = shlex.split(llmconv.export_triton().next_command)
        with triton_server(start, machine.folder, DOUBLE_ENDLESS=str(ENDLESS)) as server:
            yield SimpleNamespace(**locals())


def by_transformers(world, ids, most=60, with_adapter=False):
    """Return the greedy answer's ids, with the one that ends it."""
    world.adapted.base_model.enable_adapter_layers()
    if not with_adapter:
        world.adapted.base_model.disable_adapter_layers()
    output = world.adapted.generate(
        input_ids=torch.tensor([ids]), max_new_tokens=most, do_sample=False, pad_token_id=0
    )
    return output[0, len(ids) :].tolist()


def text_of(world, ids):
    return world.tokenizer.decode(ids, skip_special_tokens=True)


def both_ways(world, **fields):
    """Return the answer and its finish reason, which must be the same if they are streamed."""
    whole, pieces = world.server.generate(**fields), world.server.stream(**fields)
    assert "error" not in whole, whole
    assert "".join(piece["text_output"] for piece in pieces) == whole["text_output"]
    reasons = [piece["finish_reason"] for piece in pieces]
    assert reasons == [""] * (len(pieces) - 1) + [whole["finish_reason"]]
    return whole["text_output"], whole["finish_reason"]


def last_sent(world):
    return world.machine.calls("triton")[-1]


@pytest.mark.parametrize(("messages", "taught"), ANSWERS, ids=["greeting", "beyond the window"])
def test_a_chats_answer_and_its_end_are_those_of_transformers(world, messages, taught):
    prompt = chat_ids(world.tokenizer, messages)
    expected = by_transformers(world, prompt)
    assert (text_of(world, expected), expected[-1]) == (taught, END_OF_TURN)
    assert both_ways(world, messages=json.dumps(messages)) == (taught, "stop")
    assert last_sent(world)["input_ids"] == prompt
    assert prompt.count(BOS) == 1


def test_a_stream_comes_in_pieces_of_whole_characters(world):
    pieces = [each["text_output"] for each in world.server.stream(messages=json.dumps(LONG_CHAT))]
    assert {"今", "日", "は", "🙂"} <= set(pieces)


def test_one_message_is_a_chat_on_request_and_a_templated_text_gets_no_second_bos(world):
    prompt = chat_ids(world.tokenizer, GREETING)
    assert both_ways(world, **HELLO) == (ANSWERS[0][1], "stop")
    assert last_sent(world)["input_ids"] == prompt
    text = world.tokenizer.apply_chat_template(GREETING, add_generation_prompt=True, tokenize=False)
    world.server.generate(text_input=text)
    assert last_sent(world)["input_ids"] == prompt


def test_a_plain_text_goes_on_with_its_space_and_ends_at_the_eos(world):
    prompt = world.tokenizer.encode(STORY[0])
    expected = by_transformers(world, prompt)
    assert (text_of(world, prompt + expected), expected[-1]) == ("".join(STORY), EOS)
    assert both_ways(world, text_input=STORY[0]) == (STORY[1], "stop")
    assert last_sent(world)["input_ids"] == prompt


def test_an_answer_ends_at_max_tokens(world):
    expected = by_transformers(world, chat_ids(world.tokenizer, GREETING))
    assert both_ways(world, **HELLO, max_tokens=3) == (text_of(world, expected[:3]), "length")
    assert both_ways(world, **HELLO, max_tokens=len(expected))[1] == "stop"
    assert both_ways(world, **HELLO, max_tokens=len(expected) - 1)[1] == "length"


def test_a_request_may_nest_its_settings_and_have_empty_fields_of_other_servers(world):
    nested = {"parameters": {"stream": True, "max_tokens": 3}, "stop_words": "", "bad_words": ""}
    assert both_ways(world, **HELLO, **nested) == both_ways(world, **HELLO, max_tokens=3)


def test_the_window_reaches_the_engine(world):
    """On text that it has not learned, the model's answer depends on what the window hides."""
    text = "a quick brown fox jumps over the lazy dog and says"
    prompt = world.tokenizer.encode(text)
    expected = by_transformers(world, prompt, most=4)
    answer = world.server.generate(text_input=text, max_tokens=4)["text_output"]
    assert text + answer == text_of(world, prompt + expected)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(world.adapted.config, "sliding_window", None)
        assert by_transformers(world, prompt, most=4) != expected


def test_a_temperature_samples_and_a_seed_repeats(world):
    hot = HELLO | {"temperature": 50, "max_tokens": 12}
    first, second = (world.server.generate(**hot)["text_output"] for _ in range(2))
    assert len({first, second, ANSWERS[0][1]}) == 3
    assert world.server.generate(**hot, seed=5) == world.server.generate(**hot, seed=5)
    assert world.server.generate(**HELLO, temperature=0, top_p=0.9)["text_output"] == ANSWERS[0][1]


def test_requests_side_by_side_get_their_own_answers(world):
    def ask(pair):
        return both_ways(world, messages=json.dumps(pair[0]))[0]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, ANSWERS * 4)) == [answer for _, answer in ANSWERS * 4]


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"max_tokens": 5}, "either text_input or messages"),
        ({"text_input": "a", "messages": "[]"}, "either text_input or messages"),
        ({"messages": "hello"}, "messages is not JSON"),
        ({"messages": '["hello"]'}, "must be a JSON list"),
        ({"text_input": "a " * 200}, "this engine takes 1 to 127"),
        ({"text_input": "a", "max_tokens": 0}, "at least 1"),
        ({"text_input": "a", "lora_task_id": 404}, "not found in cache"),
        ({"text_input": "a", "lora_name": "alice"}, "has no input lora_name"),
        ({"text_input": "a", "parameters": {"max_new_tokens": 3}}, "has no input max_new_tokens"),
    ],
)
def test_a_bad_request_gets_an_error(world, fields, said):
    assert said in world.server.generate(**fields)["error"]
    assert said in world.server.stream(**fields)[-1]["error"]


def test_the_manuals_client_sends_a_bfloat16_adapter(world, monkeypatch, capsys):
    (client,) = [code.text for code in blocks("python") if "tritonclient" in code.text]
    client = client.replace("localhost:8001", f"{HOST}:{world.server.grpc_port}")
    monkeypatch.setenv("no_grpc_proxy", HOST)
    Path("trt_lora").mkdir()
    Path("trt_lora/alice").symlink_to(world.folder / "trt_lora/lora")
    exec(client.replace("Hello", HELLO["text_input"]), {})
    expected = by_transformers(world, chat_ids(world.tokenizer, GREETING), with_adapter=True)
    assert (
        capsys.readouterr().out.strip() == text_of(world, expected) == taught_chat.ADAPTERS_ANSWER
    )
    task = last_sent(world)["lora_task_id"]
    assert both_ways(world, **HELLO, lora_task_id=task) == (text_of(world, expected), "stop")
    assert both_ways(world, **HELLO) == (ANSWERS[0][1], "stop")


def grpc_client(world, monkeypatch, **arrays):
    from tritonclient import grpc
    from tritonclient.utils import np_to_triton_dtype

    monkeypatch.setenv("no_grpc_proxy", HOST)
    inputs = [
        grpc.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array
        )
        for name, array in {"text_input": np.array(["once"], object), **arrays}.items()
    ]
    return grpc.InferenceServerClient(f"{HOST}:{world.server.grpc_port}"), inputs


def test_an_adapter_without_its_id_does_not_get_the_bases_answer(world, monkeypatch):
    config = np.load(world.folder / "trt_lora/lora/model.lora_config.npy")
    client, inputs = grpc_client(world, monkeypatch, lora_config=config)
    with client, pytest.raises(Exception, match="need a lora_task_id"):
        client.infer("text", inputs)


def test_a_cancelled_stream_stops_the_engine_and_holds_up_no_other_request(world, monkeypatch):
    endless = {"seed": np.array([ENDLESS], np.uint64), "top_k": np.array([5], np.int32)}
    (client, inputs), arrived = grpc_client(world, monkeypatch, **endless), queue.Queue()
    with client:
        client.start_stream(lambda result, error: arrived.put(error))
        client.async_stream_infer("text_stream", inputs)
        assert arrived.get(timeout=60) is None  # a piece arrives while the engine still runs
        assert both_ways(world, **HELLO) == (ANSWERS[0][1], "stop")
        assert not world.machine.calls("stopped")
        client.stop_stream(cancel_requests=True)
    wait_for(lambda: world.machine.calls("stopped"))


def test_a_repository_that_triton_has_loaded_can_be_replaced(world):
    paths = {"engine_dir": world.folder / "trt_engine", "output_dir": world.folder / "triton_repo"}
    llmconv.export_triton(**paths, force=True)
