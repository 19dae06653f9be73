"""Where a streamed model gets its weights. Each provider fills a tensor that it is handed."""

from typing import Any

import torch

from llmconv.errors import InputError
from llmconv.hf.live.structure import live_namer, name_of
from llmconv.hf.live.weights import TORCH_DTYPES, Weights
from llmconv.hf.stored import StoredModel
from llmconv.weights.torch_io import read_tensor

_CHUNK = 1 << 20


class StoredWeights(Weights):
    """A model's files. Rows for tokens that an adapter added are left as they are."""

    def __init__(self, stored: StoredModel, model: Any, says_tied: bool) -> None:
        self.files = files = stored.files
        live_name = live_namer(model)
        self.stored_names = names = {live_name(name): name for name in files.tensors}
        modules = (model.get_input_embeddings(), model.get_output_embeddings())
        self.embedding, self.head = ends = [f"{name_of(m, model)}.weight" for m in modules]
        found = [names[name] for name in ends if name in names]
        # A stored head that differs from the embedding counts, whatever the config says.
        self.tied = says_tied and (len(found) == 1 or (len(found) == 2 and files.equal(*found)))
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

    def fill(self, name: str, out: torch.Tensor) -> None:
        source, stored = self.files, self.stored_names[name]
        info = source.tensors[stored]
        matrix = out.view(-1, info.columns)
        for block in info.blocks(joined=4):
            if rows := range(block.start, min(block.stop, len(matrix))):
                matrix[rows.start : rows.stop] = read_tensor(source, stored, rows)


class Resized(Weights):
    """The bare base, with the merged model's rows for the tokens that the base lacks."""

    def __init__(self, base: Weights, merged: Weights, vocab_size: int) -> None:
        self._base, self._merged, self._vocab_size = base, merged, vocab_size

    def fill(self, name: str, out: torch.Tensor) -> None:
        if out.shape[:1] == (self._vocab_size,):
            self._merged.fill(name, out)
        self._base.fill(name, out)


class Rounded(Weights):
    def __init__(self, inner: Weights, dtype: str) -> None:
        self._inner, self._dtype = inner, TORCH_DTYPES[dtype]

    def fill(self, name: str, out: torch.Tensor) -> None:
        self._inner.fill(name, out)
        round_in_place(out, self._dtype)


class Perturbed(Weights):
    """Every weight moved in its last bits, so that each float32 operation rounds anew."""

    def __init__(self, inner: Weights) -> None:
        self._inner = inner

    def fill(self, name: str, out: torch.Tensor) -> None:
        self._inner.fill(name, out)
        out *= 1 + 2**-22


def round_in_place(values: torch.Tensor, dtype: torch.dtype) -> None:
    for chunk in values.view(-1).split(_CHUNK):
        chunk.copy_(chunk.to(dtype))
