import torch
import torch.nn.functional as F

from bmoe_kernels import reference
from operands import compute_relative_error


def test_attention_matches_sdpa_with_sink_as_extra_key():
    queries = torch.randn(2, 6, 5, 8)
    keys, values = torch.randn(2, 2, 3, 7, 8)
    mask = torch.rand(2, 1, 5, 7) < 0.4
    sinks = torch.randn(6)
    biases = torch.cat([mask.float().log().expand(-1, 6, -1, -1), sinks.view(6, 1, 1).expand(2, 6, 5, 1)], dim=-1)
    padded = [F.pad(states, (0, 0, 0, 1)) for states in (keys, values)]
    expected = F.scaled_dot_product_attention(queries, *padded, biases, scale=0.3, enable_gqa=True)
    torch.testing.assert_close(reference.attention(queries, keys, values, mask, 0.3, sinks), expected.transpose(1, 2))


def test_8_bit_states_are_accurate_beside_an_outlier_feature():
    states = torch.randn(2, 3, 50, 64)
    states[..., 7] = 100
    rows = reference.quantize_kv_states(states)
    assert rows.shape == (2, 3, 50, 68)
    # Without the rotation, the error would be 0.018.
    assert compute_relative_error(reference.dequantize_kv_states(rows), states) < 0.004
    assert not reference.dequantize_kv_states(reference.quantize_kv_states(torch.zeros(1, 8))).any()
