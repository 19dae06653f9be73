"""The parts of Triton's text model that need no server. `make test-triton` runs all of it."""

import hashlib
import json
import runpy
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
from hypothesis import given, strategies
from support.chat_model import make_chat_tokenizer
from support.taught_chat import BOS, EOS, GREETING, chat_ids, make_tokenizer

import llmconv

TOKENIZERS = {
    "byte fallback": make_tokenizer,
    "bytes": make_chat_tokenizer,
    "metaspace": lambda: make_chat_tokenizer(sentencepiece=True),
}
TEXTS = strategies.text("ab .'\né今🙂", max_size=12)


@pytest.fixture(scope="module")
def model():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "triton_python_backend_utils", ModuleType("absent"))
        source = Path(llmconv.__file__).parent / "triton/text_model.py"
        return SimpleNamespace(**runpy.run_path(str(source)))


@pytest.fixture(scope="module", params=TOKENIZERS)
def tokenizer(request):
    return TOKENIZERS[request.param]()


@given(prompt=TEXTS, answer=TEXTS, step=strategies.integers(1, 3))
def test_the_pieces_are_the_text_that_is_decoded_at_once(model, tokenizer, prompt, answer, step):
    def decoded(ids):
        return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    before, ids = tokenizer.encode(prompt), tokenizer.encode(answer)  # a BOS may lie between them
    stream = model.TextStream(tokenizer, before)
    pieces = [stream.add(ids[start : start + step]) for start in range(0, len(ids), step)]
    assert decoded(before) + "".join(pieces) + stream.rest() == decoded(before + ids)


def test_every_prompt_has_one_bos(model):
    tokenizer = make_tokenizer()
    chat = chat_ids(tokenizer, GREETING)
    templated = tokenizer.apply_chat_template(GREETING, add_generation_prompt=True, tokenize=False)
    assert tokenizer.encode(templated)[:2] == [BOS, BOS]
    assert model.prompt_ids(tokenizer, None, GREETING) == chat
    assert model.prompt_ids(tokenizer, templated, None) == chat
    assert model.prompt_ids(tokenizer, "hello", None) == tokenizer.encode("hello")


@pytest.mark.parametrize(("stated", "ids"), [(None, {EOS}), (0, {0, EOS}), ([3, 4], {EOS, 3, 4})])
def test_the_stop_ids(model, stated, ids):
    assert model.stop_ids({"eos_token_id": stated}, make_tokenizer()) == ids


def test_it_does_not_load_beside_another_engine_and_never_runs_a_tokenizers_code(model, tmp_path):
    def load(digest):
        values = {"engine_path": str(tmp_path), "engine_config_sha256": digest}
        parameters = {key: {"string_value": value} for key, value in values.items()}
        model.TritonPythonModel().initialize(
            {"model_config": json.dumps({"parameters": parameters})}
        )

    Path("config.json").write_text("{}")
    with pytest.raises(ValueError, match="written for another engine"):
        load(hashlib.sha256(b"another").hexdigest())
    Path("tokenizer").mkdir()
    own = {"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": ["mine.Mine", None]}}
    Path("tokenizer/tokenizer_config.json").write_text(json.dumps(own))
    Path("tokenizer/mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ValueError, match="trust_remote_code"):
        load(hashlib.sha256(b"{}").hexdigest())
    assert not Path("ran").exists()
