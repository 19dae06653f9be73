"""Quantizes SmolLM2 beside llm-compressor, and times int4 beside its matrix products alone."""

import argparse
import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from run import HERE, LLMCONV, measure

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES, LENGTH = 16, 128
# A layer of Mistral-7B: the outputs and inputs of each group of fused matrices.
LAYER = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))


def cpu_time_and_memory(command: list[object]) -> tuple[float, float]:
    def used() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = used()
    _, megabytes = measure(command, synced=False)
    return used() - before, megabytes


def write_text(model: str, scratch: Path) -> None:
    """From Python's reference manual: 16 x 128 tokens to calibrate, and 4 x 512 others to score."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    ids = tokenizer.encode("\n".join(topics[name] for name in sorted(topics))).ids
    rows = {
        "calibration": [ids[start : start + LENGTH] for start in range(0, 40000, 40000 // SAMPLES)],
        "scoring": [ids[start : start + 512] for start in range(50000, 90000, 10000)],
    }
    for name, own in rows.items():
        (scratch / name).write_text("\n".join(map(json.dumps, own)))


def kl_of_weights(name: str, folders: list[Path], scoring: Path) -> list[float]:
    import torch
    import transformers

    from llmconv.files.folders import local_folder
    from llmconv.validate.subjects.merged import MergedSubject
    from llmconv.weights.torch_io import read_tensor

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids, found = torch.tensor(list(map(json.loads, scoring.read_text().splitlines()))), []
    with torch.no_grad():
        expected = model(ids).logits.log_softmax(-1)
        for folder in folders:
            (decoded,) = MergedSubject(local_folder(folder)).decoded
            for matrix in decoded.matrices:
                model.get_parameter(matrix).copy_(read_tensor(decoded, matrix))
            apart = expected - model(ids).logits.log_softmax(-1)
            found.append(float((expected.exp() * apart).sum(-1).mean()))
    return found


def beside_llm_compressor(python: str, model: str, scratch: Path) -> None:
    write_text(model, scratch)
    samples, costs, folders = scratch / "calibration", [], []
    for scheme in ("int4", "nvfp4"):
        folders += (ours := scratch / scheme), (theirs := scratch / f"theirs-{scheme}")
        flags = ["--quantize", scheme, *["--group-size", 64] * (scheme == "int4")]
        flags += ["--model-dir", model, "--calibration", samples, "--output-dir", ours]
        costs.append(cpu_time_and_memory([*LLMCONV, "merge", *flags]))
        peer = [python, HERE / "llm_compressor.py", model, scheme, samples, theirs]
        costs.append(cpu_time_and_memory(peer))
    # Only now: a child's peak memory starts from its parent's.
    kls = kl_of_weights(model, folders, scratch / "scoring")
    print("| Scheme | KL of the weights | CPU seconds | Peak MB |\n|---|---|---|---|")
    for first, scheme in ((0, "int4"), (2, "nvfp4")):
        ours, theirs = ((kls[n], *costs[n]) for n in (first, first + 1))
        pairs = zip(ours, theirs, (3, 0, 0), strict=True)
        cells = (f"{a:.{digits}f} against {b:.{digits}f} ({a / b:.2f})" for a, b, digits in pairs)
        print(f"| {scheme} | {' | '.join(cells)} |", flush=True)


def seconds_of_products() -> float:
    """The products that GPTQ needs for one layer. Symmetric and triangular ones count half."""
    import torch

    seconds = 0.0
    for outputs, inputs in LAYER:
        x, weights = torch.randn(SAMPLES * LENGTH, inputs), torch.randn(outputs, inputs)
        hessian, start = torch.zeros(inputs, inputs), time.process_time()
        x @ weights.T
        for first in range(0, inputs, 512):
            rows = slice(first, first + 512)
            hessian[rows, : rows.stop].addmm_(x[:, rows].T, x[:, : rows.stop])
            hessian[rows, :first] @ weights.T[:first]
        hessian.diagonal().add_(len(x))
        torch.linalg.cholesky(hessian)
        seconds += time.process_time() - start
    return seconds


def beside_products(layers: int, scratch: Path) -> str:
    measure([sys.executable, HERE / "models.py", "llama", layers, scratch])
    ids = [[(7919 * (LENGTH * n + i)) % 32000 for i in range(LENGTH)] for n in range(SAMPLES)]
    (samples := scratch / "ids").write_text("\n".join(map(json.dumps, ids)))
    flags = ["--model-dir", scratch / "base", "--adapter-dir", scratch / "adapter"]
    flags += ["--quantize", "int4", "--calibration", samples, "--output-dir", scratch / "out"]
    seconds, megabytes = cpu_time_and_memory([*LLMCONV, "merge", *flags])
    products = layers * seconds_of_products()
    return (
        f"int4, {layers} layers of Mistral-7B: {seconds:.0f} CPU seconds and {megabytes:.0f} MB; "
        f"its products alone take {products:.0f} ({seconds / products:.2f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", help="one with llmcompressor; else time the products")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--int4-layers", type=int, default=2)
    parser.add_argument("--folder", type=Path, default=Path("out"))
    options, _ = parser.parse_known_args()  # `make bench` passes on run.py's arguments too
    options.folder.mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = "1"  # idle threads spin, which would count as CPU time
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        if options.peer_python:
            beside_llm_compressor(options.peer_python, options.model, Path(scratch))
        else:
            print(beside_products(options.int4_layers, Path(scratch)))


if __name__ == "__main__":
    main()
