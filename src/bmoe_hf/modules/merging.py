"""Merging a low-rank update into the experts' substrates."""

import torch
from torch import Tensor

from bmoe_hf.modules.experts import MAX_PLANES, OrbitExperts, rotate_rows
from bmoe_hf.modules.substrates import SubstrateBank
from bmoe_kernels.operands import LowRankUpdate

_LEVELS = 3**MAX_PLANES
_MAX_INTEGER = _LEVELS // 2
_DITHER_SEED = 0


def _check_mergeable(experts: OrbitExperts, update: LowRankUpdate) -> None:
    substrate_count = len(set(experts.substrate_indices))
    gains = [experts.projections()[name].gain for name in update.projections]
    if substrate_count != experts.num_experts:
        reason = f"{experts.num_experts} experts share {substrate_count} substrates; keep it as an adapter"
    elif not (experts.packed and experts.get_banks()):
        reason = "their substrates are floats; it requires model.pack() and quantise_substrates=True"
    elif not (update.left.isfinite().all() and update.right.isfinite().all()):
        reason = "it holds NaN or infinity"
    elif any(gain is not None and not gain.all() for gain in gains):
        reason = "a gain is zero; keep it as an adapter"
    else:
        return
    raise ValueError(f"cannot merge LoRA on target_parameters into the experts, because {reason}")


def _build_merged_bank(experts: OrbitExperts, name: str, left: Tensor, right: Tensor) -> SubstrateBank:
    projection = experts.projections()[name]
    old_bank = projection.substrates
    assert isinstance(old_bank, SubstrateBank)
    theta = experts.theta_hidden if name == "down" else experts.theta_in
    device = old_bank.scales.device
    bank = SubstrateBank.create_empty(
        [_LEVELS] * experts.num_experts, old_bank.row_count, old_bank.column_count, device
    )
    generator = torch.Generator().manual_seed(_DITHER_SEED)
    for expert_index, substrate_index in enumerate(experts.substrate_indices):
        expert_left = left[expert_index].float()
        if projection.gain is not None:
            expert_left = expert_left / projection.gain[expert_index, :, None]
        rotated_left = rotate_rows(expert_left.T, projection.phi, expert_index, transpose=True).T
        rotated_right = rotate_rows(right[expert_index].float(), theta, expert_index, transpose=True)
        weights = old_bank.dequantize_matrix(substrate_index) + rotated_left @ rotated_right
        steps = weights.abs().amax(dim=1, keepdim=True) / _MAX_INTEGER
        # The old weights have few distinct values, so rounding to nearest would erase an update below half a step.
        dither = torch.rand(weights.shape, generator=generator, device="cpu").to(device) - 0.5
        bank.assign(substrate_index, weights + dither * steps, steps * _MAX_INTEGER)
    bank.scales.requires_grad_(old_bank.scales.requires_grad)
    return bank.train(old_bank.training)


def build_merged_banks(experts: OrbitExperts, update: LowRankUpdate) -> dict[str, SubstrateBank]:
    """Return, by projection, substrates of five planes that include `update`. There are none if `update` is zero.

    Raises:
        ValueError: If the experts share substrates or are not packed, or `update` is not finite.
    """
    if not update.left.any():
        return {}
    with torch.inference_mode(False), torch.no_grad():  # the scales must stay trainable
        _check_mergeable(experts, update)
        return {
            name: _build_merged_bank(experts, name, left, update.right) for name, left in update.split_left().items()
        }
