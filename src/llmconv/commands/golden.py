"""llmconv golden."""

from llmconv.commands import Job
from llmconv.errors import InputError
from llmconv.inputs.reference import LiveReference
from llmconv.options import GoldenOptions, ValidateOptions
from llmconv.results import GoldenResult
from llmconv.store.output import check_file_destination, claimed_file
from llmconv.validate.golden.file import Coverage
from llmconv.validate.golden.loading import is_golden
from llmconv.validate.golden.prompts import LengthLimits


class GoldenJob(Job[GoldenResult]):
    def __init__(self, options: GoldenOptions) -> None:
        self.options = options
        self._check_output()
        self._reference = LiveReference(options)

    def _check_output(self) -> None:
        output = self.options.output
        check_file_destination(output, "a golden file", is_golden)
        if is_golden(output) and not self.options.force:
            raise InputError(f"{output} already exists", fix="pass --force to replace it")

    def run(self) -> GoldenResult:
        output = self.options.output
        with claimed_file(output) as write:
            self._check_output()  # another run may have finished in the meantime
            golden = self._reference.golden(
                lambda facts: (LengthLimits(facts.positions, facts.positions), Coverage())
            )
            data = golden.to_bytes()
            self._check_output()
            write(data)
        return GoldenResult(
            output=output,
            prompts=len(golden.rows.prompts),
            positions=len(golden.rows),
            noise=golden.noise(),
            total_bytes=len(data),
            next_command=ValidateOptions.command_line(golden=output, checkpoint_dir="trt_ckpt"),
        )
