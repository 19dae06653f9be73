"""Find an adapter's low-rank update to each matrix, and refuse any other kind of change."""

from dataclasses import dataclass, replace

from llmconv.adapters import terms
from llmconv.adapters.overlay import apply_adapters
from llmconv.convert.source_check import required_source_tensors
from llmconv.convert.spec import ModelSpec
from llmconv.errors import InputError
from llmconv.files.documents import Json
from llmconv.files.folders import Folder
from llmconv.hf.adapter import Adapter
from llmconv.hf.model import Model
from llmconv.hf.names import layer_of
from llmconv.weights.dtypes import Array
from llmconv.weights.source import TensorInfo, TensorSource

SHARED_ENDS = "an engine has one embedding and one head, so every other adapter would get it too"
_NOT_LOW_RANK = {
    terms.Scaled: "the adapter rescales {name}, as DoRA and IA3 do, which is not a low-rank update",
    terms.Added: "the adapter adds a bias to {name}, and TensorRT-LLM's adapters have none",
    terms.RowsReplaced: "the adapter trains tokens in {name}, and " + SHARED_ENDS,
}


class Unservable(InputError):
    """An adapter that can be merged, but not applied at run time."""


@dataclass(frozen=True)
class AdapterTerms:
    low_rank: dict[str, terms.LowRank]  # by the base's name for the matrix
    saved: list[str]  # the tensors that the adapter saved whole, changed or not
    model: Model  # the model from which `saved` can be read


class _Shapes(TensorSource):
    def __init__(self, spec: ModelSpec) -> None:
        self.tensors = {
            n: TensorInfo("F32", shape) for _, n, shape in required_source_tensors(spec)
        }

    def read(self, name: str, rows: range) -> Array:
        raise NotImplementedError("an export never needs the base's values")


def model_of_shapes(folder: Folder, config: Json, spec: ModelSpec) -> Model:
    """Return a base model with shapes but no values, so that an export needs only its config."""
    ends = "model.embed_tokens.weight", "lm_head.weight"
    return Model(folder, config, _Shapes(spec), *ends, head_is_embedding=False)


def terms_of(adapter: Adapter, base: Model) -> AdapterTerms:
    model = apply_adapters(base, [adapter])
    assert isinstance(model.weights, terms.Overlay)
    low_rank, saved = {}, []
    for name, term in model.weights.terms.items():
        if isinstance(term, terms.LowRank):
            if layer_of(name) is None:
                raise unservable(adapter, f"the adapter changes {name}, and {SHARED_ENDS}")
            low_rank[name], term = term, term.inner
        if not isinstance(term, terms.Stored):
            cause = _NOT_LOW_RANK.get(
                type(term), "the adapter's change to {name} is not a low-rank update"
            )
            raise unservable(adapter, cause.format(name=name))
        if term.source is not base.weights:
            saved.append(name)
    bare = {n: low_rank[n].inner if n in low_rank else t for n, t in model.weights.terms.items()}
    return AdapterTerms(low_rank, saved, replace(model, weights=terms.Overlay(bare)))


def unservable(adapter: Adapter, cause: str) -> Unservable:
    return Unservable(f"{adapter.folder.label} cannot be served unmerged", cause=cause)
