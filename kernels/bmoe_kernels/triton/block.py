"""The fused experts block: matrix-vector products for few pairs, and tensor-core matmuls on sorted pairs for more."""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from ..layout import count_tiles
from ..operands import Experts, Projection, Substrates
from .butterfly import MAX_WIDTH, NO_ROTATION, make_rotation_params
from .matmul import MatmulConfig, allocate_matmul_input, multiply_matrices, run_tuned_matmul
from .matvec import FusedSum, PairRouting, multiply_vectors
from .routing import Combination, combine_pair_outputs, make_combination, sort_pairs
from .row_transform import NO_GATE, RowExperts, RowSource, RowTransform, apply_row_transform
from .trellis import expand_mixed_banks

#: Tokens are processed in batches whose float32 intermediates stay below this many bytes.
MAX_INTERMEDIATE_BYTES = 2**31


def _make_row_source(rows: Tensor, projection: Projection) -> RowSource:
    gain = None if projection.gain is None else projection.gain.contiguous()
    bias = None if projection.bias is None else projection.bias.contiguous()
    return RowSource(rows, make_rotation_params(projection.phi), gain, bias)


def _apply_epilogue(rows: Tensor, projection: Projection, row_experts: RowExperts) -> Tensor:
    """Return `rows` (P, N) after the projection's phi, gain and bias."""
    output = torch.empty_like(rows)
    epilogue = RowTransform(_make_row_source(rows, projection))
    apply_row_transform(epilogue, output, row_experts if epilogue.depends_on_expert() else None)
    return output


class _UnsortedPairs:
    """Token-expert pairs in the router's order. Each pair reads its expert's matrices separately."""

    sorted_index = None

    def __init__(self, expert_index: Tensor, block: Experts) -> None:
        row_tile_count = count_tiles(block.output_projection.substrates.scales.shape[1])
        self.arrival_counts = expert_index.new_empty(len(expert_index), row_tile_count, dtype=torch.int32)
        expert_count = tl.constexpr(len(block.substrate_of))
        self.routing = PairRouting(expert_index, block.substrate_of.contiguous(), expert_count)
        self.row_experts = RowExperts(expert_index, expert_count)

    def multiply_inputs(
        self, inputs: RowTransform, banks: Sequence[Substrates], dtype: torch.dtype, per_token: bool
    ) -> Tensor:
        return multiply_vectors(
            inputs, banks, self.routing, dtype, FusedSum(self.arrival_counts) if per_token else None
        )

    def multiply_and_combine(self, inputs: RowTransform, substrates: Substrates, combination: Combination) -> None:
        """Write the block's output. It must follow `multiply_inputs` on the tokens, which clears the counts."""
        multiply_vectors(inputs, [substrates], self.routing, torch.float32, FusedSum(self.arrival_counts, combination))


class _SortedPairs:
    """Token-expert pairs sorted by substrate, so that a matrix is read once for a block of pairs."""

    def __init__(self, expert_index: Tensor, block: Experts) -> None:
        self.permutation = sort_pairs(expert_index, block.substrate_of, len(block.up.substrates.table))
        self.row_experts = RowExperts(self.permutation.expert_index, tl.constexpr(len(block.substrate_of)))
        self.sorted_index = self.permutation.sorted_index

    def multiply_inputs(
        self, inputs: RowTransform, banks: Sequence[Substrates], dtype: torch.dtype, per_token: bool
    ) -> Tensor:
        """Return the products (len(banks), P, rows). `inputs` has a source row per token, or else per pair."""
        source_count, column_count = inputs.source_rows.shape
        pair_count = len(self.sorted_index)
        row_offsets = self.permutation.row_offsets
        gather_index = self.permutation.token_index if per_token else None

        def transform_and_multiply(config: MatmulConfig) -> Tensor:
            if inputs.depends_on_expert():
                quantized = allocate_matmul_input(pair_count, column_count, banks[0], config)
                apply_row_transform(inputs, quantized, self.row_experts, gather_index=gather_index)
                return multiply_matrices(quantized, banks, row_offsets, config, dtype)
            # A transform that the layer shares runs once per source row, and the matmul gathers each pair's row.
            quantized = allocate_matmul_input(source_count, column_count, banks[0], config)
            apply_row_transform(inputs, quantized)
            return multiply_matrices(quantized, banks, row_offsets, config, dtype, gather_index)

        return run_tuned_matmul(transform_and_multiply, pair_count, column_count, banks)

    def multiply_and_combine(self, inputs: RowTransform, substrates: Substrates, combination: Combination) -> None:
        """Write the block's output."""
        # Rows that are only summed need no more precision than the output has. float16 would lack the range.
        dtype = torch.bfloat16 if combination.output.dtype is torch.bfloat16 else torch.float32
        pair_outputs = self.multiply_inputs(inputs, [substrates], dtype, per_token=False)[0]
        combine_pair_outputs(combination, pair_outputs, self.sorted_index)


def should_sort_pairs(expert_index: Tensor, block: Experts) -> bool:
    """Return whether enough pairs share a matrix for sorting to save more time than it takes."""
    token_count = len(expert_index)
    return token_count > 1 and expert_index.numel() > len(block.up.substrates.table)


def _run_batch(
    x: Tensor, expert_index: Tensor, routing_weights: Tensor, block: Experts, output: Tensor, sort: bool
) -> None:
    pairs = _SortedPairs(expert_index, block) if sort else _UnsortedPairs(expert_index, block)
    input_projections = [projection for projection in (block.up, block.gate) if projection is not None]
    banks = expand_mixed_banks([projection.substrates for projection in input_projections], x.shape[1])
    inputs = RowTransform(RowSource(x), theta=make_rotation_params(block.theta_in))
    products = pairs.multiply_inputs(inputs, banks, torch.float32, per_token=True)
    up = _make_row_source(products[0], block.up)
    gate = NO_GATE if block.gate is None else _make_row_source(products[1], block.gate)
    if gate is not NO_GATE and up.phi is not NO_ROTATION and products.shape[2] > MAX_WIDTH // 2:
        # The registers cannot hold the gate while up is rotated.
        up = RowSource(_apply_epilogue(products[0], block.up, pairs.row_experts))

    down = block.output_projection
    hidden = RowTransform(up, gate, block.activation, make_rotation_params(block.theta_hidden))
    combination = make_combination(expert_index, routing_weights, output, len(block.substrate_of))
    if down.phi is None and down.gain is None and down.bias is None:
        pairs.multiply_and_combine(hidden, down.substrates, combination)
        return
    pair_outputs = pairs.multiply_inputs(hidden, [down.substrates], torch.float32, per_token=False)[0]
    combine_pair_outputs(combination, _apply_epilogue(pair_outputs, down, pairs.row_experts), pairs.sorted_index)


def run_experts_block(x: Tensor, expert_index: Tensor, routing_weights: Tensor, block: Experts) -> Tensor:
    """Return the block's output (T, D), for `x` (T, D) and for `expert_index` and `routing_weights` (T, K)."""
    token_count, top_k = expert_index.shape
    width = block.output_projection.substrates.scales.shape[1]
    if not expert_index.numel():
        return x.new_zeros(token_count, width)
    x = x.contiguous()
    expert_index = expert_index.contiguous()
    routing_weights = routing_weights.contiguous()
    output = x.new_empty(token_count, width)
    expert_width = block.up.substrates.scales.shape[1]
    bytes_per_token = 2 * torch.float32.itemsize * top_k * (expert_width + width)
    batch_size = max(MAX_INTERMEDIATE_BYTES // bytes_per_token, 1)
    sort = should_sort_pairs(expert_index, block)
    if token_count <= batch_size:
        # Slicing takes microseconds on the host, which matters when decoding.
        _run_batch(x, expert_index, routing_weights, block, output, sort)
        return output
    for start in range(0, token_count, batch_size):
        batch = slice(start, start + batch_size)
        _run_batch(x[batch], expert_index[batch], routing_weights[batch], block, output[batch], sort)
    return output
