"""A shorter decoding loop for one sequence on a CPU, in place of the private method `_sample`.

The general loop extends masks and position IDs, and tracks finished sequences. That work is serial, so its share of
a decoding step grows with the number of cores.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import BaseStreamer, GenerateDecoderOnlyOutput

from bmoe_hf._compat.generation import CACHE_ARGUMENT

#: The methods that the general loop calls at each step, and this one does not.
STEP_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_MODEL_ARGUMENTS = frozenset({"attention_mask", "position_ids", CACHE_ARGUMENT, "use_cache", "logits_to_keep"})


def _is_single_sequence(input_ids: Tensor, config: GenerationConfig, model_kwargs: dict[str, Any]) -> bool:
    """Return whether the call decodes one unpadded sequence with a dynamic cache, and collects only its tokens."""
    if len(input_ids) != 1 or not input_ids.is_cpu or not _MODEL_ARGUMENTS.issuperset(model_kwargs):
        return False
    if config.output_scores or config.output_logits or config.output_attentions or config.output_hidden_states:
        return False
    mask = model_kwargs.get("attention_mask")
    return (
        type(model_kwargs.get(CACHE_ARGUMENT)) is DynamicCache
        and model_kwargs.get("use_cache") is True
        and model_kwargs.get("position_ids") is not None
        and not config.is_assistant
        and (mask is None or (mask.ndim == 2 and bool((mask == 1).all())))
    )


def _select_token(scores: Tensor, do_sample: bool) -> Tensor:
    """Return the token (1, 1) that Transformers would select from `scores` (1, vocab_size), with the same seed."""
    if do_sample:
        return torch.multinomial(scores.softmax(dim=-1), num_samples=1)
    return torch.from_numpy(scores.numpy().argmax(axis=-1, keepdims=True))  # Only NumPy's is vectorized.


class SingleSequenceMixin:
    """Makes `generate` use this module's loop. It must precede `GenerationMixin` among a model's bases."""

    def can_skip_input_preparation(self) -> bool:
        """Return whether nothing observes or overrides the methods that the general loop calls at each step."""
        raise NotImplementedError

    def _sample(
        self: Any,
        input_ids: Any,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        streamer: BaseStreamer | None = None,
        **model_kwargs: Any,
    ) -> Any:
        is_handled = not synced_gpus and _is_single_sequence(input_ids, generation_config, model_kwargs)
        if not (is_handled and self.can_skip_input_preparation()):
            sample = super()._sample  # type: ignore[misc]
            return sample(
                input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus, streamer, **model_kwargs
            )
        position_ids = model_kwargs["position_ids"][..., -1:]
        output = self._prefill(input_ids, generation_config, model_kwargs, is_first_iteration=True)
        cache = output[CACHE_ARGUMENT]
        step_arguments = {CACHE_ARGUMENT: cache, "use_cache": True, "return_dict": True}
        while True:
            scores = logits_processor(input_ids, output.logits[:, -1].float())
            del output  # The logits of a prompt can be large.
            token = _select_token(scores, bool(generation_config.do_sample))
            input_ids = torch.cat([input_ids, token], dim=-1)
            is_finished = stopping_criteria(input_ids, None)
            if streamer is not None:
                streamer.put(token[0])
            if is_finished:
                break
            position_ids = position_ids + 1
            output = self(input_ids=token, position_ids=position_ids, **step_arguments)
        if streamer is not None:
            streamer.end()
        if generation_config.return_dict_in_generate:
            return GenerateDecoderOnlyOutput(sequences=input_ids, **{CACHE_ARGUMENT: cache})
        return input_ids
