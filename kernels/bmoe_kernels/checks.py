"""Validation of the operands' shapes, dtypes and devices, so that no kernel reads out of bounds.

Every function raises ValueError for an invalid operand. Values that are used as indices are checked or masked by the
kernels themselves, which needs no device synchronization.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .layout import TILE_SIZE, count_full_stages, count_tiles
from .operands import ACTIVATIONS, FACTOR_COUNT, UPDATED_PROJECTIONS, Experts, Projection, Rotation, Substrates
from .trellis_layout import MAX_RATE, STATE_BITS, TABLE_HEADER_COLUMNS, is_trellis_table


def _check_tensor(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
        raise ValueError(
            f"{name} must be {dtype} of shape {shape} on {device}, "
            f"got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
        )


def check_rows(x: Tensor) -> None:
    if x.ndim != 2 or not x.shape[1] or not x.is_floating_point():
        raise ValueError(
            f"x must be a floating-point tensor of shape (rows, width), got {x.dtype} of shape {tuple(x.shape)}"
        )


def check_rotation(rotation: Rotation | None, width: int, rotation_count: int | None, device: torch.device) -> None:
    """Check that `rotation` holds either one butterfly of `width` or `rotation_count` of them (any number if None)."""
    if rotation is None:
        return
    angles, codes = rotation
    shape = angles.shape
    if len(shape) != 3 or not shape[0] or shape[1] > count_full_stages(width):
        raise ValueError(
            f"angles must be of shape (rotations, up to {count_full_stages(width)} stages, {width // 2}), "
            f"got {tuple(shape)}"
        )
    if rotation_count is None or shape[0] == 1:
        rotation_count = shape[0]
    expected_shape = (rotation_count, shape[1], width // 2)
    _check_tensor("angles", angles, expected_shape, torch.float32, device)
    if codes is not None:
        _check_tensor("angle codes", codes, expected_shape, torch.uint8, device)


def check_rotate(x: Tensor, angles: Tensor, rotation_index: Tensor | None) -> None:
    check_rows(x)
    check_rotation(Rotation(angles), x.shape[1], None, x.device)
    if len(angles) > 1:
        if rotation_index is None:
            raise ValueError(f"angles holds {len(angles)} rotations, so rotation_index is required, got None")
        _check_tensor("rotation_index", rotation_index, (x.shape[0],), torch.int64, x.device)


def check_substrates(
    substrates: Substrates, column_count: int, device: torch.device, substrate_count: int | None = None
) -> int:
    """Check that there are `substrate_count` matrices (any number if None), and return their row count."""
    packed_weights, table, scales, latent = substrates
    if scales.ndim != 3 or not scales.numel():
        raise ValueError(f"scales must be of shape (substrates, rows, groups), got {tuple(scales.shape)}")
    actual_count, row_count, group_count = scales.shape
    if substrate_count is None:
        substrate_count = actual_count
    if group_count > 1 and column_count % (group_count * TILE_SIZE):
        raise ValueError(
            f"scales has {group_count} groups, which do not divide {column_count} columns into multiples of {TILE_SIZE}"
        )
    _check_tensor("scales", scales, (substrate_count, row_count, group_count), torch.float32, device)
    table_width = TABLE_HEADER_COLUMNS
    if is_trellis_table(table):
        if group_count > 1:
            raise ValueError(f"trellis-coded substrates have one scale per row, got {group_count} groups")
        table_width += count_tiles(row_count)
    _check_tensor("substrates.table", table, (substrate_count, table_width), torch.int64, device)
    _check_tensor("packed_weights", packed_weights, (packed_weights.numel(),), torch.uint8, device)
    if latent is not None:
        _check_tensor("latent", latent, (substrate_count, row_count, column_count), torch.float32, device)
    return row_count


def check_trellis_rows(substrates: Substrates, row_index: Tensor, column_count: int) -> None:
    device = substrates.packed_weights.device
    check_substrates(substrates, column_count, device, substrate_count=1)
    if not is_trellis_table(substrates.table):
        raise ValueError(f"substrates must be trellis-coded, got a table of shape {tuple(substrates.table.shape)}")
    _check_tensor("row_index", row_index, (row_index.numel(),), torch.int64, device)


def check_trellis_search(targets: Tensor, weights: Tensor, rates: Tensor, states: Tensor, commit_count: int) -> None:
    check_rows(targets)
    sequence_count, length = targets.shape
    _check_tensor("targets", targets, (sequence_count, length), torch.float32, targets.device)
    _check_tensor("weights", weights, (sequence_count, TILE_SIZE), torch.float32, targets.device)
    _check_tensor("rates", rates, (sequence_count,), torch.int64, targets.device)
    _check_tensor("states", states, (sequence_count,), torch.uint8, targets.device)
    if length % STATE_BITS or commit_count % STATE_BITS or not 0 < commit_count <= length:
        raise ValueError(
            f"commit_count={commit_count} and the length of targets, {length}, must be positive multiples of "
            f"{STATE_BITS}, and commit_count at most that length"
        )
    if sequence_count and not 1 <= rates.min() <= rates.max() <= MAX_RATE:
        raise ValueError(f"rates must be from 1 to {MAX_RATE}, got values from {rates.min()} to {rates.max()}")


def check_linear(x: Tensor, substrates: Substrates) -> None:
    check_rows(x)
    check_substrates(substrates, x.shape[1], x.device, substrate_count=1)


def check_multiply(x: Tensor, substrates: Substrates, row_offsets: Tensor) -> None:
    check_rows(x)
    check_substrates(substrates, x.shape[1], x.device)
    _check_tensor("row_offsets", row_offsets, (len(substrates.table) + 1,), torch.int64, x.device)


def _check_projection(
    projection: Projection, column_count: int, expert_count: int, substrate_count: int | None, device: torch.device
) -> int:
    """Check a projection, and return its row count."""
    substrates, phi, gain, bias = projection
    row_count = check_substrates(substrates, column_count, device, substrate_count)
    check_rotation(phi, row_count, expert_count, device)
    if gain is not None:
        _check_tensor("gain", gain, (expert_count, row_count), torch.float32, device)
    if bias is not None:
        _check_tensor("bias", bias, (expert_count, row_count), torch.float32, device)
    return row_count


def check_routing(x: Tensor, expert_index: Tensor, routing_weights: Tensor) -> None:
    shape = expert_index.shape
    if not (x.ndim == len(shape) == 2 and shape[0] == x.shape[0] and routing_weights.shape == shape):
        raise ValueError(
            "x must be of shape (T, width), and expert_index and routing_weights both (T, k); got "
            f"{tuple(x.shape)}, {tuple(shape)} and {tuple(routing_weights.shape)}"
        )
    if (
        expert_index.dtype not in (torch.int64, torch.int32)
        or not x.device == expert_index.device == routing_weights.device
    ):
        raise ValueError(
            f"expert_index must be int64 or int32, and it and routing_weights must be on {x.device}; got "
            f"{expert_index.dtype} on {expert_index.device} and routing_weights on {routing_weights.device}"
        )


def check_experts(x: Tensor, expert_index: Tensor, routing_weights: Tensor, block: Experts) -> None:
    check_rows(x)
    check_routing(x, expert_index, routing_weights)
    width = x.shape[1]
    device = x.device
    expert_count = block.substrate_of.numel()
    _check_tensor("substrate_of", block.substrate_of, (max(expert_count, 1),), torch.int64, device)
    check_rotation(block.theta_in, width, expert_count, device)
    expert_width = _check_projection(block.up, width, expert_count, None, device)
    scales_shape = block.up.substrates.scales.shape
    substrate_count = scales_shape[0]
    if block.gate is not None:
        _check_projection(block.gate, width, expert_count, substrate_count, device)
        _check_tensor(
            "gate.substrates.scales", block.gate.substrates.scales, tuple(scales_shape), torch.float32, device
        )
    check_rotation(block.theta_hidden, expert_width, expert_count, device)
    if block.down is not None:
        _check_projection(block.down, expert_width, expert_count, substrate_count, device)
    elif block.gate is not None or block.theta_hidden is not None:
        raise ValueError("a block with gate or theta_hidden requires a down projection, got down=None")
    if block.activation.name not in ACTIVATIONS:
        raise ValueError(f"activation.name must be one of {ACTIVATIONS}, got {block.activation.name!r}")


def check_updates(x: Tensor, block: Experts, flat_updates: Sequence[Tensor | None]) -> None:
    """Check the result of `flatten_updates` for a `block` that has passed `check_experts`."""
    if block.down is None:
        raise ValueError("the fused kernel applies updates only to a block with a down projection, got down=None")
    expert_count = len(block.substrate_of)
    expert_width = block.up.substrates.scales.shape[1]
    factor_pairs = zip(flat_updates[::FACTOR_COUNT], flat_updates[1::FACTOR_COUNT], strict=True)
    for name, (right, left) in zip(UPDATED_PROJECTIONS, factor_pairs, strict=True):
        if right is None and left is None:
            continue
        projection = getattr(block, name)
        if right is None or left is None or projection is None:
            raise ValueError(f"an update of {name} requires that projection and both factors")
        rank = right.shape[1:2]
        right_shape = (expert_count, *rank, expert_width if name == "down" else x.shape[1])
        left_shape = (expert_count, *rank, projection.substrates.scales.shape[1])
        _check_tensor(f"the right factor of {name}", right, right_shape, torch.float32, x.device)
        _check_tensor(f"the transposed left factor of {name}", left, left_shape, torch.float32, x.device)
