"""Phi-3, Phi-3.5 and Phi-4-mini: Llama's block with fused matrices."""

from dataclasses import replace

from pydantic import PositiveFloat, PositiveInt

from llmconv.convert import rules
from llmconv.convert.families.llama import SharedKeys, llama_like
from llmconv.convert.qkv import StackedQKV
from llmconv.convert.rotary import read_rope, rotary
from llmconv.convert.spec import HFConfig, ModelSpec


class Keys(SharedKeys):
    vocab_size: PositiveInt = 32064
    hidden_size: PositiveInt = 3072
    intermediate_size: PositiveInt = 8192
    rms_norm_eps: PositiveFloat = 1e-5
    max_position_embeddings: PositiveInt = 4096
    original_max_position_embeddings: PositiveInt | None = None
    sliding_window: PositiveInt | None = None


def describe(hf: HFConfig) -> ModelSpec:
    c = hf.read(Keys)
    original = {"original_max_position_embeddings": c.original_max_position_embeddings or 4096}
    stated = read_rope(hf)
    kind = "longrope" if stated.kind in ("su", "yarn") else stated.kind  # Phi-3's old names for it
    stated = replace(stated, kind=kind, scaling=stated.scaling | original)
    head_size = c.hidden_size // c.num_attention_heads
    rope = rotary(hf, stated, head_size, c.max_position_embeddings, ["longrope"], partial=True)
    spec = llama_like(hf, c, "Phi3ForCausalLM", rope=rope)
    if spec.config["hidden_act"] != "silu":
        raise hf.unsupported(
            f"hidden_act = {c.hidden_act}", "TensorRT-LLM's Phi-3 gates with SiLU only"
        )
    if spec.sizes.heads.query_rows != c.hidden_size:
        raise hf.unsupported(
            f"head_dim = {c.head_dim}",
            "TensorRT-LLM's Phi-3 derives the head size from the hidden size",
        )
    config = {key: value for key, value in spec.config.items() if not key.endswith("_bias")}
    layer = spec.layer | {
        "attention.qkv": StackedQKV("self_attn.qkv_proj"),
        "mlp.fc": rules.FusedGateUp("mlp.gate_up_proj"),
    }
    del layer["mlp.gate"]
    config["hidden_act"] = "swiglu"
    windows = [c.sliding_window] * c.num_hidden_layers
    return replace(spec, pipeline_architecture=None, config=config, layer=layer, windows=windows)
