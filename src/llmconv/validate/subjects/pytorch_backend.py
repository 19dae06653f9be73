"""A merged folder as the subject, run by TensorRT-LLM's PyTorch backend."""

from llmconv.errors import InputError
from llmconv.files.folders import Folder
from llmconv.text import command
from llmconv.trtllm.machine import require_gpus, require_trtllm, warn_of_gpu_order
from llmconv.validate.golden.facts import ModelFacts
from llmconv.validate.golden.file import Golden
from llmconv.validate.golden.trace import SubjectOutput
from llmconv.validate.judge.contents import StoredFindings
from llmconv.validate.judge.findings import Findings
from llmconv.validate.judge.settings import Settings
from llmconv.validate.subjects.base import Comparison
from llmconv.validate.subjects.launch import Launch, run_in_child
from llmconv.validate.subjects.merged import MergedSubject
from llmconv.validate.subjects.opaque import Opaque

_NOT_IN_PYTORCH_BACKEND = ("falcon", "gptj", "gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "opt")


class PyTorchBackendSubject(Opaque):
    kind = MergedSubject.kind
    make_again = MergedSubject.make_again

    def __init__(self, folder: Folder, timeout: float, tp_size: int) -> None:
        self._files = files = MergedSubject(folder)
        self._timeout, self._tp_size, self.scheme = timeout, tp_size, files.scheme
        if files.model_type in _NOT_IN_PYTORCH_BACKEND:
            raise InputError(
                f"TensorRT-LLM's PyTorch backend has no {files.model_type} model",
                fix="convert the model and build an engine, with TensorRT-LLM 1.2.1",
            )
        # The backend builds the model in the dtype that the folder's config names.
        config = folder.json("config.json")
        stated = config.get("dtype") or config.get("torch_dtype") or files.dtype
        if "float32" in (stated, files.dtype):
            raise InputError(
                f"{folder.label} is in float32, which TensorRT-LLM's PyTorch backend cannot run",
                cause="the backend keeps the folder's dtype, and its kernels take only 16-bit "
                "floats",
                fix="merge with --dtype bfloat16 or float16, or save the model in one of those",
            )
        dtype = "bfloat16" if stated == "bfloat16" else "float16"
        super().__init__(folder, files.manifest, dtype, None, twin=files if files.scheme else None)

    def check_fits(self, facts: ModelFacts) -> None:
        self._files.check_fits(facts)

    def measure_precision(self, facts: ModelFacts, has_adapter: bool) -> str:
        return self._files.measure_precision(facts, has_adapter)

    def settings(self) -> Settings:
        return self._files.settings()

    def check_weights(
        self, comparison: Comparison, precision: str, findings: Findings
    ) -> StoredFindings:
        if self.scheme:
            return super().check_weights(comparison, precision, findings)
        return self._files.check_weights(comparison, precision, findings)

    def next_command(self, golden: Golden) -> str:
        return command("trtllm-serve", self.folder.label)

    def check_machine(self) -> None:
        require_trtllm("--runtime trtllm")
        gpus = require_gpus(self._tp_size, "--runtime trtllm")[: self._tp_size]
        warn_of_gpu_order()
        self._launch = Launch(gpus, self._timeout, [])  # no mpirun: the backend starts workers

    def run(self, golden: Golden) -> SubjectOutput:
        # The backend reads windows from the folder's config, as it will when it serves.
        job = {"backend": "pytorch", "logits": True, "needs_context": True}
        job |= {"tp_size": self._tp_size, "dtype": self.dtype}
        notes = ["The model ran in TensorRT-LLM's PyTorch backend; no engine was involved."]
        return run_in_child(self, golden, job, self._launch, notes)
