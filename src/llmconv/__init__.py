"""Take a fine-tuned LLM to a TensorRT-LLM engine, and prove that it is still the same model.

The names in `__all__` are the public interface. Every submodule is private.
"""

from importlib import import_module as _import_module

TYPE_CHECKING = False  # importing typing would take longer than all of this file
if TYPE_CHECKING:
    from llmconv.api import (
        build,
        compare,
        convert,
        doctor,
        export_lora,
        export_triton,
        golden,
        inspect,
        merge,
        run,
        validate,
    )
    from llmconv.errors import InputError, LlmconvError, MachineError, RunError
    from llmconv.results import (
        BuildResult,
        CompareResult,
        ConvertResult,
        DoctorResult,
        ExportLoraResult,
        ExportTritonResult,
        GoldenResult,
        InspectResult,
        MergeResult,
        RunResult,
        ValidationResult,
    )
    from llmconv.version import __version__
else:
    # The first import of a subpackage binds its name in this module. These four share their names
    # with API functions, so import them now, or a later import would hide the function.
    for _stage in ("merge", "convert", "build", "validate"):
        _import_module(f"llmconv.{_stage}")
        del globals()[_stage]

    def __getattr__(name: str) -> object:
        """Import a public name on first use. Ctrl-C cannot be handled until this file has run."""
        if name in __all__:
            for module in ("version", "errors", "api", "results"):
                if name in (names := vars(_import_module(f"llmconv.{module}"))):
                    globals()[name] = names[name]
                    return names[name]
        raise AttributeError(f"module 'llmconv' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


del TYPE_CHECKING

__all__ = [
    "BuildResult",
    "CompareResult",
    "ConvertResult",
    "DoctorResult",
    "ExportLoraResult",
    "ExportTritonResult",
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
    "compare",
    "convert",
    "doctor",
    "export_lora",
    "export_triton",
    "golden",
    "inspect",
    "merge",
    "run",
    "validate",
]
