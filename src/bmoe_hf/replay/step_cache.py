"""Storing the trace of a model's decoding step, and invalidating it when the model changes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import is_
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedModel

from bmoe_hf.replay.scope import ReplayScope
from bmoe_hf.replay.step_modules import StepModules
from bmoe_hf.replay.trace_cache import create_guard, logger
from bmoe_kernels.guards import MutationGuard

if TYPE_CHECKING:
    from bmoe_hf.replay.step_tracing import StepTrace
    from bmoe_hf.replay.tracing import LayerTrace


@dataclass(frozen=True, kw_only=True)
class StepEntry:
    """A step's trace, or None if it cannot be replayed, and the state for which that result is valid."""

    trace: "StepTrace | None"
    modules: StepModules
    guard: MutationGuard  # of the model and `modules.traced_modules`
    layer_traces: "list[LayerTrace | None]"


class StepCache:
    """Holds one model's entry. A deep copy or a pickle of the cache is empty."""

    entry: StepEntry | None = None

    def __reduce__(self) -> tuple[type["StepCache"], tuple[()]]:
        return StepCache, ()

    def get_entry(
        self, model: PreTrainedModel, scope: ReplayScope, forward: Callable[..., Any], arguments: Mapping[str, Any]
    ) -> StepEntry | None:
        """Return a valid entry for `forward(model, **arguments)`, or None if a layer has no valid trace."""
        entry = self.entry
        if entry is not None and not (entry.guard.get_module() is model and entry.guard.is_unchanged()):
            entry = None
            self.entry = None
        modules = StepModules(model) if entry is None else entry.modules
        layer_traces = [vars(layer)["_trace_cache"].get_valid_trace(layer, scope) for layer in modules.layers]
        if not layer_traces or None in layer_traces:
            return None
        if entry is None or not all(map(is_, layer_traces, entry.layer_traces)):
            trace = _try_trace_step(model, modules, forward, arguments)
            guard = create_guard([model, *modules.traced_modules], self)
            entry = StepEntry(trace=trace, modules=modules, guard=guard, layer_traces=layer_traces)
            self.entry = entry
        return entry


def _try_trace_step(
    model: PreTrainedModel, modules: StepModules, forward: Callable[..., Any], arguments: Mapping[str, Any]
) -> "StepTrace | None":
    # These imports load the CPU kernels, which a model on another device does not need.
    from bmoe_hf.replay.step_tracing import trace_step
    from bmoe_kernels.cpu.steps import UnrecordableError

    try:
        return trace_step(model, modules, forward, arguments)
    except UnrecordableError as error:
        logger.debug("The layers of a decoding step are replayed separately: %s", error)
        return None
