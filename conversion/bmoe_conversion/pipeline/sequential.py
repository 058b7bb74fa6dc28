"""Quantizing and writing a model one layer at a time, each calibrated on the outputs of its quantized predecessors."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

from bmoe_conversion.allocation.budget import solve_lagrange_multipliers
from bmoe_conversion.allocation.layer_plan import LayerPlan
from bmoe_conversion.allocation.targets import AllocationProblem
from bmoe_conversion.calibration.activations import (
    LayerActivations,
    compute_expert_outputs,
    compute_logits,
    run_until_called,
)
from bmoe_conversion.calibration.first_tokens import count_early_layers, select_first_tokens
from bmoe_conversion.calibration.teacher import Teacher
from bmoe_conversion.checkpoint.resume_store import ResumeStore
from bmoe_conversion.checkpoint.source import Source
from bmoe_conversion.checkpoint.upcycling import DenseSource
from bmoe_conversion.checkpoint.writer import get_shard_path, write_shard_index, write_tensors
from bmoe_conversion.distillation.blockwise import distill_block
from bmoe_conversion.quantization.backbone import quantize_group_gptq, replace_group
from bmoe_conversion.quantization.dense import DenseExperts
from bmoe_conversion.quantization.experts import (
    count_required_outputs,
    get_expert_overrides,
    measure_relative_error,
    quantize_experts_gptq,
)
from bmoe_conversion.quantization.hessian import accumulate_input_hessians
from bmoe_conversion.quantization.params import ExpertsPlan
from bmoe_conversion.quantization.rtn import quantize_experts_int8
from bmoe_conversion.utils.metrics import Scores, compute_scores
from bmoe_conversion.utils.modeling import ExpertInputs, get_layer_state_dict, get_layers
from bmoe_conversion.utils.progress import Progress
from bmoe_hf import ButterflyMoeConfig, ButterflyMoeForCausalLM
from bmoe_hf.modules.norm import fuse_norms
from bmoe_hf.modules.quantized_linear import QuantizedLayer
from bmoe_hf.modules.tying import resolve_tied_keys
from bmoe_hf.serialization import checkpoint

#: Backbone matrices receive every token, so their Hessians need fewer tokens than those of the experts.
_BACKBONE_HESSIAN_TOKENS = 12288


@dataclass(kw_only=True)
class _ConfigFields:
    """The parts of the converted config that quantization determines. Each is keyed by module name."""

    expert_overrides: dict[str, dict[str, Any]] = field(default_factory=dict)
    backbone: dict[str, dict[str, int]] = field(default_factory=dict)
    layer_errors: dict[str, float] = field(default_factory=dict)


class _EmbeddingAndHeadResult(TypedDict):
    config_fields: dict[str, Any]  # the fields of `_ConfigFields`
    state_dict: dict[str, Tensor]


class _LoopState(TypedDict):
    config_fields: dict[str, Any]
    calibration: list[Tensor]  # batches of hidden states
    held_out: list[Tensor]


def _get_untied_state_dict(model: PreTrainedModel, layer_index: int | None) -> dict[str, Tensor]:
    """Return `get_layer_state_dict` with only one key for each tied tensor."""
    duplicate_keys = resolve_tied_keys(model, model.all_tied_weights_keys)
    return {
        key: tensor for key, tensor in get_layer_state_dict(model, layer_index).items() if key not in duplicate_keys
    }


def _get_shard_index(layer_index: int | None) -> int:
    """The embedding and head are in the first shard, and each layer in one of its own."""
    return 0 if layer_index is None else 1 + layer_index


class SequentialQuantizer:
    """Writes the shards and config of a converted model.

    Args:
        source: The opened source.
        teacher: Calibration windows, held-out outputs and sensitivities.
        problem: The layers' allocators and the byte limit.
        model_directory: Where to write the model.
        seed: Seeds blockwise distillation.
    """

    def __init__(
        self, source: Source, teacher: Teacher, problem: AllocationProblem, model_directory: Path, seed: int
    ) -> None:
        self.source = source
        self.teacher = teacher
        self.problem = problem
        self.model_directory = model_directory
        self.seed = seed
        self.lagrange_multipliers = solve_lagrange_multipliers(
            problem.allocators, teacher.sensitivities, problem.byte_limit
        )
        self._config_fields = _ConfigFields()

    def quantize_model(self, store: ResumeStore, progress: Progress) -> Scores:
        """Quantize and write the layers that `store` does not record as finished, and return the held-out scores.

        Raises:
            ValueError: If an activation is not finite.
        """
        model, initial_fields = self._load_quantized_embedding_and_head(store)
        calibration = LayerActivations(model, self.teacher.calibration_windows)
        text_batch_count = len(calibration.batches)
        calibration.append_windows(model, select_first_tokens(self.source, self.teacher.calibration_windows))
        held_out = LayerActivations(model, self.teacher.held_out.windows)
        state, layer_indices = store.resume_loop(
            "quantized-layers",
            self.source.num_layers,
            lambda: _LoopState(
                config_fields=initial_fields, calibration=calibration.batches, held_out=held_out.batches
            ),
            progress,
            "Converting",
        )
        self._config_fields = _ConfigFields(**state["config_fields"])
        calibration.restore_batches(state["calibration"])
        held_out.restore_batches(state["held_out"])
        for layer_index in layer_indices:
            if layer_index >= count_early_layers(self.source):
                del calibration.batches[text_batch_count:]
            self._convert_layer(model, layer_index, calibration, held_out)
            state["config_fields"] = asdict(self._config_fields)

        write_shard_index(self.model_directory, len(self.problem.allocators))
        self._write_config()
        teacher_head = self.source.load_embedding_and_head()
        reference_logits = (
            compute_logits(teacher_head, states.to(self.source.device))
            for states in self.teacher.held_out.hidden_states
        )
        return compute_scores(self.teacher.held_out.windows, held_out.iterate_logits(model), reference_logits)

    def _plan_layer(self, layer_index: int | None) -> LayerPlan:
        index = _get_shard_index(layer_index)
        return self.problem.allocators[index].plan_layer(self.teacher.sensitivities, self.lagrange_multipliers[index])

    def _load_quantized_embedding_and_head(self, store: ResumeStore) -> tuple[PreTrainedModel, dict[str, Any]]:
        """Return a model with the quantized embedding and head, and the config fields after writing them."""
        result = store.load_or_compute("quantized-embedding-and-head", self._convert_embedding_and_head)
        model = self.source.load_embedding_and_head()
        for group, params in self._plan_layer(None).backbone:
            replace_group(model, group.module_names, params)
        model.load_state_dict(result["state_dict"], strict=False)
        return model, result["config_fields"]

    def _convert_embedding_and_head(self) -> _EmbeddingAndHeadResult:
        model = self._quantize_embedding_and_head(self._plan_layer(None))
        self._write_shard(model, None)
        return _EmbeddingAndHeadResult(
            config_fields=asdict(self._config_fields), state_dict=_get_untied_state_dict(model, None)
        )

    def _quantize_embedding_and_head(self, plan: LayerPlan) -> PreTrainedModel:
        model = self.source.load_embedding_and_head()
        calibration_count, length = self.teacher.calibration_windows.shape
        window_count = min(calibration_count, max(_BACKBONE_HESSIAN_TOKENS // length, 1))
        final_states = self.teacher.training.hidden_states[:window_count].to(self.source.device)

        def run_head(modules: list[nn.Module]) -> None:
            heads = [module for module in modules if isinstance(module, nn.Linear)]
            for hidden_states in final_states:
                run_until_called(heads, partial(compute_logits, model, hidden_states.float()))

        self._quantize_backbone(model, plan, run_head)
        return model

    def _convert_layer(
        self, model: PreTrainedModel, layer_index: int, calibration: LayerActivations, held_out: LayerActivations
    ) -> None:
        """Quantize a layer, write it, and advance both sets of activations through it."""
        with self.source.use_layer(model, layer_index):
            try:
                self._quantize_layer(model, layer_index, self._plan_layer(layer_index), calibration)
            except ValueError as error:
                raise ValueError(f"cannot convert layer {layer_index}: {error}") from error
            self._write_shard(model, layer_index)
            calibration.advance_layer(model, layer_index)
            held_out.advance_layer(model, layer_index)

    def _quantize_layer(
        self, model: PreTrainedModel, layer_index: int, plan: LayerPlan, calibration: LayerActivations
    ) -> None:
        dense_experts = {name: DenseExperts.from_module(model.get_submodule(name)) for name in plan.experts}
        # An int8 copy of the experts provides the calibration outputs.
        for name in plan.experts:
            model.set_submodule(name, quantize_experts_int8(dense_experts[name]))
        fuse_norms(get_layers(model)[layer_index])
        tokens_per_batch = calibration.batches[0].shape[:2].numel()
        batch_count = max(_BACKBONE_HESSIAN_TOKENS // tokens_per_batch, 1)
        first_token_batches = [batch for batch in calibration.batches[batch_count:] if batch.shape[1] == 1]
        batches = calibration.batches[:batch_count] + first_token_batches
        self._quantize_backbone(model, plan, partial(calibration.run_layer_until_called, model, layer_index, batches))
        for name, experts_plan in plan.experts.items():
            inputs = calibration.capture_expert_inputs(
                model, layer_index, model.get_submodule(name), cache_attention=True
            )
            output_count = count_required_outputs(experts_plan, len(inputs.hidden_states))
            outputs = compute_expert_outputs(model.get_submodule(name), inputs.select_tokens(slice(output_count)))
            model.set_submodule(name, nn.Identity())  # frees the int8 copy
            self._quantize_experts(model, name, dense_experts.pop(name), experts_plan, inputs, outputs)

    def _quantize_backbone(
        self, model: nn.Module, plan: LayerPlan, run_forward: Callable[[list[nn.Module]], None]
    ) -> None:
        """Quantize the backbone in `plan`. `run_forward` must run `model` at least until it calls the given modules."""
        modules = [model.get_submodule(name) for group, _ in plan.backbone for name in group.module_names]
        hessians = accumulate_input_hessians(modules, partial(run_forward, modules))
        for group, params in plan.backbone:
            quantize_group_gptq(model, group.module_names, params, hessians, self.teacher.sensitivities)
            for name in group.module_names:
                module = cast(QuantizedLayer, model.get_submodule(name))
                self._config_fields.backbone[name] = module.get_config_options()

    def _quantize_experts(
        self,
        model: nn.Module,
        module_name: str,
        dense: DenseExperts,
        plan: ExpertsPlan,
        inputs: ExpertInputs,
        outputs: Tensor,
    ) -> None:
        experts = quantize_experts_gptq(dense, plan, inputs, outputs)
        if isinstance(self.source, DenseSource):
            block = cast(MixtralSparseMoeBlock, model.get_submodule(module_name.rpartition(".")[0]))
            inputs = self.source.replicate_expert(block, experts, inputs.hidden_states)
            plan = replace(plan, substrate_of=experts.substrate_indices)
        if plan.has_orbits:
            experts = distill_block(experts, inputs, outputs, self.seed)
        model.set_submodule(module_name, experts)
        overrides = get_expert_overrides(plan)
        if not plan.has_orbits:
            overrides["trellis_bytes"] = experts.get_trellis_bytes()
        self._config_fields.expert_overrides[module_name] = overrides
        self._config_fields.layer_errors[module_name] = measure_relative_error(experts, inputs, outputs)

    def _write_shard(self, model: PreTrainedModel, layer_index: int | None) -> None:
        tensors = checkpoint.encode_state_dict(model, _get_untied_state_dict(model, layer_index))
        path = get_shard_path(self.model_directory, _get_shard_index(layer_index), len(self.problem.allocators))
        write_tensors(tensors, path)

    def _write_config(self) -> None:
        config = ButterflyMoeConfig(
            # The kernels take and return float32, and a CPU gains nothing from a narrower dtype between them.
            dtype=torch.float32,
            packed=True,
            expert_overrides=self._config_fields.expert_overrides,
            backbone=self._config_fields.backbone,
            origin={"measured": {"layer_errors": self._config_fields.layer_errors}},
            **self.source.get_converted_config_fields(),
        )
        config.architectures = [ButterflyMoeForCausalLM.__name__]
        config.save_pretrained(self.model_directory)
