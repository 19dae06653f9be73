"""Validates the checkpoint in trt_ckpt, and reads the result."""

from pathlib import Path

import llmconv

RANK0, RANK1 = Path("trt_ckpt/rank0.safetensors"), Path("trt_ckpt/rank1.safetensors")
CONFIG = Path("trt_ckpt/config.json")


def validate(**given):
    """With one short prompt, so that what is found is not found by running."""
    Path("p.jsonl").write_text("[5, 6, 7, 8]")
    subject = {} if "merged_dir" in given else {"checkpoint_dir": "trt_ckpt"}
    return llmconv.validate(**subject | given, prompts="p.jsonl")


def failed(result):
    return {check.name for check in result.checks if not check.passed}
