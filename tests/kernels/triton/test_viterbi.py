import pytest
import torch

from bmoe_kernels import reference, search_trellis
from bmoe_kernels.trellis_layout import MAX_RATE


@pytest.mark.parametrize(
    ("rates", "length", "commit_count"), [(range(1, MAX_RATE + 1), 16, 16), ([3], 136, 72)], ids=str
)
def test_search_matches_reference(device, rates, length, commit_count):
    rates = torch.tensor(rates)
    targets = torch.randn(len(rates), length) * 2.0 ** (rates[:, None] - 1)
    operands = (targets, torch.rand(len(rates), 16) + 0.5, rates, torch.randint(256, rates.shape, dtype=torch.uint8))
    device_operands = [operand.to(device, copy=True) for operand in operands]
    actual = (*search_trellis(*device_operands, commit_count), device_operands[-1])
    expected = (*reference.search_trellis(*operands, commit_count), operands[-1])
    assert all(torch.equal(result.cpu(), other) for result, other in zip(actual, expected, strict=True))
