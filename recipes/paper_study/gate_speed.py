"""The CPU time of inference with softmax routing and with the sparse gate, on packed models with random weights."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import TypedDict

import torch
from torch import Tensor
from transformers import set_seed

from bmoe_conversion.training.settings import build_pretraining_config
from bmoe_hf import ButterflyMoeForCausalLM, Gate
from bmoe_hf.routing.margin import MarginSelector
from command_line import Config

from . import variants

_BISECTION_STEPS = 10
_MAX_MARGIN = 4.0


class GateSpeed(TypedDict):
    """One variant's measurements. Speeds are medians, in tokens per second of CPU time."""

    variant: str
    active_experts: float
    prefill: float
    decode: float


def _measure_active_experts(model: ButterflyMoeForCausalLM, input_ids: Tensor) -> float:
    decisions = torch.stack(model(input_ids, output_gate_decisions=True, logits_to_keep=1).gate_decisions)
    return (decisions == Gate.ACTIVATE).sum(dim=-1).float().mean().item()


def _calibrate_margins(model: ButterflyMoeForCausalLM, input_ids: Tensor, target: float) -> None:
    """Set all margins to the one value that gives `target` active experts on `input_ids`, in place of training."""
    margins = [module.margin for module in model.modules() if isinstance(module, MarginSelector)]
    low = 0.0
    high = _MAX_MARGIN
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        for margin in margins:
            margin.fill_(middle)
        if _measure_active_experts(model, input_ids) > target:
            high = middle
        else:
            low = middle


def _measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


@torch.no_grad()
def measure_gate_speeds(config: Config) -> list[GateSpeed]:
    """Time both routers in alternation, on models of the size in the table "speed" of `config`."""
    settings = config["speed"]
    prefill_length = settings["prefill_tokens"]
    decode_length = settings["decode_tokens"]
    models = {}
    for variant, overrides in variants.get_default_overrides(config).items():
        set_seed(0)
        models[variant] = ButterflyMoeForCausalLM(build_pretraining_config(settings["model"] | overrides)).eval()
        models[variant].pack()
    input_ids = torch.randint(settings["model"]["vocab_size"], (1, prefill_length))
    _calibrate_margins(models[variants.SPARSE_GATE], input_ids, config["sparse_gate"]["target_active_experts"])

    prefill_seconds: dict[str, list[float]] = {variant: [] for variant in models}
    decode_seconds: dict[str, list[float]] = {variant: [] for variant in models}
    lengths = {"min_new_tokens": decode_length, "max_new_tokens": decode_length}
    for round_index in range(settings["rounds"]):
        for variant, model in models.items():
            set_seed(round_index)
            generate = partial(model.generate, pad_token_id=0)
            prefill_seconds[variant].append(_measure_seconds(partial(generate, input_ids, max_new_tokens=1)))
            # Greedy decoding with random weights repeats one token, and so one routing decision.
            decode = partial(generate, input_ids[:, :1], do_sample=True, **lengths)
            decode_seconds[variant].append(_measure_seconds(decode))
    return [
        GateSpeed(
            variant=variant,
            active_experts=_measure_active_experts(model, input_ids),
            prefill=prefill_length / median(prefill_seconds[variant]),
            decode=decode_length / median(decode_seconds[variant]),
        )
        for variant, model in models.items()
    ]
