"""The KV cache's pools and the LoRA cache, for the sizes of real models."""

import pytest
from support.checkpoints import planned

from llmconv import MachineError
from llmconv.build.toolchain import check_machine
from llmconv.trtllm.lora import MODULES
from llmconv.trtllm.lora_cache import lora_sizes

pytestmark = pytest.mark.any_libraries

GEMMA_3_27B = {"num_hidden_layers": 62, "llmconv_attention_windows": [1024] * 5 + [131072]}
EVERY_MODULE = [name for name, _ in MODULES.values()]


def test_each_window_size_gets_the_same_bytes_so_the_fullest_pool_decides():
    def tokens(options=None, **changes):
        return planned(options, **changes).kv_cache.tokens_in(80 << 30, 16 << 30)

    one_pool = tokens(num_hidden_layers=62)
    assert tokens(**GEMMA_3_27B) / one_pool == pytest.approx(62 / (2 * 52), abs=1e-4)
    assert tokens({"max_seq_len": 1024}, **GEMMA_3_27B) == one_pool
    assert tokens(num_hidden_layers=62, llmconv_attention_windows=[4096, 8192]) == one_pool


def test_a_server_starts_once_each_pool_holds_its_window():
    per_layer = 2 * 8 * 128 * 2
    assert planned().kv_cache.bytes_to_start == 32 * 8192 * per_layer
    assert (
        planned(llmconv_attention_windows=[4096]).kv_cache.bytes_to_start == 32 * 4096 * per_layer
    )
    assert planned(**GEMMA_3_27B).kv_cache.bytes_to_start == 2 * 10 * 8192 * per_layer


def test_the_build_refuses_only_a_sequence_that_cannot_fit_whatever_the_activations(
    doubles, caplog
):
    doubles.set(mebibytes=16000)  # 16.8 GB, for 16 GB of weights and 1.07 GB of KV cache
    with pytest.raises(MachineError, match="one sequence of 8192 tokens does not fit"):
        check_machine(planned())
    check_machine(planned({"max_seq_len": 4096}))
    assert "so the server may not start" in caplog.text


@pytest.mark.parametrize(
    ("tp_size", "rank", "batch_size", "unit_values", "adapters"),
    [
        (1, 16, 8, 4 * 5120, 8),  # k_proj has 4096 + 1024 values, and the MLP 4096 + 14336
        (1, 16, 2, 4 * 5120, 2),
        (1, 16, 256, 4 * 5120, 8),
        (1, 64, 8, 4 * 5120, 3),
        (1, 512, 8, 4 * 5120, 1),
        (8, 64, 8, 2 * 4224, 8),
    ],
)
def test_the_lora_cache_of_llama_3_8b(tp_size, rank, batch_size, unit_values, adapters):
    sizes = lora_sizes(planned(tp_size=tp_size).config, rank, EVERY_MODULE)
    cache, units = sizes.cache_for(batch_size), rank * 7 * 32 * adapters
    assert (cache.max_adapter_size, cache.num_device_module_layer) == (rank, units)
    assert sizes.gpu_bytes(cache) == units * unit_values * 2
    assert cache.num_host_module_layer == max(units, 2**30 // (unit_values * 2))
