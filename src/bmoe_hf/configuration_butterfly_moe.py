"""The model configuration: the source model's config, and how its experts and backbone are quantized."""

import copy
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import UnionType
from typing import Any, ClassVar, Self

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, PreTrainedConfig

from bmoe_hf._compat.config import NAME_OR_PATH_KEY, copy_attention_implementation
from bmoe_hf.modules.experts import PlaneCounts
from bmoe_hf.routing.gate import BLOCK_THRESHOLD
from bmoe_hf.routing.routers import EXPERT_COUNT_FIELDS

FORMAT_VERSION = 2
# Limits on an untrusted config, far above the sizes of any real model.
MAX_LAYERS = 4096
#: For `hidden_size`, the width of a head and the number of heads.
MAX_WIDTH = 2**17
#: For any other size.
MAX_SIZE = 2**24
#: For the sum of the expert counts of all layers.
MAX_TOTAL_EXPERTS = 2**21
#: The options that `OrbitExperts` takes from the config, and that `expert_overrides` can change for one layer.
EXPERT_OPTIONS = (
    "num_substrates",
    "num_planes",
    "substrate_of",
    "rotations",
    "num_stages",
    "gains",
    "packed",
    "expert_form",
    "angle_bits",
    "quantise_activations",
    "quantise_substrates",
)
#: `trellis_bytes` describes one layer's tensors, so it has no value for the whole model.
_OVERRIDE_OPTIONS = (*EXPERT_OPTIONS, "trellis_bytes")
ROUTER_TYPES = ("softmax", "ternary")

_PAPER_SETTINGS: dict[str, Any] = {
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_local_experts": 64,
    "num_experts_per_tok": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "num_hidden_layers": 4,
    "vocab_size": 50257,
    "max_position_embeddings": 512,
    "router_aux_loss_coef": 0.01,
    "expert_form": "linear",
    "quantise_activations": False,
    "angle_init_std": 0.02,
}
_SIZE_FIELD_PATTERN = re.compile(r"^(num|n)_|_(size|dim|rank|heads|layers)$")
#: The types of fields that Transformers does not validate, and whose wrong type fails later with an unrelated error.
_FIELD_TYPES: dict[str, type | UnionType] = {
    "dtype": str | torch.dtype,
    "model_type": str,
    "output_hidden_states": bool,
    "origin": dict,
}
_STUB_MODULE_NAME = "modeling_butterfly_moe"
_STUB_TEMPLATE = """try:
    from bmoe_hf import {names}  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError("This model needs the bmoe-hf package: run `pip install .` in a clone of it.") from error
"""
_AUTO_CLASSES = {
    "AutoConfig": "ButterflyMoeConfig",
    "AutoModel": "ButterflyMoeModel",
    "AutoModelForCausalLM": "ButterflyMoeForCausalLM",
}
#: Fields of every Transformers config that are also written to `text_config`, where the backbone reads them.
_MIRRORED_FIELDS = ("output_hidden_states", "output_attentions", "return_dict", "dtype")
#: Fields of every Transformers config. They are stored on the outer config and never read from `text_config`.
_OUTER_FIELDS = {
    *PreTrainedConfig().to_dict(),
    *_MIRRORED_FIELDS,
    "auto_map",
    "name_or_path",
    "torch_dtype",
    "num_labels",
    "attn_implementation",
    "experts_implementation",
}


@contextmanager
def translate_config_errors() -> Iterator[None]:
    """Re-raise errors as ValueError, in code whose only input is a config: a wrongly typed field can raise any type."""
    try:
        yield
    except (
        ArithmeticError,
        AssertionError,
        AttributeError,
        LookupError,
        RuntimeError,
        StrictDataclassError,
        TypeError,
    ) as error:
        raise ValueError(f"the config is not valid: {error}") from error


def _get_size_limit(field: str, layer_count: int) -> int:
    if field in EXPERT_COUNT_FIELDS:
        return MAX_TOTAL_EXPERTS // layer_count
    if field == "hidden_size" or field.endswith(("_dim", "_heads")):
        return MAX_WIDTH
    return MAX_SIZE


def _check_sizes(settings: Mapping[str, Any]) -> None:
    """Bound the sizes in an untrusted config, because its model is built before it is compared with the tensors."""
    layer_count = settings.get("num_hidden_layers", 1)
    if type(layer_count) is not int or not 0 < layer_count <= MAX_LAYERS:
        raise ValueError(f"num_hidden_layers must be from 1 to {MAX_LAYERS}, got {layer_count!r}")
    integers = {field: value for field, value in settings.items() if type(value) is int}
    for field, value in integers.items():
        limit = _get_size_limit(field, layer_count)
        if _SIZE_FIELD_PATTERN.search(field) and value > limit:
            raise ValueError(f"{field} must be at most {limit:,}, got {value:,}")
    if integers.get("sliding_window", 1) < 1 and "use_sliding_window" not in settings:
        raise ValueError(f"sliding_window must be positive or null, got {integers['sliding_window']}")
    expert_count = max((integers[field] for field in EXPERT_COUNT_FIELDS if field in integers), default=0)
    top_k = integers.get("num_experts_per_tok")
    if expert_count and top_k is not None and not 0 < top_k <= expert_count:
        raise ValueError(f"num_experts_per_tok must be from 1 to the expert count {expert_count}, got {top_k}")


def _check_field_types(settings: Mapping[str, Any]) -> None:
    for field, expected_type in _FIELD_TYPES.items():
        value = settings.get(field)
        if value is not None and not isinstance(value, expected_type):
            raise ValueError(f"config field {field} cannot be {value!r}")


def _check_expert_overrides(expert_overrides: Mapping[str, Mapping[str, Any]]) -> None:
    for name, options in expert_overrides.items():
        if not set(options) <= set(_OVERRIDE_OPTIONS):
            raise ValueError(
                f"the keys of expert_overrides[{name!r}] must be among {_OVERRIDE_OPTIONS}, got {sorted(options)}"
            )


def _build_text_config(source: PreTrainedConfig | dict[str, Any]) -> PreTrainedConfig:
    """Return a new backbone config from a config or its dict."""
    if isinstance(source, dict):
        _check_sizes(source)
        text_config = AutoConfig.for_model(**source)
    else:
        text_config = copy.deepcopy(source)
    # Transformers would otherwise load this model's checkpoint through the source's quantizer.
    vars(text_config).pop("quantization_config", None)
    return text_config


class ButterflyMoeConfig(PreTrainedConfig):
    """The config of a butterfly-orbit model. Backbone fields, such as `hidden_size`, are forwarded to `text_config`.

    Args:
        text_config: The backbone's config, or its dict. By default it is Mixtral's, built from `kwargs`.
        num_substrates, num_planes, substrate_of, rotations, num_stages, gains, packed, angle_init_std, expert_form,
            angle_bits, quantise_activations, quantise_substrates: As in `OrbitExperts`, for every layer.
        expert_overrides: By name of an experts module, the options in which it differs. They include
            `trellis_bytes`, as in `OrbitExperts`.
        backbone: By name of a linear layer or embedding, `{"bits": 8 or 4, "group_size": columns or None}`, or
            `{"bits": 8, "trellis_bytes": n}` for a trellis-coded one. Other layers are float. Here and in
            `expert_overrides`, `*` matches any layer index.
        router_type: "softmax", which is the backbone's router, or "ternary".
        block_threshold: The score below which the ternary gate blocks an expert.
        format_version: The format of the checkpoint. An older one is migrated, so the attribute is always current.
        upcycled: Whether the backbone is a dense model with Mixtral's MoE block in place of each gated MLP.
            `text_config` then also has `num_local_experts` and `num_experts_per_tok`.
        origin: The source model, its license and the conversion's measurements, for the model card.
        target_active_experts: The ternary gate's sparsity target: the mean number of active experts for each token.
        angle_lr_multiplier: The angles' learning rate relative to the optimizer's, until the model is first packed.

    Raises:
        ValueError: If a field is invalid or `format_version` is newer than this release.
    """

    model_type = "butterfly_moe"
    sub_configs: ClassVar[dict[str, Any]] = {"text_config": AutoConfig}
    has_no_defaults_at_init = True
    #: Set and saved from `unpack` until `pack`: rounding would return the latent angles to their former codes.
    was_unpacked = False

    def __init__(
        self,
        text_config: PreTrainedConfig | dict[str, Any] | None = None,
        num_substrates: int = 1,
        num_planes: PlaneCounts | Mapping[str, PlaneCounts] = 1,
        substrate_of: list[int] | None = None,
        rotations: dict[str, str] | str | None = None,
        num_stages: int | None = None,
        gains: bool = False,
        packed: bool = False,
        angle_init_std: float = 0.1,
        expert_form: str | None = None,
        angle_bits: int = 8,
        quantise_activations: bool = True,
        quantise_substrates: bool = True,
        expert_overrides: dict[str, dict[str, Any]] | None = None,
        backbone: dict[str, dict[str, Any]] | None = None,
        router_type: str = "softmax",
        block_threshold: float = BLOCK_THRESHOLD,
        format_version: int = FORMAT_VERSION,
        upcycled: bool = False,
        origin: dict[str, Any] | None = None,
        target_active_experts: float | None = None,
        angle_lr_multiplier: float = 4.0,
        **kwargs: Any,
    ) -> None:
        if type(format_version) is not int or not 1 <= format_version <= FORMAT_VERSION:
            raise ValueError(
                f"format_version is {format_version!r}, and this release reads versions 1 to {FORMAT_VERSION}: "
                "upgrade bmoe-hf"
            )
        if kwargs.pop("entropy_coded", False) and format_version > 1:
            raise ValueError(f"entropy_coded=True exists only in format 1, got format_version={format_version}")
        if target_active_experts is not None and router_type != "ternary":
            raise ValueError(
                f"target_active_experts={target_active_experts!r} requires router_type='ternary', got {router_type!r}"
            )
        if type(angle_lr_multiplier) not in (int, float) or not 0 < angle_lr_multiplier < math.inf:
            raise ValueError(f"angle_lr_multiplier must be a finite, positive number, got {angle_lr_multiplier!r}")
        _check_expert_overrides(expert_overrides or {})
        if text_config is None:
            text_config = {"model_type": "mixtral"} | {key: kwargs.pop(key) for key in set(kwargs) - _OUTER_FIELDS}
        text_config = _build_text_config(text_config)
        text_settings = {key: kwargs.pop(key) for key in set(kwargs) - _OUTER_FIELDS if hasattr(text_config, key)}
        text_settings |= {key: kwargs[key] for key in _MIRRORED_FIELDS if key in kwargs}
        aux_loss_coefficient = kwargs.pop("router_aux_loss_coef", None)
        super().__init__(**kwargs)
        self.num_substrates = num_substrates
        self.num_planes = num_planes
        self.substrate_of = substrate_of
        self.rotations = rotations
        self.num_stages = num_stages
        self.gains = gains
        self.packed = packed
        self.angle_init_std = angle_init_std
        self.expert_form = expert_form
        self.angle_bits = angle_bits
        self.quantise_activations = quantise_activations
        self.quantise_substrates = quantise_substrates
        self.expert_overrides = expert_overrides or {}
        self.backbone = backbone or {}
        self.router_type = router_type
        self.block_threshold = block_threshold
        self.target_active_experts = target_active_experts
        self.angle_lr_multiplier = angle_lr_multiplier
        self.format_version = FORMAT_VERSION
        self.upcycled = upcycled
        self.origin = origin or {}
        # From here on, `__setattr__` forwards the backbone's fields.
        self.text_config: PreTrainedConfig = text_config
        text_config.update(text_settings)
        if aux_loss_coefficient is None:
            aux_loss_coefficient = getattr(text_config, "router_aux_loss_coef", None)
        if aux_loss_coefficient is not None:
            self.router_aux_loss_coef = aux_loss_coefficient
        self.dtype = getattr(self, "dtype", None) or text_config.dtype
        copy_attention_implementation(self, text_config)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Self:
        """As in Transformers, but an invalid field always raises ValueError."""
        for settings in (config_dict, config_dict.get("text_config")):
            if isinstance(settings, dict):
                _check_field_types(settings)
        with translate_config_errors():
            return super().from_dict(config_dict, **kwargs)

    @classmethod
    def paper(cls, **settings: Any) -> Self:
        """Return the ButterflyMoE paper's experts and widths on Mixtral's backbone, with `settings` overriding them."""
        return cls(**_PAPER_SETTINGS | settings)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in _OUTER_FIELDS or "text_config" not in self.__dict__:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self.text_config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "router_type" and value not in ROUTER_TYPES:
            raise ValueError(f"router_type must be one of {ROUTER_TYPES}, got {value!r}")
        text_config = self.__dict__.get("text_config")
        if text_config is None:
            super().__setattr__(name, value)
        elif name == "router_aux_loss_coef":
            # TRL adds a balance loss only if the backbone's config has both fields. A dense model's has neither.
            text_config.router_aux_loss_coef = value
            text_config.output_router_logits = getattr(text_config, "output_router_logits", False)
        elif name.startswith("_") or name in _OUTER_FIELDS or name in self.__dict__ or not hasattr(text_config, name):
            super().__setattr__(name, value)
            if name in _MIRRORED_FIELDS:
                setattr(text_config, name, value)
        else:
            setattr(text_config, name, value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ButterflyMoeConfig) and self.to_dict() == other.to_dict()

    @property
    def keys_to_ignore_at_inference(self) -> list[str]:
        """The outputs that Trainer must not treat as predictions."""
        backbone_keys = getattr(self.text_config, "keys_to_ignore_at_inference", ["cache", "past_key_values"])
        return [*backbone_keys, "aux_loss", "router_logits", "gate_decisions"]

    def validate(self) -> None:
        """Delegate to `text_config`, because only its class can validate the forwarded fields."""
        if "text_config" in self.__dict__:
            self.text_config.validate()

    def to_dict(self) -> dict[str, Any]:
        """As in Transformers, without the fields that describe the source's files. One may be a local path."""
        settings = super().to_dict()
        for key in (NAME_OR_PATH_KEY, "architectures", "auto_map"):
            settings["text_config"].pop(key, None)
        return settings

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """As in Transformers. Also writes the stub through which `trust_remote_code=True` imports this package."""
        self.auto_map = {auto_class: f"{_STUB_MODULE_NAME}.{name}" for auto_class, name in _AUTO_CLASSES.items()}
        directory = Path(save_directory)
        directory.mkdir(parents=True, exist_ok=True)
        stub = _STUB_TEMPLATE.format(names=", ".join(sorted(_AUTO_CLASSES.values())))
        (directory / f"{_STUB_MODULE_NAME}.py").write_text(stub, encoding="utf-8")
        super().save_pretrained(save_directory, *args, **kwargs)

    @classmethod
    def register_for_auto_class(cls, auto_class: str | type = "AutoConfig") -> None:
        """Do nothing, because Transformers copies the source files of a registered class into every checkpoint."""
