"""An engine folder, as trtllm-build leaves it."""

from dataclasses import dataclass

from pydantic import Field, PositiveInt

from llmconv.errors import InputError
from llmconv.files.documents import Document, Json, parse_as
from llmconv.files.folders import Folder
from llmconv.files.kinds import require_kind
from llmconv.store.manifest import Manifest, read_manifest
from llmconv.text import command, listing
from llmconv.trtllm.config import CheckpointConfig

OWN_TOKENIZER = "if the adapter brought its own tokenizer, give --tokenizer a merged folder instead"
SERVE_OPTIONS = "serve.yaml"  # the attention windows, as trtllm-serve takes them


class BuildConfig(Document):
    max_batch_size: PositiveInt
    max_input_len: PositiveInt
    max_seq_len: PositiveInt
    max_num_tokens: PositiveInt | None = None
    gather_context_logits: bool = False
    gather_generation_logits: bool = False
    kv_cache_type: str | None = None
    plugin_config: Json = Field(default_factory=dict)

    @property
    def longest_prompt(self) -> int:
        return min(self.max_input_len, self.max_num_tokens or self.max_input_len)


class _EngineConfig(Document):
    version: str
    pretrained_config: CheckpointConfig
    build_config: BuildConfig


@dataclass(frozen=True)
class Engine:
    folder: Folder
    version: str
    config: CheckpointConfig
    build: BuildConfig
    manifest: Manifest | None

    @property
    def windows(self) -> list[int] | None:
        # `build` keeps runtime_defaults from trtllm-build, so only other engines may have them.
        return (self.manifest and self.manifest.attention_windows) or self.config.windows

    def serve_command(self, tokenizer: str) -> str:
        """The trtllm-serve command. It must be told the engine's limits and attention windows."""
        words = [self.folder.label, "--backend", "tensorrt", "--tokenizer", tokenizer]
        words += ["--max_batch_size", str(self.build.max_batch_size)]
        words += ["--max_num_tokens", str(self.build.max_num_tokens or self.build.max_seq_len)]
        if SERVE_OPTIONS in self.folder.names:
            words += ["--extra_llm_api_options", self.folder.describe(SERVE_OPTIONS)]
        return command("trtllm-serve", *words)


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
    manifest = read_manifest(folder)
    return Engine(folder, stored.version, stored.pretrained_config, stored.build_config, manifest)
