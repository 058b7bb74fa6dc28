"""Running a decoding step of `generate` through all layers and the head in one call.

Each layer's weights evict Python's code and data from the CPU caches, so the Python between layers is slow.
"""

from collections.abc import Callable, Mapping
from operator import attrgetter, is_
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel
from transformers.utils import ModelOutput

from bmoe_hf.replay.arguments import get_input_formats, is_neutral_argument, prepare_position_embeddings
from bmoe_hf.replay.eligibility import is_mode_active, is_replay_enabled
from bmoe_hf.replay.kv_cache import CACHE_ARGUMENT, KVBuffers, PreallocatedCacheLayer
from bmoe_hf.replay.scope import ReplayScope, get_isolated_scope
from bmoe_hf.replay.step_cache import StepEntry
from bmoe_kernels.guards import has_global_hooks
from bmoe_kernels.mutations import track_writes

if TYPE_CHECKING:
    from bmoe_hf.replay.step_tracing import StepTrace
    from bmoe_kernels.cpu.attention.cache_view import StackedCache

#: The arguments of the model's forward that `_is_decoding_step` checks.
_CHECKED_ARGUMENTS = frozenset(
    {"input_ids", "attention_mask", "position_ids", CACHE_ARGUMENT, "use_cache", "return_dict", "logits_to_keep"}
)
_get_buffers = attrgetter("kv_buffers")
_get_length = attrgetter("length")


def _is_decoding_step(arguments: Mapping[str, Any]) -> bool:
    """Return whether the call adds one token to each of some unpadded sequences, and requests only their logits."""
    input_ids = arguments["input_ids"]
    position_ids = arguments["position_ids"]
    cache = arguments.get(CACHE_ARGUMENT)
    if type(input_ids) is not Tensor or input_ids.shape[1:] != (1,):
        return False
    if type(position_ids) is not Tensor or type(cache) is not DynamicCache or cache.offloading:
        return False
    logits_to_keep = arguments["logits_to_keep"]
    if type(logits_to_keep) is not int or logits_to_keep < 0:
        return False
    if not (arguments.get("use_cache") and arguments.get("return_dict")):
        return False
    for name, value in arguments.items():
        if not (value is None or name in _CHECKED_ARGUMENTS or is_neutral_argument(name, value)):
            return False
    mask = arguments["attention_mask"]
    if mask is None:
        return True
    return type(mask) is Tensor and mask.shape == (len(input_ids), cache.get_seq_length() + 1) and bool(mask.all())


class StepReplay:
    """The decoding steps of one isolated scope: the entry that was last checked, and the buffers of the KV cache."""

    def __init__(self) -> None:
        self._entry: StepEntry | None = None
        self._write_counter = track_writes([])
        self._checked_write_count: int | None = None
        self._bound_buffers: list[KVBuffers] = []
        self._stacked_cache: StackedCache | None = None

    def _get_entry(
        self, model: PreTrainedModel, scope: ReplayScope, forward: Callable[..., Any], arguments: Mapping[str, Any]
    ) -> StepEntry | None:
        write_count = self._write_counter.value
        if write_count == self._checked_write_count:
            return self._entry
        self._checked_write_count = write_count
        self._stacked_cache = None
        self._entry = None
        if is_replay_enabled(arguments["input_ids"]):
            self._entry = vars(model)["_step_cache"].get_entry(model, scope, forward, arguments)
        return self._entry

    def _bind_cache(self, trace: "StepTrace", cache_layers: list[Any], batch_size: int) -> "StackedCache | None":
        """Return the buffers of `cache_layers`, or None unless they have one length and capacity for another token."""
        if set(map(type, cache_layers)) != {PreallocatedCacheLayer} or len(set(map(_get_length, cache_layers))) != 1:
            return None
        stacked_cache = self._stacked_cache
        if (
            stacked_cache is not None
            and stacked_cache.batch_size == batch_size
            and cache_layers[0].length < stacked_cache.capacity
            and all(map(is_, map(_get_buffers, cache_layers), self._bound_buffers))
        ):
            return stacked_cache
        self._stacked_cache = trace.stack_cache(cache_layers, batch_size)
        self._bound_buffers = list(map(_get_buffers, cache_layers))
        return self._stacked_cache

    def try_step(
        self, model: PreTrainedModel, scope: ReplayScope, forward: Callable[..., Any], arguments: Mapping[str, Any]
    ) -> ModelOutput | None:
        """As `try_replay_step`, for `arguments` that `_is_decoding_step` accepts."""
        input_ids = arguments["input_ids"]
        cache = arguments[CACHE_ARGUMENT]
        if not cache.get_seq_length():
            return None
        entry = self._get_entry(model, scope, forward, arguments)
        if entry is None or entry.trace is None or len(cache.layers) != len(entry.trace.layer_replays):
            return None
        trace = entry.trace
        batch_size = len(input_ids)
        stacked_cache = self._bind_cache(trace, cache.layers, batch_size)
        if stacked_cache is None:
            return None
        embeddings, position_embeddings = entry.modules.embed_inputs(input_ids, arguments["position_ids"])
        tables = prepare_position_embeddings(position_embeddings, batch_size, 1)
        if tables is None or get_input_formats([embeddings, *tables]) != trace.input_formats:
            return None
        logits = torch.empty(batch_size, 1, trace.vocab_size, dtype=trace.dtype, device="cpu")
        addresses = [logits.data_ptr(), embeddings.data_ptr(), *map(Tensor.data_ptr, tables)]
        view = stacked_cache.view_next_token(cache.layers[0].length)
        has_overflow = trace.program.run_with_cache(batch_size, addresses, view)
        if has_overflow:
            return None  # The ordinary step widens the layer's cache.
        for cache_layer in cache.layers:
            cache_layer.commit_tokens(1)
        return cast(ModelOutput, trace.output_class(logits=logits, **{CACHE_ARGUMENT: cache}))


def try_replay_step(
    model: PreTrainedModel, forward: Callable[..., Any], arguments: Mapping[str, Any]
) -> ModelOutput | None:
    """Return `forward(model, **arguments)`, or None, with the cache's contents unchanged, if `forward` must run.

    Only a step of the `generate` of `model` is replayed, and only if no user code can run during it.
    """
    if torch.compiler.is_compiling():
        return None
    input_ids = arguments["input_ids"]
    if torch.is_grad_enabled() or not getattr(input_ids, "is_cpu", False):
        vars(model)["_step_cache"].entry = None  # It references weights that may now be moved or replaced.
        return None
    scope = get_isolated_scope(model)
    if scope is None or not _is_decoding_step(arguments):
        return None
    if has_global_hooks() or is_mode_active():
        return None
    if scope.step_replay is None:
        scope.step_replay = StepReplay()
    return scope.step_replay.try_step(model, scope, forward, arguments)
