"""Continuous batching. These tests also fail if Transformers changes the internals that `_compat.paged_cache` reads."""

import pytest
import torch
import transformers
from packaging.version import Version
from transformers import GenerationConfig
from transformers.generation.continuous_batching import continuous_api

from bmoe_hf._compat.paged_cache import enable_bfloat16_paged_cache
from tiny import make_token_ids

pytestmark = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"), reason="an earlier paged cache is not replayed"
)

GREEDY = {"max_new_tokens": 5, "do_sample": False}


def generate_continuously(model, prompts):
    """Return each prompt's new tokens, and the cache. A prompt is split across batches, and across pages."""
    config = transformers.ContinuousBatchingConfig(page_size=8, num_blocks=32, max_batch_tokens=24)
    generation_config = GenerationConfig(eos_token_id=-1, **GREEDY)
    with model.continuous_batching_context_manager(generation_config, continuous_batching_config=config) as manager:
        request_ids = [manager.add_request(prompt) for prompt in prompts]
        results = [manager.get_result(timeout=600) for _ in prompts]
        cache = manager.batch_processor.cache
    tokens_by_request = {result.request_id: result.generated_tokens for result in results}
    return [tokens_by_request[request_id] for request_id in request_ids], cache


@pytest.mark.parametrize(
    ("family", "is_replayed", "cache_dtype"),
    [
        ("granitemoe", True, torch.float32),
        ("granitemoe", True, torch.bfloat16),
        ("gpt_oss", False, torch.bfloat16),
        ("deepseek_v3", False, torch.float32),
    ],
)
def test_continuous_batching_matches_generate(
    family, is_replayed, cache_dtype, make_trellis_model, replay_calls, monkeypatch
):
    monkeypatch.setattr(continuous_api, "PagedAttentionCache", continuous_api.PagedAttentionCache)
    if cache_dtype == torch.bfloat16:
        enable_bfloat16_paged_cache()
    model = make_trellis_model(family)
    prompts = [make_token_ids(1, length, seed=length)[0].tolist() for length in (3, 37, 10)]
    prompts.append(prompts[1][:20])
    actual, cache = generate_continuously(model, prompts)
    assert cache.dtype == cache_dtype
    assert set(replay_calls) == ({"prefill", "decode"} if is_replayed else set())
    options = GREEDY | {"eos_token_id": None, "cache_config": {"dtype": cache_dtype}}
    assert actual == [model.generate(torch.tensor([prompt]), **options)[0, -5:].tolist() for prompt in prompts]
