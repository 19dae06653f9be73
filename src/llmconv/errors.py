"""The errors that llmconv raises. Each carries its exit code and suggests a fix."""

import errno


class LlmconvError(Exception):
    """What went wrong, the evidence, why it happened, and the fix."""

    exit_code = 4

    def __init__(self, message: str, *, found: str = "", cause: str = "", fix: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.found = found
        self.cause = cause
        self.fix = fix

    def __str__(self) -> str:
        details = {"found": self.found, "cause": self.cause, "fix": self.fix}
        lines = [self.message]
        for label, text in details.items():
            if text:
                lines.append(f"  {label:<7}" + text.replace("\n", "\n" + " " * 9))
        return "\n".join(lines)


class InputError(LlmconvError):
    """Bad or unsupported input, or wrong usage. Nothing was written."""

    exit_code = 2


class MachineError(LlmconvError):
    """This machine lacks something: TensorRT-LLM, a suitable GPU, disk space."""

    exit_code = 3


class RunError(LlmconvError):
    """An outside tool, a download or the disk failed midway."""

    exit_code = 4


def too_many_files(error: OSError) -> MachineError:
    return MachineError(
        "this process may not open enough files",
        found=str(error),
        cause="every shard and every rank's file is open at once",
        fix="raise the limit, with `ulimit -n 4096`",
    )


def as_llmconv_error(error: Exception) -> LlmconvError:
    """Return any exception as an LlmconvError, blaming the input, the machine or a bug."""
    if isinstance(error, LlmconvError):
        return error
    found = f"{type(error).__name__}: {error}"[:500]
    if isinstance(error, OSError) and error.errno == errno.EMFILE:
        return too_many_files(error)
    if isinstance(error, OSError) and error.errno == errno.ENAMETOOLONG:
        return InputError("a file's name is too long", found=found, fix="choose a shorter one")
    if isinstance(error, OSError | MemoryError | ImportError):
        fix = "check this machine with `llmconv doctor`; --debug shows where it happened"
        return RunError("llmconv could not finish", found=found, fix=fix)
    fix = "run it again with --debug, and report the traceback"
    return RunError("llmconv failed; this is a bug in llmconv", found=found, fix=fix)
