"""The decorators that compile and cache the CPU kernels, and the types in their annotations."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numba
import numpy as np
from llvmlite import ir

from ._compat import (
    LINK_ONLY,
    NO_C_WRAPPER,
    NO_PYTHON_WRAPPER,
    NO_REFERENCE_COUNTING,
    BaseContext,
    Dispatcher,
    Signature,
    enable_disk_cache,
    ignore_literals,
)
from .target import detect_target_features

#: Of the CPU that Numba compiles for. Detection must precede the first `numba.njit`, which fixes the target.
TARGET_FEATURES = detect_target_features()

Array = np.ndarray
#: The LLVM values that an intrinsic's `codegen` function receives.
type Arguments = Sequence[ir.Value]
#: What an `@intrinsic` function returns: its signature, and the function that emits its LLVM IR.
type Intrinsic = tuple[Signature, Callable[[BaseContext, ir.IRBuilder, Signature, Arguments], ir.Value | None]]

_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}} | NO_C_WRAPPER
_INTERNAL_OPTIONS = _OPTIONS | NO_PYTHON_WRAPPER | LINK_ONLY
_NONALLOCATING_OPTIONS = _INTERNAL_OPTIONS | NO_REFERENCE_COUNTING


def compute_source_digest(cpu_directory: Path) -> str:
    """Hash every file that an entry point may contain code or constants from.

    These are the modules at any depth below `cpu_directory`, and the modules beside it, such as `layout`.
    """
    paths = [*sorted(cpu_directory.rglob("*.py")), *sorted(cpu_directory.parent.glob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


_SOURCE_DIGEST = compute_source_digest(Path(__file__).parent)


def jit_kernel(function: Callable[..., object]) -> Dispatcher:
    """Compile a function that only other kernels call. It has no reference counting, so it cannot allocate."""
    return ignore_literals(numba.njit(function, **_NONALLOCATING_OPTIONS))


def jit_inline(function: Callable[..., object]) -> Dispatcher:
    """As `jit_kernel`, and always inlined. For a function that is small, or is called in a loop that must vectorize."""
    return ignore_literals(jit_specialized(function))


def jit_specialized(function: Callable[..., object]) -> Dispatcher:
    """As `jit_inline`, for a function that passes a constant argument to an intrinsic that needs its value."""
    return numba.njit(function, forceinline=True, **_NONALLOCATING_OPTIONS)


def jit_reduction(function: Callable[..., object]) -> Dispatcher:
    """As `jit_kernel`, and additions may be reassociated, so that a sum vectorizes."""
    options = _NONALLOCATING_OPTIONS | {"fastmath": {"contract", "reassoc"}}
    return numba.njit(function, **options)


def jit_allocating(function: Callable[..., object]) -> Dispatcher:
    """Compile a function that only other kernels call, and that allocates arrays."""
    return ignore_literals(numba.njit(function, **_INTERNAL_OPTIONS))


def jit_entry_point(function: Callable[..., object]) -> Dispatcher:
    """Compile a function that Python calls. It releases the GIL, and is cached on disk."""
    dispatcher = numba.njit(function, nogil=True, **_OPTIONS)
    enable_disk_cache(dispatcher, _SOURCE_DIGEST)
    return dispatcher
