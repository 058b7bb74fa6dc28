import pytest
import torch

import bmoe_kernels
from bmoe_kernels import reference
from bmoe_kernels.layout import BITS_PER_CODE
from bmoe_kernels.reference.matmul import dequantize_codes
from operands import (
    compute_relative_error,
    make_random_codes,
    make_random_substrates,
    make_substrates,
    run_with_gradients,
)

ALL_LEVELS = list(BITS_PER_CODE)
OUTPUT_TOLERANCE = 2e-6
#: The gradient kernels keep 16 bits of each term.
GRADIENT_TOLERANCE = 2**-15


@pytest.fixture
def assert_matches_reference(on_device):
    def compare_outputs_and_gradients(*operands):
        actual, *actual_gradients = run_with_gradients(on_device(bmoe_kernels.multiply), *operands)
        expected, *expected_gradients = run_with_gradients(reference.multiply, *operands)
        assert compute_relative_error(actual, expected) < OUTPUT_TOLERANCE
        for gradients in zip(actual_gradients, expected_gradients, strict=True):
            assert compute_relative_error(*gradients) < GRADIENT_TOLERANCE

    return compare_outputs_and_gradients


@pytest.mark.parametrize("levels", ALL_LEVELS)
@pytest.mark.parametrize(("column_count", "group_count"), [(5, 1), (200, 1), (96, 2), (512, 2)])
def test_multiply_matches_reference(assert_matches_reference, levels, column_count, group_count):
    x = torch.randn(3, column_count)
    substrates = make_random_substrates([levels], 37, column_count, group_count, latent=True)
    assert_matches_reference(x, substrates, torch.tensor([0, 3]))


@pytest.mark.parametrize("size", ["TINY", "SMALL", "MEDIUM", "LARGE", "HUGE"])
def test_every_matmul_config_matches_reference(assert_matches_reference, monkeypatch, size):
    from bmoe_kernels.triton import matmul

    config = getattr(matmul, f"{size}_CONFIG")
    monkeypatch.setattr(matmul, "list_matmul_configs", lambda *arguments: (config,))
    x = torch.randn(config.block_tokens + 7, 560)
    substrates = make_random_substrates([3, 9, 27, 16, 256], config.block_rows + 3, 560)
    assert_matches_reference(x, substrates, torch.tensor([0, 1, 1, 3, 4, 5 + config.block_tokens]))


def test_many_rows_on_one_substrate_match_reference(assert_matches_reference):
    x = torch.randn(131, 40)
    assert_matches_reference(x, make_random_substrates([3], 70, 40, latent=True), torch.tensor([0, 131]))


def test_multiply_with_more_substrates_than_one_scan_matches_reference(on_device):
    row_offsets = torch.searchsorted(torch.tensor([3, 511, 512, 599]), torch.arange(601))
    operands = (torch.randn(4, 16), make_random_substrates([3] * 600, 16, 16), row_offsets)
    actual = on_device(bmoe_kernels.multiply)(*operands)
    assert compute_relative_error(actual, reference.multiply(*operands)) < OUTPUT_TOLERANCE


def test_empty_input_gives_zero_gradients(assert_matches_reference):
    substrates = make_random_substrates([3, 9], 20, 32, latent=True)
    assert_matches_reference(torch.randn(0, 32), substrates, torch.tensor([0, 0, 0]))


def test_sum_above_int32_does_not_overflow(on_device):
    column_count = 2**17 + 2**12
    substrates = make_substrates(torch.zeros(1, 1, column_count, dtype=torch.uint8), [256])
    actual = on_device(bmoe_kernels.multiply)(torch.ones(1, column_count), substrates, torch.tensor([0, 1]))
    assert compute_relative_error(actual, -column_count * substrates.scales[0]) < 1e-5


def test_activation_ties_round_to_even(assert_matches_reference):
    x = torch.cat([torch.arange(-126.5, 127), torch.tensor([127.0])])[None]
    assert_matches_reference(x, make_random_substrates([3], 16, 255), torch.tensor([0, 1]))


@pytest.mark.parametrize(
    ("function_name", "path"), [("multiply", "matmul"), ("linear", "matmul"), ("linear", "fused matvec")]
)
def test_non_finite_input_affects_only_its_row(on_device, select_path, function_name, path):
    select_path(path)
    x = torch.randn(4, 32)
    x[0, 3] = torch.nan
    x[1, 5] = torch.inf
    x[2] = 0
    operands = [x, make_random_substrates([3], 16, 32)]
    if function_name == "multiply":
        operands.append(torch.tensor([0, 4]))
    actual = on_device(getattr(bmoe_kernels, function_name))(*operands)
    assert not actual[:2].isfinite().any()
    assert not actual[2].any()
    assert compute_relative_error(actual[3], getattr(reference, function_name)(*operands)[3]) < OUTPUT_TOLERANCE


@pytest.mark.parametrize("table_entry", [(5, 0), (3, -64), (3, 8), (3, 2**40), (256, 64)], ids=str)
def test_multiply_gives_nan_for_invalid_table_entry(on_device, table_entry):
    substrates = make_random_substrates([3, 9], 16, 16)
    substrates.table[1] = torch.tensor(table_entry)
    output = on_device(bmoe_kernels.multiply)(torch.randn(2, 16), substrates, torch.tensor([0, 1, 2]))
    assert output[0].isfinite().all()
    assert output[1].isnan().all()


@pytest.mark.parametrize(
    ("levels", "column_count", "group_count"), [(256, 1, 1), (256, 33, 1), (16, 96, 3), (16, 16400, 1)]
)
def test_linear_matches_reference(on_device, levels, column_count, group_count):
    is_wide = column_count > 100
    x = torch.randn(1 if is_wide else 3, column_count)
    substrates = make_random_substrates([levels], 20, column_count, group_count)
    # Among thousands of rotated values, one may round to a different int8 code.
    tolerance = 1e-3 if is_wide else OUTPUT_TOLERANCE
    actual = on_device(bmoe_kernels.linear)(x, substrates)
    assert compute_relative_error(actual, reference.linear(x, substrates)) < tolerance


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_multiply_dtype_matches_reference(on_device, dtype):
    operands = (torch.randn(3, 40).to(dtype), make_random_substrates([9], 20, 40, latent=True), torch.tensor([0, 3]))
    actual_results = run_with_gradients(on_device(bmoe_kernels.multiply), *operands)
    expected_results = run_with_gradients(reference.multiply, *operands)
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert actual.dtype == expected.dtype
        assert compute_relative_error(actual, expected) < max(torch.finfo(dtype).eps, GRADIENT_TOLERANCE)


@pytest.mark.parametrize(("row_count", "column_count"), [(1, 1), (35, 270)])
def test_pack_codes_and_dequantize_are_exact(on_device, row_count, column_count):
    codes = make_random_codes(ALL_LEVELS, row_count, column_count)
    packed_weights, table, scales, _ = make_substrates(codes, ALL_LEVELS)
    assert torch.equal(on_device(bmoe_kernels.pack_codes)(codes, ALL_LEVELS), packed_weights)
    expected = torch.stack([dequantize_codes(*pair) for pair in zip(codes, ALL_LEVELS, strict=True)])
    actual = on_device(bmoe_kernels.dequantize_unscaled)(packed_weights, table, scales, column_count)
    assert torch.equal(actual, expected)
