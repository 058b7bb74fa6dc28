"""The interpreter that runs a list of instructions in one call. `recording` and `replay` build the list."""

import numpy as np
from numpy import float32, int64

from ..layout import VECTOR_BYTES
from ..operands import SUBSTRATES_TENSOR_COUNT
from .addresses import ADDRESS_TABLE_WIDTH, view_address
from .attention.kernel import compute_attention
from .attention.operands import AttentionOperands, CachedRows
from .butterfly import make_hadamard_cos_sin
from .elementwise import ENCODED_ACTIVATION_SIZE, fill_row
from .experts import compute_experts
from .float_ops import Matrix, compute_float_linear
from .instructions import OPERAND_DTYPE, Addresses, Instruction, Opcode, get_operand_address
from .jit import Array, jit_allocating, jit_entry_point
from .matmul import TARGET_OFFSET, TARGET_OUTPUT_ADDRESS, TARGET_WIDTH, rotate_and_multiply
from .rowwise import rowwise_task
from .threads import choose_row_thread_count, run_in_parallel


@jit_allocating
def _run_matmul_instruction(
    max_threads: int, instruction: Instruction, base_addresses: Addresses, token_count: int
) -> None:
    """Run QUANTIZED_LINEAR, FLOAT_LINEAR or EXPERTS."""
    out_address = get_operand_address(instruction, 0, base_addresses, token_count)
    x_address = get_operand_address(instruction, 1, base_addresses, token_count)
    other_address = get_operand_address(instruction, 2, base_addresses, token_count)
    row_count = instruction.row_count
    column_count = instruction.column_count
    x = view_address(x_address, float32, (token_count, column_count))
    address_table = view_address(instruction.table_address, int64, (instruction.table_length, ADDRESS_TABLE_WIDTH))
    if instruction.opcode == Opcode.FLOAT_LINEAR:
        matrix = Matrix(other_address, instruction.operands[2, OPERAND_DTYPE], column_count)
        compute_float_linear(max_threads, x, matrix, view_address(out_address, float32, (token_count, row_count)))
    elif instruction.opcode == Opcode.EXPERTS:
        activation = view_address(instruction.activation_address, float32, (ENCODED_ACTIVATION_SIZE,))
        routing_weights_address = get_operand_address(instruction, 3, base_addresses, token_count)
        compute_experts(
            max_threads,
            address_table,
            activation,
            column_count,
            token_count,
            instruction.int_argument,
            x_address,
            other_address,
            routing_weights_address,
            out_address,
        )
    else:
        targets = np.empty((len(address_table) // SUBSTRATES_TENSOR_COUNT, TARGET_WIDTH), int64)
        row_substrates = np.empty(token_count, int64)
        for index in range(len(targets)):
            targets[index, TARGET_OFFSET] = SUBSTRATES_TENSOR_COUNT * index
            # The first output is operand 0, and the others follow x.
            targets[index, TARGET_OUTPUT_ADDRESS] = (
                get_operand_address(instruction, index + 1, base_addresses, token_count) if index else out_address
            )
        fill_row(row_substrates, 0)
        rotate_and_multiply(max_threads, x, instruction.int_argument, address_table, targets, row_substrates)


@jit_allocating
def _run_attention_instruction(
    max_threads: int,
    instruction: Instruction,
    base_addresses: Addresses,
    token_count: int,
    cache_layout: Array,
    sequences: Array,
    key_ranges: Array,
    slots: Array,
) -> bool:
    key_cache, value_cache, cache_dtype, slot_stride, head_stride, key_stage_count, value_stage_count = cache_layout
    head_count = instruction.row_count
    group_size = instruction.int_argument
    key_count = token_count * head_count
    key_dim = instruction.column_count
    value_dim = instruction.out_column_count
    out_address = get_operand_address(instruction, 0, base_addresses, token_count)
    queries_address = get_operand_address(instruction, 1, base_addresses, token_count)
    keys_address = get_operand_address(instruction, 2, base_addresses, token_count)
    values_address = get_operand_address(instruction, 3, base_addresses, token_count)
    sinks_address = get_operand_address(instruction, 4, base_addresses, token_count)
    operands = AttentionOperands(
        view_address(queries_address, float32, (key_count * group_size, key_dim)),
        view_address(out_address, float32, (key_count * group_size, value_dim)),
        view_address(sinks_address, float32, (head_count * group_size if sinks_address else 0,)),
        sequences,
        key_ranges,
        slots,
        make_hadamard_cos_sin(),
        CachedRows(key_cache, cache_dtype, key_dim, key_stage_count),
        CachedRows(value_cache, cache_dtype, value_dim, value_stage_count),
        slot_stride,
        head_stride,
        head_count,
        group_size,
        float32(instruction.float_argument),
    )
    new_keys = view_address(keys_address, float32, (key_count if keys_address else 0, key_dim))
    new_values = view_address(values_address, float32, (len(new_keys), value_dim))
    return compute_attention(max_threads, operands, new_keys, new_values)


@jit_entry_point
def run_program(
    max_threads: int,
    instructions: Array,
    token_count: int,
    workspace_bytes: int,
    addresses: Addresses,
    cache_layouts: Array,
    sequences: Array,
    key_ranges: Array,
    slots: Array,
) -> bool:
    """Run `instructions` on `token_count` tokens.

    Args:
        max_threads: The number of threads that may be used.
        instructions: Of INSTRUCTION_DTYPE.
        token_count: T.
        workspace_bytes: If nonzero, a workspace of this size is allocated, and `addresses[0]` is ignored.
        addresses: Of the workspace, and of MAX_EXTERNAL_COUNT inputs and outputs.
        cache_layouts: This and the other arguments are a `CacheView`, which only ATTENTION reads.
        sequences: See `AttentionOperands`.
        key_ranges: See `AttentionOperands`.
        slots: See `AttentionOperands`.

    Returns:
        Whether a key or value overflowed a float16 cache.
    """
    workspace = np.empty(workspace_bytes + VECTOR_BYTES, np.uint8)
    aligned_address = (int64(workspace.ctypes.data) + VECTOR_BYTES - 1) & -VECTOR_BYTES
    base_addresses = (0, aligned_address if workspace_bytes else addresses[0]) + addresses[1:]  # noqa: RUF005
    has_overflow = False
    attention_index = 0
    start = 0
    while start < len(instructions):
        # Consecutive row-wise instructions share one parallel region.
        stop = start
        element_count = 0
        while stop < len(instructions) and instructions[stop].opcode < Opcode.QUANTIZED_LINEAR:
            element_count += instructions[stop].row_count * instructions[stop].column_count
            stop += 1
        if stop > start:
            thread_count = choose_row_thread_count(token_count, element_count // 4, max_threads)
            run_in_parallel(rowwise_task, thread_count, (instructions[start:stop], base_addresses, token_count))
        elif instructions[start].opcode == Opcode.ATTENTION:
            has_overflow |= _run_attention_instruction(
                max_threads,
                instructions[start],
                base_addresses,
                token_count,
                cache_layouts[attention_index],
                sequences,
                key_ranges,
                slots,
            )
            attention_index += 1
        else:
            _run_matmul_instruction(max_threads, instructions[start], base_addresses, token_count)
        start = max(stop, start + 1)
    workspace[0] = 0  # Numba frees an array after its last use, and the instructions use only its address.
    return has_overflow
