"""The calibration that `convert`, `merge` and `compare` share."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from llmconv.calibrate.samples import Samples, built_in_samples, users_samples
from llmconv.data.samples import read_data
from llmconv.events import task
from llmconv.files.documents import Json
from llmconv.hf.model import Model
from llmconv.inputs.fine_tune import FineTune
from llmconv.options import CompareOptions, ConvertOptions, MergeOptions
from llmconv.quantize.types import LinearGroup, QuantizedLayer
from llmconv.schemes import Scheme
from llmconv.weights.source import TensorSource

if TYPE_CHECKING:
    from llmconv.adapters.retention import Retention
    from llmconv.quantize.layers import MatrixReader
    from llmconv.quantize.statistics import LayerStatistics


class Calibration:
    """Creating one reads the file, so that its faults show before any work."""

    def __init__(self, options: MergeOptions | ConvertOptions | CompareOptions) -> None:
        file, columns = options.calibration, options.calibration_columns or ()
        self._device = options.device
        self._data = read_data(file, columns, "--calibration") if file else None
        self._samples: Samples | None = None

    @property
    def settings(self) -> Json:
        """What decides the output. The file counts by its contents."""
        return {"calibration": self._data and self._data.digest, "device": self._device}

    @property
    def record(self) -> Json | None:
        return self._samples.record() | {"device": self._device} if self._samples else None

    def prepare(self, fine_tune: FineTune) -> None:
        """Tokenize the samples, and check the device."""
        if self._samples:
            return
        from llmconv.hf.live.loading import load_config, load_tokenizer, quietly, readable_config
        from llmconv.hf.live.structure import positions_of
        from llmconv.weights.torch_io import require_device

        model, tokenizer = fine_tune.merged, None
        with quietly():  # transformers would warn of long samples, which are cut into pieces
            config = readable_config(model.config, model.config_label)
            text = load_config(config, model.config_label).get_text_config()
            sizes = text.vocab_size, positions_of(text)
            if self._data is None or self._data.needs_tokenizer:
                folders = [fine_tune.base_folder, *fine_tune.adapter_folders]
                tokenizer = load_tokenizer(model.config, folders)
            if self._data:
                self._samples = users_samples(self._data, tokenizer, *sizes)
            else:
                self._samples = built_in_samples(tokenizer, *sizes)
        require_device(self._device)

    def measure(
        self, model: Model, groups: Sequence[Sequence[LinearGroup]], scheme: Scheme
    ) -> Iterator["LayerStatistics"]:
        """Yield each layer's statistics. The samples must have been prepared."""
        from llmconv.calibrate.layers import measure_layers

        assert self._samples is not None
        return measure_layers(model, self._samples.ids, groups, scheme, self._device)

    def quantize(
        self,
        fine_tune: FineTune,
        scheme: Scheme,
        dtype: str,
        groups: Sequence[Sequence[LinearGroup]],
        reader_of: Callable[[TensorSource], "MatrixReader"],
        retention: "Retention",
    ) -> Iterator[QuantizedLayer]:
        """Calibrate and quantize each layer in turn. `retention` gets what is left of adapters."""
        from llmconv.quantize.layers import Bookkeeping, quantize_layers

        model, rounded = fine_tune.to_quantize(dtype), fine_tune.rounded(dtype)
        bookkeeping = Bookkeeping(
            retention,
            read_base=reader_of(fine_tune.base.weights) if fine_tune.adapters else None,
            read_rounded=None if model.weights is rounded else reader_of(rounded),
        )
        statistics, read = self.measure(model, groups, scheme), reader_of(model.weights)
        total = sum(group.weights for layer in groups for group in layer)
        with task("calibrating and quantizing", total) as advance:
            yield from quantize_layers(
                scheme, dtype, groups, statistics, read, bookkeeping, advance
            )
