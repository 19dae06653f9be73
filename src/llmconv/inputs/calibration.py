"""The calibration that `convert`, `merge` and `compare` share."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from llmconv.calibrate.samples import Samples, built_in_samples, users_samples
from llmconv.convert.schemes import Scheme, quantized_linears
from llmconv.convert.spec import ModelSpec
from llmconv.events import task
from llmconv.files.documents import Json
from llmconv.hf.model import Model
from llmconv.hf.prompt_file import digest_of, read_prompts
from llmconv.inputs.fine_tune import FineTune

if TYPE_CHECKING:
    from llmconv.weights.statistics import LayerStatistics

T = TypeVar("T")


class Calibration:
    """Creating one reads the file, so that its faults show before any work."""

    def __init__(self, file: Path | None, device: str) -> None:
        self._file, self._device = file, device
        self._entries = read_prompts(file) if file else []
        self._samples: Samples | None = None

    @property
    def settings(self) -> Json:
        """What decides the output. The file counts by its contents."""
        return {"calibration": self._file and digest_of(self._entries), "device": self._device}

    @property
    def record(self) -> Json | None:
        return self._samples.record() | {"device": self._device} if self._samples else None

    def prepare(self, fine_tune: FineTune, spec: ModelSpec) -> None:
        """Tokenize the samples, and check the device."""
        from llmconv.hf.live.loading import load_tokenizer, quietly
        from llmconv.weights.torch_io import require_device

        sizes, tokenizer = (spec.sizes.vocabulary, spec.sizes.positions), None
        with quietly():  # transformers would warn of long samples, which are cut into pieces
            if not self._entries or not all(entry.ids for entry in self._entries):
                folders = [fine_tune.base_folder, *fine_tune.adapter_folders]
                tokenizer = load_tokenizer(fine_tune.merged.config, folders)
            if self._file:
                self._samples = users_samples(str(self._file), self._entries, tokenizer, *sizes)
            else:
                self._samples = built_in_samples(tokenizer, *sizes)
        require_device(self._device)

    def measure(self, model: Model, spec: ModelSpec, scheme: Scheme) -> Iterator["LayerStatistics"]:
        from llmconv.calibrate.layers import Wanted, measure_layers

        assert self._samples is not None
        modules = [rule.module_names(spec.sizes)[0] for rule in quantized_linears(spec).values()]
        wanted = Wanted(modules, scheme.weights == "int4", scheme.kv_cache is not None)
        return measure_layers(model, self._samples.ids, wanted, self._device)


def with_progress(layers: Iterator[T], spec: ModelSpec) -> Iterator[T]:
    """A layer counts as done when the next is asked for, so the estimate includes encoding it."""
    with task("calibrating and quantizing", spec.sizes.layers) as advance:
        for layer in layers:
            yield layer
            advance(1)
