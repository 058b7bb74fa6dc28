"""GPTQ for a layer's experts, minimizing the change of the layer's output on calibration tokens.

The gate and up projections are quantized first. Each down projection is then quantized with the Hessian of the
quantized activations. At low rates it is first corrected by ridge regression for the error so far.

Shapes: T tokens, S substrates, and batches of B substrates.
"""

from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bmoe_conversion.utils.distributed import distributed_map
from bmoe_conversion.utils.modeling import ExpertInputs
from bmoe_hf import OrbitExperts
from bmoe_hf.modules.butterfly import Angles
from bmoe_hf.modules.grids import count_planes
from bmoe_hf.modules.substrates import SubstrateBank
from bmoe_kernels.layout import TILE_SIZE
from bmoe_kernels.reference.experts import apply_activation

from .banks import assign_matrices, create_trellis_bank, multiply_by_matrix
from .dense import DenseExperts
from .gptq import quantize_gptq
from .hessian import compute_block_hessians, compute_damped_cholesky, compute_outlier_weights
from .matmul import approximate_matmul, get_fast_matmul_dtype
from .params import TRELLIS_ERRORS, ExpertsPlan, GridParams, QuantizationParams, QuantizedMatrices, TrellisParams
from .rtn import SHARED_ROTATIONS, create_empty_experts, rotate_rows
from .trellis import quantize_trellis

#: An expert receives few tokens relative to its width. Its Hessian is therefore pooled with the layer's, weighted as
#: this many tokens, and damped much more than is usual for a dense model.
_PRIOR_TOKEN_COUNT = 1000
_INPUT_DAMPING = 0.5
_DOWN_DAMPING = 0.15
#: The energy of a neuron generalizes to other text better than its correlations do, so it gets this extra weight.
_NEURON_ENERGY_WEIGHT = 0.5
#: Of an expert's tokens beyond this many, only the half with the higher routing weights improves its Hessians.
_MIN_HESSIAN_TOKEN_COUNT = 1024
#: The ridge of the down projection's correction, in tokens. A shared substrate has much more error to correct.
_RIDGE_TOKEN_COUNT = 14000
_SHARED_RIDGE_TOKEN_COUNT = 1000
#: Below this predicted relative squared error of the up projections, the correction gains under 1%.
_MIN_ERROR_TO_CORRECT = 0.12
#: Unlike noise, the shrinkage of outputs accumulates over layers. This fraction of it (in log scale) is undone.
_GAIN_RESTORATION = 0.7
#: The numbers of tokens on which the layer's Hessian, its gain and its error are estimated.
_PRIOR_SAMPLE_TOKEN_COUNT = 8192
_GAIN_SAMPLE_TOKEN_COUNT = 1024
_ERROR_SAMPLE_TOKEN_COUNT = 512
#: Substrates are quantized in batches, to reduce Python overhead, whose Hessians take at most this many bytes.
_BATCH_BYTES = 32 << 20


class _SubstrateTokens(NamedTuple):
    """The tokens that are routed to one substrate."""

    indices: Tensor  # (token_count,), ascending
    routing_weights: Tensor  # (token_count, 1)


class _QuantizationJob(NamedTuple):
    """The arguments of `_quantize_projections`, for projections that have the same inputs."""

    hessians: Tensor  # (B * block_count, block_size, block_size)
    weights: list[Tensor]  # (B, out_features, in_features) for each projection
    params: list[QuantizationParams]
    damping: float


def _quantize_projections(
    hessians: Tensor, weights: list[Tensor], params: list[QuantizationParams], damping: float
) -> list[QuantizedMatrices]:
    """Quantize each projection, with one shared factorization. May run in a worker."""
    if isinstance(params[0], GridParams):
        return quantize_gptq(hessians, weights, cast(list[GridParams], params), damping)
    return quantize_trellis(hessians, weights, cast(list[TrellisParams], params), damping)


def _group_tokens_by_substrate(inputs: ExpertInputs, substrate_of: Tensor) -> list[_SubstrateTokens]:
    """A token that selects several experts of one substrate appears once, with the sum of their routing weights."""
    substrate_count = int(substrate_of.max()) + 1
    # An expert index out of range marks an empty slot. It maps to an extra substrate, which is then dropped.
    expert_indices = inputs.expert_indices.long().clamp(-1, len(substrate_of))
    substrate_indices = F.pad(substrate_of, (0, 1), value=substrate_count)[expert_indices]
    routing_weights = inputs.hidden_states.new_zeros(len(substrate_indices), substrate_count + 1)
    routing_weights.scatter_add_(1, substrate_indices, inputs.routing_weights.float())
    groups = []
    for substrate_weights in routing_weights.T[:substrate_count]:
        token_indices = substrate_weights.nonzero()[:, 0]
        groups.append(_SubstrateTokens(token_indices, substrate_weights[token_indices, None]))
    return groups


def _select_hessian_tokens(tokens: _SubstrateTokens) -> _SubstrateTokens:
    """Drop up to half of `tokens`: those with the lowest routing weights."""
    token_count = len(tokens.indices)
    kept_count = max(token_count // 2, min(token_count, _MIN_HESSIAN_TOKEN_COUNT))
    kept = tokens.routing_weights[:, 0].abs().argsort(descending=True, stable=True)[:kept_count].sort().values
    return _SubstrateTokens(tokens.indices[kept], tokens.routing_weights[kept])


def _needs_correction(plan: ExpertsPlan) -> bool:
    """Whether the down projections are corrected for the error of the gate and up projections."""
    params = plan.params["up"]
    if isinstance(params, GridParams):
        return True
    sensitivities = params.row_sensitivities
    row_rates = params.rates.repeat_interleave(TILE_SIZE, dim=1)[:, : sensitivities.shape[1]]
    divergence = (sensitivities * sensitivities.new_tensor(TRELLIS_ERRORS)[row_rates]).sum()
    return bool(divergence > _MIN_ERROR_TO_CORRECT * sensitivities.sum())


def count_required_outputs(plan: ExpertsPlan, token_count: int) -> int:
    """Return for how many of `token_count` calibration tokens `quantize_experts_gptq` needs the source's outputs."""
    return token_count if _needs_correction(plan) else min(token_count, _GAIN_SAMPLE_TOKEN_COUNT)


def _compute_down_hessians(inputs: Tensor, theta: Angles | None) -> Tensor:
    """Return the regularized block Hessians for one down projection's `inputs` (token_count, N), rotated by `theta`."""
    # Neuron activations have heavy tails, so a few tokens would otherwise determine the Hessian.
    norms = inputs.norm(dim=1, keepdim=True, dtype=torch.float32)
    token_weights = compute_outlier_weights(inputs) * (norms.nanmedian() / norms).nan_to_num(1).clamp(0.25, 2).sqrt()
    hessians = compute_block_hessians(inputs * token_weights.to(inputs.dtype))
    if len(hessians) == 1:
        neuron_hessian = rotate_rows(rotate_rows(hessians[0], theta, transpose=False).T, theta, transpose=False)
        neuron_hessian.diagonal().mul_(1 + _NEURON_ENERGY_WEIGHT)
        hessians = rotate_rows(rotate_rows(neuron_hessian, theta).T, theta)[None]
    diagonals = hessians.diagonal(dim1=1, dim2=2)
    mean_diagonals = diagonals.mean(dim=1, keepdim=True)
    # Experts have no neurons in common, so this prior is isotropic, and weaker than that of the inputs. It is the whole
    # Hessian if no token reaches the substrate, or its activations are zero.
    diagonals += torch.where(mean_diagonals > 0, mean_diagonals * _PRIOR_TOKEN_COUNT / 6 / max(len(inputs), 1), 1)
    return hessians


def _gather_neurons(dense: DenseExperts, neuron_indices: Tensor) -> DenseExperts:
    """Return one expert for each row of `neuron_indices` (S, intermediate_size), made of those neurons."""
    weights = {name: dense.weights[name].flatten(0, 1)[neuron_indices] for name in dense.input_projection_names}
    weights["down"] = dense.weights["down"].mT.flatten(0, 1)[neuron_indices].mT
    biases = {}
    if dense.biases:
        biases = {name: dense.biases[name].flatten()[neuron_indices] for name in dense.input_projection_names}
    return replace(dense, weights=weights, biases=biases)


def _compute_output_bias(dense: DenseExperts, inputs: ExpertInputs, outputs: Tensor) -> Tensor:
    """Return the part of `outputs` that is due to the down projections' biases; zeros (T, 1) if there are none."""
    if not dense.biases:
        return outputs.new_zeros(len(outputs), 1)
    output_bias = torch.zeros_like(outputs)
    expert_tokens = inputs.group_by_expert(len(dense))
    for bias, (token_indices, routing_weights) in zip(dense.biases["down"], expert_tokens, strict=True):
        output_bias.index_add_(0, token_indices, routing_weights[:, None] * bias)
    return output_bias


class _SubstrateQuantizer:
    """Fills the substrates of `experts`. Call `quantize_input_projections`, then `quantize_down_projections`.

    Args:
        experts: From `create_empty_experts`.
        dense: The unquantized weights of each substrate.
        plan: The quantization parameters.
        inputs: The calibration inputs of the layer's experts.
    """

    def __init__(self, experts: OrbitExperts, dense: DenseExperts, plan: ExpertsPlan, inputs: ExpertInputs) -> None:
        self.experts = experts
        self.dense = dense
        self.plan = plan
        self.tokens = _group_tokens_by_substrate(inputs, experts.substrate_of)
        self.needs_correction = _needs_correction(plan)
        if not self.needs_correction:
            self.tokens = list(map(_select_hessian_tokens, self.tokens))
        hessian_bytes = 4 * max(experts.hidden_size, experts.intermediate_size) ** 2
        batch_size = max(_BATCH_BYTES // hessian_bytes, 1)
        self.batches = [slice(start, start + batch_size) for start in range(0, len(dense), batch_size)]
        #: For each substrate, the rotated inputs of its down projection, multiplied by the routing weights.
        self.down_inputs: list[Tensor] = []

    def _get_bank(self, projection_name: str) -> SubstrateBank:
        return cast(SubstrateBank, self.experts.projections()[projection_name].substrates)

    def quantize_input_projections(self, hidden_states: Tensor) -> None:
        """Quantize the gate and up projections for `hidden_states` (T, hidden_size), and compute `down_inputs`."""
        rotated_states = rotate_rows(hidden_states, self.experts.theta_in)
        sample = rotated_states[:: max(len(rotated_states) // _PRIOR_SAMPLE_TOKEN_COUNT, 1)]
        prior_hessians = compute_block_hessians(sample) * (_PRIOR_TOKEN_COUNT / len(sample))
        rotated_states = rotated_states.to(get_fast_matmul_dtype(rotated_states.device))

        jobs = (self._build_input_job(batch, rotated_states, prior_hessians) for batch in self.batches)
        results = distributed_map(_quantize_projections, jobs)
        for batch in self.batches:
            self._store_input_projections(batch, next(results), rotated_states)

    def _build_input_job(self, batch: slice, rotated_states: Tensor, prior_hessians: Tensor) -> _QuantizationJob:
        def compute_hessians(tokens: _SubstrateTokens) -> Tensor:
            indices, routing_weights = _select_hessian_tokens(tokens) if self.needs_correction else tokens
            token_weights = (routing_weights / routing_weights.square().mean().sqrt()).to(rotated_states.dtype)
            return compute_block_hessians(rotated_states.index_select(0, indices).mul_(token_weights)) + prior_hessians

        names = self.dense.input_projection_names
        return _QuantizationJob(
            hessians=torch.cat([compute_hessians(tokens) for tokens in self.tokens[batch]]),
            weights=[rotate_rows(self.dense.weights[name][batch], self.experts.theta_in) for name in names],
            params=[self.plan.params[name].select_matrices(batch) for name in names],
            damping=_INPUT_DAMPING,
        )

    def _compute_intermediate(self, substrate_index: int, rotated_states: Tensor) -> Tensor:
        """Return the activations (T, intermediate_size) of a substrate whose input projections are quantized."""
        projected = {}
        for name in self.dense.input_projection_names:
            projected[name] = multiply_by_matrix(rotated_states, self._get_bank(name), substrate_index)
            if self.dense.biases:
                projected[name] += self.dense.biases[name][substrate_index]
        return apply_activation(self.experts.activation, projected.get("gate"), projected["up"])

    def _store_input_projections(self, batch: slice, results: list[QuantizedMatrices], rotated_states: Tensor) -> None:
        for name, matrices in zip(self.dense.input_projection_names, results, strict=True):
            assign_matrices(self._get_bank(name), batch.start, matrices)
        down_params = self.plan.params["down"].select_matrices(batch)
        for index, tokens in enumerate(self.tokens[batch]):
            states = rotated_states.index_select(0, tokens.indices).float()
            intermediate = self._compute_intermediate(batch.start + index, states)
            intermediate = rotate_rows(intermediate, self.experts.theta_hidden)
            if isinstance(down_params, TrellisParams):  # a pruned neuron with a bias is not zero, but has no effect
                intermediate[:, down_params.stored_column_counts[index] :] = 0
            self.down_inputs.append((intermediate * tokens.routing_weights).to(rotated_states.dtype))

    def _compute_residual(self, targets: Tensor) -> Tensor:
        """Return `targets` minus the output with unquantized down projections."""
        residual = targets.clone()
        for weight, inputs, tokens in zip(self.dense.weights["down"], self.down_inputs, self.tokens, strict=True):
            outputs = approximate_matmul(inputs, rotate_rows(weight, self.experts.theta_hidden).T)
            residual.index_add_(0, tokens.indices, outputs, alpha=-1)
        return residual

    def quantize_down_projections(self, targets: Tensor) -> None:
        """Quantize the down projections so that the layer's output approximates `targets` (T, hidden_size)."""
        residual = self._compute_residual(targets) if self.needs_correction else None
        jobs = (self._build_down_job(batch, residual) for batch in self.batches)
        results = distributed_map(_quantize_projections, jobs)
        for batch in self.batches:
            assign_matrices(self._get_bank("down"), batch.start, next(results)[0])

    def _build_down_job(self, batch: slice, residual: Tensor | None) -> _QuantizationJob:
        weights = rotate_rows(self.dense.weights["down"][batch], self.experts.theta_hidden)
        if residual is not None:
            for substrate_index, weight in enumerate(weights, batch.start):
                self._correct_down_projection(substrate_index, weight, residual)
        hessians = [_compute_down_hessians(inputs, self.experts.theta_hidden) for inputs in self.down_inputs[batch]]
        params = self.plan.params["down"].select_matrices(batch)
        return _QuantizationJob(torch.cat(hessians), [weights], [params], _DOWN_DAMPING)

    def _correct_down_projection(self, substrate_index: int, weight: Tensor, residual: Tensor) -> None:
        """Correct one down projection for the layer's error, whichever expert caused it.

        Args:
            substrate_index: The substrate that `weight` belongs to.
            weight: The rotated weight (hidden_size, intermediate_size). It is corrected in place.
            residual: The layer's remaining error (T, hidden_size), updated in place.
        """
        inputs = self.down_inputs[substrate_index]
        token_indices = self.tokens[substrate_index].indices
        is_shared = self.experts.substrate_indices.count(substrate_index) > 1
        ridge_token_count = _SHARED_RIDGE_TOKEN_COUNT if is_shared else _RIDGE_TOKEN_COUNT
        # The residual of an attention sink is an outlier also for the experts that do not create the sink.
        outlier_weights = compute_outlier_weights(inputs).minimum(compute_outlier_weights(residual[token_indices]))
        weighted_inputs = inputs * outlier_weights.to(inputs.dtype)
        hessians = compute_block_hessians(weighted_inputs)

        block_size = hessians.shape[1]
        for block_index, hessian in enumerate(hessians):
            columns = slice(block_index * block_size, (block_index + 1) * block_size)
            mean_diagonal = hessian.diagonal().mean()
            if not mean_diagonal > 0:  # no token reaches this substrate, or its activations are zero
                continue
            cross_covariance = approximate_matmul(
                weighted_inputs[:, columns].T, residual[token_indices] * outlier_weights
            )
            cholesky_factor = compute_damped_cholesky(hessian[None], ridge_token_count / len(inputs))[0]
            correction = torch.cholesky_solve(cross_covariance.div_(mean_diagonal), cholesky_factor)
            weight[:, columns] += correction.T
            residual.index_add_(0, token_indices, approximate_matmul(inputs[:, columns], correction), alpha=-1)


def _restore_output_gain(experts: OrbitExperts, inputs: ExpertInputs, targets: Tensor, output_bias: Tensor) -> None:
    """Scale up the down projections to undo most of the shrinkage of the output."""
    sample = slice(_GAIN_SAMPLE_TOKEN_COUNT)
    actual = experts(*inputs.select_tokens(sample)) - output_bias[sample]
    expected = targets[sample]
    token_gains = (actual * expected).sum(dim=1) / expected.square().sum(dim=1)
    gain = token_gains.nanmedian().nan_to_num(1).clamp(0.6, 1)
    scales = cast(SubstrateBank, experts.projections()["down"].substrates).scales
    scales.mul_(gain**-_GAIN_RESTORATION)


def measure_relative_error(experts: nn.Module, inputs: ExpertInputs, expected_outputs: Tensor) -> float:
    """Return the median relative L2 error of the output over a sample of tokens, rounded to three decimals."""
    sample = slice(_ERROR_SAMPLE_TOKEN_COUNT)
    actual = experts(*inputs.select_tokens(sample))
    expected = expected_outputs[sample]
    token_errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    return round(token_errors.nanmedian().nan_to_num(0).item(), 3)


def get_expert_overrides(plan: ExpertsPlan) -> dict[str, Any]:
    """Return the module's entry in `config.expert_overrides`, which holds arguments of `OrbitExperts`."""
    overrides: dict[str, Any] = {
        "num_substrates": len(plan.neuron_indices),
        "num_planes": {name: list(map(count_planes, params.levels)) for name, params in plan.params.items()},
    }
    if plan.substrate_of != list(range(len(plan.substrate_of))):
        overrides["substrate_of"] = plan.substrate_of
    if plan.has_orbits:
        overrides["gains"] = True
    else:
        overrides["rotations"] = SHARED_ROTATIONS
    return overrides


def quantize_experts_gptq(
    dense: DenseExperts, plan: ExpertsPlan, inputs: ExpertInputs, outputs: Tensor
) -> OrbitExperts:
    """Quantize one experts module.

    Args:
        dense: The source's experts.
        plan: Substrate assignment and quantization parameters.
        inputs: Calibration inputs for T tokens.
        outputs: The source's outputs (token_count, hidden_size) for the first `count_required_outputs` tokens or more.

    Returns:
        Packed experts with Hadamard rotations.

    Raises:
        ValueError: If the activations are not finite.
    """
    substrates = _gather_neurons(dense, plan.neuron_indices.to(outputs.device))
    biases = dense.biases | {name: bias[plan.substrate_of] for name, bias in substrates.biases.items()}
    overrides = get_expert_overrides(plan)
    experts = create_empty_experts(replace(dense, biases=biases), plan.hidden_block_size, packed=True, **overrides)
    for name, projection in experts.projections().items():
        params = plan.params[name]
        if isinstance(params, TrellisParams):
            _, row_count, column_count = dense.weights[name].shape
            projection.substrates = create_trellis_bank(params, row_count, column_count, outputs.device)
    output_bias = _compute_output_bias(dense, inputs.select_tokens(slice(len(outputs))), outputs)

    quantizer = _SubstrateQuantizer(experts, substrates, plan, inputs)
    quantizer.quantize_input_projections(inputs.hidden_states)
    targets = outputs - output_bias
    quantizer.quantize_down_projections(targets)
    if not plan.has_orbits:  # otherwise blockwise distillation trains the gains next
        _restore_output_gain(experts, inputs, targets, output_bias)
    return experts
