"""Held-out perplexity after fine-tuning a converted model, against LoRA on its source, on the same tokens.

python -m benchmarks.finetuning_quality MODEL --source SOURCE --data TEXT ... --control TEXT --output-directory OUT

Each method trains at each of its learning rates. The best on the validation split is measured on the test split, and
on `--control` for forgetting. OUT keeps each run's parameters and losses, so the same command resumes.
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from bmoe_conversion.training.corpus import Example
from bmoe_conversion.training.methods import DEFAULT_LEARNING_RATES, Method
from bmoe_conversion.training.trainer import measure_loss

from .factored_lora import factor_expert_lora
from .finetuning import create_parser, load_dataset, load_model, open_trainer

#: The peer has three rates to choose from, and each method of `bmoe finetune` its default.
_LEARNING_RATES = {
    "source-lora": (3e-4, 1e-3, 3e-3),
    "packed": (DEFAULT_LEARNING_RATES[Method.SCALES],),
    "orbits": (DEFAULT_LEARNING_RATES[Method.ORBITS],),
    "lora": (DEFAULT_LEARNING_RATES[Method.LORA],),
}


class _Run:
    """One method on one dataset at one learning rate, or untrained if that is 0. Results are cached in files."""

    def __init__(
        self,
        method: str,
        data_name: str,
        dataset: dict[str, list[Example]],
        learning_rate: float,
        options: argparse.Namespace,
    ) -> None:
        self.learning_rate = learning_rate
        self._method = method
        self._dataset = dataset
        self._options = options
        self._directory = options.output_directory / data_name / f"{method}-{learning_rate:g}"
        self._directory.mkdir(parents=True, exist_ok=True)

    def _load_trained_model(self) -> PreTrainedModel:
        model = load_model(self._method, self._options)
        if self._method == "source-lora":
            factor_expert_lora(model)
        path = self._directory / "parameters.safetensors"
        parameters = {name: parameter.data for name, parameter in model.named_parameters() if parameter.requires_grad}
        if path.exists():
            for name, value in load_file(path).items():
                parameters[name].copy_(value)
        elif self.learning_rate:
            arguments = {"max_steps": self._options.steps, "learning_rate": self.learning_rate}
            with open_trainer(model, self._dataset, **arguments) as trainer:
                trainer.train()
            print(f"{self._directory}: trained on {trainer.state.num_input_tokens_seen} tokens", flush=True)
            save_file({name: value.data for name, value in model.named_parameters() if name in parameters}, path)
        return model

    def measure_perplexities(self, *splits: str, packed: bool = False) -> list[float]:
        """Return the perplexity of each of `splits`, after merging any LoRA and calling `pack()` if `packed`."""
        path = self._directory / ("packed_losses.json" if packed else "losses.json")
        losses = json.loads(path.read_text()) if path.exists() else {}
        missing_splits = [split for split in splits if split not in losses]
        if missing_splits:
            model: Any = self._load_trained_model()
            if packed:
                model = model.merge_and_unload() if self._method == "lora" else model
                model.pack()
            with open_trainer(model, self._dataset) as trainer:
                losses |= {split: measure_loss(trainer, self._dataset[split]) for split in missing_splits}
            path.write_text(json.dumps(losses))
        return [math.exp(losses[split]) for split in splits]


def _report_method(method: str, data_name: str, dataset: dict[str, list[Example]], options: argparse.Namespace) -> None:
    learning_rates = options.learning_rates or _LEARNING_RATES[method]
    runs = [_Run(method, data_name, dataset, rate, options) for rate in learning_rates]
    validation = {run: run.measure_perplexities("validation")[0] for run in runs}
    best_run = min(runs, key=validation.__getitem__)
    test, control = best_run.measure_perplexities("test", "control")
    untrained_run = _Run(method if method == "source-lora" else "packed", data_name, dataset, 0, options)
    test_before, control_before = untrained_run.measure_perplexities("test", "control")
    columns = [
        *(f"validation {value:.3f} at {run.learning_rate:g}" for run, value in validation.items()),
        f"test {test_before:.3f} -> {test:.3f}",
        f"control {control_before:.3f} -> {control:.3f}",
    ]
    if method != "source-lora":
        (test_packed,) = best_run.measure_perplexities("test", packed=True)
        gain_share = math.log(test_before / test_packed) / math.log(test_before / test)
        columns.append(f"test after pack() {test_packed:.3f} ({gain_share:.1%} of the gain in loss)")
    print(f"{data_name}, {method}: {', '.join(columns)}", flush=True)


def main() -> None:
    parser = create_parser(__doc__, steps=10, length=256)
    parser.add_argument("--data", nargs="+", required=True, help="text or conversations; each is a separate task")
    parser.add_argument("--control", required=True, help="text that is not trained on")
    parser.add_argument("--output-directory", type=Path, required=True, help="use a new one for other options")
    parser.add_argument("--learning-rates", nargs="+", type=float, help="in place of each method's own")
    parser.add_argument("--validation-examples", type=int, default=3)
    parser.add_argument("--test-examples", type=int, default=8)
    parser.add_argument("--control-examples", type=int, default=4)
    options = parser.parse_args()
    control_examples = load_dataset(options.control, options)["test"][: options.control_examples]
    for path in options.data:
        dataset = load_dataset(path, options) | {"control": control_examples}
        del dataset["validation"][options.validation_examples :]
        del dataset["test"][options.test_examples :]
        for method in options.methods:
            _report_method(method, Path(path).name, dataset, options)


if __name__ == "__main__":
    main()
