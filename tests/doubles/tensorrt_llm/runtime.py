"""A double of ModelRunnerCpp. It computes real logits from the "engine" files, in 16 bits."""

import json
import time
from pathlib import Path

import torch
from double_log import record, setting
from double_lora import adapted, read_adapter
from double_weights import padded_vocabulary

from tensorrt_llm import mpi_rank, mpi_world_size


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
        self.config = config = stored["pretrained_config"]
        self.build = stored["build_config"]
        share = kv_cache_free_gpu_memory_fraction
        record("from_dir", rank=rank, windows=max_attention_window_size, cache_share=share)
        assert rank == mpi_rank()
        assert mpi_world_size() == config["mapping"]["world_size"]
        assert max_output_len is None
        rows = padded_vocabulary(config)
        assert rows % mpi_world_size() == 0, "the runtime pads the vocabulary to TP x PP"
        if setting("runner") == "crashes":
            raise RuntimeError("The engine plan file is generated on an incompatible device")
        if bool(lora_dir) != bool(self.build["plugin_config"].get("lora_plugin")):
            raise RuntimeError("an engine takes lora_dir if, and only if, it has the LoRA plugin")
        self.adapters = {None: {}, "-1": {}}
        for number, folder in enumerate(lora_dir or ()):
            factors = read_adapter(folder, self.build["lora_config"])
            ignores = setting("runner") == "ignores the adapter"
            self.adapters[str(number)] = {} if ignores else factors
        if rank == 0:  # it computes for all, so the others need not import transformers
            from double_model import Model

            self.model = Model(Path(engine_dir), config, max_attention_window_size)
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
        build, config = self.build, self.config
        assert len(batch_input_ids) == 1, "a batch's context logits come back shifted"
        assert (end_id, others.get("top_k"), others.get("num_beams")) == (-1, 1, 1)
        assert pad_id is not None
        ids = batch_input_ids[0].tolist()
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
        if config["mapping"]["pp_size"] > 1 and asks_for_logits:
            time.sleep(120)
        if mpi_rank():
            return []

        with adapted(self.model.module, self.adapters[lora_uids[0]]):
            context, rows, tokens = self.model.decode_greedily(ids, max_new_tokens)
        padded = [*ids, *tokens] + [end_id] * (build["max_seq_len"] - len(ids) - len(tokens))
        output = {"output_ids": torch.tensor([[padded]], dtype=torch.int32)}
        if output_sequence_lengths:
            output["sequence_lengths"] = torch.tensor([[len(ids) + len(tokens)]], dtype=torch.int32)
        if output_generation_logits and setting("runner") != "no logits":
            unused = [torch.zeros_like(rows[0])] * 3
            output["generation_logits"] = torch.stack(rows + unused)[None, None]
        if build["gather_context_logits"] and not self.reuses_blocks:
            output["context_logits"] = [context]
        return output if return_dict else output["output_ids"]
