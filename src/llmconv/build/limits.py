"""Batch and length limits that suit the model, and that agree with each other."""

from dataclasses import dataclass, replace

from llmconv.build.flags import Flags, take_number
from llmconv.errors import InputError
from llmconv.events import note, warn
from llmconv.options import BuildOptions
from llmconv.text import byte_size
from llmconv.trtllm.config import CheckpointConfig
from llmconv.trtllm.memory import unfused_attention_bytes
from llmconv.trtllm.shapes import check_length

DEFAULT_BATCH_SIZE = 8
DEFAULT_LONGEST = 8192
_ROOM_TO_ANSWER = 1024
_UNFUSED_BUDGET = 4 << 30  # bytes; it leaves room for a 7B model on a 24 GB GPU
_SHORTEST_DEFAULT_PROMPT = 512


@dataclass(frozen=True)
class Limits:
    max_batch_size: int
    max_input_len: int
    max_seq_len: int
    max_num_tokens: int
    batch_is_default: bool = False
    input_is_default: bool = False

    @property
    def sizes(self) -> dict[str, int]:
        return {name: value for name, value in vars(self).items() if name.startswith("max_")}


def choose_limits(config: CheckpointConfig, options: BuildOptions, flags: Flags) -> Limits:
    """Fill in the limits that are not given. Any among trtllm-build's `flags` are moved out."""
    batch = take_number(flags, "--max_batch_size", options.max_batch_size)
    prompt = take_number(flags, "--max_input_len", options.max_input_len)
    total = take_number(flags, "--max_seq_len", options.max_seq_len)
    tokens = take_number(flags, "--max_num_tokens", options.max_num_tokens)
    answer = take_number(flags, "--max_output_len", None)
    positions = config.max_position_embeddings

    if total is None and prompt and answer:
        total = prompt + answer
    elif total is None:
        total = min(positions, max(DEFAULT_LONGEST, (prompt or answer or 0) + _ROOM_TO_ANSWER))
        if total < positions:
            note(f"sequences are limited to {total} tokens; --max-seq-len can go up to {positions}")
    batch_is_default, input_is_default = batch is None, prompt is None
    if prompt is None and tokens and tokens < total - (answer or 1):
        warn(
            f"--max-input-len is lowered to {tokens}, since a prompt must fit in --max-num-tokens; "
            f"raise that to {total - (answer or 1)} for the longest prompts"
        )
    prompt = prompt or max(1, min(total - (answer or 1), tokens or total))
    batch = batch or min(DEFAULT_BATCH_SIZE, tokens or DEFAULT_BATCH_SIZE)
    tokens = tokens or max(prompt, batch, min(DEFAULT_LONGEST, total * batch))

    if prompt + (answer or 0) > total:
        wanted = f"--max-input-len {prompt}" + (
            f" plus --max_output_len {answer}" if answer else ""
        )
        raise _inconsistent(
            wanted, f"--max-seq-len {total}", "a sequence holds both the prompt and the answer"
        )
    if prompt > tokens:
        raise _inconsistent(
            f"--max-input-len {prompt}",
            f"--max-num-tokens {tokens}",
            "a whole prompt is processed in one step",
        )
    if batch > tokens:
        raise _inconsistent(
            f"--max-batch-size {batch}",
            f"--max-num-tokens {tokens}",
            "each request in a batch adds one token per step",
        )
    if answer:
        note(f"--max_output_len {answer} is an old spelling; it gives --max_seq_len {total}")
    check_length(config, total)
    return Limits(batch, prompt, total, tokens, batch_is_default, input_is_default)


def shrunk_for_unfused(limits: Limits, config: CheckpointConfig, reason: str) -> Limits:
    """Lower the default limits, prompt length first, until unfused attention fits its budget."""
    batch, prompt = limits.max_batch_size, limits.max_input_len
    wanted = unfused_attention_bytes(config, batch, prompt)
    while unfused_attention_bytes(config, batch, prompt) > _UNFUSED_BUDGET:
        if limits.input_is_default and prompt > _SHORTEST_DEFAULT_PROMPT:
            prompt = 1 << ((prompt - 1).bit_length() - 1)  # the next power of two below
        elif limits.batch_is_default and batch > 1:
            batch //= 2
        else:
            break
    lowered = []
    if prompt < limits.max_input_len:
        lowered.append(f"--max-input-len is lowered to {prompt}")
    if batch < limits.max_batch_size:
        lowered.append(f"--max-batch-size is lowered to {batch}")
    if lowered:
        warn(
            f"{' and '.join(lowered)}: {reason}, and unfused attention would reserve "
            f"{byte_size(wanted)} for {limits.max_batch_size} prompts of {limits.max_input_len} "
            "tokens; give both limits to choose for yourself"
        )
    return replace(limits, max_batch_size=batch, max_input_len=prompt)


def _inconsistent(larger: str, smaller: str, cause: str) -> InputError:
    return InputError(
        f"{larger} is more than {smaller}", cause=cause, fix="lower the first, or raise the second"
    )
