"""One transformer block: attention and an MLP, with their norms and residual connections."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

Layer = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Block:
    form: str  # as in Graph.block
    attention_norm: Layer
    attention: Layer
    mlp_norm: Layer
    mlp: Layer
    output_norms: tuple[Layer, ...] = ()  # a sandwich's, after attention and after the MLP

    def __call__(self, x: Tensor) -> Tensor:
        if self.form == "parallel":
            return x + self.attention(self.attention_norm(x)) + self.mlp(self.mlp_norm(x))
        if self.form == "post_norm":
            x = self.attention_norm(x + self.attention(x))
            return self.mlp_norm(x + self.mlp(x))
        if self.form == "sandwich":
            x = x + self.output_norms[0](self.attention(self.attention_norm(x)))
            return x + self.output_norms[1](self.mlp(self.mlp_norm(x)))
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))
