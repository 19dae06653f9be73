"""OpenAI-compatible servers on loopback, which compute with transformers.

Each flavour takes and returns the fields that its namesake's source does. None is the real thing.
"""

import json
import math
import threading
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import torch

from support.chat_model import END_OF_TURN

_ONE_AT_A_TIME = threading.Lock()  # threads that share a tiny model only slow each other
_OPENAI = {"model", "prompt", "messages", "max_tokens", "temperature", "logprobs", "top_logprobs"}
_OPENAI |= {"frequency_penalty", "presence_penalty", "logit_bias"}


@dataclass(frozen=True)
class Flavour:
    owner: str
    most_logprobs: int = 20
    own_fields: frozenset = frozenset()
    is_strict: bool = False  # refuses fields that it does not know
    lists_rivals: bool = True
    is_trtllm: bool = False  # with its messages, and its way of cutting the last token
    keeps_end_id: bool = False
    scores_completions: bool = True
    chat_shape: bool = False  # even for completions
    tokenizes: bool = False


_VLLM_FIELDS = {"repetition_penalty", "return_token_ids", "return_tokens_as_token_ids"}
_VLLM = Flavour("vllm", own_fields=frozenset(_VLLM_FIELDS), tokenizes=True)
_TRTLLM_FIELDS = {"repetition_penalty", "detokenize", "include_stop_str_in_output", "lora_request"}
_TRTLLM = Flavour(
    "tensorrt_llm",
    own_fields=frozenset({*_TRTLLM_FIELDS, "prompt_token_ids"}),
    is_strict=True,
    is_trtllm=True,
)
_TRTLLM_1_2 = replace(_TRTLLM, scores_completions=False)
FLAVOURS = {
    "vllm": _VLLM,
    "ray serve": replace(_VLLM, owner="organization-owner", tokenizes=False),
    "trtllm": _TRTLLM,
    "trtllm, no gathered logits": replace(_TRTLLM, most_logprobs=1, lists_rivals=False),
    "trtllm 1.2.1": replace(_TRTLLM_1_2, most_logprobs=1, lists_rivals=False),
    "trtllm 1.2.1, gathered logits": _TRTLLM_1_2,
    "trtllm 1.2.1, EOS kept": replace(_TRTLLM_1_2, keeps_end_id=True),
    "trtllm, no logprobs": replace(_TRTLLM, most_logprobs=0),
    "trtllm, text only": replace(_TRTLLM, most_logprobs=0, own_fields=frozenset()),
    "llama.cpp": Flavour("llamacpp", chat_shape=True),
    "classic": Flavour("someone", most_logprobs=5, is_strict=True),
}


def next_logits(model, dtype=torch.bfloat16):
    """The model as a function of the ids so far, and of how many of them were the prompt.

    Its weights and logits are rounded to the dtype. 16-bit arithmetic is slow on a CPU.
    """
    model, known = model.to(dtype).float(), {}

    def after(ids, prompt_length):
        if (ids := tuple(ids)) not in known:
            with _ONE_AT_A_TIME, torch.inference_mode():
                logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
            for length, row in enumerate(logits[:40].to(dtype).float(), 1):  # as a prefix cache
                known.setdefault(ids[:length], row)
            known.setdefault(ids, logits[-1].to(dtype).float())
        return known[ids]

    return after


class BadRequestError(Exception):
    pass


@dataclass
class Mock:
    logits: Callable
    tokenizer: object
    flavour: Flavour = _VLLM
    stop_ids: tuple = (END_OF_TURN,)
    end_id: int = END_OF_TURN  # the tokenizer's EOS; trtllm-serve takes the others for stop words
    template: str | None = None  # instead of the tokenizer's
    adapters: dict = field(default_factory=dict)  # more models, by name
    loras: dict = field(default_factory=dict)  # the models for a lora_request, by path
    card: dict = field(default_factory=dict)  # more fields for the list of models
    context: int = 256
    default_penalty: float = 1  # on repeated tokens, unless a request sets its own
    prefix: tuple = ()  # put before every prompt
    # Given the route, the request and the right reply, returns (status, body, headers) or None.
    intercept: Callable = lambda route, request, reply: None
    requests: list = field(default_factory=list)  # each with its route, headers and content

    def respond(self, route, request):
        try:
            if route == "/v1/models":
                return 200, {"data": [self._card(name) for name in ("tuned", *self.adapters)]}
            if route in ("/v1/completions", "/v1/chat/completions"):
                return 200, self._complete(request)
            if route == "/tokenize" and self.flavour.tokenizes:
                return 200, {"tokens": self._prompt_ids(request)}
            if route == "/detokenize" and self.flavour.tokenizes:
                return 200, {"prompt": self.tokenizer.decode(request["tokens"])}
        except BadRequestError as error:
            return 400, {"object": "error", "message": str(error)}
        return 404, {"detail": "Not Found"}

    def _card(self, name):
        length = {"max_model_len": self.context} if self.flavour.owner == "vllm" else {}
        return {"id": name, "owned_by": self.flavour.owner} | length | self.card

    def _prompt_ids(self, request):
        prompt = request.get("prompt") or request.get("prompt_token_ids")
        if prompt is None:
            if self.template == "":
                raise BadRequestError("this tokenizer has no chat template")
            prompt = self.tokenizer.apply_chat_template(
                request["messages"],
                chat_template=self.template,
                tokenize=False,
                add_generation_prompt=True,
            )
        return [*self.prefix, *(self.tokenizer.encode(prompt) if type(prompt) is str else prompt)]

    def _complete(self, request):
        flavour, is_chat = self.flavour, "messages" in request
        of_other_route = {"detokenize"} if is_chat else {"prompt_token_ids"}
        unknown = request.keys() - _OPENAI - (flavour.own_fields - of_other_route)
        if unknown and flavour.is_strict:
            raise BadRequestError(f"Extra inputs are not permitted: {sorted(unknown)}")
        request = {key: value for key, value in request.items() if key not in unknown}
        count = int(request.get("top_logprobs") or request.get("logprobs") or 0)
        if count > (flavour.most_logprobs if is_chat or flavour.scores_completions else 0):
            raise BadRequestError("that many logprobs are not supported")
        if request.get("top_logprobs") and not flavour.lists_rivals:
            raise BadRequestError("`gather_generation_logits` must be `True` for `top_logprobs`")
        prompt = self._prompt_ids(request)
        if len(prompt) + request["max_tokens"] > self.context:
            if flavour.is_trtllm:
                raise BadRequestError(f"The sum should not exceed max_seq_len ({self.context})")
            raise BadRequestError(f"the maximum context length is {self.context} tokens")

        steps, stop_reason = self._generate(prompt, request), None
        stopped = steps[-1][0] in self.stop_ids
        if stopped and flavour.is_trtllm:
            steps, stop_reason = self._cut_like_trtllm(steps, count, request)
        ids = [token for token, _ in steps]
        text = self.tokenizer.backend_tokenizer.decode(ids)
        choice = {"message": {"content": text}} if is_chat else {"text": text}
        choice |= {"finish_reason": "stop" if stopped else "length", "stop_reason": stop_reason}
        shape = self._chat_shape if is_chat or flavour.chat_shape else self._classic_shape
        choice["logprobs"] = shape(steps, count, request) if count else None
        reply = {"usage": {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}}
        if request.get("detokenize") is False:
            choice |= {"text": "", "token_ids": ids}
        if request.get("return_token_ids"):
            choice["token_ids"] = ids
            (reply if is_chat else choice)["prompt_token_ids"] = prompt
        return reply | {"choices": [choice]}

    def _cut_like_trtllm(self, steps, count, request):
        """The steps that are returned, and the stop reason."""
        if (last := steps[-1][0]) == self.end_id:
            return steps if self.flavour.keeps_end_id else steps[:-1], None
        if request.get("include_stop_str_in_output"):
            return steps, last
        if count:  # it cuts the id, and keeps its log-probability
            raise BadRequestError("token_ids and logprobs have different lengths")
        return steps[:-1], last

    def _model_for(self, request):
        if not (lora := request.get("lora_request")):
            return self.adapters.get(request["model"], self.logits)
        assert lora.keys() == {"lora_name", "lora_int_id", "lora_path"}
        if lora["lora_path"] not in self.loras:
            raise BadRequestError(f"lora_path ({lora['lora_path']}) does not exist.")
        return self.loras[lora["lora_path"]]

    def _generate(self, prompt, request):
        """Each new token, with the log-probabilities before any bias."""
        assert request["temperature"] == 0
        logits_after, ids, steps = self._model_for(request), [*prompt], []
        for _ in range(request["max_tokens"]):
            logits = logits_after(ids, len(prompt))
            biased, seen = logits.numpy().copy(), sorted(set(ids))
            penalty = request.get("repetition_penalty", self.default_penalty)
            biased[seen] *= [1 / penalty if value > 0 else penalty for value in biased[seen]]
            for token, bias in request.get("logit_bias", {}).items():
                biased[int(token)] += bias
            ids.append(int(biased.argmax()))
            steps.append((ids[-1], logits.log_softmax(-1).numpy()))
            if ids[-1] in self.stop_ids:
                break
        return steps

    def _entries(self, step, count, request):
        """The chosen token and then its rivals, each as its id, its text and its number."""
        chosen, logprobs = step
        rivals = (-logprobs).argsort()[:count].tolist() if self.flavour.lists_rivals else []
        decode = self.tokenizer.backend_tokenizer.decode
        as_id = request.get("return_tokens_as_token_ids")
        return [
            (token, f"token_id:{token}" if as_id else decode([token], False), _number(value))
            for token, value in zip([chosen, *rivals], logprobs[[chosen, *rivals]], strict=True)
        ]

    def _classic_shape(self, steps, count, request):
        rows = [self._entries(step, count, request) for step in steps]
        return {
            "tokens": [row[0][1] for row in rows],
            "token_logprobs": [row[0][2] for row in rows],
            "top_logprobs": [{text: number for _, text, number in row[1:]} for row in rows],
        }

    def _chat_shape(self, steps, count, request):
        def entry(token, text, number):
            return {"token": text, "logprob": number} | ({"id": token} if has_ids else {})

        has_ids = self.flavour.chat_shape
        rows = [[entry(*each) for each in self._entries(step, count, request)] for step in steps]
        return {"content": [row[0] | {"top_logprobs": row[1:]} for row in rows]}


def _number(value):
    return None if math.isnan(value) else max(float(value), -9999.0)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        mock, sent = self.server.mock, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = json.loads(sent) if sent else None
        mock.requests.append((self.path, dict(self.headers), request))
        # A proxy is sent the whole URL, so a mock can stand in for a proxy and the server behind.
        route = urlsplit(self.path).path
        status, reply = mock.respond(route, request)
        status, reply, headers = mock.intercept(route, request, reply) or (status, reply, {})
        if status is None:  # hang up
            self.close_connection = True
            return
        body = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_CONNECT = do_POST

    def log_message(self, *arguments):
        pass


class _QuietServer(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, request, client_address):
        with suppress(ConnectionError):  # llmconv hangs up on a reply that is too large or late
            raise


@contextmanager
def serving(mock):
    """Yields the mock's URL."""
    with _QuietServer(("127.0.0.1", 0), _Handler) as server:
        server.mock = mock
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
