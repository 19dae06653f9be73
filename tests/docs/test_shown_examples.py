"""The manual's recipes and Python examples run on a tiny model, and the names it shows exist."""

import ast
import builtins
import dataclasses
import inspect
import re
import shutil
from pathlib import Path

import pytest
import yaml
from support.manual import INLINE, blocks, matches
from support.models import make_adapter, make_tokenizer
from support.quantized import make_quantizable, write_samples

import llmconv
from llmconv.recipe.loading import _SECTIONS, _TOP_LEVEL

PACKAGE = Path(llmconv.__file__).parent
FUNCTIONS = {
    name: getattr(llmconv, name) for name in llmconv.__all__ if re.fullmatch("[a-z][a-z_]+", name)
}
RECIPE_KEYS = {*_TOP_LEVEL, *_SECTIONS, *(key for keys in _SECTIONS.values() for key in keys)}
OTHER_LIBRARIES_NAMES = {"dequantize", "get_peft_model", "merge_and_unload"}
# Other YAML is a workflow or a server's options, and other Python is an excerpt of the source.
RECIPES = [
    c for c in blocks("yaml") if any(key in RECIPE_KEYS for key in map(str, yaml.safe_load(c.text)))
]
PROGRAMS = [
    code for code in blocks("python") if re.search(r"\bllmconv(\.\w+\(| import)", code.text)
]


def source_of(folder):
    return "\n".join(path.read_text() for path in folder.rglob("*.py"))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """One layer that is wide enough for any scheme on two ranks, and for floats on eight."""
    folder = tmp_path_factory.mktemp("manual")
    sizes = {"hidden_size": 256, "num_attention_heads": 8, "num_hidden_layers": 1}
    base = make_quantizable(folder / "base", **sizes, max_position_embeddings=8192)
    make_tokenizer(base)
    make_adapter(folder / "lora", base, strength=0.04)
    write_samples(folder / "samples", [list(range(start, start + 40)) for start in (5, 45, 85)])
    return folder


def provide(made, key, value):
    """Put a tiny input at each path that this option names. A folder wins over a Hub id."""
    sources = {"model_dir": "base", "adapter_dir": "lora", "serve_adapters": "lora"}
    for name in filter(None, value if isinstance(value, list) else [value]):
        if key not in {*sources, "calibration", "prompts", "golden"} or Path(name).exists():
            continue
        assert Path(name).resolve().is_relative_to(Path.cwd()), "show a relative path"
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if key in sources:
            shutil.copytree(made / sources[key], name)
        elif key == "golden":
            llmconv.golden(adapter_dir=made / "lora", prompts=made / "samples", output=name)
        else:
            shutil.copy(made / "samples", name)


def test_there_are_examples_to_run():
    assert RECIPES
    assert PROGRAMS


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda code: code.page)
def test_a_recipe_runs_up_to_the_validated_engine(recipe, made, doubles, forked):
    """The engine is the double's. A fragment of a recipe gets a model."""
    values = yaml.safe_load(recipe.text)
    overrides = {} if values.keys() & {"model_dir", "adapter_dir"} else {"model_dir": "base"}
    for section in (values, overrides, *(v for v in values.values() if isinstance(v, dict))):
        for key, value in section.items():
            provide(made, key, value)
    is_for_a_folder = (values.get("merge") or {}).get("quantize")
    stages = ["validate"] if is_for_a_folder else ["validate", "validate_engine"]
    for stage in stages:  # the built-in prompts take longer
        if not any((values.get(stage) or {}).get(key) for key in ("prompts", "golden")):
            overrides[f"{stage}.prompts"] = made / "samples"
    doubles.set(gpus=8)
    Path("recipe.yaml").write_text(recipe.text)
    result = llmconv.run("recipe.yaml", overrides=overrides)
    assert not result.failed
    verdicts = {stage.stage: stage.verdict for stage in result.stages}
    assert verdicts[stages[-1].replace("_", "-")] == "verified"
    assert verdicts.get("export-triton") == ("done" if "export_triton" in values else None)


@pytest.mark.parametrize(
    "program", [code for code in PROGRAMS if "url=" not in code.text], ids=lambda code: code.page
)
def test_a_python_example_runs(program, made, doubles, forked, monkeypatch):
    """All but those that need a running server."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    tree = ast.parse(program.text)
    for node in ast.walk(tree):
        if isinstance(node, ast.keyword) and isinstance(node.value, ast.Constant | ast.List):
            provide(made, node.arg, ast.literal_eval(node.value))
    exec(compile(tree, program.page, "exec"), {"llmconv": llmconv})


@pytest.mark.any_libraries
def test_each_key_with_its_section_exists():
    shown = matches(rf"(?<![\w./-])({'|'.join(_SECTIONS)})\.(\w+)", [*INLINE, *blocks("sh")])
    suffixes = {"json", "log", "md", "py", "safetensors", "yaml"}  # build.log is a file
    assert not [(page, m[0]) for page, m in shown if m[2] not in {*_SECTIONS[m[1]], *suffixes}]


@pytest.mark.any_libraries
def test_each_name_in_a_recipe_or_on_the_page_of_recipes_exists():
    """The recipes' comments name further keys. The page also names folders, such as trt_ckpt."""
    known = RECIPE_KEYS | set(re.findall(r'"(\w+)"', source_of(PACKAGE / "recipe")))
    on_the_page = [code for code in INLINE if code.page == "recipes.md"]
    shown = matches(r"^[a-z]+(_[a-z0-9]+)+(?=$|:)|^[a-z]+(?=: )", on_the_page)
    shown += matches(r"(?<![\w./-])[a-z]+(_[a-z0-9]+)+(?![\w./-])", RECIPES)
    assert not [(page, name[0]) for page, name in shown if name[0] not in known]


@pytest.mark.any_libraries
def test_each_python_name_exists():
    source = source_of(PACKAGE)
    defined = {*re.findall(r"(?:def|class) (\w+)", source), *vars(builtins), *OTHER_LIBRARIES_NAMES}
    calls_and_types = matches(r"\b[a-z_]+(?=\()|^[A-Z]\w+(Result|Error|Options)$", INLINE)
    assert not [(page, name[0]) for page, name in calls_and_types if name[0] not in defined]

    public = {*llmconv.__all__, "json", "sketches"}  # the last two end the names of files
    attributes = matches(r"(?<![\w/.-])llmconv\.(\w+)", [*INLINE, *PROGRAMS])
    assert not [(page, name[0]) for page, name in attributes if name[1] not in public]

    results = [getattr(llmconv, name) for name in llmconv.__all__ if name.endswith("Result")]
    fields = {field.name for result in results for field in dataclasses.fields(result)}
    fields |= {name for result in results for name in dir(result)}
    shown = matches(r"\bresult\.(\w+)", [*INLINE, *PROGRAMS])
    assert not [(page, name[0]) for page, name in shown if name[1] not in fields]


@pytest.mark.any_libraries
def test_each_keyword_in_a_call_exists():
    calls = matches(rf"(?:^|llmconv\.)({'|'.join(FUNCTIONS)})\(([^()]*)", [*INLINE, *PROGRAMS])
    assert not [
        (page, call[1], keyword)
        for page, call in calls
        for keyword in re.findall(r"(\w+)=", call[2])
        if keyword not in inspect.signature(FUNCTIONS[call[1]]).parameters
    ]
