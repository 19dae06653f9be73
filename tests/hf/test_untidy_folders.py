"""Folders as people have them: untidy ones give the same output, and broken ones a clear error."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.models import (
    contents,
    edit_json,
    edited_tensors,
    load,
    lora,
    make_adapter,
    make_model,
    read_json,
)

import llmconv

WEIGHTS, ADAPTER = "model.safetensors", "adapter_model.safetensors"


def shard(base, save=save_file, suffix="safetensors", index="model.safetensors.index.json"):
    tensors = load_file(base / WEIGHTS)
    files = {name: f"part-{number % 3}.{suffix}" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        save({name: tensors[name] for name in tensors if files[name] == file}, base / file)
    (base / index).write_text(json.dumps({"weight_map": files}))
    (base / WEIGHTS).unlink()


def sharded(base, adapter):
    shard(base)


def sharded_pickles(base, adapter):
    shard(base, torch.save, "bin", "pytorch_model.bin.index.json")


def pickles(base, adapter, **settings):
    torch.save(
        load(base).bfloat16().state_dict(), base / "pytorch_model.bin", **settings
    )  # with the tied head
    strided = {name: t.T.contiguous().T for name, t in load_file(adapter / ADAPTER).items()}
    torch.save(strided, adapter / "adapter_model.bin", **settings)
    (base / WEIGHTS).unlink()
    (adapter / ADAPTER).unlink()


def old_pickles(base, adapter):
    pickles(base, adapter, _use_new_zipfile_serialization=False)


def hub_cache_links(base, adapter):
    shard(base)
    (base.parent / "blobs").mkdir()
    for number, file in enumerate([*base.iterdir(), *adapter.iterdir()]):
        file.rename(base.parent / "blobs" / str(number))
        file.symlink_to(f"../blobs/{number}")


def without_prefix(base, adapter):
    for file, prefix in ((base / WEIGHTS, "transformer."), (adapter / ADAPTER, "transformer.")):
        with edited_tensors(file) as tensors:
            for name in list(tensors):
                tensors[name.replace(prefix, "", 1)] = tensors.pop(name)


def old_buffers(base, adapter):
    with edited_tensors(base / WEIGHTS) as tensors:
        tensors["transformer.h.0.attn.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.uint8)
        tensors["transformer.h.0.attn.masked_bias"] = torch.tensor(-1e4)
        tensors["transformer.h.0.attn.rotary_emb.inv_freq"] = torch.ones(4)


def only_the_tied_head(base, adapter):
    with edited_tensors(base / WEIGHTS) as tensors:
        tensors["lm_head.weight"] = tensors.pop("transformer.wte.weight")


def leftovers(base, adapter):
    for folder in (base, adapter):
        (folder / "checkpoint-5").mkdir()
        for name in (
            "optimizer.pt",
            "training_args.bin",
            ".DS_Store",
            f"._{WEIGHTS}",
            "._config.json",
            "consolidated.safetensors",
        ):
            (folder / name).write_bytes(b"\0\5\26\7 junk")


def windows_text(base, adapter):
    for file, encoding in (
        (base / "config.json", "utf-8-sig"),
        (adapter / "adapter_config.json", "utf-16"),
    ):
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode(encoding))


def no_architectures(base, adapter):
    edit_json(base / "config.json", "architectures")


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    base = make_model(folder / "base", "gpt2")
    make_adapter(folder / "lora", base, lora(trainable_token_indices=[5, 9]))
    llmconv.merge(adapter_dir=folder / "lora", output_dir=folder / "merged")
    llmconv.convert(model_dir=base, output_dir=folder / "converted", tp_size=2)
    return folder


@pytest.mark.slow_except("sharded_pickles", "without_prefix", "windows_text")
@pytest.mark.parametrize(
    "untidy",
    [
        sharded,
        sharded_pickles,
        pickles,
        old_pickles,
        hub_cache_links,
        without_prefix,
        old_buffers,
        only_the_tied_head,
        leftovers,
        windows_text,
        no_architectures,
    ],
)
def test_an_untidy_folder_gives_the_same_output(cli, clean, untidy):
    home = Path("my [v2] modèles's")
    base, adapter = (shutil.copytree(clean / name, home / name) for name in ("base", "lora"))
    untidy(base, adapter)
    cli("merge", "--model-dir", base, "--adapter-dir", adapter, "--output-dir", home / "a/b")
    assert contents(home / "a/b") == contents(clean / "merged")
    cli("convert", "--model_dir", base, "--tp_size=2")
    assert contents(Path("trt_ckpt")) == contents(clean / "converted")
    assert str(base) in cli("inspect", base).out
    cli("validate", "--model-dir", base, "--adapter-dir", adapter, "--merged-dir", clean / "merged")


def test_a_stored_head_that_differs_is_kept(cli, clean):
    base = shutil.copytree(clean / "base", Path("base"))
    with edited_tensors(base / WEIGHTS) as tensors:
        tensors["lm_head.weight"] = head = tensors["transformer.wte.weight"].flip(0)
    assert (
        "stores another" in cli("merge", "--model-dir", base, "--adapter-dir", clean / "lora").err
    )
    assert read_json(Path("merged-bf16/config.json"))["tie_word_embeddings"] is False
    cli("convert", "--model-dir", base)
    assert load_file("trt_ckpt/rank0.safetensors")["lm_head.weight"].equal(head)


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("code ran",)


def replace_weights(base, data):
    (base / WEIGHTS).write_bytes(data)


def lose_shard(base):
    shard(base)
    (base / "part-1.safetensors").unlink()


def escaping_shard(base):
    shard(base)
    edit_json(
        base / "model.safetensors.index.json", weight_map={"lm_head.weight": "../part.safetensors"}
    )


def lose_tensor(base):
    with edited_tensors(base / WEIGHTS) as tensors:
        del tensors["model.norm.weight"]


def still_wrapped(base):
    live = make_adapter(base.parent / "wrapped", base)
    save_file(live.model.state_dict(), base / "new")
    (base / "new").rename(base / WEIGHTS)


def trainer_output(base):
    base.rename("moved")
    (base / "checkpoint-90").mkdir(parents=True)
    Path("moved").rename(base / "checkpoint-1000")


def pickled_code(base):
    (base / WEIGHTS).unlink()
    torch.save({"weight": RunsCode()}, base / "pytorch_model.bin")


def broken_link(base):
    (base / WEIGHTS).unlink()
    (base / WEIGHTS).symlink_to("../blobs/gone")


BROKEN = {
    "Git LFS pointer": lambda base: replace_weights(
        base, b"version https://git-lfs.github.com/spec/v1\n"
    ),
    "is truncated": lambda base: replace_weights(base, (base / WEIGHTS).read_bytes()[:-1]),
    "not a safetensors file": lambda base: replace_weights(base, b"<!DOCTYPE html><html>"),
    "limit is 100,000,000": lambda base: replace_weights(
        base, (1 << 40).to_bytes(8, "little") + b"{}"
    ),
    "no part-1.safetensors": lose_shard,
    "outside its folder": escaping_shard,
    "no model.norm.weight": lose_tensor,
    "still wrapped": still_wrapped,
    "latest is base/checkpoint-1000": trainer_output,
    "never runs": pickled_code,
    "link to a file that is gone": broken_link,
    "no weights file": lambda base: (base / WEIGHTS).unlink(),
    "not valid JSON": lambda base: (base / "config.json").write_text('{"a": 1,}'),
    "JSON object": lambda base: (base / "config.json").write_text("[]"),
    "limit of 32 levels": lambda base: (base / "config.json").write_text("[" * 100_000),
    "limit of 4096": lambda base: edit_json(base / "config.json", num_hidden_layers=10**9),
    "expected [131, 64]": lambda base: edit_json(base / "config.json", hidden_size=64),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_model_names_its_cause(refused, base, adapter, cause):
    BROKEN[cause](base)
    assert cause in refused("convert", "--model-dir", "base")
    assert cause in refused("merge", "--model-dir", "base", "--adapter-dir", adapter)


def test_mixed_up_folders(cli, refused, base, adapter):
    assert "is a PEFT adapter, not" in refused("convert", "--model-dir", adapter)
    assert "not a PEFT adapter" in refused("merge", "--model-dir", base, "--adapter-dir", base)
    assert "llmconv convert --model-dir" in refused("build", "--checkpoint-dir", base)
    assert "is a file" in refused("convert", "--model-dir", base / "config.json")
    assert "does not exist" in refused("convert", "--model-dir", "./nowhere")
    cli("convert", "--model-dir", base)
    assert "is a TensorRT-LLM checkpoint, not" in refused(
        "validate", "--model-dir", base, "--engine-dir", "trt_ckpt"
    )


def test_an_unknown_family_lists_the_known_ones(refused, base):
    edit_json(base / "config.json", model_type="mamba")
    assert "gpt2, gpt_bigcode, gpt_neo" in refused("convert", "--model-dir", base)


def test_a_model_with_an_adapter_in_its_folder(cli, refused, base, adapter):
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    assert "both a model and an adapter" in refused("convert", "--model-dir", base)
    cli("convert", "--model-dir", base, "--adapter-dir", "base")


def test_a_mistyped_home_folder(refused):
    assert "does not exist" in refused("convert", "--model-dir", "~models/llama")
