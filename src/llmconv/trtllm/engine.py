"""An engine folder, as trtllm-build leaves it."""

import json
import re
from dataclasses import dataclass

import yaml
from pydantic import Field, PositiveInt

from llmconv.errors import InputError
from llmconv.events import warn
from llmconv.files.documents import Document, Json, parse_as, read_text
from llmconv.files.folders import Folder, local_folder
from llmconv.files.kinds import TOKENIZER_FOLDER, require_kind
from llmconv.store.manifest import Manifest, read_manifest
from llmconv.text import command, listing
from llmconv.trtllm.config import CheckpointConfig, Section
from llmconv.trtllm.machine import release

WAITS_FOR_LOGITS = "its first rank would wait for logits that the last stage never sends"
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
        """Those that the server will be given, so that what is validated is what is served."""
        if self.served_cache:
            return self.served_cache.max_attention_window or None
        windows = (self.manifest and self.manifest.attention_windows) or self.config.windows
        return windows and [min(size, self.build.max_seq_len) for size in windows]

    @property
    def tokenizer(self) -> Folder | None:
        if not self.folder.path(TOKENIZER_FOLDER).is_dir():
            return None
        inner = local_folder(self.folder.describe(TOKENIZER_FOLDER))
        return inner if any(map(_VOCABULARY.fullmatch, inner.names)) else None

    def serve_command(self, fallback_tokenizer: str) -> str:
        """The trtllm-serve command, with warnings of whatever the folder lacks for serving."""
        self._warn_of_gaps(fallback_tokenizer)
        tokenizer = own.label if (own := self.tokenizer) else fallback_tokenizer
        words = ["trtllm-serve", self.folder.label, "--backend", "tensorrt"]
        words += ["--tokenizer", tokenizer, "--max_batch_size", str(self.build.max_batch_size)]
        words += ["--max_num_tokens", str(self.build.max_num_tokens or self.build.max_seq_len)]
        if release(self.version) >= (1, 0):  # else a window that does not fit is silently shrunk
            words += ["--fail_fast_on_attention_window_too_large"]
        if self.served_cache:
            return command(*words, "--extra_llm_api_options", self.folder.describe(SERVE_OPTIONS))
        if self.windows:  # the server takes them only from a file, and JSON is YAML too
            options = command("echo", json.dumps(serve_options(self.windows)))
            return f"{options} | {command(*words, '--extra_llm_api_options', '/dev/stdin')}"
        return command(*words)

    def _warn_of_gaps(self, fallback_tokenizer: str) -> None:
        label, tokenizer, cache = self.folder.label, self.tokenizer, self.served_cache
        if tokenizer is None:
            warn(
                f"{label} has no tokenizer, so the serve command names {fallback_tokenizer}; "
                "--tokenizer must be the tuned model's folder, which is the merged one "
                "if an adapter brought its own tokens or chat template"
            )
        elif "auto_map" in tokenizer.optional_json("tokenizer_config.json"):
            warn(
                f"the tokenizer in {tokenizer.label} names its own code; if the server cannot "
                "load it without, read that code and add --trust_remote_code"
            )
        if GENERATION_CONFIG not in self.folder.names:
            warn(
                f"{label} has no {GENERATION_CONFIG}, so only the tokenizer's one EOS will end "
                f"an answer, which may run on; copy the tuned model's into {label}"
            )
        if cache and cache.enable_block_reuse and len(set(self.windows or ())) > 1:
            warn(
                "KV block reuse has reported faults with windows that differ by layer; add "
                f"`enable_block_reuse: false` under kv_cache_config in {label}/{SERVE_OPTIONS}"
            )


def serve_options(windows: list[int]) -> Json:
    """Block reuse is on by default, and has reported faults with windows that differ by layer."""
    reuse = {"enable_block_reuse": False} if len(set(windows)) > 1 else {}
    return {"kv_cache_config": {"max_attention_window": windows, **reuse}}


def pads_alike(vocab_size: int, tp_size: int, pp_size: int) -> bool:
    """The head is padded to a multiple of TP, and the C++ runtime expects one of TP x PP."""
    return -vocab_size % tp_size == -vocab_size % (tp_size * pp_size)


def engine_files(world_size: int) -> list[str]:
    return [f"rank{rank}.engine" for rank in range(world_size)]


def open_engine(folder: Folder) -> Engine:
    require_kind(folder, "engine")
    stored = parse_as(_EngineConfig, folder.json("config.json"), folder.describe("config.json"))
    names = engine_files(stored.pretrained_config.mapping.world_size)
    if missing := [name for name in names if name not in folder.names]:
        raise InputError(
            f"{folder.label} lacks {listing(missing, 3)}",
            cause="its build did not finish: config.json is written before the engines",
            fix="build it again with `llmconv build`",
        )
    config, build = stored.pretrained_config, stored.build_config
    return Engine(folder, stored.version, config, build, read_manifest(folder), _served(folder))


def _served(folder: Folder) -> CacheOptions | None:
    if SERVE_OPTIONS not in folder.names:
        return None
    where = folder.describe(SERVE_OPTIONS)
    try:
        options = yaml.safe_load(read_text(folder.path(SERVE_OPTIONS)))
    except yaml.YAMLError as error:
        raise InputError(
            f"{where} is not valid YAML", found=str(error)[:300], fix="correct it, or remove it"
        ) from error
    return parse_as(_ServeOptions, options or {}, where).kv_cache_config
