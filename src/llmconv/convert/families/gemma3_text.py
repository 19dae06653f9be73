"""Gemma 3's text model: Gemma 2 with QK norm, and a second rotary base for its local layers."""

from dataclasses import replace

from pydantic import PositiveFloat, PositiveInt

from llmconv.convert.families import gemma2, qwen3
from llmconv.convert.spec import HFConfig, ModelSpec
from llmconv.hf.config import with_both_rope_spellings


class Keys(gemma2.Keys):
    vocab_size: PositiveInt = 262208
    max_position_embeddings: PositiveInt = 131072
    sliding_window: PositiveInt = 4096
    final_logit_softcapping: PositiveFloat | None = None
    sliding_window_pattern: PositiveInt = 6
    rope_local_base_freq: PositiveFloat = 10000.0


def describe(hf: HFConfig) -> ModelSpec:
    stated = hf.values.get("rope_parameters")
    if isinstance(stated, dict) and isinstance(local := stated.get("sliding_attention"), dict):
        if local.get("rope_type", "default") != "default":
            raise hf.unsupported(
                "rope scaling for local layers",
                "TensorRT-LLM applies rope scaling only to the global layers",
            )
        flat = with_both_rope_spellings(hf.values, hf.where) | {"rope_parameters": None}
        hf = replace(hf, values=flat)
    c = hf.read(Keys)
    spec = gemma2.gemma2_like(hf, c, "Gemma3ForCausalLM", c.sliding_window_pattern, 1e6)
    is_global = [window is None for window in spec.windows]
    period = [*is_global, True].index(True) + 1
    if is_global != [(layer + 1) % period == 0 for layer in range(len(is_global))]:
        raise hf.unsupported("irregular layer_types", "TensorRT-LLM makes every nth layer global")
    config = spec.config | c.model_dump(include={"rope_local_base_freq", "sliding_window"})
    config |= dict.fromkeys(("_sliding_window_pattern", "sliding_window_pattern"), period)
    return qwen3.with_qk_norm(replace(spec, config=config), plus_one=True)
