"""The benchmarked experts modules, and their minimum memory traffic."""

from typing import cast

import torch
from torch import Tensor, nn

import bmoe_kernels
from bmoe_hf import OrbitExperts
from bmoe_hf.modules.butterfly import Angles
from bmoe_hf.modules.substrates import SubstrateBank
from bmoe_kernels import Activation, Experts, Projection, Rotation, Substrates
from bmoe_kernels.layout import count_full_stages, count_tiles
from bmoe_kernels.reference.trellis import build_trellis_table

from .shapes import Batch, BlockShape

#: With a substrate per expert, as after conversion, only two rotations remain, and the layer shares them.
CONVERTED_ROTATIONS = {"input": "layer", "hidden": "layer", "gate": "none", "up": "none", "output": "none"}
TRELLIS_RATE = 2


def make_orbit_experts(shape: BlockShape, device: torch.device, packed: bool) -> OrbitExperts:
    with device:
        return OrbitExperts(
            shape.expert_count,
            shape.width,
            shape.expert_width,
            num_substrates=1 if shape.has_orbits else shape.expert_count,
            rotations=None if shape.has_orbits else CONVERTED_ROTATIONS,
            packed=packed,
            angle_init_std=1.0,
        )


class TrellisExperts(nn.Module):
    """A converted block with random trellis-coded weights at `TRELLIS_RATE` bits. Any bytes are a valid code."""

    def __init__(self, shape: BlockShape, device: torch.device) -> None:
        super().__init__()

        def make_rotation(width: int) -> Rotation:
            size = (1, count_full_stages(width), width // 2)
            # As in a loaded model, the angles' offsets are one broadcast zero.
            offsets = torch.zeros((), device=device).expand(size)
            return Rotation(offsets, torch.randint(256, size, dtype=torch.uint8, device=device))

        def make_projection(row_count: int, column_count: int) -> Projection:
            table, byte_count = build_trellis_table(
                [3**TRELLIS_RATE] * shape.expert_count,
                torch.full((shape.expert_count,), column_count),
                torch.full((shape.expert_count, count_tiles(row_count)), TRELLIS_RATE),
            )
            packed_weights = torch.randint(256, (byte_count,), dtype=torch.uint8, device=device)
            scales = torch.full((shape.expert_count, row_count, 1), column_count**-0.5, device=device)
            return Projection(Substrates(packed_weights, table.to(device), scales))

        self.block = Experts(
            substrate_of=torch.arange(shape.expert_count, device=device),
            theta_in=make_rotation(shape.width),
            theta_hidden=make_rotation(shape.expert_width),
            gate=make_projection(shape.expert_width, shape.width),
            up=make_projection(shape.expert_width, shape.width),
            down=make_projection(shape.width, shape.expert_width),
            activation=Activation(),
        )

    def forward(self, x: Tensor, expert_index: Tensor, routing_weights: Tensor) -> Tensor:
        return bmoe_kernels.experts(x, expert_index, routing_weights, self.block)


def make_gpu_inference_experts(shape: BlockShape, device: torch.device) -> OrbitExperts | TrellisExperts:
    """Return exact trits for the paper's form, and trellis-coded weights for a converted model's."""
    return make_orbit_experts(shape, device, packed=True) if shape.has_orbits else TrellisExperts(shape, device)


def _count_parameter_bytes(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def _count_active_trellis_bytes(block: Experts, active_experts: Tensor) -> float:
    active_fraction = len(active_experts) / len(block.substrate_of)
    byte_count = 0.0
    for projection in filter(None, (block.gate, block.up, block.down)):
        byte_count += active_fraction * sum(tensor.nbytes for tensor in projection.substrates if tensor is not None)
    for rotation in filter(None, (block.theta_in, block.theta_hidden)):
        byte_count += sum(tensor.untyped_storage().nbytes() for tensor in rotation if tensor is not None)
    return byte_count


def _count_active_orbit_bytes(module: OrbitExperts, active_experts: Tensor) -> float:
    active_substrate_count = len(module.substrate_of[active_experts].unique())
    byte_count = 0.0
    for projection in module.projections().values():
        bank = cast(SubstrateBank, projection.substrates)
        byte_count += _count_parameter_bytes(bank) * active_substrate_count / len(bank.levels)
    for submodule in module.modules():
        if isinstance(submodule, Angles):
            byte_count += _count_parameter_bytes(submodule) * min(len(active_experts) / len(submodule.angle_bias), 1)
    return byte_count


def count_min_traffic_bytes(module: OrbitExperts | TrellisExperts, batch: Batch) -> float:
    """Return the bytes of the inputs, the outputs, and the substrates and angles that `batch` uses, each once."""
    active_experts = batch.expert_index.unique()
    if isinstance(module, TrellisExperts):
        return 2 * batch.x.nbytes + _count_active_trellis_bytes(module.block, active_experts)
    return 2 * batch.x.nbytes + _count_active_orbit_bytes(module, active_experts)
