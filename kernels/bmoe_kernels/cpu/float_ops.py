"""Linear layers on float matrices that are read once, such as a router's weights.

A token's sums are accumulated in the same order for any batch and any number of threads. The loops are unrolled over
four matrix rows, which share each load of a token's vector. A 16-bit matrix is converted to float32 in blocks of rows.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32, int64

from .addresses import get_array_address, view_address
from .dtypes import FLOAT32, convert_floats, get_float_size
from .jit import Array, jit_allocating, jit_inline, jit_kernel
from .threads import choose_thread_count, partition_range, run_in_parallel
from .tile import prefetch_element
from .vectors import LANE_COUNT, load_vector, splat_scalar, sum_lanes

_UNROLLED_ROWS = 4
#: The number of tokens that share a pass over a matrix, which keeps their activations in the inner caches.
_TOKEN_BLOCK_SIZE = 8
#: The size of a block of rows, which stays in the L1 cache after conversion.
_ROW_BLOCK_ELEMENTS = 2048


class Matrix(NamedTuple):
    """Contiguous rows, whose dtype is a value of `dtypes.DTYPE_CODES`."""

    address: int
    dtype: int
    width: int


@jit_inline
def _count_block_rows(width: int) -> int:
    return _UNROLLED_ROWS * max(_ROW_BLOCK_ELEMENTS // (_UNROLLED_ROWS * width), 1)


@jit_inline
def _load_rows(matrix: Matrix, first_row: int, row_count: int, buffer: Array) -> int:
    """Return the address of rows of `matrix` as float32: in place, or converted into `buffer`."""
    address = matrix.address + first_row * matrix.width * get_float_size(matrix.dtype)
    if matrix.dtype == FLOAT32:
        return address
    convert_floats(address, matrix.dtype, get_array_address(buffer), int64(FLOAT32), row_count * matrix.width)
    return get_array_address(buffer)


@jit_inline
def _get_four_rows(first_row: int, row_count: int) -> tuple[int, int, int, int]:
    """Return four consecutive row indices, clamped to the last row."""
    last_row = row_count - 1
    return first_row, min(first_row + 1, last_row), min(first_row + 2, last_row), min(first_row + 3, last_row)


@jit_kernel
def multiply_transposed(x: Array, matrix: Array, out: Array, start: int) -> None:
    """Compute `out[:, start : start + len(matrix)] = x @ matrix.T`."""
    row_count, width = matrix.shape
    vectorized_width = width & -LANE_COUNT
    for first_row in range(0, row_count, _UNROLLED_ROWS):
        row0, row1, row2, row3 = _get_four_rows(first_row, row_count)
        for token in range(len(x)):
            sum0 = sum1 = sum2 = sum3 = splat_scalar(float32(0))
            for column in range(0, vectorized_width, LANE_COUNT):
                values = load_vector(x, token * width + column)
                if token == 0:  # the next rows, in address order
                    for line in range(_UNROLLED_ROWS):
                        prefetch_element(matrix, (row3 + 1) * width + _UNROLLED_ROWS * column + line * LANE_COUNT)
                sum0 = sum0 + values * load_vector(matrix, row0 * width + column)
                sum1 = sum1 + values * load_vector(matrix, row1 * width + column)
                sum2 = sum2 + values * load_vector(matrix, row2 * width + column)
                sum3 = sum3 + values * load_vector(matrix, row3 * width + column)
            total0 = sum_lanes(sum0)
            total1 = sum_lanes(sum1)
            total2 = sum_lanes(sum2)
            total3 = sum_lanes(sum3)
            for column in range(vectorized_width, width):
                total0 += x[token, column] * matrix[row0, column]
                total1 += x[token, column] * matrix[row1, column]
                total2 += x[token, column] * matrix[row2, column]
                total3 += x[token, column] * matrix[row3, column]
            out[token, start + row0] = total0
            out[token, start + row1] = total1
            out[token, start + row2] = total2
            out[token, start + row3] = total3


@jit_kernel
def _linear_task(thread_index: int, thread_count: int, x: Array, matrix: Matrix, buffers: Array, out: Array) -> None:
    """Threads divide the pairs of a block of tokens and a block of rows, since a router has few rows."""
    row_count = out.shape[1]
    block_rows = _count_block_rows(matrix.width)
    row_block_count = -(-row_count // block_rows)
    token_block_count = -(-len(x) // _TOKEN_BLOCK_SIZE)
    for block in partition_range(token_block_count * row_block_count, thread_index, thread_count):
        first_token = block // row_block_count * _TOKEN_BLOCK_SIZE
        stop_token = first_token + _TOKEN_BLOCK_SIZE
        first_row = block % row_block_count * block_rows
        count = min(block_rows, row_count - first_row)
        rows = view_address(_load_rows(matrix, first_row, count, buffers[thread_index]), float32, (count, matrix.width))
        multiply_transposed(x[first_token:stop_token], rows, out[first_token:stop_token], first_row)


@jit_allocating
def compute_float_linear(max_threads: int, x: Array, matrix: Matrix, out: Array) -> None:
    """Compute `out = x @ matrix.T`."""
    thread_count = choose_thread_count(out.size * matrix.width // LANE_COUNT, max_threads)
    buffer_size = 0 if matrix.dtype == FLOAT32 else _count_block_rows(matrix.width) * matrix.width
    buffers = np.empty((thread_count, buffer_size), float32)
    run_in_parallel(_linear_task, thread_count, (x, matrix, buffers, out))
