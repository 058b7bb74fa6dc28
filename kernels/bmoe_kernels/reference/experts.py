"""The experts block: `W_i = B(phi_i) W B(theta_i)^T`, applied to tokens without materializing `W_i`."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..operands import Activation, Experts, LowRankUpdate, Projection, Rotation
from .butterfly import decode_angles, rotate
from .matmul import MultiplyFunction, RotateFunction, multiply

_ACTIVATION_FUNCTIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "identity": lambda x, slope: x,
    "silu": lambda x, slope: F.silu(x) if slope == 1 else x * torch.sigmoid(slope * x),
    "gelu": lambda x, slope: F.gelu(x),
    "gelu_tanh": lambda x, slope: F.gelu(x, approximate="tanh"),
    "relu": lambda x, slope: F.relu(x),
    "relu2": lambda x, slope: F.relu(x).square(),
}


def apply_activation(activation: Activation, gate: Tensor | None, up: Tensor) -> Tensor:
    """Return an expert's hidden states (..., F) from the outputs (..., F) of its gate and up projections."""
    name, slope, limit, shift = activation
    preactivation = up if gate is None else gate
    if limit is not None:
        preactivation = preactivation.clamp(max=limit)
        up = up.clamp(-limit, limit)
    hidden = _ACTIVATION_FUNCTIONS[name](preactivation, slope)
    if gate is None:
        return hidden
    return hidden * (up + shift if shift else up)


def sum_weighted_rows(rows: Tensor, row_index: Tensor, weights: Tensor) -> Tensor:
    """Return `sum over k of weights[t, k] * rows[row_index[t, k]]`, of shape (T, width), for `rows` (P, width)."""
    if rows.is_cpu and not torch.compiler.is_compiling() and row_index.numel():
        # This neither allocates the gathered rows nor keeps them for the backward pass.
        return F.embedding_bag(row_index, rows, mode="sum", per_sample_weights=weights)
    gathered_rows = rows.index_select(0, row_index.flatten()).view(*row_index.shape, rows.shape[1])
    return (gathered_rows * weights[..., None]).sum(dim=1)


class _SortedPairs:
    """The token-expert pairs of `expert_index` (T, K), sorted so that those of one substrate share one matmul."""

    def __init__(
        self,
        expert_index: Tensor,
        substrate_of: Tensor,
        substrate_count: int,
        rotate: RotateFunction,
        multiply: MultiplyFunction,
    ) -> None:
        self._rotate = rotate
        self._multiply = multiply
        expert_count = len(substrate_of)
        self._is_routed = (expert_index >= 0) & (expert_index < expert_count)
        slot_experts = torch.where(self._is_routed, expert_index, 0).flatten().long()
        slot_substrates = torch.where(self._is_routed.flatten(), substrate_of[slot_experts], substrate_count)
        order = (slot_substrates * expert_count + slot_experts).argsort(stable=True)
        substrate_indices = torch.arange(substrate_count + 1, device=expert_index.device)
        self._row_offsets = torch.searchsorted(slot_substrates[order], substrate_indices)
        self._inverse_order = order.argsort()
        # Empty slots sort last. Dropping them needs their count, which would synchronize a GPU or break a graph.
        if expert_index.is_cpu and not torch.compiler.is_compiling():
            order = order[: int(self._row_offsets[-1])]
        self._pair_experts = slot_experts[order]
        self._pair_tokens = order // max(expert_index.shape[1], 1)

    def rotate_rows(self, rows: Tensor, rotation: Rotation | None, transpose: bool = False) -> Tensor:
        """Apply each pair's expert's rotation to its row of `rows` (P, N)."""
        if rotation is None:
            return rows
        return self._rotate(rows, decode_angles(rotation), self._pair_experts, transpose)

    def gather_inputs(self, x: Tensor, theta: Rotation | None) -> Tensor:
        """Return `B(theta_i)^T` of each pair's token in `x` (T, D), of shape (P, D)."""
        if theta is not None and len(theta.angles) == 1:
            return self._rotate(x.float(), decode_angles(theta), None, True).index_select(0, self._pair_tokens)
        return self.rotate_rows(x.float().index_select(0, self._pair_tokens), theta, transpose=True)

    def apply_projection(self, rotated_inputs: Tensor, projection: Projection) -> Tensor:
        """Return `gain_i * B(phi_i) W row + bias_i` for each row, to which `B(theta_i)^T` is already applied."""
        substrates, phi, gain, bias = projection
        rows = self.rotate_rows(self._multiply(rotated_inputs, substrates, self._row_offsets), phi)
        if gain is not None:
            rows = rows * gain.index_select(0, self._pair_experts)
        if bias is not None:
            rows = rows + bias.index_select(0, self._pair_experts)
        return rows

    def add_updates(
        self, outputs: dict[str, Tensor], inputs: Tensor, updates: Sequence[LowRankUpdate]
    ) -> dict[str, Tensor]:
        """Return the `outputs` (P, rows) of some projections plus their `updates` times the unrotated `inputs`."""
        outputs = dict(outputs)
        for update in updates:
            if update.projections[0] in outputs:
                for name, rows in self._multiply_low_rank(inputs, update).items():
                    outputs[name] = outputs[name] + rows
        return outputs

    def _multiply_low_rank(self, inputs: Tensor, update: LowRankUpdate) -> dict[str, Tensor]:
        expert_indices, row_counts = self._pair_experts.unique_consecutive(return_counts=True)
        # Without any pair, an empty matmul still gives the factors a gradient.
        segment_experts = expert_indices.tolist() or [0]
        segments = inputs.to(update.right.dtype).split(row_counts.tolist() or [0])

        def multiply_segments(rows: Sequence[Tensor], matrices: Tensor) -> list[Tensor]:
            expert_matrices = matrices.unbind()
            return [F.linear(x, expert_matrices[index]) for x, index in zip(rows, segment_experts, strict=True)]

        reduced = multiply_segments(segments, update.right)
        return {name: torch.cat(multiply_segments(reduced, left)).float() for name, left in update.split_left().items()}

    def combine_outputs(self, rows: Tensor, routing_weights: Tensor) -> Tensor:
        """Return each token's sum of its `rows` (P, width) times `routing_weights` (T, K), of shape (T, width)."""
        dropped_count = self._inverse_order.shape[0] - rows.shape[0]
        if dropped_count:
            rows = F.pad(rows, (0, 0, 0, dropped_count))
        slot_weights = torch.where(self._is_routed, routing_weights, 0).float()
        return sum_weighted_rows(rows, self._inverse_order.view(routing_weights.shape), slot_weights)


def experts(
    x: Tensor,
    expert_index: Tensor,
    routing_weights: Tensor,
    block: Experts,
    rotate: RotateFunction = rotate,
    multiply: MultiplyFunction = multiply,
    updates: Sequence[LowRankUpdate] = (),
) -> Tensor:
    """Return, for each token, the weighted sum of the outputs of its experts.

    Args:
        x: Shape (T, D).
        expert_index: Shape (T, K), int64 or int32. A value outside [0, E) marks an empty slot, which adds nothing.
        routing_weights: Shape (T, K).
        block: The experts' weights.
        rotate: The implementation of `rotate`. Training passes the differentiable op of the device's backend.
        multiply: The implementation of `multiply`, likewise.
        updates: Added to the matrices. They multiply float activations, and no matrix is dequantized for them.

    Returns:
        Shape (T, rows of `block.output_projection`), in the dtype of `x`.
    """
    pairs = _SortedPairs(expert_index, block.substrate_of, len(block.up.substrates.table), rotate, multiply)
    inputs = pairs.gather_inputs(x, block.theta_in)
    projected = {} if block.gate is None else {"gate": pairs.apply_projection(inputs, block.gate)}
    projected["up"] = pairs.apply_projection(inputs, block.up)
    if updates:
        projected = pairs.add_updates(projected, pairs.gather_inputs(x, None), updates)
    outputs = projected["up"]
    if block.down is not None:
        hidden = apply_activation(block.activation, projected.get("gate"), outputs)
        outputs = pairs.apply_projection(pairs.rotate_rows(hidden, block.theta_hidden, transpose=True), block.down)
        outputs = pairs.add_updates({"down": outputs}, hidden, updates)["down"]
    return pairs.combine_outputs(outputs, routing_weights).to(x.dtype)
