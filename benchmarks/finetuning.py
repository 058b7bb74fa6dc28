"""Fine-tuning a converted model with the stock `Trainer` on the CPU, against LoRA on its source.

python -m benchmarks.finetuning MODEL --source SOURCE --data TEXT [--methods source-lora packed orbits lora]

Each method runs in a new process. The first step is a warm-up, and is not timed.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, PreTrainedModel, Trainer, TrainerCallback

from bmoe_conversion.checkpoint.loading import load_converted_model, load_tokenizer
from bmoe_conversion.training.corpus import Example, read_corpus, tokenize_corpus
from bmoe_conversion.training.methods import DEFAULT_LEARNING_RATES, Method
from bmoe_conversion.training.settings import FINETUNING_DEFAULTS, DataSettings
from bmoe_conversion.training.trainer import create_trainer
from bmoe_conversion.utils.modeling import get_layers
from bmoe_conversion.utils.progress import Progress
from bmoe_hf.memory import get_peak_resident_bytes

from .cpu_training import enable_checkpointing, run_in_subprocess

#: LoRA on the source; the converted model as it is; with `add_orbits`; and with the source's LoRA config.
METHODS = ("source-lora", "packed", "orbits", "lora")
_ATTENTION_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj"]
_EXPERT_TARGETS = ["experts.gate_up_proj", "experts.down_proj"]


@dataclass(frozen=True, kw_only=True)
class _Measurement:
    parameter_count: int
    tokens_per_cpu_second: float  # of user and system time, summed over threads
    tokens_per_second: float
    peak_bytes: int


class _StepTimer(TrainerCallback):
    """Records the clocks and the number of tokens at the end of each step."""

    def __init__(self) -> None:
        self.readings: list[tuple[float, float, int]] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.readings.append((time.process_time(), time.perf_counter(), state.num_input_tokens_seen))


def load_model(method: str, options: argparse.Namespace) -> PreTrainedModel:
    """Return the model that `method` trains, with the same initial adapter at each call."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    model: PreTrainedModel
    if method == "source-lora":
        overrides = {} if options.layers is None else {"num_hidden_layers": options.layers}
        model = AutoModelForCausalLM.from_pretrained(options.source, dtype=options.source_dtype, **overrides)
    else:
        converted_model = load_converted_model(options.model)
        if options.layers is not None:
            del get_layers(converted_model)[options.layers :]
        if method == "orbits":
            converted_model.add_orbits()
        model = converted_model
    if options.checkpointing:
        enable_checkpointing(model)
    if method.endswith("lora"):
        config = LoraConfig(
            r=options.rank, task_type="CAUSAL_LM", target_modules=_ATTENTION_TARGETS, target_parameters=_EXPERT_TARGETS
        )
        model = cast(PreTrainedModel, get_peft_model(model, config))
    return model


def load_dataset(path: str, options: argparse.Namespace) -> dict[str, list[Example]]:
    """Return the splits of `path` that `bmoe finetune` would use."""
    tokenizer = load_tokenizer(options.model)
    data_settings = DataSettings(**FINETUNING_DEFAULTS["data"] | {"length": options.length})
    return tokenize_corpus(read_corpus([path], (), data_settings, tokenizer), tokenizer, options.length)


@contextmanager
def open_trainer(model: PreTrainedModel, dataset: dict[str, list[Example]], **overrides: Any) -> Iterator[Trainer]:
    """Yield the trainer of `bmoe finetune`, on the CPU and without checkpoints. `overrides` are training arguments."""
    arguments = FINETUNING_DEFAULTS["training"] | {
        "include_num_input_tokens_seen": "all",
        "learning_rate": DEFAULT_LEARNING_RATES[Method.SCALES],
        "save_strategy": "no",
        "use_cpu": True,
    }
    with tempfile.TemporaryDirectory() as directory:
        yield create_trainer(model, dataset, Path(directory), arguments | overrides, Progress(enabled=False))


def _measure_method(method: str, options: argparse.Namespace) -> _Measurement:
    dataset = load_dataset(options.data, options)
    model = load_model(method, options)
    timer = _StepTimer()
    with open_trainer(model, dataset, max_steps=options.steps) as trainer:
        trainer.add_callback(timer)
        trainer.train()
    differences = (last - first for first, last in zip(timer.readings[0], timer.readings[-1], strict=True))
    cpu_seconds, seconds, token_count = differences
    return _Measurement(
        parameter_count=sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad),
        tokens_per_cpu_second=token_count / cpu_seconds,
        tokens_per_second=token_count / seconds,
        peak_bytes=get_peak_resident_bytes(),
    )


def _format_measurement(method: str, measurement: _Measurement, baseline: _Measurement) -> str:
    speedup = measurement.tokens_per_cpu_second / baseline.tokens_per_cpu_second
    columns = [
        f"{measurement.parameter_count / 1e6:.1f}M trainable",
        f"{measurement.tokens_per_cpu_second:.1f} tokens per CPU second ({speedup:.2f}x)",
        f"{measurement.tokens_per_second:.1f} per second",
        f"peak {measurement.peak_bytes / 1e9:.2f} GB ({measurement.peak_bytes / baseline.peak_bytes:.2f}x)",
    ]
    return f"{method}: {', '.join(columns)}"


def create_parser(description: str | None, *, steps: int, length: int) -> argparse.ArgumentParser:
    """Return a parser with the options of `load_model` and `load_dataset`. `steps` and `length` are defaults."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a converted model")
    parser.add_argument("--source", required=True, help="the checkpoint that it was converted from")
    parser.add_argument("--source-dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS, help="ratios are to the first")
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--length", type=int, default=length)
    parser.add_argument("--rank", type=int, default=4, help="of LoRA")
    parser.add_argument("--layers", type=int, help="keep only this many layers, if the source does not fit in memory")
    parser.add_argument("--checkpointing", action="store_true", help="use gradient checkpointing")
    return parser


def main() -> None:
    parser = create_parser(__doc__, steps=4, length=512)
    parser.add_argument("--data", required=True, help="text or conversations")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error(f"--steps must be at least 2, got {options.steps}")
    print(f"{torch.get_num_threads()} threads, {options.steps - 1} timed steps of up to {options.length} tokens")
    measurements = []
    for method in options.methods:
        measurements.append(run_in_subprocess(_measure_method, method, options))
        print(_format_measurement(method, measurements[-1], measurements[0]), flush=True)


if __name__ == "__main__":
    main()
