"""Reduced-precision matrix products, for large intermediate results that only guide quantization."""

import functools

import torch
from torch import Tensor

from bmoe_conversion import _compat

_MIN_GRAM_BLOCK_SIZE = 128
_MAX_GRAM_BLOCK_COUNT = 8


@functools.cache
def get_fast_matmul_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if the device supports it natively (about 3x faster), and otherwise float32."""
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = _compat.cpu_supports_bfloat16()
    return torch.bfloat16 if is_native else torch.float32


def compute_gram_matrix(inputs: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `inputs.T @ inputs` as float32, multiplied in `dtype`. Blocks above the diagonal are copied from below."""
    inputs = inputs.to(dtype)
    width = inputs.shape[1]
    gram = inputs.new_empty(width, width)
    block_size = max(width // _MAX_GRAM_BLOCK_COUNT, _MIN_GRAM_BLOCK_SIZE)
    for start in range(0, width, block_size):
        stop = start + block_size
        torch.mm(inputs[:, start:stop].T, inputs[:, :stop], out=gram[start:stop, :stop])
        gram[:start, start:stop] = gram[start:stop, :start].T
    return gram.float()


def approximate_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` as float32, accurate to about three significant digits."""
    dtype = get_fast_matmul_dtype(left.device)
    return (left.to(dtype) @ right.to(dtype)).float()
