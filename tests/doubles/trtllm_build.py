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
from importlib import metadata
from pathlib import Path

from build_options import ALIASES, OPTIONS, SEVERAL_VALUES
from double_log import record, setting


def parse():
    parser = argparse.ArgumentParser(prog="trtllm-build")
    kinds = {"str": {}, "int": {"type": int}, "flag": {"action": "store_true"}}
    for kind, names in OPTIONS.items():
        for name in names.split():
            flags = [f"--{alias}" for alias in (name, ALIASES.get(name)) if alias]
            several = {"nargs": "+"} if name in SEVERAL_VALUES else {}
            parser.add_argument(*flags, **kinds.get(kind, {"choices": kind.split()}), **several)
    return parser.parse_args()


def log(text, level="I"):
    print(f"[01/01/2026-00:00:00] [TRT-LLM] [{level}] {text}", flush=True)


if setting("build") == "no driver":
    sys.exit("ImportError: libcuda.so.1: cannot open shared object file")
args, behaviour = parse(), setting("build")
cached = bool(args.input_timing_cache and Path(args.input_timing_cache).exists())
record("build", arguments=sys.argv[1:], reused_cache=cached)
checkpoint, output = Path(args.checkpoint_dir), Path(args.output_dir or "engine_outputs")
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
        "remove_input_padding": args.remove_input_padding != "disable",
    },
}
output.mkdir(parents=True, exist_ok=True)
engine = {
    "version": metadata.version("tensorrt_llm"),
    "pretrained_config": config,
    "build_config": build,
}
(output / "config.json").write_text(json.dumps(engine))

for rank in range(config["mapping"]["world_size"]):
    if message := setting("says"):
        log(message, "W")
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
        Path(args.output_timing_cache or "model.cache").write_text("timings")
    shutil.copyfile(checkpoint / f"rank{rank}.safetensors", output / f"rank{rank}.engine")
log("Total time of building all engines: 00:00:02")
