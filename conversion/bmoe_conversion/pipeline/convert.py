"""`convert` and its stages: plan, prepare, calibrate, quantize, distill, finalize and upload."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from functools import partial
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack, cast, overload

import torch
from accelerate import PartialState
from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError
from torch import Tensor
from transformers.utils import CONFIG_NAME

from bmoe_conversion.allocation.targets import AllocationProblem, CompressionTarget, build_allocation_problem
from bmoe_conversion.analysis.inspection import inspect
from bmoe_conversion.calibration.teacher import (
    CalibrationConfig,
    Teacher,
    cache_teacher_outputs,
    read_calibration_windows,
)
from bmoe_conversion.checkpoint.auxiliary_files import copy_verbatim_files
from bmoe_conversion.checkpoint.loading import load_converted_config
from bmoe_conversion.checkpoint.provenance import build_provenance
from bmoe_conversion.checkpoint.resolve import find_weight_files, sum_file_sizes
from bmoe_conversion.checkpoint.resume_store import ResumeStore
from bmoe_conversion.checkpoint.source import Source
from bmoe_conversion.checkpoint.upcycling import DenseSource
from bmoe_conversion.checkpoint.writer import RESUME_DIRECTORY_NAME, check_output_directory, stage_output_directory
from bmoe_conversion.distillation.effort import MAX_MINUTES
from bmoe_conversion.distillation.memory import DistillationMode
from bmoe_conversion.distillation.trainer import distill_model
from bmoe_conversion.utils.devices import AUTO_DEVICE, CPU, DeviceOption, resolve_device
from bmoe_conversion.utils.distributed import broadcast_from_main, run_worker, use_workers
from bmoe_conversion.utils.hashing import compute_digest
from bmoe_conversion.utils.metrics import Scores
from bmoe_conversion.utils.progress import Progress
from bmoe_hf.serialization import hub
from bmoe_hf.serialization.model_card import CARD_NAME, compute_weights_digest, render_card
from bmoe_hf.serialization.shards import open_tensors

from .options import ConversionOptions
from .plan import Plan
from .resource_plan import build_plan, plan_distillation
from .sequential import SequentialQuantizer
from .size_choices import add_suggestion_to_refusal, list_size_choices

_HIGHEST_FIDELITY_NOTE = "The budget exceeds the size of the model at the highest fidelity, so that model was written."
_DISTILLATION_SKIPPED_NOTE = (
    "The converted model is too large to train in the free memory, so distillation was skipped."
)

_QUANTIZATION_KEY = "quantization-result"
_SUMMARY_KEY = "conversion-summary"


@dataclass(frozen=True)
class Conversion:
    """The result of `convert`. Quality is measured on text that was held out from calibration and distillation.

    Attributes:
        out: The directory of the converted model.
        source_bytes: The size of the source's weight files.
        bytes: The size of the converted weight files.
        source_perplexity: The perplexity of the source.
        perplexity: The perplexity of the converted model.
        seconds: The duration of this call.
        kl_divergence: KL(source || converted model), in nats per token.
        notes: Where the result differs from what was requested.
    """

    out: Path
    source_bytes: int
    bytes: int
    source_perplexity: float
    perplexity: float
    seconds: float
    kl_divergence: float
    notes: tuple[str, ...]


class _ConversionSummary(TypedDict):
    """The fields of `Conversion` that are the same in a resumed run."""

    source_bytes: int
    bytes: int
    source_perplexity: float
    perplexity: float
    kl_divergence: float
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class _Job:
    """The inputs that the stages share. Every process has its own."""

    options: ConversionOptions
    source: Source
    plan: Plan
    calibration: CalibrationConfig
    problem: AllocationProblem
    windows: Tensor | None  # the tokenized `data`, if any was given
    provenance: dict[str, Any]
    repo_id: str | None  # to upload to; set only in the main process
    progress: Progress


@dataclass(frozen=True, kw_only=True)
class _QuantizationResult:
    scores: Scores
    distillation_mode: str | None  # the value of a `DistillationMode`, or None to skip distillation
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class _QuantizedModel:
    """What the main process broadcasts after quantization."""

    directory: Path
    teacher_path: Path
    result: _QuantizationResult


def _open_resume_store(model_directory: Path) -> ResumeStore:
    return ResumeStore(model_directory.parent / RESUME_DIRECTORY_NAME)


def _create_source(options: ConversionOptions) -> Source:
    if options.experts is None:
        return Source(options.source, revision=options.revision)
    return DenseSource(options.source, options.experts, options.revision)


def _create_writable_repository(name: str, *, private: bool) -> str:
    """Create the repository unless it exists, and return its ID. Raises `PermissionError` without write access."""
    try:
        repo_id = hub.create_repository(name, private=private)
        HfApi().auth_check(repo_id, write=True)  # creating an existing repository succeeds with any token
    except HfHubHTTPError as error:
        if error.response.status_code not in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise
        raise PermissionError(
            f"push_to_hub={name!r} requires a token with write access to that repository; log in with `hf auth login`"
        ) from error
    return repo_id


def _prepare_job(options: ConversionOptions, source: Source, plan: Plan, progress: Progress) -> _Job:
    """Fetch and validate the inputs, so that any error in them occurs before the long stages."""
    if plan.refusal:
        raise ValueError(f"cannot convert {options.source}: {plan.refusal}")
    provenance = build_provenance(source, options.get_recorded_options(), has_user_data=bool(options.data))
    repo_id = None
    if options.push_to_hub is not None and PartialState().is_main_process:
        repo_id = _create_writable_repository(options.push_to_hub, private=not options.public)
    source.open(options.trust_remote_code)
    problem = build_allocation_problem(source, options.target)
    calibration = options.build_calibration_config(source)
    windows = read_calibration_windows(source, calibration) if calibration.data else None
    return _Job(
        options=options,
        source=source,
        plan=plan,
        calibration=calibration,
        problem=problem,
        windows=windows,
        provenance=provenance,
        repo_id=repo_id,
        progress=progress,
    )


def _compute_job_digest(job: _Job) -> str:
    """Digest everything that determines the result. Only a job with the same digest resumes an interrupted one."""
    options = job.options
    return compute_digest(
        {
            "version": version("bmoe-hf"),
            "source": job.source.digest,
            "target": asdict(options.target),
            "experts": options.experts,
            "effort": asdict(options.distillation_effort),
            "calibration_tokens": job.calibration.calibration_tokens,
            "training_tokens": job.calibration.training_tokens,
            "seed": options.seed,
            "token_ids": None if job.windows is None else job.windows.tolist(),
        }
    )


def _read_fallback_windows(job: _Job) -> Tensor | None:
    """Read the datasets that the plan substitutes for generated text. Returns None if there are none."""
    if not job.plan.text:
        return None
    try:
        return read_calibration_windows(job.source, replace(job.calibration, data=job.plan.text))
    except (ValueError, OSError) as error:
        raise ValueError(
            f"{job.source.name} is too large to generate calibration text in the free memory, and the default datasets "
            f"are unavailable; pass --data: {error}"
        ) from error


def _run_calibration(job: _Job, store: ResumeStore) -> Path:
    """Compute the source's outputs and sensitivities, and return the path of their cache file."""
    windows = job.windows
    if windows is None:
        windows = store.load_or_compute("fallback-windows", partial(_read_fallback_windows, job))
    cache_directory = Path(job.options.cache or store.directory)
    return cache_teacher_outputs(job.source, job.calibration, windows, cache_directory, store, job.progress)


def _run_quantization(job: _Job, teacher_path: Path, model_directory: Path, store: ResumeStore) -> _QuantizationResult:
    """Write a loadable quantized model to `model_directory`."""
    if _QUANTIZATION_KEY in store:
        saved = store.load(_QUANTIZATION_KEY)
        return _QuantizationResult(scores=Scores(**saved.pop("scores")), **saved)

    source = job.source
    source.tokenizer.save_pretrained(model_directory)
    source.save_generation_config(model_directory)
    teacher = Teacher.load(source, teacher_path)
    quantizer = SequentialQuantizer(source, teacher, job.problem, model_directory, job.options.seed)
    scores = quantizer.quantize_model(store, job.progress)
    if not math.isfinite(scores.kl_divergence or 0):
        raise ValueError("the logits of the converted model overflow or are NaN")

    notes = list(source.notes)
    if job.options.target.has_budget and not any(quantizer.lagrange_multipliers):
        notes.append(_HIGHEST_FIDELITY_NOTE)
    distillation_mode = None
    if job.options.distillation_effort.tokens:
        distillation_mode = plan_distillation(source, model_directory)
        if distillation_mode is None:
            notes.append(_DISTILLATION_SKIPPED_NOTE)
    result = _QuantizationResult(
        scores=scores,
        distillation_mode=None if distillation_mode is None else distillation_mode.value,
        notes=tuple(notes),
    )
    store.save(_QUANTIZATION_KEY, asdict(result))
    return result


def _calibrate_and_quantize(job: _Job, model_directory: Path) -> _QuantizedModel | None:
    """Run in the main process. Returns None if an earlier run already finalized the model."""
    store = _open_resume_store(model_directory)
    with use_workers():
        if _SUMMARY_KEY in store:
            return None
        teacher_path = _run_calibration(job, store)
        result = _run_quantization(job, teacher_path, model_directory, store)
    return _QuantizedModel(directory=model_directory, teacher_path=teacher_path, result=result)


def _run_distillation(job: _Job, model: _QuantizedModel) -> Scores:
    """Run in every process. Returns the final scores in the main process."""
    if model.result.distillation_mode is None:
        return model.result.scores
    return distill_model(
        job.source,
        Teacher.load(job.source, model.teacher_path),
        model.directory,
        model.result.scores,
        job.options.distillation_effort,
        DistillationMode(model.result.distillation_mode),
        _open_resume_store(model.directory),
        job.progress,
    )


def _finalize_model(job: _Job, model: _QuantizedModel, scores: Scores) -> None:
    """Write the provenance, model card and license, and save the summary in the resume store."""
    assert scores.reference_perplexity is not None and scores.kl_divergence is not None
    summary = _ConversionSummary(
        source_bytes=sum_file_sizes(job.source.weight_files),
        bytes=sum(inspect(model.directory).file_bytes.values()),  # `inspect` also validates every key and shape
        source_perplexity=scores.reference_perplexity,
        perplexity=scores.perplexity,
        kl_divergence=scores.kl_divergence,
        notes=model.result.notes,
    )
    config = load_converted_config(model.directory)
    measurements = config.origin["measured"] | {
        "source_perplexity": summary["source_perplexity"],
        "perplexity": summary["perplexity"],
        "kl_divergence": summary["kl_divergence"],
        "source_megabytes": summary["source_bytes"] / 1e6,
        "megabytes": summary["bytes"] / 1e6,
        "weights": compute_weights_digest(open_tensors(find_weight_files(model.directory))),
    }
    config.origin = job.provenance | {"measured": measurements}
    # A resumed run cannot rebuild the config, so it is replaced atomically.
    temporary_path = model.directory / ".config"
    config.to_json_file(temporary_path)
    temporary_path.replace(model.directory / CONFIG_NAME)
    (model.directory / CARD_NAME).write_text(render_card(config.origin), encoding="utf-8")
    copy_verbatim_files(job.source.directory, model.directory)
    _open_resume_store(model.directory).save(_SUMMARY_KEY, summary)


def _run_main_process(job: _Job) -> _ConversionSummary:
    """Run the stages in a staging directory, which becomes the output directory on success."""
    with stage_output_directory(job.options.output_directory, _compute_job_digest(job)) as model_directory:
        model = broadcast_from_main(_calibrate_and_quantize(job, model_directory))
        if model is not None:
            scores = _run_distillation(job, model)
            _finalize_model(job, model, scores)
        return broadcast_from_main(_open_resume_store(model_directory).load(_SUMMARY_KEY))


def _run_worker_process(job: _Job) -> _ConversionSummary:
    """The counterpart of `_run_main_process`, with the same sequence of broadcasts."""
    run_worker()
    model: _QuantizedModel | None = broadcast_from_main(None)
    if model is not None:
        _run_distillation(job, model)
    return cast(_ConversionSummary, broadcast_from_main(None))


def _upload_model(output_directory: Path, repo_id: str) -> None:
    try:
        hub.upload_model(output_directory, repo_id)
    except Exception as error:  # the Hub client raises its HTTP library's exceptions as well as its own
        raise OSError(
            f"the model is complete in {output_directory}, but its upload to {repo_id} failed; "
            f"retry with `hf upload`: {error}"
        ) from error


class _ConvertKeywords(TypedDict, total=False):
    """The keywords of `convert` other than `dry_run`, for its overloads."""

    size: int | str | None
    bits: float | None
    ram: int | str | None
    context: int | None
    substrates: int | None
    planes: int | None
    experts: int | None
    effort: int | str | None
    data: str | Path | Sequence[str | Path]
    columns: str | Sequence[str]
    calibration_tokens: int | None
    cache: str | Path | None
    seed: int
    revision: str | None
    trust_remote_code: bool
    push_to_hub: str | None
    public: bool
    device: DeviceOption
    progress: bool


@overload
def convert(
    source: str | Path, out: str | Path, *, dry_run: Literal[False] = False, **keywords: Unpack[_ConvertKeywords]
) -> Conversion: ...


@overload
def convert(
    source: str | Path, out: str | Path, *, dry_run: Literal[True], **keywords: Unpack[_ConvertKeywords]
) -> Plan: ...


@overload
def convert(
    source: str | Path, out: str | Path, *, dry_run: bool, **keywords: Unpack[_ConvertKeywords]
) -> Conversion | Plan: ...


@torch.no_grad()
def convert(
    source: str | Path,
    out: str | Path,
    *,
    size: int | str | None = None,
    bits: float | None = None,
    ram: int | str | None = None,
    context: int | None = None,
    substrates: int | None = None,
    planes: int | None = None,
    experts: int | None = None,
    effort: int | str | None = None,
    data: str | Path | Sequence[str | Path] = (),
    columns: str | Sequence[str] = (),
    calibration_tokens: int | None = None,
    cache: str | Path | None = None,
    seed: int = 0,
    revision: str | None = None,
    trust_remote_code: bool = False,
    dry_run: bool = False,
    push_to_hub: str | None = None,
    public: bool = False,
    device: DeviceOption = AUTO_DEVICE,
    progress: bool = False,
) -> Conversion | Plan:
    """Convert a mixture-of-experts checkpoint, or with `experts` a dense one.

    After an interruption, the same call resumes from the last finished layer or training step. Under
    `accelerate launch` every process must call this function, and they share quantization and distillation.

    `size`, `bits` and `ram` are budgets. Pass at most one of them, or else `substrates`, `planes` or both.

    Args:
        source: A Hub repository ID or a directory.
        out: A new or empty directory. It receives a complete model or nothing.
        size: The maximum size of the weights, in the files and in memory, in bytes or as a string such as "400MB".
        bits: The maximum bits per expert weight, including all overhead.
        ram: The maximum memory for running the model, including imports and the KV cache.
        context: The context length that `ram` reserves memory for. Defaults to 2,048 tokens.
        substrates: The number of substrates in each layer. 1 is the form in the paper.
        planes: The number of ternary planes of every substrate, from 1 to 5. Each takes one bit per weight, unless
            substrates are shared. With shared substrates it defaults to 2, or to 1 if `substrates` is 1.
        experts: For a dense source, the number of experts that each feed-forward network becomes.
        effort: How long to distill, in tokens or as a string such as "200k" or "30min". Defaults to 32,768 tokens with
            a budget, to 98,304 with `substrates` or `experts`, and to 16,384 otherwise.
        data: Files, directories or Hub datasets to calibrate and distill on. By default the source generates the text.
        columns: The columns of tabular `data` that contain the text.
        calibration_tokens: The maximum number of tokens to calibrate on. An additional eighth is held out.
        cache: A directory for the source's text and outputs, which conversions to other sizes then reuse.
        seed: Seeds the selection or generation of text.
        revision: A branch, tag or commit of a source on the Hub.
        trust_remote_code: Whether to run the source's custom tokenizer code.
        dry_run: Whether to return only the `Plan`. No weights are read or downloaded.
        push_to_hub: A repository to upload the result to.
        public: Whether that repository is public, if it is newly created.
        device: "cpu", "cuda", "cuda:N", or "auto": a GPU, unless its memory excludes a stage that the CPU could run.
        progress: Whether to show progress on stderr.

    Returns:
        A `Conversion`, or a `Plan` if `dry_run` is True.

    Raises:
        ValueError: If an option or the source is invalid, or memory or disk space is insufficient.
        OSError: If a file cannot be read or written, `out` is not empty, or the upload fails.
        MemoryError: If an interrupted distillation resumes with a different amount of free memory.
    """
    options = ConversionOptions(
        source=source,
        output_directory=Path(out),
        target=CompressionTarget(size=size, bits=bits, ram=ram, context=context, substrates=substrates, planes=planes),
        experts=experts,
        effort=effort,
        data=data,
        columns=columns,
        calibration_tokens=calibration_tokens,
        cache=cache,
        seed=seed,
        revision=revision,
        trust_remote_code=trust_remote_code,
        push_to_hub=push_to_hub,
        public=public,
        device=device,
    )
    check_output_directory(options.output_directory)
    preferred_device = resolve_device(device).device
    # The timeout must cover the time that workers wait for the main process to calibrate.
    distributed_state = PartialState(cpu=preferred_device == CPU, timeout=timedelta(minutes=MAX_MINUTES))
    is_main_process = distributed_state.is_main_process
    start_time = time.monotonic()

    source_checkpoint = _create_source(options)
    source_checkpoint.validate_metadata(options.trust_remote_code)
    plan = broadcast_from_main(build_plan(source_checkpoint, options))
    plan = add_suggestion_to_refusal(plan, source_checkpoint, options)
    if dry_run:
        return replace(plan, sizes=list_size_choices(source_checkpoint, options))
    source_checkpoint.device = CPU if plan.device == "cpu" else preferred_device
    job = _prepare_job(options, source_checkpoint, plan, Progress(enabled=progress and is_main_process))
    job.progress.print_message(plan.format_summary())
    summary = _run_main_process(job) if is_main_process else _run_worker_process(job)
    distributed_state.wait_for_everyone()
    if job.repo_id is not None:
        _upload_model(options.output_directory, job.repo_id)
    return Conversion(out=options.output_directory, seconds=time.monotonic() - start_time, **summary)
