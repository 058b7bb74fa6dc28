import pytest
import torch

import bmoe_kernels
from bmoe_kernels import reference
from bmoe_kernels.reference.matmul import dequantize_unscaled_matrix
from bmoe_kernels.trellis_layout import MAX_RATE
from operands import (
    ROTATIONS,
    compute_relative_error,
    make_random_experts,
    make_random_substrates,
    make_trellis_substrates,
    run_with_gradients,
)

ALL_RATES = list(range(MAX_RATE + 1))
#: A column of the table and an invalid value for it, for two row tiles of 64 columns at rate 2.
INVALID_ENTRIES = [(3, 7), (3, -62), (3, 2**40 + 2), (3, 256 + 64 + 2), (3, 256 + 3)]
INVALID_HEADERS = [(0, 0), (1, 96), (1, 5), (1, -32)]


@pytest.fixture
def dequantize_unscaled(on_device):
    return lambda substrates, column_count: on_device(bmoe_kernels.dequantize_unscaled)(*substrates[:3], column_count)


def test_dequantize_is_exact_at_every_rate(dequantize_unscaled):
    substrates = make_trellis_substrates([ALL_RATES], 110, 140)
    assert torch.equal(dequantize_unscaled(substrates, 140)[0], dequantize_unscaled_matrix(substrates, 0, 140))


def test_dequantize_is_exact_with_pruned_columns_and_several_programs(dequantize_unscaled, monkeypatch):
    monkeypatch.setattr("bmoe_kernels.triton.trellis._EXPAND_BLOCKS", 2)
    substrates = make_trellis_substrates([[2], [1], [2]], 16, 100, stored_column_counts=[96, 100, 0], levels=9)
    substrates.table[1, 0] = 3
    expected = torch.stack([dequantize_unscaled_matrix(substrates, index, 100) for index in range(3)])
    assert torch.equal(dequantize_unscaled(substrates, 100), expected)


@pytest.mark.parametrize(
    ("path", "token_count", "rates", "stored_column_count"),
    [
        ("matvec", 1, ALL_RATES, 160),
        ("fused matvec", 1, [2, 2, 0, 1, 2], 270),
        ("matmul", 3, ALL_RATES, 160),
        ("matmul", 20, [3, 2], 270),
    ],
)
def test_linear_matches_reference(on_device, select_path, path, token_count, rates, stored_column_count):
    select_path(path)
    substrates = make_trellis_substrates([rates], 16 * len(rates) - 3, 270, [stored_column_count])
    operands = (torch.randn(token_count, 270), substrates)
    actual = on_device(bmoe_kernels.linear)(*operands).split(16, dim=1)
    expected = reference.linear(*operands).split(16, dim=1)
    assert all(compute_relative_error(*row_tiles) < 2e-6 for row_tiles in zip(actual, expected, strict=True))


def test_every_candidate_for_a_large_batch_matches_reference(on_device, monkeypatch):
    from bmoe_kernels.triton import matmul

    operands = (torch.randn(3, 40), make_trellis_substrates([[3, 0]], 29, 40, [32]))
    decoding_config, expanding_config = matmul.list_matmul_configs(130, 40, operands[1])
    # The expanding one has too many stages for the shared memory of some GPUs.
    for config in (decoding_config, expanding_config._replace(pipeline_depth=1)):
        monkeypatch.setattr(matmul, "list_matmul_configs", lambda *sizes, config=config: (config,))
        assert compute_relative_error(on_device(bmoe_kernels.linear)(*operands), reference.linear(*operands)) < 2e-6


@pytest.mark.usefixtures("every_path")
def test_fully_pruned_matrix_gives_zeros(on_device):
    substrates = make_trellis_substrates([[0, 2]], 20, 4, stored_column_counts=[0])
    assert torch.equal(on_device(bmoe_kernels.linear)(torch.randn(1, 4), substrates), torch.zeros(1, 20))


def test_multiply_and_input_gradient_match_reference(on_device):
    substrates = make_trellis_substrates([[2, 1], [0, 3]], 20, 40, stored_column_counts=[40, 32], levels=27)
    operands = (torch.randn(3, 40), substrates, torch.tensor([0, 1, 3]))
    actual, *actual_gradients = run_with_gradients(on_device(bmoe_kernels.multiply), *operands)
    expected, *expected_gradients = run_with_gradients(reference.multiply, *operands)
    assert compute_relative_error(actual, expected) < 2e-6
    assert all(
        compute_relative_error(*pair) < 2**-15 for pair in zip(actual_gradients, expected_gradients, strict=True)
    )


@pytest.mark.parametrize(("path", "plain_gate"), [("matmul", False), ("fused matvec", False), ("matvec", True)])
def test_block_matches_reference(on_device, select_path, path, plain_gate):
    select_path(path)
    block = make_random_experts(2, 16, 16, (243, 243), dict.fromkeys(ROTATIONS, "none"), trellis=True)
    if plain_gate:
        block = block._replace(gate=block.gate._replace(substrates=make_random_substrates([3, 9], 16, 16)))
    operands = (torch.randn(1, 16), torch.tensor([[1, -1, 0]]), torch.rand(1, 3) + 0.1, block)
    assert compute_relative_error(on_device(bmoe_kernels.experts)(*operands), reference.experts(*operands)) < 1e-5


def test_decode_rows_is_exact_and_gives_nan_for_invalid_index(on_device, monkeypatch):
    monkeypatch.setattr("bmoe_kernels.triton.trellis._DECODE_ROW_BLOCKS", 2)
    substrates = make_trellis_substrates([[2, 0, 3]], 40, 70, stored_column_counts=[64], levels=27)
    row_index = torch.tensor([0, 39, 17, 40, -1])
    rows = on_device(bmoe_kernels.decode_trellis_rows)(substrates, row_index, 70)
    assert torch.equal(rows[:3], reference.decode_trellis_rows(substrates, row_index[:3], 70))
    assert rows[3:].isnan().all()


def make_invalid_substrates(table_column, value):
    """Return the substrates, and whether each of their rows depends on the invalid value."""
    substrates = make_trellis_substrates([[2, 2]], 32, 64)
    substrates.table[0, table_column] = value
    return substrates, torch.arange(32) >= (16 if table_column == 3 else 0)


@pytest.mark.parametrize(("table_column", "value"), INVALID_ENTRIES + INVALID_HEADERS)
def test_decode_rows_gives_nan_for_invalid_table(on_device, table_column, value):
    substrates, _ = make_invalid_substrates(table_column, value)
    assert on_device(bmoe_kernels.decode_trellis_rows)(substrates, torch.tensor([31]), 64).isnan().all()


@pytest.mark.parametrize("path", ["matmul", "fused matvec"])
def test_linear_gives_nan_only_in_rows_of_invalid_entry(on_device, select_path, path):
    select_path(path)
    substrates, is_invalid = make_invalid_substrates(3, 2**40 + 2)
    assert torch.equal(on_device(bmoe_kernels.linear)(torch.randn(1, 64), substrates)[0].isnan(), is_invalid)


def test_dequantize_gives_nan_only_in_rows_of_invalid_entry(dequantize_unscaled):
    substrates, is_invalid = make_invalid_substrates(3, 2**40 + 2)
    assert torch.equal(dequantize_unscaled(substrates, 64)[0].isnan(), is_invalid[:, None].expand(32, 64))
