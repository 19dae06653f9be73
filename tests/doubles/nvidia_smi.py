"""A double of nvidia-smi's --query-gpu."""

import argparse
import sys

from double_log import setting

parser = argparse.ArgumentParser()
parser.add_argument("--query-gpu", required=True)
parser.add_argument("--format", required=True, choices=["csv,noheader,nounits"])
fields = parser.parse_args().query_gpu.split(",")
count = int(setting("gpus", "2"))
if not count:
    print("No devices were found")
    sys.exit(6)
for index in range(count):
    gpu = {
        "index": str(index),
        "uuid": f"GPU-{index}0000000",
        "name": "Test Double",
        "compute_cap": setting("capability", "9.0"),
        "memory.total": setting("mebibytes", "81559"),
        "memory.free": setting("mebibytes", "81559"),
        "driver_version": "590.44",
    }
    print(", ".join(gpu[field] for field in fields))
