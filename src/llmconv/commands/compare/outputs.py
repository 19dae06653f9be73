"""The checkpoints and folders that `compare` measures: their sizes, GPUs, commands and costs."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from llmconv.commands.merge import MergeJob, default_dtype
from llmconv.convert.gpu_needs import kernels_of, kv_bytes, weight_bytes
from llmconv.convert.plan import Plan, plan_checkpoint
from llmconv.errors import InputError
from llmconv.files.documents import Json
from llmconv.files.folders import local_folder
from llmconv.hf.model import Model
from llmconv.inputs.calibration import Calibration
from llmconv.inputs.fine_tune import FineTune
from llmconv.inputs.quantized_folder import FolderChoices
from llmconv.kernels import GPU_KINDS
from llmconv.merge.folder import MergedFolder, plan_folder
from llmconv.options import CompareOptions, ConvertOptions, MergeOptions
from llmconv.quantize.types import LinearGroup
from llmconv.results import QuantizationCost
from llmconv.runtimes import RUNTIMES, command_for, runs_on
from llmconv.schemes import CHECKPOINT_SCHEMES, FOLDER_SCHEMES, KV_CACHES, Scheme
from llmconv.text import command
from llmconv.trtllm.checkpoint import Checkpoint
from llmconv.trtllm.classes import graph_of
from llmconv.trtllm.config import CheckpointConfig
from llmconv.validate.golden.file import Golden

if TYPE_CHECKING:
    from llmconv.quantize.statistics import LayerStatistics


@dataclass(frozen=True, kw_only=True)
class Output:
    """One way to serve the model in one scheme."""

    scheme: Scheme  # with its group size chosen
    written_by: str  # convert or merge
    command: str
    weight_bytes: int
    kv_bytes: int  # for one token
    gpus: tuple[str, ...]
    cost: Callable[[Golden], QuantizationCost]
    reference_dtypes: tuple[str, ...] = ()  # `cost` needs the reference with weights in these

    @staticmethod
    def flags_of(scheme: Scheme) -> str:
        whole = ConvertOptions.command_line(**scheme.as_options())
        return whole.removeprefix(command("llmconv", "convert")).strip()


class _Container:
    def __init__(
        self, fine_tune: FineTune, calibration: Calibration, options: CompareOptions
    ) -> None:
        self._fine_tune, self._calibration, self._options = fine_tune, calibration, options

    def _arguments(self, scheme: Scheme) -> Json:
        """Return the options with which `convert` or `merge` writes what was measured."""
        names = ("calibration", "calibration_columns", "device") if scheme.is_calibrated else ()
        calibrating = {name: getattr(self._options, name) for name in names}
        return self._fine_tune.as_options() | calibrating | scheme.as_options()


class Checkpoints(_Container):
    """Checkpoints for engines. They are quantized as they are read, and never written."""

    _peaks: "list[LayerStatistics] | None" = None

    def plan(self, scheme: Scheme) -> list[Output]:
        if scheme and scheme.name not in CHECKPOINT_SCHEMES:
            return []
        merged, named = self._fine_tune.merged, self._fine_tune.named
        plan = plan_checkpoint(merged, named, ConvertOptions(**scheme.as_options()))
        output = Output(
            scheme=plan.scheme,
            written_by="convert",
            command=ConvertOptions.command_line(**self._arguments(scheme)),
            weight_bytes=weight_bytes(plan.spec, plan.layout, plan.scheme),
            kv_bytes=kv_bytes(plan.spec, plan.layout, plan.scheme),
            gpus=kernels_of(plan.spec, plan.scheme).gpus,
            cost=partial(self._cost, plan),
        )
        return [output]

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
        self._peaks = peaks = []
        # Any quantized KV cache makes the pass record the peaks of keys and values too.
        with_cache = replace(scheme, kv_cache=next(iter(KV_CACHES.values())))
        for layer in self._calibration.measure(model, groups, with_cache):
            peaks.append(layer.peaks_only())
            yield layer


class Folders(_Container):
    """Hugging Face folders. Each is written to a temporary folder while it is measured."""

    @cached_property
    def _dtype(self) -> str:
        return default_dtype(self._fine_tune, dry_run=True)

    @cached_property
    def _floats(self) -> tuple[MergedFolder, FolderChoices]:
        model = replace(self._fine_tune.merged, weights=self._fine_tune.rounded(self._dtype))
        plan = plan_folder(model, self._fine_tune.adapter_folders, self._dtype)
        return plan, FolderChoices(model, plan.config, self._dtype)

    def plan(self, scheme: Scheme) -> list[Output]:
        if not scheme:
            return [self._in_floats()]
        if scheme.name not in FOLDER_SCHEMES:
            return []
        floats, choices = self._floats
        usual, outputs = choices.choose(scheme, None), []
        for runtime in RUNTIMES:
            try:
                modules = choices.choose(scheme, runtime)
            except InputError:
                continue
            arguments = self._arguments(scheme)
            arguments["runtime"] = None if modules.format == usual.format else runtime
            output = Output(
                scheme=modules.format.scheme,
                written_by="merge",
                command=MergeOptions.command_line(**arguments),
                weight_bytes=sum(shard.nbytes for shard in modules.planned_in(floats).shards),
                kv_bytes=choices.cached_values * (1 if scheme.kv_cache else 2),
                gpus=_gpus(runtime, *choices.headers(modules)),
                cost=partial(self._cost, arguments),
            )
            outputs.append(output)
        return outputs

    def _in_floats(self) -> Output:
        (floats, choices), fine_tune = self._floats, self._fine_tune
        merging = MergeOptions.command_line(**fine_tune.as_options())
        serving = command_for("vllm", fine_tune.base_folder.label, floats.config)

        def cost(golden: Golden) -> QuantizationCost:
            from llmconv.validate.judge.cost import cost_of

            return cost_of(golden, golden.with_weights(self._dtype), Scheme())

        return Output(
            scheme=Scheme(),
            written_by="merge",
            command=merging if fine_tune.adapters else serving,
            weight_bytes=sum(shard.nbytes for shard in floats.shards),
            kv_bytes=2 * choices.cached_values,
            gpus=_gpus("vllm", floats.config, None),
            cost=cost,
            reference_dtypes=(self._dtype,),
        )

    def _cost(self, arguments: Json, golden: Golden) -> QuantizationCost:
        from llmconv.validate.judge.cost import cost_of
        from llmconv.validate.subjects.merged import MergedSubject

        with tempfile.TemporaryDirectory(prefix="llmconv-") as scratch:
            options = MergeOptions(**arguments, output_dir=Path(scratch, "folder"))
            MergeJob(options, self._fine_tune, self._calibration).run()
            subject = MergedSubject(local_folder(options.output_dir), self._options.device)
            run = subject.run_with(
                golden, "float32", subject.decoded, f"measuring {options.scheme}"
            )
            return cost_of(golden, run.trace, subject.scheme)


def _gpus(runtime: str, config: Json, side_header: Json | None) -> tuple[str, ...]:
    return tuple(kind.name for kind in GPU_KINDS if runs_on(runtime, config, side_header, kind.sm))
