"""How long a 16-bit accumulator can sum the products of one row of activations.

`InstructionSet.count_safe_accumulations` assumes that every activation is extreme. Rotated activations are close to
Gaussian, so their sums are far smaller, and large codes can use a microkernel that flushes less often.
"""

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..layout import VECTOR_BYTES
from ._compat import BaseContext, Signature, TypingContext, cgutils
from .instruction_sets import TARGET_INSTRUCTION_SET
from .jit import Arguments, Array, Intrinsic, jit_inline
from .tile import DECODED_LEVELS
from .vectors import BYTE_VECTOR, I16, I64, emit_load, emit_shuffle

#: With AVX2, the microkernels for these levels flush after four tiles, after one tile, and after each quad.
_FOUR_TILE_LEVELS, ONE_TILE_LEVELS, _ANY_LEVELS = DECODED_LEVELS
#: The length of the result of `find_peak_sums`.
PEAK_SUM_COUNT = 2
_INT16_MAX = np.iinfo(np.int16).max
#: Only AVX2 has been tuned. Its accumulator has a lane for each row and each pair of adjacent columns of a quad.
HAS_PAIR_ACCUMULATORS = TARGET_INSTRUCTION_SET.accumulator_type == ir.VectorType(I16, VECTOR_BYTES // 2)


def _emit_maximum(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.select(builder.icmp_signed(">", left, right), left, right)


def _emit_strided_sum(builder: ir.IRBuilder, vector: ir.Value, stride: int) -> ir.Value:
    """Emit a vector of half the length, with the sum of each lane whose bit `stride` is clear and its partner."""
    lanes = [lane for lane in range(vector.type.count) if not lane & stride]
    partners = [lane + stride for lane in lanes]
    return builder.add(emit_shuffle(builder, vector, lanes), emit_shuffle(builder, vector, partners))


@intrinsic
def _compute_peak_sums(typing_context: TypingContext, codes: types.Array) -> Intrinsic:
    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> ir.Value:
        array = context.make_array(codes)(context, builder, arguments[0])
        peaks = [cgutils.alloca_once_value(builder, ir.VectorType(I16, count)(None)) for count in (2, 8)]
        with cgutils.for_range_slice(builder, I64(0), array.nitems, I64(VECTOR_BYTES)) as (offset, _):
            x = emit_load(builder, builder.gep(array.data, [offset]), BYTE_VECTOR)
            for signed_x in (x, builder.neg(x)):
                sums = builder.zext(
                    _emit_maximum(builder, signed_x, BYTE_VECTOR(None)), ir.VectorType(I16, VECTOR_BYTES)
                )
                for stride in (1, 2, 2):  # the columns of a pair, then the quads of a tile
                    sums = _emit_strided_sum(builder, sums, stride)
                vector_sums = _emit_strided_sum(builder, _emit_strided_sum(builder, sums, 4), 2)
                for peak, values in zip(peaks, (vector_sums, sums), strict=True):
                    builder.store(_emit_maximum(builder, builder.load(peak), values), peak)
        results = []
        for peak in map(builder.load, peaks):
            maximum = I16(0)
            for lane in range(peak.type.count):
                maximum = _emit_maximum(builder, maximum, builder.extract_element(peak, I64(lane)))
            results.append(maximum)
        return context.make_tuple(builder, signature.return_type, results)

    return types.UniTuple(types.int16, PEAK_SUM_COUNT)(codes), codegen


@jit_inline
def find_peak_sums(codes: Array, peak_sums: Array) -> None:
    """Find the largest magnitude that the activations of one sign add to an accumulator's lane.

    Args:
        codes: One row of int8 activations, padded with zeros to a multiple of 64.
        peak_sums: Receives that of any aligned four tiles, and that of any tile. Only AVX2 uses it.
    """
    if HAS_PAIR_ACCUMULATORS:
        peak_sums[0], peak_sums[1] = _compute_peak_sums(codes)


@jit_inline
def select_microkernel(max_code: int, peak_sums: Array) -> tuple[int, int]:
    """Return the fastest exact `levels` and `chunk_multiplier` for `compute_tile_sums`.

    Args:
        max_code: The largest code of the decoded weights.
        peak_sums: The maximum of the results of `find_peak_sums` for the tokens.
    """
    if not HAS_PAIR_ACCUMULATORS:
        if max_code < _FOUR_TILE_LEVELS:
            return _FOUR_TILE_LEVELS, 1
        return ONE_TILE_LEVELS if max_code < ONE_TILE_LEVELS else _ANY_LEVELS, 1
    four_tile_bound = max_code * peak_sums[0]
    if four_tile_bound <= _INT16_MAX:
        chunk_multiplier = 4 if 4 * four_tile_bound <= _INT16_MAX else 2 if 2 * four_tile_bound <= _INT16_MAX else 1
        return _FOUR_TILE_LEVELS, chunk_multiplier
    return ONE_TILE_LEVELS if max_code * peak_sums[1] <= _INT16_MAX else _ANY_LEVELS, 1
