"""Distributing jobs over Accelerate's processes. The main process holds the layer and sends matrices to the workers."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from torch import Tensor

from bmoe_conversion import _compat

_MAIN_RANK = 0
_worker_count = ContextVar("bmoe_worker_count", default=0)


def broadcast_from_main[Result](value: Result | None) -> Result:
    """Return the main process's `value` in every process."""
    return broadcast_object_list([value])[0]


def _send_object(value: object, rank: int) -> None:
    # Tensors are copied because pickling a view serializes its entire storage.
    payload = _compat.tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), value)
    dist.send_object_list([payload], rank)


def _receive_object(rank: int) -> Any:
    received = [None]
    dist.recv_object_list(received, rank)
    return _compat.tree_map_only(Tensor, lambda tensor: tensor.to(PartialState().device), received[0])


def run_worker() -> None:
    """In a worker process, run jobs from `distributed_map` until the main process leaves `use_workers`."""
    while (job := _receive_object(_MAIN_RANK)) is not None:
        function, arguments = job
        try:
            result = function(*arguments)
        except ValueError as error:  # raised again in the main process, which adds the layer index
            result = error
        _send_object(result, _MAIN_RANK)


@contextmanager
def use_workers() -> Iterator[None]:
    """In the main process, let `distributed_map` use the other processes, and release them on exit.

    After an exception they are not released; the launcher terminates them.
    """
    worker_count = PartialState().num_processes - 1
    token = _worker_count.set(worker_count)
    try:
        yield
    finally:
        _worker_count.reset(token)
    for rank in range(1, worker_count + 1):
        _send_object(None, rank)


def _receive_results(worker_count: int) -> Iterator[Any]:
    for rank in range(1, worker_count + 1):
        result = _receive_object(rank)
        if isinstance(result, ValueError):
            raise result
        yield result


def distributed_map[Result](function: Callable[..., Result], jobs: Iterable[tuple[object, ...]]) -> Iterator[Result]:
    """Yield `function(*job)` for each job, in order. Outside `use_workers`, every job runs in this process.

    Args:
        function: A module-level function, so that it can be pickled.
        jobs: Argument tuples. The next one is requested only when a process is free, which bounds memory. Tensors
            must be nested only in tuples, named tuples, lists and dicts.
    """
    busy_count = 0
    for job in jobs:
        if busy_count < _worker_count.get():
            busy_count += 1
            _send_object((function, job), rank=busy_count)
        else:
            local_result = function(*job)
            yield from _receive_results(busy_count)
            yield local_result
            del local_result
            busy_count = 0
        del job  # free its tensors before the next job is built
    yield from _receive_results(busy_count)


def count_processes_on_device(device: torch.device) -> int:
    """Return how many processes share the memory of `device`. Each process has a GPU of its own."""
    return 1 if device.type == "cuda" else PartialState().num_processes
