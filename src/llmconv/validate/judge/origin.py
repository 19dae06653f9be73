"""Compares the inputs that a subject's manifest records with the reference's inputs."""

import os

from llmconv.events import Silent, listening, warn
from llmconv.files.folders import local_folder
from llmconv.store.manifest import InputSnapshot, Manifest, read_manifest
from llmconv.text import listing
from llmconv.validate.golden.file import Golden
from llmconv.validate.judge.findings import Findings

_SAME_INPUTS = "validate against the same model, adapters and --trained-on that the manifest names"


def own_rounding(golden: Golden, manifest: Manifest | None, precision: str) -> str | None:
    """Return how llmconv rounded the weights: "nearest" or "stochastic".

    Returns None unless the manifests show that the reference's own inputs were rounded just once.
    """
    steps, theirs = [manifest], [each.digest for each in golden.description.inputs]
    if manifest and len(manifest.inputs) == 1 and os.path.isdir(manifest.inputs[0].location):
        source = InputSnapshot.of("model", local_folder(manifest.inputs[0].location))
        with listening(Silent()):
            earlier = read_manifest(source.folder)
        is_source = source.record().digest == manifest.inputs[0].digest
        if earlier and is_source and [manifest.inputs[0].digest] != theirs:
            steps.append(manifest := earlier)
    if manifest is None or manifest.options.get("dtype") not in ("auto", "float32", precision):
        return None
    if [each.digest for each in manifest.inputs] != theirs:
        return None
    return "stochastic" if any(s and s.rounding == "stochastic" for s in steps) else "nearest"


def warn_of_other_origin(golden: Golden, manifest: Manifest | None, label: str) -> None:
    made_from = manifest.inputs if manifest else []
    # A checkpoint's one input is often the merge of the reference's model and adapters.
    if len(made_from) == 1 and len(golden.description.inputs) > 1:
        return
    ours = manifest and manifest.options.get("trained_on")
    theirs = golden.description.trained_on
    if made_from and ours != theirs:
        warn(
            f"{label} was made with --trained-on {ours or 'unset'}, "
            f"and the reference has {theirs or 'it unset'}; they must agree"
        )
    if made_from and [o.digest for o in made_from] != [o.digest for o in golden.description.inputs]:
        names = " + ".join(origin.location for origin in made_from)
        warn(f"the manifest of {label} names other files than the reference uses: {names}")


def explain_other_origin(golden: Golden, manifest: Manifest | None, findings: Findings) -> None:
    if cause := _other_origin(golden, manifest):
        findings.explain([f"{cause}."], _SAME_INPUTS)


def doubt_other_origin(golden: Golden, manifest: Manifest | None, findings: Findings) -> None:
    """Add a doubt if the manifest shows an extra adapter, which rounding noise could hide."""
    # As many adapters with other digests may be edited copies, and their share is measured.
    has_more = manifest is not None and len(manifest.inputs) > len(golden.description.inputs)
    same_rounding = manifest and manifest.options.get("trained_on") == golden.description.trained_on
    if (has_more or not same_rounding) and (cause := _other_origin(golden, manifest)):
        findings.doubts.append((f"{cause}. Rounding noise can hide that difference.", _SAME_INPUTS))


def has_same_base(golden: Golden, manifest: Manifest | None) -> bool:
    made_from = manifest.inputs if manifest else []
    return bool(made_from) and made_from[0].digest == golden.description.inputs[0].digest


def _other_origin(golden: Golden, manifest: Manifest | None) -> str | None:
    if manifest is None or not has_same_base(golden, manifest):
        return None
    reference, made_from = golden.description, manifest.inputs
    theirs = {record.digest for record in reference.inputs}
    extras = [f"the adapter {each.location}" for each in made_from if each.digest not in theirs]
    if (trained_on := manifest.options.get("trained_on")) != reference.trained_on:
        extras.append(f"--trained-on {trained_on or 'unset'}")
    return f"Unlike the reference, the subject was made with {listing(extras)}" if extras else None
