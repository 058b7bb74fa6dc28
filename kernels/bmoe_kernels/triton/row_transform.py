"""The operations on a row between two matmuls, in one kernel: phi, gain, bias, activation, theta and quantization."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import Activation
from .butterfly import (
    NO_ROTATION,
    RotationParams,
    apply_butterfly,
    broadcast_to_rows,
    broadcast_to_slots,
    count_slots,
    disable_vectorization,
    locate_coordinates,
    prefetch_angles,
    stack_rows,
    unstack_rows,
)
from .launching import WARP_SIZE, ceil_div, launch_kernel
from .quantization import (
    QuantizedRows,
    compute_abs_bits,
    compute_code_offset,
    compute_row_scales,
    locate_row_codes,
    quantize_values,
)

#: Up to this many rows cannot occupy a GPU, so each gets its own program, with more threads and with prefetching.
MAX_LATENCY_BOUND_ROWS = 256


class RowSource(NamedTuple):
    """The rows `gain_i * B(phi_i) row + bias_i`, where i is the row's expert. All tensors are contiguous."""

    rows: Tensor | None  # (row_count, N); None only in NO_GATE
    phi: RotationParams = NO_ROTATION
    gain: Tensor | None = None  # (E, N)
    bias: Tensor | None = None  # (E, N)
    # Inside a loop, Triton 3.6 replaces the constants of a nested tuple with None, unless another constant follows it.
    trailing_constant: None = None


NO_GATE = RowSource(None)
_IDENTITY = Activation("identity")


class RowTransform(NamedTuple):
    """The rows `B(theta_i)^T activation(gate, up)`, where i is the row's expert."""

    up: RowSource
    gate: RowSource = NO_GATE
    activation: Activation = _IDENTITY
    theta: RotationParams = NO_ROTATION

    @property
    def source_rows(self) -> Tensor:
        assert self.up.rows is not None
        return self.up.rows

    def depends_on_expert(self) -> bool:
        has_vectors = any(source.gain is not None or source.bias is not None for source in (self.gate, self.up))
        return has_vectors or any(rotation.stride.value for rotation in (self.theta, self.gate.phi, self.up.phi))


class RowExperts(NamedTuple):
    """The expert whose angles, gain and bias each row uses. Consecutive rows of one expert share work."""

    expert_index: Tensor  # (P,)
    expert_count: tl.constexpr


class TransformParams(NamedTuple):
    """A `RowTransform` and its output as a kernel argument. Exactly one of the two outputs is set."""

    gate: RowSource
    up: RowSource
    gather_index: Tensor | None  # (P,): the source row of each output row
    repeat_count: tl.constexpr  # without `gather_index`, the output rows per source row
    activation: Activation  # with constexpr fields
    theta: RotationParams
    output: Tensor | None
    quantized_output: QuantizedRows | None
    prefetch: tl.constexpr


class RotateBackwardParams(NamedTuple):
    y: Tensor
    grad_output: Tensor
    rotation: RotationParams
    output: Tensor  # the gradient of the rotation's input
    grad_angles: Tensor
    transpose: tl.constexpr


@triton.jit
def _apply_activation(gate: tl.tensor, up: tl.tensor, activation: Activation) -> tl.tensor:
    x = up if gate is None else gate
    if activation.limit is not None:
        x = tl.minimum(x, activation.limit, tl.PropagateNan.ALL)
        up = tl.clamp(up, -activation.limit, activation.limit, tl.PropagateNan.ALL)
    if activation.name == "silu":
        x *= tl.sigmoid(x * activation.slope)
    elif activation.name == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif activation.name == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif activation.name != "identity":
        x = tl.maximum(x, 0.0, tl.PropagateNan.ALL)
        if activation.name == "relu2":
            x *= x
    return x if gate is None else x * (up + activation.shift)


@triton.jit
def _load_rows(
    row_pointers: tl.tensor,
    row_mask: tl.tensor,
    WIDTH: tl.constexpr,
    SLOT_COUNT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tuple:
    """Return the `left` and `right` vectors of `butterfly`, in float32."""
    slot = tl.arange(0, row_pointers.shape[0] * SLOT_COUNT) % SLOT_COUNT
    mask = broadcast_to_slots(row_mask, SLOT_COUNT)
    base = broadcast_to_slots(row_pointers, SLOT_COUNT)
    left_pointers, right_pointers, left_mask, right_mask = locate_coordinates(base, slot, WIDTH, INTERLEAVED)
    left = tl.load(disable_vectorization(left_pointers), mask & left_mask, other=0.0)
    right = tl.load(disable_vectorization(right_pointers), mask & right_mask, other=0.0)
    return left.to(tl.float32), right.to(tl.float32)


@triton.jit
def _store_rows(
    row_pointers: tl.tensor,
    row_mask: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    WIDTH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    SLOT_COUNT: tl.constexpr = left.shape[0] // row_pointers.shape[0]
    slot = tl.arange(0, left.shape[0]) % SLOT_COUNT
    mask = broadcast_to_slots(row_mask, SLOT_COUNT)
    base = broadcast_to_slots(row_pointers, SLOT_COUNT)
    left_pointers, right_pointers, left_mask, right_mask = locate_coordinates(base, slot, WIDTH, INTERLEAVED)
    tl.store(disable_vectorization(left_pointers), left, mask & left_mask)
    tl.store(disable_vectorization(right_pointers), right, mask & right_mask)


@triton.jit
def _store_quantized_rows(
    output: QuantizedRows,
    row: tl.tensor,
    row_mask: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    WIDTH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    ROW_COUNT: tl.constexpr = row.shape[0]
    SLOT_COUNT: tl.constexpr = left.shape[0] // ROW_COUNT
    slot = tl.arange(0, ROW_COUNT * SLOT_COUNT) % SLOT_COUNT
    left_column, right_column, left_mask, right_mask = locate_coordinates(0, slot, WIDTH, INTERLEAVED)
    left = tl.where(left_mask, left, 0.0)
    right = tl.where(right_mask, right, 0.0)
    abs_bits = tl.maximum(compute_abs_bits(left), compute_abs_bits(right))
    inverse_scale, scale = compute_row_scales(tl.max(abs_bits.reshape(ROW_COUNT, SLOT_COUNT), 1))
    left_codes = quantize_values(left, broadcast_to_slots(inverse_scale, SLOT_COUNT))
    right_codes = quantize_values(right, broadcast_to_slots(inverse_scale, SLOT_COUNT))
    base = broadcast_to_slots(locate_row_codes(output, row), SLOT_COUNT)
    mask = broadcast_to_slots(row_mask, SLOT_COUNT)
    left_pointers = base + compute_code_offset(left_column, output.columns)
    tl.store(disable_vectorization(left_pointers), left_codes, mask & left_mask)
    right_pointers = base + compute_code_offset(right_column, output.columns)
    tl.store(disable_vectorization(right_pointers), right_codes, mask & right_mask)
    tl.store(output.scales + row, scale, row_mask)
    tl.store(output.code_sums + row, tl.sum((left_codes + right_codes).reshape(ROW_COUNT, SLOT_COUNT), 1), row_mask)


@triton.jit
def _load_expert_vector(
    vectors: tl.tensor, expert: tl.tensor, ROW_COUNT: tl.constexpr, WIDTH: tl.constexpr, SLOT_COUNT: tl.constexpr
) -> tuple:
    """Return row `expert` of `vectors` (E, WIDTH) in split-half order, broadcast to `ROW_COUNT` rows."""
    row_pointer = vectors + expert.to(tl.int64) * WIDTH + tl.arange(0, 1)
    left, right = _load_rows(row_pointer, tl.full((1,), True, tl.int1), WIDTH, SLOT_COUNT, INTERLEAVED=False)
    return broadcast_to_rows(left, ROW_COUNT), broadcast_to_rows(right, ROW_COUNT)


@triton.jit
def _evaluate_source(
    source: RowSource,
    row: tl.tensor,
    row_mask: tl.tensor,
    expert: tl.tensor,
    WIDTH: tl.constexpr,
    SLOT_COUNT: tl.constexpr,
) -> tuple:
    """Return the rows of `source`, in split-half order."""
    HAS_PHI: tl.constexpr = source.phi.stage_count > 0
    left, right = _load_rows(source.rows + row.to(tl.int64) * WIDTH, row_mask, WIDTH, SLOT_COUNT, INTERLEAVED=HAS_PHI)
    if HAS_PHI:
        left, right = apply_butterfly(left, right, source.phi, expert, None, WIDTH, SLOT_COUNT, TRANSPOSE=False)
    if source.gain is not None:
        left_gain, right_gain = _load_expert_vector(source.gain, expert, row.shape[0], WIDTH, SLOT_COUNT)
        left *= left_gain
        right *= right_gain
    if source.bias is not None:
        left_bias, right_bias = _load_expert_vector(source.bias, expert, row.shape[0], WIDTH, SLOT_COUNT)
        left += left_bias
        right += right_bias
    return left, right


@triton.jit
def _load_row_experts(
    row_experts: RowExperts,
    row: tl.tensor,
    row_count: tl.tensor,
    output: tl.tensor,
    WIDTH: tl.constexpr,
    SLOT_COUNT: tl.constexpr,
) -> tl.tensor:
    """Return each row's expert, or E if it is out of range. A kernel cannot raise, so that row of `output` gets NaN."""
    expert = tl.load(row_experts.expert_index + row, row < row_count, other=-1)
    is_valid = (expert >= 0) & (expert < row_experts.expert_count)
    if output is not None:
        is_invalid = (row < row_count) & ~is_valid
        if tl.max(is_invalid.to(tl.int32)) > 0:
            nan = tl.full((row.shape[0] * SLOT_COUNT,), float("nan"), tl.float32)
            _store_rows(output + row * WIDTH, is_invalid, nan, nan, WIDTH, INTERLEAVED=False)
    return tl.where(is_valid, expert, row_experts.expert_count).to(tl.int32)


@triton.jit
def transform_rows(
    params: TransformParams,
    source_row: tl.tensor,
    output_row: tl.tensor,
    row_mask: tl.tensor,
    expert: tl.tensor,
    WIDTH: tl.constexpr,
    SLOT_COUNT: tl.constexpr,
) -> None:
    """Compute and store rows `output_row` (R,) from rows `source_row` (R,), all for the scalar `expert`."""
    HAS_THETA: tl.constexpr = params.theta.stage_count > 0
    if params.prefetch:
        prefetch_angles(params.gate.phi, expert, WIDTH)
        prefetch_angles(params.up.phi, expert, WIDTH)
        prefetch_angles(params.theta, expert, WIDTH)
    if params.gate.rows is not None:
        left_gate, right_gate = _evaluate_source(params.gate, source_row, row_mask, expert, WIDTH, SLOT_COUNT)
    left, right = _evaluate_source(params.up, source_row, row_mask, expert, WIDTH, SLOT_COUNT)
    if params.gate.rows is not None:
        left = _apply_activation(left_gate, left, params.activation)
        right = _apply_activation(right_gate, right, params.activation)
    else:
        left = _apply_activation(None, left, params.activation)
        right = _apply_activation(None, right, params.activation)
    if HAS_THETA:
        left, right = apply_butterfly(left, right, params.theta, expert, None, WIDTH, SLOT_COUNT, TRANSPOSE=True)
    if params.output is not None:
        _store_rows(params.output + output_row * WIDTH, row_mask, left, right, WIDTH, INTERLEAVED=HAS_THETA)
    else:
        _store_quantized_rows(params.quantized_output, output_row, row_mask, left, right, WIDTH, INTERLEAVED=HAS_THETA)


@triton.jit
def _gather_and_transform_rows(
    params: TransformParams,
    row: tl.tensor,
    row_mask: tl.tensor,
    expert: tl.tensor,
    WIDTH: tl.constexpr,
    SLOT_COUNT: tl.constexpr,
) -> None:
    if params.gather_index is None:
        source_row = row // params.repeat_count
    else:
        source_row = tl.load(params.gather_index + row, row_mask, other=0)
    transform_rows(params, source_row, row, row_mask, expert, WIDTH, SLOT_COUNT)


@triton.jit
def _backpropagate_rows(
    params: RotateBackwardParams,
    row: tl.tensor,
    row_mask: tl.tensor,
    expert: tl.tensor,
    WIDTH: tl.constexpr,
    SLOT_COUNT: tl.constexpr,
) -> None:
    left, right = _load_rows(params.y + row * WIDTH, row_mask, WIDTH, SLOT_COUNT, params.transpose)
    grad_left, grad_right = _load_rows(params.grad_output + row * WIDTH, row_mask, WIDTH, SLOT_COUNT, params.transpose)
    # The values and their gradients need the same inverse rotation, so they are processed as twice as many rows.
    left = stack_rows(left, grad_left)
    right = stack_rows(right, grad_right)
    left, right = apply_butterfly(
        left, right, params.rotation, expert, params.grad_angles, WIDTH, SLOT_COUNT, not params.transpose
    )
    grad_left = unstack_rows(left)[1]
    grad_right = unstack_rows(right)[1]
    _store_rows(params.output + row * WIDTH, row_mask, grad_left, grad_right, WIDTH, not params.transpose)


@triton.jit
def _process_rows_by_expert(
    process_rows: tl.constexpr,
    params: TransformParams,
    row_experts: RowExperts,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    SLOT_COUNT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """Call `process_rows` on this program's rows, once for each distinct expert among them."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    if row_experts is None:
        row_mask = row < row_count if BLOCK_ROWS > 1 else tl.full((1,), True, tl.int1)
        process_rows(params, row, row_mask, tl.zeros((), tl.int32), WIDTH, SLOT_COUNT)
    else:
        experts = _load_row_experts(row_experts, row, row_count, params.output, WIDTH, SLOT_COUNT)
        expert = tl.min(experts)
        if BLOCK_ROWS > 1:
            while expert < row_experts.expert_count:
                process_rows(params, row, experts == expert, expert, WIDTH, SLOT_COUNT)
                expert = tl.min(tl.where(experts > expert, experts, row_experts.expert_count))
        elif expert < row_experts.expert_count:
            process_rows(params, row, tl.full((1,), True, tl.int1), expert, WIDTH, SLOT_COUNT)


# A kernel's parameter cannot be named `params`, which Triton's generated launcher uses for a local variable.
@triton.jit(do_not_specialize=["row_count"])
def transform_kernel(
    row_params: TransformParams,
    row_experts: RowExperts,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    SLOT_COUNT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    _process_rows_by_expert(
        _gather_and_transform_rows, row_params, row_experts, row_count, WIDTH, SLOT_COUNT, BLOCK_ROWS
    )


@triton.jit(do_not_specialize=["row_count"])
def rotate_backward_kernel(
    row_params: RotateBackwardParams,
    row_experts: RowExperts,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    SLOT_COUNT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    _process_rows_by_expert(_backpropagate_rows, row_params, row_experts, row_count, WIDTH, SLOT_COUNT, BLOCK_ROWS)


def _launch_row_kernel(
    kernel: triton.KernelInterface,
    params: TransformParams | RotateBackwardParams,
    row_experts: RowExperts | None,
    row_count: int,
    source_rows: Tensor,
    live_copy_count: int,
) -> None:
    """Launch `kernel` for `row_count` output rows, of each of which it holds `live_copy_count` copies in registers."""
    width = source_rows.shape[1]
    slot_count = count_slots(width)
    is_latency_bound = row_count <= MAX_LATENCY_BOUND_ROWS
    slots_per_warp = 32 if is_latency_bound else 128
    warp_count = min(max(slot_count // slots_per_warp, 1), 16)
    rows_per_expert = row_count if row_experts is None else row_count // row_experts.expert_count.value
    block_rows = 1
    if not is_latency_bound and rows_per_expert >= 8:
        # With 16 warps a thread has 128 registers, and with fewer it has 255.
        slots_per_thread = 8 if warp_count == 16 else 16
        slot_capacity = WARP_SIZE * warp_count * slots_per_thread
        block_rows = max(min(slot_capacity // (slot_count * live_copy_count), 4), 1)
    launch_kernel(
        kernel,
        ceil_div(row_count, block_rows),
        source_rows.device,
        params,
        row_experts,
        row_count,
        width,
        slot_count,
        block_rows,
        warp_count=warp_count,
    )


def make_transform_params(
    transform: RowTransform,
    output: Tensor | QuantizedRows,
    *,
    prefetch: bool,
    gather_index: Tensor | None = None,
    repeat_count: int = 1,
) -> TransformParams:
    return TransformParams(
        gate=transform.gate,
        up=transform.up,
        gather_index=gather_index,
        repeat_count=tl.constexpr(repeat_count),
        activation=Activation._make(None if field is None else tl.constexpr(field) for field in transform.activation),
        theta=transform.theta,
        output=None if isinstance(output, QuantizedRows) else output,
        quantized_output=output if isinstance(output, QuantizedRows) else None,
        prefetch=tl.constexpr(prefetch),
    )


def apply_row_transform(
    transform: RowTransform,
    output: Tensor | QuantizedRows,
    row_experts: RowExperts | None = None,
    *,
    gather_index: Tensor | None = None,
    repeat_count: int = 1,
) -> None:
    """Write the rows of `transform` to `output`.

    Args:
        output: Shape (P, N).
        row_experts: The expert of each output row. If None, all rows use expert 0.
        gather_index: Shape (P,): the source row of each output row.
        repeat_count: Without `gather_index`, output row p is computed from source row `p // repeat_count`.
    """
    row_count = len(output.codes if isinstance(output, QuantizedRows) else output)
    prefetch = row_count <= MAX_LATENCY_BOUND_ROWS
    params = make_transform_params(
        transform, output, prefetch=prefetch, gather_index=gather_index, repeat_count=repeat_count
    )
    live_copy_count = 1 if transform.gate is NO_GATE or transform.up.phi is NO_ROTATION else 2
    _launch_row_kernel(transform_kernel, params, row_experts, row_count, transform.source_rows, live_copy_count)


def rotate_rows_backward(
    y: Tensor,
    grad_output: Tensor,
    rotation: RotationParams,
    row_experts: RowExperts | None,
    transpose: bool,
    grad_angles: Tensor,
) -> Tensor:
    """Return the gradient of a rotation's input from its output `y` (P, N), and add its angles' to `grad_angles`."""
    grad_input = torch.empty_like(y)
    params = RotateBackwardParams(y, grad_output, rotation, grad_input, grad_angles, tl.constexpr(transpose))
    _launch_row_kernel(rotate_backward_kernel, params, row_experts, len(y), y, live_copy_count=2)
    return grad_input
