"""The multithreaded matmul of int8 activations and quantized matrices."""

import numpy as np
from numpy import float32

from ..layout import TILE_SIZE, VECTOR_BYTES
from ..operands import SCALES_OFFSET, SUBSTRATES_TENSOR_COUNT, TABLE_OFFSET
from .addresses import ADDRESS, DIM0, DIM1, view_address
from .butterfly import apply_butterfly, make_hadamard_cos_sin
from .elementwise import copy_row, fill_row, quantize_row
from .jit import Array, jit_allocating, jit_entry_point, jit_inline, jit_kernel
from .overflow_bounds import PEAK_SUM_COUNT, find_peak_sums
from .substrates import (
    DECODED_BLOCK_BYTES,
    count_blocks,
    count_tiles,
    is_trellis,
    view_substrates,
    view_substrates_unchecked,
)
from .threads import choose_row_thread_count, choose_thread_count, fetch_add, partition_range, run_in_parallel
from .tile_rows import (
    MAX_TILE_ROWS,
    MAX_TOKENS,
    QuantizedRows,
    TileBuffers,
    multiply_plain_tiles,
    multiply_trellis_tiles,
    multiply_trellis_token,
    prepare_token_sums,
)
from .vectors import LANE_COUNT

# The columns of `targets`: where a projection's tensors start in the address table, and where its output is written.
TARGET_OFFSET, TARGET_OUTPUT_ADDRESS = range(2)
TARGET_WIDTH = 2

#: The size of the activations of one pass over a matrix, which fits in any L2 cache.
_PASS_ACTIVATION_BYTES = 192 * 1024
#: Reading a tile row from memory takes about as long as multiplying it by this many tokens.
_READ_COST_TOKENS = 4
#: A pass is a row of (target offset, output address, substrate index, first row, stop row, cost of earlier passes).
_PASS_WIDTH = 6
#: The row of `row_offsets` in the address table of `matmul_kernel`.
_ROW_OFFSETS_OFFSET = SUBSTRATES_TENSOR_COUNT


@jit_allocating
def allocate_quantized_rows(row_count: int, column_count: int, group_count: int) -> QuantizedRows:
    # An odd number of cache lines per row maps adjacent rows to different cache sets.
    row_stride = (((column_count + VECTOR_BYTES - 1) // VECTOR_BYTES) | 1) * VECTOR_BYTES
    return QuantizedRows(
        np.empty((row_count, row_stride), np.int8),
        np.empty(row_count, float32),
        np.empty((row_count, group_count), float32),
        np.empty((row_count, PEAK_SUM_COUNT), np.int16),
    )


@jit_inline
def store_quantized_row(x: Array, rows: QuantizedRows, row: int) -> None:
    rows.scales[row] = quantize_row(x, rows.codes[row], rows.group_sums[row])
    find_peak_sums(rows.codes[row], rows.peak_sums[row])


@jit_kernel
def _multiply_task(
    thread_index: int,
    thread_count: int,
    inputs: QuantizedRows,
    column_count: int,
    address_table: Array,
    passes: Array,
    total_cost: int,
    cost_counter: Array,
    thread_buffers: TileBuffers,
) -> None:
    """Claim ranges of `range(total_cost)` until none is left, and compute the tile rows that start in each."""
    buffers = TileBuffers(
        thread_buffers.sums[thread_index],
        thread_buffers.lanes[thread_index],
        thread_buffers.decoded_codes[thread_index],
        thread_buffers.stored_sums[thread_index],
        thread_buffers.peak_sums[thread_index],
    )
    pass_index = 0
    claim_stop = 0
    while True:
        # Guided self-scheduling: long ranges stream best, and short ones at the end balance cores of different speeds.
        if thread_count > 1:
            claim_size = max((total_cost - claim_stop) // (2 * thread_count), 2 * _READ_COST_TOKENS)
        else:
            claim_size = total_cost
        claim_start = fetch_add(cost_counter, 0, claim_size)
        claim_stop = min(claim_start + claim_size, total_cost)
        if claim_start >= total_cost:
            return
        while pass_index < len(passes):
            target_offset, out_address, substrate_index, first_token, stop_token, cost_offset = passes[pass_index]
            substrates = view_substrates_unchecked(address_table[target_offset:])
            out = view_address(out_address, float32, (stop_token, substrates.scales.shape[1]))
            tile_row_count = count_tiles(out.shape[1])
            # The claim's bounds in this pass, rounded up to blocks of MAX_TILE_ROWS tile rows.
            block_cost = MAX_TILE_ROWS * (_READ_COST_TOKENS + stop_token - first_token)
            stop_tile_row = MAX_TILE_ROWS * -((cost_offset - claim_stop) // block_cost)
            start_tile_row = MAX_TILE_ROWS * -((cost_offset - claim_start) // block_cost)
            first_tile_rows = range(max(start_tile_row, 0), min(stop_tile_row, tile_row_count), MAX_TILE_ROWS)
            if is_trellis(substrates) and len(first_tile_rows):
                prepare_token_sums(inputs, first_token, stop_token, column_count, substrates, substrate_index, buffers)
            if is_trellis(substrates) and stop_token - first_token == 1:
                tile_rows = (substrate_index, first_tile_rows.start, first_tile_rows.stop)
                multiply_trellis_token(inputs, first_token, column_count, substrates, *tile_rows, buffers, out)
            else:
                for tile_row in first_tile_rows:
                    tile_rows = (substrate_index, tile_row, min(MAX_TILE_ROWS, tile_row_count - tile_row))
                    if is_trellis(substrates):
                        multiply_trellis_tiles(inputs, first_token, column_count, substrates, *tile_rows, buffers, out)
                    else:
                        multiply_plain_tiles(inputs, first_token, column_count, substrates, *tile_rows, buffers, out)
            if stop_tile_row < tile_row_count:
                break
            pass_index += 1


@jit_allocating
def multiply_quantized_rows(
    max_threads: int,
    inputs: QuantizedRows,
    column_count: int,
    address_table: Array,
    targets: Array,
    row_substrates: Array,
) -> None:
    """For each target, compute `out[p] = substrates[row_substrates[p]] @ inputs[p]`.

    The work is split into passes, each of one matrix over consecutive rows, and all run in one parallel region.

    Args:
        max_threads: The number of threads that may be used.
        inputs: At least P rows.
        column_count: The width of `inputs` without padding.
        address_table: Contains the targets' substrates, which the caller has checked with `view_substrates`.
        targets: Shape (count, TARGET_WIDTH), int64. Each output is float32 of shape (P, rows).
        row_substrates: Shape (P,). Each row's substrate index.
    """
    row_count = len(row_substrates)
    passes = np.empty((len(targets) * row_count, _PASS_WIDTH), np.int64)
    max_pass_rows = max(_PASS_ACTIVATION_BYTES // column_count // MAX_TOKENS, 4) * MAX_TOKENS
    pass_count = 0
    total_cost = 0
    start = 0
    for stop in range(1, row_count + 1):
        if stop == row_count or row_substrates[stop] != row_substrates[start] or stop - start == max_pass_rows:
            for target in targets:
                offset = target[TARGET_OFFSET]
                new_pass = (offset, target[TARGET_OUTPUT_ADDRESS], row_substrates[start], start, stop, total_cost)
                for column, value in enumerate(new_pass):
                    passes[pass_count, column] = value
                output_width = address_table[offset + SCALES_OFFSET, DIM1]
                block_count = -(-output_width // (MAX_TILE_ROWS * TILE_SIZE))
                total_cost += MAX_TILE_ROWS * block_count * (_READ_COST_TOKENS + stop - start)
                pass_count += 1
            start = stop
    # Each thread's buffers are padded by two cache lines against false sharing.
    thread_buffers = TileBuffers(
        np.empty((max_threads, MAX_TILE_ROWS * MAX_TOKENS + 2, LANE_COUNT), np.int32),
        np.empty((max_threads, 3 * LANE_COUNT), float32),
        np.empty(
            (max_threads, MAX_TILE_ROWS * count_blocks(column_count) * DECODED_BLOCK_BYTES + 3 * VECTOR_BYTES), np.uint8
        ),
        np.empty((max_threads, min(max_pass_rows, row_count) + 2 * LANE_COUNT), float32),
        np.empty((max_threads, min(max_pass_rows, row_count) + 2 * LANE_COUNT, PEAK_SUM_COUNT), np.int16),
    )
    cost_counter = np.empty(1, np.int64)
    cost_counter[0] = 0
    thread_count = choose_thread_count(total_cost * column_count // _READ_COST_TOKENS, max_threads)
    run_in_parallel(
        _multiply_task,
        thread_count,
        (inputs, column_count, address_table, passes[:pass_count], total_cost, cost_counter, thread_buffers),
    )


@jit_kernel
def _rotate_and_quantize_task(
    thread_index: int,
    thread_count: int,
    x: Array,
    stage_count: int,
    cos_sin_cache: Array,
    row_buffers: Array,
    inputs: QuantizedRows,
) -> None:
    for row in partition_range(len(x), thread_index, thread_count):
        row_buffer = row_buffers[thread_index]
        copy_row(x[row], row_buffer)
        apply_butterfly(row_buffer, cos_sin_cache, 0, stage_count, True, None)
        store_quantized_row(row_buffer, inputs, row)


@jit_allocating
def rotate_and_multiply(
    max_threads: int, x: Array, stage_count: int, address_table: Array, targets: Array, row_substrates: Array
) -> None:
    """Apply `stage_count` stages of the transposed Hadamard butterfly to `x`, then `multiply_quantized_rows`.

    `x` (P, columns) is float32 and is not modified. The targets must all have the same number of groups.
    """
    column_count = x.shape[1]
    group_count = 0
    for target in targets:
        group_count = view_substrates(address_table[target[TARGET_OFFSET] :], column_count).scales.shape[2]
    inputs = allocate_quantized_rows(len(x), column_count, group_count)
    row_buffers = np.empty((max_threads, column_count), float32)
    cos_sin_cache = make_hadamard_cos_sin()
    thread_count = choose_row_thread_count(len(x), column_count, max_threads)
    run_in_parallel(_rotate_and_quantize_task, thread_count, (x, stage_count, cos_sin_cache, row_buffers, inputs))
    multiply_quantized_rows(max_threads, inputs, column_count, address_table, targets, row_substrates)


@jit_entry_point
def matmul_kernel(
    max_threads: int, address_table: Array, column_count: int, row_count: int, x_address: int, out_address: int
) -> None:
    """Compute `reference.multiply`. `address_table` has the three tensors of the substrates, then `row_offsets`.

    Raises:
        ValueError: If `row_offsets` decreases or exceeds `row_count`, or if the substrates' table is invalid.
    """
    offsets_entry = address_table[_ROW_OFFSETS_OFFSET]
    row_offsets = view_address(offsets_entry[ADDRESS], np.int64, (offsets_entry[DIM0],))
    out = view_address(out_address, float32, (row_count, address_table[SCALES_OFFSET, DIM1]))
    row_substrates = np.empty(row_count, np.int64)
    targets = np.empty((1, TARGET_WIDTH), np.int64)
    assigned_count = 0
    for substrate_index in range(address_table[TABLE_OFFSET, DIM0]):
        stop = row_offsets[substrate_index + 1]
        if not assigned_count <= stop <= row_count:
            raise ValueError("row_offsets must be nondecreasing and at most the number of rows of x")
        fill_row(row_substrates[assigned_count:stop], substrate_index)
        assigned_count = stop
    for row in range(assigned_count, row_count):
        fill_row(out[row], float32(0))
    targets[0, TARGET_OFFSET] = 0
    targets[0, TARGET_OUTPUT_ADDRESS] = out_address
    x = view_address(x_address, float32, (assigned_count, column_count))
    rotate_and_multiply(max_threads, x, 0, address_table, targets, row_substrates[:assigned_count])
