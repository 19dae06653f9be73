"""Runs the child that drives TensorRT-LLM in a fork of this process, which has torch loaded.

Starting Python and importing torch is nearly all that a run of the doubles costs.
"""

import multiprocessing
import os
import runpy
import sys

import torch

from llmconv.trtllm.environment import child_environment
from support.processes import TESTS


def run_forked(arguments, log, timeout, folder):
    """Stands in for `run_logged`, and for any `mpirun -n` before `python -m MODULE JOB`."""
    *launcher, _, dash_m, module, job = arguments
    assert dash_m == "-m"
    ranks = int(launcher[-1]) if launcher else 1
    log.write_text("$ a fork\n")

    def child(rank):
        # A fork loses torch's thread pool, and transformers' threads would race to renew it.
        torch.set_num_threads(1)
        environment = child_environment()
        os.environ.clear()
        os.environ.update(environment)
        if launcher:
            os.environ.update(OMPI_COMM_WORLD_RANK=str(rank), OMPI_COMM_WORLD_SIZE=str(ranks))
        os.chdir(folder)
        sys.path.insert(0, str(TESTS / "doubles"))
        sys.stdout = sys.stderr = log.open("a", buffering=1)
        sys.argv = [module, job]
        runpy.run_module(module, run_name="__main__")

    fork = multiprocessing.get_context("fork").Process
    children = [fork(target=child, args=(rank,), daemon=True) for rank in range(ranks)]
    for process in children:
        process.start()
    for process in children:
        process.join(timeout)
    return next((process.exitcode for process in children if process.exitcode != 0), 0)
