"""What trainers leave in a folder is applied, refused or reported; and each printed fix works."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.models import (
    contents,
    edit_json,
    edited_tensors,
    load,
    logits,
    lora,
    make_adapter,
    make_model,
    make_tokenizer,
    read_json,
)

import llmconv

ADAPTER = "adapter_model.safetensors"
MERGE = ["merge", "--model-dir", "base", "--adapter-dir", "lora"]
GEMMA = {"family": "gemma2"}
UNKNOWN = {"family": "olmo2", "intermediate_size": 96, "num_key_value_heads": 2}
LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}


def assert_is(live, model_dir="base", adapter_dir="lora"):
    merged = llmconv.merge(model_dir=model_dir, adapter_dir=adapter_dir, dtype="fp32", force=True)
    assert (logits(load(merged.output_dir)) - logits(live)).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("model", "changed", "named"),
    [
        ({}, {"rope_theta": 1e6}, "rope_theta"),
        ({}, LINEAR, "rope_scaling"),
        ({}, {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_scaling"),
        ({}, {"rms_norm_eps": 0.1}, "rms_norm_eps"),
        ({"family": "mistral"}, {"sliding_window": None}, "sliding_window"),
        (GEMMA, {"final_logit_softcapping": 2.0}, "final_logit_softcapping"),
        (UNKNOWN, {"rope_scaling": {"type": "linear", "factor": 4.0}}, "rope_scaling"),
    ],
)
def test_a_config_that_training_changed(refused, model, changed, named):
    make_model(Path("base"), **model)
    live = make_adapter(Path("lora"), make_model(Path("used"), **model | changed))
    shutil.copy("used/config.json", "lora")
    assert named in refused(*MERGE)
    assert named in refused("golden", *MERGE[1:], "--output", "g")

    shutil.copytree("base", "copy")
    shutil.copy("lora/config.json", "copy")
    assert_is(live, "copy")
    Path("lora/config.json").unlink()
    llmconv.merge(model_dir="base", adapter_dir="lora", force=True)


@pytest.mark.parametrize("model", [{}, {"family": "falcon"}, {"family": "gpt2"}, UNKNOWN])
def test_a_config_that_was_only_saved_again_is_harmless(cli, model):
    make_adapter(Path("lora"), make_model(Path("base"), **model))
    transformers.AutoConfig.from_pretrained("base").save_pretrained("lora")
    noise = {"use_cache": False, "dtype": "float32", "pad_token_id": 5, "attention_dropout": 0.1}
    noise |= {"quantization_config": {"load_in_4bit": True}, "unsloth_version": "2025.1"}
    edit_json(Path("lora/config.json"), **noise)
    sparse = ("attention_bias", "mlp_bias", "hidden_act", "head_dim", "bias", "n_inner")
    edit_json(Path("base/config.json"), *(() if model is UNKNOWN else sparse))
    assert "lora/config.json" not in cli(*MERGE).err


def test_a_longer_limit_alone_warns(cli, base, adapter):
    shutil.copy(base / "config.json", adapter)
    edit_json(adapter / "config.json", max_position_embeddings=4096)
    assert "sets max_position_embeddings to 4096" in cli(*MERGE).err


@pytest.mark.parametrize(
    ("file", "save"),
    [
        ("trainable_params.bin", torch.save),
        ("extra.pt", lambda t, path: torch.save(t, path, _use_new_zipfile_serialization=False)),
        ("model.safetensors", save_file),
    ],
)
def test_trained_weights_in_a_side_file(refused, base, file, save):
    live = make_adapter(Path("lora"), base)
    norm = live.model.model.norm.weight.data.mul_(1.5)
    save({"model.norm.weight": norm}, f"lora/{file}")
    assert "model.norm.weight" in refused(*MERGE)

    with edited_tensors(Path("lora", ADAPTER)) as tensors:
        tensors["model.norm.weight"] = norm
    Path("lora", file).rename(base / "norm.safetensors" if save is save_file else base / file)
    assert "other values" in refused(*MERGE)
    next(base.glob("norm.*"), base / file).unlink()
    assert_is(live)
    assert llmconv.validate(model_dir=base, adapter_dir="lora", merged_dir="merged-bf16").verified


def test_training_state_is_harmless_and_other_weights_are_reported(cli, base, adapter):
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.Adam([weight])
    weight.sum().backward()
    optimizer.step()
    for name in ("optimizer.pt", "adam.pt"):
        torch.save(optimizer.state_dict(), adapter / name)
    torch.save({"cpu": torch.get_rng_state()}, adapter / "rng_state_0.pth")
    torch.save(load_file(adapter / ADAPTER), adapter / "pytorch_model_fsdp.bin")
    torch.save(load(base).state_dict(), base / "pytorch_model.bin")
    shutil.copytree(adapter, "saved")
    shutil.move("saved", adapter / "checkpoint-5")
    assert cli(*MERGE, "--dry-run", "--json").json["warnings"] == []

    save_file({"v_head.summary.weight": torch.ones(1, 4)}, adapter / "value_head.safetensors")
    shutil.copy(base / "model.safetensors", adapter)
    shutil.copytree(adapter / "checkpoint-5", adapter / "reference")
    said = cli(*MERGE, "--dry-run").err
    assert all(word in said for word in ("value head", "model.safetensors", "reference"))


@pytest.mark.parametrize("marker", ["original_repo_id.json", "README.md"])
def test_weights_that_already_include_the_adapter(refused, base, marker):
    live = make_adapter(Path("lora"), base).merge_and_unload()
    live.save_pretrained("lora")
    Path("lora", marker).write_text("{}")
    for command in (["merge"], ["convert"], ["golden", "--output", "g"]):
        assert "already" in refused(*command, "--model-dir", "lora", "--adapter-dir", "lora")
    assert_is(live)
    for file in Path("lora").glob("adapter_*"):
        file.unlink()
    llmconv.convert(model_dir="lora")


def test_a_faint_adapter_beside_weights_cannot_be_told(refused, base):
    make_adapter(base, base, strength=1e-4)
    assert "may already include" in refused("merge", "--model-dir", base, "--adapter-dir", base)


def test_an_adapter_in_a_subfolder_of_the_model(refused, base):
    live = make_adapter(base / "lora_adapter", base)
    assert "--adapter-dir base/lora_adapter" in refused("convert", "--model-dir", "base")
    assert "base/lora_adapter" in refused("merge", "--adapter-dir", "base")
    assert llmconv.inspect("base").next_command is None
    assert_is(live, adapter_dir="base/lora_adapter")


def test_alpha_zero(refused, base, adapter):
    edit_json(adapter / "adapter_config.json", lora_alpha=0)
    assert "lora_alpha" in refused("golden", *MERGE[1:], "--output", "g")


def test_transformers_weights_names_the_file_that_counts(refused, base):
    make_model(Path("other"), hidden_size=128, seed=5)
    shutil.copy("other/model.safetensors", base / "tuned.safetensors")
    edit_json(base / "config.json", transformers_weights="tuned.safetensors")
    assert logits(load(base)).equal(logits(load(Path("other"))))
    assert_is(make_adapter(Path("lora"), base))
    edit_json(base / "config.json", transformers_weights="../other/model.safetensors")
    assert "transformers_weights" in refused("convert", "--model-dir", base)


@pytest.mark.parametrize("own", ["class", "tensors"])
def test_a_model_that_needs_its_own_code_keeps_it(base, adapter, own):
    classes = {"AutoModelForCausalLM": f"own.{'Own' if own == 'class' else 'Llama'}ForCausalLM"}
    edit_json(base / "config.json", auto_map=classes)
    (base / "own.py").write_text("raise SystemExit('it ran')")
    if own == "tensors":
        with edited_tensors(base / "model.safetensors") as tensors:
            tensors["model.layers.0.gate.weight"] = torch.ones(4)
    merged = llmconv.merge(model_dir=base, adapter_dir=adapter).output_dir
    assert read_json(merged / "config.json")["auto_map"] == classes
    assert (merged / "own.py").read_bytes() == (base / "own.py").read_bytes()


def test_a_tokenizer_keeps_its_code_and_every_file(base, adapter):
    files = {
        "tokenization_own.py": "from .helper import x\nFILES = {'words': 'words.dat'}\n",
        "helper.py": "x = 1\n",
        "words.dat": "a",
        "own.tiktoken": "YQ== 0\n",
        "sentencepiece.bpe.model": "b",
        "tokenizer.model.v3": "c",
        "video_preprocessor_config.json": "{}",
    }
    for name, text in (files | {"train.py": "not wanted"}).items():
        (adapter / name).write_text(text)
    classes = {"AutoTokenizer": ["tokenization_own.Own", None]}
    (adapter / "tokenizer_config.json").write_text(json.dumps({"auto_map": classes}))
    written = contents(llmconv.merge(model_dir=base, adapter_dir=adapter).output_dir)
    assert {name: text.encode() for name, text in files.items()}.items() <= written.items()
    assert "train.py" not in written


@pytest.mark.parametrize("generation", [{"eos_token_id": [2, 7]}, {"eos_token_id": 2}, None])
def test_generation_still_stops_at_the_earlier_ids(base, adapter, generation):
    make_tokenizer(base)
    make_tokenizer(adapter, eos_token="the")
    (base / "generation_config.json").unlink()
    if generation:
        (base / "generation_config.json").write_text(json.dumps(generation))
    merged = llmconv.merge(model_dir=base, adapter_dir=adapter).output_dir
    expected = [3, 2, 7] if generation == {"eos_token_id": [2, 7]} else [3, 2]
    assert load(merged).generation_config.eos_token_id == expected


def test_a_base_that_was_published_with_a_spare_token(cli, base):
    live = make_adapter(Path("lora"), base)
    for folder in (base, "lora"):
        make_tokenizer(folder, ["<pad>"])
    assert_is(live)
    assert "as it was published" in cli("convert", *MERGE[1:]).err


@pytest.mark.parametrize(
    ("files", "named"),
    [
        (["adapter_config.json", "adapters.safetensors"], "mlx_lm.fuse"),
        (["adapters.npz"], "MLX"),
        (["megatron_gpt_peft_lora_tuning.nemo"], "NeMo"),
        (["model_config.yaml", "model_weights.ckpt"], "NeMo"),
        (["context/io.json", "weights/adapter_metadata.json"], "NeMo"),
        (["__0_0.distcp", "__1_0.distcp"], "sharded FSDP"),
        (["model_world_size_2_rank_0.pt"], "verl.model_merger"),
        (["adapter_config.json", "global_step5/x", "zero_to_fp32.py"], "DeepSpeed"),
    ],
)
def test_other_formats_are_named(refused, base, files, named):
    for name in files:
        Path("lora", name).parent.mkdir(parents=True, exist_ok=True)
        Path("lora", name).write_text("{}")
    for words in (MERGE, ["merge", "--adapter-dir", "lora"], ["inspect", "lora"]):
        assert named in refused(*words)


@pytest.mark.parametrize(
    "part",
    [
        lambda name, t: t[: len(t) // 2],
        lambda name, t: t.flatten()[: t.numel() // 2],
        lambda name, t: t[: len(t) // 2] if "lora_B" in name else t,
    ],
    ids=["rows", "flat", "tensor-parallel"],
)
def test_one_rank_of_a_sharded_save(refused, base, adapter, part):
    with edited_tensors(adapter / ADAPTER) as tensors:
        tensors |= {name: part(name, tensor) for name, tensor in tensors.items()}
    assert "one rank's shard" in refused(*MERGE)
    assert llmconv.inspect("lora").next_command is None


@pytest.mark.parametrize("inner", ["final", "checkpoint-900/adapter_model"])
def test_a_trainer_folder_points_to_its_adapter(cli, refused, base, adapter, inner):
    for name in ("checkpoint-80", inner):
        shutil.copytree(adapter, Path("run", name))
    pointed = shlex.split(refused("merge", "--adapter-dir", "run").splitlines()[-1])[-1]
    assert pointed == f"run/{inner}"
    cli("merge", "--adapter-dir", pointed, "--dry-run")


def test_a_four_bit_repository_leads_to_its_float_twin(refused, base, adapter):
    repository = "unsloth/tiny-unsloth-bnb-4bit"
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=repository)
    assert "--model-dir unsloth/tiny " in llmconv.inspect("lora").next_command
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    edit_json(base / "config.json", _name_or_path=repository, quantization_config=settings)
    message = refused(*MERGE)
    assert "--model-dir unsloth/tiny " in message
    assert "--trained-on nf4 " in message


@pytest.mark.parametrize("base_name", [None, "/gone/base", "./other"])
def test_inspect_suggests_no_merge_that_would_fail(refused, base, base_name):
    make_model(Path("other"))
    make_adapter(Path("lora"), base, lora(target_modules=["q_proj"]))
    edit_json(Path("lora/adapter_config.json"), base_model_name_or_path=base_name)
    result = llmconv.inspect("lora")
    assert result.next_command is None
    assert result.facts["cannot_merge"] in refused("merge", "--adapter-dir", "lora")


def test_inspect_suggests_no_build_that_would_fail(refused):
    llmconv.convert(model_dir=make_model(Path("small-heads")))
    result = llmconv.inspect("trt_ckpt")
    assert result.next_command is None
    assert result.facts["cannot_build"] in refused("build", "--dry-run")
