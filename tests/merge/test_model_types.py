"""Any causal model that transformers runs merges to live PEFT's logits, and verifies."""

import json
import re
import shlex
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.model_types import load_whole, make_tiny, tiny_config, tune, validate
from support.models import edit_json, edited_tensors, logits, lora, make_tokenizer, read_json
from support.processes import run

import llmconv
from llmconv.hf.block_fp8 import dequantize

pytestmark = pytest.mark.usefixtures("short_answers")

KINDS = {
    "dense": "apertus arcee cohere2 ernie4_5 exaone4 gemma3n_text glm4 llama nemotron olmo2 olmo3 "
    "persimmon seed_oss smollm3 stablelm",
    "mixture": "dbrx dots1 ernie4_5_moe gemma4_text glm4_moe gpt_oss granitemoeshared "
    "hunyuan_v1_moe jetmoe laguna llama4_text minimax_m2 mixtral olmoe phimoe sarvam_moe",
    "latent attention": "deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 glm4_moe_lite "
    "longcat_flash minicpm3 mistral4",
    "hybrid": "bamba falcon_h1 granitemoehybrid jamba kimi_linear lfm2 lfm2_moe minimax nemotron_h "
    "olmo_hybrid qwen3_5_text qwen3_next recurrent_gemma",
    "state-space": "falcon_mamba mamba mamba2",
    "wrapper": "gemma3 gemma4 llama4 llava mistral3 qwen2_5_vl qwen3_5 qwen3_5_moe qwen3_vl "
    "qwen3_vl_moe",
}
TYPES = [name for names in KINDS.values() for name in names.split()]
BASE, LORA = Path("base"), Path("lora")
GIVEN = {"model_dir": BASE, "adapter_dir": LORA}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
CAUSAL = transformers.AutoModelForCausalLM
IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")
needs_5 = pytest.mark.skipif(IS_TRANSFORMERS_4, reason="4.57 has a module for each expert")


def tensors_of(folder):
    return load_file(Path(folder) / "model.safetensors")


def assert_merges_and_verifies(live, auto=None):
    """The float32 merge has the live model's logits, and the default one verifies."""
    exact = llmconv.merge(**GIVEN, output_dir="exact", dtype="float32").output_dir
    assert (logits(load_whole(exact, auto)) - logits(live)).abs().max() < 1e-4
    result = validate(**GIVEN, merged_dir=llmconv.merge(**GIVEN).output_dir)
    assert result.verified, result.causes
    return result


@pytest.mark.slow_except("glm4_moe", "gpt_oss", "nemotron_h")
@pytest.mark.parametrize("model_type", TYPES)
def test_a_lora_on_every_linear_layer_and_expert(model_type):
    live = tune(load_whole(make_tiny(BASE, model_type)), LORA)
    result = assert_merges_and_verifies(live)
    assert "hidden_error" in {check.name for check in result.checks}
    shapes = [{n: t.shape for n, t in tensors_of(folder).items()} for folder in (BASE, "exact")]
    assert shapes[0] == shapes[1]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["glm4_moe", "qwen3_next"])
def test_the_usual_seven_targets(model_type):
    """PEFT takes the last three to mean the stacks too."""
    seven = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    live = tune(load_whole(make_tiny(BASE, model_type)), LORA, target_modules=seven)
    assert any(".experts." in key for key in load_file(LORA / "adapter_model.safetensors"))
    assert_merges_and_verifies(live)


@pytest.mark.slow_except("nemotron_h")
@pytest.mark.parametrize("model_type", ["nemotron_h", "lfm2_moe", "deepseek_v3"])
def test_a_pair_for_each_expert_under_its_stored_name(model_type):
    """As transformers 4 and models' own code train them. The expected model is merged by hand."""
    factors, targets = {}, set()
    make_tiny(BASE, model_type)
    with edited_tensors(make_tiny(Path("expected"), model_type) / "model.safetensors") as tensors:
        for name, weight in tensors.items():
            if target := re.search(r"\.(up_proj|w3|o_proj|mixer\.out_proj)\.weight", name):
                up, down = 0.1 * torch.randn(len(weight), 4), 0.1 * torch.randn(4, weight.shape[1])
                module = f"base_model.model.{name.removesuffix('.weight')}"
                factors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
                tensors[name] = weight.float() + 3 * up @ down
                targets.add(target[1])
    lora(target_modules=targets, use_rslora=True).save_pretrained(LORA)
    save_file(factors, LORA / "adapter_model.safetensors")
    assert_merges_and_verifies(load_whole(Path("expected")))


@pytest.mark.slow
@pytest.mark.skipif(not IS_TRANSFORMERS_4, reason="transformers 5 has the stacks")
def test_transformers_4_merges_an_adapter_on_stacks():
    """The expected matrix follows PEFT's layout: A has each expert's rows, B interleaves them."""
    make_tiny(BASE, "glm4_moe")
    down, up, stack = torch.randn(8 * 4, 32), torch.randn(48, 4 * 8), "model.layers.1.mlp.experts"
    lora(target_modules=[], target_parameters=[f"{stack}.gate_up_proj"]).save_pretrained(LORA)
    factors = {f"base_model.model.{stack}.lora_{x}.weight": t for x, t in (("A", down), ("B", up))}
    save_file(factors, LORA / "adapter_model.safetensors")
    merged, name = llmconv.merge(**GIVEN, dtype="float32").output_dir, f"{stack}.5.up_proj.weight"
    expected = tensors_of(BASE)[name] + 1.5 * up[24:, 5::8] @ down[20:24]
    torch.testing.assert_close(tensors_of(merged)[name], expected)


@needs_5
def test_stacks_that_are_stored_transposed():
    """Qwen3-VL was published as [experts, in, out], and transformers 5 loads the transpose."""
    make_tiny(BASE, "qwen3_vl_moe")
    live = tune(load_whole(BASE), LORA, target_modules=["q_proj"], target_parameters=STACKS)
    with edited_tensors(BASE / "model.safetensors") as tensors:
        stacks = [name for name in tensors if ".experts." in name]
        for name in stacks:
            inputs = 32 if "gate_up" in name else 24
            tensors[name] = tensors[name] if tensors[name].shape[1] == inputs else tensors[name].mT
    assert_merges_and_verifies(live)
    assert tensors_of("exact")[stacks[0]].shape == tensors_of(BASE)[stacks[0]].shape


@pytest.mark.slow_except("gpt_oss")
@pytest.mark.parametrize("model_type", ["gpt_oss", "llama4_text"])
def test_square_stacks_follow_an_oblong_one(model_type, refused):
    """gpt-oss has square down projections, whose shape does not show the order of the factors."""
    make_tiny(BASE, model_type, intermediate_size=32)
    live = tune(load_whole(BASE), LORA, target_modules=["q_proj"], target_parameters=STACKS)
    edit_json(LORA / "adapter_config.json", peft_version="0.20.0")
    assert_merges_and_verifies(live)

    tune(load_whole(BASE), LORA, target_modules=["q_proj"], target_parameters=STACKS[1:])
    edit_json(LORA / "adapter_config.json", peft_version="0.20.0")
    assert "square" in refused("merge", "--adapter-dir", LORA, "--output-dir", "other")


@needs_5
@pytest.mark.slow_except("gpt_oss")
@pytest.mark.parametrize("model_type", ["gpt_oss", "llama4_text"])
def test_a_square_stack_alone_follows_transformers(model_type):
    make_tiny(BASE, model_type, intermediate_size=32)
    live = tune(load_whole(BASE), LORA, target_modules=["q_proj"], target_parameters=STACKS[1:])
    assert_merges_and_verifies(live)


@pytest.mark.slow_except("qwen3_5_moe")
@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe", "llama4"])
def test_a_wrapper_that_was_trained_as_a_causal_model(model_type):
    model = load_whole(make_tiny(BASE, model_type), CAUSAL)
    settings = {"target_parameters": [] if model_type == "qwen3_5" else STACKS}
    settings |= {"alpha_pattern": {r"^model\.layers\.1\.self_attn\.q_proj": 12}}
    targets = ["q_proj", "in_proj_qkv", "lm_head"]
    assert_merges_and_verifies(tune(model, LORA, target_modules=targets, **settings), CAUSAL)


@needs_5
def test_a_text_models_config_beside_the_adapter_of_a_wrapper(refused):
    model = load_whole(make_tiny(BASE, "qwen3_5"), CAUSAL)
    tune(model, LORA, target_modules=["q_proj"])
    model.config.save_pretrained(LORA)
    llmconv.merge(**GIVEN, dry_run=True)
    edit_json(LORA / "config.json", hidden_act="gelu")
    assert "hidden_act" in refused("merge", "--model-dir", BASE, "--adapter-dir", LORA)


def test_a_tower_whose_linear_layers_are_inside_containers():
    """Unsloth sends Gemma 4's q_proj to the layer inside it. The clamps' bounds are infinite."""
    targets = r".*language_model.*\.q_proj|.*\.q_proj\.linear"
    live = tune(load_whole(make_tiny(BASE, "gemma4")), LORA, target_modules=targets)
    edit_json(LORA / "adapter_config.json", target_modules=["q_proj"])
    assert_merges_and_verifies(live)
    with edited_tensors(Path("merged-bf16/model.safetensors")) as tensors:
        bound = next(name for name, tensor in tensors.items() if tensor.isposinf().all())
        tensors[bound].fill_(3)
    assert [f.tensor for f in validate(**GIVEN, merged_dir="merged-bf16").weight_faults] == [bound]


@pytest.mark.slow_except("gemma3-*")
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma3", {"target_modules": ["down_proj"], "modules_to_save": ["lm_head"]}),
        ("gemma4", {"target_modules": r".*language_model\.embed_tokens"}),
        ("biogpt", {"target_modules": ["embed_tokens"]}),  # its head is called output_projection
    ],
)
def test_a_tied_head_that_training_untied(model_type, settings):
    assert_merges_and_verifies(tune(load_whole(make_tiny(BASE, model_type)), LORA, **settings))
    assert len(tensors_of("exact")) == len(tensors_of(BASE)) + 1


def test_a_layer_for_speculative_decoding_is_kept(cli):
    with edited_tensors(make_tiny(BASE, "glm4_moe") / "model.safetensors") as tensors:
        last = {name: tensor for name, tensor in tensors.items() if ".layers.3." in name}
        draft = {name.replace(".layers.3.", ".layers.4."): t.clone() for name, t in last.items()}
        tensors |= draft
    tune(load_whole(BASE), LORA, target_modules=["q_proj", "gate_proj", "up_proj", "down_proj"])
    assert cli("merge", "--adapter-dir", LORA, "--json").json["warnings"] == []
    merged = tensors_of("merged-bf16")
    assert all(torch.equal(merged[name], tensor) for name, tensor in draft.items())


@pytest.mark.slow
@needs_5
def test_layers_that_share_a_weight_are_refused(refused):
    tune(load_whole(make_tiny(BASE, "zamba2")), LORA, target_modules=["q_proj"])
    assert "shares its weight" in refused("merge", "--adapter-dir", LORA)


def test_names_that_match_need_no_torch():
    tune(load_whole(make_tiny(BASE, "gemma3")), LORA, target_modules="all-linear")
    script = "import sys, llmconv; llmconv.merge(adapter_dir='lora'); print('torch' in sys.modules)"
    assert run(sys.executable, "-c", script).stdout == "False\n"


@pytest.mark.parametrize(
    ("module", "trainer"),
    [
        ("model.unembed_tokens.lora_A.weight", "Tinker"),
        ("model.layers.0.mlp.experts.w1.lora_A.weight", "Tinker"),
        ("model.layers.0.mlp.experts.gate_up_proj.lora_A.weight", "Megatron"),
        ("model.layers.0.mlp.experts.lora_gate_and_up_A", "NeMo AutoModel"),
    ],
)
def test_other_trainers_keys_are_refused_by_name(base, adapter, refused, module, trainer):
    with edited_tensors(adapter / "adapter_model.safetensors") as tensors:
        tensors[f"base_model.model.{module}"] = torch.ones(4, 3, 8)
    assert f"from {trainer}," in refused("merge", "--model-dir", base, "--adapter-dir", adapter)


def in_mxfp4(folder):
    """Packs gpt-oss's experts, and returns what they decode to."""
    make_tiny(folder, "gpt_oss", hidden_size=64, intermediate_size=96)
    sizes, expected = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), {}
    with edited_tensors(folder / "model.safetensors") as tensors:
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
            exponents = torch.randint(-6, -3, codes.shape[:-1])
            tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
            tensors[f"{name}_scales"] = (exponents + 127).byte()
            values = torch.cat([sizes, -sizes])[codes] * 2.0 ** exponents[..., None]
            expected[name] = values.flatten(2).mT
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return expected


def in_block_fp8(folder, block=(16, 10), stated=None):
    """Some matrices end in a partial block, as DeepSeek-V3's do: 576 rows in blocks of 128."""
    make_tiny(folder, "deepseek_v3")
    expected = {}
    with edited_tensors(folder / "model.safetensors") as tensors:
        for name in [name for name in tensors if re.search(r"_proj\w*\.weight", name)]:
            rows, columns = (
                torch.arange(n) // side for n, side in zip(tensors[name].shape, block, strict=True)
            )
            scales = 2.0 ** torch.randint(-8, -5, (rows[-1] + 1, columns[-1] + 1))
            spread = scales[rows[:, None], columns]
            tensors[name] = (tensors[name] / spread).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"], expected[name] = scales, tensors[name].float() * spread
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    edit_json(
        folder / "config.json",
        quantization_config=settings | {"weight_block_size": stated or block},
    )
    return expected


def in_other_fp8(folder):
    """The config does not state its blocks' size, which transformers takes from the tensors."""
    return in_block_fp8(folder, (8, 8), stated=(16, 16))


@pytest.mark.slow_except("in_mxfp4", "in_block_fp8")
@pytest.mark.parametrize(
    "quantize", [in_mxfp4, in_block_fp8, pytest.param(in_other_fp8, marks=needs_5)]
)
def test_the_printed_lines_dequantize_a_published_model(quantize, cli, refused, monkeypatch):
    folder = Path("it's quantized")
    expected = quantize(folder)
    make_tokenizer(folder)
    model_type = read_json(folder / "config.json")["model_type"]
    sizes = {"hidden_size": 64, "intermediate_size": 96} if model_type == "gpt_oss" else {}
    tune(CAUSAL.from_config(tiny_config(model_type, **sizes)), LORA, target_modules=["o_proj"])

    message = refused("merge", "--model-dir", folder, "--adapter-dir", LORA)
    python, merge = (shlex.split(line) for line in message.splitlines()[-2:])
    assert python[:2] == ["python", "-c"]
    monkeypatch.setattr(sys, "argv", ["-c", *python[3:]])
    exec(python[2], {})
    dequantized = load_file(next(Path(python[-1]).glob("*.safetensors")))
    assert all(torch.equal(dequantized[name].float(), own) for name, own in expected.items())
    cli(*merge[1:])
    assert Path("merged-bf16/tokenizer.json").exists()
    load_whole(Path(python[-1]))


@pytest.mark.parametrize(
    ("model_type", "settings", "lost"),
    [
        ("llava", {"modules_to_save": ["multi_modal_projector"]}, "projector"),
        ("llama", {"layers_to_transform": [1, 2], "layers_pattern": "lay.*"}, "layers.2."),
    ],
)
def test_a_trained_part_that_the_file_lacks(model_type, settings, lost, refused):
    tune(load_whole(make_tiny(BASE, model_type)), LORA, target_modules=["o_proj"], **settings)
    llmconv.merge(**GIVEN, dry_run=True)
    with edited_tensors(LORA / "adapter_model.safetensors") as tensors:
        for key in [key for key in tensors if lost in key]:
            del tensors[key]
    assert lost in refused("merge", "--adapter-dir", LORA)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(peft, "MontecloraConfig"), reason="this PEFT has no MonteCLoRA")
def test_state_that_only_training_uses():
    settings = {"target_modules": ["o_proj"], "monteclora_config": peft.MontecloraConfig()}
    assert_merges_and_verifies(tune(load_whole(make_tiny(BASE, "llama")), LORA, **settings))


def test_block_fp8_whose_scales_lie_in_another_shard():
    expected = in_block_fp8(BASE)
    tensors = tensors_of(BASE)
    homes = {name: f"{int('scale_inv' in name)}.safetensors" for name in tensors}
    for shard in set(homes.values()):
        save_file({n: t for n, t in tensors.items() if homes[n] == shard}, BASE / shard)
    (BASE / "model.safetensors").unlink()
    (BASE / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (BASE / "modeling_deepseek.py").touch()
    dequantize(str(BASE), "copy")
    name = "model.layers.0.self_attn.kv_a_proj_with_mqa.weight"
    assert torch.equal(load_whole(Path("copy")).get_parameter(name), expected[name])
    assert Path("copy/modeling_deepseek.py").exists()
