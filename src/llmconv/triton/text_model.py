"""A Triton model that takes text, has the engine's model continue it, and returns text.

`llmconv export-triton` copies this file into the repository, where Triton runs it. It needs numpy
and transformers, and not llmconv. If its config is decoupled it streams the answer in pieces.
"""

import hashlib
import json
import os
import secrets
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton
from transformers import AutoTokenizer

_ENGINE_OUTPUTS = ["output_ids", "sequence_length"]
_WAITING_BATCHES = 4  # requests beyond this many batches wait here, and not in the engine's queue


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        settings = {key: value["string_value"] for key, value in config["parameters"].items()}
        # Triton's Python takes only ASCII paths, except as bytes. Each model has its own process.
        os.chdir(settings["engine_path"].encode())
        digest = hashlib.sha256(Path("config.json").read_bytes()).hexdigest()
        if digest != settings["engine_config_sha256"]:  # its windows and limits may differ too
            raise ValueError(
                f"this repository was written for another engine than {settings['engine_path']}; "
                "run `llmconv export-triton --force` again"
            )
        self.tokenizer = AutoTokenizer.from_pretrained(
            "./tokenizer", trust_remote_code=False, local_files_only=True
        )
        generation_config = json.loads(Path("generation_config.json").read_bytes())
        self.stop_ids = stop_ids(generation_config, self.tokenizer)
        self.engine_model = settings["engine_model"]
        self.max_seq_len = int(settings["max_seq_len"])
        self.max_prompt_len = int(settings["max_prompt_len"])
        self.streams = triton.using_decoupled_model_transaction_policy(config)
        self.workers = ThreadPoolExecutor(_WAITING_BATCHES * int(settings["max_batch_size"]))

    def execute(self, requests: list[Any]) -> None:
        """Answer each request in a thread, so that the engine can batch them."""
        for request in requests:
            self.workers.submit(self._answer, request, request.get_response_sender())

    def finalize(self) -> None:
        self.workers.shutdown()

    def _answer(self, request: Any, sender: Any) -> None:
        try:
            unsent, reason = "", ""
            for piece, reason in self._generate(request, sender):
                unsent += piece
                if self.streams and unsent and not reason:
                    sender.send(_response(unsent, reason))
                    unsent = ""
            last = _response(unsent, reason)
        except Exception as error:  # the client waits until it gets a last response
            last = triton.InferenceResponse(error=triton.TritonError(str(error)))
        sender.send(last, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def _generate(self, request: Any, sender: Any) -> Iterator[tuple[str, str]]:
        """Yield the answer's pieces. The last comes with the reason why it ends: stop or length."""
        _refuse_unknown_fields(request)
        messages = _messages(request)
        prompt = prompt_ids(self.tokenizer, _value(request, "text_input"), messages)
        inputs, request_id = self._engine_inputs(request, prompt), uuid.uuid4().hex
        # A text goes on from its prompt, and so may start with a space. A chat's answer does not.
        text, has_stopped = TextStream(self.tokenizer, [] if messages else prompt), False
        is_cancelled = False
        for ids in self._ask_engine(inputs, request_id):
            if not is_cancelled and (is_cancelled := sender.is_cancelled()):
                list(self._ask_engine([*inputs, _scalar("stop", True, np.bool_)], request_id))
            has_stopped = has_stopped or not self.stop_ids.isdisjoint(ids)
            yield text.add([token for token in ids if token not in self.stop_ids]), ""
        yield text.rest(), "stop" if has_stopped else "length"

    def _engine_inputs(self, request: Any, prompt: list[int]) -> list[Any]:
        if not 0 < len(prompt) <= self.max_prompt_len:
            raise ValueError(
                f"the prompt has {len(prompt)} tokens; this engine takes 1 to {self.max_prompt_len}"
            )
        room = self.max_seq_len - len(prompt)
        if (wanted := _value(request, "max_tokens", room)) < 1:
            raise ValueError("max_tokens must be at least 1")
        inputs = [
            triton.Tensor("input_ids", np.array([prompt], np.int32)),
            _scalar("input_lengths", len(prompt), np.int32),
            _scalar("request_output_len", min(wanted, room), np.int32),
            _scalar("streaming", self.streams, np.bool_),
            # The engine would hide an end id. It returns a stop word, which shows why it stopped.
            _scalar("end_id", -1, np.int32),
        ]
        if words := sorted(self.stop_ids):  # the first row has the ids, the second each word's end
            table = [words, list(range(1, len(words) + 1))]
            inputs.append(triton.Tensor("stop_words_list", np.array([table], np.int32)))
        return inputs + _sampling_inputs(request) + _adapter_inputs(request)

    def _ask_engine(self, inputs: list[Any], request_id: str) -> Iterator[list[int]]:
        """Yield the new token ids of each response."""
        asking = triton.InferenceRequest(
            model_name=self.engine_model,
            request_id=request_id,
            inputs=inputs,
            requested_output_names=_ENGINE_OUTPUTS,
            preferred_memory=triton.PreferredMemory(triton.TRITONSERVER_MEMORY_CPU, 0),
        )
        for response in asking.exec(decoupled=True):
            if response.has_error():
                raise RuntimeError(response.error().message())
            ids, length = (triton.get_output_tensor_by_name(response, n) for n in _ENGINE_OUTPUTS)
            if ids is not None and (count := int(length.as_numpy().item())):
                yield ids.as_numpy().ravel()[:count].tolist()


def stop_ids(generation_config: dict[str, Any], tokenizer: Any) -> set[int]:
    """Return the ids that end an answer: the generation config's, and the tokenizer's EOS."""
    stated = generation_config.get("eos_token_id")
    ids = [*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id]
    return {token for token in ids if token is not None}


def prompt_ids(tokenizer: Any, text: str | None, messages: list[Any] | None) -> list[int]:
    """Return the ids of a chat, or else of a text, with at most one BOS at their start."""
    if messages:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    # A text that starts with a BOS has been through the template too, in the client.
    is_templated = messages or (tokenizer.bos_token and str(text).startswith(tokenizer.bos_token))
    return list(tokenizer.encode(text, add_special_tokens=not is_templated))


class TextStream:
    """Decodes tokens as they arrive, to the same text as if they were decoded at once.

    A token's text depends on the one before, and a character may span several tokens. So new tokens
    are decoded together with the last piece, and are held back until they end in a whole character.
    """

    def __init__(self, tokenizer: Any, context: list[int]) -> None:
        self._tokenizer = tokenizer
        self._last_piece = list(context)
        self._held: list[int] = []

    def add(self, ids: list[int]) -> str:
        self._held += ids
        piece = self.rest()
        if not piece or piece.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._last_piece, self._held = self._held, []
        return piece

    def rest(self) -> str:
        """Return the text that has been held back."""
        known = len(self._decode(self._last_piece))
        return self._decode(self._last_piece + self._held)[known:]

    def _decode(self, ids: list[int]) -> str:
        settings = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(ids, **settings))


def _refuse_unknown_fields(request: Any) -> None:
    """Triton hands over any field that is not an input as a parameter, and does not complain.

    To ignore one such as `lora_name` would be to answer as another model than was asked for.
    """
    given = json.loads(request.parameters() or "{}")
    # The route decides whether an answer is streamed.
    if unknown := sorted(name for name, value in given.items() if value and name != "stream"):
        raise ValueError(f"this model has no input {unknown[0]}; its config.pbtxt lists the inputs")


def _messages(request: Any) -> list[Any] | None:
    """Return the request's chat, or None if it has a plain text."""
    text, listed = _value(request, "text_input"), _value(request, "messages")
    if (text is None) == (listed is None):
        raise ValueError("a request needs either text_input or messages")
    if listed is None:
        return [{"role": "user", "content": text}] if _value(request, "chat") else None
    try:
        messages = json.loads(listed)
    except ValueError as error:
        raise ValueError(f"messages is not JSON: {error}") from error
    if not (messages and isinstance(messages, list) and all(type(m) is dict for m in messages)):
        raise ValueError(
            'messages must be a JSON list, such as [{"role": "user", "content": "Hi"}]'
        )
    return messages


def _sampling_inputs(request: Any) -> list[Any]:
    """Return the engine's sampling settings. Without any, or at temperature 0, it is greedy."""
    temperature, top_k, top_p = (_value(request, n) for n in ("temperature", "top_k", "top_p"))
    inputs = [_scalar("repetition_penalty", _value(request, "repetition_penalty", 1), np.float32)]
    if temperature == 0 or (temperature, top_k, top_p) == (None, None, None):
        return [*inputs, _scalar("runtime_top_k", 1, np.int32)]
    return [
        *inputs,
        _scalar("temperature", 1 if temperature is None else temperature, np.float32),
        _scalar("runtime_top_k", top_k or 0, np.int32),
        _scalar("runtime_top_p", top_p or 1, np.float32),  # with neither, the engine is greedy
        _scalar("seed", _value(request, "seed", secrets.randbits(63)), np.uint64),
    ]


def _adapter_inputs(request: Any) -> list[Any]:
    """Pass an adapter on as it came, since numpy cannot hold bfloat16."""
    parts = (triton.get_input_tensor_by_name(request, n) for n in ("lora_weights", "lora_config"))
    tensors = [tensor for tensor in parts if tensor is not None]
    if (task := _value(request, "lora_task_id")) is not None:
        return [_scalar("lora_task_id", task, np.uint64), *tensors]
    if tensors:  # the engine would silently answer as the base model
        raise ValueError("lora_weights and lora_config need a lora_task_id")
    return []


def _value(request: Any, name: str, default: Any = None) -> Any:
    tensor = triton.get_input_tensor_by_name(request, name)
    value = default if tensor is None else tensor.as_numpy().item()
    return value.decode() if isinstance(value, bytes) else value


def _scalar(name: str, value: object, dtype: type) -> Any:
    return triton.Tensor(name, np.array([[value]], dtype))


def _response(text: str, finish_reason: str) -> Any:
    outputs = {"text_output": text, "finish_reason": finish_reason}
    return triton.InferenceResponse(
        [triton.Tensor(name, np.array([value.encode()], object)) for name, value in outputs.items()]
    )
