import pytest
import torch

import bmoe_kernels
from bmoe_kernels import Activation, reference
from bmoe_kernels.operands import ACTIVATIONS
from operands import (
    ROTATIONS,
    compute_relative_error,
    make_random_experts,
    make_random_routing,
    map_tensors,
    run_with_gradients,
)

NO_ROTATIONS = dict.fromkeys(ROTATIONS, "none")
CONVERTED_ROTATIONS = NO_ROTATIONS | {"input": "layer", "hidden": "layer"}
BLOCK_OPTIONS = {
    "latent": {"latent": True},
    "ungated": {"gated": False, "stage_count": 3, "codes": True},
    "mixed grids": {"levels": (3, 9, 27), "gains": True, "biases": True, "codes": True},
    "converted": {"levels": (3, 3, 3), "rotations": CONVERTED_ROTATIONS, "codes": True},
    "shared rotations": {"rotations": dict.fromkeys(ROTATIONS, "layer")},
    "scale groups": {"rotations": NO_ROTATIONS, "biases": True, "group_count": 2},
}


def make_inputs(token_count, width):
    """Return tokens and their routing to two of three experts, with some empty slots."""
    return torch.randn(token_count, width), *make_random_routing(token_count, 3, 2, empty_fraction=0.2)


@pytest.fixture
def assert_matches_reference(on_device):
    def compare_outputs(*operands):
        """A value halfway between two int8 codes may round either way, so one token may have a larger error."""
        actual = on_device(bmoe_kernels.experts)(*operands)
        expected = reference.experts(*operands)
        assert compute_relative_error(actual, expected) < 2e-3
        assert sum(compute_relative_error(*rows) > 1e-5 for rows in zip(actual, expected, strict=True)) <= 1

    return compare_outputs


@pytest.mark.parametrize("name", BLOCK_OPTIONS)
def test_sorted_block_matches_reference(assert_matches_reference, select_path, name):
    select_path("matmul")
    assert_matches_reference(*make_inputs(3, 32), make_random_experts(3, 32, 96, **BLOCK_OPTIONS[name]))


@pytest.mark.parametrize("path", ["matvec", "fused matvec"])
@pytest.mark.parametrize("name", ["mixed grids", "converted", "scale groups"])
def test_unsorted_block_matches_reference(assert_matches_reference, select_path, name, path):
    select_path(path)
    expert_index = torch.tensor([[2, 0], [3, 1]])  # Expert 3 does not exist, so its slot is empty.
    block = make_random_experts(3, 32, 32, **BLOCK_OPTIONS[name])
    assert_matches_reference(torch.randn(2, 32), expert_index, torch.rand(2, 2) + 0.1, block)


def test_linear_experts_match_reference(assert_matches_reference):
    assert_matches_reference(*make_inputs(3, 8), make_random_experts(3, 8, 12, linear=True))


@pytest.mark.usefixtures("multi_row_programs")
@pytest.mark.parametrize("name", ["mixed grids", "converted"])
def test_multi_row_programs_match_reference(assert_matches_reference, name):
    assert_matches_reference(*make_inputs(13, 7), make_random_experts(3, 7, 12, **BLOCK_OPTIONS[name]))


@pytest.mark.parametrize("name", ["latent", "mixed grids", "scale groups"])
def test_block_gradients_match_reference(on_device, name):
    operands = (*make_inputs(2, 32), make_random_experts(3, 32, 32, **BLOCK_OPTIONS[name]))
    actual = run_with_gradients(on_device(bmoe_kernels.experts), *operands)
    expected = run_with_gradients(reference.experts, *operands)
    assert all(compute_relative_error(*pair) < 1e-4 for pair in zip(actual, expected, strict=True))


@pytest.mark.parametrize("activation", [*map(Activation, ACTIVATIONS), Activation("silu", 1.702, 1.5, 1.0)], ids=str)
@pytest.mark.parametrize("gated", [False, True])
def test_activation_matches_reference(assert_matches_reference, activation, gated):
    block = make_random_experts(1, 16, 24, rotations=NO_ROTATIONS, gated=gated, activation=activation)
    x = torch.randn(4, 16) * torch.logspace(-1, 2, 4)[:, None]
    assert_matches_reference(x, *make_random_routing(4, 1, 1), block)


@pytest.mark.parametrize(
    ("path", "slots"),
    [("matmul", [1] * 9), ("matmul", [2, -1]), ("matmul", []), ("matvec", [2, -1]), ("fused matvec", [-1, 1, 2])],
    ids=str,
)
def test_unused_experts_and_empty_slots_match_reference(assert_matches_reference, select_path, path, slots):
    select_path(path)
    expert_index = torch.tensor([slots] * 3, dtype=torch.int32)
    routing_weights = torch.where(expert_index == 1, torch.rand(expert_index.shape), torch.nan)
    block = make_random_experts(2, 8, 8, (3, 9), NO_ROTATIONS, biases=True)
    assert_matches_reference(torch.randn(3, 8), expert_index, routing_weights, block)


@pytest.mark.usefixtures("every_path")
def test_invalid_table_entry_gives_nan_and_missing_substrate_gives_zeros(on_device):
    block = make_random_experts(4, 16, 16, (3, 9), NO_ROTATIONS, gated=False)
    block = block._replace(substrate_of=torch.tensor([0, 1, 2, -1]))
    operands = (torch.randn(4, 16), torch.arange(4)[:, None], torch.ones(4, 1), block)
    expected = reference.experts(
        *(tensor[:1] for tensor in operands[:3]), block._replace(substrate_of=torch.zeros(4).long())
    )
    block.down.substrates.table[1, 1] = 2**40
    output = on_device(bmoe_kernels.experts)(*operands)
    assert compute_relative_error(output[:1], expected) < 1e-5
    assert output[1].isnan().all()
    assert not output[2:].any()


@pytest.mark.parametrize("token_count", [1, 700])
def test_sort_pairs_is_stable_by_substrate_and_expert(device, token_count):
    from bmoe_kernels.triton.routing import sort_pairs

    expert_index, _ = make_random_routing(token_count, 5, 3, empty_fraction=0.2)
    substrate_of = torch.tensor([3, 0, 3, 1, 0])
    permutation = sort_pairs(expert_index.to(device), substrate_of.to(device), 4)
    permutation = map_tensors(lambda tensor: tensor.long().cpu(), permutation)
    pair_experts = torch.where((expert_index >= 0) & (expert_index < 5), expert_index, 5).flatten()
    pair_substrates = torch.cat([substrate_of, torch.tensor([4])])[pair_experts]
    order = (pair_substrates * 6 + pair_experts).argsort(stable=True)
    assert torch.equal(permutation.token_index, order // 3)
    assert torch.equal(permutation.expert_index, pair_experts[order])
    assert torch.equal(permutation.sorted_index, order.argsort())
    assert torch.equal(permutation.row_offsets, torch.searchsorted(pair_substrates[order], torch.arange(5)))


def test_output_is_independent_of_batch_splitting(on_device, monkeypatch):
    block = make_random_experts(3, 8, 8, (3, 9), CONVERTED_ROTATIONS)
    operands = (torch.randn(3, 8), *make_random_routing(3, 3, 2), block)
    expected = on_device(bmoe_kernels.experts)(*operands)
    monkeypatch.setattr("bmoe_kernels.triton.block.MAX_INTERMEDIATE_BYTES", 512)
    assert torch.equal(on_device(bmoe_kernels.experts)(*operands), expected)


def test_block_above_max_width_matches_reference(assert_matches_reference, monkeypatch):
    monkeypatch.setattr("bmoe_kernels.triton.backend.MAX_WIDTH", 8)
    assert_matches_reference(*make_inputs(3, 8), make_random_experts(3, 8, 12, (3, 9), codes=True))


def test_strided_operands_match_contiguous_ones(device):
    block = make_random_experts(2, 6, 4, codes=True, gains=True, biases=True, latent=True, gated=False)
    operands = map_tensors(lambda tensor: tensor.to(device), (torch.randn(2, 6), *make_random_routing(2, 2, 1), block))

    def run_strided(*operands):
        return bmoe_kernels.experts(*map_tensors(lambda tensor: torch.stack([tensor] * 2, dim=-1)[..., 0], operands))

    assert torch.equal(run_strided(*operands), bmoe_kernels.experts(*operands))
    actual = run_with_gradients(run_strided, *operands)
    expected = run_with_gradients(bmoe_kernels.experts, *operands)
    assert all(compute_relative_error(*pair) < 1e-6 for pair in zip(actual, expected, strict=True))


@pytest.mark.parametrize(
    ("dtype", "token_count"), [(torch.bfloat16, 1), (torch.bfloat16, 2), (torch.float16, 2), (torch.float64, 2)]
)
def test_block_dtype_matches_reference(on_device, dtype, token_count):
    expert_index, routing_weights = make_random_routing(token_count, 3, 2)
    block = make_random_experts(3, 16, 24, rotations=CONVERTED_ROTATIONS)
    operands = (torch.randn(token_count, 16).to(dtype), expert_index, routing_weights.to(dtype), block)
    actual = on_device(bmoe_kernels.experts)(*operands)
    assert actual.dtype == dtype
    assert compute_relative_error(actual, reference.experts(*operands)) < max(torch.finfo(dtype).eps, 1e-5)


def test_broadcast_angles_match_reference(device):
    x, expert_index, routing_weights, block = map_tensors(
        lambda tensor: tensor.to(device),
        (*make_inputs(1, 6), make_random_experts(3, 6, 8, rotations=NO_ROTATIONS | {"input": "expert"}, codes=True)),
    )
    angles = torch.tensor(0.3, device=device).expand_as(block.theta_in.codes)
    operands = (x, expert_index % 3, routing_weights, block._replace(theta_in=block.theta_in._replace(angles=angles)))
    assert compute_relative_error(bmoe_kernels.experts(*operands), reference.experts(*operands)) < 1e-5
