"""`export-triton`. Its configs are parsed with NVIDIA's own definition, from tritonclient."""

import os
import shutil
from pathlib import Path

import pytest
import yaml
from google.protobuf import text_format
from hypothesis import given, strategies
from support.models import edit_json, make_adapter, make_model, make_tokenizer, read_json
from support.quantized import write_samples
from tritonclient.grpc import model_config_pb2 as schema

import llmconv
from llmconv.triton.pbtxt import to_pbtxt

pytestmark = pytest.mark.any_libraries

EXPORT = "export-triton"
MANIFEST = Path("trt_engine/llmconv.json")


@pytest.fixture
def build(doubles):
    def built(family="llama", lora=False, convert=None, **options):
        base = make_model(Path("base").absolute(), family, num_attention_heads=2, head_dim=128)
        make_tokenizer(base, chat_template="{{ messages[0].content }}")
        llmconv.convert(model_dir=base, **convert or {})
        flags = ["--lora_plugin", "auto", "--lora_target_modules", "attn_q", "--max_lora_rank", "8"]
        llmconv.build(extra_args=flags * lora, **options)

    return built


def config_of(model, repository="triton_repo"):
    text = Path(repository, model, "config.pbtxt").read_text()
    return text_format.Parse(text, schema.ModelConfig())


def parameters_of(model="tensorrt_llm", repository="triton_repo"):
    return {key: v.string_value for key, v in config_of(model, repository).parameters.items()}


def test_a_plain_engine(cli, refused, build):
    build(max_batch_size=3, max_seq_len=100)
    out = cli(EXPORT).out
    assert out.endswith("next: tritonserver --model-repository=triton_repo\n")
    assert '/v2/models/text/generate -d \'{"text_input": "Hello", "chat": true' in out
    engine = config_of("tensorrt_llm")
    assert (engine.backend, engine.max_batch_size) == ("tensorrtllm", 3)
    assert parameters_of() == {
        "gpt_model_type": "inflight_fused_batching",
        "gpt_model_path": str(Path("trt_engine").absolute()),
        "exclude_input_in_output": "true",
        "enable_kv_cache_reuse": "true",
        "tokenizer_dir": "",
        "xgrammar_tokenizer_info_path": "",
        "guided_decoding_backend": "",
    }
    for name, streams in (("tensorrt_llm", True), ("text", False), ("text_stream", True)):
        config = config_of(name)
        assert (config.name, config.model_transaction_policy.decoupled) == (name, streams)
        assert any(Path("triton_repo", name, "1").iterdir())
        assert not [tensor for tensor in config.input if "lora" in tensor.name]
    assert parameters_of("text").items() >= {"max_seq_len": "100", "max_prompt_len": "99"}.items()
    assert "already exists" in refused(EXPORT)
    cli(EXPORT, "--force")
    assert "holds the input" in refused(EXPORT, "--output-dir", "trt_engine", "--force")


def test_windows_that_differ_by_layer_on_two_ranks(cli, build):
    build("gemma2", convert={"tp_size": 2})
    result = cli(EXPORT, "--engine-path", "/models/my engine", "--json").json
    assert result["next_command"].endswith("server.py --world_size=2 --model_repo=triton_repo")
    served = yaml.safe_load(Path("trt_engine/serve.yaml").read_text())["kv_cache_config"]
    found = parameters_of()
    windows = [int(size) for size in found["max_attention_window_size"].split(",")]
    assert windows == served["max_attention_window"] == [8, 160]
    assert found["enable_kv_cache_reuse"] == "false"
    assert found["gpt_model_path"] == parameters_of("text")["engine_path"] == "/models/my engine"


@pytest.mark.parametrize(
    ("dtype", "declared"), [("bfloat16", schema.TYPE_BF16), ("float16", schema.TYPE_FP16)]
)
def test_adapters_have_the_engines_dtype_and_the_cache_of_serve_yaml(cli, build, dtype, declared):
    build(lora=True, convert={"dtype": dtype})
    options = Path("trt_engine/serve.yaml")
    sizes = {"num_device_module_layer": 400_000, "num_host_module_layer": 900_000}
    options.write_text(yaml.safe_dump({"peft_cache_config": sizes, "cuda_graphs": True}))
    ran = cli(EXPORT, "--gpu-memory", 1)
    assert "does not carry its cuda_graphs" in ran.err
    for model in ("tensorrt_llm", "text", "text_stream"):
        assert {t.name: t.data_type for t in config_of(model).input}["lora_weights"] == declared
    found, unit = parameters_of(), (64 + 256) * 2
    assert found["lora_cache_max_adapter_size"] == "8"
    assert int(found["lora_cache_host_memory_bytes"]) == 900_000 * unit
    # The share is of the free memory, which is less than the whole GPU.
    share = float(found["lora_cache_gpu_memory_fraction"])
    assert 400_000 * unit / 2**30 < share < 400_000 * unit / (0.85 * 2**30)


def test_a_window_that_triton_would_shrink_is_refused(cli, refused, build, doubles):
    build("gemma2")
    os.truncate("trt_engine/rank0.engine", 700_000)  # the KV cache needs 328 kB more
    assert "would shrink the attention windows" in refused(EXPORT, "--gpu-memory", "1MiB")
    doubles.set(mebibytes=1)
    cli(EXPORT, "--output-dir", "for_the_gpu_that_built_it")
    edit_json(MANIFEST, gpu={"name": "Test Double", "compute_capability": "9.0"})
    assert "does not fit" in refused(EXPORT)
    doubles.set(gpus=0)
    assert "--gpu-memory" in refused(EXPORT)
    cli(EXPORT, "--gpu-memory", 24)


def test_another_tools_engine_needs_no_gpu_memory_without_windows(cli, build, doubles):
    build()
    MANIFEST.unlink()
    doubles.set(gpus=0)
    cli(EXPORT)


def test_what_the_text_models_or_the_engine_could_not_serve(refused, build):
    build("gemma2")
    assert "must be absolute" in refused(EXPORT, "--engine-path", "trt_engine")
    assert "is a TensorRT-LLM checkpoint" in refused(EXPORT, "--engine-dir", "trt_ckpt")
    MANIFEST.unlink()  # as if another tool had built it
    Path("trt_engine/generation_config.json").unlink()
    assert "cp HF_MODEL/generation_config.json trt_engine/generation_config.json" in refused(EXPORT)
    own_code = {"AutoTokenizer": ["mine.Tokenizer", None]}
    edit_json(Path("trt_engine/tokenizer/tokenizer_config.json"), auto_map=own_code)
    assert "names its own code" in refused(EXPORT)
    shutil.rmtree("trt_engine/tokenizer")
    assert "has no tokenizer" in refused(EXPORT)
    Path("trt_engine/serve.yaml").write_text("{}")
    assert "does not have the model's attention windows" in refused(EXPORT)


@given(strategies.text(strategies.characters(codec="utf-8") | strategies.sampled_from('"\\\n#7')))
def test_any_text_stays_text(text):
    written = to_pbtxt({"parameters": [{"key": "path", "value": {"string_value": text}}]})
    assert text_format.Parse(written, schema.ModelConfig()).parameters["path"].string_value == text


def test_a_recipe_ends_with_the_repository(cli, refused, doubles, forked, base):
    write_samples(Path("prompts"), [list(range(5, 25))])
    make_adapter(Path("lora"), base)
    checks = "validate: {prompts: prompts}\nvalidate_engine: {prompts: prompts}\n"
    Path("r.yaml").write_text(f"adapter_dir: lora\noutput_dir: out\n{checks}export_triton:\n")
    assert "has no tokenizer" in refused("run", "r.yaml")
    make_tokenizer(base)

    def last_stage(**options):
        result = llmconv.run("r.yaml", **options)
        stage = result.stages[-1]
        return stage.stage, stage.verdict, stage.reused, result.next_command.split()[0]

    assert last_stage(dry_run=True) == (EXPORT, "planned", False, "llmconv")
    assert last_stage(until="validate-engine") == (EXPORT, "not run", False, "trtllm-serve")
    assert last_stage() == (EXPORT, "done", False, "tritonserver")
    assert last_stage() == (EXPORT, "done", True, "tritonserver")
    assert read_json(Path("out/triton_repo/llmconv.json"))["kind"] == "triton"
    assert last_stage(overrides={"export_triton.engine_path": "/e"})[1:3] == ("done", False)
    assert parameters_of(repository="out/triton_repo")["gpt_model_path"] == "/e"
    assert last_stage(overrides={"export_triton": ""})[0] == "validate-engine"
    doubles.set(runner="loses a layer")
    stages = llmconv.run("r.yaml", overrides={"build.max_batch_size": 2}).stages
    assert [stage.verdict for stage in stages[-2:]] == ["mismatch", "not run"]
