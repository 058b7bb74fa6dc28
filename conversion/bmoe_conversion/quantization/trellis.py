"""Trellis-coded quantization inside GPTQ's error compensation.

A sequence of the code runs through the same quad of every block of a row tile, 16 rows by 4 columns at a time (see
`bmoe_kernels.trellis_layout`). Columns are therefore quantized in *search order*: the first quads of all blocks, then
the second quads, and so on. Each search commits a group of columns, with no compensation inside the group (block LDLQ:
Tseng et al., 2024). It looks half a quad ahead, which gives nearly the error of one search over the whole sequence.

Shapes: B matrices of T row tiles, whose columns form G Hessian blocks. No error is propagated between Hessian blocks.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import bmoe_kernels
from bmoe_kernels.layout import TILE_SIZE
from bmoe_kernels.trellis_layout import BLOCK_COLUMNS, CODEBOOKS, QUADS_PER_BLOCK, count_blocks

from .gptq import fit_row_scales
from .hessian import compute_damped_cholesky
from .params import TRELLIS_ERRORS, TRELLIS_STEPS, QuantizedMatrices, TrellisParams

_QUAD_COLUMNS = BLOCK_COLUMNS // QUADS_PER_BLOCK
#: Earlier columns' errors are applied to this many columns at once, in one large matrix product.
_PANEL_COLUMNS = 128
#: The positions beyond a group that guide its search. Twice as many reduce the squared error by under 0.5%.
_LOOKAHEAD_POSITIONS = 32
#: From this rate, clipping an outlier costs more than a coarser step does. A row's step is then raised until its
#: largest weight is at most `_MAX_OVERLOAD` times the codebook's largest value.
_MIN_RATE_TO_AVOID_CLIPPING = 4
_MAX_OVERLOAD = 1.3
#: The least weight of a row in the search, relative to the mean of its row tile.
_MIN_ROW_WEIGHT = 0.1


def _get_search_order(column_count: int, device: torch.device) -> Tensor:
    """Return the column indices in search order. `column_count` is a multiple of 32."""
    columns = torch.arange(column_count, device=device)
    return columns.view(-1, QUADS_PER_BLOCK, _QUAD_COLUMNS).transpose(0, 1).flatten()


def _select_columns(matrices: Tensor, column_indices: Tensor) -> Tensor:
    """Return `matrices[:, :, column_indices]`. On a CPU, `index_select` is several times as fast in two dimensions."""
    return matrices.flatten(0, 1).index_select(1, column_indices).unflatten(0, matrices.shape[:2])


def _get_group_size(column_count: int) -> int:
    """Return the number of columns that one search commits: two quads if that divides a sequence, or else one."""
    return _QUAD_COLUMNS if count_blocks(column_count) % 2 else 2 * _QUAD_COLUMNS


def _compute_compensation(hessians: Tensor, damping: float) -> Tensor:
    """Return the multiple (B, N, N) of column j's error that is added to column i, both in search order.

    N is the width of `hessians`, rounded up to a multiple of 32.
    """
    padding = -hessians.shape[1] % BLOCK_COLUMNS
    padded = F.pad(hessians, (0, padding, 0, padding))
    # The last column of a Cholesky factorization is the first to be quantized.
    reverse_order = _get_search_order(padded.shape[1], padded.device).flip(0)
    reordered = _select_columns(padded.index_select(1, reverse_order), reverse_order)
    factors = compute_damped_cholesky(reordered, damping).flip(1, 2).mT
    group_size = _get_group_size(padded.shape[1])
    group_rows = factors.unflatten(1, (-1, group_size))
    diagonal_blocks = group_rows.unflatten(3, (-1, group_size)).diagonal(dim1=1, dim2=3).movedim(3, 1)
    compensation = (torch.linalg.inv(diagonal_blocks) @ group_rows).flatten(1, 2)
    compensation.diagonal(dim1=1, dim2=2).zero_()
    return compensation


class _SequenceEncoder:
    """Encodes the sequences of a batch of matrices, and keeps their states between groups of columns.

    Args:
        rates: Shape (B, T).
        row_sensitivities: Shape (B, 16 * T). Within a row tile, the search favors the more sensitive rows.
    """

    def __init__(self, rates: Tensor, row_sensitivities: Tensor) -> None:
        self._tile_shape = rates.shape
        self._tile_indices = rates.flatten().nonzero()[:, 0]
        self._rates = rates.flatten()[self._tile_indices]
        sensitivities = row_sensitivities.reshape(-1, TILE_SIZE)[self._tile_indices]
        relative_sensitivities = sensitivities / sensitivities.mean(dim=1, keepdim=True)
        self._row_weights = relative_sensitivities.nan_to_num(1).clamp(min=_MIN_ROW_WEIGHT)
        self._states = rates.new_zeros(QUADS_PER_BLOCK, len(self._rates), dtype=torch.uint8)

    def _view_by_tile(self, columns: Tensor) -> Tensor:
        """View `columns` (B, 4 * quad_count, 16 * T) as (B, T, quad_count, 16, 4), the order of a sequence."""
        return columns.unflatten(2, (-1, TILE_SIZE)).unflatten(1, (-1, _QUAD_COLUMNS)).permute(0, 3, 1, 4, 2)

    def _search_group(self, targets: Tensor, quad: int, group_size: int) -> list[Tensor]:
        """Return the symbols and values of the first `group_size` columns of `targets` (B, column_count, 16 * T).

        Both have the shape of `_view_by_tile`, and are zero in pruned row tiles.
        """
        commit_count = group_size * TILE_SIZE
        sequences = self._view_by_tile(targets).flatten(2).flatten(0, 1)[:, : commit_count + _LOOKAHEAD_POSITIONS]
        stored_sequences = sequences.index_select(0, self._tile_indices)
        results = []
        for result in bmoe_kernels.search_trellis(
            stored_sequences, self._row_weights, self._rates, self._states[quad], commit_count
        ):
            if len(result) < len(sequences):
                result = result.new_zeros(len(sequences), commit_count).index_copy_(0, self._tile_indices, result)
            results.append(result.view(*self._tile_shape, -1, TILE_SIZE, _QUAD_COLUMNS))
        return results

    def encode_columns(self, weights: Tensor, compensation: Tensor, symbols: Tensor, values: Tensor) -> None:
        """Encode the next Hessian block, `weights` (B, 16 * T, N) in steps, into `symbols` and `values`."""
        column_count = weights.shape[2]
        # In search order: the weights, until a column's values are subtracted.
        errors = torch.stack([matrix.T.contiguous() for matrix in weights])
        errors = errors.index_select(1, _get_search_order(column_count, weights.device))
        group_size = _get_group_size(column_count)
        sequence_columns = column_count // QUADS_PER_BLOCK
        symbol_groups = []
        value_groups = []
        for panel_start in range(0, column_count, _PANEL_COLUMNS):
            panel_stop = min(panel_start + _PANEL_COLUMNS, column_count)
            panel = slice(panel_start, panel_stop + _QUAD_COLUMNS)
            panel_targets = errors[:, panel].baddbmm(compensation[:, panel, :panel_start], errors[:, :panel_start])
            for start in range(panel_start, panel_stop, group_size):
                stop = start + group_size
                lookahead_stop = stop + _QUAD_COLUMNS if stop % sequence_columns else stop
                targets = panel_targets[:, start - panel_start : lookahead_stop - panel_start].baddbmm(
                    compensation[:, start:lookahead_stop, panel_start:start], errors[:, panel_start:start]
                )
                group_symbols, group_values = self._search_group(targets, start // sequence_columns, group_size)
                symbol_groups.append(group_symbols)
                value_groups.append(group_values)
                self._view_by_tile(errors[:, start:stop]).sub_(group_values)
        _scatter_quads(torch.cat(symbol_groups, dim=2).view(torch.int32), symbols.view(torch.int32))
        _scatter_quads(torch.cat(value_groups, dim=2).view(torch.complex128), values.view(torch.complex128))


def _scatter_quads(quads: Tensor, out: Tensor) -> None:
    """Copy `quads` (B, T, N / 4, 16, 1) in search order to `out` (B, 16 * T, N / 4).

    Both are viewed in a dtype that holds a row's four columns as one element, which makes the copy faster.
    """
    by_block = quads.squeeze(4).unflatten(2, (QUADS_PER_BLOCK, -1)).permute(0, 1, 4, 3, 2)
    out.view(by_block.shape).copy_(by_block)


def _compute_steps(weights: Tensor, row_rates: Tensor, compensations: list[Tensor]) -> Tensor:
    """Return the step sizes (B, row_count) for the stored columns `weights`. They are zero for pruned rows."""
    # Compensation adds earlier columns' errors to a weight, which widens the distribution that the code must cover.
    error_gains = torch.stack([block.square().sum(dim=2).mean(dim=1) for block in compensations]).mean(dim=0)
    variance_ratios = 1 + weights.new_tensor(TRELLIS_ERRORS)[row_rates] * error_gains[:, None]
    steps = weights.new_tensor(TRELLIS_STEPS)[row_rates] * (weights.square().mean(dim=2) * variance_ratios).sqrt()
    max_values = weights.new_tensor([1] + [codebook[-1] for codebook in CODEBOOKS.values()])[row_rates]
    unclipped_steps = steps.maximum(weights.abs().amax(dim=2) / (_MAX_OVERLOAD * max_values))
    return torch.where(row_rates >= _MIN_RATE_TO_AVOID_CLIPPING, unclipped_steps, steps)


def _encode_matrices(
    weights: Tensor, rates: Tensor, row_sensitivities: Tensor, compensations: list[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the padded symbols, the values and the step sizes of the stored columns `weights`."""
    _, row_count, column_count = weights.shape
    steps = _compute_steps(weights, rates.repeat_interleave(TILE_SIZE, dim=1)[:, :row_count], compensations)
    row_padding = -row_count % TILE_SIZE
    divisors = torch.where(steps > 0, steps, torch.inf)[..., None]
    padded = F.pad(weights / divisors, (0, -column_count % BLOCK_COLUMNS, 0, row_padding))
    encoder = _SequenceEncoder(rates, F.pad(row_sensitivities, (0, row_padding)))
    symbols = torch.empty_like(padded, dtype=torch.uint8, memory_format=torch.contiguous_format)
    values = torch.empty_like(padded, memory_format=torch.contiguous_format)
    start = 0
    for compensation in compensations:
        block = slice(start, start + compensation.shape[1])
        encoder.encode_columns(padded[:, :, block], compensation, symbols[:, :, block], values[:, :, block])
        start = block.stop
    return symbols, values[:, :row_count, :column_count], steps


def _compute_block_compensations(hessians: Tensor, stored_column_count: int, damping: float) -> list[Tensor]:
    """Return the compensation of each Hessian block that has stored columns, for `hessians` (B, G, size, size)."""
    block_size = hessians.shape[2]
    compensations = []
    for block_index, start in enumerate(range(0, stored_column_count, block_size)):
        stored = slice(stored_column_count - start)
        compensations.append(_compute_compensation(hessians[:, block_index, stored, stored], damping))
    return compensations


def quantize_trellis(
    hessians: Tensor, projections: list[Tensor], params: list[TrellisParams], damping: float, *, unbiased: bool = False
) -> list[QuantizedMatrices]:
    """Quantize projections that have the same inputs and the same stored columns, with one factorization.

    Args:
        hessians: Shape (B * G, block_size, block_size). If G > 1, `block_size` is a multiple of 32.
        projections: Each of shape (B, row_count, column_count).
        params: For each projection.
        damping: Diagonal increment relative to the mean diagonal.
        unbiased: See `fit_row_scales`.

    Raises:
        ValueError: If `hessians` are not finite.
    """
    device = hessians.device
    stored_column_counts = params[0].stored_column_counts.to(device)
    matrix_hessians = hessians.unflatten(0, (len(stored_column_counts), -1))
    all_values = [torch.zeros_like(weights) for weights in projections]
    all_steps = [weights.new_zeros(weights.shape[:2]) for weights in projections]
    all_symbols = [
        weights.new_zeros(
            len(weights),
            TILE_SIZE * projection_params.rates.shape[1],
            BLOCK_COLUMNS * count_blocks(weights.shape[2]),
            dtype=torch.uint8,
        )
        for weights, projection_params in zip(projections, params, strict=True)
    ]
    for column_count in stored_column_counts[stored_column_counts > 0].unique().tolist():
        is_selected = stored_column_counts == column_count
        selected = slice(None) if is_selected.all() else is_selected  # a slice avoids copies
        compensations = _compute_block_compensations(matrix_hessians[selected], column_count, damping)
        for index, (weights, projection_params) in enumerate(zip(projections, params, strict=True)):
            symbols, values, steps = _encode_matrices(
                weights[selected, :, :column_count],
                projection_params.rates.to(device)[selected],
                projection_params.row_sensitivities.to(device)[selected],
                compensations,
            )
            all_symbols[index][selected, :, : symbols.shape[2]] = symbols
            all_values[index][selected, :, :column_count] = values
            all_steps[index][selected] = steps

    results = []
    for index, (weights, projection_params) in enumerate(zip(projections, params, strict=True)):
        max_codes = weights.new_tensor([levels // 2 for levels in projection_params.levels])[:, None]
        unscaled = all_values[index].div_(max_codes[..., None])
        scales = fit_row_scales(weights, unscaled, all_steps[index] * max_codes, hessians, damping, unbiased=unbiased)
        results.append(QuantizedMatrices(unscaled.mul_(scales), scales, all_symbols[index]))
    return results
