"""The backend's interface: each function with its first-use check and its fallback."""

from torch import Tensor

from .. import reference
from . import backend, fallbacks, gradients, packing, probes, trellis, viterbi
from .verification import verify_on_first_use

rotate = verify_on_first_use(backend.rotate, reference.rotate, probes.probe_rotate)
rotate_backward = verify_on_first_use(backend.rotate_backward, fallbacks.rotate_backward, probes.probe_rotate_backward)
multiply = verify_on_first_use(backend.multiply, reference.multiply, probes.probe_multiply)
multiply_backward_input = verify_on_first_use(
    gradients.multiply_backward_input, fallbacks.multiply_backward_input, probes.probe_multiply_backward_input
)
multiply_backward_weight = verify_on_first_use(
    backend.multiply_backward_weight, fallbacks.multiply_backward_weight, probes.probe_multiply_backward_weight
)
linear = verify_on_first_use(backend.linear, reference.linear, probes.probe_linear)
experts = verify_on_first_use(backend.experts, reference.experts, probes.probe_experts)
dequantize_unscaled = verify_on_first_use(
    backend.dequantize_unscaled, fallbacks.dequantize_unscaled, probes.probe_dequantize_unscaled
)
decode_trellis_rows = verify_on_first_use(
    trellis.decode_trellis_rows, reference.decode_trellis_rows, probes.probe_decode_trellis_rows
)
pack_codes = verify_on_first_use(packing.pack_codes, reference.pack_codes, probes.probe_pack_codes, tolerance=0)
_search_paths = verify_on_first_use(viterbi.search_paths, fallbacks.search_paths, probes.probe_search_paths)


def search_trellis(
    targets: Tensor, weights: Tensor, rates: Tensor, states: Tensor, commit_count: int
) -> tuple[Tensor, Tensor]:
    symbols, values, next_states = _search_paths(targets, weights, rates, states, commit_count)
    states.copy_(next_states)
    return symbols, values
