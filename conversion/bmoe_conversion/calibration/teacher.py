"""The source's outputs and sensitivities on calibration text, cached in one file so that it need not stay loaded."""

import gc
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Self, TypedDict

import torch
from torch import Tensor
from transformers import PreTrainedModel

from bmoe_conversion.checkpoint.resume_store import ResumeStore
from bmoe_conversion.checkpoint.source import Source
from bmoe_conversion.checkpoint.writer import write_tensors
from bmoe_conversion.quantization.params import Sensitivities
from bmoe_conversion.quantization.rtn import load_int8_embedding_and_head, quantize_layer_int8
from bmoe_conversion.utils.hashing import compute_digest
from bmoe_conversion.utils.modeling import MAX_WINDOW_LENGTH, limit_sequence_length
from bmoe_conversion.utils.progress import Progress
from bmoe_hf.serialization.shards import open_tensors

from .activations import LayerActivations
from .datasets import read_mixed_windows
from .first_tokens import select_first_tokens
from .sampling import load_int8_model, sample_windows
from .sensitivity import (
    delete_sensitivity_state,
    measure_first_token_sensitivities,
    measure_sensitivities,
    save_layer_inputs,
    smooth_sensitivities,
)

#: The number of calibration windows for each held-out window.
HELD_OUT_RATIO = 8
_MAX_SENSITIVITY_TOKENS = 8192

_SENSITIVITY_KEY_PREFIX = "costs:"  # in the cache file
_FORWARD_STATE_KEY = "teacher-forward"


@dataclass(frozen=True, kw_only=True)
class CalibrationConfig:
    """Which text to calibrate and distill on.

    Attributes:
        calibration_tokens: The number of tokens for Hessians and blockwise distillation.
        training_tokens: The number of tokens for end-to-end distillation, which starts with the calibration tokens.
        data: Files, directories or Hub datasets. If empty, the source generates the text.
        columns: The columns of tabular `data` that contain the text.
        seed: Seeds the selection or generation of text.
    """

    calibration_tokens: int
    training_tokens: int = 0
    data: Sequence[str | Path] = ()
    columns: Sequence[str] = ()
    seed: int = 0


@dataclass(frozen=True, kw_only=True)
class TeacherOutputs:
    """Windows of text and the output of the source's last layer for them."""

    windows: Tensor  # (window_count, length) token IDs
    hidden_states: Tensor  # (window_count, length, hidden_size)

    def to_tensors(self, split: str) -> dict[str, Tensor]:
        return {f"{split}.windows": self.windows, f"{split}.states": self.hidden_states}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], split: str) -> Self:
        return cls(windows=tensors[f"{split}.windows"], hidden_states=tensors[f"{split}.states"])


@dataclass(frozen=True, kw_only=True)
class Teacher:
    """The contents of the file that `cache_teacher_outputs` writes, with smoothed sensitivities."""

    training: TeacherOutputs
    held_out: TeacherOutputs
    calibration_windows: Tensor  # a prefix of `training.windows`
    sensitivities: Sensitivities

    @classmethod
    def load(cls, source: Source, path: Path) -> Self:
        tensors = {key: tensor.read() for key, tensor in open_tensors([path], use_mmap=True).items()}
        sensitivities = {
            key.removeprefix(_SENSITIVITY_KEY_PREFIX): tensors[key]
            for key in sorted(tensors)
            if key.startswith(_SENSITIVITY_KEY_PREFIX)
        }
        return cls(
            training=TeacherOutputs.from_tensors(tensors, "training"),
            held_out=TeacherOutputs.from_tensors(tensors, "held_out"),
            calibration_windows=tensors["calibration"],
            sensitivities=smooth_sensitivities(source, sensitivities),
        )


@dataclass(frozen=True, kw_only=True)
class _WindowCounts:
    """How many windows of `length` tokens each split has. Held-out windows come first, and training windows follow."""

    length: int
    held_out: int
    calibration: int
    training: int  # includes the calibration windows


class _ForwardState(TypedDict):
    """The resumable state of the forward pass: batches of hidden states."""

    training: list[Tensor]
    held_out: list[Tensor]


def _count_windows(source: Source, config: CalibrationConfig) -> _WindowCounts:
    length = limit_sequence_length(source.config, MAX_WINDOW_LENGTH)
    calibration_count = math.ceil(config.calibration_tokens / length)
    return _WindowCounts(
        length=length,
        held_out=math.ceil(calibration_count / HELD_OUT_RATIO),
        calibration=calibration_count,
        training=max(calibration_count, math.ceil(config.training_tokens / length)),
    )


def count_sensitivity_tokens(calibration_tokens: int) -> int:
    """Return how many of the calibration tokens the sensitivities are measured on."""
    return min(calibration_tokens, _MAX_SENSITIVITY_TOKENS)


def read_calibration_windows(source: Source, config: CalibrationConfig) -> Tensor:
    """Tokenize `config.data` into windows (window_count, length). Short data gives fewer than requested.

    Raises:
        ValueError: If the data cannot be read, or gives fewer than two windows.
    """
    counts = _count_windows(source, config)
    windows = read_mixed_windows(
        config.data,
        source.tokenizer,
        window_count=counts.held_out + counts.calibration,
        extra_window_count=counts.training - counts.calibration,
        length=counts.length,
        seed=config.seed,
        columns=config.columns,
    )
    if len(windows) < 2:
        raise ValueError(
            f"data has too little text: calibration and evaluation need at least {2 * counts.length} tokens"
        )
    return windows


def _generate_windows(
    source: Source, counts: _WindowCounts, seed: int, store: ResumeStore, progress: Progress
) -> Tensor:
    def load_model_and_sample() -> Tensor:
        return sample_windows(
            load_int8_model(source, progress),
            source.tokenizer,
            window_count=counts.held_out + counts.training,
            length=counts.length,
            seed=seed,
            store=store,
            progress=progress,
        )

    windows = store.load_or_compute("sampled-windows", load_model_and_sample)
    gc.collect()  # the int8 model's layers and their replay recordings form reference cycles
    return windows


def _compute_teacher_outputs(
    source: Source,
    int8_model: PreTrainedModel,
    *,
    training_windows: Tensor,
    held_out_windows: Tensor,
    sensitivity_window_count: int,
    store: ResumeStore,
    progress: Progress,
) -> tuple[TeacherOutputs, TeacherOutputs]:
    """Return the training and held-out outputs, and save the layer inputs that `measure_sensitivities` needs.

    Held-out windows run through the unquantized source, and training windows through its faster int8 copy.
    """
    training = LayerActivations(int8_model, training_windows)
    held_out = LayerActivations(source.load_embedding_and_head(), held_out_windows)
    initial_state = _ForwardState(training=training.batches, held_out=held_out.batches)
    state, layer_indices = store.resume_loop(
        _FORWARD_STATE_KEY, source.num_layers, lambda: initial_state, progress, "Running the source"
    )
    training.restore_batches(state["training"])
    held_out.restore_batches(state["held_out"])
    for layer_index in layer_indices:
        save_layer_inputs(store, layer_index, training, sensitivity_window_count)
        with source.use_layer(int8_model, layer_index):
            held_out.advance_layer(int8_model, layer_index)
            quantize_layer_int8(source, int8_model, layer_index)
            training.advance_layer(int8_model, layer_index)
    save_layer_inputs(store, source.num_layers, training, sensitivity_window_count)

    training_states = torch.cat([batch.bfloat16().cpu() for batch in training.batches])
    held_out_states = torch.cat(held_out.batches).cpu()
    # The windows are views of one tensor, and safetensors rejects shared storage.
    return (
        TeacherOutputs(windows=training_windows.clone(), hidden_states=training_states),
        TeacherOutputs(windows=held_out_windows.clone(), hidden_states=held_out_states),
    )


def _get_cache_file_name(
    source: Source, config: CalibrationConfig, counts: _WindowCounts, windows: Tensor | None
) -> str:
    """The name does not depend on the number of training windows, so a file with more of them can be reused."""
    token_ids = None if windows is None else windows[: counts.held_out + counts.calibration].tolist()
    digest = compute_digest([version("bmoe-hf"), source.digest, config.calibration_tokens, config.seed, token_ids])
    return f"teacher-{digest}.safetensors"


def _contains_windows(teacher: Teacher, counts: _WindowCounts, windows: Tensor | None) -> bool:
    cached_windows = torch.cat([teacher.held_out.windows, teacher.training.windows])
    if windows is None:
        return len(cached_windows) >= counts.held_out + counts.training
    return torch.equal(cached_windows[: len(windows)], windows)


def cache_teacher_outputs(
    source: Source,
    config: CalibrationConfig,
    windows: Tensor | None,
    cache_directory: Path,
    store: ResumeStore,
    progress: Progress,
) -> Path:
    """Compute the source's outputs and sensitivities, unless they are already cached for this source and text.

    Args:
        source: The opened source.
        config: The amount of text and the seed.
        windows: From `read_calibration_windows`, or None to generate text with the source.
        cache_directory: Where the file is written. It is created if necessary.
        store: Saves the state after each layer.
        progress: Shows each pass over the layers.

    Returns:
        The path to pass to `Teacher.load`.

    Raises:
        ValueError: If a token ID is outside the model's vocabulary, or an output or gradient is not finite.
    """
    counts = _count_windows(source, config)
    path = cache_directory / _get_cache_file_name(source, config, counts, windows)
    if path.exists() and _contains_windows(Teacher.load(source, path), counts, windows):
        return path
    cache_directory.mkdir(parents=True, exist_ok=True)
    if windows is None:
        windows = _generate_windows(source, counts, config.seed, store, progress)
    max_token_id = int(windows.max())
    if max_token_id >= source.config.vocab_size:
        raise ValueError(
            f"the tokenizer of {source.name} produces the token ID {max_token_id}, "
            f"but the model has vocab_size={source.config.vocab_size}"
        )

    held_out_count = min(counts.held_out, math.ceil(len(windows) / (HELD_OUT_RATIO + 1)))
    training_windows = windows[held_out_count:]
    calibration_windows = training_windows[: counts.calibration]
    sensitivity_tokens = count_sensitivity_tokens(counts.calibration * counts.length)
    sensitivity_windows = calibration_windows[: math.ceil(sensitivity_tokens / counts.length)]

    int8_model = load_int8_embedding_and_head(source)
    training, held_out = _compute_teacher_outputs(
        source,
        int8_model,
        training_windows=training_windows,
        held_out_windows=windows[:held_out_count],
        sensitivity_window_count=len(sensitivity_windows),
        store=store,
        progress=progress,
    )
    sensitivities = measure_sensitivities(source, int8_model, sensitivity_windows, config.seed, store, progress)
    first_tokens = select_first_tokens(source, calibration_windows)
    for name, sensitivity in measure_first_token_sensitivities(source, int8_model, first_tokens, config.seed).items():
        sensitivities[name] += sensitivity

    tensors = training.to_tensors("training") | held_out.to_tensors("held_out")
    tensors["calibration"] = calibration_windows.clone()
    tensors |= {_SENSITIVITY_KEY_PREFIX + name: sensitivity for name, sensitivity in sensitivities.items()}
    write_tensors(tensors, path)
    store.delete(_FORWARD_STATE_KEY)
    delete_sensitivity_state(store, source.num_layers)
    return path
