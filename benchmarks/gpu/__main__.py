"""Check the Triton kernels against the reference, then time an experts block against Transformers' experts.

python -m benchmarks.gpu
"""

import argparse
import math
import time
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec

import torch
from torch import nn

from .. import shapes
from ..modules import count_min_traffic_bytes, make_gpu_inference_experts, make_orbit_experts
from ..shapes import Batch, BlockShape, make_random_batch
from . import baselines
from .correctness import check_against_reference
from .environment import describe_environment, select_benchmark_device
from .timing import Workload, get_peak_throughput, measure_seconds, measure_workload

#: The other libraries autotune for a long time, so none of their measurements starts later than this.
_LIBRARY_DEADLINE_SECONDS = 330


def _print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _print_table_header(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    _print_row(*columns)
    _print_row(*["---"] * len(columns))


def _format_microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f}"


def _format_percentage(fraction: float) -> str:
    return "unknown" if math.isnan(fraction) else f"{fraction:.1%}"


def _format_speedup(seconds: float, baseline_seconds: float) -> str:
    return f"{baseline_seconds / seconds:.2f}x"


@torch.no_grad()
def _benchmark_inference(shape: BlockShape, token_counts: Sequence[int], device: torch.device) -> dict[int, float]:
    """Print a table row for each of `token_counts`, and return the block's seconds by token count."""
    module = make_gpu_inference_experts(shape, device)
    baseline_module = baselines.make_transformers_experts(shape, device)
    peak = get_peak_throughput(device)
    seconds_by_token_count = {}
    for token_count in token_counts:
        batch = make_random_batch(shape, token_count, device)
        measurement = measure_workload("triton", partial(module, *batch), device)
        if device.type == "cuda" and not measurement.uses_graph:
            raise SystemExit("the block synchronized with the GPU, so a CUDA graph cannot capture it")
        eager_seconds = measure_seconds(partial(module, *batch), device)
        baseline = baselines.measure_fastest_baseline(baseline_module, batch, partial(baseline_module, *batch), device)
        _print_row(
            shape.name,
            token_count,
            _format_microseconds(measurement.seconds),
            _format_microseconds(eager_seconds),
            _format_microseconds(baseline.seconds),
            baseline.label,
            _format_speedup(measurement.seconds, baseline.seconds),
            _format_percentage(count_min_traffic_bytes(module, batch) / measurement.seconds / peak.bytes),
            _format_percentage(shapes.count_operations(shape, token_count) / measurement.seconds / peak.operations),
        )
        seconds_by_token_count[token_count] = measurement.seconds
    return seconds_by_token_count


def _make_training_step(module: nn.Module, batch: Batch, use_optimizer: bool) -> Workload:
    x = batch.x.clone().requires_grad_()
    routing_weights = batch.routing_weights.clone().requires_grad_()
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-6, fused=True, capturable=x.is_cuda)

    def run_step() -> None:
        optimizer.zero_grad()
        x.grad = None
        routing_weights.grad = None
        module(x, batch.expert_index, routing_weights).backward(batch.x)
        if use_optimizer:
            optimizer.step()

    return run_step


def _benchmark_training(shape: BlockShape, token_count: int, device: torch.device) -> None:
    module = make_orbit_experts(shape, device, packed=False)
    baseline_module = baselines.make_transformers_experts(shape, device)
    batch = make_random_batch(shape, token_count, device)
    for step_name, use_optimizer in (("forward and backward", False), ("with AdamW", True)):
        measurement = measure_workload("triton", _make_training_step(module, batch, use_optimizer), device)
        baseline = baselines.measure_fastest_baseline(
            baseline_module, batch, _make_training_step(baseline_module, batch, use_optimizer), device
        )
        _print_row(
            shape.name,
            token_count,
            step_name,
            _format_microseconds(measurement.seconds),
            measurement.label,
            _format_microseconds(baseline.seconds),
            baseline.label,
            _format_speedup(measurement.seconds, baseline.seconds),
        )


@torch.no_grad()
def _benchmark_library(
    library: str, shape: BlockShape, seconds_by_token_count: dict[int, float], device: torch.device, deadline: float
) -> None:
    library_experts = None
    for token_count, seconds in seconds_by_token_count.items():
        cells = ["timed out", ""]
        if time.monotonic() < deadline:
            try:
                if library_experts is None:
                    library_experts = baselines.LibraryExperts(library, shape, device)
                workload = library_experts.make_workload(make_random_batch(shape, token_count, device))
                library_seconds = measure_workload(library, workload, device).seconds
                cells = [_format_microseconds(library_seconds), _format_speedup(seconds, library_seconds)]
            except Exception as error:  # A failure in another library must not lose the rest of the table.
                cells = [f"failed: {type(error).__name__}", ""]
        _print_row(shape.name, token_count, library, *cells)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="small shapes, which also run under TRITON_INTERPRET=1")
    tiny = parser.parse_args(argv).tiny
    start = time.monotonic()
    device = select_benchmark_device(tiny, parser.error)
    print(f"{describe_environment(device)}\n")

    torch.manual_seed(0)
    block_shapes = shapes.TINY_SHAPES if tiny else shapes.SHAPES
    token_counts = shapes.TINY_TOKEN_COUNTS if tiny else shapes.TOKEN_COUNTS
    for shape in block_shapes:
        check_against_reference(shape, token_counts, device)

    baseline_columns = ("bfloat16, µs", "Baseline", "Speedup")
    _print_table_header(
        "Inference", "Shape", "Tokens", "bmoe, µs", "Without a graph, µs", *baseline_columns, "Bandwidth", "int8 peak"
    )
    inference_seconds = {shape: _benchmark_inference(shape, token_counts, device) for shape in block_shapes}

    _print_table_header("Training", "Shape", "Tokens", "Step", "bmoe, µs", "Mode", *baseline_columns)
    _benchmark_training(block_shapes[-1], token_counts[-1], device)

    libraries = [library for library in baselines.LINEAR_FACTORIES if find_spec(library)]
    if libraries:
        _print_table_header("Other libraries", "Shape", "Tokens", "Library", "Library, µs", "Speedup")
    for library in libraries:
        for shape in block_shapes:
            _benchmark_library(library, shape, inference_seconds[shape], device, start + _LIBRARY_DEADLINE_SECONDS)
    print(f"\nFinished in {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    main()
