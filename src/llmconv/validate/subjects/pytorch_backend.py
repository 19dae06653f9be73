"""A merged folder as the subject, run by TensorRT-LLM's PyTorch backend."""

import sys
from collections.abc import Container

from llmconv import runtimes
from llmconv.errors import InputError, MachineError
from llmconv.files.folders import Folder
from llmconv.trtllm.classes import has_class_for
from llmconv.trtllm.log import output_of
from llmconv.trtllm.machine import (
    TARGET_VERSION,
    package_version,
    parse_version,
    require_gpus,
    require_trtllm,
    warn_of_gpu_order,
)
from llmconv.validate.golden.facts import ModelFacts
from llmconv.validate.golden.file import Golden
from llmconv.validate.golden.prompts import LengthLimits
from llmconv.validate.golden.trace import SubjectOutput
from llmconv.validate.judge.contents import StoredFindings
from llmconv.validate.judge.findings import Findings
from llmconv.validate.judge.settings import Settings
from llmconv.validate.subjects.base import Comparison
from llmconv.validate.subjects.launch import USUAL_CACHE_SHARE, Launch, run_in_child
from llmconv.validate.subjects.merged import MergedSubject
from llmconv.validate.subjects.opaque import Opaque
from llmconv.validate.subjects.served_folder import ServedFolder

_RUNTIME = "trtllm"
_LIST_CLASSES = (
    "from tensorrt_llm._torch.models.modeling_utils import MODEL_CLASS_MAPPING as classes; "
    "print(*classes)"
)


class PyTorchBackendSubject(Opaque):
    kind = MergedSubject.kind
    make_again = MergedSubject.make_again

    def __init__(self, folder: Folder, timeout: float, tp_size: int) -> None:
        self._files = files = MergedSubject(folder)
        self._timeout, self._tp_size, self.scheme = timeout, tp_size, files.scheme
        self._served = served = ServedFolder.of(folder)
        self._length_limit = runtimes.trtllm_length_limit(served.config)
        # The backend builds the model in the dtype that the folder's config names.
        stated = served.config.get("dtype") or served.config.get("torch_dtype") or files.dtype
        if "float32" in (stated, files.dtype):
            raise InputError(
                f"{folder.label} is in float32, which TensorRT-LLM's PyTorch backend cannot run",
                cause="the backend keeps the folder's dtype, and its kernels take only 16-bit "
                "floats",
                fix="merge with --dtype bfloat16 or float16, or save the model in one of those",
            )
        classes = _known_classes(runtimes.architecture(served.config))
        if reason := served.obstacle(_RUNTIME, tp_size, classes):
            raise InputError(
                f"--runtime trtllm cannot check {folder.label}",
                cause=reason,
                fix=self._other_ways(),
            )
        dtype = "bfloat16" if stated == "bfloat16" else "float16"
        super().__init__(folder, files.manifest, dtype, None, twin=files if files.scheme else None)

    def _other_ways(self) -> str:
        ways = []
        if vllm := self._served.command(["vllm"]):
            ways.append(f"validate without --runtime, and serve it with `{vllm}`")
        if has_class_for(self._files.model_type):
            ways.append(
                "convert the float model with `llmconv convert`, "
                f"and build an engine with TensorRT-LLM {TARGET_VERSION}"
            )
        return "\nor ".join(ways) or "validate without --runtime"

    def check_fits(self, facts: ModelFacts) -> None:
        self._files.check_fits(facts)

    def measure_precision(self, facts: ModelFacts, has_adapter: bool) -> str:
        return self._files.measure_precision(facts, has_adapter)

    def settings(self) -> Settings:
        return self._files.settings()

    def limits(self, facts: ModelFacts) -> LengthLimits:
        if self._length_limit is None:
            return super().limits(facts)
        total = min(self._length_limit.tokens, facts.positions)
        return LengthLimits(total - 1, total)

    def check_weights(
        self, comparison: Comparison, precision: str, findings: Findings
    ) -> StoredFindings:
        if self.scheme:
            return super().check_weights(comparison, precision, findings)
        return self._files.check_weights(comparison, precision, findings)

    def next_command(self, golden: Golden) -> str:
        return runtimes.command_for(_RUNTIME, self.folder.label, self._served.config, self._tp_size)

    def check_machine(self) -> None:
        require_trtllm("--runtime trtllm")
        gpus = require_gpus(self._tp_size, "--runtime trtllm")[: self._tp_size]
        headers = self._served.config, self._served.side_header
        for gpu in gpus:
            if not runtimes.runs_on(_RUNTIME, *headers, gpu.sm):
                raise MachineError(
                    f"TensorRT-LLM's PyTorch backend cannot run {self.folder.label} "
                    f"on the {gpu.name}",
                    found=f"compute capability {gpu.compute_capability}",
                    cause=f"those kernels exist for {runtimes.gpus_for(_RUNTIME, *headers)}",
                    fix="use such a GPU, or merge again with another scheme",
                )
        warn_of_gpu_order()
        self._launch = Launch(gpus, self._timeout, [])  # no mpirun: the backend starts workers

    def run(self, golden: Golden) -> SubjectOutput:
        limit = self._length_limit
        job = {"backend": "pytorch", "logits": True, "needs_context": True}
        job |= {"tp_size": self._tp_size, "dtype": self.dtype, "cache_share": USUAL_CACHE_SHARE}
        job["max_seq_len"] = limit and limit.tokens
        notes = ["The model ran in TensorRT-LLM's PyTorch backend; no engine was involved."]
        if limit:
            notes.append(
                f"That backend computes this model only up to {limit.tokens} tokens, because "
                f"{limit.cause}. Keep --max_seq_len {limit.tokens} in the serve command. "
                "For longer contexts, build an engine."
            )
        return run_in_child(self, golden, job, self._launch, notes)


def _known_classes(wanted: str) -> Container[str]:
    """Return the backend's model classes. Ask the installed release wherever it may differ.

    Asking imports all of TensorRT-LLM, so our list answers for a class that it has had since.
    """
    installed, listed = package_version("tensorrt_llm"), runtimes.TRTLLM_ARCHITECTURES
    if installed is None:
        return listed
    if wanted in listed and parse_version(installed) >= parse_version(runtimes.TRTLLM_RELEASE):
        return listed
    by_hand = f"python -c '{_LIST_CLASSES}'"
    return output_of("TensorRT-LLM", [sys.executable, "-c", _LIST_CLASSES], by_hand).split()
