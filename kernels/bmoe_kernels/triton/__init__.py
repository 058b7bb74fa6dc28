"""The Triton backend, for NVIDIA GPUs. `backend` implements the interface, and `verified` adds a first-use check."""

from .launching import check_device
from .verification import has_failed_kernels
from .verified import (
    decode_trellis_rows,
    dequantize_unscaled,
    experts,
    linear,
    multiply,
    multiply_backward_input,
    multiply_backward_weight,
    pack_codes,
    rotate,
    rotate_backward,
    search_trellis,
)

__all__ = [
    "check_device",
    "decode_trellis_rows",
    "dequantize_unscaled",
    "experts",
    "has_failed_kernels",
    "linear",
    "multiply",
    "multiply_backward_input",
    "multiply_backward_weight",
    "pack_codes",
    "rotate",
    "rotate_backward",
    "search_trellis",
]
