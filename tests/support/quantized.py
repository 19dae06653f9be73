"""Models whose shapes every scheme takes, and two readings of quantized weights."""

import json

import torch

from llmconv.files.folders import local_folder
from llmconv.validate.stored.simulation import rounding_activations
from llmconv.validate.subjects.merged import MergedSubject
from support.models import FAMILIES, make_model

SAMPLES = torch.randint(3, 131, (6, 48), generator=torch.Generator().manual_seed(5)).tolist()


def make_quantizable(folder, family="llama", **settings):
    """Hidden 128, MLP 256 and heads of 32, with logits as mild as a trained model's."""
    widths = {key: 256 for key in ("intermediate_size", "ffn_dim") if key in FAMILIES[family]}
    widths |= {"intermediate_size": 512} if family == "gpt_neox" else {}
    widths |= {"head_dim": 32} if "head_dim" in FAMILIES[family] else {}
    widths |= {"num_attention_heads": 2} if family in ("falcon", "gpt_bigcode") else {}
    return make_model(folder, family, std=0.07, **{"hidden_size": 128} | widths | settings)


def write_samples(path, samples=SAMPLES):
    path.write_text("\n".join(map(json.dumps, samples)))
    return path


def int4_matrix(tensors, module):
    """A reading of a checkpoint's codes that owes nothing to llmconv."""
    packed, scales = (tensors[f"{module}.{kind}"] for kind in ("weight", "weights_scaling_factor"))
    nibbles = torch.stack([packed.view(torch.uint8) % 16, packed.view(torch.uint8) // 16], 1)
    codes = (nibbles.flatten(0, 1).float() + 8) % 16 - 8
    return codes * scales.repeat_interleave(codes.shape[1] // scales.shape[1], 1)


def simulated_logits(folder, ids, prepare=lambda model: None):
    """What validate computes for a quantized folder. `prepare` may add hooks to its model."""
    subject = MergedSubject(local_folder(folder))
    live = subject._model.rounded_to("float32")
    prepare(live.module)
    with torch.no_grad(), rounding_activations(live, *subject.decoded):
        return live.module(input_ids=ids).logits


def folder_matrix(tensors, module):
    """The float32 matrix that a module of a quantized folder stands for."""
    own = {
        name[len(module) + 1 :]: t for name, t in tensors.items() if name.startswith(module + ".")
    }
    codes = own.get("weight_packed", own.get("weight"))
    nibbles = torch.stack([codes.view(torch.uint8) % 16, codes.view(torch.uint8) // 16]).long()
    if "weight_packed" in own:
        values = nibbles.permute(1, 2, 0).flatten(1) - 8
    elif "weight_scale_2" in own:
        e2m1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        values = (
            torch.cat([e2m1, -e2m1])[nibbles.permute(1, 2, 0).flatten(1)] * own["weight_scale_2"]
        )
    elif codes.dtype == torch.uint8:
        values = (nibbles.transpose(0, 1).flatten(0, 1) + 8) % 16 - 8
    else:
        values = codes.float()
    scales = torch.atleast_2d(own.get("weight_scale", own.get("weight_scale_inv"))).float()
    for axis in (0, 1):
        scales = scales.repeat_interleave(values.shape[axis] // scales.shape[axis], axis)
    return values * scales * own.get("pre_quant_scale", 1)
