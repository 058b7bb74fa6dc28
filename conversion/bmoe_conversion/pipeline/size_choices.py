"""Alternatives to the requested conversion: a table of sizes for a dry run, and options that avoid a refusal."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch

from bmoe_conversion.allocation.runtime_memory import RUNTIME_BYTES, estimate_context_bytes
from bmoe_conversion.allocation.targets import DEFAULT_CONTEXT, CompressionTarget, build_allocation_problem
from bmoe_conversion.checkpoint.source import Source
from bmoe_conversion.utils.devices import CPU

from .options import ConversionOptions
from .plan import Plan, SizeChoice
from .resource_plan import build_plan, count_weights, measure_flops_per_second

#: By bits per expert weight, from the quality table in docs/benchmarks.md.
_GRANITE_PERPLEXITY_RATIOS = {3.25: 1.06, 2.3: 1.18, 1.76: 1.41}
#: The float32 FLOPs that take as long as decoding one token takes for each active weight, fitted to Granite.
_TOKEN_FLOPS = 3.3
_TOKEN_FLOPS_PER_BIT = 0.4
#: Larger than a CPU's caches.
_BANDWIDTH_TEST_BYTES = 1 << 28
_REDUCED_CALIBRATION_TOKENS = 4096


def _measure_bytes_per_second() -> float:
    values = torch.ones(_BANDWIDTH_TEST_BYTES // 4)
    start_time = time.perf_counter()
    values.sum()
    return _BANDWIDTH_TEST_BYTES / (time.perf_counter() - start_time)


def list_size_choices(source: Source, options: ConversionOptions) -> tuple[SizeChoice, ...]:
    """Estimate the model at each rate that has been measured on Granite. A dense source has no such estimates."""
    if options.experts is not None:
        return ()
    problem = build_allocation_problem(source, CompressionTarget())
    weights = count_weights(source, problem)
    context_length = options.target.context or DEFAULT_CONTEXT
    overhead_bytes = RUNTIME_BYTES + estimate_context_bytes(source.config, context_length)
    flops_per_second = measure_flops_per_second(CPU)
    bytes_per_second = _measure_bytes_per_second()
    choices = []
    for bits, perplexity_ratio in _GRANITE_PERPLEXITY_RATIOS.items():
        expert_bytes = bits * weights.experts / 8
        model_bytes = math.ceil(replace(problem, byte_limit=expert_bytes).estimate_model_bytes())
        bytes_per_token = model_bytes - expert_bytes * (weights.total - weights.active) / weights.experts
        flops_per_token = weights.active * (_TOKEN_FLOPS + _TOKEN_FLOPS_PER_BIT * bits)
        choices.append(
            SizeChoice(
                bits=bits,
                bytes=model_bytes,
                context=context_length,
                memory_bytes=model_bytes + overhead_bytes,
                tokens_per_second=min(flops_per_second / flops_per_token, bytes_per_second / bytes_per_token),
                granite_perplexity_ratio=perplexity_ratio,
            )
        )
    return tuple(choices)


def _iterate_cheaper_options(options: ConversionOptions) -> Iterator[tuple[str, ConversionOptions]]:
    """Yield options that need less memory or disk space, each with its description."""
    yield "effort=16384", replace(options, effort=16384)
    if options.experts is None:
        for bits in _GRANITE_PERPLEXITY_RATIOS:
            yield f"bits={bits}", replace(options, target=CompressionTarget(bits=bits))
    yield (
        f"effort=0 and calibration_tokens={_REDUCED_CALIBRATION_TOKENS}",
        replace(options, effort=0, calibration_tokens=_REDUCED_CALIBRATION_TOKENS),
    )


def add_suggestion_to_refusal(plan: Plan, source: Source, options: ConversionOptions) -> Plan:
    """If `plan` has a refusal, append the first cheaper options that fit this machine."""
    if plan.refusal is None:
        return plan
    suggestion = "a smaller size, less effort or less calibration text does not make it fit"
    for description, cheaper_options in _iterate_cheaper_options(options):
        with suppress(ValueError):  # the rate is below that of the smallest model
            if build_plan(source, cheaper_options).refusal is None:
                suggestion = f"it would fit with {description}"
                break
    return replace(plan, refusal=f"{plan.refusal}; {suggestion}")
