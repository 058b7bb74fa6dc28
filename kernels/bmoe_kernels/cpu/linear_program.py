"""A quantized linear layer as a program of one instruction.

A kernel of its own would compile the matmul a second time before a model's first token.
"""

import numpy as np

from ..layout import count_full_stages
from .attention.cache_view import EMPTY_CACHE_VIEW
from .instructions import FIRST_EXTERNAL_SPACE, INSTRUCTION_DTYPE, MAX_EXTERNAL_COUNT, Opcode, Operand
from .jit import Array
from .program import run_program
from .threads import launch_kernel

#: The output, and x.
_OPERANDS = np.array([Operand(space=FIRST_EXTERNAL_SPACE), Operand(space=FIRST_EXTERNAL_SPACE + 1)])
_UNUSED_ADDRESSES = (0,) * (MAX_EXTERNAL_COUNT - len(_OPERANDS))


class LinearProgram:
    """`reference.linear` with the one matrix in `address_table`, which has `column_count` columns."""

    def __init__(self, address_table: Array, column_count: int) -> None:
        self._address_table = address_table  # The instruction holds only its address.
        self._instructions = np.zeros(1, INSTRUCTION_DTYPE)
        instruction = self._instructions[0]
        instruction["opcode"] = Opcode.QUANTIZED_LINEAR
        instruction["column_count"] = column_count
        instruction["int_argument"] = count_full_stages(column_count)
        instruction["table_address"] = address_table.ctypes.data
        instruction["table_length"] = len(address_table)
        instruction["operands"][: len(_OPERANDS)] = _OPERANDS

    def run(self, token_count: int, x_address: int, out_address: int) -> None:
        """Read float32 (token_count, columns) at `x_address`, and write (token_count, rows) to `out_address`."""
        addresses = (0, out_address, x_address, *_UNUSED_ADDRESSES)
        launch_kernel(run_program, self._instructions, token_count, 0, addresses, *EMPTY_CACHE_VIEW)
