"""`evaluate`: the perplexity of a checkpoint, and its divergence from another."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from bmoe_conversion.calibration.activations import LayerActivations
from bmoe_conversion.calibration.datasets import read_first_windows
from bmoe_conversion.checkpoint.adapters import locate_model
from bmoe_conversion.checkpoint.loading import load_config, load_model
from bmoe_conversion.checkpoint.source import Source
from bmoe_conversion.utils.devices import AUTO_DEVICE, DeviceOption, resolve_device, select_device
from bmoe_conversion.utils.metrics import Scores, compute_scores
from bmoe_conversion.utils.modeling import iterate_window_logits, limit_sequence_length
from bmoe_conversion.utils.progress import Progress
from bmoe_hf import ButterflyMoeConfig

from .gpu_memory import estimate_scoring_bytes, estimate_source_scoring_bytes

_MIN_WINDOW_LENGTH = 4


def compute_source_logits(source: Source, windows: Tensor, progress: Progress, description: str) -> Iterator[Tensor]:
    """Run `windows` (window_count, length) through the source in float32, with one layer in memory at a time.

    Returns:
        The logits (length, vocab_size) of each window. Only the head runs lazily.
    """
    model = source.load_embedding_and_head()
    activations = LayerActivations(model, windows)
    for layer_index in progress.track_items(range(source.num_layers), description):
        with source.use_layer(model, layer_index):
            activations.advance_layer(model, layer_index)
    return activations.iterate_logits(model)


def _compute_checkpoint_logits(
    name_or_path: str | Path, windows: Tensor, trust_remote_code: bool, device: DeviceOption, progress: Progress
) -> Iterator[Tensor]:
    description = f"Running {name_or_path}"
    location = locate_model(name_or_path)
    if location.adapter_weights is None and not isinstance(load_config(name_or_path), ButterflyMoeConfig):
        source = Source(name_or_path, require_experts=False).open(trust_remote_code)
        choice = select_device(device, lambda: estimate_source_scoring_bytes(source, *windows.shape))
        progress.print_message(choice.format_message())
        source.device = choice.device
        return compute_source_logits(source, windows, progress, description)
    model = load_model(location.model)
    location.apply_adapter(model)
    choice = select_device(device, lambda: estimate_scoring_bytes(model, windows.shape[1]))
    progress.print_message(choice.format_message())
    torch.nn.Module.to(model, choice.device)
    return iterate_window_logits(model, progress.track_items(list(windows), description, "window"))


@torch.no_grad()
def evaluate(
    model: str | Path,
    data: str | Path,
    against: str | Path | None = None,
    *,
    windows: int = 16,
    length: int = 512,
    columns: Sequence[str] = (),
    device: DeviceOption = AUTO_DEVICE,
    trust_remote_code: bool = False,
    progress: bool = False,
) -> Scores:
    """Score a model on the beginning of a text, optionally against a reference model.

    Args:
        model: A Hub repository ID or a directory. The model need not be converted, and may be a PEFT adapter.
        data: A file, directory, archive or Hub dataset.
        against: A reference model with the same tokenizer, typically the source.
        windows: The maximum number of consecutive windows. The second half of each is scored.
        length: The number of tokens in a window.
        columns: The columns of tabular `data` that contain the text.
        device: "cpu", "cuda", "cuda:N", or "auto": for each model, a GPU if it fits there.
        trust_remote_code: Whether to run custom tokenizer code.
        progress: Whether to show progress on stderr.

    Raises:
        ValueError: If an option is out of range, the tokenizers differ, `data` is unreadable or too short, or a score
            is NaN or infinite.
        OSError: If a model or `data` is missing.
    """
    if windows < 1 or length < _MIN_WINDOW_LENGTH:
        raise ValueError(
            f"windows must be at least 1 and length at least {_MIN_WINDOW_LENGTH}; "
            f"got windows={windows}, length={length}"
        )
    resolve_device(device)
    location = locate_model(model)
    tokenizer = location.load_tokenizer(trust_remote_code)
    if (
        against is not None
        and locate_model(against).load_tokenizer(trust_remote_code).get_vocab() != tokenizer.get_vocab()
    ):
        raise ValueError(f"{model} and {against} have different tokenizers, so their predictions cannot be compared")
    max_length = limit_sequence_length(load_config(location.model), length)
    if length > max_length:
        raise ValueError(f"length={length} is too large: {model} accepts at most {max_length} tokens")

    token_ids = read_first_windows(data, tokenizer, windows, length, columns)
    reporter = Progress(enabled=progress)
    logits = _compute_checkpoint_logits(model, token_ids, trust_remote_code, device, reporter)
    reference_logits = None
    if against is not None:
        reference_logits = _compute_checkpoint_logits(against, token_ids, trust_remote_code, device, reporter)
    scores = compute_scores(token_ids, logits, reference_logits)
    for metric, value in asdict(scores).items():
        if value is not None and not math.isfinite(value):
            name_or_path = against if metric == "reference_perplexity" else model
            raise ValueError(
                f"{metric}={value} for {name_or_path} on {data}. "
                "Its weights are non-finite or its activations overflow."
            )
    return scores
