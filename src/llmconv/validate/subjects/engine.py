"""An engine as the subject, run by TensorRT-LLM's C++ runtime."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from llmconv.errors import InputError, MachineError
from llmconv.events import warn
from llmconv.files.folders import Folder, local_folder
from llmconv.kernels import require_kernels
from llmconv.store.manifest import InputSnapshot
from llmconv.text import command
from llmconv.trtllm.classes import graph_of
from llmconv.trtllm.engine import Engine, open_engine
from llmconv.trtllm.engine_checks import check_engine
from llmconv.trtllm.log import BUILD_AGAIN
from llmconv.trtllm.lora import MODULES, LoadedAdapter, load_adapter, require_lora
from llmconv.trtllm.machine import (
    GPU,
    is_too_old,
    package_version,
    require_engine_backend,
    require_gpus,
    warn_of_gpu_order,
)
from llmconv.trtllm.memory import CACHE_SHARE, left_for_caches
from llmconv.trtllm.quantization import scheme_of
from llmconv.trtllm.shapes import kernels_for
from llmconv.validate.golden.facts import ModelFacts, check_config_fits
from llmconv.validate.golden.file import Golden
from llmconv.validate.golden.prompts import LengthLimits
from llmconv.validate.golden.trace import SubjectOutput
from llmconv.validate.judge.diagnosis import causes_in_config
from llmconv.validate.judge.settings import Settings
from llmconv.validate.subjects.checkpoint import CheckpointSubject
from llmconv.validate.subjects.config_settings import settings_of
from llmconv.validate.subjects.launch import USUAL_CACHE_SHARE, Launch, mpirun, run_in_child
from llmconv.validate.subjects.opaque import Opaque


class EngineSubject(Opaque):
    kind = "engine"
    make_again = (
        "validate the engine's checkpoint; convert again if that fails, or else build again"
    )
    is_trtllm_graph = True

    def __init__(
        self, folder: Folder, timeout: float, lora: Folder | None = None, has_budget: bool = False
    ) -> None:
        """`has_budget` is true if the user passed --max-kl."""
        self._engine = engine = open_engine(folder)
        self._config, self._timeout = engine.config, timeout
        self.scheme = scheme_of(engine.config.quantization)
        check_engine(engine)
        loaded = _as_this_engine_loads(lora, engine) if lora else None
        # A mixture's tolerances can hide a wrong expert, which only the checkpoint shows.
        needs_twin = self.scheme or graph_of(engine.config).experts
        twin = _its_checkpoint(engine, lora) if needs_twin else None
        if self.scheme and twin is None and not has_budget:
            raise InputError(
                f"{folder.label} is quantized, and its checkpoint cannot be simulated",
                cause="the simulation gives the engine's expected accuracy, but the checkpoint "
                "has moved or changed, its scheme is unsupported, or llmconv did not build "
                "the engine",
                fix="put the checkpoint beside the engine, or state the cost to accept with "
                "--max-kl",
            )
        super().__init__(folder, engine.manifest, engine.config.dtype, loaded, twin)

    def causes_in_config(self, facts: ModelFacts) -> list[str]:
        return causes_in_config(facts, self._config)

    def next_command(self, golden: Golden) -> str:
        return self._engine.serve_command()

    def check_fits(self, facts: ModelFacts) -> None:
        check_config_fits(facts, self._config, self.folder.label)

    def measure_precision(self, facts: ModelFacts, has_adapter: bool) -> str:
        return (self.manifest and self.manifest.weights_precision) or self.dtype

    def settings(self) -> Settings | None:
        return settings_of(self._config, self._engine.windows)

    def limits(self, facts: ModelFacts) -> LengthLimits:
        build = self._engine.build
        return LengthLimits(build.longest_prompt, min(facts.positions, build.max_seq_len))

    def check_machine(self) -> None:
        version, _ = require_engine_backend("validating an engine")
        ranks = self._config.mapping.world_size
        gpus = require_gpus(ranks, "this engine")[:ranks]
        warn_of_gpu_order()
        built_with = self.manifest.versions.get("tensorrt") if self.manifest else None
        versions = [
            ("TensorRT-LLM", self._engine.version, version),
            ("TensorRT", built_with, package_version("tensorrt")),
        ]
        for name, built, installed in versions:
            if built and installed and built != installed:
                can_go_back = not is_too_old(self._engine.version)
                raise MachineError(
                    f"{self.folder.label} was built with {name} {built}, "
                    f"but {installed} is installed",
                    cause="an engine runs only with the versions that built it",
                    fix=f"install {built}, or {BUILD_AGAIN}" if can_go_back else BUILD_AGAIN,
                )
        built_on = (self.manifest and self.manifest.gpu) or {}
        kernels = kernels_for(self._config)
        for gpu in gpus:
            require_kernels(kernels, gpu.name, gpu.sm)
            if built_on.get("compute_capability", gpu.compute_capability) != gpu.compute_capability:
                raise MachineError(
                    f"{self.folder.label} was built for another GPU",
                    found=f"built on the {built_on.get('name')} "
                    f"({built_on['compute_capability']}); "
                    f"this is the {gpu.name} ({gpu.compute_capability})",
                    cause="an engine runs only on the compute capability that built it",
                    fix=BUILD_AGAIN,
                )
        self._launch = Launch(gpus, self._timeout, mpirun(ranks) if ranks > 1 else [])

    def run(self, golden: Golden) -> SubjectOutput:
        build, pipelined = self._engine.build, self._config.mapping.pp_size > 1
        if pipelined and build.gather_generation_logits:
            warn("an engine with pipeline stages that gathers logits may hang until --timeout")
        job = {"backend": "engine", "logits": not pipelined, "windows": self._engine.windows}
        job["cache_share"] = _cache_share(self._engine, self._launch.gpus)
        notes = []
        if pipelined:
            notes.append(
                "With pipeline parallelism, asking for logits may hang, "
                "so only greedy tokens were compared."
            )
        elif not build.gather_context_logits:
            notes.append(
                "The engine was built without --gather-context-logits, "
                "so of each prompt only the last position was compared."
            )
        job["needs_context"] = build.gather_context_logits
        if build.takes_lora:  # the runner needs an adapter, even to run only the base
            job["lora"] = self.lora and str(self.lora.folder.path("").resolve())
            job["hidden_size"] = self._config.hidden_size
            job["query_rows"] = (graph := graph_of(self._config)).heads * graph.head_size
        return run_in_child(self, golden, job, self._launch, notes)


def _cache_share(engine: Engine, gpus: list[GPU]) -> float:
    """Return the share of free memory for the KV cache: the usual, or more if a sequence needs it.

    It is never more than a server takes, so an engine that starts here also starts there.
    """
    memory = min(gpu.free_bytes or gpu.total_bytes or 0 for gpu in gpus)
    if not memory:
        return USUAL_CACHE_SHARE
    lora = engine.lora_sizes
    taken = engine.loaded_bytes(batch_size=1) + (lora.gpu_bytes(lora.cache_for(1)) if lora else 0)
    needed = engine.kv_cache.bytes_for(engine.build.max_seq_len)
    share = needed / max(1, left_for_caches(memory, taken))
    return min(max(USUAL_CACHE_SHARE, share), CACHE_SHARE)


def _its_checkpoint(engine: Engine, lora: Folder | None) -> CheckpointSubject | None:
    """Return the engine's checkpoint, from its recorded path or from beside the engine."""
    for origin in engine.manifest.inputs if engine.manifest else ():
        beside = Path(engine.folder.label).absolute().parent / Path(origin.location).name
        for folder in (local_folder(p) for p in (Path(origin.location), beside) if p.is_dir()):
            if InputSnapshot.of("checkpoint", folder).record().digest == origin.digest:
                with suppress(InputError):  # a scheme that the executor lacks
                    return CheckpointSubject(folder, lora)
    return None


def _as_this_engine_loads(folder: Folder, engine: Engine) -> LoadedAdapter:
    label, built = engine.folder.label, engine.build.lora_config
    again = f"build the engine again with {command('--lora-dir', folder.label)}"
    require_lora(engine.config, label)
    if not engine.build.takes_lora:
        raise InputError(f"{label} was built without the LoRA plugin", fix=again)
    adapter = load_adapter(folder, engine.config)
    if adapter.rank > built.max_lora_rank:
        raise InputError(
            f"{folder.label} has rank {adapter.rank}, but {label} takes at most "
            f"{built.max_lora_rank}",
            fix=again,
        )
    used = {MODULES[module][0] for _, module in adapter.factors}
    applied, gated = {*built.lora_target_modules}, {"mlp_h_to_4h", "mlp_gate"}
    if not gated <= applied:  # the MLP applies its two input projections together, or neither
        applied -= gated
    dropped = [f"this engine drops {name}" for name in sorted(used - applied)]
    return replace(adapter, hazards=adapter.hazards + dropped)
