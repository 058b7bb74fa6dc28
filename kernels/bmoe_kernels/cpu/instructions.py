"""The format of the instructions that `program` interprets.

A program is recorded for one token. When it runs on T tokens, each tensor that is not a weight is repeated T times in
memory, one token after another.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy import int64

from .jit import jit_inline


class Opcode(IntEnum):
    """The comments list the operands, then the meaning of `int_argument` and `float_argument` where they are used.

    The opcodes before QUANTIZED_LINEAR are row-wise: they process each row of each token independently.
    """

    # Vectorized, on contiguous rows of float32. The second operand of arithmetic may be broadcast along a row.
    ADD = 0  # out, a, b
    SUBTRACT = 1  # out, a, b
    MULTIPLY = 2  # out, a, b
    DIVIDE = 3  # out, a, b
    COMPLEX_MULTIPLY = 4  # out, a, b, whose real and imaginary parts alternate
    SIGMOID = 5  # out, x
    SILU = 6  # out, x
    SOFTMAX = 7  # out, x
    SUM = 8  # out, x
    RMS_NORM = 9  # out, x; epsilon
    TOP_K = 10  # values, x, indices
    CONVERT = 11  # out, x, each of any float dtype
    # Scalar, with any dtypes and strides. They are meant for the short rows of a router.
    COPY = 12  # out, x
    TANH = 13  # out, x
    GREATER = 14  # out, a, b
    GREATER_EQUAL = 15  # out, a, b
    MAXIMUM = 16  # out, a, b
    MASKED_FILL = 17  # out, x, mask; the value
    GATHER = 18  # out, indices, x; the length of a row of x
    SCATTER = 19  # out, indices; the value

    QUANTIZED_LINEAR = 20  # out, x, and the outputs of up to three more matrices; the Hadamard butterfly's stage count
    FLOAT_LINEAR = 21  # out, x, a matrix of any float dtype
    EXPERTS = 22  # out, x, expert_index, routing_weights; top_k
    ATTENTION = 23  # out, queries, keys, values, optional sinks (the same for each token); queries per key head, scale

    CALL = 24  # the external tensors of another program, whose instructions replace this one before it runs


# The indices in `base_addresses`.
WEIGHT_SPACE = 0  # its base is 0, so a weight's offset is its address
WORKSPACE = 1
FIRST_EXTERNAL_SPACE = 2
#: The number of inputs and outputs that a program can have, each of which is a space.
MAX_EXTERNAL_COUNT = 6


class Operand(NamedTuple):
    """The location of an operand, in bytes. An instruction stores it as a row of int64.

    A row is at `base_addresses[space] + buffer_offset * T + view_offset + token * token_stride + row * row_stride`.
    """

    space: int = WEIGHT_SPACE
    buffer_offset: int = 0  # of the tensor's storage within the space, for one token
    view_offset: int = 0  # of the tensor within its storage
    token_stride: int = 0
    row_stride: int = 0
    element_stride: int = 0  # in elements
    dtype: int = 0  # a value of `dtypes.DTYPE_CODES`


MAX_OPERAND_COUNT = 5
OPERAND_SPACE = Operand._fields.index("space")
OPERAND_BUFFER_OFFSET = Operand._fields.index("buffer_offset")
OPERAND_ROW_STRIDE = Operand._fields.index("row_stride")
OPERAND_ELEMENT_STRIDE = Operand._fields.index("element_stride")
OPERAND_DTYPE = Operand._fields.index("dtype")
INSTRUCTION_DTYPE = np.dtype(
    [
        ("opcode", int64),
        ("row_count", int64),
        ("column_count", int64),
        ("out_column_count", int64),  # the last dimension of operand 0
        ("int_argument", int64),
        ("table_address", int64),  # of the address table of the quantized weights
        ("table_length", int64),
        ("activation_address", int64),
        ("float_argument", np.float64),
        ("operands", int64, (MAX_OPERAND_COUNT, len(Operand._fields))),
    ]
)

#: One element of an array of INSTRUCTION_DTYPE.
type Instruction = np.record
type Addresses = tuple[int, ...]


@jit_inline
def get_operand_address(
    instruction: Instruction, operand_index: int, base_addresses: Addresses, token_count: int, token: int = 0
) -> int:
    space, buffer_offset, view_offset, token_stride, _, _, _ = instruction.operands[operand_index]
    return base_addresses[space] + buffer_offset * token_count + view_offset + token * token_stride
