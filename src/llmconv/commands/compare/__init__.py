"""llmconv compare. Quantize with each scheme, and simulate the result as `validate` does."""

from dataclasses import replace

from llmconv.commands import Job
from llmconv.commands.compare.outputs import Checkpoints, Folders, Output
from llmconv.errors import InputError
from llmconv.inputs.calibration import Calibration
from llmconv.inputs.reference import LiveReference
from llmconv.kernels import GPU_KINDS
from llmconv.options import CompareOptions, InspectOptions
from llmconv.results import CompareResult, QuantizationCost, SchemeSummary
from llmconv.schemes import DEFAULT_SCHEME, SCHEMES, Scheme, usual_schemes
from llmconv.trtllm.memory import KVCache
from llmconv.validate.golden.file import Coverage
from llmconv.validate.golden.prompts import LengthLimits

_TOKENS_THAT_MUST_FIT = 4096


class CompareJob(Job[CompareResult]):
    def __init__(self, options: CompareOptions) -> None:
        self.options, self._reference = options, LiveReference(options)
        self._fine_tune = fine_tune = self._reference.fine_tune
        self._calibration = Calibration(options)
        self._wanted = usual_schemes(options.group_size, tuple(SCHEMES))
        # Each scheme's outputs. They have the same weights, so only the first is measured.
        self._outputs: dict[Scheme, list[Output]] = {scheme: [] for scheme in self._wanted}
        self._refusals: dict[Scheme, InputError] = {}
        for kind in (Checkpoints, Folders):
            container = kind(fine_tune, self._calibration, options)
            for scheme in self._wanted:
                try:
                    self._outputs[scheme] += container.plan(scheme)
                except InputError as error:
                    self._refusals[scheme] = error
        self._require_a_quantized_output()

    def _require_a_quantized_output(self) -> None:
        if not any(outputs for scheme, outputs in self._outputs.items() if scheme):
            raise self._refusals[SCHEMES[DEFAULT_SCHEME]]

    def run(self) -> CompareResult:
        self._fine_tune.fetch()
        self._calibration.prepare(self._fine_tune)
        rounded_to = self._outputs[Scheme()][0].reference_dtypes
        coverage = Coverage(
            sketch_dtypes=(), weight_dtypes=rounded_to, run_dtypes=(), serving=False
        )
        golden = self._reference.golden(
            lambda facts: (LengthLimits(facts.positions, facts.positions), coverage)
        )
        # Run schemes that need Hessians first. Their pass also records the peaks for the others.
        in_order = sorted(self._wanted, key=lambda scheme: not scheme.needs_hessians)
        costs = {}
        for scheme in filter(self._outputs.get, in_order):
            try:
                costs[scheme] = self._outputs[scheme][0].cost(golden)
            except InputError as error:  # as when this family's KV cache cannot be simulated
                self._refusals[scheme], self._outputs[scheme] = error, []
        self._require_a_quantized_output()
        result = CompareResult(
            schemes=tuple(self._summary(scheme, costs.get(scheme)) for scheme in self._wanted),
            reference=str(self._reference),
            positions=len(golden.rows),
            next_command=self._usual_output().command,
        )
        tokens = min(_TOKENS_THAT_MUST_FIT, golden.facts.positions)
        return self._with_best_fit(result, costs, tokens) if self.options.gpu else result

    def _summary(self, scheme: Scheme, cost: QuantizationCost | None) -> SchemeSummary:
        if cost is None:
            refusal = self._refusals[scheme]
            why = refusal.found or refusal.message
            return SchemeSummary(name=str(scheme), flags=Output.flags_of(scheme), refused=why)
        outputs = self._outputs[scheme]
        first = outputs[0]
        return SchemeSummary(
            name=str(first.scheme),
            flags=Output.flags_of(first.scheme),
            commands=tuple(dict.fromkeys(output.written_by for output in outputs)),
            weight_bytes=first.weight_bytes,
            kv_cache_bytes_per_token=first.kv_bytes,
            gpus=first.gpus,
            cost=cost,
        )

    def _usual_output(self) -> Output:
        quantized = (self._outputs[each] for each in (SCHEMES[DEFAULT_SCHEME], *self._wanted[1:]))
        return next(filter(None, quantized))[0]

    def _with_best_fit(
        self, result: CompareResult, costs: dict[Scheme, QuantizationCost], tokens: int
    ) -> CompareResult:
        """Choose the output with the lowest KL whose weights and one sequence fit on one GPU."""
        gpu = next(kind for kind in GPU_KINDS if kind.name == self.options.gpu)
        measured = {scheme: cost.kl for scheme, cost in costs.items() if cost.kl is not None}
        for scheme in sorted(measured, key=measured.__getitem__):
            for output in self._outputs[scheme]:
                cache = KVCache.of(max(output.kv_bytes, 1), 1, None, tokens)
                room = cache.tokens_in(int(gpu.gibibytes * 2**30), output.weight_bytes)
                if gpu.name in output.gpus and room >= tokens:
                    best = str(output.scheme)
                    return replace(result, gpu=gpu.name, best_fit=best, next_command=output.command)
        more_gpus = InspectOptions.command_line(
            path=self._fine_tune.base_folder.label, gpu=gpu.name
        )
        return replace(result, gpu=gpu.name, next_command=more_gpus)
