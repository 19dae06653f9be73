"""llmconv compare. Each scheme is encoded as `convert` would, and simulated as `validate` would."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from llmconv.commands import Job
from llmconv.commands.inspect.capacity import kernels_of, kv_bytes, weight_bytes
from llmconv.convert.plan import Plan, plan_checkpoint
from llmconv.convert.schemes import USUAL_SCHEMES, Scheme
from llmconv.errors import InputError
from llmconv.inputs.calibration import Calibration
from llmconv.inputs.reference import LiveReference
from llmconv.options import CompareOptions, ConvertOptions
from llmconv.results import CompareResult, QuantizationCost, SchemeSummary
from llmconv.text import command
from llmconv.trtllm.checkpoint import Checkpoint
from llmconv.trtllm.classes import graph_of
from llmconv.trtllm.config import CheckpointConfig
from llmconv.validate.golden.file import Coverage, Golden
from llmconv.validate.golden.prompts import LengthLimits

if TYPE_CHECKING:
    from llmconv.weights.statistics import LayerStatistics

_FLOAT32_ONLY = Coverage(sketch_dtypes=(), weight_dtypes=(), run_dtypes=(), serving=False)


class CompareJob(Job[CompareResult]):
    def __init__(self, options: CompareOptions) -> None:
        self.options, self._reference = options, LiveReference(options)
        self._fine_tune = self._reference.fine_tune
        self._calibration = Calibration(options.calibration, options.device)
        self._statistics: list[LayerStatistics] = []
        self._in_16_bits = self._plan(Scheme())

    def run(self) -> CompareResult:
        wanted = [*USUAL_SCHEMES[:-1], Scheme("int4", self.options.group_size)]
        plans, refusals = {}, {}
        for scheme in wanted:
            try:
                plans[scheme] = self._plan(scheme)
            except InputError as error:
                refusals[scheme] = error
        if len(plans) == 1:
            raise refusals[Scheme("fp8")]  # which takes the most shapes
        self._fine_tune.fetch()
        self._calibration.prepare(self._fine_tune, self._in_16_bits.spec)
        golden = self._reference.golden(
            lambda facts: (LengthLimits(facts.positions, facts.positions), _FLOAT32_ONLY)
        )
        # Backwards, since int4's calibration measures all that the others need too.
        rows = {scheme: self._measured(plans[scheme], golden) for scheme in reversed(plans)}
        for scheme, refusal in refusals.items():
            why = refusal.found or refusal.message
            rows[scheme] = SchemeSummary(name=str(scheme), flags=_flags(scheme), refused=why)
        converting = self._fine_tune.as_options() | {"calibration": self.options.calibration}
        return CompareResult(
            schemes=tuple(rows[scheme] for scheme in wanted),
            reference=str(self._reference),
            positions=len(golden.rows),
            next_command=ConvertOptions.command_line(**converting, quantize="fp8"),
        )

    def _plan(self, scheme: Scheme) -> Plan:
        fine_tune = self._fine_tune
        return plan_checkpoint(
            fine_tune.merged, fine_tune.named, ConvertOptions(**_options(scheme))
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
        from llmconv.convert.encoders.layers import encode_layers
        from llmconv.convert.in_memory import PlannedRank
        from llmconv.validate.judge.cost import cost_of
        from llmconv.validate.subjects.checkpoint import simulate_once

        fine_tune = self._fine_tune
        source = plan.source(fine_tune.rounded(plan.dtype))
        unrounded = fine_tune.to_quantize(plan.dtype).weights
        rank = PlannedRank(plan, source, encode_layers(plan, unrounded, self._layers(plan)))
        config = CheckpointConfig.model_validate(plan.config)
        checkpoint = Checkpoint(self._fine_tune.base_folder, config, graph_of(config), [rank], None)
        trace = simulate_once(checkpoint, golden, f"measuring {plan.scheme}")
        return cost_of(golden, trace, config.quantization)

    def _layers(self, plan: Plan) -> Iterator["LayerStatistics"]:
        if self._statistics:
            yield from self._statistics
            return
        scheme = replace(plan.scheme, kv_cache="fp8")
        model = self._fine_tune.to_quantize(plan.dtype)
        for layer in self._calibration.measure(model, plan.spec, scheme):
            self._statistics.append(layer)  # it is small once the encoder has taken its products
            yield layer


def _options(scheme: Scheme) -> dict[str, Any]:
    return {
        "quantize": scheme.weights,
        "group_size": scheme.group_size,
        "kv_cache_dtype": scheme.kv_cache,
    }


def _flags(scheme: Scheme) -> str:
    return (
        ConvertOptions.command_line(**_options(scheme))
        .removeprefix(command("llmconv", "convert"))
        .strip()
    )
