"""The internals of the paged cache of continuous batching, and the arguments that it passes to a decoder layer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.generation.continuous_batching import PagedAttentionCache, continuous_api

#: Their values describe the batch to the cache and the attention function, or are read only outside the layers.
PAGED_ARGUMENTS = frozenset(
    {
        "block_table",
        "cu_seq_lens_k",
        "cu_seq_lens_q",
        "is_causal",
        "logits_indices",
        "logits_processor_args",
        "max_length_k",
        "max_length_q",
        "read_index",
        "write_index",
    }
)
_FULL_ATTENTION_ALLOCATOR = "FullAttentionCacheAllocator"


class Bfloat16PagedCache(PagedAttentionCache):
    """A paged cache that stores a float32 model's states in bfloat16, which has the same range."""

    def __init__(self, *args: Any, dtype: torch.dtype, **kwargs: Any) -> None:
        kwargs["dtype"] = torch.bfloat16 if dtype is torch.float32 else dtype
        super().__init__(*args, **kwargs)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        keys, values = super().update(key_states.to(self.dtype), value_states.to(self.dtype), *args, **kwargs)
        return keys.to(key_states.dtype), values.to(value_states.dtype)


PAGED_CACHE_TYPES = (PagedAttentionCache, Bfloat16PagedCache)


def enable_bfloat16_paged_cache() -> None:
    """Make continuous batching use `Bfloat16PagedCache` in this process. Its config has no field for the dtype."""
    vars(continuous_api)["PagedAttentionCache"] = Bfloat16PagedCache


class PagedLayer(NamedTuple):
    """One layer of a paged cache, for one batch. The fields are the arguments of `view_paged_cache`."""

    keys: Tensor
    values: Tensor
    slots: Tensor
    token_offsets: list[int]
    slot_offsets: list[int]


def remove_paged_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in PAGED_ARGUMENTS}


def find_paged_layer(arguments: Mapping[str, Any], layer_index: int) -> PagedLayer | None:
    """Return the layer of the paged cache in a decoder layer's `arguments`.

    Returns:
        None unless the layer has full attention over keys and values, and the batch has no padding.
    """
    allocator: Any = getattr(arguments["cache"], "layer_to_allocator", {}).get(layer_index)
    if type(allocator).__name__ != _FULL_ATTENTION_ALLOCATOR or arguments.get("block_table") is not None:
        return None
    slots = arguments["read_index"][allocator.index]
    if not len(slots):  # No sequence has cached tokens.
        slots = arguments["write_index"][allocator.index]
    slot_offsets = arguments["cu_seq_lens_k"][allocator.layer_type].tolist()
    if len(slots) != slot_offsets[-1] or slots.dtype is not torch.int64 or not slots.is_contiguous():
        return None
    key_pages, value_pages = allocator.get_cache_for_block_table(layer_index)
    token_offsets = arguments["cu_seq_lens_q"].tolist()
    return PagedLayer(key_pages.flatten(0, 1), value_pages.flatten(0, 1), slots, token_offsets, slot_offsets)
