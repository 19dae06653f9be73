"""Refuses a reference in which a LoRA has no effect, because its module is never called.

Some models multiply by a linear layer's weight themselves, as transformers 5 does with Mamba's
dt_proj. Training there leaves B at zero. Any other B was trained where the module was called.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import transformers

from llmconv.errors import InputError
from llmconv.hf.live.streaming import StreamedModel, is_unloaded
from llmconv.text import listing


@contextmanager
def refusing_bypassed_adapters(model: StreamedModel) -> Iterator[None]:
    """Watch the model while it runs inside the `with` block."""
    uncalled: dict[Any, str] = {
        module: name
        for name, module in model.module.named_modules()
        if hasattr(module, "lora_B") and any(factor.any() for factor in module.lora_B.parameters())
    }

    def see(module: Any, _: object) -> None:
        uncalled.pop(module, None)

    with ExitStack() as hooks:
        for module in uncalled:
            hooks.enter_context(module.register_forward_pre_hook(see))
        yield
    bypassed = [
        name
        for module, name in uncalled.items()
        if any(
            model.name_of(p) in model.order_of_use for p in filter(is_unloaded, module.parameters())
        )
    ]
    if bypassed:
        raise InputError(
            f"transformers {transformers.__version__} ignores part of the adapter, "
            "so there is no reference",
            found=f"the LoRA on {listing(bypassed, 3)}",
            cause="the model reads that weight without calling its module, which bypasses PEFT",
            fix="install the transformers that trained the adapter; or use the merged folder as "
            "--model-dir, without --adapter-dir",
        )
