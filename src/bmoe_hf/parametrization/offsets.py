"""How each kind of parameter depends on the offset that the optimizer trains.

Adam moves every offset by about the learning rate. That is more than some scales, and negligible for a norm's weight.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from bmoe_hf.configuration_butterfly_moe import ButterflyMoeConfig
from bmoe_hf.modules.butterfly import Angles
from bmoe_hf.modules.experts import OrbitProjection, find_orbit_experts
from bmoe_hf.modules.norm import FusedRMSNorm
from bmoe_hf.modules.substrates import FloatBank, SubstrateBank
from bmoe_hf.routing.routers import ROUTER_NAMES


@dataclass(frozen=True)
class Additive:
    """`parameter + factor * offset`. The offset starts each step at zero, so weight decay has no effect."""

    factor: float

    def create_offset(self, parameter: Tensor) -> Tensor:
        """Return the offset at which the parametrization equals `parameter`."""
        return torch.zeros_like(parameter)

    def compute_offset_gradient(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        """Return the offset's gradient, given the `gradient` of `parameter`."""
        return gradient * self.factor

    def apply_offset(self, parameter: Tensor, offset: Tensor) -> None:
        """Set `parameter` to its value at `offset`."""
        parameter.add_(offset, alpha=self.factor)


class Exponential(Additive):
    """`parameter * exp(factor * offset)`. A step is relative to the value, and keeps its sign and any zero."""

    def compute_offset_gradient(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        return gradient * parameter * self.factor

    def apply_offset(self, parameter: Tensor, offset: Tensor) -> None:
        parameter.mul_((offset.float() * self.factor).exp())


class Proportional(Additive):
    """`factor * offset`, so weight decay applies. The factor is a power of two, which makes the mapping exact."""

    def create_offset(self, parameter: Tensor) -> Tensor:
        return parameter / self.factor

    def apply_offset(self, parameter: Tensor, offset: Tensor) -> None:
        parameter.copy_(offset * self.factor)


#: By kind of parameter, for learning rates around 2e-4. Other parameters are optimized directly.
_FINETUNING = {
    "scales": Exponential(8),
    "gain": Exponential(8),
    "norm": Exponential(8),
    "router": Additive(0.1),
    "angles": Additive(1),
    "expert_angles": Additive(1.5),
}
#: The same for a model that has never been packed, and learning rates around 2e-3. The config gives the angles' factor.
_PRETRAINING = {"scales": Exponential(4), "latent": Proportional(2)}
#: By class of module, the kind of each of its parameters.
_KINDS_BY_CLASS: dict[type[nn.Module], dict[str, str]] = {
    SubstrateBank: {"scales": "scales", "latent": "latent"},
    FloatBank: {"latent": "latent"},
    OrbitProjection: {"gain": "gain"},
    Angles: {"angle_bias": "angles"},
    FusedRMSNorm: {"weight": "norm"},
}


def _iterate_parameter_kinds(module: nn.Module, is_in_router: bool = False) -> Iterator[tuple[Tensor, str]]:
    """Yield the parameters of `module` and its descendants that have a kind. Those of PEFT adapters have none."""
    matches = (kinds for module_class, kinds in _KINDS_BY_CLASS.items() if isinstance(module, module_class))
    kinds = next(matches, {"weight": "router"} if is_in_router else {})
    if isinstance(module, Angles) and len(module.angle_bias) > 1:
        kinds = {"angle_bias": "expert_angles"}
    for name, parameter in module.named_parameters(recurse=False):
        if name in kinds:
            yield parameter, kinds[name]
    if hasattr(type(module), "adapter_layer_names"):
        if hasattr(module, "base_layer"):
            yield from _iterate_parameter_kinds(module.get_submodule("base_layer"), is_in_router)
        return
    is_moe_block = hasattr(module, "experts")
    for name, child in module.named_children():
        yield from _iterate_parameter_kinds(child, is_in_router or (is_moe_block and name in ROUTER_NAMES))


def find_parametrizations(model: nn.Module) -> dict[Tensor, Additive]:
    """Return the parametrization of each parameter of a butterfly model that has one."""
    is_pretrained = getattr(model.config, "was_unpacked", False) or any(
        experts.packed for experts in find_orbit_experts(model).values()
    )
    config = cast(ButterflyMoeConfig, model.config)
    pretraining_angles = dict.fromkeys(("angles", "expert_angles"), Additive(config.angle_lr_multiplier))
    by_kind = _FINETUNING if is_pretrained else _PRETRAINING | pretraining_angles
    return {parameter: by_kind[kind] for parameter, kind in _iterate_parameter_kinds(model) if kind in by_kind}
