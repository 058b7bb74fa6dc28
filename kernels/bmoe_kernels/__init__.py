"""Kernels for butterfly rotations and ternary matmuls. They take and return tensors, and do not import Transformers."""

import contextlib

from .backends import get_backend, get_host_backend
from .bound_kernel import BoundKernelCache
from .operands import Activation, Experts, Projection, Rotation, Substrates
from .ops import (
    decode_trellis_rows,
    dequantize_unscaled,
    experts,
    linear,
    multiply,
    multiply_with_int8_gradient,
    pack_codes,
    rotate,
    search_trellis,
)

# Loading or saving any model uses the CPU backend. If it cannot be imported, `get_backend` reports the reason.
with contextlib.suppress(ImportError):
    from . import cpu  # noqa: F401

__all__ = [
    "Activation",
    "BoundKernelCache",
    "Experts",
    "Projection",
    "Rotation",
    "Substrates",
    "decode_trellis_rows",
    "dequantize_unscaled",
    "experts",
    "get_backend",
    "get_host_backend",
    "linear",
    "multiply",
    "multiply_with_int8_gradient",
    "pack_codes",
    "rotate",
    "search_trellis",
]
