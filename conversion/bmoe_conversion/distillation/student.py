"""The parameters that end-to-end distillation trains. Training them never changes the size of a file."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from bmoe_hf import ButterflyMoeForCausalLM, OrbitExperts
from bmoe_hf.memory import get_free_bytes
from bmoe_hf.modules.butterfly import Angles
from bmoe_hf.modules.experts import find_orbit_experts
from bmoe_hf.routing.routers import find_router_name
from bmoe_kernels.layout import ANGLE_STEP

#: The change of a parameter per unit of its offset. For scales, gains and norm weights it is their own value.
_ROUTER_OFFSET_SCALE = 0.25  # relative to the weight's RMS
_LATENT_OFFSET_SCALE = 3.0  # relative to the weight's RMS
_ANGLE_OFFSET_SCALE = 0.3  # in radians
#: The scales of a matrix, and the weights of a norm, also have one common offset, whose gradient is much less noisy.
_COMMON_OFFSET_SCALE = 0.5
_COMMON_OFFSET_SUFFIX = ".common"
#: The number of floats that training holds for each trainable float.
_FLOATS_PER_PARAMETER = 9


def _unpack_orbits(model: ButterflyMoeForCausalLM) -> dict[str, OrbitExperts]:
    """Unpack and return the modules with per-expert rotations. Substrates are unpacked only if memory allows."""
    orbit_modules = {name: module for name, module in find_orbit_experts(model).items() if module.w_up.phi is not None}
    banks = [bank for module in orbit_modules.values() for bank in module.get_banks()]
    weight_count = sum(len(bank.levels) * bank.row_count * bank.column_count for bank in banks)
    training_bytes = 4 * _FLOATS_PER_PARAMETER * weight_count
    if 2 * training_bytes < get_free_bytes(model.device):
        for bank in banks:
            bank.unpack()
    for module in orbit_modules.values():
        for submodule in module.modules():
            if isinstance(submodule, Angles):
                submodule.unpack()
    return orbit_modules


def _choose_offset_scales(model: nn.Module, orbit_module_names: Iterable[str]) -> dict[str, Tensor | float]:
    """Return, for each trainable parameter by name, its change per unit of offset."""
    router_prefixes = tuple(f"{find_router_name(model, name)}." for name in find_orbit_experts(model))
    orbit_prefixes = tuple(f"{name}." for name in orbit_module_names)
    offset_scales: dict[str, Tensor | float] = {}
    for name, parameter in model.named_parameters():
        if name.endswith((".scales", ".gain")) or ("norm" in name and name.endswith(".weight")):
            offset_scales[name] = parameter.clone()
        elif name.endswith(".latent"):
            offset_scales[name] = _LATENT_OFFSET_SCALE * parameter.square().mean().sqrt()
        elif name.startswith(router_prefixes) and name.endswith(".weight"):
            offset_scales[name] = _ROUTER_OFFSET_SCALE * parameter.square().mean().sqrt()
        elif name.startswith(orbit_prefixes) and name.endswith(".angle_bias"):
            offset_scales[name] = _ANGLE_OFFSET_SCALE
    return offset_scales


class Student:
    """Reparameterizes a model as `initial value + scale * offset`, so that one learning rate suits all parameters.

    Attributes:
        offsets: The tensors to optimize, by name. They start at zero.
    """

    def __init__(self, model: ButterflyMoeForCausalLM) -> None:
        self.model = model
        self._orbit_modules = _unpack_orbits(model)
        model.requires_grad_(False)
        self._offset_scales = _choose_offset_scales(model, self._orbit_modules)
        self._initial_values = {name: model.get_parameter(name).clone() for name in self._offset_scales}
        self.offsets = {
            name: torch.zeros_like(value, requires_grad=True) for name, value in self._initial_values.items()
        }
        for name, value in self._initial_values.items():
            if name.endswith(".scales"):
                self.offsets[name + _COMMON_OFFSET_SUFFIX] = torch.zeros_like(value[:, :1], requires_grad=True)
            elif "norm" in name:
                self.offsets[name + _COMMON_OFFSET_SUFFIX] = torch.zeros_like(value[:1], requires_grad=True)

    def _compute_parameters(self, offsets: Mapping[str, Tensor]) -> dict[str, Tensor]:
        parameters = {}
        for name, initial_value in self._initial_values.items():
            offset = offsets[name] + _COMMON_OFFSET_SCALE * offsets.get(name + _COMMON_OFFSET_SUFFIX, 0)
            parameters[name] = initial_value + self._offset_scales[name] * offset
        return parameters

    @contextmanager
    def track_gradients(self) -> Iterator[None]:
        """Apply `offsets` to the model. On exit, the gradients of a backward pass in the context reach `offsets`."""
        with torch.enable_grad():
            values = self._compute_parameters(self.offsets)
            parameters = {name: self.model.get_parameter(name) for name in values}
            for name, parameter in parameters.items():
                parameter.detach().copy_(values[name].detach())
                parameter.requires_grad_()
            yield
            gradients = {name: parameter.grad for name, parameter in parameters.items() if parameter.grad is not None}
            torch.autograd.backward([values[name] for name in gradients], list(gradients.values()))
        self.model.requires_grad_(False).zero_grad()

    @torch.no_grad()
    def apply_offsets(self, offsets: Mapping[str, Tensor]) -> None:
        """Set the model's parameters from `offsets`, with angles rounded to the codes that the checkpoint stores."""
        for name, value in self._compute_parameters(offsets).items():
            if name.endswith(".angle_bias"):
                value = (value / ANGLE_STEP).round() * ANGLE_STEP
            self.model.get_parameter(name).copy_(value)

    def pack_model(self) -> None:
        """Pack the modules that the constructor unpacked."""
        for module in self._orbit_modules.values():
            module.pack(keep_training=False)
