"""The butterfly on the CPU. It rotates one row at a time in place, so a row's result does not depend on its batch.

The kernels share these parameters:
    cos_sin_cache: Shape (2, stages * N // 2). The cosines and sines of one rotation's angles.
    angle_stride: 1, or 0 if all angles are equal and `cos_sin_cache` has only sixteen columns.
    gradients: None in the forward pass. The backward pass applies the inverse rotation to the output, which recomputes
        each stage's values, so nothing is stored. It rotates `gradients.row` too, and adds to `gradients.angles`.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import float32

from .. import layout
from .elementwise import compute_cos_sin, copy_row, fill_row
from .jit import Array, jit_allocating, jit_entry_point, jit_inline, jit_kernel, jit_specialized
from .threads import choose_thread_count, partition_range, run_in_parallel
from .vectors import (
    LANE_COUNT,
    Vector,
    accumulate_pair_sums,
    load_pair_values,
    load_vector,
    rotate_pairs_90_degrees,
    splat_scalar,
    store_vector,
)

#: The `cached_index` of a `cos_sin_cache` that holds no rotation yet.
NOT_CACHED = -1
#: The number of stages whose pairs are within one vector.
_IN_REGISTER_STAGES = 4

_count_local_stages = jit_inline(layout.count_local_stages)


class RotationArrays(NamedTuple):
    """An `operands.Rotation` inside a kernel. An absent tensor is an empty array."""

    angles: Array  # (R, stages, N // 2) float32
    codes: Array  # (R, stages, N // 2) uint8


class _Gradients(NamedTuple):
    row: Array  # (N,)
    angles: Array  # (stages * N // 2,)


@jit_specialized
def _rotate_lanes(
    vector: Vector,
    offset: int,
    cos_sin_cache: Array,
    angle_index: int,
    angle_stride: int,
    sign: Vector,
    stage: int,
    gradients: _Gradients | None,
) -> Vector:
    """Apply one stage within `vector`, which is at `offset` in its row, with the eight angles from `angle_index`."""
    cos = load_pair_values(cos_sin_cache, angle_index * angle_stride, stage)
    sin = load_pair_values(cos_sin_cache, cos_sin_cache.shape[1] + angle_index * angle_stride, stage)
    perpendicular = sign * rotate_pairs_90_degrees(vector, stage)
    if gradients is not None:
        gradient = load_vector(gradients.row, offset)
        accumulate_pair_sums(gradients.angles, angle_index, splat_scalar(float32(-1)) * perpendicular * gradient, stage)
        store_vector(gradients.row, offset, cos * gradient + sin * (sign * rotate_pairs_90_degrees(gradient, stage)))
    return cos * vector + sin * perpendicular


@jit_inline
def _apply_in_register_stages(
    x: Array, cos_sin_cache: Array, angle_stride: int, transpose: bool, gradients: _Gradients | None
) -> None:
    """Apply stages 0 to 3, with one load and one store for each vector. Unrolled, as `stage` must be a constant."""
    half = len(x) // 2
    for offset in range(0, len(x), LANE_COUNT):
        y = load_vector(x, offset)
        pair = offset >> 1
        if transpose:
            sign = splat_scalar(float32(-1))
            y = _rotate_lanes(y, offset, cos_sin_cache, pair + 3 * half, angle_stride, sign, 3, gradients)
            y = _rotate_lanes(y, offset, cos_sin_cache, pair + 2 * half, angle_stride, sign, 2, gradients)
            y = _rotate_lanes(y, offset, cos_sin_cache, pair + half, angle_stride, sign, 1, gradients)
            y = _rotate_lanes(y, offset, cos_sin_cache, pair, angle_stride, sign, 0, gradients)
        else:
            sign = splat_scalar(float32(1))
            y = _rotate_lanes(y, offset, cos_sin_cache, pair, angle_stride, sign, 0, gradients)
            y = _rotate_lanes(y, offset, cos_sin_cache, pair + half, angle_stride, sign, 1, gradients)
            y = _rotate_lanes(y, offset, cos_sin_cache, pair + 2 * half, angle_stride, sign, 2, gradients)
            y = _rotate_lanes(y, offset, cos_sin_cache, pair + 3 * half, angle_stride, sign, 3, gradients)
        store_vector(x, offset, y)


@jit_inline
def _rotate_vector_pair(
    x: Array,
    left: int,
    right: int,
    cos_sin_cache: Array,
    angle_index: int,
    angle_stride: int,
    gradients: _Gradients | None,
) -> None:
    """Rotate the vectors at offsets `left` and `right` of `x` by the sixteen angles from `angle_index`."""
    cos = load_vector(cos_sin_cache, angle_index * angle_stride)
    sin = load_vector(cos_sin_cache, cos_sin_cache.shape[1] + angle_index * angle_stride)
    x_left = load_vector(x, left)
    x_right = load_vector(x, right)
    store_vector(x, left, cos * x_left - sin * x_right)
    store_vector(x, right, cos * x_right + sin * x_left)
    if gradients is not None:
        grad_left = load_vector(gradients.row, left)
        grad_right = load_vector(gradients.row, right)
        grad_angles = load_vector(gradients.angles, angle_index) + (grad_left * x_right - grad_right * x_left)
        store_vector(gradients.angles, angle_index, grad_angles)
        store_vector(gradients.row, left, cos * grad_left - sin * grad_right)
        store_vector(gradients.row, right, cos * grad_right + sin * grad_left)


@jit_inline
def _rotate_slices(
    x: Array,
    left: int,
    right: int,
    length: int,
    cos_sin_cache: Array,
    angle_index: int,
    angle_stride: int,
    transpose: bool,
    gradients: _Gradients | None,
) -> None:
    """Rotate `x[left + i]` and `x[right + i]` by angle `angle_index + i`, for each i in `range(length)`."""
    if transpose:
        left, right = right, left
    vectorized_length = length & -LANE_COUNT
    for i in range(0, vectorized_length, LANE_COUNT):
        _rotate_vector_pair(x, left + i, right + i, cos_sin_cache, angle_index + i, angle_stride, gradients)
    for i in range(vectorized_length, length):
        cos = cos_sin_cache[0, (angle_index + i) * angle_stride]
        sin = cos_sin_cache[1, (angle_index + i) * angle_stride]
        x_left = x[left + i]
        x_right = x[right + i]
        x[left + i] = cos * x_left - sin * x_right
        x[right + i] = cos * x_right + sin * x_left
        if gradients is not None:
            grad_left = gradients.row[left + i]
            grad_right = gradients.row[right + i]
            gradients.angles[angle_index + i] += grad_left * x_right - grad_right * x_left
            gradients.row[left + i] = cos * grad_left - sin * grad_right
            gradients.row[right + i] = cos * grad_right + sin * grad_left


@jit_kernel
def apply_butterfly(
    x: Array, cos_sin_cache: Array, angle_stride: int, stage_count: int, transpose: bool, gradients: _Gradients | None
) -> None:
    """Apply B or B^T to `x` (N,) in place. `reference.butterfly.compute_stage_pairs` defines each stage's pairs."""
    left_size = len(x) // 2
    right_size = len(x) - left_size
    local_stage_count = _count_local_stages(len(x))
    fused_stage_count = _IN_REGISTER_STAGES if min(local_stage_count, stage_count) >= _IN_REGISTER_STAGES else 0
    if fused_stage_count and not transpose:
        _apply_in_register_stages(x, cos_sin_cache, angle_stride, False, gradients)
    for iteration in range(stage_count - fused_stage_count):
        stage = stage_count - 1 - iteration if transpose else fused_stage_count + iteration
        stride = 1 << stage
        first_angle = stage * left_size
        if _IN_REGISTER_STAGES <= stage < local_stage_count:
            # Each slice is only a few vectors long, so one flat loop is faster than a loop for each slice.
            swap_offset = stride if transpose else 0
            for pair in range(0, left_size, LANE_COUNT):
                start = pair + (pair & -stride)
                left = start + swap_offset
                right = start + stride - swap_offset
                _rotate_vector_pair(x, left, right, cos_sin_cache, first_angle + pair, angle_stride, gradients)
        elif stage < local_stage_count:
            left = 0
            while left < len(x):
                angle = first_angle + (left >> 1)
                _rotate_slices(x, left, left + stride, stride, cos_sin_cache, angle, angle_stride, transpose, gradients)
                left += 2 * stride
        else:
            # The right half is shifted cyclically, so it is two slices: before and after it wraps around.
            shift = (stride - (1 << local_stage_count)) % right_size
            wrap = min(left_size, right_size - shift)
            _rotate_slices(
                x, 0, left_size + shift, wrap, cos_sin_cache, first_angle, angle_stride, transpose, gradients
            )
            _rotate_slices(
                x,
                wrap,
                left_size,
                left_size - wrap,
                cos_sin_cache,
                first_angle + wrap,
                angle_stride,
                transpose,
                gradients,
            )
    if fused_stage_count and transpose:
        _apply_in_register_stages(x, cos_sin_cache, angle_stride, True, gradients)


@jit_allocating
def make_hadamard_cos_sin() -> Array:
    """Return the `cos_sin_cache` of the Hadamard butterfly, for an `angle_stride` of 0."""
    cos_sin_cache = np.empty((2, LANE_COUNT), float32)
    for values in cos_sin_cache:
        fill_row(values, float32(math.sqrt(0.5)))
    return cos_sin_cache


@jit_kernel
def _fill_cos_sin_cache(rotation: RotationArrays, rotation_index: int, cos_sin_cache: Array) -> None:
    angles, codes = rotation
    flat_angles = angles[rotation_index].flat
    cos = cos_sin_cache[0]
    sin = cos_sin_cache[1]
    # Until the last loop, `cos` holds the decoded angles.
    for i in range(angles[rotation_index].size):
        cos[i] = flat_angles[i]
    if len(codes):
        flat_codes = codes[rotation_index].flat
        for i in range(codes[rotation_index].size):
            cos[i] += float32(layout.ANGLE_STEP) * float32(np.int32(flat_codes[i]))
    for i in range(angles[rotation_index].size):
        cos[i], sin[i] = compute_cos_sin(cos[i])


@jit_kernel
def rotate_row(
    x: Array,
    rotation: RotationArrays,
    rotation_index: int,
    cos_sin_cache: Array,
    cached_index: int,
    transpose: bool,
    gradients: _Gradients | None,
) -> int:
    """Rotate `x` (N,) in place by one butterfly of `rotation`, or do nothing if `rotation` is absent.

    `rotation_index` is ignored if there is only one butterfly. `cos_sin_cache` is refilled unless it already holds that
    butterfly, according to `cached_index`.

    Returns:
        The `cached_index` for the next call with the same `rotation` and `cos_sin_cache`.
    """
    angles = rotation.angles
    if angles.size:
        rotation_index = rotation_index if len(angles) > 1 else 0
        if rotation_index != cached_index:
            _fill_cos_sin_cache(rotation, rotation_index, cos_sin_cache)
        apply_butterfly(x, cos_sin_cache, 1, angles.shape[1], transpose, gradients)
    return rotation_index


@jit_kernel
def _rotate_task(
    thread_index: int,
    thread_count: int,
    x: Array,
    rotation: RotationArrays,
    rotation_index: Array,
    transpose: bool,
    cos_sin_caches: Array,
    out: Array,
) -> None:
    cached_index = NOT_CACHED
    for row in partition_range(len(x), thread_index, thread_count):
        copy_row(x[row], out[row])
        index = rotation_index[row] if len(rotation_index) else 0
        cached_index = rotate_row(
            out[row], rotation, index, cos_sin_caches[thread_index], cached_index, transpose, None
        )


@jit_entry_point
def rotate_kernel(
    max_threads: int, x: Array, angles: Array, codes: Array, rotation_index: Array, transpose: bool, out: Array
) -> None:
    """Write `reference.rotate` of `x` (P, N) to `out`. `rotation_index` is (P,), or empty for a shared rotation."""
    cos_sin_caches = np.empty((max_threads, 2, angles[0].size), float32)
    operands = (x, RotationArrays(angles, codes), rotation_index, transpose, cos_sin_caches, out)
    run_in_parallel(_rotate_task, choose_thread_count(x.size, max_threads), operands)


@jit_kernel
def _rotate_backward_task(
    thread_index: int,
    thread_count: int,
    y: Array,
    grad_output: Array,
    rotation: RotationArrays,
    rotation_index: Array,
    transpose: bool,
    cos_sin_caches: Array,
    row_buffers: Array,
    grad_x: Array,
    grad_angles: Array,
) -> None:
    cached_index = NOT_CACHED
    for row in range(len(y)):
        # Each row of `grad_angles` has one writer: a thread processes whole rotations, or has its own partial sum.
        index = rotation_index[row] if len(rotation_index) else row * thread_count // len(y)
        if index % thread_count == thread_index:
            row_buffer = row_buffers[thread_index]
            copy_row(y[row], row_buffer)
            copy_row(grad_output[row], grad_x[row])
            gradients = _Gradients(grad_x[row], grad_angles[index])
            cached_index = rotate_row(
                row_buffer, rotation, index, cos_sin_caches[thread_index], cached_index, not transpose, gradients
            )


@jit_entry_point
def rotate_backward_kernel(
    max_threads: int,
    y: Array,
    grad_output: Array,
    angles: Array,
    codes: Array,
    rotation_index: Array,
    transpose: bool,
    grad_x: Array,
    grad_angles: Array,
) -> None:
    """Compute the gradients of `rotate_kernel` from its output `y` (P, N).

    `grad_x` (P, N) is overwritten. `grad_angles` is added to: its shape is (R, stages * N // 2), or, for a shared
    rotation, (at least max_threads, stages * N // 2) with a partial sum for each thread.
    """
    cos_sin_caches = np.empty((max_threads, 2, angles[0].size), float32)
    row_buffers = np.empty((max_threads, y.shape[1]), float32)
    rotation = RotationArrays(angles, codes)
    operands = (y, grad_output, rotation, rotation_index, transpose, cos_sin_caches, row_buffers, grad_x, grad_angles)
    run_in_parallel(_rotate_backward_task, choose_thread_count(y.size, max_threads), operands)
