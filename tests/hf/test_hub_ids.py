"""Hub ids, through the real client against a small Hub on localhost."""

import hashlib
import json
import os
import re
import shlex
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path

import pytest
from support.models import contents, edit_json, make_adapter
from support.processes import LLMCONV, run

import llmconv

COMMIT = "c0ffee" + "0" * 34
SECOND_COMMIT = "decaf" + "0" * 35


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        for kind in [kind for kind in self.server.faults if kind in f"{self.headers}{self.path}"]:
            if faults := self.server.faults[kind]:
                return self.answer(faults.pop(), Retry_After=0)
        listing = re.fullmatch(
            r"/api/models/org/(\w+)(?:/revision/(\w+))?", self.path.split("?")[0]
        )
        match = listing or re.fullmatch(r"/org/(\w+)/resolve/(\w+)/(.+)", self.path)
        if match and match[1] == "gated":
            return self.answer(401, X_Error_Code="GatedRepo")
        if not match or match[1] not in self.server.repos:
            return self.answer(404, X_Error_Code="RepoNotFound")
        commit = SECOND_COMMIT if match[1] == "second" else COMMIT
        if match[2] not in (None, "main", "v2", commit):
            return self.answer(404, X_Error_Code="RevisionNotFound")
        folder = self.server.repos[match[1]]
        if listing:
            files = [{"rfilename": path.name} for path in folder.iterdir()]
            return self.answer(
                200, json.dumps({"id": match[1], "sha": commit, "siblings": files}).encode()
            )
        data = (folder / match[3]).read_bytes()
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.answer(206, data[int(part[1]) : int(part[2]) + 1])
        if self.command == "GET":
            self.server.downloads.append(match[3])
        return self.answer(200, data, ETag=hashlib.sha1(data).hexdigest(), X_Repo_Commit=commit)

    do_HEAD = do_GET


@pytest.fixture
def hub(base, adapter, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.repos, server.downloads = {"base": base, "lora": adapter}, []
    server.faults = {}  # statuses to answer first, by a part of the request
    threading.Thread(target=server.serve_forever, daemon=True).start()
    environment = {
        k: v for k, v in os.environ.items() if not k.startswith("HF_") and "proxy" not in k.lower()
    }
    environment |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "cache"),
    }
    server.llmconv = lambda *words, **more: run(*LLMCONV, *words, env=environment | more)
    yield server
    server.shutdown()
    server.server_close()


def test_ids_give_the_same_output_and_fetch_only_what_is_needed(hub, base, adapter):
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="org/base")
    for unwanted in ("pytorch_model.bin", "model.onnx", "consolidated.safetensors"):
        (base / unwanted).write_text("large")
    llmconv.merge(model_dir=base, adapter_dir=adapter, output_dir="local")
    ran = hub.llmconv("merge", "--adapter-dir", "org/lora", "--revision", "v2")
    assert ran.returncode == 0, ran.stderr
    assert contents(Path("merged-bf16")) == contents(Path("local"))
    assert sorted(hub.downloads) == [
        "adapter_config.json",
        "adapter_model.safetensors",
        "config.json",
        "generation_config.json",
        "model.safetensors",
    ]
    assert json.loads(Path("merged-bf16/llmconv.json").read_text())["inputs"][0]["commit"] == COMMIT

    offline = hub.llmconv(
        "convert", "--model-dir", "org/base", "--revision", "v2", HF_HUB_OFFLINE="1"
    )
    assert offline.returncode == 0, offline.stderr
    assert "cached copy" in offline.stderr


@pytest.mark.slow
def test_each_hub_adapter_keeps_its_own_revision(hub, base):
    make_adapter(Path("second"), base, seed=5)
    hub.repos["second"] = Path("second").absolute()
    words = ["convert", "--model-dir", "org/base"]
    make_adapter(Path("local"), base, seed=6)
    for location in ("org/lora", Path("local").absolute(), "org/second"):
        words += ["--adapter-dir", location]
    assert hub.llmconv(*words).returncode == 0
    printed = shlex.split(llmconv.build(dry_run=True).next_command)
    revisions = [value for flag, value in pairwise(printed) if flag == "--adapter-revision"]
    assert revisions == [COMMIT, "", SECOND_COMMIT]
    assert hub.llmconv("convert", *printed[2:-2], "--dry-run").returncode == 0
    two = ["--adapter-revision", "v2"] * 2
    assert "3 adapters cannot take 2 revisions" in hub.llmconv(*words, *two).stderr


def test_headers_are_read_without_downloading_weights(hub):
    assert "GQA" in hub.llmconv("inspect", "org/base").stdout
    assert "rank" in hub.llmconv("convert", "--model-dir", "org/base", "--dry-run").stdout
    assert hub.llmconv("convert", "--model-dir", "org/base", "--tp-size", "3").returncode == 2
    assert hub.downloads == ["config.json"]


@pytest.mark.slow_except("*-hf auth login", "*-check the network")
@pytest.mark.parametrize(
    ("words", "settings", "code", "said"),
    [
        (["org/gated"], {}, 2, "hf auth login"),
        (["org/missing"], {}, 2, "no such repository"),
        (["org/base", "--revision", "v3"], {}, 2, "at revision v3"),
        (["org/base"], {"HF_HUB_OFFLINE": "1"}, 4, "check the network"),
    ],
)
def test_what_cannot_be_fetched(hub, words, settings, code, said):
    ran = hub.llmconv("convert", "--model-dir", *words, **settings)
    assert (ran.returncode, said in ran.stderr, "Traceback" in ran.stderr) == (code, True, False), (
        ran.stderr
    )


def test_a_busy_hub_is_asked_again(hub):
    hub.faults |= {"/api/models": [429, 503], "bytes=0-": [429]}
    ran = hub.llmconv("convert", "--model-dir", "org/base")
    assert (ran.returncode, hub.faults) == (0, {"/api/models": [], "bytes=0-": []}), ran.stderr
    hub.faults["/api/models"] = [429] * 99
    ran = hub.llmconv("inspect", "org/second")
    assert (ran.returncode, "limiting your requests" in ran.stderr) == (4, True)


@pytest.mark.parametrize("token", ["hf_test", ""])
def test_a_refused_download_blames_a_token_only_if_one_was_sent(hub, token):
    hub.faults["config.json"] = [403] * 99
    ran = hub.llmconv("inspect", "org/base", HF_TOKEN=token)
    assert (ran.returncode, "your Hub token" in ran.stderr) == (2, bool(token)), ran.stderr
    assert "hf auth login" in ran.stderr


@pytest.mark.slow
def test_the_revision_that_unsloth_wrote_is_ignored(hub, adapter):
    for revision, code in (("unsloth", 0), ("gone", 2)):
        edit_json(
            adapter / "adapter_config.json", base_model_name_or_path="org/base", revision=revision
        )
        ran = hub.llmconv("merge", "--adapter-dir", adapter, "--dry-run")
        assert ran.returncode == code, ran.stderr
    assert "--revision main" in ran.stderr
    assert hub.llmconv("merge", "--adapter-dir", adapter, "--revision", "main").returncode == 0
