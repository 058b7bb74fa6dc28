"""The trellis search of `reference.search_trellis`: one program per sequence, with a path metric for each state.

A *window* is a state and the path bit before it: bit i is the path bit at distance i.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import trellis_layout
from .launching import launch_kernel

_STATE_COUNT = tl.constexpr(1 << trellis_layout.STATE_BITS)
_CODEBOOK_STRIDE = tl.constexpr(2 << trellis_layout.MAX_RATE)
_BLOCK_POSITIONS = 128


class SearchParams(NamedTuple):
    """The operands, scratch space and results for N sequences of length L, of which C positions are committed."""

    targets: Tensor  # (N, L)
    weights: Tensor  # (N, 16)
    rates: Tensor  # (N,)
    states: Tensor  # (N,)
    codebooks: Tensor  # (MAX_RATE + 1, _CODEBOOK_STRIDE)
    subsets: Tensor  # (2 * _STATE_COUNT,) int32, by window
    errors: Tensor  # (N, L, 4): the weighted squared error of each subset's nearest value
    selectors: Tensor  # (N, L, 4) uint8: that value's selector
    decisions: Tensor  # (N, L // 8, _STATE_COUNT) uint8: for 8 positions, the oldest bit of each state's best window
    windows: Tensor  # (N, L) int32: the best path
    symbols: Tensor  # (N, C)
    symbol_values: Tensor  # (N, C)
    next_states: Tensor  # (N,)


@triton.jit
def _find_nearest_values(
    search: SearchParams, sequence: tl.tensor, length: tl.tensor, BLOCK_POSITIONS: tl.constexpr
) -> None:
    rate = tl.load(search.rates + sequence).to(tl.int32)
    subset = tl.arange(0, 4)[None, :]
    for first_position in range(0, length, BLOCK_POSITIONS):
        position = first_position + tl.arange(0, BLOCK_POSITIONS)[:, None]
        targets = tl.load(search.targets + sequence * length + position, position < length, other=0.0)
        errors = tl.full((BLOCK_POSITIONS, 4), float("inf"), tl.float32)
        selectors = tl.zeros((BLOCK_POSITIONS, 4), tl.int32)
        for selector in range(0, 1 << (rate - 1)):
            distances = targets - tl.load(search.codebooks + rate * _CODEBOOK_STRIDE + 4 * selector + subset)
            is_nearer = distances * distances < errors
            errors = tl.where(is_nearer, distances * distances, errors)
            selectors = tl.where(is_nearer, selector, selectors)
        offsets = 4 * (sequence * length + position) + subset
        weights = tl.load(search.weights + 16 * sequence + position // 4 % 16)
        tl.store(search.errors + offsets, errors * weights, position < length)
        tl.store(search.selectors + offsets, selectors, position < length)


@triton.jit
def _extend_paths(search: SearchParams, sequence: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Store the decisions of all positions, and return the state in which the best path ends."""
    state = tl.arange(0, _STATE_COUNT)
    errors_after_0 = search.errors + 4 * sequence * length + tl.load(search.subsets + state)
    errors_after_1 = search.errors + 4 * sequence * length + tl.load(search.subsets + _STATE_COUNT + state)
    metrics = tl.where(state == tl.load(search.states + sequence).to(tl.int32), 0.0, float("inf"))
    for first_position in range(0, length, 8):
        decisions = tl.zeros((_STATE_COUNT,), tl.int32)
        for step in tl.static_range(8):
            offset = 4 * (first_position + step)
            metrics_after_0 = tl.gather(metrics, state // 2, 0) + tl.load(errors_after_0 + offset)
            metrics_after_1 = tl.gather(metrics, (_STATE_COUNT + state) // 2, 0) + tl.load(errors_after_1 + offset)
            oldest_bits = metrics_after_1 < metrics_after_0
            metrics = tl.where(oldest_bits, metrics_after_1, metrics_after_0)
            decisions |= oldest_bits.to(tl.int32) << step
        tl.store(search.decisions + (sequence * length + first_position) // 8 * _STATE_COUNT + state, decisions)
    return tl.argmin(metrics, 0).to(tl.int32)


@triton.jit
def _trace_back(search: SearchParams, sequence: tl.tensor, length: tl.tensor, state: tl.tensor) -> None:
    for step in range(0, length):
        index = sequence * length + (length - 1 - step)
        decisions = tl.load(search.decisions + index // 8 * _STATE_COUNT + state).to(tl.int32)
        window = (decisions >> (index % 8).to(tl.int32) & 1) * _STATE_COUNT + state
        tl.store(search.windows + index, window)
        state = window >> 1


@triton.jit(do_not_specialize=["length", "commit_count"])
def search_kernel(
    search: SearchParams, length: tl.tensor, commit_count: tl.tensor, BLOCK_POSITIONS: tl.constexpr
) -> None:
    """Each phase reads what other threads of the program have stored in the previous one."""
    sequence = tl.program_id(0).to(tl.int64)
    _find_nearest_values(search, sequence, length, BLOCK_POSITIONS)
    tl.debug_barrier()
    last_state = _extend_paths(search, sequence, length)
    tl.debug_barrier()
    _trace_back(search, sequence, length, last_state)
    tl.debug_barrier()
    codebook = search.codebooks + tl.load(search.rates + sequence) * _CODEBOOK_STRIDE
    for first_position in range(0, commit_count, BLOCK_POSITIONS):
        position = first_position + tl.arange(0, BLOCK_POSITIONS)
        mask = position < commit_count
        windows = tl.load(search.windows + sequence * length + position, mask, other=0)
        subsets = tl.load(search.subsets + windows)
        selectors = tl.load(search.selectors + 4 * (sequence * length + position) + subsets, mask, other=0).to(tl.int32)
        tl.store(search.symbols + sequence * commit_count + position, 2 * selectors + windows % 2, mask)
        values = tl.load(codebook + 4 * selectors + subsets)
        tl.store(search.symbol_values + sequence * commit_count + position, values, mask)
    tl.store(
        search.next_states + sequence, tl.load(search.windows + sequence * length + commit_count - 1) % _STATE_COUNT
    )


@functools.cache
def _make_tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return `SearchParams.codebooks` and `SearchParams.subsets`."""
    codebooks = torch.zeros(trellis_layout.MAX_RATE + 1, _CODEBOOK_STRIDE.value, dtype=torch.float32, device=device)
    for rate, values in trellis_layout.CODEBOOKS.items():
        codebooks[rate, : len(values)] = codebooks.new_tensor(values)
    subsets = [trellis_layout.compute_subset(window) for window in range(2 * _STATE_COUNT.value)]
    return codebooks, torch.tensor(subsets, dtype=torch.int32, device=device)


def search_paths(
    targets: Tensor, weights: Tensor, rates: Tensor, states: Tensor, commit_count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the symbols and values of `reference.search_trellis`, and the advanced states. `states` is unchanged."""
    sequence_count, length = targets.shape
    codebooks, subsets = _make_tables(targets.device)
    search = SearchParams(
        targets=targets.contiguous(),
        weights=weights.contiguous(),
        rates=rates.contiguous(),
        states=states.contiguous(),
        codebooks=codebooks,
        subsets=subsets,
        errors=targets.new_empty(sequence_count, length, 4),
        selectors=states.new_empty(sequence_count, length, 4),
        decisions=states.new_empty(sequence_count, length // 8, _STATE_COUNT.value),
        windows=subsets.new_empty(sequence_count, length),
        symbols=states.new_empty(sequence_count, commit_count),
        symbol_values=targets.new_empty(sequence_count, commit_count),
        next_states=states.new_empty(sequence_count),
    )
    launch_kernel(search_kernel, sequence_count, targets.device, search, length, commit_count, _BLOCK_POSITIONS)
    return search.symbols, search.symbol_values, search.next_states
