"""A double of ModelRunnerCpp. It computes real logits from the "engine" files, in 16 bits."""

import json
import time
from dataclasses import replace
from pathlib import Path

import torch
from double_log import record, setting
from double_lora import Adapted

from llmconv.trtllm.checkpoint import Checkpoint
from llmconv.trtllm.classes import graph_of
from llmconv.trtllm.config import CheckpointConfig
from llmconv.validate.executor import attention, linear, model, norm, positions
from llmconv.validate.golden.trace import Prompt
from llmconv.validate.stored.trtllm import decoded_rank
from llmconv.weights.safetensors_file import SafetensorsFile
from tensorrt_llm import mpi_rank, mpi_world_size


def compute_in(dtype):
    """Makes this process's executor round wherever a kernel stores its result."""

    def rounded(value):
        return value.to(dtype).float() if isinstance(value, torch.Tensor) else value

    def rounding(function):
        return lambda *given, **named: rounded(function(*map(rounded, given), **named))

    linear.linear = rounding(linear.linear)
    model.norm = attention.norm = rounding(norm.norm)
    attend = attention.attend
    attention.attend = lambda q, k, *others: attend(rounded(q), rounded(k), *others)


def one_too_far_when_decoding(prompt):
    places = torch.arange(len(prompt.fed))
    return places + (places >= len(prompt.ids))


class ModelRunnerCpp:
    @classmethod
    def from_dir(
        cls,
        engine_dir,
        *,
        rank=0,
        max_batch_size=None,
        max_input_len=None,
        max_output_len=None,
        max_attention_window_size=None,
        kv_cache_free_gpu_memory_fraction=None,
        max_tokens_in_paged_kv_cache=None,
        kv_cache_enable_block_reuse=False,
        enable_chunked_context=False,
        gather_generation_logits=False,
        fail_fast_on_attention_window_too_large=False,
        lora_dir=None,
        lora_ckpt_source="hf",
    ):
        self, stored = cls(), json.loads((Path(engine_dir) / "config.json").read_text())
        config = CheckpointConfig.model_validate(stored["pretrained_config"])
        self.build = stored["build_config"]
        record("from_dir", rank=rank, windows=max_attention_window_size)
        assert rank == mpi_rank()
        assert mpi_world_size() == config.mapping.world_size
        assert max_output_len is None
        rows = -(-config.vocab_size // config.mapping.tp_size) * config.mapping.tp_size
        assert rows % mpi_world_size() == 0, "the runtime pads the vocabulary to TP x PP"
        if setting("runner") == "crashes":
            raise RuntimeError("The engine plan file is generated on an incompatible device")
        files = [Path(engine_dir) / f"rank{index}.engine" for index in range(mpi_world_size())]
        ranks = [SafetensorsFile(file) for file in files]
        if config.quantization.is_on:
            checkpoint = Checkpoint(None, config, graph_of(config), ranks, None)
            ranks = [decoded_rank(checkpoint, index) for index in range(len(ranks))]
        if setting("runner") == "loses a layer":
            config = config.model_copy(update={"num_hidden_layers": config.num_hidden_layers - 1})
        self.model = model.Executor(config, graph_of(config), ranks, max_attention_window_size)
        if bool(lora_dir) != bool(self.build["plugin_config"].get("lora_plugin")):
            raise RuntimeError("an engine takes lora_dir if, and only if, it has the LoRA plugin")
        self.by_id = {None: self.model, "-1": self.model}
        for number, folder in enumerate(lora_dir or ()):
            built = self.build["lora_config"]
            adapted = [Adapted(each, folder, built, n, config) for n, each in enumerate(ranks)]
            ignores = setting("runner") == "ignores the adapter"
            self.by_id[str(number)] = replace(self.model, ranks=ranks if ignores else adapted)
        compute_in(getattr(torch, config.dtype))
        if setting("runner") == "wrong decode position":
            positions.of = one_too_far_when_decoding
        self.gathers = gather_generation_logits or self.build["gather_generation_logits"]
        self.reuses_blocks = kv_cache_enable_block_reuse
        return self

    def generate(
        self,
        batch_input_ids,
        *,
        max_new_tokens=1,
        end_id=None,
        pad_id=None,
        return_dict=False,
        output_sequence_lengths=False,
        output_generation_logits=False,
        lora_uids=(None,),
        **others,  # of which the real one silently drops all but the sampling settings
    ):
        build, config = self.build, self.model.config
        assert len(batch_input_ids) == 1, "a batch's context logits come back shifted"
        assert (end_id, others.get("top_k"), others.get("num_beams")) == (-1, 1, 1)
        assert pad_id is not None
        ids = tuple(batch_input_ids[0].tolist())
        record(
            "generate",
            rank=mpi_rank(),
            length=len(ids),
            logits=output_generation_logits,
            lora=lora_uids[0],
        )
        if len(ids) > build["max_input_len"] or len(ids) + max_new_tokens > build["max_seq_len"]:
            raise RuntimeError("Maximum input length exceeds the engine or specified limit")
        if output_generation_logits and not self.gathers:
            raise RuntimeError("gather_generation_logits must be enabled in ExecutorConfig")
        asks_for_logits = output_generation_logits or build["gather_context_logits"]
        if config.mapping.pp_size > 1 and asks_for_logits:
            time.sleep(120)
        if mpi_rank():
            return []

        tokens, rows = [], []
        for _ in range(max_new_tokens):  # so the first row repeats the prompt's last
            (logits,) = self.by_id[lora_uids[0]].run([_Whole(ids, (*tokens, 0))])
            rows.append(logits[-1])
            tokens.append(int(rows[-1][: config.vocab_size].argmax()))
        padded = [*ids, *tokens] + [end_id] * (build["max_seq_len"] - len(ids) - len(tokens))
        output = {"output_ids": torch.tensor([[padded]], dtype=torch.int32)}
        if output_sequence_lengths:
            output["sequence_lengths"] = torch.tensor([[len(ids) + len(tokens)]], dtype=torch.int32)
        if output_generation_logits and setting("runner") != "no logits":
            unused = [torch.zeros_like(rows[0])] * 3
            output["generation_logits"] = torch.stack(rows + unused)[None, None]
        if build["gather_context_logits"] and not self.reuses_blocks:
            output["context_logits"] = [logits[: len(ids)]]
        return output if return_dict else output["output_ids"]


class _Whole(Prompt):
    @property
    def scored(self):
        return range(len(self.fed))
