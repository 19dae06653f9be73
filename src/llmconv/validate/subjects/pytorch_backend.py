"""A merged folder as the subject, run by TensorRT-LLM's PyTorch backend."""

from llmconv.errors import InputError
from llmconv.files.folders import Folder
from llmconv.trtllm.machine import require_gpus, require_trtllm, warn_of_gpu_order
from llmconv.validate.golden.file import Golden
from llmconv.validate.subjects.base import SubjectOutput
from llmconv.validate.subjects.launch import Launch, run_in_child
from llmconv.validate.subjects.merged import MergedSubject

_NOT_IN_PYTORCH_BACKEND = ("falcon", "gptj", "gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "opt")


class PyTorchBackendSubject(MergedSubject):
    on_gpu = True

    def __init__(self, folder: Folder, timeout: float, tp_size: int) -> None:
        super().__init__(folder)
        self._timeout, self._tp_size = timeout, tp_size
        if self._model.facts.model_type in _NOT_IN_PYTORCH_BACKEND:
            raise InputError(
                f"TensorRT-LLM's PyTorch backend has no {self._model.facts.model_type} model",
                fix="convert it and build an engine, with TensorRT-LLM 1.2.1",
            )
        # The backend builds the model in the dtype that the folder's config names.
        config = folder.json("config.json")
        stated = config.get("dtype") or config.get("torch_dtype") or self.dtype
        if "float32" in (stated, self.dtype):
            raise InputError(
                f"{folder.label} is in float32, which TensorRT-LLM's PyTorch backend cannot run",
                cause="it keeps the folder's own dtype, and its kernels take only 16 bits",
                fix="merge with --dtype bfloat16 or float16, or save the model in one of those",
            )
        self.dtype = "bfloat16" if stated == "bfloat16" else "float16"

    def check_machine(self) -> None:
        require_trtllm("--runtime trtllm")
        gpus = require_gpus(self._tp_size, "--runtime trtllm")[: self._tp_size]
        warn_of_gpu_order()
        self._launch = Launch(gpus, self._timeout, [])  # it starts its own workers

    def run(self, golden: Golden, precision: str) -> SubjectOutput:
        # The backend reads windows from the folder's config, as it will when it serves.
        job = {"backend": "pytorch", "logits": True, "needs_context": True}
        job |= {"tp_size": self._tp_size, "dtype": self.dtype}
        notes = ["It ran in TensorRT-LLM's PyTorch backend; no engine was involved."]
        return run_in_child(self, golden, job, self._launch, notes)
