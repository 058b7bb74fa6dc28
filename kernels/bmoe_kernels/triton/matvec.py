"""Matrix-vector products for decoding: one input row per program, on `dp4a`, with no sorting by substrate.

A program can also compute its input row (rotation, activation and quantization) while its weights are prefetched.
That repeats the row's work in every program, and saves a launch. The weighted sum over a token's pairs needs no launch
either: of the programs that compute the same outputs for those pairs, the last to finish adds them.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import layout
from ..operands import Substrates
from ..trellis_layout import count_blocks
from .butterfly import count_slots
from .launching import (
    INTERPRETED,
    MAX_REGISTERS_PER_THREAD,
    WARP_SIZE,
    ceil_div,
    launch_kernel,
    round_up_to_power_of_two,
)
from .packing import (
    GRID_COUNT,
    Bank,
    BankShape,
    find_matrix,
    get_grid_bits,
    get_grid_levels,
    infer_bank_shape,
    is_grid_possible,
    make_bank,
    select_bank,
)
from .prefetch import prefetch_addresses, prefetch_bytes
from .quantization import ColumnLayout, QuantizedRows, allocate_quantized_rows, locate_row_codes
from .routing import Combination, combine_columns
from .row_transform import (
    RowExperts,
    RowTransform,
    TransformParams,
    apply_row_transform,
    make_transform_params,
    transform_rows,
)
from .trellis import MAX_RATE, decode_interleaved, find_row_tiles, interleave_bytes, load_index_words
from .tuning import run_fastest

#: The widest input row that every program recomputes. A wider one takes longer than the launch that it saves.
MAX_FUSED_WIDTH = 2048
#: Two programs per multiprocessor of an H100. With more, the input would be recomputed in a second wave of programs.
MAX_FUSED_PROGRAMS = 264
#: The most row tiles that a program takes to stay within `MAX_FUSED_PROGRAMS`.
MAX_FUSED_ROW_TILES = 8
FUSED_WARP_COUNT = 8
UNFUSED_WARP_COUNT = 4
#: A thread's int32 accumulators, each for one row of one tile. They bound the tiles per iteration.
ACCUMULATORS_PER_THREAD = 16
#: The same for trellis-coded banks, where each is for one row of one block and needs up to eight more registers.
TRELLIS_WORDS_PER_THREAD = 4
#: Per thread, so that two fused programs fit on a multiprocessor. Unconstrained, the assembler takes about 180.
TRELLIS_MAX_REGISTERS = 128


class PairRouting(NamedTuple):
    """The router's output, unsorted. Pair p is slot `p % K` of token `p // K`."""

    expert_index: Tensor  # (T, K), contiguous
    substrate_of: Tensor  # (E,)
    expert_count: tl.constexpr


class FusedSum(NamedTuple):
    """The state of the weighted sum inside a block's last launch. An earlier launch gets it without `combination`."""

    arrival_counts: Tensor  # (T, row tiles of the output) int32: finished programs. The earlier launch zeroes them.
    combination: Combination | None = None


class MatvecConfig(NamedTuple):
    row_tiles: int  # per program
    column_tiles: int  # per iteration
    warp_count: int
    fuse_input: bool


def _make_matvec_config(row_tiles: int, warp_count: int, column_count: int, fuse_input: bool) -> MatvecConfig:
    max_column_tiles = ACCUMULATORS_PER_THREAD * WARP_SIZE * warp_count // (layout.TILE_SIZE * row_tiles)
    column_tiles = min(round_up_to_power_of_two(layout.count_tiles(column_count)), max_column_tiles)
    return MatvecConfig(row_tiles, column_tiles, warp_count, fuse_input)


def select_matvec_config(product_count: int, row_count: int, column_count: int) -> MatvecConfig:
    """Return the default configuration for `product_count` products with matrices of shape (row_count, column_count).

    A fused program takes the fewest row tiles that keep the launch within `MAX_FUSED_PROGRAMS`. The launch then has
    more than half of that many programs, unless the products have fewer row tiles in all.
    """
    max_programs_per_product = MAX_FUSED_PROGRAMS // product_count
    row_tiles = round_up_to_power_of_two(ceil_div(layout.count_tiles(row_count), max(max_programs_per_product, 1)))
    if column_count <= MAX_FUSED_WIDTH and max_programs_per_product > 0 and row_tiles <= MAX_FUSED_ROW_TILES:
        return _make_matvec_config(row_tiles, FUSED_WARP_COUNT, column_count, fuse_input=True)
    return _make_matvec_config(1, UNFUSED_WARP_COUNT, column_count, fuse_input=False)


def list_matvec_configs(product_count: int, row_count: int, column_count: int) -> tuple[MatvecConfig, ...]:
    """Return the candidates for tuning: the default, and the unfused one that was fastest most often on an H200."""
    default = select_matvec_config(product_count, row_count, column_count)
    return default, _make_matvec_config(2, UNFUSED_WARP_COUNT, column_count, fuse_input=False)


def _select_trellis_blocks(config: MatvecConfig, column_count: int) -> int:
    """Return the blocks of a trellis-coded row tile that a program decodes per iteration."""
    max_blocks = TRELLIS_WORDS_PER_THREAD * WARP_SIZE * config.warp_count // (layout.TILE_SIZE * config.row_tiles)
    return max(min(round_up_to_power_of_two(count_blocks(column_count)), max_blocks), 1)


@triton.jit
def _accumulate_byte_dot(
    weights: tl.tensor, inputs: tl.tensor, accumulator: tl.tensor, SIGNED_WEIGHTS: tl.constexpr = False
) -> tl.tensor:
    """Add the dot product of the four bytes of two int32 words to `accumulator`. The bytes of `inputs` are signed."""
    if INTERPRETED:
        for byte in tl.static_range(4):
            weight = weights << (24 - 8 * byte) >> 24
            accumulator += (weight if SIGNED_WEIGHTS else weight & 255) * (inputs << (24 - 8 * byte) >> 24)
    else:
        PTX: tl.constexpr = "dp4a.s32.s32 $0, $1, $2, $3;" if SIGNED_WEIGHTS else "dp4a.u32.s32 $0, $1, $2, $3;"
        accumulator = tl.inline_asm_elementwise(
            PTX, "=r,r,r,r", [weights, inputs, accumulator], dtype=tl.int32, is_pure=True, pack=1
        )
    return accumulator


@triton.constexpr_function
def _make_byte_mask(first_bit: int, stop_bit: int) -> int:
    """Return the int32 that has bits `first_bit` to `stop_bit - 1` set in each byte."""
    return int.from_bytes(bytes([(1 << stop_bit) - (1 << first_bit)] * 4), signed=True)


@triton.jit
def _load_weight_quad(word_pointers: tl.tensor, QUAD: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Load the codes of four adjacent columns as the bytes of an int32. The compiler merges repeated loads."""
    VECTOR: tl.constexpr = QUAD * BITS // 8
    SHIFT: tl.constexpr = QUAD * BITS % 8
    LOW_BITS: tl.constexpr = min(BITS, 8 - SHIFT)
    quad = tl.load(word_pointers + 16 * VECTOR) >> SHIFT & _make_byte_mask(0, LOW_BITS)
    if LOW_BITS < BITS:
        quad |= tl.load(word_pointers + 16 * (VECTOR + 1)) << LOW_BITS & _make_byte_mask(LOW_BITS, BITS)
    return quad


@triton.jit
def _load_input_quads(input_words: tl.tensor, tile: tl.tensor, mask: tl.tensor) -> tuple:
    """Return the four quads of each `tile` (n,) of an input row, each (n,) int32 and zero where masked."""
    quads = tl.load(input_words + 4 * tile[:, None] + tl.arange(0, 4), mask[:, None], other=0)
    even_quads, odd_quads = quads.reshape(tile.shape[0], 2, 2).split()
    quad_0, quad_2 = even_quads.split()
    quad_1, quad_3 = odd_quads.split()
    return quad_0, quad_1, quad_2, quad_3


@triton.jit
def _multiply_row(
    x: QuantizedRows,
    input_row: tl.tensor,
    matrix: tl.tensor,
    scales: tl.tensor,
    row_tile: tl.tensor,
    COLUMN_TILES: tl.constexpr,
    GRID: tl.constexpr,
) -> tl.tensor:
    """Return the outputs (row tiles, 16). `scales`, of that shape, point at each row's first scale."""
    BITS: tl.constexpr = get_grid_bits(GRID)
    ZERO_POINT: tl.constexpr = get_grid_levels(GRID) // 2
    TILE_COUNT: tl.constexpr = x.columns.group_count * x.columns.chunks_per_group
    BLOCK_SHAPE: tl.constexpr = (row_tile.shape[0], COLUMN_TILES, 16)
    first_words = matrix.to(tl.pointer_type(tl.int32)) + row_tile.to(tl.int64) * (TILE_COUNT * 8 * BITS)
    input_words = locate_row_codes(x, input_row).to(tl.pointer_type(tl.int32))
    integer_sums = tl.zeros(BLOCK_SHAPE, tl.int32)
    scaled_sums = tl.zeros(BLOCK_SHAPE, tl.float32)
    for first_tile in range(0, TILE_COUNT, COLUMN_TILES):
        tile = first_tile + tl.arange(0, COLUMN_TILES)
        # Past the last tile the weights repeat and the inputs are zero.
        clamped_tile = tile if TILE_COUNT % COLUMN_TILES == 0 else tl.minimum(tile, TILE_COUNT - 1)
        words = first_words[:, None, None] + (clamped_tile * (8 * BITS))[None, :, None] + tl.arange(0, 16)
        input_quads = _load_input_quads(input_words, tile, tile < TILE_COUNT)
        input_sums = tl.zeros((1, COLUMN_TILES, 1), tl.int32)
        for quad in tl.static_range(4):
            input_quad = input_quads[quad][None, :, None]
            integer_sums = _accumulate_byte_dot(_load_weight_quad(words, quad, BITS), input_quad, integer_sums)
            input_sums = _accumulate_byte_dot(tl.full(input_sums.shape, 0x01010101, tl.int32), input_quad, input_sums)
        if x.columns.group_count > 1:
            group_scales = tl.load(scales[:, None, :] + (clamped_tile // x.columns.chunks_per_group)[None, :, None])
            scaled_sums += (integer_sums - ZERO_POINT * input_sums).to(tl.float32) * group_scales
            integer_sums = tl.zeros(BLOCK_SHAPE, tl.int32)
    if x.columns.group_count > 1:
        outputs = tl.sum(scaled_sums, 1)
    else:
        centered_sums = tl.sum(integer_sums, 1) - ZERO_POINT * tl.load(x.code_sums + input_row)
        outputs = centered_sums.to(tl.float32) * tl.load(scales)
    return outputs * (tl.load(x.scales + input_row) * (1 / ZERO_POINT))


@triton.jit
def _prepare_input_row(
    input_params: TransformParams,
    input_row: tl.tensor,
    expert: tl.tensor,
    WIDTH: tl.constexpr,
    SLOT_COUNT: tl.constexpr,
    FUSE_INPUT: tl.constexpr,
) -> tl.tensor:
    """Return the index of this program's quantized input row. With `FUSE_INPUT`, first compute that row."""
    if FUSE_INPUT:
        zero = tl.zeros((1,), tl.int64)
        transform_rows(input_params, zero + input_row, zero + tl.program_id(0), zero == 0, expert, WIDTH, SLOT_COUNT)
        tl.debug_barrier()
        input_row = tl.program_id(0)
    return input_row


@triton.jit
def _multiply_row_tiles(
    input_params: TransformParams,
    input_row: tl.tensor,
    expert: tl.tensor,
    bank: Bank,
    substrate: tl.tensor,
    first_row_tile: tl.tensor,
    shape: BankShape,
    SLOT_COUNT: tl.constexpr,
    ROW_TILES: tl.constexpr,
    COLUMN_TILES: tl.constexpr,
    FUSE_INPUT: tl.constexpr,
) -> tl.tensor:
    """Return the outputs (ROW_TILES, 16) from `first_row_tile` on, or NaN if the substrate's table entry is invalid."""
    matrix, matrix_grid = find_matrix(bank, substrate, shape)
    if FUSE_INPUT and shape.code_bits is not None and shape.row_count % (16 * ROW_TILES) == 0:
        ROW_TILE_BYTES: tl.constexpr = (shape.column_count + 15) // 16 * 32 * shape.code_bits
        if matrix_grid >= 0:
            prefetch_bytes(matrix + first_row_tile.to(tl.int64) * ROW_TILE_BYTES, ROW_TILES * ROW_TILE_BYTES)
    input_row = _prepare_input_row(input_params, input_row, expert, shape.column_count, SLOT_COUNT, FUSE_INPUT)
    row_tile = first_row_tile + tl.arange(0, ROW_TILES)
    row = tl.minimum(16 * row_tile[:, None] + tl.arange(0, 16), shape.row_count - 1)
    row_tile = tl.minimum(row_tile, (shape.row_count - 1) // 16)
    GROUP_COUNT: tl.constexpr = input_params.quantized_output.columns.group_count  # type: ignore[union-attr]
    scales = bank.scales + (substrate * shape.row_count + row) * GROUP_COUNT
    outputs = tl.full((ROW_TILES, 16), float("nan"), tl.float32)
    for grid in tl.static_range(GRID_COUNT):
        if is_grid_possible(grid, shape.code_bits):  # noqa: SIM102
            if matrix_grid == grid:
                outputs = _multiply_row(
                    input_params.quantized_output, input_row, matrix, scales, row_tile, COLUMN_TILES, grid
                )
    return outputs


@triton.jit
def _accumulate_trellis_blocks(
    x: QuantizedRows,
    input_row: tl.tensor,
    words: tl.tensor,
    row_tile_mask: tl.tensor,
    block_count: tl.tensor,
    sums: tl.tensor,
    RATE: tl.constexpr,
) -> tl.tensor:
    """Add the products of the row tiles in `row_tile_mask`, which are at `RATE`, to `sums` (row tiles, blocks, 16)."""
    BLOCKS: tl.constexpr = sums.shape[1]
    input_words = locate_row_codes(x, input_row).to(tl.pointer_type(tl.int32))
    row = tl.arange(0, 16)[None, None, :]
    updated_sums = sums
    for first_block in range(0, block_count, BLOCKS):
        block = first_block + tl.arange(0, BLOCKS)
        # The inputs are zero past the stored blocks and past the width, where the decoded values are arbitrary.
        is_stored = block < block_count
        first_quads = _load_input_quads(input_words, 2 * block, is_stored)
        second_mask = is_stored & (2 * block + 1 < x.columns.chunks_per_group)
        second_quads = _load_input_quads(input_words, 2 * block + 1, second_mask)
        mask = row_tile_mask[:, None, None] & is_stored[None, :, None]
        index_words = load_index_words(words[:, None, None], block[None, :, None], row, block_count, mask, RATE)
        for quad in tl.static_range(4):
            inputs = interleave_bytes(first_quads[quad][None, :, None], second_quads[quad][None, :, None])
            for half in tl.static_range(2):
                weights = decode_interleaved(index_words, quad, half, RATE)
                updated_sums = _accumulate_byte_dot(weights, inputs[half], updated_sums, SIGNED_WEIGHTS=True)
    return tl.where(row_tile_mask[:, None, None], updated_sums, sums)


@triton.jit
def _multiply_trellis_row_tiles(
    input_params: TransformParams,
    input_row: tl.tensor,
    expert: tl.tensor,
    bank: Bank,
    substrate: tl.tensor,
    first_row_tile: tl.tensor,
    shape: BankShape,
    SLOT_COUNT: tl.constexpr,
    ROW_TILES: tl.constexpr,
    BLOCKS: tl.constexpr,
    FUSE_INPUT: tl.constexpr,
) -> tl.tensor:
    """As `_multiply_row_tiles`, for a trellis-coded bank. It makes one pass for each distinct rate of its row tiles."""
    row_tile = tl.minimum(first_row_tile + tl.arange(0, ROW_TILES), (shape.row_count - 1) // 16)
    words, rate, block_count, max_value = find_row_tiles(bank, substrate, row_tile, shape)
    if FUSE_INPUT:
        # A row has at most `SLOT_COUNT / 16` blocks, and a block has fewer than eight vectors.
        vector = tl.arange(0, max(SLOT_COUNT // 2, 8))[None, :]
        prefetch_addresses(words.to(tl.int64)[:, None] + 64 * vector, vector < (rate * block_count)[:, None])
    input_row = _prepare_input_row(input_params, input_row, expert, shape.column_count, SLOT_COUNT, FUSE_INPUT)
    rate_bits = tl.reduce_or(1 << tl.maximum(rate, 0), 0)
    sums = tl.zeros((ROW_TILES, BLOCKS, 16), tl.int32)
    for candidate_rate in tl.static_range(1, MAX_RATE + 1):
        if rate_bits >> candidate_rate & 1 != 0:
            row_tile_mask = rate == candidate_rate
            sums = _accumulate_trellis_blocks(
                input_params.quantized_output, input_row, words, row_tile_mask, block_count, sums, candidate_rate
            )
    row = tl.minimum(16 * row_tile[:, None] + tl.arange(0, 16), shape.row_count - 1)
    input_scale = tl.load(input_params.quantized_output.scales + input_row)  # type: ignore[union-attr]
    scales = tl.load(bank.scales + substrate * shape.row_count + row) * (input_scale / max_value)
    return tl.where(rate[:, None] >= 0, tl.sum(sums, 1).to(tl.float32) * scales, float("nan"))


@triton.jit
def _clear_counts(counts: tl.tensor, size: tl.tensor) -> None:
    for first_index in range(tl.program_id(0) * 128, size, tl.num_programs(0) * 128):
        index = first_index + tl.arange(0, 128)
        tl.store(counts + index, 0, index < size)


@triton.jit
def _combine_if_last(
    combination: Combination,
    arrival_counts: tl.tensor,
    pair_outputs: tl.tensor,
    pair: tl.tensor,
    first_row_tile: tl.tensor,
    ROW_TILES: tl.constexpr,
) -> None:
    """Sum this program's outputs over the token's pairs, if the programs of all other pairs have stored theirs."""
    token = pair // combination.top_k
    count_pointer = arrival_counts + token * ((combination.width + 15) // 16) + first_row_tile
    # One thread increments the count. The barrier orders the stores of all threads before its release.
    tl.debug_barrier()
    arrival_count = tl.atomic_add(count_pointer, 1, sem="acq_rel", scope="gpu") + 1
    # With the remainder, tuning can repeat the launch without clearing the counts.
    if arrival_count % combination.top_k == 0:
        combine_columns(combination, pair_outputs, None, token, 16 * first_row_tile + tl.arange(0, 16 * ROW_TILES))


@triton.jit(do_not_specialize=["pair_count", "counter_count"])
def matvec_kernel(
    input_params: TransformParams,
    routing: PairRouting,
    first_bank: Bank,
    second_bank: Bank,
    output: tl.tensor,
    pair_count: tl.tensor,
    combination: Combination,
    arrival_counts: tl.tensor,
    counter_count: tl.tensor,
    shape: BankShape,
    PAIRS_PER_INPUT: tl.constexpr,
    SLOT_COUNT: tl.constexpr,
    ROW_TILES: tl.constexpr,
    COLUMN_STEP: tl.constexpr,
    FUSE_INPUT: tl.constexpr,
) -> None:
    """Compute `ROW_TILES` tiles of one pair's outputs for one bank, `COLUMN_STEP` tiles or trellis blocks at a time."""
    ROW_BLOCK_COUNT: tl.constexpr = (shape.row_count + 16 * ROW_TILES - 1) // (16 * ROW_TILES)
    first_row_tile = tl.program_id(0) % ROW_BLOCK_COUNT * ROW_TILES
    pair = tl.program_id(0) // ROW_BLOCK_COUNT
    bank = first_bank
    if second_bank is not None:
        is_second = pair % 2 == 1
        pair = pair // 2
        bank = select_bank(is_second, first_bank, second_bank)
        output += is_second.to(tl.int64) * pair_count * shape.row_count
    expert = tl.zeros((), tl.int32)
    substrate = tl.zeros((), tl.int64)
    if routing is not None:
        # Each of the three lookups depends on the previous one, so their tables are prefetched together.
        prefetch_bytes(routing.substrate_of, 8 * routing.expert_count)
        if not shape.is_trellis:  # A trellis table is too large for every program to request.
            prefetch_bytes(bank.table, 16 * shape.substrate_count)
        expert_index = tl.load(routing.expert_index + pair)
        has_expert = (expert_index >= 0) & (expert_index < routing.expert_count)
        expert = expert_index.to(tl.int32)
        substrate = tl.load(routing.substrate_of + expert, has_expert, other=-1)

    outputs = tl.zeros((ROW_TILES, 16), tl.float32)
    if (substrate >= 0) & (substrate < shape.substrate_count):
        MULTIPLY: tl.constexpr = _multiply_trellis_row_tiles if shape.is_trellis else _multiply_row_tiles
        outputs = MULTIPLY(
            input_params,
            pair // PAIRS_PER_INPUT,
            expert,
            bank,
            substrate,
            first_row_tile,
            shape,
            SLOT_COUNT,
            ROW_TILES,
            COLUMN_STEP,
            FUSE_INPUT,
        )
    row = 16 * (first_row_tile + tl.arange(0, ROW_TILES))[:, None] + tl.arange(0, 16)
    tl.store(output + pair.to(tl.int64) * shape.row_count + row, outputs, row < shape.row_count)
    if combination is not None:
        _combine_if_last(combination, arrival_counts, output, pair, first_row_tile, ROW_TILES)
    elif arrival_counts is not None:
        _clear_counts(arrival_counts, counter_count)


def _launch_matvec(
    inputs: RowTransform,
    banks: list[Bank],
    shape: BankShape,
    routing: PairRouting | None,
    dtype: torch.dtype,
    fused_sum: FusedSum | None,
    config: MatvecConfig,
) -> Tensor:
    source_count, column_count = inputs.source_rows.shape
    pair_count = source_count if routing is None else routing.expert_index.numel()
    pairs_per_input = pair_count // source_count
    _, row_count, group_count = banks[0].scales.shape
    device = banks[0].scales.device
    program_count = pair_count * len(banks) * ceil_div(row_count, layout.TILE_SIZE * config.row_tiles)

    # Chunks of one tile leave the columns in their original order.
    group_size = column_count // group_count
    tiles_per_group = layout.count_tiles(group_size)
    columns = ColumnLayout(*map(tl.constexpr, (group_count, group_size, layout.TILE_SIZE, tiles_per_group)))
    if config.fuse_input:
        quantized = allocate_quantized_rows(program_count, columns, device)
    elif routing is not None and inputs.depends_on_expert():
        quantized = allocate_quantized_rows(pair_count, columns, device)
        row_experts = RowExperts(routing.expert_index, routing.expert_count)
        apply_row_transform(inputs, quantized, row_experts, repeat_count=pairs_per_input)
        pairs_per_input = 1
    else:
        quantized = allocate_quantized_rows(source_count, columns, device)
        apply_row_transform(inputs, quantized)

    output = torch.empty((len(banks), pair_count, row_count), dtype=dtype, device=device)
    arrival_counts, combination = fused_sum or (None, None)
    launch_kernel(
        matvec_kernel,
        program_count,
        device,
        make_transform_params(inputs, quantized, prefetch=True),
        routing,
        banks[0],
        banks[1] if len(banks) > 1 else None,
        output,
        pair_count,
        combination,
        arrival_counts,
        0 if arrival_counts is None else arrival_counts.numel(),
        shape,
        pairs_per_input,
        count_slots(column_count),
        config.row_tiles,
        _select_trellis_blocks(config, column_count) if shape.is_trellis else config.column_tiles,
        config.fuse_input,
        warp_count=config.warp_count,
        max_registers=TRELLIS_MAX_REGISTERS if shape.is_trellis else MAX_REGISTERS_PER_THREAD,
    )
    return output


def multiply_vectors(
    inputs: RowTransform,
    substrate_banks: Sequence[Substrates],
    routing: PairRouting | None,
    dtype: torch.dtype,
    fused_sum: FusedSum | None = None,
) -> Tensor:
    """Multiply each pair's input row by its expert's matrix in each bank.

    Args:
        inputs: Computes the input rows, from one source row per token or per pair. There is at least one.
        substrate_banks: One or two banks of the same shape and layout.
        routing: The pairs. If None, each source row is multiplied by the first substrate.
        dtype: Of the result.
        fused_sum: With a `combination`, which requires one bank, the launch also sums the result into its output.

    Returns:
        Shape (len(substrate_banks), pair_count, rows). The rows of empty slots are zero.
    """
    source_count, column_count = inputs.source_rows.shape
    banks = [make_bank(substrates) for substrates in substrate_banks]
    shape = infer_bank_shape(column_count, *banks)
    scales = banks[0].scales
    product_count = len(banks) * (source_count if routing is None else routing.expert_index.numel())
    problem = (
        round_up_to_power_of_two(product_count),
        *(size.value for size in shape),
        scales.shape[2],
        inputs.depends_on_expert(),
    )
    launch = partial(_launch_matvec, inputs, banks, shape, routing, dtype, fused_sum)
    return run_fastest(
        launch, list_matvec_configs(product_count, scales.shape[1], column_count), problem, scales.device
    )
