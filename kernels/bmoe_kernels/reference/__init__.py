"""The specification of every kernel, in differentiable PyTorch. It runs on any device."""

from .attention import attention, dequantize_kv_states, quantize_kv_states
from .butterfly import make_hadamard_angles, rotate
from .experts import experts
from .matmul import linear, multiply
from .packing import decode_trits, pack_codes, unpack_codes
from .trellis import decode_trellis_rows, search_trellis

__all__ = [
    "attention",
    "decode_trellis_rows",
    "decode_trits",
    "dequantize_kv_states",
    "experts",
    "linear",
    "make_hadamard_angles",
    "multiply",
    "pack_codes",
    "quantize_kv_states",
    "rotate",
    "search_trellis",
    "unpack_codes",
]
