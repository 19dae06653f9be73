"""What calibration measures in one layer, for the quantizers."""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass(eq=False)
class InputStatistics:
    """Statistics of a linear layer's inputs, X of [tokens, inputs]."""

    peak: float = 0.0  # the largest magnitude
    hessian: Tensor | None = None  # X.T @ X, where the scheme needs it. It can take gigabytes

    def add_to_hessian(self, x: Tensor) -> None:
        if self.hessian is None:
            self.hessian = x.new_zeros(x.shape[1], x.shape[1])
        self.hessian.addmm_(x.T, x)


@dataclass
class LayerStatistics:
    inputs: dict[str, InputStatistics] = field(default_factory=dict)  # by transformers module
    cache_peak: float = 0.0  # the largest magnitude in V, and in K after its rotation

    def peaks_only(self) -> "LayerStatistics":
        """Return a copy without the Hessians, which is small enough to keep for every layer."""
        inputs = {module: InputStatistics(each.peak) for module, each in self.inputs.items()}
        return LayerStatistics(inputs, self.cache_peak)
