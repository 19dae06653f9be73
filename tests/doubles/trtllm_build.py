"""A double of trtllm-build: its options, its log lines and its files. Its "engines" are copies of
the checkpoint's rank files, which only the double of the runner can run."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from build_options import ALIASES, OPTIONS, SEVERAL_VALUES
from double_log import record, setting
from double_machine import first_cuda_device, log, start


def parse():
    parser = argparse.ArgumentParser(prog="trtllm-build")
    kinds = {"str": {}, "int": {"type": int}, "flag": {"action": "store_true"}}
    for kind, names in OPTIONS.items():
        for name in names.split():
            flags = [f"--{alias}" for alias in (name, ALIASES.get(name)) if alias]
            several = {"nargs": "+"} if name in SEVERAL_VALUES else {}
            parser.add_argument(*flags, **kinds.get(kind, {"choices": kind.split()}), **several)
    return parser.parse_args()


def version_of(package):
    from importlib import metadata

    return next((found.version for found in metadata.distributions(name=package)), "")


start()
args, behaviour, gpu = parse(), setting("build"), first_cuda_device()
checkpoint, output = Path(args.checkpoint_dir), Path(args.output_dir or "engine_outputs")
timings = f"{gpu['name']}, TensorRT {version_of('tensorrt')}"
cached = bool(args.input_timing_cache and Path(args.input_timing_cache).exists())
record(
    "build",
    arguments=sys.argv[1:],
    reused_cache=cached,
    gpu=gpu["name"],
    variables={k: v for k, v in os.environ.items() if k.startswith(("OMPI", "PMI", "SLURM"))},
    in_checkpoint=sorted(os.listdir(checkpoint)),
    in_output=sorted(os.listdir(output)) if output.exists() else [],
)
if cached and Path(args.input_timing_cache).read_text() != timings:
    sys.exit("Timing cache header mismatch")
config = json.loads((checkpoint / "config.json").read_text())
if config.get("runtime_defaults"):  # as users report of the real one
    raise TypeError("cannot pickle 'RuntimeDefaults' object")
total = args.max_seq_len or config["max_position_embeddings"]
build = {
    "max_batch_size": args.max_batch_size or 2048,
    "max_input_len": min(args.max_input_len or 1024, total),
    "max_seq_len": total,
    "max_num_tokens": args.max_num_tokens or 8192,
    "gather_context_logits": args.gather_context_logits or args.gather_all_token_logits,
    "gather_generation_logits": args.gather_generation_logits or args.gather_all_token_logits,
    "kv_cache_type": args.kv_cache_type or "paged",
    "plugin_config": {
        "gpt_attention_plugin": args.gpt_attention_plugin or "auto",
        "gemm_plugin": args.gemm_plugin,
        "context_fmha": args.context_fmha != "disable",
        "remove_input_padding": args.remove_input_padding != "disable",
        "lora_plugin": args.lora_plugin,
    },
    "lora_config": {
        "max_lora_rank": args.max_lora_rank or 64,
        "lora_target_modules": args.lora_target_modules or [],
    },
}
if args.lora_plugin and not (args.lora_target_modules or args.lora_dir):
    raise ValueError("lora_target_modules is empty")
output.mkdir(parents=True, exist_ok=True)
engine = {
    "version": version_of("tensorrt_llm"),
    "pretrained_config": config,
    "build_config": build,
}
(output / "config.json").write_text(json.dumps(engine))
has_fused_kernel = config["dtype"] != "float32" and not (
    gpu["compute_cap"] == "10.0" and config.get("position_embedding_type") == "alibi"
)

for rank in range(config["mapping"]["world_size"]):
    if message := setting("says"):
        log(message, "WARNING")
    if args.context_fmha != "disable" and not has_fused_kernel:
        log("Fall back to unfused MHA", "WARNING")
    log("Total time of constructing network from module object 0.1 seconds")
    log("Build TensorRT engine Unnamed Network 0")
    if behaviour == "fails":
        raise RuntimeError("Engine building failed, please check error log.")
    if behaviour == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if behaviour == "hangs":
        deaf = "import signal, time; signal.signal(15, signal.SIG_IGN); time.sleep(120)"
        record("hanging", worker=subprocess.Popen([sys.executable, "-c", deaf]).pid)
        time.sleep(120)
    if behaviour == "skips a rank" and rank:
        continue
    log("Total time of building Unnamed Network 0: 00:00:01")
    if rank == 0:
        Path(args.output_timing_cache or "model.cache").write_text(timings)
    shutil.copyfile(checkpoint / f"rank{rank}.safetensors", output / f"rank{rank}.engine")
log("Total time of building all engines: 00:00:02")
