"""Faults in another tool's folder, whether it was rounded to the nearest or by unbounded GPTQ."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from support.compressed import group, make_compressed, write_recipe
from support.models import IDS, edit_json, edited_tensors, make_faint_adapter
from support.quantized import make_quantizable, write_samples

import llmconv

pytestmark = pytest.mark.usefixtures("short_answers")

GPTQ = {"actorder": "static"}
FORMS = {
    "fp8-block": group("FP8_BLOCK"),
    "w8a8": group("W8A8"),
    "w4a16-asym": group("W4A16_ASYM"),
    "nvfp4": group("NVFP4"),
    "gptq-w8a8": group("W8A8", **GPTQ),
    "gptq-w4a16-asym": group("W4A16_ASYM", **GPTQ),
    "gptq-nvfp4": group("NVFP4", **GPTQ),
}
UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("folder-faults")
    make_quantizable(folder / "base")
    prompts = write_samples(folder / "prompts", IDS.tolist())
    llmconv.golden(model_dir=folder / "base", prompts=prompts, output=folder / "golden")
    return folder


@pytest.fixture(params=FORMS)
def form(request, made, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(made / "cache"))  # one recording serves all
    if not (kept := made / request.param).exists():
        make_compressed(kept, made / "base", FORMS[request.param])
    shutil.copytree(kept, "out")
    return request.param


def validate(made, reference):
    live = {"model_dir": made / "base", "prompts": made / "prompts"}
    given = live if reference == "live" else {"golden": made / "golden"}
    return llmconv.validate(**given, merged_dir="out", max_kl=100)


def codes(tensors):
    return tensors.get(f"{UP}.weight_packed", tensors.get(f"{UP}.weight")).view(torch.uint8)


# Each fault returns the relative size of its change to the weights.


def swapped_rows(tensors):
    codes(tensors)[[3, 4]] = codes(tensors)[[4, 3]]
    return 2 / 256**0.5


def swapped_columns(tensors):
    codes(tensors)[:, [3, 4]] = codes(tensors)[:, [4, 3]]
    return 0  # a sketch may weigh the two alike


def columns_in_reverse(tensors):
    codes(tensors)[:, :8] = codes(tensors)[:, :8].flip(1)
    return 4 / codes(tensors).shape[1] ** 0.5


def zeroed_column(tensors):
    codes(tensors)[:, 5] = 0
    return 3 / codes(tensors).shape[1] ** 0.5


def scales_two_percent_off(tensors):
    is_nvfp4 = f"{UP}.weight_global_scale" in tensors
    for name in tensors:
        if name.endswith("weight_global_scale" if is_nvfp4 else "weight_scale"):
            tensors[name] *= 0.98 if is_nvfp4 else 1.02
    return 0.02


def one_groups_zero_point(tensors):
    if f"{UP}.weight_zero_point" not in tensors:
        pytest.skip("it has no zero points")
    tensors[f"{UP}.weight_zero_point"][0, 0] ^= 2
    return 0.05


FAULTS = [
    swapped_rows, swapped_columns, columns_in_reverse, zeroed_column, scales_two_percent_off,
    one_groups_zero_point,
]  # fmt: skip


def blind_spot(result):
    return int(re.search(r"differ by less than (\d+)%", result.summary)[1]) / 100


@pytest.mark.slow_except("gptq-w4a16-asym")
def test_no_false_alarm(made, form):
    for reference in ("live", "golden"):
        result = validate(made, reference)
        assert result.verified, result.causes
    edit_json(Path("out/config.json"), hidden_act="gelu")
    assert [validate(made, each).verdict for each in ("live", "golden")] == ["mismatch"] * 2


@pytest.mark.slow_except("gptq-w4a16-asym-*")
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_no_fault_verifies(made, form, fault):
    with edited_tensors(Path("out/model.safetensors")) as tensors:
        size = fault(tensors)
    assert validate(made, "live").verdict == "mismatch"
    result = validate(made, "golden")
    assert not result.verified or size < blind_spot(result), result.summary


@pytest.mark.slow_except("gptq-w8a8")
def test_another_fine_tune_passes_only_within_the_stated_blind_spot(made, form):
    stated = {reference: blind_spot(validate(made, reference)) for reference in ("live", "golden")}
    for reference, size in stated.items():
        make_faint_adapter(Path("lora"), made / "base", 1.5 * size).save_pretrained("tuned")
        shutil.rmtree("out")
        make_compressed(Path("out"), Path("tuned"), FORMS[form])
        result = validate(made, reference)
        assert not result.verified or 1.5 * size < blind_spot(result), reference
        assert reference == "golden" or not result.verified


def test_only_a_folder_that_names_gptq_gets_its_limits(made):
    make_compressed(Path("out"), made / "base", FORMS["gptq-w8a8"])
    config = Path("out/config.json")
    config.write_text(config.read_text().replace('"static"', "null"))
    write_recipe(Path("out"), "Quantization")
    assert validate(made, "live").verdict == "mismatch"
    write_recipe(Path("out"), "GPTQ")
    assert validate(made, "live").verified
