"""Attention for a few queries, which is limited by memory bandwidth. Cached rows are converted in registers."""

from collections.abc import Callable
from itertools import product

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy import float32

from ...layout import VECTOR_BYTES
from .._compat import BaseContext, Signature, TypingContext, cgutils
from ..dtypes import INT8, KV_CACHE_DTYPE_CODES, STORAGE_TYPES, emit_dtype_switch, emit_to_float32
from ..elementwise import apply_softmax
from ..jit import Arguments, Array, Intrinsic, jit_allocating
from ..tile import emit_prefetch
from ..vectors import I8, I32, I64, emit_broadcast, emit_element_pointer, emit_load, emit_shuffle, emit_store
from .operands import (
    AttentionOperands,
    copy_rotated,
    get_cache_row,
    get_key_range,
    get_query_row,
    get_row_bytes,
    get_sink,
)

#: The dimensions of keys and values must be multiples of this. Wider vectors make the sums over lanes slower.
DECODE_LANE_COUNT = 8
#: A microkernel has eight accumulators: for two queries, and either four keys or four vectors of a value.
QUERY_TILE_SIZE = 2
_KEY_TILE_SIZE = 4
_VALUE_TILE_VECTORS = 4
#: The queries share a block of this many rows while it is in the L1 cache, and the next block is prefetched.
_BLOCK_ROWS = 32
_VECTOR = ir.VectorType(ir.FloatType(), DECODE_LANE_COUNT)


def _emit_offset(builder: ir.IRBuilder, pointer: ir.Value, *offsets: ir.Value | int) -> ir.Value:
    for offset in offsets:
        pointer = builder.gep(pointer, [I64(offset) if isinstance(offset, int) else offset])
    return pointer


def _emit_accumulation(builder: ir.IRBuilder, accumulator: ir.Value, left: ir.Value, right: ir.Value) -> None:
    term = builder.fmul(left, right, flags=["contract"])
    builder.store(builder.fadd(builder.load(accumulator), term, flags=["contract"]), accumulator)


def _emit_lane_sums(builder: ir.IRBuilder, vectors: list[ir.Value]) -> ir.Value:
    """Emit the sum over the lanes of each of four vectors. Only the last addition crosses 128-bit halves."""
    even_lanes = [0, 2, 8, 10, 4, 6, 12, 14]
    odd_lanes = [lane + 1 for lane in even_lanes]
    while len(vectors) > 1:
        vectors = [
            builder.fadd(emit_shuffle(builder, left, even_lanes, right), emit_shuffle(builder, left, odd_lanes, right))
            for left, right in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return builder.fadd(emit_shuffle(builder, vectors[0], range(4)), emit_shuffle(builder, vectors[0], range(4, 8)))


class _Microkernel:
    """Emits the loops over a block of cached rows of one dtype. Its arguments are those of `_define_microkernel`."""

    def __init__(
        self, context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments, dtype: int
    ) -> None:
        self.builder = builder
        self.dtype = dtype
        self.states, self.scores, self.rows = (
            emit_element_pointer(context, builder, signature, arguments, position) for position in (0, 2, 4)
        )
        self.score_stride, self.row_count, cached_rows, self.row_bytes = arguments[6:]
        address, _, self.width, _ = cgutils.unpack_tuple(builder, cached_rows)
        self.base = builder.inttoptr(address, I8.as_pointer())

    def emit_row_pointer(self, index: ir.Value, offset: int = 0) -> ir.Value:
        row = self.builder.load(_emit_offset(self.builder, self.rows, index, offset))
        return self.builder.gep(self.base, [self.builder.mul(row, self.row_bytes)])

    def emit_column_pointer(self, row_pointer: ir.Value, column: ir.Value, offset: int = 0) -> ir.Value:
        elements = self.builder.bitcast(row_pointer, STORAGE_TYPES[self.dtype].as_pointer())
        return _emit_offset(self.builder, elements, column, offset)

    def emit_row_vector(self, row_pointer: ir.Value, column: ir.Value, offset: int = 0) -> ir.Value:
        stored_type = ir.VectorType(STORAGE_TYPES[self.dtype], DECODE_LANE_COUNT)
        stored = emit_load(self.builder, self.emit_column_pointer(row_pointer, column, offset), stored_type)
        return emit_to_float32(self.builder, stored, self.dtype)

    def emit_row_scale(self, row_pointer: ir.Value) -> ir.Value:
        return emit_load(self.builder, self.builder.gep(row_pointer, [self.width]), ir.FloatType())

    def emit_state_pointer(self, query: int, column: ir.Value, offset: int = 0) -> ir.Value:
        return _emit_offset(self.builder, self.states, self.builder.mul(self.width, I64(query)), column, offset)

    def emit_score_pointer(self, query: int, index: ir.Value) -> ir.Value:
        return _emit_offset(self.builder, self.scores, self.builder.mul(self.score_stride, I64(query)), index)

    def emit_scores(self) -> None:
        """Emit `scores = states @ rows.T`, for `row_count` rounded up to a multiple of _KEY_TILE_SIZE."""
        builder = self.builder
        with cgutils.for_range_slice(builder, I64(0), self.row_count, I64(_KEY_TILE_SIZE)) as (index, _):
            row_pointers = [self.emit_row_pointer(index, key) for key in range(_KEY_TILE_SIZE)]
            next_pointers = [self.emit_row_pointer(index, _BLOCK_ROWS + key) for key in range(_KEY_TILE_SIZE)]
            with cgutils.for_range_slice(builder, I64(0), self.row_bytes, I64(VECTOR_BYTES)) as (offset, _):
                for pointer in next_pointers:
                    emit_prefetch(builder, builder.gep(pointer, [offset]))
            accumulators = [
                [cgutils.alloca_once_value(builder, _VECTOR(0.0)) for _ in row_pointers] for _ in range(QUERY_TILE_SIZE)
            ]
            with cgutils.for_range_slice(builder, I64(0), self.width, I64(DECODE_LANE_COUNT)) as (column, _):
                keys = [self.emit_row_vector(pointer, column) for pointer in row_pointers]
                for query, query_accumulators in enumerate(accumulators):
                    query_vector = emit_load(builder, self.emit_state_pointer(query, column), _VECTOR)
                    for accumulator, key_vector in zip(query_accumulators, keys, strict=True):
                        _emit_accumulation(builder, accumulator, query_vector, key_vector)
            scales = ir.VectorType(ir.FloatType(), _KEY_TILE_SIZE)(1.0)
            if self.dtype == INT8:
                for key, pointer in enumerate(row_pointers):
                    scales = builder.insert_element(scales, self.emit_row_scale(pointer), I32(key))
            for query, query_accumulators in enumerate(accumulators):
                sums = _emit_lane_sums(builder, list(map(builder.load, query_accumulators)))
                emit_store(builder, self.emit_score_pointer(query, index), builder.fmul(sums, scales))

    def emit_weighted_sums(self) -> None:
        """Emit `states += scores @ rows`."""
        tiled_width = self.builder.and_(self.width, I64(-_VALUE_TILE_VECTORS * DECODE_LANE_COUNT))
        self._emit_weighted_columns(I64(0), tiled_width, _VALUE_TILE_VECTORS)
        self._emit_weighted_columns(tiled_width, self.width, 1)

    def _emit_weighted_columns(self, start: ir.Value, stop: ir.Value, vector_count: int) -> None:
        builder = self.builder
        offsets = range(0, vector_count * DECODE_LANE_COUNT, DECODE_LANE_COUNT)
        with cgutils.for_range_slice(builder, start, stop, I64(offsets.stop)) as (column, _):
            out_pointers = {
                (query, offset): self.emit_state_pointer(query, column, offset)
                for query, offset in product(range(QUERY_TILE_SIZE), offsets)
            }
            accumulators = {
                key: cgutils.alloca_once_value(builder, emit_load(builder, pointer, _VECTOR))
                for key, pointer in out_pointers.items()
            }
            with cgutils.for_range(builder, self.row_count) as loop:
                row_pointer = self.emit_row_pointer(loop.index)
                next_pointer = self.emit_row_pointer(loop.index, _BLOCK_ROWS)
                for offset in offsets[:: _LINE_VECTORS[self.dtype]]:
                    line_pointer = self.emit_column_pointer(next_pointer, column, offset)
                    emit_prefetch(builder, builder.bitcast(line_pointer, I8.as_pointer()))
                values = {offset: self.emit_row_vector(row_pointer, column, offset) for offset in offsets}
                for query in range(QUERY_TILE_SIZE):
                    weight = builder.load(self.emit_score_pointer(query, loop.index))
                    if self.dtype == INT8:
                        weight = builder.fmul(weight, self.emit_row_scale(row_pointer))
                    weights = emit_broadcast(builder, weight, DECODE_LANE_COUNT)
                    for offset, value_vector in values.items():
                        _emit_accumulation(builder, accumulators[query, offset], weights, value_vector)
            for key, pointer in out_pointers.items():
                emit_store(builder, pointer, builder.load(accumulators[key]))


#: By dtype, the number of vectors in a cache line.
_LINE_VECTORS = {
    code: VECTOR_BYTES // (DECODE_LANE_COUNT * dtype.itemsize) for dtype, code in KV_CACHE_DTYPE_CODES.items()
}


def _define_microkernel(emit_loops: Callable[[_Microkernel], None]) -> Callable[..., None]:
    @intrinsic
    def run_microkernel(
        typing_context: TypingContext,
        states: types.Array,
        state_offset: types.Integer,
        scores: types.Array,
        score_offset: types.Integer,
        rows: types.Array,
        row_offset: types.Integer,
        score_stride: types.Integer,
        row_count: types.Integer,
        cached_rows: types.BaseNamedTuple,
        row_bytes: types.Integer,
    ) -> Intrinsic:
        """`states` are queries or outputs, and `rows` index `cached_rows`. Offsets and strides count elements."""

        def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> None:
            address, dtype, _, _ = cgutils.unpack_tuple(builder, arguments[8])

            def emit_case(case_dtype: int, _: ir.Value) -> None:
                emit_loops(_Microkernel(context, builder, signature, arguments, case_dtype))

            emit_dtype_switch(builder, (address, dtype, I64(0)), KV_CACHE_DTYPE_CODES.values(), emit_case)

        intp = types.intp
        return types.void(states, intp, scores, intp, rows, intp, intp, intp, cached_rows, intp), codegen

    return run_microkernel


_compute_scores = _define_microkernel(_Microkernel.emit_scores)
_add_weighted_values = _define_microkernel(_Microkernel.emit_weighted_sums)


@jit_allocating
def attend_decode(operands: AttentionOperands, sequence: Array, head: int, first_query: int, query_count: int) -> None:
    """Compute the outputs of `query_count` queries of one token and key head."""
    keys = operands.keys
    values = operands.values
    start, stop = get_key_range(operands, sequence, first_query)
    length = stop - start
    # The last row is repeated, for the last tile of keys and for prefetching.
    rows = np.empty(length + _BLOCK_ROWS + _KEY_TILE_SIZE, np.int64)
    for index in range(len(rows) if length else 0):
        rows[index] = get_cache_row(operands, sequence, head, start + min(index, length - 1))

    # If `query_count` is odd, the last query is repeated.
    padded_count = query_count + -query_count % QUERY_TILE_SIZE
    first_row = get_query_row(operands, sequence, head, first_query)
    queries = np.empty((padded_count, keys.width), float32)
    outputs = np.empty((padded_count, values.width), float32)
    for query in range(padded_count):
        source = operands.queries[first_row + min(query, query_count - 1)]
        copy_rotated(source, keys, operands.hadamard_cos_sin, np.bool_(False), queries[query])
        for i in range(keys.width):
            queries[query, i] *= operands.scale
        for i in range(values.width):
            outputs[query, i] = 0

    stride = length + _KEY_TILE_SIZE
    scores = np.empty((padded_count, stride), float32)
    for index in range(0, length, _BLOCK_ROWS):
        count = min(_BLOCK_ROWS, length - index)
        for query in range(0, padded_count, QUERY_TILE_SIZE):
            offset = query * stride + index
            _compute_scores(
                queries, query * keys.width, scores, offset, rows, index, stride, count, keys, get_row_bytes(keys)
            )
    for query in range(padded_count):
        scores[query, length] = get_sink(operands, first_row + query)
        apply_softmax(scores[query, : length + 1])
    for index in range(0, length, _BLOCK_ROWS):
        count = min(_BLOCK_ROWS, length - index)
        for query in range(0, padded_count, QUERY_TILE_SIZE):
            offset = query * stride + index
            _add_weighted_values(
                outputs, query * values.width, scores, offset, rows, index, stride, count, values, get_row_bytes(values)
            )
    for query in range(query_count):
        copy_rotated(outputs[query], values, operands.hadamard_cos_sin, np.bool_(True), operands.out[first_row + query])
