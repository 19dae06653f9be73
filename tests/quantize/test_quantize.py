"""What --quantize writes, held against transformers and against NVIDIA's own output."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.models import (
    FAMILIES,
    MIXTURES,
    contents,
    edit_json,
    edited_tensors,
    load,
    make_adapter,
    make_tokenizer,
    read_json,
)
from support.processes import LLMCONV, mpirun, needs_mpi, needs_shared, run, shared_folders
from support.quantized import (
    SAMPLES,
    int4_matrix,
    make_quantizable,
    simulated_logits,
    write_samples,
)

import llmconv
from llmconv.calibrate import layers, text
from llmconv.cli.nvidia_flags import in_our_spelling
from llmconv.files.folders import local_folder
from llmconv.trtllm.checkpoint import open_checkpoint
from llmconv.validate.executor.model import Executor
from llmconv.validate.golden.passages import PASSAGES
from llmconv.validate.golden.trace import Prompt
from llmconv.validate.stored.trtllm import decoded_rank

pytestmark = pytest.mark.usefixtures("short_answers")

DENSE = [family for family in FAMILIES if family not in MIXTURES]
NVIDIAS = [path for path in shared_folders("conformance/quantized") if path.suffix != ".md"]
LAYER = "transformer.layers.1"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_quantizable(tmp_path_factory.mktemp("quantizable") / "base")


def convert(model, output="trt_ckpt", **options):
    if "calibration" not in options and options.get("quantize") != "int8":
        options["calibration"] = write_samples(Path("samples.jsonl"))
    return llmconv.convert(model_dir=model, output_dir=output, **options).output_dir


def inputs_of(live, name, samples=SAMPLES):
    """What transformers feeds a module, one sample at a time and so with no padding."""
    seen = []
    hook = live.get_submodule(name).register_forward_pre_hook(lambda _, x: seen.append(x[0][0]))
    with torch.no_grad(), hook:
        for sample in samples:
            live(input_ids=torch.tensor([sample]))
    return torch.cat(seen)


@needs_shared
@pytest.mark.parametrize("case", NVIDIAS, ids=lambda case: case.name)
def test_the_simulation_matches_nvidias_logits(case):
    stored, spec = load_file(case / "logits.safetensors"), read_json(case / "case.json")
    ids, folder = stored["input_ids"].view(-1, stored["input_ids"].shape[-1]), case / "checkpoint"
    if spec["format"] == "hf":
        found = simulated_logits(folder, ids)
    else:
        checkpoint = open_checkpoint(local_folder(folder))
        ranks = [decoded_rank(checkpoint, rank) for rank in range(len(checkpoint.ranks))]
        executor = Executor(checkpoint.config, checkpoint.graph, ranks, None)
        found = torch.stack(executor.run([Prompt(tuple(row), (0,)) for row in ids.tolist()]))
    assert (found - stored["logits"].view(found.shape)).abs().max() < spec["tolerance"]


@pytest.mark.slow_except("falcon", "gemma2", "gpt2", "llama")
@pytest.mark.parametrize("family", DENSE)
def test_every_dense_family_is_quantized_faithfully(tmp_path, family):
    """The schemes and layouts take turns. So do adapters, and the two kinds of reference."""
    turn, inputs = DENSE.index(family), {"model_dir": make_quantizable(tmp_path / "base", family)}
    if turn % 4 == 0:
        make_adapter(tmp_path / "lora", tmp_path / "base", strength=0.03)
        inputs["adapter_dir"] = "lora"
    facts, scheme = llmconv.inspect("base").facts, ("int4", "fp8")[turn % 2]
    shares_one_head = facts["attention"]["kv_heads"] == 1
    llmconv.convert(
        **inputs,
        quantize=scheme,
        kv_cache_dtype="fp8",
        calibration=write_samples(tmp_path / "samples"),
        tp_size=1 if shares_one_head or turn % 3 == 0 else 2,
        pp_size=facts["max_pp_size"] if turn % 3 else 1,
    )
    result = llmconv.validate(**inputs, checkpoint_dir="trt_ckpt")
    assert result.verified, (result.causes, [check for check in result.checks if not check.passed])
    assert 1e-5 < result.quantization.kl < 0.1


def test_fp8_scales_are_the_merged_models_largest_values(model, tmp_path):
    live = make_adapter(tmp_path / "lora", model, strength=0.05).merge_and_unload()
    samples = [SAMPLES[0], SAMPLES[1][:1], SAMPLES[2][:7]]  # so most of a batch is padding
    file = write_samples(tmp_path / "samples", samples)
    convert(model, adapter_dir="lora", quantize="fp8", calibration=file, tp_size=2)
    mlp = live.model.layers[1].mlp
    largest = max(mlp.gate_proj.weight.abs().max(), mlp.up_proj.weight.abs().max())
    for rank in map(load_file, Path("trt_ckpt").glob("rank*")):
        for ours, theirs in (
            ("attention.dense", "self_attn.o_proj"),
            ("mlp.proj", "mlp.down_proj"),
        ):
            peak = inputs_of(live, f"model.layers.1.{theirs}", samples).abs().max()
            found = rank[f"{LAYER}.{ours}.activation_scaling_factor"]
            assert float(found) == pytest.approx(float(peak) / 448, rel=1e-3)
        for name in ("fc", "gate"):
            found = rank[f"{LAYER}.mlp.{name}.weights_scaling_factor"]
            assert float(found) == pytest.approx(float(largest) / 448, rel=1e-6)
    recorded = read_json(Path("trt_ckpt/llmconv.json"))["calibration"]
    assert (recorded["source"], recorded["samples"], recorded["tokens"]) == (str(file), 3, 56)


def test_the_caches_scale_covers_large_values(tmp_path):
    model = make_quantizable(tmp_path / "base")
    with edited_tensors(model / "model.safetensors") as tensors:
        tensors["model.layers.1.self_attn.v_proj.weight"] *= 1024
    convert(model, kv_cache_dtype="fp8")
    live, stored = load(model), load_file("trt_ckpt/rank0.safetensors")
    values = (
        inputs_of(live, "model.layers.1.self_attn.v_proj")
        @ tensors["model.layers.1.self_attn.v_proj.weight"].float().T
    )
    scales = [
        float(stored[f"transformer.layers.{n}.attention.kv_cache_scaling_factor"]) for n in (0, 1)
    ]
    assert scales == [1, pytest.approx(float(values.abs().max()) / 448, rel=1e-4)]
    assert scales[1] > 2


def test_int4_beats_nearest_rounding_and_is_the_same_at_any_layout(model):
    whole = load_file(convert(model, "one", quantize="int4", group_size=64) / "rank0.safetensors")
    convert(model, "two", quantize="int4", group_size=64, tp_size=2)
    halves = [load_file(f"two/rank{rank}.safetensors") for rank in (0, 1)]
    ours = int4_matrix(whole, f"{LAYER}.mlp.proj")
    assert ours.equal(torch.cat([int4_matrix(half, f"{LAYER}.mlp.proj") for half in halves], 1))

    live = load(model)
    weight = live.model.layers[1].mlp.down_proj.weight.data
    groups = weight.unflatten(1, (-1, 64))
    steps = groups.abs().amax(-1, keepdim=True) / 7
    nearest = ((groups / steps).round() * steps).flatten(1)
    x = inputs_of(live, "model.layers.1.mlp.down_proj")
    assert (x @ (ours - weight).T).norm() < 0.75 * (x @ (nearest - weight).T).norm()


def test_the_result_is_deterministic_and_hardly_depends_on_the_batches(model, monkeypatch):
    first, second = (convert(model, name, quantize="int4") for name in "ab")
    assert contents(first) == contents(second)
    monkeypatch.setattr(layers, "_BATCH_TOKENS", 100)
    stored = [load_file(f / "rank0.safetensors") for f in (first, convert(model, quantize="int4"))]
    same = stored[0][f"{LAYER}.mlp.proj.weight"] == stored[1][f"{LAYER}.mlp.proj.weight"]
    assert same.float().mean() > 0.99


@pytest.mark.slow
@needs_mpi
def test_mpi_writes_the_same_codes(model):
    one = convert(model, "one", quantize="fp8", tp_size=2)
    flags = ["--quantize", "fp8", "--calibration", "samples.jsonl", "--tp-size", 2, "--mpi"]
    ran = run(*mpirun(2), *LLMCONV, "convert", "--model-dir", model, *flags)
    assert ran.returncode == 0, ran.stderr
    assert contents(Path("trt_ckpt")) == contents(one)


def test_int8_is_the_float_checkpoint(cli, model):
    said = cli("convert", "--model-dir", model, "--use_weight_only", "--output-dir", "int8").err
    cli("convert", "--model-dir", model)
    assert "saves GPU memory, not disk" in said
    assert (
        contents(Path("int8"))["rank0.safetensors"]
        == Path("trt_ckpt/rank0.safetensors").read_bytes()
    )
    assert read_json(Path("int8/config.json"))["quantization"]["quant_algo"] == "W8A16"


def test_samples_go_through_the_chat_template_and_the_built_in_text_is_its_own(cli, tmp_path):
    model = make_quantizable(tmp_path / "base")
    template = "{% for m in messages %}w1 w2 {{ m.content }} {% endfor %}"
    make_tokenizer(model, chat_template=template)
    Path("chat.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "the a"}]}))
    convert(model, "own", quantize="fp8", calibration="chat.jsonl")
    assert read_json(Path("own/llmconv.json"))["calibration"]["tokens"] == 4
    assert "your own data" in cli("convert", "--model-dir", model, "--quantize", "fp8").err
    assert read_json(Path("trt_ckpt/llmconv.json"))["calibration"]["source"] == "built-in text"
    ours = " ".join([*text.DOCUMENTS, *map(" ".join, text.CHATS)])
    words = " ".join(PASSAGES).split()
    assert not any(" ".join(words[n : n + 6]) in ours for n in range(len(words) - 5))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--use_weight_only", "--quantize int8"),
        ("--use_weight_only --weight_only_precision int8", "--quantize int8"),
        ("--weight_only_precision=int8", ""),
        ("--qformat int8_wo --awq_block_size 128", "--quantize int8"),
        ("--qformat=fp8 --kv_cache_dtype fp8", "--quantize fp8 --kv-cache-dtype fp8"),
        ("--awq_block_size 64 --qformat int4_awq", "--group-size 64 --quantize int4"),
        ("--qformat full_prec --tp_size 2", "--tp_size 2"),
    ],
)
def test_nvidias_spellings(theirs, ours):
    assert in_our_spelling(theirs.split()) == ours.split()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--use_weight_only --weight_only_precision int4", "nearest is --quantize int4"),
        ("--quantize gptq", "nearest is --quantize int4"),
        ("--qformat int8_sq", "nearest is --quantize fp8"),
        ("--use_fp8_rowwise", "nearest is --quantize fp8"),
        ("--kv_cache_dtype int8", "nearest is --kv-cache-dtype fp8"),
        ("--calib_size 32", "--calibration"),
        ("--use_weight_only --qformat fp8", "ask for different things"),
        ("--quantize int4 --group-size 32", "use one of 64, 128"),
        ("--quantize fp8 --group-size 64", "only to --quantize int4"),
        ("--quantize int8 --calibration x", "no effect"),
        ("--quantize fp8 --dtype float32", "--dtype bfloat16"),
        ("--quantize fp8 --calibration missing", "missing"),
        (
            "--quantize int4 --group-size 128 --tp-size 2",
            "--group-size 64, or --tp-size 1, or",
        ),
        ("--quantize int8 --tp-size 4", "use --tp-size 2 --pp-size 2, or --quantize fp8"),
    ],
)
def test_what_cannot_be_written_is_refused_with_what_can(refused, model, flags, expected):
    assert expected in refused("convert", "--model-dir", model, *flags.split())


def test_bad_samples_and_broken_weights_are_refused(refused, model, tmp_path):
    flags = ["--quantize", "int4", "--calibration", write_samples(tmp_path / "s", [[1, 131]])]
    assert "outside the vocabulary" in refused("convert", "--model-dir", model, *flags)
    broken = make_quantizable(tmp_path / "broken")
    with edited_tensors(broken / "model.safetensors") as tensors:
        tensors["model.layers.1.mlp.down_proj.weight"][3, 4] = torch.nan
    write_samples(tmp_path / "s")
    assert "NaN" in refused("convert", "--model-dir", broken, *flags)


@pytest.mark.slow_except("*convert --quantize*")
@pytest.mark.parametrize("tokenizer", ["missing", "damaged"])
@pytest.mark.parametrize(
    "words",
    ["convert --quantize fp8", "convert --kv-cache-dtype fp8", "merge --quantize fp8", "compare"],
)
def test_calibration_needs_a_tokenizer_or_ids(refused, model, words, tokenizer):
    shutil.copytree(model, "base")
    if tokenizer == "damaged":
        make_tokenizer(Path("base"))
        edit_json(Path("base/tokenizer.json"), model={"type": "BPE", "merges": [["no", "such"]]})
    said = refused(*words.split(), "--model-dir", "base")
    assert "no tokenizer that loads" in said
    assert '--calibration a file with {"input_ids"' in said


def test_a_long_sample_gets_no_warning_from_transformers(model, caplog, monkeypatch):
    make_tokenizer(shutil.copytree(model, Path("base")), model_max_length=16)
    Path("long.txt").write_text("the a " * 150)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    convert("base", quantize="fp8", calibration="long.txt")
    assert caplog.messages == []


def test_a_recipe_quantizes_again_only_when_its_samples_change(model):
    write_samples(Path("samples"))
    Path("r.yaml").write_text(
        f"model_dir: {model}\nconvert: {{quantize: fp8, calibration: samples}}"
    )

    def is_reused():
        return llmconv.run("r.yaml", until="convert").stages[0].reused

    assert [is_reused(), is_reused()] == [False, True]
    write_samples(Path("samples"), SAMPLES[1:])
    assert not is_reused()


@pytest.mark.slow_except("llama")
@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3"])
def test_a_merged_folder_in_fp8(cli, refused, tmp_path, family):
    model = make_quantizable(tmp_path / "base", family)
    live = make_adapter(tmp_path / "lora", model, strength=0.03).merge_and_unload()
    cache = ["--kv-cache-dtype", "fp8"] * (family != "phi3")
    quantizing = ["--quantize", "fp8", *cache, "--calibration", write_samples(Path("samples"))]
    cli("merge", "--adapter-dir", "lora", *quantizing, "--output-dir", "fp8")
    stored, name = load_file("fp8/model.safetensors"), "model.layers.1.self_attn.o_proj"
    decoded = stored[f"{name}.weight"].float() * stored[f"{name}.weight_scale"]
    assert torch.allclose(decoded, live.get_submodule(name).weight, rtol=0.07, atol=1e-4)
    if cache:
        shared = [stored[f"model.layers.0.self_attn.{part}_proj.weight_scale"] for part in "qkv"]
        assert shared[0] == shared[1] == shared[2]
    assert read_json(Path("fp8/hf_quant_config.json"))["quantization"]["quant_algo"] == "FP8"
    cli("validate", "--adapter-dir", "lora", "--merged-dir", "fp8")
    assert "quantized" in refused("convert", "--model-dir", "fp8")
    with edited_tensors(Path("fp8/model.safetensors")) as tensors:
        tensors[f"{name}.{'input' if cache else 'weight'}_scale"] /= 4
    words = ["validate", "--adapter-dir", "lora", "--merged-dir", "fp8", "--max-kl", 10]
    assert "layer 1, in attention" in cli(*words, code=1).out
