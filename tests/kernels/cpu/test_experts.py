import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bmoe_kernels
from bmoe_kernels import Activation, reference
from bmoe_kernels.operands import ACTIVATIONS, LowRankUpdate
from operands import (
    ROTATIONS,
    compute_relative_error,
    make_random_experts,
    make_random_routing,
    map_tensors,
    run_with_gradients,
)

pytestmark = pytest.mark.usefixtures("thread_count")


def assert_matches_reference(x, expert_index, routing_weights, block):
    """Compare the fused output, and the output and gradients of the training path, with the reference's.

    An activation halfway between two int8 values may round either way, which changes its token by up to about 1/127.
    So 90% of the tokens must agree to float32 precision, and the whole output to a fraction of that step.
    """
    operands = (x, expert_index, routing_weights, block)
    expected_output, *expected_gradients = run_with_gradients(reference.experts, *operands)
    training_output, *actual_gradients = run_with_gradients(bmoe_kernels.experts, *operands)
    for output in (bmoe_kernels.experts(*operands), training_output):
        assert compute_relative_error(output, expected_output) < 2e-3
        token_errors = [compute_relative_error(*rows) for rows in zip(output, expected_output, strict=True)]
        assert sum(error > 1e-5 for error in token_errors) <= math.ceil(len(x) / 10)
    for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
        assert compute_relative_error(actual, expected) < 2e-3


@pytest.mark.parametrize("token_count", [0, 1, 5, 200])
@pytest.mark.parametrize(
    "options",
    [
        {"latent": True},
        {"gated": False, "stage_count": 3},
        {"linear": True, "levels": (3, 9), "codes": True, "gains": True},
        {"linear": True, "rotations": {"up": "layer"}, "latent": True},
        {"levels": (3, 9, 27), "gains": True, "biases": True, "codes": True},
        {"levels": (9,) * 6, "rotations": dict.fromkeys(ROTATIONS, "layer"), "latent": True},
        {"rotations": {"output": "layer"}, "biases": True},
        {"rotations": dict.fromkeys(ROTATIONS, "none"), "group_count": 2},
    ],
    ids=str,
)
def test_experts_output_and_gradients_match_reference(token_count, options):
    block = make_random_experts(6, 64, 96, **options)
    x = torch.randn(token_count, 64)
    assert_matches_reference(x, *make_random_routing(token_count, 6, 3, empty_fraction=0.2), block)


@pytest.mark.parametrize("token_count", [0, 1, 200])
@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ({"gains": True, "biases": True}, {("gate", "up"): 3, ("down",): 5, ("up",): 2}),
        ({"rotations": dict.fromkeys(ROTATIONS, "layer")}, {("down",): 1}),
        ({"gated": False}, {("up",): 9, ("down",): 4}),
        ({"linear": True}, {("up",): 2}),
    ],
    ids=str,
)
def test_low_rank_updates_match_reference(token_count, options, ranks):
    block = make_random_experts(6, 40, 72, **options)
    updates = []
    for projections, rank in ranks.items():
        row_count, column_count = (40, 72) if projections == ("down",) else (72 * len(projections), 40)
        left = 0.2 * torch.randn(6, row_count, rank)
        updates.append(LowRankUpdate(projections, left, 0.2 * torch.randn(6, rank, column_count)))
    operands = (torch.randn(token_count, 40), *make_random_routing(token_count, 6, 3, empty_fraction=0.2), block)
    with torch.no_grad():
        actual = bmoe_kernels.experts(*operands, updates=updates)
    assert compute_relative_error(actual, reference.experts(*operands, updates=updates)) < 2e-3


@pytest.mark.parametrize("right_shape", [(5, 2, 40), (6, 3, 40), (6, 2, 39)])
def test_misshapen_update_is_rejected(right_shape):
    update = LowRankUpdate(("up",), torch.zeros(6, 72, 2), torch.zeros(right_shape))
    operands = (torch.randn(2, 40), *make_random_routing(2, 6, 3), make_random_experts(6, 40, 72))
    with torch.no_grad(), pytest.raises(ValueError, match="factor of up must be"):
        bmoe_kernels.experts(*operands, updates=[update])


@given(
    st.tuples(st.integers(1, 9), st.integers(4, 70), st.integers(4, 70)),
    st.integers(0, 20),
    st.fixed_dictionaries(dict.fromkeys(ROTATIONS, st.sampled_from(["expert", "layer", "none"]))),
    st.fixed_dictionaries(dict.fromkeys(["codes", "gated", "gains", "biases", "latent", "linear"], st.booleans())),
    st.lists(st.sampled_from([3, 9, 27]), min_size=1, max_size=3),
)
def test_experts_match_reference_for_random_blocks(sizes, token_count, rotations, flags, levels):
    torch.manual_seed(0)
    expert_count, width, expert_width = sizes
    block = make_random_experts(expert_count, width, expert_width, levels, rotations, **flags)
    x = torch.randn(token_count, width)
    assert_matches_reference(x, *make_random_routing(token_count, expert_count, 2, empty_fraction=0.2), block)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", [*map(Activation, ACTIVATIONS), Activation("silu", 1.702, 1.5, 1.0)], ids=str)
def test_experts_match_reference_for_each_activation(activation, gated):
    block = make_random_experts(3, 24, 40, gated=gated, activation=activation)
    x = torch.randn(20, 24) * torch.logspace(-1, 2, 20)[:, None]
    assert_matches_reference(x, *make_random_routing(20, 3, 2), block)


@pytest.mark.parametrize("token_experts", [[4, 4], [8, -1], []], ids=["one expert", "masked", "no slots"])
def test_experts_without_tokens_match_reference(token_experts):
    expert_index = torch.tensor([token_experts] * 3, dtype=torch.int32)
    block = make_random_experts(8, 24, 40, (3, 9), biases=True, latent=True)
    assert_matches_reference(torch.randn(3, 24), expert_index, torch.rand(expert_index.shape), block)


def test_experts_output_is_independent_of_batch_and_thread_count(thread_count):
    block = make_random_experts(6, 64, 96, (3, 9))
    x = torch.randn(300, 64)
    expert_index, routing_weights = make_random_routing(300, 6, 3)
    batch_output = bmoe_kernels.experts(x, expert_index, routing_weights, block)
    torch.set_num_threads(2 if thread_count == 1 else 1)
    token_outputs = [
        bmoe_kernels.experts(x[None, token], expert_index[None, token], routing_weights[None, token], block)
        for token in range(300)
    ]
    torch.set_num_threads(thread_count)
    assert torch.equal(batch_output, torch.cat(token_outputs))


def test_experts_support_concurrent_calls():
    block = make_random_experts(4, 64, 96)
    routing = make_random_routing(90, 4, 2)
    batches = torch.randn(16, 90, 64)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda x: bmoe_kernels.experts(x, *routing, block), batches))
    for x, output in zip(batches, outputs, strict=True):
        assert torch.equal(output, bmoe_kernels.experts(x, *routing, block))


def test_experts_accept_noncontiguous_operands():
    x = torch.randn(5, 24)
    routing = make_random_routing(5, 4, 2)
    operands = (x, *routing, make_random_experts(4, 24, 40, codes=True, gains=True))
    strided_operands = map_tensors(lambda tensor: torch.stack([tensor, tensor], dim=-1)[..., 0], operands)
    assert torch.equal(bmoe_kernels.experts(*strided_operands), bmoe_kernels.experts(*operands))
    actual_results = run_with_gradients(bmoe_kernels.experts, *strided_operands)
    expected_results = run_with_gradients(bmoe_kernels.experts, *operands)
    assert all(map(torch.equal, actual_results, expected_results))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_experts_compute_in_float32_and_cast_once(dtype):
    x = torch.randn(5, 24).to(dtype)
    expert_index, routing_weights = make_random_routing(5, 4, 2)
    routing_weights = routing_weights.to(dtype)
    block = make_random_experts(4, 24, 40)
    expected = bmoe_kernels.experts(x.float(), expert_index, routing_weights.float(), block).to(dtype)
    assert torch.equal(bmoe_kernels.experts(x, expert_index, routing_weights, block), expected)


def test_experts_reject_out_of_range_substrate_index():
    block = make_random_experts(2, 8, 8)._replace(substrate_of=torch.tensor([0, 1]))
    with pytest.raises(ValueError, match=r"substrate_of .* does not exist"):
        bmoe_kernels.experts(torch.randn(1, 8), *make_random_routing(1, 2, 1), block)
