from typing import Annotated

import typer

from llmconv import api
from llmconv.cli import console, shared
from llmconv.cli.shared import option
from llmconv.results import ValidationResult
from llmconv.text import figure

_COLOURS = {"verified": "green", "inconclusive": "yellow", "mismatch": "red"}


def validate(
    model_dir: shared.OptionalModel = None,
    adapter_dir: shared.OptionalAdapters = None,
    golden: Annotated[
        str | None, option("--golden", "FILE", "A recorded reference, instead of --model-dir.")
    ] = None,
    merged_dir: Annotated[
        str | None, option("--merged-dir", "DIR", "Check a merged Hugging Face folder.")
    ] = None,
    checkpoint_dir: Annotated[
        str | None, option("--checkpoint-dir", "DIR", "Check a checkpoint, on the CPU.")
    ] = None,
    engine_dir: Annotated[
        str | None, option("--engine-dir", "DIR", "Check an engine, on its GPUs.")
    ] = None,
    prompts: shared.Prompts = None,
    report: Annotated[
        list[str] | None,
        option(
            "--report",
            "FILE",
            "Write a .json, .xml (JUnit), .md or .html report. Repeat it for several.",
        ),
    ] = None,
    device: shared.Device = "cpu",
    runtime: Annotated[
        str,
        option(
            "--runtime",
            "NAME",
            "What runs --merged-dir: transformers, or trtllm for TensorRT-LLM's PyTorch backend.",
        ),
    ] = "transformers",
    tp_size: Annotated[int, option("--tp-size", "N", "GPUs for --runtime trtllm.")] = 1,
    timeout: Annotated[
        float, option("--timeout", "SECONDS", "Stop TensorRT-LLM if it takes longer.")
    ] = 1800,
    max_kl: Annotated[
        float | None, option("--max-kl", "X", "Replace the measured bound on mean KL.")
    ] = None,
    max_logit_error: Annotated[
        float | None,
        option("--max-logit-error", "X", "Replace the bound on the largest logit error."),
    ] = None,
    min_top1: Annotated[
        float | None, option("--min-top1", "X", "Replace the bound on top-1 agreement (0 to 1).")
    ] = None,
    max_hidden_error: Annotated[
        float | None,
        option("--max-hidden-error", "X", "Replace the bound on each layer's relative error."),
    ] = None,
    revision: shared.Revision = None,
    adapter_revision: shared.AdapterRevision = None,
    json: shared.Json = False,
    debug: shared.Debug = False,
) -> None:
    """Prove that a merge, checkpoint or engine is still the model.

    The reference is transformers, with the adapter unmerged. Exits 0 if verified, and 1 on a
    mismatch or an inconclusive result.

    \b
    Example:
      llmconv validate --model-dir base --adapter-dir lora \\
        --checkpoint-dir trt_ckpt --report report.html
    """
    result = shared.execute(
        lambda: api.validate(
            model_dir=model_dir,
            adapter_dir=adapter_dir,
            golden=golden,
            merged_dir=merged_dir,
            checkpoint_dir=checkpoint_dir,
            engine_dir=engine_dir,
            prompts=prompts,
            report=report,
            device=device,
            runtime=runtime,
            tp_size=tp_size,
            timeout=timeout,
            max_kl=max_kl,
            max_logit_error=max_logit_error,
            min_top1=min_top1,
            max_hidden_error=max_hidden_error,
            revision=revision,
            adapter_revision=adapter_revision,
        ),
        render,
        json,
        debug,
    )
    if not result.verified:
        raise typer.Exit(1)


def render(result: ValidationResult) -> None:
    console.write(result.reference, label="reference")
    console.write(
        f"{result.prompt_positions} prompt and {result.decode_positions} decode positions",
        label="compared",
    )
    rows = [
        (
            check.name,
            figure(check.value),
            f"{check.comparison} {figure(check.bound)}",
            "pass" if check.passed else "FAIL",
        )
        for check in result.checks
    ]
    console.table([("check", "value", "bound", ""), *rows])
    if flags := [check.would_pass for check in result.checks if check.would_pass]:
        widest = {
            flag.split()[0]: flag for flag in sorted(flags, key=lambda flag: float(flag.split()[1]))
        }
        console.write(" ".join(widest.values()), label="bounds that would admit these values")
    for note in result.notes:
        console.write(note, label="note")
    console.write(result.summary, colour=_COLOURS[result.verdict])
    for cause in result.causes:
        console.write(f"  cause  {cause}")
    console.next_command(result.next_command)
