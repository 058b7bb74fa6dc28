"""The int8 microkernel: exact integer dot products of sixteen rows of codes and a few tokens, summed in registers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..layout import BITS_PER_CODE, VECTOR_BYTES
from ._compat import BaseContext, Signature, TypingContext, cgutils
from .i8mm import emit_matrix_products
from .instruction_sets import TARGET_INSTRUCTION_SET, USE_NONTEMPORAL_PREFETCH, InstructionSet
from .jit import Arguments, Intrinsic
from .vectors import (
    BYTE_VECTOR,
    I8,
    I16,
    I32,
    I64,
    INT32_VECTOR,
    LANE_COUNT,
    emit_broadcast,
    emit_element_pointer,
    emit_load,
    emit_store,
)

_INT16_VECTOR = ir.VectorType(I16, VECTOR_BYTES // 2)  # for shifts, which x86 does not have for bytes
_QUADS_PER_TILE = 4
#: The levels of trellis codes that have been decoded to 8 bits each. Fewer levels allow more 16-bit accumulations.
DECODED_LEVELS = (9, 27, 128)


def emit_shift_right(builder: ir.IRBuilder, vector: ir.Value, shift: int) -> ir.Value:
    """Shift the bytes of `vector` right, or left if `shift` is negative. The bits that are shifted in are arbitrary."""
    words = builder.bitcast(vector, _INT16_VECTOR)
    words = builder.lshr(words, _INT16_VECTOR(shift)) if shift >= 0 else builder.shl(words, _INT16_VECTOR(-shift))
    return builder.bitcast(words, BYTE_VECTOR)


def _emit_quad_codes(builder: ir.IRBuilder, tile: ir.Value, bits: int, quad_index: int) -> ir.Value:
    """Emit the codes, one in each byte, of columns `4 * quad_index` to `4 * quad_index + 3` of the tile at `tile`."""

    def emit_masked_bits(vector_index: int, right_shift: int, mask: int) -> ir.Value:
        vector = emit_load(builder, builder.gep(tile, [I64(vector_index * VECTOR_BYTES)]), BYTE_VECTOR)
        return builder.and_(emit_shift_right(builder, vector, right_shift), BYTE_VECTOR(mask))

    vector_index, shift = divmod(quad_index * bits, 8)
    code_mask = (1 << bits) - 1
    first_byte_mask = 0xFF >> shift
    codes = emit_masked_bits(vector_index, shift, code_mask & first_byte_mask)
    if code_mask > first_byte_mask:  # the code continues in the next vector
        codes = builder.or_(codes, emit_masked_bits(vector_index + 1, shift - 8, code_mask & ~first_byte_mask))
    return codes


def emit_prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [pointer.type, I32, I32, I32])
    llvm_prefetch = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    for_reading = I32(0)
    locality = I32(0 if USE_NONTEMPORAL_PREFETCH else 3)
    data_cache = I32(1)
    builder.call(llvm_prefetch, [pointer, for_reading, locality, data_cache])


@intrinsic
def prefetch_element(typing_context: TypingContext, array: types.Array, index: types.Integer) -> Intrinsic:
    """Prefetch the element at the flat `index`, which may be out of bounds."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> None:
        pointer = emit_element_pointer(context, builder, signature, arguments)
        emit_prefetch(builder, builder.bitcast(pointer, I8.as_pointer()))

    return types.void(array, types.intp), codegen


@dataclass(frozen=True, kw_only=True)
class CodeReader:
    """Supplies `emit_dot_products` with the unsigned codes of some tile rows, a step of columns at a time."""

    levels: int  # every code is less than this
    tile_row_count: int
    quads_per_step: int
    #: Takes a step's index, and yields the index of each quad within the step with one vector for each tile row.
    emit_quads: Callable[[ir.Value], Iterator[tuple[int, list[ir.Value]]]]


def emit_dot_products(
    builder: ir.IRBuilder,
    instruction_set: InstructionSet,
    reader: CodeReader,
    token_count: int,
    x: ir.Value,
    x_stride: ir.Value,
    step_count: ir.Value,
    out: ir.Value,
    chunk_multiplier: ir.Value | None = None,
) -> None:
    """Emit `out[i, token, row] = sum over c of code[i, row, c] * x[token * x_stride + c]`.

    If `instruction_set.uses_signed_codes(reader.levels)`, 128 is subtracted from every code.

    Args:
        builder: Positioned where the loop is to be inserted.
        instruction_set: Provides the dot product.
        reader: Provides the codes of each tile row i.
        token_count: At most `instruction_set.max_tokens`.
        x: A pointer to int8 activations.
        x_stride: The distance between tokens in `x`, in bytes.
        step_count: The number of the reader's steps to sum over.
        out: A pointer to int32 of shape (tile rows, token_count, 16).
        chunk_multiplier: Lengthens the chunks of steps that a 16-bit accumulator sums. See `overflow_bounds`.
    """
    emit_matrix_multiply = instruction_set.emit_matrix_multiply
    if emit_matrix_multiply is not None and token_count > 1:
        emit_matrix_products(builder, emit_matrix_multiply, reader, token_count, x, x_stride, step_count, out)
        return
    is_signed = instruction_set.uses_signed_codes(reader.levels)
    safe_accumulations = instruction_set.count_safe_accumulations(reader.levels)
    # A 16-bit accumulator is flushed to its int32 total after each chunk of steps, or else within each step.
    chunk_size = step_count
    flush_interval = None
    chain_count = 1
    if safe_accumulations is None:
        # A fused dot product has a high latency, which independent accumulators hide when there are few tokens.
        chain_count = min(max(instruction_set.max_tokens // token_count, 1), instruction_set.max_chains)
    elif safe_accumulations >= reader.quads_per_step:
        chunk_size = I64(safe_accumulations // reader.quads_per_step)
        if chunk_multiplier is not None and safe_accumulations >= 2 * reader.quads_per_step:
            chunk_size = builder.mul(chunk_size, chunk_multiplier)
    else:
        flush_interval = 1 << (safe_accumulations.bit_length() - 1)

    def allocate_zeros(value_type: ir.Type) -> ir.Value:
        return cgutils.alloca_once_value(builder, value_type(None))

    def flush_accumulator(total: ir.Value, accumulator: ir.Value) -> None:
        builder.store(builder.add(builder.load(total), instruction_set.emit_reduction(builder, accumulator)), total)

    def emit_quad(quad_codes: list[ir.Value], x_quad: ir.Value, position: int) -> None:
        if is_signed:
            quad_codes = [builder.xor(codes, BYTE_VECTOR(0x80)) for codes in quad_codes]
        for token in range(token_count):
            x_pointer = builder.gep(x_quad, [builder.mul(x_stride, I64(token))])
            activations = builder.bitcast(emit_broadcast(builder, emit_load(builder, x_pointer, I32)), BYTE_VECTOR)
            for tile_row, codes in enumerate(quad_codes):
                output_index = tile_row * token_count + token
                chain = accumulators[output_index][position % chain_count]
                accumulator = instruction_set.emit_dot(builder, builder.load(chain), codes, activations, is_signed)
                if flush_interval and (position + 1) % flush_interval == 0:
                    flush_accumulator(totals[output_index], accumulator)
                    accumulator = accumulator.type(None)
                builder.store(accumulator, chain)

    totals = [allocate_zeros(INT32_VECTOR) for _ in range(reader.tile_row_count * token_count)]
    with cgutils.for_range_slice(builder, I64(0), step_count, chunk_size) as (chunk_start, _):
        accumulators = [[allocate_zeros(instruction_set.accumulator_type) for _ in range(chain_count)] for _ in totals]
        chunk_stop = builder.add(chunk_start, chunk_size)
        chunk_stop = builder.select(builder.icmp_signed("<", chunk_stop, step_count), chunk_stop, step_count)
        with cgutils.for_range(builder, chunk_stop, start=chunk_start) as loop:
            x_step = builder.gep(x, [builder.mul(loop.index, I64(4 * reader.quads_per_step))])
            for position, (quad_index, quad_codes) in enumerate(reader.emit_quads(loop.index)):
                emit_quad(quad_codes, builder.gep(x_step, [I64(4 * quad_index)]), position)
        for total, chains in zip(totals, accumulators, strict=True):
            flush_accumulator(total, reduce(builder.add, map(builder.load, chains)))
    for output_index, total in enumerate(totals):
        emit_store(builder, builder.gep(out, [I64(output_index * LANE_COUNT)]), builder.load(total))


def make_tile_reader(
    builder: ir.IRBuilder, levels: int, bits: int, tile_rows: Sequence[ir.Value], prefetch_distance: int | None
) -> CodeReader:
    """Return a reader of the plain layout. A step is one tile, and each of `tile_rows` points to the first."""
    vector_count = bits // 2

    def emit_quads(tile_index: ir.Value) -> Iterator[tuple[int, list[ir.Value]]]:
        offset = builder.mul(tile_index, I64(vector_count * VECTOR_BYTES))
        tiles = [builder.gep(tile_row, [offset]) for tile_row in tile_rows]
        if prefetch_distance is not None:
            for tile, vector_index in product(tiles, range(vector_count)):
                emit_prefetch(builder, builder.gep(tile, [I64(prefetch_distance + vector_index * VECTOR_BYTES)]))
        for quad_index in range(_QUADS_PER_TILE):
            yield quad_index, [_emit_quad_codes(builder, tile, bits, quad_index) for tile in tiles]

    return CodeReader(
        levels=levels, tile_row_count=len(tile_rows), quads_per_step=_QUADS_PER_TILE, emit_quads=emit_quads
    )


@intrinsic(prefer_literal=True)
def compute_tile_sums(
    typing_context: TypingContext,
    packed_weights: types.Array,
    weight_offset: types.Integer,
    x: types.Array,
    x_offset: types.Integer,
    sums: types.Array,
    levels: types.Integer,
    token_count: types.Integer,
    tile_row_count: types.Integer,
    tile_row_bytes: types.Integer,
    tile_count: types.Integer,
    chunk_multiplier: types.Integer,
    is_decoded: types.BooleanLiteral,
) -> Intrinsic:
    """Run the specialization of `emit_dot_products` for the plain layout, `levels` and `token_count`.

    Args:
        packed_weights: Shape (bytes,), uint8.
        weight_offset: The byte offset of the first tile.
        x: Shape (P, padded columns), int8.
        x_offset: The flat index of the first token's first column.
        sums: The output, int32, written as (tile_row_count, token_count, 16).
        levels: A key of BITS_PER_CODE, or one of DECODED_LEVELS if `is_decoded`.
        token_count: A power of two, at most the target's `max_tokens`.
        tile_row_count: At most the target's `max_tile_rows`.
        tile_row_bytes: The distance between tile rows.
        tile_count: The number of tiles to sum over in each tile row.
        chunk_multiplier: As in `emit_dot_products`. It is ignored unless `is_decoded`.
        is_decoded: A literal. Whether `packed_weights` is a buffer of decoded trellis codes, which is in the cache.

    Returns:
        The offset that has already been subtracted from the codes: 0 or 128.
    """
    target = TARGET_INSTRUCTION_SET
    token_counts = [1 << exponent for exponent in range(target.max_tokens.bit_length())]

    bits_by_levels = dict.fromkeys(DECODED_LEVELS, 8) if is_decoded.literal_value else BITS_PER_CODE
    prefetch_distance = None if is_decoded.literal_value else target.prefetch_distance_bytes

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> ir.Value:
        _, _, x_value, _, sums_value, levels, token_count, tile_row_count, tile_row_bytes, tile_count, *_ = arguments
        chunk_multiplier = arguments[-2] if is_decoded.literal_value else None
        x_array = context.make_array(x)(context, builder, x_value)
        sums_array = context.make_array(sums)(context, builder, sums_value)
        first_tile = emit_element_pointer(context, builder, signature, arguments, position=0)
        x_pointer = emit_element_pointer(context, builder, signature, arguments, position=2)
        x_stride = builder.extract_value(x_array.strides, 0)

        def emit_tile_row_pointer(tile_row: ir.Value) -> ir.Value:
            return builder.gep(first_tile, [builder.mul(tile_row, tile_row_bytes)])

        def emit_sums(case_levels: int, case_tokens: int, tile_rows: list[ir.Value], out: ir.Value) -> None:
            reader = make_tile_reader(builder, case_levels, bits_by_levels[case_levels], tile_rows, prefetch_distance)
            emit_dot_products(
                builder, target, reader, case_tokens, x_pointer, x_stride, tile_count, out, chunk_multiplier
            )

        def emit_case(case_levels: int, case_tokens: int) -> None:
            if case_tokens == target.max_tokens:
                # With one tile row left, the last is the first, and its sums are computed twice.
                last_tile_row = emit_tile_row_pointer(builder.sub(tile_row_count, I64(1)))
                tile_rows = [first_tile, last_tile_row][: target.max_tile_rows]
                emit_sums(case_levels, case_tokens, tile_rows, sums_array.data)
                return
            # With few tokens the loop is memory-bound, and reading one tile row at a time is fastest.
            with cgutils.for_range(builder, tile_row_count) as loop:
                out = builder.gep(sums_array.data, [builder.mul(loop.index, I64(case_tokens * LANE_COUNT))])
                emit_sums(case_levels, case_tokens, [emit_tile_row_pointer(loop.index)], out)

        subtracted_offset = cgutils.alloca_once_value(builder, I64(0))
        exit_block = builder.append_basic_block()
        # `token_count` is less than LANE_COUNT, so each combination has a distinct key.
        switch = builder.switch(builder.add(builder.mul(levels, I64(LANE_COUNT)), token_count), exit_block)
        case_blocks: dict[tuple[int, int | None, bool, int], ir.Block] = {}  # grids that need the same code share it
        for (case_levels, bits), case_tokens in product(bits_by_levels.items(), token_counts):
            is_signed = target.uses_signed_codes(case_levels)
            case = (bits, target.count_safe_accumulations(case_levels), is_signed, case_tokens)
            if case not in case_blocks:
                case_blocks[case] = builder.append_basic_block()
                builder.position_at_end(case_blocks[case])
                emit_case(case_levels, case_tokens)
                builder.store(I64(128 if is_signed else 0), subtracted_offset)
                builder.branch(exit_block)
            switch.add_case(I64(case_levels * LANE_COUNT + case_tokens), case_blocks[case])
        builder.position_at_end(exit_block)
        return builder.load(subtracted_offset)

    intp = types.intp
    return intp(packed_weights, intp, x, intp, sums, intp, intp, intp, intp, intp, intp, is_decoded), codegen
