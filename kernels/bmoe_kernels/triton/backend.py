"""The backend's entry points. `reference` specifies each function, and `checks` has validated shapes and dtypes.

No function reads a tensor's values on the host, so CUDA graphs can capture all of them. An out-of-range index can
therefore raise no error: it accesses no memory, and the rows that depend on it become NaN.
"""

import torch
import triton.language as tl
from torch import Tensor

from .. import reference
from ..operands import Experts, Rotation, Substrates
from ..trellis_layout import is_trellis_table
from . import gradients, wide_rows
from .block import run_experts_block
from .butterfly import MAX_WIDTH, NO_ROTATION, RotationParams, make_hadamard_params, make_rotation_params
from .matmul import MatmulConfig, allocate_matmul_input, multiply_matrices, run_tuned_matmul
from .matvec import multiply_vectors
from .packing import dequantize_packed
from .quantization import QuantizedRows, allocate_quantized_rows, make_column_layout
from .row_transform import RowExperts, RowSource, RowTransform, apply_row_transform, rotate_rows_backward
from .trellis import dequantize_trellis

#: A linear layer uses matrix-vector products for up to this many input rows.
MAX_MATVEC_ROWS = 2


def _make_row_experts(angles: Tensor, rotation_index: Tensor | None) -> RowExperts | None:
    if rotation_index is None or len(angles) == 1:
        return None
    return RowExperts(rotation_index.contiguous(), tl.constexpr(len(angles)))


def rotate(x: Tensor, angles: Tensor, rotation_index: Tensor | None, transpose: bool) -> Tensor:
    if x.shape[1] > MAX_WIDTH:
        return wide_rows.rotate_by_stage(x, angles, rotation_index, transpose).to(x.dtype)
    rotation = make_rotation_params(Rotation(angles))
    if transpose:
        transform = RowTransform(RowSource(x.contiguous()), theta=rotation)
    else:
        transform = RowTransform(RowSource(x.contiguous(), phi=rotation))
    output = x.new_empty(x.shape)
    apply_row_transform(transform, output, _make_row_experts(angles, rotation_index))
    return output


def rotate_backward(
    y: Tensor, grad_output: Tensor, angles: Tensor, rotation_index: Tensor | None, transpose: bool
) -> tuple[Tensor, Tensor]:
    rotation = make_rotation_params(Rotation(angles))
    if rotation is NO_ROTATION or y.shape[1] > MAX_WIDTH or torch.are_deterministic_algorithms_enabled():
        grad_input, grad_angles = wide_rows.rotate_backward_by_stage(y, grad_output, angles, rotation_index, transpose)
        return grad_input.to(y.dtype), grad_angles
    grad_output = grad_output.to(y.dtype).contiguous()
    row_experts = _make_row_experts(angles, rotation_index)
    grad_angles = angles.new_zeros(angles.shape)
    grad_input = rotate_rows_backward(y.contiguous(), grad_output, rotation, row_experts, transpose, grad_angles)
    return grad_input, grad_angles


def _quantize_rows(x: Tensor, output: QuantizedRows, theta: RotationParams = NO_ROTATION) -> None:
    if theta is NO_ROTATION:
        wide_rows.quantize_rows(x.contiguous(), output)
    else:
        apply_row_transform(RowTransform(RowSource(x.contiguous()), theta=theta), output)


def _rotate_and_multiply(
    x: Tensor, substrates: Substrates, row_offsets: Tensor | None, theta: RotationParams
) -> Tensor:
    input_count, column_count = x.shape

    def quantize_and_multiply(config: MatmulConfig) -> Tensor:
        quantized = allocate_matmul_input(input_count, column_count, substrates, config)
        _quantize_rows(x, quantized, theta)
        return multiply_matrices(quantized, [substrates], row_offsets, config, x.dtype)[0]

    return run_tuned_matmul(quantize_and_multiply, input_count, column_count, [substrates])


def multiply(x: Tensor, substrates: Substrates, row_offsets: Tensor) -> Tensor:
    return _rotate_and_multiply(x, substrates, row_offsets.contiguous(), NO_ROTATION)


def multiply_backward_weight(grad_output: Tensor, x: Tensor, row_offsets: Tensor) -> Tensor:
    """Return `grad_output^T x` over each substrate's rows, (S, rows, columns), with `x` quantized as in `multiply`."""
    columns = make_column_layout(x.shape[1], 1, gradients.MAX_CHUNK_SIZE)
    quantized = allocate_quantized_rows(len(x), columns, x.device)
    _quantize_rows(x, quantized)
    return gradients.compute_weight_gradient(grad_output, quantized, row_offsets)


def dequantize_unscaled(substrates: Substrates, column_count: int) -> Tensor:
    dequantize = dequantize_trellis if is_trellis_table(substrates.table) else dequantize_packed
    return dequantize(substrates, column_count)


def linear(x: Tensor, substrates: Substrates) -> Tensor:
    if x.shape[1] > MAX_WIDTH:
        return reference.linear(x, substrates, rotate, multiply)
    hadamard = make_hadamard_params(x.shape[1])
    if 0 < len(x) <= MAX_MATVEC_ROWS:
        transform = RowTransform(RowSource(x.contiguous()), theta=hadamard)
        return multiply_vectors(transform, [substrates], None, x.dtype)[0]
    return _rotate_and_multiply(x, substrates, None, hadamard)


def experts(x: Tensor, expert_index: Tensor, routing_weights: Tensor, block: Experts) -> Tensor:
    expert_width = block.up.substrates.scales.shape[1]
    output_width = block.output_projection.substrates.scales.shape[1]
    if block.down is None or max(x.shape[1], expert_width, output_width) > MAX_WIDTH:
        return reference.experts(x, expert_index, routing_weights, block, rotate, multiply)
    return run_experts_block(x, expert_index, routing_weights, block)
