"""The safetensors reader and writer against the library, and rounding against torch."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import SafetensorError, deserialize
from safetensors.torch import load_file, save

from llmconv.errors import InputError
from llmconv.weights.floats import narrow, widen
from llmconv.weights.plan import OutputFile, OutputTensor, Span
from llmconv.weights.safetensors_file import SafetensorsFile
from llmconv.weights.writer import write_files

DTYPES = [
    torch.bfloat16,
    torch.float16,
    torch.float32,
    torch.float64,
    torch.int64,
    torch.uint8,
    torch.bool,
]


@st.composite
def tensor_sets(draw):
    names = draw(
        st.lists(st.text('abc.é0 "', min_size=1, max_size=6), min_size=1, max_size=5, unique=True)
    )
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    shapes = st.lists(st.integers(0, 5), max_size=3)
    return {
        name: (9 * torch.rand(draw(shapes), generator=generator)).to(draw(st.sampled_from(DTYPES)))
        for name in names
    }


def opened(folder, data):
    (Path(folder) / "in").write_bytes(data)
    return SafetensorsFile(Path(folder) / "in")


def raw(source, name):
    return source.read(name, range(source.tensors[name].rows)).tobytes()


@settings(max_examples=60)
@given(tensor_sets(), st.integers(1, 3))
def test_what_is_read_and_written_again_is_unchanged(tensors, threads):
    with tempfile.TemporaryDirectory() as folder:
        source = opened(folder, save(tensors))
        assert {name: raw(source, name) for name in tensors} == {
            name: entry["data"] for name, entry in deserialize(save(tensors))
        }
        copies = {
            name: OutputTensor(info, (Span(name, range(info.rows)),))
            for name, info in source.tensors.items()
        }
        write_files(Path(folder), [OutputFile("out", copies)], source, lambda _: None, threads)
        written = load_file(Path(folder) / "out")
        assert {name: (t.dtype, t.tolist()) for name, t in written.items()} == {
            name: (t.dtype, t.tolist()) for name, t in tensors.items()
        }


def agree(data):
    """Both refuse the file, or both read the same from it."""
    try:
        theirs = {name: (entry["shape"], entry["data"]) for name, entry in deserialize(data)}
    except SafetensorError:
        theirs = None
    with tempfile.TemporaryDirectory() as folder:
        try:
            source = opened(folder, data)
            ours = {
                name: (list(info.shape), raw(source, name)) for name, info in source.tensors.items()
            }
        except InputError:
            ours = None
    return ours == theirs


@settings(max_examples=300)
@given(tensor_sets(), st.data())
def test_damaged_bytes(tensors, data):
    whole = save(tensors)
    at = data.draw(st.integers(0, 7 + int.from_bytes(whole[:8], "little")))
    patch = data.draw(st.sampled_from([bytes([byte]) for byte in b'\0\xff019-,"{}[] '] + [b""]))
    assert agree(whole[:at] + patch + whole[at + 1 :])
    assert agree(whole[: data.draw(st.integers(0, len(whole)))])
    assert agree(whole + b"\0")


@settings(max_examples=200)
@given(
    st.sampled_from(["dtype", "shape", "data_offsets"]),
    st.recursive(
        st.none()
        | st.booleans()
        | st.integers(-2, 30)
        | st.sampled_from([1.5, 2**70, "F32", "I16"]),
        st.lists,
        max_leaves=3,
    ),
)
def test_damaged_entries(field, value):
    header = {
        "a": {"dtype": "F16", "shape": [2, 3], "data_offsets": [0, 12]},
        "b": {"dtype": "F32", "shape": [3], "data_offsets": [12, 24]},
    }
    header["a"][field] = value
    text = json.dumps(header).encode()
    assert agree(len(text).to_bytes(8, "little") + text + bytes(range(24)))


@pytest.mark.parametrize(("code", "dtype"), [("BF16", torch.bfloat16), ("F16", torch.float16)])
def test_rounding_is_torchs_at_every_tie_and_beside_it(code, dtype):
    high = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    low = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    values = (high | low).ravel().view(np.float32)
    theirs = torch.from_numpy(values).to(dtype).float().numpy()
    fits = np.isfinite(theirs)
    ours = widen(narrow(values[fits], code, "x"), code)
    assert np.array_equal(ours.view(np.uint32), theirs[fits].view(np.uint32))
    smallest_misfit = np.nanmin(np.abs(values[~fits]))
    for misfit in (smallest_misfit, -smallest_misfit, np.nan, np.inf):
        with pytest.raises(InputError):
            narrow(np.array([1, misfit], np.float32), code, "x")
