from itertools import product

import pytest
import torch

import bmoe_kernels
from bmoe_kernels import cpu, reference
from bmoe_kernels.reference.matmul import dequantize_unscaled_matrix
from bmoe_kernels.trellis_layout import CODEBOOKS
from operands import (
    compute_relative_error,
    make_random_experts,
    make_random_routing,
    make_random_trellis_substrates,
    make_trellis_substrates,
    run_with_gradients,
)

pytestmark = pytest.mark.usefixtures("thread_count")


@pytest.mark.parametrize("tokens_per_substrate", [1, 2, 13])
@pytest.mark.parametrize(("row_count", "column_count"), [(1, 1), (100, 200), (112, 1024)])
def test_multiply_and_gradients_match_reference(row_count, column_count, tokens_per_substrate):
    substrates = make_random_trellis_substrates(3, row_count, column_count)
    operands = torch.randn(3 * tokens_per_substrate, column_count), substrates, torch.arange(4) * tokens_per_substrate
    actual = run_with_gradients(bmoe_kernels.multiply, *operands)
    expected = run_with_gradients(reference.multiply, *operands)
    assert all(compute_relative_error(*pair) < 1e-5 for pair in zip(actual, expected, strict=True))


@pytest.mark.parametrize("tokens_per_substrate", [1, 7])
@pytest.mark.parametrize("rate", CODEBOOKS)
def test_sums_of_large_codes_do_not_overflow_at_any_activation_size(rate, tokens_per_substrate):
    # Each token is zero except for a run of one value, and for the 127 that fixes its scale.
    runs = list(product([-127, -52, 24, 30, 46, 52, 60, 127], [16, 64, 128, 512]))
    x = torch.zeros(len(runs), tokens_per_substrate, 1024)
    x[..., 0] = 127
    for index, (value, length) in enumerate(runs):
        x[index, index % tokens_per_substrate, -length:] = value
    substrates = make_trellis_substrates([[rate]] * len(runs), 16, 1024)
    substrates.packed_weights.fill_(0xFF)
    operands = x.flatten(0, 1), substrates, torch.arange(len(runs) + 1) * tokens_per_substrate
    assert compute_relative_error(bmoe_kernels.multiply(*operands), reference.multiply(*operands)) < 1e-5


@pytest.mark.parametrize("token_count", [1, 3])
def test_fully_pruned_matrix_gives_zeros(token_count):
    substrates = make_trellis_substrates([[0, 0]], 20, 40, stored_column_counts=[0])
    assert torch.equal(bmoe_kernels.linear(torch.randn(token_count, 40), substrates), torch.zeros(token_count, 20))


@pytest.mark.parametrize("token_count", [1, 9])
def test_experts_match_reference(token_count):
    block = make_random_experts(4, 64, 96, levels=[243] * 4, biases=True, trellis=True)
    operands = torch.randn(token_count, 64), *make_random_routing(token_count, 4, 2), block
    assert compute_relative_error(bmoe_kernels.experts(*operands), reference.experts(*operands)) < 2e-3


def test_rows_and_embeddings_match_the_dequantized_matrix():
    substrates = make_random_trellis_substrates(1, 110, 48)
    matrix = dequantize_unscaled_matrix(substrates, 0, 48)
    row_index = torch.randperm(110)
    assert compute_relative_error(bmoe_kernels.dequantize_unscaled(*substrates[:3], 48)[0], matrix) < 1e-6
    assert torch.equal(reference.decode_trellis_rows(substrates, row_index, 48), matrix[row_index])
    assert torch.equal(bmoe_kernels.decode_trellis_rows(substrates, row_index, 48), matrix[row_index])
    expected = reference.rotate((matrix * substrates.scales[0])[row_index], reference.make_hadamard_angles(48))
    assert compute_relative_error(cpu.bind_embedding(substrates, 48)(row_index), expected) < 1e-6


@pytest.mark.parametrize(
    ("column", "value"), [(2, 7), (2, -62), (2, 2**40 + 2), (2, 128 + 6), (1, 96), (1, 5), (1, -32)]
)
@pytest.mark.parametrize("token_count", [1, 2])
def test_invalid_table_gives_nan_or_raises(column, value, token_count):
    substrates = make_trellis_substrates([[2]], 16, 64)
    substrates.table[0, column] = value
    assert bmoe_kernels.linear(torch.randn(token_count, 64), substrates).isnan().all()
    with pytest.raises(ValueError, match="out of range"):
        bmoe_kernels.dequantize_unscaled(*substrates[:3], 64)


def test_search_has_the_error_of_the_reference():
    rates = torch.tensor(list(CODEBOOKS) * 3)
    spreads = torch.tensor([CODEBOOKS[rate][-1] / 2.5 for rate in rates.tolist()])[:, None]
    targets = torch.randn(len(rates), 64) * spreads
    weights = torch.rand(len(rates), 16) + 0.5
    initial_states = torch.randint(256, rates.shape, dtype=torch.uint8)
    errors = []
    for search in (bmoe_kernels.search_trellis, reference.search_trellis):
        _, values = search(targets, weights, rates, initial_states.clone(), 64)
        errors.append(((values - targets).square() * weights.repeat_interleave(4, dim=1)).sum(dim=1))
    torch.testing.assert_close(*errors, rtol=2e-3, atol=0)


def test_search_commits_a_prefix_and_advances_the_states():
    targets = torch.randn(11, 48) * 2
    targets[0, 3] = torch.nan
    operands = targets, torch.ones(11, 16), torch.full((11,), 2)
    states = torch.zeros(11, dtype=torch.uint8)
    all_symbols, _ = bmoe_kernels.search_trellis(*operands, states.clone(), 48)
    symbols, _ = bmoe_kernels.search_trellis(*operands, states, 16)
    assert torch.equal(symbols, all_symbols[:, :16])
    assert torch.equal(states.long(), (symbols[:, 8:].long() % 2 * 2 ** torch.arange(7, -1, -1)).sum(dim=1))


@pytest.mark.parametrize(
    ("rate", "commit_count", "message"), [(0, 8, "rates"), (7, 8, "rates"), (2, 24, "commit_count")]
)
def test_search_rejects_invalid_arguments(rate, commit_count, message):
    states = torch.zeros(1, dtype=torch.uint8)
    with pytest.raises(ValueError, match=message):
        bmoe_kernels.search_trellis(torch.zeros(1, 16), torch.ones(1, 16), torch.tensor([rate]), states, commit_count)
