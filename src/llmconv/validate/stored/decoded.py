"""The interface to a quantized subject's tensors, with its codes (quantized values) decoded."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Literal

from torch import Tensor

from llmconv.schemes import Format, Scheme
from llmconv.validate.stored.scales import StaticScale
from llmconv.weights.dtypes import FLOAT_NAMES, Array
from llmconv.weights.source import Renamed, TensorInfo, TensorSource
from llmconv.weights.torch_io import read_tensor

# How another tool says that it chose the codes. A "bounded" method, such as a search for the best
# clipping, stays near the nearest codes.
Method = Literal["nearest", "bounded", "gptq"]


class Decoded(TensorSource):
    """A quantized model's tensors as floats. Those in `matrices` are dequantized when read."""

    has_prequant = False
    rounds_inputs = True
    method: Method | None = None
    notes: Sequence[str] = ()  # for the report

    def __init__(
        self,
        stored: TensorSource,
        scheme: Scheme,
        matrices: Mapping[str, tuple[int, ...]],
        scales: set[str],
    ) -> None:
        self.scheme = scheme  # as the subject's own config states it
        self.stored, self.matrices = stored, frozenset(matrices)
        self.static_scales: dict[str, StaticScale] = {}  # by the module whose values they scale
        self.tensors = {name: info for name, info in stored.tensors.items() if name not in scales}
        self.tensors |= {name: TensorInfo("F32", shape) for name, shape in matrices.items()}

    def read(self, name: str, rows: range) -> Array:
        if name not in self.matrices:
            return self.stored.read(name, rows)
        return self.decode(name.removesuffix(".weight"), rows).numpy()

    def holds_codes(self, name: str) -> bool:
        """Return whether this matrix is stored quantized, and not left for the loader to do."""
        return name in self.matrices and self.stored.tensors[name].dtype not in FLOAT_NAMES

    @property
    def floats(self) -> TensorSource:
        """The tensors that are stored as floats, and unchanged."""
        return Renamed(self.stored, {n: n for n in self.tensors if not self.holds_codes(n)})

    @abstractmethod
    def decode(self, module: str, rows: range) -> Tensor: ...

    @abstractmethod
    def steps(self, module: str, weights: Tensor, rows: Array | range) -> Tensor:
        """Return the distance between neighbouring codes at each weight of these rows."""

    def format_of(self, module: str) -> Format:
        assert self.scheme.weights is not None
        return self.scheme.weights

    def rounded(self, module: str, x: Tensor) -> Tensor:
        """Round a linear's input, or attention's keys or values, as the engine does."""
        return self.static_scales[module](x) if module in self.static_scales else x

    def whole(self, name: str) -> Tensor:
        return read_tensor(self.stored, name).float()
