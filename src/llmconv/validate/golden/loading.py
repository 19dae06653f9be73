"""Opens a golden file of any format, and refuses one that is damaged."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from llmconv.errors import InputError
from llmconv.files.documents import parse_as, parse_json
from llmconv.validate.golden.file import (
    BASE,
    EXACT,
    EXACT_GELU,
    FORMAT,
    METADATA_KEY,
    PERTURBED,
    Description,
    Golden,
    assemble,
    computed_in,
)
from llmconv.validate.golden.format1 import upgrade_format_1
from llmconv.validate.golden.trace import SKETCH_WIDTH, site_count
from llmconv.weights.safetensors_file import SafetensorsFile


def is_golden(path: Path) -> bool:
    try:
        with safe_open(path, "numpy") as file:
            return METADATA_KEY in (file.metadata() or {})
    except (SafetensorError, OSError):
        return False


def load_golden(path: Path) -> Golden:
    record = "record one with `llmconv golden`"
    SafetensorsFile(path)  # it has clearer errors for Git LFS pointers and truncated files
    try:
        with safe_open(path, "numpy") as file:
            stated = (file.metadata() or {}).get(METADATA_KEY)
            if stated is None:
                raise InputError(f"{path} is not a golden file", fix=record)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, TypeError) as error:
        raise InputError(f"{path} is damaged", found=str(error), fix=record) from error
    described = parse_json(stated, path)
    if isinstance(described, dict) and described.get("format") not in range(1, FORMAT + 1):
        raise InputError(
            f"{path} has golden format {described.get('format')}, "
            f"and this llmconv reads up to {FORMAT}",
            fix="upgrade llmconv",
        )
    description = parse_as(Description, described, path)
    with suppress(KeyError, ValueError, ZeroDivisionError):
        if description.format == 1:
            golden = upgrade_format_1(description, described.get("probes", []), tensors)
        else:
            golden = assemble(_completed(description), tensors)
        if _is_whole(golden):
            return golden
    raise InputError(f"{path} is damaged: its parts do not fit together", fix=record)


def _completed(description: Description) -> Description:
    """Fill in the fields that early files of format 2 lack."""
    # written before serving samples existed
    if description.tokenizer and description.serving is None:
        coverage = description.coverage.model_copy(update={"serving": False})
        description = description.model_copy(update={"coverage": coverage})
    if (stops := description.stop_ids) and not stops.covers_template and description.serving:
        # The token that ends a turn was not recorded, but it is among the sample chats' markers.
        in_chats = {token for chat in description.serving.chats for token in chat.ids}
        allowed = {*stops.allowed, *in_chats.intersection(description.serving.special_ids)}
        stops = stops.model_copy(update={"allowed": sorted(allowed)})
        description = description.model_copy(update={"stop_ids": stops})
    return description


def _is_whole(golden: Golden) -> bool:
    rows, facts, described = golden.rows, golden.facts, golden.description
    needed = {EXACT, PERTURBED, *map(computed_in, described.coverage.run_dtypes)}
    needed |= {BASE} if golden.has_adapter and not described.coverage.brief else set()
    needed |= {EXACT_GELU} if facts.adopts_tanh_gelu else set()
    hidden = (site_count(facts.layers), len(rows.sketched), SKETCH_WIDTH)
    tokens = np.concatenate(
        [golden.columns.ravel(), *(p.ids + p.continuation for p in rows.prompts)]
    )
    return (
        needed <= golden.traces.keys()
        and all(prompt.ids and prompt.continuation for prompt in rows.prompts)
        and all(
            chosen.shape[:-1] == (facts.layers, len(rows.prompts[index].fed))
            and facts.experts_per_token in (0, chosen.shape[-1])
            and chosen.min() >= (0 if facts.experts_per_token else -1)
            for index, chosen in golden.routing.items()
        )
        and 0 <= tokens.min() <= tokens.max() < facts.vocab_size
        and (bool(golden.weights) or "wrong_weight_rows" in golden.gaps.checks)
        and all(
            trace.logits.shape == golden.columns.shape
            and trace.rest.shape == trace.best.shape == golden.columns.shape[:1] == (len(rows),)
            and (trace.hidden is None or trace.hidden.shape == hidden)
            and (trace.following is None or trace.following.shape == trace.rest.shape)
            for trace in golden.traces.values()
        )
    )
