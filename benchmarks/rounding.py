"""Measures how much of a faint adapter a merge keeps, beside rounding to the nearest value.

The adapter is a short, real training run on SmolLM2, scaled to each strength. The shares and the
KL come from PEFT and transformers, and not from llmconv's own figures.
"""

import json
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file

import llmconv
from llmconv.validate.golden.passages import PASSAGES

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 8
STRENGTHS = (1e-2, 2e-3, 5e-4, 1e-4)


def load(folder: object) -> torch.nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def train(texts: list[torch.Tensor], folder: Path) -> None:
    torch.manual_seed(0)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(load(BASE), config).train()
    optimizer = torch.optim.AdamW((p for p in model.parameters() if p.requires_grad), lr=2e-4)
    for step in range(STEPS):
        ids = texts[step % len(texts)][None]
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


def merged(adapter: Path) -> torch.nn.Module:
    return peft.PeftModel.from_pretrained(load(BASE), adapter).merge_and_unload()


def matrices(tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    return torch.cat(
        [tensors[name].flatten() for name in sorted(tensors) if "_proj" in name]
    ).float()


def dot(first: torch.Tensor, second: torch.Tensor) -> float:
    return float((first * second).sum(dtype=torch.float64))


def log_probabilities(model: torch.nn.Module, texts: list[torch.Tensor]) -> torch.Tensor:
    with torch.no_grad():
        return torch.cat([model(ids[None]).logits[0].double().log_softmax(-1) for ids in texts])


def main(scratch: Path) -> None:
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    texts = [torch.tensor(tokenizer.encode(passage)) for passage in PASSAGES]
    train(texts, adapter := scratch / "lora")
    before, settings = matrices(load(BASE).state_dict()), adapter / "adapter_config.json"
    change, config = (
        matrices(merged(adapter).state_dict()) - before,
        json.loads(settings.read_text()),
    )
    as_trained = (dot(change, change) / dot(before, before)) ** 0.5
    print("| Change / weight | Nearest: kept | KL | Verdict | llmconv: kept | KL | Verdict |")
    print("|---" * 7 + "|")
    for strength in (*STRENGTHS, as_trained):
        alpha = config["lora_alpha"] * strength / as_trained
        settings.write_text(json.dumps(config | {"lora_alpha": alpha}))
        exact = merged(adapter)
        change, expected = matrices(exact.state_dict()) - before, log_probabilities(exact, texts)
        exact.bfloat16().save_pretrained(scratch / "nearest")
        llmconv.merge(adapter_dir=adapter, output_dir=scratch / "ours", force=True)
        cells = [f"{strength:.1e}"]
        for folder in (scratch / "nearest", scratch / "ours"):
            stored = matrices(load_file(folder / "model.safetensors")) - before
            found = log_probabilities(load(folder), texts)
            kl = (expected.exp() * (expected - found)).sum(-1).mean()
            verdict = llmconv.validate(adapter_dir=adapter, merged_dir=folder).verdict
            cells += [f"{dot(stored, change) / dot(change, change):.1%}", f"{kl:.1e}", verdict]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
