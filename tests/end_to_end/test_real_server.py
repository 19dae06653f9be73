"""validate --url against llama.cpp, with the demo's model. `make test-server` runs these."""

import json
import re
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from support.llama_cpp import chat_template, llama_server, write_gguf
from support.processes import TESTS

import llmconv

pytestmark = pytest.mark.server

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO = TESTS.parent / "out" / "demo"
# Short, since this llama.cpp is slow. The second has characters that take several tokens.
PROMPTS = (
    "The ferry left the island at six, before the bakery had",
    "今天的列车从九号",
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The golden file, and the merged model as GGUF."""
    folder, inputs = tmp_path_factory.mktemp("served"), {"adapter_dir": DEMO / "adapter"}
    lines = (json.dumps({"text": text}) for text in PROMPTS)
    (folder / "prompts.jsonl").write_text("\n".join(lines))
    llmconv.golden(**inputs, prompts=folder / "prompts.jsonl", output=folder / "golden")
    llmconv.merge(**inputs, output_dir=folder / "merged")
    write_gguf(folder / "merged", folder / "merged.gguf", "bf16")
    return folder


@pytest.fixture
def check(folder, cli):
    def run(model, *flags, code):
        with llama_server(model, *flags) as url:
            words = ["--golden", folder / "golden", "--url", url, "--json"]
            result = cli("validate", *words, code=code).json
        return result, {check["name"] for check in result["checks"] if not check["passed"]}

    return run


def test_the_merged_model_is_verified(folder, check, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sesame")
    result, _ = check(folder / "merged.gguf", "--api-key", "sesame", code=0)
    assert "by its log-probabilities; a model within" in result["summary"]
    assert result["ran_on"] == "llama.cpp"
    assert {"kl_decode", "adapter_missing_in_logits", "wrong_chat_template", "wrong_stop_ids"} <= {
        check["name"] for check in result["checks"]
    }


def test_the_bare_base_is_not(check, tmp_path):
    base = snapshot_download(BASE, allow_patterns=["*.json", "model.safetensors"])
    result, failed = check(write_gguf(Path(base), tmp_path / "base.gguf", "q8_0"), code=1)
    assert "this is the bare base" in result["causes"][0]
    assert "wrong_chat_template" not in failed


def test_nor_are_the_merged_weights_with_another_chat_template(folder, check, tmp_path):
    template = chat_template(folder / "merged").replace("a helpful", "a harmful")
    (tmp_path / "other.jinja").write_text(template)
    result, failed = check(folder / "merged.gguf", "--chat-template-file", "other.jinja", code=1)
    assert failed == {"wrong_chat_template"}
    assert re.search("it writes .*a harmful.*the reference has .*a helpful", result["causes"][0])
