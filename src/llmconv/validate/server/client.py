"""A client for one model on one server. It first finds out which requests the server accepts."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from llmconv.errors import InputError, RunError
from llmconv.files.documents import Json
from llmconv.text import listing
from llmconv.validate.server.replies import (
    PART_OF_A_CHARACTER,
    Completion,
    ModelCard,
    ModelList,
    Rendered,
    Reply,
    Tokenized,
)
from llmconv.validate.server.transport import Refusal, Transport

_MODELS, _COMPLETIONS, _CHAT = "/v1/models", "/v1/completions", "/v1/chat/completions"
_LOGPROB_COUNTS = (20, 5, 1, 0)  # the most that vLLM, OpenAI's own API and a plain engine give
_SHORTEST_CONTEXT = 8
_TO_SEE_A_SPACE = 12  # tokens
_UNUSED_CHAT = [{"role": "user", "content": "This text is unused. The prompt is given as ids."}]

_Shape = TypeVar("_Shape", bound=BaseModel)


@dataclass(frozen=True)
class Dialect:
    """The fields that a kind of server accepts beyond OpenAI's. trtllm-serve refuses others."""

    name: str
    always: Json = field(default_factory=dict)
    unpenalised: Json = field(default_factory=dict)  # turns off any default repetition penalty
    for_ids: Json = field(default_factory=dict)  # makes a completion name its tokens by id
    for_prompt_ids: Json = field(default_factory=dict)
    has_logit_bias: bool = False


_VLLM = Dialect(
    "vLLM",
    unpenalised={"repetition_penalty": 1},
    for_ids={"return_token_ids": True, "return_tokens_as_token_ids": True},
    for_prompt_ids={"return_token_ids": True},
    has_logit_bias=True,
)
# trtllm-serve sizes logit_bias by a vocabulary that may not be the engine's, so it is not used.
_TRTLLM = Dialect(
    "trtllm-serve",
    # Otherwise it cuts a stop id from the ids but not from the log-probabilities, and then fails.
    always={"include_stop_str_in_output": True},
    unpenalised={"repetition_penalty": 1},
    for_ids={"detokenize": False},
)
_LLAMA_CPP = Dialect("llama.cpp", unpenalised={"repeat_penalty": 1}, has_logit_bias=True)
_PLAIN = Dialect("an OpenAI-compatible server")
_BY_OWNER = {"vllm": _VLLM, "tensorrt_llm": _TRTLLM, "llamacpp": _LLAMA_CPP}


class Server:
    def __init__(self, transport: Transport, model: str, card: ModelCard | None) -> None:
        self.transport, self.model, self.card = transport, model, card
        self._stated = _BY_OWNER.get(card.owned_by or "") if card else None
        length = card and (card.max_model_len or (card.meta and card.meta.n_ctx))
        self.context_length = max(length, _SHORTEST_CONTEXT) if length else None
        self._dialect, self._logprobs = _PLAIN, 0
        self._chat_logprobs = 0  # set if only the chat route gives log-probabilities
        self._selection: Json = {"model": model}
        self.gives_only_text = True
        self.keeps_spaces = False  # whether every token's text is known to keep its first space

    @property
    def kind(self) -> str:
        return (self._stated or _PLAIN).name

    @property
    def has_logit_bias(self) -> bool:
        return (self._stated or _PLAIN).has_logit_bias

    def select_adapter(self, lora_request: Json) -> None:
        """Ask for this adapter in every request, as trtllm-serve's clients must."""
        if self._stated not in (None, _TRTLLM):
            raise InputError(
                f"--lora-dir is sent as a lora_request, which {self.kind} ignores",
                fix="leave it out, and name the adapter with --served-model",
            )
        self._selection |= {"lora_request": lora_request}

    def negotiate(self, ids: Sequence[int], new_tokens: int, can_read_text: bool) -> None:
        """Find the most informative request the server accepts. `ids` must be a safe prompt."""
        refusals = []
        for offer in self._offers():
            self._dialect, self._logprobs = offer
            try:
                reply = self.complete(ids, new_tokens)
            except Refusal as refusal:
                refusals.append(refusal)
                if refusal.lacks_route:
                    break
            else:
                # llama.cpp returns no scores for an incomplete UTF-8 character.
                self.gives_only_text = reply.tokens is None and reply.text != PART_OF_A_CHARACTER
                if self._dialect is _TRTLLM and not self._logprobs and can_read_text:
                    self._negotiate_chat_route(ids)
                return
        last = refusals[-1]
        last.cause = "the check needs /v1/completions, with token ids as the prompt"
        if last.is_of_adapter and "lora_request" in self._selection:
            last.cause = "the server must take a lora_request, and it reads the adapter itself"
            last.fix = "serve with LoRA enabled, and give --lora-dir the same path on the server"
        raise last

    def score(self, ids: Sequence[int], new_tokens: int) -> Reply:
        """Continue the ids greedily, on the route that gives log-probabilities if any does."""
        if not self._chat_logprobs:
            return self.complete(ids, new_tokens)
        request = self._greedy(new_tokens) | _scored_chat(self._chat_logprobs)
        request |= {"messages": _UNUSED_CHAT, "prompt_token_ids": list(ids)}
        reply = self._reply(_CHAT, request)
        # A stop id that the server names is the last token. An engine leaves out its EOS.
        return replace(reply, may_lack_end=reply.stop_id is None)

    def complete(self, ids: Sequence[int], new_tokens: int, forced: int | None = None) -> Reply:
        request = self._greedy(new_tokens) | self._dialect.for_ids | self._scored()
        if forced is not None:
            request["logit_bias"] = {str(forced): 100}
        try:
            return self._reply(_COMPLETIONS, request | {"prompt": list(ids)})
        except Refusal as refusal:
            if refusal.is_of_a_split_character:
                return Reply(tokens=None, text=PART_OF_A_CHARACTER)
            raise

    def complete_with_defaults(self, ids: Sequence[int], new_tokens: int) -> Reply:
        """Continue the ids greedily, and leave every penalty as the server has it."""
        request = self._least(new_tokens) | self._dialect.for_ids | self._scored()
        return self._reply(_COMPLETIONS, request | {"prompt": list(ids)})

    def answer(self, prompt: str | list[int] | list[Json], new_tokens: int) -> Reply:
        """Continue a text, ids or a chat. Tokens come back as the server spells them."""
        request = self._greedy(new_tokens) | self._dialect.for_prompt_ids
        if isinstance(prompt, str) or not isinstance(prompt[0], dict):
            return self._reply(_COMPLETIONS, request | self._scored() | {"prompt": prompt})
        request["messages"] = prompt
        if count := self._logprobs or self._chat_logprobs:
            with suppress(Refusal):
                return self._reply(_CHAT, request | _scored_chat(count))
        return self._reply(_CHAT, request)

    def answer_ids(self, ids: list[int], new_tokens: int, of_chat: bool) -> Reply:
        """Continue the ids of a text or a chat, so that the reply compares with `answer`'s."""
        if of_chat and self._chat_logprobs:
            return self.score(ids, new_tokens)
        return self.answer(ids, new_tokens)

    def tokenized(self, prompt: str | list[Json]) -> list[int] | None:
        """Return the ids of a text or a chat, or None if the server has no route for that."""
        # A gateway may guard or lack every route outside /v1, and the check can do without.
        with suppress(RunError):
            if self._stated is _VLLM:
                key = "prompt" if isinstance(prompt, str) else "messages"
                request = {"model": self.model, key: prompt}
                return _ask(self.transport, Tokenized, "/tokenize", request).tokens
            if self._stated is _LLAMA_CPP:
                if not isinstance(prompt, str):
                    request = {"model": self.model, "messages": prompt}
                    prompt = _ask(self.transport, Rendered, "/apply-template", request).prompt
                fields = {"model": self.model, "content": prompt, "add_special": True}
                return _ask(self.transport, Tokenized, "/tokenize", fields).tokens
        return None

    def detokenized(self, ids: Sequence[int]) -> str | None:
        """Return the text of the ids, or None if the server has no route for that."""
        with suppress(RunError):
            if self._stated in (_VLLM, _LLAMA_CPP):
                request = {"model": self.model, "tokens": list(ids)}
                return _ask(self.transport, Rendered, "/detokenize", request).prompt
        return None

    def _negotiate_chat_route(self, ids: Sequence[int]) -> None:
        """trtllm-serve 1.2.1 gives log-probabilities only on its chat route, which takes ids."""
        for count in filter(None, _LOGPROB_COUNTS):
            self._chat_logprobs = count
            with suppress(Refusal):
                reply = self.score(ids, _TO_SEE_A_SPACE)
                # The count shows that the ids were the prompt, and not the unused chat.
                if reply.prompt_length == len(ids) and (reply.tokens or not reply.text):
                    # It decodes each token alone, so one space shows that it drops none.
                    self.keeps_spaces = any(token.shows_spaces for token in reply.tokens or ())
                    return
        self._chat_logprobs = 0

    def _offers(self) -> Iterator[tuple[Dialect, int]]:
        """Return the dialects and log-probability counts to try, the most informative first.

        Ray Serve, OpenLLM and gateways report their own name, so an unknown server may be any kind.
        """
        dialects = (self._stated, _PLAIN) if self._stated else (_VLLM, _TRTLLM, _PLAIN)
        return ((dialect, count) for count in _LOGPROB_COUNTS for dialect in dialects)

    def _least(self, new_tokens: int) -> Json:
        return self._selection | {"max_tokens": new_tokens, "temperature": 0} | self._dialect.always

    def _greedy(self, new_tokens: int) -> Json:
        penalties = {"frequency_penalty": 0, "presence_penalty": 0} | self._dialect.unpenalised
        return self._least(new_tokens) | penalties

    def _scored(self) -> Json:
        return {"logprobs": self._logprobs} if self._logprobs else {}

    def _reply(self, route: str, request: Json) -> Reply:
        return _ask(self.transport, Completion, route, request).reply()


def connect(transport: Transport, wanted: str | None) -> Server:
    """Choose the model. trtllm-serve answers to any name, so one that is not listed is refused."""
    try:
        cards = _ask(transport, ModelList, _MODELS, None).data
    except Refusal as refusal:
        if refusal.lacks_route and wanted:
            return Server(transport, wanted, None)
        if refusal.lacks_route:
            refusal.fix = "check --url; if the server does not list its models, pass --served-model"
        raise
    if not cards:
        raise RunError(
            f"the server at {transport.root} lists no model",
            cause="the server is still loading, or nothing is deployed",
            fix="wait until the model has loaded, and try again",
        )
    named = [card for card in cards if wanted in (None, card.id, *(card.aliases or ()))]
    if named and (wanted or len({card.id for card in cards}) == 1):
        return Server(transport, wanted or named[0].id, named[0])
    problem = f"has no model named {wanted}" if wanted else "has several models"
    raise InputError(
        f"the server at {transport.root} {problem}",
        found=listing((transport.shown(card.id) for card in cards), 10),
        fix="pass one of these as --served-model",
    )


def _scored_chat(count: int) -> Json:
    return {"logprobs": True} | ({"top_logprobs": count} if count > 1 else {})


def _ask(transport: Transport, shape: type[_Shape], route: str, request: Json | None) -> _Shape:
    content = transport.ask(route, request)
    try:
        return shape.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])) or "its content"
        raise transport.malformed(route, f"{where}: {problem['msg']}, in {content}") from None
