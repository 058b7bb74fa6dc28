"""Timing GGUF files with the `llama-bench` program of llama.cpp or ik_llama.cpp."""

import json
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .benchmark_worker import RoundResult, Workload

#: More than any model has, which puts the whole model on the GPU.
_ALL_LAYERS = 1024


@dataclass(frozen=True, kw_only=True)
class LlamaBenchPeer:
    """One GGUF file in one program."""

    program: str
    is_ik_fork: bool
    gguf_path: Path

    @property
    def name(self) -> str:
        return f"{'ik_llama.cpp' if self.is_ik_fork else 'llama.cpp'} {self.gguf_path.name}"

    def _measure_rate(self, workload: Workload, *options: str | int) -> float:
        gpu_layer_count = 0 if workload.device.type == "cpu" else _ALL_LAYERS
        arguments = ["-m", self.gguf_path, "-t", workload.thread_count, "-ngl", gpu_layer_count, "-r", 1, "-o", "json"]
        if self.is_ik_fork and not gpu_layer_count:
            arguments += ["-rtr", 1]  # repacks the weights for its fastest CPU kernels
        process = _run_program(self.program, *arguments, *options)
        try:
            return float(json.loads(process.stdout)[0]["avg_ts"])
        except (ValueError, LookupError, TypeError):
            reason = process.stderr.strip().rpartition("\n")[2] or "it printed no results"
            raise RuntimeError(f"{self.program} could not time {self.gguf_path}: {reason}") from None

    def run_round(self, workload: Workload) -> RoundResult:
        """Time prefill and decoding. Raises `RuntimeError` if the program fails."""
        depth = workload.context_length - 1
        if self.is_ik_fork:
            decoding_options = ["-n", "0", "-gp", f"{depth},{workload.new_token_count}"]
        else:
            decoding_options = ["-n", str(workload.new_token_count), "-d", str(depth)]
        return RoundResult(
            prefill_rate=self._measure_rate(workload, "-p", workload.prompt_length, "-n", 0),
            decode_rate=self._measure_rate(workload, "-p", 0, *decoding_options),
        )


def _run_program(program: str, *arguments: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, errors="replace")


def find_peers(
    program_names: Sequence[str | Path], gguf_paths: Sequence[str | Path], batch_size: int
) -> list[LlamaBenchPeer]:
    """Validate the llama.cpp options of `bench`, and return each file in each program.

    Raises:
        ValueError: If there are programs but no files, or `batch_size` is not 1.
        FileNotFoundError: If a program or a file is missing.
    """
    if not gguf_paths:
        if program_names:
            raise ValueError(f"llama_bench={program_names[0]} requires GGUF files; pass one or more with --gguf")
        return []
    if batch_size > 1:
        raise ValueError(f"gguf requires batch=1, because llama-bench times one sequence; got batch={batch_size}")
    peers = []
    for program_name in program_names or ["llama-bench"]:
        program = shutil.which(program_name)
        if program is None:
            raise FileNotFoundError(f"there is no program {program_name}; pass its path with --llama-bench")
        is_ik_fork = "--run-time-repack" in _run_program(program, "--help").stdout
        peers += [LlamaBenchPeer(program=program, is_ik_fork=is_ik_fork, gguf_path=Path(path)) for path in gguf_paths]
    for path in gguf_paths:
        if not Path(path).is_file():
            raise FileNotFoundError(f"there is no file {path}")
    return peers


def select_runnable_peers(
    peers: Sequence[LlamaBenchPeer], workload: Workload
) -> tuple[list[LlamaBenchPeer], list[RuntimeError]]:
    """Return the peers that can run one token, and the errors of the others. Each program has types of its own.

    Raises:
        RuntimeError: If a file runs in no program, or a program runs no file.
    """
    runnable_peers = []
    errors = {}
    for peer in peers:
        try:
            peer.run_round(replace(workload, prompt_length=1, new_token_count=1, context_length=1))
        except RuntimeError as error:
            errors[peer] = error
        else:
            runnable_peers.append(peer)
    runnable_paths = {peer.gguf_path for peer in runnable_peers}
    runnable_programs = {peer.program for peer in runnable_peers}
    for peer, peer_error in errors.items():
        if peer.gguf_path not in runnable_paths or peer.program not in runnable_programs:
            raise peer_error
    return runnable_peers, list(errors.values())
