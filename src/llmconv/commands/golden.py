"""llmconv golden."""

from llmconv.commands.fine_tune import FineTune
from llmconv.commands.job import Job
from llmconv.commands.reference import LiveReference
from llmconv.errors import InputError
from llmconv.hf.live.loading import quietly
from llmconv.hf.prompt_file import read_prompts
from llmconv.options import GoldenOptions, ValidateOptions
from llmconv.results import GoldenResult
from llmconv.store.output import check_file_destination, write_whole_file
from llmconv.validate.golden.file import is_golden
from llmconv.validate.golden.prompts import LengthLimits

_DTYPES = ("float16", "bfloat16")


class GoldenJob(Job[GoldenResult]):
    def __init__(self, options: GoldenOptions) -> None:
        self.options, output = options, options.output
        check_file_destination(output, [options.prompts] if options.prompts else [])
        if output.exists() and output.stat().st_size:
            if not is_golden(output):
                raise InputError(
                    f"{output} exists and is not a golden file, so it is never replaced",
                    fix="choose another --output, or remove it yourself",
                )
            if not options.force:
                raise InputError(f"{output} already exists", fix="pass --force to replace it")
        self._entries = read_prompts(options.prompts) if options.prompts else None
        self._fine_tune = FineTune(options)

    def run(self) -> GoldenResult:
        output = self.options.output
        with quietly():
            live = LiveReference(self._fine_tune, self._entries, self.options.device)
            golden = live.record(
                LengthLimits(live.facts.positions, live.facts.positions), _DTYPES, _DTYPES
            )
        data = golden.to_bytes()
        write_whole_file(output, data)
        return GoldenResult(
            output=output,
            prompts=len(golden.rows.prompts),
            positions=len(golden.rows),
            noise=golden.noise(),
            total_bytes=len(data),
            next_command=ValidateOptions.command_line(golden=output, checkpoint_dir="trt_ckpt"),
        )
