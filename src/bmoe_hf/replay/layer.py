"""Intercepting a decoder layer's call, and running its trace in place of its forward."""

from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, StaticCache
from transformers.modeling_layers import GradientCheckpointingLayer

from bmoe_hf._compat.paged_cache import PAGED_CACHE_TYPES, remove_paged_arguments
from bmoe_hf.attention import KERNEL_DTYPES
from bmoe_hf.modules.experts import find_orbit_experts
from bmoe_hf.replay.arguments import are_arguments_handled, get_input_formats, prepare_position_embeddings
from bmoe_hf.replay.trace_cache import TraceCache
from bmoe_hf.subclassing import override_methods

_MASK_TYPES = (NoneType, Tensor)
_CACHE_TYPES = (NoneType, DynamicCache, StaticCache, *PAGED_CACHE_TYPES)


def enable_replay(model: nn.Module) -> None:
    """Make each decoder layer of `model` replay a trace of its forward pass when a call allows it.

    In a layer without softmax attention, such as a state space layer, the MoE block is replayed instead.
    """
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            for module in _find_replayed_modules(layer):
                override_methods(module, _create_replay_namespace)
                vars(module)["_trace_cache"] = TraceCache()


def _find_replayed_modules(layer: nn.Module) -> list[nn.Module]:
    if any(hasattr(module, "is_causal") for module in layer.modules()):
        return [layer]
    block_names = {name.rpartition(".")[0] for name in find_orbit_experts(layer)}
    return [layer.get_submodule(name) for name in block_names if name]


def _create_replay_namespace(layer_class: type[nn.Module]) -> dict[str, Any]:
    def call_layer(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not torch.compiler.is_compiling():
            output = _try_replay(self, args[0], kwargs)
            if output is not None:
                return output
        return layer_class.__call__(self, *args, **kwargs)

    return {"__call__": call_layer, "__module__": __name__}


def _try_replay(layer: nn.Module, hidden_states: Tensor, arguments: dict[str, Any]) -> Tensor | None:
    """Return the output of `layer(hidden_states, **arguments)`, or None if the layer's own forward must run."""
    trace_cache: TraceCache = layer._trace_cache  # type: ignore[assignment]
    if torch.is_grad_enabled() or not hidden_states.is_cpu:
        trace_cache.entry = None  # It references weights that may now be moved or replaced.
        return None
    attention_mask = arguments.get("attention_mask")
    cache = arguments.get("cache", arguments.get("past_key_values"))
    if type(attention_mask) not in _MASK_TYPES or type(cache) not in _CACHE_TYPES:
        return None
    paged_arguments = None
    if type(cache) in PAGED_CACHE_TYPES:
        paged_arguments = arguments
        arguments = remove_paged_arguments(arguments)
    shape = hidden_states.shape
    dtype = hidden_states.dtype
    if not are_arguments_handled(arguments) or dtype not in KERNEL_DTYPES or len(shape) != 3 or 0 in shape:
        return None
    batch_size, length, _ = shape
    tables = prepare_position_embeddings(arguments.get("position_embeddings"), batch_size, length)
    if tables is None:
        return None
    input_formats = get_input_formats([hidden_states, *tables])
    trace = trace_cache.get_trace(layer, hidden_states, arguments, input_formats)
    if trace is None:
        return None

    hidden_states = hidden_states.contiguous()
    output = torch.empty_like(hidden_states)
    addresses = [output.data_ptr(), hidden_states.data_ptr(), *map(Tensor.data_ptr, tables)]
    if trace.attention is None:
        trace.program.run(batch_size * length, addresses)
    elif paged_arguments is None:
        trace.attention.run(output, addresses, cache, attention_mask)
    elif not trace.attention.try_paged_run(output, addresses, paged_arguments):
        return None
    return output
