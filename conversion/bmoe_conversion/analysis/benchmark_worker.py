"""Timing one Transformers model through `generate`, in a worker process that holds nothing else."""

import time
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.generation import BaseStreamer

from bmoe_conversion.utils.devices import CPU
from bmoe_conversion.utils.modeling import generate_tokens
from bmoe_hf import OrbitExperts
from bmoe_hf.memory import get_peak_resident_bytes
from bmoe_hf.modules.experts import find_orbit_experts
from bmoe_hf.modules.quantized_linear import QuantizedLinear
from bmoe_hf.modules.substrates import SubstrateBank

from .rates import count_matrix_bytes, count_weights_by_rate

if TYPE_CHECKING:
    from bmoe_kernels.cpu import BoundExperts

_STARTUP_PROMPT_LENGTH = 16
#: The number of passes over all layers when the experts kernel is timed alone.
_KERNEL_PASS_COUNT = 32


@dataclass(frozen=True, kw_only=True)
class Workload:
    prompt_length: int  # tokens of prefill
    new_token_count: int  # tokens to decode
    context_length: int  # tokens in the cache before decoding
    batch_size: int
    thread_count: int
    device: torch.device = CPU


@dataclass(frozen=True, kw_only=True)
class RoundResult:
    prefill_rate: float  # tokens per second, for the whole batch
    decode_rate: float
    experts_bandwidth: float | None = None  # bytes of weights that the experts kernel reads per second, for one token


@dataclass(frozen=True, kw_only=True)
class ModelStatistics:
    """Startup measurements, and the work of the CPU's integer kernels for one token if experts are used evenly."""

    load_seconds: float
    start_seconds: float  # from `from_pretrained` to the first token after a short prompt
    peak_bytes: int
    bytes_per_token: float
    operations_per_token: int


class _TimestampStreamer(BaseStreamer):
    """Records when the prompt is submitted and when each token is generated."""

    def __init__(self) -> None:
        self.timestamps: list[float] = []

    def put(self, value: Tensor) -> None:
        self.timestamps.append(time.perf_counter())

    def end(self) -> None:
        pass


def _count_bytes_read(experts: OrbitExperts, expert_indices: Tensor) -> int:
    substrate_indices = experts.substrate_of[expert_indices].unique().tolist()
    total_bytes = 0
    for bank in experts.get_banks():
        matrix_bytes = count_matrix_bytes(bank)
        total_bytes += sum(matrix_bytes[index] + bank.scales[index].nbytes for index in substrate_indices)
    return total_bytes


def _count_mean_weights(bank: SubstrateBank) -> float:
    """Return the mean number of weights in a matrix of `bank` that are not pruned."""
    return count_weights_by_rate(bank)[:, 1:].sum().item() / len(bank.levels)


class ModelTimer:
    """Loads a model, and times it on `workload`."""

    def __init__(self, model_directory: Path, workload: Workload) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        torch.set_num_threads(workload.thread_count)
        self.workload = workload
        self.generator = torch.Generator().manual_seed(0)
        start_time = time.perf_counter()
        self.model = AutoModelForCausalLM.from_pretrained(model_directory, trust_remote_code=False)
        torch.nn.Module.to(self.model, workload.device)
        self.load_seconds = time.perf_counter() - start_time
        self._time_generation(min(_STARTUP_PROMPT_LENGTH, workload.prompt_length), new_token_count=1, batch_size=1)
        self.start_seconds = time.perf_counter() - start_time
        self.expert_modules = list(find_orbit_experts(self.model).values())
        self.top_k = getattr(self.model.config, "num_experts_per_tok", 1)

    def _time_generation(self, prompt_length: int, new_token_count: int, batch_size: int) -> list[float]:
        """Return the seconds from the call of `generate` to each new token. The prompt is random, as in llama-bench."""
        input_ids = torch.randint(self.model.config.vocab_size, (batch_size, prompt_length), generator=self.generator)
        input_ids = input_ids.to(self.workload.device)
        streamer = _TimestampStreamer()
        start_time = time.perf_counter()
        generate_tokens(
            self.model,
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            streamer=streamer,
            do_sample=False,
            num_beams=1,
            eos_token_id=None,
            max_new_tokens=new_token_count,
        )
        return [timestamp - start_time for timestamp in streamer.timestamps[1:]]

    @torch.no_grad()
    def _measure_experts_bandwidth(self) -> float | None:
        """Return the bytes per second that the experts kernel reads, or None if it does not run this model."""
        calls_by_layer = []
        live_tensors = []  # the calls hold only their addresses
        total_bytes = 0
        for experts in self.expert_modules:
            hidden_states = torch.randn(1, experts.hidden_size)
            routing_weights = torch.ones(1, self.top_k)
            router_scores = torch.rand(_KERNEL_PASS_COUNT, 1, experts.num_experts, generator=self.generator)
            indices_by_pass = router_scores.topk(self.top_k).indices
            experts(hidden_states, indices_by_pass[0], routing_weights)  # binds the kernel
            kernel = cast("BoundExperts | None", experts.get_bound_kernel(hidden_states))
            if kernel is None:
                return None
            output = kernel(hidden_states, indices_by_pass[0], routing_weights)
            live_tensors.append((hidden_states, indices_by_pass, routing_weights, output))
            layer_calls = []
            for expert_indices in indices_by_pass:
                addresses = [tensor.data_ptr() for tensor in (hidden_states, expert_indices, routing_weights, output)]
                layer_calls.append(partial(kernel.launch_on_addresses, 1, self.top_k, *addresses))
                total_bytes += _count_bytes_read(experts, expert_indices)
            calls_by_layer.append(layer_calls)
        if not calls_by_layer:
            return None

        # The layers are interleaved as in decoding, so that the weights come from memory and not from the CPU cache.
        calls = list(chain.from_iterable(zip(*calls_by_layer, strict=True)))
        start_time = time.perf_counter()
        for call in calls:
            call()
        return total_bytes / (time.perf_counter() - start_time)

    def run_round(self) -> RoundResult:
        workload = self.workload
        (prefill_seconds,) = self._time_generation(workload.prompt_length, 1, workload.batch_size)
        token_times = self._time_generation(workload.context_length, workload.new_token_count + 1, workload.batch_size)
        return RoundResult(
            prefill_rate=workload.batch_size * workload.prompt_length / prefill_seconds,
            decode_rate=workload.batch_size * workload.new_token_count / (token_times[-1] - token_times[0]),
            experts_bandwidth=self._measure_experts_bandwidth() if workload.device.type == "cpu" else None,
        )

    def get_statistics(self) -> ModelStatistics:
        linears = [module for module in self.model.modules() if isinstance(module, QuantizedLinear)]
        head = self.model.get_output_embeddings()
        bytes_per_token = float(sum(sum(count_matrix_bytes(linear.substrates)) for linear in linears))
        # In prefill, the head runs only on the last token.
        weights_per_token = sum(_count_mean_weights(linear.substrates) for linear in linears if linear is not head)
        for experts in self.expert_modules:
            for bank in experts.get_banks():
                bytes_per_token += sum(count_matrix_bytes(bank)) * min(self.top_k / len(bank.levels), 1)
                weights_per_token += self.top_k * _count_mean_weights(bank)
        if self.workload.device.type != "cpu":
            bytes_per_token = weights_per_token = 0
        return ModelStatistics(
            load_seconds=self.load_seconds,
            start_seconds=self.start_seconds,
            peak_bytes=get_peak_resident_bytes(),
            bytes_per_token=bytes_per_token,
            operations_per_token=round(2 * weights_per_token),
        )


# The entry points of a worker process, and the timer that persists between calls.
_timer: ModelTimer


def load_worker_model(model_directory: Path, workload: Workload) -> None:
    global _timer
    _timer = ModelTimer(model_directory, workload)


def run_worker_round() -> RoundResult:
    return _timer.run_round()


def get_worker_statistics() -> ModelStatistics:
    return _timer.get_statistics()
