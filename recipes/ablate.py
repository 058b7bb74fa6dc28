"""Compare quantization methods on one layer's experts at equal bytes, by their error on held-out tokens.

python recipes/ablate.py SOURCE CACHE

CACHE is a directory as for `bmoe convert --cache`. It is reused if --calibration-tokens is that of the conversion.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from bmoe_conversion.allocation.layer_plan import EXPERT_RATES
from bmoe_conversion.allocation.neurons import NeuronAllocator, share_substrates
from bmoe_conversion.allocation.rate_distortion import choose_grids, choose_trellis_rates, sum_row_tiles
from bmoe_conversion.calibration.activations import LayerActivations, compute_expert_outputs
from bmoe_conversion.calibration.teacher import CalibrationConfig, Teacher, cache_teacher_outputs
from bmoe_conversion.checkpoint.resume_store import ResumeStore
from bmoe_conversion.checkpoint.source import Source
from bmoe_conversion.distillation.blockwise import distill_block
from bmoe_conversion.quantization.dense import DenseExperts
from bmoe_conversion.quantization.experts import quantize_experts_gptq
from bmoe_conversion.quantization.params import ExpertsPlan, GridParams, QuantizationParams, TrellisParams
from bmoe_conversion.quantization.rtn import load_int8_embedding_and_head, quantize_layer_int8, use_int8_layer
from bmoe_conversion.utils.modeling import ExpertInputs, get_top_k
from bmoe_conversion.utils.progress import Progress
from bmoe_hf import OrbitExperts
from bmoe_hf.routing.hooks import RouterHooks
from bmoe_hf.routing.routers import find_router_name
from bmoe_hf.serialization import checkpoint
from bmoe_kernels.layout import BITS_PER_CODE, TILE_SIZE
from reporting import format_table

#: The layer is calibrated on at most this many of the cached tokens, which bounds the time to reach it.
_MAX_LAYER_TOKENS = 16384
_MIN_LOG2_MULTIPLIER = -60.0
_MAX_LOG2_MULTIPLIER = 10.0
_BISECTION_STEPS = 20


@dataclass(frozen=True, kw_only=True)
class _Result:
    method: str
    bits_per_weight: float  # including scales, tables and angles
    error: float  # the mean over held-out tokens of the squared error relative to the output


@dataclass(frozen=True, kw_only=True)
class _ExpertCalls:
    """The inputs of a layer's experts, and the source's outputs."""

    inputs: ExpertInputs
    outputs: Tensor


class _FixedRotationPlan(ExpertsPlan):
    """Exact planes with the shared Hadamard rotations of trellis-coded experts, so that only the code differs."""

    @property
    def has_orbits(self) -> bool:
        return False


class _Layer:
    """One layer's experts, their sensitivities, and their calls on calibration and held-out tokens."""

    def __init__(self, source: Source, teacher: Teacher, layer_index: int) -> None:
        self._layer_index = layer_index
        self._model = load_int8_embedding_and_head(source)
        window_count = max(_MAX_LAYER_TOKENS // teacher.calibration_windows.shape[1], 1)
        window_sets = (teacher.calibration_windows[:window_count], teacher.held_out.windows)
        self._activation_sets = [LayerActivations(self._model, windows) for windows in window_sets]
        for earlier_index in Progress().track_items(range(layer_index), "Running the source"):
            with use_int8_layer(source, self._model, earlier_index):
                for activations in self._activation_sets:
                    activations.advance_layer(self._model, earlier_index)

        source.load_layer(self._model, layer_index)
        self._module_name = source.get_expert_module_names(layer_index)[0]
        self.dense = DenseExperts.from_module(self._model.get_submodule(self._module_name))
        self.weight_count = sum(weights.numel() for weights in self.dense.weights.values())
        self.top_k = get_top_k(source.config)
        self.sensitivities = {
            name: teacher.sensitivities[f"{self._module_name}.w_{name}"] for name in self.dense.weights
        }
        quantize_layer_int8(source, self._model, layer_index)
        self.calibration, self.held_out = self._capture_calls()

    def _capture_calls(self) -> Iterator[_ExpertCalls]:
        experts = self._model.get_submodule(self._module_name)
        for activations in self._activation_sets:
            inputs = activations.capture_expert_inputs(self._model, self._layer_index, experts)
            outputs = compute_expert_outputs(experts, inputs)
            yield _ExpertCalls(inputs=inputs, outputs=outputs)

    def route_among(self, expert_indices: Tensor) -> list[ExpertInputs]:
        """Return the calibration and held-out inputs if only the ascending `expert_indices` exist, renumbered."""
        router = self._model.get_submodule(find_router_name(self._model, self._module_name))
        hooks = RouterHooks(router, cast(OrbitExperts, self._model.get_submodule(self._module_name)))
        hooks.blocked_experts = sorted(set(range(len(self.dense))) - set(expert_indices.tolist()))
        all_inputs = [calls.inputs for calls in self._capture_calls()]
        hooks.blocked_experts = []
        return [
            inputs._replace(expert_indices=torch.searchsorted(expert_indices, inputs.expert_indices))
            for inputs in all_inputs
        ]

    def measure_experts(self, method: str, experts: OrbitExperts, held_out_inputs: ExpertInputs) -> _Result:
        tensors = checkpoint.encode_state_dict(experts, experts.state_dict())
        bit_count = 8 * sum(tensor.nbytes for tensor in tensors.values())
        expected = self.held_out.outputs
        errors = (experts(*held_out_inputs) - expected).square().sum(dim=1) / expected.square().sum(dim=1)
        return _Result(method=method, bits_per_weight=bit_count / self.weight_count, error=errors.nanmean().item())

    def measure_plan(self, method: str, plan: ExpertsPlan) -> _Result:
        experts = quantize_experts_gptq(self.dense, plan, self.calibration.inputs, self.calibration.outputs)
        return self.measure_experts(method, experts, self.held_out.inputs)


def _count_code_bits(layer: _Layer, plan: ExpertsPlan) -> int:
    bit_count = 0
    for name, params in plan.params.items():
        if isinstance(params, TrellisParams):
            bit_count += TILE_SIZE * int((params.rates.sum(dim=1) * params.stored_column_counts).sum())
        else:
            bit_count += layer.dense.weights[name][0].numel() * sum(BITS_PER_CODE[levels] for levels in params.levels)
    return bit_count


def _solve_plan(layer: _Layer, build_plan: Callable[[_Layer, float], ExpertsPlan], bits: int) -> ExpertsPlan:
    """Return the plan with the least Lagrange multiplier at which the codes take at most `bits` per weight."""
    too_low = _MIN_LOG2_MULTIPLIER
    sufficient = _MAX_LOG2_MULTIPLIER
    for _ in range(_BISECTION_STEPS):
        middle = (too_low + sufficient) / 2
        if _count_code_bits(layer, build_plan(layer, 2**middle)) > bits * layer.weight_count:
            too_low = middle
        else:
            sufficient = middle
    return build_plan(layer, 2**sufficient)


def _plan_exact_planes(layer: _Layer, lagrange_multiplier: float) -> ExpertsPlan:
    """Choose a number of planes for each matrix."""
    num_experts, intermediate_size, hidden_size = layer.dense.weights["up"].shape
    return _FixedRotationPlan(
        substrate_of=list(range(num_experts)),
        neuron_indices=torch.arange(num_experts * intermediate_size).view(num_experts, -1),
        params=dict(choose_grids(layer.sensitivities, intermediate_size * hidden_size, lagrange_multiplier)),
    )


def _plan_one_rate(layer: _Layer, rate: int) -> ExpertsPlan:
    """Plan as `bmoe convert --planes` does."""
    return NeuronAllocator(layer.sensitivities, layer.dense.config["hidden_size"], [rate]).plan_experts(0.0)


def _plan_tile_rates(layer: _Layer, lagrange_multiplier: float) -> ExpertsPlan:
    """Choose a rate for each tile of sorted neurons, and prune none."""
    sorted_plan = _plan_one_rate(layer, EXPERT_RATES[0])
    tile_params: dict[str, QuantizationParams] = {}
    for name, params in sorted_plan.params.items():
        assert isinstance(params, TrellisParams)
        tile_sensitivities = sum_row_tiles(params.row_sensitivities)
        column_counts = params.stored_column_counts[:, None]
        rates = choose_trellis_rates(tile_sensitivities, column_counts, lagrange_multiplier, EXPERT_RATES).rates
        tile_params[name] = params._replace(levels=(3 ** rates.amax(dim=1)).tolist(), rates=rates)
    return replace(sorted_plan, params=tile_params)


def _plan_pruning(layer: _Layer, lagrange_multiplier: float) -> ExpertsPlan:
    """Plan as `bmoe convert` does with a budget."""
    allocator = NeuronAllocator(layer.sensitivities, layer.dense.config["hidden_size"], EXPERT_RATES)
    return allocator.plan_experts(lagrange_multiplier)


def _compare_codes(layer: _Layer, bits: int) -> Iterator[_Result]:
    """Measure each method that can store a weight in `bits`. Each row adds to the one before it."""
    if bits >= BITS_PER_CODE[3]:
        yield layer.measure_plan("exact planes", _solve_plan(layer, _plan_exact_planes, bits))
    yield layer.measure_plan("trellis, one rate", _plan_one_rate(layer, bits))
    if EXPERT_RATES[0] < bits < EXPERT_RATES[-1]:
        yield layer.measure_plan("+ a rate per tile", _solve_plan(layer, _plan_tile_rates, bits))
    yield layer.measure_plan("+ pruning", _solve_plan(layer, _plan_pruning, bits))


def _plan_orbits(sensitivities: dict[str, Tensor], substrate_count: int) -> ExpertsPlan:
    """Plan substrates of one exact plane, with rotations and gains for each expert."""
    substrate_of, neuron_indices = share_substrates(sensitivities, substrate_count)
    params: dict[str, QuantizationParams] = dict.fromkeys(sensitivities, GridParams([3] * substrate_count))
    return ExpertsPlan(substrate_of=substrate_of, neuron_indices=neuron_indices, params=params)


def _compare_training(
    layer: _Layer, label: str, dense: DenseExperts, plan: ExpertsPlan, input_sets: list[ExpertInputs]
) -> Iterator[_Result]:
    """Measure `plan` before blockwise distillation, and after it with fixed and with learned rotations."""
    calibration_inputs, held_out_inputs = input_sets
    outputs = layer.calibration.outputs
    initial_experts = quantize_experts_gptq(dense, plan, calibration_inputs, outputs)
    yield layer.measure_experts(f"{label}, Hadamard", initial_experts, held_out_inputs)
    for variant, frozen_suffix in (("Hadamard, trained", ".angle_bias"), ("learned butterflies", None)):
        experts = distill_block(initial_experts, calibration_inputs, outputs, seed=0, frozen_suffix=frozen_suffix)
        yield layer.measure_experts(f"{label}, {variant}", experts, held_out_inputs)


def _compare_shared_substrates(layer: _Layer) -> Iterator[_Result]:
    """Compare shared substrates with keeping only as many of the most sensitive experts, and routing among those."""
    input_sets = [layer.calibration.inputs, layer.held_out.inputs]
    substrate_count = max(len(layer.dense) // 4, layer.top_k, 2)
    for label, count in (("1 substrate", 1), (f"{substrate_count} substrates", substrate_count)):
        yield from _compare_training(layer, label, layer.dense, _plan_orbits(layer.sensitivities, count), input_sets)

    kept_indices = layer.sensitivities["up"].sum(dim=1).topk(substrate_count).indices.sort().values

    def select_experts(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor[kept_indices] for name, tensor in tensors.items()}

    config = layer.dense.config.copy()
    config["num_experts"] = substrate_count
    dense = DenseExperts(config, select_experts(layer.dense.weights), select_experts(layer.dense.biases))
    plan = _plan_orbits(select_experts(layer.sensitivities), substrate_count)
    yield from _compare_training(
        layer, f"{substrate_count} experts alone", dense, plan, layer.route_among(kept_indices)
    )


@torch.no_grad()
def run_ablation(options: argparse.Namespace) -> None:
    source = Source(options.source).open()
    layer_index = source.num_layers // 2 if options.layer is None else options.layer
    if not source.get_expert_module_names(layer_index):
        raise ValueError(f"{options.source} has no experts in layer {layer_index}")
    calibration = CalibrationConfig(calibration_tokens=options.calibration_tokens)
    with tempfile.TemporaryDirectory() as resume_directory:
        store = ResumeStore(Path(resume_directory))
        teacher_path = cache_teacher_outputs(source, calibration, None, options.cache, store, Progress())
    layer = _Layer(source, Teacher.load(source, teacher_path), layer_index)

    comparisons = [_compare_codes(layer, bits) for bits in options.bits]
    if options.shared:
        comparisons.append(_compare_shared_substrates(layer))
    rows = []
    for result in chain.from_iterable(comparisons):
        rows.append([result.method, f"{result.bits_per_weight:.2f}", f"{result.error:.4f}"])
        print(*rows[-1], sep="\t", file=sys.stderr)
    print(format_table(f"Layer {layer_index}", ["", "bits per weight", "relative squared error"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="a Hub repository ID or a directory")
    parser.add_argument("cache", type=Path, help="the directory of the source's cached outputs")
    parser.add_argument("--layer", type=int, help="the layer index (default: the middle one)")
    parser.add_argument(
        "--bits",
        type=int,
        nargs="*",
        choices=EXPERT_RATES,
        default=[1, 2, 3],
        help="the bits per weight to compare at, without scales (default: 1 2 3)",
    )
    parser.add_argument("--shared", action="store_true", help="also train shared substrates, which is slow")
    parser.add_argument(
        "--calibration-tokens", type=int, default=32768, help="(default: 32768, as for a conversion with a budget)"
    )
    try:
        run_ablation(parser.parse_args())
    except (ValueError, OSError) as error:
        sys.exit(f"{parser.prog}: error: {error}")
