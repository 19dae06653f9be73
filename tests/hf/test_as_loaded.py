"""Each side works out by itself how transformers loads a file. from_pretrained judges both."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.model_types import load_whole, make_tiny
from support.models import edited_tensors, read_json

from llmconv.adapters.loaded import AsLoaded
from llmconv.adapters.terms import Edit, Stored
from llmconv.hf.live.experts import matrices_of
from llmconv.hf.live.loaded import LoadedTensors
from llmconv.hf.loader import loader_for
from llmconv.text import natural_order
from llmconv.weights.safetensors_file import SafetensorsFile

BASE = Path("base")
needs_5 = pytest.mark.skipif(
    transformers.__version__.startswith("4."), reason="4.57 only renames what it loads"
)


class Doubled(Edit):
    def block(self, rows):
        return 2 * self.inner.block(rows)


def in_pieces(read, info):
    """Seven rows at a time, so that reads start and end inside experts."""
    pieces = [read(range(info.rows)[start : start + 7]) for start in range(0, info.rows, 7)]
    return torch.from_numpy(np.concatenate(pieces)).view(info.shape)


def assert_both_sides_load_as_transformers(folder):
    model, file = load_whole(folder), SafetensorsFile(folder / "model.safetensors")
    stored = {name: Stored(file, name) for name in sorted(file.tensors, key=natural_order)}
    checking = LoadedTensors(file, model)
    converting = AsLoaded(stored, loader_for(read_json(folder / "config.json")))
    for name, parameter in model.named_parameters():
        info, term = checking.tensors[name], converting.terms[name]
        checked = in_pieces(lambda rows, name=name: checking.read_float32(name, rows), info)
        assert torch.equal(checked, parameter), name
        assert torch.equal(in_pieces(term.block, term.info), parameter), name

    doubled = converting.stored_again({n: Doubled(term) for n, term in converting.terms.items()})
    for name, tensor in load_file(folder / "model.safetensors").items():
        assert torch.equal(in_pieces(doubled[name].block, doubled[name].info), 2 * tensor.float())


@pytest.mark.slow_except("phimoe")
@pytest.mark.parametrize(
    "model_type",
    ["phimoe", "gemma3", "granitemoehybrid", "nemotron_h", "olmo_hybrid", "sarvam_moe"],
)
def test_the_conversions_of_real_families(model_type):
    more = {"num_local_experts": 12} if model_type == "phimoe" else {}  # 10 sorts before 2 as text
    assert_both_sides_load_as_transformers(make_tiny(BASE, model_type, **more))


@pytest.fixture
def converted(monkeypatch):
    """Registers a converter for OLMo, as a future model might have. Returns a model's folder."""
    from transformers import conversion_mapping, core_model_loading

    def register(sources, targets, *operations):
        known = conversion_mapping.get_checkpoint_conversion_mapping
        rule = core_model_loading.WeightConverter
        monkeypatch.setattr(
            conversion_mapping,
            "get_checkpoint_conversion_mapping",
            lambda name: (
                [rule(sources, targets, list(operations))] if name == "olmo" else known(name)
            ),
        )
        return make_tiny(BASE, "olmo", num_key_value_heads=4)

    return register


@needs_5
@pytest.mark.parametrize("kind", ["interleaved", "permuted", "transposed"])
def test_other_rearrangements(converted, kind):
    from transformers.core_model_loading import Chunk, Interleave, PermuteForRope, Transpose

    rules = {
        "interleaved": (
            "w13.weight",
            ["gate_proj.weight", "up_proj.weight"],
            Interleave(),
            Chunk(),
        ),
        "permuted": ("wq.weight", "q_proj.weight", PermuteForRope()),
        "transposed": ("kernel", "down_proj.weight", Transpose()),
    }
    folder = converted(*rules[kind])
    assert any(name.endswith(rules[kind][0]) for name in load_file(folder / "model.safetensors"))
    assert_both_sides_load_as_transformers(folder)


@needs_5
def test_a_converter_that_does_arithmetic_is_not_followed(converted):
    from transformers.core_model_loading import Interleave

    class Shifted(Interleave):
        def convert(self, *arguments, **keywords):
            return {name: 1.5 * t for name, t in super().convert(*arguments, **keywords).items()}

    folder = converted("q_proj.weight", "q_proj.weight", Shifted())
    file, name = (
        SafetensorsFile(folder / "model.safetensors"),
        "model.layers.0.self_attn.q_proj.weight",
    )
    stored = {name: Stored(file, name) for name in file.tensors}
    assert name not in LoadedTensors(file, load_whole(folder)).tensors
    assert name not in AsLoaded(stored, loader_for(read_json(folder / "config.json"))).terms


@pytest.mark.parametrize(
    ("model_type", "matrix", "stored"),
    [
        ("phimoe", "mlp.experts.3.up_proj", "block_sparse_moe.experts.3.w3"),
        ("lfm2_moe", "feed_forward.experts.7.down_proj", "feed_forward.experts.7.w2"),
        ("gpt_oss", "mlp.experts.3.gate_up_proj", None),  # it is part of a stored stack
    ],
)
def test_an_experts_matrix_leads_to_its_stored_name(model_type, matrix, stored):
    model = load_whole(make_tiny(BASE, model_type))
    loaded = LoadedTensors(SafetensorsFile(BASE / "model.safetensors"), model)
    part = matrices_of(model)[f"model.layers.2.{matrix}.weight"]
    assert loaded.stored_name(part) == (stored and f"model.layers.2.{stored}.weight")


def test_a_missing_expert_is_refused(refused):
    with edited_tensors(make_tiny(BASE, "olmoe") / "model.safetensors") as tensors:
        del tensors["model.layers.1.mlp.experts.4.up_proj.weight"]
    assert "layers.1.mlp.experts." in refused("golden", "--model-dir", BASE, "--output", "golden")
