"""Building a source model with this package's modules in place of its experts, linear layers and norms."""

from collections.abc import Iterable

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from bmoe_hf.configuration_butterfly_moe import EXPERT_OPTIONS, ButterflyMoeConfig, translate_config_errors
from bmoe_hf.modules.experts import OrbitExperts
from bmoe_hf.modules.interface import SourceExperts, find_source_experts, infer_expert_arguments
from bmoe_hf.modules.names import format_names, get_module_options, make_name_pattern
from bmoe_hf.modules.norm import fuse_norms
from bmoe_hf.modules.quantized_linear import QuantizedLinear, quantize_module
from bmoe_hf.replay.layer import enable_replay
from bmoe_hf.routing.routers import create_ternary_gate, find_router_name
from bmoe_hf.upcycling import build_moe_block, find_gated_mlps


def _check_module_names(field: str, entries: Iterable[str], module_names: Iterable[str]) -> None:
    """Raise ValueError if one of the `entries` of the config's `field` matches none of `module_names`."""
    unknown_entries = set(entries)
    for name in module_names:
        unknown_entries -= {name, make_name_pattern(name)}
    if unknown_entries:
        raise ValueError(f"config.{field} names modules that the model does not have: {format_names(unknown_entries)}")


def _upcycle_mlps(model: PreTrainedModel, config: ButterflyMoeConfig) -> None:
    for name, mlp in find_gated_mlps(model):
        block = build_moe_block(mlp, config.text_config.num_local_experts, config.text_config.num_experts_per_tok)
        model.set_submodule(name, block)


def _replace_experts(model: PreTrainedModel, name: str, source: SourceExperts, config: ButterflyMoeConfig) -> None:
    """Replace the experts module `name`, and its router if the config selects the ternary gate."""
    options = {option: getattr(config, option) for option in EXPERT_OPTIONS}
    options |= get_module_options(name, config.expert_overrides)
    experts = OrbitExperts(
        **infer_expert_arguments(source),
        init_std=getattr(config, "initializer_range", 0.02),
        angle_init_std=config.angle_init_std,
        **options,
    )
    model.set_submodule(name, experts)
    if config.router_type == "ternary":
        router_name = find_router_name(model, name)
        router = model.get_submodule(router_name)
        gate = create_ternary_gate(
            router, experts.num_experts, experts.hidden_size, config.block_threshold, config.target_active_experts
        )
        model.set_submodule(router_name, gate)


def build_backbone(config: ButterflyMoeConfig) -> PreTrainedModel:
    """Return the source's causal LM on the meta device, with the replacement modules that `config` describes.

    Raises:
        ValueError: If `config` is invalid, or its model has no supported experts.
    """
    with torch.device("meta"), translate_config_errors():
        model = AutoModelForCausalLM.from_config(config.text_config, dtype=config.dtype or torch.get_default_dtype())
        if config.upcycled:
            _upcycle_mlps(model, config)
        source_experts = dict(find_source_experts(model))
        if not source_experts:
            raise ValueError(f"a {config.text_config.model_type} model with this config has no experts")
        modules = dict(model.named_modules())
        _check_module_names("expert_overrides", config.expert_overrides, source_experts)
        _check_module_names("backbone", config.backbone, modules)
        for name, module in modules.items():
            backbone_options = get_module_options(name, config.backbone)
            if name in source_experts:
                _replace_experts(model, name, source_experts[name], config)
            elif backbone_options:
                model.set_submodule(name, quantize_module(module, **backbone_options))
        for module in model.modules():
            if isinstance(module, QuantizedLinear):
                module.tolerates_int8_gradient = module is not model.get_output_embeddings()
        fuse_norms(model)
        enable_replay(model)
    return model
