"""What a TensorRT-LLM model class computes, given a config. The classes are in classes/."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from llmconv.trtllm.config import CheckpointConfig, Section

FIXED_EPSILON = 1e-5  # used by any norm to which its class does not pass the config's epsilon


@dataclass(frozen=True)
class Experts:
    """A mixture of experts. Each is up(x) * act(gate(x)), stored as [up; gate].

    `Graph.intermediate` is the width of one expert.
    """

    count: int
    top_k: int
    renormalised: bool
    shared_width: int = 0  # of an expert that every token uses, behind a sigmoid gate


@dataclass(frozen=True, kw_only=True)
class Graph:
    heads: int
    kv_heads: int
    head_size: int
    intermediate: int
    # sequential: x += attention(norm(x)); x += mlp(norm(x))
    # parallel:   x += attention(norm(x)) + mlp(norm(x))
    # post_norm:  x = norm(x + attention(x)); x = norm(x + mlp(x))
    # sandwich:   x += norm(attention(norm(x))); x += norm(mlp(norm(x)))
    block: Literal["sequential", "parallel", "post_norm", "sandwich"] = "sequential"
    # plain: act(fc(x)).  gated: act(fc(x)) * gate(x).  swiglu: fc holds [up; gate].
    mlp: Literal["plain", "gated", "swiglu"] = "plain"
    experts: Experts | None = None  # in place of that MLP
    mlp_norm: str | None = "post_layernorm"  # None where attention's norm serves both
    final_norm: bool = True
    rms: bool = False
    norm_bias: bool = True  # of a layer norm
    embedding_norm: bool = False
    qk_norm: bool = False
    qk_norm_by_head: bool = False  # the QK norm has a row per head, and the config's epsilon
    attention_epsilon: float
    mlp_epsilon: float
    final_epsilon: float
    qkv_bias: bool = True
    dense_bias: bool = True
    mlp_bias: bool = True
    head_bias: bool = False
    bias_on_every_rank: bool = False  # row-parallel biases are added before the all-reduce
    first_rank_bias: bool = False  # the loader zeroes row-parallel biases on all other ranks
    embedding_split: int | None = None  # the axis along which embeddings are split among the ranks
    position_table: bool = False
    rotary_dim: int = 0
    kernel_rotary_base: float | None = None  # set if the kernel gets another base than the table
    q_scaling: float = 1.0  # scores are divided by sqrt(head_size) * q_scaling
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    # Gemma 3: every nth layer uses the config's rotary table. The others use this base, unscaled.
    global_layer_period: int = 1
    local_rotary_base: float = 10000.0
    alibi_bias_max: float = 8
    # The value limits that this class supports, each None if it is off. "attention" and "logits"
    # are soft caps, c * tanh(x / c), and "qkv" is a clamp.
    caps: dict[str, float | None] = field(default_factory=dict)

    @property
    def has_norm_bias(self) -> bool:
        return self.norm_bias and not self.rms

    @property
    def caps_attention(self) -> bool:
        return bool(self.caps.get("attention"))

    @property
    def norms_after_attention(self) -> list[str]:
        """The names of a layer's norms after attention, in the order in which they run."""
        sandwich = ["post_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"]
        return sandwich if self.block == "sandwich" else list(filter(None, [self.mlp_norm]))

    def with_experts(self, config: CheckpointConfig, width: int = 0, shared: int = 0) -> "Graph":
        moe = config.moe
        if moe.num_experts <= 1:
            return self
        experts = Experts(moe.num_experts, moe.top_k, moe.normalization_mode == 1, shared)
        return replace(self, experts=experts, intermediate=width or self.intermediate)

    def with_fixed_epsilon(self) -> "Graph":
        fixed = FIXED_EPSILON
        return replace(self, attention_epsilon=fixed, mlp_epsilon=fixed, final_epsilon=fixed)

    def with_biases(self, qkv: bool, dense: bool, mlp: bool) -> "Graph":
        return replace(self, qkv_bias=qkv, dense_bias=dense, mlp_bias=mlp)


@dataclass(frozen=True, kw_only=True)
class ModelClass:
    architectures: tuple[str, ...]  # the names that select it in a config
    computes: tuple[str, ...]  # the Hugging Face model types that the class can compute
    graph: Callable[[CheckpointConfig, Any], Graph]  # given the config, and its `keys`
    keys: type[Section] = Section  # the config keys that only this class reads
    mandatory_keys: tuple[str, ...] = ()
    takes_lora: bool = False  # known to apply adapters at run time, under Llama's module names
    pipelined: bool = False  # supports pipeline parallelism


def plain_graph(config: CheckpointConfig, reads_head_size: bool = True) -> Graph:
    """Return the graph of a class that honours every common config key."""
    heads, epsilon = config.num_attention_heads, config.norm_epsilon
    head_size = (config.head_size if reads_head_size else None) or config.hidden_size // heads
    rotates = config.position_embedding_type in ("rope_gpt_neox", "rope_gptj", "long_rope")
    return Graph(
        heads=heads,
        kv_heads=config.num_key_value_heads or heads,
        head_size=head_size,
        intermediate=config.intermediate_size or 4 * config.hidden_size,
        embedding_split=config.embedding_sharding_dim if config.use_parallel_embedding else None,
        logit_scale=config.output_multiplier_scale / config.mup_width_multiplier,
        attention_epsilon=epsilon,
        mlp_epsilon=epsilon,
        final_epsilon=epsilon,
        rotary_dim=(config.rotary_dim or int(head_size * config.rotary_pct)) if rotates else 0,
    )
