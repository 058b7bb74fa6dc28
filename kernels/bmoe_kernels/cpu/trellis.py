"""Decoding the trellis code of `trellis_layout` in vector registers.

A decoded block is eight vectors of unsigned codes, one for each quad, as the dot product takes them. For one token they
go straight into it. For more they are written to a buffer once, as two tiles of the plain 8-bit layout.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..layout import VECTOR_BYTES
from ..trellis_layout import CODEBOOKS, HIGH_TAPS, LOW_TAPS, MAX_RATE, QUADS_PER_BLOCK
from ._compat import BaseContext, Signature, TypingContext, cgutils
from .instruction_sets import LOOKUP_TABLE_SIZE, TARGET_INSTRUCTION_SET, InstructionSet
from .jit import Arguments, Intrinsic
from .overflow_bounds import HAS_PAIR_ACCUMULATORS, ONE_TILE_LEVELS
from .tile import CodeReader, emit_dot_products, emit_prefetch, emit_shift_right
from .vectors import BYTE_VECTOR, I8, I64, emit_broadcast, emit_element_pointer, emit_load, emit_shuffle, emit_store

#: By rate, what is added to the values to make them unsigned codes, and the largest of those codes.
ZERO_POINTS = np.array([0] + [-codebook[0] for codebook in CODEBOOKS.values()])
MAX_CODES = np.array([0] + [codebook[-1] - codebook[0] for codebook in CODEBOOKS.values()])
#: The only rate at which `overflow_bounds` saves a single token many flushes.
BOUNDED_RATE = 4
#: The blocks by which prefetches lead loads. Prefetched bytes must stay in the L1 cache until they are read.
_PREFETCH_BLOCKS = 32


def _emit_mask(builder: ir.IRBuilder, vector: ir.Value, mask: int) -> ir.Value:
    return builder.and_(vector, BYTE_VECTOR(mask))


def _emit_interleave(builder: ir.IRBuilder, low: ir.Value, high: ir.Value, bits: int) -> tuple[ir.Value, ir.Value]:
    """Pair each `bits`-wide field of `low` with that of `high` above it. Return the even fields' pairs, and the odd."""
    mask = {1: 0x55, 2: 0x33}[bits]
    difference = _emit_mask(builder, builder.xor(emit_shift_right(builder, low, bits), high), mask)
    return builder.xor(low, emit_shift_right(builder, difference, -bits)), builder.xor(high, difference)


class _BlockDecoder:
    """Emits the decoding of one row tile's blocks.

    Args:
        builder: Positioned before the loop over blocks.
        instruction_set: Provides the table lookup.
        rate: From 1 to MAX_RATE.
        tile: A pointer to the row tile's first byte.
        block_count: The number of blocks in the row tile.
        zero_point: An int8 that is added to every value.
    """

    def __init__(
        self,
        builder: ir.IRBuilder,
        instruction_set: InstructionSet,
        rate: int,
        tile: ir.Value,
        block_count: ir.Value,
        zero_point: ir.Value,
    ) -> None:
        self.builder = builder
        self.instruction_set = instruction_set
        self.rate = rate
        self.tile = tile
        self.block_count = block_count
        self.zero_points = emit_broadcast(builder, zero_point, VECTOR_BYTES)

    def _emit_vector_pointer(self, vector_index: ir.Value) -> ir.Value:
        return self.builder.gep(self.tile, [self.builder.mul(vector_index, I64(VECTOR_BYTES))])

    def _emit_selector_pointers(self, block: ir.Value) -> list[ir.Value]:
        builder = self.builder
        first = builder.add(self.block_count, builder.mul(block, I64(self.rate - 1)))
        return [self._emit_vector_pointer(builder.add(first, I64(index))) for index in range(self.rate - 1)]

    def _emit_prefetches(self, block: ir.Value) -> None:
        """Prefetch a later block of both streams, the path bits and the selectors. It may be in the next row tile."""
        builder = self.builder
        is_narrow = builder.icmp_signed("<", self.block_count, I64(_PREFETCH_BLOCKS))
        later_block = builder.add(block, builder.select(is_narrow, self.block_count, I64(_PREFETCH_BLOCKS)))
        is_in_next_tile = builder.icmp_signed(">=", later_block, self.block_count)
        # The next row tile's path bits follow this one's selectors, and its selectors follow its path bits.
        skipped_bytes = builder.select(is_in_next_tile, builder.mul(self.block_count, I64(VECTOR_BYTES)), I64(0))
        path_offset = builder.mul(skipped_bytes, I64(self.rate - 1))
        emit_prefetch(builder, builder.gep(self._emit_vector_pointer(later_block), [path_offset]))
        for pointer in self._emit_selector_pointers(later_block):
            emit_prefetch(builder, builder.gep(pointer, [skipped_bytes]))

    def _emit_subset_bits(self, block: ir.Value) -> list[ir.Value]:
        """Emit the low bit and the high bit of every weight's subset, in the positions of the path bits."""
        builder = self.builder
        path = self._emit_vector_pointer(block)
        results = [cgutils.alloca_once(builder, BYTE_VECTOR) for _ in range(2)]

        def emit_parities(emit_tap: Callable[[int], ir.Value]) -> None:
            for result, taps in zip(results, (LOW_TAPS, HIGH_TAPS), strict=True):
                builder.store(reduce(builder.xor, map(emit_tap, taps)), result)

        with builder.if_else(builder.icmp_signed("==", block, I64(0)), likely=False) as (first_block, later_block):
            with first_block:  # the bytes before the row tile count as zero
                vector = emit_load(builder, path, BYTE_VECTOR)
                emit_parities(
                    lambda tap: emit_shuffle(
                        builder, BYTE_VECTOR(None), range(VECTOR_BYTES - tap, 2 * VECTOR_BYTES - tap), vector
                    )
                )
            with later_block:
                emit_parities(lambda tap: emit_load(builder, builder.gep(path, [I64(-tap)]), BYTE_VECTOR))
        return [builder.load(result) for result in results]

    def _emit_codebook_lookup(self, nibbles: ir.Value, selector_planes: Sequence[ir.Value], quad: int) -> ir.Value:
        """Emit the codes for indices whose low bits are in `nibbles` and whose other bits are in `selector_planes`."""
        builder = self.builder
        codebook = CODEBOOKS[self.rate]
        # Up to rate 2, bits 3 and 7 of every byte are zero, and x86 ignores the bits between them.
        if self.rate > 2 or not self.instruction_set.lookup_ignores_bits_4_to_6:
            nibbles = _emit_mask(builder, nibbles, 0x0F)
        if self.rate == MAX_RATE:  # this codebook is linear, so the index is the code
            for bit, plane in enumerate(selector_planes, 4):
                nibbles = builder.or_(
                    nibbles, _emit_mask(builder, emit_shift_right(builder, plane, quad - bit), 1 << bit)
                )
            return builder.add(nibbles, builder.add(self.zero_points, BYTE_VECTOR(codebook[0])))
        candidates = []
        for start in range(0, len(codebook), LOOKUP_TABLE_SIZE):
            values = codebook[start : start + LOOKUP_TABLE_SIZE]
            table = builder.add(BYTE_VECTOR(list(values) * (VECTOR_BYTES // len(values))), self.zero_points)
            candidates.append(self.instruction_set.emit_lookup(builder, table, nibbles))
        for plane in selector_planes:
            is_set = builder.icmp_signed("<", emit_shift_right(builder, plane, quad - 7), BYTE_VECTOR(None))
            pairs = zip(candidates[::2], candidates[1::2], strict=True)
            candidates = [builder.select(is_set, if_set, if_clear) for if_clear, if_set in pairs]
        return candidates[0]

    def emit_quads(self, block: ir.Value) -> Iterator[tuple[int, list[ir.Value]]]:
        """Yield the index of each quad of `block` with its codes, as `CodeReader.emit_quads` does."""
        builder = self.builder
        low_bits, high_bits = self._emit_subset_bits(block)
        self._emit_prefetches(block)
        selectors = [emit_load(builder, pointer, BYTE_VECTOR) for pointer in self._emit_selector_pointers(block)]
        for parity, subsets in enumerate(_emit_interleave(builder, low_bits, high_bits, 1)):
            if self.rate == 1:
                low_selectors = BYTE_VECTOR(None)
            elif self.rate == 2:
                low_selectors = _emit_mask(builder, emit_shift_right(builder, selectors[0], parity), 0x55)
            else:
                low_selectors = selectors[parity]
            for pair_index, nibble_pairs in enumerate(_emit_interleave(builder, subsets, low_selectors, 2)):
                for nibble_index in range(2):
                    quad = parity + 2 * pair_index + 4 * nibble_index
                    nibbles = emit_shift_right(builder, nibble_pairs, 4 * nibble_index)
                    yield quad, [self._emit_codebook_lookup(nibbles, selectors[2:], quad)]


def emit_trellis_sums(
    builder: ir.IRBuilder,
    instruction_set: InstructionSet,
    rate: int,
    tile: ir.Value,
    block_count: ir.Value,
    x: ir.Value,
    out: ir.Value,
    levels: int | None = None,
) -> None:
    """Emit `out[row] = sum over c of (value[row, c] + ZERO_POINTS[rate]) * x[c]` for one row tile and one token.

    Accumulators are flushed as often as codes of `levels` levels need; by default, those of the codebook.
    """
    decoder = _BlockDecoder(builder, instruction_set, rate, tile, block_count, I8(int(ZERO_POINTS[rate])))
    reader = CodeReader(
        levels=levels or int(MAX_CODES[rate]) + 1,
        tile_row_count=1,
        quads_per_step=QUADS_PER_BLOCK,
        emit_quads=decoder.emit_quads,
    )
    emit_dot_products(builder, instruction_set, reader, 1, x, I64(0), block_count, out)


def emit_decoded_tiles(
    builder: ir.IRBuilder,
    instruction_set: InstructionSet,
    rate: int,
    tile: ir.Value,
    block_count: ir.Value,
    zero_point: ir.Value,
    out: ir.Value,
) -> None:
    """Emit the decoding of one row tile to `out`, as plain 8-bit codes: the values plus the int8 `zero_point`."""
    decoder = _BlockDecoder(builder, instruction_set, rate, tile, block_count, zero_point)
    with cgutils.for_range(builder, block_count) as loop:
        block_codes = builder.gep(out, [builder.mul(loop.index, I64(QUADS_PER_BLOCK * VECTOR_BYTES))])
        quads = decoder.emit_quads(loop.index) if rate else enumerate([[decoder.zero_points]] * QUADS_PER_BLOCK)
        for quad, (codes,) in quads:
            emit_store(builder, builder.gep(block_codes, [I64(quad * VECTOR_BYTES)]), codes)


def _emit_rate_switch(builder: ir.IRBuilder, rate: ir.Value, rates: range, emit_case: Callable[[int], None]) -> None:
    exit_block = builder.append_basic_block()
    switch = builder.switch(rate, exit_block)
    for case_rate in rates:
        case_block = builder.append_basic_block()
        switch.add_case(I64(case_rate), case_block)
        builder.position_at_end(case_block)
        emit_case(case_rate)
        builder.branch(exit_block)
    builder.position_at_end(exit_block)


@intrinsic
def compute_trellis_sums(
    typing_context: TypingContext,
    packed_weights: types.Array,
    weight_offset: types.Integer,
    x: types.Array,
    x_offset: types.Integer,
    sums: types.Array,
    rate: types.Integer,
    block_count: types.Integer,
    levels: types.Integer,
) -> Intrinsic:
    """Run `emit_trellis_sums` for a `rate` from 1 to MAX_RATE. The offsets are flat indices, and `sums` is int32.

    `levels` is the result of `select_microkernel` for BOUNDED_RATE and this token.
    """

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> None:
        *_, sums_value, rate, block_count, levels = arguments
        tile = emit_element_pointer(context, builder, signature, arguments, position=0)
        x_pointer = emit_element_pointer(context, builder, signature, arguments, position=2)
        out = context.make_array(sums)(context, builder, sums_value).data

        def emit_case(case_rate: int) -> None:
            operands = (builder, TARGET_INSTRUCTION_SET, case_rate, tile, block_count, x_pointer, out)
            if case_rate != BOUNDED_RATE or not HAS_PAIR_ACCUMULATORS:
                emit_trellis_sums(*operands)
                return
            with builder.if_else(builder.icmp_signed("<=", levels, I64(ONE_TILE_LEVELS))) as (bounded, unbounded):
                with bounded:
                    emit_trellis_sums(*operands, levels=ONE_TILE_LEVELS)
                with unbounded:
                    emit_trellis_sums(*operands)

        _emit_rate_switch(builder, rate, range(1, MAX_RATE + 1), emit_case)

    return types.void(packed_weights, types.intp, x, types.intp, sums, types.intp, types.intp, types.intp), codegen


@intrinsic
def decode_row_tile(
    typing_context: TypingContext,
    packed_weights: types.Array,
    weight_offset: types.Integer,
    out: types.Array,
    out_offset: types.Integer,
    rate: types.Integer,
    block_count: types.Integer,
    zero_point: types.Integer,
) -> Intrinsic:
    """Run `emit_decoded_tiles` for a `rate` from 0 to MAX_RATE. It writes 512 bytes of `out` for each block."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> None:
        *_, rate, block_count, zero_point = arguments
        tile = emit_element_pointer(context, builder, signature, arguments, position=0)
        out_pointer = emit_element_pointer(context, builder, signature, arguments, position=2)
        zero_byte = builder.trunc(zero_point, I8)

        def emit_case(case_rate: int) -> None:
            emit_decoded_tiles(builder, TARGET_INSTRUCTION_SET, case_rate, tile, block_count, zero_byte, out_pointer)

        _emit_rate_switch(builder, rate, range(MAX_RATE + 1), emit_case)

    intp = types.intp
    return types.void(packed_weights, intp, out, intp, intp, intp, intp), codegen
