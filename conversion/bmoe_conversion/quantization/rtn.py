"""Round-to-nearest (RTN) quantization after a Hadamard rotation, which needs no calibration data.

Its main use is an int8 copy of the source, which is accurate enough for calibration and faster than float32.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

import bmoe_kernels
from bmoe_conversion.checkpoint.source import Source
from bmoe_conversion.utils.modeling import LAYERS_PREFIX, get_layers
from bmoe_hf import OrbitExperts
from bmoe_hf.modules.butterfly import Angles
from bmoe_hf.modules.norm import fuse_norms
from bmoe_hf.modules.quantized_linear import find_quantizable_names, quantize_module
from bmoe_hf.modules.substrates import SubstrateBank
from bmoe_kernels.layout import count_full_stages

from .dense import DenseExperts

#: An expert with its own substrate needs only its inputs rotated, and the layer can share those two rotations.
SHARED_ROTATIONS = {"input": "layer", "hidden": "layer", "gate": "none", "up": "none", "output": "none"}
#: AVX2 multiplies codes below 128 about 1.4 times as fast. Their squared error is 4% of a default conversion's.
_FAST_EXPERT_LEVELS = 81


def create_empty_experts(dense: DenseExperts, hidden_block_size: int | None = None, **options: Any) -> OrbitExperts:
    """Return experts with the shape and biases of `dense`, Hadamard input rotations and uninitialized substrates.

    Args:
        dense: The source's experts.
        hidden_block_size: If set, a power of two. The hidden rotation then stays within blocks of this size.
        **options: Further arguments of `OrbitExperts`.
    """
    with torch.device("meta"):
        experts = OrbitExperts(**dense.config, **options)
    experts.to_empty(device=dense.weights["up"].device).reset_buffers()
    for name, projection in experts.projections().items():
        projection.reset_parameters()
        projection.substrates.reset_buffers()
        if projection.bias is not None:
            projection.bias.data.copy_(dense.biases[name])
        if projection.phi is not None:
            projection.phi.assign(torch.zeros_like(projection.phi.angle_bias))
    generator = torch.Generator().manual_seed(0)
    for theta in (experts.theta_in, experts.theta_hidden):
        assert theta is not None
        # Random odd multiples of pi / 4 also flip signs, so that no input, such as a constant, stays concentrated.
        quadrants = torch.randint(4, theta.angle_bias.shape[1:], generator=generator).to(theta.angle_bias.device)
        angles = (quadrants + 0.5) * (math.pi / 2)
        if theta is experts.theta_hidden and hidden_block_size is not None:
            angles[count_full_stages(hidden_block_size) :] = 0
        theta.assign(angles.expand_as(theta.angle_bias))
    return experts


def rotate_rows(rows: Tensor, theta: Angles | None, *, transpose: bool = True) -> Tensor:
    """Apply `B(theta)^T` or `B(theta)`, with the first expert's angles, to `rows` (..., N). Returns float32."""
    assert theta is not None
    flat_rows = rows.reshape(-1, rows.shape[-1]).float()
    return bmoe_kernels.rotate(flat_rows, theta.angles[:1], None, transpose).view(rows.shape)


def quantize_experts_int8(dense: DenseExperts, levels: int = 256) -> OrbitExperts:
    """Return a copy of the experts with 8-bit codes of `levels` values, for calibration. It cannot be saved."""
    experts = create_empty_experts(dense, num_substrates=len(dense), rotations=SHARED_ROTATIONS, packed=True)
    for name, projection in experts.projections().items():
        theta = experts.theta_hidden if name == "down" else experts.theta_in
        weights = dense.weights[name]
        num_experts, row_count, column_count = weights.shape
        projection.substrates = SubstrateBank.create_empty(
            [levels] * num_experts, row_count, column_count, weights.device
        )
        for expert_index, weight in enumerate(weights):
            projection.substrates.assign_rotated(expert_index, weight, partial(rotate_rows, theta=theta))
    return experts.requires_grad_(False)


def find_backbone_groups(model: PreTrainedModel, layer_index: int | None) -> list[list[str]]:
    """Return the names of the quantizable linear layers and embeddings, grouped by tied weight.

    Args:
        model: A source model, loaded or on the meta device.
        layer_index: The layer to search, or None for the modules outside the layers.
    """
    scope = "" if layer_index is None else f"{LAYERS_PREFIX}{layer_index}"
    groups: dict[int, list[str]] = {}
    for name in find_quantizable_names(model, scope):
        if layer_index is not None or not name.startswith(LAYERS_PREFIX):
            groups.setdefault(id(model.get_submodule(name).weight), []).append(name)
    return list(groups.values())


def quantize_group_rtn(model: nn.Module, module_names: list[str], bits: int) -> SubstrateBank:
    """Replace modules that share a weight by quantized modules that share one bank, and return the bank."""
    replacements = [quantize_module(model.get_submodule(name), bits=bits) for name in module_names]
    bank = replacements[0].substrates
    for name, replacement in zip(module_names, replacements, strict=True):
        replacement.substrates = bank
        model.set_submodule(name, replacement.requires_grad_(False))
    return bank


def quantize_backbone_int8(model: PreTrainedModel, layer_index: int | None) -> None:
    """Quantize the linear layers and embeddings of one layer, or those outside the layers if `layer_index` is None."""
    for module_names in find_backbone_groups(model, layer_index):
        quantize_group_rtn(model, module_names, bits=8)


def load_int8_embedding_and_head(source: Source) -> PreTrainedModel:
    """Return `source.load_embedding_and_head()`, quantized to int8."""
    model = source.load_embedding_and_head()
    quantize_backbone_int8(model, None)
    return model


def quantize_layer_int8(source: Source, model: PreTrainedModel, layer_index: int) -> None:
    """Replace the experts and linear layers of a loaded layer by int8 modules."""
    quantize_backbone_int8(model, layer_index)
    for name in source.get_expert_module_names(layer_index):
        dense = DenseExperts.from_module(model.get_submodule(name))
        model.set_submodule(name, quantize_experts_int8(dense, _FAST_EXPERT_LEVELS))
    fuse_norms(get_layers(model)[layer_index])


@contextmanager
def use_int8_layer(source: Source, model: PreTrainedModel, layer_index: int) -> Iterator[None]:
    """Like `source.use_layer`, with the layer quantized to int8."""
    with source.use_layer(model, layer_index):
        quantize_layer_int8(source, model, layer_index)
        yield
