"""Measures how far llama.cpp is from the reference, for the demo's model in each file type.

It needs `llama-server` on the PATH, and the adapter and merged folder that `make demo` leaves.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

import llmconv
from llmconv.text import figure

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from support.llama_cpp import llama_server, write_gguf  # noqa: E402

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHECKS = ("kl", "kl_decode", "max_logit_error", "top1_agreement", "adapter_missing_in_logits")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--demo", type=Path, default=ROOT / "out/demo")
    parser.add_argument("--max-kl", type=float, default=0.02, help="for a second, wider check")
    options = parser.parse_args()
    base = Path(snapshot_download(BASE, allow_patterns=["*.json", "model.safetensors"]))
    merged = options.demo / "merged"
    servers = [("merged", merged, file_type) for file_type in ("f16", "bf16", "q8_0", "q4_0")]
    print(f"| Server | {' | '.join(CHECKS)} | Verdict |\n{'|---' * (len(CHECKS) + 2)}|")
    with tempfile.TemporaryDirectory() as scratch:
        golden = Path(scratch) / "golden.safetensors"
        llmconv.golden(model_dir=BASE, adapter_dir=options.demo / "adapter", output=golden)
        for name, folder, file_type in [*servers, ("bare base", base, "bf16")]:
            with llama_server(write_gguf(folder, Path(scratch) / "model.gguf", file_type)) as url:
                result = llmconv.validate(golden=golden, url=url)
                print_row(f"{name}, {file_type}", result)
                if not result.verified:
                    result = llmconv.validate(golden=golden, url=url, max_kl=options.max_kl)
                    print_row(f"the same, `--max-kl {options.max_kl}`", result)


def print_row(label: str, result: llmconv.ValidationResult) -> None:
    cells = {
        check.name: f"{figure(check.value)} ({figure(check.bound)})" for check in result.checks
    }
    values = " | ".join(cells.get(name, "not run") for name in CHECKS)
    print(f"| {label} | {values} | {result.verdict}, as {result.precision} |", flush=True)


if __name__ == "__main__":
    main()
