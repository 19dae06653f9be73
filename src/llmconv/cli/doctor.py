from llmconv import api
from llmconv.cli import console, shared
from llmconv.results import DoctorResult


def doctor(json: shared.Json = False, debug: shared.Debug = False) -> None:
    """Say which stages this machine can run, and how to get the rest.

    \b
    Example:
      llmconv doctor
    """
    shared.execute(api.doctor, _render, json, debug)


def _render(result: DoctorResult) -> None:
    said = set()
    for title, findings in (("this machine", result.machine), ("stages", result.stages)):
        console.write(title, colour="cyan")
        width = max(len(finding.name) for finding in findings)
        for finding in findings:
            advice = f"\n{finding.fix}" if finding.fix and finding.fix not in said else ""
            said.add(finding.fix)
            label = f"  {'ok' if finding.ok else 'no'}  {finding.name.ljust(width)} "
            console.field(label, finding.detail + advice)
    console.next_command("llmconv inspect MODEL")
