"""The reference's weights: as they are stored, and the variants of them that it runs."""

from typing import Any

import torch
from torch.nn import functional

from llmconv.errors import InputError
from llmconv.hf.live.structure import live_namer, name_of
from llmconv.hf.live.weights import TORCH_DTYPES, Weights
from llmconv.hf.stored import StoredModel
from llmconv.weights.source import TensorInfo
from llmconv.weights.torch_io import read_tensor


class StoredWeights(Weights):
    """A model's files. Rows for tokens that an adapter added read as zeros."""

    def __init__(self, stored: StoredModel, model: Any, says_tied: bool) -> None:
        self.files = files = stored.files
        live_name = live_namer(model)
        self.stored_names = names = {live_name(name): name for name in files.tensors}
        modules = (model.get_input_embeddings(), model.get_output_embeddings())
        self.embedding, self.head = ends = [f"{name_of(m, model)}.weight" for m in modules]
        found = [names[name] for name in ends if name in names]
        # A stored head that differs from the embedding counts, whatever the config says.
        self.tied = says_tied and (len(found) == 1 or (len(found) == 2 and files.equal(*found)))
        self.is_tied_only_in_config = says_tied and not self.tied
        if self.tied:
            names[self.embedding] = names[self.head] = found[0]
        for name, parameter in model.named_parameters():
            info = files.tensors.get(names.get(name, ""))
            if info is None or info.shape != parameter.shape:
                raise InputError(
                    f"{stored.folder.label} does not hold the tensors that its config describes",
                    found=f"{name} is {info or 'missing'}, expected {list(parameter.shape)}",
                    cause="a tensor is missing, the config is another model's, or this "
                    "transformers rearranges the weights as it loads them",
                    fix="save or fetch the model again; for a mixture of experts, "
                    "use transformers 4.57",
                )

    def info(self, name: str) -> TensorInfo:
        return self.files.tensors[self.stored_names[name]]

    def read(self, name: str, rows: range) -> torch.Tensor:
        held = range(self.info(name).rows)[rows.start : rows.stop]
        block = read_tensor(self.files, self.stored_names[name], held).float()
        return block if held == rows else functional.pad(block, (0, 0, 0, len(rows) - len(held)))


class Resized(Weights):
    """The bare base, with the merged model's rows for the tokens that the base lacks."""

    def __init__(self, base: StoredWeights, merged: Weights) -> None:
        self._base, self._merged = base, merged

    def read(self, name: str, rows: range) -> torch.Tensor:
        block = self._base.read(name, rows)
        if added := rows[max(0, self._base.info(name).rows - rows.start) :]:
            block[-len(added) :] = self._merged.read(name, added)
        return block


class Rounded(Weights):
    def __init__(self, inner: Weights, dtype: str) -> None:
        self._inner, self._dtype = inner, dtype

    def read(self, name: str, rows: range) -> torch.Tensor:
        return rounded(self._inner.read(name, rows), self._dtype)


class Perturbed(Weights):
    """Every weight moved in its last bits, so that each float32 operation rounds differently."""

    def __init__(self, inner: Weights) -> None:
        self._inner = inner

    def read(self, name: str, rows: range) -> torch.Tensor:
        return self._inner.read(name, rows).mul_(1 + 2**-22)


def rounded(values: torch.Tensor, dtype: str) -> torch.Tensor:
    return values.to(TORCH_DTYPES[dtype]).float()
