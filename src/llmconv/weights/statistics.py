"""What calibration measures in one layer, and hands to the encoders."""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass(eq=False)
class InputStatistics:
    """Of one linear layer's inputs, X of [tokens, inputs]. Layers with the same X share one."""

    peak: float = 0.0  # the largest magnitude
    products: Tensor | None = None  # X.T @ X. It can be gigabytes, so its user takes it away

    def add_products(self, x: Tensor) -> None:
        if self.products is None:
            self.products = x.new_zeros(x.shape[1], x.shape[1])
        self.products.addmm_(x.T, x)


@dataclass
class LayerStatistics:
    inputs: dict[str, InputStatistics] = field(default_factory=dict)  # by Hugging Face module
    cache_peak: float = 0.0  # the largest magnitude in V, and in K after its rotation
