"""llmconv, but it misbehaves at one chosen step: `stalling.py STEP ARGUMENTS...`."""

import errno
import os
import sys
import time
from pathlib import Path

from llmconv.cli.main import main
from llmconv.weights import writer

step = sys.argv.pop(1)
run_job, rename, renames = writer._run, Path.rename, 0


def stall(job, source):
    Path("stalled").touch()
    while not Path("go on").exists():
        time.sleep(0.01)
    return run_job(job, source)


def fail_in_the_second_process(job, source):
    if os.environ["OMPI_COMM_WORLD_RANK"] == "1":
        if step == "second dies":
            os.kill(os.getpid(), 9)
        raise OSError(errno.ENOSPC, "No space left on device")
    return run_job(job, source)


def die_at_a_rename(path, target):
    global renames
    renames += 1
    if renames == int(step):
        os._exit(137)
    return rename(path, target)


if step.isdigit():
    Path.rename = die_at_a_rename
else:
    writer._run = stall if step == "stall" else fail_in_the_second_process
main()
