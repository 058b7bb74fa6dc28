"""The device and the library versions of a benchmark run."""

import os
from collections.abc import Callable

import torch
import transformers
import triton

from bmoe_kernels import get_backend


def select_benchmark_device(tiny: bool, exit_with_error: Callable[[str], object]) -> torch.device:
    """Return the device to benchmark, with the Triton backend forced on it."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu" and not tiny:
        exit_with_error("there is no CUDA device. To run without one, set TRITON_INTERPRET=1 and pass --tiny")
    os.environ["BMOE_BACKEND"] = "triton"
    try:
        get_backend(device)
    except RuntimeError as error:
        exit_with_error(str(error))
    return device


def describe_environment(device: torch.device) -> str:
    device_name = torch.cuda.get_device_name() if device.type == "cuda" else "Triton's interpreter (ignore the times)"
    versions = ", ".join(f"{package.__name__} {package.__version__}" for package in (torch, triton, transformers))
    return f"{device_name}; {versions}"
