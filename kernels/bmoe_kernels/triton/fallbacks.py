"""The backend's functions that `reference` does not have in the same form, in PyTorch's operations.

They run inside `torch.library` ops, where autograd is unavailable, so the gradients are written out.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from .. import reference
from ..operands import Substrates
from ..reference.butterfly import compute_stage_pairs
from ..reference.matmul import apply_scales, dequantize_unscaled_matrix, fake_quantize_rows


def _iterate_segments(row_offsets: Tensor) -> Iterator[tuple[int, slice]]:
    """Yield the index and the rows of each substrate that has any."""
    for substrate_index, (start, stop) in enumerate(pairwise(row_offsets.tolist())):
        if start < stop:
            yield substrate_index, slice(start, stop)


def rotate_backward(
    y: Tensor, grad_output: Tensor, angles: Tensor, rotation_index: Tensor | None, transpose: bool
) -> tuple[Tensor, Tensor]:
    """Return the gradients of a rotation's input and angles, by inverting it from its output `y` (P, N)."""
    if rotation_index is None or len(angles) == 1:
        rotation_index = y.new_zeros(len(y), dtype=torch.int64)
    sign = -1 if transpose else 1
    rows = torch.stack([y.float(), grad_output.float()])
    grad_angles = angles.new_zeros(angles.shape)
    stages = range(angles.shape[1])
    for stage in stages if transpose else reversed(stages):
        left_index, right_index = compute_stage_pairs(y.shape[1], stage, y.device)
        left = rows[:, :, left_index]
        right = rows[:, :, right_index]
        grad_angles[:, stage].index_add_(0, rotation_index, right[1] * left[0] - left[1] * right[0], alpha=sign)
        row_angles = sign * angles[rotation_index, stage]
        rows[:, :, left_index] = row_angles.cos() * left + row_angles.sin() * right
        rows[:, :, right_index] = row_angles.cos() * right - row_angles.sin() * left
    return rows[1].to(y.dtype, copy=True), grad_angles


def multiply_backward_input(
    grad_output: Tensor, substrates: Substrates, row_offsets: Tensor, column_count: int
) -> Tensor:
    grad_input = grad_output.new_zeros(len(grad_output), column_count)
    with torch.autocast(grad_output.device.type, enabled=False):
        for substrate_index, rows in _iterate_segments(row_offsets):
            unscaled = dequantize_unscaled_matrix(substrates, substrate_index, column_count)
            grad_input[rows] = grad_output[rows].float() @ apply_scales(unscaled, substrates.scales[substrate_index])
    return grad_input


def multiply_backward_weight(grad_output: Tensor, x: Tensor, row_offsets: Tensor) -> Tensor:
    grad_weight = x.new_zeros(len(row_offsets) - 1, grad_output.shape[1], x.shape[1], dtype=torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        for substrate_index, rows in _iterate_segments(row_offsets):
            grad_weight[substrate_index] = grad_output[rows].float().T @ fake_quantize_rows(x[rows].float())
    return grad_weight


def dequantize_unscaled(substrates: Substrates, column_count: int) -> Tensor:
    substrate_indices = range(len(substrates.table))
    return torch.stack([dequantize_unscaled_matrix(substrates, index, column_count) for index in substrate_indices])


def search_paths(
    targets: Tensor, weights: Tensor, rates: Tensor, states: Tensor, commit_count: int
) -> tuple[Tensor, Tensor, Tensor]:
    next_states = states.clone()
    return *reference.search_trellis(targets, weights, rates, next_states, commit_count), next_states
