import warnings

import pytest
import torch
import triton
import triton.language as tl

import bmoe_kernels
from bmoe_kernels import reference
from operands import (
    ROTATIONS,
    compute_relative_error,
    make_random_experts,
    make_random_rotation,
    make_random_routing,
    make_random_substrates,
    make_trellis_substrates,
    map_tensors,
    run_with_gradients,
)

pytestmark = pytest.mark.usefixtures("verification")


def write_ones(combination, pair_outputs, sorted_index, BLOCK_COLUMNS: tl.constexpr):
    column = tl.arange(0, BLOCK_COLUMNS)
    tl.store(combination.output + tl.program_id(0) * combination.width + column, 1.0, column < combination.width)


def fail_to_compile(combination, pair_outputs, sorted_index, BLOCK_COLUMNS: tl.constexpr):
    tl.arange(0, 3)


@pytest.fixture
def automatic_backend(monkeypatch):
    """Selects Triton as the default backend does on a GPU, without BMOE_BACKEND."""
    monkeypatch.delenv("BMOE_BACKEND")
    monkeypatch.setattr("bmoe_kernels.ops.get_backend", lambda device: bmoe_kernels.triton)


@pytest.fixture
def make_block_operands(device, select_path):
    select_path("matmul")
    block = make_random_experts(1, 8, 8, rotations=dict.fromkeys(ROTATIONS, "none"), gated=False)

    def make_operands(token_count):
        operands = (torch.randn(token_count, 8), *make_random_routing(token_count, 1, 1), block)
        return map_tensors(lambda tensor: tensor.to(device), operands)

    return make_operands


@pytest.fixture(
    params=[(write_ones, "write_ones differs from the reference"), (fail_to_compile, "fail_to_compile cannot be comp")],
    ids=["mismatch", "compile failure"],
)
def planted_failure(request, monkeypatch):
    """Replaces a block's last kernel with a wrong one, and returns the expected message."""
    function, message = request.param
    monkeypatch.setattr("bmoe_kernels.triton.routing.combine_kernel", triton.jit(function))
    return message


@pytest.mark.usefixtures("automatic_backend")
def test_wrong_kernel_falls_back_and_warns_once(planted_failure, make_block_operands, verification):
    with pytest.warns(UserWarning, match=f"in experts on .*{planted_failure}") as caught_warnings:
        for token_count in (2, 2, 3):
            operands = make_block_operands(token_count)
            assert torch.equal(bmoe_kernels.experts(*operands), reference.experts(*operands))
    assert len(caught_warnings) == 1
    assert verification.has_failed_kernels()


def test_wrong_kernel_raises_at_every_call_if_triton_is_requested(planted_failure, make_block_operands):
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"BMOE_BACKEND is 'triton', but .*{planted_failure}"):
            bmoe_kernels.experts(*make_block_operands(2))


def test_configuration_is_checked_once_and_not_during_graph_capture(verification, device, monkeypatch):
    from bmoe_kernels.triton import backend, probes

    probed_shapes = []

    def record_probe(function, x, *operands):
        probed_shapes.append(tuple(x.shape))
        return probes.probe_rotate(function, x, *operands)

    rotate = verification.verify_on_first_use(backend.rotate, reference.rotate, record_probe)

    def run_rotation(row_count, width, angle=1.0):
        angles = torch.full((1, 1, width // 2), angle, device=device)
        rotate(torch.ones(row_count, width, device=device), angles, None, False)

    with monkeypatch.context() as context:
        context.setattr(verification, "is_capturing_graph", lambda device: True)
        run_rotation(1, 4)
    assert not probed_shapes
    generator_state = torch.get_rng_state()
    run_rotation(1, 4, angle=torch.nan)  # inconclusive
    for row_count, width in ((1, 4), (1, 4), (2, 4), (2, 8)):
        run_rotation(row_count, width)
    assert probed_shapes == [(1, 4), (1, 4), (2, 8)]
    assert torch.equal(torch.get_rng_state(), generator_state)


def make_calls():
    """Return the operands for each function of the backend. The matrices have more rows than a probe compares."""
    x = torch.randn(5, 6)
    gradient = torch.randn(5, 20)
    rotation = (make_random_rotation(6, 2, stage_count=2).angles, torch.tensor([0, 0, 1, 1, 1]), True)
    plain = make_random_substrates([3, 3], 20, 6)
    trellis = make_trellis_substrates([[2, 1]], 20, 6)
    row_offsets = torch.tensor([0, 2, 4])
    return {
        "rotate": (x, *rotation),
        "rotate_backward": (x, torch.randn(5, 6), *rotation),
        "multiply": (x, plain, row_offsets),
        "multiply_backward_input": (gradient, plain, row_offsets, 6),
        "multiply_backward_weight": (gradient, x, row_offsets),
        "linear": (x[:1], trellis),
        "dequantize_unscaled": (plain, 6),
        "decode_trellis_rows": (trellis, torch.tensor([19]), 6),
        "pack_codes": (torch.randint(3, (20, 6), dtype=torch.uint8), 3),
        "search_trellis": (torch.randn(1, 8), torch.ones(1, 16), torch.tensor([2]), torch.tensor([7]).byte(), 8),
    }


@pytest.mark.usefixtures("automatic_backend")
@pytest.mark.parametrize("name", make_calls())
def test_correct_kernel_passes_and_fallback_matches_it(name, verification, device, monkeypatch):
    monkeypatch.setattr("bmoe_kernels.triton.probes.MAX_MATRIX_ROWS", 16)
    operands = make_calls()[name]

    def compute_results():
        results = getattr(bmoe_kernels.triton, name)(
            *map_tensors(lambda tensor: tensor.to(device, copy=True), operands)
        )
        return results if isinstance(results, tuple) else (results,)

    with warnings.catch_warnings(action="error"):
        kernel_results = compute_results()
    (key,) = verification._is_valid_by_operands
    verification._is_valid_by_operands[key] = False
    monkeypatch.setattr(triton.KernelInterface, "__getitem__", None)  # no kernel can be launched
    assert all(compute_relative_error(*pair) < 2**-15 for pair in zip(compute_results(), kernel_results, strict=True))


@pytest.mark.parametrize("transpose", [False, True])
def test_rotation_fallback_matches_autograd(transpose):
    from bmoe_kernels.triton import fallbacks

    operands = (torch.randn(3, 7), make_random_rotation(7).angles, None, transpose)
    y, *expected = run_with_gradients(reference.rotate, *operands)
    grad_output = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    actual = fallbacks.rotate_backward(y, grad_output, *operands[1:])
    assert all(compute_relative_error(*pair) < 1e-5 for pair in zip(actual, expected, strict=True))
