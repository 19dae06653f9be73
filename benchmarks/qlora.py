"""Measures how far each kind of merge is from the QLoRA model that was trained.

python demo/train_adapter.py lora && python benchmarks/qlora.py lora
"""

import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers

import llmconv
from llmconv.validate.golden.passages import PASSAGES


def log_probabilities(model: torch.nn.Module, texts: list[torch.Tensor]) -> torch.Tensor:
    with torch.no_grad():
        return torch.cat([model(ids[None]).logits[0, :-1].log_softmax(-1) for ids in texts])


def main(adapter: str) -> None:
    transformers.logging.disable_progress_bar()
    load = transformers.AutoModelForCausalLM.from_pretrained
    base = peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    texts = [torch.tensor(tokenizer.encode(passage)) for passage in PASSAGES]
    answers = torch.cat([ids[1:] for ids in texts])
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    quantized = load(base, quantization_config=nf4, dtype=torch.float32, device_map="cpu")
    trained = log_probabilities(peft.PeftModel.from_pretrained(quantized, adapter), texts)

    def report(name: str, ours: torch.Tensor) -> None:
        kl = (trained.exp() * (trained - ours)).sum(-1).mean()
        same = (trained.argmax(-1) == ours.argmax(-1)).float().mean()
        loss = torch.nn.functional.nll_loss(ours, answers)
        print(f"| {name} | {kl:.2g} | {same:.1%} | {loss:.3f} |", flush=True)

    print(f"{len(answers)} positions\n\n| Model | KL | Same top token | Loss |\n|---|---|---|---|")
    report("as trained", trained)
    for trained_on, dtype in ((None, "bfloat16"), *(("nf4", d) for d in ("bfloat16", "float16"))):
        with tempfile.TemporaryDirectory() as scratch:
            output = Path(scratch) / "merged"
            llmconv.merge(
                adapter_dir=adapter, output_dir=output, dtype=dtype, trained_on=trained_on
            )
            merged = log_probabilities(load(output, dtype=torch.float32), texts)
        report(f"{trained_on or '16-bit'} base, stored as {dtype}", merged)


if __name__ == "__main__":
    main(sys.argv[1])
