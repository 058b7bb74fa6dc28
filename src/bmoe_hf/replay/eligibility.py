"""Which modules, hooks and modes allow replay."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from bmoe_hf._compat.runtime import (
    count_function_modes,
    get_attention_implementation,
    get_forward_hooks,
    has_forward_hooks,
    is_compiled,
    is_output_capturing_hook,
)
from bmoe_hf.attention import KERNEL_ATTENTION, kernel_attention_forward
from bmoe_hf.routing.hooks import RouterHooks
from bmoe_kernels import get_backend
from bmoe_kernels.guards import is_plain_inference, is_tracing_active

#: Packages whose modules have no side effects in `forward`.
_KNOWN_PACKAGES = ("transformers.", "torch.nn.", "bmoe_hf.", "peft.")


def is_replay_enabled(hidden_states: Tensor) -> bool:
    """Return whether the input, the grad mode and the environment variables allow replay."""
    return (
        is_plain_inference(hidden_states)
        and os.environ.get("BMOE_REPLAY") != "0"
        and hasattr(get_backend(hidden_states.device), "bind_linear")
    )


def is_mode_active() -> bool:
    """Return whether a tracer, a dispatch or function mode, or autocast must intercept the layer's ops."""
    return bool(is_tracing_active() or count_function_modes() or torch.is_autocast_enabled("cpu"))


def get_router_hooks(hook: Callable[..., Any]) -> RouterHooks | None:
    """Return the `RouterHooks` of which `hook` is a method, or None if it is another hook."""
    instance = getattr(hook, "__self__", None)
    return instance if isinstance(instance, RouterHooks) else None


def _is_inactive_hook(hook: Callable[..., Any]) -> bool:
    """Return whether `hook` has no effect unless a call requests routing or other outputs. Such hooks are permanent."""
    router_hooks = get_router_hooks(hook)
    if router_hooks is not None:
        return not router_hooks.blocked_experts
    return is_output_capturing_hook(hook)


def _has_active_hooks(module: nn.Module) -> bool:
    return has_forward_hooks(module) and not all(map(_is_inactive_hook, get_forward_hooks(module)))


def _is_known_class(module_class: type[nn.Module]) -> bool:
    module_names = (module_class.__module__, module_class.forward.__module__)
    return all(f"{name}.".startswith(_KNOWN_PACKAGES) for name in module_names)


def has_user_code(model: nn.Module) -> bool:
    """Return whether calling `model` can run a hook, a patched `forward` or a class from outside `_KNOWN_PACKAGES`."""
    module_classes = set()
    for module in model.modules():
        module_classes.add(type(module))
        if "forward" in vars(module) or _has_active_hooks(module):
            return True
    return not all(map(_is_known_class, module_classes))


def find_unsupported_module_reason(module: nn.Module, description: str) -> str | None:
    """Return why `module` itself, without its submodules, prevents replay, or None if it does not."""
    if module.training or is_compiled(module) or _has_active_hooks(module):
        return f"{description} is in training mode, is compiled or has hooks"
    if "forward" in vars(module) or not _is_known_class(type(module)):
        return f"{description} runs code from another package"
    implementation = get_attention_implementation(vars(module).get("config"))
    if implementation not in (KERNEL_ATTENTION, "sdpa", "eager"):
        return f"attn_implementation={implementation!r} is not 'bmoe', 'sdpa' or 'eager'"
    return None


def find_unsupported_reason(layer: nn.Module) -> str | None:
    """Return why the state of `layer` prevents replay, or None if it does not."""
    for name, module in layer.named_modules():
        reason = find_unsupported_module_reason(module, name or "the layer")
        if reason is not None:
            return reason
    if ALL_ATTENTION_FUNCTIONS["sdpa"] is not sdpa_attention_forward:
        return "the attention function registered as 'sdpa' is not that of Transformers"
    if ALL_ATTENTION_FUNCTIONS[KERNEL_ATTENTION] is not kernel_attention_forward:
        return "another attention function is registered as 'bmoe'"
    if "eager" in ALL_ATTENTION_FUNCTIONS:
        return "an attention function is registered as 'eager'"
    for name, tensor in layer.state_dict().items():
        if type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_cpu:
            return f"{name} is not a plain tensor on the CPU"
    return None
