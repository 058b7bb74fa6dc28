import copy
import math

import pytest
import torch

from bmoe_hf import Butterfly
from bmoe_hf.modules.butterfly import Angles, _should_broadcast_zeros
from operands import compute_relative_error


def test_butterfly_is_orthogonal_and_transpose_inverts_it():
    butterfly = Butterfly(24, init_std=1.0)
    inputs = torch.randn(2, 3, 24)
    outputs = butterfly(inputs)
    assert compute_relative_error(outputs, inputs) > 0.5
    torch.testing.assert_close(outputs.norm(dim=-1), inputs.norm(dim=-1))
    assert compute_relative_error(butterfly(outputs, transpose=True), inputs) < 1e-6


def test_butterfly_learns_another_butterfly():
    student = Butterfly(16)
    inputs = torch.randn(64, 16)
    targets = Butterfly(16, init_std=0.3)(inputs).detach()
    optimizer = torch.optim.Adam(student.parameters(), 0.05)
    for _ in range(150):
        optimizer.zero_grad()
        (student(inputs) - targets).square().mean().backward()
        optimizer.step()
    assert compute_relative_error(student(inputs), targets) < 0.01


def test_cast_does_not_round_angles():
    butterfly = Butterfly(16)
    expected = butterfly.angles.clone()
    assert butterfly.bfloat16()(torch.randn(16).bfloat16()).dtype == torch.bfloat16
    assert torch.equal(butterfly.angles, expected)


def test_butterfly_rejects_input_of_wrong_width():
    with pytest.raises(ValueError, match="width=16"):
        Butterfly(16)(torch.randn(2, 32))


def test_8_bit_pack_error_is_at_most_half_a_step():
    assert 0 < Angles(64, 8, init_std=10.0).pack().abs().max() <= math.pi / 256 + 1e-5


# The optimal RMS errors for a Gaussian are 0.0975 and 0.0254 standard deviations.
@pytest.mark.parametrize(("bits", "max_relative_error"), [(4, 0.1), (6, 0.027)])
def test_codebook_is_nearly_optimal_for_gaussian_angles(bits, max_relative_error):
    module = Angles(256, 64, init_std=0.2)
    assert module.pack(bits).square().mean().sqrt() < 0.2 * max_relative_error
    assert module.codes.nbytes == 64 * 8 * 128 * bits // 8
    assert len(module.angles.unique()) == 2**bits


@pytest.mark.parametrize("bits", [8, 6, 4])
@pytest.mark.parametrize("width", [2, 7, 10, 64])
def test_hadamard_angles_pack_exactly(bits, width):
    module = Angles(width, 3)
    module.assign((torch.randint(8, module.angle_bias.shape) + 0.5) * math.pi / 2)
    assert module.pack(bits).abs().max() < 1e-5


@pytest.mark.parametrize("bits", [8, 6, 4])
def test_pack_of_packed_angles_only_merges_angle_bias(bits):
    module = Angles(32, 4, packed=True, bits=bits)
    initial_angles = module.angles.detach()
    assert not module.pack().any()
    module.angle_bias.data += 0.5
    module.pack()
    assert not module.angle_bias.any()
    assert (torch.cos(module.angles - initial_angles - 0.5) > 0.999).all()


@pytest.fixture
def released_angles(monkeypatch):
    """Packed angles after a move to a GPU, as which the CPU is treated."""
    monkeypatch.setattr("bmoe_hf.modules.butterfly._should_broadcast_zeros", lambda device: True)
    return Angles(16, 3, packed=True).eval().to("cpu")


def count_bias_bytes(module):
    return module.angle_bias.untyped_storage().nbytes()


def test_zero_bias_takes_no_gpu_memory_in_inference(released_angles):
    with torch.no_grad():
        assert torch.equal(released_angles.angles, released_angles.codes * (math.pi / 128))
    released_angles.requires_grad_(False).train()()
    assert count_bias_bytes(released_angles) == 4


@pytest.mark.parametrize("calls_train", [False, True])
def test_earlier_optimizer_trains_released_bias(released_angles, calls_train):
    optimizer = torch.optim.SGD([released_angles.angle_bias], lr=1.0)
    if calls_train:
        assert count_bias_bytes(released_angles.train()) == 4 * released_angles.codes.numel()
    gradient = torch.randn(released_angles.codes.shape)
    released_angles.angles.backward(gradient)
    optimizer.step()
    optimizer.zero_grad()
    assert torch.equal(released_angles.eval().to("cpu").angle_bias, -gradient)
    released_angles.pack()
    assert count_bias_bytes(released_angles) == 4


def test_released_bias_loads_and_unpacks(released_angles):
    unpacked = copy.deepcopy(released_angles)
    unpacked.unpack()
    assert unpacked.angle_bias.is_contiguous()
    bias = torch.randn(released_angles.codes.shape)
    released_angles.load_state_dict({"angle_bias": bias}, strict=False)
    assert torch.equal(released_angles.angle_bias, bias)


def test_bias_stays_allocated_in_distributed_launch(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    assert _should_broadcast_zeros(torch.device("cuda"))
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert not _should_broadcast_zeros(torch.device("cuda"))
