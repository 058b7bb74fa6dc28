"""Sorting token-expert pairs by substrate and expert, and summing their outputs for each token.

Before sorting, pair `token * K + k` is slot k of `token`. A slot is empty if its expert index is outside [0, E).
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launching import ceil_div, launch_kernel, round_up_to_power_of_two


class PairPermutation(NamedTuple):
    """The P = T * K pairs in sorted order. Empty slots come last, with expert E."""

    token_index: Tensor  # (P,) int32
    expert_index: Tensor  # (P,) int32
    sorted_index: Tensor  # (P,) int32: the index of each unsorted pair after sorting
    row_offsets: Tensor  # (S + 1,) int64


class Combination(NamedTuple):
    """The operands of each token's weighted sum over its pairs, which adds them in slot order. All are contiguous."""

    expert_index: Tensor  # (T, K)
    routing_weights: Tensor  # (T, K)
    output: Tensor  # (T, D)
    top_k: tl.constexpr
    width: tl.constexpr
    expert_count: tl.constexpr


def make_combination(expert_index: Tensor, routing_weights: Tensor, output: Tensor, expert_count: int) -> Combination:
    sizes = (expert_index.shape[1], output.shape[1], expert_count)
    return Combination(expert_index, routing_weights, output, *map(tl.constexpr, sizes))


@triton.constexpr_function
def _count_block_pairs(top_k: int) -> int:
    return min(1 << (top_k - 1).bit_length(), 8)


@triton.jit
def _load_experts(expert_index: tl.tensor, pair: tl.tensor, end: tl.tensor, EXPERT_COUNT: tl.constexpr) -> tl.tensor:
    """Return each pair's expert, or `EXPERT_COUNT` for an empty slot and for `pair >= end`."""
    expert = tl.load(expert_index + pair, pair < end, other=-1)
    return tl.where((expert >= 0) & (expert < EXPERT_COUNT), expert, EXPERT_COUNT).to(tl.int32)


@triton.jit
def _load_substrates(
    substrate_of: tl.tensor, expert: tl.tensor, EXPERT_COUNT: tl.constexpr, SUBSTRATE_COUNT: tl.constexpr
) -> tl.tensor:
    """Return each expert's substrate, or `SUBSTRATE_COUNT` if either index is out of range."""
    substrate = tl.load(substrate_of + expert, expert < EXPERT_COUNT, other=-1)
    return tl.where((substrate >= 0) & (substrate < SUBSTRATE_COUNT), substrate, SUBSTRATE_COUNT).to(tl.int32)


@triton.jit(do_not_specialize=["pair_count"])
def sort_kernel(
    expert_index: tl.tensor,
    substrate_of: tl.tensor,
    permutation: PairPermutation,
    pair_count: tl.tensor,
    TOP_K: tl.constexpr,
    EXPERT_COUNT: tl.constexpr,
    SUBSTRATE_COUNT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """A counting sort. Program i writes the pairs of expert i and the row offset of substrate i, independently."""
    program = tl.program_id(0)
    program_substrate = _load_substrates(substrate_of, program, EXPERT_COUNT, SUBSTRATE_COUNT)
    counts_before_expert = tl.zeros((BLOCK_SIZE,), tl.int32)
    counts_before_substrate = tl.zeros((BLOCK_SIZE,), tl.int32)
    for first_pair in range(0, pair_count, BLOCK_SIZE):
        expert = _load_experts(expert_index, first_pair + tl.arange(0, BLOCK_SIZE), pair_count, EXPERT_COUNT)
        substrate = _load_substrates(substrate_of, expert, EXPERT_COUNT, SUBSTRATE_COUNT)
        is_before = (substrate < program_substrate) | ((substrate == program_substrate) & (expert < program))
        counts_before_expert += is_before.to(tl.int32)
        counts_before_substrate += (substrate < program).to(tl.int32)
    tl.store(permutation.row_offsets + program, tl.sum(counts_before_substrate), program <= SUBSTRATE_COUNT)
    next_index = tl.sum(counts_before_expert)
    for first_pair in range(0, pair_count, BLOCK_SIZE):
        pair = first_pair + tl.arange(0, BLOCK_SIZE)
        mask = (_load_experts(expert_index, pair, pair_count, EXPERT_COUNT) == program) & (pair < pair_count)
        sorted_index = next_index + tl.cumsum(mask.to(tl.int32), 0) - 1
        tl.store(permutation.token_index + sorted_index, pair // TOP_K, mask)
        tl.store(permutation.expert_index + sorted_index, program, mask)
        tl.store(permutation.sorted_index + pair, sorted_index, mask)
        next_index += tl.sum(mask.to(tl.int32))


@triton.jit
def combine_columns(
    combination: Combination, pair_outputs: tl.tensor, sorted_index: tl.tensor, token: tl.tensor, column: tl.tensor
) -> None:
    """Store the weighted sum of the scalar `token` at `column` (n,)."""
    TOP_K: tl.constexpr = combination.top_k
    WIDTH: tl.constexpr = combination.width
    BLOCK_PAIRS: tl.constexpr = _count_block_pairs(TOP_K)
    accumulator = tl.zeros(column.shape, tl.float32)
    end = (token + 1) * TOP_K
    for first_slot in range(0, TOP_K, BLOCK_PAIRS):
        pair = token * TOP_K + first_slot + tl.arange(0, BLOCK_PAIRS)
        expert = _load_experts(combination.expert_index, pair, end, combination.expert_count)
        has_expert = expert < combination.expert_count
        weight = tl.load(combination.routing_weights + pair, pair < end, other=0.0).to(tl.float32)
        weight = tl.where(has_expert, weight, 0.0)
        row = pair if sorted_index is None else tl.load(sorted_index + pair, pair < end, other=0)
        offsets = row.to(tl.int64)[:, None] * WIDTH + column[None, :]
        mask = has_expert[:, None] & (column < WIDTH)[None, :]
        # The L1 cache is bypassed, because other programs of the same launch may have written the rows.
        values = tl.load(pair_outputs + offsets, mask, other=0.0, cache_modifier=".cg")
        accumulator += tl.sum(values.to(tl.float32) * weight[:, None], 0)
    tl.store(combination.output + token.to(tl.int64) * WIDTH + column, accumulator, column < WIDTH)


@triton.jit
def combine_kernel(
    combination: Combination, pair_outputs: tl.tensor, sorted_index: tl.tensor, BLOCK_COLUMNS: tl.constexpr
) -> None:
    COLUMN_BLOCK_COUNT: tl.constexpr = (combination.width + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    column = tl.program_id(0) % COLUMN_BLOCK_COUNT * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    combine_columns(combination, pair_outputs, sorted_index, tl.program_id(0) // COLUMN_BLOCK_COUNT, column)


def sort_pairs(expert_index: Tensor, substrate_of: Tensor, substrate_count: int) -> PairPermutation:
    """Sort the pairs of the contiguous `expert_index` (T, K) stably by substrate, and then by expert."""
    pair_count = expert_index.numel()
    expert_count = len(substrate_of)
    permutation = PairPermutation(
        token_index=expert_index.new_empty(pair_count, dtype=torch.int32),
        expert_index=expert_index.new_empty(pair_count, dtype=torch.int32),
        sorted_index=expert_index.new_empty(pair_count, dtype=torch.int32),
        row_offsets=expert_index.new_empty(substrate_count + 1, dtype=torch.int64),
    )
    is_small = pair_count <= 128
    launch_kernel(
        sort_kernel,
        max(expert_count, substrate_count) + 1,
        expert_index.device,
        expert_index,
        substrate_of.contiguous(),
        permutation,
        pair_count,
        expert_index.shape[1],
        expert_count,
        substrate_count,
        128 if is_small else 2048,
        warp_count=1 if is_small else 8,
    )
    return permutation


def combine_pair_outputs(combination: Combination, pair_outputs: Tensor, sorted_index: Tensor | None) -> None:
    """Write each token's weighted sum of `pair_outputs` to `combination.output`.

    Args:
        pair_outputs: Shape (P, D). The rows of empty slots are not read.
        sorted_index: Shape (P,): each pair's row of `pair_outputs`. None if the pairs were not sorted.
    """
    token_count, width = combination.output.shape
    block_columns = min(round_up_to_power_of_two(width), 512)
    launch_kernel(
        combine_kernel,
        token_count * ceil_div(width, block_columns),
        pair_outputs.device,
        combination,
        pair_outputs,
        sorted_index,
        block_columns,
        warp_count=2,
    )
