"""`finetune` and `pretrain`: train a model or an adapter, and save it with its tokenizer."""

import hashlib
import json
import math
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import torch
import transformers
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from bmoe_conversion.analysis.gpu_memory import estimate_training_bytes
from bmoe_conversion.checkpoint.adapters import find_adapter_weights
from bmoe_conversion.checkpoint.auxiliary_files import copy_auxiliary_files
from bmoe_conversion.checkpoint.loading import load_converted_config, load_converted_model, load_tokenizer
from bmoe_conversion.checkpoint.resolve import find_weight_files, sum_file_sizes
from bmoe_conversion.utils.devices import AUTO_DEVICE, CPU, DeviceChoice, DeviceOption, resolve_device, select_device
from bmoe_conversion.utils.modeling import limit_sequence_length
from bmoe_conversion.utils.progress import Progress, disable_progress_bars
from bmoe_conversion.utils.validation import to_list
from bmoe_hf import ButterflyMoeForCausalLM
from bmoe_hf.serialization.shards import view_bytes

from .corpus import Corpus, Example, read_corpus, tokenize_corpus, train_tokenizer
from .methods import Method, add_lora
from .run_directory import RUN_DIRECTORY_NAME, check_training_directory, find_last_checkpoint, open_run_directory
from .settings import (
    PRETRAINING_DEFAULTS,
    Config,
    DataSettings,
    build_pretraining_config,
    check_integer,
    resolve_finetuning_settings,
    resolve_settings,
)


@dataclass(frozen=True)
class Training:
    """The result of `finetune` and `pretrain`. A loss is the mean over the test split's labels, in nats.

    Attributes:
        out: The directory of the packed model, or of the LoRA adapter.
        bytes: The size of its weight files.
        steps: The number of optimizer steps, including those before resuming.
        loss_before: Before training.
        loss_trained: After training.
        loss: After any packing, so of what was saved.
        seconds: The time that this call spent on training, evaluating and saving.
        notes: Where the result differs from what was requested.
    """

    out: Path
    bytes: int
    steps: int
    loss_before: float
    loss_trained: float
    loss: float
    seconds: float
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class _Run:
    """The inputs of a run. `model` may be a `PeftModel`. `base_model` is the checkpoint that it was loaded from."""

    model: PreTrainedModel
    base_model: str | Path | None
    tokenizer: PreTrainedTokenizerBase
    corpus: Corpus
    dataset: dict[str, list[Example]]
    settings: Config
    output_directory: Path
    device: DeviceOption
    progress: Progress


def _compute_identity(run: _Run) -> str:
    """Return a digest of the settings, the initial weights and the examples."""
    digest = hashlib.sha256(json.dumps(run.settings, sort_keys=True, default=str).encode())
    example_tensors = (tensor for example in chain(*run.dataset.values()) for tensor in example.values())
    for tensor in chain(run.model.state_dict().values(), example_tensors):
        digest.update(view_bytes(tensor).data)
    return digest.hexdigest()


def _save_model(run: _Run) -> None:
    """Save the model last, so that the directory loads only when it is complete."""
    if run.base_model is None:
        run.tokenizer.save_pretrained(run.output_directory)
    else:
        copy_auxiliary_files(run.base_model, run.output_directory, run.tokenizer)
    run.model.save_pretrained(run.output_directory)


def _list_weight_files(run: _Run) -> list[Path]:
    if isinstance(run.model, ButterflyMoeForCausalLM):
        return find_weight_files(run.output_directory)
    return [find_adapter_weights(run.output_directory)]


def _list_notes(run: _Run, loss_before: float, loss: float) -> tuple[str, ...]:
    max_characters = run.settings["data"]["max_characters"]
    notes = [
        f"only the first max_characters={max_characters} of {source} were read"
        for source in run.corpus.truncated_sources
    ]
    if loss > loss_before:
        notes.append(f"the held-out loss rose from {loss_before:.3f} to {loss:.3f}; try a lower learning rate")
    return tuple(notes)


def _check_device(device: DeviceOption, settings: Config) -> None:
    """Raise ValueError if `device` is invalid, or Trainer would use another one."""
    if resolve_device(device).device == CPU or device == AUTO_DEVICE:
        return
    if settings["training"].get("use_cpu"):
        raise ValueError(f"device={str(device)!r} conflicts with use_cpu=true in the config. Omit one of them.")
    if str(device) != "cuda" and torch.cuda.device_count() > 1:
        raise ValueError(
            f"device={str(device)!r} names one GPU, but Trainer uses all that are visible. "
            "Pass device='cuda', and select GPUs with CUDA_VISIBLE_DEVICES."
        )


def _select_training_device(run: _Run) -> DeviceChoice:
    arguments = run.settings["training"]
    if arguments.get("use_cpu"):
        return DeviceChoice(CPU)
    length = max(len(example["input_ids"]) for example in run.dataset["train"])
    token_count = arguments["per_device_train_batch_size"] * length
    return select_device(run.device, lambda: estimate_training_bytes(run.model, token_count))


def _train_and_save(run: _Run) -> Training:
    # `Trainer` imports PEFT and Datasets, which would slow down the start of every other command.
    from .trainer import create_trainer, measure_loss

    start_time = time.monotonic()
    output_directory = run.output_directory
    identity = _compute_identity(run)
    # Trainer would name the repository of `push_to_hub` after the checkpoint directory.
    arguments = {"hub_model_id": output_directory.resolve().name} | run.settings["training"]
    choice = _select_training_device(run)
    arguments["use_cpu"] = choice.device == CPU
    trainer = create_trainer(run.model, run.dataset, output_directory / RUN_DIRECTORY_NAME, arguments, run.progress)
    is_writer = trainer.is_world_process_zero()
    progress = run.progress if is_writer else Progress(enabled=False)
    progress.print_message(choice.format_message())
    with open_run_directory(output_directory, identity) if is_writer else nullcontext(), disable_progress_bars():
        loss_before = measure_loss(trainer, run.dataset["test"])
        progress.print_message(f"Held-out loss before training: {loss_before:.3f}")
        checkpoint = find_last_checkpoint(output_directory)
        if checkpoint is not None:
            progress.print_message(f"Resuming from {checkpoint.name}")
        trainer.train(resume_from_checkpoint=None if checkpoint is None else str(checkpoint))
        loss_trained = measure_loss(trainer, run.dataset["test"])
        if not math.isfinite(loss_trained):
            raise ValueError(f"training diverged with learning_rate={trainer.args.learning_rate}; pass a lower one")
        packing_error = 0.0
        if isinstance(run.model, ButterflyMoeForCausalLM):
            packing_error = run.model.pack().max_error
        loss = measure_loss(trainer, run.dataset["test"]) if packing_error else loss_trained
        if is_writer:
            _save_model(run)
    trainer.accelerator.wait_for_everyone()
    return Training(
        out=output_directory,
        bytes=sum_file_sizes(_list_weight_files(run)),
        steps=trainer.state.global_step,
        loss_before=loss_before,
        loss_trained=loss_trained,
        loss=loss,
        seconds=time.monotonic() - start_time,
        notes=_list_notes(run, loss_before, loss),
    )


def finetune(
    model: str | Path,
    out: str | Path,
    *,
    data: str | Path | Sequence[str | Path],
    columns: Sequence[str] = (),
    steps: int | None = None,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    length: int | None = None,
    seed: int | None = None,
    config: str | Path | Config | None = None,
    method: str | None = None,
    device: DeviceOption = AUTO_DEVICE,
    trust_remote_code: bool = False,
    progress: bool = False,
) -> Training:
    """Fine-tune a converted model, and save the adapter or the packed model. The same call resumes.

    Args:
        model: A Hub repository ID or a directory.
        out: A new or empty directory.
        data: Files, directories or Hub datasets. In conversations, only the assistant's turns are trained.
        columns: The columns of a table that contain the text.
        steps: The number of optimizer steps; by default one epoch.
        learning_rate: AdamW's peak learning rate.
        batch_size: The examples in a step, on each device.
        length: The tokens in an example. It is limited to the model's context.
        seed: Seeds the order of the examples.
        config: A TOML file, or its contents, that overrides `settings.FINETUNING_DEFAULTS`. The options override both.
        method: "lora" (the default), "orbits" or "scales". See `methods.Method`.
        device: "cpu", "cuda" for all visible GPUs, or "auto" for those if a training step fits.
        trust_remote_code: Whether to run the model's custom tokenizer code.
        progress: Whether to show progress on stderr.

    Raises:
        ValueError: If a setting is invalid, the model is not converted, the data is too short, or training diverges.
        OSError: If a file is missing, or `out` holds anything but this run.
        MemoryError: If the config's `unpack_layers` do not fit.
    """
    settings = resolve_finetuning_settings(
        config,
        method,
        steps=steps,
        learning_rate=learning_rate,
        batch_size=batch_size,
        length=length,
        seed=seed,
    )
    data_settings = DataSettings(**settings["data"])
    _check_device(device, settings)
    check_training_directory(Path(out))
    window_length = limit_sequence_length(load_converted_config(model), data_settings.length)
    tokenizer = load_tokenizer(model, trust_remote_code)
    corpus = read_corpus(to_list(data), columns, data_settings, tokenizer)
    dataset = tokenize_corpus(corpus, tokenizer, window_length)
    with disable_progress_bars():
        loaded_model = load_converted_model(model)
    trained_model: PreTrainedModel = loaded_model
    if settings["method"] is Method.LORA:
        transformers.set_seed(settings["training"].get("seed", 0))  # Resuming requires the same initial weights.
        trained_model = add_lora(loaded_model, model, settings["lora_rank"])
    elif settings["method"] is Method.ORBITS:
        loaded_model.add_orbits()
    if settings["unpack_layers"]:
        loaded_model.unpack(settings["unpack_layers"])
    run = _Run(
        model=trained_model,
        base_model=model,
        tokenizer=tokenizer,
        corpus=corpus,
        dataset=dataset,
        settings=settings,
        output_directory=Path(out),
        device=device,
        progress=Progress(enabled=progress),
    )
    return _train_and_save(run)


def pretrain(
    out: str | Path,
    *,
    data: str | Path | Sequence[str | Path],
    columns: Sequence[str] = (),
    steps: int | None = None,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    length: int | None = None,
    seed: int | None = None,
    config: str | Path | Config | None = None,
    device: DeviceOption = AUTO_DEVICE,
    progress: bool = False,
) -> Training:
    """Train a tokenizer and a model from scratch, pack the model and save both. The same call resumes.

    The arguments and errors are those of `finetune`, with `settings.PRETRAINING_DEFAULTS`. The config's table `model`
    holds keywords of `ButterflyMoeConfig`, and `seed` also seeds the initial weights.
    """
    settings = resolve_settings(
        PRETRAINING_DEFAULTS,
        config,
        steps=steps,
        learning_rate=learning_rate,
        batch_size=batch_size,
        length=length,
        seed=seed,
    )
    data_settings = DataSettings(**settings["data"])
    check_integer("vocab_size", settings["model"]["vocab_size"])
    _check_device(device, settings)
    check_training_directory(Path(out))
    corpus = read_corpus(to_list(data), columns, data_settings)
    tokenizer = train_tokenizer(corpus, settings["model"]["vocab_size"])
    dataset = tokenize_corpus(corpus, tokenizer, data_settings.length)
    vocabulary_fields = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    model_fields = {"max_position_embeddings": data_settings.length} | settings["model"] | vocabulary_fields
    transformers.set_seed(settings["training"].get("seed", 0))
    run = _Run(
        model=ButterflyMoeForCausalLM(build_pretraining_config(model_fields)),
        base_model=None,
        tokenizer=tokenizer,
        corpus=corpus,
        dataset=dataset,
        settings=settings,
        output_directory=Path(out),
        device=device,
        progress=Progress(enabled=progress),
    )
    return _train_and_save(run)
