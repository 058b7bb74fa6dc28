"""All stages of a butterfly, on rows that stay in registers.

A row is two vectors, `left` and `right`, of SLOT_COUNT values, and a stage is a Givens rotation of `left[j]` and
`right[j]` in each *slot* j. Between stages, half of the values are exchanged between slots through shared memory.
B takes the row in *interleaved* order (coordinates 2p and 2p + 1 share a slot) and returns it in *split-half* order
(j and N // 2 + j share one). B^T does the reverse, so no reordering is needed between the two.

Several rows are concatenated in one flat tensor and share the sines and cosines. The tensor is flat because Triton
confines a two-dimensional gather to single warps.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from .. import layout
from ..operands import Rotation
from .launching import INTERPRETED, round_up_to_power_of_two
from .prefetch import prefetch_bytes

#: The widest row that fits in the registers of one program.
MAX_WIDTH = 16384
#: Adding this rounds a float32 below 2^22 to an integer, ties to even, faster than a conversion does.
ROUNDING_BIAS = tl.constexpr(1.5 * 2**23)

_count_local_stages = triton.constexpr_function(layout.count_local_stages)
_ANGLE_STEP = tl.constexpr(layout.ANGLE_STEP)
_TWO_PI = tl.constexpr(2 * math.pi)
#: The leading bits of 2 pi, few enough that their multiples are exact (Cody-Waite range reduction).
_TWO_PI_HIGH = tl.constexpr(6.28125)
_SQRT_HALF = tl.constexpr(math.sqrt(0.5))


class RotationParams(NamedTuple):
    """A `Rotation` as a kernel argument. With stages but no angles, it is the Hadamard butterfly."""

    angles: Tensor | None
    codes: Tensor | None
    stage_count: tl.constexpr
    stride: tl.constexpr  # between the angles of consecutive rotations, or 0 if there is only one
    is_broadcast: tl.constexpr  # whether `angles` is one value, which all pairs add to their codes


#: Used instead of None, because Triton 3.6 cannot compare None with a tuple that contains None.
NO_ROTATION = RotationParams(None, None, tl.constexpr(0), tl.constexpr(0), tl.constexpr(False))


def make_rotation_params(rotation: Rotation | None) -> RotationParams:
    if rotation is None or not rotation.angles.numel():
        return NO_ROTATION
    rotation_count, stage_count, pair_count = rotation.angles.shape
    codes = None if rotation.codes is None else rotation.codes.contiguous()
    stride = stage_count * pair_count if rotation_count > 1 else 0
    is_broadcast = codes is not None and not any(rotation.angles.stride())
    angles = rotation.angles.as_strided((1,), (1,)) if is_broadcast else rotation.angles.contiguous()
    return RotationParams(angles, codes, tl.constexpr(stage_count), tl.constexpr(stride), tl.constexpr(is_broadcast))


def make_hadamard_params(width: int) -> RotationParams:
    return NO_ROTATION._replace(stage_count=tl.constexpr(layout.count_full_stages(width)))


def count_slots(width: int) -> int:
    return round_up_to_power_of_two(width - width // 2)


@triton.jit
def broadcast_to_slots(row_values: tl.tensor, SLOT_COUNT: tl.constexpr) -> tl.tensor:
    """Broadcast one value per row to the flat tensor."""
    ROW_COUNT: tl.constexpr = row_values.shape[0]
    return tl.broadcast_to(row_values[:, None], (ROW_COUNT, SLOT_COUNT)).reshape(ROW_COUNT * SLOT_COUNT)


@triton.jit
def broadcast_to_rows(slot_values: tl.tensor, ROW_COUNT: tl.constexpr) -> tl.tensor:
    """Broadcast one value per slot to the flat tensor."""
    SLOT_COUNT: tl.constexpr = slot_values.shape[0]
    return tl.broadcast_to(slot_values[None, :], (ROW_COUNT, SLOT_COUNT)).reshape(ROW_COUNT * SLOT_COUNT)


@triton.jit
def stack_rows(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.join(first, second).trans().reshape(2 * first.shape[0])


@triton.jit
def unstack_rows(stacked: tl.tensor) -> tuple:
    return stacked.reshape(2, stacked.shape[0] // 2).trans().split()


@triton.jit
def _compute_pair_index(slot: tl.tensor, WIDTH: tl.constexpr, IS_LOCAL: tl.constexpr) -> tl.tensor:
    """Return the index of the slot's angle within a stage."""
    pair = slot
    if IS_LOCAL:
        # The highest local bit selects the half of the row, so that the last exchange leaves it in split-half order.
        HALF_BIT: tl.constexpr = _count_local_stages(WIDTH) - 1
        half_offset = (slot >> HALF_BIT & 1) * (WIDTH // 4)
        pair = half_offset + (slot >> (HALF_BIT + 1) << HALF_BIT) + (slot & ((1 << HALF_BIT) - 1))
    return pair


@triton.jit
def disable_vectorization(pointers: tl.tensor) -> tl.tensor:
    """Vector loads would give a thread adjacent slots, which causes bank conflicts in the exchanges."""
    return tl.max_contiguous(pointers, 1)


@triton.jit
def _locate_pairs(
    base: tl.tensor, slot: tl.tensor, WIDTH: tl.constexpr, IS_LOCAL: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    """Return `base + STRIDE * pair`. Summed in two terms, a thread's pointers are one register plus constants."""
    pointers = base + _compute_pair_index(slot & 511, WIDTH, IS_LOCAL) * STRIDE
    return pointers + _compute_pair_index(slot & -512, WIDTH, IS_LOCAL) * STRIDE


@triton.jit
def locate_coordinates(base: tl.tensor, slot: tl.tensor, WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr) -> tuple:
    """Return `base` plus each slot's left coordinate, the same for its right one, and a mask for each of the two."""
    IS_LOCAL: tl.constexpr = INTERLEAVED and _count_local_stages(WIDTH) > 0
    left = _locate_pairs(base, slot, WIDTH, IS_LOCAL, 2 if IS_LOCAL else 1)
    right = left + (1 if IS_LOCAL else WIDTH // 2)
    return left, right, slot < WIDTH // 2, slot < WIDTH - WIDTH // 2


@triton.jit
def compute_cos_sin(angle: tl.tensor) -> tuple:
    """Reduce `angle` to [-pi, pi], where the hardware's approximations are accurate to 2^-20, and apply them."""
    periods = (angle * (1 / _TWO_PI) + ROUNDING_BIAS) - ROUNDING_BIAS
    angle = angle - periods * _TWO_PI_HIGH - periods * (_TWO_PI - _TWO_PI_HIGH)
    if INTERPRETED:
        cos = tl.cos(angle)
        sin = tl.sin(angle)
    else:
        cos = libdevice.fast_cosf(angle)
        sin = libdevice.fast_sinf(angle)
    return cos, sin


@triton.jit
def prefetch_angles(rotation: RotationParams, rotation_index: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Prefetch all stages at once. With few rows, no other work hides the memory latency of each stage."""
    ANGLE_COUNT: tl.constexpr = rotation.stage_count * (WIDTH // 2)
    if rotation.angles is not None and not rotation.is_broadcast:
        prefetch_bytes(rotation.angles + rotation_index.to(tl.int64) * rotation.stride, 4 * ANGLE_COUNT)
    if rotation.codes is not None:
        prefetch_bytes(rotation.codes + rotation_index.to(tl.int64) * rotation.stride, ANGLE_COUNT)


@triton.jit
def _compute_angle_mask(
    slot: tl.tensor, stage: tl.tensor, rotation: RotationParams, PAIR_COUNT: tl.constexpr, STOP_STAGE: tl.constexpr
) -> tl.tensor:
    """Return whether each slot has an angle. A truncated butterfly still runs all local exchanges, without angles."""
    if rotation.stage_count >= STOP_STAGE:
        mask = slot < PAIR_COUNT
    else:
        mask = slot < tl.where(stage < rotation.stage_count, PAIR_COUNT, 0)
    return mask


@triton.jit
def _load_stage(
    rotation: RotationParams, offset: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr, IS_LOCAL: tl.constexpr
) -> tuple:
    """Return a stage's angles and codes, zero where masked. They are not converted, which would wait for the loads."""
    slot = tl.arange(0, mask.shape[0])
    angles = tl.zeros(slot.shape, tl.float32)
    codes = tl.zeros(slot.shape, tl.uint8)
    if rotation.is_broadcast:
        angles = tl.where(mask, tl.load(rotation.angles), 0.0)
    elif rotation.angles is not None:
        angle_pointers = _locate_pairs(rotation.angles + offset, slot, WIDTH, IS_LOCAL, 1)
        angles = tl.load(disable_vectorization(angle_pointers), mask, other=0.0)
    if rotation.codes is not None:
        code_pointers = _locate_pairs(rotation.codes + offset, slot, WIDTH, IS_LOCAL, 1)
        codes = tl.load(disable_vectorization(code_pointers), mask, other=0)
    return angles, codes


@triton.jit
def _exchange_values(
    left: tl.tensor,
    right: tl.tensor,
    stage: tl.tensor,
    WIDTH: tl.constexpr,
    SLOT_COUNT: tl.constexpr,
    STAGE_COUNT: tl.constexpr,
    IS_LOCAL: tl.constexpr,
    INVERSE: tl.constexpr,
) -> tuple:
    """Permute from the pairs of `stage` to those of the next stage, or to split-half order after the last."""
    index = tl.arange(0, left.shape[0])
    LOCAL_STAGE_COUNT: tl.constexpr = _count_local_stages(WIDTH)
    if IS_LOCAL:
        partner = ((index & 511) ^ (1 << stage)) ^ (index & -512)
        is_upper = (partner & (1 << stage)) == 0
        received = tl.gather(tl.where(is_upper, left, right), partner, 0)
        left = tl.where(is_upper, received, left)
        right = tl.where(is_upper, right, received)
    elif STAGE_COUNT > LOCAL_STAGE_COUNT + 1:
        # The other stages shift the right half cyclically, and the last one reverts the accumulated shift.
        RIGHT_COUNT: tl.constexpr = WIDTH - WIDTH // 2
        REVERT_OFFSET: tl.constexpr = 2 * RIGHT_COUNT + (1 << LOCAL_STAGE_COUNT)
        shift = tl.where(stage + 1 < STAGE_COUNT, 1 << stage, -(1 << stage) + REVERT_OFFSET) % RIGHT_COUNT
        if INVERSE:
            shift = (-shift + RIGHT_COUNT) % RIGHT_COUNT
        source = index + tl.where(index % SLOT_COUNT + shift < RIGHT_COUNT, shift, shift - RIGHT_COUNT)
        right = tl.gather(right, source, 0)
    return left, right


@triton.jit
def _accumulate_angle_gradient(
    grad_angles: tl.tensor, mask: tl.tensor, left: tl.tensor, right: tl.tensor, NEGATE: tl.constexpr
) -> None:
    """Add one stage's gradient to `grad_angles`. `left` and `right` are the values stacked on their gradients."""
    SLOT_COUNT: tl.constexpr = grad_angles.shape[0]
    ROW_COUNT: tl.constexpr = left.shape[0] // SLOT_COUNT // 2
    left, grad_left = unstack_rows(left)
    right, grad_right = unstack_rows(right)
    gradient = tl.sum((grad_right * left - grad_left * right).reshape(ROW_COUNT, SLOT_COUNT), 0)
    tl.atomic_add(grad_angles, -gradient if NEGATE else gradient, mask, sem="relaxed")


@triton.jit
def _apply_stages(
    left: tl.tensor,
    right: tl.tensor,
    rotation: RotationParams,
    rotation_index: tl.tensor,
    grad_angles: tl.tensor,
    WIDTH: tl.constexpr,
    SLOT_COUNT: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    IS_LOCAL: tl.constexpr,
) -> tuple:
    """Apply the local stages if `IS_LOCAL`, and otherwise the remaining ones. See `apply_butterfly`."""
    FIRST_STAGE: tl.constexpr = 0 if IS_LOCAL else _count_local_stages(WIDTH)
    STOP_STAGE: tl.constexpr = _count_local_stages(WIDTH) if IS_LOCAL else rotation.stage_count
    if STOP_STAGE > FIRST_STAGE:
        PAIR_COUNT: tl.constexpr = WIDTH // 2
        ROW_COUNT: tl.constexpr = left.shape[0] // SLOT_COUNT
        STAGE_STEP: tl.constexpr = -1 if TRANSPOSE else 1
        # Loading the next stage early hides its latency, but the widest rows have no registers left for it.
        PRELOAD: tl.constexpr = SLOT_COUNT <= 2048
        slot = tl.arange(0, SLOT_COUNT)
        offset = rotation_index.to(tl.int64) * rotation.stride
        stage = tl.full((), STOP_STAGE - 1 if TRANSPOSE else FIRST_STAGE, tl.int32)
        if PRELOAD:
            first_mask = _compute_angle_mask(slot, stage, rotation, PAIR_COUNT, STOP_STAGE)
            angles, codes = _load_stage(rotation, offset + stage * PAIR_COUNT, first_mask, WIDTH, IS_LOCAL)
        for _ in range(STOP_STAGE - FIRST_STAGE):
            mask = _compute_angle_mask(slot, stage, rotation, PAIR_COUNT, STOP_STAGE)
            if TRANSPOSE:
                left, right = _exchange_values(
                    left, right, stage, WIDTH, SLOT_COUNT, rotation.stage_count, IS_LOCAL, INVERSE=True
                )
            if grad_angles is not None:
                pointers = _locate_pairs(grad_angles + (offset + stage * PAIR_COUNT), slot, WIDTH, IS_LOCAL, 1)
                _accumulate_angle_gradient(disable_vectorization(pointers), mask, left, right, not TRANSPOSE)
            if not PRELOAD:
                angles, codes = _load_stage(rotation, offset + stage * PAIR_COUNT, mask, WIDTH, IS_LOCAL)
            if rotation.angles is None:
                cos = tl.where(mask, _SQRT_HALF, 1.0)
                sin = tl.where(mask, _SQRT_HALF, 0.0)
            elif rotation.codes is None:
                cos, sin = compute_cos_sin(angles)
            else:
                cos, sin = compute_cos_sin(angles + codes.to(tl.float32) * _ANGLE_STEP)
            if PRELOAD:
                next_stage = tl.minimum(tl.maximum(stage + STAGE_STEP, FIRST_STAGE), STOP_STAGE - 1)
                next_mask = _compute_angle_mask(slot, next_stage, rotation, PAIR_COUNT, STOP_STAGE)
                angles, codes = _load_stage(rotation, offset + next_stage * PAIR_COUNT, next_mask, WIDTH, IS_LOCAL)
            cos = broadcast_to_rows(cos, ROW_COUNT)
            sin = broadcast_to_rows(-sin if TRANSPOSE else sin, ROW_COUNT)
            left, right = cos * left - sin * right, sin * left + cos * right
            if not TRANSPOSE:
                left, right = _exchange_values(
                    left, right, stage, WIDTH, SLOT_COUNT, rotation.stage_count, IS_LOCAL, INVERSE=False
                )
            stage += STAGE_STEP
    return left, right


@triton.jit
def apply_butterfly(
    left: tl.tensor,
    right: tl.tensor,
    rotation: RotationParams,
    rotation_index: tl.tensor,
    grad_angles: tl.tensor,
    WIDTH: tl.constexpr,
    SLOT_COUNT: tl.constexpr,
    TRANSPOSE: tl.constexpr,
) -> tuple:
    """Apply B, or B^T if `TRANSPOSE`.

    Args:
        left, right: Shape (row_count * SLOT_COUNT,). In interleaved order for B, and in split-half order for B^T.
        rotation_index: A scalar that selects the angles for all rows.
        grad_angles: None, or a pointer to a tensor of the angles' shape. The rows are then a rotation's outputs stacked
            on their gradients; this call inverts that rotation and accumulates the gradient of its angles.

    Returns:
        `left` and `right`, in the other order.
    """
    left, right = _apply_stages(
        left, right, rotation, rotation_index, grad_angles, WIDTH, SLOT_COUNT, TRANSPOSE, IS_LOCAL=not TRANSPOSE
    )
    return _apply_stages(
        left, right, rotation, rotation_index, grad_angles, WIDTH, SLOT_COUNT, TRANSPOSE, IS_LOCAL=TRANSPOSE
    )
