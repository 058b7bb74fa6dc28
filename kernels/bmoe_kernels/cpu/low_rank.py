"""Low-rank updates of the experts' matrices, such as LoRA's, for one token-expert pair."""

from typing import NamedTuple

from numpy import float32

from ..operands import FACTOR_COUNT, UPDATED_PROJECTIONS, UPDATES_OFFSET
from .addresses import ADDRESS, DIM0, DIM1, DIM2, view_address
from .elementwise import add_scaled_row
from .float_ops import multiply_transposed
from .jit import Array, jit_kernel

UP_UPDATE_OFFSET, DOWN_UPDATE_OFFSET, GATE_UPDATE_OFFSET = (
    UPDATES_OFFSET + FACTOR_COUNT * UPDATED_PROJECTIONS.index(name) for name in ("up", "down", "gate")
)


class UpdateArrays(NamedTuple):
    """One projection's result of `operands.flatten_updates`. Without an update, the rank is 0."""

    right: Array  # (E, rank, columns) float32
    left: Array  # (E, rank, rows) float32


@jit_kernel
def view_update(address_table: Array, offset: int) -> UpdateArrays:
    """Return the update at `offset` of a block's `address_table`, which may end before it."""
    if offset >= len(address_table):
        return UpdateArrays(view_address(0, float32, (0, 0, 0)), view_address(0, float32, (0, 0, 0)))
    right = address_table[offset]
    left = address_table[offset + 1]
    return UpdateArrays(
        view_address(right[ADDRESS], float32, (right[DIM0], right[DIM1], right[DIM2])),
        view_address(left[ADDRESS], float32, (left[DIM0], left[DIM1], left[DIM2])),
    )


@jit_kernel
def apply_right_factor(x: Array, update: UpdateArrays, expert: int, coefficients: Array) -> None:
    """Write the product of `x` (1, columns) and the expert's right factor to the start of `coefficients` (1, n)."""
    if update.right.shape[1]:
        multiply_transposed(x, update.right[expert], coefficients, 0)


@jit_kernel
def add_left_product(coefficients: Array, update: UpdateArrays, expert: int, y: Array) -> None:
    """Add the product of the expert's left factor and the result of `apply_right_factor` to `y` (rows,)."""
    for index in range(update.left.shape[1]):
        add_scaled_row(update.left[expert, index], coefficients[0, index], y)
