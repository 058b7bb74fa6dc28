"""Attention for many queries, with an online softmax over blocks of keys.

A panel is as many queries as the GEMM microkernel has columns. Its queries, scores and outputs are transposed, with a
query in each lane, so keys and values need no transposition and softmax needs no sum over lanes.
"""

import math

import numpy as np
from numpy import float32, int64

from ...layout import VECTOR_BYTES
from ..addresses import get_array_address, view_address
from ..elementwise import fill_row
from ..gemm import MICROKERNEL_COLUMNS, MICROKERNEL_ROWS, accumulate_gemm
from ..jit import Array, jit_allocating, jit_inline, jit_kernel
from ..vectors import LANE_COUNT, compute_exp2, load_vector, select_maximum, splat_scalar, store_vector
from .operands import AttentionOperands, copy_rotated, get_cache_row, get_key_range, get_query_row, get_sink, load_row

PANEL_SIZE = MICROKERNEL_COLUMNS
#: The keys and values that are converted to float32 together. Blocks start at multiples of this in every call.
_BLOCK_SIZE = 16 * MICROKERNEL_ROWS
#: Scores are multiplied by this, so that softmax computes powers of two.
_LOG2_E = float32(math.log2(math.e))
#: The initial maximum of a query's scores. Unlike minus infinity, it can be subtracted from a masked score.
_MIN_SCORE = np.finfo(float32).min
#: Calling `np.iinfo` in a kernel would make loading it from the cache import much of the compiler.
_MAX_POSITION = np.iinfo(int64).max
# A panel's rows: these two statistics of each query's softmax, then its outputs, and then the query.
_MAXIMUM, _SUM, _FIRST_OUTPUT = range(3)


@jit_inline
def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


@jit_kernel
def _update_softmax(scores: Array, key_count: int, panel: Array, value_dim: int) -> None:
    """Replace a block's scores with unnormalized probabilities, and rescale the panel to the new maxima."""
    for lane in range(0, PANEL_SIZE, LANE_COUNT):
        previous_maximum = load_vector(panel, _MAXIMUM * PANEL_SIZE + lane)
        maximum = previous_maximum
        for key in range(key_count):
            maximum = select_maximum(maximum, load_vector(scores, key * PANEL_SIZE + lane))
        total = splat_scalar(float32(0))
        for key in range(key_count):
            probability = compute_exp2(load_vector(scores, key * PANEL_SIZE + lane) - maximum)
            store_vector(scores, key * PANEL_SIZE + lane, probability)
            total = total + probability
        factor = compute_exp2(previous_maximum - maximum)
        for row in range(_SUM, _FIRST_OUTPUT + value_dim):
            store_vector(panel, row * PANEL_SIZE + lane, factor * load_vector(panel, row * PANEL_SIZE + lane))
        store_vector(panel, _SUM * PANEL_SIZE + lane, total + load_vector(panel, _SUM * PANEL_SIZE + lane))
        store_vector(panel, _MAXIMUM * PANEL_SIZE + lane, maximum)


@jit_kernel
def _attend_block(
    keys: Array, values: Array, value_dim: int, position: int, key_ranges: Array, scores: Array, panel: Array
) -> None:
    """Add a block, whose first key is at `position`, to a panel. `key_ranges` has a row for each of its queries."""
    key_count = 0
    for query in range(len(key_ranges)):
        if key_ranges[query, 0] < position + _BLOCK_SIZE:
            key_count = max(key_count, min(key_ranges[query, 1] - position, _BLOCK_SIZE))
    if key_count == 0:
        return
    for index in range(0, _BLOCK_SIZE * PANEL_SIZE, LANE_COUNT):
        store_vector(scores, index, splat_scalar(float32(0)))
    key_dim = keys.shape[1]
    panel_size = int64(PANEL_SIZE)
    accumulate_gemm(keys, np.bool_(False), panel[len(panel) - key_dim :], scores, key_count, panel_size, key_dim)
    for query in range(len(key_ranges)):
        for key in range(min(key_ranges[query, 0] - position, key_count)):
            scores[key, query] = -np.inf
        for key in range(max(key_ranges[query, 1] - position, 0), key_count):
            scores[key, query] = -np.inf
    _update_softmax(scores, key_count, panel, value_dim)
    accumulate_gemm(values, np.bool_(True), scores, panel[_FIRST_OUTPUT:], value_dim, panel_size, key_count)


@jit_allocating
def attend_prefill(operands: AttentionOperands, sequence: Array, head: int, first_query: int, query_count: int) -> None:
    """Compute the outputs of `query_count` consecutive queries of one sequence and key head."""
    key_dim = operands.keys.width
    value_dim = operands.values.width
    padded_value_dim = _round_up(value_dim, MICROKERNEL_ROWS)
    panel_count = _round_up(query_count, PANEL_SIZE) // PANEL_SIZE
    first_query_row = _FIRST_OUTPUT + padded_value_dim
    panel_rows = first_query_row + key_dim
    # One allocation holds all float arrays, so that those that are loaded as vectors can be aligned.
    sizes = (panel_count * panel_rows * PANEL_SIZE, _BLOCK_SIZE * PANEL_SIZE, _BLOCK_SIZE * key_dim)
    storage = np.empty(sizes[0] + sizes[1] + sizes[2] + _BLOCK_SIZE * padded_value_dim + VECTOR_BYTES, float32)
    fill_row(storage, float32(0))
    address = _round_up(get_array_address(storage), VECTOR_BYTES)
    panels = view_address(address, float32, (panel_count, panel_rows, PANEL_SIZE))
    scores = view_address(address + 4 * sizes[0], float32, (_BLOCK_SIZE, PANEL_SIZE))
    keys = view_address(address + 4 * (sizes[0] + sizes[1]), float32, (_BLOCK_SIZE, key_dim))
    values = view_address(address + 4 * (sizes[0] + sizes[1] + sizes[2]), float32, (_BLOCK_SIZE, padded_value_dim))

    key_ranges = np.empty((query_count, 2), int64)
    first_position = _MAX_POSITION
    stop_position = 0
    for query in range(query_count):
        start, stop = get_key_range(operands, sequence, first_query + query)
        key_ranges[query, 0] = start
        key_ranges[query, 1] = stop
        first_position = min(first_position, start)
        stop_position = max(stop_position, stop)
        row = get_query_row(operands, sequence, head, first_query + query)
        panel = panels[query // PANEL_SIZE]
        lane = query % PANEL_SIZE
        copy_rotated(operands.queries[row], operands.keys, operands.hadamard_cos_sin, np.bool_(False), keys[0])
        for i in range(key_dim):
            panel[first_query_row + i, lane] = keys[0, i] * (operands.scale * _LOG2_E)
        sink = get_sink(operands, row) * _LOG2_E
        panel[_MAXIMUM, lane] = _MIN_SCORE if sink < _MIN_SCORE else sink
        panel[_SUM, lane] = 0 if sink < _MIN_SCORE else 1

    for position in range(first_position - first_position % _BLOCK_SIZE, stop_position, _BLOCK_SIZE):
        for key in range(min(_BLOCK_SIZE, stop_position - position)):
            cache_row = get_cache_row(operands, sequence, head, position + key)
            load_row(operands.keys, cache_row, keys[key])
            load_row(operands.values, cache_row, values[key])
        for index in range(panel_count):
            panel_ranges = key_ranges[index * PANEL_SIZE : (index + 1) * PANEL_SIZE]
            _attend_block(keys, values, value_dim, position, panel_ranges, scores, panels[index])

    for query in range(query_count):
        panel = panels[query // PANEL_SIZE]
        lane = query % PANEL_SIZE
        total = panel[_SUM, lane]
        factor = float32(0) if total == 0 else float32(1) / total
        for i in range(value_dim):
            values[0, i] = factor * panel[_FIRST_OUTPUT + i, lane]
        out = operands.out[get_query_row(operands, sequence, head, first_query + query)]
        copy_rotated(values[0, :value_dim], operands.values, operands.hadamard_cos_sin, np.bool_(True), out)
    storage[0] = 0  # Numba frees an array after its last use, and the views hold only its address.
