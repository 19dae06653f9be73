"""Collects what a validation finds: checks, what could not be checked, causes and fixes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from llmconv.results import Check, SkippedCheck

# By topic: each check's name, and what its value measures.
CHECKS = {
    "weights": {
        "wrong_weight_rows": "stored rows that differ from the reference's by more than rounding",
        "wrong_quantized_rows": "quantized rows that differ by more than the scheme's rounding",
        "wrong_source_rows": "rows that were quantized from other weights, or changed since",
        "wrong_activation_scales": "activation scales that saturate, or are far too large",
        "checkpoint_faults": "checks that fail when the stored weights are validated on the CPU",
    },
    "settings": {
        "wrong_settings": "rotary tables, norm epsilons, caps and lengths that differ",
        "layers_with_wrong_window": "layers whose attention window is not the model's",
        "settings_logit_error": "the largest error in a logit, when both have the same weights",
        "wrong_for_other_readers": "settings by which another program would load another model",
        "tanh_gelu_kl": "how far TensorRT-LLM's tanh form of GELU alone moves the model",
    },
    "outputs": {
        "nonfinite_positions": "positions with a NaN or infinite logit",
        "kl": "mean KL divergence from the reference's next-token probabilities",
        "kl_decode": "mean KL divergence over the tokens that were decoded through the KV cache",
        "top1_agreement": "the share of positions with the same likeliest token",
        "max_logit_error": "the largest error in any compared logit",
        "hidden_error": "the relative error of the worst attention or MLP output",
        "greedy_margin": "the reference's logit lead over the subject's token, where they differ",
    },
    "adapter": {
        "adapter_missing_in_weights": "the share of the adapter's change that a tensor lacks",
        "adapter_missing_in_logits": "the share of the adapter's effect that the logits lack",
        "wrong_triton_files": "1 if the files for Triton hold another adapter",
        "loader_faults": "parts of the adapter that TensorRT-LLM would reject or misread",
        "wrong_adapter_rows": "rows that the loaded adapter changes differently from PEFT",
    },
    "tokenizer": {
        "tokenizer_differences": "ways in which the tokenizer differs from the reference's",
        "wrong_chat_template": "1 if the chat template differs from the reference's",
        "wrong_generation_settings": "settings that change a greedy answer, or where it ends",
        "wrong_stop_ids": "faults in the token ids that end an answer",
    },
    "files": {
        "lost_files": "files that the manifest lists, but that are missing",
    },
    "quantization": {
        "quantization_kl": "what quantization costs: mean KL divergence from the float model",
        "quantization_top1": "the share of positions that keep their likeliest token",
    },
}
DESCRIPTIONS = {name: text for checks in CHECKS.values() for name, text in checks.items()}
_TOPICS = {name: topic for topic, checks in CHECKS.items() for name in checks}
_NEAR_MISS = 2  # times the bound
_NEAR_MISS_TOP1 = 0.02


@dataclass
class Findings:
    checks: list[Check] = field(default_factory=list)
    not_run: list[SkippedCheck] = field(default_factory=list)
    causes: list[str] = field(default_factory=list)
    fixes: list[str] = field(default_factory=list)
    # Each is a cause and a fix. Any doubt turns "verified" into "inconclusive".
    doubts: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    limits: list[str] = field(default_factory=list)  # what a verdict of "verified" does not cover
    descriptions: Mapping[str, str] = field(default_factory=lambda: DESCRIPTIONS)  # by check
    unsupported: Mapping[str, str] = field(default_factory=dict)  # by check: why it cannot run

    @property
    def failed(self) -> bool:
        return not all(check.passed for check in self.checks)

    @property
    def verdict(self) -> str:
        return "mismatch" if self.failed else "inconclusive" if self.doubts else "verified"

    def at_most(
        self, name: str, value: float | None, bound: float, flag: str = "", needed: float = 0
    ) -> None:
        """Record a check that passes if `value` is at most `bound`.

        After a near miss, it suggests a setting of `flag` that would pass. That setting is just
        above `needed`, or else just above `value`.
        """
        passed, would_pass = value is not None and value <= bound, None
        if flag and not passed and value is not None and value <= _NEAR_MISS * bound:
            step = 10 ** (math.floor(math.log10(needed or value)) - 1)
            would_pass = f"{flag} {(math.floor((needed or value) / step) + 1) * step:.3g}"
        self._add(name, value, "<=", bound, passed, would_pass)

    def at_least(self, name: str, value: float, bound: float, flag: str) -> None:
        is_near = bound - _NEAR_MISS_TOP1 <= value < bound
        would_pass = f"{flag} {math.floor(value * 1000) / 1000}" if is_near else None
        self._add(name, value, ">=", bound, value >= bound, would_pass)

    def count(self, name: str, faults: list[str], fix: str) -> None:
        """Record a check that passes if there are no faults. Each fault is reported as a cause."""
        self.at_most(name, len(faults), 0)
        self.explain(faults, fix)

    def explain(self, causes: list[str], fix: str) -> None:
        self.causes += causes
        if causes and fix not in self.fixes:
            self.fixes.append(fix)

    def skip(self, *names: str, because: str) -> None:
        self.not_run += [SkippedCheck(name=n, reason=because, topic=_TOPICS[n]) for n in names]

    def supports(self, *names: str) -> bool:
        """Return whether the golden file supports all these checks, and skip any it does not."""
        lacking = [name for name in names if name in self.unsupported]
        for name in lacking:
            self.skip(name, because=self.unsupported[name])
        return not lacking

    def final_checks(self) -> tuple[Check, ...]:
        """Return the checks. Wider bounds are suggested only if every failure is a near miss."""
        if all(check.passed or check.would_pass for check in self.checks):
            return tuple(self.checks)
        return tuple(replace(check, would_pass=None) for check in self.checks)

    def _add(
        self,
        name: str,
        value: float | None,
        sign: str,
        bound: float,
        passed: bool,
        flag: str | None,
    ) -> None:
        self.checks.append(
            Check(
                name=name,
                value=value,
                comparison=sign,
                bound=bound,
                passed=passed,
                would_pass=flag,
                description=self.descriptions[name],
                topic=_TOPICS[name],
            )
        )
