"""Time and peak memory of validating a Falcon-7B-shaped checkpoint with its adapter."""

import argparse
import sys
import tempfile
from pathlib import Path

from run import HERE, LLMCONV, measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a folder with base/ and adapter/ in it")
    options = parser.parse_args()
    Path("out").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="out") as scratch:
        model, checkpoint = options.model or Path(scratch) / "model", Path(scratch) / "checkpoint"
        if options.model is None:
            measure([sys.executable, HERE / "models.py", "falcon", 32, model])
        inputs = ["--model-dir", model / "base", "--adapter-dir", model / "adapter"]
        measure([*LLMCONV, "convert", *inputs, "--output-dir", checkpoint])
        seconds, memory = measure([*LLMCONV, "validate", *inputs, "--checkpoint-dir", checkpoint])
        print(f"verified in {seconds:.0f} s and {memory:.0f} MB")


if __name__ == "__main__":
    main()
