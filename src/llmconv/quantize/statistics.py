"""What calibration measures in one layer, for the quantizers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from llmconv.quantize.types import LinearGroup

if TYPE_CHECKING:
    from torch import Tensor

_FEWEST_COLUMNS, _STRIPS = 96, 24  # narrower strips waste less on the diagonal, but run slower


@dataclass(eq=False)
class InputStatistics:
    """Statistics of a linear layer's inputs, X of [tokens, inputs]."""

    peak: float = 0.0  # the largest magnitude
    hessian: "Tensor | None" = None  # X.T @ X, where the scheme needs it. It can take gigabytes
    tokens: float = 0  # in the Hessian

    def add_to_hessian(self, x: "Tensor") -> None:
        """The Hessian is symmetric, so half of it is computed and the rest is mirrored."""
        if self.hessian is None:
            self.hessian = x.new_zeros(x.shape[1], x.shape[1])
        width = max(_FEWEST_COLUMNS, x.shape[1] // _STRIPS)
        for start in range(0, x.shape[1], width):
            stop = start + width
            self.hessian[start:stop, :stop].addmm_(x[:, start:stop].T, x[:, :stop])
            self.hessian[:start, start:stop] = self.hessian[start:stop, :start].T
        self.tokens += len(x)


@dataclass
class LayerStatistics:
    inputs: dict[str, InputStatistics] = field(default_factory=dict)  # by a group's input_module
    cache_peak: float = 0.0  # the largest magnitude in V, and in K after its rotation
    # Computes one expert's Hessian when it is needed. All of them at once would not fit in memory.
    of_expert: Callable[[LinearGroup], InputStatistics] | None = None

    def take(self, group: LinearGroup) -> InputStatistics:
        """Return a group's statistics, and keep no more of them than later groups need."""
        if group.expert is None:
            return self.inputs.pop(group.input_module)
        return self.of_expert(group) if self.of_expert else self.inputs[group.input_module]

    def peaks_only(self) -> "LayerStatistics":
        """Return a copy without the Hessians, which is small enough to keep for every layer."""
        inputs = {module: InputStatistics(each.peak) for module, each in self.inputs.items()}
        return LayerStatistics(inputs, self.cache_peak)
