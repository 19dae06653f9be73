"""llmconv golden."""

from pathlib import Path

from llmconv.artifact import check_file_destination, write_whole_file
from llmconv.commands.reference import open_reference
from llmconv.errors import InputError
from llmconv.options import DEVICES, Inputs, one_of
from llmconv.results import GoldenResult
from llmconv.text import command
from llmconv.validate.golden import is_golden
from llmconv.validate.prompts import Room
from llmconv.validate.reference.loading import quietly

_DTYPES = ("float16", "bfloat16")


def run_golden(
    inputs: Inputs, output: Path, prompts: Path | None, device: str, force: bool
) -> GoldenResult:
    one_of("--device", device, DEVICES)
    check_file_destination(output, [prompts] if prompts else [])
    if output.exists() and output.stat().st_size:
        if not is_golden(output):
            raise InputError(
                f"{output} exists and is not a golden file, so it is never replaced",
                fix="choose another --output, or remove it yourself",
            )
        if not force:
            raise InputError(f"{output} already exists", fix="pass --force to replace it")
    with quietly():
        live = open_reference(inputs, prompts, device)
        golden = live.record(Room(live.facts.positions, live.facts.positions), _DTYPES, _DTYPES)
    data = golden.to_bytes()
    write_whole_file(output, data)
    return GoldenResult(
        output=output,
        prompts=len(golden.rows.prompts),
        positions=len(golden.rows),
        noise=golden.noise(),
        total_bytes=len(data),
        next_command=command(
            "llmconv", "validate", "--golden", output, "--checkpoint-dir", "trt_ckpt"
        ),
    )
