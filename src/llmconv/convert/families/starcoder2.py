"""StarCoder2: Llama's attention in TensorRT-LLM's GPT, with layer norms and a plain MLP."""

from dataclasses import replace

from pydantic import PositiveFloat, PositiveInt

from llmconv.convert import rules
from llmconv.convert.families.llama import SharedKeys, llama_like
from llmconv.convert.spec import HFConfig, ModelSpec


class Keys(SharedKeys):
    vocab_size: PositiveInt = 49152
    hidden_size: PositiveInt = 3072
    intermediate_size: PositiveInt = 12288
    num_hidden_layers: PositiveInt = 30
    num_attention_heads: PositiveInt = 24
    num_key_value_heads: PositiveInt | None = 2
    hidden_act: str = "gelu_pytorch_tanh"
    max_position_embeddings: PositiveInt = 4096
    norm_epsilon: PositiveFloat = 1e-5
    sliding_window: PositiveInt | None = None
    use_bias: bool = True


def describe(hf: HFConfig) -> ModelSpec:
    c = hf.read(Keys)
    spec = llama_like(hf, c, "Starcoder2ForCausalLM", c.use_bias)
    config = {key: value for key, value in spec.config.items() if not key.endswith("_bias")}
    layer = {name: rule for name, rule in spec.layer.items() if name.startswith("attention")}
    layer |= {
        "mlp.fc": rules.ColumnParallel("mlp.c_fc", c.use_bias),
        "mlp.proj": rules.MLPOutput("mlp.c_proj", c.use_bias),
        "input_layernorm": rules.LayerNorm("input_layernorm"),
        "post_layernorm": rules.LayerNorm("post_attention_layernorm"),
    }
    return replace(
        spec,
        config=config | {"bias": c.use_bias, "norm_epsilon": c.norm_epsilon},
        layer=layer,
        last=spec.last | {"transformer.ln_f": rules.LayerNorm("model.norm")},
        windows=[c.sliding_window] * c.num_hidden_layers,
    )
