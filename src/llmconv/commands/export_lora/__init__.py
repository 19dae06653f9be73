"""llmconv export-lora."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import TypeVar

from llmconv.adapters.vetting import check_values
from llmconv.commands import FolderJob
from llmconv.commands.export_lora.target import Target
from llmconv.convert.families import describe
from llmconv.convert.lora.plan import LoraPlan
from llmconv.convert.lora.terms import Unservable, terms_of, unservable
from llmconv.errors import InputError
from llmconv.events import task
from llmconv.files.documents import json_bytes
from llmconv.files.folders import Folder, local_folder
from llmconv.hf.adapter import open_adapter
from llmconv.inputs.fine_tune import adapter_folders
from llmconv.options import ExportLoraOptions, MergeOptions, ValidateOptions
from llmconv.results import ExportedAdapter, ExportLoraResult
from llmconv.store.manifest import InputSnapshot, Provenance
from llmconv.store.output import staged
from llmconv.text import counted
from llmconv.trtllm.lora import lora_request, require_lora

T = TypeVar("T")
U = TypeVar("U")


def export_adapters(options: ExportLoraOptions) -> ExportLoraResult:
    target = Target(options)
    jobs = plan_exports(target)
    for job in jobs:
        job.destination.check()
    for_each(jobs, ExportJob.check)
    with task("exporting", len(jobs)) as advance:
        exported = []
        for job in jobs:
            exported.append(job.run())
            advance(1)
    first = {"adapter_dir": exported[0].adapter, "lora_dir": exported[0].output_dir}
    return ExportLoraResult(
        output_dir=options.output_dir,
        adapters=tuple(exported),
        next_command=ValidateOptions.command_line(
            model_dir=target.model_dir_for(jobs[0].adapter),
            **first,
            checkpoint_dir=options.checkpoint_dir,
        ),
    )


def plan_exports(target: Target) -> list["ExportJob"]:
    """Return a job for each adapter. If several are refused, one error names them all."""
    options = target.options
    folders = adapter_folders(options.adapter_dir, options.adapter_revision)
    if not folders:
        raise InputError("no adapter was given", fix="pass --adapter-dir")
    merging = "\n".join(_merge_command(target, folder) for folder in folders)
    require_lora(target.config, options.checkpoint_dir, merging)
    names = dict(zip(folders, _names(folders), strict=True))
    return for_each(folders, lambda folder: ExportJob(target, folder, names[folder]))


def for_each(items: Sequence[T], work: Callable[[T], U]) -> list[U]:
    results, refusals = [], []
    for item in items:
        try:
            results.append(work(item))
        except InputError as error:
            refusals.append(error)
    if len(refusals) > 1:
        raise InputError(
            f"{counted(len(refusals), 'adapter')} cannot be exported, so none was",
            cause="\n".join(
                f"{e.message}: {e.cause or e.found}".removesuffix(": ") for e in refusals
            ),
            fix="\n".join(dict.fromkeys(error.fix for error in refusals)),
        )
    if refusals:
        raise refusals[0]
    return results


class ExportJob(FolderJob[ExportedAdapter]):
    """Exports one adapter to its own folder, so that each can be replaced separately."""

    options: ExportLoraOptions

    def __init__(self, target: Target, folder: Folder, name: str) -> None:
        self.name, self._target = name, target
        self.options = replace(target.options, output_dir=target.options.output_dir / name)
        self._snapshot, self.adapter = InputSnapshot.of("adapter", folder), open_adapter(folder)
        model = target.model_for(self.adapter)
        spec = describe(model.config, model.config_label)
        with self._merging_instead():
            self._terms = terms_of(self.adapter, model)
            self.plan = LoraPlan(spec, target.layout, self._terms.low_rank)
            adapts_output = any(name.endswith("o_proj.weight") for name in self._terms.low_rank)
            if adapts_output and spec.sizes.heads.query_rows != spec.sizes.hidden:
                cause = (
                    "TensorRT-LLM's runtime assumes that o_proj is square, and this model's is not"
                )
                raise unservable(self.adapter, cause)
            if not self.plan.modules:
                raise unservable(self.adapter, "the adapter has no low-rank update for any layer")
            target.check_tokenizer(self.adapter, model)
        self.nbytes, self._is_checked = self.plan.file.nbytes, False

    @cached_property
    def provenance(self) -> Provenance:
        checkpoint = InputSnapshot.of("checkpoint", local_folder(self.options.checkpoint_dir))
        return Provenance("lora", (checkpoint, self._snapshot), {"triton": self.options.triton})

    def check(self) -> None:
        """Run the checks that read tensor values, once."""
        from llmconv.weights.floats import narrow

        if not self._is_checked:
            self.adapter.weights.fetch()
            check_values(self.adapter)
            self._target.check_base(self.adapter)
            with self._merging_instead():
                self._target.check_saved(self.adapter, self._terms)
            if self._target.config.dtype == "float16":
                for name in self.plan.tensors:  # the loader will round them, so none may overflow
                    narrow(self.plan.read_float32(name), "F16", name)
        self._is_checked = True

    def run(self) -> ExportedAdapter:
        from llmconv.convert.lora.triton import write_triton_files
        from llmconv.weights.writer import write_files

        self.check()
        plan, triton = self.plan, self.options.triton
        room = plan.file.nbytes * (3 if triton else 1)  # Triton's copy is padded
        with staged(self.destination, room) as staging:
            write_files(staging.path, [plan.file], plan, lambda _: None)
            base = self.adapter.config.get("base_model_name_or_path")
            staging.write("adapter_config.json", json_bytes(plan.config(base)))
            if triton:
                write_triton_files(staging.path, plan, self._target.config.dtype)
            staging.publish(self.provenance.manifest(staging.path))
        return self.result()

    def result(self) -> ExportedAdapter:
        output = self.options.output_dir
        return ExportedAdapter(
            name=self.name,
            adapter=self.adapter.folder.label,
            output_dir=output,
            rank=self.plan.rank,
            total_bytes=self.plan.file.nbytes,
            lora_request=lora_request(local_folder(output)),
        )

    @contextmanager
    def _merging_instead(self) -> Iterator[None]:
        try:
            yield
        except Unservable as error:
            error.fix = _merge_command(self._target, self.adapter.folder)
            raise


def _merge_command(target: Target, adapter: Folder) -> str:
    base, output = target.options.model_dir or target.origin, f"merged-{_names([adapter])[0]}"
    return MergeOptions.command_line(model_dir=base, adapter_dir=adapter.label, output_dir=output)


def _names(folders: Sequence[Folder]) -> list[str]:
    """Return each folder's name, prefixed with as many parent names as make it unique."""
    paths = [
        Path(f.label if f.commit else os.path.abspath(f.root or f.label)).parts for f in folders
    ]
    for index, path in enumerate(paths):
        if path in paths[:index]:
            raise InputError(f"{folders[index].label} is given twice", fix="give it once")
    depths = [1] * len(paths)
    while True:
        names = list(map(_name, paths, depths))
        counts = Counter(name.lower() for name in names)
        if len(counts) == len(names):
            return names
        depths = [d + (counts[name.lower()] > 1) for d, name in zip(depths, names, strict=True)]


def _name(path: tuple[str, ...], depth: int) -> str:
    """Join the last `depth` parts of a path into a safe folder name.

    Different paths can still collide, as C++ and C# do. Past the path's length, a hash is added.
    """
    parts = path[-depth:]
    if depth > len(path):
        parts = (path[-1], sha256(os.fsencode("/".join(path))).hexdigest()[:8])
    return re.sub(r"[^\w.-]+", "-", "-".join(parts)).strip("-.") or "adapter"
