"""Read an adapter's config: the settings that decide its arithmetic, and those to refuse."""

import math
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from llmconv.adapters.patterns import Patterns
from llmconv.errors import InputError
from llmconv.files.documents import Document, Json, parse_as
from llmconv.hf.names import unwrapped

_MERGE_WITH_PEFT = (
    "merge it with PEFT's merge_and_unload() on a 16-bit base, then pass the result to "
    "`llmconv convert`"
)
_SERVE_WITH_PEFT = "serve it with PEFT, or train a LoRA adapter instead"

_NEVER_MERGEABLE = {
    "it adds virtual tokens or cache entries, not weights": (
        "PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "CPT",
        "CARTRIDGE", "ADAPTION_PROMPT",
    ),
    "its change depends on the input or the task": ("XLORA", "POLY", "LILY", "SHADOW"),
}  # fmt: skip
# The adapter types that llmconv merges, each with the config keys that set its scale. The rank is
# not among them, since the tensors show it.
_SCALE_KEYS = {"LORA": ("lora_alpha",), "ADALORA": ("lora_alpha", "init_r"), "IA3": ()}
_PLAIN_INITS = ("true", "false", "gaussian", "orthogonal", "mica", "nora", "eva")
_INIT_NAMES = {"pissa": "PiSSA", "olora": "OLoRA", "loftq": "LoftQ", "corda": "CorDA"}
_REFUSED_OPTIONS = {
    "alora_invocation_tokens": ("aLoRA acts only after its trigger tokens", _SERVE_WITH_PEFT),
    "arrow_config": ("Arrow routes each token to other adapters", _SERVE_WITH_PEFT),
    "kasa_config": ("KaSA takes the smallest singular values out of the base", _MERGE_WITH_PEFT),
    "use_bdlora": ("BD-LoRA stores its factors as packed blocks", _MERGE_WITH_PEFT),
    "layer_replication": (
        "it gives the model more layers than the base has",
        "save a base with the layers already copied, and train the adapter on that",
    ),
    "llmconv_rearranged": (
        "export-lora has reordered or scaled its rows to fit one checkpoint",
        "use the adapter that it was exported from",
    ),
    "megatron_config": (
        "its tensors have Megatron's layout",
        "export the adapter in the Hugging Face layout",
    ),
}
# Keys that affect only training.
_NO_EFFECT = frozenset(
    """task_type auto_mapping base_model_name_or_path revision inference_mode lora_dropout
    fan_in_fan_out megatron_core loftq_config eva_config corda_config astra_config lora_ga_config
    velora_config monteclora_config use_qalora qalora_group_size runtime_config merge_weights
    modules_to_tie target_modules_to_tie feedforward_modules init_ia3_weights target_r tinit
    tfinal deltaT beta1 beta2 orth_reg_weight total_step""".split()  # noqa: SIM905
)
_METADATA = re.compile(
    r"^_|(^|_)(version|author|comments?|description|notes?|license|tags|meta|metadata|info|url|"
    r"date|timestamp|created|saved|trained|library|commit|unsloth|name)(_|$)"
)


class Settings(Document):
    peft_type: str
    r: NonNegativeInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    rank_pattern: dict[str, Any] | None = None  # AdaLoRA stores masks here instead of ranks
    alpha_pattern: dict[str, float] | None = None
    init_lora_weights: bool | str = True
    init_r: PositiveInt = 12
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] | None = None
    ensure_weight_tying: bool = False
    target_parameters: list[str] | None = None
    # A string is a regular expression. A list holds suffixes of module names.
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None
    bias: str = "none"
    lora_B_layout: str | None = None  # Unsloth's: see experts.py

    @cached_property
    def ranks(self) -> Patterns:
        return Patterns((self.rank_pattern or {}) if self.peft_type == "LORA" else {})

    @cached_property
    def alphas(self) -> Patterns:
        return Patterns(self.alpha_pattern or {})

    @cached_property
    def layer_lists(self) -> Patterns:
        """The lists of layers that layers_to_transform counts in. Unset, it is any list."""
        names = self.layers_pattern or ".*"
        return Patterns(dict.fromkeys([names] if isinstance(names, str) else names, True))

    def rank(self, spellings: Sequence[str]) -> Any:
        return next(self.ranks.matches(self._targets(spellings)), self.r)

    def scale(self, spellings: Sequence[str]) -> float:
        if self.peft_type == "ADALORA":  # AdaLoRA inherits alpha_pattern, but never reads it
            return (self.lora_alpha if self.lora_alpha > 0 else self.init_r) / (self.init_r + 1e-5)
        alpha = next(self.alphas.matches(self._targets(spellings)), self.lora_alpha)
        rank = self.rank(spellings)
        return float(alpha / (math.sqrt(rank) if self.use_rslora else rank))

    def has_rival_alphas(self, spellings: Sequence[str]) -> bool:
        """Return whether patterns with different alphas match this module."""
        return len(set(self.alphas.matches(self._targets(spellings)))) > 1

    def targets_weight_of(self, module: str) -> bool:
        """Return whether target_parameters names the module's weight. Keys do not show that."""
        targets = self.target_parameters or ()
        return any(f".{module}.weight".endswith(f".{unwrapped(name)}") for name in targets)

    def _targets(self, spellings: Sequence[str]) -> Sequence[str]:
        """Return the names that PEFT matches patterns against: the module's, or its weight's."""
        by_parameter = self.targets_weight_of(spellings[0])
        return [f"{name}.weight" for name in spellings] if by_parameter else spellings

    def saves_own_copy(self, module: str) -> bool:
        return any(f".{module}".endswith(f".{name}") for name in self.modules_to_save or ())

    def is_in_a_saved_module(self, name: str) -> bool:
        return any(f".{module}." in f".{name}." for module in self.modules_to_save or ())

    def token_rows(self, module: str) -> list[int] | None:
        indices = self.trainable_token_indices
        if not isinstance(indices, dict):
            return indices
        return next((rows for name, rows in indices.items() if module.endswith(name)), None)


def read_settings(config: Json, where: str) -> Settings:
    """Parse adapter_config.json, and refuse any option that is unknown or cannot be merged."""
    # Some tools write null where PEFT would write the default.
    stated = {key: value for key, value in config.items() if value is not None}
    _check_type(str(stated.get("peft_type", "LORA")), where)
    settings = parse_as(Settings, stated, where)
    _check_initialisation(str(settings.init_lora_weights).lower(), where)
    for key, value in stated.items():
        if key in _REFUSED_OPTIONS and value:
            cause, fix = _REFUSED_OPTIONS[key]
            raise InputError(f"{where} sets {key}, which cannot be merged", cause=cause, fix=fix)
        if value and not _is_understood(key, config):
            raise InputError(
                f"{where} sets {key}, an option that llmconv does not know",
                found=f"{key} = {value!r:.80}",
                cause="it may change the arithmetic, and a guess could give a wrong model",
                fix="if the option only affects training, remove it from the file; if it affects "
                f"the adapter's output, {_MERGE_WITH_PEFT}",
            )
    try:
        _ = settings.ranks, settings.alphas, settings.layer_lists
        for chosen in (settings.target_modules, settings.exclude_modules):
            re.compile(chosen if isinstance(chosen, str) else "")
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(
            f"{where} has a pattern that is not a regular expression",
            found=f"{getattr(error, 'pattern', '')}: {error}",
            fix="correct the pattern",
        ) from error
    if settings.peft_type == "LORA" and settings.lora_alpha == 0:
        raise InputError(
            f"{where} sets lora_alpha to 0, which switches the adapter off",
            cause="some exporters, such as verl's model merger, do not know the value and write 0",
            fix="set lora_alpha to the value that training used",
        )
    for key in _SCALE_KEYS[settings.peft_type]:
        if key not in stated:
            raise InputError(
                f"{where} has no {key}, so the adapter's strength is unknown",
                cause="PEFT always saves it; other exporters may leave it out",
                fix=f"set {key} to the value that training used",
            )
    return settings


def _check_type(peft_type: str, where: str) -> None:
    if peft_type in _SCALE_KEYS:
        return
    for cause, types in _NEVER_MERGEABLE.items():
        if peft_type in types:
            name = peft_type.lower().replace("_", " ")
            raise InputError(
                f"{where} describes a {peft_type} adapter ({name}), which cannot be merged",
                cause=cause,
                fix=_SERVE_WITH_PEFT,
            )
    raise InputError(
        f"{where} describes a {peft_type} adapter, which llmconv does not merge",
        cause="llmconv merges only LORA, IA3 and ADALORA",
        fix=_MERGE_WITH_PEFT,
    )


def _check_initialisation(init: str, where: str) -> None:
    if init in _PLAIN_INITS:
        return
    fix = (
        "save it again with save_pretrained(..., path_initial_model_for_weight_conversion=...), "
        "which gives a plain LoRA"
    )
    if init == "loftq":
        fix = (
            "pass the float residual base that LoftQ saved as --model-dir, "
            "and set init_lora_weights to true"
        )
    raise InputError(
        f"{where} describes an adapter initialised with "
        f"{_INIT_NAMES.get(init.split('_')[0], init)}",
        found=f"init_lora_weights = {init}",
        cause="that method alters the base before training, so the adapter does not fit the "
        "original base",
        fix=fix,
    )


def _is_understood(key: str, config: Json) -> bool:
    is_metadata = _METADATA.search(key) is not None and not key.startswith("use_")
    tunes_a_feature_that_is_off = config.get(f"use_{key.split('_')[0]}") is False
    known = key in Settings.model_fields or key in _NO_EFFECT
    return known or is_metadata or tunes_a_feature_that_is_off
