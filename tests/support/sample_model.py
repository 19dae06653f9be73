"""Rebuilds the model that the stored golden files were recorded from."""

from pathlib import Path

import numpy as np
import torch

from support.models import edited_tensors, make_adapter, make_model


def make_sample_model(family="mistral", **settings):
    """The model behind the samples. RandomState's numbers are the same in every release."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "vocab_size": 24}
    base = make_model(Path("base"), family, **sizes, **settings)
    make_adapter(Path("lora"), base)
    chance = np.random.RandomState(0)
    for file in ("base/model.safetensors", "lora/adapter_model.safetensors"):
        with edited_tensors(Path(file)) as tensors:
            for name in sorted(tensors):
                tensors[name].copy_(torch.from_numpy(chance.normal(0, 0.3, tensors[name].shape)))
