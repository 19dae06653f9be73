"""Check each tensor's shape against the config. If they disagree, the error blames the config."""

from collections.abc import Iterator

from llmconv.convert.qkv import QKV, SeparateQKV
from llmconv.convert.rules import Rule, ShardContext
from llmconv.convert.source_names import as_rules_name_them
from llmconv.convert.spec import ModelSpec
from llmconv.errors import InputError
from llmconv.hf.model import Model, own_class, own_class_refusal
from llmconv.hf.stored import shard_hint
from llmconv.text import counted, listing

_RESTORE = "restore the config.json that was saved with these weights"


def required_source_tensors(spec: ModelSpec) -> Iterator[tuple[Rule, str, tuple[int, ...]]]:
    contexts = [
        (rule, ShardContext(spec.sizes)) for rule in (*spec.first.values(), *spec.last.values())
    ]
    for layer in range(spec.sizes.layers):
        context = ShardContext(spec.sizes, f"{spec.layer_prefix}.{layer}.", layer)
        contexts += [(rule, context) for rule in spec.layer.values()]
    for rule, context in contexts:
        for name, shape in rule.source_shapes(context):
            yield rule, name, shape


def check_required_tensors(model: Model, spec: ModelSpec) -> None:
    if name := own_class(model.config):  # custom code may also lay out its tensors differently
        raise own_class_refusal(model, name)
    tensors = as_rules_name_them(model.weights, spec).tensors
    needed = list(required_source_tensors(spec))
    for rule, name, shape in needed:
        if name in tensors and tensors[name].shape != shape:
            found = f"{name} is {tensors[name]}, expected {list(shape)}"
            if isinstance(rule, QKV):
                raise _head_mismatch(model, spec, rule, found, tensors[name].shape)
            raise InputError(
                f"{model.config_label} does not describe the weights beside it",
                found=found,
                cause="the config belongs to another model"
                + shard_hint(tensors[name].shape, shape),
                fix=_RESTORE,
            )
    if missing := [name for _, name, _ in needed if name not in tensors]:
        raise InputError(
            f"{model.folder.label} is missing {counted(len(missing), 'tensor')}",
            found=f"no {listing(missing, 3)}",
            cause="the model was saved in part or without its language-model head, "
            "or the config belongs to another model",
            fix=f"save or fetch the model again, or {_RESTORE}",
        )


def check_all_used(model: Model, spec: ModelSpec) -> None:
    needed = {name for _, name, _ in required_source_tensors(spec)}
    if unused := sorted(as_rules_name_them(model.weights, spec).tensors.keys() - needed):
        raise InputError(
            f"{model.folder.label} has {counted(len(unused), 'tensor')} that its config "
            "has no use for",
            found=listing(unused, 3),
            cause="dropping weights could change the model, so llmconv never drops any",
            fix=f"{_RESTORE}; if they are an extra head, "
            "load and save it with AutoModelForCausalLM",
        )


def _head_mismatch(
    model: Model, spec: ModelSpec, rule: QKV, found: str, shape: tuple[int, ...]
) -> InputError:
    heads = spec.sizes.heads
    rows = (shape[-1] if rule.conv1d else shape[0]) if shape else 0
    kv_rows = rows if isinstance(rule, SeparateQKV) else (rows - heads.query_rows) / 2
    implied = kv_rows / heads.head_size
    fix = _RESTORE
    if implied >= 1 and implied.is_integer() and heads.query_heads % implied == 0:
        found += f", which fits {counted(int(implied), 'KV head')}"
        fix = f"correct the config so that it gives {counted(int(implied), 'KV head')}, or {fix}"
    return InputError(
        f"the head layout in {model.config_label} does not match the QKV weights",
        found=found,
        cause=f"the config says {heads} ({spec.head_evidence})",
        fix=fix,
    )
