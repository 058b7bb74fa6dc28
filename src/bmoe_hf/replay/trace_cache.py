"""Storing a decoder layer's trace, and invalidating it when the layer changes."""

import logging
import sys
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from bmoe_hf._compat.runtime import get_attention_registry, get_captured_outputs, get_forward_hooks, get_tensor_version
from bmoe_hf.replay.arguments import InputFormats
from bmoe_hf.replay.eligibility import find_unsupported_reason, get_router_hooks, is_mode_active, is_replay_enabled
from bmoe_hf.replay.scope import ReplayScope, active_scope
from bmoe_hf.routing.hooks import is_capturing_routing
from bmoe_kernels.guards import MutationGuard, has_global_hooks

if TYPE_CHECKING:
    from bmoe_hf.replay.tracing import LayerTrace

logger = logging.getLogger("bmoe_hf.replay")


def create_guard(modules: list[nn.Module], holder: object) -> MutationGuard:
    """Snapshot `modules` with their configs, their router hooks and the globals that their code reads.

    The first module is the root of the others, and has `holder`, which stores the guard, as an attribute.
    """
    dependencies: list[object] = [ALL_ATTENTION_FUNCTIONS]
    python_module_names = set()
    for module in modules:
        config = vars(module).get("config")
        if hasattr(config, "__dict__"):
            dependencies.append(config)
        dependencies.extend(filter(None, map(get_router_hooks, get_forward_hooks(module))))
        python_module_names.add(type(module).forward.__module__)
    namespaces = [vars(sys.modules[name]) for name in python_module_names if name in sys.modules]
    namespaces.append(get_attention_registry())
    return MutationGuard(modules[0], holder, dependencies, namespaces, modules[1:])


def _try_trace_layer(layer: nn.Module, hidden_states: Tensor, arguments: dict[str, Any]) -> "LayerTrace | None":
    """Return a trace of `layer`, or log the reason why it cannot be replayed and return None."""
    # These imports load the CPU kernels, which a model on another device does not need.
    from bmoe_hf.replay.tracing import trace_layer
    from bmoe_kernels.cpu.steps import UnrecordableError

    reason = find_unsupported_reason(layer)
    if reason is None:
        try:
            return trace_layer(layer, hidden_states, arguments)
        except UnrecordableError as error:
            reason = str(error)
    logger.info("%s is not replayed: %s", type(layer).__name__, reason)
    return None


class _CacheEntry:
    """A layer's trace, or None if it cannot be replayed, and the state for which that result is valid.

    Attributes:
        input_formats: Those of the traced call.
        scope: The scope of the last call.
        checked_write_count: `write_counter.value` before the last check.
        may_be_stale: Whether user code could have outdated a derived tensor that the trace cannot refresh.
    """

    def __init__(
        self,
        layer: nn.Module,
        trace: "LayerTrace | None",
        input_formats: InputFormats,
        scope: ReplayScope | None,
    ) -> None:
        self.trace = trace
        self.input_formats = input_formats
        self.scope = scope
        self._guard = create_guard(list(layer.modules()), layer._trace_cache)
        self._get_layer = self._guard.get_module
        self.write_counter = self._guard.write_counter
        self.checked_write_count: int | None = None
        self._derived_weights = None if trace is None else trace.derived_weights
        needs_retracing = self._derived_weights is not None and not self._derived_weights.can_refresh
        self.may_be_stale = needs_retracing and scope is not None and scope.runs_user_code
        weights = [] if self._derived_weights is None else [*layer.parameters(), *layer.buffers()]
        self._versioned_weights = [weight for weight in weights if not weight.is_inference()]
        self._versions = list(map(get_tensor_version, self._versioned_weights))

    def matches_call(self, layer: nn.Module, input_formats: InputFormats) -> bool:
        return input_formats == self.input_formats and self._get_layer() is layer

    def try_refresh(self, layer: nn.Module, input_formats: InputFormats, scope: ReplayScope | None) -> bool:
        """Return whether the trace is valid for this call, after recomputing derived tensors that may be outdated."""
        is_same_scope = scope is not None and scope is self.scope
        if not (self.matches_call(layer, input_formats) and self._guard.is_unchanged(not is_same_scope)):
            return False
        if self._derived_weights is None:
            return True
        versions = list(map(get_tensor_version, self._versioned_weights))
        is_current = is_same_scope and versions == self._versions
        if not self._derived_weights.can_refresh:
            return is_current
        if not is_current or (scope is not None and scope.runs_user_code):
            self._derived_weights.refresh()
            self._versions = versions
        return True


class TraceCache:
    """Holds one layer's trace while it is valid. A deep copy or a pickle of the cache is empty."""

    entry: _CacheEntry | None = None

    def __reduce__(self) -> tuple[type["TraceCache"], tuple[()]]:
        return TraceCache, ()

    def get_valid_trace(self, layer: nn.Module, scope: ReplayScope) -> "LayerTrace | None":
        """Return the trace that `layer` has run in the isolated `scope`, or None if there is none or it is outdated."""
        entry = self.entry
        if entry is None or entry.scope is not scope:
            return None
        is_checked = entry.checked_write_count == entry.write_counter.value
        return entry.trace if is_checked or entry.try_refresh(layer, entry.input_formats, scope) else None

    def get_trace(
        self, layer: nn.Module, hidden_states: Tensor, arguments: dict[str, Any], input_formats: InputFormats
    ) -> "LayerTrace | None":
        """Return a valid trace for this call, recording one if necessary, or None if the layer's forward must run.

        Args:
            layer: The decoder layer that holds this cache.
            hidden_states: Shape (batch_size, length, hidden_size).
            arguments: The keyword arguments of the call.
            input_formats: Those of the call.
        """
        if type(hidden_states) is not Tensor or has_global_hooks():
            return None
        if get_captured_outputs() or is_capturing_routing():
            return None
        scope = active_scope.get()
        entry = self.entry
        write_count = None if entry is None else entry.write_counter.value
        if entry is None or write_count != entry.checked_write_count:
            # The counter also covers the environment variables, which are slow to read.
            if not is_replay_enabled(hidden_states):
                return None
        elif (
            scope is not None
            and scope is entry.scope
            and scope.is_isolated
            and entry.matches_call(layer, input_formats)
        ):
            return entry.trace
        if is_mode_active():
            return None
        if entry is None or not entry.try_refresh(layer, input_formats, scope):
            trace = _try_trace_layer(layer, hidden_states, arguments)
            entry = _CacheEntry(layer, trace, input_formats, scope)
            self.entry = entry
        elif entry.may_be_stale:
            return None
        entry.scope = scope
        entry.checked_write_count = write_count
        return entry.trace
