"""Measures what a large calibration file costs beyond a small one, in each format."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = ("jsonl", "jsonl.gz", "parquet", "csv", "json", "txt")
# Reads the file, and tokenizes what calibration keeps. The model's layers, which come next, get
# the same number of tokens from either file.
PREPARE = f"""
import sys, pathlib, transformers
from llmconv.calibrate.samples import users_samples
from llmconv.data.samples import read_data
data = read_data(pathlib.Path(sys.argv[1]))
tokenizer = transformers.AutoTokenizer.from_pretrained({MODEL!r})
print(users_samples(data, tokenizer, 49152, 8192).tokens)
"""


def write(folder: Path, megabytes: int, formats: list[str]) -> None:
    """Write about so many megabytes of chats. The CSV and the text file hold them as plain text."""
    import pandas

    chance = random.Random(0)
    words = ["".join(chance.choices("etaoinshrdlu", k=chance.randint(2, 8))) for _ in range(5000)]
    sentences = [" ".join(chance.choices(words, k=16)) + "." for _ in range(20000)]
    pairs = [
        (" ".join(chance.choices(sentences, k=2)), " ".join(chance.choices(sentences, k=8)))
        for _ in range(megabytes * 1000)
    ]
    chats = [
        [{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs
    ]
    table, texts = pandas.DataFrame({"messages": chats}), [f"{q} {a}" for q, a in pairs]
    for suffix in formats:
        path = folder / f"{megabytes}.{suffix}"
        if suffix.startswith("jsonl"):
            fast = {"method": "gzip", "compresslevel": 1} if suffix.endswith("gz") else None
            table.to_json(path, orient="records", lines=True, compression=fast)
        elif suffix == "parquet":
            table.to_parquet(path, row_group_size=1000)
        elif suffix == "csv":
            pandas.DataFrame({"text": texts}).to_csv(path, index=False)
        elif suffix == "json":
            path.write_text(json.dumps([{"messages": chat} for chat in chats], indent=1))
        else:
            path.write_text("\n".join(texts))


def measure(path: Path) -> tuple[float, float]:
    """Return the CPU seconds and the peak resident megabytes."""
    process = subprocess.Popen([sys.executable, "-c", PREPARE, path], stdout=subprocess.PIPE)
    _, status, usage = os.wait4(process.pid, 0)
    if status or int(process.stdout.read()) < 60_000:
        sys.exit(f"calibrating from {path.name} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.write:
        for megabytes in (2, 200):
            write(given.write, megabytes, given.formats)
        return
    with tempfile.TemporaryDirectory() as scratch:
        # In a process of its own, since a child's peak memory starts from its parent's.
        writing = [sys.executable, __file__, "--write", scratch, "--formats", *given.formats]
        subprocess.run(writing, check=True)
        print("| Format | More CPU time for 200 MB than for 2 MB | More memory |\n|---|---|---|")
        for suffix in given.formats:
            small, large = (measure(Path(scratch, f"{size}.{suffix}")) for size in (2, 200))
            print(f"| `.{suffix}` | {large[0] - small[0]:.1f} s | {large[1] - small[1]:.0f} MB |")


if __name__ == "__main__":
    main()
