"""Times `export-lora` on twenty adapters beside one `convert` of their base."""

import argparse
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from run import HERE, LLMCONV, measure, warm

ADAPTERS = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path("out"))
    options, _ = parser.parse_known_args()  # `make bench` passes on run.py's arguments too
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        scratch = Path(name)
        measure([sys.executable, HERE / "models.py", "llama", options.layers, scratch])
        copies = [shutil.copytree(scratch / "adapter", scratch / f"a{n}") for n in range(ADAPTERS)]
        base, checkpoint = ["--model-dir", scratch / "base"], scratch / "checkpoint"
        adapters = [word for copy in copies for word in ("--adapter-dir", copy)]
        commands = {
            checkpoint: ["convert", *base],
            scratch / "exported": ["export-lora", *base, "--checkpoint-dir", checkpoint, *adapters],
        }
        runs: dict[Path, list[tuple[float, float]]] = {output: [] for output in commands}
        for _ in range(options.rounds):
            for output, words in commands.items():
                shutil.rmtree(output, ignore_errors=True)
                for folder in (scratch / "base", *copies):
                    warm(folder)
                runs[output].append(measure([*LLMCONV, *words, "--output-dir", output]))
    medians = [statistics.median(seconds for seconds, _ in each) for each in runs.values()]
    for words, each, median in zip(commands.values(), runs.values(), medians, strict=True):
        peak = max(memory for _, memory in each)
        print(f"{words[0]}: {median:.1f} s, {median / medians[0]:.2f} of convert's, {peak:.0f} MB")


if __name__ == "__main__":
    main()
