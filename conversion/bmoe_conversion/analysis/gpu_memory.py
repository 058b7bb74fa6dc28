"""Estimates of the GPU memory that a model needs, by which `device="auto"` decides. They are not fitted to a GPU."""

from collections.abc import Iterable

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from bmoe_conversion.calibration.activations import BATCH_TOKENS
from bmoe_conversion.checkpoint.source import Source
from bmoe_conversion.utils.modeling import get_layers
from bmoe_hf.modules.butterfly import Angles
from bmoe_hf.modules.experts import find_orbit_experts

#: The first-use check of a kernel decodes one matrix to float32, with temporaries.
_CHECK_BYTES_PER_WEIGHT = 16
#: A logit in float32, and its log-probability and gradient.
_BYTES_PER_LOGIT = 12
#: Per token and hidden dimension, for the activations of one layer, or its KV cache. Not every config has its widths.
_LAYER_BYTES_PER_CHANNEL = 256
_CACHE_BYTES_PER_CHANNEL = 4


def _get_tensors(modules: Iterable[nn.Module]) -> set[Tensor]:
    return {tensor for module in modules for tensor in (*module.parameters(), *module.buffers())}


def _count_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def estimate_weight_bytes(model: nn.Module, *, cpu_experts: bool = False) -> int:
    """Estimate the tensors of `model`, which is on the CPU, plus the temporary copies that the kernels make."""
    experts = find_orbit_experts(model).values()
    tensors = _get_tensors([model])
    if cpu_experts:
        return _count_bytes(tensors - _get_tensors(experts))
    tensors -= {
        module.angle_bias for module in model.modules() if isinstance(module, Angles) and module.has_zero_bias()
    }
    # A batch expands the gate and up banks of one layer to a byte per weight.
    temporary_bytes = [
        bank.row_count * bank.column_count * max(2 * len(bank.levels), _CHECK_BYTES_PER_WEIGHT)
        for module in experts
        for bank in module.get_banks()
    ]
    return _count_bytes(tensors) + max(temporary_bytes, default=0)


def estimate_generation_bytes(config: PreTrainedConfig, token_count: int) -> int:
    """Estimate the activations of a prefill and the KV cache."""
    config = config.get_text_config()
    bytes_per_channel = _LAYER_BYTES_PER_CHANNEL + _CACHE_BYTES_PER_CHANNEL * config.num_hidden_layers
    return token_count * config.hidden_size * bytes_per_channel


def _estimate_forward_bytes(config: PreTrainedConfig, token_count: int, live_layer_count: int = 1) -> int:
    layer_bytes = _LAYER_BYTES_PER_CHANNEL * config.hidden_size
    return token_count * (live_layer_count * layer_bytes + _BYTES_PER_LOGIT * config.vocab_size)


def estimate_scoring_bytes(model: PreTrainedModel, token_count: int) -> int:
    """Estimate a converted model, and the activations and logits of one window."""
    return estimate_weight_bytes(model) + _estimate_forward_bytes(model.config, token_count)


def estimate_source_scoring_bytes(source: Source, window_count: int, length: int) -> int:
    """Estimate a source that runs one layer at a time. Loading a layer briefly holds two copies of it."""
    meta_model = source.build_meta_model()
    layer_bytes = [_count_bytes(layer.parameters()) for layer in get_layers(meta_model)]
    weight_bytes = _count_bytes(meta_model.parameters()) - sum(layer_bytes) + 2 * max(layer_bytes)
    hidden_state_bytes = 4 * window_count * length * source.config.hidden_size
    return weight_bytes + hidden_state_bytes + _estimate_forward_bytes(source.config, max(length, BATCH_TOKENS))


def estimate_training_bytes(model: PreTrainedModel, token_count: int) -> int:
    """Estimate a step of AdamW: a gradient, two moments, and an offset with its gradient for each trainable tensor."""
    trainable_bytes = _count_bytes(parameter for parameter in model.parameters() if parameter.requires_grad)
    activation_bytes = _estimate_forward_bytes(model.config, token_count, model.config.num_hidden_layers)
    return estimate_weight_bytes(model) + 6 * trainable_bytes + activation_bytes
