"""Compares two configs of any model, as transformers reads them.

A setting such as the size of attention's chunks may act only on prompts far longer than any that
are run, or only in a tower. llmconv does not know what each setting does, so all must agree.
"""

import re
from collections.abc import Iterator
from typing import Any

from llmconv.files.documents import Json
from llmconv.hf.live.loading import load_config, readable_config

# Settings for loading, training and sampling, and those that other checks compare.
_NOT_COMPARED = re.compile(
    r"_.*|(output|return|use_cache|init|tie|pretraining|gradient|unsloth|quantization).*|"
    r".*(dtype|version|dropout|pdrop|layerdrop|loss_coef|label|label2id|kernels)|"
    r"(bos|eos|pad)_token_id|architectures|auto_map|model_type|type|vocab_size|"
    r"max_position_embeddings|(max|min)_length|do_sample|temperature|top_p|transformers_weights"
)


def differing_settings(
    subject: Json, reference: Json, where: str
) -> tuple[tuple[str, object, object], ...]:
    """Return each differing setting's name, with the subject's value and the reference's."""
    ours, theirs = (
        dict(_settings(load_config(config, where).to_dict()))
        for config in (subject, readable_config(reference, where))
    )
    # A key that only one has is unknown to the config's class, unless it is one of rope's.
    names = [name for name in theirs | ours if (name in ours and name in theirs) or _of_rope(name)]
    compared = ((name, ours.get(name), theirs.get(name)) for name in names)
    return tuple(each for each in compared if each[1] != each[2])


def _of_rope(name: str) -> bool:
    return "rope_parameters." in name or "rope_scaling." in name


def _settings(values: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if _NOT_COMPARED.fullmatch(str(key)):
            continue
        if isinstance(value, dict):
            yield from _settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", list(value) if isinstance(value, tuple) else value
