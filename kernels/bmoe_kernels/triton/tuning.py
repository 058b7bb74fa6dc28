"""Choosing among a few launch configurations by timing them. Choices are cached in memory and on disk.

`triton.autotune` times one kernel. Here a configuration can also change the layout of the kernel's input and the number
of launches, so the unit is a function on the host.
"""

import functools
import hashlib
import logging
import math
import os
import uuid
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from pathlib import Path

import torch
import triton

from .launch_log import use_launch_log
from .launching import INTERPRETED, is_capturing_graph

logger = logging.getLogger(__name__)

_SAMPLE_COUNT = 7
#: Reads of a buffer of twice the L2 cache's size before each sample. They evict the weights, and keep the GPU busy
#: while the host enqueues the launches, so that a sample excludes the time in Python.
_EVICTION_PASS_COUNT = 32
#: Another candidate must be this much faster than the default, so that noise does not decide.
_MIN_SPEEDUP = 1.03

_choices: dict[Hashable, int] = {}


def is_tuning_enabled() -> bool:
    """Return False under BMOE_AUTOTUNE=0 or deterministic algorithms, as a choice can change the order of a sum."""
    return os.environ.get("BMOE_AUTOTUNE") != "0" and not torch.are_deterministic_algorithms_enabled()


def _get_device_name(device: torch.device) -> str | None:
    """Return the model of the GPU, or None if `device` does not run compiled kernels."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" and not INTERPRETED else None


def _measure_seconds(run: Callable[[], object], device: torch.device) -> float:
    """Return the shortest GPU time of `run` with a cold cache. Other processes on the GPU can only lengthen one."""
    run()
    with torch.cuda.device(device):
        cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        eviction_buffer = torch.zeros(2 * cache_bytes // 4, dtype=torch.float32, device=device)
        durations = []
        for _ in range(_SAMPLE_COUNT):
            start_event = torch.cuda.Event(enable_timing=True)
            end_event = torch.cuda.Event(enable_timing=True)
            for _ in range(_EVICTION_PASS_COUNT):
                eviction_buffer.sum()
            start_event.record()
            run()
            end_event.record()
            end_event.synchronize()
            durations.append(start_event.elapsed_time(end_event) / 1e3)
    return min(durations)


@functools.cache
def _compute_source_digest() -> str:
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    return hashlib.sha256(b"".join(sources)).hexdigest()


def _get_cache_path(description: object) -> Path:
    digest = hashlib.sha256(repr((description, triton.__version__, _compute_source_digest())).encode()).hexdigest()
    return Path(triton.knobs.cache.dir) / "bmoe-tuning" / digest


def _load_choice(path: Path, candidate_count: int) -> int | None:
    """Return the index in the file at `path`, or None if it is missing or corrupted."""
    try:
        index = int(path.read_text())
    except (OSError, ValueError):
        return None
    return index if 0 <= index < candidate_count else None


def _save_choice(path: Path, index: int) -> None:
    temporary_path = path.with_suffix(f".{uuid.uuid4().hex}")
    with suppress(OSError):  # Without a writable cache, each process tunes again.
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.write_text(str(index))
        temporary_path.replace(path)


def _find_fastest[Config](candidates: Sequence[Config], run: Callable[[Config], object], device: torch.device) -> int:
    durations = []
    with use_launch_log(None):
        for config in candidates:
            try:
                durations.append(_measure_seconds(functools.partial(run, config), device))
            except torch.OutOfMemoryError:
                raise
            except Exception:  # It does not compile, or needs more shared memory than this GPU has.
                logger.debug("Skipped %s", config, exc_info=True)
                durations.append(math.inf)
    logger.debug("Seconds by configuration: %s", dict(zip(candidates, durations, strict=True)))
    durations[0] /= _MIN_SPEEDUP
    return durations.index(min(durations))


def run_fastest[Config, Result](
    run: Callable[[Config], Result], candidates: tuple[Config, ...], problem: Hashable, device: torch.device
) -> Result:
    """Return `run(config)` for the fastest of `candidates`. Nothing is timed while a CUDA graph is captured.

    Args:
        run: Launches the kernels. It is called several times, and must give the same result each time.
        candidates: The configurations, of which the first is the default.
        problem: The sizes that determine the fastest one. Its `repr` must be the same in every process.
        device: Where `run` launches.
    """
    if len(candidates) == 1 or not is_tuning_enabled():
        return run(candidates[0])
    key = (device, problem, candidates)
    index = _choices.get(key)
    if index is None:
        device_name = _get_device_name(device)
        if device_name is None:
            return run(candidates[0])
        path = _get_cache_path((device_name, problem, candidates))
        index = _load_choice(path, len(candidates))
        if index is None:
            if is_capturing_graph(device):
                return run(candidates[0])
            index = _find_fastest(candidates, run, device)
            _save_choice(path, index)
        _choices[key] = index
    return run(candidates[index])
