import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from llmconv import api
from llmconv.cli import console, shared
from llmconv.cli.shared import option
from llmconv.results import BuildResult
from llmconv.text import command

PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True}


class Command(TyperCommand):
    """Any flag may follow a --. Before it, one that trtllm-build never had is a typing error."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ours = [word for parameter in self.params for word in parameter.opts]
        if super().parse_args(ctx, args[:split]) and not ctx.resilient_parsing:
            from llmconv.build.flags import refuse_unrecognised

            refuse_unrecognised(ctx.args, ours)
        ctx.args += args[split + 1 :]
        return list(ctx.args)


def build(
    context: typer.Context,
    checkpoint_dir: Annotated[
        str, option("--checkpoint-dir", "DIR", "From llmconv or another converter.")
    ] = "trt_ckpt",
    output_dir: shared.Output = "trt_engine",
    max_batch_size: Annotated[
        int | None, option("--max-batch-size", "N", "Requests at a time; by default 8.")
    ] = None,
    max_input_len: Annotated[
        int | None, option("--max-input-len", "N", "The longest prompt; by default, all that fits.")
    ] = None,
    max_seq_len: Annotated[
        int | None,
        option(
            "--max-seq-len",
            "N",
            "Prompt plus answer; by default the model's positions, up to 8192.",
        ),
    ] = None,
    max_num_tokens: Annotated[
        int | None,
        option(
            "--max-num-tokens",
            "N",
            "Tokens in one step; by default up to 8192, and at least one prompt.",
        ),
    ] = None,
    gather_context_logits: Annotated[
        bool,
        option(
            "--gather-context-logits",
            None,
            "Let validate compare every prompt position. It costs KV reuse in serving.",
        ),
    ] = False,
    timeout: Annotated[
        float | None, option("--timeout", "SECONDS", "Stop a build that takes longer.")
    ] = None,
    dry_run: Annotated[
        bool, option("--dry-run", None, "Check the inputs and print the command. Needs no GPU.")
    ] = False,
    force: shared.Force = False,
    json: shared.Json = False,
    debug: shared.Debug = False,
) -> None:
    """Build a TensorRT-LLM engine from a checkpoint, on a GPU.

    Flags after -- go to trtllm-build.

    \b
    Example:
      llmconv build --max-batch-size 16 --max-seq-len 2048 -- --workers 2
    """
    shared.execute(
        lambda: api.build(
            checkpoint_dir=checkpoint_dir,
            output_dir=output_dir,
            max_batch_size=max_batch_size,
            max_input_len=max_input_len,
            max_seq_len=max_seq_len,
            max_num_tokens=max_num_tokens,
            gather_context_logits=gather_context_logits,
            extra_args=context.args,
            timeout=timeout,
            dry_run=dry_run,
            force=force,
        ),
        _render,
        json,
        debug,
    )


def _render(result: BuildResult) -> None:
    if result.dry_run:
        print(command(*result.command), flush=True)
        console.write("nothing was built; that command builds the engine", sys.stderr, "note")
        console.next_command(result.next_command, sys.stderr)
        return
    console.write(f"built {result.output_dir}; it is not validated yet", colour="green")
    console.write(result.serve_command or "", label="serve", colour="cyan")
    console.next_command(result.next_command)
