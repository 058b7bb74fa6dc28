"""Activations as int8, in the column order in which the matmul kernel reads them.

One shift and one mask extract a *quad*, four adjacent columns, from each tile of weights. The matmul kernel does not
restore the column order, so the activations are permuted to match: a *chunk* of columns holds the first quads of all
its tiles, then the second quads, and so on. Each scale group is padded with zeros to a whole number of chunks.

For a matmul that decodes trellis codes, each block of 32 columns is instead *interleaved*, as `trellis` describes.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import layout
from .butterfly import ROUNDING_BIAS
from .launching import ceil_div, round_up_to_power_of_two

_ACTIVATION_MAX = tl.constexpr(float(layout.ACTIVATION_MAX))
_ROUNDING_BIAS_BITS = tl.constexpr(0x4B400000)
#: The smallest reduction dimension of an int8 tensor-core instruction.
_MIN_CHUNK_SIZE = 32
_NOT_INTERLEAVED = tl.constexpr(False)


class ColumnLayout(NamedTuple):
    """The partition of a matrix's columns into scale groups and chunks. Sizes are in columns."""

    group_count: tl.constexpr
    group_size: tl.constexpr
    chunk_size: tl.constexpr
    chunks_per_group: tl.constexpr
    is_interleaved: tl.constexpr = _NOT_INTERLEAVED


class QuantizedRows(NamedTuple):
    codes: Tensor  # (P, group_count * chunks_per_group * chunk_size) int8
    scales: Tensor  # (P,) float32: the value of code 1
    code_sums: Tensor  # (P,) int32
    columns: ColumnLayout


def make_column_layout(column_count: int, group_count: int, max_chunk_size: int) -> ColumnLayout:
    """Return the layout with the largest chunks. Above 128 columns, their padding may add at most an eighth."""
    group_size = column_count // group_count
    chunk_size = max(min(round_up_to_power_of_two(group_size), max_chunk_size), _MIN_CHUNK_SIZE)
    while chunk_size > 128 and -group_size % chunk_size > group_size // 8:
        chunk_size //= 2
    return ColumnLayout(*map(tl.constexpr, (group_count, group_size, chunk_size, ceil_div(group_size, chunk_size))))


def allocate_quantized_rows(row_count: int, columns: ColumnLayout, device: torch.device) -> QuantizedRows:
    """Return rows that are uninitialized, except that their padding columns are zero."""
    padded_group_size = columns.chunks_per_group.value * columns.chunk_size.value
    allocate = torch.empty if padded_group_size == columns.group_size.value else torch.zeros
    codes = allocate((row_count, columns.group_count.value * padded_group_size), dtype=torch.int8, device=device)
    scales = torch.empty(row_count, dtype=torch.float32, device=device)
    code_sums = torch.empty(row_count, dtype=torch.int32, device=device)
    return QuantizedRows(codes, scales, code_sums, columns)


@triton.jit
def locate_row_codes(x: QuantizedRows, row: tl.tensor) -> tl.tensor:
    return x.codes + row.to(tl.int64) * (x.columns.group_count * x.columns.chunks_per_group * x.columns.chunk_size)


@triton.jit
def compute_code_offset(column: tl.tensor, columns: ColumnLayout) -> tl.tensor:
    """Return the offset of `column` within a row of `QuantizedRows.codes`."""
    CHUNK_SIZE: tl.constexpr = columns.chunk_size
    column = column.to(tl.uint32)
    if columns.group_count > 1:
        column = column // columns.group_size * (columns.chunks_per_group * CHUNK_SIZE) + column % columns.group_size
    if columns.is_interleaved:
        offset = column // 32 * 32 + column % 16 * 2 + column // 16 % 2
    else:
        quad_start = column // CHUNK_SIZE * CHUNK_SIZE + column // 4 % 4 * (CHUNK_SIZE // 4)
        offset = quad_start + column % CHUNK_SIZE // 16 * 4 + column % 4
    return offset.to(tl.int32)


@triton.jit
def store_chunk(
    row_pointers: tl.tensor, row_mask: tl.tensor, chunk: tl.tensor, values: tl.tensor, columns: ColumnLayout
) -> None:
    """Store `values` (R, chunk_size) in the dense rows at `row_pointers` (R,), restoring the column order."""
    ROW_COUNT: tl.constexpr = row_pointers.shape[0]
    CHUNK_SIZE: tl.constexpr = columns.chunk_size
    values = values.reshape(ROW_COUNT, 4, CHUNK_SIZE // 16, 4).permute(0, 2, 1, 3).reshape(ROW_COUNT, CHUNK_SIZE)
    column_in_group = chunk % columns.chunks_per_group * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)
    column = chunk // columns.chunks_per_group * columns.group_size + column_in_group
    mask = row_mask[:, None] & (column_in_group < columns.group_size)[None, :]
    tl.store(row_pointers[:, None] + column[None, :], values, mask)


@triton.jit
def compute_abs_bits(x: tl.tensor) -> tl.tensor:
    """Return the bits of `abs(x)` as int32. Their maximum propagates NaN, which a maximum of floats does not."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def compute_row_scales(absmax_bits: tl.tensor) -> tuple:
    """Return a row's inverse scale and its scale, from its largest `compute_abs_bits`."""
    absmax = absmax_bits.to(tl.float32, bitcast=True)
    absmax = tl.where(absmax < 1e-30, 1e-30, absmax)
    max_code = tl.full(absmax.shape, _ACTIVATION_MAX, tl.float32)
    return tl.div_rn(max_code, absmax), tl.div_rn(absmax, max_code)


@triton.jit
def quantize_values(x: tl.tensor, inverse_scale: tl.tensor) -> tl.tensor:
    # The minimum prevents a fused multiply-add, which would round ties differently from the reference.
    biased = tl.minimum(x * inverse_scale, _ACTIVATION_MAX) + ROUNDING_BIAS
    return biased.to(tl.int32, bitcast=True) - _ROUNDING_BIAS_BITS
