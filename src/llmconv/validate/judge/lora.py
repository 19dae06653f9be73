"""The checks on an adapter that is applied at run time, and not merged."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from llmconv.results import WeightFault
from llmconv.trtllm.lora import LoadedAdapter
from llmconv.validate.golden.file import Golden
from llmconv.validate.judge.faults import fault_in
from llmconv.validate.judge.findings import Findings
from llmconv.validate.stored.rows import Pairing
from llmconv.weights.dtypes import Array
from llmconv.weights.torch_io import row_blocks

if TYPE_CHECKING:
    from llmconv.validate.reference.rows import ReferenceRows

EXPORT = "export the reference's adapter with `llmconv export-lora`, and serve that folder"
_WRONG_TERM = "gets a different change from the adapter than in PEFT"
_TERM_ERROR = 1e-4  # of the term's length: two float32 products
_WEIGHT_ERROR = 1e-6  # of the row's length: the reference's term is a difference of two weights
_SHOWN = 3


def precision_unmerged(golden: Golden, precision: str) -> str:
    """Return the precision of a checkpoint's weights plus a run-time adapter.

    The adapter's term is never rounded into the weights. So if the checkpoint also holds the base
    exactly, the sum equals the float32 reference.
    """
    stored = (tensor.entry for tensor in golden.weights if tensor.entry.origin == "stored")
    is_rounded = golden.facts.folds or any(precision in entry.rounded_in for entry in stored)
    return precision if is_rounded or precision != golden.facts.dtype else "float32"


def check_loader(adapter: LoadedAdapter, hides_weights: bool, findings: Findings) -> None:
    """Check that TensorRT-LLM can load the adapter.

    A part that it would misread counts only if the weights cannot be read to show the effect.
    """
    label = adapter.folder.label
    faults = adapter.failures + (adapter.hazards if hides_weights else [])
    findings.at_most("loader_faults", len(faults), 0)
    causes = [f"TensorRT-LLM cannot load {label}: {text}." for text in adapter.failures[:_SHOWN]]
    findings.explain(causes, EXPORT)


def explain_hazards(adapter: LoadedAdapter, findings: Findings) -> None:
    label = adapter.folder.label
    causes = [f"TensorRT-LLM misreads {label}: {text}." for text in adapter.hazards[:_SHOWN]]
    findings.explain(causes, EXPORT)


def wrong_terms(
    golden: Golden, pairings: Sequence[Pairing], reference: "ReferenceRows"
) -> list[WeightFault]:
    """Return faults where a rank's LoRA term differs from PEFT's, ignoring the base weights."""
    plain = golden.unfolded_weights()
    wrong: dict[tuple[str, tuple[int, ...]], list[tuple[Pairing, Array]]] = defaultdict(list)
    for pairing in pairings:
        stored, theirs = pairing.stored, pairing.reference_rows
        if not stored.terms or pairing.reference is None or theirs is None:
            continue
        entry, masks = plain[pairing.reference.entry.name].entry, []
        for block in row_blocks((len(theirs), stored.width)):
            ours, rows = torch.from_numpy(pairing.rows[block]), theirs[block]
            found = torch.cat([terms.rows(stored.name, ours) for terms in stored.terms], 1)
            expected = torch.zeros_like(found)
            if entry.origin == "computed":
                expected = reference.merged(entry, rows) - reference.bare(entry, rows)
            allowed = _TERM_ERROR * found.norm(dim=1).numpy() + _WEIGHT_ERROR * stored.norms[ours]
            masks.append(~((found - expected * pairing.factor).norm(dim=1).numpy() <= allowed))
        if (mask := np.concatenate(masks)).any():
            wrong[stored.name, stored.ranks].append((pairing, mask))
    return [
        replace(fault_in(parts), kind="adapter term", problem=_WRONG_TERM)
        for parts in wrong.values()
    ]
