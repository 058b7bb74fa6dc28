"""Checking each kernel configuration against the reference, the first time that a process uses it on a device.

A *configuration* is the sequence of compiled kernels that a call launches. Recording it is slow, so the outcome is also
cached by the shapes of the operands, which determine it.
"""

import functools
import os
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from .launch_log import KernelError, LaunchLog, LaunchSignature, use_launch_log
from .launching import is_capturing_graph
from .tuning import is_tuning_enabled

#: Relative RMS error. One input that rounds to another int8 code can change a token's output by about 1%.
TOLERANCE = 2**-5
#: Every number of tokens adds entries to `_is_valid_by_operands`, which is cleared when it has this many.
_MAX_OPERAND_ENTRIES = 2**14

#: Takes the Triton function and its operands, and returns pairs of its results and the reference's.
type Probe = Callable[..., Sequence[tuple[Tensor, Tensor]]]

_is_valid_by_operands: dict[Hashable, bool] = {}
_verified_configurations: set[tuple[LaunchSignature, ...]] = set()
_failure_messages: dict[tuple[LaunchSignature, ...], str] = {}
_reported_failures: set[tuple[str, ...]] = set()


def has_failed_kernels() -> bool:
    """Return whether any configuration has failed in this process. The reference cannot run in a CUDA graph."""
    return bool(_failure_messages)


def _describe_operand(operand: object) -> Hashable:
    if isinstance(operand, Tensor):
        return operand.shape, operand.dtype, operand.stride()
    if isinstance(operand, tuple):
        return tuple(map(_describe_operand, operand))
    return operand


def _get_device(operand: Any) -> torch.device:
    return operand.device if isinstance(operand, Tensor) else _get_device(operand[0])


def _compare_results(results: Sequence[tuple[Tensor, Tensor]], tolerance: float, log: LaunchLog) -> bool:
    """Return whether the comparison is conclusive, which it is not for weights that are all zero or not finite.

    Raises:
        KernelError: If a relative RMS error exceeds `tolerance`.
    """
    is_conclusive = False
    for actual, expected in results:
        expected_norm = expected.float().norm()
        if not expected_norm.isfinite():
            return False
        distance = torch.dist(actual.float(), expected.float())
        if not distance <= tolerance * expected_norm:  # also true for NaN
            kernel_names = ", ".join(dict.fromkeys(signature.kernel_name for signature in log.signatures))
            raise KernelError(
                f"the result of {kernel_names} differs from the reference by {distance / expected_norm:.1e}, "
                f"above the tolerance of {tolerance:.1e}"
            )
        is_conclusive |= bool(expected_norm > 0)
    return is_conclusive


def _report_failure(function_name: str, device: torch.device, log: LaunchLog, error: KernelError) -> None:
    """Raise `KernelError` if the Triton backend was requested. Otherwise warn, once for each set of kernels."""
    message = _failure_messages.setdefault(log.signatures, f"in {function_name} on {device}, {error}")
    if os.environ.get("BMOE_BACKEND"):
        raise KernelError(f"BMOE_BACKEND is 'triton', but {message}") from error
    names = (function_name, *sorted({signature.kernel_name for signature in log.signatures}))
    if names not in _reported_failures:
        _reported_failures.add(names)
        warnings.warn(f"bmoe runs its slow reference in place of a Triton kernel: {message}", stacklevel=2)


def should_verify(device: torch.device) -> bool:
    """Return whether results can be read. A meta tensor has none, and reading would abort the capture of a graph."""
    return device.type != "meta" and not is_capturing_graph(device)


def verify_on_first_use[Function: Callable[..., Any]](
    function: Function, fallback: Callable[..., Any], probe: Probe, tolerance: float = TOLERANCE
) -> Function:
    """Return `function`, replaced by `fallback` for the configurations that fail to run or that fail `probe`.

    Args:
        function: Launches Triton kernels, and modifies no operand.
        fallback: Computes the same result with PyTorch's operations.
        probe: Runs `function` on operands of the same shapes, and the reference on a small part of them.
        tolerance: The largest relative RMS error between the results of `probe`.
    """

    @functools.wraps(function)
    def run_verified(*operands: Any) -> Any:
        device = _get_device(operands)
        settings = (torch.are_deterministic_algorithms_enabled(), is_tuning_enabled(), os.environ.get("BMOE_BACKEND"))
        key = (function, device, settings, _describe_operand(operands))
        is_valid = _is_valid_by_operands.get(key)
        if is_valid is False:
            return fallback(*operands)
        if is_valid or not should_verify(device):
            return function(*operands)
        if len(_is_valid_by_operands) >= _MAX_OPERAND_ENTRIES:
            _is_valid_by_operands.clear()
        log = LaunchLog(_failure_messages)
        try:
            with use_launch_log(log):
                result = function(*operands)
            if log.signatures and log.signatures not in _verified_configurations:
                with torch.no_grad():
                    if not _compare_results(probe(function, *operands), tolerance, log):
                        return result
                _verified_configurations.add(log.signatures)
        except KernelError as error:
            _report_failure(function.__name__, device, log, error)
            _is_valid_by_operands[key] = False
            return fallback(*operands)
        _is_valid_by_operands[key] = True
        return result

    return cast(Function, run_verified)
