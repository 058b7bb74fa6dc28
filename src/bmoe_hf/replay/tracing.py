"""Tracing a decoder layer: running its own forward on one token, and recording its operations."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from bmoe_hf._compat.runtime import clone_without_hooks, copy_config_with_attention, get_attention_implementation
from bmoe_hf.attention import KERNEL_ATTENTION, SINKS_ARGUMENT, kernel_attention_forward
from bmoe_hf.replay.arguments import is_neutral_argument, list_position_embeddings
from bmoe_hf.replay.attention import AttentionTrace
from bmoe_hf.replay.expansion import Expansion
from bmoe_hf.replay.kv_cache import HeadShape
from bmoe_hf.replay.sinks import check_sink_attention, find_eager_function
from bmoe_kernels.cpu.derived_weights import DerivedWeights
from bmoe_kernels.cpu.instructions import Opcode
from bmoe_kernels.cpu.recording import Recorder
from bmoe_kernels.cpu.replay import Program, Replay
from bmoe_kernels.cpu.steps import UnrecordableError, get_storage_key, require_recordable

#: The layer's arguments that `TracingProxy` replaces. The cache's name depends on the version of Transformers.
_PROXIED_ARGUMENTS = ("cache", "past_key_values", "attention_mask")
#: Arguments that a model passes to its attention function, and that `sdpa` ignores.
_IGNORED_ATTENTION_ARGUMENTS = ("position_ids", "use_cache", "sliding_window")
TRACING_ATTENTION = "bmoe_tracing"
#: What traced code can raise when it uses a proxy as the object that it replaces.
TRACING_ERRORS = (TypeError, ValueError, LookupError, AttributeError, RuntimeError)
_HALF_DTYPES = (torch.bfloat16, torch.float16)


class LayerTrace(NamedTuple):
    """The result of tracing a decoder layer or an MoE block.

    Attributes:
        program: The recorded operations. Its addresses start with the output, the hidden states and the tensors in
            `position_embeddings`.
        attention: None for an MoE block.
        derived_weights: None if the trace stays valid when weights are modified in place.
    """

    program: Program
    attention: AttentionTrace | None
    derived_weights: DerivedWeights | None


class _CacheUpdate(NamedTuple):
    keys: Tensor
    values: Tensor
    layer_index: int
    step_count: int  # The number of operations recorded before the update.


def _get_head_shape(states: Tensor) -> HeadShape:
    require_recordable(
        states.ndim == 4 and states.shape[0] == states.shape[2] == 1 and states.dtype == torch.float32,
        f"the states of one token have the unsupported shape {tuple(states.shape)} or dtype {states.dtype}",
    )
    return states.shape[1], states.shape[3]


class TracingProxy:
    """Replaces the KV cache, the attention mask and the attention function while a layer is traced.

    It supports one `update`, followed by attention over its result or over an expansion of it. Any other use raises
    `UnrecordableError`.

    Attributes:
        attention_function: The function that the layer would have called, bound to its module and options.
        expansion: The operations from the result of `update` to the keys and values, if there are any.
        cached_states: With an expansion, recorded copies of the arguments of `update`, in `cache_dtype`.
    """

    def __init__(self, recorder: Recorder, cache_dtype: torch.dtype) -> None:
        self.recorder = recorder
        self.cache_dtype = cache_dtype
        self.cache_updates: list[_CacheUpdate] = []
        self.attention_function: functools.partial[tuple[Tensor, Any]] | None = None
        self.expansion: Expansion | None = None
        self.cached_states: list[Tensor] = []

    def __getattr__(self, name: str) -> NoReturn:
        raise UnrecordableError(f"the layer reads the attribute {name!r} of the cache or the attention mask")

    def update(
        self, keys: Tensor, values: Tensor, layer_index: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Record a call of `Cache.update`."""
        keys = self.recorder.make_dense(keys)
        values = self.recorder.make_dense(values)
        self.cache_updates.append(_CacheUpdate(keys, values, layer_index, len(self.recorder.steps)))
        return keys, values

    def record_attention(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, /, **options: Any
    ) -> tuple[Tensor, None]:
        """Record a call of the attention function by `module`, which is a result of `clone_for_tracing`."""
        require_recordable(len(self.cache_updates) == 1, "the layer does not update the cache exactly once")
        require_recordable(attention_mask is self, "the layer replaces the attention mask")
        update = self.cache_updates[0]
        if not (key is update.keys and value is update.values and update.step_count == len(self.recorder.steps)):
            key = self.recorder.make_dense(key)
            value = self.recorder.make_dense(value)
            self._record_expansion(update, query, key, value)
        sinks = options.pop(SINKS_ARGUMENT, None)
        scaling = options.pop("scaling", None)
        if scaling is None:
            scaling = query.shape[-1] ** -0.5
        dropout = options.pop("dropout", 0)
        require_recordable(not dropout, f"attention has dropout={dropout}")
        require_recordable(bool(module.is_causal), "attention is not causal")
        # The attention function's optional parameters default to None.
        unhandled_names = [
            name
            for name, option in options.items()
            if not (option is None or name in _IGNORED_ATTENTION_ARGUMENTS or is_neutral_argument(name, option))
        ]
        require_recordable(not unhandled_names, f"attention has the unsupported arguments {unhandled_names}")
        output = self.recorder.record_attention(query, key, value, scaling, sinks)
        with self.recorder.pause():
            self._bind_attention_function(vars(module)["_original_module"], key, value, scaling, sinks)
        return output, None

    def _record_expansion(self, update: _CacheUpdate, query: Tensor, key: Tensor, value: Tensor) -> None:
        cached = [update.keys, update.values]
        steps = self.recorder.select_steps(update.step_count, cached, [key, value])
        require_recordable(
            any(step.opcode in (Opcode.QUANTIZED_LINEAR, Opcode.FLOAT_LINEAR) for step in steps)
            and not any(get_storage_key(query) in step.get_result_keys() for step in steps),
            "the operations between the cache update and attention are not a projection of the cached tensors",
        )
        program = Program(steps, self.recorder.weight_keys, list(map(get_storage_key, [key, value, *cached])))
        self.expansion = Expansion(
            program, list(map(_get_head_shape, cached)), list(map(_get_head_shape, [key, value]))
        )
        self.cached_states = [self.recorder.make_copy(states, self.cache_dtype) for states in cached]

    def _bind_attention_function(
        self, module: nn.Module, key: Tensor, value: Tensor, scaling: float, sinks: Tensor | None
    ) -> None:
        implementation = get_attention_implementation(module.config)
        require_recordable(
            implementation in (KERNEL_ATTENTION, "sdpa" if sinks is None else "eager"),
            f"attn_implementation={implementation!r} is not 'bmoe', 'sdpa', or 'eager' for attention with sinks",
        )
        options: dict[str, Any] = {"scaling": scaling}
        if sinks is not None:
            options[SINKS_ARGUMENT] = self.recorder.get_stored_weight(sinks)
        if sinks is None or implementation == KERNEL_ATTENTION:
            self.attention_function = functools.partial(kernel_attention_forward, module, **options)
            return
        self.attention_function = functools.partial(find_eager_function(module), module, **options)
        check_sink_attention(self.attention_function, _get_head_shape(key), value.shape[-1], sinks, scaling)


def _dispatch_attention(module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    proxy: TracingProxy = vars(module)["_tracing_proxy"]
    return proxy.record_attention(module, *args, **kwargs)


AttentionInterface.register(TRACING_ATTENTION, _dispatch_attention)


def clone_for_tracing(
    module: nn.Module, recorder: Recorder, clone_child: Callable[[nn.Module], nn.Module]
) -> nn.Module:
    """Return a copy of `module` that shares its weights, has no hooks and selects the attention TRACING_ATTENTION.

    The copy reads 16-bit weights as float32. `module` is not modified, because other threads may be using it.
    """
    clone = clone_without_hooks(module, clone_child)
    attributes = vars(clone)
    attributes["_original_module"] = module
    for name, weight in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        if weight.dtype in _HALF_DTYPES:
            attributes[name] = recorder.upcast_weight(weight)  # It takes precedence over the registered tensor.
    if "config" in attributes:
        attributes["config"] = copy_config_with_attention(attributes["config"], TRACING_ATTENTION)
    return clone


def _clone_layer(module: nn.Module, proxy: TracingProxy) -> nn.Module:
    """Return a result of `clone_for_tracing` that calls `proxy` as its attention function."""
    clone = clone_for_tracing(module, proxy.recorder, lambda child: _clone_layer(child, proxy))
    vars(clone)["_tracing_proxy"] = proxy
    return clone


def record_upcast(recorder: Recorder, tensor: Tensor) -> Tensor:
    """Return a recorded float32 copy of a 16-bit `tensor`. Any other is returned as it is."""
    return recorder.make_copy(tensor, torch.float32) if tensor.dtype in _HALF_DTYPES else tensor


def trace_layer(layer: nn.Module, hidden_states: Tensor, arguments: dict[str, Any]) -> LayerTrace:
    """Record the operations of `layer(hidden_states, **arguments)` on one synthetic token, in float32.

    Args:
        layer: A decoder layer or an MoE block, which is not modified.
        hidden_states: Shape (batch_size, length, hidden_size). Its values are not read.
        arguments: The keyword arguments of the call. The cache is not modified.

    Raises:
        UnrecordableError: If the layer runs an operation that the kernels cannot replay.
    """
    embeddings = arguments.get("position_embeddings")
    with torch.inference_mode():
        inputs = [
            tensor.new_ones(1, 1, tensor.shape[2]) for tensor in (hidden_states, *list_position_embeddings(embeddings))
        ]
        recorder = Recorder([*layer.parameters(), *layer.buffers()], inputs)
        token, *tables = (record_upcast(recorder, tensor) for tensor in inputs)
        proxy = TracingProxy(recorder, hidden_states.dtype)
        traced_arguments = {name: proxy if name in _PROXIED_ARGUMENTS else value for name, value in arguments.items()}
        if embeddings is not None:
            traced_arguments["position_embeddings"] = tuple(tables) if type(embeddings) is tuple else tables[0]
        clone = _clone_layer(layer, proxy)
        try:
            with recorder:
                output = clone.forward(token, **traced_arguments)
        except TRACING_ERRORS as error:
            # If the proxy is not the cause, the layer's own forward raises the error again.
            raise UnrecordableError(f"the layer fails on one token: {error}") from error
        require_recordable(
            isinstance(output, Tensor) and output.shape == token.shape, "the layer does not return only hidden states"
        )
        if output.dtype != hidden_states.dtype:
            output = recorder.make_copy(output, hidden_states.dtype)
        external_keys = list(map(get_storage_key, [recorder.make_dense(output), *inputs, *proxy.cached_states]))
        if proxy.attention_function is None:
            require_recordable(not arguments, "the layer does not call the attention function")
            program = Program(recorder.steps, recorder.weight_keys, external_keys)
            return LayerTrace(program, None, recorder.derived_weights)
        replay = Replay(recorder.steps, recorder.weight_keys, external_keys)
    attention = AttentionTrace(
        replay=replay,
        attention_function=proxy.attention_function,
        is_eager=proxy.attention_function.func is not kernel_attention_forward,
        layer_index=proxy.cache_updates[0].layer_index,
        expansion=proxy.expansion,
    )
    return LayerTrace(replay, attention, recorder.derived_weights)
