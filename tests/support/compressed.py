"""Quantized folders that the real compressed-tensors scales, rounds, packs and describes."""

import torch
import transformers
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from support.models import load
from support.quantized import SAMPLES

_FUSED = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


def group(preset, targets=("Linear",), inputs=None, **weights):
    """One of compressed-tensors' presets, with changes to its weights and inputs."""
    stated = ct.preset_name_to_scheme(preset, list(targets)).model_dump()
    stated["weights"] |= weights
    if inputs:
        stated["input_activations"] |= inputs
    return ct.QuantizationScheme.model_validate(stated)


def make_compressed(folder, base, *groups, ignore=("lm_head",)):
    """A group with `actorder` is rounded by GPTQ, and any other to the nearest."""
    model = load(base)
    peaks = _input_peaks(model)
    by_name = {f"group_{index}": each for index, each in enumerate(groups)}
    config = ct.QuantizationConfig(config_groups=by_name, ignore=list(ignore))
    ct.apply_quantization_config(model, config)
    modules = {n: m for n, m in model.named_modules() if hasattr(m, "quantization_scheme")}
    largest = {}
    for name, module in modules.items():
        peak = module.weight.detach().abs().max()
        largest[_leader(name)] = max(largest.get(_leader(name), 0), peak)
    with torch.no_grad():
        for name, module in modules.items():
            _scale(module, largest[_leader(name)], peaks.get(name))
            if module.quantization_scheme.weights.actorder:
                _gptq(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    step = "GPTQ" if any(each.weights.actorder for each in groups) else "Quantization"
    write_recipe(folder, step)
    return folder


def write_recipe(folder, step):
    """The part of llm-compressor's record that names its method."""
    (folder / "recipe.yaml").write_text(f"stage:\n  modifiers:\n    {step}Modifier: {{}}\n")


def load_compressed(folder, dtype=torch.float32):
    """transformers' own reading of a folder. It rounds the inputs too."""
    options = {"dtype": dtype, "attn_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).eval()


def _leader(name):
    parent, _, leaf = name.rpartition(".")
    return parent, _FUSED.get(leaf, leaf)


def _input_peaks(model):
    peaks, names = {}, {module: name for name, module in model.named_modules()}

    def record(module, arguments):
        peaks[names[module]] = arguments[0].abs().max()

    hooks = [m.register_forward_pre_hook(record) for m in names if isinstance(m, torch.nn.Linear)]
    with torch.no_grad():
        model(input_ids=torch.tensor(SAMPLES))
    for hook in hooks:
        hook.remove()
    return peaks


def _scale(module, largest, input_peak):
    scheme, weight, whole = module.quantization_scheme, module.weight, None
    if hasattr(module, "weight_global_scale"):
        whole = module.weight_global_scale.copy_(generate_gparam(-largest, largest))
    shape = module.weight_scale.shape
    rows, columns = shape if len(shape) == 2 else (1, 1)
    if block := scheme.weights.block_structure:
        padding = (0, -weight.shape[1] % block[1], 0, -weight.shape[0] % block[0])
        weight = torch.nn.functional.pad(weight, padding)
    tiles = weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
    ends = tiles.amin((1, 3)), tiles.amax((1, 3))
    scale, zero = calculate_qparams(*ends, scheme.weights, global_scale=whole)
    module.weight_scale.copy_(scale.view(shape))
    if not scheme.weights.symmetric:
        module.weight_zero_point.copy_(zero.view(shape))
    if hasattr(module, "input_global_scale"):
        module.input_global_scale.copy_(generate_gparam(-input_peak, input_peak))
    elif hasattr(module, "input_scale"):
        scale, _ = calculate_qparams(-input_peak, input_peak, scheme.input_activations)
        module.input_scale.copy_(scale)


def _gptq(module):
    """Carry each column's error over to the rest, for inputs as correlated as a trained model's."""
    weight, seeded = module.weight, torch.Generator().manual_seed(0)
    width, numbers = weight.shape[1], module.quantization_scheme.weights
    x = torch.randn(width, width, generator=seeded) * torch.logspace(0, -2, width)
    hessian = x @ x.T
    hessian += 0.01 * hessian.diag().mean() * torch.eye(width)
    upper = torch.linalg.cholesky(torch.linalg.inv(hessian.double()), upper=True).float()
    scales = module.weight_scale, getattr(module, "weight_zero_point", None)
    whole = getattr(module, "weight_global_scale", None)
    for column in range(width):
        rounded = fake_quantize(weight, *scales, numbers, global_scale=whole)[:, column]
        error = (weight[:, column] - rounded) / upper[column, column]
        weight[:, column:] -= error[:, None] * upper[column, column:]
