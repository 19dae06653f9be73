"""Runs the reference, and gathers the results into a Golden."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from llmconv.data.samples import DataSet
from llmconv.errors import InputError
from llmconv.hf.live.loading import load_tokenizer
from llmconv.hf.live.streaming import StreamedModel
from llmconv.hf.live.weights import TORCH_DTYPES
from llmconv.store.manifest import InputRecord, timestamp
from llmconv.trtllm.classes import has_class_for
from llmconv.trtllm.machine import package_version
from llmconv.validate.golden import file as golden
from llmconv.validate.golden import prompts
from llmconv.validate.golden.file import Coverage, Description, Golden
from llmconv.validate.golden.measures import NEGLIGIBLE_KL, distance
from llmconv.validate.golden.served_files import describe_files
from llmconv.validate.golden.tokenizer import (
    Ending,
    describe_tokenizer,
    files_digest,
    reference_stop_ids,
    serving_samples,
)
from llmconv.validate.golden.trace import TOP_TOKENS, Prompt, Recorder, ScoredPositions, Trace
from llmconv.validate.judge.bounds import cpu_bounds
from llmconv.validate.reference.bypassed import refusing_bypassed_adapters
from llmconv.validate.reference.known_differences import exact_alibi
from llmconv.validate.reference.passes import decode, score
from llmconv.validate.reference.routing import Routing
from llmconv.validate.reference.sketching import sample_each_adapter, sketch_reference
from llmconv.validate.reference.variants import Reference
from llmconv.version import __version__
from llmconv.weights.dtypes import Array

_MOST_FLOAT32_KL = 1e-5
_NEAR_TIE_STEPS = 4  # in steps of the dtype: how far its noise moves a router's logits
_NO_TOKENIZER = "The model has no tokenizer that loads, so the prompts are seeded token ids."


def record(
    reference: Reference,
    data: DataSet | None,
    limits: prompts.LengthLimits,
    coverage: Coverage,
    inputs: list[InputRecord],
) -> Golden:
    """Record what `coverage` asks for. Each run is one pass over the model.

    1. Continue each prompt greedily, and score prompt and answer in float32.
    2. Score them again with merged, perturbed weights: that is float32's own noise.
    3. Sketch every weight.
    4. Score them with rounded weights, without the adapter, and in 16 bits.
    """
    facts, folders = reference.facts, [reference.base.folder]
    folders += [adapter.folder for adapter in reference.adapters]
    tokenizer = load_tokenizer(reference.config, folders)
    plan = prompts.PromptPlan(facts, limits, coverage.brief)
    requests = plan.requests(data, tokenizer)
    cut_to = plan.longest_prompt if any(request.is_cut for request in requests) else None
    stop_ids, serving = reference_stop_ids(folders, tokenizer), None
    if coverage.serving and tokenizer is not None:
        longest = min(limits.max_prompt, limits.max_total - max(r.new_tokens for r in requests))
        serving = serving_samples(tokenizer, facts.vocab_size, longest)
    with exact_alibi(reference.config):
        unfinished = serving.endings if serving and stop_ids else []
        stops = stop_ids.required if stop_ids else []
        rows, endings, decoded = _continue_greedily(reference, requests, unfinished, stops)
        runs = _Runs(reference, rows)
        with refusing_bypassed_adapters(reference.exact):
            runs.add(golden.EXACT, reference.exact, "float32", hidden=True)
        perturbed = reference.perturbed()
        runs.add(golden.PERTURBED, perturbed, "float32 noise", hidden=True)
        runs.check_float32()
        weights, reference.stochastic_in = sketch_reference(
            reference, perturbed, coverage.sketch_dtypes
        )
        by_adapter = sample_each_adapter(reference, weights)
        runs.add_variants(coverage)
    if facts.adopts_tanh_gelu and runs.kl(golden.EXACT_GELU) > NEGLIGIBLE_KL:
        coverage = coverage.model_copy(update={"run_dtypes": golden.HALF_DTYPES})  # for its bound
    runs.add_16_bit(coverage.run_dtypes)

    notes = [] if data or tokenizer is not None else [_NO_TOKENIZER]
    notes += [f"Long prompts were cut to the {cut_to} tokens that fit."] if cut_to else []
    packages = {name: package_version(name) or "" for name in ("torch", "transformers", "peft")}
    description = Description(
        format=golden.FORMAT,
        created=timestamp(),
        versions={"llmconv": __version__} | packages,
        inputs=inputs,
        device=reference.device,
        facts=facts,
        prompts=[list(prompt.ids) for prompt in runs.rows.prompts],
        continuations=[list(prompt.continuation) for prompt in runs.rows.prompts],
        token_texts=_token_texts(tokenizer, runs.rows, runs.columns[:, : runs.top]),
        notes=notes,
        prompts_cut_to=cut_to,
        top_tokens=TOP_TOKENS,
        coverage=coverage,
        weights=[tensor.entry for tensor in weights],
        tokenizer_files=files_digest(folders),
        tokenizer=None if tokenizer is None else describe_tokenizer(tokenizer),
        stop_ids=stop_ids,
        trained_on=reference.trained_on,
        serving=serving.model_copy(update={"endings": endings}) if serving else None,
        stochastic_in=reference.stochastic_in,
        adapter_weights=[[tensor.entry for tensor in own] for own in by_adapter],
        files=describe_files(reference.config, folders, tokenizer),
    )
    recorded = Golden(
        description,
        runs.columns,
        runs.traces,
        weights,
        routing=runs.routing.chosen,
        by_adapter=by_adapter,
    )
    if not has_class_for(facts.model_type) and _cache_drifts(recorded, decoded):
        recorded = replace(
            recorded, description=description.model_copy(update={"cache_drifts": True})
        )
    return recorded.as_stored()


def _cache_drifts(recorded: Golden, decoded: list[Array]) -> bool:
    """Return whether transformers usually computes other logits through its cache than without."""
    scored = recorded.traces[golden.EXACT].logits[recorded.rows.decoding, : recorded.top]
    errors = [
        np.abs(ours[: recorded.top] - theirs).max()
        for ours, theirs in zip(decoded, scored, strict=True)
    ]
    bound = cpu_bounds(recorded, "float32", "float32", 0).float32_error
    return bool(errors and np.median(errors) > bound / 2)


class _Runs:
    """The traces of one reference on one set of prompts. The first chooses the tokens to keep."""

    columns: Array

    def __init__(self, reference: Reference, rows: ScoredPositions) -> None:
        self._reference, self.rows = reference, rows
        self.top = min(TOP_TOKENS, reference.facts.vocab_size - 1)
        self.traces: dict[str, Trace] = {}
        self.routing = Routing()

    def add(self, name: str, model: StreamedModel, label: str, hidden: bool = False) -> None:
        """Record a run that is routed to the same experts as the first run."""
        self._add(name, model, label, self.routing, hidden)

    def _add(
        self,
        name: str,
        model: StreamedModel,
        label: str,
        routing: Routing | None,
        hidden: bool = False,
    ) -> None:
        facts, columns = self._reference.facts, self.columns if self.traces else None
        recorder = Recorder(self.rows, facts.vocab_size, facts.layers, self.top, columns)
        score(model, recorder, facts.longrope_length, f"reference: {label}", routing)
        self.columns, trace = recorder.columns, recorder.trace()
        self.traces[name] = trace if hidden else replace(trace, hidden=None)

    def kl(self, name: str) -> float:
        return float(distance(self.traces[golden.EXACT], self.traces[name], self.top).kl.mean())

    def check_float32(self) -> None:
        """Refuse a reference that is not finite, or whose merged and unmerged runs disagree.

        Every later run uses PEFT's merge of each layer, so that must equal the unmerged model.
        """
        label = self._reference.base.folder.label
        if not np.isfinite(self.traces[golden.EXACT].rest).all():
            raise InputError(
                f"{label} gives non-finite logits in float32",
                cause="its weights hold NaN or infinite values, so it cannot serve as a reference",
                fix="fetch the model again, or use an earlier checkpoint",
            )
        if not (kl := self.kl(golden.PERTURBED)) <= _MOST_FLOAT32_KL:
            raise InputError(
                f"two float32 runs of {label} disagree, so it cannot be a reference",
                found=f"a KL of {kl:.2g} between them",
                cause="PEFT merges this adapter differently from how it runs it, "
                "or the model is unstable",
                fix="use the merged folder as --model-dir, without --adapter-dir",
            )

    def add_variants(self, coverage: Coverage) -> None:
        reference = self._reference
        if reference.facts.adopts_tanh_gelu:
            self.add(golden.EXACT_GELU, reference.adapted(tanh_gelu=False), "the exact GELU")
        for dtype in filter(reference.rounding_changes, coverage.weight_dtypes):
            model = reference.rounded_to(dtype)
            self.add(golden.rounded(dtype), model, f"{dtype} weights", hidden=True)
        if reference.adapters and not coverage.brief:
            model = reference.rounded_to("float32", with_adapters=False)
            self.add(golden.BASE, model, "the bare base")
            for dtype in coverage.weight_dtypes:
                if reference.rounding_changes(dtype, with_adapters=False):
                    model = reference.rounded_to(dtype, with_adapters=False)
                    self.add(golden.rounded(dtype, golden.BASE), model, f"the base in {dtype}")

    def add_16_bit(self, dtypes: tuple[str, ...]) -> None:
        for dtype in dtypes:
            name, label = golden.computed_in(dtype), f"{dtype} noise"
            self._add(name, self._reference.computed_in(dtype), label, None)
            if not np.isfinite(self.traces[name].rest).all():
                # Eager attention has 16-bit scores, which can overflow where fused ones do not.
                self._add(name, self._reference.computed_in(dtype, fused=True), label, None)
            if self.routing.chosen:  # a GPU may hit a router near-tie that this run did not
                margin = _NEAR_TIE_STEPS * torch.finfo(TORCH_DTYPES[dtype]).eps
                tipped = replace(self.routing, tipped_within=margin)
                self._add(golden.tipped(dtype), self._reference.exact, f"{dtype} near ties", tipped)


def _continue_greedily(
    reference: Reference, requests: list[prompts.Request], endings: list[Ending], stops: list[int]
) -> tuple[ScoredPositions, list[Ending], list[Array]]:
    """Continue the prompts and the chat endings greedily, in the same passes.

    Also return the largest logits of each position that was decoded through the cache.
    """
    ids = [request.ids for request in requests] + [tuple(ending.ids) for ending in endings]
    steps = [request.new_tokens for request in requests]
    steps += [max(steps)] * len(endings)
    chosen: list[list[int]] = [[] for _ in ids]
    ended: dict[int, Ending] = {}
    largest: list[list[Array]] = [[] for _ in requests]

    def choose(index: int, step: int, logits: torch.Tensor) -> int:
        token = int(logits.argmax())
        if step and index < len(requests):
            largest[index].append(logits.topk(min(TOP_TOKENS, len(logits))).values.numpy())
        if index >= len(requests) and token in stops and index not in ended:
            best = logits.topk(len(stops) + 1)
            rival = next(v for v, n in zip(*best, strict=True) if int(n) not in stops)
            margin = float((logits[token] - rival).nan_to_num(0, 0, 0))
            ended[index] = Ending(ids=[*ids[index], *chosen[index]], stop_id=token, margin=margin)
        chosen[index].append(token)
        return token

    switch = reference.facts.longrope_length
    decode(reference.exact, ids, steps, choose, switch, "reference: greedy tokens")
    continued = [Prompt(ids[index], tuple(chosen[index])) for index in range(len(requests))]
    finished = [ended.get(index, ending) for index, ending in enumerate(endings, len(requests))]
    return ScoredPositions(continued), finished, [row for own in largest for row in own]


def _token_texts(tokenizer: Any, rows: ScoredPositions, columns: Array) -> dict[int, str]:
    """Return the text of each token that a report may show, so that it needs no tokenizer."""
    if tokenizer is None:
        return {}
    tokens = {token for prompt in rows.prompts for token in prompt.ids + prompt.continuation}
    tokens |= set(columns.ravel().tolist())
    # SentencePiece drops the space that starts a text, so decode each token after another.
    anchor = tokenizer.encode("a", add_special_tokens=False)[-1:]
    skip, known = len(tokenizer.decode(anchor)), len(tokenizer)
    return {
        token: tokenizer.decode([*anchor, token])[skip:]
        for token in sorted(tokens)
        if token < known
    }
