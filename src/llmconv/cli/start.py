"""The entry point. It imports almost nothing, so that even an early Ctrl-C is caught."""

import sys

_ENOUGH_FILES = 65536


def start() -> None:
    try:
        _allow_more_open_files()
        from llmconv.cli.main import main

        main()
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)


def _allow_more_open_files() -> None:
    """Raise the limit on open files, which may be 256. All shards and rank files open at once."""
    import resource
    from contextlib import suppress

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _ENOUGH_FILES if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower limit than it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
