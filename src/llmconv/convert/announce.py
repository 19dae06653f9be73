"""What a user should know of a planned checkpoint."""

from llmconv.convert.layouts import valid_tp_sizes
from llmconv.convert.plan import Plan
from llmconv.convert.schemes import Scheme
from llmconv.events import note, warn

# The classes whose quantized graphs are known to build.
_TRIED = ("Llama", "Phi3", "Qwen2", "Falcon", "GPT", "GPTJ", "GPTNeoX", "OPT")


def announce(plan: Plan) -> None:
    """Report the head layout, attention windows and any difference from transformers."""
    note(f"{plan.spec.sizes.heads} ({plan.spec.head_evidence})")
    if experts := plan.spec.sizes.experts:
        each, slices = experts // plan.layout.expert_groups, plan.layout.expert_slices
        share = f"1/{slices} of {each}" if slices > 1 else str(each)
        note(f"{experts} experts: each rank has {share} of them")
    if plan.spec.is_text_part:
        note("this model is multimodal: only its text model is converted, which takes no images")
    for warning in plan.spec.warnings:
        warn(warning)
    if plan.windows:
        note(
            f"this model has sliding or local attention windows: {plan.windows}, repeated over the "
            "layers. They are a run-time setting, kept in config.json and llmconv.json; "
            "a runtime that is not given them attends to everything"
        )
        if plan.dtype == "float32":
            warn(
                "windows need fused attention, which float32 lacks: "
                "an engine's prompts must fit them"
            )
    _warn_of_padding(plan)
    _explain_scheme(plan)
    if plan.config["hidden_act"] == "gelu":
        note(
            "TensorRT-LLM computes GELU with tanh, which is up to 5e-4 from this model's exact form"
        )


def _warn_of_padding(plan: Plan) -> None:
    """The head is padded to a multiple of TP, and the C++ runtime expects one of TP x PP."""
    vocabulary, layout = plan.spec.sizes.vocabulary, plan.layout
    if -vocabulary % layout.tp_size != -vocabulary % layout.world_size:
        ranks = max(size for size in valid_tp_sizes(plan.spec) if size <= layout.world_size)
        warn(
            f"`llmconv build` will refuse this layout: with TP {layout.tp_size} and PP "
            f"{layout.pp_size}, TensorRT-LLM's runtime and its head pad {vocabulary} tokens "
            f"differently; use --tp-size {ranks} --pp-size 1"
        )


def _explain_scheme(plan: Plan) -> None:
    scheme, architecture = plan.scheme, plan.config["architecture"]
    if scheme.weights == "int8":
        note(
            "int8 keeps 16-bit weights, which the build quantizes for its own GPU: "
            "it saves GPU memory, not disk"
        )
    if scheme.kv_cache and scheme.weights != "fp8":
        note("an FP8 cache without FP8 weights costs block reuse and chunked prompts in serving")
    if scheme != Scheme() and architecture.removesuffix("ForCausalLM") not in _TRIED:
        warn(f"it is not confirmed that TensorRT-LLM builds {architecture} with {scheme}")
