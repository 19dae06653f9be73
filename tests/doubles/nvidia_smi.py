"""A double of nvidia-smi's --query-gpu and -L."""

import sys

from double_log import setting
from double_machine import installed_gpus

gpus = installed_gpus()
if not gpus:
    print("No devices were found")
    sys.exit(6)
if sys.argv[1:] == ["-L"]:
    for gpu in gpus:
        print(f"GPU {gpu['index']}: {gpu['name']} (UUID: {gpu['uuid']})")
    for index, profile in enumerate(setting("slices").split()):  # of the last GPU
        print(f"  MIG {profile}     Device  {index}: (UUID: MIG-{index}abc)")
    sys.exit()
query, form = sys.argv[1:]
assert query.startswith("--query-gpu=")
assert form == "--format=csv,noheader,nounits"
for gpu in gpus:
    print(", ".join(gpu[field] for field in query.partition("=")[2].split(",")))
