"""The kernels as `torch.library` ops, and the public functions that call them.

Without gradients, a linear layer or a whole experts block is one fused op. With gradients, the composition in
`reference` runs on two differentiable ops, `rotate` and `multiply`. `operands` defines the letters in shapes.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from . import checks, reference
from .backends import get_backend, get_host_backend, uses_reference_backend
from .layout import TILE_SIZE, compute_packed_offsets
from .operands import (
    Activation,
    Experts,
    LowRankUpdate,
    Substrates,
    flatten_experts,
    flatten_updates,
    unflatten_experts,
)
from .recomputation import run_with_recomputation
from .reference.matmul import MultiplyFunction, apply_scales, dequantize_unscaled_matrix
from .trellis_layout import is_trellis_table

_LIBRARY = torch.library.Library("bmoe", "DEF")
_SUBSTRATES_SCHEMA = "Tensor packed_weights, Tensor table, Tensor scales"
#: A linear layer with this many outputs for each input is a head, and this many logits take 32 MB.
_MIN_HEAD_WIDTH_RATIO = 8
_MIN_LOGITS_TO_TRIM = 1 << 23


def _register_op[Function: Callable[..., object]](
    schema: str, fake: Callable[..., object]
) -> Callable[[Function], Function]:
    """Return a decorator that replaces a function with the op `torch.ops.bmoe.<name in schema>`.

    `torch.library.custom_op` does the same, with several times the overhead per call.

    Args:
        schema: The op's name and signature.
        fake: Returns uninitialized tensors with the shapes and dtypes of the op's results, for tracing.
    """

    def register_function(function: Function) -> Function:
        name = _LIBRARY.define(schema)
        # After a graph break the op runs eagerly, and Dynamo would trace its Python implementation.
        _LIBRARY.impl(name, torch.compiler.disable(function), "CompositeExplicitAutograd")
        torch.library.register_fake(f"bmoe::{name}", fake, lib=_LIBRARY)
        return getattr(torch.ops.bmoe, name).default

    return register_function


def _fake_matmul(x: Tensor, packed_weights: Tensor, table: Tensor, scales: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape[0], scales.shape[1])


def _fake_experts(
    x: Tensor, expert_index: Tensor, routing_weights: Tensor, flat_block: list[Tensor | None], *_: object
) -> Tensor:
    return _fake_matmul(x, *unflatten_experts(flat_block, Activation()).output_projection.substrates)


@_register_op(
    "rotate(Tensor x, Tensor angles, Tensor? rotation_index, bool transpose) -> Tensor",
    fake=lambda x, *_: x.new_empty(x.shape),
)
def _rotate_op(x: Tensor, angles: Tensor, rotation_index: Tensor | None, transpose: bool) -> Tensor:
    checks.check_rotate(x, angles, rotation_index)
    return get_backend(x.device).rotate(x, angles, rotation_index, transpose)


@_register_op(
    "rotate_backward(Tensor y, Tensor grad_output, Tensor angles, Tensor? rotation_index, bool transpose)"
    " -> (Tensor, Tensor)",
    fake=lambda y, grad_output, angles, *_: (y.new_empty(y.shape), angles.new_empty(angles.shape)),
)
def _rotate_backward_op(
    y: Tensor, grad_output: Tensor, angles: Tensor, rotation_index: Tensor | None, transpose: bool
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `rotate` with respect to x and `angles`, from its output `y`."""
    checks.check_rotate(y, angles, rotation_index)
    return get_backend(y.device).rotate_backward(y, grad_output.expand_as(y), angles, rotation_index, transpose)


@_register_op(
    f"multiply(Tensor x, {_SUBSTRATES_SCHEMA}, Tensor? latent, Tensor row_offsets) -> Tensor", fake=_fake_matmul
)
def _multiply_op(
    x: Tensor, packed_weights: Tensor, table: Tensor, scales: Tensor, latent: Tensor | None, row_offsets: Tensor
) -> Tensor:
    substrates = Substrates(packed_weights, table, scales, latent)
    checks.check_multiply(x, substrates, row_offsets)
    return get_backend(x.device).multiply(x, substrates, row_offsets)


@_register_op(
    f"multiply_backward_input(Tensor grad_output, {_SUBSTRATES_SCHEMA}, Tensor row_offsets, SymInt column_count)"
    " -> Tensor",
    fake=lambda grad_output, packed_weights, table, scales, row_offsets, column_count: grad_output.new_empty(
        grad_output.shape[0], column_count
    ),
)
def _multiply_backward_input_op(
    grad_output: Tensor, packed_weights: Tensor, table: Tensor, scales: Tensor, row_offsets: Tensor, column_count: int
) -> Tensor:
    """Return the gradient (P, columns) of `multiply` with respect to x."""
    substrates = Substrates(packed_weights, table, scales)
    return get_backend(grad_output.device).multiply_backward_input(grad_output, substrates, row_offsets, column_count)


@_register_op(
    "multiply_backward_weight(Tensor grad_output, Tensor x, Tensor row_offsets) -> Tensor",
    fake=lambda grad_output, x, row_offsets: x.new_empty(
        row_offsets.shape[0] - 1, grad_output.shape[1], x.shape[1], dtype=torch.float32
    ),
)
def _multiply_backward_weight_op(grad_output: Tensor, x: Tensor, row_offsets: Tensor) -> Tensor:
    """Return the gradient (S, rows, columns) of `multiply` with respect to the dequantized weights."""
    return get_backend(grad_output.device).multiply_backward_weight(grad_output, x, row_offsets)


@_register_op(
    f"dequantize_unscaled({_SUBSTRATES_SCHEMA}, SymInt column_count) -> Tensor",
    fake=lambda packed_weights, table, scales, column_count: scales.new_empty(*scales.shape[:2], column_count),
)
def dequantize_unscaled(packed_weights: Tensor, table: Tensor, scales: Tensor, column_count: int) -> Tensor:
    """Return the matrices (S, rows, column_count) of a `Substrates` in units of their scales, so within [-1, 1]."""
    substrates = Substrates(packed_weights, table, scales)
    backend = get_backend(packed_weights.device)
    checks.check_substrates(substrates, column_count, packed_weights.device)
    if hasattr(backend, "dequantize_unscaled"):
        return backend.dequantize_unscaled(substrates, column_count)
    matrices = [
        dequantize_unscaled_matrix(substrates, substrate_index, column_count, backend.unpack_codes)
        for substrate_index in range(len(table))
    ]
    return torch.stack(matrices)


@_register_op(
    f"decode_trellis_rows({_SUBSTRATES_SCHEMA}, Tensor row_index, SymInt column_count) -> Tensor",
    fake=lambda packed_weights, table, scales, row_index, column_count: scales.new_empty(
        row_index.shape[0], column_count
    ),
)
def _decode_trellis_rows_op(
    packed_weights: Tensor, table: Tensor, scales: Tensor, row_index: Tensor, column_count: int
) -> Tensor:
    substrates = Substrates(packed_weights, table, scales)
    checks.check_trellis_rows(substrates, row_index, column_count)
    return get_backend(packed_weights.device).decode_trellis_rows(substrates, row_index, column_count)


def decode_trellis_rows(substrates: Substrates, row_index: Tensor, column_count: int) -> Tensor:
    """Compute `reference.decode_trellis_rows` on the device's backend. The result has no gradient."""
    packed_weights, table, scales, _ = substrates
    return _decode_trellis_rows_op(packed_weights, table, scales.detach(), row_index, column_count)


def search_trellis(
    targets: Tensor, weights: Tensor, rates: Tensor, states: Tensor, commit_count: int
) -> tuple[Tensor, Tensor]:
    """Compute `reference.search_trellis`, which documents the arguments. Where that would run, the CPU backend does.

    Raises:
        ValueError: If an operand has the wrong shape or dtype, or a rate is out of range.
    """
    checks.check_trellis_search(targets, weights, rates, states, commit_count)
    backend = get_backend(targets.device)
    if backend is not reference and backend is not get_host_backend():
        return backend.search_trellis(targets, weights, rates, states, commit_count)
    host_states = states.cpu().contiguous()
    search = get_host_backend().search_trellis
    symbols, values = search(targets.cpu(), weights.cpu(), rates.cpu(), host_states, commit_count)
    states.copy_(host_states)
    return symbols.to(targets.device), values.to(targets.device)


@_register_op(
    "pack_codes(Tensor codes, int[] levels) -> Tensor",
    fake=lambda codes, levels: codes.new_empty(compute_packed_offsets(levels, *codes.shape[1:])[-1]),
)
def pack_codes(codes: Tensor, levels: list[int]) -> Tensor:
    """Pack and concatenate S matrices.

    Args:
        codes: Shape (S, rows, columns), uint8.
        levels: The number of levels of each matrix, a key of BITS_PER_CODE.

    Returns:
        The packed weights, of shape (bytes,), uint8.
    """
    pack_matrix = get_backend(codes.device).pack_codes
    if len(set(levels)) == 1 and len(levels) == len(codes) and codes.shape[1] % TILE_SIZE == 0:
        # Without padding rows, the concatenation has the same layout as one tall matrix.
        return pack_matrix(codes.flatten(0, 1), levels[0])
    return torch.cat([pack_matrix(matrix, matrix_levels) for matrix, matrix_levels in zip(codes, levels, strict=True)])


@_register_op(f"linear(Tensor x, {_SUBSTRATES_SCHEMA}) -> Tensor", fake=_fake_matmul)
def _linear_op(x: Tensor, packed_weights: Tensor, table: Tensor, scales: Tensor) -> Tensor:
    substrates = Substrates(packed_weights, table, scales)
    checks.check_linear(x, substrates)
    return get_backend(x.device).linear(x, substrates)


@_register_op(
    "experts(Tensor x, Tensor expert_index, Tensor routing_weights, Tensor?[] flat_block, Tensor?[] flat_updates,"
    " str name, float slope, float? limit, float shift) -> Tensor",
    fake=_fake_experts,
)
def _experts_op(
    x: Tensor,
    expert_index: Tensor,
    routing_weights: Tensor,
    flat_block: list[Tensor | None],
    flat_updates: list[Tensor | None],
    name: str,
    slope: float,
    limit: float | None,
    shift: float,
) -> Tensor:
    block = unflatten_experts(flat_block, Activation(name, slope, limit, shift))
    checks.check_experts(x, expert_index, routing_weights, block)
    backend = get_backend(x.device)
    if not flat_updates:
        return backend.experts(x, expert_index, routing_weights, block)
    checks.check_updates(x, block, flat_updates)
    return backend.experts_with_updates(x, expert_index, routing_weights, block, flat_updates)


class _AutogradContext(Protocol):
    """The `ctx` of `torch.library.register_autograd`, with the attributes that the two ops store on it."""

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    transpose: bool
    column_count: int

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...


def _setup_rotate_context(ctx: _AutogradContext, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, angles, rotation_index, transpose = inputs
    ctx.transpose = transpose
    ctx.save_for_backward(output if angles.requires_grad else None, angles, rotation_index)


def _differentiate_rotate(ctx: _AutogradContext, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    y, angles, rotation_index = ctx.saved_tensors
    _, needs_grad_angles, _, _ = ctx.needs_input_grad
    if not needs_grad_angles:
        return _rotate_op(grad_output, angles, rotation_index, not ctx.transpose), None, None, None
    grad_x, grad_angles = _rotate_backward_op(y, grad_output, angles, rotation_index, ctx.transpose)
    return grad_x, grad_angles, None, None


def _setup_multiply_context(ctx: _AutogradContext, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, packed_weights, table, scales, latent, row_offsets = inputs
    ctx.column_count = x.shape[1]
    # The gradients of group scales and of latent weights derive from the weights' gradient, which needs the input.
    needs_input = scales.shape[2] > 1 or (latent is not None and latent.requires_grad)
    needs_output = scales.requires_grad and not needs_input
    ctx.save_for_backward(
        x if needs_input else None, output if needs_output else None, packed_weights, table, scales, row_offsets
    )


def _convert_log_scale_gradient(grad_log_scales: Tensor, scales: Tensor) -> Tensor:
    """Return the gradient of `scales` from that of their logarithms. A zero scale gets none."""
    return torch.where(scales == 0, 0, grad_log_scales / scales)


def _compute_row_scale_gradient(y: Tensor, grad_output: Tensor, scales: Tensor, row_offsets: Tensor) -> Tensor:
    """Return the gradient of `scales` (S, rows, 1). An output is proportional to its scale, so this needs no matmul."""
    row_index = torch.arange(grad_output.shape[0], device=grad_output.device)
    substrate_index = torch.searchsorted(row_offsets[1:], row_index, right=True)
    # The extra last row collects the rows that belong to no substrate.
    sums = scales.new_zeros(row_offsets.shape[0], grad_output.shape[1])
    sums.index_add_(0, substrate_index, grad_output.float() * y.float())
    return _convert_log_scale_gradient(sums[:-1, :, None], scales)


def _differentiate_multiply(ctx: _AutogradContext, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    x, y, packed_weights, table, scales, row_offsets = ctx.saved_tensors
    needs_grad_x, _, _, needs_grad_scales, needs_grad_latent, _ = ctx.needs_input_grad
    grad_x = grad_scales = grad_latent = None
    if needs_grad_x:
        grad_x = _multiply_backward_input_op(grad_output, packed_weights, table, scales, row_offsets, ctx.column_count)
    if y is not None:
        grad_scales = _compute_row_scale_gradient(y, grad_output, scales, row_offsets)
    scales_need_grad_weights = needs_grad_scales and y is None
    if needs_grad_latent or scales_need_grad_weights:
        grad_weights = _multiply_backward_weight_op(grad_output, x, row_offsets)
        if needs_grad_latent:
            grad_latent = apply_scales(grad_weights, scales)
        if scales_need_grad_weights:
            terms = grad_weights * dequantize_unscaled(packed_weights, table, scales, ctx.column_count)
            grad_scales = terms.view(*scales.shape, -1).sum(dim=-1)
    return grad_x, None, None, grad_scales, grad_latent, None


torch.library.register_autograd(
    "bmoe::rotate", _differentiate_rotate, setup_context=_setup_rotate_context, lib=_LIBRARY
)
torch.library.register_autograd(
    "bmoe::multiply", _differentiate_multiply, setup_context=_setup_multiply_context, lib=_LIBRARY
)


class _Int8GradientMultiply(torch.autograd.Function):
    """The op `multiply`, with the backend's `multiply_backward_int8` as its gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        packed_weights: Tensor,
        table: Tensor,
        scales: Tensor,
        row_offsets: Tensor,
        saved_output: Tensor | None,
    ) -> Tensor:
        if saved_output is None:
            y = _multiply_op(x, packed_weights, table, scales, None, row_offsets)
        else:
            y = saved_output.to(x.dtype)
        ctx.column_count = x.shape[1]
        ctx.backend = get_backend(x.device)
        ctx.save_for_backward(y if scales.requires_grad else None, packed_weights, table, scales, row_offsets)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        y, packed_weights, table, scales, row_offsets = ctx.saved_tensors
        grad_x, grad_log_scales = ctx.backend.multiply_backward_int8(
            grad_output, y, Substrates(packed_weights, table, scales), row_offsets, ctx.column_count
        )
        grad_scales = None if y is None else _convert_log_scale_gradient(grad_log_scales, scales)
        return grad_x, None, None, grad_scales, None, None


def _apply_int8_gradient(
    x: Tensor, substrates: Substrates, row_offsets: Tensor, saved_output: Tensor | None = None
) -> Tensor:
    """Compute `multiply`, or return its `saved_output` from an earlier call, with the int8 gradient."""
    packed_weights, table, scales, _ = substrates
    return _Int8GradientMultiply.apply(x, packed_weights, table, scales, row_offsets, saved_output)


def _supports_int8_gradient(x: Tensor, substrates: Substrates) -> bool:
    if torch.compiler.is_compiling() or not x.requires_grad or substrates.latent is not None:
        return False
    return substrates.scales.shape[2] == 1 and hasattr(get_backend(x.device), "multiply_backward_int8")


def _any_requires_grad(tensors: Iterable[Tensor | None]) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


def rotate(x: Tensor, angles: Tensor, rotation_index: Tensor | None = None, transpose: bool = False) -> Tensor:
    """Compute `reference.rotate`, which documents the arguments, on the device's backend.

    Raises:
        ValueError: If an operand has the wrong shape, dtype or device.
    """
    if uses_reference_backend(x.device):
        checks.check_rotate(x, angles, rotation_index)
        return reference.rotate(x, angles, rotation_index, transpose)
    return _rotate_op(x, angles, rotation_index, transpose)


def multiply(x: Tensor, substrates: Substrates, row_offsets: Tensor, *, int8_gradient: bool = False) -> Tensor:
    """Compute `reference.multiply`, which documents the other arguments, on the device's backend.

    `int8_gradient` permits a faster gradient of `x`, for which each row of the output gradient times the scales is
    quantized to int8. The CPU backend uses it for trellis-coded substrates, except under `torch.compile`.

    A `TorchFunctionMode` intercepts this as one function on every backend, without `int8_gradient`.

    Raises:
        ValueError: If an operand has the wrong shape, dtype or device.
    """
    if has_torch_function_unary(x):
        return handle_torch_function(multiply, (x,), x, substrates, row_offsets)
    if int8_gradient and is_trellis_table(substrates.table):
        return multiply_with_int8_gradient(x, substrates, row_offsets)
    if uses_reference_backend(x.device):
        checks.check_multiply(x, substrates, row_offsets)
        return reference.multiply(x, substrates, row_offsets)
    return _multiply_op(x, *substrates, row_offsets)


def multiply_with_int8_gradient(x: Tensor, substrates: Substrates, row_offsets: Tensor) -> Tensor:
    """As `multiply` with `int8_gradient=True`, but also for the plain layout, whose codes must have 8 bits."""
    if not _supports_int8_gradient(x, substrates):
        return multiply(x, substrates, row_offsets)
    return _apply_int8_gradient(x, substrates, row_offsets)


def _trim_heap_before_head(x: Tensor, output_width: int) -> None:
    """Release the free chunks that the layers left, because a training step's memory peaks at the logits."""
    if not x.is_cpu or torch.compiler.is_compiling() or uses_reference_backend(x.device):
        return
    if output_width >= _MIN_HEAD_WIDTH_RATIO * x.shape[-1] and len(x) * output_width >= _MIN_LOGITS_TO_TRIM:
        from .cpu.heap import trim_heap_if_grown  # the package `cpu` requires Numba

        trim_heap_if_grown(len(x))


def linear(x: Tensor, substrates: Substrates, *, int8_gradient: bool = False) -> Tensor:
    """Compute `reference.linear` on the device's backend. `int8_gradient` is as for `multiply`.

    Raises:
        ValueError: If an operand has the wrong shape, dtype or device.
    """
    if torch.is_grad_enabled() and _any_requires_grad((x, *substrates)):
        _trim_heap_before_head(x, substrates.scales.shape[1])
        return reference.linear(x, substrates, rotate, partial(multiply, int8_gradient=int8_gradient))
    return _linear_op(x, substrates.packed_weights, substrates.table, substrates.scales)


def _run_experts_with_recomputation(
    x: Tensor, expert_index: Tensor, routing_weights: Tensor, block: Experts, updates: Sequence[LowRankUpdate]
) -> Tensor:
    activation = block.activation
    update_projections = [update.projections for update in updates]
    factors = [factor for update in updates for factor in (update.left, update.right)]
    factor_count = len(factors)

    def run_block(tensors: Sequence[Any], multiply_rows: MultiplyFunction) -> Tensor:
        x, expert_index, routing_weights, *weights = tensors
        fields = zip(update_projections, weights[:factor_count:2], weights[1:factor_count:2], strict=True)
        updates = list(map(LowRankUpdate._make, fields))
        block = unflatten_experts(weights[factor_count:], activation)
        return reference.experts(x, expert_index, routing_weights, block, rotate, multiply_rows, updates)

    tensors = [x, expert_index, routing_weights, *factors, *flatten_experts(block)]
    return run_with_recomputation(run_block, tensors, _apply_int8_gradient)


def _can_fuse_updates(x: Tensor, block: Experts) -> bool:
    if block.down is None or torch.compiler.is_compiling():
        return False
    return hasattr(get_backend(x.device), "experts_with_updates")


def experts(
    x: Tensor,
    expert_index: Tensor,
    routing_weights: Tensor,
    block: Experts,
    *,
    updates: Sequence[LowRankUpdate] = (),
    int8_gradient: bool = False,
) -> Tensor:
    """Compute `reference.experts`, which documents the other arguments, on the device's backend.

    `int8_gradient` is as for `multiply`. Where it applies, the backward pass also keeps only the outputs of the
    matmuls, in bfloat16, and recomputes the other activations.

    Raises:
        ValueError: If an operand has the wrong shape, dtype or device.
    """
    flat_block = flatten_experts(block)
    has_unfused_updates = bool(updates) and not _can_fuse_updates(x, block)
    if has_unfused_updates or torch.is_grad_enabled():
        substrates = [projection.substrates for projection in (block.gate, block.up, block.down) if projection]
        latents = [operand.latent for operand in substrates]
        if updates or _any_requires_grad((x, routing_weights, *flat_block, *latents)):
            checks.check_experts(x, expert_index, routing_weights, block)
            # A `TorchFunctionMode` must see the differentiable calls of `multiply`.
            may_recompute = int8_gradient and torch.is_grad_enabled() and not has_torch_function_unary(x)
            if may_recompute and all(
                is_trellis_table(operand.table) and _supports_int8_gradient(x, operand) for operand in substrates
            ):
                return _run_experts_with_recomputation(x, expert_index, routing_weights, block, updates)
            multiply_rows = partial(multiply, int8_gradient=int8_gradient)
            return reference.experts(x, expert_index, routing_weights, block, rotate, multiply_rows, updates)
    flat_updates = flatten_updates(updates) if updates else []
    return _experts_op(x, expert_index, routing_weights, flat_block, flat_updates, *block.activation)
