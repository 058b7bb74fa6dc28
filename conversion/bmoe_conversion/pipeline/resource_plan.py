"""Estimates of a conversion's time, memory and disk space from the config alone, fitted to Granite and Mixtral."""

import math
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from bmoe_conversion.allocation.runtime_memory import RUNTIME_BYTES, estimate_activation_count, estimate_kv_cache_bytes
from bmoe_conversion.allocation.targets import AllocationProblem, build_allocation_problem
from bmoe_conversion.analysis.inspection import inspect
from bmoe_conversion.calibration.activations import BATCH_TOKENS
from bmoe_conversion.calibration.sampling import SAMPLING_BATCH_SIZE
from bmoe_conversion.calibration.teacher import (
    HELD_OUT_RATIO,
    CalibrationConfig,
    count_sensitivity_tokens,
)
from bmoe_conversion.checkpoint.resolve import sum_file_sizes
from bmoe_conversion.checkpoint.source import Source
from bmoe_conversion.checkpoint.writer import get_work_directory
from bmoe_conversion.distillation.effort import Effort
from bmoe_conversion.distillation.memory import DistillationMode, estimate_distillation_bytes, select_distillation_mode
from bmoe_conversion.quantization.hessian import get_block_size
from bmoe_conversion.utils.devices import AUTO_DEVICE, CPU, DeviceChoice, is_distributed_launch, resolve_device
from bmoe_conversion.utils.distributed import count_processes_on_device
from bmoe_conversion.utils.modeling import MAX_WINDOW_LENGTH, get_layers, get_top_k
from bmoe_hf.memory import get_free_bytes
from bmoe_kernels import get_host_backend

from .options import ConversionOptions
from .plan import Plan, Stage, format_gigabytes

#: Calibration data for a source that is too large to generate its own: web pages, chat, code and mathematics.
FALLBACK_DATASETS = (
    "allenai/c4:en",
    "HuggingFaceH4/ultrachat_200k::train_sft",
    "codeparrot/codeparrot-clean-valid",
    "open-web-math/open-web-math",
)
#: Work is expressed as the number of float32 FLOPs that take the same time. Per weight:
_INT8_LOAD_FLOPS = 700
_QUANTIZATION_FLOPS = 12700
#: Per token and active weight:
_INT8_FORWARD_FLOPS = 0.8
_DECODING_FLOPS = 0.8
_CALIBRATION_FLOPS = 2.6
_TRAINING_FLOPS = 2.3
_LOW_MEMORY_TRAINING_FLOPS = 3.2
#: Without an int8 dot product instruction, sampling, forward passes and training take this many times longer.
_EMULATED_DOT_PRODUCT_FACTOR = 2
_INSTRUCTION_SETS_WITHOUT_DOT_PRODUCT = ("avx2", "portable")
#: About this fraction of the work on a CPU is Python and small operations, which do not use further threads.
_SERIAL_FRACTION = 0.1


def measure_flops_per_second(device: torch.device) -> float:
    matrix = torch.ones(768, 768, device=device)
    durations = []
    for _ in range(3):
        start_time = time.perf_counter()
        (matrix @ matrix)[0, 0].item()  # `item` waits for a GPU
        durations.append(time.perf_counter() - start_time)
    return 2 * len(matrix) ** 3 / min(durations)


@dataclass(frozen=True, kw_only=True)
class _FileSystem:
    device_id: int
    free_bytes: int

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Return the file system that `path` is on, or will be created on."""
        path = path.absolute()
        existing_path = next(candidate for candidate in (path, *path.parents) if candidate.exists())
        return cls(device_id=existing_path.stat().st_dev, free_bytes=shutil.disk_usage(existing_path).free)


def plan_distillation(source: Source, model_directory: Path) -> DistillationMode | None:
    """Return how the model in `model_directory` can be distilled in the memory that is free now, if at all."""
    model_bytes = sum(inspect(model_directory).memory_bytes.values())
    return select_distillation_mode(source.config, model_bytes, source.device, get_free_bytes(source.device))


@dataclass(frozen=True, kw_only=True)
class WeightCounts:
    total: int
    experts: int
    active: int  # that one token uses
    embedding_and_head: int
    layer_experts: int  # in the layer that has the most
    layer_backbone: int  # the largest layer's total, minus `layer_experts`


def count_weights(source: Source, problem: AllocationProblem) -> WeightCounts:
    meta_model = source.build_moe_meta_model()
    total = sum(parameter.numel() for parameter in meta_model.parameters())
    layer_totals = [sum(parameter.numel() for parameter in layer.parameters()) for layer in get_layers(meta_model)]
    shapes = problem.list_expert_shapes()
    experts = sum(shape.numel() for shape in shapes)
    active_experts = sum(min(get_top_k(source.config), shape[0]) * shape[1:].numel() for shape in shapes)
    layer_experts = max(allocator.expert_weight_count for allocator in problem.allocators)
    return WeightCounts(
        total=total,
        experts=experts,
        active=total - experts + active_experts,
        embedding_and_head=total - sum(layer_totals),
        layer_experts=layer_experts,
        layer_backbone=max(layer_totals) - layer_experts,
    )


class _ResourceEstimator:
    """Estimates each stage. The numeric coefficients are bytes or FLOPs per element, fitted to measurements."""

    def __init__(
        self,
        source: Source,
        problem: AllocationProblem,
        calibration: CalibrationConfig,
        effort: Effort,
        device: torch.device,
    ) -> None:
        self.source = source
        self.device = device
        self.problem = problem
        self.calibration = calibration
        self.effort = effort
        self.weights = count_weights(source, problem)
        self.file_bytes = problem.estimate_model_bytes()
        self.free_memory_bytes = get_free_bytes(device)
        thread_count = torch.get_num_threads() if device == CPU else 1
        self.flops_per_second = measure_flops_per_second(device) / (1 + _SERIAL_FRACTION * (thread_count - 1))
        instruction_set = getattr(get_host_backend(), "INSTRUCTION_SET", None) if device == CPU else None
        is_emulated = instruction_set in _INSTRUCTION_SETS_WITHOUT_DOT_PRODUCT
        self.int8_cost_factor = _EMULATED_DOT_PRODUCT_FACTOR if is_emulated else 1

        held_out_tokens = calibration.calibration_tokens // HELD_OUT_RATIO
        self.total_tokens = max(calibration.calibration_tokens, calibration.training_tokens) + held_out_tokens
        self.sensitivity_tokens = count_sensitivity_tokens(calibration.calibration_tokens)
        self.hidden_state_bytes = 8 * self.total_tokens * source.config.hidden_size
        #: What stays in memory during a pass over the layers.
        self.resident_bytes = RUNTIME_BYTES + 4 * self.weights.embedding_and_head + self.hidden_state_bytes
        self.layer_backbone_bytes = 5 * self.weights.layer_backbone
        layer_bytes = 2 * source.expert_itemsize * self.weights.layer_experts + self.layer_backbone_bytes
        #: While a layer loads, or the embedding and the head are converted from 16 bits.
        self.layer_loading_bytes = max(layer_bytes, 2 * self.weights.embedding_and_head)

    def fits_in_memory(self, memory_bytes: float) -> bool:
        return memory_bytes <= self.free_memory_bytes + RUNTIME_BYTES  # this process has already loaded its runtime

    def _build_stage(self, name: str, flops: float, memory_bytes: float) -> Stage:
        return Stage(name, seconds=flops / self.flops_per_second, memory_bytes=int(memory_bytes))

    def _build_optional_stage(self, name: str, flops: float, memory_bytes: float, skip_reason: str | None) -> Stage:
        """Build a stage that is skipped for `skip_reason`, or else if it does not fit in memory."""
        if skip_reason is None and not self.fits_in_memory(memory_bytes):
            skip_reason = f"it needs {format_gigabytes(memory_bytes)} of memory"
        if skip_reason is None:
            return self._build_stage(name, flops, memory_bytes)
        return Stage(name, seconds=0.0, memory_bytes=int(memory_bytes), left_out=skip_reason)

    def estimate_sampling(self) -> Stage:
        cached_tokens = min(self.total_tokens, SAMPLING_BATCH_SIZE * MAX_WINDOW_LENGTH)
        kv_cache_bytes = estimate_kv_cache_bytes(self.source.config) * cached_tokens
        decoding_flops = self.int8_cost_factor * _DECODING_FLOPS * self.weights.active * self.total_tokens
        return self._build_optional_stage(
            "Sampling text",
            flops=_INT8_LOAD_FLOPS * self.weights.total + decoding_flops,
            memory_bytes=RUNTIME_BYTES + self.weights.total + max(self.layer_loading_bytes, kv_cache_bytes),
            skip_reason="data is given" if self.calibration.data else None,
        )

    def estimate_calibration(self) -> Stage:
        flops_per_active_weight = (
            self.int8_cost_factor * _INT8_FORWARD_FLOPS * self.total_tokens
            + self.int8_cost_factor * _TRAINING_FLOPS * self.sensitivity_tokens
            + 2 * self.calibration.calibration_tokens / HELD_OUT_RATIO  # held-out tokens run in float32
        )
        batch_bytes = 8 * min(BATCH_TOKENS, self.total_tokens) * estimate_activation_count(self.source.config)
        layer_bytes = 3 * self.weights.layer_experts + self.layer_backbone_bytes + batch_bytes
        return self._build_stage(
            "Calibrating",
            flops=3 * _INT8_LOAD_FLOPS * self.weights.total + self.weights.active * flops_per_active_weight,
            memory_bytes=self.resident_bytes + max(self.layer_loading_bytes, layer_bytes),
        )

    def estimate_quantization(self) -> Stage:
        source = self.source
        config = source.config
        shapes = self.problem.list_expert_shapes()
        calibration_tokens = self.calibration.calibration_tokens
        intermediate_size = max(expert_config["intermediate_size"] for expert_config in source.expert_configs.values())

        weight_bytes = (source.expert_itemsize + 0.6) * self.weights.layer_experts + self.layer_backbone_bytes
        gptq_bytes = 44 * max(shape[1:].numel() for shape in shapes) * count_processes_on_device(self.device)
        activation_bytes = calibration_tokens * (20 * config.hidden_size + 2 * get_top_k(config) * intermediate_size)
        head_bytes = 12 * config.hidden_size * config.vocab_size
        peak_bytes = max(self.layer_loading_bytes, weight_bytes + gptq_bytes + activation_bytes, head_bytes)

        weight_flops = (_INT8_LOAD_FLOPS + _QUANTIZATION_FLOPS) * self.weights.total
        gptq_flops = 3 * sum(shape.numel() * get_block_size(shape[2]) for shape in shapes)
        activation_flops = _CALIBRATION_FLOPS * self.weights.active * calibration_tokens
        return self._build_stage(
            "Quantizing",
            flops=weight_flops + gptq_flops + activation_flops,
            memory_bytes=self.resident_bytes + peak_bytes,
        )

    def estimate_distillation(self) -> Stage:
        config = self.source.config
        mode = select_distillation_mode(config, self.file_bytes, self.device, self.free_memory_bytes)
        mode = mode or DistillationMode.LOW_MEMORY
        if self.effort.minutes:
            flops = 60 * self.effort.minutes * self.flops_per_second
        else:
            flops_per_weight = _TRAINING_FLOPS if mode is DistillationMode.FAST else _LOW_MEMORY_TRAINING_FLOPS
            flops = self.int8_cost_factor * flops_per_weight * self.weights.active * self.effort.tokens
        return self._build_optional_stage(
            "Distilling",
            flops=flops,
            memory_bytes=RUNTIME_BYTES + estimate_distillation_bytes(config, self.file_bytes, self.device, mode),
            skip_reason=None if self.effort.tokens else "effort is 0",
        )

    def estimate_host_bytes(self) -> int:
        """Estimate the host's share on a GPU: the teacher's outputs, and a layer or the head while it loads."""
        transfer_bytes = max(self.layer_loading_bytes, 4 * self.weights.embedding_and_head)
        return int(RUNTIME_BYTES + self.hidden_state_bytes + transfer_bytes)

    def estimate_disk_bytes(self) -> int:
        """Estimate the output plus the resume store, which holds the quantized head and hidden states."""
        bytes_per_channel = 10 * self.total_tokens + 2 * self.sensitivity_tokens * (self.source.num_layers + 1)
        hidden_state_bytes = self.source.config.hidden_size * bytes_per_channel
        return math.ceil(self.file_bytes + self.weights.embedding_and_head + hidden_state_bytes)


def _check_memory(estimator: _ResourceEstimator, memory_bytes: int) -> str | None:
    """Return why `memory_bytes` do not fit, or None if they do."""
    if estimator.fits_in_memory(memory_bytes):
        return None
    return (
        f"it needs about {format_gigabytes(memory_bytes)} of memory, "
        f"and {format_gigabytes(estimator.free_memory_bytes)} are free"
    )


def _check_host_memory(host_bytes: int) -> str | None:
    """Return why `host_bytes` do not fit beside a conversion on a GPU, or None if they do."""
    free_bytes = get_free_bytes(CPU)
    if host_bytes <= free_bytes + RUNTIME_BYTES:
        return None
    return f"it needs about {format_gigabytes(host_bytes)} of host memory, and {format_gigabytes(free_bytes)} are free"


def _check_disk(source: Source, output_directory: Path, output_bytes: int, download_bytes: int) -> str | None:
    """Return why the output or the download does not fit on disk, or None if both do."""
    output_system = _FileSystem.from_path(output_directory)
    cache_system = _FileSystem.from_path(source.directory)
    required_bytes = output_bytes
    if cache_system.device_id == output_system.device_id:
        required_bytes += download_bytes
    if required_bytes > output_system.free_bytes:
        return (
            f"it needs about {format_gigabytes(required_bytes)} of disk for {output_directory}, "
            f"and {format_gigabytes(output_system.free_bytes)} are free"
        )
    if download_bytes > cache_system.free_bytes:
        return (
            f"its download takes {format_gigabytes(download_bytes)}, "
            f"and the Hub cache has {format_gigabytes(cache_system.free_bytes)} free"
        )
    return None


def _build_device_plan(
    source: Source, options: ConversionOptions, problem: AllocationProblem, choice: DeviceChoice
) -> Plan:
    calibration = options.build_calibration_config(source)
    estimator = _ResourceEstimator(source, problem, calibration, options.distillation_effort, choice.device)
    sampling_stage = estimator.estimate_sampling()
    stages = [
        sampling_stage,
        estimator.estimate_calibration(),
        estimator.estimate_quantization(),
        estimator.estimate_distillation(),
    ]
    dataset_names = [str(name) for name in calibration.data]
    if sampling_stage.left_out and not dataset_names:
        dataset_names = list(FALLBACK_DATASETS)

    memory_bytes = max(stage.memory_bytes for stage in stages if not stage.left_out)
    disk_bytes = estimator.estimate_disk_bytes()
    download_bytes = source.estimate_download_bytes(estimator.weights.total)
    work_directory = get_work_directory(options.output_directory)
    resumed_bytes = sum_file_sizes(path for path in work_directory.rglob("*") if path.is_file())
    host_bytes = None if choice.device == CPU else estimator.estimate_host_bytes()
    refusal = _check_memory(estimator, memory_bytes)
    if refusal is None and host_bytes is not None:
        refusal = _check_host_memory(host_bytes)
    if refusal is None:
        refusal = _check_disk(source, options.output_directory, disk_bytes - resumed_bytes, download_bytes)
    return Plan(
        architecture=source.config.model_type,
        layers=source.num_layers,
        weights=estimator.weights.total,
        bytes=int(estimator.file_bytes),
        text=dataset_names,
        stages=stages,
        seconds=sum(stage.seconds for stage in stages),
        memory_bytes=memory_bytes,
        free_memory_bytes=estimator.free_memory_bytes,
        disk_bytes=disk_bytes,
        free_disk_bytes=_FileSystem.from_path(options.output_directory).free_bytes,
        download_bytes=download_bytes,
        refusal=refusal,
        device=str(choice.device),
        device_reason=choice.reason,
        host_memory_bytes=host_bytes,
    )


def _count_runnable_stages(plan: Plan) -> int:
    return 0 if plan.refusal else sum(not stage.left_out for stage in plan.stages)


def build_plan(source: Source, options: ConversionOptions) -> Plan:
    """Estimate the conversion of `source`, which need not be open, and choose its device.

    Raises:
        ValueError: If the target is malformed or below the smallest model. A lack of resources is not an exception,
            but is reported in `Plan.refusal`.
    """
    problem = build_allocation_problem(source, options.target)
    choice = resolve_device(options.device)
    plan = _build_device_plan(source, options, problem, choice)
    if choice.device == CPU or options.device != AUTO_DEVICE or is_distributed_launch():
        return plan
    cpu_choice = DeviceChoice(
        CPU, f"the {format_gigabytes(plan.free_memory_bytes)} free on {plan.device} do not hold every stage"
    )
    return max(plan, _build_device_plan(source, options, problem, cpu_choice), key=_count_runnable_stages)
