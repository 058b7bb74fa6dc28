"""Trains all model variants under the same conditions. Each result is cached, so an interrupted study resumes."""

import copy
import math
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypedDict

import torch
from transformers import PreTrainedModel, Trainer, set_seed

from bmoe_conversion.training.corpus import Example
from bmoe_conversion.training.trainer import create_trainer, measure_loss
from bmoe_conversion.utils.progress import Progress
from bmoe_hf import ButterflyMoeForCausalLM
from command_line import Config
from reporting import load_or_compute

from . import variants
from .expert_statistics import measure_expert_statistics

#: `variants.ORBITS` is packed with 8-bit angles, and also evaluated with these precisions.
_LOW_ANGLE_BITS = (6, 4)
_STATISTICS_WINDOW_COUNT = 32
_QUIET_TRAINING_ARGUMENTS = {"save_strategy": "no", "logging_strategy": "no"}
_NO_PROGRESS = Progress(enabled=False)


@dataclass(frozen=True, kw_only=True)
class Run:
    """The settings of one training run."""

    variant: str
    expert_count: int
    seed: int
    learning_rate: float

    def get_file_name(self) -> str:
        variant = self.variant.replace(",", "").replace(" ", "-")
        return f"{variant}-{self.expert_count}-{self.seed}-{self.learning_rate}.json"


class RunResult(TypedDict):
    """The contents of a run's JSON file."""

    kind: str  # the variant
    experts: int
    seed: int
    learning_rate: float
    seconds: float
    before: dict[str, float]  # expert statistics before training
    after: dict[str, float]
    latent: float  # test perplexity before packing, or before the cast to bfloat16
    packed: dict[str, float]  # test perplexity for each of `_LOW_ANGLE_BITS`
    validation: float  # perplexity at the stored precision
    test: float
    bytes: int  # of the feed-forward layers


def _quantize_feed_forward_layers(model: PreTrainedModel) -> None:
    """Reduce the weights to the precision that `variants.count_feed_forward_bytes` counts."""
    if isinstance(model, ButterflyMoeForCausalLM):
        model.pack(angle_bits=model.config.angle_bits)
        return
    for name, parameter in model.named_parameters():
        if ".mlp." in name:
            parameter.data = parameter.data.bfloat16().float()


def _measure_perplexity(trainer: Trainer, examples: list[Example]) -> float:
    return torch.tensor(measure_loss(trainer, examples), dtype=torch.float64).exp().item()  # inf if a run diverged


def _train_and_evaluate(run: Run, config: Config, dataset: dict[str, list[Example]]) -> RunResult:
    run_arguments = {"seed": run.seed, "learning_rate": run.learning_rate}
    training_config = config["training"] | _QUIET_TRAINING_ARGUMENTS | run_arguments
    set_seed(run.seed)
    model = variants.build_model(run.variant, run.expert_count, config)
    sample_ids = torch.stack([example["input_ids"] for example in dataset["test"][:_STATISTICS_WINDOW_COUNT]])
    with tempfile.TemporaryDirectory() as directory:
        trainer = create_trainer(model, dataset, Path(directory), training_config, _NO_PROGRESS)
        statistics_before = measure_expert_statistics(model, sample_ids)
        seconds = trainer.train().metrics["train_runtime"]
        statistics_after = measure_expert_statistics(model, sample_ids)
        model.config.output_router_logits = False

        latent_perplexity = _measure_perplexity(trainer, dataset["test"])
        packed_perplexities = {}
        if run.variant == variants.ORBITS and isinstance(model, ButterflyMoeForCausalLM):
            for angle_bits in _LOW_ANGLE_BITS:
                packed_model = copy.deepcopy(model)
                packed_model.pack(angle_bits=angle_bits)
                packed_trainer = create_trainer(packed_model, dataset, Path(directory), training_config, _NO_PROGRESS)
                packed_perplexities[str(angle_bits)] = _measure_perplexity(packed_trainer, dataset["test"])
        _quantize_feed_forward_layers(model)
        validation_perplexity = _measure_perplexity(trainer, dataset["validation"])
        test_perplexity = _measure_perplexity(trainer, dataset["test"])
    print(f"{run}: perplexity {test_perplexity:.2f} in {seconds:.0f} s", file=sys.stderr)
    return RunResult(
        kind=run.variant,
        experts=run.expert_count,
        seed=run.seed,
        learning_rate=run.learning_rate,
        seconds=seconds,
        before=statistics_before,
        after=statistics_after,
        latent=latent_perplexity,
        packed=packed_perplexities,
        validation=validation_perplexity,
        test=test_perplexity,
        bytes=variants.count_feed_forward_bytes(model),
    )


def load_or_train(run: Run, config: Config, dataset: dict[str, list[Example]], cache_directory: Path) -> RunResult:
    """Return the result of `run` from `cache_directory`, after training it if it is not there."""
    return load_or_compute(cache_directory / run.get_file_name(), partial(_train_and_evaluate, run, config, dataset))


def _list_sweep_runs(config: Config) -> list[Run]:
    return [
        Run(variant=variant, expert_count=config["ablation_experts"], seed=config["seeds"][0], learning_rate=rate)
        for variant in variants.MAIN_VARIANTS
        for rate in config["learning_rates"]
    ]


def get_validation_perplexity(result: RunResult) -> float:
    """Return infinity for a run that diverged."""
    return math.inf if math.isnan(result["validation"]) else result["validation"]


def _select_learning_rates(sweep_results: list[RunResult]) -> dict[str, float]:
    """Return each variant's learning rate with the lowest validation perplexity."""
    worst_to_best = sorted(sweep_results, key=get_validation_perplexity, reverse=True)
    return {result["kind"]: result["learning_rate"] for result in worst_to_best}  # the last entry of a key wins


def _list_final_runs(config: Config, learning_rates: dict[str, float]) -> list[Run]:
    ablation_expert_count = config["ablation_experts"]
    runs = []
    for seed in config["seeds"]:
        for variant in variants.MAIN_VARIANTS:
            expert_counts = [ablation_expert_count] if variant in variants.FIXED_SIZE_VARIANTS else config["experts"]
            rate = learning_rates[variant]
            runs += [Run(variant=variant, expert_count=count, seed=seed, learning_rate=rate) for count in expert_counts]
        for variant in variants.get_ablation_overrides(ablation_expert_count):
            rate = learning_rates[variants.ORBITS]
            runs.append(Run(variant=variant, expert_count=ablation_expert_count, seed=seed, learning_rate=rate))
    return runs


def train_all_variants(config: Config, dataset: dict[str, list[Example]], cache_directory: Path) -> list[RunResult]:
    """Tune each variant's learning rate, then return the results for every variant, expert count and seed."""
    worker_count = config["workers"]
    threads_per_worker = max(torch.get_num_threads() // worker_count, 1)
    get_result = partial(load_or_train, config=config, dataset=dataset, cache_directory=cache_directory)
    with ProcessPoolExecutor(
        worker_count,
        mp_context=multiprocessing.get_context("spawn"),
        initializer=torch.set_num_threads,
        initargs=(threads_per_worker,),
    ) as pool:
        sweep_results = list(pool.map(get_result, _list_sweep_runs(config)))
        final_runs = _list_final_runs(config, _select_learning_rates(sweep_results))
        return list(pool.map(get_result, final_runs))
