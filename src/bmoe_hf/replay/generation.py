"""The dtype of the KV cache that `generate` creates, and the chunks in which it reads a prompt."""

from typing import Any, cast

import torch
from transformers import Cache, DynamicCache, GenerationConfig, PreTrainedConfig, PreTrainedModel

from bmoe_hf._compat.generation import CacheCreationMixin
from bmoe_hf.replay.kv_cache import PreallocatedCacheLayer, replace_dynamic_layer
from bmoe_kernels.layout import CHUNK_TOKENS

#: The values of `cache_config["dtype"]`.
CACHE_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16, "int8": torch.int8}
#: Their frequencies depend on the length of the forward pass, so chunks would change the result.
_LENGTH_DEPENDENT_ROPE_TYPES = ("dynamic", "longrope")


def has_latent_attention(config: PreTrainedConfig) -> bool:
    """Return whether the cache holds compressed states, which keep the model's dtype."""
    return getattr(config, "kv_lora_rank", None) is not None


def _select_storage_dtype(model: PreTrainedModel, cache: Cache, cache_config: dict[str, Any]) -> torch.dtype | None:
    """Return the dtype in which to store keys and values, or None for the model's."""
    is_configurable = type(cache) is DynamicCache and not cache.offloading and not has_latent_attention(model.config)
    requested = cache_config.get("dtype")
    if requested is None:
        is_default_narrowed = is_configurable and model.device.type == "cpu" and model.dtype is torch.float32
        return torch.float16 if is_default_narrowed else None
    dtype = CACHE_DTYPES.get(str(requested).removeprefix("torch."))
    if dtype is None:
        raise ValueError(f"cache_config['dtype']={requested!r} must be one of {', '.join(CACHE_DTYPES)}")
    if dtype is model.dtype:
        return None
    if not is_configurable:
        raise ValueError(
            f"cache_config['dtype']={requested!r} requires the default cache_implementation, and a model without "
            f"latent attention. Omit it to store the cache in the model's dtype, {model.dtype}."
        )
    return dtype


def supports_chunked_prefill(config: PreTrainedConfig) -> bool:
    """Return whether the attention layers give the same outputs, and as fast, for a prompt in several chunks."""
    if has_latent_attention(config):  # Each chunk would expand the earlier ones again.
        return False
    rope_parameters = getattr(config, "rope_parameters", None) or {}
    rope_configs = [rope_parameters, *(value for value in rope_parameters.values() if isinstance(value, dict))]
    return not any(rope.get("rope_type") in _LENGTH_DEPENDENT_ROPE_TYPES for rope in rope_configs)


def _needs_whole_prompt(generation_config: GenerationConfig, kwargs: dict[str, Any]) -> bool:
    """Return whether the call has inputs or outputs that Transformers' chunked prefill does not handle."""
    return bool(
        kwargs.get("inputs_embeds") is not None
        or generation_config.output_attentions
        or generation_config.output_hidden_states
        or generation_config.is_assistant
    )


class CacheConfigurationMixin(CacheCreationMixin):
    """Makes `generate` store its cache in `cache_config["dtype"]`: by default float16, for float32 on a CPU."""

    def configure_new_cache(
        self, cache: Cache, generation_config: GenerationConfig, model_kwargs: dict[str, Any]
    ) -> None:
        model = cast(PreTrainedModel, self)
        storage_dtype = _select_storage_dtype(model, cache, generation_config.cache_config or {})
        if type(cache) is not DynamicCache or cache.offloading:
            return
        if storage_dtype is None and model.device.type != "cpu":
            return
        layers = [replace_dynamic_layer(cache, index) for index in range(len(cache.layers))]
        attention_layers = [layer for layer in layers if isinstance(layer, PreallocatedCacheLayer)]
        position_ids = model_kwargs.get("position_ids")
        prompt_length = 0 if position_ids is None else position_ids.shape[-1]
        for layer in attention_layers:
            layer.storage_dtype = storage_dtype
            if not layer.is_sliding:
                layer.min_length = prompt_length
        if (
            generation_config.prefill_chunk_size is None
            and prompt_length > CHUNK_TOKENS
            and len(attention_layers) == len(layers)
            and supports_chunked_prefill(model.config)
            and not _needs_whole_prompt(generation_config, model_kwargs)
        ):
            # A layer splits a prompt itself, but its input, its output and any mask would cover all of the tokens.
            generation_config.prefill_chunk_size = CHUNK_TOKENS
