"""The names by which subjects/merged.py opens a quantized folder."""

from llmconv.files.folders import Folder
from llmconv.validate.stored.huggingface import open_quantized as open_modelopt
from llmconv.validate.stored.huggingface import with_weights

__all__ = ["header_contradictions", "open_modelopt", "with_weights"]


def header_contradictions(folder: Folder) -> list[str]:
    return opened[1].contradictions if (opened := open_modelopt(folder)) else []
