"""The attention kernel on tensors, outside a replayed layer. It runs as a program, which needs no more compilation."""

import functools

import torch
from torch import Tensor

from .attention.cache_view import view_strided_states
from .instructions import Opcode
from .jit import Array
from .replay import Program
from .steps import Step, get_storage_key


@functools.lru_cache(maxsize=16)
def _build_program(
    key_head_count: int, group_size: int, key_dim: int, value_dim: int, scale: float, has_sinks: bool
) -> Program:
    """Return a program whose addresses are those of the output, the queries and the sinks."""
    head_count = key_head_count * group_size
    out, queries, sinks = (
        torch.empty(head_count, width, dtype=torch.float32, device="cpu") for width in (value_dim, key_dim, 1)
    )
    # The kernel appends no keys and values, and has no sinks, if their address is 0.
    absent = torch.empty(0, 0, device="cpu")
    operands = [out, queries, absent, absent, sinks if has_sinks else absent]
    step = Step(Opcode.ATTENTION, operands, key_head_count, key_dim, group_size, scale)
    program = Program([step], {get_storage_key(absent)}, list(map(get_storage_key, [out, queries, sinks])))
    program.share_between_tokens(external_index=2)
    return program


def compute_attention(
    queries: Tensor, keys: Tensor, values: Tensor, key_ranges: Array | None, scale: float, sinks: Tensor | None
) -> Tensor:
    """Compute `reference.attention` in float32. The caller must have checked the shapes.

    Args:
        queries: Shape (B, H * G, L, key_dim).
        keys: Shape (B, H, S, key_dim), of a dtype in FLOAT_DTYPE_CODES.
        values: Shape (B, H, S, value_dim), of the same dtype.
        key_ranges: From `find_key_ranges`. If None, the queries are the last L of S causal tokens.
        scale: The factor of the scores.
        sinks: Shape (H * G,).
    """
    batch_size, head_count, length, key_dim = queries.shape
    key_head_count = keys.shape[1]
    value_dim = values.shape[3]
    group_size = head_count // key_head_count
    program = _build_program(key_head_count, group_size, key_dim, value_dim, scale, sinks is not None)
    token_queries = queries.transpose(1, 2).float().contiguous()
    out = token_queries.new_empty(batch_size, length, head_count, value_dim)
    sink_scores = out.new_empty(0) if sinks is None else sinks.float().contiguous()
    keys, values, view = view_strided_states(keys, values, length, key_ranges)
    program.run_with_cache(
        batch_size * length, [out.data_ptr(), token_queries.data_ptr(), sink_scores.data_ptr()], view
    )
    return out.to(queries.dtype)
