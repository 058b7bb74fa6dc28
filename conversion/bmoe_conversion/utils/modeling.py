"""Accessors for the structure of a decoder-only mixture-of-experts model."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

#: Prefix of the decoder layers' keys in a state dict.
LAYERS_PREFIX = "model.layers."
#: Set on a source's decoder layer that returns a tuple: the number of values after the hidden states.
UNUSED_OUTPUT_COUNT_ATTRIBUTE = "bmoe_unused_output_count"
#: Of the windows that a conversion runs through a model.
MAX_WINDOW_LENGTH = 512


class ExpertInputs(NamedTuple):
    """The positional arguments of an experts module, for T tokens that each select K experts."""

    hidden_states: Tensor  # (T, hidden_size)
    expert_indices: Tensor  # (T, K)
    routing_weights: Tensor  # (T, K)

    def select_tokens(self, token_indices: Tensor | slice) -> "ExpertInputs":
        return ExpertInputs(*(tensor[token_indices] for tensor in self))

    def group_by_expert(self, num_experts: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield, for each expert in order, the indices of its tokens and their routing weights. Both are 1-D."""
        top_k = self.expert_indices.shape[1]
        sorted_experts, slots = self.expert_indices.flatten().long().sort(stable=True)
        boundaries = torch.searchsorted(sorted_experts, torch.arange(num_experts + 1, device=slots.device))
        for start, stop in pairwise(boundaries.tolist()):
            expert_slots = slots[start:stop]
            yield expert_slots // top_k, self.routing_weights.flatten()[expert_slots]


def get_layers(model: nn.Module) -> nn.ModuleList:
    """Return the decoder layers of a causal language model."""
    return cast(nn.ModuleList, model.get_submodule("model.layers"))


def get_hidden_states(layer_output: Tensor | tuple[Any, ...]) -> Tensor:
    """Return the hidden states from the output of a decoder layer."""
    return layer_output[0] if isinstance(layer_output, tuple) else layer_output


def build_layer_output(layer: nn.Module, hidden_states: Tensor) -> Tensor | tuple[Tensor | None, ...]:
    """Return `hidden_states` in the form that `layer` returns them, with None for its unused outputs."""
    unused_output_count = getattr(layer, UNUSED_OUTPUT_COUNT_ATTRIBUTE, None)
    if unused_output_count is None:
        return hidden_states
    return (hidden_states, *[None] * unused_output_count)


def get_layer_prefix(layer_index: int) -> str:
    return f"{LAYERS_PREFIX}{layer_index}."


def get_layer_state_dict(model: nn.Module, layer_index: int | None) -> dict[str, Tensor]:
    """Return one layer's tensors under their full keys, or all tensors outside the layers if `layer_index` is None."""
    if layer_index is None:
        return {key: tensor for key, tensor in model.state_dict().items() if not key.startswith(LAYERS_PREFIX)}
    return get_layers(model)[layer_index].state_dict(prefix=get_layer_prefix(layer_index))


def limit_sequence_length(config: PreTrainedConfig, length: int) -> int:
    """Return `length`, reduced to the model's `max_position_embeddings` if it has one."""
    return min(length, getattr(config, "max_position_embeddings", length))


def generate_tokens(model: PreTrainedModel, input_ids: Tensor, **kwargs: Any) -> Tensor:
    """Call `generate`, which a causal language model has but the type `PreTrainedModel` does not declare."""
    return cast(Callable[..., Tensor], model.generate)(input_ids, **kwargs)


def get_top_k(config: PreTrainedConfig) -> int:
    """Return the number of experts that each token selects, which is 1 for a dense model."""
    return getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 1


def iterate_window_logits(model: nn.Module, windows: Iterable[Tensor]) -> Iterator[Tensor]:
    """Run each window of token IDs (length,) through `model`, and yield its logits (length, vocab_size)."""
    device = next(model.parameters()).device
    return (model(input_ids=window[None].to(device), use_cache=False).logits[0] for window in windows)
