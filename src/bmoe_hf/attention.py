"""The CPU attention kernel as `attn_implementation="bmoe"`, for any Transformers model."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from bmoe_kernels import get_backend, reference
from bmoe_kernels.guards import is_plain_inference

KERNEL_ATTENTION = "bmoe"
#: The argument of an attention function that holds the attention sinks.
SINKS_ARGUMENT = "s_aux"
#: Arguments that change the result of `sdpa`, or make it raise an error.
_UNSUPPORTED_ARGUMENTS = ("position_bias", "softcap")
#: The dtypes of activations that the CPU kernels read.
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _can_use_kernel(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> bool:
    if torch.compiler.is_compiling() or not all(map(is_plain_inference, (query, key, value))):
        return False
    batch_size, head_count, _, key_dim = query.shape
    return (
        hasattr(get_backend(query.device), "bind_linear")
        and query.dtype in KERNEL_DTYPES
        and query.dtype is key.dtype is value.dtype
        and 0 not in (*query.shape, *value.shape)
        and key.shape == (batch_size, *value.shape[1:3], key_dim)
        and len(value) == batch_size
        and head_count % key.shape[1] == 0
        and (sinks is None or (sinks.is_cpu and sinks.shape == (head_count,)))
    )


def _try_kernel(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scaling: float, sinks: Tensor | None
) -> Tensor | None:
    """Return the result of attention, which is causal without `mask`, or None unless `mask` selects ranges of keys."""
    # These imports load the CPU kernels, which a model on another device does not need.
    from bmoe_kernels.cpu.attention.cache_view import find_batch_key_ranges
    from bmoe_kernels.cpu.standalone_attention import compute_attention

    key_ranges = None
    if mask is not None:
        key_ranges = find_batch_key_ranges(mask, (len(query), 1, query.shape[2], key.shape[2]))
        if key_ranges is None:
            return None
    return compute_attention(query, key, value, key_ranges, scaling, sinks)


def kernel_attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """As Transformers' `sdpa` function, which runs when the kernel cannot, and with attention sinks.

    Raises:
        ValueError: If attention is block-sparse, or has sinks together with an option that the reference lacks.
    """
    if kwargs.get("block_indices") is not None:  # The model omits them from the mask unless it selects "sdpa".
        raise ValueError(f"attn_implementation={KERNEL_ATTENTION!r} has no block-sparse attention; use 'sdpa'")
    sinks = kwargs.pop(SINKS_ARGUMENT, None)
    is_supported = not dropout and all(kwargs.get(name) is None for name in _UNSUPPORTED_ARGUMENTS)
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if scaling is None:
        scaling = query.shape[-1] ** -0.5
    query_length = query.shape[2]
    key_length = key.shape[2]
    # Without a mask, `sdpa` aligns the queries with the first keys, and the kernel with the last.
    is_aligned = attention_mask is not None or query_length == 1 or (is_causal and query_length == key_length)
    if is_supported and is_aligned and _can_use_kernel(query, key, value, sinks):
        output = _try_kernel(query, key, value, attention_mask, scaling, sinks)
        if output is not None:
            return output, None
    if sinks is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, dropout, scaling, is_causal, **kwargs)
    if attention_mask is None:
        attention_mask = query.new_ones(1, 1, query_length, key_length, dtype=torch.bool)
        if is_causal and query_length > 1:
            attention_mask = attention_mask.tril()
    if not is_supported or attention_mask.dtype is not torch.bool:
        raise ValueError(
            f"attn_implementation={KERNEL_ATTENTION!r} supports attention sinks only with a boolean mask, and without "
            f"dropout, position_bias or softcap; got a {attention_mask.dtype} mask and dropout={dropout}. Use 'eager'."
        )
    output = reference.attention(query.float(), key.float(), value.float(), attention_mask, scaling, sinks.float())
    return output.to(query.dtype), None


def register_kernel_attention() -> None:
    AttentionInterface.register(KERNEL_ATTENTION, kernel_attention_forward)
    AttentionMaskInterface.register(KERNEL_ATTENTION, sdpa_mask)
