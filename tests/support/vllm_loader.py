"""Load folders with vLLM's own model classes, and compare them with the same model in floats.

    python vllm_loader.py    (vLLM's Python)

Each line of input is a JSON list: the float folder, a quantized one, and vLLM's `hf_overrides`.
Each line of output has every parameter's relative error, or what went wrong. No kernel is chosen or
run, so this works on any CPU. It patches the internals of vLLM 0.32.
"""

import json
import sys
import tempfile
import traceback
from contextlib import redirect_stdout
from unittest import mock

import torch
from vllm import distributed
from vllm.config import ModelConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe.oracle import fp8, int_wna16, nvfp4, unquantized
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import set_default_torch_dtype

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def choose_no_kernels():
    kernel = mock.MagicMock(__name__="none", **{"input_quant_key.return_value": None})
    choices = {
        linear.init_fp8_linear_kernel: kernel,
        linear.init_nvfp4_linear_kernel: kernel,
        linear.choose_mp_linear_kernel: kernel,
        fp8.select_fp8_moe_backend: (fp8.Fp8MoeBackend.TRITON, kernel),
        nvfp4.select_nvfp4_moe_backend: (nvfp4.NvFp4MoeBackend.VLLM_CUTLASS, kernel),
        int_wna16.select_wna16_moe_backend: (int_wna16.WNA16MoEBackend.MARLIN, kernel),
        unquantized.select_unquantized_moe_backend: (None, kernel),
    }
    modules = [module for name, module in sys.modules.items() if name.startswith("vllm.")]
    for chooser, choice in choices.items():
        for module in (each for each in modules if vars(each).get(chooser.__name__) is chooser):
            setattr(module, chooser.__name__, mock.Mock(return_value=choice))


def load(folder, overrides):
    config = EngineArgs(
        model=folder,
        hf_overrides=overrides,
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=128,
    ).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        if not distributed.model_parallel_is_initialized():
            meeting = f"file://{tempfile.mkdtemp()}/meeting"
            distributed.init_distributed_environment(1, 0, meeting, 0, "gloo")
            with mock.patch.object(ModelConfig, "is_moe", True):  # a later model may have experts
                distributed.ensure_model_parallel_initialized(1, 1)
        loader = DefaultModelLoader(config.load_config)
        model = loader.create_model(config, config.model_config)
        for parameter in model.parameters():  # what is not loaded stays NaN
            parameter.data.view(-1).view(torch.uint8).fill_(255)
        loader.load_weights(model, config.model_config)
    return model


def spread(scales, shape):
    for axis in (-1, -2):
        scales = scales.float().repeat_interleave(shape[axis] // scales.shape[axis], axis)
    return scales


def decoded(module, name):
    """The floats that a module's parameter stands for. vLLM has fused and stacked the matrices."""
    own = {key.removeprefix(name): value.data for key, value in module.named_parameters()}

    def by_part(scales, values):
        if values.ndim == 3:
            return spread(scales.reshape(len(values), -1, 1), values.shape)
        scales = scales.flatten()
        if scales[1:].isnan().all():  # the folder has the fused matrix, with one scale
            return scales[0]
        return scales.repeat_interleave(torch.tensor(module.output_partition_sizes))[:, None]

    if "_packed" in own:
        words, scales = own["_packed"], own["_scale"]
        if getattr(getattr(module, f"{name}_packed"), "is_transposed", False):
            words, scales = words.mT, scales.mT
        values = (words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(-2) - 8
        return values * spread(scales, values.shape)
    if "_scale_2" in own:
        values = E2M1[torch.stack([own[""] & 15, own[""] >> 4], -1).flatten(-2).long()]
        return values * spread(own["_scale"], values.shape) * by_part(own["_scale_2"], values)
    values, scales = own[""].float(), own.get("_scale_inv", own.get("_scale"))
    if scales is None:
        return values
    is_grid = scales.ndim == values.ndim
    return values * (spread(scales, values.shape) if is_grid else by_part(scales, values))


def compare(floats, quantized, overrides):
    expected, model, errors = load(floats, overrides), load(quantized, overrides), {}
    for name, parameter in expected.named_parameters():
        if not (right := parameter.float()).isnan().all():
            module, _, own = name.rpartition(".")
            wrong_by = (decoded(model.get_submodule(module), own) - right).norm(dim=-1)
            errors[name] = float((wrong_by / (right.norm(dim=-1) + 1e-9)).nan_to_num(1).max())
    scales = {name: p for name, p in model.named_parameters() if name.endswith("input_scale")}
    return errors | {name: 1.0 for name, p in scales.items() if p.flatten()[0].isnan()}


if __name__ == "__main__":
    choose_no_kernels()
    registry._run_in_subprocess = lambda inspect: inspect()  # saves an import for each class
    for line in sys.stdin:
        try:
            with redirect_stdout(sys.stderr):
                answer = {"errors": compare(*json.loads(line))}
        except Exception:
            answer = {"failure": traceback.format_exc()}
        print("ANSWER", json.dumps(answer), flush=True)
