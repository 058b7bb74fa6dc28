"""The CPU backend's functions on tensors. Callers have validated shapes and dtypes with `checks`.

A function with the name of one in `reference` or `ops` computes the same result, and is documented there.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..checks import check_routing, check_substrates
from ..huge_pages import allocate_huge_tensor
from ..layout import BITS_PER_CODE, TILE_SIZE, TRITS_PER_BYTE, count_full_stages, count_packed_bytes, count_tiles
from ..operands import SUBSTRATES_TENSOR_COUNT, Experts, Substrates, flatten_experts, unflatten_experts
from ..reference.packing import unpack_rows
from ..reference.trellis import select_row_tiles
from ..trellis_layout import is_trellis_table
from .addresses import make_address_table
from .butterfly import rotate_backward_kernel, rotate_kernel
from .elementwise import encode_activation
from .embedding import embedding_kernel
from .experts import experts_kernel
from .gradients import dequantize_kernel, input_gradient_kernel, weight_gradient_kernel
from .heap import trim_heap_if_grown
from .instruction_sets import TARGET_INSTRUCTION_SET
from .int8_gradients import TILE_BYTES, scale_gradient_kernel, transpose_codes_kernel
from .linear_program import LinearProgram
from .matmul import matmul_kernel
from .norm import rms_norm_kernel
from .packing import pack_words, transpose_digits, unpack_words
from .substrates import EXPANDED_ZERO_POINT, expand_trellis_kernel
from .threads import launch_kernel

INSTRUCTION_SET = TARGET_INSTRUCTION_SET.name

#: glibc serves an allocation of this many floats with a new mmap, whose 4 kB page faults take as long as the kernel.
_MIN_HUGE_PAGE_ELEMENTS = 1 << 23
#: Two plain grids with 8-bit codes. The first is faster, and the second holds every codebook.
_NARROW_LEVELS = 81
_WIDE_LEVELS = 243
_NO_ROTATION_INDEX = np.empty(0, np.int64)
_NO_ANGLE_CODES = np.empty((0, 0, 0), np.uint8)


def _to_numpy(tensor: Tensor) -> np.ndarray:
    # `Tensor.numpy` would make the storage permanently non-resizable, and FSDP frees parameters by resizing it.
    return np.from_dlpack(tensor.detach().contiguous())


def _to_contiguous_float32(tensor: Tensor) -> Tensor:
    return (tensor if tensor.dtype is torch.float32 else tensor.float()).contiguous()


def _make_contiguous(tensors: Iterable[Tensor | None]) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _make_substrates_contiguous(substrates: Substrates) -> Substrates:
    packed_weights, table, scales, _ = substrates
    return Substrates(packed_weights.contiguous(), table.contiguous(), scales.contiguous())


def _allocate_output(*shape: int) -> Tensor:
    if math.prod(shape) >= _MIN_HUGE_PAGE_ELEMENTS:
        return allocate_huge_tensor(shape, np.float32)
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def _convert_rotation_index(angles: Tensor, rotation_index: Tensor | None) -> np.ndarray:
    """Return `rotation_index` as an array after checking its range, or an empty array for a shared rotation."""
    if rotation_index is None or len(angles) == 1:
        return _NO_ROTATION_INDEX
    indices = _to_numpy(rotation_index)
    if len(indices) and not 0 <= indices.min() <= indices.max() < len(angles):
        raise ValueError(
            f"rotation_index must be in [0, {len(angles)}), got values from {indices.min()} to {indices.max()}"
        )
    return indices


def rotate(x: Tensor, angles: Tensor, rotation_index: Tensor | None, transpose: bool) -> Tensor:
    out = _allocate_output(*x.shape)
    indices = _convert_rotation_index(angles, rotation_index)
    launch_kernel(
        rotate_kernel, _to_numpy(x.float()), _to_numpy(angles), _NO_ANGLE_CODES, indices, transpose, _to_numpy(out)
    )
    return out.to(x.dtype)


def rotate_backward(
    y: Tensor, grad_output: Tensor, angles: Tensor, rotation_index: Tensor | None, transpose: bool
) -> tuple[Tensor, Tensor]:
    is_shared = len(angles) == 1
    grad_x = _allocate_output(*y.shape)
    # For a shared rotation, each thread accumulates a partial sum.
    grad_angles = angles.new_zeros(torch.get_num_threads() if is_shared else len(angles), angles[0].numel())
    launch_kernel(
        rotate_backward_kernel,
        _to_numpy(y.float()),
        _to_numpy(grad_output.float()),
        _to_numpy(angles),
        _NO_ANGLE_CODES,
        _convert_rotation_index(angles, rotation_index),
        transpose,
        _to_numpy(grad_x),
        _to_numpy(grad_angles),
    )
    if is_shared:
        grad_angles = grad_angles.sum(dim=0)
    return grad_x.to(y.dtype), grad_angles.view(angles.shape)


# Binding reads the weights' addresses once, and returns the kernel as a function of the activations alone. It keeps no
# reference to the weights: they must be contiguous, and the caller must keep them alive at the same addresses.


def bind_linear(substrates: Substrates, column_count: int) -> Callable[[Tensor], Tensor]:
    """Bind `linear`, for x of shape (..., column_count)."""
    program = LinearProgram(make_address_table(substrates[:SUBSTRATES_TENSOR_COUNT]), column_count)
    output_width = substrates.scales.shape[1]

    def run_linear(x: Tensor) -> Tensor:
        inputs = _to_contiguous_float32(x)
        out = inputs.new_empty((*x.shape[:-1], output_width))
        program.run(x.numel() // column_count, inputs.data_ptr(), out.data_ptr())
        return out if inputs is x else out.to(x.dtype)

    return run_linear


def bind_embedding(substrates: Substrates, column_count: int) -> Callable[[Tensor], Tensor]:
    """Bind an embedding lookup, from int64 ids of any shape to float32 (..., column_count).

    Raises:
        ValueError: If `substrates` is not one valid matrix on the CPU.
    """
    check_substrates(substrates, column_count, torch.device("cpu"), substrate_count=1)
    address_table = make_address_table(substrates[:SUBSTRATES_TENSOR_COUNT])
    stage_count = count_full_stages(column_count)

    def run_embedding(ids: Tensor) -> Tensor:
        ids = ids.contiguous()
        out = _allocate_output(*ids.shape, column_count)
        launch_kernel(
            embedding_kernel, address_table, column_count, stage_count, ids.numel(), ids.data_ptr(), out.data_ptr()
        )
        return out

    return run_embedding


def bind_norm(weight: Tensor, epsilon: float) -> Callable[[Tensor], Tensor]:
    """Bind RMS normalization with the float32 `weight` (width,), for x of shape (..., width)."""
    weight_address = weight.data_ptr()
    width = len(weight)

    def run_norm(x: Tensor) -> Tensor:
        inputs = _to_contiguous_float32(x)
        out = torch.empty_like(inputs)
        token_count = x.numel() // width
        launch_kernel(rms_norm_kernel, weight_address, width, epsilon, token_count, inputs.data_ptr(), out.data_ptr())
        return out if inputs is x else out.to(x.dtype)

    return run_norm


class BoundExperts:
    """`experts` bound to `block` and any result of `flatten_updates`, for x of shape (T, width).

    Attributes:
        launch_on_addresses: The kernel without checks or allocation, as a replayed layer runs it. It takes the
            arguments of `experts_kernel` from `token_count` on.
    """

    def __init__(self, block: Experts, width: int, flat_updates: Sequence[Tensor | None] = ()) -> None:
        self._output_width = block.output_projection.substrates.scales.shape[1]
        address_table = make_address_table([*flatten_experts(block), *flat_updates])
        activation = encode_activation(block.activation)
        self.launch_on_addresses = partial(launch_kernel, experts_kernel, address_table, activation, width)

    def __call__(self, x: Tensor, expert_index: Tensor, routing_weights: Tensor) -> Tensor:
        check_routing(x, expert_index, routing_weights)
        token_count, top_k = expert_index.shape
        inputs = _to_contiguous_float32(x)
        routing_weights = _to_contiguous_float32(routing_weights)
        expert_index = expert_index.long().contiguous()
        trim_heap_if_grown(token_count)
        out = inputs.new_empty((token_count, self._output_width))
        self.launch_on_addresses(
            token_count, top_k, inputs.data_ptr(), expert_index.data_ptr(), routing_weights.data_ptr(), out.data_ptr()
        )
        return out if inputs is x else out.to(x.dtype)


def multiply(x: Tensor, substrates: Substrates, row_offsets: Tensor) -> Tensor:
    tensors = _make_contiguous([*substrates[:SUBSTRATES_TENSOR_COUNT], row_offsets])
    inputs = _to_contiguous_float32(x)
    out = _allocate_output(len(x), substrates.scales.shape[1])
    launch_kernel(matmul_kernel, make_address_table(tensors), x.shape[1], len(x), inputs.data_ptr(), out.data_ptr())
    return out.to(x.dtype)


def linear(x: Tensor, substrates: Substrates) -> Tensor:
    substrates = _make_substrates_contiguous(substrates)
    return bind_linear(substrates, x.shape[1])(x)


def experts_with_updates(
    x: Tensor, expert_index: Tensor, routing_weights: Tensor, block: Experts, flat_updates: Sequence[Tensor | None]
) -> Tensor:
    """Compute `experts` with the updates that `flatten_updates` has flattened."""
    block = unflatten_experts(_make_contiguous(flatten_experts(block)), block.activation)
    flat_updates = _make_contiguous(flat_updates)
    return BoundExperts(block, x.shape[1], flat_updates)(x, expert_index, routing_weights)


def experts(x: Tensor, expert_index: Tensor, routing_weights: Tensor, block: Experts) -> Tensor:
    return experts_with_updates(x, expert_index, routing_weights, block, flat_updates=())


def _expand_trellis(substrates: Substrates, column_count: int) -> Substrates:
    """Return the same matrices in the plain layout with 256 levels, which the float32 kernels read."""
    substrate_count, row_count, _ = substrates.scales.shape
    matrix_bytes = count_packed_bytes(2 * EXPANDED_ZERO_POINT, row_count, column_count)
    packed_weights = allocate_huge_tensor((substrate_count * matrix_bytes,), np.uint8)
    row_tiles = _to_numpy(packed_weights).reshape(substrate_count, count_tiles(row_count), -1)
    expand_trellis_kernel(make_address_table(substrates[:SUBSTRATES_TENSOR_COUNT]), column_count, row_tiles)
    table = torch.tensor(
        [[2 * EXPANDED_ZERO_POINT, index * matrix_bytes] for index in range(substrate_count)], device="cpu"
    )
    return Substrates(
        packed_weights, table, substrates.scales * (EXPANDED_ZERO_POINT / (substrates.table[:, :1, None] // 2))
    )


def _prepare_plain_substrates(substrates: Substrates, column_count: int) -> Substrates:
    substrates = _make_substrates_contiguous(substrates)
    return _expand_trellis(substrates, column_count) if is_trellis_table(substrates.table) else substrates


def multiply_backward_input(
    grad_output: Tensor, substrates: Substrates, row_offsets: Tensor, column_count: int
) -> Tensor:
    substrates = _prepare_plain_substrates(substrates, column_count)
    address_table = make_address_table(substrates[:SUBSTRATES_TENSOR_COUNT])
    grad_x = _allocate_output(len(grad_output), column_count)
    launch_kernel(
        input_gradient_kernel, _to_numpy(grad_output.float()), address_table, _to_numpy(row_offsets), _to_numpy(grad_x)
    )
    return grad_x.to(grad_output.dtype)


def _transpose_codes(substrates: Substrates, row_offsets: Tensor, column_count: int) -> Substrates:
    """Return the transposes, without their scales, of the matrices that have rows in `row_offsets`."""
    substrate_count, row_count, _ = substrates.scales.shape
    levels = substrates.table[:, 0]
    if is_trellis_table(substrates.table):
        transposed_levels = torch.where(levels <= _NARROW_LEVELS, _NARROW_LEVELS, _WIDE_LEVELS)
    elif all(BITS_PER_CODE.get(level_count) == 8 for level_count in levels.tolist()):
        transposed_levels = levels
    else:
        raise ValueError(f"an int8 gradient requires trellis codes or 8-bit codes, got levels={levels.tolist()}")
    zero_points = transposed_levels // 2
    tiles_shape = (substrate_count, count_tiles(column_count), count_tiles(row_count), TILE_BYTES)
    tiles = allocate_huge_tensor(tiles_shape, np.uint8)
    launch_kernel(
        transpose_codes_kernel,
        make_address_table(substrates[:SUBSTRATES_TENSOR_COUNT]),
        column_count,
        _to_numpy(zero_points),
        _to_numpy(row_offsets),
        _to_numpy(tiles),
    )
    byte_offsets = torch.arange(substrate_count, device="cpu") * tiles[0].numel()
    grid_ratios = zero_points.float() / (levels // 2)
    scales = grid_ratios[:, None, None].expand(-1, column_count, 1)
    return Substrates(tiles.flatten(), torch.stack([transposed_levels, byte_offsets], dim=1), scales)


def multiply_backward_int8(
    grad_output: Tensor, y: Tensor | None, substrates: Substrates, row_offsets: Tensor, column_count: int
) -> tuple[Tensor, Tensor]:
    """Return two gradients of `multiply` by substrates with trellis or 8-bit codes, and one scale per row.

    Returns:
        That of x (P, column_count), from `grad_output * scales` quantized to int8 in each row. And the exact one of
        `log(scales)`, which is zero if the output `y` is None.
    """
    substrates = _make_substrates_contiguous(substrates)
    scaled_grad = _allocate_output(*grad_output.shape)
    grad_log_scales = torch.empty_like(substrates.scales)
    launch_kernel(
        scale_gradient_kernel,
        _to_numpy(grad_output.float()),
        _to_numpy(scaled_grad[:0] if y is None else y.float()),
        _to_numpy(substrates.scales.squeeze(2)),
        _to_numpy(row_offsets),
        _to_numpy(scaled_grad),
        _to_numpy(grad_log_scales.squeeze(2)),
    )
    grad_x = multiply(scaled_grad, _transpose_codes(substrates, row_offsets, column_count), row_offsets)
    return grad_x.to(grad_output.dtype), grad_log_scales


def multiply_backward_weight(grad_output: Tensor, x: Tensor, row_offsets: Tensor) -> Tensor:
    grad_weights = _allocate_output(len(row_offsets) - 1, grad_output.shape[1], x.shape[1])
    launch_kernel(
        weight_gradient_kernel,
        _to_numpy(grad_output.float()),
        _to_numpy(x.float()),
        _to_numpy(row_offsets),
        _to_numpy(grad_weights),
    )
    return grad_weights


def dequantize_unscaled(substrates: Substrates, column_count: int) -> Tensor:
    unit_substrates = substrates._replace(scales=torch.ones_like(substrates.scales))
    plain_substrates = _prepare_plain_substrates(unit_substrates, column_count)
    out = _allocate_output(*substrates.scales.shape[:2], column_count)
    dequantize_kernel(make_address_table(plain_substrates[:SUBSTRATES_TENSOR_COUNT]), _to_numpy(out))
    return out


def decode_trellis_rows(substrates: Substrates, row_index: Tensor, column_count: int) -> Tensor:
    if not len(row_index):
        return _allocate_output(0, column_count)
    table = select_row_tiles(substrates.table, row_index)
    scales = substrates.scales.new_ones(1, TILE_SIZE * len(row_index), 1)
    row_tiles = _prepare_plain_substrates(Substrates(substrates.packed_weights, table, scales), column_count)
    tile_starts = TILE_SIZE * torch.arange(len(row_index), device="cpu")
    codes = unpack_rows(
        row_tiles.packed_weights, 2 * EXPANDED_ZERO_POINT, tile_starts + row_index % TILE_SIZE, column_count
    )
    return codes.float().sub_(EXPANDED_ZERO_POINT).div_(int(table[0, 0]) // 2)


def _view_words(tensor: Tensor, *shape: int) -> np.ndarray:
    """Return the bytes of `tensor` as a uint32 array of `shape`."""
    return _to_numpy(tensor).reshape(-1).view(np.uint32).reshape(shape)


def pack_codes(codes: Tensor, levels: int, out: Tensor | None = None) -> Tensor:
    row_count, column_count = codes.shape
    tile_row_count = count_tiles(row_count)
    tile_column_count = count_tiles(column_count)
    bits = BITS_PER_CODE[levels]
    if row_count % TILE_SIZE or column_count % TILE_SIZE:
        codes = F.pad(codes, (0, -column_count % TILE_SIZE, 0, -row_count % TILE_SIZE))
    packed_weights = codes.new_empty(codes.numel() * bits // 8) if out is None else out
    code_words = _view_words(codes, tile_row_count, TILE_SIZE, tile_column_count, 4)
    packed_words = _view_words(packed_weights, tile_row_count, tile_column_count, bits // 2, TILE_SIZE)
    pack_words(code_words, bits, packed_words)
    return packed_weights


def unpack_codes(packed_weights: Tensor, levels: int, row_count: int, column_count: int) -> Tensor:
    tile_row_count = count_tiles(row_count)
    tile_column_count = count_tiles(column_count)
    bits = BITS_PER_CODE[levels]
    codes = packed_weights.new_empty(tile_row_count * TILE_SIZE, tile_column_count * TILE_SIZE)
    packed_words = _view_words(packed_weights, tile_row_count, tile_column_count, bits // 2, TILE_SIZE)
    code_words = _view_words(codes, tile_row_count, TILE_SIZE, tile_column_count, 4)
    unpack_words(packed_words, bits, code_words)
    return codes[:row_count, :column_count]


def decode_trits(trits: Tensor) -> Tensor:
    code_chunks = trits.new_zeros(TRITS_PER_BYTE, trits.shape[1])
    transpose_digits(_to_numpy(trits), _to_numpy(code_chunks))
    return code_chunks.flatten()
