"""The tensors that traced code computes from weights alone, such as the transposed factors of an adapter."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import OpOverload

#: Their operands stay in memory with the trace, so the list omits the ops that quantize a latent substrate.
_REPEATABLE_OPS = frozenset({"add", "cat", "clone", "contiguous", "mul", "zeros"})


class _Call(NamedTuple):
    op: OpOverload
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Tensor


class DerivedWeights:
    """The calls that produced a trace's derived tensors. Repeating them is much faster than tracing again.

    Attributes:
        can_refresh: Whether `refresh` updates every derived tensor.
    """

    def __init__(self) -> None:
        self.can_refresh = True
        self._calls: list[_Call] = []

    def disable_refresh(self) -> None:
        self.can_refresh = False
        self._calls.clear()

    def record_call(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        if op.overloadpacket.__name__ not in _REPEATABLE_OPS:
            self.disable_refresh()
        elif self.can_refresh:
            self._calls.append(_Call(op, args, kwargs, result))

    @torch.inference_mode()
    def refresh(self) -> None:
        """Recompute the derived tensors from the current weights, in place."""
        for op, args, kwargs, result in self._calls:
            result.copy_(op(*args, **kwargs))
