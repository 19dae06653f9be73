"""The quantized weights that a server runs. Their run on the CPU sets the server's bounds."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from llmconv.errors import InputError
from llmconv.files.folders import Folder
from llmconv.files.kinds import kind_of
from llmconv.options import ValidateOptions
from llmconv.validate.comparison import compare
from llmconv.validate.golden.trace import Trace
from llmconv.validate.judge.findings import Findings
from llmconv.validate.judge.quantization import adopt
from llmconv.validate.subjects.base import Comparison, Subject
from llmconv.validate.subjects.opening import open_subject

_SERVER_OPTIONS = ("url", "served_model", "served_dir", "concurrency", "lora_dir")
_SUBJECT_OPTIONS = {"model": "merged_dir", "checkpoint": "checkpoint_dir", "engine": "engine_dir"}


def open_served(folder: Folder, lora: Folder | None, options: ValidateOptions) -> Subject:
    """Open --served-dir as a subject. A quantized engine is replaced by its checkpoint."""
    if (kind := kind_of(folder)) not in _SUBJECT_OPTIONS:
        raise InputError(
            f"--served-dir {folder.label} is an adapter",
            fix="pass the folder, checkpoint or engine whose weights the server loaded",
        )
    changes: dict[str, Any] = dict.fromkeys(_SERVER_OPTIONS)
    changes[_SUBJECT_OPTIONS[kind]] = Path(folder.label)
    subject = open_subject(folder, lora, replace(options, **changes))
    if kind == "engine" and (checkpoints := subject.folders[1:]):
        return open_served(checkpoints[0], lora, options)
    return subject


def can_simulate(served: Subject, has_lora: bool) -> bool:
    """Return whether it has quantization to simulate. `has_lora` is for an adapter at run time."""
    if served.scheme and served.kind == "merged" and has_lora:
        raise InputError(
            f"llmconv cannot simulate the quantized folder {served.folders[0].label} "
            "with an adapter at run time",
            fix="leave out --served-dir, and state the cost to accept with --max-kl",
        )
    return bool(served.scheme) and served.kind != "engine"


def simulate(served: Subject, comparison: Comparison, findings: Findings) -> Trace | None:
    """Validate the served weights, and add what was found. Return their run if they are faithful.

    The run of wrong weights is far from the reference, and would admit an equally wrong server.
    """
    # The user's bound on single log-probabilities is for the server.
    options = replace(comparison.options, max_logit_error=None)
    result, observed = compare(served, replace(comparison, options=options))
    adopt(result, findings)
    return observed.trace if result.faithful else None
