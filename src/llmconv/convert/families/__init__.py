"""One file for each family: its config keys, with transformers' defaults, and a rule per tensor."""

from importlib import import_module

from llmconv.convert.spec import HFConfig, ModelSpec
from llmconv.errors import InputError
from llmconv.files.documents import Json
from llmconv.text import listing

# By model_type, the file and its function. Only the one that is needed is imported.
FAMILIES = {
    "falcon": "falcon.describe",
    "gpt2": "gpt2.describe",
    "gpt_bigcode": "gpt_bigcode.describe",
    "gpt_neo": "gpt_neo.describe",
    "gpt_neox": "gpt_neox.describe",
    "gptj": "gptj.describe",
    "llama": "llama.describe",
    "mistral": "llama.describe_mistral",
    "opt": "opt.describe",
    "phi3": "phi3.describe",
    "qwen2": "qwen.describe_qwen2",
    "qwen3": "qwen.describe_qwen3",
}


def describe(config: Json, where: str) -> ModelSpec:
    if config["model_type"] not in FAMILIES:
        raise InputError(
            f"{where} describes a {config['model_type']} model, "
            "a family that llmconv cannot convert",
            cause=f"the known families are {listing(FAMILIES)}",
            fix="`llmconv merge` still works on it; convert its output with NVIDIA's script",
        )
    hf = HFConfig(config, where)
    if config.get("is_causal") is False:
        raise hf.unsupported("is_causal = false", "its decoders mask later tokens")
    file, function = FAMILIES[config["model_type"]].split(".")
    spec: ModelSpec = getattr(import_module(f"{__name__}.{file}"), function)(hf)
    return spec
