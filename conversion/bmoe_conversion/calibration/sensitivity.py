"""Sensitivity of the model's output to noise in each row of each weight matrix.

After a Hadamard rotation, quantization adds independent noise to a row's weights. To second order, the KL divergence
from the source is then half the noise energy times the squared gradient of the row's output, for labels drawn from
the model itself (the Fisher information). One backward pass, run one layer at a time, estimates this for every row.
Tokens are treated as independent, although attention lets their errors add up.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, TypedDict, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

import bmoe_kernels
from bmoe_conversion.checkpoint.resume_store import ResumeStore
from bmoe_conversion.checkpoint.source import Source
from bmoe_conversion.quantization.banks import find_packed_banks
from bmoe_conversion.quantization.hessian import compute_damped_cholesky
from bmoe_conversion.quantization.matmul import compute_gram_matrix
from bmoe_conversion.quantization.params import Sensitivities
from bmoe_conversion.quantization.rtn import use_int8_layer
from bmoe_conversion.utils.modeling import LAYERS_PREFIX, get_layer_prefix, get_layers
from bmoe_conversion.utils.progress import Progress
from bmoe_hf.modules.substrates import SubstrateBank

from .activations import LayerActivations, compute_logits
from .first_tokens import count_early_layers

#: The fraction of that divergence that remains after GPTQ in an expert. Experts receive too few tokens to measure it.
EXPERT_GPTQ_ERROR_RATIO = 0.6
_DAMPING = 0.05
#: Sensitivities are measured on little text, so each is smoothed toward a mean with one of these weights: a row's
#: toward its matrix's, a token's toward the vocabulary's, and an expert's toward the typical expert's.
_ROW_PRIOR_WEIGHT = 0.2
_TOKEN_PRIOR_WEIGHT = 0.6
_EXPERT_PRIOR_WEIGHT = 0.3
#: Errors in the early layers depend mostly on the token ID, so they repeat with it and add up by about this factor.
_EARLY_LAYER_FACTOR = 1.2
#: The divergence that is attributed to a relative squared error of 1 in an early layer's output for a first token.
_FIRST_TOKEN_DIVERGENCE = 0.3
#: The least total sensitivity of an expert's gate or up projection, relative to that of its down projection.
_MIN_INPUT_SENSITIVITY_RATIO = 0.5

_BACKWARD_STATE_KEY = "sensitivity-backward"


class _BackwardState(TypedDict):
    """The resumable state of the backward pass."""

    gradients: list[Tensor]  # for each batch, with respect to the output of the next layer to process
    sensitivities: Sensitivities


class _SensitivityAccumulator(TorchFunctionMode):
    """Accumulates the sensitivities of the matmuls whose forward pass runs within this mode, during the backward pass.

    Args:
        root: Contains the banks, which must have 8-bit codes.
        token_count: The total number of tokens in all passes.
        int8_gradient: Whether output gradients may be quantized. The head's may not: unlikely tokens would get none.
    """

    def __init__(self, root: nn.Module, token_count: int, *, int8_gradient: bool) -> None:
        super().__init__()
        self.root = root
        self.token_count = token_count
        self.fisher_sums: dict[SubstrateBank, Tensor] = {}
        self.gptq_error_ratios: dict[SubstrateBank, Tensor] = {}
        self._banks_by_weight_id = {id(bank.packed_weights): bank for bank in find_packed_banks(root)}
        self._multiply = bmoe_kernels.multiply_with_int8_gradient if int8_gradient else bmoe_kernels.multiply

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not bmoe_kernels.multiply:
            return function(*args, **kwargs or {})
        inputs, substrates, token_offsets = args
        outputs = self._multiply(inputs, substrates, token_offsets)
        if outputs.requires_grad:
            bank = self._banks_by_weight_id[id(substrates.packed_weights)]
            inputs = inputs.detach()
            if len(bank.levels) == 1 and bank not in self.gptq_error_ratios:
                hessian = compute_gram_matrix(inputs, torch.float32)
                cholesky_factor = compute_damped_cholesky(hessian[None], _DAMPING)[0]
                self.gptq_error_ratios[bank] = cholesky_factor.diagonal().square().mean()
            input_energies = inputs.norm(dim=1).square()
            outputs.register_hook(partial(self._accumulate_fisher, bank, input_energies, token_offsets.tolist()))
        return outputs

    def _accumulate_fisher(
        self, bank: SubstrateBank, input_energies: Tensor, token_offsets: list[int], grad_output: Tensor
    ) -> None:
        if bank not in self.fisher_sums:
            self.fisher_sums[bank] = torch.zeros_like(bank.scales[..., 0])
        for row_sums, (start, stop) in zip(self.fisher_sums[bank], pairwise(token_offsets), strict=True):
            row_sums += input_energies[start:stop] @ grad_output[start:stop].square()

    def compute_sensitivities(self, prefix: str = "") -> Sensitivities:
        """Return the sensitivities of the quantized modules in `root`. They are zero where no token arrived."""
        sensitivities = {}
        for name, module in self.root.named_modules(prefix=prefix):
            bank = getattr(module, "substrates", None)
            if isinstance(bank, SubstrateBank):
                row_energy = (
                    torch.stack(
                        [bank.dequantize_matrix(index).norm(dim=1) for index in range(len(bank.levels))]
                    ).square()
                    / bank.column_count
                )
                scale = self.gptq_error_ratios.get(bank, EXPERT_GPTQ_ERROR_RATIO) / (2 * self.token_count)
                sensitivities[name] = (self.fisher_sums.get(bank, 0) * row_energy * scale).cpu()
        return sensitivities


def _get_layer_inputs_key(layer_index: int) -> str:
    return f"layer-inputs-{layer_index}"


def save_layer_inputs(store: ResumeStore, layer_index: int, activations: LayerActivations, window_count: int) -> None:
    """Save the hidden states of the first `window_count` windows for `measure_sensitivities`.

    A `layer_index` equal to the number of layers denotes the input of the final norm and head.
    """
    batch_count = math.ceil(window_count / len(activations.batches[0]))
    hidden_states = torch.cat(activations.batches[:batch_count])[:window_count]
    store.save(_get_layer_inputs_key(layer_index), hidden_states.to("cpu", torch.bfloat16))


def delete_sensitivity_state(store: ResumeStore, num_layers: int) -> None:
    """Delete what `save_layer_inputs` and `measure_sensitivities` have saved."""
    store.delete(_BACKWARD_STATE_KEY)
    for layer_index in range(num_layers + 1):
        store.delete(_get_layer_inputs_key(layer_index))


def _sample_logit_gradient(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Return a random gradient for `logits` (length, vocab_size) with the covariance `diag(p) - p p^T` in each row.

    The gradient for a sampled label has that covariance too, but is near zero for most confident predictions and large
    for a few. This one sums the gradients of all labels with random signs, so that every token contributes.
    """
    length, vocab_size = logits.shape
    probabilities = logits.softmax(dim=1)
    # Each row's signs are a different range of one sequence, which needs far fewer random numbers.
    sign_sequence = torch.randint(2, (length + vocab_size - 1,), generator=generator).to(logits).mul_(2).sub_(1)
    gradient = probabilities.sqrt().mul_(sign_sequence.unfold(0, vocab_size, 1))
    return gradient.addcmul_(probabilities, gradient.sum(dim=1, keepdim=True), value=-1)


def _compute_head_gradient(
    model: nn.Module, hidden_states: Tensor, accumulator: _SensitivityAccumulator, generator: torch.Generator
) -> Tensor:
    """Backpropagate `_sample_logit_gradient` to one window's `hidden_states`."""
    hidden_states = hidden_states.detach().requires_grad_()
    with torch.enable_grad(), accumulator:
        logits = compute_logits(model, hidden_states)
    return torch.autograd.grad(logits, hidden_states, _sample_logit_gradient(logits.detach(), generator))[0]


def _backpropagate_head(model: nn.Module, input_batches: list[Tensor], token_count: int, seed: int) -> _BackwardState:
    accumulator = _SensitivityAccumulator(model, token_count, int8_gradient=False)
    generator = torch.Generator().manual_seed(seed)
    gradients = [
        torch.stack([_compute_head_gradient(model, hidden_states, accumulator, generator) for hidden_states in batch])
        for batch in input_batches
    ]
    return _BackwardState(gradients=gradients, sensitivities=accumulator.compute_sensitivities())


def _backpropagate_layer(
    model: nn.Module,
    layer_index: int,
    activations: LayerActivations,
    input_batches: list[Tensor],
    gradients: list[Tensor],
    token_count: int,
) -> Sensitivities:
    """Return a layer's sensitivities, and replace its output `gradients` in place by its input gradients."""
    layer = get_layers(model)[layer_index]
    accumulator = _SensitivityAccumulator(layer, token_count, int8_gradient=True)
    for batch_index, batch in enumerate(input_batches):
        inputs = batch.detach().requires_grad_()
        with torch.enable_grad(), accumulator:
            outputs = activations.run_layer(model, layer_index, inputs)
        gradients[batch_index] = torch.autograd.grad(outputs, inputs, gradients[batch_index].to(outputs.device))[0]
    if not all(gradient.isfinite().all() for gradient in gradients):
        raise ValueError(f"the gradients of layer {layer_index} overflow or are NaN")
    return accumulator.compute_sensitivities(f"{LAYERS_PREFIX}{layer_index}")


def _compute_embedding_sensitivity(
    windows: Tensor, embedded_batches: list[Tensor], gradients: list[Tensor], vocab_size: int
) -> Tensor:
    """Return the sensitivity (1, vocab_size) of each row of the embedding."""
    token_sensitivities = [
        gradient.square().sum(dim=2).cpu() * embedded.square().mean(dim=2).cpu()
        for embedded, gradient in zip(embedded_batches, gradients, strict=True)
    ]
    row_sums = torch.zeros(1, vocab_size).index_add_(1, windows.flatten(), torch.cat(token_sensitivities).view(1, -1))
    return row_sums / windows.numel() / 2


def measure_sensitivities(
    source: Source, model: PreTrainedModel, windows: Tensor, seed: int, store: ResumeStore, progress: Progress
) -> Sensitivities:
    """Measure the sensitivity of every quantizable row, with one layer in memory at a time.

    Args:
        source: The opened source.
        model: From `load_int8_embedding_and_head`.
        windows: Token IDs with shape (window_count, length).
        seed: Seeds the random gradient of the logits.
        store: Must contain the result of `save_layer_inputs` for `windows`, for every layer and the head.
        progress: Counts layers.

    Raises:
        ValueError: If a gradient is not finite.
    """
    activations = LayerActivations(model, windows)
    batch_size = len(activations.batches[0])
    token_count = windows.numel()

    def load_layer_inputs(layer_index: int) -> list[Tensor]:
        return list(store.load(_get_layer_inputs_key(layer_index), source.device).float().split(batch_size))

    def create_state() -> _BackwardState:
        return _backpropagate_head(model, load_layer_inputs(source.num_layers), token_count, seed)

    state, iterations = store.resume_loop(
        _BACKWARD_STATE_KEY, source.num_layers, create_state, progress, "Measuring sensitivities"
    )
    gradients = state["gradients"]
    sensitivities = state["sensitivities"]
    for iteration in iterations:
        layer_index = source.num_layers - 1 - iteration
        with use_int8_layer(source, model, layer_index):
            sensitivities |= _backpropagate_layer(
                model, layer_index, activations, load_layer_inputs(layer_index), gradients, token_count
            )
    for name, module in model.named_modules():
        if name in sensitivities and module is model.get_input_embeddings():
            vocab_size = cast(int, module.num_embeddings)
            sensitivities[name] = _compute_embedding_sensitivity(windows, load_layer_inputs(0), gradients, vocab_size)
    return sensitivities


def measure_first_token_sensitivities(
    source: Source, model: PreTrainedModel, first_tokens: Tensor, seed: int
) -> Sensitivities:
    """Measure how much each row of the early layers changes its layer's output for `first_tokens` (window_count, 1).

    The Fisher information cannot show this, because the divergence does not change until the attention sink fails.
    Each layer's output gets a random gradient instead, whose Fisher information is its relative squared error.
    """
    sensitivities: Sensitivities = {}
    if not len(first_tokens):
        return sensitivities
    activations = LayerActivations(model, first_tokens)
    generator = torch.Generator().manual_seed(seed)
    for layer_index in range(count_early_layers(source)):
        with use_int8_layer(source, model, layer_index):
            input_batches = list(activations.batches)
            activations.advance_layer(model, layer_index)
            gradients = []
            for outputs in activations.batches:
                norms = outputs.norm(dim=2, keepdim=True)
                # A padding token can have an output of almost zero, and would otherwise outweigh all the others.
                norms = norms.maximum(norms.median()).clamp(min=1e-12)
                noise = torch.randn(outputs.shape, generator=generator).to(outputs.device)
                gradients.append(noise * math.sqrt(2 * _FIRST_TOKEN_DIVERGENCE) / norms)
            sensitivities |= _backpropagate_layer(
                model, layer_index, activations, input_batches, gradients, len(first_tokens)
            )
    return sensitivities


def _apply_sensitivity_floor(sensitivities: Tensor, down_sensitivities: Tensor) -> Tensor:
    """Scale up an expert's gate or up `sensitivities` (E, F) where its down projection is much more sensitive.

    The expert that creates an attention sink has an output so large that the norms cancel any small change of its
    magnitude. Its gate and up projections therefore have almost no gradient, although pruning them ruins the model.
    """
    min_totals = _MIN_INPUT_SENSITIVITY_RATIO * down_sensitivities.sum(dim=1, keepdim=True)
    totals = sensitivities.sum(dim=1, keepdim=True)
    shares = (sensitivities / totals).nan_to_num(1 / sensitivities.shape[1])
    return torch.where(totals < min_totals, shares * min_totals, sensitivities)


def smooth_sensitivities(source: Source, sensitivities: Sensitivities) -> Sensitivities:
    """Smooth measured sensitivities, so that rows and experts that the calibration text rarely used still get bits."""
    expert_names = [name for name in sensitivities if name.rpartition(".")[0] in source.expert_configs]
    expert_means = [sensitivities[name].sum(dim=1).mean() for name in expert_names]
    typical_expert = torch.stack(expert_means).median() if expert_means else 0
    backbone_means = [rows.mean().item() for name, rows in sensitivities.items() if name not in expert_names]
    early_prefixes = tuple(map(get_layer_prefix, range(count_early_layers(source))))

    result = {}
    for name, measured in sensitivities.items():
        prior_weight = _ROW_PRIOR_WEIGHT if name.startswith(LAYERS_PREFIX) else _TOKEN_PRIOR_WEIGHT
        smoothed = (measured + prior_weight * measured.mean(dim=1, keepdim=True)) / (1 + prior_weight)
        if name in expert_names:
            smoothed = _apply_sensitivity_floor(smoothed, sensitivities[name.rpartition(".")[0] + ".w_down"])
            row_count = measured.shape[1]
            smoothed = (smoothed + _EXPERT_PRIOR_WEIGHT * typical_expert / row_count) / (1 + _EXPERT_PRIOR_WEIGHT)
            if name.startswith(early_prefixes):
                smoothed *= _EARLY_LAYER_FACTOR
        elif not measured.any():  # a matrix without gradients, such as the indexer of sparse attention
            smoothed = torch.full_like(measured, max(backbone_means))
        result[name] = smoothed
    return result
