from typing import Annotated

from llmconv import api
from llmconv.cli import console, shared
from llmconv.cli.shared import option
from llmconv.results import GoldenResult
from llmconv.text import byte_size, counted, figure


def golden(
    model_dir: shared.Model,
    output: Annotated[str, option("--output", "FILE", "The golden file to write.")],
    adapter_dir: shared.OptionalAdapters = None,
    prompts: shared.Prompts = None,
    device: shared.Device = "cpu",
    revision: shared.Revision = None,
    adapter_revision: shared.AdapterRevision = None,
    force: shared.Force = False,
    json: shared.Json = False,
    debug: shared.Debug = False,
) -> None:
    """Record the reference's outputs, to validate without the model.

    \b
    Example:
      llmconv golden --model-dir base --adapter-dir lora --output g.safetensors
    """
    shared.execute(
        lambda: api.golden(
            model_dir=model_dir,
            output=output,
            adapter_dir=adapter_dir,
            prompts=prompts,
            device=device,
            revision=revision,
            adapter_revision=adapter_revision,
            force=force,
        ),
        _render,
        json,
        debug,
    )


def _render(result: GoldenResult) -> None:
    contents = f"{counted(result.prompts, 'prompt')}, {counted(result.positions, 'position')}"
    console.write(
        f"wrote {result.output}: {byte_size(result.total_bytes)}, {contents}", colour="green"
    )
    rows = [(dtype, *map(figure, noise.values())) for dtype, noise in result.noise.items()]
    console.table([("noise in", "KL", "largest logit error", "top-1 agreement"), *rows])
    console.next_command(result.next_command)
