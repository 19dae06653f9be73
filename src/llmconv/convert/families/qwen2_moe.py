"""Qwen2-MoE and Qwen1.5-MoE: Qwen2 with routed experts, and one that every token uses."""

from dataclasses import replace

from pydantic import NonNegativeInt, PositiveInt

from llmconv.convert.experts import with_experts
from llmconv.convert.families import qwen2
from llmconv.convert.spec import HFConfig, ModelSpec
from llmconv.errors import InputError


class MixtureKeys(qwen2.Keys):
    hidden_size: PositiveInt = 2048
    num_hidden_layers: PositiveInt = 24
    sliding_window: NonNegativeInt | None = 4096  # transformers 5 saves "none" as 0
    moe_intermediate_size: PositiveInt = 1408
    num_experts: PositiveInt = 60
    num_experts_per_tok: PositiveInt = 4
    norm_topk_prob: bool = False
    decoder_sparse_step: int = 1
    mlp_only_layers: list[int] | None = None

    def mixture(self, hf: HFConfig, dense: ModelSpec, shared: int = 0) -> ModelSpec:
        dense_layers = set(self.mlp_only_layers or ()) & set(range(self.num_hidden_layers))
        if dense_layers or self.decoder_sparse_step != 1:
            key = "mlp_only_layers" if dense_layers else "decoder_sparse_step"
            raise hf.unsupported(key, "TensorRT-LLM puts experts in every layer")
        width = self.moe_intermediate_size
        widths = {"moe_intermediate_size": width, "moe_shared_expert_intermediate_size": shared}
        sizes = replace(dense.sizes, intermediate=width)
        dense = replace(dense, sizes=sizes, config=dense.config | widths)
        count, top_k = self.num_experts, self.num_experts_per_tok
        return with_experts(hf, dense, count, top_k, self.norm_topk_prob, shared)


class Keys(MixtureKeys):
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt | None = 16
    shared_expert_intermediate_size: PositiveInt = 5632
    qkv_bias: bool = True


def describe(hf: HFConfig) -> ModelSpec:
    c = hf.read(Keys)
    if c.use_sliding_window and c.sliding_window and c.layer_types is None:
        raise InputError(
            f"{hf.where} sets use_sliding_window, without layer_types",
            cause="without layer_types, transformers 4 and 5 give the window to different layers",
            fix="add layer_types, with sliding_attention or full_attention for each layer",
        )
    dense = qwen2.qwen_like(hf, c, "Qwen2MoeForCausalLM", "qwen2_moe", c.qkv_bias)
    return c.mixture(hf, dense, c.shared_expert_intermediate_size)
