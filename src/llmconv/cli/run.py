from dataclasses import replace
from typing import Annotated

import typer

from llmconv import api
from llmconv.cli import console, shared, validate
from llmconv.cli.shared import option
from llmconv.results import RunResult
from llmconv.text import byte_size


def run(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file.")],
    assignments: Annotated[
        list[str] | None,
        option(
            "--set", "KEY=VALUE", "Override a key of the recipe. Paths are relative to the recipe."
        ),
    ] = None,
    until: Annotated[
        str | None, option("--until", "STAGE", "Stop after merge, convert, validate or build.")
    ] = None,
    dry_run: Annotated[
        bool, option("--dry-run", None, "Check the recipe from headers alone.")
    ] = False,
    force: Annotated[
        bool, option("--force", None, "Run the stages that are up to date too.")
    ] = False,
    json: shared.Json = False,
    debug: shared.Debug = False,
) -> None:
    """Run every stage from a recipe, skipping those that are current.

    \b
    Example:
      llmconv run recipe.yaml --set convert.tp_size=2 --until validate
    """

    def work() -> RunResult:
        from llmconv.recipe.loading import parse_override

        overrides = dict(map(parse_override, assignments or ()))
        return api.run(recipe, overrides=overrides, until=until, dry_run=dry_run, force=force)

    if shared.execute(work, _render, json, debug).failed:
        raise typer.Exit(1)


def _render(result: RunResult) -> None:
    rows = [("stage", "time", "size", "verdict")]
    for stage in result.stages:
        if stage.validation:
            validate.render(replace(stage.validation, next_command=None))
            console.write("")
        ran = stage.verdict not in ("not run", "planned")
        verdict = f"{stage.verdict} (skipped: up to date)" if stage.reused else stage.verdict
        rows.append(
            (
                stage.stage,
                f"{stage.seconds:.1f} s" if ran else "-",
                byte_size(stage.bytes) if stage.bytes else "-",
                verdict,
            )
        )
    console.table(rows)
    console.write(result.summary)
    console.next_command(result.next_command)
