"""The grouped matmul of int8 activations and packed matrices, on tensor cores.

The weights are the left operand, which tensor cores read from registers: they are unpacked there, and never stored in
a wider type. With few tokens, the same loop runs on blocks with few rows and many columns, and is memory-bound.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import Substrates
from ..trellis_layout import is_trellis_table
from .launching import MAX_REGISTERS_PER_THREAD, ceil_div, launch_kernel, round_up_to_power_of_two
from .packing import (
    GRID_COUNT,
    Bank,
    BankShape,
    find_matrix,
    get_grid_bits,
    get_grid_levels,
    infer_bank_shape,
    is_grid_possible,
    load_chunk,
    make_bank,
    select_bank,
)
from .quantization import QuantizedRows, allocate_quantized_rows, locate_row_codes, make_column_layout
from .segments import count_max_blocks, find_block
from .trellis import expand_trellis
from .trellis_matmul import multiply_trellis_block
from .tuning import run_fastest

#: Up to this many columns, a sum of int8 products cannot overflow int32.
_MAX_INT32_COLUMNS = tl.constexpr(2**17)


class MatmulConfig(NamedTuple):
    block_tokens: int
    block_rows: int
    max_chunk_size: int
    warp_count: int
    pipeline_depth: int | None = None  # Triton's `num_stages`; if None, it is derived from each grid's bytes per chunk
    decodes_trellis: bool = False  # in the loop. Otherwise a trellis-coded bank is expanded first.
    max_registers: int = MAX_REGISTERS_PER_THREAD


TINY_CONFIG = MatmulConfig(block_tokens=8, block_rows=32, max_chunk_size=512, warp_count=2)
SMALL_CONFIG = MatmulConfig(block_tokens=32, block_rows=64, max_chunk_size=256, warp_count=4)
MEDIUM_CONFIG = MatmulConfig(block_tokens=64, block_rows=64, max_chunk_size=128, warp_count=4)
LARGE_CONFIG = MatmulConfig(block_tokens=64, block_rows=128, max_chunk_size=128, warp_count=4)
#: One such program occupies a multiprocessor, so nothing overlaps its prologue and epilogue. It needs many columns.
HUGE_CONFIG = MatmulConfig(block_tokens=128, block_rows=128, max_chunk_size=128, warp_count=8)
#: It needs more shared memory than many GPUs have, so it is only a candidate for tuning.
MAXIMAL_CONFIG = MatmulConfig(block_tokens=256, block_rows=128, max_chunk_size=128, warp_count=8, pipeline_depth=3)
_CONFIGS_BY_SIZE = (TINY_CONFIG, SMALL_CONFIG, MEDIUM_CONFIG, LARGE_CONFIG, HUGE_CONFIG, MAXIMAL_CONFIG)
#: By `block_tokens`, a register limit at which decoding trellis codes does not spill. It raises occupancy.
_TRELLIS_REGISTERS = {16: 96, 32: 128, 64: 168, 128: 255}


def _estimate_block_tokens(input_count: int, substrate_count: int) -> float:
    """Return the tokens that a block should hold: those of a substrate whose load is above the mean."""
    return input_count if substrate_count == 1 else 1.5 * input_count / substrate_count


def select_matmul_config(input_count: int, column_count: int, substrates: Substrates) -> MatmulConfig:
    """Return the default configuration for activations of shape (input_count, column_count)."""
    substrate_count, row_count, group_count = substrates.scales.shape
    tokens_per_substrate = _estimate_block_tokens(input_count, substrate_count)
    if tokens_per_substrate <= 8:
        return TINY_CONFIG
    if tokens_per_substrate <= 32:
        return SMALL_CONFIG
    # Scale groups need a second accumulator, and there must be enough large blocks to occupy the GPU.
    if group_count > 1 or input_count * row_count < 128**3:
        return MEDIUM_CONFIG
    return HUGE_CONFIG if tokens_per_substrate > 128 and column_count >= 4096 else LARGE_CONFIG


def _list_trellis_configs(input_count: int, substrate_count: int) -> tuple[MatmulConfig, ...]:
    """Return the configuration that decodes in its loop and, if that repeats the decoding, one that expands first."""
    token_count = round_up_to_power_of_two(math.ceil(_estimate_block_tokens(input_count, substrate_count)))
    block_tokens = min(max(token_count, min(_TRELLIS_REGISTERS)), max(_TRELLIS_REGISTERS))
    # On an H200, this block shape was within 10% of the fastest one that decodes, at every measured batch size.
    config = MatmulConfig(
        block_tokens=block_tokens,
        block_rows=64,
        max_chunk_size=128,
        warp_count=4,
        pipeline_depth=3,
        decodes_trellis=True,
        max_registers=_TRELLIS_REGISTERS[block_tokens],
    )
    return (config,) if token_count <= block_tokens else (config, MAXIMAL_CONFIG)


def list_matmul_configs(input_count: int, column_count: int, substrates: Substrates) -> tuple[MatmulConfig, ...]:
    """Return the candidates for tuning: the default and, for plain weights, the next smaller and larger ones."""
    if is_trellis_table(substrates.table):
        return _list_trellis_configs(input_count, len(substrates.table))
    default = select_matmul_config(input_count, column_count, substrates)
    index = _CONFIGS_BY_SIZE.index(default)
    smaller = _CONFIGS_BY_SIZE[:index][-1:]
    larger = _CONFIGS_BY_SIZE[index + 1 :][:1]
    if default is MEDIUM_CONFIG and substrates.scales.shape[2] > 1:
        return default, *smaller
    return default, *smaller, *larger


def run_tuned_matmul(
    run: Callable[[MatmulConfig], Tensor], input_count: int, column_count: int, substrate_banks: Sequence[Substrates]
) -> Tensor:
    """Return `run(config)`, which quantizes `input_count` rows and multiplies them, for the fastest configuration."""
    substrates = substrate_banks[0]
    bank = make_bank(substrates)
    problem = (
        round_up_to_power_of_two(input_count),
        len(substrate_banks),
        *(size.value for size in infer_bank_shape(column_count, bank)),
        bank.scales.shape[2],
    )
    return run_fastest(run, list_matmul_configs(input_count, column_count, substrates), problem, bank.scales.device)


def allocate_matmul_input(
    input_count: int, column_count: int, substrates: Substrates, config: MatmulConfig
) -> QuantizedRows:
    columns = make_column_layout(column_count, substrates.scales.shape[2], config.max_chunk_size)
    columns = columns._replace(is_interleaved=tl.constexpr(config.decodes_trellis))
    return allocate_quantized_rows(input_count, columns, substrates.scales.device)


@triton.constexpr_function
def _select_pipeline_depth(requested: int | None, tokens: int, rows: int, chunk_size: int, bits: int) -> int:
    """Return the chunks in flight: enough to hide memory latency, and few enough for programs to share a processor."""
    if requested is not None:
        return requested
    bytes_per_chunk = chunk_size * (tokens + rows * bits // 8)
    return max(min(40 * 1024 // bytes_per_chunk, 8), 3)


@triton.jit
def _load_epilogue_operands(x: QuantizedRows, token: tl.tensor, token_mask: tl.tensor, scales: tl.tensor) -> tuple:
    code_sums = tl.load(x.code_sums + token, token_mask, other=0)
    input_scales = tl.load(x.scales + token, token_mask, other=0.0)
    return code_sums, input_scales, tl.load(scales)


@triton.jit
def _multiply_block(
    x: QuantizedRows,
    token: tl.tensor,
    token_mask: tl.tensor,
    matrix: tl.tensor,
    scales: tl.tensor,
    first_row: tl.tensor,
    chunk_count: tl.tensor,
    shape: BankShape,
    GRID: tl.constexpr,
    PIPELINE_DEPTH: tl.constexpr,
) -> tl.tensor:
    """Return the outputs (rows, tokens). `scales` (rows,) point at each row's first scale."""
    BLOCK_TOKENS: tl.constexpr = token.shape[0]
    BLOCK_ROWS: tl.constexpr = scales.shape[0]
    CHUNK_SIZE: tl.constexpr = x.columns.chunk_size
    BITS: tl.constexpr = get_grid_bits(GRID)
    ZERO_POINT: tl.constexpr = get_grid_levels(GRID) // 2
    SCALE_EACH_CHUNK: tl.constexpr = x.columns.group_count > 1 or shape.column_count > _MAX_INT32_COLUMNS
    # Codes that fit in int8 are multiplied as they are, and the epilogue corrects for their zero point.
    LOAD_ZERO_POINT: tl.constexpr = ZERO_POINT if SCALE_EACH_CHUNK or BITS == 8 else 0
    DEPTH: tl.constexpr = _select_pipeline_depth(PIPELINE_DEPTH, BLOCK_TOKENS, BLOCK_ROWS, CHUNK_SIZE, BITS)
    input_pointers = locate_row_codes(x, token)[None, :] + tl.arange(0, CHUNK_SIZE)[:, None]
    integer_sums = tl.zeros((BLOCK_ROWS, BLOCK_TOKENS), tl.int32)
    scaled_sums = tl.zeros((BLOCK_ROWS, BLOCK_TOKENS), tl.float32)
    # A small block loads the epilogue's operands first, which hides their latency. A large one lacks the registers.
    if BLOCK_TOKENS <= 32:
        code_sums, input_scales, row_scales = _load_epilogue_operands(x, token, token_mask, scales)
    for chunk in tl.range(0, chunk_count, num_stages=DEPTH):
        weights = load_chunk(matrix, first_row, chunk, shape, x.columns, BLOCK_ROWS, BITS, LOAD_ZERO_POINT)
        inputs = tl.load(input_pointers + chunk * CHUNK_SIZE, token_mask[None, :], other=0)
        if SCALE_EACH_CHUNK:
            group_scales = tl.load(scales + chunk // x.columns.chunks_per_group)
            scaled_sums += tl.dot(weights, inputs, out_dtype=tl.int32).to(tl.float32) * group_scales[:, None]
        else:
            integer_sums = tl.dot(weights, inputs, integer_sums, out_dtype=tl.int32)
    if BLOCK_TOKENS > 32:
        code_sums, input_scales, row_scales = _load_epilogue_operands(x, token, token_mask, scales)
    if not SCALE_EACH_CHUNK:
        integer_sums -= code_sums[None, :] * (ZERO_POINT - LOAD_ZERO_POINT)
        scaled_sums = integer_sums.to(tl.float32) * row_scales[:, None]
    return scaled_sums * (input_scales * (1 / ZERO_POINT))[None, :]


# With a constant `chunk_count`, a short loop would be fully unrolled and spill registers.
@triton.jit(do_not_specialize=["pair_count", "chunk_count"])
def matmul_kernel(
    x: QuantizedRows,
    gather_index: tl.tensor,
    row_offsets: tl.tensor,
    first_bank: Bank,
    second_bank: Bank,
    output: tl.tensor,
    pair_count: tl.tensor,
    chunk_count: tl.tensor,
    shape: BankShape,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    PIPELINE_DEPTH: tl.constexpr,
) -> None:
    ROW_BLOCK_COUNT: tl.constexpr = (shape.row_count + BLOCK_ROWS - 1) // BLOCK_ROWS
    token_block = tl.program_id(0) // ROW_BLOCK_COUNT
    first_row = tl.program_id(0) % ROW_BLOCK_COUNT * BLOCK_ROWS
    bank = first_bank
    if second_bank is not None:
        is_second = token_block % 2 == 1
        token_block = token_block // 2
        output += is_second.to(tl.int64) * pair_count * shape.row_count
        bank = select_bank(is_second, first_bank, second_bank)
    substrate, start, end = find_block(row_offsets, token_block, pair_count, shape.substrate_count, BLOCK_TOKENS)
    if start >= end:
        return
    pair = start + tl.arange(0, BLOCK_TOKENS)
    row = first_row + tl.arange(0, BLOCK_ROWS)
    token_mask = tl.arange(0, BLOCK_TOKENS) < (end - start).to(tl.int32)
    outputs = tl.zeros((BLOCK_ROWS, BLOCK_TOKENS), tl.float32)
    if substrate < shape.substrate_count:
        token = pair if gather_index is None else tl.load(gather_index + pair, token_mask, other=0)
        bank_row = substrate.to(tl.int64) * shape.row_count + tl.minimum(row, shape.row_count - 1)
        scales = bank.scales + bank_row * x.columns.group_count
        if shape.is_trellis:
            outputs = multiply_trellis_block(
                x, token, token_mask, bank, substrate, first_row, scales, shape, PIPELINE_DEPTH
            )
        else:
            matrix, matrix_grid = find_matrix(bank, substrate, shape)
            outputs = tl.full((BLOCK_ROWS, BLOCK_TOKENS), float("nan"), tl.float32)
            for grid in tl.static_range(GRID_COUNT):
                if is_grid_possible(grid, shape.code_bits):  # noqa: SIM102
                    if matrix_grid == grid:
                        outputs = _multiply_block(
                            x, token, token_mask, matrix, scales, first_row, chunk_count, shape, grid, PIPELINE_DEPTH
                        )
    offsets = tl.arange(0, BLOCK_TOKENS)[None, :].to(tl.int64) * shape.row_count + tl.arange(0, BLOCK_ROWS)[:, None]
    pointers = output + (start * shape.row_count + first_row) + offsets
    tl.store(pointers, outputs, token_mask[None, :] & (row < shape.row_count)[:, None])


def multiply_matrices(
    x: QuantizedRows,
    substrate_banks: Sequence[Substrates],
    row_offsets: Tensor | None,
    config: MatmulConfig,
    dtype: torch.dtype,
    gather_index: Tensor | None = None,
) -> Tensor:
    """Multiply P rows of `x`, sorted by substrate, by their substrate in each bank.

    Args:
        x: From `allocate_matmul_input` with the same `config`.
        substrate_banks: One or two banks of the same shape. With `config.decodes_trellis`, all are trellis-coded.
        row_offsets: Shape (S + 1,). If None, all rows use the first substrate.
        dtype: Of the result.
        gather_index: Shape (P,): the rows of `x` to multiply. If None, all rows in order.

    Returns:
        Shape (len(substrate_banks), P, rows).
    """
    column_count = x.columns.group_count.value * x.columns.group_size.value
    if not config.decodes_trellis:
        substrate_banks = [expand_trellis(substrates, column_count) for substrates in substrate_banks]
    banks = [make_bank(substrates) for substrates in substrate_banks]
    substrate_count, row_count, group_count = banks[0].scales.shape
    pair_count = len(x.codes if gather_index is None else gather_index)
    token_block_count = count_max_blocks(pair_count, 0 if row_offsets is None else substrate_count, config.block_tokens)
    output = torch.empty((len(banks), pair_count, row_count), dtype=dtype, device=x.codes.device)
    launch_kernel(
        matmul_kernel,
        token_block_count * len(banks) * ceil_div(row_count, config.block_rows),
        output.device,
        x,
        gather_index,
        row_offsets,
        banks[0],
        banks[1] if len(banks) > 1 else None,
        output,
        pair_count,
        group_count * x.columns.chunks_per_group.value,
        infer_bank_shape(column_count, *banks),
        config.block_tokens,
        config.block_rows,
        config.pipeline_depth,
        warp_count=config.warp_count,
        max_registers=config.max_registers,
    )
    return output
