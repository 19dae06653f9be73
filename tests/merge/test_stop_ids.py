"""An output ends its answers, and tokenizes its prompts, as the model did in training."""

from pathlib import Path

import pytest
import tokenizers
from support.models import edit_json, load, make_tokenizer, read_json

import llmconv

TUNED = {"model_dir": "base", "adapter_dir": "lora"}
END = 8  # the id of "]]>", which these tests make a special token


def chat(turn):
    return "{% for m in messages %}" + turn + "{% endfor %}"


def stops(folder):
    stated = read_json(Path(folder, "generation_config.json"))["eos_token_id"]
    return set(stated if isinstance(stated, list) else [stated])


@pytest.mark.slow_except("plain", "no marker")
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        pytest.param(chat("<s> {{ m.content }} ]]> "), {2, END}, id="plain"),
        pytest.param(chat("{{ m.role }}: {{ m.content }}\n"), {2}, id="no marker"),
        pytest.param(chat("{{ m.content }} ]]> ") + "{{ eos_token }}", {2, END}, id="eos after"),
        pytest.param(chat("{{ m.content }} the a ]]>"), {2, END}, id="words first"),
        pytest.param(
            chat("{% generation %}{{ m.content }} ]]> {% endgeneration %}"), {2, END}, id="masked"
        ),
        pytest.param(
            chat("{{ m.content }} {{ '</s>' if m.role == 'assistant' else ']]>' }} "),
            {2},
            id="only the user's turn",
        ),
        pytest.param(
            "{{ raise_exception('system first') if messages[0].role != 'system' else '' }}"
            + chat("{{ m.content }} ]]> "),
            {2, END},
            id="needs a system turn",
        ),
        pytest.param(
            chat("{{ m.content }} {{ ']]>' if add_generation_prompt or not loop.last }} "),
            {2, END},
            id="only between turns",
        ),
        pytest.param(
            chat("{{ ']]>' if m.role == 'user' else 'a' }} {{ m.content }} "),
            {2, END},
            id="the user's marker",
        ),
        pytest.param(chat("{{ m.content[0].text }} ]]> "), {2, END}, id="content in parts"),
    ],
)
def test_the_token_that_ends_a_turn_is_a_stop(base, adapter, template, expected):
    make_tokenizer(base, ["]]>"])
    make_tokenizer(adapter, ["]]>"], chat_template=template)
    merged = llmconv.merge(**TUNED).output_dir
    llmconv.convert(**TUNED)
    assert stops(merged) == stops("trt_ckpt/tokenizer") == expected
    assert llmconv.validate(**TUNED, merged_dir=merged).verified
    edit_json(merged / "generation_config.json", eos_token_id=2)
    assert llmconv.validate(**TUNED, merged_dir=merged).verified is (expected == {2})


def test_a_model_without_an_adapter_stops_at_its_tokenizers_ids_too(base):
    make_tokenizer(base, ["]]>"], eos_token="a", chat_template=chat("{{ m.content }} ]]> "))
    llmconv.convert(model_dir=base)
    assert stops("trt_ckpt/tokenizer") == {2, 4, END}
    assert llmconv.validate(model_dir=base, checkpoint_dir="trt_ckpt").verified


def test_an_id_that_only_the_text_config_names(base, adapter):
    (base / "generation_config.json").unlink()
    edit_json(base / "config.json", "eos_token_id", text_config={"eos_token_id": 2})
    make_tokenizer(base)
    make_tokenizer(adapter, eos_token="the")
    assert read_json(llmconv.merge(**TUNED).output_dir / "config.json")["eos_token_id"] == [3, 2]


def test_a_configs_id_that_is_an_ordinary_word_is_no_stop(base, adapter):
    make_tokenizer(base)
    edit_json(base / "config.json", eos_token_id=40)
    assert load(llmconv.merge(**TUNED).output_dir).generation_config.eos_token_id == 2


@pytest.mark.parametrize("setting", ["truncation", "padding"])
def test_trainings_batch_settings_are_not_deployed(base, adapter, setting):
    make_tokenizer(adapter)
    core = tokenizers.Tokenizer.from_file("lora/tokenizer.json")
    core.enable_truncation(16) if setting == "truncation" else core.enable_padding(length=128)
    core.save("lora/tokenizer.json")
    merged = llmconv.merge(**TUNED).output_dir
    llmconv.convert(**TUNED)
    for folder in (merged, "trt_ckpt/tokenizer"):
        deployed = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
        assert len(deployed.encode("w1 " * 100).ids) == 100
    assert llmconv.validate(**TUNED, merged_dir=merged).verified
    core.save(f"{merged}/tokenizer.json")
    assert setting in llmconv.validate(**TUNED, merged_dir=merged).causes[0]


def test_a_damaged_tokenizer_is_not_left_out_in_silence(refused, base):
    (base / "tokenizer.json").write_text("{")
    assert "tokenizer.json" in refused("convert", "--model-dir", base)


def test_a_template_that_names_the_end_by_a_role_of_its_own(base, adapter):
    template, own = chat("{{ m.content }} {{ eot_token }} "), {"eot_token": "]]>"}
    make_tokenizer(adapter, extra_special_tokens=own, chat_template=template)
    merged = llmconv.merge(**TUNED).output_dir
    assert stops(merged) == {2, END}
    assert llmconv.validate(**TUNED, merged_dir=merged).verified


def test_a_template_that_only_a_processor_reads(base, adapter):
    make_tokenizer(adapter, ["]]>"])
    (adapter / "chat_template.json").write_text("{}")
    edit_json(adapter / "chat_template.json", chat_template=chat("{{ m.content }} ]]> "))
    merged = llmconv.merge(**TUNED).output_dir
    assert stops(merged) == {2, END}
    assert llmconv.validate(**TUNED, merged_dir=merged).verified
