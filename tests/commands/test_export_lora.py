"""Adapters at run time: export-lora, and the loader's faults, held against live PEFT."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file
from support.models import (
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
from support.quantized import make_quantizable, write_samples

import llmconv

RIGHT_AS_THEY_ARE = {
    "all-linear": {},
    "rsLoRA with mixed ranks": {"use_rslora": True, "rank_pattern": {"k_proj": 2, "up_proj": 6}},
    "q and v of one layer": {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]},
    "up_proj alone": {"target_modules": ["q_proj", "up_proj"]},
}
MISREAD = {
    "alpha_pattern": (
        {"alpha_pattern": {"o_proj": 9}, "rank_pattern": {"v_proj": 2}},
        "ignores alpha",
    ),
}
UNSERVABLE = {
    "DoRA": ({"use_dora": True}, "DoRA"),
    "a LoRA on the head": ({"target_modules": ["q_proj", "lm_head"]}, "one head"),
    "a LoRA on the embedding": ({"target_modules": ["q_proj", "embed_tokens"]}, "one embedding"),
    "trainable tokens": ({"trainable_token_indices": [5, 9]}, "trains tokens"),
    "a saved head": ({"modules_to_save": ["lm_head"]}, "every other adapter"),
    "a saved norm": ({"modules_to_save": ["input_layernorm"]}, "input_layernorm"),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    make_quantizable(folder / "base")
    write_samples(folder / "prompts", [list(range(5, 35))])
    for ranks in (1, 2, 4):
        llmconv.convert(model_dir=folder / "base", tp_size=ranks, output_dir=folder / f"tp{ranks}")
    return folder


@pytest.fixture(autouse=True)
def _one_cache(made, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(made / "cache"))


def export(checkpoint, adapter="lora", **options):
    result = llmconv.export_lora(
        checkpoint_dir=checkpoint, adapter_dir=adapter, force=True, **options
    )
    return result.adapters[0].output_dir


def validate(made, checkpoint, folder):
    subject = {"checkpoint_dir": checkpoint, "lora_dir": folder}
    return llmconv.validate(adapter_dir="lora", prompts=made / "prompts", **subject)


def verifies(*given):
    result = validate(*given)
    assert result.verified, (result.causes, [check for check in result.checks if not check.passed])
    return result


@pytest.mark.parametrize("form", RIGHT_AS_THEY_ARE | MISREAD)
def test_an_exported_adapter_verifies_and_a_raw_one_only_if_it_is_read_rightly(made, form):
    settings, fault = MISREAD.get(form) or (RIGHT_AS_THEY_ARE[form], None)
    live = make_adapter(Path("lora"), made / "base", lora(**settings), strength=0.05)
    for checkpoint in (made / "tp1", made / "tp2"):
        result = verifies(made, checkpoint, folder := export(checkpoint))
        assert next(check.bound for check in result.checks if check.name == "kl") < 1e-5
        raw = validate(made, checkpoint, "lora")
        assert raw.verdict == ("mismatch" if fault else "verified")
        assert not fault or (fault in raw.causes[0] and "export-lora" in raw.fixes[0])
    again = peft.PeftModel.from_pretrained(load(made / "base"), folder)
    assert torch.allclose(logits(again), logits(live), atol=1e-4)
    config = read_json(folder / "adapter_config.json")
    assert config["r"] == config["lora_alpha"]
    assert {min(t.shape) for t in load_file(folder / "adapter_model.safetensors").values()} == {
        config["r"]
    }


@pytest.mark.slow_except("DoRA", "a saved norm")
@pytest.mark.parametrize("form", UNSERVABLE)
def test_what_must_be_merged_is_refused_and_is_a_mismatch_raw(made, cli, refused, form):
    settings, cause = UNSERVABLE[form]
    make_adapter(Path("lora"), made / "base", lora(**settings), strength=0.05)
    for checkpoint in (made / "tp1", made / "tp2"):
        message = refused("export-lora", "--checkpoint-dir", checkpoint, "--adapter-dir", "lora")
        assert cause in message
        assert validate(made, checkpoint, "lora").verdict == "mismatch"
    cli(*shlex.split(message.partition("\n  fix ")[2])[1:])


def test_kv_heads_are_repeated_for_more_ranks_than_there_are_heads(made, refused):
    make_adapter(Path("lora"), made / "base", strength=0.05)
    verifies(made, made / "tp4", folder := export(made / "tp4"))
    assert "at TP 4 the loader needs [128, 128]" in validate(made, made / "tp4", "lora").causes[0]
    assert validate(made, made / "tp1", folder).verdict == "mismatch"
    assert "exported from" in refused("merge", "--adapter-dir", folder)


@pytest.mark.slow_except("qwen3-settings0-*")
@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("qwen3", {}, {"tp_size": 2}),  # Q and K are scaled
        ("qwen3", {"num_key_value_heads": 4}, {"tp_size": 2, "pp_size": 2}),  # and interleaved
        ("qwen2", {"dtype": torch.float32}, {"dtype": "bfloat16"}),  # the base is rounded
        ("granite", {}, {"dtype": "float16"}),
        ("llama", {}, {"quantize": "fp8", "tp_size": 2}),
        ("llama", {}, {"quantize": "int8"}),
    ],
)
def test_other_checkpoints_and_a_term_that_is_slightly_off(made, family, settings, options):
    make_adapter(Path("lora"), make_quantizable(Path("base"), family, **settings), strength=0.02)
    samples = write_samples(Path("samples")) if options.get("quantize") == "fp8" else None
    llmconv.convert(model_dir="base", calibration=samples, **options)
    verifies(made, "trt_ckpt", folder := export("trt_ckpt"))
    assert validate(made, "trt_ckpt", "lora").verified is (family != "qwen3")
    with edited_tensors(folder / "adapter_model.safetensors") as tensors:
        tensors["base_model.model.model.layers.1.self_attn.k_proj.lora_B.weight"][40] *= 1.02
    (fault,) = validate(made, "trt_ckpt", folder).weight_faults
    assert (fault.layer, fault.count) == (1, 1)


def test_a_golden_file_tells_the_adapter_from_another(made):
    for name, seed in (("lora", 1), ("other", 2)):
        make_adapter(Path(name), made / "base", strength=0.02, seed=seed)
    llmconv.golden(adapter_dir="lora", prompts=made / "prompts", output="golden")
    for name in ("lora", "other"):
        subject = {"checkpoint_dir": made / "tp2", "lora_dir": export(made / "tp2", name)}
        assert llmconv.validate(golden="golden", **subject).verified is (name == "lora")


def test_untidy_adapters_give_the_same_factors(made):
    live = make_adapter(Path("lora"), made / "base")
    clean = (export(made / "tp2") / "adapter_model.safetensors").read_bytes()
    live.save_pretrained("untidy", save_embedding_layers=True, safe_serialization=False)
    state = torch.load("untidy/adapter_model.bin")
    renamed = {key.replace("_A.weight", "_A.default.weight"): value for key, value in state.items()}
    torch.save(renamed, "untidy/adapter_model.bin")
    config = read_json(Path("untidy/adapter_config.json"))
    config["base_model_name_or_path"] = "/a/training/machine/base"
    Path("untidy/adapter_config.json").write_text("\ufeff" + json.dumps(config))
    exported = export(made / "tp2", "untidy", model_dir=made / "base")
    assert (exported / "adapter_model.safetensors").read_bytes() == clean
    assert "cannot load" in validate(made, made / "tp2", "untidy").causes[0]


def test_every_refused_adapter_is_named_and_none_is_written(made, refused):
    make_adapter(Path("good"), made / "base")
    make_adapter(Path("dora"), made / "base", lora(use_dora=True))
    make_adapter(Path("chatty"), made / "base")
    make_tokenizer(Path("chatty"), chat_template="{{ messages }}")
    make_adapter(Path("narrow"), make_model(Path("small")))
    words = [
        word for name in ("good", "dora", "chatty", "narrow") for word in ("--adapter-dir", name)
    ]
    message = refused("export-lora", "--checkpoint-dir", made / "tp1", *words)
    assert "3 adapters cannot be exported" in message
    assert all(text in message for text in ("DoRA", "its own chat template", "narrow does not fit"))


def test_an_adapter_for_another_base_of_the_same_shapes(made, refused):
    make_adapter(Path("lora"), make_quantizable(Path("twin"), seed=7))
    words = ["export-lora", "--checkpoint-dir", made / "tp2", "--adapter-dir", "lora"]
    assert "is for another base" in refused(*words)
    shutil.rmtree("twin")
    edit_json(Path("lora/adapter_config.json"), base_model_name_or_path="/gone/twin")
    assert "may be another base" in refused(*words)
    copy = shutil.copytree(made / "base", "copy")
    edit_json(Path("copy/config.json"), use_cache=False)  # so that only its weights can tell
    export(made / "tp2", model_dir=copy)
    edit_json(Path("copy/config.json"), rope_theta=1e6, rope_parameters=None)
    assert "rotary_base" in refused(*words, "--model-dir", copy, "--force")
    shutil.copy(made / "base/config.json", copy)
    with edited_tensors(Path("copy/model.safetensors")) as tensors:
        tensors["lm_head.weight"] *= 1.1
    assert "lm_head" in refused(*words, "--model-dir", copy, "--force")


@pytest.mark.parametrize("scheme", ["fp8", "int4"])
def test_codes_tell_their_base_from_a_fine_tune_of_it(made, refused, scheme):
    make_adapter(Path("lora"), made / "base", strength=0.1)
    quantizing = {"quantize": scheme, "calibration": made / "prompts", "force": True}
    words = ["export-lora", "--adapter-dir", "lora"]
    llmconv.convert(adapter_dir="lora", **quantizing)
    assert "is merged into the checkpoint" in refused(*words)
    llmconv.merge(adapter_dir="lora", output_dir="sibling")
    llmconv.convert(model_dir="sibling", **quantizing)
    assert "is for another base" in refused(*words)
    edit_json(Path(shutil.copytree(made / "base", "copy"), "config.json"), use_cache=False)
    llmconv.convert(model_dir="copy", **quantizing)
    assert "--model-dir" not in llmconv.export_lora(adapter_dir="lora").next_command


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("falcon", {}, "FalconForCausalLM is not known"),
        ("phi3", {}, "Phi3ForCausalLM is not known"),
        ("llama", {"head_dim": 64}, "assumes that o_proj is square"),
        ("qwen2", {}, "adds a bias"),
    ],
)
def test_classes_and_shapes_that_take_no_such_adapter(refused, family, settings, cause):
    config = lora(lora_bias=True, target_modules=["q_proj"]) if family == "qwen2" else None
    make_adapter(Path("lora"), make_quantizable(Path("base"), family, **settings), config)
    llmconv.convert(model_dir="base")
    message = refused("export-lora", "--adapter-dir", "lora")
    assert cause in message
    assert "llmconv merge" in message


def test_names_stay_apart_and_one_folder_can_be_replaced(made, refused):
    for name in ("alice/final", "bob/final"):
        make_adapter(Path(name), made / "base", seed=len(name))
    both = llmconv.export_lora(
        checkpoint_dir=made / "tp1", adapter_dir=["alice/final", "bob/final"]
    )
    assert [adapter.name for adapter in both.adapters] == ["alice-final", "bob-final"]
    assert len({adapter.lora_request["lora_int_id"] for adapter in both.adapters}) == 2
    words = ["export-lora", "--checkpoint-dir", made / "tp1", "--adapter-dir", "alice/final"]
    assert "already exists" in refused(*words, "--adapter-dir", "bob/final")
    assert "given twice" in refused(*words, "--adapter-dir", "./alice/final")


@pytest.mark.parametrize(("dtype", "stored"), [("float16", np.float16), ("bfloat16", np.float32)])
def test_tritons_arrays_hold_pefts_terms(made, dtype, stored):
    settings = lora(target_modules=["v_proj", "down_proj"], rank_pattern={"v_proj": 2})
    live = make_adapter(Path("lora"), made / "base", settings)
    llmconv.convert(model_dir=made / "base", tp_size=2, dtype=dtype)
    folder = export("trt_ckpt", triton=True)
    (rows,), (config,) = (np.load(folder / f"model.lora_{n}.npy") for n in ("weights", "config"))
    assert rows.dtype == stored
    assert np.array_equal(torch.tensor(rows).to(getattr(torch, dtype)).float(), rows)
    rows = rows.astype(np.float32)
    assert (config.dtype, config.tolist()) == (
        np.int32,
        [[3, 0, 4], [6, 0, 4], [3, 1, 4], [6, 1, 4]],
    )
    for row, (module, layer, rank) in zip(rows, config, strict=True):
        name = {3: "self_attn.v_proj", 6: "mlp.down_proj"}[module]
        term = live.get_submodule(f"base_model.model.model.layers.{layer}.{name}")
        expected = term.get_delta_weight("default").detach().numpy()
        outputs, inputs = expected.shape
        down, up = row[: rank * inputs], row[rank * inputs :][: outputs * rank]
        found = up.reshape(outputs, rank) @ down.reshape(rank, inputs)
        assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)
    assert validate(made, "trt_ckpt", folder).verified
    other_type = np.float32 if stored == np.float16 else np.float16
    damages = [("weights", lambda a: a * stored(1.01)), ("weights", lambda a: a.astype(other_type))]
    for part, damage in [*damages, ("config", lambda a: a[:, ::-1])]:
        right = np.load(path := folder / f"model.lora_{part}.npy")
        np.save(path, damage(right))
        assert "Triton would get another adapter" in validate(made, "trt_ckpt", folder).causes[0]
        np.save(path, right)
