"""Runs the reference, and gathers the results into a Golden."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from llmconv.errors import InputError
from llmconv.events import task
from llmconv.hf.live.loading import load_tokenizer
from llmconv.hf.live.streaming import StreamedModel
from llmconv.hf.live.structure import transposed_weights
from llmconv.hf.prompt_file import PromptEntry
from llmconv.store.manifest import InputRecord, timestamp
from llmconv.trtllm.machine import package_version
from llmconv.validate.golden import file as golden
from llmconv.validate.golden import prompts
from llmconv.validate.golden.facts import ModelFacts
from llmconv.validate.golden.file import PROBE_COLUMNS, PROBE_ROWS, Description, Golden, Probe
from llmconv.validate.golden.measures import distance
from llmconv.validate.golden.trace import Prompt, Recorder, ScoredPositions, Trace, top_count
from llmconv.validate.reference import known_differences
from llmconv.validate.reference.passes import decode, score
from llmconv.validate.reference.variants import Reference
from llmconv.version import __version__
from llmconv.weights.source import Array

_NAMED_RIVALS = 64
_MOST_FLOAT32_KL = 1e-5


def record(
    reference: Reference,
    facts: ModelFacts,
    entries: list[PromptEntry] | None,
    limits: prompts.LengthLimits,
    origins: list[InputRecord],
    weight_dtypes: Sequence[str],
    run_dtypes: Sequence[str],
) -> Golden:
    """Only the dtypes asked for are measured: each costs a pass over the model."""
    folders = [reference.base.folder, *(adapter.folder for adapter in reference.adapters)]
    tokenizer = load_tokenizer(reference.config, folders)
    notes = []
    if entries:
        requests = prompts.from_entries(entries, facts, tokenizer, limits)
    else:
        requests = prompts.built_in(facts, tokenizer, limits)
        if tokenizer is None:
            notes.append(
                "The model has no tokenizer that loads, so the prompts are seeded token ids."
            )
    if reference.adopted:
        notes.append(f"The reference uses {' and '.join(reference.adopted)}, as TensorRT-LLM does.")

    traces: dict[str, Trace] = {}
    columns = None

    def add(name: str, model: StreamedModel, label: str, hidden: bool = True) -> Array:
        recorder = Recorder(rows, facts.vocab_size, facts.layers, columns)
        score(model, recorder, facts.longrope_length, f"reference: {label}")
        trace = recorder.trace()
        traces[name] = trace if hidden else Trace(trace.logits, trace.rest, trace.best, None)
        return recorder.columns

    with known_differences.exact_alibi(reference.config):
        rows = _continue_greedily(reference, facts, requests)
        columns = add(golden.EXACT, reference.exact, "float32")
        if not np.isfinite(traces[golden.EXACT].rest).all():
            raise InputError(
                f"{reference.base.folder.label} gives non-finite logits in float32",
                cause="its weights hold NaN or infinite values, so it cannot serve as a reference",
                fix="fetch the model again, or use an earlier checkpoint",
            )
        add(golden.PERTURBED, reference.perturbed(), "float32 noise")
        _check_agreement(reference, traces, top_count(facts.vocab_size))
        for dtype in filter(reference.rounding_changes, weight_dtypes):
            add(golden.rounded(dtype), reference.with_weights(dtype), f"{dtype} weights")
        if reference.adapters:
            add(golden.BASE, reference.without_adapters(), "the bare base", hidden=False)
            for dtype in filter(reference.rounding_changes_base, weight_dtypes):
                name, label = golden.rounded(dtype, golden.BASE), f"the bare base in {dtype}"
                add(name, reference.without_adapters(dtype), label, hidden=False)
    for dtype in run_dtypes:
        name, label = golden.computed_in(dtype), f"{dtype} noise"
        add(name, reference.computed_in(dtype), label, hidden=False)
        if not np.isfinite(traces[name].rest).all():
            # Eager attention has 16-bit scores, which can overflow where fused ones do not.
            add(name, reference.computed_in(dtype, fused=True), label, hidden=False)

    probes, probe_values = _probe_adapters(reference)
    packages = ("torch", "transformers", "peft")
    description = Description(
        created=timestamp(),
        versions={"llmconv": __version__}
        | {name: package_version(name) or "" for name in packages},
        inputs=origins,
        device=reference.device,
        facts=facts,
        prompts=[list(prompt.ids) for prompt in rows.prompts],
        continuations=[list(prompt.continuation) for prompt in rows.prompts],
        token_texts=_token_texts(tokenizer, rows, columns),
        probes=probes,
        notes=notes,
    )
    return Golden(description, columns, traces, probe_values)


def _check_agreement(reference: Reference, traces: dict[str, Trace], top: int) -> None:
    """Noise is measured on PEFT's merge of each layer. A wrong one would widen every bound."""
    kl = distance(traces[golden.EXACT], traces[golden.PERTURBED], top).kl.mean()
    if not kl <= _MOST_FLOAT32_KL:
        raise InputError(
            f"two float32 runs of {reference.base.folder.label} disagree, "
            "so it cannot be a reference",
            found=f"a KL of {kl:.2g} between them",
            cause="PEFT merges this adapter differently from how it runs it, "
            "or the model is unstable",
            fix="use the merged folder as --model-dir, without --adapter-dir",
        )


def _continue_greedily(
    reference: Reference, facts: ModelFacts, requests: list[prompts.Request]
) -> ScoredPositions:
    chosen: list[list[int]] = [[] for _ in requests]

    def choose(index: int, step: int, logits: torch.Tensor) -> int:
        chosen[index].append(int(logits.argmax()))
        return chosen[index][-1]

    ids, steps = [r.ids for r in requests], [r.new_tokens for r in requests]
    decode(reference.exact, ids, steps, choose, facts.longrope_length, "reference: greedy tokens")
    return ScoredPositions(
        [Prompt(start, tuple(tokens)) for start, tokens in zip(ids, chosen, strict=True)]
    )


def _probe_adapters(reference: Reference) -> tuple[list[Probe], Array]:
    """For each matrix that the adapters change, the rows that change most, before and after."""
    shapes = reference.exact.shapes if reference.adapters else {}
    matrices = {name: shape for name, shape in shapes.items() if len(shape) == 2}
    probes: list[Probe] = []
    conv1d = transposed_weights(reference.skeleton)
    values = np.zeros((len(matrices), 2, PROBE_ROWS, PROBE_COLUMNS), np.float32)
    if not matrices:
        return [], values
    with task("reference: the adapter's change", len(matrices)) as advance:
        for name, shape in matrices.items():
            transposed = name in conv1d

            def leading_columns(whole: torch.Tensor, transposed: bool = transposed) -> torch.Tensor:
                return (whole.T if transposed else whole)[:, :PROBE_COLUMNS].clone()

            before = leading_columns(reference.bare.load(name, shape))
            after = leading_columns(reference.merged.load(name, shape))
            change = (after - before).norm(dim=1)
            change[: known_differences.first_unfolded_row(reference.config, name, len(change))] = 0
            largest = change.topk(min(PROBE_ROWS, len(change)))
            if rows := largest.indices[largest.values > 0].tolist():
                pair = torch.stack([before[rows], after[rows]]).numpy()
                values[len(probes), :, : len(rows), : pair.shape[-1]] = pair
                probes.append(Probe(tensor=name, rows=rows, width=shape[0 if transposed else 1]))
            advance(1)
    return probes, values[: len(probes)]


def _token_texts(tokenizer: Any, rows: ScoredPositions, columns: Array) -> dict[int, str]:
    """The tokens that a report may show, so that it needs no tokenizer."""
    if tokenizer is None:
        return {}
    tokens = {token for prompt in rows.prompts for token in prompt.ids + prompt.continuation}
    tokens |= set(columns[:, :_NAMED_RIVALS].ravel().tolist())
    # SentencePiece drops the space that starts a text, so decode each token after another.
    anchor = tokenizer.encode("a", add_special_tokens=False)[-1:]
    skip, known = len(tokenizer.decode(anchor)), len(tokenizer)
    return {
        token: tokenizer.decode([*anchor, token])[skip:]
        for token in sorted(tokens)
        if token < known
    }
