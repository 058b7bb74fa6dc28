"""Run the GPU tests, time blocks and a whole model against Transformers in bfloat16, and write one Markdown table.

python -m benchmarks.gpu.check
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from .. import shapes
from ..modules import make_gpu_inference_experts
from . import whole_model
from .baselines import make_transformers_experts, measure_fastest_baseline
from .correctness import check_against_reference
from .environment import describe_environment, select_benchmark_device
from .jobs import Job, Row, run_jobs
from .timing import measure_workload

_WARMUP_SECONDS = 420
_TOTAL_SECONDS = 510
_TEST_PATH = "tests/kernels/triton"


def _run_tests() -> Iterator[Row | None]:
    """Nothing here is timed, so all of it runs during the warm-up."""
    command = [sys.executable, "-m", "pytest", "--quiet", _TEST_PATH]
    if find_spec("xdist"):
        command += ["--numprocesses", str(max((os.cpu_count() or 1) // 2, 1))]
    # The timeout is shorter than the job's, which would leave pytest running.
    process = subprocess.run(command, capture_output=True, text=True, timeout=_WARMUP_SECONDS - 30)
    if process.returncode:
        print(process.stdout, process.stderr, file=sys.stderr)
    yield Row(_TEST_PATH, note=process.stdout.strip().rpartition("\n")[2], is_failure=process.returncode != 0)
    yield None


@torch.no_grad()
def measure_block(shape: shapes.BlockShape, token_counts: Sequence[int], device: torch.device) -> Iterator[Row | None]:
    with torch.enable_grad():
        check_against_reference(shape, token_counts, device)
    torch.cuda.empty_cache()
    yield None
    module = make_gpu_inference_experts(shape, device)
    baseline_module = make_transformers_experts(shape, device)
    for token_count in token_counts:
        batch = shapes.make_random_batch(shape, token_count, device)
        measurement = measure_workload("triton", partial(module, *batch), device)
        baseline = measure_fastest_baseline(baseline_module, batch, partial(baseline_module, *batch), device)
        note = f"{measurement.label}; {baseline.label}"
        yield Row(f"{shape.name} block, {token_count} tokens", measurement.seconds, baseline.seconds, note)


def format_table(rows: Iterable[Row]) -> str:
    """Return the Markdown table, with one line for all rows of the same name."""
    rows_by_name: dict[str, list[Row]] = {}
    for row in rows:
        rows_by_name.setdefault(row.name, []).append(row)
    lines = [["Check", "bmoe, ms", "bfloat16, ms", "Speedup", "Note"], ["---"] * 5]
    for name, parts in rows_by_name.items():
        seconds = next((part.seconds for part in parts if part.seconds), None)
        baseline_seconds = next((part.baseline_seconds for part in parts if part.baseline_seconds), None)
        times = [f"{value * 1e3:,.3f}" if value else "" for value in (seconds, baseline_seconds)]
        speedup = f"{baseline_seconds / seconds:.2f}x" if seconds and baseline_seconds else ""
        notes = [f"**failed**: {part.note}" if part.is_failure else part.note for part in parts if part.note]
        lines.append([name, *times, speedup, "; ".join(notes).replace("|", "\\|")])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _list_jobs(device: torch.device, work_directory: Path) -> dict[str, Job]:
    jobs: dict[str, Job] = {_TEST_PATH: _run_tests}
    for shape in shapes.SHAPES:
        jobs[f"{shape.name} block"] = partial(measure_block, shape, shapes.TOKEN_COUNTS, device)
    size = whole_model.GRANITE
    jobs["Converted model"] = partial(whole_model.measure_converted_model, size, device)
    jobs["bfloat16 model"] = partial(whole_model.measure_source_model, size, device)
    jobs["Conversion"] = partial(whole_model.measure_conversion, size, device, work_directory)
    return jobs


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.check", description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, default=Path("build/gpu-check.md"), help="the file for the table")
    output_path = parser.parse_args(argv).output
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    start = time.monotonic()
    device = select_benchmark_device(tiny=False, exit_with_error=parser.error)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["OMP_NUM_THREADS"] = "1"  # The jobs run concurrently.
    with tempfile.TemporaryDirectory() as work_directory:
        rows = list(run_jobs(_list_jobs(device, Path(work_directory)), _WARMUP_SECONDS, _TOTAL_SECONDS))
    report = f"{describe_environment(device)}; {time.monotonic() - start:.0f} s\n\n{format_table(rows)}\n"
    output_path.write_text(report, encoding="utf-8")
    print(report, end="")
    return int(any(row.is_failure for row in rows))


if __name__ == "__main__":
    sys.exit(main())
