"""The notes and warnings that `convert` prints about a planned checkpoint."""

from llmconv.convert.layouts import most_stages_within, pads_alike, stage_counts, valid_tp_sizes
from llmconv.convert.plan import Plan
from llmconv.convert.scheme_fit import suits
from llmconv.events import note, warn
from llmconv.options import Layout
from llmconv.schemes import NVFP4


def announce(plan: Plan) -> None:
    """Report the head layout, attention windows and any difference from transformers."""
    note(f"{plan.spec.sizes.heads} ({plan.spec.head_evidence})")
    if experts := plan.spec.sizes.experts:
        each, slices = experts // plan.layout.expert_groups, plan.layout.expert_slices
        share = f"1/{slices} of {each}" if slices > 1 else str(each)
        note(f"{experts} experts: each rank has {share} of them")
    if plan.spec.is_text_part:
        note("this model is multimodal: only its text model is converted, without image input")
    if plan.windows:
        note(
            f"this model has sliding or local attention windows: {plan.windows}, repeated over the "
            "layers. They are a run-time setting, kept in config.json and llmconv.json; "
            "a runtime that is not given them attends to every earlier token"
        )
        if plan.dtype == "float32":
            warn(
                "attention windows need fused attention, which float32 lacks, "
                "so an engine's prompts must be no longer than the smallest window"
            )
    _warn_of_refused_layout(plan)
    _explain_scheme(plan)
    if plan.config["hidden_act"] == "gelu":
        note(
            "TensorRT-LLM computes GELU with tanh, which is up to 5e-4 from this model's exact form"
        )


def _warn_of_refused_layout(plan: Plan) -> None:
    """Warn of a layout that gives a correct checkpoint, but that the runtime cannot serve."""
    spec, ranks, stages = plan.spec, plan.layout.tp_size, plan.layout.pp_size
    if not pads_alike(spec, ranks, stages):
        reason = (
            f": with TP {ranks} and PP {stages}, TensorRT-LLM's runtime and the LM head would pad "
            f"{spec.sizes.vocabulary} tokens differently"
        )
    elif plan.windows and stages not in stage_counts(spec):
        reason = (
            f" unless --max-seq-len is at most {min(plan.windows)}: with PP {stages}, "
            "TensorRT-LLM's KV cache would give some layers the wrong window"
        )
    else:
        return
    gpus = plan.layout.world_size
    suitable = (n for n in valid_tp_sizes(spec) if suits(plan.scheme, spec, Layout(tp_size=n)))
    ranks = max((size for size in suitable if size <= gpus), default=ranks)
    warn(
        f"`llmconv build` will refuse this layout{reason}; "
        f"use --tp-size {ranks} --pp-size {most_stages_within(spec, ranks, gpus)}"
    )


def _explain_scheme(plan: Plan) -> None:
    scheme = plan.scheme
    if scheme.rounding == "build":
        note(
            f"with {scheme.name}, the checkpoint keeps 16-bit weights, and the build quantizes "
            "them for its own GPU: this saves GPU memory, not disk"
        )
    if scheme.weights == NVFP4:
        note("an NVFP4 engine can be built and run only on a Blackwell GPU")
    if scheme.kv_cache and not scheme.inputs:
        name = scheme.kv_cache.name.upper()
        note(
            f"with an {name} cache but no {name} weights, "
            "a server has no block reuse and no chunked prompts"
        )
