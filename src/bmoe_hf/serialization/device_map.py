"""Device maps that put experts on the CPU. Those are computed there, where Accelerate would copy them to the GPU."""

import os
from collections.abc import Mapping
from fnmatch import fnmatchcase

import torch
from torch import nn

from bmoe_hf.modules.experts import find_orbit_experts

type DeviceMap = Mapping[str, int | str | torch.device]

#: The key of a device map that matches the experts of every layer.
ALL_EXPERTS_KEY = "*.experts"


def find_cpu_expert_keys(device_map: object) -> list[str]:
    """Return the keys of `device_map` that assign experts modules to the CPU. They may contain wildcards."""
    if not isinstance(device_map, Mapping):
        return []
    return [key for key, device in device_map.items() if key.endswith(".experts") and str(device) == "cpu"]


def dispatch_around_experts(
    model: nn.Module, device_map: DeviceMap, offload_folder: str | os.PathLike[str] | None = None
) -> None:
    """Apply `device_map` to a model that is on the CPU. The experts that it assigns to the CPU are never moved.

    Raises:
        ValueError: If a key for experts matches no experts module, or the other keys do not cover the model.
    """
    from accelerate import dispatch_model  # Only a device map requires Accelerate.

    expert_keys = find_cpu_expert_keys(device_map)
    expert_names = list(find_orbit_experts(model))
    cpu_modules: dict[str, nn.Module] = {}
    for key in expert_keys:
        matches = {name: model.get_submodule(name) for name in expert_names if fnmatchcase(name, key)}
        if not matches:
            raise ValueError(f"the device_map key {key!r} matches no experts module, such as {expert_names[0]!r}")
        cpu_modules |= matches
    for name in cpu_modules:
        model.set_submodule(name, nn.Identity())
    try:
        other_entries = {key: device for key, device in device_map.items() if key not in expert_keys}
        dispatch_model(model, other_entries, offload_dir=offload_folder)
    finally:
        for name, module in cpu_modules.items():
            model.set_submodule(name, module)
