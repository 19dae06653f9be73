"""A double of the parts of tensorrt_llm that llmconv calls, with their documented quirks."""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from double_log import record, setting
from double_machine import log, start

print("[TensorRT-LLM] a banner on stdout, as the real import prints")
start()
if message := setting("runner_says"):
    log(message, "WARNING")
if setting("runner") == "hangs":
    record("hanging")
    time.sleep(120)


def mpi_rank():
    return int(os.environ.get("OMPI_COMM_WORLD_RANK", 0))


def mpi_world_size():
    return int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1))


@dataclass(kw_only=True)
class SamplingParams:
    max_tokens: int = 32
    top_k: int | None = None
    end_id: int | None = None
    ignore_eos: bool = False
    detokenize: bool = True
    return_context_logits: bool = False
    return_generation_logits: bool = False


def _with_the_backends_limits(config, max_seq_len):
    """Most classes ignore a window, and LongRoPE gets one table for all requests."""
    if config.model_type in ("mistral", "mixtral", "phi3"):
        config.sliding_window = None
    if "short_factor" in (rope := getattr(config, "rope_scaling", None) or {}):
        is_short = max_seq_len and max_seq_len <= config.original_max_position_embeddings
        table = rope["short_factor" if is_short else "long_factor"]
        rope.update(short_factor=table, long_factor=table)
    return config


class LLM:
    """The PyTorch backend. It runs the folder in transformers, in 16 bits."""

    def __init__(
        self,
        model,
        *,
        tensor_parallel_size=1,
        dtype="auto",
        skip_tokenizer_init=False,
        gather_generation_logits=False,
        max_batch_size=2048,
        max_seq_len=None,
        max_num_tokens=8192,
        disable_overlap_scheduler=False,
        kv_cache_config=None,
    ):
        from transformers import AutoConfig, AutoModelForCausalLM

        from tensorrt_llm._torch.models.modeling_utils import MODEL_CLASS_MAPPING

        assert mpi_world_size() == 1, "LLM starts its own workers"
        assert dtype in ("auto", "float16", "bfloat16")
        config = json.loads((Path(model) / "config.json").read_text())
        assert (config.get("dtype") or config["torch_dtype"]) != "float32", "no kernel takes it"
        assert config["architectures"][0] in MODEL_CLASS_MAPPING, "Unknown architecture"
        assert "full_attention" not in config.get("rope_parameters", {}), "not supported yet"
        record("LLM", tensor_parallel_size=tensor_parallel_size, max_seq_len=max_seq_len)
        as_run = _with_the_backends_limits(AutoConfig.from_pretrained(model), max_seq_len)
        self._model = AutoModelForCausalLM.from_pretrained(model, config=as_run, dtype=dtype)
        self._model.requires_grad_(False)
        self._reuses_blocks = kv_cache_config is None or kv_cache_config.enable_block_reuse
        self._gathers, self._limits = gather_generation_logits, (max_num_tokens, max_seq_len)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        record("shutdown")

    def generate(self, prompts, params):
        import torch  # not at the top: `doctor` imports this package, and needs no torch

        (ids,) = prompts
        assert all(type(token) is int for token in ids)
        assert (params.end_id, params.top_k, params.detokenize) == (-1, 1, False)
        assert len(ids) <= self._limits[0]
        assert len(ids) + params.max_tokens <= self._limits[1]
        context = self._model(torch.tensor([ids])).logits[0]
        rows = [context[-1]]
        while len(rows) < params.max_tokens:
            tokens = ids + [int(row.argmax()) for row in rows]
            rows.append(self._model(torch.tensor([tokens])).logits[0, -1])
        if self._reuses_blocks or setting("runner") == "short context":
            context = context[32:]
        wanted = self._gathers and params.return_generation_logits
        answer = SimpleNamespace(
            token_ids=[int(row.argmax()) for row in rows],
            generation_logits=torch.stack(rows[:-1] or rows) if wanted else None,  # may be short
        )
        context = context if params.return_context_logits else None
        return [SimpleNamespace(context_logits=context, outputs=[answer])]
