"""The keys of a recipe. They are the commands' own options, grouped by stage."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)

from llmconv.documents import Document
from llmconv.options import BuildOptions, Inputs, Layout, Location, Overrides, ValidateOptions

Several = Annotated[
    list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]


class Section(Document):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class Merge(Section):
    dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16"


class Convert(Section):
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    tp_size: PositiveInt = 1
    pp_size: PositiveInt = 1
    use_parallel_embedding: bool = False
    embedding_sharding_dim: int = Field(0, ge=0, le=1)

    @property
    def layout(self) -> Layout:
        return Layout(**self.model_dump(exclude={"dtype"}))


class Validate(Section):
    prompts: str | None = None
    report: Several = Field(default_factory=list)
    device: Literal["cpu", "cuda"] = "cpu"
    timeout: PositiveFloat = 1800
    max_kl: NonNegativeFloat | None = None
    max_logit_error: NonNegativeFloat | None = None
    min_top1: float | None = Field(None, ge=0, le=1)
    max_hidden_error: NonNegativeFloat | None = None

    def options(self, folder: Path) -> ValidateOptions:
        return ValidateOptions(
            prompts=beside(folder, self.prompts) if self.prompts else None,
            reports=tuple(beside(folder, name) for name in self.report),
            device=self.device,
            timeout=self.timeout,
            overrides=Overrides(**self.model_dump(include={f.name for f in fields(Overrides)})),
        )


class Build(Section):
    optional: bool = False
    max_batch_size: PositiveInt | None = None
    max_input_len: PositiveInt | None = None
    max_seq_len: PositiveInt | None = None
    max_num_tokens: PositiveInt | None = None
    gather_context_logits: bool = False
    extra_args: tuple[str, ...] = ()
    timeout: PositiveFloat | None = None

    @property
    def options(self) -> BuildOptions:
        return BuildOptions(**self.model_dump(exclude={"optional", "timeout"}))


class Recipe(Section):
    format: int = Field(1, ge=1, le=1)
    model_dir: str | None = None
    revision: str | None = None
    adapter_dir: Several = Field(default_factory=list)
    adapter_revision: str | None = None
    output_dir: str | None = None
    merge: Merge = Field(default_factory=Merge)
    convert: Convert = Field(default_factory=lambda: Convert.model_validate({}))
    validate_checkpoint: Validate = Field(
        default_factory=lambda: Validate.model_validate({}), alias="validate"
    )
    build: Build = Field(default_factory=Build)
    validate_engine: Validate = Field(default_factory=lambda: Validate.model_validate({}))

    def inputs(self, folder: Path) -> Inputs:
        model = _folder_or_id(folder, self.model_dir) if self.model_dir else None
        adapters = tuple(_folder_or_id(folder, name) for name in self.adapter_dir)
        return Inputs(model, adapters, self.revision, self.adapter_revision)


def beside(folder: Path, name: str) -> Path:
    path = folder / os.path.expanduser(name)
    tidy = Path(os.path.normpath(path))
    return tidy if tidy.resolve() == path.resolve() else path  # they differ behind a symlink


def _folder_or_id(folder: Path, name: str) -> Location:
    # A folder of this name in the working directory must not stand in for a missing one.
    is_path = name.startswith((".", "/", "~")) or (folder / name).exists() or os.path.exists(name)
    return beside(folder, name) if is_path else name
