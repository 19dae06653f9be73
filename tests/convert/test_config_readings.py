"""Each family's reading of a config, against transformers' config class and model."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from support.models import IDS, edit_json, logits, make_model, read_json

import llmconv
from llmconv.convert.families import MODEL_TYPES, describe

OLD_TRANSFORMERS = transformers.__version__.startswith("4.")
ROPE = {"rope_type": "default", "rope_theta": 500.0}
# Keys that some model reads though its config class does not declare them, and values for the
# options whose default is None.
MORE_KEYS = {
    "head_dim": 8,
    "rope_theta": 500.0,
    "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    "partial_rotary_factor": 0.5,
    "rotary_pct": 0.5,
    "rotary_emb_base": 500,
    "sliding_window": 4,
    "layer_types": ["full_attention", "sliding_attention"],
    "attention_layers": ["local", "global"],
    "attention_types": [[["local"], 2]],
    "n_inner": 48,
    "intermediate_size": 48,
    "num_ln_in_parallel_attn": 2,
    "is_causal": False,
}
# The tensors settle the first. The others act only in training or in generate().
NOT_OURS = ("tie_word_embeddings", "token_id", "use_cache", "add_cross_attention", "output_")


def moved(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return max(1, value // 2) if value > 1 else 2
    if isinstance(value, float):
        return value * 0.5 if value > 1e-3 else 0.1
    return {"relu": "gelu"}.get(value, "relu")


def their_model(values):
    """Its parameters' shapes and its logits, with weights that depend on the shapes alone."""
    Path("config.json").write_text(json.dumps(values))
    config = transformers.AutoConfig.from_pretrained(".")
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    chance = torch.Generator().manual_seed(0)
    for parameter in model.float().parameters():
        parameter.data.normal_(0, 0.3, generator=chance)
    return config, [p.shape for p in model.parameters()], logits(model.eval(), IDS[:1])


def our_spec(values):
    return replace(describe(values, "config"), head_evidence="")


@pytest.mark.slow_except("falcon", "gemma2", "gpt2", "llama", "mixtral")
@pytest.mark.parametrize("family", MODEL_TYPES)
def test_no_option_that_transformers_honours_is_ignored(family):
    saved = read_json(make_model(Path("model"), family) / "config.json")
    saved.pop("rope_parameters", None)  # so that the top-level keys count in both generations
    if family == "cohere":  # it has no default on which the two agree
        saved["rope_theta"] = 1e4
    config, shapes, before = their_model(saved)
    options = config.to_dict() | {name: getattr(config, name) for name in config.attribute_map}
    common = transformers.PretrainedConfig().to_dict()
    changes = {
        key: moved(value)
        for key, value in options.items()
        if isinstance(value, bool | int | float | str) and key not in common
    }
    honoured = 0
    for key, value in (MORE_KEYS | changes).items():
        if any(part in key for part in NOT_OURS):
            continue
        values = saved | {key: value}
        try:
            config, new_shapes, after = their_model(values)
        except Exception:  # transformers cannot run it either
            continue
        matters = new_shapes != shapes or (after - before).abs().max() > 1e-3
        honoured += matters
        try:
            spec = our_spec(values)
        except llmconv.InputError:
            continue
        assert not matters or spec != our_spec(saved), key
        sizes = spec.sizes
        ours = (sizes.hidden, sizes.layers, sizes.heads.query_heads, sizes.vocabulary)
        names = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
        assert ours == tuple(getattr(config, name) for name in names), key
    assert honoured >= 5


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt_neo", {"attention_layers": ["local", "global"]}),
        ("gpt_neo", {"num_attention_heads": 2}),
        ("gpt_neox", {"head_dim": 32}),
        ("gpt_neox", {"partial_rotary_factor": 0.5}),
        ("ministral", {"layer_types": ["full_attention", "sliding_attention"]}),
    ],
)
def test_the_checkpoint_is_the_model_that_transformers_loads(family, changes):
    model = make_model(Path("model"), family)
    edit_json(model / "config.json", "rope_parameters", **changes)
    llmconv.convert(model_dir=model, dtype="float32")
    assert llmconv.validate(model_dir=model, checkpoint_dir="trt_ckpt").verified


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_theta": 500.0},
        {"rope_parameters": ROPE},
        {"rope_parameters": ROPE, "rope_theta": 500.0},
        {"rope_parameters": ROPE, "rope_theta": 77.0},
        {"rope_parameters": ROPE, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        {"rope_scaling": {"rope_type": "linear", "factor": 2.0, "rope_theta": 33.0}},
    ],
)
def test_a_warning_comes_exactly_where_the_installed_transformers_differs(cli, base, rope):
    edit_json(base / "config.json", "rope_parameters", "rope_theta", "rope_scaling", **rope)
    config = transformers.AutoConfig.from_pretrained(base)
    theirs = config.rope_theta if OLD_TRANSFORMERS else config.rope_parameters["rope_theta"]
    said = cli("convert", "--model-dir", base).err
    ours = read_json(Path("trt_ckpt/config.json"))["rotary_base"]
    assert (f"transformers {transformers.__version__} reads" in said) is (ours != theirs)
