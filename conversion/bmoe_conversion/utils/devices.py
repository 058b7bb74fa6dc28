"""Choosing between the CPU and a GPU for a command."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

from bmoe_hf.memory import get_free_bytes
from bmoe_kernels.backends import get_requested_backend

#: "auto", "cpu", "cuda" or "cuda:N".
type DeviceOption = str | torch.device

AUTO_DEVICE = "auto"
CPU = torch.device("cpu")
#: The workspaces of PyTorch's libraries, the buffers of kernel tuning, and fragmentation.
GPU_RESERVE_BYTES = 500_000_000


@dataclass(frozen=True)
class DeviceChoice:
    """A device, and the reason if it is the CPU although there is a GPU."""

    device: torch.device
    reason: str | None = None

    def format_message(self) -> str:
        if self.device.type == "cuda":
            return f"Running on {self.device} ({torch.cuda.get_device_name(self.device)})."
        return "Running on the CPU." if self.reason is None else f"Running on the CPU: {self.reason}."


def is_distributed_launch() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


def _find_unusable_reason(gpu: torch.device) -> str | None:
    """Return why the fast kernels cannot run on `gpu`, or None if they can or BMOE_BACKEND asks for the reference."""
    if get_requested_backend() == "reference":
        return None
    if get_requested_backend() == "cpu":
        return "BMOE_BACKEND is 'cpu'"
    try:
        from bmoe_kernels.triton import check_device  # Triton is optional, and slow to import.

        check_device(gpu)
    except (ImportError, RuntimeError) as error:
        return str(error)
    return None


def resolve_device(device: DeviceOption) -> DeviceChoice:
    """Return the device that `device` names. "auto" is a GPU if there is one that the Triton kernels support.

    Raises:
        ValueError: If `device` is malformed or does not exist.
    """
    name = str(device)
    match = re.fullmatch(r"auto|cpu|cuda(?::([0-9]+))?", name)
    if match is None:
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', got {device!r}")
    gpu_count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if not gpu_count and not name.startswith("cuda"):
        return DeviceChoice(CPU)
    if match[1] and is_distributed_launch():
        raise ValueError(f"device={name!r} would put every process on one GPU. Pass device='cuda'.")
    index = int(match[1] or os.environ.get("LOCAL_RANK", "0"))
    if index >= gpu_count:
        raise ValueError(
            f"device={name!r} requires CUDA device {index}, but PyTorch finds {gpu_count} CUDA devices. "
            "Pass device='cpu' or another index."
        )
    gpu = torch.device("cuda", index)
    reason = _find_unusable_reason(gpu) if name == AUTO_DEVICE else None
    return DeviceChoice(gpu) if reason is None else DeviceChoice(CPU, reason)


def select_device(device: DeviceOption, estimate_bytes: Callable[[], float]) -> DeviceChoice:
    """As `resolve_device`, but "auto" is the CPU unless `estimate_bytes()` fit on the GPU.

    The processes of a distributed launch must agree, so they do not consider their free memory.
    """
    choice = resolve_device(device)
    if device != AUTO_DEVICE or choice.device == CPU or is_distributed_launch():
        return choice
    required_bytes = estimate_bytes() + GPU_RESERVE_BYTES
    free_bytes = get_free_bytes(choice.device)
    if required_bytes <= free_bytes:
        return choice
    return DeviceChoice(
        CPU, f"{choice.device} has {free_bytes / 1e9:,.1f} GB free, and about {required_bytes / 1e9:,.1f} GB are needed"
    )
