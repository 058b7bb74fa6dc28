"""Checking, before any weight is read, that an architecture's layers can run one at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from bmoe_conversion import _compat
from bmoe_conversion.utils.modeling import LAYERS_PREFIX, UNUSED_OUTPUT_COUNT_ATTRIBUTE, get_layers
from bmoe_conversion.utils.sparse_attention import replace_key_selection
from bmoe_hf.modules.interface import find_source_experts

_PROBE_LENGTH = 4
_NOT_CHAINED_REASON = "its layers pass more than hidden states, or it computes between layers"


class _SkipLinearMode(TorchFunctionMode):
    """Replaces the result of `F.linear` by ones of the same shape."""

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.linear:
            inputs, weight = args[:2]
            return inputs.new_ones(*inputs.shape[:-1], len(weight))
        return function(*args, **kwargs or {})


@dataclass(kw_only=True)
class _LayerCall:
    """One call of a decoder layer. The arguments are the flattened ones after the hidden states."""

    layer: nn.Module
    hidden_states: Tensor | None
    arguments_before: list[object]
    arguments_after: list[object] = field(default_factory=list)
    output: object = None


def _install_dummy_weights(meta_model: nn.Module, device: torch.device) -> None:
    """Replace meta tensors by broadcast zeros, which take no memory, and make the experts return zeros."""
    for module in meta_model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if tensor.is_meta:
                zeros = torch.zeros((), dtype=tensor.dtype, device=device).expand(tensor.shape)
                is_parameter = isinstance(tensor, nn.Parameter)
                setattr(module, name, nn.Parameter(zeros, requires_grad=False) if is_parameter else zeros)
    for _, experts in find_source_experts(meta_model):
        experts.forward = lambda hidden_states, *routing: torch.zeros_like(hidden_states)


def _trace_layer_calls(model: nn.Module, device: torch.device) -> list[_LayerCall]:
    calls: list[_LayerCall] = []

    def record_inputs(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if args:
            kwargs = replace_key_selection(cast(PreTrainedModel, model).config, args[0], kwargs)
        arguments = _compat.tree_leaves((args[1:], kwargs))
        calls.append(_LayerCall(layer=layer, hidden_states=args[0] if args else None, arguments_before=arguments))
        return args, kwargs

    def record_output(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: object) -> object:
        calls[-1].arguments_after = _compat.tree_leaves((args[1:], kwargs))
        if not isinstance(output, tuple):
            calls[-1].output = output
            return output
        calls[-1].output, *other_outputs = output
        setattr(layer, UNUSED_OUTPUT_COUNT_ATTRIBUTE, len(other_outputs))
        # Any computation with a plain object fails, which shows that the model needs the value that it replaces.
        return (output[0], *(None if value is None else object() for value in other_outputs))

    for layer in get_layers(model):
        layer.register_forward_pre_hook(record_inputs, with_kwargs=True)
        layer.register_forward_hook(record_output, with_kwargs=True)
    with _SkipLinearMode():
        model(input_ids=torch.zeros(1, _PROBE_LENGTH, dtype=torch.int64, device=device), use_cache=False)
    return calls


@torch.no_grad()
def find_unsupported_reason(meta_model: nn.Module, device: torch.device) -> str | None:
    """Return why the model's layers are not a sequential stack, or None if they are.

    This runs a forward pass with dummy weights, which sets `UNUSED_OUTPUT_COUNT_ATTRIBUTE` on layers that return a
    tuple and leaves `meta_model` unusable. `docs/families.md` quotes the reasons.
    """
    layers = getattr(getattr(meta_model, "model", None), "layers", None)
    experts_are_in_layers = all(name.startswith(LAYERS_PREFIX) for name, _ in find_source_experts(meta_model))
    if not isinstance(layers, nn.ModuleList) or not experts_are_in_layers:
        return "its experts are not all in one stack of layers"
    _install_dummy_weights(meta_model, device)
    try:
        calls = _trace_layer_calls(meta_model, device)
    except Exception as error:  # the same exception would otherwise occur hours into the conversion
        if any(hasattr(layer, UNUSED_OUTPUT_COUNT_ATTRIBUTE) for layer in layers):
            return _NOT_CHAINED_REASON
        return f"its forward pass fails: {error}"
    if [call.layer for call in calls] != list(layers):
        return "its layers do not run once each, in order"
    previous_output = calls[0].hidden_states
    for call in calls:
        inputs = call.hidden_states
        is_chained = inputs is not None and inputs is previous_output
        if not (is_chained and isinstance(call.output, Tensor) and call.output.shape == cast(Tensor, inputs).shape):
            return _NOT_CHAINED_REASON
        if call.output.shape[:-1] != (1, _PROBE_LENGTH):
            return "its layers keep several streams of hidden states"
        if list(map(id, call.arguments_before)) != list(map(id, call.arguments_after)):
            return "its layers share state"
        previous_output = call.output
    return None
