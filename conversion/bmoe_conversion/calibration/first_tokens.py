"""Single-token windows, which calibrate the early layers for the first position of a text.

A model without a BOS token turns any first token into an attention sink. Its early layers do that with neurons that
depend on the token ID and are inactive at other positions, and each calibration window has only one first token. If
those neurons are pruned or coarsely quantized, the sink does not form, and the whole text is predicted badly.
"""

import math

import torch
from torch import Tensor

from bmoe_conversion.checkpoint.source import Source

#: The number of calibration tokens for each single-token window.
_CALIBRATION_TOKENS_PER_WINDOW = 8
_MAX_WINDOW_COUNT = 2048
_EARLY_LAYER_FRACTION = 1 / 8
#: These layers pad a sequence to a chunk of up to 256 tokens, so single-token windows would exhaust the memory.
_RECURRENT_LAYER_TYPES = frozenset({"linear_attention", "mamba", "hybrid", "hybrid_sliding"})


def count_early_layers(source: Source) -> int:
    """Return the number of initial layers whose activations depend mostly on the token ID."""
    return math.ceil(_EARLY_LAYER_FRACTION * source.num_layers)


def select_first_tokens(source: Source, calibration_windows: Tensor) -> Tensor:
    """Return windows (window_count, 1): the most frequent calibration tokens, and others from the whole vocabulary.

    The result is empty if all `calibration_windows` start with the BOS token, or the model has recurrent layers.
    """
    starts_with_bos = all(token_id == source.tokenizer.bos_token_id for token_id in calibration_windows[:, 0].tolist())
    if starts_with_bos or _RECURRENT_LAYER_TYPES.intersection(getattr(source.config, "layer_types", None) or ()):
        return calibration_windows.new_empty(0, 1)

    window_count = min(math.ceil(calibration_windows.numel() / _CALIBRATION_TOKENS_PER_WINDOW), _MAX_WINDOW_COUNT)
    vocab_size = min(len(source.tokenizer), source.config.vocab_size)
    token_counts = calibration_windows.flatten().bincount(minlength=vocab_size)
    by_frequency = token_counts.argsort(descending=True, stable=True)
    frequent_ids, other_ids = by_frequency.tensor_split([window_count // 2])
    stride = max(len(other_ids) // (window_count - len(frequent_ids)), 1)
    return torch.cat([frequent_ids, other_ids[::stride]])[:window_count, None]
