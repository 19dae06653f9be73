"""Write a bfloat16 copy of a model in block FP8. The refusal of such a base prints this call.

transformers cannot do that for DeepSeek-V3. It takes the block size from the number of scales,
which is wrong wherever a matrix ends in a partial block. It also needs the whole model in memory.
"""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from llmconv.files.documents import Json, json_bytes
from llmconv.files.folders import open_folder
from llmconv.files.kinds import MODEL_WEIGHTS
from llmconv.weights.dtypes import FLOAT_NAMES
from llmconv.weights.files import WeightFiles, find_entry
from llmconv.weights.source import TensorInfo

_SCALES = "_scale_inv"
_NOT_COPIED = re.compile(r".*/.*|.*\.(safetensors|bin|pth?|index\.json)|(config|llmconv)\.json")


def is_block_fp8(settings: Json, tensors: Mapping[str, TensorInfo]) -> bool:
    """Return whether each quantized tensor is an FP8 matrix, with a float scale for each block."""
    block = settings.get("weight_block_size")
    if not (isinstance(block, list) and [type(side) for side in block] == [int, int]):
        return False

    def has_scales(name: str, info: TensorInfo) -> bool:
        counts = tuple(-(-size // side) for size, side in zip(info.shape, block, strict=False))
        scales = tensors.get(name + _SCALES)
        is_matrix = info.dtype == "F8_E4M3" and len(info.shape) == 2
        return is_matrix and scales is not None and scales.shape == counts

    others = {name: info for name, info in tensors.items() if info.dtype not in FLOAT_NAMES}
    return min(block) > 0 and bool(others) and all(has_scales(*each) for each in others.items())


def dequantize(location: str, output: str, revision: str | None = None) -> None:
    """Copy a model to the new folder `output`, with one shard in memory at a time."""
    import torch
    from safetensors import safe_open
    from safetensors.torch import save_file

    folder, out = open_folder(location, revision), Path(output)
    config = folder.json("config.json")
    height, width = config.pop("quantization_config")["weight_block_size"]
    files = sorted(WeightFiles(folder, find_entry(folder, MODEL_WEIGHTS)).file_names)
    out.mkdir(parents=True)

    def read(file: str, scales: bool) -> dict[str, torch.Tensor]:
        with safe_open(folder.path(file), "pt") as shard:
            names = [name for name in shard.keys() if name.endswith(_SCALES) == scales]  # noqa: SIM118
            return {name: shard.get_tensor(name) for name in names}

    # A matrix and its scales may lie in different shards.
    scales = {name: own for file in files for name, own in read(file, scales=True).items()}
    homes: dict[str, str] = {}
    for number, file in enumerate(files, 1):
        tensors = read(file, scales=False)
        for name, values in tensors.items():
            if (own := scales.get(name + _SCALES)) is not None:
                spread = own.repeat_interleave(height, 0).repeat_interleave(width, 1)
                tensors[name] = (
                    values.float() * spread[: len(values), : values.shape[1]]
                ).bfloat16()
        shard = f"model-{number:05}-of-{len(files):05}.safetensors"
        save_file(tensors, out / shard, {"format": "pt"})
        homes |= dict.fromkeys(tensors, shard)
    for name in filter(folder.has_file, folder.names):
        if not _NOT_COPIED.fullmatch(name):
            shutil.copyfile(folder.path(name), out / name)
    index = {"metadata": {}, "weight_map": homes}
    (out / "model.safetensors.index.json").write_bytes(json_bytes(index))
    # The config comes last, so that an unfinished copy cannot be taken for a model.
    (out / "config.json").write_bytes(json_bytes(config))
