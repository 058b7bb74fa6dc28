"""Private PyTorch APIs for tensor subclasses and module casts."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Self

import torch
from torch import Tensor, nn


class DtypePreservingModule(nn.Module):
    """A module whose tensors follow `to()` across devices but keep their dtype."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def apply_without_cast(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        super()._apply(apply_without_cast, recurse)
        self.finish_move()
        return self

    def finish_move(self) -> None:
        """Called after `to()` or a similar method has converted the module's tensors."""


def get_version_counter(tensor: Tensor) -> int | None:
    """Return the counter that in-place operations increment, or None for an inference tensor, which has none."""
    return None if tensor.is_inference() else tensor._version


def shares_storage(first: Tensor, second: Tensor) -> bool:
    """Return whether two strided tensors are views of one storage."""
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def is_base_getter(function: Callable[..., object]) -> bool:
    """Return whether `function`, as passed to `__torch_function__`, reads the base tensor of a view."""
    return bool(function == Tensor._base.__get__)  # type: ignore[union-attr]


def disable_subclass_dispatch() -> AbstractContextManager[object]:
    """Return a context in which `__torch_function__` of tensor subclasses is not called."""
    return torch._C.DisableTorchFunctionSubclass()
