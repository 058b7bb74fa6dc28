"""Running a layer alone although it reuses the keys that an earlier layer's indexer has selected."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from .modeling import MAX_WINDOW_LENGTH, limit_sequence_length

_SELECTION_ARGUMENT = "prev_topk_indices"


def replace_key_selection(config: PreTrainedConfig, hidden_states: Tensor, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a layer's `kwargs`, with every causal key selected if the indexer would select them all in any window.

    Args:
        config: The model's, whose `index_topk` is the number of keys that an indexer selects.
        hidden_states: The layer's input, of shape (batch_size, length, hidden_size).
        kwargs: Its keyword arguments.
    """
    if _SELECTION_ARGUMENT not in kwargs:
        return kwargs
    batch_size, length, *_ = hidden_states.shape
    if getattr(config, "index_topk", 0) < max(length, limit_sequence_length(config, MAX_WINDOW_LENGTH)):
        return kwargs
    positions = torch.arange(length, dtype=torch.int32, device=hidden_states.device)
    # A query repeats its own position in place of each later one.
    key_indices = torch.minimum(positions[:, None], positions)
    return kwargs | {_SELECTION_ARGUMENT: key_indices.expand(batch_size, -1, -1)}
