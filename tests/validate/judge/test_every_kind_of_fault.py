"""Seeded faults of every kind, in every scheme and container, live and against a golden file.

Each subject is judged as llmconv wrote it, and without its manifest, as another tool's.
"""

import random
import re
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import torch
from support.bpe import make_bpe_tokenizer
from support.models import edit_json, edited_tensors, lora, make_faint_adapter, read_json
from support.quantized import make_quantizable, write_samples

import llmconv
from llmconv.schemes import CHECKPOINT_SCHEMES, FOLDER_SCHEMES, SCHEMES

pytestmark = pytest.mark.usefixtures("short_answers")

OUTPUTS = [
    *(("checkpoint", name) for name in (None, *CHECKPOINT_SCHEMES)),
    *(("merged", name) for name in (None, *FOLDER_SCHEMES)),
    *(("mixture", name) for name in ("fp8", "fp8-block", "int4", "nvfp4")),
]
STRENGTHS = {"first": 3e-2, "second": 2e-3}


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    @cache
    def make(is_mixture):
        folder = tmp_path_factory.mktemp("every-kind")
        sizes = {"vocab_size": 272, "num_key_value_heads": 4}  # K and V fill a block of 128
        sizes |= {"family": "qwen3_moe", "moe_intermediate_size": 128} if is_mixture else {}
        make_bpe_tokenizer(make_quantizable(folder / "base", **sizes))
        config = lora(r=8, target_modules=["q_proj", "v_proj", "o_proj"]) if is_mixture else None
        for seed, (name, ratio) in enumerate(STRENGTHS.items()):
            make_faint_adapter(folder / name, folder / "base", ratio, config, seed=seed)
        write_samples(folder / "samples")
        write_samples(folder / "prompts", [list(range(3, 99))])
        llmconv.golden(**live_reference(folder), output=folder / "golden")
        return folder

    return make


def live_reference(made):
    return {"adapter_dir": [made / name for name in STRENGTHS], "prompts": made / "prompts"}


@dataclass(frozen=True)
class Output:
    made: Path
    kind: str
    scheme: str | None

    def write(self, adapters=tuple(STRENGTHS), model="base"):
        """Puts a copy at `out`. Each is made only once."""
        kept = self.made / "-".join([self.kind, str(self.scheme), model, *adapters])
        options = {"model_dir": self.made / model, "adapter_dir": [self.made / a for a in adapters]}
        if self.scheme and SCHEMES[self.scheme].is_calibrated:
            options["calibration"] = self.made / "samples"
        if self.kind == "merged" and not (adapters or self.scheme):
            kept = self.made / model
        if not kept.exists():
            write = llmconv.merge if self.kind == "merged" else llmconv.convert
            write(**options, output_dir=kept, quantize=self.scheme)
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree(kept, "out")

    def served(self, name):
        return Path("out", name) if self.kind == "merged" else Path("out/tokenizer", name)

    @property
    def weights(self):
        return Path("out/model.safetensors" if self.kind == "merged" else "out/rank0.safetensors")

    def validate(self, reference):
        given = (
            live_reference(self.made) if reference == "live" else {"golden": self.made / "golden"}
        )
        budget = {"max_kl": 100} if self.scheme else {}
        return llmconv.validate(**given, **{f"{self.kind}_dir": "out"}, **budget)


@pytest.fixture(params=OUTPUTS, ids=lambda pair: "-".join(map(str, pair)))
def output(request, make, monkeypatch):
    kind, scheme = request.param
    made = make(kind == "mixture")
    monkeypatch.setenv("XDG_CACHE_HOME", str(made / "cache"))  # one recording serves all
    return Output(made, "merged" if kind == "mixture" else kind, scheme)


def a_matrix(tensors, chance):
    """Of a mixture, an expert's."""
    names = [n for n, t in tensors.items() if ".layers." in n and t.ndim == 2 and len(t) > 4]
    names = [name for name in names if name.endswith((".weight", ".weight_packed"))]
    return chance.choice(sorted([name for name in names if ".experts." in name] or names))


def columns_of(tensors, name):
    is_coded = tensors[name].element_size() == 1 or tensors[name].dtype == torch.int32
    return tensors[name].view(torch.uint8) if is_coded else tensors[name]


# Each fault returns the relative size of its change to the weights, if that is what it changes.


def bare_base(output, chance):
    output.write(adapters=())
    return STRENGTHS["first"]


def second_adapter_left_out(output, chance):
    output.write(adapters=("first",))
    return STRENGTHS["second"]


def another_activation(output, chance):
    edit_json(Path("out/config.json"), hidden_act="gelu" if output.kind == "merged" else "gelu_new")


def scaled_logits(output, chance):
    factor = chance.uniform(1.05, 1.3)
    if output.kind == "checkpoint":
        edit_json(Path("out/config.json"), output_multiplier_scale=factor)
    else:
        with edited_tensors(output.weights) as tensors:
            tensors["lm_head.weight"] *= factor


def zeroed_column(output, chance):
    with edited_tensors(output.weights) as tensors:
        values = columns_of(tensors, a_matrix(tensors, chance))
        values[:, chance.randrange(values.shape[1])] = 0
    return values.shape[1] ** -0.5


def swapped_columns(output, chance):
    with edited_tensors(output.weights) as tensors:
        values = columns_of(tensors, a_matrix(tensors, chance))
        # Within one group, whose scale then still fits.
        pair = chance.sample(range(8 if output.scheme == "nvfp4" else 64), 2)
        values[:, pair] = values[:, pair[::-1]]
    return 2 * values.shape[1] ** -0.5


def scales_two_percent_off(output, chance):
    factor = chance.choice([0.98, 1.02])
    with edited_tensors(output.weights) as tensors:
        scales = [name for name in tensors if re.search(r"weights?_scal", name)]
        scales = [name for name in scales if name.endswith("_2")] or scales  # NVFP4's own are FP8
        for name in scales or [a_matrix(tensors, chance)]:
            tensors[name] *= factor
    return 0.02


def zero_points_a_quarter_step_off(output, chance):
    if not (output.kind == "checkpoint" and output.scheme and SCHEMES[output.scheme].group_sizes):
        pytest.skip("it has no zero points")
    with edited_tensors(output.weights) as tensors:
        for name in [name for name in tensors if name.endswith("weights_scaling_factor")]:
            tensors[name.replace("weights_scaling_factor", "zero")] = (
                tensors[name].T / 4
            ).bfloat16()
    config = Path("out/config.json")
    edit_json(config, quantization=read_json(config)["quantization"] | {"has_zero_point": True})


def a_part_of_the_tokenizer(output, chance):
    path = output.served("tokenizer.json")
    whole = read_json(path)
    rare = {"type": "Replace", "pattern": {"String": "zebra"}, "content": "horse"}
    split = {"type": "Split", "pattern": {"String": "qq"}, "behavior": "Isolated", "invert": False}
    changes = {
        "model": whole["model"] | {"merges": whole["model"]["merges"][:-1]},
        "normalizer": {"type": "Sequence", "normalizers": [whole["normalizer"], rare]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, whole["pre_tokenizer"]]},
        "post_processor": None,
        "decoder": {"type": "Sequence", "decoders": [whole["decoder"], rare]},
    }
    part = chance.choice(sorted(changes))
    edit_json(path, **{part: changes[part]})


def a_generation_setting(output, chance):
    settings = {"repetition_penalty": 1.3, "suppress_tokens": [2], "min_new_tokens": 40}
    settings |= {"stop_strings": ["."], "no_repeat_ngram_size": 2, "max_new_tokens": 3}
    name = chance.choice(sorted(settings))
    edit_json(output.served("generation_config.json"), **{name: settings[name]})


def one_spelling_of_rope(output, chance):
    path = output.served("config.json")
    newer = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}, "rope_theta": 1e4}
    if chance.random() < 0.5:
        edit_json(path, **newer | {"rope_theta": 5e5})
    else:
        edit_json(path, **newer | {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}})


def foreign_code(output, chance):
    edit_json(
        output.served("config.json"), auto_map={"AutoModelForCausalLM": "own.LlamaForCausalLM"}
    )


def two_quantization_headers(output, chance):
    if not Path("out/hf_quant_config.json").exists():
        pytest.skip("it has one header")
    stated = read_json(path := Path("out/config.json"))["quantization_config"]
    ignored = [*stated["ignore"], "model.layers.0.self_attn.o_proj"]
    wrong = [{"quant_method": "gptq", "bits": 4}, stated | {"ignore": ignored}]
    edit_json(path, quantization_config=chance.choice(wrong))


FAULTS = [
    bare_base, second_adapter_left_out, another_activation, scaled_logits, zeroed_column,
    swapped_columns, scales_two_percent_off, zero_points_a_quarter_step_off,
    a_part_of_the_tokenizer, a_generation_setting, one_spelling_of_rope, foreign_code,
    two_quantization_headers,
]  # fmt: skip


def blind_spot(result):
    """The size of change that a verdict admits it could miss."""
    stated = re.search(r"differ by less than (\d+)%", result.summary)
    return int(stated[1]) / 100 if stated else 0


@pytest.mark.slow_except("checkpoint-int4-*")
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_no_fault_verifies(output, fault):
    output.write()
    size = fault(output, random.Random(f"{output.kind} {output.scheme} {fault.__name__}"))
    for reference in ("live", "golden"):
        assert output.validate(reference).verdict == "mismatch", reference
    Path("out/llmconv.json").unlink(missing_ok=True)
    assert not output.validate("live").verified
    result = output.validate("golden")
    assert not result.verified or (size and size < blind_spot(result)), result.summary


@pytest.mark.slow_except("checkpoint-int4")
def test_no_false_alarm(output):
    output.write()
    for reference in ("live", "golden"):
        result = output.validate(reference)
        assert (result.verdict, result.limits) == ("verified", ()), result.causes
    Path("out/llmconv.json").unlink()
    for reference in ("live", "golden"):
        result = output.validate(reference)
        assert result.verdict != "mismatch", result.causes
        if output.scheme and SCHEMES[output.scheme].stores_codes:
            assert "differ by less than" in result.limits[0]
        else:
            assert result.verified, result.causes


@pytest.mark.slow_except("checkpoint-int4")
def test_the_same_model_in_another_folder_verifies(output):
    made = output.made
    if not (made / "tuned").exists():
        adapters = [made / name for name in STRENGTHS]
        llmconv.merge(adapter_dir=adapters, output_dir=made / "tuned")
    output.write(adapters=(), model="tuned")
    for reference in ("live", "golden"):
        result = output.validate(reference)
        assert result.verified, result.causes
    subject = {f"{output.kind}_dir": "out", "max_kl": 100 if output.scheme else None}
    subject["prompts"] = made / "prompts"
    if output.scheme and SCHEMES[output.scheme].stores_codes:
        output.write()  # from the unrounded merge, of which `tuned` is the rounding
        assert llmconv.validate(model_dir=made / "tuned", **subject).verified
    output.write(adapters=("first",))
    assert llmconv.validate(model_dir=made / "tuned", **subject).verdict == "mismatch"
