"""Reading and writing elements whose dtype is known only at run time. Arithmetic on them is always in float32."""

import platform
from collections.abc import Callable, Iterable

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ._compat import BaseContext, Signature, TypingContext, cgutils
from .jit import TARGET_FEATURES, Arguments, Intrinsic, jit_inline, jit_kernel
from .target import is_aarch64
from .vectors import I8, I16, I32, I64, LANE_COUNT, emit_load, emit_store

FLOAT32, BFLOAT16, FLOAT16, BOOL, INT64, INT8 = range(6)
#: The codes of the float dtypes that the kernels can convert.
FLOAT_DTYPE_CODES = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16}
# On other CPUs, LLVM converts float16 by calling a library function that the process may not have.
if "f16c" in TARGET_FEATURES or is_aarch64(platform.machine()):
    FLOAT_DTYPE_CODES[torch.float16] = FLOAT16
DTYPE_CODES = FLOAT_DTYPE_CODES | {torch.bool: BOOL, torch.int64: INT64}
KV_CACHE_DTYPE_CODES = FLOAT_DTYPE_CODES | {torch.int8: INT8}

STORAGE_TYPES = {FLOAT32: ir.FloatType(), BFLOAT16: I16, FLOAT16: ir.HalfType(), BOOL: I8, INT64: I64, INT8: I8}
_BFLOAT16_NAN = 0x7FC0


def _match_lanes(element_type: ir.Type, value_type: ir.Type) -> ir.Type:
    """Return `element_type`, or a vector of it if `value_type` is a vector."""
    return ir.VectorType(element_type, value_type.count) if isinstance(value_type, ir.VectorType) else element_type


def emit_to_float32(builder: ir.IRBuilder, stored: ir.Value, dtype: int) -> ir.Value:
    float_type = _match_lanes(ir.FloatType(), stored.type)
    if dtype == FLOAT32:
        return stored
    if dtype == FLOAT16:
        return builder.fpext(stored, float_type)
    if dtype == BFLOAT16:
        bits = builder.zext(stored, _match_lanes(I32, stored.type))
        return builder.bitcast(builder.shl(bits, bits.type(16)), float_type)
    return builder.sitofp(stored, float_type)


def _emit_from_float32(builder: ir.IRBuilder, value: ir.Value, dtype: int) -> ir.Value:
    storage_type = _match_lanes(STORAGE_TYPES[dtype], value.type)
    if dtype == FLOAT32:
        return value
    if dtype == FLOAT16:
        return builder.fptrunc(value, storage_type)
    if dtype == BFLOAT16:
        # Round to nearest, with ties to even.
        bits = builder.bitcast(value, _match_lanes(I32, value.type))
        lowest_kept_bit = builder.and_(builder.lshr(bits, bits.type(16)), bits.type(1))
        rounded = builder.lshr(builder.add(bits, builder.add(lowest_kept_bit, bits.type(0x7FFF))), bits.type(16))
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.trunc(builder.select(is_nan, bits.type(_BFLOAT16_NAN), rounded), storage_type)
    if dtype == BOOL:
        return builder.zext(builder.fcmp_unordered("!=", value, value.type(0)), storage_type)
    return builder.fptosi(value, storage_type)


def emit_dtype_switch(
    builder: ir.IRBuilder, location: Arguments, dtypes: Iterable[int], emit_access: Callable[[int, ir.Value], None]
) -> None:
    """Emit a branch for each of `dtypes`, with `emit_access(dtype, pointer)`. `location` is (address, dtype, index)."""
    address, dtype_code, index = location
    end_block = builder.append_basic_block()
    switch = builder.switch(dtype_code, end_block)
    for dtype in dtypes:
        case_block = builder.append_basic_block()
        switch.add_case(dtype_code.type(dtype), case_block)
        builder.position_at_end(case_block)
        emit_access(dtype, builder.gep(builder.inttoptr(address, STORAGE_TYPES[dtype].as_pointer()), [index]))
        builder.branch(end_block)
    builder.position_at_end(end_block)


@intrinsic
def load_element(
    typing_context: TypingContext, address: types.Integer, dtype: types.Integer, index: types.Integer
) -> Intrinsic:
    """Return element `index` of the array at `address` as a float32. `dtype` is a value of DTYPE_CODES."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> ir.Value:
        result = cgutils.alloca_once(builder, ir.FloatType())

        def emit_access(dtype: int, pointer: ir.Value) -> None:
            builder.store(emit_to_float32(builder, builder.load(pointer), dtype), result)

        emit_dtype_switch(builder, arguments, DTYPE_CODES.values(), emit_access)
        return builder.load(result)

    return types.float32(types.int64, types.int64, types.int64), codegen


@intrinsic
def store_element(
    typing_context: TypingContext,
    address: types.Integer,
    dtype: types.Integer,
    index: types.Integer,
    value: types.Float,
) -> Intrinsic:
    """Convert `value` to `dtype`, a value of DTYPE_CODES, and write it to element `index` of the array at `address`."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> None:
        *location, value = arguments

        def emit_access(dtype: int, pointer: ir.Value) -> None:
            builder.store(_emit_from_float32(builder, value, dtype), pointer)

        emit_dtype_switch(builder, location, DTYPE_CODES.values(), emit_access)

    return types.void(types.int64, types.int64, types.int64, types.float32), codegen


@intrinsic
def _convert_vectors(
    typing_context: TypingContext,
    source_address: types.Integer,
    source_dtype: types.Integer,
    out_address: types.Integer,
    out_dtype: types.Integer,
    count: types.Integer,
) -> Intrinsic:
    """As `convert_floats`, for a multiple of LANE_COUNT. Each pair of dtypes has its own loop."""
    dtypes = list(FLOAT_DTYPE_CODES.values())

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> None:
        source_address, source_dtype, out_address, out_dtype, count = arguments

        def emit_loops(source_case: int, source: ir.Value) -> None:
            def emit_loop(out_case: int, out: ir.Value) -> None:
                with cgutils.for_range_slice(builder, I64(0), count, I64(LANE_COUNT)) as (index, _):
                    stored_type = ir.VectorType(STORAGE_TYPES[source_case], LANE_COUNT)
                    stored = emit_load(builder, builder.gep(source, [index]), stored_type)
                    values = emit_to_float32(builder, stored, source_case)
                    emit_store(builder, builder.gep(out, [index]), _emit_from_float32(builder, values, out_case))

            emit_dtype_switch(builder, (out_address, out_dtype, I64(0)), dtypes, emit_loop)

        emit_dtype_switch(builder, (source_address, source_dtype, I64(0)), dtypes, emit_loops)

    return types.void(*[types.int64] * 5), codegen


@jit_inline
def get_float_size(dtype: int) -> int:
    """Return the bytes in one element of `dtype`, a value of FLOAT_DTYPE_CODES."""
    return 4 if dtype == FLOAT32 else 2


@jit_kernel
def convert_floats(source_address: int, source_dtype: int, out_address: int, out_dtype: int, count: int) -> None:
    """Copy `count` contiguous floats, rounding to nearest. The dtypes are values of FLOAT_DTYPE_CODES."""
    vectorized_count = count & -LANE_COUNT
    _convert_vectors(source_address, source_dtype, out_address, out_dtype, vectorized_count)
    for i in range(vectorized_count, count):
        store_element(out_address, out_dtype, i, load_element(source_address, source_dtype, i))
