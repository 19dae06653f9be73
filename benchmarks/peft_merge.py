"""The usual way to merge, for comparison: `peft_merge.py BASE ADAPTER OUTPUT`."""

import sys

import peft
import torch
import transformers

if __name__ == "__main__":
    base, adapter, output = sys.argv[1:]
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(output)
