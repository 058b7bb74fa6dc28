"""Experts with float32 matmuls, which no fused kernel computes.

They run the composition in `reference` on the device's `rotate` and `multiply` ops, and are differentiable.
"""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from . import checks, ops, reference
from .operands import Experts, LowRankUpdate, Substrates
from .reference.matmul import apply_scales, apply_straight_through, multiply_floats


def dequantize_substrates(substrates: Substrates, column_count: int) -> Tensor:
    """Return the matrices (S, rows, column_count). If `packed_weights` is empty, they are the latent weights."""
    packed_weights, table, scales, latent = substrates
    if latent is not None and not len(packed_weights):
        return latent
    unscaled = ops.dequantize_unscaled(packed_weights, table, scales.detach(), column_count)
    if latent is not None:
        unscaled = apply_straight_through(unscaled, latent)
    return apply_scales(unscaled, scales)


def _multiply_segments(x: Tensor, substrates: Substrates, row_offsets: Tensor, quantize_activations: bool) -> Tensor:
    if quantize_activations and len(substrates.packed_weights):
        return ops.multiply(x, substrates, row_offsets)
    return multiply_floats(x, dequantize_substrates(substrates, x.shape[1]), row_offsets, quantize_activations)


def run_float_experts(
    x: Tensor,
    expert_index: Tensor,
    routing_weights: Tensor,
    block: Experts,
    quantize_activations: bool,
    updates: Sequence[LowRankUpdate] = (),
) -> Tensor:
    """Compute `reference.experts` with unquantized activations, unquantized substrates, or both.

    Raises:
        ValueError: If an operand has the wrong shape, dtype or device.
    """
    checks.check_experts(x, expert_index, routing_weights, block)
    multiply = partial(_multiply_segments, quantize_activations=quantize_activations)
    return reference.experts(x, expert_index, routing_weights, block, ops.rotate, multiply, updates)
