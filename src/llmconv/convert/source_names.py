"""Present a model's tensors under the names that its family's rules use."""

import re

from llmconv.convert.spec import ModelSpec
from llmconv.hf.experts import by_expert
from llmconv.weights.source import Parts, Renamed, TensorSource

# The prefix of a multimodal model's text model, which differs between transformers releases.
_TEXT_MODEL = re.compile(r"(language_model\.model|model\.language_model)\.")
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")


def as_rules_name_them(weights: TensorSource, spec: ModelSpec) -> TensorSource:
    if spec.sizes.experts:
        return Parts(weights, by_expert(weights.tensors))
    if spec.is_text_part:
        names = {
            _TEXT_MODEL.sub("model.", name).removeprefix("language_model."): name
            for name in weights.tensors
            if not _VISION.match(name)
        }
        return Renamed(weights, names)
    return weights
