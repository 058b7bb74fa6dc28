"""Filling the disk cache with the kernels that generating text needs, without a model."""

import numba
import numpy as np

from .addresses import make_address_table
from .attention.cache_view import EMPTY_CACHE_VIEW, scan_mask
from .embedding import embedding_kernel
from .instructions import INSTRUCTION_DTYPE, MAX_EXTERNAL_COUNT
from .norm import rms_norm_kernel
from .program import run_program


def compile_inference_kernels() -> None:
    """Compile the kernels of a replayed model, or load those that are cached. None of them is run."""
    address_table = make_address_table([None])
    addresses = (0,) * (1 + MAX_EXTERNAL_COUNT)
    example_arguments = {
        embedding_kernel: (0, address_table, 0, 0, 0, 0, 0),
        rms_norm_kernel: (0, 0, 0, 0.0, 0, 0, 0),
        run_program: (0, np.empty(0, INSTRUCTION_DTYPE), 0, 0, addresses, *EMPTY_CACHE_VIEW),
        scan_mask: (np.empty((0, 0), np.bool_), EMPTY_CACHE_VIEW.key_ranges),
    }
    for kernel, arguments in example_arguments.items():
        kernel.compile(tuple(map(numba.typeof, arguments)))
