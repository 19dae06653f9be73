"""A greedy token that is not among the reference's recorded top tokens."""

from types import SimpleNamespace

import numpy as np
import pytest

from llmconv.options import ValidateOptions
from llmconv.validate.judge.checks import check_tokens
from llmconv.validate.judge.findings import Findings

UNRECORDED = 99


@pytest.mark.parametrize(
    ("last_top_logit", "has_logits", "best", "margin", "passed"),
    [
        (-0.5, True, UNRECORDED, 0.5, True),
        (-3.0, True, UNRECORDED, 3.0, False),  # it is no near-tie
        (-0.5, False, UNRECORDED, None, False),  # nothing else checks this position
        (-0.5, True, 7, None, False),  # the subject's logits chose another token
    ],
)
def test_it_passes_only_at_a_wide_tie_with_logits(last_top_logit, has_logits, best, margin, passed):
    rows = SimpleNamespace(decoding=np.array([False]))
    golden = SimpleNamespace(top=3, columns=np.array([[7, 8, 9, 0]]), rows=rows)
    expected = SimpleNamespace(logits=np.array([[0, -0.25, last_top_logit, -9]]))
    bounds = SimpleNamespace(golden=golden, expected=expected, near_tie=lambda: 1.0)
    found = SimpleNamespace(present=np.array([has_logits]), best=np.array([best]))
    findings, options = Findings(), ValidateOptions(golden="golden", engine_dir="engine")
    check_tokens(bounds, {0: UNRECORDED}, np.array([True]), found, options, findings)
    assert [(check.value, check.passed) for check in findings.checks] == [(margin, passed)]
