"""`pack`: merge a fine-tuned model's adapter, pack or requantize the model and measure the resulting change."""

import gc
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import CONFIG_NAME

from bmoe_conversion.allocation.targets import CompressionTarget, build_allocation_problem
from bmoe_conversion.analysis.gpu_memory import estimate_scoring_bytes
from bmoe_conversion.calibration import prompts
from bmoe_conversion.calibration.datasets import read_first_windows
from bmoe_conversion.checkpoint.adapters import ModelLocation, locate_model
from bmoe_conversion.checkpoint.auxiliary_files import copy_auxiliary_files
from bmoe_conversion.checkpoint.loading import (
    load_converted_config,
    load_converted_model,
)
from bmoe_conversion.checkpoint.resolve import find_weight_files, resolve_model_directory, sum_file_sizes
from bmoe_conversion.checkpoint.source import Source
from bmoe_conversion.checkpoint.writer import check_output_directory, stage_output_directory
from bmoe_conversion.distillation.effort import parse_effort
from bmoe_conversion.pipeline.convert import convert
from bmoe_conversion.quantization.rtn import quantize_backbone_int8
from bmoe_conversion.utils.devices import AUTO_DEVICE, CPU, DeviceChoice, DeviceOption, resolve_device, select_device
from bmoe_conversion.utils.metrics import compute_scores
from bmoe_conversion.utils.modeling import iterate_window_logits, limit_sequence_length
from bmoe_conversion.utils.progress import Progress, disable_progress_bars
from bmoe_conversion.utils.validation import parse_bytes
from bmoe_hf import ButterflyMoeForCausalLM
from bmoe_hf.modeling_butterfly_moe import PackReport
from bmoe_hf.serialization.model_card import write_card

from .exporting import build_dense_meta_model, write_dense_shards

if TYPE_CHECKING:
    from peft import PeftModel

_WINDOW_COUNT = 4
_WINDOW_LENGTH = 256
_DENSE_EXPERT_DTYPE = torch.bfloat16


@dataclass(frozen=True)
class Packing:
    """The result of `pack`. "Before" refers to the input model with its adapter.

    Attributes:
        out: The directory of the packed model.
        bytes_before: The size of the weight files of the model and the adapter.
        bytes: The size of the packed weight files.
        angles: The number of angles that were packed. It is 0 with `size`, which replaces all rotations.
        angle_error: The RMS change of the angles, in radians.
        perplexity_before: Before packing.
        perplexity: After packing.
        kl_divergence: KL(before || after), in nats per token.
        top1_agreement: The fraction of tokens whose most likely token is unchanged.
        float_angles: How many of `angles` stay in float32 to preserve their training.
        notes: Where the result differs from what was requested.
    """

    out: Path
    bytes_before: int
    bytes: int
    angles: int
    angle_error: float
    perplexity_before: float
    perplexity: float
    kl_divergence: float
    top1_agreement: float
    float_angles: int
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class _PackOptions:
    """The arguments of `pack`, which documents them.

    Raises:
        ValueError: If a value is malformed, or options conflict.
    """

    model: str | Path
    angle_bits: int | None
    size: int | str | None
    effort: int | str | None
    data: str | Path | None
    device: DeviceOption
    trust_remote_code: bool
    progress: bool

    def __post_init__(self) -> None:
        resolve_device(self.device)
        if self.size is not None:
            parse_bytes("size", self.size)
            if self.angle_bits is not None:
                raise ValueError("pass only one of size and angle_bits: size replaces all rotations")
        if self.effort is not None:
            parse_effort(self.effort)
            if self.size is None:
                raise ValueError(
                    f"effort={self.effort!r} requires size. Pass size (for example '400MB') or omit effort."
                )


@dataclass(frozen=True, kw_only=True)
class _Reference:
    """The evaluation text, and the logits of the input model with its adapter unmerged."""

    windows: Tensor  # (window_count, length)
    logits: list[Tensor]  # (length, vocab_size) for each window
    device_choice: DeviceChoice  # where they were computed


def _merge_peft_adapter(peft_model: "PeftModel", adapter: Path) -> ButterflyMoeForCausalLM:
    """Return the base model with the adapter merged, or raise `ValueError` if PEFT cannot merge it."""
    peft_type = peft_model.active_peft_config.peft_type.value
    try:
        return peft_model.merge_and_unload()
    except (RuntimeError, AttributeError) as error:  # NotImplementedError, or a tuner without the method
        raise ValueError(f"cannot merge adapter={adapter} with peft_type={peft_type}: {error}") from error


def _build_evaluation_windows(
    config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, data: str | Path | None
) -> Tensor:
    length = limit_sequence_length(config, _WINDOW_LENGTH)
    if data is not None:
        return read_first_windows(data, tokenizer, _WINDOW_COUNT, length)
    interleaved = zip(prompts.PROSE, prompts.CHAT, prompts.CODE, prompts.MATHEMATICS, strict=False)
    token_ids = tokenizer.encode("\n\n".join(chain.from_iterable(interleaved)), verbose=False)
    window_count = min(len(token_ids) // length, _WINDOW_COUNT)
    return torch.tensor(token_ids[: window_count * length]).view(-1, length)


def _compute_logits(model: nn.Module, windows: Tensor, device: torch.device) -> list[Tensor]:
    """Run `model` on `device`. It is merged and packed on the CPU, so that the files do not depend on the device."""
    logits = [window_logits.cpu() for window_logits in iterate_window_logits(model.to(device), windows)]
    model.to(CPU)
    return logits


def _load_merged_model(
    options: _PackOptions, location: ModelLocation, tokenizer: PreTrainedTokenizerBase
) -> tuple[ButterflyMoeForCausalLM, _Reference]:
    """Return the model with its adapter merged, and its outputs before the merge."""
    with disable_progress_bars():
        model = load_converted_model(options.model)
    adapted_model = location.apply_adapter(model)
    if len(tokenizer) > model.config.vocab_size:
        raise ValueError(
            f"the tokenizer has {len(tokenizer)} tokens, but the model has vocab_size={model.config.vocab_size}"
        )

    windows = _build_evaluation_windows(model.config, tokenizer, options.data)
    choice = select_device(options.device, lambda: estimate_scoring_bytes(model, windows.shape[1]))
    logits = _compute_logits(adapted_model, windows, choice.device)
    if location.adapter_weights is not None and adapted_model is not model:
        model = _merge_peft_adapter(cast("PeftModel", adapted_model), location.adapter_weights.parent)
    return model, _Reference(windows=windows, logits=logits, device_choice=choice)


def _write_packed_model(
    options: _PackOptions, model: ButterflyMoeForCausalLM, tokenizer: PreTrainedTokenizerBase, directory: Path
) -> PackReport:
    """Pack `model` in place, and save it."""
    report = model.pack(options.angle_bits)
    # Resizing a quantized embedding for added tokens has converted it to floats.
    if model.config.backbone and type(model.get_input_embeddings()) is nn.Embedding:
        quantize_backbone_int8(model, None)
        model.update_weight_ties()
    copy_auxiliary_files(options.model, directory, tokenizer)
    with disable_progress_bars():
        model.save_pretrained(directory)
    return report


def _write_dense_model(
    options: _PackOptions, model: ButterflyMoeForCausalLM, tokenizer: PreTrainedTokenizerBase, directory: Path
) -> None:
    """Write `model` as a source for `convert`.

    Raises:
        ValueError: If the source's architecture cannot represent the model, or `options.size` is too low.
    """
    model.update_weight_ties()  # merging into the embedding or the head unties them
    # Norms and routers stay in float32, because bfloat16 would round away a short training. The experts, whose
    # quantization error is far larger than bfloat16's, take half the disk space.
    meta_model = build_dense_meta_model(model.config, torch.float32)
    meta_model.config.dtype = _DENSE_EXPERT_DTYPE
    meta_model.config.save_pretrained(directory)
    # Validate the size before any weight is written, with the input's name in the message.
    source = Source(directory)
    source.name = options.model
    build_allocation_problem(source, CompressionTarget(size=options.size))
    write_dense_shards(model, meta_model, directory, _DENSE_EXPERT_DTYPE, Progress(enabled=options.progress))
    copy_auxiliary_files(options.model, directory, tokenizer)


def _convert_dense_model(options: _PackOptions, dense_directory: Path, directory: Path) -> tuple[str, ...]:
    """Convert the model in `dense_directory` into `directory` with the input's provenance, and return the notes."""
    conversion = convert(
        dense_directory,
        dense_directory / "converted",
        size=options.size,
        effort=options.effort,
        data=() if options.data is None else options.data,
        device=options.device,
        trust_remote_code=options.trust_remote_code,
        progress=options.progress,
    )
    for path in list(conversion.out.iterdir()):
        path.rename(directory / path.name)
    config = load_converted_config(directory)
    # The old measurements describe other weights, and the new ones are not relative to the base model.
    origin = load_converted_config(options.model).origin
    config.origin = {name: value for name, value in origin.items() if name != "measured"}
    config.to_json_file(directory / CONFIG_NAME)
    write_card(directory, config.origin)
    return conversion.notes


@torch.no_grad()
def pack(
    model: str | Path,
    out: str | Path,
    *,
    adapter: str | Path | None = None,
    angle_bits: int | None = None,
    size: int | str | None = None,
    effort: int | str | None = None,
    data: str | Path | None = None,
    device: DeviceOption = AUTO_DEVICE,
    trust_remote_code: bool = False,
    progress: bool = False,
) -> Packing:
    """Write `model` with packed substrates and angles, or with `size` requantize it to trellis codes.

    Args:
        model: A Hub repository ID or a directory, which may be that of a PEFT adapter that names its base model.
        out: A new or empty directory.
        adapter: The directory of a PEFT or orbit adapter to merge. Without `size`, a quantized matrix that it changes
            becomes int8.
        angle_bits: 8, 6 or 4, to quantize the angles to that width. By default, trained angles stay in float32 where
            quantization would undo their training.
        size: The maximum size of the weights, as for `convert`. The model is exported to a temporary dense checkpoint
            next to `out` and converted again, which takes as long as a conversion and cannot be resumed.
        effort: How long to distill with `size`, as for `convert`.
        data: The text on which the change is measured. Defaults to the converter's built-in prompts. With `size` it is
            also the calibration text, which by default the model generates.
        device: Where to measure the change and to convert: "cpu", "cuda", "cuda:N", or "auto" for a GPU if it fits.
        trust_remote_code: Whether to run the model's custom tokenizer code.
        progress: Whether to show the device and the progress of `size` on stderr.

    Raises:
        ValueError: If an option is invalid, the model is not converted, the adapter cannot be merged, or the tokenizer
            is too large. With `size`, also if the source's architecture cannot represent the model.
        OSError: If a file is missing or `out` is not empty.
    """
    location = locate_model(model, adapter)
    options = _PackOptions(
        model=location.model,
        angle_bits=angle_bits,
        size=size,
        effort=effort,
        data=data,
        device=device,
        trust_remote_code=trust_remote_code,
        progress=progress,
    )
    output_directory = Path(out)
    check_output_directory(output_directory)
    tokenizer = location.load_tokenizer(trust_remote_code)
    loaded_model, reference = _load_merged_model(options, location, tokenizer)
    input_files = find_weight_files(resolve_model_directory(location.model, with_weights=True))
    if location.adapter_weights is not None:
        input_files.append(location.adapter_weights)

    with stage_output_directory(output_directory) as staging_directory:
        notes: tuple[str, ...] = ()
        if size is None:
            report = _write_packed_model(options, loaded_model, tokenizer, staging_directory)
        else:
            report = PackReport(angles=0, rms_error=0.0, max_error=0.0, float_angles=0)
            with TemporaryDirectory(dir=staging_directory) as dense_directory:
                _write_dense_model(options, loaded_model, tokenizer, Path(dense_directory))
                del loaded_model
                gc.collect()  # the model has reference cycles, and the conversion needs its memory
                notes = _convert_dense_model(options, Path(dense_directory), staging_directory)
            with disable_progress_bars():
                loaded_model = load_converted_model(staging_directory)
        Progress(enabled=progress).print_message(reference.device_choice.format_message())
        logits = _compute_logits(loaded_model, reference.windows, reference.device_choice.device)
        scores = compute_scores(reference.windows, logits, reference.logits)
        output_bytes = sum_file_sizes(find_weight_files(staging_directory))
    assert (
        scores.reference_perplexity is not None
        and scores.kl_divergence is not None
        and scores.top1_agreement is not None
    )
    return Packing(
        out=output_directory,
        bytes_before=sum_file_sizes(input_files),
        bytes=output_bytes,
        angles=report.angles,
        angle_error=report.rms_error,
        perplexity_before=scores.reference_perplexity,
        perplexity=scores.perplexity,
        kl_divergence=scores.kl_divergence,
        top1_agreement=scores.top1_agreement,
        float_angles=report.float_angles,
        notes=notes,
    )
