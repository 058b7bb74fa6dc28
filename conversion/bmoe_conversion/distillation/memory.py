"""The memory that distillation takes, and the choice between its two modes."""

from enum import StrEnum

import torch
from transformers import PreTrainedConfig

from bmoe_conversion.allocation.runtime_memory import estimate_activation_count
from bmoe_conversion.utils.distributed import count_processes_on_device
from bmoe_conversion.utils.modeling import MAX_WINDOW_LENGTH

#: Offsets, their gradients, averages and optimizer state, and the parameters that they produce.
_BYTES_PER_TRAINED_PARAMETER = 48
#: About how many bytes of a model there are for each trained parameter, most of which are row scales.
_MODEL_BYTES_PER_TRAINED_PARAMETER = 400


class DistillationMode(StrEnum):
    """How the backward pass runs, in order of preference."""

    #: Keeps the activations of every layer.
    FAST = "fast"
    #: Recomputes each layer's activations, and does not require the mapped model to stay in memory.
    LOW_MEMORY = "low-memory"


def estimate_distillation_bytes(
    config: PreTrainedConfig, model_bytes: float, device: torch.device, mode: DistillationMode
) -> int:
    """Estimate the memory of all processes on `device`. On the CPU, mapped files count only in the fast mode."""
    # The source's embedding and head in int8 and in float32, the student's head in float32, and one window's logits.
    total_bytes = (16 * config.hidden_size + 16 * MAX_WINDOW_LENGTH) * config.vocab_size
    total_bytes += model_bytes * _BYTES_PER_TRAINED_PARAMETER / _MODEL_BYTES_PER_TRAINED_PARAMETER
    # Four bytes for each float, and two for heap fragmentation.
    layer_bytes = 6 * MAX_WINDOW_LENGTH * estimate_activation_count(config)
    if mode is DistillationMode.FAST:
        total_bytes += model_bytes + config.num_hidden_layers * layer_bytes
    else:
        layer_input_bytes = 6 * MAX_WINDOW_LENGTH * config.hidden_size
        total_bytes += 2 * layer_bytes + config.num_hidden_layers * layer_input_bytes
        if device.type != "cpu":
            total_bytes += model_bytes
    return int(total_bytes) * count_processes_on_device(device)


def select_distillation_mode(
    config: PreTrainedConfig, model_bytes: float, device: torch.device, free_bytes: int
) -> DistillationMode | None:
    """Return the first mode that fits in `free_bytes`, or None if neither does."""
    for mode in DistillationMode:
        if estimate_distillation_bytes(config, model_bytes, device, mode) <= free_bytes:
            return mode
    return None
