"""A double of Triton's tensorrtllm backend, as a backend written in Python. Real Triton runs it.

It reads the parameters and tensors that the real one reads, with the same defaults, and computes
with the doubled "engine". With DOUBLE_ENDLESS as the seed, it goes on until it is told to stop.
"""

import json
import os
import threading
import time
from pathlib import Path

import numpy as np
import torch
import triton_python_backend_utils as triton
from double_log import record, setting
from double_lora import adapted
from double_model import Model

_MANDATORY = ("tokenizer_dir", "xgrammar_tokenizer_info_path", "guided_decoding_backend")
_MODULES = (None, *(f"self_attn.{part}_proj" for part in "qkvo"))
_MODULES += ("mlp.gate_proj", "mlp.down_proj", "mlp.up_proj")


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        given = {key: value["string_value"] for key, value in config["parameters"].items()}
        assert given["gpt_model_type"] in ("inflight_batching", "inflight_fused_batching")
        assert all(key in given for key in _MANDATORY)
        assert triton.using_decoupled_model_transaction_policy(config)
        os.chdir(given["gpt_model_path"].encode())  # Triton's Python takes only ASCII as text
        folder, windows = Path(), given.get("max_attention_window_size")
        stored = json.loads((folder / "config.json").read_text())
        self.config, self.build = stored["pretrained_config"], stored["build_config"]
        windows = windows and [int(size) for size in windows.split(",")]
        self.model = Model(folder, self.config, windows).module
        self.repeats_prompt = given.get("exclude_input_in_output") != "true"
        self.adapters, self.stopped, self.lock = {None: {}}, set(), threading.Lock()

    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            threading.Thread(target=self._answer, args=(request, sender)).start()

    def _answer(self, request, sender):
        last = None
        try:
            tensors = {tensor.name(): tensor for tensor in request.inputs()}
            weights = tensors.pop("lora_weights", None)
            inputs = {name: tensor.as_numpy()[0].tolist() for name, tensor in tensors.items()}
            if inputs.get("stop"):
                assert request.request_id(), (
                    "Trying to stop a request but request ID is not provided"
                )
                self.stopped.add(request.request_id())
                last = triton.InferenceResponse([])
                return
            record("triton", **inputs)
            unsent = list(inputs["input_ids"]) if self.repeats_prompt else []
            for token in self._tokens(inputs, weights, request.request_id()):
                unsent.append(token)
                if inputs.get("streaming"):
                    sender.send(_response(unsent))
                    unsent = []
            last = _response(unsent)  # when streaming, it has no tokens
        except Exception as error:
            last = triton.InferenceResponse(error=triton.TritonError(repr(error)))
        finally:
            sender.send(last, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def _tokens(self, inputs, weights, request_id):
        ids, factors = list(inputs["input_ids"]), self._adapter(inputs, weights)
        assert inputs["input_lengths"] == len(ids) <= self.build["max_input_len"]
        if str(inputs.get("seed")) == setting("endless"):
            while request_id not in self.stopped:
                yield ids[-1]
                time.sleep(0.01)
            record("stopped")
            return
        words, ends = inputs.get("stop_words_list", ([], []))
        stops = [words[start:end] for start, end in zip([0, *ends], ends, strict=False) if end > 0]
        is_greedy = inputs.get("runtime_top_k") == 1 or not (
            inputs.get("runtime_top_k") or inputs.get("runtime_top_p")
        )
        chance = torch.Generator().manual_seed(inputs.get("seed", 0))
        for _ in range(min(inputs["request_output_len"], self.build["max_seq_len"] - len(ids))):
            with self.lock, adapted(self.model, factors):
                logits = self.model(torch.tensor([ids])).logits[0, -1]
            odds = (logits / inputs.get("temperature", 1)).softmax(0)
            ids.append(int(odds.argmax() if is_greedy else odds.multinomial(1, generator=chance)))
            if ids[-1] == inputs.get("end_id"):  # it is left out, but a stop word is not
                return
            yield ids[-1]
            if any(ids[-len(stop) :] == stop for stop in stops):
                return

    def _adapter(self, inputs, weights):
        """Return the factors of the request's task. Weights without a task are ignored."""
        task = inputs.get("lora_task_id")
        if task not in self.adapters:
            assert weights is not None, f"LoRA task {task} not found in cache"
            (rows,), factors = torch.from_dlpack(weights.to_dlpack()).clone(), {}
            assert rows.dtype == getattr(torch, self.config["dtype"])
            for row, (number, layer, rank) in zip(rows, inputs["lora_config"], strict=True):
                name = f"model.layers.{layer}.{_MODULES[number]}"
                outputs, width = self.model.get_submodule(name).weight.shape
                down, up = row[: rank * width], row[rank * width :][: outputs * rank]
                factors[name] = down.reshape(rank, width), up.reshape(outputs, rank)
            self.adapters[task] = factors
        return self.adapters[task]


def _response(ids):
    outputs = {"output_ids": [[ids]], "sequence_length": [[len(ids)]]}
    return triton.InferenceResponse(
        [triton.Tensor(name, np.array(value, np.int32)) for name, value in outputs.items()]
    )
