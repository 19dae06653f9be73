"""Turn the adapter tensors of one module into terms (see terms.py), and check their shapes."""

import re
from dataclasses import dataclass

from llmconv.adapters.keys import ModuleKeys
from llmconv.adapters.settings import Settings
from llmconv.adapters.terms import Added, LowRank, Normalised, RowsReplaced, Scaled, Stored, Term
from llmconv.errors import InputError
from llmconv.hf.adapter import Adapter
from llmconv.hf.stored import shard_hint
from llmconv.text import listing

_SAVED = {"weight", "bias", "token_rows"}
# In OPT, BART and similar models, this module derives the positions from a mask or token ids.
_COUNTS_POSITIONS = re.compile(r"\bembed_positions$")
_RESIZE_FIX = (
    "if tokens were added, save the adapter with save_embedding_layers=True; otherwise pass the "
    "model that it was trained on as --model-dir"
)


@dataclass(frozen=True)
class ModuleEdit:
    """One adapter's change to one module. `weight` and `bias` apply it to the module's terms."""

    adapter: Adapter
    settings: Settings
    entry: ModuleKeys
    is_conv1d: bool

    def saved(self, role: str) -> Stored | None:
        key = self.entry.keys.get(role)
        return None if key is None else Stored(self.adapter.weights, key)

    def tensor(self, role: str, *shapes: tuple[int, ...]) -> Stored:
        tensor = Stored(self.adapter.weights, self.entry.keys[role])
        if shapes and tensor.info.shape not in shapes:
            raise misfit(self.adapter, tensor, shapes[0])
        return tensor

    def check_roles(self) -> None:
        """Refuse a module whose set of adapter tensors does not match the adapter's config."""
        found = self.entry.keys.keys() - _SAVED
        if self.settings.peft_type == "IA3":
            needed = {"ia3"}
        elif self.settings.peft_type == "ADALORA":
            needed = {"up", "down", "singular_values"}
        elif found & {"embedding_up", "embedding_down"}:
            needed = {"embedding_up", "embedding_down"}
        else:
            needed = {"up", "down", "up_bias"} if self.settings.lora_bias else {"up", "down"}
        if self.settings.use_dora:
            needed.add("magnitude")
        if found and found != needed:
            raise InputError(
                f"the tensors for {self.entry.module} in {self.adapter.folder.label} do not match "
                "the adapter's config",
                found=listing(self.entry.keys[role] for role in sorted(found)),
                cause="a lora_A, lora_B, bias or DoRA magnitude is missing or surplus: "
                "the config and the weights come from different runs",
                fix="save the adapter again with save_pretrained()",
            )

    def weight(self, term: Term) -> Term:
        roles = self.entry.keys
        if roles.keys() <= {"weight", "bias"}:
            return term
        if len(term.info.shape) != 2:
            raise InputError(
                f"{self.adapter.folder.label} adapts {self.entry.module}, which is not a matrix",
                found=f"its weight is {term.info}",
                fix="merge it with PEFT's merge_and_unload()",
            )
        if roles.keys() & {"embedding_up", "token_rows"} and _COUNTS_POSITIONS.search(
            self.entry.module
        ):
            raise InputError(
                f"{self.adapter.folder.label} adapts the position table {self.entry.module}",
                cause="that module's input is not the positions that it looks up, so in training "
                "PEFT added different rows of the adapter than a merge would",
                fix="serve it with PEFT, or train again with the table in modules_to_save",
            )
        if "token_rows" in roles:
            term = self.with_token_rows(term)
        if "ia3" in roles:
            outputs, inputs = self._sides(term, self.is_conv1d)
            factors = self.tensor("ia3", (outputs, 1), (1, inputs))
            return Scaled(term, factors, by_row=self._ia3_scales_output() != self.is_conv1d)
        if "up" in roles:
            # With target_parameters, PEFT adds B @ A untransposed, even in a Conv1D.
            by_parameter = self.settings.targets_weight_of(self.entry.module)
            return self._low_rank(term, "up", "down", self.is_conv1d and not by_parameter)
        if "embedding_up" in roles:
            return self._low_rank(term, "embedding_up", "embedding_down", transposed=True)
        return term

    def bias(self, term: Term | None) -> Term | None:
        if "up_bias" in self.entry.keys:
            if term is None:
                raise InputError(
                    f"{self.adapter.folder.label} adds a bias (lora_bias) to {self.entry.module}",
                    cause="that layer has no bias in the base model, "
                    "so there is none to merge into",
                    fix="train without lora_bias, or only on layers that have a bias",
                )
            vector = self.tensor("up_bias", term.info.shape)
            return Added(term, vector, self.settings.scale(self.entry.spellings))
        if term and "ia3" in self.entry.keys and self._ia3_scales_output():
            return Scaled(term, self.tensor("ia3"), by_row=True)
        return term

    def with_token_rows(self, term: Term) -> Term:
        indices = self.settings.token_rows(self.entry.module)
        if indices is None and isinstance(by_name := self.settings.trainable_token_indices, dict):
            indices = next(iter(by_name.values()), None)  # a tied head uses the embedding's indices
        if not indices or max(indices) >= term.info.rows:
            raise InputError(
                f"{self.adapter.folder.label} trains token rows that the model does not have",
                found=f"trainable_token_indices {listing(indices or ['unset'], 8)}, "
                f"for {term.info.rows} rows",
                fix=_RESIZE_FIX,
            )
        values = self.tensor("token_rows", (len(indices), term.info.columns))
        return RowsReplaced(term, tuple(indices), values)

    def _low_rank(self, term: Term, up_role: str, down_role: str, transposed: bool) -> Term:
        outputs, inputs = self._sides(term, transposed)
        rank = self.tensor(down_role).info.rows
        pruned = self.settings.peft_type == "ADALORA"
        if not pruned and rank != (stated := self.settings.rank(self.entry.spellings)):
            raise InputError(
                f"the rank in {self.adapter.config_label} does not match the adapter's tensors",
                found=f"r is {stated}, but {self.entry.keys[down_role]} has rank {rank}",
                cause="the config and the weights come from different runs, "
                "so the scale is unknown",
                fix="restore the adapter_config.json that was saved with these weights",
            )
        down = self.tensor(down_role, (rank, inputs))
        up = self.tensor(up_role, (outputs, rank))
        if rank == 0:
            return term
        values = self.tensor("singular_values", (rank, 1)) if pruned else None
        scale = self.settings.scale(self.entry.spellings)
        term = LowRank(term, up, down, scale, transposed, values)
        if "magnitude" not in self.entry.keys:
            return term
        magnitude = self.tensor("magnitude", (outputs,), (1, outputs), (outputs, 1))
        return Scaled(Normalised(term, by_row=not transposed), magnitude, by_row=not transposed)

    def _ia3_scales_output(self) -> bool:
        return self.tensor("ia3").info.columns == 1

    @staticmethod
    def _sides(term: Term, transposed: bool) -> tuple[int, int]:
        rows, columns = term.info.shape
        return (columns, rows) if transposed else (rows, columns)


def misfit(adapter: Adapter, tensor: Stored, expected: tuple[int, ...]) -> InputError:
    """Return the error for an adapter tensor whose shape does not fit the base model."""
    return InputError(
        f"{adapter.folder.label} does not fit this base model",
        found=f"{tensor.name} is {list(tensor.info.shape)}, expected {list(expected)}",
        cause=trained_on(adapter) + shard_hint(tensor.info.shape, expected),
        fix=_RESIZE_FIX,
    )


def trained_on(adapter: Adapter) -> str:
    """Return the usual cause of a mismatch: the adapter belongs to another base model."""
    base = adapter.config.get("base_model_name_or_path")
    hint = f"; its config names {base}" if base else ""
    return f"the adapter was trained on another model{hint}"
