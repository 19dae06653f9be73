"""A real server for the tests: llama.cpp on loopback, and a Llama folder written as GGUF."""

import json
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import gguf
import torch
from safetensors.torch import load_file

FILE_TYPES = {
    "f16": gguf.GGMLQuantizationType.F16,
    "bf16": gguf.GGMLQuantizationType.BF16,
    "q8_0": gguf.GGMLQuantizationType.Q8_0,
    "q4_0": gguf.GGMLQuantizationType.Q4_0,
}
_STARTUP_SECONDS = 120


def write_gguf(folder, path, file_type):
    """Write a SmolLM2 folder for llama.cpp, with its matrices in one of FILE_TYPES."""
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    _add_sizes(writer, config)
    _add_tokenizer(writer, folder, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if count := heads.get(name.split(".")[-2]):
            tensor = _halves_to_pairs(tensor, count)
        kind = FILE_TYPES[file_type] if tensor.ndim == 2 else gguf.GGMLQuantizationType.F32
        values = gguf.quantize(tensor.float().numpy(), kind)
        writer.add_tensor(names.get_name(name, (".weight",)), values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _halves_to_pairs(rows, heads):
    """transformers rotates channel i with channel i + half; llama.cpp rotates neighbours."""
    first, second = rows.unflatten(0, (heads, 2, -1)).unbind(1)
    return torch.stack([first, second], dim=2).flatten(0, 2)


def _add_sizes(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def _add_tokenizer(writer, folder, config):
    stored = json.loads((folder / "tokenizer.json").read_text())
    tokens = sorted(stored["model"]["vocab"], key=stored["model"]["vocab"].get)
    added = {token["content"] for token in stored["added_tokens"]}
    merges = stored["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in added else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat_template(folder))


def chat_template(folder):
    return json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]


@contextmanager
def llama_server(model, *flags):
    """Serve a GGUF file with the `llama-server` on the PATH. Yields its URL, once it has loaded."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = ["llama-server", "--model", model, "--host", "127.0.0.1", "--port", port]
    words += ["--ctx-size", 1024, "--parallel", 1, "--threads", 1, "--no-webui", *flags]
    log, url = model.with_suffix(".log"), f"http://127.0.0.1:{port}"
    with log.open("w") as output:
        process = subprocess.Popen(list(map(str, words)), stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + _STARTUP_SECONDS
        while not _is_healthy(url):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield url
    finally:
        process.kill()
        process.wait()


def _is_healthy(url):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), direct.open(f"{url}/health", timeout=5):
        return True
    return False
