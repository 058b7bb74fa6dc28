"""Generating calibration text with the source model."""

import math
from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import (
    DynamicCache,
    DynamicLayer,
    GenerationConfig,
    LogitsProcessor,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from bmoe_conversion import _compat
from bmoe_conversion.checkpoint.resume_store import ResumeStore
from bmoe_conversion.checkpoint.source import Source
from bmoe_conversion.quantization.rtn import load_int8_embedding_and_head, quantize_layer_int8
from bmoe_conversion.utils.modeling import generate_tokens
from bmoe_conversion.utils.progress import Progress
from bmoe_hf.replay.kv_cache import CACHE_ARGUMENT, PreallocatedCacheLayer
from bmoe_hf.replay.layer import enable_replay
from bmoe_hf.replay.scope import replay_scope

from . import prompts

#: The number of windows that are generated at once.
SAMPLING_BATCH_SIZE = 56
#: A window joins several sequences of at most this length. Experts specialize by topic, so the number of topics
#: limits the accuracy of their sensitivities more than the number of tokens does.
_MAX_SEQUENCE_LENGTH = 128
_MAX_PROMPT_FRACTION = 0.75
_TOP_K = 200


def load_int8_model(source: Source, progress: Progress) -> PreTrainedModel:
    """Load the entire source for generation, quantizing each layer to int8 as it is read."""
    model = load_int8_embedding_and_head(source)
    for layer_index in progress.track_items(range(source.num_layers), "Loading the source"):
        source.load_layer(model, layer_index)
        quantize_layer_int8(source, model, layer_index)
    enable_replay(model)
    return model


def _encode_question(tokenizer: PreTrainedTokenizerBase, question: str) -> list[int]:
    if not tokenizer.chat_template:
        return tokenizer.encode(f"Question: {question}\nAnswer:")

    def encode_chat(*messages: dict[str, str]) -> list[int]:
        token_ids = tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, return_dict=False)
        return cast(list[int], token_ids)

    # A template's default system message can be long, or contain the date, on which the result must not depend.
    system_message = {"role": "system", "content": "You are a helpful assistant."}
    user_message = {"role": "user", "content": question}
    try:
        return encode_chat(system_message, user_message)
    except TemplateError:  # the template rejects system messages
        return encode_chat(user_message)


def _encode_prompts(tokenizer: PreTrainedTokenizerBase, prompt_count: int) -> list[list[int]]:
    """Return `prompt_count` prompts, interleaved so that every prefix of the list has its share of each category."""
    positioned_prompts = []
    for category in (prompts.PROSE, prompts.CHAT, prompts.CODE, prompts.MATHEMATICS, prompts.LANGUAGES):
        for index, text in enumerate(category):
            token_ids = _encode_question(tokenizer, text) if category is prompts.CHAT else tokenizer.encode(text)
            positioned_prompts.append((index / len(category), token_ids or [0]))
    positioned_prompts.sort(key=lambda entry: entry[0])
    return [positioned_prompts[index % len(positioned_prompts)][1] for index in range(prompt_count)]


class _PromptedSampler(LogitsProcessor):
    """Forces each sequence's prompt and then samples from the top k, so that prompts of any length need no padding.

    Args:
        prompt_ids: The prompt of each sequence.
        uniform_samples: Shape (batch_size, length). The random number that selects each token.
        on_tokens: Called with the number of tokens after each step.
    """

    def __init__(
        self, prompt_ids: list[list[int]], uniform_samples: Tensor, on_tokens: Callable[[int], object]
    ) -> None:
        self.prompt_ids = prompt_ids
        self.uniform_samples = uniform_samples
        self.on_tokens = on_tokens

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        position = input_ids.shape[1]
        top_scores, top_ids = scores.topk(min(_TOP_K, scores.shape[1]))
        cumulative_probabilities = top_scores.softmax(dim=1).cumsum(dim=1)[:, :-1]
        ranks = (cumulative_probabilities < self.uniform_samples[:, position, None]).sum(dim=1, keepdim=True)
        next_ids = top_ids.gather(1, ranks)
        for row, prompt in enumerate(self.prompt_ids):
            if position < len(prompt):
                next_ids[row] = prompt[position]
        self.on_tokens(len(next_ids))
        return torch.zeros_like(scores).scatter_(1, next_ids, 1.0)


def _create_kv_cache(model: PreTrainedModel) -> DynamicCache | None:
    """Return a cache that grows in place, or None if the architecture has its own cache class."""
    if not _compat.supports_dynamic_cache(model):
        return None
    cache = DynamicCache(config=model.config)
    cache.layers = [PreallocatedCacheLayer(layer) if type(layer) is DynamicLayer else layer for layer in cache.layers]
    return cache


def _generate_batch(model: PreTrainedModel, sampler: _PromptedSampler) -> Tensor:
    first_ids = torch.tensor([prompt[:1] for prompt in sampler.prompt_ids], device=model.device)
    model_kwargs = {"attention_mask": torch.ones_like(first_ids), CACHE_ARGUMENT: _create_kv_cache(model)}
    with replay_scope():
        return generate_tokens(model, first_ids, logits_processor=[sampler], **model_kwargs).cpu()


def sample_windows(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    *,
    window_count: int,
    length: int,
    seed: int,
    store: ResumeStore,
    progress: Progress,
) -> Tensor:
    """Generate windows of text, each from several built-in prompts. The end-of-sequence token does not stop it.

    Args:
        model: From `load_int8_model`. Its generation config is replaced.
        tokenizer: The source's tokenizer.
        window_count: Each window has its own random numbers, so a larger count does not change the earlier windows.
        length: Tokens per window.
        seed: Seeds the sampling.
        store: Saves each finished batch.
        progress: Counts generated tokens.

    Returns:
        Token IDs with shape (window_count, length), on the CPU.
    """
    sequences_per_window = math.ceil(length / _MAX_SEQUENCE_LENGTH)
    sequence_length = math.ceil(length / sequences_per_window)
    sequence_count = window_count * sequences_per_window
    max_prompt_length = math.ceil(_MAX_PROMPT_FRACTION * sequence_length)
    prompt_ids = [prompt[:max_prompt_length] for prompt in _encode_prompts(tokenizer, sequence_count)]
    generator = torch.Generator().manual_seed(seed)
    uniform_samples = torch.rand(sequence_count, sequence_length, generator=generator).to(model.device)
    model.generation_config = GenerationConfig(max_length=sequence_length)

    batch_size = SAMPLING_BATCH_SIZE * sequences_per_window
    batches = []
    with progress.create_bar(sequence_count * (sequence_length - 1), "Sampling text", "token") as bar:
        for start in range(0, sequence_count, batch_size):
            rows = slice(start, start + batch_size)
            sampler = _PromptedSampler(prompt_ids[rows], uniform_samples[rows], bar.update)
            batches.append(store.load_or_compute(f"sampled-batch-{start}", partial(_generate_batch, model, sampler)))
    return torch.cat(batches).view(window_count, -1)[:, :length].contiguous()
