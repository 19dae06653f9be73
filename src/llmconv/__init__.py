"""Take a fine-tuned LLM to a TensorRT-LLM engine, and prove that it is still the same model.

The names in `__all__` are the public interface. Every submodule is private.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if not _TYPE_CHECKING:
    # Python binds a subpackage to its name here when it is first imported. These four share their
    # names with functions, so that must have happened before the functions take the names over.
    for _stage in ("merge", "convert", "build", "validate"):
        _import_module(f"llmconv.{_stage}")

from llmconv.api import build, convert, doctor, golden, inspect, merge, run, validate
from llmconv.errors import InputError, LlmconvError, MachineError, RunError
from llmconv.results import (
    BuildResult,
    ConvertResult,
    DoctorResult,
    GoldenResult,
    InspectResult,
    MergeResult,
    RunResult,
    ValidationResult,
)
from llmconv.version import __version__

__all__ = [
    "BuildResult",
    "ConvertResult",
    "DoctorResult",
    "GoldenResult",
    "InputError",
    "InspectResult",
    "LlmconvError",
    "MachineError",
    "MergeResult",
    "RunError",
    "RunResult",
    "ValidationResult",
    "__version__",
    "build",
    "convert",
    "doctor",
    "golden",
    "inspect",
    "merge",
    "run",
    "validate",
]
