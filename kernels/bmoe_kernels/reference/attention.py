"""Softmax attention with grouped queries and sinks, and the 8-bit format of a KV cache."""

import math

import torch
from torch import Tensor

from ..layout import ACTIVATION_MAX, KV_SCALE_BYTES
from .butterfly import make_hadamard_angles, rotate

_MIN_ABSMAX = 1e-30


def attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, sinks: Tensor | None = None
) -> Tensor:
    """Compute scaled dot-product attention. The result of a query that attends to no key is zero.

    Args:
        queries: Shape (B, H * G, L, key_dim). Each key head has G consecutive query heads.
        keys: Shape (B, H, S, key_dim).
        values: Shape (B, H, S, value_dim).
        mask: Shape (B, 1, L, S), true at the keys to attend to.
        scale: The factor of the scores.
        sinks: Shape (H * G,). A score for each query head that takes part in the softmax, and has no value.

    Returns:
        Shape (B, L, H * G, value_dim).
    """
    group_size = queries.shape[1] // keys.shape[1]
    scores = scale * queries @ keys.repeat_interleave(group_size, dim=1).mT
    scores = scores.masked_fill(~mask, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    probabilities = scores.softmax(dim=-1)[..., : keys.shape[2]].masked_fill(~mask, 0)
    return (probabilities @ values.repeat_interleave(group_size, dim=1)).transpose(1, 2)


def _apply_hadamard(states: Tensor, transpose: bool) -> Tensor:
    angles = make_hadamard_angles(states.shape[-1], states.device)
    return rotate(states.flatten(0, -2).float(), angles, transpose=transpose).view(states.shape)


def quantize_kv_states(states: Tensor) -> Tensor:
    """Return int8 rows (..., head_dim + 4): the codes of each row after a Hadamard rotation, and its float32 scale."""
    rotated = _apply_hadamard(states, transpose=True)
    absmax = rotated.abs().amax(dim=-1, keepdim=True).clamp(min=_MIN_ABSMAX)
    codes = (rotated * (ACTIVATION_MAX / absmax)).round().to(torch.int8)
    return torch.cat([codes, (absmax / ACTIVATION_MAX).view(torch.int8)], dim=-1)


def dequantize_kv_states(rows: Tensor) -> Tensor:
    """Return the float32 states (..., head_dim) of a result of `quantize_kv_states`."""
    scales = rows[..., -KV_SCALE_BYTES:].flatten().clone().view(torch.float32).view(*rows.shape[:-1], 1)
    return _apply_hadamard(rows[..., :-KV_SCALE_BYTES] * scales, transpose=False)
