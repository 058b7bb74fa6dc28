"""Tracing a decoding step: running the model's own forward on one token, with a stub for each decoder layer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionMaskInterface, Cache
from transformers.masking_utils import causal_mask_function

from bmoe_hf.replay.arguments import InputFormats, are_arguments_handled, get_input_formats, list_position_embeddings
from bmoe_hf.replay.eligibility import find_unsupported_module_reason
from bmoe_hf.replay.kv_cache import CACHE_ARGUMENT, PreallocatedCacheLayer
from bmoe_hf.replay.step_modules import StepModules
from bmoe_hf.replay.trace_cache import TraceCache
from bmoe_hf.replay.tracing import TRACING_ATTENTION, TRACING_ERRORS, clone_for_tracing, record_upcast
from bmoe_kernels.cpu.attention.cache_view import StackedCache
from bmoe_kernels.cpu.dtypes import KV_CACHE_DTYPE_CODES
from bmoe_kernels.cpu.instructions import Opcode
from bmoe_kernels.cpu.recording import Recorder
from bmoe_kernels.cpu.replay import Program, Replay
from bmoe_kernels.cpu.steps import UnrecordableError, get_storage_key, require_recordable
from bmoe_kernels.guards import list_own_tensors

#: What Transformers reads from a cache to create a mask.
_MASK_CACHE_ATTRIBUTES = frozenset(
    {"get_mask_sizes", "get_query_offset", "is_compileable", "is_dummy", "is_linear", "is_sliding"}
)
#: Replace the masks of a traced model.
_CAUSAL_MASK = object()
_OTHER_MASK = object()


def _select_mask_placeholder(mask_function: Callable[..., Any], **options: Any) -> object:
    return _CAUSAL_MASK if mask_function is causal_mask_function else _OTHER_MASK


AttentionMaskInterface.register(TRACING_ATTENTION, _select_mask_placeholder)


@dataclass(frozen=True, kw_only=True)
class StepTrace:
    """The result of `trace_step`.

    Attributes:
        program: Its addresses are those of the logits, the embeddings and the position embeddings.
        layer_replays: The programs that it includes, one for each layer of the cache.
        input_formats: Of the embeddings and the position embeddings. The logits have the dtype of the first.
    """

    program: Program
    layer_replays: list[Replay]
    input_formats: InputFormats
    output_class: type
    vocab_size: int

    @property
    def dtype(self) -> torch.dtype:
        return self.input_formats[0][1]

    def stack_cache(self, cache_layers: Sequence[PreallocatedCacheLayer], batch_size: int) -> StackedCache | None:
        """Reserve one more token in each layer. Return None unless the program can append it to all of them."""
        layer_buffers = []
        for cache_layer, replay in zip(cache_layers, self.layer_replays, strict=True):
            buffers = cache_layer.prepare_buffers(batch_size, replay.key_shape, replay.value_shape, self.dtype, 1)
            if buffers is None or buffers.keys.dtype not in KV_CACHE_DTYPE_CODES:
                return None
            layer_buffers.append(buffers)
        sizes = {(layer.length, *layer.kv_buffers.keys.shape[:3]) for layer in cache_layers if layer.kv_buffers}
        return StackedCache(layer_buffers) if len(sizes) == 1 else None


class _CacheProxy:
    """Exposes only what a mask needs. Any other use of the cache could make the recorded operations vary by step."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def __getattr__(self, name: str) -> Any:
        require_recordable(name in _MASK_CACHE_ATTRIBUTES, f"the model reads the attribute {name!r} of the cache")
        return getattr(self._cache, name)


class _Stub(nn.Module):
    """Replaces a module of the traced model by `function`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class _StepTracer:
    """The state of one call of `trace_step`, which documents the arguments."""

    def __init__(self, modules: StepModules, weights: list[Tensor], arguments: Mapping[str, Any]) -> None:
        self.modules = modules
        self.arguments = arguments
        embeddings, position_embeddings = modules.embed_inputs(arguments["input_ids"], arguments["position_ids"])
        tensors = [embeddings, *list_position_embeddings(position_embeddings)]
        self.inputs = [tensor.new_ones(1, 1, tensor.shape[-1]) for tensor in tensors]
        tables = tuple(self.inputs[1:])
        self.position_embeddings = tables if type(position_embeddings) is tuple else next(iter(tables), None)
        self.input_ids = torch.zeros(1, 1, dtype=torch.int64, device="cpu")
        self.position_ids = torch.zeros(1, 1, dtype=torch.int64, device="cpu")
        self.cache = _CacheProxy(arguments[CACHE_ARGUMENT])
        self.recorder = Recorder(weights, self.inputs)
        self.layer_replays: list[Replay] = []

    def _call_embedding(self, input_ids: Tensor) -> Tensor:
        require_recordable(input_ids is self.input_ids, "the model changes input_ids")
        return record_upcast(self.recorder, self.inputs[0])

    def _call_rotary_embedding(self, hidden_states: Tensor, position_ids: Tensor) -> object:
        require_recordable(position_ids is self.position_ids, "the model changes position_ids")
        return self.position_embeddings

    def _call_layer(self, trace_cache: TraceCache, hidden_states: Tensor, **arguments: Any) -> Tensor:
        entry = trace_cache.entry
        attention = None if entry is None or entry.trace is None else entry.trace.attention
        if attention is None or attention.expansion is not None or attention.layer_index != len(self.layer_replays):
            raise UnrecordableError("a layer is not replayed, or does not append its keys to the next cache layer")
        assert entry is not None
        require_recordable(
            are_arguments_handled(arguments)
            and arguments.get(CACHE_ARGUMENT) is self.cache
            and arguments.get("attention_mask") is _CAUSAL_MASK
            and arguments.get("position_embeddings") is self.position_embeddings,
            "a layer has a mask that is not causal, or other arguments than those of the model",
        )
        embeddings, *tables = self.inputs
        with self.recorder.pause():
            if hidden_states.dtype is not embeddings.dtype:
                hidden_states = self.recorder.make_copy(hidden_states, embeddings.dtype)
            require_recordable(
                hidden_states.shape[:-1] == (1, 1)
                and get_input_formats([hidden_states, *tables]) == entry.input_formats,
                "a layer's inputs differ from those of its trace",
            )
            output = torch.zeros_like(hidden_states)
            self.recorder.record_call(attention.replay, output, [hidden_states, *tables])
        self.layer_replays.append(attention.replay)
        return record_upcast(self.recorder, output)

    def _clone_module(self, module: nn.Module) -> nn.Module:
        if module is self.modules.embedding:
            return _Stub(self._call_embedding)
        if module is self.modules.rotary_embedding:
            return _Stub(self._call_rotary_embedding)
        if "_trace_cache" in vars(module):
            return _Stub(lambda *args, **kwargs: self._call_layer(vars(module)["_trace_cache"], *args, **kwargs))
        return clone_for_tracing(module, self.recorder, self._clone_module)

    def record_step(self, model: nn.Module, forward: Callable[..., Any]) -> StepTrace:
        dtype = self.inputs[0].dtype
        clone = self._clone_module(model)
        replacements = {
            "input_ids": self.input_ids,
            "position_ids": self.position_ids,
            "attention_mask": None,
            CACHE_ARGUMENT: self.cache,
        }
        with self.recorder:
            output = forward(clone, **{**self.arguments, **replacements})
        require_recordable(set(output.keys()) == {"logits", CACHE_ARGUMENT}, "the model has other outputs than logits")
        require_recordable(self.recorder.derived_weights is None, "the model computes a constant at each step")
        require_recordable(
            all(step.opcode != Opcode.FLOAT_LINEAR for step in self.recorder.steps),
            "the head has a float matrix, whose logits would differ in their last bits from those of a plain forward",
        )
        logits = output.logits
        if logits.dtype is not dtype:
            logits = self.recorder.make_copy(logits, dtype)
        external_keys = list(map(get_storage_key, [self.recorder.make_dense(logits), *self.inputs]))
        return StepTrace(
            program=Program(self.recorder.steps, self.recorder.weight_keys, external_keys),
            layer_replays=self.layer_replays,
            input_formats=get_input_formats(self.inputs),
            output_class=type(output),
            vocab_size=logits.numel(),
        )


def trace_step(
    model: nn.Module, modules: StepModules, forward: Callable[..., Any], arguments: Mapping[str, Any]
) -> StepTrace:
    """Record `forward(model, **arguments)` for one token, with the current traces of the decoder layers.

    Raises:
        UnrecordableError: If the step cannot be replayed as a whole.
    """
    traced_modules = [model, *modules.traced_modules]
    for module in traced_modules:
        reason = find_unsupported_module_reason(module, type(module).__name__)
        if reason is not None:
            raise UnrecordableError(reason)
    weights = list_own_tensors(traced_modules)
    require_recordable(
        all(type(weight) in (Tensor, nn.Parameter) and weight.is_cpu for weight in weights),
        "a weight is not a plain tensor on the CPU",
    )
    try:
        with torch.inference_mode():
            return _StepTracer(modules, weights, arguments).record_step(model, forward)
    except TRACING_ERRORS as error:
        raise UnrecordableError(f"the model fails on one token: {error}") from error
