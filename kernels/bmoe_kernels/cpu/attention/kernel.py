"""Appending new tokens to a KV cache, and dividing their attention between threads."""

import numpy as np
from numpy import float32, int64

from ...layout import FLOAT16_OVERFLOW
from ..dtypes import FLOAT16
from ..jit import Array, jit_allocating, jit_kernel
from ..threads import choose_thread_count, fetch_add, run_in_parallel
from .decode import DECODE_LANE_COUNT, QUERY_TILE_SIZE, attend_decode
from .operands import CALL_LENGTH, FIRST_TOKEN, KEY_COUNT, TOKEN_COUNT, AttentionOperands, get_cache_row, store_row
from .prefill import PANEL_SIZE, attend_prefill

#: The number of queries that share each conversion of a block of keys and values in prefill.
_PREFILL_TASK_QUERIES = 256


@jit_kernel
def _count_overflows(states: Array) -> int:
    count = 0
    for i in range(len(states)):
        count += abs(states[i]) >= float32(FLOAT16_OVERFLOW)
    return count


@jit_allocating
def _attention_task(thread_index: int, thread_count: int, operands: AttentionOperands, next_task: Array) -> None:
    """Threads claim ranges of the queries of one sequence and key head, since their costs differ."""
    group_size = operands.group_size
    is_vectorizable = (operands.keys.width | operands.values.width) % DECODE_LANE_COUNT == 0
    # A model can have fewer key heads than there are threads, which then divide the queries of a head.
    split_count = -(-thread_count // (len(operands.sequences) * operands.head_count))
    decode_task_queries = -(-group_size // (split_count * QUERY_TILE_SIZE)) * QUERY_TILE_SIZE
    claimed_task = fetch_add(next_task, 0, 1)
    task = 0
    for sequence_index in range(len(operands.sequences)):
        sequence = operands.sequences[sequence_index]
        call_length = sequence[CALL_LENGTH]
        is_decoding = is_vectorizable and (call_length == 1 or 2 * call_length * group_size <= PANEL_SIZE)
        total_queries = sequence[TOKEN_COUNT] * group_size
        for head in range(operands.head_count):
            query = 0
            while query < total_queries:
                if is_decoding:
                    query_count = min(decode_task_queries, group_size - query % group_size)
                else:
                    query_count = min(_PREFILL_TASK_QUERIES, total_queries - query)
                if task == claimed_task:
                    if is_decoding:
                        attend_decode(operands, sequence, head, query, query_count)
                    else:
                        attend_prefill(operands, sequence, head, query, query_count)
                    claimed_task = fetch_add(next_task, 0, 1)
                task += 1
                query += query_count


@jit_allocating
def compute_attention(max_threads: int, operands: AttentionOperands, new_keys: Array, new_values: Array) -> bool:
    """Write `new_keys` (T * H, key_dim) and `new_values` (T * H, value_dim) to the cache, and compute `operands.out`.

    If they have no rows, the cache already holds the new tokens.

    Returns:
        Whether the cache is float16, and a new element is beyond its range.
    """
    buffer = np.empty(max(operands.keys.width, operands.values.width) + 1, float32)
    overflow_count = 0
    score_count = 0
    for sequence_index in range(len(operands.sequences)):
        sequence = operands.sequences[sequence_index]
        score_count += sequence[TOKEN_COUNT] * sequence[KEY_COUNT]
        for token in range(sequence[TOKEN_COUNT] if len(new_keys) else 0):
            position = sequence[KEY_COUNT] - sequence[TOKEN_COUNT] + token
            for head in range(operands.head_count):
                row = (sequence[FIRST_TOKEN] + token) * operands.head_count + head
                cache_row = get_cache_row(operands, sequence, head, position)
                store_row(new_keys[row], operands.keys, cache_row, operands.hadamard_cos_sin, buffer)
                store_row(new_values[row], operands.values, cache_row, operands.hadamard_cos_sin, buffer)
                if operands.keys.dtype == FLOAT16:
                    overflow_count += _count_overflows(new_keys[row]) + _count_overflows(new_values[row])
    next_task = np.empty(1, int64)
    next_task[0] = 0
    element_count = score_count * operands.head_count * operands.group_size * operands.values.width
    run_in_parallel(_attention_task, choose_thread_count(element_count, max_threads), (operands, next_task))
    return overflow_count > 0
