"""Upgrades a golden file of format 1 as it is loaded. No other code knows of that format."""

from pydantic import TypeAdapter

from llmconv.files.documents import Document
from llmconv.validate.golden.facts import ModelFacts
from llmconv.validate.golden.file import RECORD_AGAIN, Description, Gaps, Golden, traces_in
from llmconv.validate.golden.weights import PROBE_COLUMNS, Probe
from llmconv.weights.dtypes import Array

# For any other family, format 1 guessed the windows and adopted no known difference.
_FAMILIES = (
    "falcon", "gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "gptj", "llama", "mistral", "opt",
    "phi3", "qwen2", "qwen3",
)  # fmt: skip
_PROBE_ROWS = 4
_TRTLLM_QK_EPSILON = 1e-5
_NOTE = (
    "This golden file has format 1, which cannot cover weights that no prompt reads, "
    f"rotary scaling factors, known differences or the tokenizer; {RECORD_AGAIN}."
)


class _ProbePlace(Document):
    tensor: str
    rows: list[int]
    width: int


def upgrade_format_1(description: Description, places: object, tensors: dict[str, Array]) -> Golden:
    """Return today's Golden. `places` are the file's probes. Raises ValueError if it is damaged."""
    gaps, probes = _gaps(description.facts), []
    listed = TypeAdapter(list[_ProbePlace]).validate_python(places)
    values = tensors["probes"].reshape(len(listed), 2, _PROBE_ROWS, PROBE_COLUMNS)
    for place, both in zip(listed, values, strict=True):
        # A checkpoint scales Q and K to make up for the epsilon that such a reference lacks.
        if not (gaps.is_approximate and place.tensor.endswith(("q_proj.weight", "k_proj.weight"))):
            before, after = both[:, : len(place.rows), : place.width]
            probes.append(Probe(place.tensor, place.rows, place.width, before, after))
    description = description.model_copy(update={"notes": [*description.notes, _NOTE]})
    return Golden(description, tensors["columns"], traces_in(tensors), [], {}, probes, gaps)


def _gaps(facts: ModelFacts) -> Gaps:
    family, epsilon = facts.model_type, facts.norm_epsilon
    of_tokenizer = ("tokenizer_differences", "wrong_chat_template", "wrong_stop_ids")
    checks = dict.fromkeys(of_tokenizer, "a golden file of format 1 does not record the tokenizer")
    checks["wrong_weight_rows"] = "a golden file of format 1 has no sketches of the weights"
    if family not in _FAMILIES:
        checks["layers_with_wrong_window"] = "this golden file does not record attention windows"
    if family == "bloom":
        checks["hidden_error"] = "this golden file's hidden states include BLOOM's residual"
    # Format 1 gave Qwen3's QK norm TensorRT-LLM's epsilon, and so is not quite the model.
    is_approximate, doubts = family == "qwen3" and epsilon != _TRTLLM_QK_EPSILON, []
    if is_approximate:
        checks["hidden_error"] = "this golden file predates the folded QK norm"
    if is_approximate and (epsilon or 0) > _TRTLLM_QK_EPSILON:
        cause = (
            "This golden file was recorded with TensorRT-LLM's QK-norm epsilon, not the model's."
        )
        doubts.append((cause, RECORD_AGAIN))
    refusal = "a golden file of format 1 does not model such a checkpoint's rounding and GELU"
    return Gaps(
        checks,
        facts=("architectures", "unmasked_window", "caps", "rotary_tables"),
        doubts=doubts,
        has_known_differences=family in _FAMILIES,
        is_approximate=is_approximate,
        checkpoint_refusal=refusal if family.startswith(("gemma", "mpt")) else None,
    )
