"""Settings that change what a family computes, and a run of its checkpoint on the CPU."""

from llmconv.files.folders import local_folder
from llmconv.trtllm.checkpoint import open_checkpoint
from llmconv.validate.executor.model import Executor
from llmconv.validate.golden.trace import Prompt

LINEAR = {"rope_type": "linear", "factor": 4.0}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}
LONGROPE = {
    "type": "longrope",
    "short_factor": [1 + i / 10 for i in range(8)],
    "long_factor": [2.0 + i for i in range(8)],
}
FALCON_40B = {"new_decoder_architecture": True, "num_kv_heads": 2}
FALCON_RW = {"alibi": True, "bias": True, "multi_query": False, "parallel_attn": False}


def execute(folder, ids, prompt_length):
    checkpoint = open_checkpoint(local_folder(folder))
    prompt = Prompt(tuple(ids[:prompt_length]), (*ids[prompt_length:], 0))
    config = checkpoint.config
    (found,) = Executor(config, checkpoint.graph, checkpoint.ranks, config.windows).run([prompt])
    return found[:, : config.vocab_size]
