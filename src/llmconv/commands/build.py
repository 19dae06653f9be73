"""llmconv build."""

from dataclasses import asdict
from functools import cached_property
from typing import Any

from llmconv.build.flags import warn_of_unknown_flags
from llmconv.build.plan import check_checkpoint, plan_build
from llmconv.build.run import LOG, TIMING_CACHE, build_engine
from llmconv.build.toolchain import Toolchain, check_machine
from llmconv.commands.fine_tune import traced_back
from llmconv.commands.job import FolderJob
from llmconv.convert.plan import Plan
from llmconv.events import note, warn
from llmconv.files.folders import local_folder
from llmconv.option_types import Scope
from llmconv.options import BuildOptions, ValidateOptions
from llmconv.results import BuildResult
from llmconv.store.manifest import InputSnapshot, Manifest, Provenance
from llmconv.text import byte_size
from llmconv.trtllm.checkpoint import Checkpoint, open_checkpoint
from llmconv.trtllm.config import CheckpointConfig
from llmconv.trtllm.engine import OWN_TOKENIZER, open_engine


class BuildJob(FolderJob[BuildResult]):
    options: BuildOptions

    def __init__(self, options: BuildOptions, after: Plan | None = None) -> None:
        """`after` plans the checkpoint that is yet to be written to `options.checkpoint_dir`."""
        self.options = options
        if after:
            config = CheckpointConfig.model_validate(after.config)
            self.plan = plan_build(config, options, max(file.nbytes for file in after.files))
        else:
            self.plan = plan_build(self._checkpoint.config, options, self._checkpoint.rank_bytes)

    @cached_property
    def provenance(self) -> Provenance:
        snapshot = InputSnapshot.of("checkpoint", local_folder(self.options.checkpoint_dir))
        return Provenance("engine", (snapshot,), self.options.values(Scope.MANIFEST))

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        checkpoint = open_checkpoint(self.provenance.inputs[0].folder)
        check_checkpoint(checkpoint)
        return checkpoint

    @cached_property
    def _toolchain(self) -> Toolchain:
        return check_machine(self.plan)

    def check_machine(self) -> None:
        _ = self._toolchain

    def would_write(self, manifest: Manifest) -> bool:
        gpu = manifest.gpu or {}
        built_for = manifest.versions.get("tensorrt_llm"), gpu.get("compute_capability")
        here = self._toolchain.version, self._toolchain.gpu.compute_capability
        return built_for == here and super().would_write(manifest)

    def dry_run(self) -> BuildResult:
        self._note_memory()
        warn_of_unknown_flags(self.plan.flags)
        if self.plan.windows:
            warn(
                "trtllm-build may fail on the runtime_defaults in this config.json; "
                "`llmconv build` hides that key from it"
            )
        checkpoint, output = self.options.checkpoint_dir, self.options.output_dir
        cache = {"--output_timing_cache": [str(output / TIMING_CACHE)]}
        return self._result(self.plan.command("trtllm-build", checkpoint, output, cache), None)

    def run(self) -> BuildResult:
        self._note_memory()
        self.destination.check()
        arguments = build_engine(
            self._checkpoint,
            self.plan,
            self._toolchain,
            self.destination,
            self.provenance,
            self.options.timeout,
        )
        reference = self._reference()
        if reference.get("adapter_dir"):
            note(OWN_TOKENIZER)
        engine = open_engine(local_folder(self.options.output_dir))
        return self._result(arguments, engine.serve_command(reference["model_dir"]))

    def _note_memory(self) -> None:
        needed = byte_size(self.plan.gpu_bytes)
        note(f"each rank needs about {needed} of GPU memory, plus activations")

    def _reference(self) -> dict[str, Any]:
        """The options that name the model which the checkpoint was made from."""
        manifest = self._checkpoint.manifest
        return (manifest and manifest.fine_tune_options()) or {"model_dir": "HF_MODEL"}

    def _result(self, arguments: list[str], serve_command: str | None) -> BuildResult:
        output, plan = self.options.output_dir, self.plan
        return BuildResult(
            output_dir=output,
            dry_run=self.options.dry_run,
            command=tuple(arguments),
            **asdict(plan.limits),
            gpu_bytes_per_rank=plan.gpu_bytes,
            attention_windows=tuple(plan.windows) if plan.windows else None,
            log=None if self.options.dry_run else output / LOG,
            serve_command=serve_command,
            next_command=ValidateOptions.command_line(
                **traced_back(self._reference()), engine_dir=output
            ),
        )
