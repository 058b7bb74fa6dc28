import pytest
import torch

from bmoe_conversion.quantization.matmul import compute_gram_matrix


@pytest.mark.parametrize(("token_count", "width"), [(0, 200), (7, 3), (50, 300)])
def test_gram_matrix_equals_the_full_product(token_count, width):
    inputs = torch.randn(token_count, width)
    torch.testing.assert_close(compute_gram_matrix(inputs, torch.float32), inputs.T @ inputs, rtol=1e-4, atol=1e-4)
