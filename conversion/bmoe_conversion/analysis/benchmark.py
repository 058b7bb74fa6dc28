"""CPU speed of a model and its peers, timed in alternation, relative to the peak throughput of the machine."""

import math
import multiprocessing
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from bmoe_conversion.checkpoint.loading import load_config
from bmoe_conversion.checkpoint.resolve import find_weight_files, resolve_model_directory, sum_file_sizes
from bmoe_conversion.utils.devices import AUTO_DEVICE, DeviceOption, select_device
from bmoe_conversion.utils.progress import Progress
from bmoe_conversion.utils.validation import check_integer_range, to_list

from .benchmark_worker import (
    ModelStatistics,
    RoundResult,
    Workload,
    get_worker_statistics,
    load_worker_model,
    run_worker_round,
)
from .gpu_memory import estimate_generation_bytes
from .llama_bench import find_peers, select_runnable_peers

_MAX_TOKEN_COUNT = 2**20
_MAX_COUNT = 1024  # of sequences, threads or rounds


@dataclass(frozen=True)
class Speed:
    """The measurements of one model. Rates are medians over the rounds. llama-bench does not report the last three.

    Attributes:
        name: The model's name or path.
        prefill: Tokens per second, for the whole batch.
        decode: Tokens per second, for the whole batch.
        first_token_seconds: The duration of the prefill, with the model loaded.
        load_seconds: The duration of `from_pretrained`.
        start_seconds: The time from `from_pretrained` to the first token after a short prompt.
        peak_bytes: The peak resident memory, including imports.
    """

    name: str
    prefill: float
    decode: float
    first_token_seconds: float
    load_seconds: float | None = None
    start_seconds: float | None = None
    peak_bytes: int | None = None


@dataclass(frozen=True)
class Benchmark:
    """The result of `bench`. The first five fields are its arguments.

    Attributes:
        device: Where the models ran. The peaks are always the CPU's, so on a GPU there are no shares.
        instruction_set: The one that the CPU kernels use.
        model: The measurements of the model.
        peers: Those of `against` and of each GGUF file.
        prefill_ratio: The model's prefill rate divided by the highest of any peer.
        decode_ratio: The same for decoding.
        memory_bandwidth: Of the machine, in bytes per second.
        integer_peak: Of the machine, in int8 operations per second.
        prefill_share: The fraction of `integer_peak` that prefill reaches.
        decode_share: The fraction of `memory_bandwidth` that decoding reaches. None if `batch` is greater than 1.
        experts_share: The fraction of `memory_bandwidth` that the experts kernel alone reaches for one token.
    """

    prompt: int
    new: int
    context: int
    batch: int
    threads: int
    device: str
    instruction_set: str
    model: Speed
    peers: list[Speed]
    prefill_ratio: float | None
    decode_ratio: float | None
    memory_bandwidth: float
    integer_peak: float
    prefill_share: float | None
    decode_share: float | None
    experts_share: float | None


@dataclass(kw_only=True)
class _Subject:
    """A model to time, and its results so far."""

    name: str
    run_round: Callable[[], RoundResult]
    get_statistics: Callable[[], ModelStatistics] | None = None
    results: list[RoundResult] = field(default_factory=list)


def _check_sequence_length(name_or_path: str | Path, workload: Workload) -> None:
    length = max(workload.prompt_length, workload.context_length + workload.new_token_count)
    max_length = getattr(load_config(name_or_path), "max_position_embeddings", math.inf)
    if length >= max_length:
        raise ValueError(
            f"{name_or_path} requires fewer than {max_length} tokens, but prompt or context + new is {length}"
        )


def _estimate_gpu_bytes(model_names: Sequence[str | Path], token_count: int) -> int:
    """All models are loaded at the same time, each in its saved dtype."""
    directories = [resolve_model_directory(name, with_weights=True) for name in model_names]
    return sum(
        sum_file_sizes(find_weight_files(directory)) + estimate_generation_bytes(load_config(directory), token_count)
        for directory in directories
    )


def _start_worker(stack: ExitStack, name_or_path: str | Path, workload: Workload) -> _Subject:
    """Load a model in a new process, which `stack` shuts down."""
    model_directory = resolve_model_directory(name_or_path, with_weights=True)
    spawn_context = multiprocessing.get_context("spawn")
    # A first, discarded process warms the page cache and the cache of compiled kernels.
    with ProcessPoolExecutor(1, spawn_context) as warmup_worker:
        warmup_worker.submit(load_worker_model, model_directory, workload).result()
    worker = stack.enter_context(ProcessPoolExecutor(1, spawn_context))
    worker.submit(load_worker_model, model_directory, workload).result()
    return _Subject(
        name=str(name_or_path),
        run_round=lambda: worker.submit(run_worker_round).result(),
        get_statistics=lambda: worker.submit(get_worker_statistics).result(),
    )


def _summarize_speed(subject: _Subject, model_statistics: ModelStatistics | None, workload: Workload) -> Speed:
    prefill_rate = statistics.median(result.prefill_rate for result in subject.results)
    speed = Speed(
        name=subject.name,
        prefill=prefill_rate,
        decode=statistics.median(result.decode_rate for result in subject.results),
        first_token_seconds=workload.batch_size * workload.prompt_length / prefill_rate,
    )
    if model_statistics is None:
        return speed
    return replace(
        speed,
        load_seconds=model_statistics.load_seconds,
        start_seconds=model_statistics.start_seconds,
        peak_bytes=model_statistics.peak_bytes,
    )


def _run_benchmark(subjects: Sequence[_Subject], workload: Workload, round_count: int, progress: Progress) -> Benchmark:
    """Time `subjects`, of which the first is the model and the rest are its peers."""
    from bmoe_kernels.cpu import INSTRUCTION_SET, peaks  # imports Numba, which is slow

    integer_peaks = []
    memory_bandwidths = []
    for _ in progress.track_items(range(round_count), "Timing", "round"):
        for subject in subjects:
            subject.results.append(subject.run_round())
        integer_peaks.append(peaks.measure_integer_throughput())
        memory_bandwidths.append(peaks.measure_memory_bandwidth())
    integer_peak = statistics.median(integer_peaks)
    memory_bandwidth = statistics.median(memory_bandwidths)

    all_statistics = [subject.get_statistics() if subject.get_statistics else None for subject in subjects]
    speed, *peers = (_summarize_speed(*pair, workload) for pair in zip(subjects, all_statistics, strict=True))
    model_statistics = all_statistics[0]
    assert model_statistics is not None
    # Both fractions are zero for a model that does not use the integer kernels.
    prefill_fraction = speed.prefill * model_statistics.operations_per_token / integer_peak
    decode_fraction = speed.decode * model_statistics.bytes_per_token / memory_bandwidth
    experts_bandwidths = [result.experts_bandwidth for result in subjects[0].results if result.experts_bandwidth]
    return Benchmark(
        prompt=workload.prompt_length,
        new=workload.new_token_count,
        context=workload.context_length,
        batch=workload.batch_size,
        threads=workload.thread_count,
        device=str(workload.device),
        instruction_set=INSTRUCTION_SET,
        model=speed,
        peers=peers,
        prefill_ratio=speed.prefill / max(peer.prefill for peer in peers) if peers else None,
        decode_ratio=speed.decode / max(peer.decode for peer in peers) if peers else None,
        memory_bandwidth=memory_bandwidth,
        integer_peak=integer_peak,
        prefill_share=prefill_fraction or None,
        decode_share=decode_fraction if decode_fraction and workload.batch_size == 1 else None,
        experts_share=statistics.median(experts_bandwidths) / memory_bandwidth if experts_bandwidths else None,
    )


def bench(
    model: str | Path,
    against: str | Path | None = None,
    *,
    llama_bench: str | Path | Sequence[str | Path] | None = None,
    gguf: Sequence[str | Path] = (),
    prompt: int = 512,
    new: int = 64,
    context: int = 1,
    batch: int = 1,
    threads: int | None = None,
    rounds: int = 5,
    device: DeviceOption = AUTO_DEVICE,
    progress: bool = False,
) -> Benchmark:
    """Time `generate`. This spawns processes, so a script must call it under `if __name__ == "__main__"`.

    Args:
        model: A Hub repository ID or a directory. The model need not be converted.
        against: A model to compare with, which runs in its saved dtype.
        llama_bench: The `llama-bench` programs of llama.cpp or ik_llama.cpp, ideally built for this CPU. By default
            one is found on PATH.
        gguf: The files to time, each in every program that can read it.
        prompt: The number of tokens of prefill.
        new: The number of tokens to decode.
        context: The number of tokens in the cache before decoding.
        batch: The number of sequences.
        threads: The number of threads for every model. Defaults to `torch.get_num_threads()`.
        rounds: How many times each model is timed.
        device: "cpu", "cuda", "cuda:N", or "auto": a GPU if the models fit there, but the CPU with `gguf`.
        progress: Whether to show progress on stderr.

    Raises:
        ValueError: If an option is out of range, or exceeds a model's maximum sequence length.
        FileNotFoundError: If a model, a GGUF file or `llama-bench` is missing.
        RuntimeError: If `llama-bench` fails.
    """
    thread_count = torch.get_num_threads() if threads is None else threads
    for name, value in {"prompt": prompt, "new": new, "context": context}.items():
        check_integer_range(name, value, 1, _MAX_TOKEN_COUNT)
    for name, value in {"batch": batch, "threads": thread_count, "rounds": rounds}.items():
        check_integer_range(name, value, 1, _MAX_COUNT)
    peers = find_peers(to_list(llama_bench or ()), gguf, batch)
    model_names = [model] if against is None else [model, against]
    estimate_bytes = partial(_estimate_gpu_bytes, model_names, batch * max(prompt, context + new))
    choice = select_device("cpu" if gguf and device == AUTO_DEVICE else device, estimate_bytes)
    workload = Workload(
        prompt_length=prompt,
        new_token_count=new,
        context_length=context,
        batch_size=batch,
        thread_count=thread_count,
        device=choice.device,
    )
    for model_name in model_names:
        _check_sequence_length(model_name, workload)

    reporter = Progress(enabled=progress)
    reporter.print_message(choice.format_message())
    peers, peer_errors = select_runnable_peers(peers, workload)
    for error in peer_errors:
        reporter.print_message(f"Skipped: {error}")
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(thread_count)
        subjects = [
            _start_worker(stack, name, workload) for name in reporter.track_items(model_names, "Loading", "model")
        ]
        subjects += [_Subject(name=peer.name, run_round=partial(peer.run_round, workload)) for peer in peers]
        return _run_benchmark(subjects, workload, rounds, reporter)
