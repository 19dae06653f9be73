"""llmconv validate --url. With a golden file it needs neither torch nor transformers."""

from contextlib import closing
from dataclasses import replace

from llmconv.errors import InputError
from llmconv.events import warnings_so_far
from llmconv.inputs.reference import LiveReference
from llmconv.options import ValidateOptions
from llmconv.results import ValidationResult
from llmconv.store.manifest import timestamp
from llmconv.validate.golden.facts import ModelFacts
from llmconv.validate.golden.file import Coverage, load_golden
from llmconv.validate.golden.prompts import LengthLimits
from llmconv.validate.reports import check_reports, write_reports
from llmconv.version import __version__


def validate_server(options: ValidateOptions) -> ValidationResult:
    from llmconv.validate.server.address import api_key, parse_address
    from llmconv.validate.server.client import connect
    from llmconv.validate.server.comparison import compare
    from llmconv.validate.server.transport import Transport

    address = parse_address(options.url or "")
    key = api_key(address)
    if options.max_hidden_error is not None:
        raise InputError(
            "--max-hidden-error does not apply to --url",
            cause="a server does not return hidden states",
            fix="leave it out",
        )
    check_reports(options.report)
    reference = load_golden(options.golden) if options.golden else LiveReference(options)
    with closing(Transport(address, key, options.timeout)) as transport:
        # A server that is down is reported before minutes go into recording the reference.
        server = connect(transport, options.served_model)
        if isinstance(reference, LiveReference):
            name = str(reference)
            golden = reference.golden(lambda facts: _needs(facts, server.context_length))
            transport.restart_clock()
        else:
            name, golden = f"the golden file {options.golden}", reference
        result = compare(golden, server, options, name)
    result = replace(result, created=timestamp(), version=__version__, warnings=warnings_so_far())
    write_reports(options.report, result)
    return result


def _needs(facts: ModelFacts, context_length: int | None) -> tuple[LengthLimits, Coverage]:
    """A server does not say in which dtype it runs, so the noise of both is recorded."""
    longest = min(facts.positions, context_length or facts.positions)
    return LengthLimits(longest, longest), Coverage()
