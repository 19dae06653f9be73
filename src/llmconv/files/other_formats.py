"""Recognise saves from other frameworks and sharded runs, and say how to make them usable."""

import re

from llmconv.errors import InputError
from llmconv.files.folders import Folder
from llmconv.text import command

# For each format: a regex for its file names, its description, and the fix.
_FORMATS = (
    (
        r"(\d+_)?adapters\.(safetensors|npz)",
        "an MLX adapter, not a PEFT adapter",
        "merge it with `mlx_lm.fuse --model BASE --adapter-path {folder} --save-path fused`, "
        "on a base that is not quantized; then run `llmconv convert --model-dir fused`",
    ),
    (
        r".*\.nemo|model_config\.yaml|model_weights\.ckpt|(weights/)?adapter_metadata\.json|"
        r"(context/)?io\.json",
        "a NeMo checkpoint, in Megatron's layout",
        "export it to the Hugging Face format with NeMo (llm.export_ckpt, with target='hf-peft' "
        "for an adapter), and pass that folder",
    ),
    (
        r"model_world_size_\d+_rank_\d+\.pt",
        "a sharded verl checkpoint, with a file for each rank",
        "gather it with `python -m verl.model_merger merge --backend fsdp --local_dir {folder} "
        "--target_dir gathered`",
    ),
    (
        r".*\.distcp|pytorch_model_fsdp_\d+|.*_rank_?\d+\.(bin|safetensors)",
        "a sharded FSDP checkpoint, with a file for each rank",
        "gather it with `accelerate merge-weights`, or save again with FSDP's FULL_STATE_DICT",
    ),
    (
        r"zero_to_fp32\.py|.*mp_rank_\d+_model_states\.pt",
        "a sharded DeepSpeed checkpoint",
        "gather it with DeepSpeed's zero_to_fp32.py, or save again with "
        "stage3_gather_16bit_weights_on_model_save",
    ),
    (
        r"adapter_model\.pt|adapter_\d+\.pt",
        "an adapter in torchtune's own layout",
        "pass the epoch folder, in which torchtune also saves adapter_model.safetensors",
    ),
)


def refuse_other_format(folder: Folder) -> None:
    """Refuse a folder in a known foreign format. For use when Hugging Face's files are missing."""
    inner = ("weights/adapter_metadata.json", "context/io.json")
    names = sorted(folder.names | set(filter(folder.has, inner)))
    for pattern, what, fix in _FORMATS:
        if found := next((name for name in names if re.fullmatch(pattern, name)), None):
            raise InputError(
                f"{folder.label} is {what}",
                found=found,
                fix=fix.format(folder=command(folder.label)),
            )
