"""A tiny model of any type that transformers has, made by shrinking its default config."""

import copy
import inspect
import re
from contextlib import ExitStack
from pathlib import Path

import peft
import pytest
import torch
import transformers

import llmconv
from support.models import logits

# Each config takes those of these settings that it knows.
_SMALL = {
    131: "vocab_size vocab_size_per_layer_input",
    160: "max_position_embeddings n_positions max_seq_len",
    48: "intermediate_size ffn_dim ffn_hidden_size n_inner decoder_ffn_dim encoder_ffn_dim "
    "intermediate_size_mlp dense_intermediate_size mlp_dim",
    32: "hidden_size d_model n_embd embed_dim out_hidden_size embedding_size projection_dim",
    24: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size",
    16: "head_dim kv_lora_rank q_lora_rank v_head_dim index_head_dim chunk_size mamba_chunk_size "
    "global_head_dim attention_chunk_size num_position_embeddings position_embedding_size",
    8: "sliding_window qk_rope_head_dim qk_nope_head_dim n_routed_experts num_experts "
    "num_local_experts moe_num_experts linear_key_head_dim linear_value_head_dim state_size "
    "ssm_state_size mamba_d_state mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim "
    "hidden_size_per_layer_input rotary_dim linear_head_dim",
    4: "num_hidden_layers num_layers n_layer n_layers decoder_layers num_attention_heads n_head "
    "n_heads num_heads decoder_attention_heads encoder_attention_heads linear_num_value_heads",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts n_group eos_token_id "
    "linear_num_heads linear_num_key_heads index_n_heads n_groups depth encoder_layers",
    1: "topk_group first_k_dense_replace n_shared_experts mamba_n_groups bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
_SIZES = {key: size for size, keys in _SMALL.items() for key in keys.split()}
_TOWER = {"num_hidden_layers": 1, "depth": 1, "image_size": 28, "patch_size": 14}
_LATENT = {"num_key_value_heads": 4, "head_dim": 8}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_CONVOLVED = {"layer_types": ["conv", "full_attention"] * 2}
_MROPE = {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 2, 4]}}
_OWN_SETTINGS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 48, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3": {"mm_tokens_per_image": 4},
    "gemma3n_text": {"activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": {"enable_moe_block": True},
    "gemma4_vision": {"use_clipped_linears": True},
    # Its "shared" layers attend to the positions that the layer before them chose.
    "glm_moe_dsa": {"indexer_types": ["full", "shared"] * 2, "index_topk": 8, "index_n_heads": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "kimi_linear": _HYBRID,
    "lfm2": _CONVOLVED,
    "lfm2_moe": _CONVOLVED,
    "mamba2": {"num_heads": 4},
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"]},
    "qwen2_5_vl_text": _MROPE | {"hidden_size": 64},
    "qwen2_vl_text": _MROPE | {"hidden_size": 64},
    "qwen3_5_moe_text": _HYBRID,
    "qwen3_5_text": _HYBRID,
    "qwen3_next": _HYBRID,
    "qwen3_vl_moe_text": _MROPE,
    "qwen3_vl_text": _MROPE,
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "use_mamba_kernels": False},
}


def _settings(default, is_tower=False):
    kind = type(default)
    known = inspect.signature(kind.__init__).parameters
    sizes = _SIZES | (_TOWER if is_tower else {}) | (_LATENT if "kv_lora_rank" in known else {})
    values = {key: size for key, size in sizes.items() if key in known}
    for name in kind.sub_configs:
        if hasattr(inner := getattr(default, name, None), "to_dict"):
            own = _settings(inner, is_tower or name != "text_config")
            values[name] = own | ({"model_type": inner.model_type} if inner.model_type else {})
    if default.model_type == "gemma4":
        vision = transformers.CONFIG_MAPPING["gemma4_vision"]()
        values["vision_config"] = _settings(vision, is_tower=True)
    return values | _OWN_SETTINGS.get(default.model_type, {})


def tiny_config(model_type, **changes):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    kind = transformers.CONFIG_MAPPING[model_type]
    return kind(**copy.deepcopy(_settings(kind()) | changes))


def auto_class(config):
    is_wrapper = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return getattr(transformers, f"AutoModelFor{'ImageTextToText' if is_wrapper else 'CausalLM'}")


def make_tiny(folder, model_type, **changes):
    """Saves a bfloat16 model whose every weight is random."""
    config = tiny_config(model_type, **changes)
    torch.manual_seed(0)
    model = auto_class(config).from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith("weight")  # around 1, or 0 for 1 + w
            parameter.normal_(float(parameter.mean().round()) if is_gain else 0, 0.15)
    model.bfloat16().save_pretrained(folder)
    return folder


def load_whole(folder, auto=None):
    """Loads a model, with its towers if it has any, and checks that no weight was made up."""
    auto = auto or auto_class(transformers.AutoConfig.from_pretrained(folder))
    model, report = auto.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    return model.eval()


def everything_linear(model):
    """Returns the targets of a LoRA on every linear layer and every stack of experts."""
    head = model.get_output_embeddings()
    # PEFT refuses to adapt what a state-space layer's fused kernel reads directly.
    is_fused = any(re.search("Mamba|Mixer", type(module).__name__) for module in model.modules())
    modules = [
        name
        for name, module in model.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D", "FalconLinear") and module is not head
        if not (is_fused and name.endswith("out_proj"))
    ]
    stacks = [
        name
        for name, parameter in model.named_parameters()
        if parameter.ndim == 3 and ("experts." in name or "put_linear" in name)
    ]
    return {"target_modules": modules, "target_parameters": stacks}


def tune(model, folder, strength=0.05, **settings):
    """Saves an adapter as if trained, and returns the live PEFT model."""
    torch.manual_seed(7)
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 6} | (settings or everything_linear(model)))
    live = peft.get_peft_model(model, config).eval()
    # Training cannot move a LoRA whose module the text model never calls, such as Mamba's dt_proj.
    idle = {module for module in model.get_decoder().modules() if hasattr(module, "lora_B")}
    with ExitStack() as hooks:
        for module in idle:
            hooks.enter_context(module.register_forward_pre_hook(lambda m, _: idle.discard(m)))
        logits(live)
    unmoved = {parameter for module in idle for parameter in module.lora_B.parameters()}
    with torch.no_grad():
        for parameter in live.parameters():
            if parameter.requires_grad and parameter not in unmoved:
                parameter += strength * torch.randn_like(parameter)
    live.save_pretrained(folder)
    return live


def validate(**given):
    """With two short prompts of unequal length."""
    Path("p.jsonl").write_text(f"{list(range(5, 45))}\n[9, 8, 7]")
    return llmconv.validate(**given, prompts="p.jsonl")
