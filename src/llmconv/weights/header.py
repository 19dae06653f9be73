"""The header of a safetensors file: parsed strictly, and written ahead of the data."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llmconv.errors import InputError
from llmconv.files.documents import parse_json, refuse_lfs_pointer
from llmconv.weights.dtypes import ITEM_SIZES
from llmconv.weights.source import TensorInfo

MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
_MAX_AXES = 16


@dataclass(frozen=True)
class Header:
    tensors: dict[str, TensorInfo]
    offsets: dict[str, int]  # from the start of the file


def read_header(descriptor: int, label: object) -> Header:
    file_size = os.fstat(descriptor).st_size
    start = os.pread(descriptor, 64, 0)
    refuse_lfs_pointer(start, label)
    if len(start) < 10:
        raise _truncated(label, f"only {file_size} bytes")
    if start[8:].lstrip()[:1] != b"{":
        raise _damaged(label, f"it starts with {start[:16]!r}, not with a header")
    length = int.from_bytes(start[:8], "little")
    if length > MAX_HEADER_BYTES:
        raise _damaged(label, f"a header of {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
    if 8 + length > file_size:
        raise _truncated(label, f"{file_size:,} bytes, fewer than its header alone")
    entries = parse_json(os.pread(descriptor, length, 8), f"the header of {label}")
    entries.pop("__metadata__", None)
    tensors = {name: _entry_info(name, entry, label) for name, entry in entries.items()}

    offsets, position = {}, 0
    for name in sorted(entries, key=lambda name: entries[name]["data_offsets"]):
        if entries[name]["data_offsets"] != [position, position + tensors[name].nbytes]:
            raise _damaged(label, f"the offsets of {name} do not fit its shape and its neighbours")
        offsets[name] = 8 + length + position
        position += tensors[name].nbytes
    expected = 8 + length + position
    if file_size != expected:
        problem = _truncated if file_size < expected else _damaged
        raise problem(label, f"{file_size:,} bytes, expected {expected:,}")
    return Header(tensors, offsets)


def encode_header(tensors: Mapping[str, TensorInfo]) -> tuple[bytes, Header]:
    """Return the encoded header for these tensors, and the offset of each tensor's data."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    starts, position = {}, 0
    # Wider items first, so that every tensor is aligned.
    for name, info in sorted(tensors.items(), key=lambda item: -ITEM_SIZES[item[1].dtype]):
        span = [position, position + info.nbytes]
        entries[name] = {"dtype": info.dtype, "shape": info.shape, "data_offsets": span}
        starts[name], position = span
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    opening = len(text).to_bytes(8, "little") + text
    return opening, Header(dict(tensors), {name: len(opening) + starts[name] for name in starts})


def _entry_info(name: str, entry: object, label: object) -> TensorInfo:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [first, last]}:
            if len(shape) <= _MAX_AXES and all(map(_is_size, (*shape, first, last))):
                if dtype in ITEM_SIZES:
                    return TensorInfo(dtype, tuple(shape))
                raise InputError(
                    f"{label} holds a dtype that llmconv cannot read",
                    found=f"{name} is {dtype}",
                    fix="use the model's unquantized weights",
                )
    raise _damaged(label, f"the entry for {name} is malformed")


def _is_size(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def _truncated(label: object, found: str) -> InputError:
    return InputError(
        f"{label} is truncated",
        found=found,
        cause="a download or copy was interrupted",
        fix="fetch or copy the file again",
    )


def _damaged(label: object, found: str) -> InputError:
    return InputError(
        f"{label} is damaged, or is not a safetensors file",
        found=found,
        fix="fetch or copy the file again",
    )
