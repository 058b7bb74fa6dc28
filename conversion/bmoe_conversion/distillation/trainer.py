"""End-to-end distillation: the converted model is trained on its source's next-token distributions.

Training runs in rounds, and the schedule does not depend on their number, so a longer run passes through every result
of a shorter one. The last result is kept, unless an earlier one was significantly better on held-out text.
"""

import math
import time
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, cast

import torch
from accelerate import PartialState
from accelerate.utils import reduce
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as run_with_checkpointing

from bmoe_conversion.calibration.activations import compute_logits
from bmoe_conversion.calibration.teacher import Teacher
from bmoe_conversion.checkpoint.loading import load_converted_model
from bmoe_conversion.checkpoint.resolve import find_weight_files
from bmoe_conversion.checkpoint.resume_store import ResumeStore
from bmoe_conversion.checkpoint.source import Source
from bmoe_conversion.checkpoint.writer import write_tensors
from bmoe_conversion.quantization.banks import find_packed_banks
from bmoe_conversion.quantization.rtn import load_int8_embedding_and_head
from bmoe_conversion.utils.metrics import Scores, compute_scores
from bmoe_conversion.utils.modeling import get_layers, iterate_window_logits
from bmoe_conversion.utils.progress import Progress, disable_progress_bars
from bmoe_hf import ButterflyMoeForCausalLM
from bmoe_hf.serialization import checkpoint

from .effort import Effort, count_steps_per_round
from .memory import DistillationMode
from .student import Student

#: The learning rate for an initial KL divergence of one nat. It scales with the square root of the divergence.
_BASE_LEARNING_RATE = 0.004
_MAX_LEARNING_RATE = 0.03
_WARMUP_STEPS = 4
_DECAY_STEPS = 48
_MAX_GRAD_NORM = 1e-3
#: Evaluation and saving use a running average of the offsets that favors the last `1 / _AVERAGE_RECENCY` of the steps.
_AVERAGE_RECENCY = 4
#: Any change of a model flips some routing decisions, so its divergence on n tokens has a relative standard error of
#: about `1 / sqrt(n)`. That can exceed the gain of a round, so only an increase of this many standard errors counts.
_SIGNIFICANT_STANDARD_ERRORS = 3
_MAX_DIVERGENCE_TOLERANCE = 0.1

_CHECKPOINT_KEY = "distillation-checkpoint"
_RESULT_KEY = "distillation-result"


class _DistillerState(TypedDict):
    step_count: int
    offsets: dict[str, Tensor]
    average_offsets: dict[str, Tensor]
    optimizer: dict[str, Any]


class _TrainingCheckpoint(TypedDict):
    distiller: _DistillerState
    lowest_divergence: float
    accepted_scores: dict[str, Any]  # the fields of `Scores`
    accepted_offsets: dict[str, Tensor] | None  # None until the result of a round is accepted
    elapsed_seconds: float


class _TrainingResult(TypedDict):
    scores: dict[str, Any]  # the fields of `Scores`
    tensors: dict[str, Tensor]  # replacements for the checkpoint's tensors; empty if no round was accepted


class Distiller:
    """Runs optimizer steps on a `Student`.

    Args:
        source: The opened source, whose head turns the teacher's hidden states into target distributions.
        teacher: The training and held-out data.
        model: The converted model, which is modified.
        initial_divergence: Its KL divergence from the source, which sets the learning rate.
        mode: How the backward pass runs.
    """

    def __init__(
        self,
        source: Source,
        teacher: Teacher,
        model: ButterflyMoeForCausalLM,
        initial_divergence: float,
        mode: DistillationMode,
    ) -> None:
        self.source = source
        self.teacher = teacher
        self.student = Student(model)
        self.distributed_state = PartialState()
        self.int8_teacher_head = load_int8_embedding_and_head(source)
        self.frozen_banks = find_packed_banks(model)
        if mode is DistillationMode.LOW_MEMORY:
            # Transformers' own checkpointing requires training mode, which would also enable dropout and router jitter.
            for layer in get_layers(model):
                layer.forward = partial(run_with_checkpointing, layer.forward, use_reentrant=False)
        learning_rate = _BASE_LEARNING_RATE * math.sqrt(max(initial_divergence, 0))
        self.peak_learning_rate = min(learning_rate, _MAX_LEARNING_RATE)
        self.optimizer = torch.optim.Adam(self.student.offsets.values(), betas=(0.9, 0.98), eps=1e-10, fused=True)
        self.average_offsets = {name: offset.detach().clone() for name, offset in self.student.offsets.items()}
        self.step_count = 0

    def state_dict(self) -> _DistillerState:
        return _DistillerState(
            step_count=self.step_count,
            offsets={name: offset.detach() for name, offset in self.student.offsets.items()},
            average_offsets=self.average_offsets,
            optimizer=self.optimizer.state_dict(),
        )

    def load_state_dict(self, state: _DistillerState) -> None:
        if state["offsets"].keys() != self.student.offsets.keys():
            raise MemoryError(
                "cannot resume distillation: the interrupted run had a different amount of free memory, "
                "and therefore trained a different set of parameters"
            )
        self.step_count = state["step_count"]
        self.average_offsets = state["average_offsets"]
        for name, offset in self.student.offsets.items():
            offset.data.copy_(state["offsets"][name])
        self.optimizer.load_state_dict(state["optimizer"])

    def _compute_gradients(self, window_index: int) -> None:
        device = self.student.model.device
        window = self.teacher.training.windows[window_index].to(device)
        teacher_states = self.teacher.training.hidden_states[window_index].to(device)
        target_probabilities = compute_logits(self.int8_teacher_head, teacher_states.float()).softmax(dim=1)
        with self.student.track_gradients():
            logits = self.student.model(input_ids=window[None], use_cache=False).logits[0]
            # The gradient of the KL divergence in closed form, which saves autograd's passes over the vocabulary.
            logits.backward(logits.detach().softmax(dim=1).sub_(target_probabilities).div_(len(window)))

    def _average_gradients_across_processes(self) -> None:
        gradients = [offset.grad for offset in self.student.offsets.values() if offset.grad is not None]
        flat_mean = reduce(torch.cat([gradient.flatten() for gradient in gradients]), "mean")
        means = flat_mean.split([gradient.numel() for gradient in gradients])
        for gradient, mean in zip(gradients, means, strict=True):
            gradient.copy_(mean.view_as(gradient))

    def _compute_learning_rate(self) -> float:
        warmup_factor = min(self.step_count / _WARMUP_STEPS, 1)
        return self.peak_learning_rate * warmup_factor / math.sqrt(1 + self.step_count / _DECAY_STEPS)

    def run_step(self) -> None:
        """Train on one window in each process."""
        process_count = self.distributed_state.num_processes
        sample_index = self.step_count * process_count + self.distributed_state.process_index
        self._compute_gradients(sample_index % len(self.teacher.training.windows))
        self.step_count += 1
        if process_count > 1:
            self._average_gradients_across_processes()
        offsets = self.student.offsets
        # Without clipping, one window with very large gradients would destabilize the model and then stall Adam.
        grad_norm = torch.nn.utils.clip_grad_norm_(offsets.values(), _MAX_GRAD_NORM)
        if grad_norm.isfinite():
            self.optimizer.param_groups[0]["lr"] = self._compute_learning_rate()
            self.optimizer.step()
        self.optimizer.zero_grad()
        for name, average in self.average_offsets.items():
            average.lerp_(offsets[name], _AVERAGE_RECENCY / (self.step_count + _AVERAGE_RECENCY - 1))

    def evaluate_average(self) -> Scores:
        """Score the average offsets on the held-out text."""
        teacher_head = self.source.load_embedding_and_head()
        self.student.apply_offsets(self.average_offsets)
        model = self.student.model
        held_out = self.teacher.held_out
        logits = iterate_window_logits(model, held_out.windows.to(model.device))
        reference_logits = (compute_logits(teacher_head, states.to(model.device)) for states in held_out.hidden_states)
        return compute_scores(held_out.windows, logits, reference_logits)

    def export_tensors(self, offsets: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Apply `offsets`, pack the model and return its tensors in checkpoint format, except for the frozen codes."""
        self.student.apply_offsets(offsets)
        self.student.pack_model()
        frozen_ids = {id(bank.packed_weights) for bank in self.frozen_banks}
        state_dict = {
            key: tensor.detach()
            for key, tensor in self.student.model.state_dict(keep_vars=True).items()
            if id(tensor) not in frozen_ids
        }
        return checkpoint.encode_state_dict(self.student.model, state_dict)


def is_round_accepted(scores: Scores, lowest_divergence: float) -> bool:
    """Return whether the divergence in `scores` is not significantly above the lowest of all earlier states."""
    assert scores.kl_divergence is not None
    tolerance = min(_SIGNIFICANT_STANDARD_ERRORS / math.sqrt(max(scores.tokens, 1)), _MAX_DIVERGENCE_TOLERANCE)
    return scores.kl_divergence < (1 + tolerance) * lowest_divergence


def _should_start_round(effort: Effort, completed_rounds: int, elapsed_seconds: float) -> bool:
    if effort.minutes is None:
        return completed_rounds < effort.rounds
    is_expired = torch.tensor(float(elapsed_seconds >= 60 * effort.minutes), device=PartialState().device)
    return not reduce(is_expired, "sum")  # all processes must stop after the same round


def _train_model(
    source: Source,
    teacher: Teacher,
    model_directory: Path,
    initial_scores: Scores,
    effort: Effort,
    mode: DistillationMode,
    store: ResumeStore,
    progress: Progress,
) -> _TrainingResult:
    with disable_progress_bars():
        model = load_converted_model(model_directory)
    nn.Module.to(model, source.device)
    lowest_divergence = initial_scores.kl_divergence or 0.0
    distiller = Distiller(source, teacher, model, lowest_divergence, mode)
    tokens_per_step = teacher.training.windows.shape[1] * distiller.distributed_state.num_processes
    steps_per_round = count_steps_per_round(tokens_per_step)

    accepted_scores = initial_scores
    accepted_offsets = None
    previous_seconds = 0.0
    if _CHECKPOINT_KEY in store:
        saved: _TrainingCheckpoint = store.load(_CHECKPOINT_KEY, source.device)
        distiller.load_state_dict(saved["distiller"])
        lowest_divergence = saved["lowest_divergence"]
        accepted_scores = Scores(**saved["accepted_scores"])
        accepted_offsets = saved["accepted_offsets"]
        previous_seconds = saved["elapsed_seconds"]
        del saved
    start_time = time.monotonic() - previous_seconds
    distiller.distributed_state.wait_for_everyone()  # all must load the checkpoint before it is overwritten

    def should_continue() -> bool:
        completed_rounds, steps_into_round = divmod(distiller.step_count, steps_per_round)
        return steps_into_round > 0 or _should_start_round(effort, completed_rounds, time.monotonic() - start_time)

    total_tokens = None if effort.minutes else effort.rounds * steps_per_round * tokens_per_step
    with progress.create_bar(total_tokens, "Distilling", "token") as bar:
        bar.update(distiller.step_count * tokens_per_step)
        while should_continue():
            distiller.run_step()
            bar.update(tokens_per_step)
            if not distiller.distributed_state.is_main_process:
                continue
            if distiller.step_count % steps_per_round == 0:
                scores = distiller.evaluate_average()
                if is_round_accepted(scores, lowest_divergence):
                    lowest_divergence = min(lowest_divergence, cast(float, scores.kl_divergence))
                    accepted_scores = scores
                    accepted_offsets = {name: average.clone() for name, average in distiller.average_offsets.items()}
            training_checkpoint = _TrainingCheckpoint(
                distiller=distiller.state_dict(),
                lowest_divergence=lowest_divergence,
                accepted_scores=asdict(accepted_scores),
                accepted_offsets=accepted_offsets,
                elapsed_seconds=time.monotonic() - start_time,
            )
            store.save_if_due(_CHECKPOINT_KEY, training_checkpoint)
    tensors = {} if accepted_offsets is None else distiller.export_tensors(accepted_offsets)
    return _TrainingResult(scores=asdict(accepted_scores), tensors=tensors)


def _update_shards(model_directory: Path, replacements: Mapping[str, Tensor]) -> None:
    for path in find_weight_files(model_directory):
        stored_tensors = load_file(path, backend="pread")  # Windows cannot replace a mapped file
        tensors = {key: replacements.get(key, tensor).to("cpu", tensor.dtype) for key, tensor in stored_tensors.items()}
        write_tensors(tensors, path)


def distill_model(
    source: Source,
    teacher: Teacher,
    model_directory: Path,
    initial_scores: Scores,
    effort: Effort,
    mode: DistillationMode,
    store: ResumeStore,
    progress: Progress,
) -> Scores:
    """Distill a converted model and overwrite its weights if a round is accepted. Every process must call this.

    Args:
        source: The opened source.
        teacher: The training and held-out data.
        model_directory: The converted model. Only the main process writes to it.
        initial_scores: The model's scores on the held-out text.
        effort: How long to train.
        mode: From `select_distillation_mode`.
        store: Holds periodic training checkpoints and the result.
        progress: Counts tokens.

    Returns:
        In the main process, the scores of the saved model. Other processes return `initial_scores`.

    Raises:
        MemoryError: If a resumed run would train different parameters, because the free memory changed.
    """
    train = partial(_train_model, source, teacher, model_directory, initial_scores, effort, mode, store, progress)
    if not PartialState().is_main_process:
        if _RESULT_KEY not in store:
            train()
        return initial_scores
    # The shards change only after the result is saved, because a resumed run trains from their original contents.
    result = store.load_or_compute(_RESULT_KEY, train)
    if result["tensors"]:
        _update_shards(model_directory, result["tensors"])
    return Scores(**result["scores"])
