"""Running a kernel on Numba's thread pool.

An entry point takes `max_threads` as its first argument, and a function named `*_task` runs once on each thread.
"""

import os
import sys
import threading
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ._compat import (
    BaseContext,
    Dispatcher,
    Signature,
    TypingContext,
    cgutils,
    emit_kernel_call,
    emit_python_function_call,
    resolve_kernel_signature,
)
from .jit import Arguments, Intrinsic, jit_inline
from .vectors import I64, emit_element_pointer


def get_threading_layer_priority(platform: str) -> list[str]:
    """Return Numba's threading layers in order of preference for a value of `sys.platform`."""
    if platform == "darwin":
        # PyTorch bundles its own libomp, and a second copy in the process can crash it. `workqueue` needs no library.
        return ["workqueue", "tbb", "omp"]
    # PyTorch also uses OpenMP. With one shared pool, neither library waits for the other's threads to stop spinning.
    return ["omp", "tbb", "workqueue"]


if "NUMBA_THREADING_LAYER_PRIORITY" not in os.environ:
    numba.config.THREADING_LAYER_PRIORITY = get_threading_layer_priority(sys.platform)

#: A pass over fewer elements takes less time than waking the threads.
_MIN_PARALLEL_ELEMENTS = 4096
#: `worker(thread_index, thread_count, operands_address)`
_WORKER_TYPE = ir.FunctionType(ir.VoidType(), [I64, I64, I64])


@intrinsic
def _call_worker(
    typing_context: TypingContext,
    worker_address: types.Integer,
    thread_index: types.Integer,
    thread_count: types.Integer,
    operands_address: types.Integer,
) -> Intrinsic:
    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> None:
        worker_address, *worker_arguments = arguments
        builder.call(builder.inttoptr(worker_address, _WORKER_TYPE.as_pointer()), worker_arguments)

    return types.void(types.int64, types.int64, types.int64, types.int64), codegen


@numba.njit(parallel=True)
def _call_worker_on_pool(worker_address: int, thread_count: int, operands_address: int) -> None:
    for thread_index in numba.prange(thread_count):
        _call_worker(worker_address, thread_index, thread_count, operands_address)


def _dispatch_worker(worker_address: int, thread_count: int, operands_address: int) -> None:
    if thread_count == 1:
        _call_worker(worker_address, 0, 1, operands_address)
    else:
        _call_worker_on_pool(worker_address, thread_count, operands_address)


@intrinsic
def run_in_parallel(
    typing_context: TypingContext, task: types.Dispatcher, thread_count: types.Integer, operands: types.BaseTuple
) -> Intrinsic:
    """Call the kernel `task(thread_index, thread_count, *operands)` on each of `thread_count` threads.

    A `prange` loop cannot capture nested tuples and is slow to compile. So all tasks share one, which receives a
    function pointer and the address of the operands.
    """
    task_signature = resolve_kernel_signature(typing_context, task, (types.int64, types.int64, *operands))

    def emit_worker(context: BaseContext, module: ir.Module, operands_pointer_type: ir.Type) -> ir.Function:
        worker = ir.Function(module, _WORKER_TYPE, module.get_unique_name("worker"))
        worker.linkage = "internal"
        thread_index, thread_count, operands_address = worker.args
        builder = ir.IRBuilder(worker.append_basic_block())
        operands = cgutils.unpack_tuple(
            builder, builder.load(builder.inttoptr(operands_address, operands_pointer_type))
        )
        emit_kernel_call(context, builder, task, task_signature, [thread_index, thread_count, *operands])
        builder.ret_void()
        return worker

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> None:
        _, thread_count, operands = arguments
        operands_pointer = cgutils.alloca_once_value(builder, operands)
        worker = emit_worker(context, builder.module, operands_pointer.type)
        dispatch_signature = types.void(types.int64, types.int64, types.int64)
        dispatch_arguments = [builder.ptrtoint(worker, I64), thread_count, builder.ptrtoint(operands_pointer, I64)]
        emit_python_function_call(context, builder, _dispatch_worker, dispatch_signature, dispatch_arguments)

    return types.void(task, types.int64, operands), codegen


@intrinsic
def fetch_add(
    typing_context: TypingContext, counters: types.Array, index: types.Integer, increment: types.Integer
) -> Intrinsic:
    """Add `increment` to `counters[index]` atomically, and return the previous value."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> ir.Value:
        _, _, increment = arguments
        pointer = emit_element_pointer(context, builder, signature, arguments)
        return builder.atomic_rmw("add", pointer, increment, "monotonic")

    return types.int64(counters, types.intp, types.int64), codegen


@jit_inline
def partition_range(count: int, thread_index: int, thread_count: int) -> range:
    """Return one thread's part of `range(count)`, which is split evenly."""
    return range(count * thread_index // thread_count, count * (thread_index + 1) // thread_count)


@jit_inline
def choose_thread_count(element_count: int, max_threads: int) -> int:
    return max_threads if element_count >= _MIN_PARALLEL_ELEMENTS else 1


@jit_inline
def choose_row_thread_count(row_count: int, column_count: int, max_threads: int) -> int:
    """As `choose_thread_count`, for a task that divides whole rows. A single row needs no barrier, however long."""
    return choose_thread_count(row_count * column_count, min(max_threads, row_count))


_launch_lock = threading.Lock()
_thread_state = threading.local()
_pool_size = numba.config.NUMBA_NUM_THREADS


def _disable_pool_after_fork() -> None:
    """A forked process has none of its parent's threads, so OpenMP's pool would deadlock or abort."""
    global _pool_size
    _pool_size = 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disable_pool_after_fork)


def launch_kernel(entry_point: Dispatcher, *arguments: object) -> Any:
    """Return `entry_point(max_threads, *arguments)`, with as many threads as PyTorch uses."""
    torch_thread_count = torch.get_num_threads()
    max_threads = min(torch_thread_count, _pool_size)
    if getattr(_thread_state, "max_threads", None) != max_threads:
        # Loading any kernel starts Numba's pool, which resets the thread count of the OpenMP that PyTorch shares.
        numba.set_num_threads(max_threads)
        torch.set_num_threads(torch_thread_count)
        _thread_state.max_threads = max_threads
    if max_threads == 1:
        return entry_point(1, *arguments)
    # Without OpenMP, Numba's pool supports only one caller at a time.
    with _launch_lock:
        return entry_point(max_threads, *arguments)
