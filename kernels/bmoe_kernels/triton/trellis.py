"""Decoding the trellis code of `trellis_layout` in registers.

The unit is an int32 *word*: four bytes of a vector, which belong to one row of one block. Each nibble of a word has a
bit for each of four quads, so one shift and one mask per index bit build the codebook indices of quads q and q + 4 in
alternating nibbles. `prmt` takes four such nibbles and looks up four values, which are then *interleaved*: byte c of
quad q is followed by byte c of quad q + 4.

The matrix-vector kernel and `trellis_matmul` multiply by these values directly. Large matmuls and the gradients read a
plain 8-bit copy, which `expand_trellis` writes.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import layout, trellis_layout
from ..operands import Substrates
from .launching import INTERPRETED, ceil_div, launch_kernel, round_up_to_power_of_two
from .packing import Bank, BankShape, dequantize_packed, infer_bank_shape, make_bank

MAX_RATE = tl.constexpr(trellis_layout.MAX_RATE)
_STATE_BITS = tl.constexpr(trellis_layout.STATE_BITS)
_HEADER_COLUMNS = tl.constexpr(trellis_layout.TABLE_HEADER_COLUMNS)
#: An expanded matrix is on the int8 grid, whatever the levels of the trellis-coded one.
_EXPANDED_LEVELS = tl.constexpr(256)
#: The blocks that one program of `expand_kernel` and of `decode_rows_kernel` decodes.
_EXPAND_BLOCKS = 32
_DECODE_ROW_BLOCKS = 32


@triton.jit
def _permute_bytes(first: tl.tensor, second: tl.tensor, control: tl.tensor) -> tl.tensor:
    """Return the word whose byte i is byte n of `first` followed by `second`, for nibble i of `control`, n < 8."""
    if INTERPRETED:
        source = tl.cast(second, tl.int64) << 32 | tl.cast(first, tl.int64) & 0xFFFFFFFF
        word = source & 0
        for byte in tl.static_range(4):
            word |= (source >> tl.cast(8 * (control >> 4 * byte & 15), tl.int64) & 255) << 8 * byte
        word = word.to(tl.int32)
    else:
        word = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [first, second, control], dtype=tl.int32, is_pure=True, pack=1
        )
    return word


@triton.jit
def interleave_bytes(first: tl.tensor, second: tl.tensor) -> tuple:
    """Return the eight bytes of two words, taken alternately, as two words."""
    return _permute_bytes(first, second, 0x5140), _permute_bytes(first, second, 0x7362)


@triton.jit
def _deinterleave_bytes(first: tl.tensor, second: tl.tensor) -> tuple:
    return _permute_bytes(first, second, 0x6420), _permute_bytes(first, second, 0x7531)


@triton.jit
def find_row_tiles(bank: Bank, substrate: tl.tensor, row_tile: tl.tensor, shape: BankShape) -> tuple:
    """Read and validate the table entries of `row_tile`, a scalar or a tensor of indices within the matrix.

    Returns:
        A pointer to each row tile's first word; its rate, which is -1 if its entry or the matrix's header is invalid;
        the matrix's number of stored blocks; and its `levels // 2`, in float32.
    """
    TABLE_WIDTH: tl.constexpr = _HEADER_COLUMNS + (shape.row_count + 15) // 16
    table_row = bank.table + substrate.to(tl.int64) * TABLE_WIDTH
    levels = tl.load(table_row)
    stored_column_count = tl.load(table_row + 1)
    entry = tl.load(table_row + _HEADER_COLUMNS + row_tile)
    is_pruned = (
        (stored_column_count >= 0) & (stored_column_count < shape.column_count) & (stored_column_count % 32 == 0)
    )
    is_header_valid = (levels >= 2) & (is_pruned | (stored_column_count == shape.column_count))
    block_count = tl.where(is_header_valid, (stored_column_count + 31) // 32, 0).to(tl.int32)
    rate = (entry & 63).to(tl.int32)
    first_vector = entry >> 6
    is_in_bounds = (first_vector >= 0) & (first_vector + rate * block_count <= bank.byte_count // 64)
    rate = tl.where(is_header_valid & is_in_bounds & (rate <= MAX_RATE), rate, -1)
    words = bank.packed_weights.to(tl.pointer_type(tl.int32)) + 16 * first_vector
    return words, rate, block_count, (levels // 2).to(tl.float32)


@triton.constexpr_function
def _has_tap(subset_bit: int, distance: int) -> bool:
    return distance in (trellis_layout.HIGH_TAPS if subset_bit else trellis_layout.LOW_TAPS)


@triton.jit
def _compute_subset_bits(path_words: tl.tuple, SUBSET_BIT: tl.constexpr) -> tl.tensor:
    """Return one bit of the subset for all 32 weights of word i, from `path_words` i, i - 1 and i - 2."""
    bits = tl.zeros(path_words[0].shape, tl.int32)
    for distance in tl.static_range(_STATE_BITS + 1):
        if _has_tap(SUBSET_BIT, distance):
            if distance % 4 == 0:
                bits ^= path_words[distance // 4]
            else:
                # A funnel shift by `distance % 4` bytes.
                bits ^= _permute_bytes(
                    path_words[distance // 4 + 1], path_words[distance // 4], 0x7654 - 0x1111 * (distance % 4)
                )
    return bits


@triton.jit
def _load_selector_word(pointers: tl.tensor, mask: tl.tensor, VECTOR: tl.constexpr, RATE: tl.constexpr) -> tl.tensor:
    return tl.load(pointers + 16 * VECTOR, mask, other=0) if VECTOR < RATE - 1 else tl.zeros(pointers.shape, tl.int32)


@triton.jit
def load_index_words(
    words: tl.tensor, block: tl.tensor, row: tl.tensor, block_count: tl.tensor, mask: tl.tensor, RATE: tl.constexpr
) -> tuple:
    """Return seven words with the codebook indices of one row of one block: two of subset bits, and five of selectors.

    Args:
        words: Pointers to the first words of row tiles at `RATE`.
        block, row: Indices within the row tile. They broadcast with `words` and `mask`.
        mask: Where False, no memory is read. It must be False for `block >= block_count`.
    """
    word_index = 16 * block + row
    path_words = (
        tl.load(words + word_index, mask, other=0),
        tl.load(words + word_index - 1, mask & (word_index >= 1), other=0),
        tl.load(words + word_index - 2, mask & (word_index >= 2), other=0),
    )
    selector_pointers = words + (16 * (block_count + block * (RATE - 1)) + row)
    return (
        _compute_subset_bits(path_words, 0),
        _compute_subset_bits(path_words, 1),
        _load_selector_word(selector_pointers, mask, 0, RATE),
        _load_selector_word(selector_pointers, mask, 1, RATE),
        _load_selector_word(selector_pointers, mask, 2, RATE),
        _load_selector_word(selector_pointers, mask, 3, RATE),
        _load_selector_word(selector_pointers, mask, 4, RATE),
    )


@triton.jit
def _extract_index_bit(
    index_words: tl.tuple, BIT: tl.constexpr, POSITION: tl.constexpr, QUAD: tl.constexpr, RATE: tl.constexpr
) -> tl.tensor:
    """Return bit `BIT` of the codebook indices of quads `QUAD` and `QUAD + 4`, at bit `POSITION` of each nibble."""
    IS_PAIRED: tl.constexpr = RATE >= 3 and BIT // 2 == 1  # selector bits 0 and 1 share their vectors
    WORD: tl.constexpr = 2 + QUAD % 2 if IS_PAIRED else BIT
    SHIFT: tl.constexpr = (QUAD // 2 * 2 + BIT - 2 if IS_PAIRED else QUAD) - POSITION
    shifted = index_words[WORD] >> SHIFT if SHIFT >= 0 else index_words[WORD] << -SHIFT
    return shifted & (0x11111111 << POSITION)


@triton.jit
def _extract_index_bits(
    index_words: tl.tuple, FIRST_BIT: tl.constexpr, QUAD: tl.constexpr, RATE: tl.constexpr
) -> tl.tensor:
    """Return up to three index bits from `FIRST_BIT` on, as the nibbles of a `prmt` control."""
    control = _extract_index_bit(index_words, FIRST_BIT, 0, QUAD, RATE)
    for position in tl.static_range(1, 3):
        if FIRST_BIT + position <= RATE:
            control |= _extract_index_bit(index_words, FIRST_BIT + position, position, QUAD, RATE)
    return control


@triton.constexpr_function
def _pack_codebook_word(rate: int, first_index: int) -> int:
    """Return four consecutive values of the codebook as an int32, or 0 past its end."""
    values = trellis_layout.CODEBOOKS[rate][first_index : first_index + 4]
    return int.from_bytes(bytes([value % 256 for value in values]), "little", signed=True)


@triton.jit
def _look_up_in_8(control: tl.tensor, FIRST_INDEX: tl.constexpr, RATE: tl.constexpr) -> tl.tensor:
    return _permute_bytes(_pack_codebook_word(RATE, FIRST_INDEX), _pack_codebook_word(RATE, FIRST_INDEX + 4), control)


@triton.jit
def _look_up_in_16(control: tl.tensor, select_3: tl.tensor, FIRST_INDEX: tl.constexpr, RATE: tl.constexpr) -> tl.tensor:
    lower = _look_up_in_8(control, FIRST_INDEX, RATE)
    upper = _look_up_in_8(control, FIRST_INDEX + 8, RATE)
    return _permute_bytes(lower, upper, select_3)


@triton.jit
def _look_up_in_32(
    control: tl.tensor, select_3: tl.tensor, select_4: tl.tensor, FIRST_INDEX: tl.constexpr, RATE: tl.constexpr
) -> tl.tensor:
    lower = _look_up_in_16(control, select_3, FIRST_INDEX, RATE)
    upper = _look_up_in_16(control, select_3, FIRST_INDEX + 16, RATE)
    return _permute_bytes(lower, upper, select_4)


@triton.jit
def _make_select_control(
    index_words: tl.tuple, BIT: tl.constexpr, QUAD: tl.constexpr, HALF: tl.constexpr, RATE: tl.constexpr
) -> tl.tensor:
    """Return the `prmt` control that takes each byte from the second operand where index bit `BIT` is set."""
    return (_extract_index_bit(index_words, BIT, 2, QUAD, RATE) | 0x32103210) >> 16 * HALF


@triton.jit
def decode_interleaved(index_words: tl.tuple, QUAD: tl.constexpr, HALF: tl.constexpr, RATE: tl.constexpr) -> tl.tensor:
    """Return word `HALF` (0 or 1) of the interleaved int8 values of quads `QUAD` and `QUAD + 4`.

    The compiler merges what the two halves have in common.
    """
    control = _extract_index_bits(index_words, 0, QUAD, RATE) >> 16 * HALF
    if RATE <= 2:
        values = _look_up_in_8(control, 0, RATE)
    elif RATE == 6:
        # The value is `index - 64`: the low six bits of the index, with the top two bits set unless bit 6 is.
        middle_control = _extract_index_bits(index_words, 3, QUAD, RATE) >> 16 * HALF
        top_control = _extract_index_bits(index_words, 6, QUAD, RATE) >> 16 * HALF
        values = _permute_bytes(0x03020100, 0x07060504, control)
        values |= _permute_bytes(0x18100800, 0x38302820, middle_control)
        values |= _permute_bytes(0xC0, 0, top_control)
    else:
        select_3 = _make_select_control(index_words, 3, QUAD, HALF, RATE)
        if RATE == 3:
            values = _look_up_in_16(control, select_3, 0, RATE)
        else:
            select_4 = _make_select_control(index_words, 4, QUAD, HALF, RATE)
            values = _look_up_in_32(control, select_3, select_4, 0, RATE)
            if RATE == 5:
                upper = _look_up_in_32(control, select_3, select_4, 32, RATE)
                values = _permute_bytes(values, upper, _make_select_control(index_words, 5, QUAD, HALF, RATE))
    return values


@triton.jit
def _decode_quad_pair(index_words: tl.tuple, mask: tl.tensor, QUAD: tl.constexpr, RATE: tl.constexpr) -> tuple:
    """Return the values of quads `QUAD` and `QUAD + 4`, zero where masked."""
    first_half = decode_interleaved(index_words, QUAD, 0, RATE)
    second_half = decode_interleaved(index_words, QUAD, 1, RATE)
    first_quad, second_quad = _deinterleave_bytes(first_half, second_half)
    return tl.where(mask, first_quad, 0), tl.where(mask, second_quad, 0)


@triton.jit
def _decode_quads(words: tl.tensor, rate: tl.tensor, block: tl.tensor, row: tl.tensor, block_count: tl.tensor) -> tuple:
    """Return the eight quads of each `row` and `block` of one row tile. They are zero unless the block is stored."""
    zero = tl.zeros((block + row).shape, tl.int32)
    quads = (zero, zero, zero, zero, zero, zero, zero, zero)
    mask = block + zero < block_count
    for candidate_rate in tl.static_range(1, MAX_RATE + 1):
        if rate == candidate_rate:
            index_words = load_index_words(words, block, row, block_count, mask, candidate_rate)
            quad_0, quad_4 = _decode_quad_pair(index_words, mask, 0, candidate_rate)
            quad_1, quad_5 = _decode_quad_pair(index_words, mask, 1, candidate_rate)
            quad_2, quad_6 = _decode_quad_pair(index_words, mask, 2, candidate_rate)
            quad_3, quad_7 = _decode_quad_pair(index_words, mask, 3, candidate_rate)
            quads = (quad_0, quad_1, quad_2, quad_3, quad_4, quad_5, quad_6, quad_7)
    return quads


@triton.jit
def expand_kernel(bank: Bank, expanded: Bank, shape: BankShape, BLOCKS: tl.constexpr) -> None:
    """Expand `BLOCKS` blocks of one row tile. The first program of a row tile also writes its scales."""
    ROW_TILE_COUNT: tl.constexpr = (shape.row_count + 15) // 16
    COLUMN_TILE_COUNT: tl.constexpr = (shape.column_count + 15) // 16
    PROGRAMS_PER_ROW_TILE: tl.constexpr = (shape.column_count + 32 * BLOCKS - 1) // (32 * BLOCKS)
    first_block = tl.program_id(0) % PROGRAMS_PER_ROW_TILE * BLOCKS
    bank_row_tile = (tl.program_id(0) // PROGRAMS_PER_ROW_TILE).to(tl.int64)
    substrate = bank_row_tile // ROW_TILE_COUNT
    row_tile = bank_row_tile % ROW_TILE_COUNT
    words, rate, block_count, max_value = find_row_tiles(bank, substrate, row_tile, shape)

    block = first_block + tl.arange(0, BLOCKS)[:, None]
    row_in_tile = tl.arange(0, 16)[None, :]
    quads = _decode_quads(words, rate, block, row_in_tile, block_count)
    first_word = bank_row_tile * (COLUMN_TILE_COUNT * 64)
    pointers = expanded.packed_weights.to(tl.pointer_type(tl.int32)) + first_word + (128 * block + row_in_tile)
    for quad in tl.static_range(8):
        # Flipping the top bit of each byte adds the zero point, 128.
        tl.store(pointers + 16 * quad, quads[quad] ^ -0x7F7F7F80, 2 * block + quad // 4 < COLUMN_TILE_COUNT)

    if first_block == 0:
        row = 16 * row_tile + tl.arange(0, 16)
        scale_index = substrate * shape.row_count + row
        scales = tl.load(bank.scales + scale_index, row < shape.row_count, other=0.0)
        scales = tl.where(rate >= 0, scales * (_EXPANDED_LEVELS // 2 / max_value), float("nan"))
        tl.store(expanded.scales + scale_index, scales, row < shape.row_count)
        if row_tile == 0:
            tl.store(expanded.table + 2 * substrate, _EXPANDED_LEVELS)
            tl.store(expanded.table + 2 * substrate + 1, 4 * first_word)


@triton.jit
def decode_rows_kernel(
    bank: Bank, row_index: tl.tensor, output: tl.tensor, shape: BankShape, BLOCKS: tl.constexpr
) -> None:
    PROGRAMS_PER_ROW: tl.constexpr = (shape.column_count + 32 * BLOCKS - 1) // (32 * BLOCKS)
    output_row = (tl.program_id(0) // PROGRAMS_PER_ROW).to(tl.int64)
    block = tl.program_id(0) % PROGRAMS_PER_ROW * BLOCKS + tl.arange(0, BLOCKS)
    row = tl.load(row_index + output_row)
    is_row_valid = (row >= 0) & (row < shape.row_count)
    row = tl.where(is_row_valid, row, 0).to(tl.int32)
    words, rate, block_count, max_value = find_row_tiles(bank, tl.zeros((), tl.int32), row // 16, shape)
    quads = _decode_quads(words, rate, block, row % 16, block_count)
    divisor = tl.where(is_row_valid & (rate >= 0), max_value, float("nan")) + tl.zeros((BLOCKS, 4), tl.float32)
    byte = tl.arange(0, 4)[None, :]
    for quad in tl.static_range(8):
        values = quads[quad][:, None] << (24 - 8 * byte) >> 24
        column = 32 * block[:, None] + 4 * quad + byte
        pointers = output + output_row * shape.column_count + column
        tl.store(pointers, tl.div_rn(values.to(tl.float32), divisor), column < shape.column_count)


def expand_trellis(substrates: Substrates, column_count: int) -> Substrates:
    """Return plain 8-bit substrates with the weights of `substrates`, or `substrates` itself if it is plain.

    The scales are adjusted for the change of grid. They are NaN in the rows of an invalid table entry.
    """
    if not trellis_layout.is_trellis_table(substrates.table):
        return substrates
    bank = make_bank(substrates)
    substrate_count, row_count, _ = bank.scales.shape
    byte_count = substrate_count * layout.count_packed_bytes(_EXPANDED_LEVELS.value, row_count, column_count)
    expanded = Substrates(
        packed_weights=bank.packed_weights.new_empty(byte_count),
        table=bank.table.new_empty(substrate_count, 2),
        scales=torch.empty_like(bank.scales),
    )
    block_count = trellis_layout.count_blocks(column_count)
    blocks_per_program = min(round_up_to_power_of_two(block_count), _EXPAND_BLOCKS)
    launch_kernel(
        expand_kernel,
        substrate_count * layout.count_tiles(row_count) * ceil_div(block_count, blocks_per_program),
        bank.scales.device,
        bank,
        make_bank(expanded),
        infer_bank_shape(column_count, bank),
        blocks_per_program,
    )
    return expanded


def expand_mixed_banks(banks: Sequence[Substrates], column_count: int) -> Sequence[Substrates]:
    """Return `banks` in one layout, as a launch requires: a trellis-coded bank beside a plain one is expanded."""
    if all(trellis_layout.is_trellis_table(substrates.table) for substrates in banks):
        return banks
    return [expand_trellis(substrates, column_count) for substrates in banks]


def dequantize_trellis(substrates: Substrates, column_count: int) -> Tensor:
    """Return all matrices, (S, rows, column_count) float32, in units of their scales."""
    expanded = expand_trellis(substrates._replace(scales=torch.ones_like(substrates.scales)), column_count)
    # Dividend and divisor both carry a factor of 1 / 128, which is exact, so the quotient is rounded once.
    divisors = (substrates.table[:, 0, None, None] // 2).float() / (_EXPANDED_LEVELS.value // 2)
    return dequantize_packed(expanded, column_count).div_(divisors.where(~expanded.scales.isnan(), torch.nan))


def decode_trellis_rows(substrates: Substrates, row_index: Tensor, column_count: int) -> Tensor:
    """Return rows `row_index` (N,) of substrate 0, unscaled, as float32 (N, column_count). Invalid rows are NaN."""
    bank = make_bank(substrates)
    output = bank.scales.new_empty(len(row_index), column_count)
    launch_kernel(
        decode_rows_kernel,
        len(row_index) * ceil_div(trellis_layout.count_blocks(column_count), _DECODE_ROW_BLOCKS),
        output.device,
        bank,
        row_index.contiguous(),
        output,
        infer_bank_shape(column_count, bank),
        _DECODE_ROW_BLOCKS,
        warp_count=1,
    )
    return output
