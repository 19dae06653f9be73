"""The environment in which TensorRT-LLM's programs are started."""

import os
import re

# Importing TensorRT-LLM calls MPI_Init, which a launcher allows once per slot. If children
# inherited these variables, the second child would die, and our own mpirun would be refused.
_FROM_A_LAUNCHER = re.compile(r"(OMPI|PMIX|PMI|PRTE|SLURM)_")
_USERS_TUNING = re.compile(r"(OMPI|PMIX|PRTE)_MCA_|OMPI_ALLOW_RUN_AS_ROOT")
# mpirun also describes its job through variables that look like a user's MCA settings.
_JOB_PARAMETERS = re.compile(r"OMPI_MCA_(ess|orte_|pmix$|initial_wdir|num_procs)")
# TLLM_LOG_LEVEL overrides --log_level. Warnings are always logged, because llmconv acts on them.
_LOG_LEVELS = {"info": "INFO", "verbose": "DEBUG", "debug": "DEBUG", "trace": "TRACE"}


def child_environment(log_level: str = "info") -> dict[str, str]:
    under_mpirun = "OMPI_COMM_WORLD_SIZE" in os.environ

    def is_kept(name: str) -> bool:
        if under_mpirun and _JOB_PARAMETERS.match(name):
            return False
        return bool(_USERS_TUNING.match(name)) or not _FROM_A_LAUNCHER.match(name)

    return {name: value for name, value in os.environ.items() if is_kept(name)} | {
        "PYTHONUNBUFFERED": "1",
        "TLLM_LOG_LEVEL": _LOG_LEVELS.get(log_level, "WARNING"),
        # By default CUDA numbers the fastest GPU first, which may not be the one that we checked.
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    }
