"""A chat model with an adapter, its golden file, and mock servers of it."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import llmconv
from llmconv.validate.golden.passages import PASSAGES
from support.chat_model import (
    make_chat_model,
)
from support.mock_server import FLAVOURS, Mock, next_logits, serving
from support.models import load, make_adapter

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
