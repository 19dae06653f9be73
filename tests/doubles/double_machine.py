"""The doubled machine's GPUs, and what every program of TensorRT-LLM does when it starts."""

import os
import sys

from double_log import setting

LOG_LEVELS = ("TRACE", "DEBUG", "INFO", "WARNING", "ERROR")


def installed_gpus():
    """By bus. The settings name, capability and mebibytes hold one value, or one for each GPU."""

    def each(name, default, index):
        values = setting(name, default).split(",")
        return values[index % len(values)]

    return [
        {
            "index": str(index),
            "uuid": f"GPU-{index}0000000",
            "name": each("name", "Test Double", index),
            "compute_cap": each("capability", "9.0", index),
            "memory.total": each("mebibytes", "81559", index),
            "memory.free": setting("free") or each("mebibytes", "81559", index),
            "driver_version": setting("driver", "590.44"),
        }
        for index in range(int(setting("gpus", "2")))
    ]


def first_cuda_device():
    gpus = installed_gpus()
    if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        gpus.sort(key=lambda gpu: -float(gpu["compute_cap"]))
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if chosen.startswith("MIG-"):
        return installed_gpus()[-1]
    named = (gpu for at, gpu in enumerate(gpus) if chosen in (str(at), gpu["uuid"]))
    return next(named, {"name": "none", "compute_cap": "0.0"})


def log(text, level="INFO"):
    if LOG_LEVELS.index(level) >= LOG_LEVELS.index(os.environ.get("TLLM_LOG_LEVEL", "INFO")):
        print(f"[01/01/2026-00:00:00] [TRT-LLM] [{level[0]}] {text}", flush=True)


def start():
    if os.environ.get("TLLM_LOG_LEVEL", "INFO") not in LOG_LEVELS:
        sys.exit("Invalid log level")
    if error := setting("import_error"):
        sys.exit(error)
    libraries = setting("libraries_in")
    if libraries and libraries not in os.environ.get("LD_LIBRARY_PATH", "").split(":"):
        sys.exit("ImportError: libnvinfer.so.10: cannot open shared object file")
    if "SLURM_STEP_ID" in os.environ and "OMPI_COMM_WORLD_SIZE" not in os.environ:
        sys.exit("OMPI was not built with SLURM's PMI support")
    if setting("starts_mpi"):
        from mpi4py import MPI

        assert MPI.Is_initialized()
