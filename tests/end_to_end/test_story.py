"""A QLoRA fine-tune of Falcon, from the wrong merge to a verified checkpoint, with real NF4."""

import shlex

import peft
import pytest
import torch
import transformers
from support.models import edit_json, edited_tensors, lora, make_model, read_json
from transformers.models.falcon import modeling_falcon


@pytest.fixture(autouse=True)
def _falcon_can_be_quantized(monkeypatch):
    """transformers 5 quantizes only plain nn.Linear, and passes over Falcon's subclass of it."""
    monkeypatch.setattr(modeling_falcon, "FalconLinear", torch.nn.Linear)


def quantized(base, **settings):
    config = transformers.BitsAndBytesConfig(**settings)
    return transformers.AutoModelForCausalLM.from_pretrained(
        base, quantization_config=config, dtype=torch.bfloat16, device_map="cpu"
    )


def test_every_step_works_or_stops_with_the_fix(cli, refused, tmp_path):
    base = make_model(tmp_path / "falcon", "falcon", hidden_size=192, num_attention_heads=3)
    assert read_json(base / "config.json")["num_kv_heads"] == 3  # although it is multi-query
    tuned = peft.get_peft_model(
        quantized(base, load_in_4bit=True, bnb_4bit_quant_type="nf4"), lora()
    )
    with torch.no_grad():
        for name, parameter in tuned.named_parameters():
            if "lora_B" in name:
                parameter.normal_(std=0.2)
    tuned.save_pretrained("lora")
    tuned.merge_and_unload().save_pretrained("merged")

    for _ in ("with its quantization_config", "and without"):
        for words in (["convert"], ["merge", "--adapter-dir", "lora"]):
            message = refused(*words, "--model-dir", "merged")
            assert "4-bit bitsandbytes" in message
            assert ".weight is U8 [" in message
            assert "llmconv merge --model-dir" in message
        edit_json(tmp_path / "merged/config.json", "quantization_config")

    merged = cli("merge", "--adapter-dir", "lora")
    assert merged.out.endswith("next: llmconv convert --model-dir merged-bf16\n")
    converted = cli("convert", "--model-dir", "merged-bf16")
    assert "MQA" in converted.out
    assert "num_kv_heads = 3 misleads" in converted.err
    checked = cli(*shlex.split(converted.out.rpartition("next: llmconv")[2]))
    assert f"reference: {base} + {tmp_path / 'lora'}, unmerged" in checked.out
    assert "checkpoint verified on the CPU" in checked.out
    cli("validate", "--model-dir", base, "--checkpoint-dir", "trt_ckpt", code=1)
    planned = cli("build", "--dry-run")
    assert "--gemm_plugin auto" in planned.out
    assert f"--adapter-dir {tmp_path / 'lora'} --engine-dir" in planned.err

    edit_json(tmp_path / "trt_ckpt/config.json", num_key_value_heads=3)  # the patch that gave junk
    assert "is BF16 [320, 192], expected BF16 [576, 192]" in refused("build")


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({"load_in_8bit": True}, "8-bit bitsandbytes"),
        ({"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, "4-bit bitsandbytes"),
        ({"load_in_4bit": True, "bnb_4bit_quant_storage": torch.bfloat16}, "4-bit bitsandbytes"),
    ],
)
def test_real_bitsandbytes_folders_are_refused(cli, refused, base, tmp_path, settings, kind):
    quantized(base, **settings).save_pretrained("quantized")
    assert kind in refused("convert", "--model-dir", "quantized")
    facts = cli("inspect", "quantized", "--json").json
    assert facts["facts"]["quantization"]["kind"] == kind
    assert facts["next_command"].startswith("llmconv merge")

    edit_json(tmp_path / "quantized/config.json", "quantization_config")
    assert kind in refused("convert", "--model-dir", "quantized")
    with edited_tensors(tmp_path / "quantized/model.safetensors") as tensors:
        for name in [name for name in tensors if not name.endswith(".weight")]:
            del tensors[name]
    assert "quantized model" in refused("convert", "--model-dir", "quantized")


@pytest.mark.parametrize(
    ("parts", "kind"),
    [
        ({"qweight": torch.int32, "qzeros": torch.int32, "g_idx": torch.int32}, "GPTQ"),
        ({"qweight": torch.int32, "qzeros": torch.int32, "scales": torch.float16}, "AWQ"),
        ({"weight": torch.float8_e4m3fn, "weight_scale": torch.float32}, "FP8"),
        ({"weight_packed": torch.int32, "weight_scale": torch.float16}, "compressed-tensors"),
        ({"weight": torch.bfloat16, "weight_scale_inv": torch.float32}, "weight_scale_inv"),
    ],
)
def test_other_formats_are_known_by_their_tensors(refused, base, adapter, parts, kind):
    with edited_tensors(base / "model.safetensors") as tensors:
        module = "model.layers.1.mlp.up_proj"
        weight = tensors.pop(f"{module}.weight")
        tensors |= {f"{module}.{part}": weight.to(dtype).clone() for part, dtype in parts.items()}
    message = refused("merge", "--model-dir", base, "--adapter-dir", adapter)
    assert kind in message
    assert f"--adapter-dir {adapter}" in message


def test_the_config_alone_is_enough_and_names_the_float_base(refused, base):
    edit_json(
        base / "config.json", quantization_config={"quant_method": "awq"}, _name_or_path="org/model"
    )
    message = refused("convert", "--model-dir", base)
    assert "AWQ" in message
    assert "llmconv merge --model-dir org/model --adapter-dir ADAPTER" in message
