"""The streamed reference: it is the live model, and it holds little at a time."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support.models import (
    logits,
    make_adapter,
    make_model,
)

import llmconv
from llmconv.hf.live.streaming import StreamedModel
from llmconv.validate.golden.file import EXACT
from llmconv.validate.golden.loading import load_golden


def test_the_streamed_reference_is_transformers_with_live_peft(tmp_path, base):
    live = make_adapter(tmp_path / "lora", base)
    Path("p.jsonl").write_text("[5, 6, 7]\n[9, 8, 7, 6, 5, 4, 3, 11, 12]\n")  # so one is padded
    llmconv.golden(model_dir=base, adapter_dir="lora", prompts="p.jsonl", output="golden")
    assert_is_the_live_model(load_golden(Path("golden")), live)


def assert_is_the_live_model(golden, live):
    expected = np.concatenate([logits(live, torch.tensor([p.fed]))[0] for p in golden.rows.prompts])
    assert (
        np.abs(golden.traces[EXACT].logits - np.take_along_axis(expected, golden.columns, 1)).max()
        < 1e-4
    )
    for index, prompt in enumerate(golden.rows.prompts):
        first = golden.rows.row(index, len(prompt.ids) - 1)
        assert tuple(expected[first : first + 16].argmax(-1)) == prompt.continuation


@pytest.mark.slow_except("mistral")
@pytest.mark.parametrize("family", ["mistral", "falcon", "gpt2", "gpt_neox", "opt"])
def test_blocks_of_rows_and_runs_of_tokens_change_nothing(tmp_path, monkeypatch, family):
    """Against from_pretrained with live PEFT, with limits so small that everything is split."""
    monkeypatch.setattr("llmconv.weights.torch_io._BLOCK_ELEMENTS", 1500)
    monkeypatch.setattr("llmconv.weights.torch_io._FEWEST_ROWS", 1)
    monkeypatch.setattr("llmconv.hf.live.long_inputs.TOKENS_AT_ONCE", 16)
    monkeypatch.setattr("llmconv.hf.live.long_inputs.SCORES_AT_ONCE", 4000)
    settings = {"falcon": {"activation": "relu"}, "gpt_neox": {"hidden_act": "relu"}}
    base = make_model(tmp_path / "base", family, **settings.get(family, {}))
    live = make_adapter(tmp_path / "lora", base)
    Path("p.jsonl").write_text(f"{list(range(5, 75))}\n{list(range(60, 99))}\n")
    llmconv.golden(adapter_dir="lora", prompts="p.jsonl", output="golden")
    assert_is_the_live_model(load_golden(Path("golden")), live)
    llmconv.convert(adapter_dir="lora", tp_size=2)
    assert llmconv.validate(golden="golden", checkpoint_dir="trt_ckpt").verified


def test_the_reference_holds_one_layer_at_a_time(tmp_path, monkeypatch):
    model, held, loaded = (
        make_model(tmp_path / "model", num_hidden_layers=6),
        [],
        StreamedModel.loaded,
    )

    def watching(self, parameters):
        held.append(sum(parameter.numel() for parameter in self.module.parameters()))
        return loaded(self, parameters)

    monkeypatch.setattr(StreamedModel, "loaded", watching)
    llmconv.golden(model_dir=model, output="golden")
    assert len(held) > 6
    assert max(held) == 0  # as each part begins to load, nothing else is in memory


def test_a_reference_that_disagrees_with_itself_is_refused(refused, base, adapter, monkeypatch):
    monkeypatch.setattr("peft.tuners.lora.Linear.merge", lambda *_: None)
    words = ["--model-dir", base, "--adapter-dir", adapter, "--merged-dir", base]
    assert "cannot be a reference" in refused("validate", *words)
