"""Viterbi's algorithm for the trellis code, on eight sequences at a time across the vector lanes.

A path metric is an int32 whose low byte is the state that the path had at the last multiple of eight positions. One
minimum therefore selects both the metric and the survivor, and the traceback takes eight positions per step.
"""

from typing import NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from ..layout import TILE_SIZE
from ..trellis_layout import CODEBOOKS, MAX_RATE, STATE_BITS, compute_subset
from ._compat import BaseContext, Signature, TypingContext, cgutils
from .jit import Arguments, Array, Intrinsic, jit_entry_point, jit_inline, jit_kernel
from .threads import launch_kernel, partition_range, run_in_parallel
from .vectors import I32, I64, emit_load, emit_store

_SEQUENCE_COUNT = 8
_STATE_COUNT = 1 << STATE_BITS
_METRICS = ir.VectorType(I32, _SEQUENCE_COUNT)
_HALF_STATE_COUNT = _STATE_COUNT // 2
_SUBSETS = np.array([compute_subset(window) for window in range(2 * _STATE_COUNT)], np.uint8)
#: A branch costs at most this, so that 23 bits hold the metrics of reachable states and of unreachable ones.
_MAX_BRANCH_COST = 2**17
_UNREACHABLE = 2**22
#: The cost of an error as large as the codebook's mean spacing.
_SPACING_COST = 1024
_COST_UNITS = np.array(
    [0.0] + [_SPACING_COST * (len(values) / (values[-1] - values[0])) ** 2 for values in CODEBOOKS.values()], np.float32
)
#: Midpoints between integers are multiples of 1/2, so `floor(2 * target)` determines the nearest value of a subset.
_HALF_STEP_RANGE = 2 * 64


def _build_nearest_tables() -> tuple[Array, Array]:
    """Return the nearest selector and its value, each by rate, `floor(2 * target) + _HALF_STEP_RANGE` and subset."""
    targets = (np.arange(-_HALF_STEP_RANGE, _HALF_STEP_RANGE) + 0.5) / 2
    selectors = np.zeros((MAX_RATE + 1, len(targets), 4), np.uint8)
    values = np.zeros(selectors.shape, np.float32)
    for rate, codebook in CODEBOOKS.items():
        by_subset = np.reshape(codebook, (-1, 4))
        selectors[rate] = np.abs(targets[:, None, None] - by_subset).argmin(axis=1)
        values[rate] = by_subset[selectors[rate], np.arange(4)]
    return selectors, values


_NEAREST_SELECTORS, _NEAREST_VALUES = _build_nearest_tables()


class _Scratch(NamedTuple):
    """Work arrays, whose first axis is the thread."""

    metrics: Array  # (threads, 3, states, lanes): two alternating buffers, and a row for the least metrics
    branch_costs: Array  # (threads, length, 4, lanes)
    survivors: Array  # (threads, length / 8, states, lanes)


def _emit_row_pointer(builder: ir.IRBuilder, data: ir.Value, row: ir.Value) -> ir.Value:
    return builder.gep(data, [builder.mul(row, I64(_SEQUENCE_COUNT))])


def _emit_data_pointers(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments
) -> list[ir.Value]:
    pairs = zip(signature.args, arguments, strict=True)
    return [context.make_array(array_type)(context, builder, array).data for array_type, array in pairs]


def _emit_butterfly(
    builder: ir.IRBuilder, metrics: dict[int, ir.Value], low_state: int, costs: list[ir.Value]
) -> dict[int, ir.Value]:
    """Return the metrics of states 2 s and 2 s + 1, to which both s = `low_state` and s + 128 lead."""
    new_metrics = {}
    for state in (2 * low_state, 2 * low_state + 1):
        from_low = builder.add(metrics[low_state], costs[_SUBSETS[state]])
        from_high = builder.add(metrics[low_state + _HALF_STATE_COUNT], costs[_SUBSETS[state + _STATE_COUNT]])
        new_metrics[state] = builder.select(builder.icmp_signed("<", from_low, from_high), from_low, from_high)
    return new_metrics


@intrinsic
def _add_compare_select(
    typing_context: TypingContext, new_metrics: types.Array, old_metrics: types.Array, branch_costs: types.Array
) -> Intrinsic:
    """Advance metrics (states, lanes) by two positions, at `branch_costs` (2, 4, lanes) by position and subset.

    The code is unrolled, so that the costs and the metrics between the two positions stay in registers.
    """

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> None:
        new_data, old_data, cost_data = _emit_data_pointers(context, builder, signature, arguments)

        def load_row(data: ir.Value, row: int) -> ir.Value:
            return emit_load(builder, _emit_row_pointer(builder, data, I64(row)), _METRICS)

        costs = [load_row(cost_data, row) for row in range(2 * 4)]
        stride = _STATE_COUNT // 4
        for first_state in range(stride):
            metrics = {state: load_row(old_data, state) for state in range(first_state, _STATE_COUNT, stride)}
            intermediate = _emit_butterfly(builder, metrics, first_state, costs[:4])
            intermediate |= _emit_butterfly(builder, metrics, first_state + stride, costs[:4])
            for low_state in (2 * first_state, 2 * first_state + 1):
                for state, metric in _emit_butterfly(builder, intermediate, low_state, costs[4:]).items():
                    emit_store(builder, _emit_row_pointer(builder, new_data, I64(state)), metric)

    return types.void(new_metrics, old_metrics, branch_costs), codegen


@intrinsic
def _save_survivors(
    typing_context: TypingContext, metrics: types.Array, survivors: types.Array, least_metrics: types.Array
) -> Intrinsic:
    """Copy `metrics` (states, lanes) to `survivors`, and their minimum to `least_metrics` (lanes,).

    Then subtract that minimum, and restart each metric's low byte at its own state.
    """

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> None:
        metric_data, survivor_data, least_data = _emit_data_pointers(context, builder, signature, arguments)
        least = cgutils.alloca_once_value(builder, _METRICS(2**31 - 1))
        with cgutils.for_range(builder, I64(_STATE_COUNT)) as loop:
            row = emit_load(builder, _emit_row_pointer(builder, metric_data, loop.index), _METRICS)
            emit_store(builder, _emit_row_pointer(builder, survivor_data, loop.index), row)
            previous = builder.load(least)
            builder.store(builder.select(builder.icmp_signed("<", row, previous), row, previous), least)
        emit_store(builder, least_data, builder.load(least))
        offset = cgutils.alloca_once_value(
            builder, builder.neg(builder.and_(builder.load(least), _METRICS(-_STATE_COUNT)))
        )
        with cgutils.for_range(builder, I64(_STATE_COUNT)) as loop:
            pointer = _emit_row_pointer(builder, metric_data, loop.index)
            costs = builder.and_(emit_load(builder, pointer, _METRICS), _METRICS(-_STATE_COUNT))
            emit_store(builder, pointer, builder.add(costs, builder.load(offset)))
            builder.store(builder.add(builder.load(offset), _METRICS(1)), offset)

    return types.void(metrics, survivors, least_metrics), codegen


@jit_inline
def _find_half_step(target: np.float32) -> int:
    """Return the index of `target` in the nearest-value tables. NaN gives 0."""
    shifted = np.float32(2) * target + np.float32(_HALF_STEP_RANGE)
    return int(min(shifted, np.float32(2 * _HALF_STEP_RANGE - 1))) if shifted > 0 else 0


@jit_inline
def _compute_branch_costs(targets: Array, weights: Array, rate: int, lane: int, branch_costs: Array) -> None:
    """Fill `branch_costs[:, :, lane]`, (length, 4, lanes), relative to each position's nearest subset."""
    for position in range(len(targets)):
        target = targets[position]
        values = _NEAREST_VALUES[rate, _find_half_step(target)]
        unit = _COST_UNITS[rate] * weights[position // 4 % TILE_SIZE]
        errors = (
            (target - values[0]) ** 2,
            (target - values[1]) ** 2,
            (target - values[2]) ** 2,
            (target - values[3]) ** 2,
        )
        least = min(errors)
        for subset in range(4):
            cost = (errors[subset] - least) * unit
            clamped = np.int32(cost) if cost < _MAX_BRANCH_COST else _MAX_BRANCH_COST
            branch_costs[position, subset, lane] = clamped << STATE_BITS


@jit_inline
def _trace_back(
    survivors: Array, least_metric: int, lane: int, targets: Array, rate: int, symbols: Array, values: Array
) -> int:
    """Fill one sequence's `symbols` and `values`, and return its state after them."""
    state = 0
    while survivors[-1, state, lane] != least_metric:
        state += 1
    committed_state = 0
    for span in range(len(survivors) - 1, -1, -1):
        previous_state = survivors[span, state, lane] & _STATE_COUNT - 1
        stop = (span + 1) * STATE_BITS
        if stop == len(symbols):
            committed_state = state
        if stop <= len(symbols):
            path = previous_state << STATE_BITS | state
            for distance in range(STATE_BITS):
                position = stop - 1 - distance
                window = path >> distance & 2 * _STATE_COUNT - 1
                half_step = _find_half_step(targets[position])
                symbols[position] = 2 * _NEAREST_SELECTORS[rate, half_step, _SUBSETS[window]] + (window & 1)
                values[position] = _NEAREST_VALUES[rate, half_step, _SUBSETS[window]]
        state = previous_state
    return committed_state


@jit_kernel
def _search_task(
    thread_index: int,
    thread_count: int,
    targets: Array,
    weights: Array,
    rates: Array,
    states: Array,
    symbols: Array,
    values: Array,
    scratch: _Scratch,
) -> None:
    metrics = scratch.metrics[thread_index, 0]
    other_metrics = scratch.metrics[thread_index, 1]
    least_metrics = scratch.metrics[thread_index, 2, 0]
    branch_costs = scratch.branch_costs[thread_index]
    survivors = scratch.survivors[thread_index]
    for batch in partition_range((len(targets) + _SEQUENCE_COUNT - 1) // _SEQUENCE_COUNT, thread_index, thread_count):
        first = batch * _SEQUENCE_COUNT
        for state in range(_STATE_COUNT):
            for lane in range(_SEQUENCE_COUNT):
                metrics[state, lane] = _UNREACHABLE << STATE_BITS
        for lane in range(_SEQUENCE_COUNT):
            sequence = min(first + lane, len(targets) - 1)
            metrics[states[sequence], lane] = states[sequence]
            _compute_branch_costs(targets[sequence], weights[sequence], rates[sequence], lane, branch_costs)
        for span in range(len(survivors)):
            for position in range(span * STATE_BITS, (span + 1) * STATE_BITS, 2):
                _add_compare_select(other_metrics, metrics, branch_costs[position : position + 2])
                metrics, other_metrics = other_metrics, metrics
            _save_survivors(metrics, survivors[span], least_metrics)
        for lane in range(min(_SEQUENCE_COUNT, len(targets) - first)):
            sequence = first + lane
            states[sequence] = _trace_back(
                survivors,
                least_metrics[lane],
                lane,
                targets[sequence],
                rates[sequence],
                symbols[sequence],
                values[sequence],
            )


@jit_entry_point
def _search_kernel(
    max_threads: int, targets: Array, weights: Array, rates: Array, states: Array, symbols: Array, values: Array
) -> None:
    length = targets.shape[1]
    scratch = _Scratch(
        np.empty((max_threads, 3, _STATE_COUNT, _SEQUENCE_COUNT), np.int32),
        np.empty((max_threads, length, 4, _SEQUENCE_COUNT), np.int32),
        np.empty((max_threads, length // STATE_BITS, _STATE_COUNT, _SEQUENCE_COUNT), np.int32),
    )
    thread_count = max_threads if len(targets) > _SEQUENCE_COUNT else 1
    run_in_parallel(_search_task, thread_count, (targets, weights, rates, states, symbols, values, scratch))


def search_trellis(
    targets: Tensor, weights: Tensor, rates: Tensor, states: Tensor, commit_count: int
) -> tuple[Tensor, Tensor]:
    """`reference.trellis.search_trellis`, with path metrics rounded to integers."""
    symbols = torch.empty(len(targets), commit_count, dtype=torch.uint8, device="cpu")
    values = torch.empty(len(targets), commit_count, dtype=torch.float32, device="cpu")
    arrays = [tensor.detach().contiguous().numpy() for tensor in (targets, weights, rates)]
    launch_kernel(_search_kernel, *arrays, states.numpy(), symbols.numpy(), values.numpy())
    return symbols, values
