"""What `inspect` says of a golden file."""

from pathlib import Path

from llmconv.options import ValidateOptions
from llmconv.results import InspectResult
from llmconv.validate.golden.loading import load_golden


def inspect_golden(path: Path) -> InspectResult:
    golden = load_golden(path)
    described, model = golden.description, golden.facts
    facts = {
        "format": described.format,
        "model_type": model.model_type,
        "parameters": model.parameters,
        "layers": model.layers,
        "vocab_size": model.vocab_size,
        "has_adapter": golden.has_adapter,
        "trained_on": described.trained_on,
        "prompts": len(golden.rows.prompts),
        "positions": len(golden.rows),
        "covers_every_weight": bool(golden.weights),
        "covers_tokenizer": described.tokenizer is not None,
        "noise_kl": {dtype: noise["kl"] for dtype, noise in golden.noise().items()},
        "provenance": {
            "created": described.created,
            "inputs": [f"{origin.role} {origin.location}" for origin in described.inputs],
            "versions": [f"{name} {version}" for name, version in described.versions.items()],
            "device": described.device,
        },
    }
    validate = ValidateOptions.command_line(golden=path, checkpoint_dir="trt_ckpt")
    return InspectResult(path=str(path), kind="golden", facts=facts, next_command=validate)
