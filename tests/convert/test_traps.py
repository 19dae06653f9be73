"""The traps in docs/families.md, and rare variants: converted rightly, or refused."""

import json

import pytest
from support.families import FALCON_40B, FALCON_RW, LINEAR, LLAMA3, LONGROPE, YARN
from support.models import (
    edit_json,
    make_model,
)

import llmconv
from llmconv.files.folders import local_folder
from llmconv.trtllm.checkpoint import open_checkpoint

RIGHT = {
    "1 phi3 at TP 2": ("phi3", {}, {"tp_size": 2}),
    "2 parallel falcon biases": ("falcon", FALCON_40B | {"bias": True}, {"tp_size": 4}),
    "3 mistral window": ("mistral", {}, {"pp_size": 2}),
    "3 phi3 window": ("phi3", {"sliding_window": 9}, {}),
    "3 qwen2 late windows": (
        "qwen2",
        {
            "use_sliding_window": True,
            "sliding_window": 9,
            "max_window_layers": 2,
            "num_hidden_layers": 3,
        },
        {"pp_size": 2},
    ),
    "3 neo windows": ("gpt_neo", {}, {"tp_size": 2, "pp_size": 2}),
    "4 exact gelu": ("gpt_neox", {}, {}),
    "5 mlp bias": ("llama", {"mlp_bias": True, "attention_bias": True}, {"tp_size": 4}),
    "6 qwen3 grouped": ("qwen3", {}, {"tp_size": 4}),
    "6 qwen3 multi-head": ("qwen3", {"num_key_value_heads": 4}, {"tp_size": 2}),
    "7 neox base": ("gpt_neox", {"rotary_emb_base": 500}, {}),
    "8 neox sequential": (
        "gpt_neox",
        {"use_parallel_residual": False, "layer_norm_eps": 0.1, "intermediate_size": 96},
        {"pp_size": 2},
    ),
    "9 llama epsilon": ("llama", {"rms_norm_eps": 0.1}, {}),
    "10 falcon linear": ("falcon", {"rope_scaling": LINEAR}, {}),
    "10 neox linear": ("gpt_neox", {"rope_scaling": LINEAR}, {}),
    "11 longrope": ("phi3", {"rope_scaling": LONGROPE, "original_max_position_embeddings": 40}, {}),
    "12 yarn": ("qwen2", {"rope_scaling": YARN}, {}),
    "12 yarn attention factor": (
        "llama",
        {"rope_scaling": YARN | {"attention_factor": 1.5, "beta_fast": 4.0}},
        {},
    ),
    "12 yarn lone mscale": ("llama", {"rope_scaling": YARN | {"mscale": 3.0}}, {}),
    "12 yarn both mscales": (
        "llama",
        {"rope_scaling": YARN | {"mscale": 3.0, "mscale_all_dim": 0.5}},
        {},
    ),
    "14 untied gpt2": ("gpt2", {"tie_word_embeddings": False}, {}),
    "14 untied opt": ("opt", {"tie_word_embeddings": False, "word_embed_proj_dim": 32}, {}),
    "15 unscaled": ("gpt_bigcode", {"scale_attn_weights": False}, {}),
    "15 scaled by depth": (
        "gpt2",
        {"scale_attn_by_inverse_layer_idx": True, "num_hidden_layers": 3},
        {"pp_size": 2},
    ),
    "16 bigcode multi-head": ("gpt_bigcode", {"multi_query": False}, {"tp_size": 2}),
    "17 falcon relu": ("falcon", {"activation": "relu"}, {}),
    "17 gptj swish": ("gptj", {"activation_function": "swish"}, {"tp_size": 2}),
    "21 renormalised": (
        "qwen2_moe",
        {"norm_topk_prob": True, "qkv_bias": False},
        {"tp_size": 4, "moe_tp_size": 2},
    ),
    "22 geglu": ("mixtral", {"hidden_act": "gelu_new", "sliding_window": 9}, {"pp_size": 2}),
    "24 gemma scaling": ("gemma", {"rope_scaling": LINEAR, "attention_bias": True}, {}),
    "26 gemma2 activation": ("gemma2", {"hidden_activation": "relu"}, {"pp_size": 2}),
    "28 gemma untied": ("gemma3_text", {"tie_word_embeddings": False}, {"tp_size": 4}),
    "29 cohere multi-head": ("cohere", {"num_key_value_heads": 4, "layer_norm_eps": 0.1}, {}),
    "30 cohere copied heads": ("cohere", {"attention_bias": True}, {"tp_size": 4}),
    "31 granite unscaled": ("granite", {"attention_multiplier": 1.0}, {}),
    "32 starcoder2 relu": ("starcoder2", {"hidden_act": "relu", "use_bias": False}, {}),
    "34 odd vocabulary": ("phi", {"rope_scaling": LINEAR}, {"tp_size": 2}),
    "llama3": ("llama", {"rope_scaling": LLAMA3}, {}),
    "phi-4-mini": ("phi3", {"partial_rotary_factor": 0.75, "tie_word_embeddings": True}, {}),
    "falcon 11b": ("falcon", FALCON_40B | {"num_ln_in_parallel_attn": 1}, {}),
    "falcon alibi, odd heads": (
        "falcon",
        FALCON_RW | {"num_attention_heads": 6, "hidden_size": 96},
        {"tp_size": 3},
    ),
    "neox without biases": ("gpt_neox", {"attention_bias": False}, {"tp_size": 2}),
    "opt-350m": (
        "opt",
        {"word_embed_proj_dim": 32, "do_layer_norm_before": False},
        {"tp_size": 2, "use_parallel_embedding": True},
    ),
    "opt in stages": ("opt", {"enable_bias": False}, {"pp_size": 2}),
}


@pytest.mark.slow_except("1 *", "3 neo windows", "11 *", "12 yarn", "21 *", "34 *")
@pytest.mark.parametrize("case", RIGHT)
def test_traps_and_variants_convert_rightly(tmp_path, case):
    family, settings, options = RIGHT[case]
    model = make_model(tmp_path / "model", family, **json.loads(json.dumps(settings)))
    llmconv.convert(model_dir=model, **options)
    result = llmconv.validate(model_dir=model, checkpoint_dir="trt_ckpt")
    assert result.verified, (result.summary, result.causes, result.checks)
    assert not any("not tested" in note for note in result.notes)
    assert open_checkpoint(local_folder("trt_ckpt")).ignored_tensors() == []


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
        ("llama", {"rope_scaling": YARN | {"truncate": False}}, "truncate"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "lacks factor"),
        ("llama", {"rope_parameters": None, "partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "mish"}, "mish"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads"),
        ("llama", {"num_key_value_heads": 4}, "which fits 2 KV heads"),
        ("llama", {"num_hidden_layers": 1}, "has no use for"),
        ("falcon", {"multi_query": False}, "which fits 1 KV head"),
        ("falcon", {"layer_norm_epsilon": 1e-6}, "layer_norm_epsilon"),
        ("falcon", {"rope_scaling": YARN}, "yarn"),
        ("gptj", {"layer_norm_epsilon": 1e-6}, "layer_norm_epsilon"),
        ("gptj", {"n_inner": 96}, "n_inner"),
        ("gpt_neox", {"layer_norm_eps": 1e-6}, "layer_norm_eps"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("phi3", {"rope_scaling": LONGROPE | {"attention_factor": 2.0}}, "attention_factor"),
        ("phi", {"layer_norm_eps": 1e-6}, "layer_norm_eps"),
        ("phi", {"qk_layernorm": True}, "qk_layernorm"),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, "apply_residual"),
        ("mpt", {"attn_config": {"softmax_scale": 0.5}}, "softmax_scale"),
        ("mpt", {"attn_config": {"alibi_bias_max": 16}}, "alibi_bias_max"),
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"]}, "irregular"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("mixtral", {"hidden_act": "relu"}, "relu"),
        ("mixtral", {"num_experts_per_tok": 5}, "5 of 4 experts"),
        ("opt", {"_remove_final_layer_norm": True}, "_remove_final_layer_norm"),
    ],
)
def test_what_an_engine_cannot_compute_is_refused(refused, tmp_path, family, changes, named):
    model = make_model(tmp_path / "model", family)
    edit_json(model / "config.json", **changes)
    assert named in refused("convert", "--model-dir", model)
