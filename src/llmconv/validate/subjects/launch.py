"""Starts the child process that runs TensorRT-LLM, and reads back what it computed."""

import os
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from llmconv.errors import InputError, MachineError, RunError
from llmconv.events import note
from llmconv.files.documents import Json, json_bytes
from llmconv.trtllm.log import UNFUSED, explain
from llmconv.trtllm.machine import GET_MPI, GPU, find_program
from llmconv.trtllm.process import run_logged
from llmconv.validate.golden.file import Golden
from llmconv.validate.golden.trace import Recorder, SubjectOutput, shared_length
from llmconv.validate.subjects.folder import FolderSubject

_CHILD = "llmconv.validate.subjects.trtllm_child"
USUAL_CACHE_SHARE = 0.5  # of free GPU memory; logits are allocated later, and need room too


@dataclass(frozen=True)
class Launch:
    gpus: list[GPU]
    timeout: float
    launcher: list[str]


def mpirun(ranks: int) -> list[str]:
    program = find_program("mpirun")
    if program is None:
        raise MachineError(f"an engine of {ranks} ranks needs mpirun", fix=GET_MPI)
    as_root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
    return [program, *as_root, "--oversubscribe", "-n", str(ranks)]


def run_in_child(
    subject: FolderSubject, golden: Golden, job: Json, launch: Launch, notes: list[str]
) -> SubjectOutput:
    prompts, requests = golden.rows.prompts, _requests(subject, golden)
    if skipped := len(prompts) - len(requests):
        notes = [
            *notes,
            f"{skipped} of {len(prompts)} prompts are too long for the subject, and were skipped.",
        ]
    scratch = Path(tempfile.mkdtemp(prefix="llmconv-"))  # kept after a failure, for its log
    log, job_file = scratch / "runner.log", scratch / "job.json"
    path = str(subject.folder.path("config.json").parent.resolve())
    job_file.write_bytes(json_bytes(job | {"path": path, "requests": requests}))
    note(f"running {len(requests)} prompts in TensorRT-LLM; the log is {log}")
    arguments = [*launch.launcher, sys.executable, "-m", _CHILD, str(job_file)]
    # `python -m` imports from its working directory, which must not be the user's.
    status = run_logged(arguments, log, launch.timeout, folder=scratch)
    _refuse_lost_windows(subject, golden, log)

    recorder, tokens = golden.recorder(), {}
    for request in requests:
        file = scratch / f"{request['index']}.npz"
        if status != 0 or not file.exists():
            raise explain("TensorRT-LLM's runtime", status, log)
        with np.load(file) as saved:
            answer = dict(saved)
        if fault := _fault(answer, request, job):
            raise RunError(
                f"TensorRT-LLM did not return what was asked for; the full log is {log}",
                found=fault,
                fix="use TensorRT-LLM 1.2.1, or build with `-- --gather_all_token_logits`",
            )
        tokens[request["index"]] = answer["tokens"].tolist()
        _record(recorder, request["index"], answer)
    shutil.rmtree(scratch)
    gpus = launch.gpus
    ran_on = f"the {gpus[0].name}" if len(gpus) == 1 else f"{len(gpus)} x {gpus[0].name}"
    lengths = [len(prompts[index].ids) for index in tokens]
    return SubjectOutput(recorder.trace(), ran_on, lengths, tokens, notes=tuple(notes))


def _requests(subject: FolderSubject, golden: Golden) -> list[Json]:
    limits = subject.limits(golden.facts)
    requests = [
        {
            "index": index,
            "ids": prompt.ids,
            "new_tokens": min(len(prompt.continuation), limits.max_total - len(prompt.ids)),
            "first_scored": prompt.scored.start,
        }
        for index, prompt in enumerate(golden.rows.prompts)
        if len(prompt.ids) <= min(limits.max_prompt, limits.max_total - 1)
    ]
    if not requests:
        raise InputError(
            f"no prompt of the golden file fits {subject.folder.label}, "
            f"which takes {limits.max_prompt} tokens",
            fix="record the golden file with shorter --prompts, or validate with --model-dir",
        )
    return requests


def _refuse_lost_windows(subject: FolderSubject, golden: Golden, log: Path) -> None:
    """Refuse a run that fell back to unfused attention. It ignores windows on long prompts."""
    longest = subject.limits(golden.facts).max_total - 1
    if not any(size and size < longest for size in golden.facts.windows):
        return
    lines = log.read_text(errors="replace").splitlines()
    if line := next((line for line in lines if UNFUSED in line), None):
        raise RunError(
            f"TensorRT-LLM has no fused attention for this model here; the full log is {log}",
            found=line[:300],
            cause="long prompts then ignore the model's attention windows",
            fix="use another GPU, or an engine with --max-input-len at the smallest window, "
            "built with -- --context_fmha disable",
        )


def _fault(answer: Json, request: Json, job: Json) -> str | None:
    if len(answer["tokens"]) != request["new_tokens"]:
        return f"{len(answer['tokens'])} tokens, expected {request['new_tokens']}"
    if job["logits"] and not len(answer.get("generation", ())):
        return "no generation logits"
    scored = len(request["ids"]) - request["first_scored"]
    if (job["needs_context"] or "context" in answer) and len(answer.get("context", ())) != scored:
        return "no context logits, or too few"
    return None


def _record(recorder: Recorder, index: int, answer: Json) -> None:
    prompt = recorder.rows.prompts[index]
    if "generation" in answer:
        # Row k produced token k, so row 0 is the prompt's last position. After the first differing
        # token, the two models continue different texts and cannot be compared.
        agreed = shared_length(answer["tokens"].tolist(), prompt.continuation)
        recorder.add_logits(index, len(prompt.ids) - 1, answer["generation"][: agreed + 1])
    if "context" in answer:
        recorder.add_logits(index, prompt.scored.start, answer["context"])
