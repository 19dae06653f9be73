"""The options of each command, checked as far as they can be on their own."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from llmconv.errors import InputError
from llmconv.text import listing

Location = str | os.PathLike[str]

DEVICES = ("cpu", "cuda")
DTYPES = ("bfloat16", "float16", "float32")
_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}


def dtype_name(given: str, *also: str) -> str:
    return one_of("--dtype", _DTYPE_ALIASES.get(given, given), (*also, *DTYPES))


def one_of(flag: str, given: str, choices: tuple[str, ...]) -> str:
    if given not in choices:
        raise InputError(f"{flag} cannot be {given!r}", fix=f"use one of {listing(choices)}")
    return given


def require_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not value > 0:
            flag = f"--{name.replace('_', '-')}"
            raise InputError(f"{flag} cannot be {value}", fix="give a number above zero")


def several(given: Location | Sequence[Location] | None) -> tuple[Location, ...]:
    return (given,) if isinstance(given, str | os.PathLike) else tuple(given or ())


@dataclass(frozen=True)
class Inputs:
    """A base model, and the adapters to lay over it in order."""

    model: Location | None
    adapters: tuple[Location, ...] = ()
    revision: str | None = None
    adapter_revision: str | None = None


@dataclass(frozen=True)
class Layout:
    """How a checkpoint is spread over GPUs."""

    tp_size: int = 1
    pp_size: int = 1
    use_parallel_embedding: bool = False
    embedding_sharding_dim: int = 0

    def __post_init__(self) -> None:
        require_positive(tp_size=self.tp_size, pp_size=self.pp_size)
        one_of("--embedding-sharding-dim", str(self.embedding_sharding_dim), ("0", "1"))

    @property
    def world_size(self) -> int:
        return self.tp_size * self.pp_size


@dataclass(frozen=True)
class BuildOptions:
    max_batch_size: int | None = None
    max_input_len: int | None = None
    max_seq_len: int | None = None
    max_num_tokens: int | None = None
    gather_context_logits: bool = False
    extra_args: tuple[str, ...] = ()


@dataclass(frozen=True)
class Overrides:
    """Bounds that replace the measured ones."""

    max_kl: float | None = None
    max_logit_error: float | None = None
    min_top1: float | None = None
    max_hidden_error: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            highest = 1 if name == "min_top1" else 1e30
            if value is not None and not 0 <= value <= highest:
                raise InputError(
                    f"--{name.replace('_', '-')} cannot be {value}",
                    fix="give a fraction from 0 to 1" if highest == 1 else "give 0 or more",
                )


@dataclass(frozen=True, kw_only=True)
class ValidateOptions:
    prompts: Path | None = None
    reports: tuple[Path, ...] = ()
    device: str = "cpu"
    runtime: str = "transformers"
    tp_size: int = 1
    timeout: float = 1800
    overrides: Overrides = field(default_factory=Overrides)

    def __post_init__(self) -> None:
        one_of("--device", self.device, DEVICES)
        one_of("--runtime", self.runtime, ("transformers", "trtllm"))
        require_positive(tp_size=self.tp_size, timeout=self.timeout)
