"""An unmodified `Trainer` that pads examples, reports progress and measures the mean loss per token."""

from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm
from transformers import (
    EvalPrediction,
    PreTrainedModel,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainerState,
    TrainingArguments,
)

from bmoe_conversion.utils.progress import Progress

from .chats import IGNORED_LABEL
from .corpus import Example
from .settings import Config

_DEFAULT_ARGUMENTS: Config = {
    "report_to": "none",
    "dataloader_pin_memory": False,
    "hub_private_repo": True,
    "disable_tqdm": True,
    "logging_steps": 10,
}


class _ProgressCallback(TrainerCallback):
    """Shows the steps, the last logged training loss and any validation loss on stderr."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._bar: tqdm | None = None

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if state.is_world_process_zero:
            self._bar = self._progress.create_bar(state.max_steps - state.global_step, "Training", "step")

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if self._bar is not None:
            self._bar.update()

    def on_log(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if self._bar is not None and "loss" in logs:
            self._bar.set_description_str(f"Training, loss {float(logs['loss']):.3f}", refresh=False)
        if self._bar is not None and "eval_token_loss" in logs:
            self._progress.print_message(f"Validation loss at step {state.global_step}: {logs['eval_token_loss']:.3f}")

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if self._bar is not None:
            self._bar.close()


def _collate_examples(examples: list[Example]) -> dict[str, Tensor]:
    """Pad on the right. The padding is masked, so the tokenizer needs no pad token."""
    input_ids = [example["input_ids"] for example in examples]
    labels = [example["labels"] for example in examples]
    return {
        "input_ids": pad_sequence(input_ids, batch_first=True),
        "attention_mask": pad_sequence(list(map(torch.ones_like, input_ids)), batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED_LABEL),
    }


def _compute_token_losses(outputs: Tensor | tuple[Tensor, ...], labels: Tensor) -> Tensor:
    """Return the losses (batch_size, length - 1), so that evaluation does not accumulate the logits."""
    logits = outputs[0] if isinstance(outputs, tuple) else outputs
    losses = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten(), reduction="none")
    return losses.view(len(labels), -1)


def _compute_mean_loss(outputs: EvalPrediction) -> dict[str, float]:
    """Weight all labels equally. Trainer's own loss weights batches, whose numbers of labels differ."""
    has_label = torch.as_tensor(outputs.label_ids)[:, 1:] != IGNORED_LABEL
    return {"token_loss": torch.as_tensor(outputs.predictions)[has_label].double().mean().item()}


def create_trainer(
    model: PreTrainedModel,
    dataset: dict[str, list[Example]],
    checkpoint_directory: Path,
    arguments: Config,
    progress: Progress,
) -> Trainer:
    """Return a `Trainer` that prints nothing on stdout.

    Args:
        model: A causal language model.
        dataset: The splits "train" and "validation".
        checkpoint_directory: Receives the checkpoints.
        arguments: Keywords of `TrainingArguments`.
        progress: Receives the steps and losses.
    """
    trainer = Trainer(
        model,
        TrainingArguments(str(checkpoint_directory), **_DEFAULT_ARGUMENTS | arguments),
        data_collator=_collate_examples,
        train_dataset=cast(Any, dataset["train"]),
        eval_dataset=cast(Any, dataset["validation"]),
        preprocess_logits_for_metrics=_compute_token_losses,
        compute_metrics=_compute_mean_loss,
        callbacks=[_ProgressCallback(progress)],
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def measure_loss(trainer: Trainer, examples: list[Example]) -> float:
    """Return the mean cross-entropy of the labels of `examples`, in nats."""
    metrics = cast(dict[str, float], trainer.predict(cast(Any, examples)).metrics)
    return metrics["test_token_loss"]
