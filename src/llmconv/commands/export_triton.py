"""llmconv export-triton."""

import os
from functools import cached_property

from llmconv.commands import FolderJob
from llmconv.errors import InputError
from llmconv.events import warn
from llmconv.files.folders import local_folder
from llmconv.files.kinds import TOKENIZER_FOLDER
from llmconv.hf.tokenizer import TokenizerFiles, tokenizer_files
from llmconv.option_types import Scope
from llmconv.options import ExportTritonOptions
from llmconv.results import ExportTritonResult
from llmconv.store.manifest import InputSnapshot, Provenance
from llmconv.store.output import staged
from llmconv.text import command, in_words
from llmconv.triton.capacity import fit_caches, gpu_memory
from llmconv.triton.repository import STREAMING_MODEL, TEXT_MODEL, repository_files
from llmconv.trtllm.engine import SERVE_OPTIONS, TUNED_MODEL, Engine, open_engine
from llmconv.trtllm.engine_checks import check_unvalidated_engine

_LAUNCHER = "/app/scripts/launch_triton_server.py"  # in NVIDIA's image; it starts each rank


class ExportTritonJob(FolderJob[ExportTritonResult]):
    options: ExportTritonOptions

    def __init__(self, options: ExportTritonOptions, after: TokenizerFiles | None = None) -> None:
        """In a recipe, `after` is the tokenizer that the engine will have once it is built."""
        self.options = options
        self._engine_path = options.engine_path or os.path.abspath(options.engine_dir)
        _check_engine_path(self._engine_path)
        if after is None:
            _ = self._engine
        else:
            _check_tokenizer(after, "the model", "save the tokenizer in the model's folder")

    @cached_property
    def _snapshot(self) -> InputSnapshot:
        return InputSnapshot.of("engine", local_folder(self.options.engine_dir))

    @cached_property
    def _engine(self) -> Engine:
        engine = open_engine(self._snapshot.folder)
        check_unvalidated_engine(engine)
        _check_text_files(engine)
        return engine

    @cached_property
    def provenance(self) -> Provenance:
        options = self.options.values(Scope.MANIFEST) | {"engine_path": self._engine_path}
        stated = {name: value for name, value in options.items() if value is not None}
        return Provenance("triton", (self._snapshot,), stated)

    def run(self) -> ExportTritonResult:
        engine = self._engine
        lora = fit_caches(engine, gpu_memory(engine, self.options.gpu_memory))
        _warn_of_other_options(engine)
        files = repository_files(engine, self._engine_path, lora)
        size = sum(map(len, files.values()))
        with staged(self.destination, size) as staging:
            for name, data in files.items():
                staging.write(name, data)
            staging.publish(self.provenance.manifest(staging.path))
        return ExportTritonResult(
            output_dir=self.options.output_dir,
            engine_path=self._engine_path,
            tensorrt_llm=engine.version,
            text_model=TEXT_MODEL,
            streaming_model=STREAMING_MODEL,
            has_chat_template=bool(_tokenizer_of(engine).default_chat_template),
            max_batch_size=engine.build.max_batch_size,
            attention_windows=tuple(engine.windows) if engine.windows else None,
            block_reuse=engine.served.kv_cache_config.enable_block_reuse,
            lora_dtype=engine.config.dtype if lora else None,
            lora_cache_bytes=lora.gpu_bytes if lora else None,
            total_bytes=size,
            next_command=self.start_command(),
        )

    def start_command(self) -> str:
        """Return the command that starts Triton, inside NVIDIA's container."""
        ranks, repository = self._engine.config.mapping.world_size, self.options.output_dir
        if ranks == 1:
            return command("tritonserver", f"--model-repository={repository}")
        return command("python3", _LAUNCHER, f"--world_size={ranks}", f"--model_repo={repository}")


def _check_engine_path(path: str) -> None:
    if not path.startswith("/") or path != path.encode(errors="replace").decode():
        raise InputError(
            f"Triton cannot be given the engine's path as {path!r}",
            cause="the path must be absolute, and in UTF-8",
            fix="pass the path inside Triton's container, as in --engine-path /models/trt_engine",
        )


def _tokenizer_of(engine: Engine) -> TokenizerFiles:
    return tokenizer_files([engine.tokenizer] if engine.tokenizer else [])


def _check_text_files(engine: Engine) -> None:
    """Refuse an engine's folder that lacks a file that the text models read."""
    place = engine.folder.describe(TOKENIZER_FOLDER)
    copying = f"copy the fine-tuned model's tokenizer files and config.json to {place}"
    _check_tokenizer(_tokenizer_of(engine), engine.folder.label, copying)
    if missing := engine.missing_configs:
        raise InputError(
            f"{engine.folder.label} has no {in_words(missing)}",
            cause="Triton's text models read the tokenizer's class and the stop ids from there",
            fix="\n".join(map(engine.copy_command, missing))
            + f"\nwhere {TUNED_MODEL} is the fine-tuned model's folder",
        )


def _check_tokenizer(files: TokenizerFiles, owner: str, fix_if_missing: str) -> None:
    if files.vocabulary_owner is None:
        raise InputError(
            f"{owner} has no tokenizer, so Triton cannot take text", fix=fix_if_missing
        )
    if files.json("tokenizer_config.json").get("auto_map"):
        raise InputError(
            f"the tokenizer of {owner} names its own code, and Triton's text models run none",
            found="auto_map, in tokenizer_config.json",
            fix="save the tokenizer as a PreTrainedTokenizerFast, which needs no code; "
            "or use trtllm-serve with --trust_remote_code",
        )


def _warn_of_other_options(engine: Engine) -> None:
    served = engine.served
    sections = filter(None, (served, served.kv_cache_config, served.peft_cache_config))
    if others := [key for section in sections for key in section.model_extra or ()]:
        warn(
            f"Triton does not read {engine.folder.describe(SERVE_OPTIONS)}, and the repository "
            f"does not carry its {in_words(others)}"
        )
