"""Prints the seconds of one float32 forward pass of transformers over 572 tokens, once loaded."""

import sys
import time

import torch
import transformers

if __name__ == "__main__":
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
    ids = torch.randint(model.config.vocab_size, (4, 143))  # as the built-in prompts, with answers
    with torch.no_grad():
        model(ids[:1, :2])  # touches every weight
        start = time.perf_counter()
        model(ids, use_cache=False)
    print(time.perf_counter() - start)
