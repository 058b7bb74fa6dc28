"""Describing the tensors of a KV cache and an attention mask to the kernel."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...layout import KV_SCALE_BYTES, count_full_stages
from ..dtypes import KV_CACHE_DTYPE_CODES
from ..jit import Array, jit_entry_point
from .operands import CACHE_LAYOUT_WIDTH, FIRST_TOKEN, KEY_COUNT, TOKEN_COUNT

_NO_KEY_RANGES = np.empty((0, 2), np.int64)
_NO_SLOTS = np.empty(0, np.int64)


class CacheView(NamedTuple):
    """The arguments of `run_program` that `AttentionOperands` describes. It does not keep the cache's tensors alive."""

    layouts: Array  # (attention instructions, CACHE_LAYOUT_WIDTH) int64
    sequences: Array
    key_ranges: Array
    slots: Array

    def select_tokens(self, start: int, stop: int) -> "CacheView":
        """Return the view for a chunk of the new tokens, whose predecessors are already in the cache."""
        first_tokens = self.sequences[:, FIRST_TOKEN]
        stop_tokens = first_tokens + self.sequences[:, TOKEN_COUNT]
        sequences = self.sequences.copy()
        sequences[:, FIRST_TOKEN] = np.maximum(first_tokens, start) - start
        sequences[:, TOKEN_COUNT] = np.minimum(stop_tokens, stop) - np.maximum(first_tokens, start)
        sequences[:, KEY_COUNT] -= np.maximum(stop_tokens - stop, 0)
        return self._replace(sequences=sequences[sequences[:, TOKEN_COUNT] > 0], key_ranges=self.key_ranges[start:stop])


#: For a program without attention.
EMPTY_CACHE_VIEW = CacheView(
    np.empty((0, CACHE_LAYOUT_WIDTH), np.int64), np.empty((0, 5), np.int64), _NO_KEY_RANGES, _NO_SLOTS
)


def _describe_layout(keys: Tensor, values: Tensor, slot_stride: int, head_stride: int) -> Array:
    """Return the `layouts` of a program with one attention."""
    dtype = keys.dtype
    stage_counts = (0, 0)
    if dtype is torch.int8:
        key_dim = keys.shape[-1] - KV_SCALE_BYTES
        value_dim = values.shape[-1] - KV_SCALE_BYTES
        stage_counts = (count_full_stages(key_dim), count_full_stages(value_dim))
    layout = (keys.data_ptr(), values.data_ptr(), KV_CACHE_DTYPE_CODES[dtype], slot_stride, head_stride, *stage_counts)
    return np.array([layout], np.int64)


@functools.lru_cache(maxsize=4)  # The layers of a model need the same table.
def _list_batch_sequences(batch_size: int, token_count: int, batch_stride: int, start: int, stop: int) -> Array:
    rows = [
        (index * token_count, token_count, index * batch_stride + start, stop - start, token_count)
        for index in range(batch_size)
    ]
    return np.array(rows, np.int64)


def view_batched_cache(
    keys: Tensor, values: Tensor, start: int, stop: int, token_count: int, key_ranges: Array | None = None
) -> CacheView:
    """Describe a cache whose sequences have the same length. The caller must have checked its shapes and dtype.

    Args:
        keys: Contiguous, of shape (batch_size, heads, capacity, key_dim) and a dtype in KV_CACHE_DTYPE_CODES. With
            int8, the last dimension is that of `reference.quantize_kv_states`.
        values: As `keys`, with value_dim.
        start: The first position to attend to.
        stop: The end of the new tokens, which the kernel writes.
        token_count: The number of new tokens in each sequence.
        key_ranges: From `find_key_ranges`, relative to `start`. By default, attention is causal.
    """
    batch_size, head_count, capacity, _ = keys.shape
    return CacheView(
        _describe_layout(keys, values, 1, capacity),
        _list_batch_sequences(batch_size, token_count, head_count * capacity, start, stop),
        _NO_KEY_RANGES if key_ranges is None else key_ranges,
        _NO_SLOTS,
    )


def view_strided_states(
    keys: Tensor, values: Tensor, token_count: int, key_ranges: Array | None
) -> tuple[Tensor, Tensor, CacheView]:
    """Describe float states (batch_size, heads, length, dim) that already end with the `token_count` new tokens.

    Returns:
        The tensors that the view reads, which are copies unless the states are the first tokens of contiguous buffers,
        and the view.
    """
    batch_size, head_count, length, _ = keys.shape
    capacity = keys.stride(1) // keys.shape[3]
    for states in (keys, values):
        width = states.shape[3]
        if states.stride() != (head_count * capacity * width, capacity * width, width, 1):
            keys = keys.contiguous()
            values = values.contiguous()
            capacity = length
            break
    sequences = _list_batch_sequences(batch_size, token_count, head_count * capacity, 0, length)
    key_ranges = _NO_KEY_RANGES if key_ranges is None else key_ranges
    return keys, values, CacheView(_describe_layout(keys, values, 1, capacity), sequences, key_ranges, _NO_SLOTS)


class StackedCache:
    """The caches of all layers, for a program that decodes one token of each sequence through them.

    Args:
        layers: For each attention in order, the `keys` and `values` of `view_batched_cache`. They must all have the
            same batch size, number of heads and capacity.
    """

    def __init__(self, layers: Sequence[tuple[Tensor, Tensor]]) -> None:
        self.batch_size, self._head_count, self.capacity, _ = layers[0][0].shape
        self._layouts = np.concatenate([_describe_layout(keys, values, 1, self.capacity) for keys, values in layers])

    def view_next_token(self, length: int) -> CacheView:
        """Return the view in which each sequence appends a token to its first `length`, and attends to them all."""
        sequences = _list_batch_sequences(self.batch_size, 1, self._head_count * self.capacity, 0, length + 1)
        return CacheView(self._layouts, sequences, _NO_KEY_RANGES, _NO_SLOTS)


def view_paged_cache(
    keys: Tensor, values: Tensor, slots: Tensor, token_offsets: list[int], slot_offsets: list[int]
) -> CacheView:
    """Describe a paged cache, for causal attention. The caller must have checked its shapes and dtype.

    Args:
        keys: Contiguous floats of shape (slot_count, heads, key_dim).
        values: As `keys`, with value_dim.
        slots: Contiguous int64, with the slots of all tokens of each sequence in turn. The new tokens are its last.
        token_offsets: The index of each sequence's first new token, and then their total number.
        slot_offsets: The index in `slots` at which each sequence starts, and then the length of `slots`.
    """
    rows = []
    for index in range(len(token_offsets) - 1):
        token_count = token_offsets[index + 1] - token_offsets[index]
        key_count = slot_offsets[index + 1] - slot_offsets[index]
        rows.append((token_offsets[index], token_count, slot_offsets[index], key_count, token_count))
    layout = _describe_layout(keys, values, keys.shape[1], 1)
    return CacheView(layout, np.array(rows, np.int64), _NO_KEY_RANGES, slots.numpy())


@jit_entry_point
def scan_mask(mask: Array, key_ranges: Array) -> bool:
    """Compute `find_key_ranges` for `mask` (queries, keys), and return whether each query has one range."""
    for query in range(len(mask)):
        row = mask[query]
        count = 0
        for key in range(len(row)):
            count += row[key]
        start = 0
        while count and not row[start]:
            start += 1
        count_in_range = 0
        for key in range(count):
            count_in_range += row[start + key]
        if count_in_range != count:
            return False
        key_ranges[query, 0] = start
        key_ranges[query, 1] = start + count
    return True


def find_key_ranges(mask: Tensor) -> Array | None:
    """Return the start and stop of the keys that each query attends to, as an int64 array (queries, 2).

    Args:
        mask: Boolean, with the keys in its last dimension. Causal, sliding window and padding masks all have one range.

    Returns:
        None if the keys of a query are not consecutive.
    """
    rows = mask.contiguous().numpy().reshape(-1, mask.shape[-1])
    key_ranges = np.empty((len(rows), 2), np.int64)
    return key_ranges if scan_mask(rows, key_ranges) else None


def find_batch_key_ranges(mask: Tensor, shape: tuple[int, int, int, int]) -> Array | None:
    """As `find_key_ranges`, or None unless `mask` is boolean, on the CPU, and has `shape` or a batch size of 1."""
    if mask.dtype is not torch.bool or not mask.is_cpu or mask.shape[1:] != shape[1:] or len(mask) not in (1, shape[0]):
        return None
    return find_key_ranges(mask.expand(shape))
