"""The operands of the kernels.

Shapes in this package use these letters:
    T: tokens                       K: experts per token
    P: rows of activations (tokens, or token-expert pairs)
    E: experts                      S: substrates
    D: model width                  F: expert width
    N: width of a butterfly         R: rotations (E, or 1 if the layer shares one)
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

ACTIVATIONS = ("identity", "silu", "gelu", "gelu_tanh", "relu", "relu2")


class Rotation(NamedTuple):
    """R butterflies whose angles are `angles + ANGLE_STEP * codes`."""

    angles: Tensor  # (R, stages, N // 2) float32
    codes: Tensor | None = None  # (R, stages, N // 2) uint8


class Substrates(NamedTuple):
    """S quantized matrices of one shape, stored as `layout` describes, or as `trellis_layout` does."""

    packed_weights: Tensor  # (bytes,) uint8
    table: Tensor  # (S, 2) int64: each matrix's number of levels and its byte offset; wider for trellis codes
    scales: Tensor  # (S, rows, groups) float32; a group is columns / groups consecutive columns
    latent: Tensor | None = None  # (S, rows, columns), in units of the scale; receives the straight-through gradient


class Projection(NamedTuple):
    """The operands of `gain_i * B(phi_i) W B(theta_i)^T x + bias_i` except theta, which gate and up share."""

    substrates: Substrates
    phi: Rotation | None = None
    gain: Tensor | None = None  # (E, rows) float32
    bias: Tensor | None = None  # (E, rows) float32


class Activation(NamedTuple):
    """`f(min(gate, limit)) * (clamp(up, -limit, limit) + shift)`, or `f(min(up, limit))` if there is no gate."""

    name: str = "silu"  # f, one of ACTIVATIONS
    slope: float = 1.0  # of the sigmoid in silu
    limit: float | None = None
    shift: float = 0.0


class Experts(NamedTuple):
    """The weights of one mixture-of-experts block. Without `down`, an expert is `up` alone, as in the paper."""

    substrate_of: Tensor  # (E,) int64: each expert's substrate index
    theta_in: Rotation | None  # of gate and up
    theta_hidden: Rotation | None  # of down
    gate: Projection | None
    up: Projection
    down: Projection | None
    activation: Activation

    @property
    def output_projection(self) -> Projection:
        return self.down or self.up


class LowRankUpdate(NamedTuple):
    """Adds `left[i] @ right[i]` to the matrices of expert i, as LoRA does."""

    projections: tuple[str, ...]  # among "gate", "up" and "down"; `left` has their rows in this order, in equal parts
    left: Tensor  # (E, rows, rank)
    right: Tensor  # (E, rank, columns)

    def split_left(self) -> dict[str, Tensor]:
        """Return the rows of `left` by projection."""
        return dict(zip(self.projections, self.left.chunk(len(self.projections), dim=1), strict=True))


# Indices in the result of `flatten_experts`, which are also the rows of the CPU kernels' address tables.
# Relative to the first tensor of a rotation:
ANGLES_OFFSET = 0
ANGLE_CODES_OFFSET = 1
ROTATION_TENSOR_COUNT = 2
# Relative to the first tensor of a projection, or of substrates:
PACKED_WEIGHTS_OFFSET = 0
TABLE_OFFSET = 1
SCALES_OFFSET = 2
SUBSTRATES_TENSOR_COUNT = 3  # `latent` is omitted
PHI_OFFSET = SUBSTRATES_TENSOR_COUNT
GAIN_OFFSET = PHI_OFFSET + ROTATION_TENSOR_COUNT
BIAS_OFFSET = GAIN_OFFSET + 1
PROJECTION_TENSOR_COUNT = BIAS_OFFSET + 1
# Relative to the first tensor of a block:
SUBSTRATE_OF_OFFSET = 0
THETA_IN_OFFSET = 1
THETA_HIDDEN_OFFSET = THETA_IN_OFFSET + ROTATION_TENSOR_COUNT
UP_OFFSET = THETA_HIDDEN_OFFSET + ROTATION_TENSOR_COUNT
DOWN_OFFSET = UP_OFFSET + PROJECTION_TENSOR_COUNT
GATE_OFFSET = DOWN_OFFSET + PROJECTION_TENSOR_COUNT
#: The result of `flatten_updates`, if there is one, follows the block in an address table.
UPDATES_OFFSET = GATE_OFFSET + PROJECTION_TENSOR_COUNT
#: The order of the projections in that result. Each has a right factor, then a left one.
UPDATED_PROJECTIONS = ("up", "down", "gate")
FACTOR_COUNT = 2

_ABSENT_ROTATION = (None,) * ROTATION_TENSOR_COUNT
_ABSENT_PROJECTION = (None,) * PROJECTION_TENSOR_COUNT


def flatten_experts(block: Experts) -> list[Tensor | None]:
    """Return the block's tensors, except the latent weights, as the flat list that a `torch.library` op takes."""
    tensors: list[Tensor | None] = [block.substrate_of]
    # Dynamo in PyTorch 2.11 cannot trace `+=` of a list and a named tuple.
    tensors.extend(block.theta_in or _ABSENT_ROTATION)
    tensors.extend(block.theta_hidden or _ABSENT_ROTATION)
    for projection in (block.up, block.down, block.gate):
        if projection is None:
            tensors.extend(_ABSENT_PROJECTION)
        else:
            substrates, phi, gain, bias = projection
            tensors.extend(substrates[:SUBSTRATES_TENSOR_COUNT])
            tensors.extend(phi or _ABSENT_ROTATION)
            tensors.extend((gain, bias))
    return tensors


def _concatenate_factors(factors: Sequence[Tensor]) -> Tensor | None:
    if not factors:
        return None
    factor = factors[0] if len(factors) == 1 else torch.cat(list(factors), dim=1)
    return factor.float().contiguous()


def flatten_updates(updates: Sequence[LowRankUpdate]) -> list[Tensor | None]:
    """Return the factors of each of UPDATED_PROJECTIONS: (E, rank, columns) and (E, rank, rows), contiguous float32.

    Several updates of one projection are concatenated along the rank. A projection without any has None twice.
    """
    tensors: list[Tensor | None] = []
    for name in UPDATED_PROJECTIONS:
        matches = [update for update in updates if name in update.projections]
        right_factors = [update.right for update in matches]
        left_factors = [update.split_left()[name].mT for update in matches]
        for factors in (right_factors, left_factors):
            tensors.append(_concatenate_factors(factors))
    return tensors


def _unflatten_rotation(tensors: Sequence[Tensor], offset: int) -> Rotation | None:
    angles = tensors[offset + ANGLES_OFFSET]
    return None if angles is None else Rotation(angles, tensors[offset + ANGLE_CODES_OFFSET])


def _unflatten_projection(tensors: Sequence[Tensor], offset: int) -> Projection:
    substrates = Substrates(*tensors[offset : offset + SUBSTRATES_TENSOR_COUNT])
    phi = _unflatten_rotation(tensors, offset + PHI_OFFSET)
    return Projection(substrates, phi, tensors[offset + GAIN_OFFSET], tensors[offset + BIAS_OFFSET])


def unflatten_experts(flat_block: Sequence[Tensor | None], activation: Activation) -> Experts:
    """Invert `flatten_experts`."""
    tensors = cast("Sequence[Tensor]", flat_block)  # only optional operands are None
    substrate_of = tensors[SUBSTRATE_OF_OFFSET]
    theta_in = _unflatten_rotation(tensors, THETA_IN_OFFSET)
    theta_hidden = _unflatten_rotation(tensors, THETA_HIDDEN_OFFSET)
    gate = None if tensors[GATE_OFFSET] is None else _unflatten_projection(tensors, GATE_OFFSET)
    up = _unflatten_projection(tensors, UP_OFFSET)
    down = None if tensors[DOWN_OFFSET] is None else _unflatten_projection(tensors, DOWN_OFFSET)
    return Experts(substrate_of, theta_in, theta_hidden, gate, up, down, activation)
