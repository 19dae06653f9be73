"""What a subject's manifest says that it was made with, and the reference lacks."""

from llmconv.text import listing
from llmconv.validate.golden.file import Golden
from llmconv.validate.judge.findings import Findings
from llmconv.validate.subjects.base import Subject

_SAME_INPUTS = "validate it against the inputs that it was made from"


def explain_other_origin(golden: Golden, subject: Subject, findings: Findings) -> None:
    if cause := _other_origin(golden, subject):
        findings.explain([f"{cause}."], _SAME_INPUTS)


def doubt_other_origin(golden: Golden, subject: Subject, findings: Findings) -> None:
    """For codes whose noise could hide a faint adapter that only the subject has."""
    if cause := _other_origin(golden, subject):
        findings.doubts.append((f"{cause}, which its noise can hide.", _SAME_INPUTS))


def _other_origin(golden: Golden, subject: Subject) -> str | None:
    manifest, reference = subject.manifest, golden.description
    made_from = manifest.inputs if manifest else []
    if not manifest or not made_from or made_from[0].digest != reference.inputs[0].digest:
        return None
    known = {record.digest for record in reference.inputs}
    extras = [f"the adapter {each.location}" for each in made_from if each.digest not in known]
    if (trained_on := manifest.options.get("trained_on")) != reference.trained_on:
        extras.append(f"--trained-on {trained_on or 'unset'}")
    return f"Unlike the reference, it was made with {listing(extras)}" if extras else None
