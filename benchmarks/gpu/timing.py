"""Timing GPU workloads with a cold cache, and the GPU's theoretical peak throughput."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton

type Workload = Callable[[], object]

#: Dense int8 operations per multiprocessor and cycle, by compute capability.
_INT8_OPERATIONS_PER_CYCLE = {(8, 0): 4096, (8, 6): 2048, (8, 7): 4096, (8, 9): 2048, (9, 0): 8192}
_MIN_CALL_COUNT = 5
_MAX_CALL_COUNT = 100
_TARGET_SECONDS = 0.3


class Throughput(NamedTuple):
    """Per second, or NaN if unknown."""

    bytes: float = torch.nan
    operations: float = torch.nan


def get_peak_throughput(device: torch.device) -> Throughput:
    if device.type != "cuda":
        return Throughput()
    properties = triton.runtime.driver.active.utils.get_device_properties(torch.cuda.current_device())
    operations_per_cycle = _INT8_OPERATIONS_PER_CYCLE.get(torch.cuda.get_device_capability(), torch.nan)
    # Clock rates are in kHz, and memory transfers twice per cycle.
    bandwidth = 2e3 * properties["mem_clock_rate"] * properties["mem_bus_width"] / 8
    operations = 1e3 * properties["sm_clock_rate"] * properties["multiprocessor_count"] * operations_per_cycle
    return Throughput(bandwidth or torch.nan, operations)


def _detect_synchronization(workload: Workload) -> bool:
    """Return whether `workload` synchronizes with the GPU. A failed capture would leave the CUDA context unusable."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        workload()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def capture_graph(workload: Workload, device: torch.device) -> Workload | None:
    """Return a function that replays `workload` as a CUDA graph, or None if it cannot be captured."""
    if device.type != "cuda":
        return None
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            workload()
        synchronizes = _detect_synchronization(workload)
    torch.cuda.synchronize()
    if synchronizes:
        return None
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        workload()
    return graph.replay


def measure_seconds(workload: Workload, device: torch.device) -> float:
    """Return the median duration of a call. Each starts with a cold cache, as after a model's other layers."""
    if device.type != "cuda":
        start = time.perf_counter()
        workload()
        return time.perf_counter() - start
    workload()
    # Reading this evicts the cache without leaving dirty lines to be written back during the measurement.
    eviction_buffer = torch.zeros(2**26, device=device)
    durations: list[float] = []
    while len(durations) < _MIN_CALL_COUNT or (len(durations) < _MAX_CALL_COUNT and sum(durations) < _TARGET_SECONDS):
        start_event = torch.cuda.Event(enable_timing=True)
        end_event = torch.cuda.Event(enable_timing=True)
        eviction_buffer.sum()
        start_event.record()
        workload()
        end_event.record()
        end_event.synchronize()
        durations.append(start_event.elapsed_time(end_event) / 1e3)
    return statistics.median(durations)


class Measurement(NamedTuple):
    seconds: float
    implementation: str
    uses_graph: bool

    @property
    def label(self) -> str:
        return self.implementation if self.uses_graph else f"{self.implementation}, no graph"


def measure_workload(implementation: str, workload: Workload, device: torch.device) -> Measurement:
    """Time `workload`, as a CUDA graph if it can be captured."""
    replay = capture_graph(workload, device)
    return Measurement(measure_seconds(replay or workload, device), implementation, uses_graph=replay is not None)
