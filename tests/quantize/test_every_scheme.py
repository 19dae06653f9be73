"""Every scheme in every container. A new row in the tables of schemes.py joins these tests."""

import fnmatch
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.models import edited_tensors, lora, make_adapter, make_model
from support.quantized import make_quantizable, write_samples

import llmconv
from llmconv.calibrate.groups import find_linears
from llmconv.commands.convert import ConvertJob
from llmconv.convert.quantized import checkpoint_groups
from llmconv.convert.scheme_fit import quantized_linears
from llmconv.files.folders import local_folder
from llmconv.hf.families import FAMILIES
from llmconv.inputs.fine_tune import FineTune
from llmconv.options import ConvertOptions
from llmconv.schemes import CHECKPOINT_SCHEMES, FOLDER_SCHEMES, SCHEMES
from llmconv.validate.subjects.checkpoint import CheckpointSubject
from llmconv.validate.subjects.merged import MergedSubject
from llmconv.weights.torch_io import read_tensor

pytestmark = pytest.mark.usefixtures("short_answers")


@dataclass(frozen=True)
class Container:
    schemes: tuple[str, ...]
    write: Callable
    subject: type
    option: str  # by which validate takes it
    file: str
    module: str  # the one to damage, in layer 1
    model: str = "dense"


CONTAINERS = {
    "checkpoint": Container(
        CHECKPOINT_SCHEMES,
        llmconv.convert,
        CheckpointSubject,
        "checkpoint_dir",
        "rank0.safetensors",
        "transformer.layers.1.mlp.proj",
    ),
    "folder": Container(
        FOLDER_SCHEMES,
        llmconv.merge,
        MergedSubject,
        "merged_dir",
        "model.safetensors",
        "model.layers.1.mlp.down_proj",
    ),
}
CONTAINERS["folder for vllm"] = replace(
    CONTAINERS["folder"], schemes=("int4",), write=partial(llmconv.merge, runtime="vllm")
)
CONTAINERS["mixture"] = replace(
    CONTAINERS["folder"], module="model.layers.1.mlp.experts.1.down_proj", model="mixture"
)
CASES = [(kind, scheme) for kind, container in CONTAINERS.items() for scheme in container.schemes]
LARGEST_ERROR = {8: 0.04, 4: 0.25}  # of a matrix's norm, by the bits of a weight


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Two fine-tunes, and what each container holds of them in floats."""
    folder = tmp_path_factory.mktemp("schemes")
    sizes = {"num_key_value_heads": 4}  # so that K and V fill a block of 128
    dense = make_quantizable(folder / "base", **sizes)
    mixture = make_quantizable(folder / "experts", "qwen3_moe", moe_intermediate_size=128, **sizes)
    make_adapter(folder / "dense", dense, strength=0.04)
    make_adapter(folder / "mixture", mixture, lora(target_modules=["o_proj"]), strength=0.04)
    write_samples(folder / "samples")
    write_samples(folder / "prompts", [list(range(5, 85))])
    for kind, model in {(each.subject, each.model) for each in CONTAINERS.values()}:
        floats = llmconv.merge if kind is MergedSubject else llmconv.convert
        floats(adapter_dir=folder / model, output_dir=folder / f"{kind.__name__}-{model}")
    return folder


def test_every_scheme_has_a_container():
    assert {scheme for _, scheme in CASES} == set(SCHEMES)


@pytest.mark.slow_except("checkpoint-*", "folder-fp8", "folder-int4", "mixture-nvfp4")
@pytest.mark.parametrize(("kind", "name"), CASES)
def test_a_scheme_is_written_decoded_and_verified_but_not_with_a_fault(made, kind, name):
    container, scheme = CONTAINERS[kind], SCHEMES[name]
    tuned = {"adapter_dir": made / container.model}
    samples = {"calibration": made / "samples"} if scheme.is_calibrated else {}
    container.write(**tuned, **samples, quantize=name, output_dir="out")

    (decoded,) = container.subject(local_folder("out")).decoded
    stated = scheme.in_groups_of(decoded.scheme.group_size)
    assert (decoded.scheme.weights, decoded.scheme.inputs) == (stated.weights, stated.inputs)
    floats = load_file(made / f"{container.subject.__name__}-{container.model}" / container.file)
    matrices = {key for key, tensor in floats.items() if ".layers." in key and tensor.ndim == 2}
    routers = {key for key in matrices if kind == "mixture" and key.endswith(".mlp.gate.weight")}
    assert decoded.matrices == matrices - routers
    for key in decoded.matrices:
        error = (read_tensor(decoded, key) - floats[key]).norm() / floats[key].float().norm()
        assert 0 < error < LARGEST_ERROR[scheme.weights.bits], key

    def validate(**bounds):
        subject = {container.option: "out"}
        return llmconv.validate(**tuned, **subject, prompts=made / "prompts", **bounds)

    result = validate()
    assert (result.verdict, result.faithful) == ("verified", True)
    assert 0 < result.quantization.kl < scheme.kl_budget

    file = Path("out", container.file)
    right = file.read_bytes()
    parts = [key for key in load_file(file) if key.startswith(f"{container.module}.")]
    for key in (key for key in parts if not key.endswith(".weight_shape")):  # which is refused
        with edited_tensors(file) as tensors:
            # Kernels use the largest of the experts' input scales, so one alone does no harm.
            alike = key.replace("experts.1", "experts.*") if "input_scale" in key else key
            for name in fnmatch.filter(tensors, alike):
                damage(tensors[name], is_scale="scal" in key)
        result = validate(max_kl=100)
        assert (result.verdict, result.faithful) == ("mismatch", False), key
        assert result.first_divergence.layer == 1, key
        file.write_bytes(right)


def damage(tensor, is_scale):
    if is_scale:
        tensor.copy_(tensor.float() / 8)
    else:
        rows = tensor.view(torch.uint8)
        rows[[3, 4]] = rows[[4, 3]]


@pytest.mark.parametrize(
    "family", [name for name, f in FAMILIES.items() if not f.has_experts and name != "gpt2"]
)
def test_a_familys_rules_and_its_folder_give_the_same_groups(family):
    options = ConvertOptions(model_dir=make_quantizable(Path("base"), family), quantize="fp8")
    plan = ConvertJob(options).plan
    spec, rules = plan.spec, quantized_linears(plan.spec)

    def described(group, modules):
        """A checkpoint has one matrix where transformers may have three, so compare the sums."""
        outputs, inputs = zip(*group.shapes.values(), strict=True)
        assert any(module.endswith(f".{group.input_module}") for module in modules)
        return sorted(modules), sum(outputs), set(inputs)

    def modules_of(group, number):
        names = (module for name in group.shapes for module in rules[name].module_names(spec.sizes))
        return {f"{spec.layer_prefix}.{number}.{module}" for module in names}

    from_rules = [
        sorted(described(group, modules_of(group, number)) for group in groups)
        for number, groups in enumerate(checkpoint_groups(plan))
    ]
    from_folder = [
        sorted(described(group, group.shapes) for group in groups)
        for groups in find_linears(FineTune(options).merged).layers
    ]
    assert from_rules == from_folder
    assert [len(groups) for groups in from_rules] == [4, 4]


@pytest.mark.parametrize("family", ["olmo2", "smollm3"])
def test_a_model_without_an_engine_family_merges_to_fp8(made, family):
    assert family not in FAMILIES
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 2}
    base = make_model(Path("base").absolute(), family, std=0.07, **sizes)
    make_adapter(Path("lora"), base, strength=0.04)
    llmconv.merge(adapter_dir="lora", quantize="fp8", calibration=made / "samples")
    stored = load_file("merged-fp8/model.safetensors")
    dtypes = [tensor.dtype for name, tensor in stored.items() if name.endswith("_proj.weight")]
    assert dtypes == [torch.float8_e4m3fn] * 14
    subject = {"merged_dir": "merged-fp8", "prompts": made / "prompts"}
    result = llmconv.validate(adapter_dir="lora", **subject)
    assert (result.verdict, result.faithful) == ("verified", True)
    assert llmconv.validate(model_dir=base, max_kl=100, **subject).verdict == "mismatch"
