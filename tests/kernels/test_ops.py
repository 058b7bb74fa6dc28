import pytest
import torch

import bmoe_kernels
from bmoe_kernels.operands import flatten_experts
from operands import (
    compute_relative_error,
    make_random_codes,
    make_random_experts,
    make_random_rotation,
    make_random_routing,
    make_random_substrates,
    run_with_gradients,
)

OP_NAMES = (
    "rotate",
    "rotate_backward",
    "multiply",
    "multiply_backward_input",
    "multiply_backward_weight",
    "dequantize_unscaled",
    "pack_codes",
    "linear",
    "experts",
)


def make_leaf(tensor):
    return tensor.clone().requires_grad_()


def make_op_arguments(op_name):
    x = torch.randn(6, 32)
    grad_output = torch.randn(6, 20)
    row_offsets = torch.tensor([0, 2, 5])
    angles = make_random_rotation(32, 3).angles
    rotation_index = torch.randint(3, (6,))
    packed_weights, table, scales, latent = make_random_substrates([3, 9], 20, 32, latent=True)
    block = make_random_experts(4, 32, 20, codes=True, gains=True)
    return {
        "rotate": (make_leaf(x), make_leaf(angles), rotation_index, True),
        "rotate_backward": (x, torch.randn_like(x), angles, rotation_index, False),
        "multiply": (make_leaf(x), packed_weights, table, make_leaf(scales), make_leaf(latent), row_offsets),
        "multiply_backward_input": (grad_output, packed_weights, table, scales, row_offsets, 32),
        "multiply_backward_weight": (grad_output, x, row_offsets),
        "dequantize_unscaled": (packed_weights, table, scales, 32),
        "pack_codes": (make_random_codes([3, 27], 20, 32), [3, 27]),
        "linear": (x, *make_random_substrates([256], 20, 32)[:3]),
        "experts": (x, *make_random_routing(6, 4, 2), flatten_experts(block), [], *block.activation),
    }[op_name]


@pytest.mark.parametrize("op_name", OP_NAMES)
def test_op_passes_opcheck(op_name):
    results = torch.library.opcheck(getattr(torch.ops.bmoe, op_name).default, make_op_arguments(op_name))
    assert set(results.values()) == {"SUCCESS"}


def test_experts_compile_to_one_graph_with_and_without_gradients():
    x = torch.randn(6, 24)
    routing = make_random_routing(6, 4, 2, empty_fraction=0.2)
    operands = (x, *routing, make_random_experts(4, 24, 40, (3, 9), latent=True))
    compiled_experts = torch.compile(bmoe_kernels.experts, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled_experts(*operands), bmoe_kernels.experts(*operands))
    actual_results = run_with_gradients(compiled_experts, *operands)
    expected_results = run_with_gradients(bmoe_kernels.experts, *operands)
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert compute_relative_error(actual, expected) < 1e-5
