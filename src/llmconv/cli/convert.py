import re
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from llmconv import api
from llmconv.cli import console, shared
from llmconv.cli.shared import option
from llmconv.errors import InputError
from llmconv.heads import HeadLayout
from llmconv.results import ConvertResult
from llmconv.text import byte_size

_QUANTIZATION_FLAGS = re.compile(
    r"-sq|--(use-weight-only|weight-only-precision|disable-weight-only-quant-plugin|smoothquant|"
    r"per-channel|per-token|per-group|group-size|(int8|fp8)-kv-cache|(\w+-)?quant-ckpt-path|"
    r"use-(fp8|fp8-rowwise|nvfp4|qserve|meta-fp8-rowwise-recipe|int4-awq)|calib-[\w-]+)"
)


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for flag in (argument.partition("=")[0] for argument in args):
            if _QUANTIZATION_FLAGS.fullmatch(flag.replace("_", "-")):
                raise InputError(
                    f"{flag} asks for quantization, which is not supported yet",
                    fix="leave it out, or run NVIDIA's quantization on the output of "
                    "`llmconv merge`",
                )
        return super().parse_args(ctx, args)


def convert(
    model_dir: shared.Model,
    adapter_dir: shared.OptionalAdapters = None,
    output_dir: shared.Output = "trt_ckpt",
    dtype: Annotated[
        str,
        option(
            "--dtype",
            "DTYPE",
            "bfloat16, float16 or float32. auto keeps a 16-bit model's dtype, "
            "and makes float16 of float32.",
        ),
    ] = "auto",
    tp_size: Annotated[int, option("--tp-size", "N", "GPUs that share each layer.")] = 1,
    pp_size: Annotated[int, option("--pp-size", "N", "Pipeline stages.")] = 1,
    use_parallel_embedding: Annotated[
        bool, option("--use-parallel-embedding", None, "Split the embeddings over the ranks too.")
    ] = False,
    embedding_sharding_dim: Annotated[
        int,
        option(
            "--embedding-sharding-dim", "0|1", "Split them by vocabulary (0) or by hidden size (1)."
        ),
    ] = 0,
    revision: shared.Revision = None,
    adapter_revision: shared.AdapterRevision = None,
    dry_run: Annotated[
        bool, option("--dry-run", None, "Show the layout from headers alone.")
    ] = False,
    mpi: Annotated[
        bool, option("--mpi", None, "Share the work among mpirun's or srun's processes.")
    ] = False,
    threads: shared.Threads = None,
    force: shared.Force = False,
    json: shared.Json = False,
    debug: shared.Debug = False,
    # These only tune how NVIDIA's script loads a model, so a pasted command may keep them.
    workers: Annotated[int, typer.Option("--workers", hidden=True)] = 1,
    load_by_shard: Annotated[bool, typer.Option("--load-by-shard", hidden=True)] = False,
    load_model_on_cpu: Annotated[bool, typer.Option("--load-model-on-cpu", hidden=True)] = False,
) -> None:
    """Convert a Hugging Face model to a TensorRT-LLM checkpoint.

    \b
    Example:
      llmconv convert --model-dir merged-bf16 --tp-size 2
    """
    shared.execute(
        lambda: api.convert(
            model_dir=model_dir,
            adapter_dir=adapter_dir,
            output_dir=output_dir,
            dtype=dtype,
            tp_size=tp_size,
            pp_size=pp_size,
            use_parallel_embedding=use_parallel_embedding,
            embedding_sharding_dim=embedding_sharding_dim,
            revision=revision,
            adapter_revision=adapter_revision,
            dry_run=dry_run,
            mpi=mpi,
            threads=threads,
            force=force,
        ),
        _render,
        json,
        debug,
        _is_first_process,
    )


def _is_first_process() -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is None or bool(mpi.COMM_WORLD.rank == 0)


def _render(result: ConvertResult) -> None:
    verb, size = "would write" if result.dry_run else "wrote", byte_size(result.total_bytes)
    console.write(
        f"{verb} {result.output_dir}: {size}, {result.architecture}, {result.dtype}", colour="green"
    )
    heads = HeadLayout(result.query_heads, result.kv_heads, result.head_size)
    console.write(f"  {heads}; TP {result.tp_size}, PP {result.pp_size}")
    if result.dry_run or len(result.ranks) > 1:
        rows = [
            (
                r.rank,
                r.pp_rank,
                f"{r.first_layer}-{r.last_layer}",
                r.query_heads,
                r.kv_heads,
                byte_size(r.bytes),
            )
            for r in result.ranks
        ]
        console.table([("rank", "stage", "layers", "query heads", "KV heads", "size"), *rows])
    console.next_command(result.next_command)
