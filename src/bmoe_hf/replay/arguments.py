"""The keyword arguments of a decoder layer that replay handles. With any other, the layer's own forward runs."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

#: The last dimension and the dtype of the hidden states, and of each tensor in `position_embeddings`.
type InputFormats = list[tuple[int, torch.dtype]]

#: Replay reads these at each call, or the layer only passes them to the attention function, which ignores them.
HANDLED_ARGUMENTS = frozenset(
    {"position_embeddings", "attention_mask", "cache", "past_key_values", "position_ids", "use_cache"}
)
#: Flags, each with the value that has the same effect as None or as omitting it.
_NEUTRAL_FLAGS = {
    "is_causal": True,
    "output_attentions": False,
    "output_hidden_states": False,
    "output_router_logits": False,
}
#: Handled only if they are None.
_OPTIONAL_ARGUMENTS = frozenset(
    {"cache_position", "num_items_in_batch", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
)


def is_neutral_argument(name: str, value: object) -> bool:
    """Return whether passing `name=value` is known to have the same effect as omitting it."""
    if name in _NEUTRAL_FLAGS:
        return value is None or value is _NEUTRAL_FLAGS[name]
    return value is None and name in _OPTIONAL_ARGUMENTS


def are_arguments_handled(arguments: Mapping[str, object]) -> bool:
    return HANDLED_ARGUMENTS.issuperset(arguments) or all(
        name in HANDLED_ARGUMENTS or is_neutral_argument(name, value) for name, value in arguments.items()
    )


def list_position_embeddings(embeddings: object) -> tuple[Any, ...]:
    """Return the tables in a layer's `position_embeddings`: cos and sin, one complex tensor, or none."""
    if embeddings is None:
        return ()
    return embeddings if type(embeddings) is tuple else (embeddings,)


def get_input_formats(inputs: Iterable[Tensor]) -> InputFormats:
    return [(tensor.shape[-1], tensor.dtype) for tensor in inputs]


def prepare_position_embeddings(embeddings: object, batch_size: int, length: int) -> list[Tensor] | None:
    """Return contiguous tables of shape (batch_size, length, rotary_size), or None if replay cannot read them."""
    tables = []
    for table in list_position_embeddings(embeddings):
        if type(table) is not Tensor or not table.is_cpu or table.is_conj():
            return None
        shape = table.shape
        if len(shape) != 3 or shape[0] not in (1, batch_size) or shape[1] != length:
            return None
        tables.append((table if shape[0] == batch_size else table.expand(batch_size, -1, -1)).contiguous())
    return tables
