"""The fused experts block.

Token-expert pairs are sorted by substrate and expert, then processed in chunks whose buffers fit in cache. Each step of
a chunk runs on all threads, whether it has one token or many. A token's experts are always summed in sorted order, so
its result depends on neither the batch nor the number of threads.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32

from ..operands import (
    ANGLE_CODES_OFFSET,
    ANGLES_OFFSET,
    BIAS_OFFSET,
    DOWN_OFFSET,
    GAIN_OFFSET,
    GATE_OFFSET,
    PHI_OFFSET,
    SUBSTRATE_OF_OFFSET,
    THETA_HIDDEN_OFFSET,
    THETA_IN_OFFSET,
    UP_OFFSET,
)
from .addresses import ADDRESS, DIM0, DIM1, DIM2, view_address
from .butterfly import NOT_CACHED, RotationArrays, rotate_row
from .elementwise import add_scaled_row, apply_activation, copy_row, fill_row, scale_row
from .jit import Array, jit_allocating, jit_entry_point, jit_inline, jit_kernel
from .low_rank import (
    DOWN_UPDATE_OFFSET,
    GATE_UPDATE_OFFSET,
    UP_UPDATE_OFFSET,
    UpdateArrays,
    add_left_product,
    apply_right_factor,
    view_update,
)
from .matmul import (
    TARGET_OFFSET,
    TARGET_OUTPUT_ADDRESS,
    TARGET_WIDTH,
    allocate_quantized_rows,
    multiply_quantized_rows,
    store_quantized_row,
)
from .substrates import SubstrateArrays, view_substrates
from .threads import choose_row_thread_count, partition_range, run_in_parallel
from .tile_rows import QuantizedRows

_CHUNK_PAIRS_PER_THREAD = 128
#: A thread alternates among the rotations of up, gate and theta_hidden, so it has a `cos_sin_cache` for each.
_CACHES_PER_THREAD = 3


class _ProjectionArrays(NamedTuple):
    """An `operands.Projection` inside a kernel. An absent tensor is an empty array."""

    substrates: SubstrateArrays
    phi: RotationArrays
    gain: Array  # (E, rows) float32
    bias: Array  # (E, rows) float32
    update: UpdateArrays


@jit_inline
def _view_rotation(address_table: Array) -> RotationArrays:
    angles = address_table[ANGLES_OFFSET]
    codes = address_table[ANGLE_CODES_OFFSET]
    return RotationArrays(
        view_address(angles[ADDRESS], float32, (angles[DIM0], angles[DIM1], angles[DIM2])),
        view_address(codes[ADDRESS], np.uint8, (codes[DIM0], angles[DIM1], angles[DIM2])),
    )


@jit_kernel
def _view_projection(address_table: Array, column_count: int, update: UpdateArrays) -> _ProjectionArrays:
    gain = address_table[GAIN_OFFSET]
    bias = address_table[BIAS_OFFSET]
    return _ProjectionArrays(
        view_substrates(address_table, column_count),
        _view_rotation(address_table[PHI_OFFSET:]),
        view_address(gain[ADDRESS], float32, (gain[DIM0], gain[DIM1])),
        view_address(bias[ADDRESS], float32, (bias[DIM0], bias[DIM1])),
        update,
    )


@jit_inline
def _count_angles(rotation: RotationArrays) -> int:
    """Return the number of angles in one butterfly."""
    return rotation.angles.shape[1] * rotation.angles.shape[2]


@jit_allocating
def _sort_pairs(slot_experts: Array, substrate_of: Array, substrate_count: int) -> tuple[Array, Array, Array]:
    """Sort the non-empty slots by substrate, then by expert, with a counting sort.

    Args:
        slot_experts: Shape (T * K,). The flattened `expert_index`.
        substrate_of: Shape (E,).
        substrate_count: S.

    Returns:
        The slot index, the expert index and the substrate index of each pair, of shape (P,) each.

    Raises:
        ValueError: If `substrate_of` has a value outside [0, S).
    """
    expert_count = len(substrate_of)
    # These hold counts at first, and then offsets in the sorted order.
    counters = np.empty(expert_count + substrate_count, np.int64)
    fill_row(counters, 0)
    expert_counters = counters[:expert_count]
    substrate_counters = counters[expert_count:]
    for expert in slot_experts:
        if 0 <= expert < expert_count:
            expert_counters[expert] += 1
    for expert, substrate in enumerate(substrate_of):
        if not 0 <= substrate < substrate_count:
            raise ValueError("substrate_of has the index of a substrate that does not exist")
        substrate_counters[substrate] += expert_counters[expert]
    pair_count = 0
    for substrate in range(substrate_count):
        substrate_pair_count = substrate_counters[substrate]
        substrate_counters[substrate] = pair_count
        pair_count += substrate_pair_count
    for expert, substrate in enumerate(substrate_of):
        expert_offset = substrate_counters[substrate]
        substrate_counters[substrate] = expert_offset + expert_counters[expert]
        expert_counters[expert] = expert_offset
    pairs = np.empty((3, pair_count), np.int64)
    pair_slots = pairs[0]
    pair_experts = pairs[1]
    pair_substrates = pairs[2]
    for slot, expert in enumerate(slot_experts):
        if 0 <= expert < expert_count:
            pair = expert_counters[expert]
            pair_slots[pair] = slot
            pair_experts[pair] = expert
            pair_substrates[pair] = substrate_of[expert]
            expert_counters[expert] += 1
    return pair_slots, pair_experts, pair_substrates


@jit_kernel
def _apply_epilogue(
    y: Array, projection: _ProjectionArrays, expert: int, cos_sin_cache: Array, cached_index: int
) -> int:
    """Apply phi, gain and bias in place to the matmul's output `y` (rows,), and return the new `cached_index`."""
    _, phi, gain, bias, _ = projection
    cached_index = rotate_row(y, phi, expert, cos_sin_cache, cached_index, False, None)
    if len(gain):
        scale_row(y, gain[expert])
    if len(bias):
        add_scaled_row(bias[expert], float32(1), y)
    return cached_index


@jit_kernel
def _prepare_inputs_task(
    thread_index: int,
    thread_count: int,
    x: Array,
    pair_tokens: Array,
    pair_experts: Array,
    theta: RotationArrays,
    row_buffers: Array,
    cos_sin_caches: Array,
    inputs: QuantizedRows,
) -> None:
    """Write the quantized `B(theta_i)^T` of each pair's token to `inputs`."""
    row_buffer = row_buffers[thread_index]
    cos_sin_cache = cos_sin_caches[thread_index, 0]
    cached_index = NOT_CACHED
    for pair in partition_range(len(pair_tokens), thread_index, thread_count):
        copy_row(x[pair_tokens[pair]], row_buffer)
        cached_index = rotate_row(row_buffer, theta, pair_experts[pair], cos_sin_cache, cached_index, True, None)
        store_quantized_row(row_buffer, inputs, pair)


@jit_kernel
def _gather_inputs_task(
    thread_index: int, thread_count: int, token_inputs: QuantizedRows, pair_tokens: Array, inputs: QuantizedRows
) -> None:
    """Copy each pair's row of `token_inputs` to `inputs`."""
    for pair in partition_range(len(pair_tokens), thread_index, thread_count):
        copy_row(token_inputs.codes[pair_tokens[pair]], inputs.codes[pair])
        copy_row(token_inputs.group_sums[pair_tokens[pair]], inputs.group_sums[pair])
        copy_row(token_inputs.peak_sums[pair_tokens[pair]], inputs.peak_sums[pair])
        inputs.scales[pair] = token_inputs.scales[pair_tokens[pair]]


@jit_kernel
def _compute_hidden_task(
    thread_index: int,
    thread_count: int,
    x: Array,
    gate_outputs: Array,
    up_outputs: Array,
    pair_tokens: Array,
    pair_experts: Array,
    gate: _ProjectionArrays,
    up: _ProjectionArrays,
    down_update: UpdateArrays,
    activation: Array,
    theta: RotationArrays,
    cos_sin_caches: Array,
    hidden: QuantizedRows,
    pair_coefficients: Array,
) -> None:
    """Apply the epilogues and updates of gate and up, the activation and `B(theta_i)^T`, and quantize into `hidden`.

    `pair_coefficients` (P, largest rank) receives the product of the hidden states and the right factor of down.
    """
    up_cached = gate_cached = theta_cached = NOT_CACHED
    for pair in partition_range(len(pair_experts), thread_index, thread_count):
        expert = pair_experts[pair]
        token_input = x[pair_tokens[pair] : pair_tokens[pair] + 1]
        coefficients = pair_coefficients[pair : pair + 1]
        row = up_outputs[pair]
        up_cached = _apply_epilogue(row, up, expert, cos_sin_caches[thread_index, 0], up_cached)
        apply_right_factor(token_input, up.update, expert, coefficients)
        add_left_product(coefficients, up.update, expert, row)
        if len(gate_outputs):
            gate_row = gate_outputs[pair]
            gate_cached = _apply_epilogue(gate_row, gate, expert, cos_sin_caches[thread_index, 1], gate_cached)
            apply_right_factor(token_input, gate.update, expert, coefficients)
            add_left_product(coefficients, gate.update, expert, gate_row)
            apply_activation(activation, gate_row, row)
            row = gate_row
        else:
            apply_activation(activation, row, row[:0])
        hidden_states = gate_outputs if len(gate_outputs) else up_outputs
        apply_right_factor(hidden_states[pair : pair + 1], down_update, expert, coefficients)
        theta_cached = rotate_row(row, theta, expert, cos_sin_caches[thread_index, 2], theta_cached, True, None)
        store_quantized_row(row, hidden, pair)


@jit_kernel
def _zero_outputs_task(thread_index: int, thread_count: int, out: Array) -> None:
    for token in partition_range(len(out), thread_index, thread_count):
        fill_row(out[token], float32(0))


@jit_kernel
def _combine_outputs_task(
    thread_index: int,
    thread_count: int,
    pair_outputs: Array,
    pair_tokens: Array,
    pair_experts: Array,
    pair_weights: Array,
    pair_coefficients: Array,
    projection: _ProjectionArrays,
    needs_epilogue: bool,
    cos_sin_caches: Array,
    out: Array,
) -> None:
    """Add each pair's weighted output to its token's row of `out`. Each token belongs to one thread."""
    cached_index = NOT_CACHED
    for pair in range(len(pair_tokens)):
        if pair_tokens[pair] % thread_count == thread_index:
            if needs_epilogue:
                cached_index = _apply_epilogue(
                    pair_outputs[pair], projection, pair_experts[pair], cos_sin_caches[thread_index, 0], cached_index
                )
                coefficients = pair_coefficients[pair : pair + 1]
                add_left_product(coefficients, projection.update, pair_experts[pair], pair_outputs[pair])
            add_scaled_row(pair_outputs[pair], pair_weights[pair], out[pair_tokens[pair]])


@jit_kernel
def _rotate_outputs_task(
    thread_index: int, thread_count: int, phi: RotationArrays, cos_sin_caches: Array, out: Array
) -> None:
    """Apply the shared rotation `phi` to each row of `out`."""
    cached_index = NOT_CACHED
    for token in partition_range(len(out), thread_index, thread_count):
        cached_index = rotate_row(out[token], phi, 0, cos_sin_caches[thread_index, 0], cached_index, False, None)


@jit_allocating
def compute_experts(
    max_threads: int,
    address_table: Array,
    activation: Array,
    width: int,
    token_count: int,
    top_k: int,
    x_address: int,
    expert_index_address: int,
    routing_weights_address: int,
    out_address: int,
) -> None:
    """Compute `reference.experts`.

    Args:
        max_threads: The number of threads that may be used.
        address_table: Of the tensors that `operands.flatten_experts` returns. If the block has a down
            projection, those of `operands.flatten_updates` may follow.
        activation: The result of `encode_activation`.
        width: D.
        token_count: T.
        top_k: K.
        x_address: Of float32 (T, D).
        expert_index_address: Of int64 (T, K).
        routing_weights_address: Of float32 (T, K).
        out_address: Of float32 (T, rows of the output projection).

    Raises:
        ValueError: If `substrate_of` or the table of a projection's substrates is invalid.
    """
    substrate_of_entry = address_table[SUBSTRATE_OF_OFFSET]
    substrate_of = view_address(substrate_of_entry[ADDRESS], np.int64, (substrate_of_entry[DIM0],))
    theta_in = _view_rotation(address_table[THETA_IN_OFFSET:])
    theta_hidden = _view_rotation(address_table[THETA_HIDDEN_OFFSET:])
    up = _view_projection(address_table[UP_OFFSET:], width, view_update(address_table, UP_UPDATE_OFFSET))
    gate = _view_projection(address_table[GATE_OFFSET:], width, view_update(address_table, GATE_UPDATE_OFFSET))
    substrate_count, expert_width, group_count = up.substrates.scales.shape
    down = _view_projection(address_table[DOWN_OFFSET:], expert_width, view_update(address_table, DOWN_UPDATE_OFFSET))
    has_gate = len(gate.substrates.table) > 0
    has_down = len(down.substrates.table) > 0
    output_projection = down if has_down else up
    output_width = output_projection.substrates.scales.shape[1]
    x = view_address(x_address, float32, (token_count, width))
    out = view_address(out_address, float32, (token_count, output_width))
    slot_experts = view_address(expert_index_address, np.int64, (token_count * top_k,))
    slot_weights = view_address(routing_weights_address, float32, (token_count * top_k,))

    pair_slots, pair_experts, pair_substrates = _sort_pairs(slot_experts, substrate_of, substrate_count)
    pair_count = len(pair_slots)
    pair_weights = np.empty(pair_count, float32)
    pair_tokens = pair_slots  # converted in place
    for pair, slot in enumerate(pair_slots):
        pair_weights[pair] = slot_weights[slot]
        pair_tokens[pair] = slot // top_k

    chunk_size = min(pair_count, _CHUNK_PAIRS_PER_THREAD * max_threads)
    inputs = allocate_quantized_rows(chunk_size, width, group_count)
    hidden = allocate_quantized_rows(chunk_size, expert_width, down.substrates.scales.shape[2])
    gate_outputs = np.empty((chunk_size if has_gate else 0, expert_width), float32)
    up_outputs = np.empty((chunk_size, expert_width), float32)
    pair_outputs = np.empty((chunk_size, output_width), float32) if has_down else up_outputs
    max_rank = max(gate.update.right.shape[1], up.update.right.shape[1], down.update.right.shape[1])
    coefficients = np.empty((chunk_size, max_rank), float32)
    max_angle_count = max(
        _count_angles(theta_in),
        _count_angles(theta_hidden),
        _count_angles(gate.phi),
        _count_angles(up.phi),
        _count_angles(down.phi),
    )
    cos_sin_caches = np.empty((max_threads, _CACHES_PER_THREAD, 2, max_angle_count), float32)
    row_buffers = np.empty((max_threads, width), float32)
    targets = np.empty((3, TARGET_WIDTH), np.int64)
    outputs_by_offset = ((DOWN_OFFSET, pair_outputs), (UP_OFFSET, up_outputs), (GATE_OFFSET, gate_outputs))
    for target_index, (offset, outputs) in enumerate(outputs_by_offset):
        targets[target_index, TARGET_OFFSET] = offset
        targets[target_index, TARGET_OUTPUT_ADDRESS] = outputs.ctypes.data
    down_targets = targets[:1]
    up_and_gate_targets = targets[1 : 3 if has_gate else 2]

    # A rotation that the experts share is applied once per token: before them, or to their weighted sum.
    shares_input_rotation = len(theta_in.angles) <= 1
    has_expert_terms = len(output_projection.gain) + len(output_projection.bias) + len(down.update.left) > 0
    shares_output_rotation = len(output_projection.phi.angles) == 1 and not has_expert_terms
    token_inputs = allocate_quantized_rows(token_count if shares_input_rotation else 0, width, group_count)
    if shares_input_rotation:
        all_tokens = np.arange(token_count)
        run_in_parallel(
            _prepare_inputs_task,
            choose_row_thread_count(token_count, width, max_threads),
            # A shared rotation ignores the expert indices, so `all_tokens` is passed for them too.
            (x, all_tokens, all_tokens, theta_in, row_buffers, cos_sin_caches, token_inputs),
        )
    output_thread_count = choose_row_thread_count(token_count, output_width, max_threads)
    run_in_parallel(_zero_outputs_task, output_thread_count, (out,))

    for start in range(0, pair_count, max(chunk_size, 1)):
        stop = start + chunk_size
        tokens = pair_tokens[start:stop]
        experts = pair_experts[start:stop]
        weights = pair_weights[start:stop]
        substrates = pair_substrates[start:stop]
        thread_count = choose_row_thread_count(len(substrates), max(width, expert_width), max_threads)
        if shares_input_rotation:
            run_in_parallel(_gather_inputs_task, thread_count if token_count > 1 else 1, (token_inputs, tokens, inputs))
        else:
            run_in_parallel(
                _prepare_inputs_task, thread_count, (x, tokens, experts, theta_in, row_buffers, cos_sin_caches, inputs)
            )
        multiply_quantized_rows(max_threads, inputs, width, address_table, up_and_gate_targets, substrates)
        if has_down:
            run_in_parallel(
                _compute_hidden_task,
                thread_count,
                (
                    x,
                    gate_outputs,
                    up_outputs,
                    tokens,
                    experts,
                    gate,
                    up,
                    down.update,
                    activation,
                    theta_hidden,
                    cos_sin_caches,
                    hidden,
                    coefficients,
                ),
            )
            multiply_quantized_rows(max_threads, hidden, expert_width, address_table, down_targets, substrates)
        needs_epilogue = not shares_output_rotation
        run_in_parallel(
            _combine_outputs_task,
            min(thread_count, token_count),
            (
                pair_outputs,
                tokens,
                experts,
                weights,
                coefficients,
                output_projection,
                needs_epilogue,
                cos_sin_caches,
                out,
            ),
        )
    if shares_output_rotation:
        run_in_parallel(_rotate_outputs_task, output_thread_count, (output_projection.phi, cos_sin_caches, out))


#: A program links `compute_experts` into its own machine code, so replay does not compile this entry point.
experts_kernel = jit_entry_point(compute_experts.py_func)
