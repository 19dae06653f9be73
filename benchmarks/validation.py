"""Times `validate` beside one forward pass of transformers, and measures its peak memory."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from run import HERE, LLMCONV, measure, warm

LONG_PROMPT = 8000


def converted(family: str, layers: int, scratch: Path) -> list[object]:
    """Makes a model with an adapter, and its checkpoint. Returns the command to validate it."""
    measure([sys.executable, HERE / "models.py", family, layers, scratch])
    config = json.loads((scratch / "base/config.json").read_text())
    config["max_position_embeddings"] = 2 * LONG_PROMPT
    (scratch / "base/config.json").write_text(json.dumps(config))
    inputs = ["--model-dir", scratch / "base", "--adapter-dir", scratch / "adapter"]
    measure([*LLMCONV, "convert", *inputs, "--output-dir", scratch / "checkpoint"])
    warm(scratch)
    return [*LLMCONV, "validate", *inputs, "--checkpoint-dir", scratch / "checkpoint"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--folder", type=Path, default=Path("out"))
    options, _ = parser.parse_known_args()  # `make bench` passes on run.py's arguments too
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        os.environ["XDG_CACHE_HOME"] = str(Path(scratch).absolute() / "cache")
        validate = converted("falcon", options.layers, Path(scratch))
        forward = [sys.executable, HERE / "forward_pass.py", Path(scratch) / "base"]
        one_pass = float(subprocess.run(forward, capture_output=True, check=True).stdout)
        print(f"\nvalidate; one forward pass takes {one_pass:.1f} s\n")
        print("| Reference | Time | Forward passes | Peak memory |\n|---|---|---|---|")
        for name in ("recorded", "reused"):
            seconds, memory = measure(validate, synced=False)
            print(f"| {name} | {seconds:.0f} s | {seconds / one_pass:.2f} | {memory:.0f} MB |")
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        validate = [*converted("mixtral", 2, Path(scratch)), "--no-cache"]
        print("\nmixtral, two layers: {:.0f} s, {:.0f} MB".format(*measure(validate, synced=False)))
    # Memory follows the width and not the depth, so one layer shows it.
    for family in ("falcon", "llama"):
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            (prompts := Path(scratch) / "long.jsonl").write_text(str(list(range(LONG_PROMPT))))
            validate = [*converted(family, 1, Path(scratch)), "--prompts", prompts, "--no-cache"]
            memory = measure(validate, synced=False)[1]
            print(f"{family}, one layer, {LONG_PROMPT} tokens: {memory:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
