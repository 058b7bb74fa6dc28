"""GPTQ for the backbone: linear layers and embeddings outside the experts."""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn

from bmoe_hf.modules.quantized_linear import apply_hadamard
from bmoe_hf.modules.substrates import SubstrateBank
from bmoe_kernels.layout import TILE_SIZE

from .banks import create_trellis_bank
from .params import Sensitivities, TrellisParams
from .rtn import quantize_group_rtn
from .trellis import quantize_trellis

_DAMPING = 0.02
_MAX_DAMPING = 100
#: An embedding's Hessian is the identity. For a head that is tied to one, this amounts to extra damping, in proportion
#: to the ratio of the embedding's sensitivity to the head's.
_TIED_EMBEDDING_DAMPING = 0.3
#: Quantization takes about 36 bytes for each weight, so a large head is quantized this many weights at a time.
_CHUNK_WEIGHT_COUNT = 1 << 25


def replace_group(model: nn.Module, module_names: list[str], params: TrellisParams) -> SubstrateBank:
    """Replace modules that share a weight by quantized modules that share an unassigned trellis bank, and return it."""
    int8_bank = quantize_group_rtn(model, module_names, bits=8)
    bank = create_trellis_bank(params, int8_bank.row_count, int8_bank.column_count, int8_bank.scales.device)
    for name in module_names:
        model.get_submodule(name).substrates = bank
    return bank.requires_grad_(False)


def _quantize_rows(weight: Tensor, hessian: Tensor, params: TrellisParams, damping: float) -> tuple[Tensor, Tensor]:
    """Return the symbols and scales of the rotated `weight`. Row tiles are independent, so they are split in chunks."""
    tiles_per_chunk = max(_CHUNK_WEIGHT_COUNT // weight.shape[1] // TILE_SIZE, 1)
    chunks = zip(
        weight.split(tiles_per_chunk * TILE_SIZE),
        params.rates.split(tiles_per_chunk, dim=1),
        params.row_sensitivities.split(tiles_per_chunk * TILE_SIZE, dim=1),
        strict=True,
    )
    symbols = []
    scales = []
    for rows, rates, row_sensitivities in chunks:
        chunk_params = params._replace(rates=rates, row_sensitivities=row_sensitivities)
        (result,) = quantize_trellis(
            hessian[None], [apply_hadamard(rows)[None]], [chunk_params], damping, unbiased=True
        )
        symbols.append(cast(Tensor, result.symbols)[0])
        scales.append(result.scales[0])
    return torch.cat(symbols), torch.cat(scales)


def quantize_group_gptq(
    model: nn.Module,
    module_names: list[str],
    params: TrellisParams,
    hessians: Mapping[nn.Module, Tensor],
    sensitivities: Sensitivities,
) -> None:
    """Replace modules that share a weight by quantized modules.

    Args:
        model: The model that contains the modules.
        module_names: One group from `find_backbone_groups`.
        params: The rates of the shared weight.
        hessians: From `accumulate_input_hessians`. A module without an entry has the identity as its Hessian.
        sensitivities: Must include all of `module_names`.
    """
    modules = {name: model.get_submodule(name) for name in module_names}
    weight = cast(Tensor, modules[module_names[0]].weight)
    damping = _DAMPING
    measured_names = [name for name in module_names if modules[name] in hessians]
    if measured_names:
        hessian = cast(Tensor, sum(hessians[modules[name]] for name in measured_names))
        hessian = apply_hadamard(apply_hadamard(hessian).T)
        measured_sensitivity = sum(sensitivities[name].sum().item() for name in measured_names)
        total_sensitivity = sum(sensitivities[name].sum().item() for name in module_names)
        damping += (
            _TIED_EMBEDDING_DAMPING * (total_sensitivity - measured_sensitivity) / max(measured_sensitivity, 1e-30)
        )
    else:
        hessian = torch.eye(weight.shape[1], device=weight.device)
    symbols, scales = _quantize_rows(weight, hessian, params, min(damping, _MAX_DAMPING))
    replace_group(model, module_names, params).assign_trellis(0, symbols, scales)
