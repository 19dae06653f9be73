"""Sums up a result in one line for each thing that was checked."""

from collections.abc import Callable, Collection

from llmconv.results import Topic, ValidationResult
from llmconv.text import counted, in_words
from llmconv.validate.judge.findings import CHECKS

TOKENIZER_PARTS = {
    "tokenizer_differences": "tokenizer",
    "wrong_chat_template": "chat template",
    "wrong_stop_ids": "stop ids",
    "wrong_generation_settings": "generation settings",
}


def topics_of(result: ValidationResult) -> tuple[Topic, ...]:
    """Return a Topic for each group of checks that applies to the subject."""
    topics = []
    for name in CHECKS:
        ran = {check.name: check.passed for check in result.checks if check.topic == name}
        skipped = [check.reason for check in result.not_run if check.topic == name]
        if name == "quantization" and ran:  # its cost is worth reading even if it is too high
            outcome, text = "pass" if all(ran.values()) else "fail", _cost(result)
        elif not all(ran.values()):
            outcome, text = "fail", ""
        elif ran:
            outcome, text = "pass", _FINDINGS[name](result, ran)
        elif skipped:
            outcome, text = "not checked", skipped[0]
        else:
            continue
        topics.append(Topic(name=name, outcome=outcome, text=text))
    return tuple(topics)


def _weights(result: ValidationResult, ran: Collection[str]) -> str:
    if "checkpoint_faults" in ran:
        return "the stored weights pass the checks on the CPU"
    rounding = "quantization" if "wrong_quantized_rows" in ran else "rounding"
    return f"{result.values_checked:,} stored values match the reference, within {rounding}"


def _settings(result: ValidationResult, ran: Collection[str]) -> str:
    windows = ["attention windows"] if "layers_with_wrong_window" in ran else []
    return f"the {', '.join(['position encoding', *windows])} and norms match"


def _outputs(result: ValidationResult, ran: Collection[str]) -> str:
    compared = "next-token probabilities" if "kl" in ran else "greedy tokens"
    places = (
        f"{counted(result.prompt_positions, 'prompt position')} and "
        f"{counted(result.decode_positions, 'generated token')}"
    )
    proviso = "apart from quantization, " if result.quantization else ""
    return f"{proviso}the {compared} match at {places}"


def _adapter(result: ValidationResult, ran: Collection[str]) -> str:
    in_weights = "adapter_missing_in_weights" in ran or "wrong_adapter_rows" in ran
    places = ["the weights"] * in_weights + ["the outputs"] * ("adapter_missing_in_logits" in ran)
    if not places:
        return "the runtime can load the adapter"
    return f"the adapter's change is present in {in_words(places)}"


def _tokenizer(result: ValidationResult, ran: Collection[str]) -> str:
    matched = in_words(part for name, part in TOKENIZER_PARTS.items() if name in ran)
    reasons = dict.fromkeys(each.reason for each in result.not_run if each.topic == "tokenizer")
    return "; ".join([f"same {matched} as the reference", *reasons])


def _cost(result: ValidationResult) -> str:
    cost = result.quantization
    assert cost is not None
    budget = next(check.bound for check in result.checks if check.name == "quantization_kl")
    kl = "not finite" if cost.kl is None else f"{cost.kl:.2g}"
    parts = [f"KL {kl} from the float model (budget {budget:g})"]
    parts.append(f"the same likeliest token at {cost.top1_agreement:.1%} of positions")
    if cost.perplexity and cost.reference_perplexity:
        parts.append(f"perplexity {cost.perplexity / cost.reference_perplexity - 1:+.1%}")
    if cost.adapter_effect_left is not None:
        parts.append(f"{cost.adapter_effect_left:.0%} of the adapter's effect is left")
    return "\n".join([cost.scheme, *parts])


_FINDINGS: dict[str, Callable[[ValidationResult, Collection[str]], str]] = {
    "weights": _weights,
    "settings": _settings,
    "outputs": _outputs,
    "adapter": _adapter,
    "tokenizer": _tokenizer,
}
