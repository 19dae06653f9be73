"""Parse and check the flags that users pass on to trtllm-build, including obsolete spellings."""

import re
from collections.abc import Collection, Sequence

from llmconv.errors import InputError
from llmconv.events import note, warn
from llmconv.text import command, listing, nearest
from llmconv.trtllm.quantization import WITH_OWN_GEMM_PLUGIN

Flags = dict[str, list[str]]

PLUGINS = ("--gpt_attention_plugin", "--gemm_plugin")
_RUNTIME_NEEDS = {"--kv_cache_type": "paged", "--remove_input_padding": "enable"}
# A dry run checks flags against this list, because it cannot ask trtllm-build.
KNOWN_IN_1_2 = frozenset(
    f"--{name}"
    for name in """checkpoint_dir model_config build_config model_cls_file model_cls_name output_dir
    max_batch_size max_input_len max_seq_len max_beam_width max_num_tokens opt_num_tokens
    max_encoder_input_len max_prompt_embedding_table_size max_multimodal_len kv_cache_type
    input_timing_cache output_timing_cache profiling_verbosity strip_plan weight_sparsity
    weight_streaming fast_build workers log_level enable_debug_output visualize_network dry_run
    logits_dtype gather_context_logits gather_generation_logits gather_all_token_logits lora_dir
    lora_ckpt_source lora_target_modules max_lora_rank speculative_decoding_mode max_draft_len
    bert_attention_plugin gpt_attention_plugin gemm_plugin gemm_swiglu_plugin
    fp8_rowwise_gemm_plugin nccl_plugin lora_plugin moe_plugin mamba_conv1d_plugin
    low_latency_gemm_plugin context_fmha bert_context_fmha_fp32_acc remove_input_padding
    reduce_fusion tokens_per_block use_paged_context_fmha use_fp8_context_fmha multiple_profiles
    paged_state streamingllm use_fused_mlp monitor_memory low_latency_gemm_swiglu_plugin
    gemm_allreduce_plugin dora_plugin fuse_fp4_quant norm_quant_fusion user_buffer
    pp_reduce_scatter""".split()  # noqa: SIM905
)
# For each old flag: its current name, and the value to use if none is given.
_RENAMED = {
    "--use_gemm_plugin": ("--gemm_plugin", "auto"),
    "--use_gpt_attention_plugin": ("--gpt_attention_plugin", "auto"),
    "--enable_context_fmha": ("--context_fmha", "enable"),
    "--remove_input_padding": ("--remove_input_padding", "enable"),
    "--use_inflight_batching": ("--kv_cache_type", "paged"),
    "--paged_kv_cache": ("--kv_cache_type", "paged"),
    "--max_decoder_seq_len": ("--max_seq_len", ""),
}
_DROPPED = ("--strongly_typed", "--use_custom_all_reduce", "--enable_xqa", "--lookup_plugin")
_AT_CONVERSION = "choose this when you convert: see `llmconv convert --help`"
_REFUSED = {
    **dict.fromkeys(
        ("--model_dir", "--dtype", "--tp_size", "--pp_size", "--world_size"), _AT_CONVERSION
    ),
    **dict.fromkeys(("--checkpoint_dir", "--output_dir", "--dry_run"), "put it before the --"),
    **dict.fromkeys(
        ("--build_config", "--model_config"),
        "leave it out: it would override the settings that llmconv has checked",
    ),
    **dict.fromkeys(("--multi_block_mode", "--context_fmha_fp32_acc"), "it is now set at run time"),
    "--parallel_build": "use --workers N",
}
_RECOGNISED = KNOWN_IN_1_2 | {*_RENAMED, *_DROPPED, *_REFUSED, "--max_output_len"}


def parse_flags(arguments: Sequence[str]) -> Flags:
    flags: Flags = {}
    values = None
    for argument in arguments:
        if argument.startswith("--"):
            name, equals, value = argument[2:].partition("=")
            values = flags[f"--{name.replace('-', '_')}"] = [value] if equals else []
        elif values is None:
            raise InputError(
                f"unexpected argument {argument!r}",
                fix="name the checkpoint with --checkpoint-dir, "
                "and put trtllm-build's flags after --",
            )
        else:
            values.append(argument)
    return flags


def refuse_unrecognised(arguments: Sequence[str], own_flags: Sequence[str]) -> None:
    for flag in parse_flags(arguments):
        if flag not in _RECOGNISED:
            raise _unknown_flag(flag.replace("_", "-"), [*own_flags, *_RECOGNISED], "llmconv build")


def modernise(flags: Flags) -> Flags:
    modern: Flags = {}
    for flag, values in flags.items():
        if flag in _REFUSED:
            raise InputError(f"{flag} cannot be passed on to trtllm-build", fix=_REFUSED[flag])
        if flag in _DROPPED:
            note(f"{flag} no longer exists in trtllm-build, and is left out")
            continue
        name, default = _RENAMED.get(flag, (flag, ""))
        stated = values or ([default] if default else [])
        if flag == "--paged_kv_cache":
            stated = ["continuous" if values == ["disable"] else "paged"]
        if (name, stated) != (flag, values):
            note(f"{command(flag, *values)} is an old spelling of {command(name, *stated)}")
        modern[name] = stated
    return modern


def take_number(flags: Flags, flag: str, otherwise: int | None) -> int | None:
    if flag not in flags:
        return otherwise
    values = flags.pop(flag)
    if len(values) != 1 or not re.fullmatch(r"[1-9][0-9]{0,9}", values[0]):
        raise InputError(f"{flag} cannot be {' '.join(values)!r}", fix="give a number above zero")
    if otherwise not in (None, int(values[0])):
        raise InputError(f"{flag} is given as both {otherwise} and {values[0]}", fix="give it once")
    return int(values[0])


def gathers_context_logits(flags: Flags) -> bool:
    return not flags.keys().isdisjoint(("--gather_context_logits", "--gather_all_token_logits"))


def check_plugins(flags: Flags, dtype: str, quant_algo: str | None) -> None:
    for flag in PLUGINS:
        allowed = ["auto", dtype]
        if flag == "--gemm_plugin" and quant_algo in WITH_OWN_GEMM_PLUGIN:
            allowed.append(quant_algo.lower())
        if len(flags[flag]) != 1 or flags[flag][0] not in allowed:
            raise InputError(
                f"{command(flag, *flags[flag])} does not suit a {quant_algo or dtype} checkpoint",
                cause="llmconv always builds with this plugin, "
                "and trtllm-build does not check its dtype",
                fix="leave the flag out, or convert the model again with the --dtype that you want",
            )


def check_runtime_needs(flags: Flags) -> None:
    for flag, needed in _RUNTIME_NEEDS.items():
        if flags.get(flag, [needed]) != [needed]:
            raise InputError(
                f"an engine with {command(flag, *flags[flag])} could not be validated or served",
                cause=f"TensorRT-LLM's C++ runtime needs {flag} {needed}",
                fix="leave the flag out",
            )


def check_against_help(flags: Flags, help_text: str, version: str) -> None:
    offered = dict.fromkeys(re.findall(r"(?<![\w-])--\w+", help_text), "")
    offered |= dict(re.findall(r"(--\w+)\s+\{([^}]*)\}", help_text))
    for flag, values in flags.items():
        if flag not in offered:
            raise _unknown_flag(flag, offered, f"trtllm-build {version}")
        choices = offered[flag].split(",")
        if offered[flag] and (not values or not set(values) <= set(choices)):
            raise InputError(
                f"trtllm-build {version} does not take {command(flag, *values)}",
                fix=f"use one of {listing(choices)}",
            )


def warn_of_unknown_flags(flags: Flags) -> None:
    for flag in sorted(flags.keys() - KNOWN_IN_1_2):
        warn(f"trtllm-build 1.2 has no flag {flag}; did you mean {nearest(flag, KNOWN_IN_1_2)}?")


def _unknown_flag(flag: str, offered: Collection[str], program: str) -> InputError:
    return InputError(
        f"{program} has no flag {flag}", fix=f"did you mean {nearest(flag, offered)}?"
    )
