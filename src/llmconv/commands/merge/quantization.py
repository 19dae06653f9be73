"""The part of `llmconv merge` that `--quantize` adds."""

from collections.abc import Generator
from contextlib import closing

from llmconv.adapters.retention import Retention
from llmconv.errors import InputError
from llmconv.inputs.calibration import Calibration
from llmconv.inputs.fine_tune import FineTune
from llmconv.inputs.quantized_folder import FolderChoices
from llmconv.merge.folder import MergedFolder
from llmconv.options import MergeOptions
from llmconv.runtimes import RUNTIMES, gpus_for
from llmconv.store.output import Staging
from llmconv.weights.plan import ComputedTensor
from llmconv.weights.source import Parts

_Tensors = Generator[ComputedTensor, None, None]


class Quantization:
    """Creating one chooses the folder's format and its quantized modules, or refuses the scheme."""

    def __init__(
        self,
        options: MergeOptions,
        fine_tune: FineTune,
        calibration: Calibration,
        choices: FolderChoices,
    ) -> None:
        self._options, self._fine_tune, self._calibration = options, fine_tune, calibration
        self._choices = choices
        self._largest_cache_scale = 1.0
        self.modules = choices.choose(options.scheme, options.runtime)
        self.scheme = self.modules.format.scheme  # with its group size chosen

    @property
    def source_tensors(self) -> set[str]:
        """The model's tensors that are quantized."""
        return {part.tensor for part in self.modules.matrices.values()}

    @property
    def runtimes(self) -> dict[str, str]:
        """The runtimes that serve the folder, each with its GPUs."""
        headers = self._choices.headers(self.modules)
        return {name: gpus_for(name, *headers) for name in RUNTIMES if not self._obstacle(name)}

    def write(self, plan: MergedFolder, staging: Staging, retention: Retention) -> None:
        """Quantize and write the folder. `retention` gets what is left of the adapters."""
        floats = Parts(self._fine_tune.rounded(self._options.dtype), self.modules.parts)
        quantize = self._layer_by_layer if self.scheme.is_calibrated else self._strip_by_strip
        with closing(quantize(plan, retention)) as computed:
            plan.write(staging, floats, computed, self._options.threads)

    def _layer_by_layer(self, plan: MergedFolder, retention: Retention) -> _Tensors:
        modules, dtype = self.modules, self._options.dtype
        layers = self._calibration.quantize(
            self._fine_tune, self.scheme, dtype, modules.layers, modules.reader, retention
        )
        for number, layer in enumerate(layers):
            if layer.kv_cache_scale is not None:
                self._check_cache_scale(float(layer.kv_cache_scale[0]))
            yield from modules.packed_layer(plan, number, layer)

    def _strip_by_strip(self, plan: MergedFolder, retention: Retention) -> _Tensors:
        from llmconv.quantize.streamed import Sources, quantize_strips

        assert self.scheme.weights is not None
        fine_tune, dtype, threads = self._fine_tune, self._options.dtype, self._options.threads
        weights, rounded = fine_tune.to_quantize(dtype).weights, fine_tune.rounded(dtype)
        sources = Sources(
            weights,
            rounded=None if weights is rounded else rounded,
            base=fine_tune.base.weights if fine_tune.adapters else None,
        )
        strips = quantize_strips(
            self.modules.matrices, sources, self.scheme.weights, dtype, retention, threads
        )
        with closing(strips):
            for strip in strips:
                yield from self.modules.packed(plan, strip.name, strip.matrix, strip.first_row)

    def _check_cache_scale(self, scale: float) -> None:
        """Only calibration shows whether the cache needs a scale that a runtime would ignore."""
        self._largest_cache_scale = max(scale, self._largest_cache_scale)
        wanted = [self._options.runtime] if self._options.runtime else RUNTIMES
        obstacles = list(map(self._obstacle, wanted))
        if all(obstacles):
            raise InputError(
                str(obstacles[0]), fix="leave out --kv-cache-dtype, or pass --runtime vllm"
            )

    def _obstacle(self, runtime: str) -> str | None:
        return self._choices.obstacle(self.modules, runtime, self._largest_cache_scale)
