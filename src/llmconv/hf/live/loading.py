"""Configs and tokenizers as transformers reads them. No remote code is ever run."""

import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from llmconv.errors import InputError
from llmconv.events import warn
from llmconv.files.documents import Json, json_bytes
from llmconv.files.folders import Folder
from llmconv.hf.config import with_both_rope_spellings
from llmconv.hf.tokenizer import tokenizer_files

IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")


@contextmanager
def quietly() -> Iterator[None]:
    """Turn off gradients, and silence transformers and PEFT: llmconv makes its own checks."""
    with ExitStack() as stack:
        # PEFT imports bitsandbytes even where nothing needs it.
        for logger in transformers.logging.get_logger(), logging.getLogger("bitsandbytes"):
            if logger.isEnabledFor(logging.WARNING):  # setting a level is slow, and calls nest
                stack.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            yield


def readable_config(config: Json, where: str) -> Json:
    """Return the config, with RoPE keys added if the installed transformers would miss them."""
    needs_both = IS_TRANSFORMERS_4 or config.get("rope_scaling")
    return with_both_rope_spellings(config, where) if needs_both else config


def load_config(config: Json, where: str) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "config.json").write_bytes(json_bytes(config))
        try:
            return transformers.AutoConfig.from_pretrained(scratch, trust_remote_code=False)
        except Exception as error:  # each config class has its own errors
            raise unusable(where, error) from error


def unusable(where: str, error: Exception) -> InputError:
    return InputError(
        f"transformers {transformers.__version__} cannot make a causal language model of {where}",
        found=" ".join(str(error).split())[:300],
        cause="the reference is transformers' own model, and llmconv never runs remote code",
        fix="correct the config, or install a transformers that has this model",
    )


def load_tokenizer(config: Json | None, folders: Sequence[Folder]) -> Any:
    files = tokenizer_files(folders)
    if files.vocabulary_owner is None:
        return None
    with tempfile.TemporaryDirectory() as scratch:
        model = {"config.json": json_bytes(config)} if config else {}  # may set the class
        for name, data in (files.contents() | model).items():
            (Path(scratch) / name).parent.mkdir(exist_ok=True)
            (Path(scratch) / name).write_bytes(data)
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(scratch, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises plain Exceptions
            warn(f"the tokenizer in {files.vocabulary_owner.label} does not load: {error!s:.200}")
            return None
    # A multimodal model may keep its template in chat_template.json, which only a processor reads.
    tokenizer.chat_template = tokenizer.chat_template or files.default_chat_template
    return tokenizer
