import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bmoe_kernels import reference
from bmoe_kernels.cpu.attention.cache_view import find_key_ranges, view_batched_cache, view_paged_cache
from bmoe_kernels.cpu.dtypes import FLOAT_DTYPE_CODES, KV_CACHE_DTYPE_CODES
from bmoe_kernels.cpu.recording import Recorder
from bmoe_kernels.cpu.replay import Replay
from bmoe_kernels.cpu.steps import get_storage_key
from operands import compute_relative_error

ATTENTION_SCALE = 0.3


def record_attention(shapes, sinks=None):
    """Record attention alone. The input is the queries, keys and values, of `shapes` (heads, dim), concatenated."""
    with torch.inference_mode():
        x = torch.ones(1, sum(map(math.prod, shapes)))
        with Recorder([] if sinks is None else [sinks], [x]) as recorder:
            result = recorder.record_attention(*split_heads(x, shapes), ATTENTION_SCALE, sinks).clone()
        return Replay(recorder.steps, recorder.weight_keys, list(map(get_storage_key, [result, x])))


def split_heads(x, shapes):
    parts = x.split(list(map(math.prod, shapes)), dim=1)
    return [part.unflatten(1, (head_count, 1, dim)) for part, (head_count, dim) in zip(parts, shapes, strict=True)]


def split_tokens(x, shapes):
    """Return queries, keys and values (batch_size, heads, length, dim) for `x` (batch_size, length, features)."""
    parts = split_heads(x.flatten(0, 1), shapes)
    return [part[:, :, 0].unflatten(0, x.shape[:2]).transpose(1, 2) for part in parts]


def encode_states(states, dtype):
    return reference.quantize_kv_states(states) if dtype == torch.int8 else states.to(dtype)


def decode_states(stored):
    return reference.dequantize_kv_states(stored) if stored.dtype == torch.int8 else stored.float()


def make_causal_mask(token_count, key_count):
    return torch.ones(1, 1, token_count, key_count, dtype=torch.bool).tril(key_count - token_count)


def run_attention(x, shapes, view, sinks=None):
    """Return the output (batch_size, length, heads, value_dim), and whether the cache overflowed."""
    out = torch.empty(*x.shape[:2], shapes[0][0], shapes[2][1])
    addresses = (out.data_ptr(), x.data_ptr())
    return out, record_attention(shapes, sinks).run_with_cache(len(x) * x.shape[1], addresses, view)


def run_on_empty_cache(x, shapes, dtype=torch.float32):
    batch_size, length, _ = x.shape
    caches = [torch.empty(batch_size, head_count, length, dim, dtype=dtype) for head_count, dim in shapes[1:]]
    return run_attention(x, shapes, view_batched_cache(*caches, 0, length, length))


@given(
    batch_size=st.integers(1, 3),
    head_count=st.integers(1, 3),
    group_size=st.integers(1, 3),
    start=st.integers(0, 2),
    cached_count=st.integers(0, 210),
    key_dim=st.sampled_from([16, 5, 40]),
    value_dim=st.sampled_from([16, 5, 40]),
    has_sinks=st.booleans(),
    mask_kind=st.sampled_from([None, "window", "padding"]),
)
@pytest.mark.parametrize("token_count", [1, 2, 130])
@pytest.mark.parametrize("dtype", KV_CACHE_DTYPE_CODES)
def test_attention_matches_reference_and_appends_to_cache(
    dtype,
    token_count,
    batch_size,
    head_count,
    group_size,
    start,
    cached_count,
    key_dim,
    value_dim,
    has_sinks,
    mask_kind,
):
    shapes = [(head_count * group_size, key_dim), (head_count, key_dim), (head_count, value_dim)]
    key_count = cached_count + token_count
    stop = start + key_count
    x = torch.randn(batch_size, token_count, sum(map(math.prod, shapes)))
    queries, *new_states = split_tokens(x, shapes)
    caches = [encode_states(torch.randn(batch_size, head_count, stop + 2, dim), dtype) for dim in (key_dim, value_dim)]
    original_caches = [cache.clone() for cache in caches]
    mask = make_causal_mask(token_count, key_count).repeat(batch_size, 1, 1, 1)
    if mask_kind == "window":
        mask = mask.triu(cached_count - 20)
    elif mask_kind == "padding":  # Some queries attend to no key.
        mask &= torch.arange(key_count) >= torch.randint(key_count + 1, (batch_size, 1, 1, 1))
    sinks = torch.randn(head_count * group_size) if has_sinks else None

    view = view_batched_cache(*caches, start, stop, token_count, find_key_ranges(mask) if mask_kind else None)
    actual, has_overflow = run_attention(x, shapes, view, sinks)

    keys, values = (decode_states(cache[:, :, start:stop]) for cache in caches)
    torch.testing.assert_close(actual, reference.attention(queries, keys, values, mask, ATTENTION_SCALE, sinks))
    assert not has_overflow
    for cache, original, states in zip(caches, original_caches, new_states, strict=True):
        appended = cache[:, :, stop - token_count : stop]
        if dtype == torch.int8:  # A near tie can round to the other code.
            expected = decode_states(encode_states(states, dtype))
            assert compute_relative_error(decode_states(appended), expected) < 2e-3
        else:
            assert torch.equal(appended, states.to(dtype))
        original[:, :, stop - token_count : stop] = appended
        assert torch.equal(cache, original)


@pytest.mark.parametrize("dtype", FLOAT_DTYPE_CODES)
def test_paged_attention_matches_reference_for_each_sequence(dtype):
    shapes = [(4, 16), (2, 16), (2, 16)]
    token_offsets = [0, 1, 41, 44]
    slot_offsets = [0, 50, 170, 173]
    slots = torch.randperm(200)[:173]
    caches = [torch.randn(200, 2, 16).to(dtype) for _ in range(2)]
    x = torch.randn(1, 44, 128)
    actual, _ = run_attention(x, shapes, view_paged_cache(*caches, slots, token_offsets, slot_offsets))
    for index in range(3):
        tokens = slice(*token_offsets[index : index + 2])
        queries, new_keys, _ = split_tokens(x[:, tokens], shapes)
        keys, values = (cache[slots[slice(*slot_offsets[index : index + 2])]].transpose(0, 1)[None] for cache in caches)
        mask = make_causal_mask(queries.shape[2], keys.shape[2])
        assert torch.equal(keys[:, :, -queries.shape[2] :], new_keys.to(dtype))
        expected = reference.attention(queries, keys.float(), values.float(), mask, ATTENTION_SCALE)
        torch.testing.assert_close(actual[:, tokens], expected)


def test_attention_is_independent_of_chunks_and_other_sequences(monkeypatch):
    shapes = [(4, 16), (2, 16), (2, 16)]
    x = torch.randn(3, 150, 128)
    expected, _ = run_on_empty_cache(x, shapes)
    assert torch.equal(run_on_empty_cache(x[1:2], shapes)[0], expected[1:2])
    monkeypatch.setattr("bmoe_kernels.cpu.replay.CHUNK_TOKENS", 38)
    assert torch.equal(run_on_empty_cache(x, shapes)[0], expected)


@pytest.mark.parametrize("token_count", [1, 100])
def test_attention_handles_large_scores_and_propagates_nan(token_count):
    shapes = [(1, 8)] * 3
    x = torch.randint(-40, 40, (2, token_count, 24)).float()
    x[1, 0, 8] = torch.nan
    actual, _ = run_on_empty_cache(x, shapes)
    expected = reference.attention(*split_tokens(x, shapes), make_causal_mask(token_count, token_count), 0.3)
    assert compute_relative_error(actual[0], expected[0]) < 1e-4
    assert actual[1].isnan().all()


@pytest.mark.skipif(torch.float16 not in FLOAT_DTYPE_CODES, reason="this CPU cannot convert float16")
@pytest.mark.parametrize("column", [8, 23], ids=["key", "value"])
@pytest.mark.parametrize("value", [65519.0, -65520.0])
def test_float16_overflow_is_reported(column, value):
    x = torch.ones(1, 3, 24)
    x[0, 1, column] = value
    _, has_overflow = run_on_empty_cache(x, [(1, 8)] * 3, torch.float16)
    assert has_overflow == x.half().isinf().any()


def test_find_key_ranges_rejects_mask_with_gap():
    mask = torch.tensor([[0, 1, 1, 0], [0, 0, 0, 0], [1, 1, 1, 1]], dtype=torch.bool)
    assert find_key_ranges(mask).tolist() == [[1, 3], [0, 0], [0, 4]]
    mask[2, 2] = False
    assert find_key_ranges(mask) is None


@pytest.mark.parametrize("token_count", [1, 300])
def test_run_with_attention_passes_each_token_to_attention_function(token_count):
    shapes = [(2, 5), (2, 5), (2, 7)]
    x = torch.randn(token_count, 34)
    queries, keys, values = split_heads(x, shapes)
    actual = torch.empty_like(values)

    def combine_states(queries, keys, values):
        return (queries[..., :1] * keys[..., -1:] + values).transpose(1, 2)

    record_attention(shapes).run_with_attention(1, token_count, (actual.data_ptr(), x.data_ptr()), combine_states)
    assert torch.equal(actual, combine_states(queries, keys, values).transpose(1, 2))
