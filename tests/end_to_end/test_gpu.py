"""Everything that needs a GPU, on tiny models: `make test-gpu`. It ends with a table of outcomes.

A case is skipped only for what llmconv knows beforehand that this machine lacks. Any other error
is a failure, and the run goes on. Builds and runtimes get a process and a time limit of their own.
"""

import json
import subprocess
from pathlib import Path

import pytest
import torch
from support.gpu_table import Table
from support.models import FAMILIES, make_adapter, make_model
from support.processes import LLMCONV
from support.quantized import write_samples

import llmconv
from llmconv import runtimes
from llmconv.files.folders import local_folder
from llmconv.kernels import EXPERT_SCHEMES
from llmconv.schemes import CHECKPOINT_SCHEMES, FOLDER_SCHEMES, named_scheme
from llmconv.text import figure
from llmconv.trtllm.checkpoint import open_checkpoint
from llmconv.trtllm.machine import visible_gpus
from llmconv.trtllm.shapes import kernels_for
from llmconv.validate.subjects.served_folder import ServedFolder

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
TIMEOUT = 900
ENGINES, BACKEND = "build, validate an engine", "validate --runtime trtllm"  # doctor's stages
# Sizes that every kernel takes, on one GPU or two. Each family gets those of the second table that
# its tiny config has.
SIZES = {"hidden_size": 256, "vocab_size": 512, "max_position_embeddings": 256}
FAMILY_SIZES = {
    **dict.fromkeys(("intermediate_size", "ffn_dim", "shared_expert_intermediate_size"), 512),
    **dict.fromkeys(("moe_intermediate_size", "max_seq_len"), 256),
    **dict.fromkeys(("head_dim", "sliding_window", "window_size"), 64),
    "rotary_dim": 32,
}
OWN_SIZES = {"gemma2": {"head_dim": 128}, "gpt_neox": {"intermediate_size": 1024}}
IN_THE_BACKEND = ["gemma3_text", "llama", "mistral", "mixtral", "phi3", "starcoder2"]
IN_THE_BACKEND += ["qwen2", "qwen2_moe", "qwen3", "qwen3_moe"]


def case(family, **options):
    """A family and the options of its conversion, named as a user would type them."""
    given = {name: value for name, value in options.items() if value}
    flags = [f"--{name.replace('_', '-')} {value}" for name, value in given.items()]
    return pytest.param(family, given, id=" ".join([family, *flags]))


@pytest.fixture(scope="module", autouse=True)
def stages(request):
    doctor = llmconv.doctor()
    request.config.pluginmanager.register(Table(doctor))
    return {stage.name: stage for stage in doctor.stages}


@pytest.fixture
def needs(stages):
    """Skips unless this stage of `doctor` is ready, on enough GPUs. Returns the GPUs to be used."""

    def check(stage, count=1):
        if not stages[stage].ok:
            pytest.skip(stages[stage].detail)
        if len(gpus := visible_gpus()) < count:
            pytest.skip(f"needs {count} GPUs")
        return gpus[:count]

    return check


@pytest.fixture
def verify(record_property):
    """Checks that a subject is verified as the fine-tune, and notes its figures for the table."""

    def check(**subject):
        result = llmconv.validate(adapter_dir="lora", timeout=TIMEOUT, **subject)
        shown = [c for c in result.checks if not c.passed or c.name in ("kl", "greedy_margin")]
        figures = [f"{c.name} {figure(c.value)}, bound {figure(c.bound)}" for c in shown]
        detail = "; ".join([result.summary, *figures, *result.causes])
        if not result.verified:
            pytest.fail(detail)
        record_property("detail", detail)

    return check


def make_fine_tune(family, options):
    """Writes `base` and `lora`. Returns the options, with calibration data if they need it."""
    own = {key: size for key, size in FAMILY_SIZES.items() if key in FAMILIES[family]}
    sizes = SIZES | own | OWN_SIZES.get(family, {})
    base = make_model(Path("base").absolute(), family, std=0.05, **sizes)
    make_adapter(Path("lora"), base, strength=0.05)
    scheme = named_scheme(options.get("quantize"), None, options.get("kv_cache_dtype"))
    if not scheme.is_calibrated:
        return options
    ids = torch.randint(3, 512, (16, 128), generator=torch.Generator().manual_seed(0))
    return options | {"calibration": write_samples(Path("samples.jsonl"), ids.tolist())}


def world_size(options):
    return options.get("tp_size", 1) * options.get("pp_size", 1)


def build(gpus, **options):
    config = open_checkpoint(local_folder("trt_ckpt")).config
    for gpu in gpus:
        if lacking := kernels_for(config).lacking_on(gpu.sm):
            pytest.skip(f"the {gpu.name} cannot run {lacking}")
    llmconv.build(gather_context_logits=config.mapping.pp_size == 1, timeout=TIMEOUT, **options)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *map(case, sorted(FAMILIES)),
        case("llama", dtype="float16"),
        *(case(family, tp_size=2) for family in ("falcon", "gptj", "llama", "mistral", "mixtral")),
        case("llama", pp_size=2),
        case("qwen2_moe", tp_size=2, moe_ep_size=2),
        *(case("llama", quantize=name) for name in CHECKPOINT_SCHEMES),
        *(case("llama", quantize=name, tp_size=2) for name in CHECKPOINT_SCHEMES),
        *(case("llama", quantize=name, kv_cache_dtype="fp8") for name in (None, "fp8", "nvfp4")),
        *(case("mixtral", quantize=name) for name in EXPERT_SCHEMES),
        *(case("qwen2_moe", quantize=name) for name in EXPERT_SCHEMES),
        *(case("mixtral", quantize=name, tp_size=2) for name in EXPERT_SCHEMES),
        case("qwen3_moe", quantize="fp8", kv_cache_dtype="fp8", tp_size=2, moe_ep_size=2),
    ],
)
def test_engine(needs, verify, family, options):
    gpus = needs(ENGINES, world_size(options))
    llmconv.convert(adapter_dir="lora", **make_fine_tune(family, options))
    build(gpus)
    verify(engine_dir="trt_engine")


def test_engine_without_its_adapter_is_a_mismatch(needs, record_property):
    """The other rows mean something only if the check can fail."""
    gpus = needs(ENGINES)
    llmconv.convert(model_dir="base", **make_fine_tune("llama", {}))
    build(gpus)
    result = llmconv.validate(adapter_dir="lora", engine_dir="trt_engine", timeout=TIMEOUT)
    assert result.verdict == "mismatch", result.summary
    record_property("detail", result.summary)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        case("llama"),
        case("qwen3"),
        case("llama", tp_size=2),
        *(case("llama", quantize=name) for name in ("int8", "fp8", "int4")),
    ],
)
def test_run_time_lora(needs, verify, family, options):
    gpus = needs(ENGINES, world_size(options))
    llmconv.convert(model_dir="base", **make_fine_tune(family, options))
    llmconv.export_lora(adapter_dir="lora")
    build(gpus, lora_dir="trt_lora")
    verify(engine_dir="trt_engine", lora_dir="trt_lora/lora")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *map(case, IN_THE_BACKEND),
        case("llama", tp_size=2),
        *(case("llama", quantize=name) for name in FOLDER_SCHEMES),
        case("llama", quantize="fp8", kv_cache_dtype="fp8"),
        *(case("qwen3_moe", quantize=name) for name in ("fp8", "fp8-block", "nvfp4")),
    ],
)
def test_pytorch_backend(needs, verify, family, options):
    gpus = needs(BACKEND, world_size(options))
    merging = make_fine_tune(family, {k: v for k, v in options.items() if k != "tp_size"})
    merging |= {"runtime": "trtllm"} if "quantize" in options else {}
    folder = llmconv.merge(adapter_dir="lora", **merging).output_dir
    served = ServedFolder.of(local_folder(folder))
    headers = served.config, served.side_header
    for gpu in gpus:
        if not runtimes.runs_on("trtllm", *headers, gpu.sm):
            needed = runtimes.gpus_for("trtllm", *headers)
            pytest.skip(f"the {gpu.name} cannot run this folder, whose kernels are for {needed}")
    verify(merged_dir=folder, runtime="trtllm", tp_size=len(gpus))


def on_the_device(*words):
    """Runs a command in its own process, since one CUDA error spoils every later call."""
    arguments = [*LLMCONV, *words, "--adapter-dir", "lora", "--device", DEVICE, "--json"]
    ran = subprocess.run(arguments, capture_output=True, text=True, timeout=TIMEOUT)
    if ran.returncode:
        said = json.loads(ran.stdout)["summary"] if '"summary"' in ran.stdout else ran.stderr[-300:]
        pytest.fail(f"{words[0]} exited {ran.returncode}: {said}")
    return json.loads(ran.stdout)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", "convert"),
        ("mixtral", "convert --quantize fp8 --kv-cache-dtype fp8"),
        ("llama", "convert --quantize int4"),
        ("qwen3_moe", "merge --quantize nvfp4"),
    ],
)
def test_device_cuda(record_property, family, flags):
    """Calibration, GPTQ and the reference run on the GPU. The subject runs on the CPU."""
    if DEVICE == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch sees no CUDA device")
    samples = make_fine_tune(family, {"quantize": "fp8"})["calibration"]
    calibrating = ["--calibration", samples] if "--quantize" in flags else []
    on_the_device(*flags.split(), *calibrating, "--output-dir", "out")
    subject = "--merged-dir" if flags.startswith("merge") else "--checkpoint-dir"
    record_property("detail", on_the_device("validate", subject, "out")["summary"])
