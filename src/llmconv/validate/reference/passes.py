"""The two ways in which a streamed model is run: over whole sequences, and token by token."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode

from llmconv.events import task
from llmconv.hf.live.long_inputs import in_parts
from llmconv.hf.live.streaming import StreamedModel, is_unloaded
from llmconv.hf.live.structure import attention_of, mixer_of, mlp_of
from llmconv.validate.golden.trace import Recorder, batches, site_of
from llmconv.validate.reference.routing import Routing, routed

_PRODUCTS = (
    "linear",
    "matmul",
    "__matmul__",
    "bmm",
    "addmm",
    "baddbmm",
    "scaled_dot_product_attention",
)

# Given a prompt's index, the step and the logits, returns the token to go on with.
Chooser = Callable[[int, int, torch.Tensor], int]


class _WideProducts(TorchFunctionMode):
    """Sums 16-bit matrix products in float32, as a GPU does. On most CPUs that is also faster."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") not in _PRODUCTS:
            return func(*args, **kwargs)
        dtype = next(value.dtype for value in (*args, *kwargs.values()) if _is_float(value))
        # A stack of experts is loaded and widened one expert at a time.
        wide_args = [v.float() if _is_float(v) and not _is_stack(v) else v for v in args]
        wide_kwargs = {
            key: value.float() if _is_float(value) else value for key, value in kwargs.items()
        }
        return func(*wide_args, **wide_kwargs).to(dtype)


def _is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _is_stack(value: torch.Tensor) -> bool:
    return is_unloaded(value) and value.ndim == 3


def score(
    model: StreamedModel,
    recorder: Recorder,
    longrope_length: int | None,
    label: str,
    routing: Routing | None = None,
) -> None:
    """Record each prompt with its continuation, in one forward pass and without a cache."""
    prompts = recorder.rows.prompts
    groups = list(batches([len(prompt.fed) for prompt in prompts], longrope_length))
    narrow = model.module.dtype != torch.float32 and model.device.type == "cpu"
    with task(label, len(groups) * max(1, len(model.layers))) as advance:
        for batch in groups:
            length = max(len(prompts[index].fed) for index in batch)
            # Padding on the right needs no mask: no earlier position can see it. It repeats the
            # prompt, since one token over and over would skew the counts for quantized inputs.
            ids = [tuple(islice(cycle(prompts[index].fed), length)) for index in batch]
            with ExitStack() as hooks, _WideProducts() if narrow else nullcontext():
                spans = [range(len(prompts[index].fed)) for index in batch]
                hooks.enter_context(routed(model.layers, routing, batch, spans))
                hooks.enter_context(in_parts(model.layers, length))
                _watch(model, recorder, batch, hooks, advance)
                tensor = torch.tensor(ids, device=model.device)
                output = model.module(
                    input_ids=tensor, attention_mask=torch.ones_like(tensor), use_cache=False
                )
            parts = output.logits[0].float().cpu().split([len(prompts[i].scored) for i in batch])
            for index, logits in zip(batch, parts, strict=True):
                recorder.add_logits(index, prompts[index].scored.start, logits.numpy())


def decode(
    model: StreamedModel,
    prompts: Sequence[tuple[int, ...]],
    steps: Sequence[int],
    choose: Chooser,
    longrope_length: int | None,
    label: str,
    routing: Routing | None = None,
) -> None:
    """Continue each prompt through transformers' KV cache."""
    # A batch's prompts take the same number of steps. Padding would enter a recurrent state, and
    # shift the chunks of chunked attention, so there they also have the same length.
    may_pad, groups = _has_only_plain_attention(model), []
    kinds = [(count, 0 if may_pad else len(ids)) for count, ids in zip(steps, prompts, strict=True)]
    for kind in sorted(set(kinds)):
        same = [index for index, own in enumerate(kinds) if own == kind]
        for places in batches([len(prompts[index]) for index in same], longrope_length):
            groups.append([same[place] for place in places])
    model.module.generation_config = transformers.GenerationConfig()  # no penalties, no stop token
    with task(label, sum(steps[batch[0]] for batch in groups)) as advance:
        for batch in groups:
            width = max(len(prompts[index]) for index in batch)
            ids = [(0,) * (width - len(prompts[index])) + prompts[index] for index in batch]
            mask = [[0] * (width - len(prompts[i])) + [1] * len(prompts[i]) for i in batch]
            spans = [range(width - len(prompts[i]), width + steps[i] - 1) for i in batch]
            with routed(model.layers, routing, batch, spans), in_parts(model.layers, width):
                model.module.generate(
                    input_ids=torch.tensor(ids, device=model.device),
                    attention_mask=torch.tensor(mask, device=model.device),
                    logits_processor=[_steering(batch, width, choose, advance)],
                    max_new_tokens=steps[batch[0]],
                    do_sample=False,
                    use_cache=True,
                    eos_token_id=-1,
                    pad_token_id=0,
                )


def _has_only_plain_attention(model: StreamedModel) -> bool:
    kinds = getattr(model.module.config.get_text_config(), "layer_types", None) or ()
    is_plain = set(kinds) <= {"full_attention", "sliding_attention"}
    is_recurrent = getattr(model.module, "_is_stateful", False)
    return is_plain and not is_recurrent and all(map(attention_of, model.layers))


def _steering(
    batch: list[int], width: int, choose: Chooser, advance: Callable[[float], None]
) -> Any:
    def steer(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        forced = torch.zeros_like(logits)
        for row, index in enumerate(batch):
            forced[row, choose(index, ids.shape[1] - width, logits[row].cpu())] = 1
        advance(1)
        return forced

    return steer


def _watch(
    model: StreamedModel,
    recorder: Recorder,
    batch: list[int],
    hooks: ExitStack,
    advance: Callable[[float], None],
) -> None:
    length = max(len(recorder.rows.prompts[index].fed) for index in batch)

    def sketch(site: int, states: Any) -> None:
        if states.numel() % (len(batch) * length):  # not by token, so the trace has no states
            return
        by_prompt = states.reshape(len(batch), length, -1).float().cpu().numpy()
        for index, rows in zip(batch, by_prompt, strict=True):
            recorder.add_hidden(site, index, rows)

    def branch(site: int, module: Any, arguments: tuple[Any, ...], output: Any) -> None:
        states = output[0] if isinstance(output, tuple | list) else output
        # BLOOM's and MPT's modules add the residual themselves.
        names = list(inspect.signature(type(module).forward).parameters)
        adds_residual = names[2:3] == ["residual"]  # after self and the states
        sketch(site, states - arguments[1] if adds_residual else states)

    def keep_scored(_: Any, arguments: tuple[torch.Tensor]) -> torch.Tensor:
        scored = [recorder.rows.prompts[index].scored for index in batch]
        return torch.cat(
            [rows[s.start : s.stop] for rows, s in zip(arguments[0], scored, strict=True)]
        )[None]

    def embedded(_: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        sketch(0, arguments[0] if arguments else keywords["hidden_states"])

    hooks.enter_context(model.module.get_output_embeddings().register_forward_pre_hook(keep_scored))
    for number, layer in enumerate(model.layers):
        if number == 0:
            hooks.enter_context(layer.register_forward_pre_hook(embedded, with_kwargs=True))
        hooks.enter_context(layer.register_forward_hook(lambda *_: advance(1)))
        for part, module in (("attention", mixer_of(layer)), ("mlp", mlp_of(layer))):
            if module is None:  # a hybrid's layer may have only one of the two
                sketch(site_of(number, part), torch.zeros(len(batch), length, 1))
            else:
                hook = partial(branch, site_of(number, part))
                hooks.enter_context(module.register_forward_hook(hook))
