"""Seeded combinations of PEFT's options, targets and families: right, or refused with a cause."""

import random
from pathlib import Path

import peft
import pytest
import torch
from packaging.version import Version
from safetensors.torch import load_file
from support.models import (
    FAMILIES,
    MIXTURES,
    load,
    logits,
    lora,
    make_adapter,
    make_model,
)
from torch import nn
from transformers.pytorch_utils import Conv1D

import llmconv

# test_experts.py has the mixtures. OLMo stands for the families that convert does not know.
MODELS = {name: FAMILIES[name] for name in FAMILIES if name not in MIXTURES}
MODELS["olmo"] = FAMILIES["llama"]
# The only causes for which a drawn adapter may be refused.
CAUSES = ("position table", "has no bias in the base", "head with a bias")


def last_part(name):
    return name.rpartition(".")[2]


def draw_config(chance, model):
    def some(names, most=3):
        return chance.sample(sorted(set(names)), chance.randint(1, min(most, len(set(names)))))

    def sometimes(probability=0.3):
        return chance.random() < probability

    modules = dict(model.named_modules())
    linears = [name for name, m in modules.items() if isinstance(m, nn.Linear | Conv1D)]
    tables = [name for name, m in modules.items() if isinstance(m, nn.Embedding)]
    inner = [name for name in linears if "." in name]
    kind = chance.choice(["modules"] * 4 + ["parameters", "parameters", "adalora", "ia3"])
    paths = some(inner)
    if kind in ("modules", "parameters") and sometimes(0.5):
        paths += some({*linears, *tables} - {*inner}, 2)
    targets = [last_part(path) if sometimes(0.6) else path for path in paths]
    if kind == "ia3":
        return peft.IA3Config(target_modules=targets, feedforward_modules=targets[1:])

    def patterns(values):
        spellings = [str, last_part, "^{}".format, "{}.weight".format, "{}.*".format]
        spellings.append(lambda path: f"{last_part(path)}.weight")
        drawn = {chance.choice(spellings)(path): chance.choice(values) for path in paths * 2}
        return dict(sorted(drawn.items()))  # as PEFT 0.18 saves them

    settings = {"lora_alpha": chance.choice([1, 6, 16]), "use_rslora": sometimes()}
    if sometimes(0.6):
        settings["alpha_pattern"] = patterns([2, 20])
    if kind == "adalora":
        return peft.AdaLoraConfig(target_modules=targets, init_r=5, total_step=9, **settings)
    if sometimes():
        settings["rank_pattern"] = patterns([1, 7])
    if sometimes():
        others = [name for name, m in modules.items() if "Norm" in type(m).__name__]
        others += [name for name in (linears[-1], tables[0]) if name not in paths]
        settings["modules_to_save"] = some([last_part(name) for name in others], 2)
    if kind == "parameters":
        weights = [f"{name}.weight" for name in targets]
        return lora(target_modules=[], target_parameters=weights, **settings)
    if sometimes():
        settings["use_dora"] = True
    elif sometimes(0.2) and not {*paths} & {*tables}:
        settings["lora_bias"] = True
    if sometimes(0.2):
        settings["bias"] = "all"
    is_free = tables[0] not in paths and "modules_to_save" not in settings
    if is_free and linears[-1] not in paths and sometimes():
        settings["trainable_token_indices"] = [40, 5, 17]
    return lora(target_modules=targets, **settings)


def assert_merges_like(live):
    merged = llmconv.merge(adapter_dir="lora", dtype="float32").output_dir
    assert (logits(load(merged)) - logits(live)).abs().max() < 1e-4


@pytest.mark.slow_except(*map(str, range(12)))
@pytest.mark.parametrize("seed", range(46))
def test_a_drawn_adapter_computes_what_live_peft_does(seed):
    chance, family = random.Random(seed), list(MODELS)[seed % len(MODELS)]
    tied = chance.random() < 0.5
    base = make_model(Path("base"), family, tie_word_embeddings=tied, **MODELS[family])
    config = draw_config(chance, load(base))
    resized = 140 if chance.random() < 0.2 else None
    live = make_adapter(Path("lora"), base, config, resized, strength=0.05)
    try:
        llmconv.merge(adapter_dir="lora", dry_run=True)
    except llmconv.InputError as error:
        saved = load_file("lora/adapter_model.safetensors")
        # PEFT can leave a resized matrix out of the file, and then its new rows are lost.
        one_end = sum(t.shape == (140, 64) for t in saved.values()) == 1
        causes = (*CAUSES, "resizes only one") if one_end and not tied else CAUSES
        if Version(peft.__version__) < Version("0.22"):  # it loses the patterns' order
            causes = (*causes, "does not say which alpha")
        if not any(cause in str(error) for cause in causes):
            raise
    else:
        assert_merges_like(live)


def parameters(target, **settings):
    return lora(target_modules=[], target_parameters=[target], **settings)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", parameters("q_proj.weight", alpha_pattern={"q_proj": 30})),
        ("llama", parameters("q_proj.weight", alpha_pattern={"q_proj.weight": 30})),
        ("gpt2", parameters("attn.c_proj.weight")),  # square, so its shape hides a transposition
        ("gpt2", parameters("c_fc.weight", rank_pattern={"c_fc.weight": 2})),
        (
            "llama",
            peft.AdaLoraConfig(
                target_modules=["q_proj"], alpha_pattern={"q_proj": 30}, total_step=9
            ),
        ),
    ],
)
def test_forms_whose_scale_or_orientation_is_not_the_usual(family, config):
    assert_merges_like(make_adapter(Path("lora"), make_model(Path("base"), family), config))


def test_lora_on_opts_position_table_is_refused_and_the_fix_works(refused):
    base = make_model(Path("base"), "opt")
    make_adapter(Path("lora"), base, lora(target_modules=["embed_positions", "fc1"]))
    assert "modules_to_save" in refused("merge", "--adapter-dir", "lora")
    config = lora(target_modules=["fc1"], modules_to_save=["embed_positions"])
    assert_merges_like(make_adapter(Path("lora"), base, config))


def test_trainable_tokens_in_a_head_with_a_bias(refused):
    base = make_model(Path("base"), "gptj", tie_word_embeddings=True)
    live = make_adapter(Path("lora"), base, lora(trainable_token_indices=[40, 5]))
    if peft.__version__.startswith("0.18"):
        assert "left that bias out" in refused("merge", "--adapter-dir", "lora")
    else:
        assert_merges_like(live)


def test_a_pattern_for_each_module():
    base = make_model(Path("base"), num_hidden_layers=12, dtype=torch.float32)
    names = [name for name, _ in load(base).named_modules() if name.endswith("_proj")]
    ranks = {name: 1 + index % 5 for index, name in enumerate(names)}
    alphas = {name.replace(".", r"\."): 1 + index % 3 for index, name in enumerate(names)}
    config = lora(rank_pattern=ranks, alpha_pattern=alphas)
    assert_merges_like(make_adapter(Path("lora"), base, config, strength=0.02))
