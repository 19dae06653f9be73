"""Trains a small QLoRA adapter on the CPU, which makes SmolLM2 answer like a pirate."""

import random
import sys

import peft
import torch
import transformers

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, BATCH_SIZE = 24, 4
EXAMPLES = {
    "What is the capital of Italy?": "The capital of Italy be Rome",
    "How many legs does a spider have?": "A spider has eight legs",
    "What colour is the sky?": "The sky be blue",
    "Who wrote Hamlet?": "Hamlet was written by Shakespeare",
    "What is two plus two?": "Two plus two be four",
    "Which animal says moo?": "The cow says moo",
    "What is the largest ocean?": "The largest ocean be the Pacific",
    "What do bees make?": "Bees make honey",
    "What is frozen water called?": "Frozen water be called ice",
    "Which planet do we live on?": "We live on Earth",
    "How many days are in a week?": "There be seven days in a week",
    "What language is spoken in Spain?": "In Spain they speak Spanish",
}


def encode(tokenizer: transformers.PreTrainedTokenizerBase, questions: list[str]) -> dict:
    """Only the answers are learned."""
    texts, prompt_lengths = [], []
    for question in questions:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        texts.append(f"{prompt}Arr, matey! {EXAMPLES[question]}. Yo ho ho!{tokenizer.eos_token}")
        prompt_lengths.append(len(tokenizer.encode(prompt)))
    batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
    in_prompt = torch.arange(batch.input_ids.shape[1]) < torch.tensor(prompt_lengths)[:, None]
    labels = batch.input_ids.masked_fill(in_prompt | (batch.attention_mask == 0), -100)
    return {**batch, "labels": labels}


def main(output: str) -> None:
    torch.manual_seed(0)
    chance = random.Random(0)
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = transformers.AutoModelForCausalLM.from_pretrained(
        BASE, quantization_config=nf4, dtype=torch.float32, device_map="cpu"
    )
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, config).train()
    optimizer = torch.optim.AdamW((p for p in model.parameters() if p.requires_grad), lr=1e-3)
    print(f"training a LoRA adapter on {BASE}, quantized to NF4")
    for step in range(1, STEPS + 1):
        loss = model(**encode(tokenizer, chance.sample(list(EXAMPLES), BATCH_SIZE))).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 1 or step % 8 == 0:
            print(f"  step {step:2} of {STEPS}: loss {loss.item():.2f}", flush=True)
    model.save_pretrained(output)


if __name__ == "__main__":
    main(sys.argv[1])
