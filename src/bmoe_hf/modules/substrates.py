"""Banks of quantized matrices: the experts' ternary substrates and the backbone's integer weights."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn

import bmoe_kernels
from bmoe_hf.modules.base import Float32Module, make_frozen_parameter, prepare_operand
from bmoe_hf.modules.grids import fit_scales, normalize_weights, quantize_to_codes
from bmoe_hf.modules.trellis import (
    check_trellis_bytes,
    check_trellis_table,
    compute_codebook_rms,
    distribute_rates,
    get_rates,
)
from bmoe_kernels import variants
from bmoe_kernels.layout import BITS_PER_CODE, TILE_SIZE, compute_packed_offsets, count_packed_bytes, count_tiles
from bmoe_kernels.reference.trellis import build_trellis_table, pack_trellis
from bmoe_kernels.trellis_layout import BLOCK_COLUMNS, MAX_RATE, TABLE_HEADER_COLUMNS, count_blocks, is_trellis_table

#: Weights are quantized in chunks of about this many, which fit in the CPU cache.
_CHUNK_WEIGHT_COUNT = 1 << 19


class SubstrateBank(Float32Module):
    """S quantized matrices of one shape, with `scales` (S, row_count, group_count).

    A packed bank holds frozen codes in `packed_weights`. A latent bank holds float weights in `latent`, quantizes them
    at every call and trains them with the straight-through estimator. Both compute the same function.

    A packed bank has either the plain layout, whose `table` follows from the sizes, or the trellis code, whose `table`
    holds a rate for each tile of rows and is a frozen parameter that checkpoints store.

    Args:
        levels: The number of grid levels of each matrix.
        row_count: The output width.
        column_count: The input width.
        group_count: The number of scales in a row. With more than one, a group is a multiple of `TILE_SIZE` columns.
        packed: Whether to start with codes in place of latent floats.
        init_std: The standard deviation of the initial weights.
        trellis_bytes: For a trellis-coded bank, the length of `packed_weights`. It requires `packed` and one group.

    Raises:
        ValueError: If `levels` has an unsupported grid or the sizes do not fit.
    """

    packed_weights: nn.Parameter | None
    latent: nn.Parameter | None
    table: Tensor

    def __init__(
        self,
        levels: Sequence[int],
        row_count: int,
        column_count: int,
        group_count: int = 1,
        packed: bool = False,
        init_std: float = 0.02,
        trellis_bytes: int | None = None,
    ) -> None:
        super().__init__()
        if not levels or not set(levels) <= BITS_PER_CODE.keys():
            raise ValueError(f"levels must be among {sorted(BITS_PER_CODE)}, got {list(levels)}")
        if min(row_count, column_count, group_count) < 1:
            raise ValueError(
                f"row_count={row_count}, column_count={column_count} and group_count={group_count} must be positive"
            )
        if group_count > 1 and column_count % (group_count * TILE_SIZE):
            raise ValueError(
                f"column_count={column_count} must split into group_count={group_count} groups of a multiple of "
                f"{TILE_SIZE} columns"
            )
        if trellis_bytes is not None:
            check_trellis_bytes(trellis_bytes, len(levels), row_count, column_count)
            if not packed or group_count > 1:
                raise ValueError(
                    f"trellis_bytes requires packed=True and one scale group, got packed={packed} and {group_count}"
                )
        self.levels = list(levels)
        self.row_count = row_count
        self.column_count = column_count
        self.init_std = init_std
        # The byte offsets of the matrices in the plain layout.
        self.offsets = compute_packed_offsets(levels, row_count, column_count)
        self.scales = nn.Parameter(torch.empty(len(levels), row_count, group_count, dtype=torch.float32))
        self.register_parameter("packed_weights", None)
        self.register_parameter("latent", None)
        if packed:
            byte_count = self.offsets[-1] if trellis_bytes is None else trellis_bytes
            self.packed_weights = make_frozen_parameter(torch.empty(byte_count, dtype=torch.uint8))
        else:
            self.latent = nn.Parameter(torch.empty(len(levels), row_count, column_count, dtype=torch.float32))
        if trellis_bytes is None:
            self._register_plain_table()
        else:
            table_shape = (len(levels), TABLE_HEADER_COLUMNS + count_tiles(row_count))
            self.table = make_frozen_parameter(torch.empty(table_shape, dtype=torch.int64))
        if not self.scales.is_meta:
            self.reset_parameters()

    def _register_plain_table(self) -> None:
        table = torch.empty(len(self.levels), TABLE_HEADER_COLUMNS, dtype=torch.int64, device=self.scales.device)
        self.register_buffer("table", table, persistent=False)

    @classmethod
    def create_empty(
        cls, levels: Sequence[int], row_count: int, column_count: int, device: torch.device, group_count: int = 1
    ) -> Self:
        """Return a packed bank with uninitialized codes and scales, to be filled by `assign`."""
        with torch.device("meta"):
            bank = cls(levels, row_count, column_count, group_count, packed=True)
        bank.to_empty(device=device).reset_buffers()
        return bank

    @classmethod
    def create_trellis(
        cls,
        levels: Sequence[int],
        row_count: int,
        column_count: int,
        stored_column_counts: Tensor,
        rates: Tensor,
        device: torch.device | str,
    ) -> Self:
        """Return a trellis-coded bank with zeroed bytes and scales, to be filled by `assign_trellis`.

        Args:
            levels: The number of grid levels of each of the S matrices.
            row_count: The output width.
            column_count: The input width.
            stored_column_counts: Shape (S,), int64: `column_count` or a smaller multiple of `BLOCK_COLUMNS`. The
                remaining columns are zero.
            rates: The bits for each weight, shape (S, row tiles), int64. A tile of rate 0 is zero.
            device: The device of the bank.

        Raises:
            ValueError: If a shape or a value is invalid, or the codebook of a rate does not fit its matrix's grid.
        """
        expected_shape = (len(levels), count_tiles(row_count))
        if rates.shape != expected_shape or stored_column_counts.shape != expected_shape[:1]:
            raise ValueError(
                f"rates and stored_column_counts must have shapes {expected_shape} and {expected_shape[:1]}, "
                f"got {tuple(rates.shape)} and {tuple(stored_column_counts.shape)}"
            )
        if ((rates < 0) | (rates > MAX_RATE)).any():
            raise ValueError(f"rates must be from 0 to {MAX_RATE}, got {rates.unique().tolist()}")
        table, byte_count = build_trellis_table(levels, stored_column_counts.cpu(), rates.cpu())
        check_trellis_table(table, levels, column_count, byte_count)
        with torch.device("meta"):
            bank = cls(levels, row_count, column_count, packed=True, trellis_bytes=byte_count)
        for parameter in bank.to_empty(device=device).parameters():
            parameter.detach().zero_()
        bank.table.copy_(table)
        return bank

    @property
    def is_trellis(self) -> bool:
        """Whether `packed_weights` is trellis-coded."""
        return is_trellis_table(self.table)

    @property
    def trellis_bytes(self) -> int | None:
        """The length of `packed_weights` if it is trellis-coded, else None."""
        return len(self.packed_weights) if self.packed_weights is not None and self.is_trellis else None

    @property
    def rates(self) -> Tensor:
        """The bits for each weight in each tile of rows, shape (S, row tiles). Only a trellis-coded bank has them."""
        self._require_trellis("rates")
        return get_rates(self.table)

    def _require_trellis(self, operation: str) -> None:
        if not self.is_trellis:
            raise ValueError(f"{operation} requires a trellis-coded bank, got one with is_trellis=False")

    def check_table(self, table: Tensor) -> None:
        """Raise ValueError unless the values of `table` are valid for this trellis-coded bank."""
        check_trellis_table(table, self.levels, self.column_count, self.trellis_bytes or 0)

    def reset_buffers(self) -> None:
        if not self.is_trellis:
            self.table.copy_(torch.tensor([self.levels, self.offsets[:-1]], device=self.table.device).T)

    def reset_parameters(self) -> None:
        if self.is_trellis:
            self._reset_trellis()
            return
        self.reset_buffers()
        for index in range(len(self.levels)):
            self.assign(index, self.scales.new_empty(self.row_count, self.column_count).normal_(std=self.init_std))

    @torch.no_grad()
    def _reset_trellis(self) -> None:
        """Spread the bytes evenly over the row tiles and randomize them. Any bytes are a valid code."""
        assert self.packed_weights is not None
        rates = distribute_rates(self.levels, self.row_count, self.column_count, len(self.packed_weights))
        table, _ = build_trellis_table(self.levels, rates.new_full((len(rates),), self.column_count), rates)
        self.table.copy_(table)
        self.packed_weights.random_(256)
        tile_scales = self.init_std * (table[:, :1] // 2) / compute_codebook_rms(rates)
        self.scales.copy_(tile_scales.repeat_interleave(TILE_SIZE, dim=1)[:, : self.row_count, None])

    @torch.no_grad()
    def assign_trellis(self, index: int, symbols: Tensor, scales: Tensor) -> None:
        """Set one matrix of a trellis-coded bank.

        Args:
            index: The matrix.
            symbols: As for `pack_trellis`: uint8, with the rows padded to whole tiles and the stored columns to whole
                blocks.
            scales: Shape (row_count, 1).

        Raises:
            ValueError: If the bank is not trellis-coded, or a shape or the dtype of `symbols` is wrong.
        """
        self._require_trellis("assign_trellis")
        assert self.packed_weights is not None
        table_row = self.table[index]
        symbols_shape = (count_tiles(self.row_count) * TILE_SIZE, count_blocks(int(table_row[1])) * BLOCK_COLUMNS)
        if symbols.shape != symbols_shape or symbols.dtype != torch.uint8:
            raise ValueError(
                f"symbols must be uint8 of shape {symbols_shape}, got {symbols.dtype} of shape {tuple(symbols.shape)}"
            )
        if scales.shape != (self.row_count, 1):
            raise ValueError(f"scales must have shape {(self.row_count, 1)}, got {tuple(scales.shape)}")
        self.scales[index] = scales
        if symbols.numel():
            pack_trellis(symbols.to(self.packed_weights.device), table_row, self.packed_weights)

    @torch.no_grad()
    def assign(self, index: int, weights: Tensor, scales: Tensor | None = None, start_row: int = 0) -> None:
        """Set rows of one matrix. A packed bank quantizes them to the nearest levels.

        Args:
            index: The matrix.
            weights: Shape (rows, column_count). Fewer than `row_count` rows must cover whole tiles.
            scales: Shape (rows, group_count); by default fitted to `weights`.
            start_row: The first row to set, a multiple of `TILE_SIZE`.

        Raises:
            ValueError: If the bank is trellis-coded.
        """
        if self.is_trellis:
            raise ValueError("assign requires a bank with is_trellis=False: call assign_trellis, or unpack first")
        levels = self.levels[index]
        rows = slice(start_row, start_row + len(weights))
        self.scales[index, rows] = fit_scales(weights, levels, self.scales.shape[2]) if scales is None else scales
        if self.latent is not None:
            self.latent[index, rows] = weights
        elif self.packed_weights is not None:
            codes = quantize_to_codes(normalize_weights(weights, self.scales[index, rows]), levels)
            start = self.offsets[index] + count_packed_bytes(levels, rows.start, self.column_count)
            stop = self.offsets[index] + count_packed_bytes(levels, rows.stop, self.column_count)
            self.packed_weights[start:stop] = bmoe_kernels.pack_codes(codes[None], [levels])

    def assign_rotated(self, index: int, weights: Tensor, rotate: Callable[[Tensor], Tensor]) -> None:
        """Set one matrix to `rotate(weights)`, in chunks of rows, so that no float32 copy of `weights` is made."""
        chunk_row_count = max(_CHUNK_WEIGHT_COUNT // self.column_count // TILE_SIZE, 1) * TILE_SIZE
        for start in range(0, self.row_count, chunk_row_count):
            self.assign(index, rotate(weights[start : start + chunk_row_count].float()), start_row=start)

    def forward(self) -> bmoe_kernels.Substrates:
        """Return the kernel operand."""
        scales = prepare_operand(self.scales)
        if self.packed_weights is not None:
            return bmoe_kernels.Substrates(self.packed_weights, self.table, scales)
        assert self.latent is not None
        normalized_weights = normalize_weights(prepare_operand(self.latent), scales)
        codes = self._quantize_matrices(normalized_weights.detach())
        differentiable_weights = None
        if normalized_weights.requires_grad:
            # A weight more than half a step beyond the last level no longer changes its code, so it gets no gradient.
            limit = 1 + 0.5 / (self.table[:, :1, None] // 2)
            differentiable_weights = normalized_weights * (normalized_weights.detach().abs() <= limit)
        packed_weights = bmoe_kernels.pack_codes(codes, self.levels)
        return bmoe_kernels.Substrates(packed_weights, self.table, scales, differentiable_weights)

    def _quantize_matrices(self, normalized_weights: Tensor) -> Tensor:
        if len(set(self.levels)) == 1:
            return quantize_to_codes(normalized_weights, self.levels[0])
        pairs = zip(normalized_weights, self.levels, strict=True)
        return torch.stack([quantize_to_codes(matrix, levels) for matrix, levels in pairs])

    def dense(self) -> Tensor:
        """Return the float32 matrices (S, row_count, column_count) that the kernels multiply by."""
        return variants.dequantize_substrates(self(), self.column_count)

    def dequantize_matrix(self, index: int) -> Tensor:
        """Return one matrix (row_count, column_count), without a gradient."""
        operand = self()
        single_matrix = bmoe_kernels.Substrates(
            operand.packed_weights, operand.table[index, None], operand.scales[index, None].detach()
        )
        return variants.dequantize_substrates(single_matrix, self.column_count)[0]

    @torch.no_grad()
    def pack(self) -> None:
        """Replace the latent weights with their codes, in the plain layout. A packed bank does not change."""
        if self.latent is not None:
            self.packed_weights = make_frozen_parameter(self().packed_weights)
            self.latent = None

    @torch.no_grad()
    def unpack(self) -> None:
        """Replace the codes with latent weights that quantize to the same values on the same grid."""
        if self.latent is not None:
            return
        self.latent = nn.Parameter(self.dense())
        self.packed_weights = None
        if self.is_trellis:
            del self.table
            self._register_plain_table()
            self.reset_buffers()

    def iterate_codes(self) -> Iterator[Tensor]:
        """Yield the uint8 grid codes (row_count, column_count) of each matrix, on the CPU."""
        packed_weights, table, scales, _ = self()
        backend = bmoe_kernels.get_host_backend()
        for index, (levels, (start, stop)) in enumerate(zip(self.levels, pairwise(self.offsets), strict=True)):
            if self.is_trellis:
                unscaled = bmoe_kernels.dequantize_unscaled(
                    packed_weights, table[index, None], scales[index, None].detach(), self.column_count
                )
                yield quantize_to_codes(unscaled[0], levels).cpu()
            else:
                yield backend.unpack_codes(packed_weights[start:stop].cpu(), levels, self.row_count, self.column_count)

    def extra_repr(self) -> str:
        shape = f"{len(self.levels)} x {self.row_count} x {self.column_count}"
        description = f"{shape}, levels={sorted(set(self.levels))}, packed={self.latent is None}"
        return f"{description}, trellis_bytes={self.trellis_bytes}" if self.is_trellis else description


class FloatBank(Float32Module):
    """Unquantized substrates, for ablations that separate the cost of sharing from the cost of quantization."""

    def __init__(self, count: int, row_count: int, column_count: int, init_std: float = 0.02) -> None:
        super().__init__()
        self.row_count = row_count
        self.column_count = column_count
        self.init_std = init_std
        self.latent = nn.Parameter(torch.empty(count, row_count, column_count, dtype=torch.float32))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.latent, std=self.init_std)

    def forward(self) -> bmoe_kernels.Substrates:
        """Return an operand for `variants.run_float_experts`, which reads only the latent weights."""
        latent = prepare_operand(self.latent)
        packed_weights = latent.new_empty(0, dtype=torch.uint8)
        table = latent.new_zeros(len(latent), 2, dtype=torch.int64)
        scales = latent.new_ones(len(latent), self.row_count, 1)
        return bmoe_kernels.Substrates(packed_weights, table, scales, latent)

    def dense(self) -> Tensor:
        """Return the matrices (count, row_count, column_count)."""
        return self.latent

    def dequantize_matrix(self, index: int) -> Tensor:
        """Return one matrix (row_count, column_count), without a gradient."""
        return self.latent[index].detach()

    def extra_repr(self) -> str:
        return " x ".join(map(str, self.latent.shape))
