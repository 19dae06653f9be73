"""llmconv build."""

import math
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from llmconv.build.flags import warn_of_unknown_flags
from llmconv.build.lora import as_trained, largest_rank, lora_folders
from llmconv.build.plan import check_checkpoint, plan_build
from llmconv.build.quantized import stored_layout
from llmconv.build.run import LOG, TIMING_CACHE, build_engine, crashes_trtllm_build
from llmconv.build.tokenizer import files_for_engine
from llmconv.build.toolchain import Toolchain, check_machine
from llmconv.commands import PlannedJob
from llmconv.convert.families import describe
from llmconv.convert.lora.plan import rearranged_modules
from llmconv.convert.plan import Plan
from llmconv.events import Silent, listening, note, warn
from llmconv.files.documents import read_json
from llmconv.files.folders import local_folder
from llmconv.files.kinds import TOKENIZER_FOLDER
from llmconv.inputs.fine_tune import traced_back
from llmconv.option_types import Scope
from llmconv.options import BuildOptions, ValidateOptions
from llmconv.results import BuildResult
from llmconv.store.manifest import InputSnapshot, Manifest, Provenance
from llmconv.text import byte_size
from llmconv.trtllm.checkpoint import Checkpoint, open_checkpoint
from llmconv.trtllm.config import CheckpointConfig
from llmconv.trtllm.engine import TUNED_MODEL, open_engine
from llmconv.trtllm.lora import lora_request, require_lora
from llmconv.trtllm.memory import loaded_bytes


class BuildJob(PlannedJob[BuildResult]):
    options: BuildOptions

    def __init__(
        self, options: BuildOptions, after: Plan | None = None, lora_rank: int | None = None
    ) -> None:
        """In a recipe, `after` is the checkpoint's plan, and `lora_rank` its adapters' largest."""
        self.options = options
        if after:
            config = CheckpointConfig.model_validate(after.config)
            ranks = [{k: v.info for k, v in file.tensors.items()} for file in after.files]
        else:
            config = self._checkpoint.config
            ranks = [dict(rank.tensors) for rank in self._checkpoint.ranks]
        if options.lora_dir and not lora_rank:
            require_lora(config, options.checkpoint_dir)
            adapters = lora_folders(options.lora_dir)
            lora_rank = largest_rank(adapters, self._checkpoint, self._rearranged())
        weight_bytes = max(loaded_bytes(config, rank) for rank in ranks)
        self.plan = plan_build(config, options, weight_bytes, lora_rank)
        if not after:
            self.plan = replace(self.plan, stored_layout=stored_layout(self._checkpoint))

    def _rearranged(self) -> set[str]:
        """Return the modules whose rows were rescaled or reordered in conversion.

        Only llmconv's converter does that, and its checkpoints include the model's config.
        """
        config = Path(self.options.checkpoint_dir, TOKENIZER_FOLDER, "config.json")
        if not config.is_file():
            return set()
        return rearranged_modules(describe(read_json(config), str(config)))

    @cached_property
    def provenance(self) -> Provenance:
        # An engine depends on its adapters only through their largest rank.
        rank = {"max_lora_rank": self._max_lora_rank} if self.plan.lora else {}
        return Provenance("engine", (self._snapshot,), self.options.values(Scope.MANIFEST) | rank)

    @property
    def _max_lora_rank(self) -> int | None:
        return self.plan.lora.rank if self.plan.lora else None

    @cached_property
    def _snapshot(self) -> InputSnapshot:
        return InputSnapshot.of("checkpoint", local_folder(self.options.checkpoint_dir))

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        checkpoint = open_checkpoint(self._snapshot.folder)
        check_checkpoint(checkpoint)
        return checkpoint

    @cached_property
    def _toolchain(self) -> Toolchain:
        tools, self.plan = check_machine(self.plan)
        return tools

    def check_machine(self) -> None:
        _ = self._toolchain

    def would_write(self, manifest: Manifest) -> bool:
        tools, versions = self._toolchain, manifest.versions
        built_with = versions.get("tensorrt_llm"), versions.get("tensorrt", "")
        wanted, built_for = self.provenance, manifest.options.get("max_lora_rank")
        if isinstance(built_for, int) and built_for >= (self._max_lora_rank or math.inf):
            wanted = replace(wanted, options=wanted.options | {"max_lora_rank": built_for})
        return (
            built_with == (tools.version, tools.tensorrt_version)
            and (manifest.gpu or {}).get("compute_capability") == tools.gpu.compute_capability
            and manifest.key == wanted.key
        )

    def dry_run(self) -> BuildResult:
        self._note_memory()
        warn_of_unknown_flags(self.plan.flags)
        checkpoint, output = self.options.checkpoint_dir, self.options.output_dir
        if crashes_trtllm_build(self._checkpoint):
            warn(
                f"this command will crash on the runtime_defaults in {checkpoint}/config.json; "
                "run `llmconv build`, which hides that key from trtllm-build, or convert again"
            )
        if layout := self.plan.stored_layout:
            note(
                f"the quantized weights suit only GPUs of {layout}; "
                "`llmconv build` refuses any other"
            )
        note("this command alone leaves out the tokenizer and settings that `llmconv build` adds")
        cache = {"--output_timing_cache": [str(output / TIMING_CACHE)]}
        return self._result(self.plan.command("trtllm-build", checkpoint, output, cache), None)

    def run(self) -> BuildResult:
        self.destination.check()
        for_serving = files_for_engine(self._checkpoint)
        tools = self._toolchain  # checking the GPU may change the plan
        self._note_memory()
        arguments = build_engine(
            self._checkpoint,
            self.plan,
            tools,
            for_serving,
            self.destination,
            self.provenance,
            self.options.timeout,
        )
        engine = open_engine(local_folder(self.options.output_dir))
        return self._result(arguments, engine.serve_command())

    def _note_memory(self) -> None:
        plan = self.plan
        batch = plan.limits.max_batch_size
        full = plan.fixed_bytes + (plan.gpu_bytes - plan.fixed_bytes) * batch
        note(
            f"each rank needs about {byte_size(plan.gpu_bytes)} of GPU memory for one full "
            f"sequence, and {byte_size(full)} for a batch of {batch}, plus activations"
        )

    def _reference(self) -> dict[str, Any]:
        """Return the options that name the model from which the checkpoint was converted."""
        manifest = self._checkpoint.manifest
        return (manifest and manifest.fine_tune_options()) or {"model_dir": TUNED_MODEL}

    def _result(self, arguments: list[str], serve_command: str | None) -> BuildResult:
        output, plan = self.options.output_dir, self.plan
        adapters, checking = lora_folders(self.options.lora_dir), traced_back(self._reference())
        if adapters:
            with listening(Silent()):
                origin = as_trained(adapters[0])
            checking["adapter_dir"] = [*checking.get("adapter_dir", ()), origin]
            checking["lora_dir"] = adapters[0].label
        return BuildResult(
            output_dir=output,
            dry_run=self.options.dry_run,
            command=tuple(arguments),
            **plan.limits.sizes,
            gpu_bytes_per_rank=plan.gpu_bytes,
            attention_windows=tuple(plan.windows) if plan.windows else None,
            log=None if self.options.dry_run else output / LOG,
            serve_command=serve_command,
            max_lora_rank=self._max_lora_rank,
            lora_requests=tuple(map(lora_request, adapters)),
            next_command=ValidateOptions.command_line(**checking, engine_dir=output),
        )
