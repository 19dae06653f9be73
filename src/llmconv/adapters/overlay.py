"""Apply adapters to a base model lazily: each row is merged when it is read."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from llmconv.adapters import experts
from llmconv.adapters.edits import ModuleEdit, misfit, trained_on
from llmconv.adapters.gaps import refuse_gaps
from llmconv.adapters.keys import ModuleKeys, sort_keys
from llmconv.adapters.loaded import AsLoaded
from llmconv.adapters.names import NameIndex, is_conv1d
from llmconv.adapters.settings import Settings, read_settings
from llmconv.adapters.terms import Overlay, Stored, Term
from llmconv.adapters.vetting import check_embedding_scale, check_headers
from llmconv.errors import InputError
from llmconv.hf.adapter import Adapter
from llmconv.hf.experts import by_expert, usual_name
from llmconv.hf.model import Model
from llmconv.hf.names import is_old_buffer
from llmconv.weights.source import Parts, Renamed, TensorSource


def apply_adapters(base: Model, adapters: Sequence[Adapter]) -> Model:
    """Return the base with the adapters applied in order. Only headers and configs are read."""
    terms: dict[str, Term] = {name: Stored(base.weights, name) for name in base.weights.tensors}
    if base.head_is_embedding and base.head and base.embedding:
        terms[base.head] = terms[base.embedding]
    for adapter in adapters:
        terms = _apply_as_loaded(base, terms, adapter)
    config = base.config
    if base.embedding:
        config = _with_vocabulary(base, terms[base.embedding], terms[base.head or base.embedding])
    return replace(
        base,
        config=config,
        weights=Overlay(terms),
        head_is_embedding=_still_tied(base, terms),
    )


def _apply_as_loaded(base: Model, stored: dict[str, Term], adapter: Adapter) -> dict[str, Term]:
    """Apply an adapter to the parameters that transformers loads, if its keys name those.

    An adapter from another release of transformers may have the stored names instead.
    """
    if (loader := base.loader) is None:
        return _apply_by_expert(base, stored, adapter, base.family.has_experts)
    loaded, entries = AsLoaded(stored, loader), sort_keys(adapter)[0]

    def strangers(names: Collection[str]) -> list[ModuleKeys]:
        index = NameIndex({name.rpartition(".")[0] for name in names}, known_family=False)
        return [entry for entry in entries if not index.find(entry.wrapped_module)]

    if len(strangers(stored)) < len(unknown := strangers(loaded.terms)):
        return _apply_by_expert(replace(base, loader=None), stored, adapter, False)
    # transformers 4 has a module for each expert, where the adapter may have a stack.
    splits = any(map(experts.is_on_a_stack, unknown))
    parameters = {name: term for name, term in loaded.terms.items() if name not in loaded.ignored}
    embedding, head = base.embedding and loader.embedding, base.head and loader.head
    model = replace(base, weights=Overlay(parameters), embedding=embedding, head=head)
    return loaded.stored_again(_apply_by_expert(model, loaded.terms, adapter, splits))


def _apply_by_expert(
    base: Model, before: dict[str, Term], adapter: Adapter, splits: bool
) -> dict[str, Term]:
    """Apply an adapter. With `splits`, it sees each expert's matrix under its standard name."""
    if not splits:
        return _apply(base, before, adapter, has_experts=False)
    parts = by_expert(Overlay(before).tensors)
    after = _apply(base, experts.unstacked(before, parts), adapter, has_experts=True)
    return experts.restacked(after, parts, before)


def _apply(
    base: Model, before: dict[str, Term], adapter: Adapter, has_experts: bool
) -> dict[str, Term]:
    """Return the terms with one more adapter applied."""
    settings = read_settings(adapter.config, adapter.config_label)
    check_headers(adapter, settings)
    check_embedding_scale(adapter, base.config)
    modules, others = sort_keys(adapter)
    terms, index = dict(before), NameIndex(before, base.family.is_known)
    edits: dict[str, ModuleEdit] = {}  # by the base's name for the module

    def find(name: str, key: str) -> str:
        if found := index.find(usual_name(name) if has_experts else name):
            return found
        raise _unmatched(base, adapter, key)

    def put(name: str, saved: Stored) -> None:
        shape = before[name].info.shape
        if name in _vocabulary_tensors(base):  # tokens may have been added
            shape = (saved.info.rows, *shape[1:])
        if saved.info.shape != shape:
            raise misfit(adapter, saved, shape)
        terms[name] = saved

    saved_whole: TensorSource = Renamed(adapter.weights, others)
    if has_experts:  # modules_to_save may hold whole stacks
        saved_whole = Parts(saved_whole, by_expert(saved_whole.tensors))
    for name in saved_whole.tensors:
        if not is_old_buffer(name, base.family.is_known):
            put(find(name, others.get(name, name)), Stored(saved_whole, name))
    stacks, loader = [], base.loader
    loaded_modules = NameIndex(loader.parameters if loader else (), known_family=False)
    for entry in modules:
        edit = ModuleEdit(adapter, settings, entry, is_conv1d=False)
        if has_experts and experts.is_on_a_stack(entry):
            stacks.append(experts.on_split_experts(edit, terms))
            continue
        if loader and (path := loaded_modules.find(entry.wrapped_module)):
            if path in loader.sharing:
                raise _shared_weight(adapter, path)
            parameter = experts.targeted_parameter(entry, loader.parameters[path], settings)
            if parameter and len(terms[own := find(parameter, entry.keys["up"])].info.shape) == 3:
                stacks.append(experts.on_whole_stack(edit, parameter, own, loader))
                continue
        part = "bias" if entry.keys.keys() == {"bias"} else "weight"
        if is_old_buffer(f"{entry.module}.{part}", base.family.is_known):
            continue
        module = find(f"{entry.module}.{part}", next(iter(entry.keys.values()))).rpartition(".")[0]
        edit = replace(edit, is_conv1d=is_conv1d(module, base.model_type))
        edit.check_roles()
        if edits.setdefault(module, edit) is not edit:
            raise InputError(
                f"{adapter.folder.label} adapts {module} under two names",
                fix="save the adapter again with save_pretrained()",
            )
        for role in ("weight", "bias"):
            if saved := edit.saved(role):
                put(find(f"{module}.{role}", saved.name), saved)
    experts.apply_to_stacks(stacks, terms)

    covered = {name for name in before if terms[name] is not before[name]}
    covered |= {
        f"{module}.weight" for module, edit in edits.items() if edit.entry.keys.keys() != {"bias"}
    }
    adapted = {
        ours: e.entry.module
        for ours, e in edits.items()
        if e.entry.keys.keys() - {"weight", "bias"}
    }
    tensors = base.weights.tensors if loader and not has_experts else Overlay(before).tensors
    refuse_gaps(base, adapter, settings, tensors, covered, adapted)

    tied = _still_tied(base, before)
    pair = [
        (name, edits.get(name.removesuffix(".weight")))
        for name in (base.embedding, base.head)
        if name
    ]
    if base.head and base.head.replace(".weight", ".bias") in terms:
        _refuse_lost_head_bias(adapter, pair if tied else pair[-1:])
    if tied:
        _share_saved_matrix(pair, terms, settings)
        _share_token_rows(pair, terms, settings)
    for module, edit in edits.items():
        if (weight := f"{module}.weight") in terms:
            terms[weight] = edit.weight(terms[weight])
        if bias := edit.bias(terms.get(f"{module}.bias")):
            terms[f"{module}.bias"] = bias
    if tied and settings.ensure_weight_tying:
        (embedding, _), (head, head_edit) = pair
        if head_edit is None:
            terms[head] = terms[embedding]
    return terms


def _unmatched(base: Model, adapter: Adapter, key: str) -> InputError:
    cause = "llmconv does not merge this kind of tensor"
    if not base.family.is_known and not base.loader:
        cause = f"it needs a transformers that can load this {base.model_type} model"
    return InputError(
        f"{adapter.folder.label} has a key that matches nothing in {base.folder.label}",
        found=key,
        cause=f"{trained_on(adapter)}; or {cause}",
        fix="pass the model that it was trained on as --model-dir",
    )


def _shared_weight(adapter: Adapter, module: str) -> InputError:
    return InputError(
        f"{adapter.folder.label} adapts {module}, which shares its weight with another layer",
        cause="PEFT gives each of those layers its own change, and one weight cannot hold them all",
        fix="serve it with PEFT, or train again without the shared layers",
    )


EmbeddingAndHead = list[tuple[str, ModuleEdit | None]]


def _share_saved_matrix(pair: EmbeddingAndHead, terms: dict[str, Term], settings: Settings) -> None:
    """Use a saved embedding for its tied head, or the reverse, unless modules_to_save untied it."""
    for (_, edit), (other, other_edit) in (pair, pair[::-1]):
        saved = edit.saved("weight") if edit else None
        has_own = other_edit and other_edit.saved("weight")
        if edit and saved and not has_own and not settings.saves_own_copy(edit.entry.module):
            terms[other] = saved


def _share_token_rows(pair: EmbeddingAndHead, terms: dict[str, Term], settings: Settings) -> None:
    """Give a tied head the embedding's trained token rows, as PEFT does without saving them."""
    (_, edit), (head, head_edit) = pair
    if (
        edit is None
        or not edit.saved("token_rows")
        or (head_edit and head_edit.saved("token_rows"))
    ):
        return
    if settings.saves_own_copy(head.removesuffix(".weight")):
        raise InputError(
            f"{edit.adapter.folder.label} combines trainable tokens with a saved tied head",
            cause="PEFT does not save the token rows that such a head was trained with",
            fix="train with trainable_token_indices or with modules_to_save, not both",
        )
    terms[head] = edit.with_token_rows(terms[head])


def _refuse_lost_head_bias(adapter: Adapter, pair: EmbeddingAndHead) -> None:
    """Refuse trainable tokens in a head with a bias, unless PEFT 0.22 or later trained them.

    PEFT 0.18 runs such a head without its bias. 0.22 is known to keep the bias.
    """
    has_token_rows = any(edit and edit.saved("token_rows") for _, edit in pair)
    if has_token_rows and adapter.peft_release < (0, 22):
        raise InputError(
            f"{adapter.folder.label} has trainable tokens in an output head with a bias",
            found=f"peft_version is {adapter.config.get('peft_version', 'unset')}",
            cause="earlier releases of PEFT left that bias out in training, and later ones add it",
            fix="train with PEFT 0.22 or later; or, to keep the bias, set peft_version to 0.22.0",
        )


def _still_tied(base: Model, terms: dict[str, Term]) -> bool:
    return bool(base.embedding and base.head and terms[base.embedding] == terms[base.head])


def _vocabulary_tensors(base: Model) -> tuple[str | None, ...]:
    return base.embedding, base.head, base.head and base.head.replace(".weight", ".bias")


def _with_vocabulary(base: Model, embedding: Term, head: Term) -> dict[str, object]:
    """Return the config, with a new vocab_size if an adapter resized the embedding and head."""
    before = [base.weights.tensors[name].rows for name in (base.embedding, base.head) if name]
    if [embedding.info.rows, head.info.rows][: len(before)] == before:
        return base.config
    if embedding.info.rows != head.info.rows:
        raise InputError(
            "the adapter resizes only one of the embedding and the output head",
            found=f"{embedding.info.rows} embedding rows, {head.info.rows} head rows",
            cause="if only one of the two is a LoRA target, PEFT saves only that one",
            fix="put each of them in target_modules or in modules_to_save, and save again",
        )
    size = {"vocab_size": embedding.info.rows}
    if isinstance(text := base.config.get("text_config"), dict):
        outer = size if "vocab_size" in base.config else {}
        return base.config | outer | {"text_config": text | size}
    return base.config | size
