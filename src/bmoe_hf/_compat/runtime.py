"""Private APIs of PyTorch and Transformers that model construction, routing and replay depend on."""

import copy
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import output_capturing

#: Attributes by which Transformers and Accelerate decide how to compile, cast and shard a model.
MODEL_CAPABILITY_ATTRIBUTES = (
    "_can_compile_fullgraph",
    "_is_stateful",
    "_keep_in_fp32_modules",
    "_keep_in_fp32_modules_strict",
    "_no_split_modules",
)
#: Methods that `generate` calls on the model, and that a family can define or override.
GENERATION_OVERRIDES = ("create_masks_for_generate", "_supports_default_dynamic_cache")
#: The method of `nn.Module` that `DataParallel` calls for each device at each step.
REPLICATE_METHOD = "_replicate_for_data_parallel"
_INITIALIZED_FLAG = "_is_hf_initialized"

# Replay calls these for each layer and token, so they are bound directly, without a wrapper function.
#: Return the number of in-place writes to a tensor. An inference tensor has no counter.
get_tensor_version: Callable[[Tensor], int] = attrgetter("_version")
#: Return the number of active `TorchFunctionMode`s.
count_function_modes: Callable[[], int] = torch._C._len_torch_function_stack
#: Return the outputs that the current forward call collects, such as `hidden_states`. It is falsy if there are none.
get_captured_outputs: Callable[[], dict[str, Any] | None] = output_capturing._active_collector.get


def get_forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Return the forward pre-hooks and forward hooks of `module`."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_compiled(module: nn.Module) -> bool:
    """Return whether `module.compile()` was called."""
    return module._compiled_call_impl is not None


def clone_without_hooks(module: nn.Module, clone_child: Callable[[nn.Module], nn.Module]) -> nn.Module:
    """Return a shallow copy of `module` without forward hooks, in which `clone_child` has replaced each child."""
    children = {name: None if child is None else clone_child(child) for name, child in module._modules.items()}
    clone = object.__new__(type(module))
    vars(clone).update(vars(module), _modules=children, _forward_hooks={}, _forward_pre_hooks={})
    return clone


def is_output_capturing_hook(hook: Callable[..., Any]) -> bool:
    """Return whether Transformers installed `hook` to collect an output such as `hidden_states`."""
    return getattr(hook, "__module__", None) == output_capturing.__name__


def install_output_capturing_hooks(model: PreTrainedModel) -> None:
    """Install the hooks that Transformers would install at the first call that requests `hidden_states`."""
    output_capturing.maybe_install_capturing_hooks(model)


def get_attention_registry() -> dict[str, Any]:
    """Return the dict that `AttentionInterface.register` writes to."""
    return ALL_ATTENTION_FUNCTIONS._global_mapping


def get_attention_implementation(config: object) -> str | None:
    """Return the name of the attention function that `config` selects, or "sdpa" if it is not a Transformers config."""
    return getattr(config, "_attn_implementation", "sdpa")


def set_attention_implementation(config: PreTrainedConfig, implementation: str | None) -> None:
    """Select an attention function in `config` only, without validation and without changing its sub-configs."""
    config._attn_implementation_internal = implementation


def copy_config_with_attention(config: PreTrainedConfig, implementation: str) -> PreTrainedConfig:
    """Return a shallow copy of `config` that selects the attention function `implementation`."""
    config = copy.copy(config)
    # `__setattr__` is bypassed, because it can forward to a sub-config that the copy shares with the original.
    vars(config)["_attn_implementation_internal"] = implementation
    return config


def is_initialized(target: nn.Module | Tensor) -> bool:
    """Return whether Transformers has loaded or initialized `target`, so that `initialize_weights` skips it."""
    return getattr(target, _INITIALIZED_FLAG, False)


def mark_initialized(module: nn.Module) -> None:
    setattr(module, _INITIALIZED_FLAG, True)


def clear_initialized(module: nn.Module) -> None:
    vars(module).pop(_INITIALIZED_FLAG, None)


def copy_model_capabilities(source: PreTrainedModel, target: PreTrainedModel) -> None:
    for name in MODEL_CAPABILITY_ATTRIBUTES:
        setattr(target, name, getattr(source, name, None))


def copy_generation_overrides(source: PreTrainedModel, target: PreTrainedModel) -> None:
    for name in GENERATION_OVERRIDES:
        if hasattr(source, name):
            setattr(target, name, getattr(source, name))


def register_causal_lm_name(model_type: str, model_class: type[PreTrainedModel]) -> None:
    """Add `model_class` to the lookups by class name, which `AutoModelForCausalLM.register` does not update."""
    # With label smoothing, Trainer shifts the labels only for the classes in this mapping.
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type] = model_class.__name__
    # `transformers serve` calls `getattr(transformers, architecture)`. Transformers replaces its module object during
    # import, so only an attribute of the module's class is visible on every instance.
    setattr(type(transformers), model_class.__name__, model_class)


class CompileableContextVar(output_capturing.CompileableContextVar):
    """A `ContextVar` with the default None that `torch.compile` can trace.

    PyTorch 2.11 cannot trace `ContextVar.get`, which the base class calls whenever compiled code has not set a value.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._eager_tokens: list[object] = []  # of all threads

    def get(self) -> Any:
        return super().get() if self.compiling or self._eager_tokens else None

    def set(self, value: object) -> Any:
        token = super().set(value)
        if token is not None:
            self._eager_tokens.append(token)
        return token

    def reset(self, token: Any) -> None:
        super().reset(token)
        if token is not None:
            self._eager_tokens.remove(token)
