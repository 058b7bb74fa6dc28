"""Launching a kernel on the device of its tensors, or in Triton's interpreter."""

from contextlib import nullcontext

import torch
import triton
import triton.language as tl

from .launch_log import active_log

#: Triton reads TRITON_INTERPRET when it defines a kernel, so this is constant for the process.
INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
#: The limit of a launch grid's first axis. The other axes have lower limits, so every grid is one-dimensional.
MAX_PROGRAM_COUNT = 2**31 - 1
#: Ampere, the first architecture with asynchronous copies to shared memory and with bfloat16.
MIN_COMPUTE_CAPABILITY = (8, 0)
WARP_SIZE = 32
MAX_REGISTERS_PER_THREAD = 255
_MAX_REGISTERS_PER_PROGRAM = 2**16


def check_device(device: torch.device) -> None:
    """Raise a RuntimeError with the reason if the kernels cannot run on `device`."""
    if INTERPRETED and device.type in ("cpu", "cuda"):
        return
    if device.type != "cuda":
        hint = " unless TRITON_INTERPRET=1 is set before Triton is imported" if device.type == "cpu" else ""
        raise RuntimeError(f"the triton kernels accept no tensors on {device.type}{hint}")
    if torch.version.hip:
        raise RuntimeError("the triton kernels require an NVIDIA GPU, and this PyTorch build is for ROCm")
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < MIN_COMPUTE_CAPABILITY:
        raise RuntimeError(f"the triton kernels require compute capability 8.0, and this GPU has {major}.{minor}")
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # The driver builds a module with the system's C compiler, which can raise anything.
        raise RuntimeError(f"Triton cannot initialize its driver: {error}") from error


def is_capturing_graph(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def ceil_div(dividend: int, divisor: int) -> int:
    """Return `triton.cdiv(dividend, divisor)`, without its microseconds of overhead on the host."""
    return -(-dividend // divisor)


def round_up_to_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def launch_kernel(
    kernel: triton.KernelInterface,
    program_count: int,
    device: torch.device,
    *arguments: object,
    warp_count: int = 4,
    max_registers: int = MAX_REGISTERS_PER_THREAD,
) -> None:
    """Run `program_count` programs of `kernel` on `device`. Triton itself always launches on the current device.

    A thread gets `max_registers`, or fewer if `warp_count` warps would not fit on a multiprocessor.

    Raises:
        ValueError: If `program_count` exceeds `MAX_PROGRAM_COUNT`.
    """
    if program_count > MAX_PROGRAM_COUNT:
        raise ValueError(f"program_count={program_count} exceeds the limit of {MAX_PROGRAM_COUNT}. Split the input.")
    if not program_count:
        return
    # Without an explicit limit, the assembler spills a few registers to reach a round count.
    max_registers = min(_MAX_REGISTERS_PER_PROGRAM // (WARP_SIZE * warp_count), max_registers)
    log = active_log.get()
    with (
        torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        nullcontext() if log is None else log.record_launch(kernel, arguments, warp_count),
    ):
        kernel[(program_count,)](*arguments, num_warps=warp_count, maxnreg=max_registers, enable_fp_fusion=True)
