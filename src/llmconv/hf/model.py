"""A Hugging Face model as `merge` and `convert` read it, with standard tensor names."""

import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from llmconv.errors import InputError
from llmconv.files.documents import Json
from llmconv.files.folders import Folder
from llmconv.hf.config import architecture_of, with_both_rope_spellings
from llmconv.hf.families import Family, family_of
from llmconv.hf.names import is_old_buffer, unwrapped
from llmconv.hf.stored import StoredModel
from llmconv.text import natural_order
from llmconv.weights.source import Renamed, TensorSource

if TYPE_CHECKING:
    from llmconv.hf.loader import Loader

# GPT-NeoX's head is embed_out on disk, but lm_head in a model that transformers 5 has loaded.
HEAD_NAMES = ("lm_head", "embed_out")
_EMBEDDINGS = re.compile(
    r"(.*\.)?(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|embeddings?|shared)\.weight"
)
# By model_type, the classes that began as remote code and later became part of transformers.
_ADOPTED = {
    "cohere": ("CohereForCausalLM",),
    "falcon": ("FalconForCausalLM", "RWForCausalLM"),
    "mpt": ("MPTForCausalLM",),
    "phi": ("PhiForCausalLM",),
    "phi3": ("Phi3ForCausalLM",),
}
_TASK = re.compile(
    r"(For(CausalLM|ConditionalGeneration|\w+Classification|QuestionAnswering)|"
    r"(LMHead|DoubleHeads)?Model)$"
)


@dataclass(frozen=True)
class Model:
    """A model's config and weights. `weights` has both embedding and head, even if tied."""

    folder: Folder
    config: Json
    weights: TensorSource
    embedding: str | None  # None if the family is unknown and no tensor's name identifies it
    head: str | None
    head_is_embedding: bool  # one stored tensor serves as both
    loader: "Loader | None" = None  # set where the tensors' names alone do not place an adapter

    @property
    def family(self) -> Family:
        return family_of(self.config)

    @property
    def model_type(self) -> str:
        return str(self.config["model_type"])

    @property
    def architecture(self) -> str:
        return architecture_of(self.config)

    @property
    def config_label(self) -> str:
        return self.folder.describe("config.json")

    @property
    def says_tied(self) -> bool:
        return says_tied(self.config)


def named_model(stored: StoredModel, loader: "Loader | None" = None) -> Model:
    """Return the model with its family's standard tensor names and a portable config."""
    family = family_of(stored.config)
    config = portable_config(stored.config, stored.config_label)
    names = _usual_names(stored, family)
    embedding, head = _embedding_and_head(names, family)
    if loader:
        embedding, head = _ends_as_loaded(names, head, loader)
        config = config | {"tie_word_embeddings": loader.is_tied}
    tied = False
    if embedding and says_tied(config) and (embedding in names) != (head in names):
        names[embedding] = names[head] = names.get(embedding) or names[head]
        tied = True
    weights = Renamed(stored.files, {n: names[n] for n in sorted(names, key=natural_order)})
    embedding, known_head = (name if name in names else None for name in (embedding, head))
    return Model(stored.folder, config, weights, embedding, known_head, tied, loader)


def portable_config(config: Json, where: str) -> Json:
    """Return the config in a form that transformers 4.57 and 5 read the same way."""
    # The output's weight files get standard names, so this key would point to a missing file.
    config = {key: value for key, value in config.items() if key != "transformers_weights"}
    if (family := family_of(config)).is_known:
        config["architectures"] = config.get("architectures") or [family.architecture]
    return with_both_rope_spellings(config, where)


def own_class(config: Json) -> str | None:
    """Return the model's class name if it may differ from transformers' model, or else None.

    A class in remote code may compute something different even if it has transformers' class name.
    """
    classes, name = config.get("auto_map"), architecture_of(config)
    code = classes.get("AutoModelForCausalLM") if isinstance(classes, dict) else None
    if code:
        name = str(code).rpartition(".")[2]
        return None if name in _ADOPTED.get(config["model_type"], ()) else name
    if not (family := family_of(config)).is_known:
        return name if classes else None
    # Models that compute like Llama may state Llama's or Mistral's class, whatever their type.
    stems = (_TASK.sub("", family.architecture), "Llama", "Mistral", "Gemma3Text")
    is_native = _TASK.sub("", name).removeprefix("FSDP").lower() in map(str.lower, stems)
    return None if is_native or not name else name


def own_class_refusal(model: Model, name: str) -> InputError:
    return InputError(
        f"{model.config_label} describes a model with its own class, {name}",
        found=f"its model_type is {model.model_type}",
        cause="llmconv never runs a model's own code, and that code may compute something "
        f"different from transformers' {model.model_type} model",
        fix="if you know that both compute the same, remove auto_map and architectures from a "
        "copy of the config; otherwise serve it with its own code, which `llmconv merge` keeps",
    )


def tie_stored_copy(model: Model, compare: bool = True) -> Model:
    """Treat a stored head as the tied embedding, if the config says so and their values agree.

    `.bin` files store a tied head a second time. Without `compare`, the config is trusted.
    """
    embedding, head = model.embedding, model.head
    if not (embedding and head and model.says_tied) or model.head_is_embedding:
        return model
    if compare and not model.weights.equal(embedding, head):
        return model
    names = {name: embedding if name == head else name for name in model.weights.tensors}
    return replace(model, weights=Renamed(model.weights, names), head_is_embedding=True)


def says_tied(config: Json) -> bool:
    """Return whether the config, or the family's default, ties the head to the embedding."""
    text = config.get("text_config")
    default = family_of(config).tied
    if isinstance(text, dict):
        default = text.get("tie_word_embeddings", default)
    return bool(config.get("tie_word_embeddings", default))


def _usual_names(model: StoredModel, family: Family) -> dict[str, str]:
    """Map each tensor's standard name to its stored name."""
    names: dict[str, str] = {}
    for stored in model.files.tensors:
        name = unwrapped(stored)
        if is_old_buffer(name, family.is_known):
            continue
        first, _, rest = name.partition(".")
        if family.is_known and first in HEAD_NAMES:
            name = f"{family.head}.{rest}"
        elif family.is_known and first not in (family.prefix, "score", "classifier"):
            name = f"{family.prefix}.{name}"
        if name in names:
            raise InputError(
                f"{model.folder.label} holds one tensor under two names",
                found=f"{names[name]} and {stored}",
                fix="save the model again with save_pretrained()",
            )
        names[name] = stored
    return names


def _embedding_and_head(names: dict[str, str], family: Family) -> tuple[str | None, str]:
    if family.is_known:
        return f"{family.prefix}.{family.embedding}.weight", f"{family.head}.weight"
    embeddings = [name for name in names if _EMBEDDINGS.fullmatch(name)]
    heads = [name for name in names if name.endswith("lm_head.weight")]
    embedding = min(embeddings, key=len, default=None)
    # A wrapper may store a whole causal model, such as language_model, with the head inside it.
    inner = re.fullmatch(r"(.+\.)model\.embed_tokens\.weight", embedding or "")
    return embedding, min(heads, key=len, default=f"{inner[1] if inner else ''}lm_head.weight")


def _ends_as_loaded(names: dict[str, str], guess: str, loader: "Loader") -> tuple[str | None, str]:
    """Return the stored names of the embedding and the head. A tied head may have none yet."""
    stored_as = {loader.target_of(name)[0]: name for name in (loader.head, guess, *names)}
    return stored_as.get(loader.embedding), stored_as[loader.head]
