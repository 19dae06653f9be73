"""The reference's sizes and settings, and whether a subject can be that model at all."""

from itertools import cycle

from llmconv.errors import InputError
from llmconv.files.documents import Document, Json
from llmconv.hf.config import architecture_of, is_classifier
from llmconv.trtllm.classes import class_of, has_class_for
from llmconv.trtllm.config import CheckpointConfig
from llmconv.trtllm.quantization import GROUPWISE


class RotaryTable(Document):
    frequencies: list[float]  # each channel pair's angle per position
    magnitude: float  # the factor on the cosines and sines


class ModelFacts(Document):
    model_type: str
    dtype: str  # in which the model is stored
    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    positions: int
    parameters: int
    windows: list[int | None]  # by layer
    rotary_style: str | None = None  # in TensorRT-LLM's terms
    rotary_base: float | None = None
    rotary_scaling: str | None = None
    longrope_length: int | None = None
    norm_epsilon: float | None = None
    biases: tuple[str, ...] = ()  # QKV and MLP, where the model has them

    # The distinct tables that the layers use: for a short sequence, and for the longest one.
    rotary_tables: list[tuple[RotaryTable, RotaryTable]] | None = None
    rotary_table_of_layer: list[int] = []  # noqa: RUF012
    norm_epsilons: list[float] | None = None
    head_norm_epsilon: float | None = None  # of the norms on query and key heads
    adopts_tanh_gelu: bool = False
    fold: str | None = None  # see reference/known_differences.py
    norms_add_one: bool = False  # Gemma's norms multiply by 1 + w, and a checkpoint stores that sum
    caps: dict[str, float] = {}  # noqa: RUF012  (as in Graph.caps)
    experts_per_token: int = 0  # of a mixture that TensorRT-LLM has a class for
    architectures: list[str] = []  # noqa: RUF012  (its class, and the names in its config)
    unmasked_window: int | None = None  # a sliding_window that no mask applies, but a KV cache may

    @property
    def folds(self) -> bool:
        return self.fold is not None or self.norms_add_one

    @property
    def rotary_tables_by_layer(self) -> list[tuple[RotaryTable, RotaryTable]] | None:
        """Empty without rotary embeddings, and None where they could not be read."""
        tables = self.rotary_tables
        return None if tables is None else [tables[n] for n in self.rotary_table_of_layer]

    @property
    def thresholds(self) -> dict[str, int]:
        """Lengths past which the model behaves differently."""
        window = min((size for size in self.windows if size), default=None)
        lengths = {"attention window": window, "original longrope length": self.longrope_length}
        return {name: size for name, size in lengths.items() if size and size < self.positions}

    def wrong_windows(self, windows: list[int] | None, longest: int) -> int:
        """Count the layers that `windows` gets wrong, for sequences of up to `longest` tokens."""
        pairs = zip(self.windows, cycle(windows or [longest]))
        return sum(min(size or longest, longest) != min(given, longest) for size, given in pairs)


def check_config_fits(facts: ModelFacts, config: CheckpointConfig, subject: str) -> None:
    model_class = class_of(config) if has_class_for(facts.model_type) else None
    same = model_class is None or facts.model_type in model_class.computes
    # For AWQ, NVIDIA's exporter pads the vocabulary with zeros to a multiple of 64 on each rank.
    units = (64, 64 * config.mapping.tp_size) if config.quantization.quant_algo == GROUPWISE else ()
    is_padded = config.vocab_size in (facts.vocab_size + -facts.vocab_size % unit for unit in units)
    sizes = (
        facts.vocab_size if is_padded else config.vocab_size,
        config.hidden_size,
        config.num_hidden_layers,
        config.num_attention_heads,
    )
    _check(facts, facts.model_type if same else config.architecture, sizes, subject)


def check_model_fits(facts: ModelFacts, other: ModelFacts, subject: str) -> None:
    _check(
        facts,
        other.model_type,
        (other.vocab_size, other.hidden_size, other.layers, other.heads),
        subject,
    )


def _check(facts: ModelFacts, architecture: str, sizes: tuple[int, ...], subject: str) -> None:
    names = ("architecture", "vocabulary", "hidden size", "layer count", "head count")
    expected = (facts.model_type, facts.vocab_size, facts.hidden_size, facts.layers, facts.heads)
    for name, ours, theirs in zip(names, expected, (architecture, *sizes), strict=True):
        if ours != theirs:
            raise InputError(
                f"{subject} cannot be the reference's model: its {name} differs",
                found=f"{theirs}, where the reference has {ours}",
                fix="validate against the model and adapter that the subject was made from, or "
                "their golden file",
            )


def refuse_classifier(config: Json) -> None:
    if is_classifier(config):
        raise InputError(
            f"this is a classifier or reward model ({architecture_of(config)}), "
            "which llmconv cannot validate",
            cause="validation compares next-token probabilities, which this model does not produce",
            fix="compare the merged folder's scores with PEFT's on inputs of your own",
        )
