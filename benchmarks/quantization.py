"""Quantizes SmolLM2 beside NVIDIA's Model Optimizer, and measures memory on Falcon-7B's shapes."""

import argparse
import json
import os
import resource
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from huggingface_hub import snapshot_download
from run import HERE, LLMCONV, measure

from llmconv.files.folders import local_folder
from llmconv.trtllm.checkpoint import open_checkpoint
from llmconv.validate.executor.model import Executor
from llmconv.validate.golden.trace import Prompt
from llmconv.validate.stored.trtllm import decoded_rank

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_ids(model: str, folder: Path) -> torch.Tensor:
    """From Python's reference manual: 16 x 128 tokens to calibrate, and 8 x 256 others to score."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    chapters = [tokenizer.encode(topics[name][:4000]) for name in sorted(topics)]
    chapters = [ids for ids in chapters if len(ids) >= 256]
    scoring, calibration = [ids[:256] for ids in chapters[::2][:8]], chapters[1::2][:16]
    for name, rows in (("scoring", scoring), ("calibration", [ids[:128] for ids in calibration])):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return torch.tensor(scoring)


def simulated_logits(folder: Path, ids: torch.Tensor) -> torch.Tensor:
    checkpoint = open_checkpoint(local_folder(folder))
    executor = Executor(checkpoint.config, checkpoint.graph, [decoded_rank(checkpoint, 0)], None)
    return torch.stack(executor.run([Prompt(tuple(row), (0,)) for row in ids.tolist()]))


def cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def accuracy(modelopt_python: str, scratch: Path) -> None:
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    ids = write_ids(model, scratch)
    floats = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    expected = floats(ids).logits.log_softmax(-1)

    def kl(logits: torch.Tensor) -> float:
        return float((expected.exp() * (expected - logits.log_softmax(-1))).sum(-1).mean())

    print(
        "| Scheme | KL | modelopt's | Ratio | Before its export | CPU time | modelopt's | Ratio |"
    )
    print("|---" * 8 + "|")
    for scheme in ("fp8", "int4"):
        flags = ["--quantize", scheme, "--calibration", scratch / "calibration.jsonl"]
        seconds = -cpu_seconds_of_children()
        measure(
            [*LLMCONV, "convert", "--model-dir", model, "--output-dir", scratch / scheme, *flags]
        )
        seconds += cpu_seconds_of_children()
        measure([modelopt_python, HERE / "modelopt_quantize.py", model, scheme, scratch])
        ours, theirs = (
            kl(simulated_logits(scratch / n, ids)) for n in (scheme, f"modelopt-{scheme}")
        )
        before_export = kl(torch.load(scratch / "logits.pt"))
        their_seconds = float((scratch / "seconds").read_text())
        print(
            f"| {scheme} | {ours:.4f} | {theirs:.4f} | {ours / theirs:.2f} | {before_export:.4f} "
            f"| {seconds:.0f} s | {their_seconds:.0f} s | {seconds / their_seconds:.2f} |",
            flush=True,
        )


def memory(layers: int, scratch: Path) -> None:
    measure([sys.executable, HERE / "models.py", "falcon", layers, scratch])
    samples = scratch / "samples.jsonl"  # the model has no tokenizer, so these are 16 x 128 ids
    ids = torch.randint(transformers.FalconConfig().vocab_size, (16, 128)).tolist()
    samples.write_text("\n".join(map(json.dumps, ids)))
    for scheme in ("fp8", "int4"):
        paths = ["--model-dir", scratch / "base", "--output-dir", scratch / scheme]
        paths += ["--calibration", samples]
        seconds, peak = measure([*LLMCONV, "convert", *paths, "--quantize", scheme])
        print(f"Falcon, {layers} layers, {scheme}: {peak:.0f} MB, {seconds:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modelopt-python", help="without it, only memory is measured")
    parser.add_argument("--depths", type=int, nargs="*", default=[2, 8])
    parser.add_argument("--folder", type=Path, default=Path("out"))
    options, _ = parser.parse_known_args()  # `make bench` passes on run.py's arguments too
    options.folder.mkdir(parents=True, exist_ok=True)
    # Memory comes first: a child starts with its parent's resident size as its peak.
    for layers in options.depths:
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            memory(layers, Path(scratch))
    if options.modelopt_python:
        os.environ["OMP_NUM_THREADS"] = "1"  # idle threads spin, which would count as CPU time
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch, torch.no_grad():
            accuracy(options.modelopt_python, Path(scratch))


if __name__ == "__main__":
    main()
