"""The operands with which the forward kernel computes a matmul's input gradient in int8.

That gradient is `(grad_output * scales) @ integers`. The first factor is quantized like activations. The second is
transposed at each call, which takes a small fraction of the matmul's time and needs no persistent copy.
"""

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy import float32

from ..layout import TILE_SIZE
from ._compat import BaseContext, Signature, TypingContext
from .elementwise import copy_row, fill_row
from .jit import Arguments, Array, Intrinsic, jit_entry_point, jit_inline, jit_kernel
from .substrates import (
    BYTE_OFFSET,
    DECODED_BLOCK_BYTES,
    STORED_COLUMNS,
    SubstrateArrays,
    count_blocks,
    count_tiles,
    decode_to_buffer,
    find_row_tile,
    is_trellis,
    view_substrates,
)
from .threads import choose_thread_count, partition_range, run_in_parallel
from .vectors import I8, I64, LANE_COUNT, emit_element_pointer, emit_load, emit_shuffle, emit_store

#: The size of a tile of 8-bit codes.
TILE_BYTES = TILE_SIZE * TILE_SIZE
#: Such a tile is a column-major 4 x 4 array of row-major 4 x 4 sub-blocks.
_SUB_BLOCK_SIZE = 4
_SUB_BLOCK_VECTOR = ir.VectorType(I8, _SUB_BLOCK_SIZE**2)
_TRANSPOSED_INDICES = np.arange(_SUB_BLOCK_SIZE**2).reshape(_SUB_BLOCK_SIZE, -1).T.flatten().tolist()


@intrinsic
def _transpose_tile(
    typing_context: TypingContext,
    source: types.Array,
    source_offset: types.Integer,
    destination: types.Array,
    destination_offset: types.Integer,
) -> Intrinsic:
    """Write the transpose of the tile of 8-bit codes at `source_offset` to `destination_offset`."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> None:
        source_tile = emit_element_pointer(context, builder, signature, arguments, position=0)
        destination_tile = emit_element_pointer(context, builder, signature, arguments, position=2)
        for destination_index, source_index in enumerate(_TRANSPOSED_INDICES):
            source_pointer = builder.gep(source_tile, [I64(source_index * _SUB_BLOCK_VECTOR.count)])
            destination_pointer = builder.gep(destination_tile, [I64(destination_index * _SUB_BLOCK_VECTOR.count)])
            sub_block = emit_load(builder, source_pointer, _SUB_BLOCK_VECTOR)
            emit_store(builder, destination_pointer, emit_shuffle(builder, sub_block, _TRANSPOSED_INDICES))

    return types.void(source, types.intp, destination, types.intp), codegen


@jit_inline
def _read_row_tile(
    substrates: SubstrateArrays, substrate_index: int, row_tile: int, column_count: int, zero_point: int, buffer: Array
) -> None:
    """Fill `buffer` with a row tile's 8-bit codes."""
    if not is_trellis(substrates):
        byte_count = count_tiles(column_count) * TILE_BYTES
        start = substrates.table[substrate_index, BYTE_OFFSET] + row_tile * byte_count
        copy_row(substrates.packed_weights[start : start + byte_count], buffer)
        return
    offset, rate = find_row_tile(substrates, substrate_index, row_tile, column_count)
    decoded_bytes = 0
    if rate > 0:  # An invalid entry is not read. It has already made the forward pass's output NaN.
        block_count = count_blocks(substrates.table[substrate_index, STORED_COLUMNS])
        decode_to_buffer(substrates.packed_weights, offset, rate, block_count, zero_point, buffer)
        decoded_bytes = block_count * DECODED_BLOCK_BYTES
    fill_row(buffer[decoded_bytes:], zero_point)


@jit_kernel
def _transpose_task(
    thread_index: int,
    thread_count: int,
    substrates: SubstrateArrays,
    column_count: int,
    zero_points: Array,
    row_offsets: Array,
    buffers: Array,
    out: Array,
) -> None:
    substrate_count, column_tile_count, row_tile_count, _ = out.shape
    buffer = buffers[thread_index]
    for substrate_index in range(substrate_count):
        if row_offsets[substrate_index] == row_offsets[substrate_index + 1]:
            continue
        zero_point = zero_points[substrate_index]
        for row_tile in partition_range(row_tile_count, thread_index, thread_count):
            _read_row_tile(substrates, substrate_index, row_tile, column_count, zero_point, buffer)
            for column_tile in range(column_tile_count):
                tile_index = (substrate_index * column_tile_count + column_tile) * row_tile_count + row_tile
                _transpose_tile(buffer, column_tile * TILE_BYTES, out, tile_index * TILE_BYTES)


@jit_entry_point
def transpose_codes_kernel(
    max_threads: int, address_table: Array, column_count: int, zero_points: Array, row_offsets: Array, out: Array
) -> None:
    """Write the transposes of substrates with trellis or 8-bit codes in the plain layout, with 8 bits for each code.

    Args:
        max_threads: The number of threads that may be used.
        address_table: Has the three tensors of the substrates.
        column_count: The width of a substrate.
        zero_points: Shape (S,). The code of the integer 0 in each result. Plain codes must already have it.
        row_offsets: Shape (S + 1,), as for `multiply`. A substrate without rows is not written.
        out: Shape (S, column tiles, row tiles, TILE_BYTES), uint8.
    """
    buffers = np.empty((max_threads, count_blocks(column_count) * DECODED_BLOCK_BYTES), np.uint8)
    operands = (view_substrates(address_table, column_count), column_count, zero_points, row_offsets, buffers, out)
    run_in_parallel(_transpose_task, choose_thread_count(out.size // LANE_COUNT, max_threads), operands)


@jit_kernel
def _scale_task(
    thread_index: int,
    thread_count: int,
    grad_output: Array,
    y: Array,
    scales: Array,
    row_offsets: Array,
    scaled_grad: Array,
    grad_log_scales: Array,
) -> None:
    # Threads split the columns, so the order of each sum does not depend on their number.
    start = LANE_COUNT * (scales.shape[1] * thread_index // (LANE_COUNT * thread_count))
    stop = LANE_COUNT * (scales.shape[1] * (thread_index + 1) // (LANE_COUNT * thread_count))
    if thread_index == thread_count - 1:
        stop = scales.shape[1]
    for substrate_index in range(len(scales)):
        factors = scales[substrate_index, start:stop]
        sums = grad_log_scales[substrate_index, start:stop]
        fill_row(sums, float32(0))
        for row in range(max(row_offsets[substrate_index], 0), min(row_offsets[substrate_index + 1], len(grad_output))):
            gradients = grad_output[row, start:stop]
            scaled_gradients = scaled_grad[row, start:stop]
            for i in range(len(gradients)):
                scaled_gradients[i] = gradients[i] * factors[i]
            if len(y):
                outputs = y[row, start:stop]
                for i in range(len(gradients)):
                    sums[i] += gradients[i] * outputs[i]


@jit_entry_point
def scale_gradient_kernel(
    max_threads: int,
    grad_output: Array,
    y: Array,
    scales: Array,
    row_offsets: Array,
    scaled_grad: Array,
    grad_log_scales: Array,
) -> None:
    """Apply the scales to an output gradient, and compute their own gradient in the same pass.

    Args:
        max_threads: The number of threads that may be used.
        grad_output: Shape (P, rows).
        y: The matmul's output (P, rows), or an empty array if the scales are frozen.
        scales: Shape (S, rows).
        row_offsets: Shape (S + 1,), as for `multiply`.
        scaled_grad: Shape (P, rows). Receives `grad_output * scales` in the rows that have a substrate.
        grad_log_scales: Shape (S, rows). Receives the sum of `grad_output * y` over each substrate's rows.
    """
    operands = (grad_output, y, scales, row_offsets, scaled_grad, grad_log_scales)
    run_in_parallel(_scale_task, choose_thread_count(grad_output.size, max_threads), operands)
