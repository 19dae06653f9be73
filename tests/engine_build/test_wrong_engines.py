"""Layouts and GPUs on which an engine would be wrong, by TensorRT-LLM's source. None is built."""

import re
from pathlib import Path

import pytest
from support.checkpoints import planned
from support.models import edit_json, make_model, read_json
from support.quantized import make_quantizable
from support.sparse import REAL_MODELS, sparse_model

import llmconv
from llmconv.build.plan import for_gpu
from llmconv.convert.families import describe
from llmconv.convert.gpu_needs import kernels_of
from llmconv.convert.layouts import stage_counts
from llmconv.files.folders import local_folder
from llmconv.schemes import SCHEMES
from llmconv.validate.subjects.engine import EngineSubject

GEMMA_2, GEMMA_3 = [4096, 8192], [1024] * 5 + [8192]
CAPPED = {"architecture": "Gemma2ForCausalLM", "attn_logit_softcapping": 50.0}
FP8 = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
ENGINE = Path("trt_engine/config.json")
VALIDATE = ["validate", "--model-dir", "model", "--engine-dir", "trt_engine"]


def builds(**changes):
    try:
        planned(vocab_size=840 * 300, **changes)  # no layout pads this vocabulary
    except llmconv.InputError:
        return False
    return True


def edit_engine(section, **changes):
    edit_json(ENGINE, **{section: read_json(ENGINE)[section] | changes})


def built_on(capability):
    edit_json(Path("trt_engine/llmconv.json"), gpu={"name": "G", "compute_capability": capability})


@pytest.mark.parametrize(
    ("family", "layers", "right"),
    [
        pytest.param("gemma2", 26, [], id="gemma-2-2b"),
        pytest.param("gemma2", 42, [3, 7], id="gemma-2-9b"),
        pytest.param("gemma2", 46, [], id="gemma-2-27b"),
        pytest.param("gemma3_text", 34, [], id="gemma-3-4b"),
        pytest.param("gemma3_text", 48, [2, 4, 8], id="gemma-3-12b"),
        pytest.param("gemma3_text", 62, [], id="gemma-3-27b"),
    ],
)
def test_the_stages_that_suit_each_gemma(family, layers, right):
    windows = GEMMA_2 if family == "gemma2" else GEMMA_3
    model = {"num_hidden_layers": layers, "llmconv_attention_windows": windows}
    assert [n for n in range(2, 9) if builds(pp_size=n, **model)] == right
    assert all(builds(pp_size=n, options={"max_seq_len": windows[0]}, **model) for n in range(2, 9))
    spec = describe({"model_type": family, "num_hidden_layers": layers}, "its config")
    assert [n for n in stage_counts(spec) if 1 < n <= 8] == right


def test_a_stage_needs_every_size_and_one_window_suits_any_stages():
    # The last stage repeats the first's start, but has no global layer.
    assert not builds(pp_size=2, num_hidden_layers=11, llmconv_attention_windows=GEMMA_3)
    assert not builds(
        pp_size=2, num_hidden_layers=42, runtime_defaults={"max_attention_window": GEMMA_2}
    )
    assert builds(pp_size=5, llmconv_attention_windows=[4096])


@pytest.mark.parametrize(("ranks", "stages"), [(1, 2), (1, 4), (1, 5), (2, 2), (2, 3)])
def test_the_layout_that_a_refusal_names_builds(ranks, stages):
    gemma = {"num_hidden_layers": 42, "vocab_size": 256000, "llmconv_attention_windows": GEMMA_2}
    with pytest.raises(llmconv.InputError) as refusal:
        planned(tp_size=ranks, pp_size=stages, **gemma)
    named = re.search(r"--tp-size (\d+) --pp-size (\d+)", refusal.value.fix)
    assert planned(tp_size=int(named[1]), pp_size=int(named[2]), **gemma).windows == GEMMA_2


def test_inspect_offers_gemma_2_no_wrong_stages_and_no_b200():
    sparse_model(Path("model"), *REAL_MODELS["gemma-2-9b"])
    facts = llmconv.inspect("model", gpu_memory=1).facts
    assert (facts["pp_sizes"], facts["max_pp_size"]) == ([1, 3, 7, 21], 21)
    assert {row["pp_size"] for row in facts["capacity"]["layouts"]} == {1}
    result = llmconv.inspect("model", gpu="B200")
    assert (result.facts["capacity"]["layouts"], result.next_command) == ([], None)
    spec = describe(read_json(Path("model/config.json")), "its config")
    assert kernels_of(spec, SCHEMES["fp8"]).gpus == ("L4", "L40S", "H100", "H200")


def test_wrong_stages_from_the_checkpoint_to_the_engine(cli, refused, doubles):
    make_model(Path("model"), "gemma3_text", vocab_size=132)
    said = cli("convert", "--model-dir", "model", "--pp-size", 2).err
    assert "unless --max-seq-len is at most 8" in said
    assert "build with --max-seq-len 8, or convert again with --tp-size 2" in refused("build")
    assert llmconv.inspect("trt_ckpt").next_command is None
    short = llmconv.inspect("trt_ckpt", gpu="L4", max_seq_len=8)
    cli(*short.next_command.split()[1:])
    assert llmconv.inspect("trt_engine").facts["serve_command"]
    edit_engine("build_config", max_seq_len=160)
    for name in ("serve.yaml", "llmconv.json"):
        Path("trt_engine", name).unlink()
    assert "windows would be wrong with PP 2" in refused(*VALIDATE)
    result = llmconv.inspect("trt_engine")
    assert (result.facts["serve_command"], result.next_command) == (None, None)
    Path("r.yaml").write_text("model_dir: model\nconvert: {pp_size: 2}")
    assert "windows would be wrong with PP 2" in refused("run", "r.yaml")


@pytest.mark.parametrize("sm", [120, 121])
def test_int4_in_groups_is_refused_on_sm120(sm):
    for algorithm in ("W4A16_AWQ", "W4A8_AWQ", "W4A16_GPTQ"):
        plan = planned(quantization={"quant_algo": algorithm})
        assert for_gpu(plan, "H100", 90) == plan
        with pytest.raises(llmconv.MachineError, match="--quantize int8 or fp8"):
            for_gpu(plan, "RTX 5090", sm)
    for algorithm in ("W8A16", "W4A16", "FP8"):
        plan = planned(quantization={"quant_algo": algorithm})
        assert for_gpu(plan, "RTX 5090", sm) == plan


@pytest.mark.parametrize(
    ("changes", "capability", "said"),
    [
        (
            {"quantization": {"quant_algo": "W4A16_AWQ"}},
            "12.0",
            "cannot run INT4 weights in groups",
        ),
        (CAPPED | {"head_size": 128}, "10.0", "cannot run attention with a soft cap"),
    ],
)
def test_an_engine_for_a_gpu_that_runs_it_wrongly(cli, refused, doubles, changes, capability, said):
    llmconv.convert(model_dir=make_quantizable(Path("model")))
    llmconv.build()
    edit_engine("pretrained_config", **changes)
    assert llmconv.inspect("trt_engine").facts["serve_command"]
    built_on(capability)
    assert said in llmconv.inspect("trt_engine").facts["cannot_serve"]
    assert said in refused(*VALIDATE)
    Path("trt_engine/llmconv.json").unlink()
    doubles.set(capability=capability)
    with pytest.raises(llmconv.MachineError, match=said):
        EngineSubject(local_folder("trt_engine"), timeout=1, has_budget=True).check_machine()


def test_an_engine_of_an_older_release_or_beyond_its_positions_gets_no_serve_command(doubles, base):
    llmconv.convert(model_dir=base)
    llmconv.build()
    edit_json(ENGINE, version="1.1.0")
    assert "TensorRT-LLM 1.1.0" in llmconv.inspect("trt_engine").facts["cannot_serve"]
    edit_engine("build_config", max_seq_len=161)
    assert "160 positions" in llmconv.inspect("trt_engine").facts["cannot_serve"]


def test_a_soft_cap_needs_its_own_kernels():
    with pytest.raises(llmconv.InputError, match="they take 128, 256"):
        planned(head_size=64, **CAPPED)
    with pytest.raises(
        llmconv.MachineError, match=r"build on one of L4, A10G, L40S, A100, H100, H200$"
    ):
        for_gpu(planned(**CAPPED), "B200", 100)
    uncapped = planned(head_size=64, **CAPPED | {"attn_logit_softcapping": None})
    assert for_gpu(uncapped, "B200", 100) == uncapped


@pytest.mark.parametrize("sm", [89, 120])
def test_a_soft_cap_keeps_prompt_attention_out_of_fp8(sm):
    flags = for_gpu(planned(**CAPPED, **FP8), "G", sm).flags
    assert flags["--use_fp8_context_fmha"] == flags["--use_paged_context_fmha"] == ["disable"]
    assert "--use_fp8_context_fmha" not in planned(**FP8).flags
    insisting = planned({"extra_args": ["--use_fp8_context_fmha", "enable"]}, **CAPPED, **FP8)
    assert for_gpu(insisting, "H100", 90) == insisting
    with pytest.raises(llmconv.MachineError, match="no FP8 attention kernel with a soft cap"):
        for_gpu(insisting, "G", sm)


def test_quantizing_a_dense_class_raises_no_alarm(cli):
    model = make_quantizable(Path("model"), "granite")
    words = ["convert", "--model-dir", model, "--quantize", "int8", "--dry-run", "--json"]
    assert cli(*words).json["warnings"] == []
