"""llmconv compare. Quantize with each scheme as `convert` does, and simulate as `validate` does."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from llmconv.commands import Job
from llmconv.convert.gpu_needs import kernels_of, kv_bytes, weight_bytes
from llmconv.convert.plan import Plan, plan_checkpoint
from llmconv.errors import InputError
from llmconv.hf.model import Model
from llmconv.inputs.calibration import Calibration
from llmconv.inputs.reference import LiveReference
from llmconv.options import CompareOptions, ConvertOptions
from llmconv.quantize.types import LinearGroup
from llmconv.results import CompareResult, QuantizationCost, SchemeSummary
from llmconv.schemes import DEFAULT_SCHEME, KV_CACHES, SCHEMES, Scheme, usual_schemes
from llmconv.text import command
from llmconv.trtllm.checkpoint import Checkpoint
from llmconv.trtllm.classes import graph_of
from llmconv.trtllm.config import CheckpointConfig
from llmconv.validate.golden.file import Coverage, Golden
from llmconv.validate.golden.prompts import LengthLimits

if TYPE_CHECKING:
    from llmconv.quantize.statistics import LayerStatistics

_FLOAT32_ONLY = Coverage(sketch_dtypes=(), weight_dtypes=(), run_dtypes=(), serving=False)


class CompareJob(Job[CompareResult]):
    def __init__(self, options: CompareOptions) -> None:
        self.options, self._reference = options, LiveReference(options)
        self._fine_tune = self._reference.fine_tune
        self._calibration = Calibration(options)
        self._peaks: list[LayerStatistics] = []
        self._plan(Scheme())  # refuses a model that cannot be converted at all

    def run(self) -> CompareResult:
        wanted = usual_schemes(self.options.group_size)
        plans, refusals = {}, {}
        for scheme in wanted:
            try:
                plans[scheme] = self._plan(scheme)
            except InputError as error:
                refusals[scheme] = error
        if len(plans) == 1:
            raise refusals[SCHEMES[DEFAULT_SCHEME]]
        self._fine_tune.fetch()
        self._calibration.prepare(self._fine_tune)
        golden = self._reference.golden(
            lambda facts: (LengthLimits(facts.positions, facts.positions), _FLOAT32_ONLY)
        )
        # Run schemes that need Hessians first. Their pass also records the peaks for the others.
        in_order = sorted(plans, key=lambda scheme: not scheme.needs_hessians)
        rows = {scheme: self._measured(plans[scheme], golden) for scheme in in_order}
        for scheme, refusal in refusals.items():
            why = refusal.found or refusal.message
            rows[scheme] = SchemeSummary(name=str(scheme), flags=_flags(scheme), refused=why)
        converting = self._fine_tune.as_options() | {
            "calibration": self.options.calibration,
            "calibration_columns": self.options.calibration_columns,
        }
        return CompareResult(
            schemes=tuple(rows[scheme] for scheme in wanted),
            reference=str(self._reference),
            positions=len(golden.rows),
            next_command=ConvertOptions.command_line(**converting, quantize=DEFAULT_SCHEME),
        )

    def _plan(self, scheme: Scheme) -> Plan:
        fine_tune = self._fine_tune
        return plan_checkpoint(
            fine_tune.merged, fine_tune.named, ConvertOptions(**scheme.as_options())
        )

    def _measured(self, plan: Plan, golden: Golden) -> SchemeSummary:
        scheme = plan.scheme
        return SchemeSummary(
            name=str(scheme),
            flags=_flags(scheme),
            weight_bytes=weight_bytes(plan.spec, plan.layout, scheme),
            kv_cache_bytes_per_token=kv_bytes(plan.spec, plan.layout, scheme),
            gpus=kernels_of(plan.spec, scheme).gpus,
            cost=self._cost(plan, golden),
        )

    def _cost(self, plan: Plan, golden: Golden) -> QuantizationCost:
        from llmconv.convert.in_memory import PlannedRank
        from llmconv.convert.quantized import checkpoint_groups, checkpoint_reader, rank_tensors
        from llmconv.quantize.layers import quantize_layers
        from llmconv.validate.judge.cost import cost_of
        from llmconv.validate.subjects.checkpoint import simulate_once

        fine_tune, groups = self._fine_tune, checkpoint_groups(plan)
        model = fine_tune.to_quantize(plan.dtype)
        statistics = self._statistics(model, groups, plan.scheme)
        read = checkpoint_reader(plan, model.weights)
        layers = quantize_layers(plan.scheme, plan.dtype, groups, statistics, read)
        source = plan.source(fine_tune.rounded(plan.dtype))
        rank = PlannedRank(plan, source, rank_tensors(plan, layers))
        config = CheckpointConfig.model_validate(plan.config)
        checkpoint = Checkpoint(fine_tune.base_folder, config, graph_of(config), [rank], None)
        trace = simulate_once(checkpoint, golden, f"measuring {plan.scheme}")
        return cost_of(golden, trace, plan.scheme)

    def _statistics(
        self, model: Model, groups: list[list[LinearGroup]], scheme: Scheme
    ) -> Iterator["LayerStatistics"]:
        """Yield each layer's statistics. Activation peaks are measured once, for all schemes."""
        if self._peaks and not scheme.needs_hessians:
            yield from (layer.peaks_only() for layer in self._peaks)
            return
        self._peaks = []
        # Any quantized KV cache makes the pass record the peaks of keys and values too.
        with_cache = replace(scheme, kv_cache=next(iter(KV_CACHES.values())))
        for layer in self._calibration.measure(model, groups, with_cache):
            self._peaks.append(layer.peaks_only())
            yield layer


def _flags(scheme: Scheme) -> str:
    return (
        ConvertOptions.command_line(**scheme.as_options())
        .removeprefix(command("llmconv", "convert"))
        .strip()
    )
