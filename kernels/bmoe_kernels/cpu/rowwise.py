"""The instructions that process each row of each token independently."""

import math

from numpy import float32, int64

from .addresses import view_address
from .dtypes import convert_floats, load_element, store_element
from .elementwise import (
    apply_softmax,
    compute_sigmoid,
    copy_row,
    select_top_k,
    sum_row,
)
from .instructions import (
    OPERAND_DTYPE,
    OPERAND_ELEMENT_STRIDE,
    OPERAND_ROW_STRIDE,
    Addresses,
    Instruction,
    Opcode,
    get_operand_address,
)
from .jit import Array, jit_inline, jit_kernel
from .norm import compute_inverse_rms
from .threads import partition_range
from .vectors import LANE_COUNT, Vector, load_vector, splat_scalar, store_vector


@jit_inline
def _apply_binary_op(opcode: int, a: Vector | float32, b: Vector | float32) -> Vector | float32:
    if opcode == Opcode.ADD:
        return a + b
    if opcode == Opcode.MULTIPLY:
        return a * b
    return a - b if opcode == Opcode.SUBTRACT else a / b


@jit_inline
def _run_arithmetic(opcode: int, a: Array, b: Array, b_stride: int, out: Array) -> None:
    """Uses explicit vectors, because a row can be half an attention head, too short for LLVM's vectorized loop."""
    vectorized_length = len(out) & -LANE_COUNT
    for i in range(0, vectorized_length, LANE_COUNT):
        a_vector = load_vector(a, i)
        b_vector = load_vector(b, i) if b_stride else splat_scalar(b[0])
        store_vector(out, i, _apply_binary_op(opcode, a_vector, b_vector))
    for i in range(vectorized_length, len(out)):
        out[i] = _apply_binary_op(opcode, a[i], b[i * b_stride])


@jit_inline
def _multiply_complex(a: Array, b: Array, out: Array) -> None:
    for i in range(0, len(out), 2):
        real = a[i] * b[i] - a[i + 1] * b[i + 1]
        out[i + 1] = a[i] * b[i + 1] + a[i + 1] * b[i]
        out[i] = real


@jit_kernel
def _run_scalar_row(instruction: Instruction, out_address: int, x_address: int, other_address: int) -> None:
    """Run an opcode from COPY to SCATTER on one row. For an index out of range, GATHER gives NaN and SCATTER skips."""
    opcode = instruction.opcode
    operands = instruction.operands
    fill_value = float32(instruction.float_argument)
    for i in range(instruction.column_count):
        value = load_element(x_address, operands[1, OPERAND_DTYPE], i * operands[1, OPERAND_ELEMENT_STRIDE])
        out_index = i
        if opcode == Opcode.SCATTER:
            if not 0 <= value < instruction.out_column_count:
                continue
            out_index = int(value)
            value = fill_value
        elif opcode == Opcode.TANH:
            value = math.tanh(value)
        elif opcode == Opcode.GATHER and not 0 <= value < instruction.int_argument:
            value = float32(math.nan)
        elif opcode != Opcode.COPY:
            other_index = (int(value) if opcode == Opcode.GATHER else i) * operands[2, OPERAND_ELEMENT_STRIDE]
            other = load_element(other_address, operands[2, OPERAND_DTYPE], other_index)
            if opcode == Opcode.GREATER:
                value = float32(value > other)
            elif opcode == Opcode.GREATER_EQUAL:
                value = float32(value >= other)
            elif opcode == Opcode.MAXIMUM:
                value = other if other > value or other != other else value
            elif opcode == Opcode.MASKED_FILL:
                value = fill_value if other else value
            else:
                value = other
        store_element(out_address, operands[0, OPERAND_DTYPE], out_index * operands[0, OPERAND_ELEMENT_STRIDE], value)


@jit_kernel
def _run_rowwise_instruction(instruction: Instruction, base_addresses: Addresses, token_count: int, token: int) -> None:
    opcode = instruction.opcode
    column_count = instruction.column_count
    operands = instruction.operands
    out_address = get_operand_address(instruction, 0, base_addresses, token_count, token)
    x_address = get_operand_address(instruction, 1, base_addresses, token_count, token)
    other_address = get_operand_address(instruction, 2, base_addresses, token_count, token)
    other_element_stride = operands[2, OPERAND_ELEMENT_STRIDE]
    out_row_stride = operands[0, OPERAND_ROW_STRIDE]
    x_row_stride = operands[1, OPERAND_ROW_STRIDE]
    other_row_stride = operands[2, OPERAND_ROW_STRIDE]
    for _ in range(instruction.row_count):
        out = view_address(out_address, float32, (column_count,))
        x = view_address(x_address, float32, (column_count,))
        other = view_address(other_address, float32, (column_count,))
        if opcode <= Opcode.DIVIDE:
            _run_arithmetic(opcode, x, other, other_element_stride, out)
        elif opcode == Opcode.CONVERT:
            convert_floats(x_address, operands[1, OPERAND_DTYPE], out_address, operands[0, OPERAND_DTYPE], column_count)
        elif opcode == Opcode.COMPLEX_MULTIPLY:
            _multiply_complex(x, other, out)
        elif opcode == Opcode.SIGMOID:
            for i in range(column_count):
                out[i] = compute_sigmoid(x[i])
        elif opcode == Opcode.SILU:
            for i in range(column_count):
                out[i] = x[i] * compute_sigmoid(x[i])
        elif opcode == Opcode.SOFTMAX:
            copy_row(x, out)
            apply_softmax(out)
        elif opcode == Opcode.SUM:
            out[0] = sum_row(x)
        elif opcode == Opcode.RMS_NORM:
            inverse_rms = compute_inverse_rms(x, float32(instruction.float_argument))
            for i in range(column_count):
                out[i] = x[i] * inverse_rms
        elif opcode == Opcode.TOP_K:
            k = instruction.out_column_count
            select_top_k(x, out[:k], view_address(other_address, int64, (k,)))
        else:
            _run_scalar_row(instruction, out_address, x_address, other_address)
        out_address += out_row_stride
        x_address += x_row_stride
        other_address += other_row_stride


@jit_kernel
def rowwise_task(
    thread_index: int, thread_count: int, instructions: Array, base_addresses: Addresses, token_count: int
) -> None:
    # A token goes through all the instructions while its values are in the L1 cache.
    for token in partition_range(token_count, thread_index, thread_count):
        for instruction in instructions:
            _run_rowwise_instruction(instruction, base_addresses, token_count, token)
