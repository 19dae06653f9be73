"""Reads an "engine's" rank files back into one model's tensors, under Hugging Face's names."""

from functools import partial

import torch
from safetensors.torch import load_file

_FP8_LIMIT = 448
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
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


def _rounded_to_nvfp4(values, scale):
    """Each 16 inputs of a token get an FP8 scale of their own, on top of the stored one."""
    blocks = values.unflatten(-1, (-1, 16))
    steps = rounded_to_fp8(blocks.abs().amax(-1, keepdim=True) / 6, scale)
    points = torch.cat([_E2M1[::2], _E2M1[1::2]])  # of two that are as near, the even code wins
    sizes = (blocks / steps).nan_to_num().abs().clamp(max=6)
    nearest = (sizes[..., None] - points).abs().argmin(-1)
    return (points[nearest] * blocks.sign() * steps).flatten(-2)


_INPUT_ROUNDINGS = {"FP8": rounded_to_fp8, "NVFP4": _rounded_to_nvfp4}


def kv_heads_per_rank(config):
    """With fewer KV heads than ranks, each rank holds a copy of one."""
    return -(-config["num_key_value_heads"] // config["mapping"]["tp_size"])


def padded_vocabulary(config):
    ranks = config["mapping"]["tp_size"]
    return -(-config["vocab_size"] // ranks) * ranks


def read_engine(folder, config):
    """Return the float tensors by name, and by module what rounds its input or its cache."""
    ranks, stages = config["mapping"]["tp_size"], config["mapping"]["pp_size"]
    files = [load_file(folder / f"rank{rank}.engine") for rank in range(ranks * stages)]
    first, last = _Stage(files[:ranks], config), _Stage(files[-ranks:], config)
    tensors = {
        "model.embed_tokens.weight": first.embedding(),
        "model.norm.weight": last.norm("transformer.ln_f.weight"),
        "lm_head.weight": torch.cat(last.shards("lm_head.weight")),
    }
    roundings, number = {}, 0
    shortest, longer_stages = divmod(config["num_hidden_layers"], stages)
    for index in range(stages):
        stage = _Stage(files[index * ranks :][:ranks], config)
        for local in range(shortest + (index < longer_stages)):  # names restart on each stage
            for found, whole in zip(stage.layer(local), (tensors, roundings), strict=True):
                whole |= {f"model.layers.{number}.{name}": value for name, value in found.items()}
            number += 1
    assert not any(files), f"the double has no use for {[list(file) for file in files]}"
    return tensors, roundings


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
        """Return one layer's tensors and roundings, by their names within the layer."""
        prefix, config = f"transformer.layers.{index}.", self.config
        tensors = {
            f"{theirs}.weight": self.norm(f"{prefix}{ours}.weight")
            for ours, theirs in _NORMS.items()
            if f"{prefix}{ours}.weight" in self.files[0]
        }
        roundings = {}
        if "moe" in config:
            tensors |= self._experts(prefix)
            roundings |= self._input_rounding(f"{prefix}mlp.fc", ["experts.input"])
            roundings |= self._input_rounding(f"{prefix}mlp.proj", ["experts.activation"])
        for ours, modules, axis, shards in self._linears(prefix):
            for module, parts in zip(modules, zip(*shards, strict=True), strict=True):
                tensors[f"{module}.weight"] = torch.cat(parts, axis)
            roundings |= self._input_rounding(prefix + ours, modules)
        if cache := config["quantization"]["kv_cache_quant_algo"]:
            assert cache == "FP8"
            scale = self.replicated(f"{prefix}attention.kv_cache_scaling_factor", torch.float32)
            roundings["self_attn"] = partial(rounded_to_fp8, scale=scale)
        return tensors, roundings

    def _input_rounding(self, module, readers):
        if not (rounding := _INPUT_ROUNDINGS.get(self.config["quantization"]["quant_algo"])):
            return {}
        scale = self.replicated(f"{module}.activation_scaling_factor", torch.float32)
        assert scale.shape == (1,)
        return dict.fromkeys(readers, partial(rounding, scale=scale))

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
        assert self.config["quantization"]["quant_algo"] in (None, "W8A16", "FP8")
        inputs, outputs = (self._decoded(f"{prefix}mlp.{name}") for name in ("fc", "proj"))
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
    scales = weight.abs().amax(-1, keepdim=True) / 128
    steps = (weight / scales).nan_to_num()
    return (steps + steps.sign() / 2).trunc().clamp(-128, 127) * scales.to(dtype)


def _fp8(file, module, dtype):
    """A stack of experts has one scale for each."""
    codes = _take(file, f"{module}.weight", torch.float8_e4m3fn)
    scales = _take(file, f"{module}.weights_scaling_factor", torch.float32)
    assert scales.shape == (*codes.shape[:-2], 1)
    return codes.float() * scales[..., None]


def _int4_in_groups(file, module, dtype):
    """Output 2i is the low nibble of row i, and output 2i + 1 the high one. Both are signed."""
    pairs = _take(file, f"{module}.weight", torch.int8)
    codes = torch.stack([pairs << 4 >> 4, pairs >> 4], 1).flatten(0, 1)
    scales = _take(file, f"{module}.weights_scaling_factor", torch.float32).to(dtype)
    return (codes.float().unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1)


def _nvfp4(file, module, dtype):
    """Input 2j is the low nibble of byte j. A nibble's highest bit is the sign."""
    pairs = _take(file, f"{module}.weight", torch.uint8).long()
    codes = torch.stack([pairs % 16, pairs // 16], -1).view(len(pairs), -1, 16)
    blocks = _take(file, f"{module}.weights_scaling_factor", torch.float8_e4m3fn).float()
    whole = _take(file, f"{module}.weights_scaling_factor_2", torch.float32)
    return (torch.cat([_E2M1, -_E2M1])[codes] * blocks[..., None] * whole).flatten(1)


_DECODERS = {
    None: _floats,
    "W8A16": _int8,
    "FP8": _fp8,
    "W4A16_AWQ": _int4_in_groups,
    "NVFP4": _nvfp4,
}
