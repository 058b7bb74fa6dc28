"""Running a trace that has attention, with the call's cache and mask."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from bmoe_hf._compat.paged_cache import find_paged_layer
from bmoe_hf.replay.expansion import Expansion, append_cached_states, prepare_expanded_layer
from bmoe_hf.replay.kv_cache import PreallocatedCacheLayer, prepare_cache_layer
from bmoe_hf.replay.sinks import AttentionFunction
from bmoe_kernels.cpu.attention.cache_view import find_batch_key_ranges, view_batched_cache, view_paged_cache
from bmoe_kernels.cpu.dtypes import FLOAT_DTYPE_CODES, KV_CACHE_DTYPE_CODES
from bmoe_kernels.cpu.replay import Replay


class AttentionTrace(NamedTuple):
    """The trace of a layer with attention.

    Attributes:
        replay: The layer's program.
        attention_function: `kernel_attention_forward` or an `eager` function, bound to its module and options.
        is_eager: Whether it is the family's `eager` one. The other reads masks as `sdpa` does.
        layer_index: The layer's index in the KV cache.
        expansion: For latent attention. The program then also writes the two tensors to cache, at its last addresses.
    """

    replay: Replay
    attention_function: AttentionFunction
    is_eager: bool
    layer_index: int
    expansion: Expansion | None

    def run(self, output: Tensor, addresses: list[int], cache: Cache | None, attention_mask: Tensor | None) -> None:
        """Compute the layer's `output` (batch_size, length, hidden_size), and update `cache`.

        `addresses` are those of `output`, the hidden states and the position embeddings.
        """
        cache_layer = _create_temporary_layer() if cache is None else prepare_cache_layer(cache, self.layer_index)
        cached_states = []
        if self.expansion is not None:
            cached_states = self.expansion.allocate_cached_states(len(output), output.shape[1], output.dtype)
            addresses = [*addresses, *map(Tensor.data_ptr, cached_states)]
            if cache_layer is not None and _try_latent_attention(
                self, cache_layer, cached_states, output, addresses, attention_mask
            ):
                return
        elif cache_layer is not None and _try_kernel_attention(self, cache_layer, output, addresses, attention_mask):
            return
        _run_attention_function(self, cache, cached_states, output, addresses, attention_mask)

    def try_paged_run(self, output: Tensor, addresses: list[int], arguments: Mapping[str, Any]) -> bool:
        """As `run`, for the packed sequences of continuous batching. `arguments` are those of the layer's call.

        Returns:
            False, without running the trace, if the kernels cannot read the cache.
        """
        paged_layer = find_paged_layer(arguments, self.layer_index)
        if paged_layer is None or self.expansion is not None:
            return False
        keys, values, _, token_offsets, _ = paged_layer
        token_count = token_offsets[-1]
        if keys.shape[1:] != self.replay.key_shape or values.shape[1:] != self.replay.value_shape:
            return False
        if output.shape[:2] != (1, token_count) or not keys.is_cpu or keys.dtype not in FLOAT_DTYPE_CODES:
            return False
        # A paged cache is float16 only if the model is, whose own forward would overflow too.
        self.replay.run_with_cache(token_count, addresses, view_paged_cache(*paged_layer))
        return True


def _create_temporary_layer() -> PreallocatedCacheLayer:
    layer = PreallocatedCacheLayer()
    layer.storage_dtype = torch.float32
    return layer


def _convert_mask(mask: Tensor, shape: tuple[int, int, int, int], is_eager: bool) -> np.ndarray | None:
    """Return the range of keys of each query, or None if `mask` does more than select one or does not have `shape`."""
    if mask.dtype is torch.bool:
        # An `eager` function adds a boolean mask to the scores.
        return None if is_eager else find_batch_key_ranges(mask, shape)
    if not mask.is_floating_point():
        return None
    is_attended = mask == 0
    if not (is_attended | (mask <= torch.finfo(mask.dtype).min)).all():
        return None
    # If a finite value is added to all of a query's scores, it attends to every key, unless it has a sink.
    if not (is_eager or is_attended.any(dim=-1).all()):
        return None
    return find_batch_key_ranges(is_attended, shape)


def _try_kernel_attention(
    trace: AttentionTrace,
    cache_layer: PreallocatedCacheLayer,
    output: Tensor,
    addresses: list[int],
    attention_mask: Tensor | None,
) -> bool:
    """Run the whole trace on the kernels, which append the keys and values to `cache_layer`.

    Returns:
        False, with the contents of `cache_layer` unchanged, if the kernels cannot read it or `attention_mask`.
    """
    replay = trace.replay
    batch_size, length, _ = output.shape
    dtype = output.dtype
    buffers = cache_layer.prepare_buffers(batch_size, replay.key_shape, replay.value_shape, dtype, length)
    if buffers is None or buffers.keys.dtype not in KV_CACHE_DTYPE_CODES:
        return False
    start = cache_layer.start
    stop = cache_layer.length + length
    key_ranges = None
    if attention_mask is not None:
        key_ranges = _convert_mask(attention_mask, (batch_size, 1, length, stop - start), trace.is_eager)
        if key_ranges is None:
            return False
    elif length > 1 and (trace.is_eager or stop - start > length):
        return False  # Without a mask, `eager` is not causal, and `sdpa` aligns the queries with the first keys.
    view = view_batched_cache(*buffers, start, stop, length, key_ranges)
    has_overflow = replay.run_with_cache(batch_size * length, addresses, view)
    if has_overflow and dtype is not torch.float16:
        cache_layer.widen_storage(dtype)
        return _try_kernel_attention(trace, cache_layer, output, addresses, attention_mask)
    cache_layer.commit_tokens(length)
    return True


def _try_latent_attention(
    trace: AttentionTrace,
    cache_layer: PreallocatedCacheLayer,
    cached_states: list[Tensor],
    output: Tensor,
    addresses: list[int],
    attention_mask: Tensor | None,
) -> bool:
    """As `_try_kernel_attention`, for a trace with an expansion. It writes `cached_states`, which are then appended."""
    assert trace.expansion is not None
    if not cache_layer.get_seq_length():
        has_run = _try_kernel_attention(trace, _create_temporary_layer(), output, addresses, attention_mask)
        if has_run:
            cache_layer.update(*cached_states)
        return has_run
    if output.shape[1] > 1 or cache_layer.is_sliding or cache_layer.storage_dtype is not None:
        return False
    expanded_layer = prepare_expanded_layer(cache_layer, trace.expansion, output.dtype)
    if expanded_layer is None or not _try_kernel_attention(trace, expanded_layer, output, addresses, attention_mask):
        return False
    append_cached_states(cache_layer, expanded_layer, cached_states)
    return True


def _run_attention_function(
    trace: AttentionTrace,
    cache: Cache | None,
    cached_states: list[Tensor],
    output: Tensor,
    addresses: list[int],
    attention_mask: Tensor | None,
) -> None:
    """Run the trace around Transformers' cache update and the attention function, which handle any cache and mask."""
    batch_size, length, _ = output.shape
    dtype = output.dtype
    expansion = trace.expansion
    if attention_mask is not None and attention_mask.dtype is dtype:
        attention_mask = attention_mask.float()

    def compute_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if cache is not None and expansion is None:
            key, value = cache.update(key.to(dtype), value.to(dtype), trace.layer_index)
        elif cache is not None and expansion is not None:
            cached_keys, cached_values = cache.update(cached_states[0], cached_states[1], trace.layer_index)
            if cached_keys.shape[2] != length:
                key, value = expansion.expand_states(cached_keys, cached_values)
        attention_output, _ = trace.attention_function(query, key.float(), value.float(), attention_mask)
        return attention_output

    trace.replay.run_with_attention(batch_size, length, addresses, compute_attention)
