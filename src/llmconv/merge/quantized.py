"""Plan the tensors of a quantized folder, and pack each layer's results into them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from llmconv.errors import InputError
from llmconv.hf.model import Model
from llmconv.kernels import SplitMatrix, misfit
from llmconv.merge.folder import MergedFolder
from llmconv.merge.formats import modelopt
from llmconv.quantize.types import LinearGroup, QuantizedLayer
from llmconv.schemes import Scheme
from llmconv.weights.dtypes import Array
from llmconv.weights.plan import ComputedTensor, OutputFile
from llmconv.weights.source import TensorInfo, TensorSource


@dataclass(frozen=True)
class QuantizedModules:
    """The modules of a folder that are quantized, and the linear ones that stay in floats."""

    scheme: Scheme
    layers: Sequence[Sequence[LinearGroup]]
    ignored: Sequence[str]

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        return {n: s for groups in self.layers for g in groups for n, s in g.shapes.items()}

    def check(self, model: Model, dtype: str) -> None:
        """Refuse a model that no runtime is known to load in this scheme."""
        scheme, name = self.scheme, model.architecture
        if dtype == "float32":
            raise InputError(
                f"{scheme} cannot be combined with float32",
                cause="TensorRT-LLM's quantized kernels compute in 16 bits",
                fix="pass --dtype bfloat16 or --dtype float16",
            )
        if any("expert" in tensor or "_moe." in tensor for tensor in model.weights.tensors):
            raise InputError(
                f"llmconv does not quantize a mixture of experts ({name})",
                fix="merge it in 16 bits, and run NVIDIA's quantization on the merged folder",
            )
        # The families that TensorRT-LLM's PyTorch backend has all name their modules as Llama does.
        has_llama_names = any(module.endswith(".self_attn.o_proj") for module in self.shapes)
        if not has_llama_names or model.config.get("vision_config"):
            raise InputError(
                f"TensorRT-LLM 1.3 is not known to load {name} with {scheme.description}",
                fix="write a checkpoint for an engine, "
                f"with `llmconv convert --quantize {scheme.name}`",
            )
        if found := misfit(scheme, (SplitMatrix(*item) for item in self.shapes.items())):
            raise InputError(
                f"this model's shapes do not suit {scheme}",
                found=found,
                cause="TensorRT-LLM's kernels take no other sizes",
                fix="merge it in 16 bits",
            )
        if scheme.kv_cache and not self._cache_scales(self.layers[0]):
            raise InputError(
                "Model Optimizer's format has no known place for KV cache scales in a model with "
                "a fused QKV matrix",
                fix="leave out --kv-cache-dtype",
            )

    def planned_in(self, folder: MergedFolder) -> MergedFolder:
        """Return the folder's plan, with quantized tensors in place of these modules' weights."""
        packing, computed = modelopt.PACKINGS[self.scheme.name], dict[str, TensorInfo]()
        for groups in self.layers:
            for module, shape in (item for group in groups for item in group.shapes.items()):
                for kind, info in packing.tensors(self.scheme, *shape).items():
                    computed[f"{module}.{kind}"] = info
            computed |= dict.fromkeys(self._cache_scales(groups), modelopt.ONE_SCALE)
        config, files = modelopt.headers(self.scheme, self.ignored)
        return replace(
            folder,
            tensors=folder.tensors | computed,
            computed=frozenset(computed),
            sketched={f"{name}.weight": shape[0] for name, shape in self.shapes.items()},
            base_config=folder.base_config | {"quantization_config": config},
            companions=folder.companions | files,
        )

    def packed(
        self, layers: Iterable[QuantizedLayer], files: Sequence[OutputFile]
    ) -> Iterator[ComputedTensor]:
        """Yield each tensor that `planned_in` adds. The last of the `files` takes the sketches."""
        packing = modelopt.PACKINGS[self.scheme.name]
        homes = {name: number for number, file in enumerate(files[:-1]) for name in file.tensors}
        for groups, layer in zip(self.layers, layers, strict=True):
            tensors = dict.fromkeys(self._cache_scales(groups), layer.kv_cache_scale)
            for module, matrix in layer.matrices.items():
                tensors |= {f"{module}.{kind}": v for kind, v in packing.pack(matrix).items()}
                assert matrix.sketches is not None
                yield ComputedTensor(len(files) - 1, f"{module}.weight", matrix.sketches)
            for name, values in tensors.items():
                assert values is not None
                yield ComputedTensor(homes[name], name, values)

    def _cache_scales(self, groups: Sequence[LinearGroup]) -> list[str]:
        modules = [module for group in groups for module in group.shapes if self.scheme.kv_cache]
        scales = ((m, modelopt.KV_CACHE_SCALES.get(m.rpartition(".")[2])) for m in modules)
        return [f"{module}.{scale}" for module, scale in scales if scale]


def folder_reader(weights: TensorSource) -> Callable[[int, str], Array]:
    """Return a reader of whole matrices in float32, by their module's name."""
    import numpy as np

    def read(layer: int, module: str) -> Array:
        info = weights.tensors[name := f"{module}.weight"]
        matrix = np.empty(info.shape, np.float32)
        for rows in info.blocks():  # the block size can affect a merge's last bits
            matrix[rows.start : rows.stop] = weights.read_float32(name, rows)
        return matrix

    return read
