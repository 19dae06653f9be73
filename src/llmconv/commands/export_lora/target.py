"""Open the checkpoint for `export-lora`, and check that each adapter was trained on its base."""

from functools import cached_property
from pathlib import Path

from llmconv.commands.export_lora.same_base import first_difference, layout_of
from llmconv.convert.families import describe
from llmconv.convert.lora.terms import SHARED_ENDS, AdapterTerms, model_of_shapes, unservable
from llmconv.convert.plan import Plan
from llmconv.errors import InputError, LlmconvError
from llmconv.events import Silent, listening
from llmconv.files.folders import Folder, local_folder, open_folder
from llmconv.files.kinds import TOKENIZER_FOLDER
from llmconv.hf.adapter import Adapter, base_folder
from llmconv.hf.families import model_type_of
from llmconv.hf.model import Model, named_model
from llmconv.hf.names import layer_of
from llmconv.hf.side_files import check_beside_adapter
from llmconv.hf.stored import StoredModel, float_original, open_stored_model
from llmconv.hf.tokenizer import TokenizerFiles, tokenizer_files
from llmconv.inputs.trained_config import check_trained_config
from llmconv.merge.tokens import configs_with_tokens
from llmconv.options import ExportLoraOptions
from llmconv.store.manifest import InputSnapshot
from llmconv.trtllm.checkpoint import Checkpoint, open_checkpoint
from llmconv.trtllm.config import CheckpointConfig


class Target:
    """The checkpoint that adapters are exported for.

    If llmconv wrote it, it includes the base's config and tokenizer, so the base is optional.
    """

    def __init__(self, options: ExportLoraOptions, after: tuple[Plan, Model] | None = None) -> None:
        """In a recipe, `after` is the unwritten checkpoint's plan and its model."""
        self.options, self._planned = options, after and after[1]
        self.config = (
            CheckpointConfig.model_validate(after[0].config) if after else self.checkpoint.config
        )
        self.layout = layout_of(self.config)
        self._bases: dict[str, StoredModel | None] = {}
        self._checked: set[str] = set()

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return open_checkpoint(local_folder(self.options.checkpoint_dir))

    @property
    def origin(self) -> str | None:
        manifest = None if self._planned else self.checkpoint.manifest
        return manifest.inputs[0].location if manifest and manifest.inputs else None

    def model_dir_for(self, adapter: Adapter) -> str | None:
        """Return the --model-dir for a later command, or None if the adapter's own base serves."""
        if self.options.model_dir:
            return str(self.options.model_dir)
        return None if self._base_of(adapter) else self.origin

    def model_for(self, adapter: Adapter) -> Model:
        """Return the checkpoint's Hugging Face model, with tensor shapes but no values."""
        own, base = self._own_files, self._base_of(adapter)
        if base:
            check_trained_config(base, adapter.folder)
        check_beside_adapter(adapter, base.files if base else None)
        if self._planned:
            folder, config = self._planned.folder, self._planned.config
        elif own:
            folder, config = own, own.json("config.json")
        else:
            assert base is not None
            folder, config = base.folder, base.config
        return model_of_shapes(folder, config, describe(config, folder.describe("config.json")))

    def check_base(self, adapter: Adapter) -> None:
        """Refuse an adapter whose base has other weights than the checkpoint."""
        base, manifest = self._base_of(adapter), self.checkpoint.manifest
        if base is None or base.folder.label in self._checked:
            return
        made_from = (
            [item.digest for item in manifest.inputs] if manifest and self._own_files else []
        )
        digest = InputSnapshot.of("model", base.folder).record().digest
        if manifest and len(made_from) > 1 and made_from[0] == digest:
            raise self._other_base(
                adapter, f"{manifest.inputs[1].location} is merged into the checkpoint"
            )
        if made_from != [digest]:
            base.fetch()
            model = named_model(base)
            if name := first_difference(self.checkpoint, model):
                raise self._other_base(adapter, f"{name} is not that of {base.folder.label}")
        self._checked.add(base.folder.label)

    def check_saved(self, adapter: Adapter, terms: AdapterTerms) -> None:
        """Refuse a tensor that the adapter saved whole, unless training left it unchanged."""
        for name in terms.saved:
            if terms.model.config["vocab_size"] != self.config.vocab_size:
                raise unservable(adapter, f"the adapter adds tokens, and {SHARED_ENDS}")
            if first_difference(self.checkpoint, terms.model, name):
                shared = (
                    SHARED_ENDS
                    if layer_of(name) is None
                    else "an engine can add only low-rank updates"
                )
                raise unservable(adapter, f"the adapter has its own {name}, and {shared}")

    def check_tokenizer(self, adapter: Adapter, model: Model) -> None:
        folders = [model.folder, adapter.folder]
        before, after = tokenizer_files(folders[:1]), tokenizer_files(folders)
        stops_differ = False
        if after != before or "generation_config.json" in adapter.folder.names:
            stops_differ = _stop_ids(model, folders[:1], before) != _stop_ids(model, folders, after)
        differences = {
            "vocabulary": after != before and before.vocabulary_owner and after.ids != before.ids,
            "chat template": after.chat_template != before.chat_template,
            "end-of-sequence token": stops_differ,
        }
        if part := next((part for part, differs in differences.items() if differs), None):
            raise unservable(
                adapter,
                f"the adapter brings its own {part}, and a server has one for all adapters; "
                "if they all share it, put it in the base's folder and convert again",
            )

    @cached_property
    def _own_files(self) -> Folder | None:
        inner = Path(self.options.checkpoint_dir) / TOKENIZER_FOLDER
        return (
            local_folder(inner) if not self._planned and (inner / "config.json").is_file() else None
        )

    def _base_of(self, adapter: Adapter) -> StoredModel | None:
        """Return the model that the adapter was trained on.

        Return None if that model cannot be opened, but has the same name as the checkpoint's
        source.
        """
        named = str(self.options.model_dir or adapter.config.get("base_model_name_or_path") or "")
        key = f"{adapter.folder.label}/{named}" if named.startswith(".") else named
        if key not in self._bases:
            self._bases[key] = self._open_base(adapter, named)
        return self._bases[key]

    def _open_base(self, adapter: Adapter, named: str) -> StoredModel | None:
        if self.options.model_dir:
            folder = open_folder(self.options.model_dir, self.options.revision)
            return open_stored_model(folder, [adapter.folder.label], model_type_of)
        try:
            with listening(Silent()):
                folder = base_folder(adapter.folder, None)
                return open_stored_model(folder, [adapter.folder.label], model_type_of)
        except LlmconvError as error:
            origin = self._planned.folder.label if self._planned else self.origin
            has_config = self._own_files or self._planned
            if not (has_config and origin and _is_same_name(named, origin, adapter.folder)):
                raise InputError(
                    f"the base of {adapter.folder.label} cannot be opened, so it may be another "
                    f"base than that of {self.options.checkpoint_dir}",
                    found=f"the adapter names {named or 'none'}, and the checkpoint comes from "
                    f"{origin or 'an unknown model'}\n{error.message}",
                    fix="pass the model that the adapter was trained on as --model-dir",
                ) from error
        return None

    def _other_base(self, adapter: Adapter, found: str) -> InputError:
        return InputError(
            f"{adapter.folder.label} is for another base than {self.options.checkpoint_dir}",
            found=found,
            fix="convert the model that the adapter was trained on; "
            "or, if that is this checkpoint's model under another name, pass it as --model-dir",
        )


def _stop_ids(model: Model, folders: list[Folder], tokenizer: TokenizerFiles) -> object:
    with listening(Silent()):
        config, generation = configs_with_tokens(model.config, folders, tokenizer)
    return (generation or config).get("eos_token_id")


def _is_same_name(named: str, origin: str, adapter: Folder) -> bool:
    """Return whether the base `named` in an adapter's config is the Hub id or path `origin`.

    A relative path starts where training ran, so try here and beside the adapter.
    """
    if origin in (named, float_original(named)):
        return True
    starts = [Path(), *([adapter.root.absolute().parent] if adapter.root else [])]
    return bool(named) and any(
        (start / named).resolve() == Path(origin).resolve() for start in starts
    )
