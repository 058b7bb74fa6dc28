"""The operands of attention, and the addressing and formats of the rows of a KV cache.

T is the number of new tokens in all sequences, and each of H key heads has G query heads. The queries of one sequence
and key head are numbered `token * G + query`, from the sequence's first new token.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32, int64

from ...layout import KV_SCALE_BYTES
from ..addresses import get_array_address, view_address
from ..butterfly import apply_butterfly
from ..dtypes import FLOAT32, INT8, convert_floats, get_float_size
from ..elementwise import copy_row, quantize_row
from ..jit import Array, jit_inline, jit_kernel

# The columns of the table of sequences. A sequence's new tokens are the last TOKEN_COUNT of its keys. CALL_LENGTH is
# their number before the call was split into chunks. It selects the algorithm, so that chunks do not change a result.
FIRST_TOKEN, TOKEN_COUNT, FIRST_SLOT, KEY_COUNT, CALL_LENGTH = range(5)

#: A cache layout is a row of the addresses of the keys and the values, their dtype (a value of
#: `dtypes.KV_CACHE_DTYPE_CODES`), the strides of a slot and of a head in rows, and the stage counts of the Hadamard
#: butterflies of 8-bit keys and values.
CACHE_LAYOUT_WIDTH = 7


class CachedRows(NamedTuple):
    """The keys or the values in a cache. A row is one head of one token."""

    address: int
    dtype: int
    width: int
    stage_count: int


class AttentionOperands(NamedTuple):
    """A sequence's key `position` is in slot `FIRST_SLOT + position`, which indexes `slots` unless that is empty."""

    queries: Array  # (T * H * G, key_dim)
    out: Array  # (T * H * G, value_dim)
    sinks: Array  # (H * G,) or empty: a score for each query head that takes part in the softmax, and has no value
    sequences: Array  # (sequences, 5) int64
    key_ranges: Array  # (T, 2) int64, the start and stop of the positions to attend to; if empty, attention is causal
    slots: Array  # int64
    hadamard_cos_sin: Array
    keys: CachedRows
    values: CachedRows
    slot_stride: int
    head_stride: int
    head_count: int
    group_size: int
    scale: float32  # the factor of the scores


@jit_inline
def get_row_bytes(rows: CachedRows) -> int:
    return rows.width + KV_SCALE_BYTES if rows.dtype == INT8 else rows.width * get_float_size(rows.dtype)


@jit_inline
def get_cache_row(operands: AttentionOperands, sequence: Array, head: int, position: int) -> int:
    slot = sequence[FIRST_SLOT] + position
    if len(operands.slots):
        slot = operands.slots[slot]
    return slot * operands.slot_stride + head * operands.head_stride


@jit_inline
def get_key_range(operands: AttentionOperands, sequence: Array, query: int) -> tuple[int, int]:
    """Return the start and stop of the positions that `query` attends to."""
    token = query // operands.group_size
    if len(operands.key_ranges):
        token += sequence[FIRST_TOKEN]
        return operands.key_ranges[token, 0], operands.key_ranges[token, 1]
    return 0, sequence[KEY_COUNT] - sequence[TOKEN_COUNT] + token + 1


@jit_inline
def get_query_row(operands: AttentionOperands, sequence: Array, head: int, query: int) -> int:
    """Return the index of `query` in `queries` and `out`."""
    token = sequence[FIRST_TOKEN] + query // operands.group_size
    return (token * operands.head_count + head) * operands.group_size + query % operands.group_size


@jit_inline
def get_sink(operands: AttentionOperands, query_row: int) -> float32:
    return operands.sinks[query_row % len(operands.sinks)] if len(operands.sinks) else float32(-np.inf)


@jit_kernel
def copy_rotated(source: Array, rows: CachedRows, hadamard_cos_sin: Array, is_inverse: bool, out: Array) -> None:
    """Copy `source` into the basis in which `rows` are stored, or back if `is_inverse`. Only 8-bit rows are rotated."""
    copy_row(source, out)
    if rows.dtype == INT8:
        apply_butterfly(out[: len(source)], hadamard_cos_sin, 0, rows.stage_count, not is_inverse, None)


@jit_kernel
def store_row(states: Array, rows: CachedRows, row: int, hadamard_cos_sin: Array, buffer: Array) -> None:
    """Convert `states` to the dtype of `rows`. `buffer` must have one more element than `states`."""
    address = rows.address + row * get_row_bytes(rows)
    width = rows.width
    if rows.dtype != INT8:
        convert_floats(get_array_address(states), int64(FLOAT32), address, rows.dtype, width)
        return
    copy_rotated(states, rows, hadamard_cos_sin, np.bool_(False), buffer)
    unused_sum = view_address(get_array_address(buffer[width:]), np.int32, (1,))
    scale = quantize_row(buffer[:width], view_address(address, np.int8, (width,)), unused_sum)
    view_address(address + width, float32, (1,))[0] = scale


@jit_kernel
def load_row(rows: CachedRows, row: int, out: Array) -> None:
    """Convert a row to float32, at the start of `out`. An 8-bit row stays rotated."""
    address = rows.address + row * get_row_bytes(rows)
    if rows.dtype != INT8:
        convert_floats(address, rows.dtype, get_array_address(out), int64(FLOAT32), rows.width)
        return
    codes = view_address(address, np.int8, (rows.width,))
    scale = view_address(address + rows.width, float32, (1,))[0]
    for i in range(len(codes)):
        out[i] = scale * float32(codes[i])
