"""Read what decides whether a server loads a Hugging Face folder, and ask `runtimes` about it."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from llmconv import runtimes
from llmconv.events import warn
from llmconv.files.documents import Json
from llmconv.files.folders import Folder
from llmconv.hf.stored import weights_entry
from llmconv.store.manifest import read_manifest
from llmconv.weights.files import WeightFiles

_SIDE_HEADER = "hf_quant_config.json"


@dataclass(frozen=True)
class ServedFolder:
    label: str
    config: Json
    side_header: Json | None
    has_experts: bool = False  # these two matter only for a quantized folder
    largest_cache_scale: float = 1

    @classmethod
    def of(cls, folder: Folder) -> "ServedFolder":
        config = folder.json("config.json")
        side_header = folder.json(_SIDE_HEADER) if _SIDE_HEADER in folder.names else None
        if side_header is None and not config.get("quantization_config"):
            return cls(folder.label, config, None)
        files = WeightFiles(folder, weights_entry(folder, config))
        files.fetch()
        scales = [name for name in files.tensors if name.endswith((".k_scale", ".v_scale"))]
        largest = max((float(files.read_float32(name).max()) for name in scales), default=1)
        has_experts = any(".experts." in name for name in files.tensors)
        return cls(folder.label, config, side_header, has_experts, largest)

    def obstacle(
        self,
        runtime: str,
        tp_size: int = 1,
        architectures: Container[str] = runtimes.TRTLLM_ARCHITECTURES,
    ) -> str | None:
        return runtimes.obstacle(
            runtime,
            self.config,
            self.side_header,
            self.has_experts,
            tp_size=tp_size,
            largest_cache_scale=self.largest_cache_scale,
            architectures=architectures,
        )

    def command(self, preferred: Sequence[str] = runtimes.RUNTIMES) -> str | None:
        return runtimes.serve_command(
            self.label,
            self.config,
            self.side_header,
            self.has_experts,
            runtimes=preferred,
            largest_cache_scale=self.largest_cache_scale,
        )


def serve_command(folder: Folder) -> str | None:
    """Return the command that serves a verified folder. If there is none, warn and say why.

    A folder that was merged for one runtime gets that runtime's command.
    """
    served, manifest = ServedFolder.of(folder), read_manifest(folder)
    merged_for = manifest and manifest.options.get("runtime")
    line = served.command(sorted(runtimes.RUNTIMES, key=lambda runtime: runtime != merged_for))
    if line is None:
        reasons = "; ".join(str(served.obstacle(runtime)) for runtime in runtimes.RUNTIMES)
        warn(f"llmconv knows no server for {folder.label}: {reasons}")
    return line
