"""Open an engine's folder, and write the command that serves it."""

import math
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
from llmconv.trtllm.lora_cache import LoraCacheOptions, LoraSizes, lora_sizes
from llmconv.trtllm.memory import KVCache, kv_cache_of, logit_bytes, unfused_attention_bytes

WAITS_FOR_LOGITS = "the first rank would wait for logits that the last stage never sends"
TUNED_MODEL = "HF_MODEL"  # a placeholder in printed commands, for the fine-tuned model's folder
SERVE_OPTIONS = "serve.yaml"  # the attention windows and the LoRA cache, for trtllm-serve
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
    def is_unfused(self) -> bool:
        return self.plugin_config.get("context_fmha") is False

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


class ServeOptions(Section):
    kv_cache_config: CacheOptions = Field(default_factory=CacheOptions)
    peft_cache_config: LoraCacheOptions | None = None

    @property
    def stated(self) -> Json:
        return self.model_dump(exclude_unset=True)


@dataclass(frozen=True)
class Engine:
    folder: Folder
    version: str
    config: CheckpointConfig
    build: BuildConfig
    manifest: Manifest | None
    serve_file: ServeOptions | None  # its serve.yaml, if it has one

    @property
    def served(self) -> ServeOptions:
        """The server's options: those of serve.yaml, with any that the engine cannot do without."""
        needed = serve_options(self.config, self.build, self.model_windows)
        if self.serve_file is None:
            return needed
        if needed.peft_cache_config and not self.serve_file.peft_cache_config:
            return self.serve_file.model_copy(
                update={"peft_cache_config": needed.peft_cache_config}
            )
        return self.serve_file

    @property
    def windows(self) -> list[int] | None:
        """The attention windows that the server will get, which are also the ones to validate."""
        return self._capped(self.served.kv_cache_config.max_attention_window)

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

    @property
    def lora_sizes(self) -> LoraSizes | None:
        return _lora_sizes(self.config, self.build)

    @property
    def lora_cache_bytes(self) -> int:
        """The GPU memory of the server's LoRA cache. Without a stated size, llmconv's own."""
        sizes, stated = self.lora_sizes, self.served.peft_cache_config
        if not (sizes and stated):
            return 0
        usual = sizes.cache_for(self.build.max_batch_size)
        return sizes.gpu_bytes(stated) or sizes.gpu_bytes(usual)

    @property
    def kv_cache(self) -> KVCache:
        return kv_cache_of(self.config, self.windows, self.build.max_seq_len)

    @property
    def weight_bytes(self) -> int:
        """The size of the largest rank's engine, which is about that of its loaded weights."""
        files = engine_files(self.config.mapping.world_size)
        return max(self.folder.path(name).stat().st_size for name in files)

    def loaded_bytes(self, batch_size: int) -> int:
        """Return one rank's GPU memory for its weights, logits and any unfused attention."""
        prompt, is_unfused = self.build.max_input_len, self.build.is_unfused
        context = prompt if self.build.gather_context_logits else 0
        attention = unfused_attention_bytes(self.config, batch_size, prompt) if is_unfused else 0
        logits = logit_bytes(self.config.vocab_size, batch_size, context)
        return self.weight_bytes + logits + attention

    @property
    def missing_configs(self) -> list[str]:
        """The Hugging Face configs that a server needs and this folder lacks, by their paths in it.

        Without the stop ids in the first, answers never end. Without the second, trtllm-serve
        crashes after it has loaded the engine.
        """
        paths = [GENERATION_CONFIG, *[f"{TOKENIZER_FOLDER}/config.json"] * bool(self.tokenizer)]
        return [path for path in paths if not self.folder.path(path).is_file()]

    def copy_command(self, missing: str) -> str:
        """Return the command that copies one of `missing_configs` from the fine-tuned model."""
        name = missing.rpartition("/")[2]
        return command("cp", f"{TUNED_MODEL}/{name}", self.folder.describe(missing))

    def serve_command(self) -> str:
        """Return the trtllm-serve command for this engine.

        Files that the folder lacks are taken from the placeholder TUNED_MODEL. The command then
        fails until the user fills that in, so it never serves with another model's tokenizer.
        """
        self._warn_of_gaps()
        label, tokenizer, served = self.folder.label, self.tokenizer, self.served
        words = ["trtllm-serve", label, "--backend", "tensorrt"]
        words += ["--tokenizer", tokenizer.label if tokenizer else TUNED_MODEL]
        words += ["--max_batch_size", str(self.build.max_batch_size)]
        words += ["--max_num_tokens", str(self.build.max_num_tokens or self.build.max_seq_len)]
        words += ["--fail_fast_on_attention_window_too_large"]  # or it silently shrinks a window
        line = command(*words)
        if served is self.serve_file:
            line = command(*words, "--extra_llm_api_options", self.folder.describe(SERVE_OPTIONS))
        elif served.stated:  # the server reads these options only from a file
            text = yaml.safe_dump(served.stated, default_flow_style=True, width=math.inf).strip()
            reading = command(*words, "--extra_llm_api_options", "/dev/stdin")
            line = f"{command('echo', text)} | {reading}"
        return " && ".join([*map(self.copy_command, self.missing_configs), line])

    def _warn_of_gaps(self) -> None:
        tokenizer = self.tokenizer
        for part in ["tokenizer"] * (tokenizer is None) + self.missing_configs:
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


def serve_options(
    config: CheckpointConfig, build: BuildConfig, windows: list[int] | None
) -> ServeOptions:
    """Return the options that trtllm-serve needs for an engine with these attention windows.

    Block reuse is turned off if the windows differ by layer, because faults have been reported
    there. `lora_config` is never set, because it would replace the engine's own.
    """
    options: Json = {}
    if windows:
        reuse = {"enable_block_reuse": False} if len(set(windows)) > 1 else {}
        options["kv_cache_config"] = {"max_attention_window": windows, **reuse}
    if sizes := _lora_sizes(config, build):
        options["peft_cache_config"] = sizes.cache_for(build.max_batch_size)
    return ServeOptions.model_validate(options)


def _lora_sizes(config: CheckpointConfig, build: BuildConfig) -> LoraSizes | None:
    if not build.takes_lora:
        return None
    return lora_sizes(
        config, build.lora_config.max_lora_rank, build.lora_config.lora_target_modules
    )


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


def _served(folder: Folder) -> ServeOptions | None:
    if SERVE_OPTIONS not in folder.names:
        return None
    where, text = folder.describe(SERVE_OPTIONS), read_document(folder.path(SERVE_OPTIONS))
    try:
        options = yaml.safe_load(text)
    except Exception as error:  # PyYAML passes on any error from constructing a value
        raise InputError(
            f"{where} is not valid YAML",
            found=str(error)[:300],
            fix="correct it, or build the engine again",
        ) from error
    return parse_as(ServeOptions, options or {}, where)
