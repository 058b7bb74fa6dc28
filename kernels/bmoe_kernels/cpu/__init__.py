"""The CPU backend, written in Numba. `backend` has the functions on tensors, and the other modules their kernels."""

from ._compat import call_before_compiling
from .backend import (
    INSTRUCTION_SET,
    BoundExperts,
    bind_embedding,
    bind_linear,
    bind_norm,
    decode_trellis_rows,
    decode_trits,
    dequantize_unscaled,
    experts,
    experts_with_updates,
    linear,
    multiply,
    multiply_backward_input,
    multiply_backward_int8,
    multiply_backward_weight,
    pack_codes,
    rotate,
    rotate_backward,
    unpack_codes,
)
from .precompile import compile_inference_kernels
from .viterbi import search_trellis

__all__ = [
    "INSTRUCTION_SET",
    "BoundExperts",
    "bind_embedding",
    "bind_linear",
    "bind_norm",
    "call_before_compiling",
    "compile_inference_kernels",
    "decode_trellis_rows",
    "decode_trits",
    "dequantize_unscaled",
    "experts",
    "experts_with_updates",
    "linear",
    "multiply",
    "multiply_backward_input",
    "multiply_backward_int8",
    "multiply_backward_weight",
    "pack_codes",
    "rotate",
    "rotate_backward",
    "search_trellis",
    "unpack_codes",
]
