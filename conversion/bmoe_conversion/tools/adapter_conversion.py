"""`convert_adapter`: rewrite LoRA on the source's experts for the neuron order of a converted model.

Shapes: E experts, F neurons per expert, rank R.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from bmoe_conversion.checkpoint.adapters import PEFT_WEIGHTS_NAME, copy_adapter_tokenizer, load_peft_config
from bmoe_conversion.checkpoint.loading import load_converted_model
from bmoe_conversion.checkpoint.source import Source
from bmoe_conversion.checkpoint.writer import check_output_directory, stage_output_directory, write_tensors
from bmoe_conversion.utils.progress import Progress, disable_progress_bars
from bmoe_hf import ButterflyMoeForCausalLM
from bmoe_hf.modules.experts import find_orbit_experts
from bmoe_hf.modules.interface import SourceExperts, get_expert_weights, split_gate_up
from bmoe_hf.modules.names import format_names, parse_layer_index
from bmoe_hf.serialization.checkpoint import check_adapter_keys
from bmoe_hf.serialization.shards import open_tensors

from .neuron_matching import NeuronMatches, match_neurons

if TYPE_CHECKING:
    from peft import PeftConfig

    from bmoe_hf.peft_support.expert_lora import ParamWrapper

#: Of the keys in a PEFT adapter.
_KEY_PREFIX = "base_model.model."


@dataclass(frozen=True)
class AdapterConversion:
    """The result of `convert_adapter`.

    Attributes:
        out: The directory of the adapter for the converted model.
        neurons: The number of neurons in the experts that the adapter changes.
        pruned_neurons: How many of them the conversion has pruned. Their updates are dropped.
    """

    out: Path
    neurons: int
    pruned_neurons: int


def _inject_adapter(model: ButterflyMoeForCausalLM, config: "PeftConfig") -> dict[str, dict[str, "ParamWrapper"]]:
    """Add an adapter to `model`, and return its layers on experts by experts module name and then by key prefix."""
    from peft import get_peft_model

    from bmoe_hf.peft_support.expert_lora import ParamWrapper

    layers: dict[str, dict[str, ParamWrapper]] = {}
    get_peft_model(model, config)
    for name, module in model.named_modules():
        if isinstance(module, ParamWrapper):
            layers.setdefault(name.replace(".base_layer", ""), {})[f"{_KEY_PREFIX}{name}."] = module
    return layers


def _check_expert_tensors(tensors: dict[str, Tensor], experts_name: str, layers: dict[str, "ParamWrapper"]) -> None:
    """Raise ValueError unless the adapter's tensors for one experts module are the factors of `layers`."""
    expected_shapes = {
        f"{prefix}{factor_name}.weight": getattr(layer, factor_name)["default"].weight.shape
        for prefix, layer in layers.items()
        for factor_name in ("lora_A", "lora_B")
    }
    shapes = {key: tensor.shape for key, tensor in tensors.items() if key.startswith(f"{_KEY_PREFIX}{experts_name}.")}
    mismatched_keys = {key for key, _ in shapes.items() ^ expected_shapes.items()}
    if mismatched_keys:
        raise ValueError(
            "the adapter must be LoRA on the source's expert weights, but it has missing, unexpected or misshapen "
            f"tensors: {format_names(mismatched_keys)}"
        )


def _reorder_factor(
    tensors: dict[str, Tensor], prefix: str, layer: "ParamWrapper", source: SourceExperts, matches: NeuronMatches
) -> dict[str, Tensor]:
    """Return, by key, the factor of `layer` that has a dimension of neurons, in the converted order."""
    expert_count = len(matches.source_indices)
    if layer.parameter_name == "down_proj":
        key = f"{prefix}lora_A.weight"  # (E * R, F)
        columns = tensors[key].unflatten(0, (expert_count, -1)).mT
        return {key: matches.gather_neurons(columns).mT.flatten(0, 1).contiguous()}
    key = f"{prefix}lora_B.weight"  # (rows, R * E)
    rows = tensors[key].unflatten(1, (-1, expert_count)).permute(2, 0, 1)
    reordered_rows = torch.cat([matches.gather_neurons(part) for part in split_gate_up(source, rows).values()], dim=1)
    return {key: reordered_rows.permute(1, 2, 0).flatten(1).contiguous()}


@torch.no_grad()
def convert_adapter(
    model: str | Path,
    out: str | Path,
    *,
    adapter: str | Path,
    source: str | Path | None = None,
    trust_remote_code: bool = False,
    progress: bool = False,
) -> AdapterConversion:
    """Write a copy of `adapter`, which has LoRA on the source's experts, that loads onto the converted `model`.

    Args:
        model: A Hub repository ID or a directory.
        out: A new or empty directory.
        adapter: The directory of a PEFT adapter that was trained on the source.
        source: The checkpoint that `model` was converted from. By default, the one that its config names. Its layers
            are read one at a time.
        trust_remote_code: Whether to run the source's custom tokenizer code.
        progress: Whether to show progress on stderr.

    Raises:
        ValueError: If `adapter` is not LoRA on the source's experts, `model` was not converted from `source`, or its
            experts share substrates.
        OSError: If a file is missing or `out` is not empty.
    """
    output_directory = Path(out)
    adapter_directory = Path(adapter)
    check_output_directory(output_directory)
    tensors = {key: tensor.read() for key, tensor in open_tensors([adapter_directory / PEFT_WEIGHTS_NAME]).items()}
    check_adapter_keys(tensors)
    config = load_peft_config(adapter_directory)
    with disable_progress_bars():
        converted_model = load_converted_model(model)
    source = source or converted_model.config.origin.get("base_model")
    if source is None:
        raise ValueError(f"the config of {model} names no base_model. Pass source, the checkpoint that was converted.")
    expert_modules = find_orbit_experts(converted_model)
    layers_by_experts = _inject_adapter(converted_model, config)
    if not layers_by_experts:
        raise ValueError(f"adapter={adapter} has no LoRA on the experts, so it loads onto {model} as it is")
    for name in expert_modules:
        _check_expert_tensors(tensors, name, layers_by_experts.get(name, {}))

    opened_source = Source(source).open(trust_remote_code)
    missing_names = layers_by_experts.keys() - opened_source.expert_configs.keys()
    if missing_names:
        raise ValueError(f"source={source} does not have the experts modules {format_names(missing_names)}")
    source_model = opened_source.build_meta_model()
    neuron_count = 0
    kept_count = 0
    for name in Progress(enabled=progress).track_items(list(layers_by_experts), "Matching neurons", "layer"):
        with opened_source.use_layer(source_model, parse_layer_index(name)):
            source_experts = cast(SourceExperts, source_model.get_submodule(name))
            try:
                matches = match_neurons(expert_modules[name], get_expert_weights(source_experts))
            except ValueError as error:
                raise ValueError(f"cannot match {name} to source={source}: {error}") from error
            for prefix, layer in layers_by_experts[name].items():
                tensors |= _reorder_factor(tensors, prefix, layer, source_experts, matches)
                tensors |= layer.get_checksum_state(prefix, "default")
        neuron_count += matches.is_kept.numel()
        kept_count += int(matches.is_kept.sum())

    with stage_output_directory(output_directory) as staging_directory:
        write_tensors(tensors, staging_directory / PEFT_WEIGHTS_NAME)
        saved_config = load_peft_config(adapter_directory)  # injection has modified `config`
        # `AutoPeftModel` loads this model, and the source would take the reordered factors without an error.
        saved_config.base_model_name_or_path = str(model)
        saved_config.revision = None
        saved_config.auto_mapping = None
        saved_config.save_pretrained(str(staging_directory))
        copy_adapter_tokenizer(adapter_directory, staging_directory, trust_remote_code)
    return AdapterConversion(out=output_directory, neurons=neuron_count, pruned_neurons=neuron_count - kept_count)
