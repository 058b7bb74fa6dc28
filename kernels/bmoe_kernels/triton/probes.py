"""For each function of the backend, a comparison with the reference that is cheap at any size.

A probe calls the function with the caller's weights and with random activations of the caller's shapes, so that the
same kernels run. Rows of activations are independent, so the reference computes only a sample of them.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import reference
from ..layout import count_tiles
from ..operands import Experts, Substrates
from ..trellis_layout import TABLE_HEADER_COLUMNS
from . import fallbacks

_SAMPLE_SIZE = 4
#: The reference dequantizes a matrix to float32, so of a tall one, such as the head, it gets only this many rows.
MAX_MATRIX_ROWS = 4096

type _Function = Callable[..., Tensor]
type _Results = list[tuple[Tensor, Tensor]]


def _make_normal(like: Tensor, seed: int = 0) -> Tensor:
    """Return Gaussian values of the shape, dtype and device of `like`. The global generator does not advance."""
    generator = torch.Generator(like.device).manual_seed(seed)
    return like.new_empty(like.shape).normal_(generator=generator)


def _make_index(like: Tensor, stop: int) -> Tensor:
    return like.new_empty(like.shape).random_(stop, generator=torch.Generator(like.device).manual_seed(0))


def _sample_rows(rows: Tensor) -> Tensor:
    """Return ascending indices of `rows`, which include the first and the last."""
    sample_size = min(len(rows), _SAMPLE_SIZE)
    return torch.arange(sample_size, device=rows.device) * (len(rows) - 1) // max(sample_size - 1, 1)


def _make_sparse_gradient(like: Tensor, sample: Tensor) -> Tensor:
    """Return a gradient that is zero outside the rows `sample`, so that only those contribute to a sum over rows."""
    return like.new_zeros(like.shape).index_copy_(0, sample, _make_normal(like[sample], seed=1))


def _split_evenly(row_offsets: Tensor, row_count: int) -> Tensor:
    return torch.arange(len(row_offsets), device=row_offsets.device) * row_count // (len(row_offsets) - 1)


def _truncate_matrices(substrates: Substrates) -> Substrates:
    """Return the first `MAX_MATRIX_ROWS` rows of each matrix. In both layouts they are a prefix of its bytes."""
    table = substrates.table[:, : TABLE_HEADER_COLUMNS + count_tiles(MAX_MATRIX_ROWS)]
    return Substrates(substrates.packed_weights, table, substrates.scales[:, :MAX_MATRIX_ROWS])


def probe_rotate(
    function: _Function, x: Tensor, angles: Tensor, rotation_index: Tensor | None, transpose: bool
) -> _Results:
    x = _make_normal(x)
    sample = _sample_rows(x)
    sampled_index = None
    if rotation_index is not None and len(angles) > 1:
        rotation_index = _make_index(rotation_index, len(angles))
        sampled_index = rotation_index[sample]
    actual = function(x, angles, rotation_index, transpose)
    return [(actual[sample], reference.rotate(x[sample], angles, sampled_index, transpose))]


def probe_rotate_backward(
    function: _Function, y: Tensor, grad_output: Tensor, angles: Tensor, rotation_index: Tensor | None, transpose: bool
) -> _Results:
    y = _make_normal(y)
    sample = _sample_rows(y)
    grad_output = _make_sparse_gradient(grad_output, sample)
    sampled_index = None
    if rotation_index is not None and len(angles) > 1:
        rotation_index = _make_index(rotation_index, len(angles))
        sampled_index = rotation_index[sample]
    grad_input, grad_angles = function(y, grad_output, angles, rotation_index, transpose)
    expected = fallbacks.rotate_backward(y[sample], grad_output[sample], angles, sampled_index, transpose)
    return list(zip((grad_input[sample], grad_angles), expected, strict=True))


def probe_multiply(function: _Function, x: Tensor, substrates: Substrates, row_offsets: Tensor) -> _Results:
    x = _make_normal(x)
    sample = _sample_rows(x)
    row_offsets = _split_evenly(row_offsets, len(x))
    expected = reference.multiply(x[sample], _truncate_matrices(substrates), torch.searchsorted(sample, row_offsets))
    return [(function(x, substrates, row_offsets)[sample, :MAX_MATRIX_ROWS], expected)]


def probe_multiply_backward_input(
    function: _Function, grad_output: Tensor, substrates: Substrates, row_offsets: Tensor, column_count: int
) -> _Results:
    grad_output = _make_normal(grad_output)
    grad_output[:, MAX_MATRIX_ROWS:] = 0
    sample = _sample_rows(grad_output)
    row_offsets = _split_evenly(row_offsets, len(grad_output))
    expected = fallbacks.multiply_backward_input(
        grad_output[sample, :MAX_MATRIX_ROWS],
        _truncate_matrices(substrates),
        torch.searchsorted(sample, row_offsets),
        column_count,
    )
    return [(function(grad_output, substrates, row_offsets, column_count)[sample], expected)]


def probe_multiply_backward_weight(
    function: _Function, grad_output: Tensor, x: Tensor, row_offsets: Tensor
) -> _Results:
    x = _make_normal(x)
    sample = _sample_rows(x)
    grad_output = _make_sparse_gradient(grad_output, sample)
    row_offsets = _split_evenly(row_offsets, len(x))
    substrate_index, row_counts = torch.searchsorted(row_offsets[1:], sample, right=True).unique(return_counts=True)
    sampled_offsets = torch.cat([row_counts.new_zeros(1), row_counts.cumsum(0)])
    expected = fallbacks.multiply_backward_weight(grad_output[sample, :MAX_MATRIX_ROWS], x[sample], sampled_offsets)
    return [(function(grad_output, x, row_offsets)[substrate_index, :MAX_MATRIX_ROWS], expected)]


def probe_linear(function: _Function, x: Tensor, substrates: Substrates) -> _Results:
    x = _make_normal(x)
    sample = _sample_rows(x)
    expected = reference.linear(x[sample], _truncate_matrices(substrates))
    return [(function(x, substrates)[sample, :MAX_MATRIX_ROWS], expected)]


def probe_experts(
    function: _Function, x: Tensor, expert_index: Tensor, routing_weights: Tensor, block: Experts
) -> _Results:
    x = _make_normal(x)
    sample = _sample_rows(x)
    expert_index = _make_index(expert_index, len(block.substrate_of))
    routing_weights = _make_normal(routing_weights, seed=1).sigmoid()
    expected = reference.experts(x[sample], expert_index[sample], routing_weights[sample], block)
    return [(function(x, expert_index, routing_weights, block)[sample], expected)]


def probe_dequantize_unscaled(function: _Function, substrates: Substrates, column_count: int) -> _Results:
    sample = _sample_rows(substrates.table)
    packed_weights, table, scales, _ = _truncate_matrices(substrates)
    expected = fallbacks.dequantize_unscaled(Substrates(packed_weights, table[sample], scales[sample]), column_count)
    return [(function(substrates, column_count)[sample, :MAX_MATRIX_ROWS], expected)]


def probe_decode_trellis_rows(
    function: _Function, substrates: Substrates, row_index: Tensor, column_count: int
) -> _Results:
    row_index = _make_index(row_index, substrates.scales.shape[1])
    sample = _sample_rows(row_index)
    expected = reference.decode_trellis_rows(substrates, row_index[sample], column_count)
    return [(function(substrates, row_index, column_count)[sample], expected)]


def probe_pack_codes(function: _Function, codes: Tensor, levels: int) -> _Results:
    codes = _make_index(codes, levels)
    expected = reference.pack_codes(codes[:MAX_MATRIX_ROWS], levels)
    return [(function(codes, levels)[: len(expected)], expected)]


def probe_search_paths(
    function: _Function, targets: Tensor, weights: Tensor, rates: Tensor, states: Tensor, commit_count: int
) -> _Results:
    # The configuration does not depend on the number of sequences.
    sample = _sample_rows(targets)
    rates = rates[sample]
    targets = _make_normal(targets[sample]) * 2.0 ** (rates[:, None] - 1)
    operands = (targets, _make_normal(weights[sample], seed=1).sigmoid() + 0.5, rates, states[sample], commit_count)
    return list(zip(function(*operands), fallbacks.search_paths(*operands), strict=True))
