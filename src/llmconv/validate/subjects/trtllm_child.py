"""The only code that calls TensorRT-LLM. It runs as a child process: JOB.json in, .npz files out.

Importing TensorRT-LLM starts CUDA and MPI, and prints to stdout, so the parent never imports it.
"""

import inspect
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

Job = dict[str, Any]


def run_engine(job: Job, folder: Path) -> None:
    import tensorrt_llm
    import torch
    from tensorrt_llm.runtime import ModelRunnerCpp

    rank, logits = tensorrt_llm.mpi_rank(), job["logits"]
    newer = {"gather_generation_logits": logits, "fail_fast_on_attention_window_too_large": True}
    loading, asking = _lora_arguments(job, folder / f"zeros-{rank}")
    accepted = inspect.signature(ModelRunnerCpp.from_dir).parameters
    runner = ModelRunnerCpp.from_dir(
        job["path"],
        rank=rank,
        max_batch_size=1,
        max_attention_window_size=job["windows"],  # generate() would silently ignore it
        kv_cache_free_gpu_memory_fraction=job["cache_share"],
        kv_cache_enable_block_reuse=False,  # reused tokens yield no context logits
        enable_chunked_context=False,
        **{name: value for name, value in newer.items() if name in accepted},
        **loading,
    )
    # One prompt a call: in a batch of unequal lengths, context logits come back shifted.
    for request in job["requests"]:
        output = runner.generate(
            [torch.tensor(request["ids"], dtype=torch.int32)],
            max_new_tokens=request["new_tokens"],
            end_id=-1,
            pad_id=0,
            top_k=1,
            num_beams=1,
            return_dict=True,
            output_sequence_lengths=True,
            output_generation_logits=logits,
            **asking,
        )
        if rank == 0:
            end = int(output["sequence_lengths"][0][0])
            context, generation = output.get("context_logits"), output.get("generation_logits")
            _save(
                folder,
                request,
                output["output_ids"][0][0][len(request["ids"]) : end].tolist(),
                None if context is None else context[0],
                None if generation is None else generation[0][0],
            )


def _lora_arguments(job: Job, scratch: Path) -> tuple[Job, Job]:
    """Return the LoRA arguments for loading and generating. The adapter is "0", the base "-1"."""
    if "lora" not in job:
        return {}, {}
    if not job["lora"]:  # a LoRA engine does not load without an adapter, so give it zeros
        from safetensors.numpy import save_file

        scratch.mkdir()
        (scratch / "adapter_config.json").write_text(json.dumps({"r": 1, "lora_alpha": 1}))
        shapes = {"A": (1, job["hidden_size"]), "B": (job["query_rows"], 1)}
        key = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"
        zeros = {key.format(name): np.zeros(shape, np.float32) for name, shape in shapes.items()}
        save_file(zeros, scratch / "adapter_model.safetensors")
    loading = {"lora_dir": [job["lora"] or str(scratch)], "lora_ckpt_source": "hf"}
    return loading, {"lora_uids": ["0" if job["lora"] else "-1"]}


def run_pytorch_backend(job: Job, folder: Path) -> None:
    from tensorrt_llm import LLM, SamplingParams
    from tensorrt_llm.llmapi import KvCacheConfig

    longest = max(len(request["ids"]) + request["new_tokens"] for request in job["requests"])
    cache = KvCacheConfig(
        enable_block_reuse=False,
        free_gpu_memory_fraction=job["cache_share"],
    )
    with LLM(
        model=job["path"],
        tensor_parallel_size=job["tp_size"],
        dtype=job["dtype"],
        skip_tokenizer_init=True,
        gather_generation_logits=True,
        max_batch_size=1,
        max_seq_len=job["max_seq_len"] or longest,  # the served length chooses LongRoPE's table
        max_num_tokens=longest,
        disable_overlap_scheduler=True,
        kv_cache_config=cache,
    ) as llm:
        for request in job["requests"]:
            sampling = SamplingParams(
                max_tokens=request["new_tokens"],
                top_k=1,
                end_id=-1,
                detokenize=False,
                return_context_logits=True,
                return_generation_logits=True,
            )
            (result,) = llm.generate([request["ids"]], sampling)
            answer = result.outputs[0]
            _save(
                folder,
                request,
                list(answer.token_ids),
                result.context_logits,
                answer.generation_logits,
            )


def _save(folder: Path, request: Job, tokens: list[int], context: Any, generation: Any) -> None:
    arrays: dict[str, Any] = {"tokens": np.array(tokens, dtype=np.int64)}
    if context is not None:
        arrays["context"] = context[request["first_scored"] :].float().cpu().numpy()
    if generation is not None:
        arrays["generation"] = generation[: len(tokens)].float().cpu().numpy()
    np.savez(folder / f"{request['index']}.npz", **arrays)


if __name__ == "__main__":
    job_file = Path(sys.argv[1])
    job = json.loads(job_file.read_text())
    (run_engine if job["backend"] == "engine" else run_pytorch_backend)(job, job_file.parent)
