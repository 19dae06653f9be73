"""One self-contained page, with its plots as inline SVG and no script."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

import jinja2

from llmconv.results import ValidationResult, WeightFault
from llmconv.text import counted, figure, printable
from llmconv.validate.reports.context import context_lines

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 790, 10, 190
_FLOOR = 1e-9
_INDEX = re.compile(r"(?<=\.)[0-9]+(?=\.)")  # of a layer or an expert, in a tensor's name
_MORE_TENSORS = re.compile(r"And ([0-9,]+) more tensors?\.")


@dataclass(frozen=True)
class _Point:
    value: float | None
    bound: float | None
    series: str
    title: str
    tick: str | None


@dataclass(frozen=True)
class _FaultGroup:
    """Tensors that have the same problem, and whose names differ only in their numbers."""

    tensor: str
    problem: str
    layers: str
    tensors: int
    rows: int


def render(result: ValidationResult) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,  # not Markup
    )
    environment.filters["figure"] = _figure_or_count
    environment.filters["token"] = lambda text: text.replace("\n", "\\n")
    page = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    plots = {
        "by_layer": _plot(_layer_points(result)),
        "by_position": _plot(_position_points(result)),
    }
    return environment.from_string(page).render(
        result=result,
        summary=result.summary.removeprefix(f"{result.verdict}: "),
        causes=_causes(result),
        fault_groups=_fault_groups(result.weight_faults),
        context=context_lines(result),
        plots_omit_quantization=_is_judged_in_floats(result),
        **plots,
    )


def _is_judged_in_floats(result: ValidationResult) -> bool:
    """Return whether a quantized subject's errors are those of its second run, on the CPU."""
    # This check stands in for that run, where a golden file has no float weights to give it.
    names = [check.name for check in result.checks] + [check.name for check in result.not_run]
    return bool(result.quantization and result.layers) and "settings_logit_error" not in names


def _figure_or_count(value: float | None) -> str:
    return f"{value:,}" if isinstance(value, int) else figure(value)


def _causes(result: ValidationResult) -> list[str]:
    """Return the causes, with one line in place of those that repeat the table of wrong weights."""
    repeats = {f"{fault}." for fault in result.weight_faults} & set(result.causes)
    if len(repeats) < 2:
        return list(result.causes)
    more = [match for cause in result.causes if (match := _MORE_TENSORS.fullmatch(cause))]
    count = len(repeats) + sum(int(match[1].replace(",", "")) for match in more)
    repeats |= {match[0] for match in more}
    line = f"{counted(count, 'tensor')} are wrong. They are listed under Wrong weights."
    return list(dict.fromkeys(line if cause in repeats else cause for cause in result.causes))


def _fault_groups(faults: Sequence[WeightFault]) -> list[_FaultGroup]:
    alike = defaultdict(list)
    for fault in faults:
        alike[_INDEX.sub("*", fault.tensor), fault.problem].append(fault)
    return [
        _FaultGroup(
            tensor=pattern if len(group) > 1 else group[0].tensor,
            problem=problem,
            layers=_ranges({fault.layer for fault in group if fault.layer is not None}),
            tensors=len(group),
            rows=sum(fault.count for fault in group),
        )
        for (pattern, problem), group in alike.items()
    ]


def _ranges(numbers: set[int]) -> str:
    firsts = sorted(n for n in numbers if n - 1 not in numbers)
    lasts = sorted(n for n in numbers if n + 1 not in numbers)
    return ", ".join(f"{a}" if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))


def _layer_points(result: ValidationResult) -> list[_Point]:
    return [
        _Point(
            site.error,
            site.bound,
            "second" if site.part == "mlp" else "first",
            site.part if site.layer is None else f"layer {site.layer} {site.part}",
            str(site.layer) if site.part == "attention" else None,
        )
        for site in result.layers
    ]


def _position_points(result: ValidationResult) -> list[_Point]:
    bound = next((check.bound for check in result.checks if check.name == "max_logit_error"), None)
    starts = {item.prompt: item for item in reversed(result.positions)}
    return [
        _Point(
            item.error,
            bound,
            "second" if item.phase == "decode" else "first",
            f"prompt {item.prompt}, position {item.position}",
            str(item.prompt) if starts[item.prompt] is item else None,
        )
        for item in result.positions
    ]


def _plot(points: Sequence[_Point]) -> dict[str, object] | None:
    """Return a log-scale plot. Zero goes at the bottom, and non-finite values at the top."""
    if not points:
        return None
    values = [max(v, _FLOOR) for p in points for v in (p.value, p.bound) if v] or [1.0]
    low, high = math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 1
    has_zero = any(point.value == 0 for point in points)
    low -= has_zero  # zero gets a line of its own

    def x(index: int) -> float:
        return round(_LEFT + (index + 0.5) / len(points) * (_RIGHT - _LEFT), 1)

    def y(value: float | None) -> float:
        height = 1.0 if value is None else (math.log10(max(value, 10.0**low)) - low) / (high - low)
        return round(_BOTTOM - height * (_BOTTOM - _TOP), 1)

    ticks = [(x(index), point.tick) for index, point in enumerate(points) if point.tick]
    return {
        "radius": 3.5 if len(points) < 200 else 1.8,
        "dots": [
            (x(i), y(p.value), p.series, f"{p.title}: {figure(p.value)}")
            for i, p in enumerate(points)
        ],
        "bound": " ".join(
            f"{x(i)},{y(p.bound)}" for i, p in enumerate(points) if p.bound is not None
        ),
        "levels": [
            (y(10.0**power), "0" if has_zero and power == low else f"1e{power}")
            for power in range(low, high + 1, 1 + (high - low) // 8)
        ],
        "ticks": ticks[:: 1 + len(ticks) // 20],
    }
