"""The lines that every report has on what was compared with what, and when."""

from llmconv.results import ValidationResult


def context_lines(result: ValidationResult) -> list[tuple[str, str]]:
    lines = [("Date", f"{result.created}, llmconv {result.version}")]
    if result.checks:
        place = result.url or result.subject_dir
        subject = f"{place} ({result.subject}, {result.precision}), on {result.ran_on}"
        stored = f"{result.values_checked:,} stored values; " if result.values_checked else ""
        compared = (
            f"{stored}{result.prompt_positions} positions in "
            f"prompts, and {result.decode_positions} decoded through the KV cache"
        )
        lines += [("Subject", subject), ("Model", result.model)]
        lines += [("Adapter", adapter) for adapter in result.adapters]
        lines += [("Reference", result.reference), ("Compared", compared)]
    if result.quantization:
        scheme, *costs = result.quantization.lines()
        lines += [scheme, ("Faithful", "yes" if result.faithful else "no"), *costs]
    if result.overridden:
        lines.append(("Bounds overridden", " ".join(result.overridden)))
    lines += [("Warning", warning) for warning in result.warnings]
    return lines + [("Note", note) for note in result.notes]
