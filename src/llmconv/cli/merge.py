from typing import Annotated

from llmconv import api
from llmconv.cli import console, shared
from llmconv.cli.shared import option
from llmconv.results import MergeResult
from llmconv.text import byte_size


def merge(
    adapter_dir: shared.Adapters,
    model_dir: Annotated[
        str | None,
        option(
            "--model-dir",
            "BASE",
            "The float base: a folder or a Hub id. By default, the one that the adapter names.",
        ),
    ] = None,
    output_dir: shared.Output = "merged-bf16",
    dtype: Annotated[str, option("--dtype", "DTYPE", "bfloat16, float16 or float32.")] = "bfloat16",
    revision: shared.Revision = None,
    adapter_revision: shared.AdapterRevision = None,
    threads: shared.Threads = None,
    force: shared.Force = False,
    json: shared.Json = False,
    debug: shared.Debug = False,
) -> None:
    """Merge a PEFT adapter into its float base model.

    \b
    Example:
      llmconv merge --model-dir tiiuae/falcon-7b-instruct --adapter-dir lora
    """
    shared.execute(
        lambda: api.merge(
            adapter_dir=adapter_dir,
            model_dir=model_dir,
            output_dir=output_dir,
            dtype=dtype,
            revision=revision,
            adapter_revision=adapter_revision,
            threads=threads,
            force=force,
        ),
        _render,
        json,
        debug,
    )


def _render(result: MergeResult) -> None:
    console.write(
        f"wrote {result.output_dir}: {byte_size(result.total_bytes)}, {result.dtype}",
        colour="green",
    )
    console.write(f"  {result.tensors_changed} of {result.tensors} tensors changed")
    if result.change_kept is not None:
        console.write(
            f"  {result.change_kept:.0%} of the adapter's change survives rounding "
            f"(relative error {result.change_error:.0%})"
        )
    console.next_command(result.next_command)
