"""Multiplying a few tile rows of one matrix by a run of tokens: the microkernel's loop, and the scaling of its sums."""

from typing import NamedTuple

import numpy as np
from numpy import float32

from ..layout import TILE_SIZE, VECTOR_BYTES
from ..trellis_layout import BLOCK_COLUMNS
from .elementwise import fill_row
from .instruction_sets import TARGET_INSTRUCTION_SET
from .jit import Array, jit_inline, jit_kernel
from .overflow_bounds import PEAK_SUM_COUNT, select_microkernel
from .packing import BITS_PER_CODE_LOOKUP
from .substrates import (
    BYTE_OFFSET,
    DECODED_BLOCK_BYTES,
    LEVELS,
    STORED_COLUMNS,
    SubstrateArrays,
    count_blocks,
    count_tiles,
    decode_to_buffer,
    find_row_tile,
)
from .tile import compute_tile_sums, prefetch_element
from .trellis import BOUNDED_RATE, MAX_CODES, ZERO_POINTS, compute_trellis_sums
from .vectors import LANE_COUNT, Vector, load_vector, splat_scalar, store_vector

MAX_TOKENS = TARGET_INSTRUCTION_SET.max_tokens
MAX_TILE_ROWS = TARGET_INSTRUCTION_SET.max_tile_rows
#: Two cache lines.
_TABLE_PREFETCH_ENTRIES = 16


class QuantizedRows(NamedTuple):
    """Activations as int8, with one scale for each row."""

    codes: Array  # (P, padded columns) int8; the padding is zero
    scales: Array  # (P,) float32
    group_sums: Array  # (P, groups) float32: the sum of the codes in each group, for the zero-point correction
    peak_sums: Array  # (P, PEAK_SUM_COUNT) int16: see `find_peak_sums`


class TileBuffers(NamedTuple):
    """One thread's scratch memory."""

    sums: Array  # (MAX_TILE_ROWS * MAX_TOKENS, 16) int32
    lanes: Array  # (16,) float32
    decoded_codes: Array  # uint8: MAX_TILE_ROWS decoded row tiles, and a cache line for alignment
    stored_sums: Array  # float32: for each token of the run, the sum of its codes in the matrix's stored columns
    peak_sums: Array  # int16: for each MAX_TOKENS tokens of the run, the maximum of their `peak_sums`


@jit_inline
def _load_row_scales(scales: Array, substrate_index: int, first_row: int, group: int, lane_buffer: Array) -> Vector:
    """Return the scales of `group` in sixteen rows. The last row's is repeated past the end of the matrix."""
    row_count, group_count = scales.shape[1:]
    if group_count == 1 and first_row + LANE_COUNT <= row_count:
        return load_vector(scales, substrate_index * row_count + first_row)
    for lane in range(LANE_COUNT):
        lane_buffer[lane] = scales[substrate_index, min(first_row + lane, row_count - 1), group]
    return load_vector(lane_buffer, 0)


@jit_inline
def _store_outputs(values: Vector, accumulate: bool, lane_buffer: Array, out: Array, token: int, start: int) -> None:
    """Store or add `values` to `out[token, start : start + 16]`, except lanes past the end of the row."""
    width = out.shape[1]
    if start + LANE_COUNT <= width:
        offset = token * width + start
        store_vector(out, offset, values + load_vector(out, offset) if accumulate else values)
    else:
        store_vector(lane_buffer, 0, values)
        for lane in range(width - start):
            out[token, start + lane] = lane_buffer[lane] + out[token, start + lane] if accumulate else lane_buffer[lane]


@jit_inline
def _store_scaled_sums(
    sums: Array,
    sum_index: int,
    zero_point_term: float,
    input_scale: float,
    weight_scales: Vector,
    accumulate: bool,
    lane_buffer: Array,
    out: Array,
    token: int,
    first_row: int,
) -> None:
    centered_sums = load_vector(sums, sum_index * LANE_COUNT) - splat_scalar(zero_point_term)
    values = centered_sums * weight_scales * splat_scalar(input_scale)
    _store_outputs(values, accumulate, lane_buffer, out, token, first_row)


@jit_inline
def multiply_plain_tiles(
    inputs: QuantizedRows,
    first_token: int,
    column_count: int,
    substrates: SubstrateArrays,
    substrate_index: int,
    first_tile_row: int,
    tile_row_count: int,
    buffers: TileBuffers,
    out: Array,
) -> None:
    """Compute the columns of `out[first_token:]` that belong to at most MAX_TILE_ROWS tile rows of one substrate."""
    packed_weights, table, scales = substrates
    levels = table[substrate_index, LEVELS]
    group_count = scales.shape[2]
    tile_bytes = BITS_PER_CODE_LOOKUP[levels] // 2 * VECTOR_BYTES
    tiles_per_group = count_tiles(column_count // group_count)
    tile_row_bytes = count_tiles(column_count) * tile_bytes
    code_step = splat_scalar(float32(1 / (levels // 2)))
    for tile_row in range(tile_row_count):
        first_row = (first_tile_row + tile_row) * TILE_SIZE
        prefetch_element(scales, (substrate_index * scales.shape[1] + first_row) * group_count)
    for group in range(group_count):
        weight_offset = (
            table[substrate_index, BYTE_OFFSET] + first_tile_row * tile_row_bytes + group * tiles_per_group * tile_bytes
        )
        token = first_token
        token_count = MAX_TOKENS
        while token < len(out):
            while token + token_count > len(out):
                token_count //= 2
            input_offset = token * inputs.codes.shape[1] + group * tiles_per_group * TILE_SIZE
            subtracted_offset = compute_tile_sums(
                packed_weights,
                weight_offset,
                inputs.codes,
                input_offset,
                buffers.sums,
                levels,
                token_count,
                tile_row_count,
                tile_row_bytes,
                tiles_per_group,
                1,
                False,
            )
            zero_point = float32(levels // 2 - subtracted_offset)
            for tile_row in range(tile_row_count):
                first_row = (first_tile_row + tile_row) * TILE_SIZE
                weight_scales = _load_row_scales(scales, substrate_index, first_row, group, buffers.lanes) * code_step
                for i in range(token_count):
                    _store_scaled_sums(
                        buffers.sums,
                        tile_row * token_count + i,
                        zero_point * inputs.group_sums[token + i, group],
                        inputs.scales[token + i],
                        weight_scales,
                        group > 0,
                        buffers.lanes,
                        out,
                        token + i,
                        first_row,
                    )
            token += token_count


@jit_kernel
def prepare_token_sums(
    inputs: QuantizedRows,
    first_token: int,
    stop_token: int,
    column_count: int,
    substrates: SubstrateArrays,
    substrate_index: int,
    buffers: TileBuffers,
) -> None:
    """Fill `stored_sums` and `peak_sums` of `buffers`, for `multiply_trellis_token` and `multiply_trellis_tiles`."""
    stored_column_count = max(substrates.table[substrate_index, STORED_COLUMNS], 0)
    for token in range(first_token, stop_token):
        pruned_codes = inputs.codes[token, stored_column_count:column_count]
        pruned_sum = np.int32(0)
        for column in range(len(pruned_codes)):
            pruned_sum = np.int32(pruned_sum + pruned_codes[column])
        buffers.stored_sums[token - first_token] = inputs.group_sums[token, 0] - float32(pruned_sum)
        group_index, index_in_group = divmod(token - first_token, MAX_TOKENS)
        for index in range(PEAK_SUM_COUNT):
            earlier_peak = buffers.peak_sums[group_index, index] if index_in_group else 0
            buffers.peak_sums[group_index, index] = max(earlier_peak, inputs.peak_sums[token, index])


@jit_kernel
def multiply_trellis_token(
    inputs: QuantizedRows,
    token: int,
    column_count: int,
    substrates: SubstrateArrays,
    substrate_index: int,
    first_tile_row: int,
    stop_tile_row: int,
    buffers: TileBuffers,
    out: Array,
) -> None:
    """As `multiply_trellis_tiles`, for one token and any number of tile rows. Codes are decoded in registers."""
    packed_weights, table, scales = substrates
    code_step = splat_scalar(float32(1 / (table[substrate_index, LEVELS] // 2)))
    block_count = count_blocks(table[substrate_index, STORED_COLUMNS])
    levels, _ = select_microkernel(MAX_CODES[BOUNDED_RATE], buffers.peak_sums[0])
    input_offset = token * inputs.codes.shape[1]
    stored_sum = buffers.stored_sums[0]
    input_scale = inputs.scales[token]
    for tile_row in range(first_tile_row, stop_tile_row):
        first_row = tile_row * TILE_SIZE
        prefetch_element(scales, substrate_index * scales.shape[1] + first_row + 2 * TILE_SIZE)
        prefetch_element(table, substrate_index * table.shape[1] + tile_row + _TABLE_PREFETCH_ENTRIES)
        offset, rate = find_row_tile(substrates, substrate_index, tile_row, column_count)
        if rate < 0:
            fill_row(out[token, first_row : first_row + TILE_SIZE], float32(np.nan))
            continue
        # At rate 0, a sum over no blocks writes the zeros.
        summed_block_count = block_count if rate else 0
        compute_trellis_sums(
            packed_weights, offset, inputs.codes, input_offset, buffers.sums, max(rate, 1), summed_block_count, levels
        )
        weight_scales = _load_row_scales(scales, substrate_index, first_row, 0, buffers.lanes) * code_step
        zero_point_term = float32(ZERO_POINTS[rate]) * stored_sum
        _store_scaled_sums(
            buffers.sums, 0, zero_point_term, input_scale, weight_scales, False, buffers.lanes, out, token, first_row
        )


@jit_inline
def multiply_trellis_tiles(
    inputs: QuantizedRows,
    first_token: int,
    column_count: int,
    substrates: SubstrateArrays,
    substrate_index: int,
    first_tile_row: int,
    tile_row_count: int,
    buffers: TileBuffers,
    out: Array,
) -> None:
    """As `multiply_plain_tiles`, for trellis codes. A thread cannot raise, so an invalid table entry gives NaN."""
    packed_weights, table, scales = substrates
    code_step = splat_scalar(float32(1 / (table[substrate_index, LEVELS] // 2)))
    block_count = count_blocks(table[substrate_index, STORED_COLUMNS])
    max_rate = 0
    for tile_row in range(first_tile_row, first_tile_row + tile_row_count):
        prefetch_element(scales, substrate_index * scales.shape[1] + tile_row * TILE_SIZE)
        _, rate = find_row_tile(substrates, substrate_index, tile_row, column_count)
        if rate < 0:
            for token in range(first_token, len(out)):
                fill_row(
                    out[token, first_tile_row * TILE_SIZE : (first_tile_row + tile_row_count) * TILE_SIZE],
                    float32(np.nan),
                )
            return
        max_rate = max(max_rate, rate)

    if max_rate == 0:
        block_count = 0
    tile_row_bytes = block_count * DECODED_BLOCK_BYTES
    decoded_codes = buffers.decoded_codes[-np.int64(buffers.decoded_codes.ctypes.data) % VECTOR_BYTES :]
    zero_point = ZERO_POINTS[max_rate]
    for tile_row in range(tile_row_count):
        offset, rate = find_row_tile(substrates, substrate_index, first_tile_row + tile_row, column_count)
        decode_to_buffer(
            packed_weights, offset, rate, block_count, zero_point, decoded_codes[tile_row * tile_row_bytes :]
        )
    token = first_token
    token_count = MAX_TOKENS
    while token < len(out):
        while token + token_count > len(out):
            token_count //= 2
        peak_sums = buffers.peak_sums[np.uint64(token - first_token) // np.uint64(MAX_TOKENS)]
        levels, chunk_multiplier = select_microkernel(MAX_CODES[max_rate], peak_sums)
        compute_tile_sums(
            decoded_codes,
            0,
            inputs.codes,
            token * inputs.codes.shape[1],
            buffers.sums,
            levels,
            token_count,
            tile_row_count,
            tile_row_bytes,
            block_count * (BLOCK_COLUMNS // TILE_SIZE),
            chunk_multiplier,
            True,
        )
        for tile_row in range(tile_row_count):
            first_row = (first_tile_row + tile_row) * TILE_SIZE
            weight_scales = _load_row_scales(scales, substrate_index, first_row, 0, buffers.lanes) * code_step
            for i in range(token_count):
                _store_scaled_sums(
                    buffers.sums,
                    tile_row * token_count + i,
                    float32(zero_point) * buffers.stored_sums[np.uint64(token + i - first_token)],
                    inputs.scales[np.uint64(token + i)],
                    weight_scales,
                    False,
                    buffers.lanes,
                    out,
                    token + i,
                    first_row,
                )
        token += token_count
