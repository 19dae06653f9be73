"""Reads an "engine's" rank files back into one model's tensors, under Hugging Face's names."""

import torch
from safetensors.torch import load_file

_FP8_LIMIT = 448
# By the checkpoint's name: Hugging Face's name, and the axis along which the ranks split it.
_LINEARS = {
    "attention.dense": ("self_attn.o_proj", 1),
    "mlp.fc": ("mlp.gate_proj", 0),
    "mlp.gate": ("mlp.up_proj", 0),
    "mlp.proj": ("mlp.down_proj", 1),
}
_NORMS = {
    "input_layernorm": "input_layernorm",
    "post_layernorm": "post_attention_layernorm",
    "pre_feedforward_layernorm": "pre_feedforward_layernorm",
    "post_feedforward_layernorm": "post_feedforward_layernorm",
}


def rounded_to_fp8(values, scale):
    codes = (values / scale).clamp(-_FP8_LIMIT, _FP8_LIMIT).to(torch.float8_e4m3fn)
    return codes.float() * scale


def kv_heads_per_rank(config):
    """With fewer KV heads than ranks, each rank holds a copy of one."""
    return -(-config["num_key_value_heads"] // config["mapping"]["tp_size"])


def padded_vocabulary(config):
    ranks = config["mapping"]["tp_size"]
    return -(-config["vocab_size"] // ranks) * ranks


def read_engine(folder, config):
    """Return the float tensors by name, and the scales of FP8 inputs and caches by module."""
    ranks, stages = config["mapping"]["tp_size"], config["mapping"]["pp_size"]
    files = [load_file(folder / f"rank{rank}.engine") for rank in range(ranks * stages)]
    first, last = _Stage(files[:ranks], config), _Stage(files[-ranks:], config)
    tensors = {
        "model.embed_tokens.weight": first.embedding(),
        "model.norm.weight": last.norm("transformer.ln_f.weight"),
        "lm_head.weight": torch.cat(last.shards("lm_head.weight")),
    }
    scales, number = {}, 0
    shortest, longer_stages = divmod(config["num_hidden_layers"], stages)
    for index in range(stages):
        stage = _Stage(files[index * ranks :][:ranks], config)
        for local in range(shortest + (index < longer_stages)):  # names restart on each stage
            for found, whole in zip(stage.layer(local), (tensors, scales), strict=True):
                whole |= {f"model.layers.{number}.{name}": value for name, value in found.items()}
            number += 1
    assert not any(files), f"the double has no use for {[list(file) for file in files]}"
    return tensors, scales


class _Stage:
    """The ranks of one pipeline stage. Reading a tensor removes it, so that none is overlooked."""

    def __init__(self, files, config):
        self.files, self.config = files, config
        self.dtype = getattr(torch, config["dtype"])

    def shards(self, name, dtype=None):
        return [_take(file, name, dtype or self.dtype) for file in self.files]

    def replicated(self, name, dtype=None):
        first, *others = self.shards(name, dtype)
        assert all(map(first.equal, others)), f"the double needs one {name} for all ranks"
        return first

    def norm(self, name):
        """Gemma's checkpoint stores 1 + w, and transformers adds the 1 itself."""
        weight = self.replicated(name).float()
        return weight - 1 if self.config["architecture"].startswith("Gemma") else weight

    def embedding(self):
        name, config = "transformer.vocab_embedding.weight", self.config
        if config["use_parallel_embedding"]:
            table = torch.cat(self.shards(name), config["embedding_sharding_dim"])
        else:
            table = self.replicated(name)
        return torch.nn.functional.pad(table, (0, 0, 0, padded_vocabulary(config) - len(table)))

    def layer(self, index):
        """Return one layer's tensors and scales, by their names within the layer."""
        prefix, config = f"transformer.layers.{index}.", self.config
        tensors = {
            f"{theirs}.weight": self.norm(f"{prefix}{ours}.weight")
            for ours, theirs in _NORMS.items()
            if f"{prefix}{ours}.weight" in self.files[0]
        }
        if "moe" in config:
            tensors |= self._experts(prefix)

        scales = {}
        for ours, modules, axis, shards in self._linears(prefix):
            for module, parts in zip(modules, zip(*shards, strict=True), strict=True):
                tensors[f"{module}.weight"] = torch.cat(parts, axis)
            if config["quantization"]["quant_algo"] == "FP8":
                scale = self.replicated(f"{prefix}{ours}.activation_scaling_factor", torch.float32)
                scales |= dict.fromkeys(modules, scale)
        if cache := config["quantization"]["kv_cache_quant_algo"]:
            assert cache == "FP8"
            name = f"{prefix}attention.kv_cache_scaling_factor"
            scales["self_attn"] = self.replicated(name, torch.float32)
        return tensors, scales

    def _linears(self, prefix):
        """Yield each matrix's name, its modules in transformers, its axis and the ranks' parts."""
        config = self.config
        queries = config["num_attention_heads"] // len(self.files) * config["head_size"]
        keys = kv_heads_per_rank(config) * config["head_size"]
        qkv = [
            shard.split([queries, keys, keys]) for shard in self._decoded(prefix + "attention.qkv")
        ]
        yield "attention.qkv", [f"self_attn.{part}_proj" for part in "qkv"], 0, qkv
        for ours, (theirs, axis) in _LINEARS.items():
            if "moe" not in config or not ours.startswith("mlp"):
                yield ours, [theirs], axis, [[shard] for shard in self._decoded(prefix + ours)]

    def _decoded(self, module):
        decode = _DECODERS[self.config["quantization"]["quant_algo"]]
        return [decode(file, module, self.dtype) for file in self.files]

    def _experts(self, prefix):
        """With n groups, rank t holds the (t mod n)-th run of experts, and a slice of each."""
        groups = self.config["mapping"]["moe_ep_size"]
        inputs, outputs = (self.shards(f"{prefix}mlp.{name}.weight") for name in ("fc", "proj"))
        up, gate = zip(*(shard.chunk(2, 1) for shard in inputs), strict=True)
        router = self.replicated(f"{prefix}mlp.router.weight", torch.float32)
        tensors = {"block_sparse_moe.gate.weight": router}
        for name, shards, axis in (("w1", gate, 1), ("w3", up, 1), ("w2", outputs, 2)):
            stack = torch.cat([torch.cat(shards[group::groups], axis) for group in range(groups)])
            for number, expert in enumerate(stack):
                tensors[f"block_sparse_moe.experts.{number}.{name}.weight"] = expert.clone()
        return tensors


def _take(file, name, dtype):
    tensor = file.pop(name)
    assert tensor.dtype == dtype, f"TensorRT-LLM does not cast {name} from {tensor.dtype}"
    return tensor


def _floats(file, module, dtype):
    return _take(file, f"{module}.weight", dtype)


def _int8(file, module, dtype):
    """The loader quantizes each row of a rank's float shard, and rounds halves away from zero."""
    weight = _floats(file, module, dtype).float()
    scales = weight.abs().amax(1, keepdim=True) / 128
    steps = (weight / scales).nan_to_num()
    return (steps + steps.sign() / 2).trunc().clamp(-128, 127) * scales.to(dtype)


def _fp8(file, module, dtype):
    codes = _take(file, f"{module}.weight", torch.float8_e4m3fn)
    return codes.float() * _take(file, f"{module}.weights_scaling_factor", torch.float32)


def _int4_in_groups(file, module, dtype):
    """Output 2i is the low nibble of row i, and output 2i + 1 the high one. Both are signed."""
    pairs = _take(file, f"{module}.weight", torch.int8)
    codes = torch.stack([pairs << 4 >> 4, pairs >> 4], 1).flatten(0, 1)
    scales = _take(file, f"{module}.weights_scaling_factor", torch.float32).to(dtype)
    return (codes.float().unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1)


_DECODERS = {None: _floats, "W8A16": _int8, "FP8": _fp8, "W4A16_AWQ": _int4_in_groups}
