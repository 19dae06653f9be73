"""Random faults in any tensor, rank or config key: none may verify, and no right subject may fail.

Each seed gives half of the families an adapter. LLMCONV_MUTATION_SEEDS=10 runs ten times as many.
"""

import os
import random
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from support.models import (
    FAMILIES,
    MIXTURES,
    edit_json,
    edited_tensors,
    make_adapter,
    make_model,
    read_json,
)

import llmconv

SEEDS = range(int(os.environ.get("LLMCONV_MUTATION_SEEDS", 1)))
TENSOR_FAULTS, CONFIG_FAULTS = 5, 2


def damage(tensor, chance):
    """Changes a tensor in place, by more than rounding."""
    matrix = tensor.view(-1, tensor.shape[-1] if tensor.ndim > 1 else 1)
    row, other_row = (chance.randrange(len(matrix)) for _ in range(2))
    column, other_column = (chance.randrange(matrix.shape[1]) for _ in range(2))
    step = 2**-7 * float(matrix.abs().max())  # at least bfloat16's spacing, in this tensor
    faults = {
        "nan": lambda: matrix[row, column].fill_(chance.choice([torch.nan, torch.inf])),
        "moved": lambda: matrix[row, column].add_(chance.choice([-1, 1]) * (0.02 + 6 * step)),
        "row zeroed": lambda: matrix[row].zero_(),
        "row negated": lambda: matrix[row].neg_(),
        "row overwritten": lambda: matrix[row].copy_(matrix[other_row].clone()),
        "column overwritten": lambda: matrix[:, column].copy_(matrix[:, other_column].clone()),
        "scaled": lambda: matrix.mul_(chance.choice([0.98, 1.02, 2])),
        "rolled": lambda: matrix.copy_(matrix.roll(1, 0)),
    }
    before = tensor.clone()
    while True:
        faults[name := chance.choice(list(faults))]()
        if name == "scaled" and before.any():
            return name
        if not (tensor.float() - before.float()).abs().max() <= 4 * step:
            return name
        tensor.copy_(before)  # zeros, or two values that were nearly equal


def wrong_value(key, value, chance):
    if isinstance(value, bool):
        return not value
    if key == "hidden_act":
        return "squared-relu"
    if key == "position_embedding_type":
        return "rope_gptj" if value == "alibi" else "alibi"
    if key == "moe":
        mode = 1 - value["normalization_mode"]
        return value | chance.choice([{"top_k": 1}, {"top_k": 3}, {"normalization_mode": mode}])
    if key == "llmconv_attention_windows":
        return chance.choice([None, [9]])
    return value // 2 if isinstance(value, int) else value * chance.choice([0.5, 1.25, 2])


def deciding_keys(config):
    """Every key, but for those that this TensorRT-LLM class does not compute with."""
    inert = {"architecture", "dtype", "logits_dtype", "mapping", "quantization", "seq_length"}
    inert |= {"qwen_type", "embedding_sharding_dim", "use_parallel_embedding", "head_size"}
    inert |= {"new_decoder_architecture", "num_ln_in_parallel_attn"}  # the same block without them
    name = config["architecture"].removesuffix("ForCausalLM")
    if name in ("GPTJ", "GPTNeoX", "OPT"):
        inert |= {"num_key_value_heads", "intermediate_size", "norm_epsilon"}
    if name == "Gemma3":  # the run-time windows count, and the newer spelling of the pattern
        inert |= {"sliding_window", "sliding_window_pattern"}
    if name in ("Cohere", "Qwen2Moe", "Qwen3Moe"):
        inert |= {"mlp_bias", "intermediate_size"}
    if name in ("Phi", "Bloom"):
        inert |= {"norm_epsilon", "num_key_value_heads"}
    if name == "Qwen3Moe":
        inert.add("moe_shared_expert_intermediate_size")
    if name == "GPT":
        inert.add("do_layer_norm_before")
    return sorted(key for key, value in config.items() if key not in inert and value is not None)


@contextmanager
def restored(path):
    before = path.read_bytes()
    yield
    path.write_bytes(before)


@pytest.mark.slow_except("granitemoe-*", "gpt2-*", "mistral-*", "phi3-*")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_no_fault_is_missed_and_no_right_subject_fails(tmp_path, family, seed):
    tuned = (list(FAMILIES).index(family) + seed) % 2 == 0
    chance, counts = random.Random(f"{family} {tuned} {seed}"), Counter()
    stored = chance.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32])
    inputs = {"model_dir": make_model(tmp_path / "base", family, stored, seed)}
    if tuned:
        make_adapter(tmp_path / "lora", tmp_path / "base", strength=chance.choice([0.01, 0.05]))
        inputs["adapter_dir"] = "lora"
    llmconv.golden(**inputs, output="golden")
    dtypes, facts = ["bfloat16", "float16", "float32"], llmconv.inspect("base").facts
    merged = llmconv.merge(**inputs, dtype=chance.choice(dtypes)).output_dir if tuned else None
    checkpoint = llmconv.convert(
        **chance.choice([inputs, {"model_dir": merged or "base"}]),
        dtype=chance.choice(dtypes),
        tp_size=(tp_size := chance.choice(facts["tp_sizes"])),
        moe_ep_size=chance.choice([1, tp_size]) if family in MIXTURES else None,
        pp_size=chance.randint(1, facts["max_pp_size"]),
        use_parallel_embedding=chance.random() < 0.5,
        embedding_sharding_dim=chance.randint(0, family != "cohere"),
    ).output_dir

    def validate(folder, **options):
        reference = options or chance.choice([inputs, {"golden": "golden"}])
        subject = "checkpoint_dir" if folder is checkpoint else "merged_dir"
        return llmconv.validate(**reference, **{subject: folder})

    subjects = [checkpoint, merged] if merged else [checkpoint]
    for folder in subjects:
        result = validate(folder, golden="golden")
        assert result.verified, (folder, result.causes, [c for c in result.checks if not c.passed])
        counts["right"] += 1
    for _ in range(TENSOR_FAULTS):
        folder = chance.choice([checkpoint, *subjects])
        file = chance.choice(sorted(folder.glob("*.safetensors")))
        with restored(file):
            with edited_tensors(file) as tensors:
                kind = damage(tensors[name := chance.choice(sorted(tensors))], chance)
            result = validate(folder)
        ranks = () if folder is merged else (int(file.stem.removeprefix("rank")),)
        named = [(fault.tensor, fault.ranks) for fault in result.weight_faults]
        assert result.verdict == "mismatch", (file, name, kind)
        if tensors[name].ndim == 3:  # a stack's fault names the expert, or all who share it
            assert any(name == found or ".experts." in found for found, _ in named), name
        else:
            assert (name, ranks) in named, (file, name, kind, result.causes)
        counts["tensor"] += 1
    config = read_json(checkpoint / "config.json")
    for key in chance.sample(deciding_keys(config), CONFIG_FAULTS):
        with restored(checkpoint / "config.json"):
            edit_json(checkpoint / "config.json", **{key: wrong_value(key, config[key], chance)})
            try:
                assert validate(checkpoint).verdict == "mismatch", key
                counts["config mismatch"] += 1
            except llmconv.InputError:  # the tensors no longer fit the config
                counts["config refused"] += 1
    if log := os.environ.get("LLMCONV_MUTATION_LOG"):
        with Path(log).open("a") as file:
            print(*counts.elements(), sep="\n", file=file)
