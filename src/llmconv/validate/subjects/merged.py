"""A merged folder as the subject, run by transformers in float32."""

from collections.abc import Collection, Sequence
from functools import cache

import numpy as np
from torch import Tensor

from llmconv.events import task
from llmconv.files.folders import Folder
from llmconv.hf.config import architecture_of
from llmconv.hf.live.experts import matrices_in, transposed_stacks
from llmconv.hf.live.loading import quietly
from llmconv.hf.live.structure import live_namer, stored_shapes, transposed_weights
from llmconv.hf.stored import open_stored_model
from llmconv.options import ConvertOptions
from llmconv.store.manifest import read_manifest
from llmconv.trtllm.classes import has_class_for
from llmconv.validate.golden.facts import ModelFacts, check_model_fits, refuse_classifier
from llmconv.validate.golden.file import Golden
from llmconv.validate.golden.sketch import finite_bound
from llmconv.validate.golden.trace import SubjectOutput
from llmconv.validate.golden.weights import PROBE_COLUMNS
from llmconv.validate.judge.settings import Settings
from llmconv.validate.reference.configs import differing_settings
from llmconv.validate.reference.known_differences import exact_alibi
from llmconv.validate.reference.passes import decode, score
from llmconv.validate.reference.routing import Routing
from llmconv.validate.reference.variants import Reference
from llmconv.validate.stored.decoded import Decoded
from llmconv.validate.stored.huggingface import open_quantized, with_weights
from llmconv.validate.stored.places import coded_places
from llmconv.validate.stored.rows import Pairing, StoredMatrix, sketch_stored
from llmconv.validate.stored.simulation import rounding_activations
from llmconv.validate.subjects.readable import Readable
from llmconv.validate.subjects.served_folder import serve_command
from llmconv.weights.dtypes import FLOAT_NAMES, Array
from llmconv.weights.precision import effective_precision
from llmconv.weights.source import Part, Parts, TensorInfo, TensorSource, main_dtype
from llmconv.weights.torch_io import read_tensor

_HEAD_IS_DROPPED = (
    "tie_word_embeddings is true, so loaders may drop the separate output head; set it to false"
)


class MergedSubject(Readable):
    kind = "merged"
    make_again = "merge the model again with `llmconv merge --force`"

    def __init__(self, folder: Folder, device: str = "cpu") -> None:
        self._contradictions: list[str] = []
        if quantized := open_quantized(folder):
            stored, weights = quantized
            stored, self._floats = with_weights(stored, weights), weights.floats
            self.decoded, self.scheme = [weights], weights.scheme
            self._contradictions = weights.contradictions
        else:
            stored = open_stored_model(folder)
            stored.fetch()
            self._floats = stored.files
        refuse_classifier(stored.config)
        with quietly():
            # The config is not translated, so that it is read as the user's transformers reads it.
            self._model = model = Reference(stored, stored.config, [], device)
            self._live_name = live_namer(model.skeleton)
        dtype = FLOAT_NAMES[main_dtype(self._floats.tensors)] if quantized else model.facts.dtype
        super().__init__(folder, read_manifest(folder), dtype, lora=None)
        self.model_type = model.facts.model_type
        self._transposed = transposed_weights(model.skeleton)

    def check_fits(self, facts: ModelFacts) -> None:
        check_model_fits(facts, self._model.facts, self.folder.label)

    def next_command(self, golden: Golden) -> str | None:
        if self.scheme or not has_class_for(self.model_type):
            return serve_command(self.folder)
        return ConvertOptions.command_line(model_dir=self.folder.label)

    def measure_precision(self, facts: ModelFacts, has_adapter: bool) -> str:
        return effective_precision([self._floats])

    def settings(self) -> Settings:
        own, model = self._model.facts, self._model
        dropped = [_HEAD_IS_DROPPED] if model.stored.is_tied_only_in_config else []
        return Settings(
            contradictions=(*dropped, *self._contradictions),
            architecture=architecture_of(model.config) or None,
            caps={name: own.caps.get(name) for name in ("attention", "logits", "qkv")},
            unmasked_window=own.unmasked_window,
            positions=own.positions,
            windows=[size or own.positions for size in own.windows] if any(own.windows) else None,
            rotary_tables=own.rotary_tables_by_layer,
            rotary_names=(own.rotary_style, own.rotary_base, own.rotary_scaling),
            longrope_length=own.longrope_length,
            norm_epsilons=own.norm_epsilons or [],
            head_norm_epsilon=own.head_norm_epsilon,
        )

    def other_settings(self, golden: Golden) -> tuple[tuple[str, object, object], ...]:
        files = golden.description.files
        if files is None or has_class_for(self.model_type):  # `settings` covers those families
            return ()
        with quietly():
            return differing_settings(self._model.config, files.config, self.folder.label)

    def paired_rows(self, golden: Golden) -> list[Pairing]:
        references = {
            name: tensor
            for tensor in golden.weights
            if tensor.entry.origin != "folded"
            for name in matrices_in(self._live_name(tensor.entry.name), ())
        }
        matrices, pairings = self._matrices(references), []
        heads, loaded = golden.facts.heads, self._model.stored.loaded
        sketched = cache(lambda key: sketch_stored([loaded.source], key, (), heads))
        with task("merged folder: reading every weight", len(matrices)) as advance:
            for name, part in matrices.items():
                # Scales and recorded sketches follow the stored rows, so codes are paired by those.
                places = coded_places(loaded, part)
                parts = [(sketched(each.stored), each.rows, each.loaded_rows) for each in places]
                if not parts:
                    stored = self._sketched(name, part, heads)
                    parts = [(stored, rows := np.arange(len(stored.norms)), rows)]
                reference = references.get(name)
                shape = sum(len(rows) for _, rows, _ in parts), parts[0][0].width
                fits = reference and (reference.entry.rows, reference.entry.width) == shape
                for stored, own, theirs in parts:
                    pairings.append(Pairing(stored, own, reference if fits else None, theirs))
                advance(1)
        return pairings

    def _matrices(self, recorded: Collection[str]) -> dict[str, Part]:
        """Return the model's tensors, with each stack split as it is in the golden file.

        An earlier llmconv split fewer stacks, and left out scalars and integers.
        """
        skeleton, matrices = self._model.skeleton, dict[str, Part]()
        transposed, loaded = transposed_stacks(skeleton), self._model.stored.loaded
        for name, shape in stored_shapes(skeleton).items():
            info = loaded.tensors[name]
            whole = dict.fromkeys(matrices_in(name, ()), Part(name, range(info.rows), shape))
            split = matrices_in(name, shape, transposed=name in transposed)
            forms = (split, matrices_in(name, shape), whole)
            is_needed = bool(shape) and info.elements > 0 and info.dtype in FLOAT_NAMES
            in_golden = (form for form in forms if all(matrix in recorded for matrix in form))
            matrices |= next(in_golden, split if is_needed else {})
        return matrices

    def _sketched(self, name: str, part: Part, heads: int) -> StoredMatrix:
        """Sketch a matrix, under the name that it has in the folder if it is stored by itself."""
        loaded = self._model.stored.loaded
        key, transposed = loaded.stored_name(part), part.tensor in self._transposed
        source = loaded.source if key else Parts(loaded, {name: part})
        if not part.shape:
            source = _Scalar(source, key or name)
        return sketch_stored([source], key or name, (), heads, transposed)

    def probed_rows(self, golden: Golden) -> list[Array]:
        found, matrices = [], Parts(self._model.stored.loaded, self._matrices(()))
        for probe in golden.probes:
            name = self._live_name(probe.tensor)
            read, (stored,) = matrices.read_float32, matrices_in(name, ())
            if name in self._transposed:
                found.append(read(stored, range(min(probe.width, PROBE_COLUMNS))).T[probe.rows])
            else:
                rows = [read(stored, range(row, row + 1)) for row in probe.rows]
                found.append(np.concatenate(rows)[:, :PROBE_COLUMNS])
        return found

    def run(self, golden: Golden, precision: str) -> SubjectOutput:
        return self._run(self._model, golden, precision, "merged folder")

    def run_with(
        self, golden: Golden, precision: str, ranks: Sequence[TensorSource], label: str
    ) -> SubjectOutput:
        own, label = self._model, f"merged folder: {label}"
        with quietly():
            other = Reference(with_weights(own.base, ranks[0]), own.config, [], own.device)
        return self._run(other, golden, precision, label, ranks[0])

    def _run(
        self,
        source: Reference,
        golden: Golden,
        precision: str,
        label: str,
        weights: TensorSource | None = None,
    ) -> SubjectOutput:
        prompts, recorder = golden.rows.prompts, golden.recorder()
        ids, switch = [prompt.ids for prompt in prompts], golden.facts.longrope_length

        def follow(index: int, step: int, logits: Tensor) -> int:
            if step:
                recorder.add_logits(index, len(ids[index]) - 1 + step, logits[None].numpy())
            return prompts[index].continuation[step]

        if not golden.gaps.has_known_differences:
            plain = {"fold": None, "norms_add_one": False, "adopts_tanh_gelu": False}
            source.facts = source.facts.model_copy(update=plain)
        routing = Routing(golden.routing) if golden.routing else None
        with quietly(), exact_alibi(source.config):
            # The reference's rounded run folds as a checkpoint does, so this run must fold alike.
            model = source.rounded_to(precision if source.facts.folds else "float32")
            if isinstance(weights, Decoded):  # one pass scores the continuations too
                with rounding_activations(model, weights):
                    score(model, recorder, switch, label)
            else:
                score(model, recorder, switch, f"{label}: prompts", routing)
            if not (isinstance(weights, Decoded) or golden.description.cache_drifts):
                steps = [len(prompt.continuation) for prompt in prompts]
                decode(model, ids, steps, follow, switch, f"{label}: decoding", routing)
        place = "the CPU" if self._model.device == "cpu" else "the GPU"
        return SubjectOutput(recorder.trace(), place, list(map(len, ids)))


class _Scalar(TensorSource):
    """One scalar of another source, as it is sketched."""

    def __init__(self, source: TensorSource, name: str) -> None:
        self._source, self.tensors = source, {name: TensorInfo("F32", ())}

    def read(self, name: str, rows: range) -> Array:
        return finite_bound(read_tensor(self._source, name, rows).float()).numpy()
