import pytest

import tiny
from bmoe_conversion.allocation.runtime_memory import estimate_context_bytes, has_only_attention_layers
from bmoe_hf.replay.kv_cache import CACHE_ARGUMENT
from bmoe_kernels.layout import CHUNK_TOKENS


def test_each_further_token_costs_its_cache_and_a_column_of_the_mask():
    model = tiny.make_butterfly_model()
    output = model.generate(tiny.make_token_ids(1, 1), max_new_tokens=1, return_dict_in_generate=True)
    cache_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in output[CACHE_ARGUMENT].layers)
    config = model.config.text_config
    token_bytes = estimate_context_bytes(config, 8193) - estimate_context_bytes(config, 8192)
    assert token_bytes == cache_bytes + 2 * CHUNK_TOKENS


def test_sliding_window_bounds_the_cache():
    options = {"num_hidden_layers": 48, "head_dim": 128}
    full_bytes = estimate_context_bytes(tiny.make_source_config(**options), 100_000)
    assert estimate_context_bytes(tiny.make_source_config(sliding_window=128, **options), 100_000) < full_bytes / 3


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_hybrid_families_are_recognized(family):
    config = tiny.make_source_config(family)
    assert has_only_attention_layers(config) == (family not in ("jamba", "qwen3_next"))
    assert estimate_context_bytes(config, 100) > 0
