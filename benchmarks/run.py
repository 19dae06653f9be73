"""Times llmconv beside cp and PEFT: medians of interleaved runs, each timed until it is synced."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
LLMCONV = [sys.executable, "-m", "llmconv"]


def measure(command: list[object], synced: bool = True) -> tuple[float, float]:
    """Seconds, and peak resident megabytes."""
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if synced:
            os.sync()
        seconds = time.perf_counter() - start
        if status:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read().decode()}")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def warm(folder: Path) -> None:
    """Every contender starts with its input in the page cache."""
    for path in folder.rglob("*.safetensors"):
        with path.open("rb", buffering=0) as file:
            buffer = bytearray(1 << 20)
            while file.readinto(buffer):
                pass


def contenders(family: str, model: Path, output: Path, with_peft: bool) -> dict[str, list[object]]:
    paths = ["--model-dir", model / "base", "--output-dir", output]
    adapter = ["--adapter-dir", model / "adapter"]
    commands = {"cp -r": ["cp", "-r", model / "base", output]}
    if family == "mixtral":
        split = ["--tp-size", 4, "--moe-ep-size", 2]
        convert = [*LLMCONV, "convert", *paths]
        return commands | {
            "convert": convert,
            "convert --tp-size 4 --moe-ep-size 2": convert + split,
        }
    if family == "llama":
        merge = [*LLMCONV, "merge", *paths, *adapter]
        return commands | {
            "convert --tp-size 8": [*LLMCONV, "convert", *paths, "--tp-size", 8],
            "merge": merge,
            "merge --quantize fp8-dynamic": [*merge, "--quantize", "fp8-dynamic"],
            "merge --quantize fp8-block": [*merge, "--quantize", "fp8-block"],
        }
    commands |= {
        "convert": [*LLMCONV, "convert", *paths],
        "convert --dtype float16": [*LLMCONV, "convert", *paths, "--dtype", "float16"],
        "convert --pp-size 2": [*LLMCONV, "convert", *paths, "--pp-size", 2],
        "convert --adapter-dir": [*LLMCONV, "convert", *paths, *adapter],
        "merge": [*LLMCONV, "merge", *paths, *adapter],
    }
    if with_peft:
        commands["PEFT"] = [
            sys.executable,
            HERE / "peft_merge.py",
            model / "base",
            model / "adapter",
            output,
        ]
    return commands


def compare(commands: dict[str, list[object]], model: Path, output: Path, rounds: int) -> None:
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            warm(model)
            os.sync()
            runs[name].append(measure(command))
            shutil.rmtree(output)
    medians = {name: statistics.median(seconds for seconds, _ in runs[name]) for name in runs}
    print("| Command | Median | Range | Times `cp` | Peak memory |\n|---|---|---|---|---|")
    for name, median in medians.items():
        seconds, memory = zip(*runs[name], strict=True)
        spread, ratio = f"{min(seconds):.1f} to {max(seconds):.1f} s", median / medians["cp -r"]
        print(f"| `{name}` | {median:.1f} s | {spread} | {ratio:.2f} | {max(memory):.0f} MB |")
    if "PEFT" in medians:
        print(f"\nmerge is {medians['PEFT'] / medians['merge']:.1f} times as fast as PEFT")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-peft", action="store_true", help="PEFT needs the whole model in RAM")
    parser.add_argument("--folder", type=Path, default=Path("out"), help="on the disk to measure")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for family, layers in (("falcon", options.layers), ("llama", options.layers), ("mixtral", 2)):
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            model, output = Path(scratch) / "model", Path(scratch) / "output"
            # In a process of its own: a child's peak memory starts from its parent's.
            measure([sys.executable, HERE / "models.py", family, layers, model])
            size = sum(path.stat().st_size for path in (model / "base").iterdir())
            print(f"\n{family}, {layers} layers, {size / 1e9:.1f} GB\n", flush=True)
            compare(
                contenders(family, model, output, not options.no_peft),
                model,
                output,
                options.rounds,
            )
            dry_run = ["convert", "--dry-run", "--model-dir", model / "base"]
            for words in (["--help"], ["inspect", model / "base"], dry_run):
                times = (measure([*LLMCONV, *words], synced=False)[0] for _ in range(5))
                print(
                    f"llmconv {words[0]}, from headers: {statistics.median(times):.2f} s",
                    flush=True,
                )


if __name__ == "__main__":
    main()
