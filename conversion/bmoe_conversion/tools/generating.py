"""Preparing a model for `bmoe generate`: its device, and a KV cache with which decoding runs in a CUDA graph."""

import sys
from typing import cast

import torch
from transformers import Cache, PreTrainedModel, StaticCache, StaticLayer

from bmoe_conversion.analysis.gpu_memory import estimate_generation_bytes, estimate_weight_bytes
from bmoe_conversion.utils.devices import AUTO_DEVICE, CPU, DeviceChoice, DeviceOption, select_device
from bmoe_hf import ButterflyMoeForCausalLM
from bmoe_hf.serialization.device_map import ALL_EXPERTS_KEY, dispatch_around_experts
from bmoe_kernels import get_backend

#: Each length of a static cache compiles the model again, so lengths are powers of two from this one.
_MIN_CACHE_LENGTH = 2048


def move_model(model: PreTrainedModel, device: DeviceOption, *, cpu_experts: bool = False) -> DeviceChoice:
    """Move `model` from the CPU to `device`. With `cpu_experts`, its experts stay on the CPU and are computed there.

    Raises:
        ValueError: If `device` is invalid, or `cpu_experts` is set without a GPU or for a model that is not converted.
    """
    if cpu_experts and not isinstance(model, ButterflyMoeForCausalLM):
        raise ValueError(f"--cpu-experts requires a converted model, got a {model.config.model_type} model")

    def estimate_bytes() -> int:
        weight_bytes = estimate_weight_bytes(model, cpu_experts=cpu_experts)
        return weight_bytes + estimate_generation_bytes(model.config, _MIN_CACHE_LENGTH)

    choice = select_device(device, estimate_bytes)
    if choice.device == CPU:
        if cpu_experts:
            reason = choice.reason or ("PyTorch finds none" if device == AUTO_DEVICE else "--device is cpu")
            raise ValueError(f"--cpu-experts requires a GPU for the other layers, but {reason}")
    elif cpu_experts:
        dispatch_around_experts(model, {"": choice.device, ALL_EXPERTS_KEY: "cpu"})
    else:
        torch.nn.Module.to(model, choice.device)
    return choice


@torch.no_grad()
def can_capture_decoding(model: PreTrainedModel) -> bool:
    """Return whether a decoding step can be a CUDA graph. It runs one token, which checks and tunes the kernels."""
    if not isinstance(model, ButterflyMoeForCausalLM) or not all(tensor.is_cuda for tensor in model.parameters()):
        return False
    backend = get_backend(model.device)
    if not hasattr(backend, "has_failed_kernels") or not has_only_full_attention(model):
        return False
    model(input_ids=torch.zeros(1, 1, dtype=torch.int64, device=model.device), use_cache=False)
    return not backend.has_failed_kernels()


def has_only_full_attention(model: PreTrainedModel) -> bool:
    """Other cache layers, such as sliding windows, keep state in Python that changes at each step."""
    try:
        layers = StaticCache(config=model.config, max_cache_len=1).layers
    except KeyError:  # a type of layer that has no static cache
        return False
    return all(type(layer) is StaticLayer for layer in layers)


def prepare_generation(model: PreTrainedModel, device: DeviceOption, *, cpu_experts: bool = False) -> bool:
    """Call `move_model`, report the device on stderr, and return whether to decode with a static cache."""
    choice = move_model(model, device, cpu_experts=cpu_experts)
    # Without a GPU there is no choice, and a script's stderr stays empty.
    if torch.cuda.is_available() or sys.stderr.isatty():
        print(choice.format_message() + (" The experts run on the CPU." if cpu_experts else ""), file=sys.stderr)
    uses_graph = can_capture_decoding(model)
    if uses_graph:
        print("The first response waits for torch.compile. TORCH_COMPILE_DISABLE=1 skips that.", file=sys.stderr)
    return uses_graph


def select_static_cache(model: PreTrainedModel, prefix_cache: object, token_count: int) -> Cache:
    """Return `prefix_cache` if it is static and can hold `token_count` tokens, and otherwise an empty static cache.

    On a GPU, `generate` compiles the decoding step into a CUDA graph when it is given a static cache.
    """
    if isinstance(prefix_cache, StaticCache) and token_count <= cast(StaticLayer, prefix_cache.layers[0]).max_cache_len:
        return prefix_cache
    return StaticCache(config=model.config, max_cache_len=max(1 << (token_count - 1).bit_length(), _MIN_CACHE_LENGTH))
