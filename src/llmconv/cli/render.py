"""Print each command's result on the terminal."""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from llmconv import results
from llmconv.cli import console
from llmconv.convert.heads import HeadLayout
from llmconv.errors import LlmconvError
from llmconv.options import GPU_NAMES
from llmconv.runtimes import RUNTIME_NAMES
from llmconv.schemes import named_scheme
from llmconv.text import byte_size, command, counted, figure, listing, printable

_VERDICT_COLOURS = {"verified": "green", "inconclusive": "yellow", "mismatch": "red"}
_OUTCOMES = {"pass": "pass", "fail": "FAIL", "not checked": "-   "}
_LABEL_WIDTH = 26


def error(error: LlmconvError, as_object: bool) -> None:
    console.write(str(error), sys.stderr, "error", "red")
    if as_object:
        print(json.dumps(results.error_as_json(error), indent=2))


def merge(result: results.MergeResult) -> None:
    contents = result.dtype
    if result.quantize:
        contents += f", {named_scheme(result.quantize, result.group_size, result.kv_cache_dtype)}"
    _wrote(result.output_dir, result.total_bytes, contents, result.dry_run)
    verb = "would change" if result.dry_run else "changed"
    if result.tensors_changed or not result.quantize:
        console.write(f"  {result.tensors_changed} of {result.tensors} tensors {verb}")
    _adapter_left(result)
    for runtime, gpus in result.runtimes.items():
        console.write(f"  for {RUNTIME_NAMES[runtime]}, on {gpus}")
    console.next_command(result.next_command)


def _adapter_left(result: results.MergeResult | results.ConvertResult) -> None:
    if result.change_kept is not None:
        # Quantization noise is often larger than the change. `validate` measures what it costs.
        error = f"rounding (relative error {result.change_error:.0%})"
        step = "quantization" if result.quantize else error
        console.write(f"  {result.change_kept:.0%} of the adapter's change survives {step}")


def convert(result: results.ConvertResult) -> None:
    contents = f"{result.architecture}, {result.dtype}"
    if result.quantize or result.kv_cache_dtype:
        contents += f", {named_scheme(result.quantize, result.group_size, result.kv_cache_dtype)}"
    _wrote(result.output_dir, result.total_bytes, contents, result.dry_run)
    heads = HeadLayout(result.query_heads, result.kv_heads, result.head_size)
    console.write(f"  {heads}; TP {result.tp_size}, PP {result.pp_size}")
    _adapter_left(result)
    if result.dry_run or len(result.ranks) > 1:
        rows: list[tuple[object, ...]] = []
        for rank in result.ranks:
            layers, size = f"{rank.first_layer}-{rank.last_layer}", byte_size(rank.bytes)
            rows.append((rank.rank, rank.pp_rank, layers, rank.query_heads, rank.kv_heads, size))
        console.table([("rank", "stage", "layers", "query heads", "KV heads", "size"), *rows])
    console.next_command(result.next_command)


def compare(result: results.CompareResult) -> None:
    console.write(f"{result.reference}, at {result.positions} positions", label="reference")
    costs = [row.cost for row in result.schemes if row.cost]
    has_adapter = any(cost.adapter_effect_left is not None for cost in costs)
    headings = ["scheme", "weights", "KV/token", "KL", "top-1", "perplexity", "adapter"]
    rows = [[*headings, "command", "GPUs"]]
    for row in result.schemes:
        if cost := row.cost:
            sizes = (
                byte_size(size or 0) for size in (row.weight_bytes, row.kv_cache_bytes_per_token)
            )
            before, left = cost.reference_perplexity, cost.adapter_effect_left
            rise = f"{cost.perplexity / before - 1:+.1%}" if cost.perplexity and before else "-"
            rows.append(
                [
                    row.name,
                    *sizes,
                    figure(None) if cost.kl is None else f"{cost.kl:.2g}",
                    f"{cost.top1_agreement:.1%}",
                    rise,
                    "-" if left is None else f"{left:.0%}",
                    row.commands[0],
                    _among_gpus(row.gpus),
                ]
            )
    console.table(rows if has_adapter else [[*row[:-3], *row[-2:]] for row in rows])
    for row in result.schemes:
        if row.refused:
            console.write(row.refused, label=f"no {row.name}", colour="yellow")
    console.write(
        f"sizes are in GPU memory; GPUs are among {listing(GPU_NAMES)}. "
        "The costs are simulated, and no engine was run",
        label="note",
    )
    if result.best_fit:
        console.write(
            f"The most faithful scheme that fits on one {result.gpu} is {result.best_fit}."
        )
    elif result.gpu:
        console.write(f"No scheme fits on one {result.gpu}.")
    console.next_command(result.next_command)


def _among_gpus(gpus: tuple[str, ...]) -> str:
    lacking = [name for name in GPU_NAMES if name not in gpus]
    if len(lacking) > len(gpus):
        return listing(gpus) or "none"
    return f"not {listing(lacking)}" if lacking else "all"


def export_lora(result: results.ExportLoraResult) -> None:
    size = sum(adapter.total_bytes for adapter in result.adapters)
    _wrote(result.output_dir, size, counted(len(result.adapters), "adapter"))
    rows = [(a.output_dir, a.rank, byte_size(a.total_bytes)) for a in result.adapters]
    console.table([("folder", "rank", "size"), *rows])
    console.next_command(result.next_command)


def _how_to_ask(requests: Sequence[dict[str, Any]]) -> None:
    if requests:
        console.write("A request gets the bare base, whatever its `model`, unless it has one of:")
    for request in requests:
        print(printable(f'  "lora_request": {json.dumps(request)}'), flush=True)


def build(result: results.BuildResult) -> None:
    if result.dry_run:
        print(command(*result.command), flush=True)
        console.write("nothing was built; that command builds the engine", sys.stderr, "note")
        console.next_command(result.next_command, sys.stderr)
        return
    console.write(f"built {result.output_dir}; it is not validated yet", colour="green")
    console.write(result.serve_command or "", label="serve", colour="cyan")
    _how_to_ask(result.lora_requests)
    console.next_command(result.next_command)


def export_triton(result: results.ExportTritonResult) -> None:
    _wrote(result.output_dir, result.total_bytes, "a Triton model repository")
    settings = [f"batch size {result.max_batch_size}"]
    if result.attention_windows:
        settings.append(f"attention windows {list(result.attention_windows)}")
    settings.append(f"KV block reuse {'on' if result.block_reuse else 'off'}")
    if result.lora_cache_bytes:
        cache = byte_size(result.lora_cache_bytes)
        settings.append(f"adapters in {result.lora_dtype}, with a cache of {cache}")
    console.write(f"  {'; '.join(settings)}")
    console.write(
        f"Start it in a Triton container that has TensorRT-LLM {result.tensorrt_llm}, and the "
        f"engine at {result.engine_path}. Then ask it, at once or streamed:"
    )
    chat = {"chat": True} if result.has_chat_template else {}
    body = json.dumps({"text_input": "Hello", **chat, "max_tokens": 50})
    for route in (f"{result.text_model}/generate", f"{result.streaming_model}/generate_stream"):
        console.write("  " + command("curl", f"localhost:8000/v2/models/{route}", "-d", body))
    console.next_command(result.next_command)


def golden(result: results.GoldenResult) -> None:
    contents = f"{counted(result.prompts, 'prompt')}, {counted(result.positions, 'position')}"
    _wrote(result.output, result.total_bytes, contents)
    rows = [(dtype, *map(figure, noise.values())) for dtype, noise in result.noise.items()]
    console.table([("noise in", "KL", "largest logit error", "top-1 agreement"), *rows])
    console.next_command(result.next_command)


def validate(result: results.ValidationResult, verbose: bool = False) -> None:
    """Print the verdict, any cause and fix, and a line for each thing that was checked."""
    console.write(result.summary, colour=_VERDICT_COLOURS[result.verdict])
    for label, texts in (("cause", result.causes), ("fix  ", result.fixes)):
        for text in texts:
            console.write(f"  {label}  {text}")
    width = max(len(topic.name) for topic in result.topics)
    for topic in result.topics:
        failed = [c for c in result.checks if c.topic == topic.name and not c.passed]
        lines = [topic.text] * bool(topic.text) + list(map(_failed_check, failed))
        label = f"  {topic.name.ljust(width)}  {_OUTCOMES[topic.outcome]} "
        console.field(
            label, ("not checked: " * (topic.outcome == "not checked")) + "\n".join(lines)
        )
    console.write(result.reference, label="reference")
    if verbose:
        _every_check(result)
    if flags := [check.would_pass.split() for check in result.checks if check.would_pass]:
        widest = dict(sorted(flags, key=lambda flag: float(flag[1])))
        words = " ".join(f"{flag} {value}" for flag, value in widest.items())
        console.write(words, label="a near miss; bounds that would admit these values")
    for note in result.notes:
        console.write(note, label="note")
    console.next_command(result.next_command)


def _failed_check(check: results.Check) -> str:
    limit = f"{'at most' if check.comparison == '<=' else 'at least'} {figure(check.bound)}"
    return f"{check.name} is {figure(check.value)}, and must be {limit}: {check.description}"


def _every_check(result: results.ValidationResult) -> None:
    rows = [("check", "value", "bound", "")]
    for check in result.checks:
        bound = f"{check.comparison} {figure(check.bound)}"
        rows.append((check.name, figure(check.value), bound, "pass" if check.passed else "FAIL"))
    console.table(rows)
    for label, text in result.quantization.lines()[1:] if result.quantization else ():
        console.write(text, label=label.lower())
    for reason, checks in groupby(result.not_run, lambda check: check.reason):
        console.write(f"{listing(check.name for check in checks)}: {reason}", label="not run")


def inspect(result: results.InspectResult) -> None:
    console.write(f"{result.path}: {result.kind}", colour="green")
    facts = dict(result.facts)
    capacity = facts.pop("capacity", None)
    for label, value in _fact_rows(facts, "  "):
        if label.strip().startswith("cannot"):
            console.write(value, label=label.strip(), colour="yellow")
        else:
            console.field(label.ljust(_LABEL_WIDTH), value)
    if capacity:
        _capacity(capacity)
    console.next_command(result.next_command)


def doctor(result: results.DoctorResult) -> None:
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


def run(result: results.RunResult, verbose: bool = False) -> None:
    rows = [("stage", "time", "size", "verdict")]
    for stage in (stage for adapter in result.adapters for stage in adapter.stages):
        if stage.validation and not stage.validation.verified:
            validate(stage.validation, verbose)
            console.write("")
    for stage in result.stages:
        if stage.validation:
            validate(replace(stage.validation, next_command=None), verbose)
            console.write("")
        time = "-" if stage.verdict in ("not run", "planned") else f"{stage.seconds:.1f} s"
        verdict = f"{stage.verdict} (skipped: up to date)" if stage.reused else stage.verdict
        rows.append((stage.stage, time, byte_size(stage.bytes) if stage.bytes else "-", verdict))
    console.table(rows)
    if result.adapters:
        _served_adapters(result.adapters)
    console.write(result.summary)
    console.next_command(result.next_command)


def _served_adapters(adapters: Sequence[results.ServedAdapter]) -> None:
    rows = [
        (each.name, each.rank, *(s.verdict + " (up to date)" * s.reused for s in each.stages))
        for each in adapters
    ]
    console.table([("adapter", "rank", "export", "checkpoint", "engine"), *rows])
    _how_to_ask([each.lora_request for each in adapters if each.lora_request])


def _wrote(output: object, nbytes: int, contents: str, dry_run: bool = False) -> None:
    verb = "would write" if dry_run else "wrote"
    console.write(f"{verb} {output}: {byte_size(nbytes)}, {contents}", colour="green")


def _capacity(capacity: dict[str, Any]) -> None:
    """Print the KV cache's capacity, with a row for each layout and a column for each scheme."""
    gpu = f"{capacity['gpu'] or 'GPU'} of {byte_size(capacity['gpu_bytes'])}"
    wanted = f"{counted(capacity['concurrency'], 'sequence')} of {capacity['max_seq_len']:,}"
    console.write(f"tokens of KV cache with each {gpu}, estimated; * holds {wanted}", colour="cyan")
    cells: dict[tuple[int, int, int], dict[str, str]] = {}
    for row in capacity["layouts"]:
        layout = row["tp_size"] * row["pp_size"], row["pp_size"], row["tp_size"]
        cells.setdefault(layout, {})[row["scheme"]] = (
            f"{row['kv_cache_tokens']:,}" + "*" * row["fits"]
        )
    schemes = list(dict.fromkeys(row["scheme"] for row in capacity["layouts"]))
    rows = [
        (gpus, ranks, stages, *(row.get(scheme, "-") for scheme in schemes))
        for (gpus, stages, ranks), row in sorted(cells.items())
    ]
    if rows:
        console.table([("GPUs", "TP", "PP", *schemes), *rows])
    for item in capacity["unavailable"]:
        console.write(item["reason"], label=f"no {item['scheme']}")


def _fact_rows(facts: dict[str, Any], indent: str) -> Iterator[tuple[str, str]]:
    """Yield a label and a value for each fact. Nested facts follow their parent, indented."""
    for key, value in facts.items():
        words = key.replace("_", " ")
        label = indent + re.sub(r"\b(tp|pp|kv|gpu)\b", lambda match: match[0].upper(), words)
        if isinstance(value, dict):
            yield label, str(value.get("kind", ""))
            yield from _fact_rows({k: v for k, v in value.items() if k != "kind"}, indent + "  ")
        elif isinstance(value, bool):
            yield label, "yes" if value else "no"
        elif isinstance(value, float):
            yield label, f"{value:g}"
        elif isinstance(value, int):
            text = byte_size(value) if "bytes" in key else f"{value:,}"
            yield label.replace(" bytes", "").replace("bytes ", ""), text
        else:
            yield label, (listing(value) if isinstance(value, list) else str(value or "")) or "none"
