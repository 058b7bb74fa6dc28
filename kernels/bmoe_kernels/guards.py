"""Guards: fast checks that a bound kernel or a recording is still valid for a module and its input."""

import os
import weakref
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

from ._compat import get_class_dict, get_environment_dict, has_global_hooks, is_tracing_active
from .backends import get_requested_backend
from .mutations import track_writes

__all__ = ["MutationGuard", "has_global_hooks", "is_plain_inference", "is_tracing_active", "list_own_tensors"]

type _Container = dict[Any, Any] | list[object] | set[object]

#: Attributes of `nn.Module` that no forward pass without gradients reads.
_UNUSED_REGISTRIES = frozenset(
    name for name in vars(nn.Module()) if "state_dict" in name or "backward" in name or "persistent" in name
)
_get_address = Tensor.data_ptr
_get_shape_and_dtype = attrgetter("shape", "dtype")


def _get_layouts(tensors: list[Tensor]) -> list[object]:
    return [*map(_get_shape_and_dtype, tensors), *map(Tensor.stride, tensors)]


def _find_containers(namespaces: Iterable[dict[str, Any]]) -> list[_Container]:
    """Return the dicts, lists and sets among the attributes in `namespaces`, at any depth of nesting."""
    containers_by_id: dict[int, _Container | tuple[object, ...]] = {}
    pending = [value for namespace in namespaces for name, value in namespace.items() if name not in _UNUSED_REGISTRIES]
    while pending:
        value = pending.pop()
        if isinstance(value, (dict, list, set, tuple)) and id(value) not in containers_by_id:
            containers_by_id[id(value)] = value
            pending.extend(value.values() if isinstance(value, dict) else value)
    return [container for container in containers_by_id.values() if not isinstance(container, tuple)]


def list_own_tensors(modules: Iterable[nn.Module]) -> list[Tensor]:
    """Return the parameters and buffers of `modules`, without those of their submodules."""
    return [
        tensor for module in modules for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))
    ]


class MutationGuard:
    """A snapshot of the attributes, classes, hooks and tensor addresses of a module and its submodules.

    Args:
        module: Referenced weakly, so that it is freed without garbage collection.
        holder: The attribute of `module` that stores this guard. The snapshot omits it for the same reason.
        dependencies: Other objects whose attributes are included, such as a config.
        namespaces: Dicts whose values are compared by identity only, such as a Python module's globals.
        submodules: Those to include; by default, all.
    """

    def __init__(
        self,
        module: nn.Module,
        holder: object,
        dependencies: Iterable[object] = (),
        namespaces: Iterable[dict[str, Any]] = (),
        submodules: Iterable[nn.Module] | None = None,
    ) -> None:
        self.get_module = weakref.ref(module)
        self._holder_id = id(holder)
        self._submodules = list(module.modules())[1:] if submodules is None else list(submodules)
        self._module_class = type(module)
        self._classes = list(map(type, self._submodules))
        attributes = [vars(instance) for instance in (*self._submodules, *dependencies)]
        containers = _find_containers([vars(module), *attributes])
        bases = {base for cls in {type(module), *self._classes} for base in cls.__mro__[:-1]}
        dicts = [*attributes, *map(get_class_dict, bases), *namespaces]
        dicts += [container for container in containers if isinstance(container, dict)]
        # Writes to the environment are counted too, for callers that cache a setting by `write_counter.value`.
        self.write_counter = track_writes([vars(module), *dicts, vars(os), get_environment_dict()])
        self._write_count = self.write_counter.value
        self._value_views = [mapping.values() for mapping in dicts]
        self._values = self._get_values(module)
        self._collections = [container for container in containers if not isinstance(container, dict)]
        self._collection_copies = [collection.copy() for collection in self._collections]
        tensors = list_own_tensors([module, *self._submodules])
        self._tensors = [tensor for tensor in tensors if type(tensor) in (Tensor, nn.Parameter)]
        self._addresses = list(map(_get_address, self._tensors))
        self._layouts = _get_layouts(self._tensors)
        self._matrices = [tensor for tensor in self._tensors if tensor.ndim == 2 and tensor.is_floating_point()]
        self._matrix_layouts = _get_layouts(self._matrices)

    def _get_values(self, module: nn.Module) -> list[object]:
        values = [value for value in list(vars(module).values()) if id(value) != self._holder_id]
        values.extend(chain.from_iterable(self._value_views))
        return values

    def is_unchanged(self, check_all_layouts: bool = True) -> bool:
        """Return whether the snapshot is current. The contents of tensors are not part of it.

        Args:
            check_all_layouts: If False, compare shape, strides and dtype only for float matrices, whose transpose or
                leading rows are valid weights at the same address. Every address is compared in either case.
        """
        module = self.get_module()
        if module is None or type(module) is not self._module_class:
            return False
        write_count = self.write_counter.value
        if write_count != self._write_count:
            values = self._get_values(module)
            if len(values) != len(self._values) or not all(map(is_, values, self._values)):
                return False
            self._write_count = write_count
        try:
            return (
                list(map(_get_address, self._tensors)) == self._addresses
                and list(map(type, self._submodules)) == self._classes
                and self._collections == self._collection_copies
                and (
                    _get_layouts(self._tensors) == self._layouts
                    if check_all_layouts
                    else _get_layouts(self._matrices) == self._matrix_layouts
                )
            )
        except (RuntimeError, ValueError):  # A list element was replaced by an array, whose `==` is not a bool.
            return False


def is_plain_inference(x: Tensor) -> bool:
    """Return whether ops on `x` would run on the CPU backend, with no autograd, tracer or dispatch mode."""
    return (
        type(x) is Tensor
        and x.is_cpu
        and not (torch.is_grad_enabled() or is_tracing_active())
        and get_requested_backend() in ("", "cpu")
    )
