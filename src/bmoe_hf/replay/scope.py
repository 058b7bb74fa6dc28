"""A sequence of forward calls, such as one `generate`, within which replay can skip checks of the model's tensors."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from torch import Tensor, nn

from bmoe_hf.replay.eligibility import has_user_code

if TYPE_CHECKING:
    from bmoe_hf.replay.step import StepReplay

#: Packages whose processors, stopping criteria and streamers do not modify a model.
_KNOWN_CALLBACK_PACKAGES = ("transformers.", "bmoe_hf.", "bmoe_conversion.")


class ReplayScope:
    """The state of one `replay_scope` block, which documents the arguments.

    Attributes:
        runs_user_code: Whether a user-defined callback, hook or module was found.
        is_isolated: Whether only another thread can modify the model inside the block.
        step_replay: Set by `step.try_replay_step`.
    """

    def __init__(self, model: nn.Module | None, arguments: Iterable[object]) -> None:
        self.runs_user_code = any(map(_is_user_callback, [model, *arguments]))
        self.is_isolated = model is not None and not self.runs_user_code
        self.model = model
        self.step_replay: StepReplay | None = None


active_scope: ContextVar[ReplayScope | None] = ContextVar("bmoe_replay_scope", default=None)


def get_isolated_scope(model: nn.Module) -> ReplayScope | None:
    """Return the active scope if it is that of `model` and no user code can run in it, or else None."""
    scope = active_scope.get()
    return scope if scope is not None and scope.model is model and scope.is_isolated else None


@contextmanager
def replay_scope(model: nn.Module | None = None, arguments: Iterable[object] = ()) -> Iterator[None]:
    """Let a layer reuse tensors derived from its weights, such as a latent substrate's trits, within the block.

    Changes to attributes and hooks take effect at the next call in any case. Checking tensors is slower, so it is
    done only at a layer's first call if `model` is given and no user code can run inside the block. No check detects
    an in-place edit through `.data`, so if user code can run, a layer recomputes its derived tensors at each call
    or, if its trace cannot refresh them, runs its own forward.

    Args:
        model: Its hooks and submodules are searched for user code.
        arguments: The values passed to `generate`, which are searched for user-defined callbacks.
    """
    scope = ReplayScope(model, arguments)
    token = active_scope.set(scope)
    try:
        yield
    finally:
        active_scope.reset(token)
        # The layers keep a reference to the scope, which must keep neither them nor the KV cache alive.
        scope.model = None
        scope.step_replay = None


def _is_user_callback(value: object) -> bool:
    """Return whether `value` is or contains a callable or a streamer from outside `_KNOWN_CALLBACK_PACKAGES`."""
    if isinstance(value, list | tuple):
        return any(map(_is_user_callback, value))
    if isinstance(value, nn.Module):
        return has_user_code(value)
    if isinstance(value, Tensor) or not (callable(value) or hasattr(value, "put")):
        return False
    if not type(value).__module__.startswith(_KNOWN_CALLBACK_PACKAGES):
        return True
    # A built-in processor can wrap a user's function, as `PrefixConstrainedLogitsProcessor` does.
    return any(map(inspect.isroutine, getattr(value, "__dict__", {}).values()))
