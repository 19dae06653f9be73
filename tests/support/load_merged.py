"""Run by another Python: writes what its transformers makes of each folder to loaded.json."""

import json
import sys
from pathlib import Path

import transformers

from support.models import load, logits

loaded = {"version": transformers.__version__}
for folder in Path(sys.argv[1]).iterdir():
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(sys.argv[2])
    loaded[folder.name] = {"logits": logits(load(folder)).tolist(), "ids": ids}
Path("loaded.json").write_text(json.dumps(loaded))
