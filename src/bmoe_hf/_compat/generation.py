"""Access to the cache that `generate` creates, through the private method `_prepare_cache_for_generation`."""

import inspect
from typing import Any

from transformers import Cache, GenerationConfig, GenerationMixin

#: The name of the cache argument of `generate`, which differs between the supported versions of Transformers.
CACHE_ARGUMENT = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)


class CacheCreationMixin:
    """Calls `configure_new_cache` in `generate`. It must precede `GenerationMixin` among a model's bases."""

    def configure_new_cache(
        self, cache: Cache, generation_config: GenerationConfig, model_kwargs: dict[str, Any]
    ) -> None:
        """Modify an empty cache that `generate` has created. `generation_config` is a copy for this call."""
        raise NotImplementedError

    def _prepare_cache_for_generation(
        self, generation_config: GenerationConfig, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        is_user_cache = model_kwargs.get(CACHE_ARGUMENT) is not None
        prepare_cache = super()._prepare_cache_for_generation  # type: ignore[misc]
        result = prepare_cache(generation_config, model_kwargs, *args, **kwargs)
        cache = model_kwargs.get(CACHE_ARGUMENT)
        if cache is not None and not is_user_cache:
            self.configure_new_cache(cache, generation_config, model_kwargs)
        return result
