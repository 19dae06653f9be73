"""The whole model: the embeddings, each pipeline stage's blocks, and the head.

Sequences are packed one after another, as TensorRT-LLM packs them. Their continuations are known
in advance, so each layer handles prompt and decoding before the next layer's weights are read.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from llmconv.trtllm.config import CheckpointConfig
from llmconv.trtllm.graph import Graph
from llmconv.validate.executor import positions
from llmconv.validate.executor.attention import Attention
from llmconv.validate.executor.block import Block, Layer
from llmconv.validate.executor.linear import Module, column_parallel, embed
from llmconv.validate.executor.mlp import mlp
from llmconv.validate.executor.norm import norm
from llmconv.validate.golden.trace import Prompt, site_of
from llmconv.weights.source import TensorSource

Observer = Callable[[int, Tensor], None]  # gets each site's number, and rank 0's state there


@dataclass(frozen=True)
class Executor:
    config: CheckpointConfig
    graph: Graph
    ranks: Sequence[TensorSource]
    windows: list[int] | None  # a run-time setting, repeated over the layers

    def run(self, prompts: Sequence[Prompt], observe: Observer = lambda *_: None) -> list[Tensor]:
        """Each prompt's logits at its scored positions, with the vocabulary's padding."""
        config, graph, tp = self.config, self.graph, self.config.mapping.tp_size
        stages = [self.ranks[start : start + tp] for start in range(0, len(self.ranks), tp)]
        first, last = Module(stages[0], "transformer"), Module(stages[-1], "transformer")

        ids = torch.tensor([token for prompt in prompts for token in prompt.fed])
        x = embed(first / "vocab_embedding", ids, config) * graph.embedding_scale
        if graph.position_table:
            places = torch.cat([positions.of(prompt) for prompt in prompts])
            x = x + embed(first / "position_embedding", places, config)
        observe(0, x[0])

        for stage, ranks in enumerate(stages):
            for index, layer in enumerate(config.layers_of_stage(stage)):
                module = Module(ranks, f"transformer.layers.{index}")
                x = self._block(module, layer, prompts, observe)(x)

        x = x[:, torch.cat([torch.arange(len(p.fed)) >= p.scored.start for p in prompts])]
        if graph.final_norm:
            x = norm(last / "ln_f", x, graph.final_epsilon, graph.rms)
        logits = torch.cat(column_parallel(Module(stages[-1], "lm_head"), x, graph.head_bias), -1)
        logits *= config.output_multiplier_scale / config.mup_width_multiplier
        return list(logits.split([len(prompt.scored) for prompt in prompts]))

    def _block(
        self, module: Module, layer: int, prompts: Sequence[Prompt], observe: Observer
    ) -> Block:
        config, graph = self.config, self.graph

        def normed(name: str, epsilon: float) -> Layer:
            return partial(norm, module / name, epsilon=epsilon, rms=graph.rms)

        def branch(part: str, compute: Layer) -> Layer:
            def observed(x: Tensor) -> Tensor:
                observe(site_of(layer, part), (output := compute(x))[0])
                return output * graph.residual_scale

            return observed

        window = self.windows[layer % len(self.windows)] if self.windows else None
        attention = Attention(module / "attention", config, graph, prompts, window)
        feed_forward = partial(mlp, module / "mlp", graph=graph, activation=config.hidden_act)
        first_norm = normed("input_layernorm", graph.attention_epsilon)
        return Block(
            graph.block,
            first_norm,
            branch("attention", attention),
            normed(graph.mlp_norm, graph.mlp_epsilon) if graph.mlp_norm else first_norm,
            branch("mlp", feed_forward),
        )
