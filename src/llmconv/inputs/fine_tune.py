"""A base model and its adapters, opened together. The jobs of a recipe share one."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmconv.adapters import overlay
from llmconv.adapters.classifier import with_classifier_head
from llmconv.adapters.inclusion import (
    refuse_if_included,
    refuse_if_plainly_included,
    refuse_repeats,
)
from llmconv.adapters.trained_on import as_trained
from llmconv.adapters.vetting import check_values
from llmconv.errors import InputError
from llmconv.events import Silent, listening
from llmconv.files.folders import Folder, local_folder, open_folder
from llmconv.hf.adapter import base_folder, open_adapter
from llmconv.hf.families import model_type_of
from llmconv.hf.model import Model, named_model, tie_stored_copy
from llmconv.hf.readings import warn_of_other_readings
from llmconv.hf.rounding import Rounded
from llmconv.hf.side_files import check_beside_adapter, refuse_differing_copies
from llmconv.hf.stored import open_stored_model
from llmconv.inputs.trained_config import check_trained_config
from llmconv.options import FineTuneOptions
from llmconv.store.manifest import InputSnapshot, read_manifest
from llmconv.text import counted
from llmconv.weights.dtypes import FLOAT_CODES


class FineTune:
    """A base model and its adapters. Only configs and headers are read until `fetch` is called.

    The reference for validation reads `stored`, `adapters` and `trained_on`. Conversion reads three
    views: `named` has the family's standard tensor names, `base` is that model as training saw it,
    and `merged` is `base` with the adapters applied.
    """

    def __init__(self, options: FineTuneOptions) -> None:
        self._options, self._fetched = options, False
        self._rounded: dict[str, Rounded] = {}
        self.trained_on = options.trained_on
        self.adapter_folders = adapter_folders(options.adapter_dir, options.adapter_revision)
        if options.model_dir is not None:
            self.base_folder = open_folder(options.model_dir, options.revision)
        elif self.adapter_folders:
            self.base_folder = base_folder(self.adapter_folders[0], options.revision)
        else:
            raise InputError("no model was given", fix="pass --model-dir, --adapter-dir or both")
        self.snapshots = (
            InputSnapshot.of("model", self.base_folder),
            *(InputSnapshot.of("adapter", folder) for folder in self.adapter_folders),
        )
        self.adapters = [open_adapter(folder) for folder in self.adapter_folders]
        labels = [folder.label for folder in self.adapter_folders]
        self.stored = open_stored_model(self.base_folder, labels, model_type_of)
        for adapter in self.adapters:
            if not _same_place(adapter.folder, self.base_folder):
                check_trained_config(self.stored, adapter.folder)
                check_beside_adapter(adapter, self.stored.files)
        self.named = self.base = self.merged = named_model(self.stored)
        if self.named.family.is_known:
            warn_of_other_readings(self.stored)
        if self.adapters:
            refuse_repeats(self.base_folder, self.adapters)
            self._place_adapters()

    def fetch(self) -> None:
        """Download the weights, and make the checks that need their values."""
        if self._fetched:
            return
        self.stored.fetch()
        if self.adapters:
            for adapter in self.adapters:
                adapter.weights.fetch()
                check_values(adapter)
                refuse_differing_copies(adapter.folder, adapter.weights)
            refuse_repeats(self.base_folder, self.adapters)  # Hub adapters now have digests
            self._refuse_included_adapters()
            if self.base.head_is_embedding and not tie_stored_copy(self.named).head_is_embedding:
                self._overlay(self.named)  # the config says "tied", but the stored head differs
        self._fetched = True

    def rounded(self, dtype: str) -> Rounded:
        """Return the merged tensors, rounded as in an output of this dtype."""
        if dtype not in self._rounded:
            self._rounded[dtype] = Rounded(self.merged, self.base, FLOAT_CODES[dtype])
        return self._rounded[dtype]

    def to_quantize(self, dtype: str) -> Model:
        """Return the model to calibrate and quantize, for an output whose floats have this dtype.

        A fine-tune is not rounded first, which could erase its change. A plain model is cast to the
        dtype, as in NVIDIA's tools.
        """
        if self.adapters or self.rounded(dtype).method == "stochastic":
            return self.merged
        return replace(self.merged, weights=self.rounded(dtype))

    def as_options(self) -> dict[str, Any]:
        """Return the options that name the same model in another command."""
        options = self._options
        found_commit = self.base_folder.commit if options.model_dir is None else None
        return {
            "model_dir": self.base_folder.label,
            "adapter_dir": [folder.label for folder in self.adapter_folders],
            "revision": options.revision or found_commit,
            "adapter_revision": options.adapter_revision,
            "trained_on": options.trained_on,
        }

    def as_reference(self) -> dict[str, Any]:
        """Return the options with which to validate an output that was made from this model."""
        return traced_back(self.as_options())

    def _place_adapters(self) -> None:
        """Find the tensors that the adapters change: by name, or else by asking transformers."""
        try:
            self._overlay(tie_stored_copy(self.named, compare=False))
        except InputError:
            if not self._ask_transformers():
                raise
        else:
            # An untied head must be stored, and only an adapter's key or transformers can name it.
            keys = (key for adapter in self.adapters for key in adapter.weights.tensors)
            is_untied = self.named.head_is_embedding and not self.merged.head_is_embedding
            if is_untied and self.merged.head and not any(".lm_head." in key for key in keys):
                self._ask_transformers()

    def _ask_transformers(self) -> bool:
        """Apply the adapters to the model as transformers loads it. Return False if it cannot."""
        if self.named.family.is_known:
            return False
        from llmconv.hf.loader import loader_for  # it imports torch

        if loader := loader_for(self.named.config):
            self.named = named_model(self.stored, loader)
            self._overlay(tie_stored_copy(self.named, compare=False))
        return loader is not None

    def _overlay(self, base: Model) -> None:
        base = with_classifier_head(base, self.adapters)
        if self.trained_on:
            base = as_trained(base, self.trained_on)
        self.base, self.merged = base, overlay.apply_adapters(base, self.adapters)
        self._rounded.clear()

    def _refuse_included_adapters(self) -> None:
        for index, adapter in enumerate(self.adapters):
            beside = _same_place(adapter.folder, self.base_folder)
            if beside or _lies_inside(adapter.folder, self.base_folder):
                base = with_classifier_head(self.named, [adapter])
                refuse_if_included(base, adapter, unless_sure=beside)
            elif index == 0:  # a later adapter may not even fit the bare base
                refuse_if_plainly_included(with_classifier_head(self.named, [adapter]), adapter)


def traced_back(fine_tune: dict[str, Any]) -> dict[str, Any]:
    """If the options name a folder that llmconv merged, return those of its base and adapters.

    Validating against those inputs checks the merge too. If they are gone, keep the given options.
    """
    location = fine_tune["model_dir"]
    if fine_tune.get("adapter_dir") or not os.path.isdir(location):
        return fine_tune
    with listening(Silent()):
        manifest = read_manifest(local_folder(location))
    if manifest is None or manifest.kind != "merged" or not manifest.inputs_are_at_hand():
        return fine_tune
    return manifest.fine_tune_options() or fine_tune


def _same_place(first: Folder, second: Folder) -> bool:
    if first.root and second.root:
        return first.root.resolve() == second.root.resolve()
    return first == second


def _lies_inside(inner: Folder, outer: Folder) -> bool:
    return bool(inner.root and outer.root and outer.root.resolve() in inner.root.resolve().parents)


def adapter_folders(locations: Sequence[str | Path], given: tuple[str, ...]) -> list[Folder]:
    """Open each adapter. `given` has one revision for all of them, or one for each."""
    revisions = given or ("",)
    if len(revisions) == 1 or len(locations) <= 1:
        revisions = revisions[-1:] * len(locations)
    if len(revisions) != len(locations):
        raise InputError(
            f"{counted(len(locations), 'adapter')} cannot take {len(revisions)} revisions",
            fix="give one --adapter-revision for all, or one for each; '' stands for none",
        )
    pairs = zip(locations, revisions, strict=True)
    return [open_folder(location, revision or None) for location, revision in pairs]
