"""Finding, creating and filling the banks of a quantized model."""

import torch
from torch import Tensor, nn

import bmoe_kernels
from bmoe_hf.modules.substrates import SubstrateBank
from bmoe_kernels.trellis_layout import BLOCK_COLUMNS, count_blocks

from .params import QuantizedMatrices, TrellisParams


def find_packed_banks(module: nn.Module) -> list[SubstrateBank]:
    return [bank for bank in module.modules() if isinstance(bank, SubstrateBank) and bank.packed_weights is not None]


def create_trellis_bank(
    params: TrellisParams, row_count: int, column_count: int, device: torch.device
) -> SubstrateBank:
    """Return a bank with the table of `params`, whose matrices are yet to be assigned."""
    return SubstrateBank.create_trellis(
        params.levels, row_count, column_count, params.stored_column_counts, params.rates, device
    )


def multiply_by_matrix(inputs: Tensor, bank: SubstrateBank, index: int) -> Tensor:
    """Multiply `inputs` (T, column_count) by matrix `index` of a packed bank with the kernels, in int8."""
    packed_weights, table, scales, _ = bank()
    matrix = bmoe_kernels.Substrates(packed_weights, table[index, None], scales[index, None].detach())
    return bmoe_kernels.multiply(inputs, matrix, table.new_tensor([0, len(inputs)]))


def assign_matrices(bank: SubstrateBank, first_index: int, matrices: QuantizedMatrices) -> None:
    """Store a batch of matrices in `bank`, from substrate `first_index` on."""
    for offset, scales in enumerate(matrices.scales):
        index = first_index + offset
        if matrices.symbols is None:
            bank.assign(index, matrices.weights[offset], scales)
        else:
            stored_columns = BLOCK_COLUMNS * count_blocks(int(bank.table[index, 1]))
            bank.assign_trellis(index, matrices.symbols[offset, :, :stored_columns], scales)
