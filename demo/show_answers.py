"""Asks the base model and the merged folder a question that the adapter never saw."""

import sys

import torch
import transformers
from train_adapter import BASE

QUESTION = "What is the capital of France?"


def answer(location: str) -> str:
    tokenizer = transformers.AutoTokenizer.from_pretrained(location)
    model = transformers.AutoModelForCausalLM.from_pretrained(location, dtype=torch.float32)
    chat = [{"role": "user", "content": QUESTION}]
    inputs = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    tokens = model.generate(**inputs, max_new_tokens=24, do_sample=False)
    return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    print(f"{QUESTION}\n  base:   {answer(BASE)}\n  merged: {answer(sys.argv[1])}")
