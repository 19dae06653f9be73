"""What quantization costs against the float32 model, and what each scheme may cost by default."""

import numpy as np

from llmconv.results import LayerError, QuantizationCost
from llmconv.trtllm.config import Quantization
from llmconv.trtllm.quantization import GROUPWISE, ROWWISE, describe_quantization
from llmconv.validate.golden.file import EXACT, Golden
from llmconv.validate.golden.measures import distance, finite, hidden_errors, root_mean_square
from llmconv.validate.golden.trace import Trace
from llmconv.validate.judge.adapter import effect_left
from llmconv.weights.dtypes import Array

# Mean KL. docs/quantization.md has the measurements behind these.
_BUDGETS = {"W8A16": 0.02, "FP8": 0.1, ROWWISE: 0.1, GROUPWISE: 0.4, "W4A16": 0.4}
_OTHER_SCHEME_BUDGET = 0.1
_CACHE_BUDGET = 0.03
_NAMED_LAYERS = 3


def default_budget(settings: Quantization) -> float:
    cache = _CACHE_BUDGET if settings.kv_cache_quant_algo else 0
    scheme = _BUDGETS.get(settings.quant_algo, _OTHER_SCHEME_BUDGET) if settings.quant_algo else 0.0
    return round(scheme + cache, 3)


def cost_of(golden: Golden, found: Trace, settings: Quantization) -> QuantizationCost:
    exact, rows = golden.traces[EXACT], found.present
    apart = distance(exact, found, golden.top)
    # The continuations are the reference's own choices, which would flatter it.
    lengths = np.array([len(prompt.ids) for prompt in golden.rows.prompts])
    in_text = rows & (golden.rows.position < lengths[golden.rows.prompt] - 1)
    return QuantizationCost(
        scheme=describe_quantization(settings) or "16 bits",
        kl=finite(apart.kl[rows].mean()),
        top1_agreement=float(1 - apart.disagrees[rows].mean()),
        perplexity=_perplexity(found, in_text, golden.top),
        reference_perplexity=_perplexity(exact, in_text, golden.top),
        adapter_effect_left=effect_left(golden, found),
        worst_layers=_worst_layers(exact, found),
    )


def _perplexity(trace: Trace, rows: Array, top: int) -> float | None:
    if trace.following is None or not rows.any():
        return None
    logits = np.column_stack([trace.logits[rows, :top], trace.rest[rows]]).astype(np.float64)
    with np.errstate(all="ignore"):
        return finite(np.exp((np.logaddexp.reduce(logits, axis=1) - trace.following[rows]).mean()))


def _worst_layers(exact: Trace, found: Trace) -> tuple[LayerError, ...]:
    if exact.hidden is None or found.hidden is None:
        return ()
    errors = root_mean_square(hidden_errors(exact.hidden, found.hidden))[1:]
    return tuple(
        LayerError(
            layer=int(site // 2),
            part=("attention", "mlp")[site % 2],
            error=finite(errors[site]),
            bound=0,
        )
        for site in np.argsort(-errors, kind="stable")[:_NAMED_LAYERS]
    )
