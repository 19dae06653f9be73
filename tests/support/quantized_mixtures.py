"""Mixtures of experts whose shapes fp8 and int8 take on two ranks."""

from support.models import MIXTURES, make_model


def make_mixture(folder, family="mixtral", **settings):
    """Hidden 128, and four experts of 128, with logits as mild as a trained model's."""
    widths = ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")
    sizes = {"hidden_size": 128} | {key: 128 for key in widths if key in MIXTURES[family]}
    return make_model(folder, family, std=0.07, **sizes | settings)
