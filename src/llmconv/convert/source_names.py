"""Present a model's tensors under the names that its family's rules use."""

import re

from llmconv.convert.spec import ModelSpec
from llmconv.hf.experts import by_expert
from llmconv.weights.source import Part, Parts, TensorSource

# The prefix of a multimodal model's text model, which differs between transformers releases.
_TEXT_MODEL = re.compile(r"(language_model\.model|model\.language_model)\.")
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")


def as_rules_name_them(weights: TensorSource, spec: ModelSpec) -> TensorSource:
    if spec.sizes.experts or spec.is_text_part:
        return Parts(weights, parts_by_rule_name(weights, spec))
    return weights


def parts_by_rule_name(weights: TensorSource, spec: ModelSpec) -> dict[str, Part]:
    """Return where each tensor is stored, by the name that the rules know it by."""
    if spec.sizes.experts:
        return by_expert(weights.tensors)
    parts = {name: Part(name, range(i.rows), i.shape) for name, i in weights.tensors.items()}
    if not spec.is_text_part:
        return parts
    return {
        _TEXT_MODEL.sub("model.", name).removeprefix("language_model."): part
        for name, part in parts.items()
        if not _VISION.match(name)
    }
