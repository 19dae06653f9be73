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
from llmconv.validate.executor.attention import Attention, soft_capped
from llmconv.validate.executor.block import Block, Layer
from llmconv.validate.executor.experts import mixture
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
    # For a mixture: the experts that each token must go to, as [layers, tokens, top_k].
    routing: Tensor | None = None

    def run(self, prompts: Sequence[Prompt], observe: Observer = lambda *_: None) -> list[Tensor]:
        """Return each prompt's logits at its scored positions, vocabulary padding included."""
        config, graph, tp = self.config, self.graph, self.config.mapping.tp_size
        stages = [self.ranks[start : start + tp] for start in range(0, len(self.ranks), tp)]
        first, last = Module(stages[0], "transformer"), Module(stages[-1], "transformer")

        ids = torch.tensor([token for prompt in prompts for token in prompt.fed])
        x = embed(first / "vocab_embedding", ids, graph.embedding_split) * graph.embedding_scale
        if graph.position_table:
            places = torch.cat([positions.of(prompt) for prompt in prompts])
            x = x + embed(first / "position_embedding", places, graph.embedding_split)
        if graph.embedding_norm:
            x = norm(first / "ln_embed", x, graph.final_epsilon, graph)
        observe(0, x[0])

        for stage, ranks in enumerate(stages):
            for index, layer in enumerate(config.layers_of_stage(stage)):
                module = Module(ranks, f"transformer.layers.{index}")
                x = self._block(module, layer, prompts, observe)(x)

        x = x[:, torch.cat([torch.arange(len(p.fed)) >= p.scored.start for p in prompts])]
        if graph.final_norm:
            x = norm(last / "ln_f", x, graph.final_epsilon, graph)
        logits = torch.cat(column_parallel(Module(stages[-1], "lm_head"), x, graph.head_bias), -1)
        logits = soft_capped(logits.mul_(graph.logit_scale), graph.caps.get("logits"))
        return list(logits.split([len(prompt.scored) for prompt in prompts]))

    def _block(
        self, module: Module, layer: int, prompts: Sequence[Prompt], observe: Observer
    ) -> Block:
        config, graph = self.config, self.graph

        def normed(name: str, epsilon: float) -> Layer:
            return partial(norm, module / name, epsilon=epsilon, graph=graph)

        def branch(part: str, compute: Layer) -> Layer:
            def observed(x: Tensor) -> Tensor:
                observe(site_of(layer, part), (output := compute(x))[0])
                return output * graph.residual_scale

            return observed

        window = self.windows[layer % len(self.windows)] if self.windows else None
        own_config = positions.config_of_layer(config, graph, layer)
        attention = Attention(module / "attention", own_config, graph, prompts, window)
        feed_forward = partial(mlp, module / "mlp", graph=graph, activation=config.hidden_act)
        if graph.experts:
            chosen = None if self.routing is None else self.routing[layer]
            feed_forward = partial(
                mixture, module / "mlp", experts=graph.experts, config=config, chosen=chosen
            )
        first_norm = normed("input_layernorm", graph.attention_epsilon)
        return Block(
            graph.block,
            first_norm,
            branch("attention", attention),
            normed(graph.mlp_norm, graph.mlp_epsilon) if graph.mlp_norm else first_norm,
            branch("mlp", feed_forward),
            tuple(
                normed(name, graph.mlp_epsilon)
                for name in graph.norms_after_attention
                if name != graph.mlp_norm
            ),
        )
