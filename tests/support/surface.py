"""Describes llmconv's public surface as a flat mapping, for comparison with a release's."""

import dataclasses
import inspect
import typing
from pathlib import Path

import typer

import llmconv
from llmconv.cli.main import app
from support.models import edit_json, edited_tensors, lora, make_adapter, make_model

REQUIRED = "required"


def python_surface():
    """Each argument's kind, position and default; each result field's type; each exit code."""
    surface = {}
    for name in set(llmconv.__all__) - {"__version__"}:
        exported = getattr(llmconv, name)
        if dataclasses.is_dataclass(exported):
            surface |= _fields(name, exported)
        elif inspect.isclass(exported):
            surface[f"{name}.exit_code"] = exported.exit_code
            surface[f"{name} is an LlmconvError"] = issubclass(exported, llmconv.LlmconvError)
        for index, argument in enumerate(inspect.signature(exported).parameters.values()):
            position = "keyword" if argument.kind is argument.KEYWORD_ONLY else index
            default = REQUIRED if argument.default is argument.empty else repr(argument.default)
            surface[f"{name}({argument.name}) position"] = position
            surface[f"{name}({argument.name}) default"] = default
    return surface


def _fields(path, result):
    """Fields and properties, with those of the nested results that are not exported."""
    members = inspect.getmembers(result, lambda member: isinstance(member, property))
    surface = {f"{path}.{name}": "property" for name, _ in members}
    for name, annotation in typing.get_type_hints(result).items():
        surface[f"{path}.{name}"] = _type_name(annotation)
        for nested in filter(dataclasses.is_dataclass, typing.get_args(annotation)):
            surface |= _fields(f"{path}.{name}", nested)
    return surface


def _type_name(annotation):
    name = getattr(annotation, "__name__", "Union").replace("UnionType", "Union")
    parts = ", ".join("..." if a is ... else _type_name(a) for a in typing.get_args(annotation))
    return f"{name}[{parts}]" if parts else name


def flag_surface():
    """For each flag: whether it takes a value, and its default as a user would type it."""
    program = typer.main.get_command(app)
    surface = {}
    for name, command in {"llmconv": program, **program.commands}.items():
        for parameter in command.params:
            is_option = parameter.param_type_name == "option"
            for flag in parameter.opts if is_option else [parameter.metavar]:
                default = REQUIRED if parameter.required else parameter.default
                surface[f"{name} {flag} default"] = str(default if default == 0 else default or "")
                surface[f"{name} {flag} takes a value"] = not getattr(parameter, "is_flag", False)
                if parameter.multiple:
                    surface[f"{name} {flag} repeats"] = True
    return surface


def json_surface(cli):
    """Runs every command, on the doubles where it needs a GPU. Gives each JSON key's type."""
    base = make_model(Path("base"), "mistral", num_attention_heads=2)
    make_adapter(Path("lora"), base, lora(use_dora=True))
    Path("p.jsonl").write_text(str(list(range(5, 40))))
    recipe = "model_dir: base\nadapter_dir: lora\nvalidate: {prompts: p.jsonl}\n"
    Path("recipe.yaml").write_text(recipe)
    surface = {}

    def record(case, line, code=0):
        surface[f"{case} exits"] = code
        surface.update(_key_types(case, cli(*line.split(), "--json", code=code).json))

    record("merge", "merge --adapter-dir lora")
    record("convert dry run", "convert --model-dir merged-bf16 --dry-run")
    record("convert", "convert --model-dir merged-bf16")
    record("build dry run", "build --dry-run")
    record("build", "build")
    record("golden", "golden --model-dir base --adapter-dir lora --prompts p.jsonl --output g")
    record("validate merged", "validate --golden g --merged-dir merged-bf16")
    record("validate checkpoint", "validate --golden g --checkpoint-dir trt_ckpt")
    record("validate engine", "validate --golden g --engine-dir trt_engine")
    record("run dry run", "run recipe.yaml --dry-run")
    record("run", "run recipe.yaml --until validate")
    record("doctor", "doctor")
    for folder in ("base", "lora", "merged-bf16", "trt_ckpt", "trt_engine"):
        record(f"inspect {folder}", f"inspect {folder} --gpu-memory 80")

    with edited_tensors(Path("trt_ckpt/rank0.safetensors")) as tensors:
        tensors["transformer.layers.1.mlp.proj.weight"] *= -1
    record("mismatch", "validate --golden g --checkpoint-dir trt_ckpt", 1)
    edit_json(Path("trt_ckpt/config.json"), intermediate_size=8)
    record("inspect unbuildable", "inspect trt_ckpt")
    edit_json(Path("lora/adapter_config.json"), init_lora_weights="pissa")
    record("inspect unmergeable", "inspect lora")
    edit_json(base / "config.json", quantization_config={"quant_method": "awq"}, hidden_act="mish")
    record("inspect quantized", "inspect base")
    record("bad input", "convert --model-dir ./nowhere", 2)
    record("wrong usage", "convert --nonsense", 2)
    return surface


def _key_types(path, value):
    """A list's items count together. An integer and a float are both a JSON number."""
    kind = "number" if type(value) in (int, float) else type(value).__name__
    surface = {path: "any" if value is None else kind}
    if isinstance(value, dict):
        for key, item in value.items():
            surface |= _key_types(f"{path}.{key}", item)
    elif isinstance(value, list):
        for item in reversed(value):
            found = _key_types(f"{path}[]", item)
            surface |= {k: v for k, v in found.items() if v != "any" or k not in surface}
    return surface


def broken_promises(released, now):
    """What a program written against the release would trip over. Additions are no break."""
    return {
        key: (promised, now.get(key, "gone"))
        for key, promised in released.items()
        if key not in now or promised not in (now[key], "any", REQUIRED)
    }


def newly_required(released, now):
    """New arguments without a default, of functions, results and commands that the release had."""

    def owner(key):
        return key.replace("(", " ").split()[0]

    known = set(map(owner, released))
    return [k for k, v in now.items() if v == REQUIRED and k not in released and owner(k) in known]
