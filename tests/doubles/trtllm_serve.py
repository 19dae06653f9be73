"""A double of trtllm-serve's start. It reads what the real one reads, and prints that as JSON."""

import argparse
import json
from pathlib import Path

import yaml

parser = argparse.ArgumentParser(prog="trtllm-serve", allow_abbrev=False)
parser.add_argument("model", type=Path)
parser.add_argument("--backend", choices=["pytorch", "tensorrt", "trt"], default="pytorch")
parser.add_argument("--tokenizer", type=Path, required=True)
parser.add_argument("--max_batch_size", type=int, default=2048)
parser.add_argument("--max_num_tokens", type=int, default=8192)
parser.add_argument("--fail_fast_on_attention_window_too_large", action="store_true")
parser.add_argument("--extra_llm_api_options", type=Path)
args = parser.parse_args()


def read(path):
    return json.loads(path.read_text())


assert args.backend != "pytorch", "that backend cannot load an engine"
engine = read(args.model / "config.json")
build, given = engine["build_config"], {}
assert args.max_batch_size <= build["max_batch_size"]
assert args.max_num_tokens <= build["max_num_tokens"]
cache = {"max_attention_window": None, "enable_block_reuse": True}
if args.extra_llm_api_options:
    given = yaml.safe_load(args.extra_llm_api_options.read_text())
    assert given.keys() <= {"kv_cache_config", "peft_cache_config"}
    assert given.get("kv_cache_config", {}).keys() <= cache.keys()
    cache |= given.get("kv_cache_config", {})
if build["plugin_config"]["lora_plugin"]:  # as on a GPU whose default LoRA cache is too small
    lora, sizes = build["lora_config"], dict(given["peft_cache_config"])
    layers = engine["pretrained_config"]["num_hidden_layers"]
    adapter = lora["max_lora_rank"] * len(lora["lora_target_modules"]) * layers
    assert sizes.pop("max_adapter_size") == lora["max_lora_rank"]
    assert sizes.pop("num_host_module_layer") >= sizes["num_device_module_layer"]
    cache["adapters_on_the_gpu"] = sizes.pop("num_device_module_layer") / adapter
    assert not sizes
generation, template = args.model / "generation_config.json", args.tokenizer / "chat_template.jinja"
served = {
    "model_type": read(args.tokenizer / "config.json")["model_type"],
    "words": len(read(args.tokenizer / "tokenizer.json")["model"]["vocab"]),
    "chat_template": template.read_text() if template.exists() else None,
    "stop_ids": read(generation)["eos_token_id"] if generation.exists() else None,
    "may_shrink_windows": not args.fail_fast_on_attention_window_too_large,
}
print(json.dumps(served | cache))
