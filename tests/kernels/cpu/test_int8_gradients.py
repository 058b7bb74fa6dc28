from functools import partial

import pytest
import torch

import bmoe_kernels
from bmoe_kernels import reference
from bmoe_kernels.cpu import heap
from bmoe_kernels.layout import compute_packed_offsets
from bmoe_kernels.operands import LowRankUpdate, flatten_experts
from bmoe_kernels.reference.matmul import dequantize_unscaled_matrix, fake_quantize_rows
from operands import (
    compute_relative_error,
    make_random_experts,
    make_random_routing,
    make_random_substrates,
    make_random_trellis_substrates,
    make_trellis_substrates,
    run_with_gradients,
)

pytestmark = pytest.mark.usefixtures("thread_count")


def make_narrow_substrates(substrate_count, row_count, column_count):
    """With at most four planes, the transposed codes have the faster of two grids."""
    rates = torch.arange(substrate_count * -(-row_count // 16)).view(substrate_count, -1) % 4 + 1
    return make_trellis_substrates(rates, row_count, column_count, levels=81)


@pytest.mark.parametrize("make_substrates", [make_random_trellis_substrates, make_narrow_substrates])
@pytest.mark.parametrize(("row_count", "column_count"), [(1, 1), (100, 200), (528, 160)])
def test_input_gradient_is_exact_for_the_quantized_output_gradient(make_substrates, row_count, column_count):
    substrates = make_substrates(4, row_count, column_count)
    row_substrates = [0] * 130 + [1] * 3 + [3]  # the third substrate has no rows, and the last two rows no substrate
    operands = (torch.randn(136, column_count), substrates, torch.tensor([0, 130, 133, 133, 134]))
    y, grad_x, grad_scales = run_with_gradients(partial(bmoe_kernels.multiply, int8_gradient=True), *operands)
    expected_y, exact_grad_x, expected_grad_scales = run_with_gradients(reference.multiply, *operands)
    assert compute_relative_error(y, expected_y) < 1e-5
    assert compute_relative_error(grad_scales, expected_grad_scales) < 1e-5
    assert compute_relative_error(grad_x, exact_grad_x) < 0.02

    grad_output = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    quantized = fake_quantize_rows(grad_output[:134] * substrates.scales[row_substrates, :, 0])
    matrices = [dequantize_unscaled_matrix(substrates, index, column_count) for index in range(4)]
    expected_rows = [row @ matrices[index] for row, index in zip(quantized, row_substrates, strict=True)]
    assert compute_relative_error(grad_x[:134], torch.stack(expected_rows)) < 1e-5
    assert not grad_x[134:].any()


def make_plain_substrates(levels, row_count, column_count):
    codes = torch.randint(min(levels), (len(levels), row_count, column_count), dtype=torch.uint8)
    table = torch.tensor([levels, compute_packed_offsets(levels, row_count, column_count)[:-1]]).T.contiguous()
    return bmoe_kernels.Substrates(bmoe_kernels.pack_codes(codes, levels), table, torch.rand(len(levels), row_count, 1))


def test_plain_8_bit_codes_have_an_int8_gradient():
    operands = (torch.randn(9, 40), make_plain_substrates([81, 256], 50, 40), torch.tensor([0, 4, 9]))
    _, grad_x, _ = run_with_gradients(bmoe_kernels.multiply_with_int8_gradient, *operands)
    _, exact_grad_x, _ = run_with_gradients(reference.multiply, *operands)
    assert 1e-4 < compute_relative_error(grad_x, exact_grad_x) < 0.02


def test_int8_gradient_rejects_narrower_plain_codes():
    operands = (torch.randn(4, 16), make_plain_substrates([27], 16, 16), torch.tensor([0, 4]))
    with pytest.raises(ValueError, match=r"levels=\[27\]"):
        run_with_gradients(bmoe_kernels.multiply_with_int8_gradient, *operands)


def test_frozen_scales_give_the_same_input_gradient():
    substrates = make_random_trellis_substrates(1, 40, 64)
    x = torch.randn(5, 64, requires_grad=True)
    gradients = []
    for is_trainable in (True, False):
        substrates.scales.requires_grad_(is_trainable)
        gradients += torch.autograd.grad(bmoe_kernels.linear(x, substrates, int8_gradient=True).square().sum(), x)
    assert torch.equal(*gradients)


def run_experts(x, expert_index, routing_weights, block, updates):
    return bmoe_kernels.experts(x, expert_index, routing_weights, block, updates=updates, int8_gradient=True)


def run_experts_without_recomputation(x, expert_index, routing_weights, block, updates):
    multiply = partial(bmoe_kernels.multiply, int8_gradient=True)
    return reference.experts(x, expert_index, routing_weights, block, bmoe_kernels.rotate, multiply, updates)


def make_experts_operands(has_updates, empty_fraction=0.2):
    block = make_random_experts(4, 64, 32, levels=(3, 3), codes=True, gains=True, biases=True, trellis=True)
    updates = (
        LowRankUpdate(("gate", "up"), 0.1 * torch.randn(4, 64, 2), 0.1 * torch.randn(4, 2, 64)),
        LowRankUpdate(("down",), 0.1 * torch.randn(4, 64, 2), 0.1 * torch.randn(4, 2, 32)),
    )
    return torch.randn(40, 64), *make_random_routing(40, 4, 2, empty_fraction), block, updates if has_updates else ()


@pytest.mark.parametrize("has_updates", [False, True])
def test_recomputation_keeps_the_output_and_approximates_every_gradient(has_updates):
    operands = make_experts_operands(has_updates)
    output, *gradients = run_with_gradients(run_experts, *operands)
    expected_output, *expected_gradients = run_with_gradients(run_experts_without_recomputation, *operands)
    assert torch.equal(output, expected_output)
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        assert compute_relative_error(gradient, expected) < 0.015


def test_recomputation_gives_zero_gradients_if_every_slot_is_empty():
    results = run_with_gradients(run_experts, *make_experts_operands(has_updates=True, empty_fraction=1.0))
    assert not any(result.any() for result in results)


def test_experts_save_only_their_operands_and_three_bfloat16_outputs():
    x, expert_index, routing_weights, block, _ = make_experts_operands(has_updates=False, empty_fraction=0.0)
    operand_ids = set(map(id, [x.requires_grad_(), expert_index, routing_weights, *flatten_experts(block)]))
    saved_tensors = []
    with torch.autograd.graph.saved_tensors_hooks(saved_tensors.append, lambda _: None):
        run_experts(x, expert_index, routing_weights, block, ())
    activations = [(tensor.shape, tensor.dtype) for tensor in saved_tensors if id(tensor) not in operand_ids]
    assert activations == [((80, width), torch.bfloat16) for width in (32, 32, 64)]


@pytest.mark.parametrize(("token_count", "expected_calls"), [(511, []), (512, [512])])
def test_training_trims_the_heap_before_large_logits(token_count, expected_calls, monkeypatch):
    calls = []
    monkeypatch.setattr(heap, "trim_heap_if_grown", calls.append)
    bmoe_kernels.linear(torch.randn(token_count, 16, requires_grad=True), make_random_substrates([3], 1 << 14, 16))
    assert calls == expected_calls
