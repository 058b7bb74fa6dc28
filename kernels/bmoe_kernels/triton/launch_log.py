"""Recording which compiled kernels a call launches."""

from collections.abc import Container, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class LaunchSignature(NamedTuple):
    """What selects one compiled variant of a kernel on one device."""

    kernel_name: str
    specialization: Hashable


class KernelError(RuntimeError):
    """A kernel cannot be compiled or launched, or its result differs from the reference."""


def _get_specialization(argument: object) -> Hashable:
    if isinstance(argument, Tensor):
        return argument.dtype, argument.device
    if isinstance(argument, tuple):
        return tuple(map(_get_specialization, argument))
    return argument.value if isinstance(argument, tl.constexpr) else type(argument).__name__


class LaunchLog:
    """The launches of one call.

    Args:
        failed_sequences: Sequences of launches that are known to fail. The last launch of one is not attempted again.
    """

    def __init__(self, failed_sequences: Container[tuple[LaunchSignature, ...]]) -> None:
        self.signatures: tuple[LaunchSignature, ...] = ()
        self._failed_sequences = failed_sequences

    @contextmanager
    def record_launch(
        self, kernel: triton.KernelInterface, arguments: tuple[object, ...], warp_count: int
    ) -> Iterator[None]:
        """Append a launch, which runs inside the context. Raises `KernelError` if it fails or has failed before."""
        # The name of a `tl.constexpr` parameter is in upper case.
        specializations = [
            argument if name.isupper() else _get_specialization(argument)
            for name, argument in zip(kernel.arg_names, arguments, strict=True)
        ]
        kernel_name = kernel.fn.__name__
        self.signatures += (LaunchSignature(kernel_name, (*specializations, warp_count)),)
        if self.signatures in self._failed_sequences:
            raise KernelError(f"{kernel_name} has failed before")
        try:
            yield
        except Exception as error:  # The compiler, the assembler and the driver each raise their own types.
            reason = str(error).strip().rpartition("\n")[2]
            raise KernelError(
                f"{kernel_name} cannot be compiled or launched ({type(error).__name__}: {reason})"
            ) from error


active_log: ContextVar[LaunchLog | None] = ContextVar("bmoe_launch_log", default=None)


@contextmanager
def use_launch_log(log: LaunchLog | None) -> Iterator[None]:
    """Record this thread's launches in `log` inside the context, or stop recording if it is None."""
    token = active_log.set(log)
    try:
        yield
    finally:
        active_log.reset(token)
