"""Estimates of the memory that running a model takes in addition to its weights."""

from transformers import PreTrainedConfig

from bmoe_hf.replay.generation import has_latent_attention, supports_chunked_prefill
from bmoe_kernels.layout import CHUNK_TOKENS

#: Python, PyTorch, Transformers, Numba, a tokenizer and the compiled kernels.
RUNTIME_BYTES = 700_000_000
#: The embeddings, a layer's input and output, and the position embeddings, in units of the hidden size.
_UNCHUNKED_STATE_COUNT = 4
#: For each pair of a chunk's token and a cached token: two float32 masks, and the boolean ones derived from them.
_SLIDING_MASK_BYTES = 12
#: The same without a sliding window: a boolean mask, and a temporary.
_CAUSAL_MASK_BYTES = 2
_FULL_ATTENTION = "full_attention"
_SLIDING_ATTENTION = "sliding_attention"


def estimate_activation_count(config: PreTrainedConfig) -> int:
    """Estimate how many values one layer computes for one token."""
    intermediate_size = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
    top_k = getattr(config, "num_experts_per_tok", 1)
    return int(16 * config.hidden_size + top_k * (4 * intermediate_size + 2 * config.hidden_size))


def estimate_kv_cache_bytes(config: PreTrainedConfig, element_bytes: int = 4) -> int:
    """Estimate the KV cache of one token, assuming full attention in every layer."""
    config_dict = config.to_dict()  # attribute access raises for a value that differs between layers
    head_count = config_dict.get("num_attention_heads") or config.num_attention_heads
    kv_head_count = config_dict.get("num_key_value_heads") or head_count
    head_dim = (config_dict.get("head_dim") or config.hidden_size // head_count) + config_dict.get(
        "qk_nope_head_dim", 0
    )
    return 2 * element_bytes * config.num_hidden_layers * kv_head_count * head_dim


def _list_layer_types(config: PreTrainedConfig) -> list[str]:
    has_window = getattr(config, "sliding_window", None) is not None
    default_type = _SLIDING_ATTENTION if has_window else _FULL_ATTENTION
    return getattr(config, "layer_types", None) or [default_type] * config.num_hidden_layers


def has_only_attention_layers(config: PreTrainedConfig) -> bool:
    """Return whether every layer has softmax attention, over all tokens or a sliding window."""
    return {_FULL_ATTENTION, _SLIDING_ATTENTION}.issuperset(_list_layer_types(config))


def estimate_context_bytes(config: PreTrainedConfig, context_length: int) -> int:
    """Estimate the KV cache that `generate` creates for one sequence, plus the activations of its prefill."""
    layer_types = _list_layer_types(config)
    sliding_layer_count = layer_types.count(_SLIDING_ATTENTION)
    cached_tokens = (len(layer_types) - sliding_layer_count) * context_length
    if sliding_layer_count:
        cached_tokens += sliding_layer_count * min(context_length, config.sliding_window + CHUNK_TOKENS)
    pair_bytes = _SLIDING_MASK_BYTES if sliding_layer_count else _CAUSAL_MASK_BYTES
    mask_bytes = pair_bytes * min(context_length, CHUNK_TOKENS) * context_length
    token_bytes = estimate_kv_cache_bytes(config, element_bytes=4 if has_latent_attention(config) else 2)
    # Other kinds of layers are not replayed as a whole, and so do not split a prompt into chunks.
    chunk_length = min(context_length, CHUNK_TOKENS) if has_only_attention_layers(config) else context_length
    activation_count = chunk_length * estimate_activation_count(config)
    forward_length = chunk_length if supports_chunked_prefill(config) else context_length
    activation_count += forward_length * _UNCHUNKED_STATE_COUNT * config.hidden_size
    return cached_tokens * token_bytes // len(layer_types) + mask_bytes + 4 * activation_count
