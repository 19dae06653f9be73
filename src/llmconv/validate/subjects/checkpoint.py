"""A checkpoint as the subject, run by the CPU executor."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from llmconv.errors import InputError
from llmconv.events import task
from llmconv.files.folders import Folder
from llmconv.options import BuildOptions
from llmconv.store.manifest import MANIFEST
from llmconv.trtllm import kernel_layouts
from llmconv.trtllm.checkpoint import Checkpoint, check_tensors, open_checkpoint
from llmconv.trtllm.lora import load_adapter, require_lora
from llmconv.trtllm.quantization import PREQUANT, WEIGHT_ONLY_BITS, scheme_of
from llmconv.validate.executor.lora import RankTerms, WithTerms
from llmconv.validate.executor.mlp import ACTIVATIONS
from llmconv.validate.executor.model import Executor
from llmconv.validate.executor.positions import beyond_the_executor
from llmconv.validate.golden.facts import ModelFacts, check_config_fits
from llmconv.validate.golden.file import RECORD_AGAIN, Golden
from llmconv.validate.golden.trace import SubjectOutput, Trace, batches, site_count
from llmconv.validate.judge.diagnosis import causes_in_config
from llmconv.validate.judge.findings import Findings
from llmconv.validate.judge.settings import Settings
from llmconv.validate.stored.decoded import Decoded
from llmconv.validate.stored.rows import Pairing
from llmconv.validate.stored.stand_ins import Restored
from llmconv.validate.stored.trtllm import decoded_rank
from llmconv.validate.subjects.base import Comparison, Observation
from llmconv.validate.subjects.checkpoint_rows import pair_checkpoint
from llmconv.validate.subjects.config_settings import quantization_contradictions, settings_of
from llmconv.validate.subjects.probes import find_probed_rows
from llmconv.validate.subjects.readable import Readable
from llmconv.weights.dtypes import Array
from llmconv.weights.precision import effective_precision
from llmconv.weights.source import TensorSource

_FOLDED = {None: "", "projections": "vocab_embedding|lm_head"}  # any other fold is in qkv


class CheckpointSubject(Readable):
    kind = "checkpoint"
    make_again = "convert the model again with `llmconv convert --force`"
    is_trtllm_graph = True

    def __init__(self, folder: Folder, lora: Folder | None = None) -> None:
        self._checkpoint = checkpoint = open_checkpoint(folder)
        self._config = config = checkpoint.config
        graph = checkpoint.graph
        has_activation = graph.mlp == "swiglu" or graph.experts or config.hidden_act in ACTIVATIONS
        part = checkpoint.unmodelled or beyond_the_executor(config, graph)
        if part or not has_activation:
            raise InputError(
                f"{folder.label} uses {part or f'the activation {config.hidden_act}'}, "
                "which the CPU executor cannot run",
                fix="build an engine, and validate that with --engine-dir",
            )
        check_tensors(checkpoint, may_lack=(PREQUANT,))
        if lora:
            require_lora(config, folder.label)
        loaded = load_adapter(lora, config) if lora else None
        super().__init__(folder, checkpoint.manifest, config.dtype, loaded)
        self.scheme = scheme_of(config.quantization)
        if self.scheme:
            self.decoded = [decoded_rank(checkpoint, n) for n in range(len(checkpoint.ranks))]

    def check_fits(self, facts: ModelFacts) -> None:
        check_config_fits(facts, self._config, self.folder.label)

    def check_model(self, comparison: Comparison, findings: Findings) -> Observation:
        if cause := comparison.golden.gaps.checkpoint_refusal:
            model = comparison.golden.facts.model_type
            message = f"this golden file cannot judge a {model} checkpoint"
            raise InputError(message, cause=cause, fix=RECORD_AGAIN)
        return super().check_model(comparison, findings)

    def causes_in_config(self, facts: ModelFacts) -> list[str]:
        return causes_in_config(facts, self._config, self._checkpoint.ignored_tensors())

    def next_command(self, golden: Golden) -> str:
        lora = self.lora and _with_its_siblings(self.lora.folder)
        return BuildOptions.command_line(checkpoint_dir=self.folder.label, lora_dir=lora)

    def measure_precision(self, facts: ModelFacts, has_adapter: bool) -> str:
        """Return the weights' precision, ignoring folded tensors: conversion rounds them again."""
        folded = [_FOLDED.get(facts.fold, r"\.qkv\.")]
        if facts.norms_add_one:
            folded.append("layernorm|ln_f")
        floats = [rank.floats for rank in self.decoded] or self._checkpoint.ranks
        found = effective_precision(floats, "|".join(filter(None, folded)))
        only_folds_are_rounded = facts.folds and not has_adapter and found == facts.dtype
        return self.dtype if only_folds_are_rounded else found

    def settings(self) -> Settings | None:
        settings = settings_of(self._config, self._config.windows, self._checkpoint.ranks)
        found = tuple(quantization_contradictions(self._checkpoint))
        return settings and replace(settings, contradictions=settings.contradictions + found)

    def paired_rows(self, golden: Golden) -> list[Pairing]:
        ranks = self._with_lora(self.decoded if self.holds_codes else self._checkpoint.ranks)
        total = sum(info.nbytes for rank in ranks for info in rank.tensors.values())
        with task("checkpoint: reading every weight", total) as advance:
            return pair_checkpoint(replace(self._checkpoint, ranks=ranks), golden, advance)

    def probed_rows(self, golden: Golden) -> list[Array]:
        return find_probed_rows(self._checkpoint, golden)

    def run(self, golden: Golden, precision: str) -> SubjectOutput:
        return self.run_with(golden, precision, self._checkpoint.ranks, "running on the CPU")

    def run_with(
        self, golden: Golden, precision: str, ranks: Sequence[TensorSource], label: str
    ) -> SubjectOutput:
        config, graph, prompts = self._config, self._checkpoint.graph, golden.rows.prompts
        is_merged = isinstance(ranks[0], Restored)  # the reference's weights have the adapter
        executor = Executor(
            config, graph, ranks if is_merged else self._with_lora(ranks), config.windows
        )
        groups = list(batches([len(prompt.fed) for prompt in prompts]))
        is_simulated = isinstance(ranks[0], Decoded)
        trace = _execute(executor, golden, groups, f"checkpoint: {label}", is_simulated)
        notes = tuple(self._layout_note())
        return SubjectOutput(trace, "the CPU", [len(p.ids) for p in prompts], notes=notes)

    def _with_lora(self, ranks: Sequence[TensorSource]) -> list[TensorSource]:
        if self.lora is None:
            return list(ranks)
        terms = (RankTerms(self.lora, self._checkpoint, rank) for rank in range(len(ranks)))
        return list(map(WithTerms, ranks, terms))

    def _layout_note(self) -> Iterator[str]:
        bits = WEIGHT_ONLY_BITS.get(self._config.quantization.quant_algo or "")
        is_plain = self._config.other("disable_weight_only_quant_plugin")
        if bits and self.holds_codes and not is_plain:
            layout = kernel_layouts.of(self._checkpoint.ranks[0], bits)
            yield (
                f"The quantized weights were read in the layout for GPUs of {layout}, so the "
                "checkpoint cannot be built for other GPUs. `llmconv convert --quantize` writes "
                "a portable one."
            )


def _with_its_siblings(lora: Folder) -> str:
    """Return the parent folder if it holds several exports, since an engine must fit them all."""
    parent = Path(lora.label).parent
    exports = [path.parent for path in parent.glob(f"*/{MANIFEST}")]
    adapters = [path.parent for path in parent.glob("*/adapter_config.json")]
    is_one_of_them = len(adapters) > 1 and set(adapters) <= set(exports)
    return str(parent) if is_one_of_them else lora.label


def simulate_once(checkpoint: Checkpoint, golden: Golden, label: str) -> Trace:
    """Simulate a one-rank checkpoint on all prompts at once, so that each layer is read once."""
    config, rank = checkpoint.config, decoded_rank(checkpoint, 0)
    executor = Executor(config, checkpoint.graph, [rank], config.windows)
    groups = [list(range(len(golden.rows.prompts)))]
    return _execute(executor, golden, groups, label, is_simulated=True)


def _execute(
    executor: Executor, golden: Golden, groups: list[list[int]], label: str, is_simulated: bool
) -> Trace:
    """Run the golden file's prompts, one group of their indices at a time.

    A mixture follows the reference's choice of experts, unless its quantization `is_simulated`.
    Rounding sends some tokens to other experts, in an engine too, and that is a part of its cost.
    """
    prompts, recorder = golden.rows.prompts, golden.recorder()
    with task(label, len(groups) * site_count(golden.facts.layers)) as advance:
        for batch in groups:

            def observe(site: int, states: Tensor, batch: list[int] = batch) -> None:
                parts = states.split([len(prompts[index].fed) for index in batch])
                for index, part in zip(batch, parts, strict=True):
                    recorder.add_hidden(site, index, part.numpy())
                advance(1)

            if golden.routing and not is_simulated:
                chosen = np.concatenate([golden.routing[index] for index in batch], axis=1)
                executor = replace(executor, routing=torch.from_numpy(chosen).long())
            outputs = executor.run([prompts[index] for index in batch], observe)
            for index, logits in zip(batch, outputs, strict=True):
                recorder.add_logits(index, prompts[index].scored.start, logits.numpy())
    return recorder.trace()
