"""llmconv merge."""

from pathlib import Path

from llmconv.artifact import Destination, staged
from llmconv.commands.sources import Sources, locate, read_headers
from llmconv.convert.families import describe
from llmconv.convert.source_check import check_needed
from llmconv.errors import InputError
from llmconv.hf.model import Model
from llmconv.hf.naming import NAMINGS
from llmconv.manifest import Provenance
from llmconv.merge.folder import plan_folder
from llmconv.merge.retention import measure_retention
from llmconv.options import Inputs, dtype_name, require_positive
from llmconv.results import MergeResult
from llmconv.text import command
from llmconv.weights.source import FLOAT_CODES


def provenance(sources: Sources, dtype: str) -> Provenance:
    return Provenance("merged", sources.inputs, {"dtype": dtype_name(dtype)})


def run_merge(
    inputs: Inputs, output: Path, dtype: str, force: bool, threads: int | None = None
) -> MergeResult:
    if not inputs.adapters:
        raise InputError("no adapter was given", fix="pass --adapter-dir")
    dtype = dtype_name(dtype)
    require_positive(threads=threads)
    sources = locate(inputs)
    models = read_headers(sources)
    if models.base.model_type in NAMINGS:
        check_complete(models.merged)
    destination = Destination(output, force, sources.inputs)
    destination.check()
    models = models.fetched()

    folder = plan_folder(models.base, models.merged, sources.adapters, dtype)
    retention = measure_retention(models.base, models.merged, FLOAT_CODES[dtype])
    with staged(destination, folder.nbytes) as staging:
        folder.write(staging, threads)
        staging.publish(provenance(sources, dtype).manifest(staging.path))

    next_words = ["convert", "--model-dir", str(output)]
    if models.base.model_type not in NAMINGS:
        next_words = ["validate", *sources.flags(), "--merged-dir", str(output)]
    return MergeResult(
        output_dir=output,
        dtype=dtype,
        tensors=sum(len(shard.tensors) for shard in folder.shards),
        tensors_changed=retention.tensors_changed,
        change_kept=retention.kept,
        change_error=retention.error,
        vocab_size=folder.config.get("vocab_size"),
        tied_embeddings=folder.tied,
        total_bytes=folder.nbytes,
        next_command=command("llmconv", *next_words),
    )


def check_complete(model: Model) -> None:
    """A known family says which tensors a model needs; transformers would invent missing ones."""
    try:
        spec = describe(model.config, model.config_label)
    except InputError:
        return  # a model that TensorRT-LLM cannot express can still be merged
    if str(model.config["architectures"][0]).endswith(("CausalLM", "LMHeadModel")):
        check_needed(model, spec)
