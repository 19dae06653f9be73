"""Open an engine's folder, and write the command that serves it."""

import json
import re
from dataclasses import dataclass

import yaml
from pydantic import Field, PositiveInt

from llmconv.errors import InputError
from llmconv.events import warn
from llmconv.files.documents import Document, Json, parse_as, read_document
from llmconv.files.folders import Folder, local_folder
from llmconv.files.kinds import TOKENIZER_FOLDER, require_kind
from llmconv.store.manifest import Manifest, read_manifest
from llmconv.text import command, listing
from llmconv.trtllm.config import CheckpointConfig, Section

WAITS_FOR_LOGITS = "the first rank would wait for logits that the last stage never sends"
TUNED_MODEL = "HF_MODEL"  # a placeholder in printed commands, for the fine-tuned model's folder
SERVE_OPTIONS = "serve.yaml"  # the attention windows, as trtllm-serve takes them
GENERATION_CONFIG = "generation_config.json"
_VOCABULARY = re.compile(r"tokenizer\.json|vocab\.(json|txt)|.+\.(model|tiktoken|tokenizer)")


class LoraConfig(Document):
    max_lora_rank: int = 64
    lora_target_modules: list[str] = Field(default_factory=list)


class BuildConfig(Document):
    max_batch_size: PositiveInt
    max_input_len: PositiveInt
    max_seq_len: PositiveInt
    max_num_tokens: PositiveInt | None = None
    gather_context_logits: bool = False
    gather_generation_logits: bool = False
    kv_cache_type: str | None = None
    plugin_config: Json = Field(default_factory=dict)
    lora_config: LoraConfig = Field(default_factory=LoraConfig)

    @property
    def takes_lora(self) -> bool:
        return bool(self.plugin_config.get("lora_plugin"))

    @property
    def longest_prompt(self) -> int:
        return min(self.max_input_len, self.max_num_tokens or self.max_input_len)


class _EngineConfig(Document):
    version: str
    pretrained_config: CheckpointConfig
    build_config: BuildConfig


class CacheOptions(Section):
    max_attention_window: list[PositiveInt] | None = None
    enable_block_reuse: bool = True


class _ServeOptions(Section):
    kv_cache_config: CacheOptions = Field(default_factory=CacheOptions)


@dataclass(frozen=True)
class Engine:
    folder: Folder
    version: str
    config: CheckpointConfig
    build: BuildConfig
    manifest: Manifest | None
    served_cache: CacheOptions | None  # from its serve.yaml, if it has one

    @property
    def windows(self) -> list[int] | None:
        """The attention windows that the server will get, which are also the ones to validate."""
        if self.served_cache:
            return self._capped(self.served_cache.max_attention_window)
        return self.model_windows

    @property
    def model_windows(self) -> list[int] | None:
        """The attention windows that the engine was built for."""
        return self._capped(
            (self.manifest and self.manifest.attention_windows) or self.config.windows
        )

    def _capped(self, windows: list[int] | None) -> list[int] | None:
        return [min(size, self.build.max_seq_len) for size in windows] if windows else None

    @property
    def tokenizer(self) -> Folder | None:
        if not self.folder.path(TOKENIZER_FOLDER).is_dir():
            return None
        inner = local_folder(self.folder.describe(TOKENIZER_FOLDER))
        return inner if any(map(_VOCABULARY.fullmatch, inner.names)) else None

    def serve_command(self) -> str:
        """Return the trtllm-serve command for this engine.

        Files that the folder lacks are taken from the placeholder TUNED_MODEL. The command then
        fails until the user fills that in, so it never serves with another model's tokenizer.
        """
        self._warn_of_gaps()
        label, tokenizer = self.folder.label, self.tokenizer
        words = ["trtllm-serve", label, "--backend", "tensorrt"]
        words += ["--tokenizer", tokenizer.label if tokenizer else TUNED_MODEL]
        words += ["--max_batch_size", str(self.build.max_batch_size)]
        words += ["--max_num_tokens", str(self.build.max_num_tokens or self.build.max_seq_len)]
        words += ["--fail_fast_on_attention_window_too_large"]  # or it silently shrinks a window
        line = command(*words)
        if self.served_cache:
            line = command(*words, "--extra_llm_api_options", self.folder.describe(SERVE_OPTIONS))
        elif self.windows:  # the server reads windows only from a YAML file; JSON is valid YAML
            options = command("echo", json.dumps(serve_options(self.windows)))
            line = f"{options} | {command(*words, '--extra_llm_api_options', '/dev/stdin')}"
        if GENERATION_CONFIG not in self.folder.names:  # without its stop ids, answers never end
            line = f"{command('cp', f'{TUNED_MODEL}/{GENERATION_CONFIG}', label)} && {line}"
        return line

    def _warn_of_gaps(self) -> None:
        tokenizer = self.tokenizer
        present = {
            "tokenizer": tokenizer,
            GENERATION_CONFIG: GENERATION_CONFIG in self.folder.names,
        }
        for part in (part for part, is_present in present.items() if not is_present):
            warn(
                f"{self.folder.label} has no {part}, so the serve command takes it from "
                f"{TUNED_MODEL}; replace that word with the fine-tuned model's folder, which is "
                "the merged folder if there was an adapter"
            )
        if tokenizer and "auto_map" in tokenizer.optional_json("tokenizer_config.json"):
            warn(
                f"the tokenizer in {tokenizer.label} names its own code; if the server cannot "
                "load the tokenizer otherwise, read that code and add --trust_remote_code"
            )


def serve_options(windows: list[int]) -> Json:
    """Return trtllm-serve's options for these attention windows.

    Block reuse is turned off if the windows differ by layer, because faults have been reported
    there.
    """
    reuse = {"enable_block_reuse": False} if len(set(windows)) > 1 else {}
    return {"kv_cache_config": {"max_attention_window": windows, **reuse}}


def engine_files(world_size: int) -> list[str]:
    return [f"rank{rank}.engine" for rank in range(world_size)]


def open_engine(folder: Folder) -> Engine:
    require_kind(folder, "engine")
    stored = parse_as(_EngineConfig, folder.json("config.json"), folder.describe("config.json"))
    names = engine_files(stored.pretrained_config.mapping.world_size)
    if missing := [name for name in names if name not in folder.names]:
        raise InputError(
            f"{folder.label} lacks {listing(missing, 3)}",
            cause="the build did not finish: config.json is written before the engines",
            fix="build it again with `llmconv build`",
        )
    config, build = stored.pretrained_config, stored.build_config
    return Engine(folder, stored.version, config, build, read_manifest(folder), _served(folder))


def _served(folder: Folder) -> CacheOptions | None:
    if SERVE_OPTIONS not in folder.names:
        return None
    where, text = folder.describe(SERVE_OPTIONS), read_document(folder.path(SERVE_OPTIONS))
    try:
        options = yaml.safe_load(text)
    except Exception as error:  # PyYAML passes on any error from constructing a value
        raise InputError(
            f"{where} is not valid YAML", found=str(error)[:300], fix="correct it, or remove it"
        ) from error
    return parse_as(_ServeOptions, options or {}, where).kv_cache_config
