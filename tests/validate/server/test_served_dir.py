"""validate --url --served-dir: a quantized server's bounds come from the weights that it serves."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.mock_server import next_logits, serving
from support.models import edited_tensors, load, make_model
from support.server_world import failed, make_world, noisy

import llmconv
from llmconv.validate.golden.passages import PASSAGES
from llmconv.validate.judge import cost


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return make_world(tmp_path_factory.mktemp("server"))


def quantized(world, command, name, adapter="lora"):
    (calibration := world.folder / "calibration.txt").write_text("\n".join(PASSAGES))
    return command(
        model_dir=world.folder / "base",
        adapter_dir=adapter and world.folder / adapter,
        quantize="fp8",
        calibration=calibration,
        output_dir=world.folder / name,
    ).output_dir


def in_fp8(world, folder):
    """The folder's model in transformers, with the weights and inputs of FP8 linear layers."""
    model, stored = load(world.folder / "base").float(), load_file(folder / "model.safetensors")
    for name, module in model.named_modules():
        if (scale := stored.get(f"{name}.input_scale")) is not None:
            module.weight.data = stored[f"{name}.weight"].float() * stored[f"{name}.weight_scale"]

            def rounded(_, inputs, scale=scale):
                return (inputs[0] / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

            module.register_forward_pre_hook(rounded)
    return next_logits(model)


@pytest.fixture(scope="module")
def folder(world):
    return quantized(world, llmconv.merge, "fp8")


@pytest.fixture(scope="module")
def bare(world):
    return quantized(world, llmconv.merge, "bare", adapter=None)


@pytest.fixture(scope="module")
def served(world, folder):
    return in_fp8(world, folder)


def bound(result, name):
    return next(check.bound for check in result.checks if check.name == name)


def test_a_failure_names_the_flag_and_the_servers_folder_is_not_opened(world, folder, served):
    result = world.check(logits=served, card={"root": str(folder)})
    assert "kl" in failed(result)
    assert f"--served-dir (the server names it '{folder}')" in result.fixes[-1]
    assert "--served-dir" not in " ".join(world.check(logits=world.base, context=48).fixes)


@pytest.mark.parametrize("flavour", ["vllm", "trtllm 1.2.1"])
def test_a_quantized_server_is_verified_by_its_folder(world, folder, served, flavour):
    result = world.check(flavour, logits=served, options={"served_dir": folder})
    assert result.verified, (result.causes, result.checks)
    assert result.summary.startswith("quantized server verified")
    assert f"the bounds from {folder}; a model within a KL of" in result.summary
    assert (result.overridden, result.faithful, result.subject_dir) == ((), True, Path())
    assert bound(result, "kl") < 3 * result.quantization.kl


def test_more_noise_than_the_folder_explains(world, folder, served):
    result = world.check(logits=noisy(served, 0.4), context=48, options={"served_dir": folder})
    assert "kl" in failed(result)
    assert "--served-dir" not in " ".join(result.fixes)


def test_the_quantized_base_does_not_pass_with_either_folder(world, folder, bare):
    plain = world.check(logits=in_fp8(world, bare), context=48)
    for named in (folder, bare):
        result = world.check(logits=in_fp8(world, bare), context=48, options={"served_dir": named})
        assert {"kl", "adapter_missing_in_logits"} <= failed(result)
    assert "checkpoint_faults" in failed(result)
    assert bound(result, "kl") == bound(plain, "kl")


def test_a_damaged_folder_widens_nothing_and_verifies_nothing(world, folder):
    damaged = shutil.copytree(folder, Path("damaged"))
    with edited_tensors(damaged / "model.safetensors") as tensors:
        tensors["model.layers.0.mlp.down_proj.weight_scale"] *= 1.5
    options = {"served_dir": damaged}
    result = world.check(logits=in_fp8(world, damaged), context=48, options=options)
    assert {"checkpoint_faults", "kl"} <= failed(result)
    assert result.causes[0].startswith("In damaged: ")
    right_server = world.check(options=options)
    assert right_server.summary == "mismatch: damaged is not faithful to the reference"


def test_the_folders_cost_must_be_within_the_budget(world, folder, monkeypatch):
    monkeypatch.setattr(cost, "default_budget", lambda scheme: 1e-5)
    result = world.check(options={"served_dir": folder})
    assert failed(result) == {"quantization_kl"}


def test_a_folder_of_floats_changes_no_bound(world, served):
    result = world.check(logits=served, context=48, options={"served_dir": world.folder / "base"})
    assert "kl" in failed(result)
    assert any("no quantized weights to simulate" in note for note in result.notes)


def test_an_engine_is_simulated_by_its_checkpoint(world, doubles):
    make_model(base := Path("base"), hidden_size=128, intermediate_size=128)
    Path("p.jsonl").write_text(str([*range(3, 40)]))
    golden = llmconv.golden(model_dir=base, prompts="p.jsonl", output="g").output
    checkpoint = llmconv.convert(model_dir=base, quantize="int8").output_dir
    engine = llmconv.build(checkpoint_dir=checkpoint).output_dir
    server = {"golden": golden, "logits": next_logits(load(base)), "stop_ids": (2,)}
    results = [world.check(**server, options={"served_dir": d}) for d in (checkpoint, engine)]
    assert [result.verdict for result in results] == ["verified", "verified"]
    assert results[0].checks == results[1].checks
    shutil.rmtree(checkpoint)
    with pytest.raises(llmconv.InputError, match="its checkpoint cannot be simulated"):
        world.check(**server, options={"served_dir": engine})


def test_a_quantized_checkpoint_with_an_adapter_at_run_time(world):
    checkpoint = quantized(world, llmconv.convert, "bare checkpoint", adapter=None)
    inputs = {"model_dir": world.folder / "base", "adapter_dir": world.folder / "lora"}
    lora = llmconv.export_lora(adapter_dir=inputs["adapter_dir"], checkpoint_dir=checkpoint)
    path = lora.adapters[0].lora_request["lora_path"]
    mock = world.mock("trtllm", logits=world.base, loras={path: noisy(world.tuned, 0.05)})
    with serving(mock) as url:
        options = {"prompts": world.folder / "prompts.jsonl", "served_dir": checkpoint}
        result = llmconv.validate(**inputs, **options, url=url, lora_dir=path)
    assert result.summary.startswith(f"quantized server with the adapter in {path} verified")


def test_what_cannot_give_bounds(world, bare):
    with pytest.raises(llmconv.InputError, match="is an adapter"):
        world.check(options={"served_dir": world.folder / "lora"})
    with pytest.raises(llmconv.InputError, match="with an adapter at run time"):
        world.check(card={"parent": "base"}, options={"served_dir": bare})
