"""Accumulating and factorizing Hessians. As in GPTQ, the Hessian of a linear layer with inputs X is `X.T @ X`."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from bmoe_kernels.trellis_layout import BLOCK_COLUMNS

from .matmul import compute_gram_matrix, get_fast_matmul_dtype

#: The Hessian of a wider matrix is approximated as block-diagonal, so that time and memory grow with the number of
#: weights and not with the cube of the width.
_MAX_BLOCK_SIZE = 4096
#: Attention sinks have thousands of times the norm of other tokens. They are scaled down to this multiple.
_MAX_TOKEN_NORM_RATIO = 6
#: Every token attends to the first, so an error in its key or value shifts them all. In a backbone Hessian it counts
#: as this fraction of its window.
_FIRST_TOKEN_FRACTION = 0.2


def get_block_size(column_count: int) -> int:
    """Return the size of the Hessian's diagonal blocks: a large divisor in whole trellis blocks, or else all."""
    min_block_count = math.ceil(column_count / _MAX_BLOCK_SIZE)
    for block_count in range(min_block_count, 4 * min_block_count):
        if block_count == 1 or column_count % (block_count * BLOCK_COLUMNS) == 0:
            return column_count // block_count
    return column_count


def compute_outlier_weights(inputs: Tensor) -> Tensor:
    """Return factors (T, 1) that clip the row norms of `inputs` (T, N) to a multiple of their upper quartile."""
    norms = inputs.norm(dim=1, keepdim=True, dtype=torch.float32)
    typical_norm = norms.quantile(0.75) if len(inputs) else 0
    max_norm = _MAX_TOKEN_NORM_RATIO * typical_norm
    return torch.where((norms > max_norm) & (typical_norm > 0), max_norm / norms, 1)


def compute_block_hessians(inputs: Tensor) -> Tensor:
    """Return the diagonal blocks (block_count, block_size, block_size) of `inputs.T @ inputs`, for `inputs` (T, N)."""
    blocks = inputs.split(get_block_size(inputs.shape[1]), dim=1)
    return torch.stack([compute_gram_matrix(block, get_fast_matmul_dtype(block.device)) for block in blocks])


def accumulate_input_hessians(
    modules: Iterable[nn.Module], run_forward: Callable[[], object]
) -> dict[nn.Module, Tensor]:
    """Accumulate the Hessian (in_features, in_features) of each `nn.Linear` in `modules` during `run_forward()`.

    Other modules, and those that are never called, are absent from the result.
    """
    hessians: dict[nn.Module, Tensor] = {}
    # Consecutive layers often have the same input, as the query, key and value projections do.
    last_input: Tensor | None = None
    last_hessian = torch.empty(0)

    def accumulate_hessian(module: nn.Module, args: tuple[Tensor, ...]) -> None:
        nonlocal last_input, last_hessian
        if args[0] is not last_input:
            last_input = args[0]
            inputs = last_input.flatten(0, -2)
            inputs = inputs * compute_outlier_weights(inputs)
            if last_input.dim() == 3:  # (window_count, length, in_features)
                length = last_input.shape[1]
                inputs[::length] *= math.sqrt(max(_FIRST_TOKEN_FRACTION * length, 1))
            last_hessian = compute_gram_matrix(inputs, torch.float32)
        hessians[module] = hessians.get(module, 0) + last_hessian

    with ExitStack() as hooks:
        for module in modules:
            if isinstance(module, nn.Linear):
                hooks.enter_context(module.register_forward_pre_hook(accumulate_hessian))
        run_forward()
    return hessians


def normalize_hessians(hessians: Tensor) -> Tensor:
    """Divide each of `hessians` (batch_size, N, N) by its mean diagonal, unless that is zero."""
    mean_diagonal = hessians.diagonal(dim1=1, dim2=2).mean(dim=1)
    return hessians / torch.where(mean_diagonal > 0, mean_diagonal, 1)[:, None, None]


def compute_damped_cholesky(hessians: Tensor, damping: Tensor | float) -> Tensor:
    """Return the lower Cholesky factors of the normalized, damped Hessians.

    Args:
        hessians: Shape (batch_size, block_size, block_size).
        damping: Diagonal increment relative to the mean diagonal, as a scalar or (batch_size, 1). It is increased if
            the factorization fails.

    Raises:
        ValueError: If all three factorization attempts fail.
    """
    damped = normalize_hessians(hessians)
    for increment in (damping, 10 * damping, 1.0):
        damped.diagonal(dim1=1, dim2=2).add_(increment)
        factors, error_codes = torch.linalg.cholesky_ex(damped)
        if not error_codes.any():
            return factors
    raise ValueError("the Hessian cannot be factorized: the activations overflow or are NaN")
