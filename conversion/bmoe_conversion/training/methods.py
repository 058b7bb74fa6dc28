"""The methods of `finetune`: which parameters train, and the rate that suits them."""

from enum import StrEnum
from pathlib import Path
from typing import cast

from torch import nn
from transformers import PreTrainedModel

from bmoe_hf import ButterflyMoeForCausalLM
from bmoe_hf.modules.experts import find_orbit_experts
from bmoe_hf.modules.quantized_linear import QuantizedLinear


class Method(StrEnum):
    """What `finetune` trains and writes."""

    LORA = "lora"  # LoRA on attention and the experts, as a PEFT adapter
    ORBITS = "orbits"  # `SCALES` and butterflies for each expert, as a whole model
    SCALES = "scales"  # scales, angles, routers and norms, as a whole model


DEFAULT_LEARNING_RATES = {Method.LORA: 3e-4, Method.ORBITS: 2e-4, Method.SCALES: 2e-4}


def parse_method(name: object) -> Method:
    """Raises `ValueError` if `name` is not that of a method."""
    if not isinstance(name, str) or name not in Method:
        raise ValueError(f"method must be one of {', '.join(Method)}, got {name!r}")
    return Method(name)


def _list_attention_projections(model: nn.Module) -> list[str]:
    return [
        f"{attention_name}.{name}"
        for attention_name, attention in model.named_modules()
        if hasattr(attention, "is_causal")
        for name, module in attention.named_children()
        if isinstance(module, nn.Linear | QuantizedLinear)
    ]


def add_lora(model: ButterflyMoeForCausalLM, base_model: str | Path, rank: int) -> PreTrainedModel:
    """Return a `PeftModel` with LoRA on attention and the experts. Its config has the path of `base_model`."""
    from peft import LoraConfig, get_peft_model

    from bmoe_hf.peft_support.expert_lora import get_source_parameters

    expert_parameters = {
        name for experts in find_orbit_experts(model).values() for name in get_source_parameters(experts)
    }
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules=_list_attention_projections(model),
        target_parameters=[f"experts.{name}" for name in sorted(expert_parameters)],
    )
    peft_model = get_peft_model(model, config)
    base_name = Path(base_model).resolve() if Path(base_model).is_dir() else base_model
    peft_model.active_peft_config.base_model_name_or_path = str(base_name)
    return cast(PreTrainedModel, peft_model)
