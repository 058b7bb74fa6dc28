"""The model classes: the source model's backbone and forward pass, with orbit experts in place of its experts."""

import functools
import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel, initialization
from transformers.utils import ModelOutput

from bmoe_hf._compat import runtime
from bmoe_hf._compat.decoding import STEP_METHODS, SingleSequenceMixin
from bmoe_hf._compat.sampling import FastProcessorsMixin
from bmoe_hf.assembly import build_backbone
from bmoe_hf.configuration_butterfly_moe import ButterflyMoeConfig
from bmoe_hf.memory import get_free_bytes
from bmoe_hf.modules.base import Float32Module
from bmoe_hf.modules.butterfly import Angles
from bmoe_hf.modules.experts import ROTATIONS, OrbitExperts, find_orbit_experts
from bmoe_hf.modules.quantized_linear import QuantizedLayer, QuantizedLinear
from bmoe_hf.modules.tying import resolve_tied_keys
from bmoe_hf.parametrization.optimizer_hooks import register_model
from bmoe_hf.peft_support import check_loaded_adapters, enable_peft_support
from bmoe_hf.replay.generation import CacheConfigurationMixin
from bmoe_hf.replay.scope import get_isolated_scope, replay_scope
from bmoe_hf.replay.step import try_replay_step
from bmoe_hf.replay.step_cache import StepCache
from bmoe_hf.routing.forward import enable_routed_forward, install_router_hooks, run_routed_forward
from bmoe_hf.routing.outputs import ButterflyMoeCausalLMOutput
from bmoe_hf.routing.routers import EXPERT_COUNT_FIELDS, check_router_extensible, extend_router, find_router_name
from bmoe_hf.serialization.model_card import MODEL_TAGS
from bmoe_hf.serialization.saving import SerializableModel

logger = logging.getLogger(__name__)

#: The name at which PEFT's prompt learning looks for the embedding, before it searches the parameters by shape.
_PEFT_EMBEDDING_NAME = "embeddings.word_embeddings"
_ROUTER_INIT_STD = 0.02
#: A float32 weight and its gradient.
_BYTES_PER_UNPACKED_WEIGHT = 8


class PackReport(NamedTuple):
    """The error that `pack` introduced by quantizing angles. Packing substrates is exact.

    Attributes:
        angles: The number of angles in the model, over which the errors are computed.
        rms_error: In radians.
        max_error: In radians.
        float_angles: The number of angles that keep a float `angle_bias` beside their codes, and so have no error.
    """

    angles: int
    rms_error: float
    max_error: float
    float_angles: int


def _check_memory_for_unpacking(modules: Iterable[OrbitExperts]) -> None:
    required_bytes_by_device = Counter[torch.device]()
    for module in modules:
        if module.packed:
            for bank in module.get_banks():
                weight_count = len(bank.levels) * bank.row_count * bank.column_count
                required_bytes_by_device[bank.scales.device] += _BYTES_PER_UNPACKED_WEIGHT * weight_count
    for device, required_bytes in required_bytes_by_device.items():
        free_bytes = get_free_bytes(device)
        if required_bytes > free_bytes:
            raise MemoryError(
                f"The unpacked substrates and their gradients need {required_bytes / 1e9:.1f} GB, but {device} has "
                f"{free_bytes / 1e9:.1f} GB free. Select fewer with unpack(layers=[...]), or train the packed model."
            )


class ButterflyMoePreTrainedModel(SerializableModel):
    """The base of both model classes: initialization, packing, adding orbits, and adding and blocking experts."""

    config_class = ButterflyMoeConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    # The backbone validates the attention implementation.
    _supports_sdpa = True
    _supports_flash_attn = True
    _supports_flex_attn = True
    _supports_attention_backend = True

    model: PreTrainedModel

    def _init_from_source(self, source: PreTrainedModel, child_names: Iterable[str]) -> None:
        """Take the submodules `child_names` from `source`, which is on the meta device, and initialize them."""
        for name in child_names:
            self.add_module(name, source.get_submodule(name))
        runtime.copy_model_capabilities(source, self)
        # Trainer writes its own model card, which includes only these tags.
        self.model_tags = list(MODEL_TAGS)
        license_name = self.config.origin.get("license")
        if isinstance(license_name, str):
            self.model_tags.append(f"license:{license_name}")
        enable_routed_forward(self.model)
        self._use_cache = getattr(self.config, "use_cache", True)
        runtime.set_attention_implementation(self.config, runtime.get_attention_implementation(source.config))
        if torch.get_default_device().type != "meta":
            self.to_empty(device=torch.get_default_device())
            for module in self.modules():
                runtime.clear_initialized(module)
        self.post_init()
        register_model(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        register_model(self)

    @torch.no_grad()
    def initialize_weights(self) -> None:
        """Initialize the tensors that were not loaded, including those of this package's modules."""
        # The backbone's initializer never calls this class's `_init_weights`, and does not handle these modules.
        for module in self.modules():
            if isinstance(module, Float32Module) and not runtime.is_initialized(module):
                module.reset_buffers()
                parameters = module.parameters(recurse=False)
                if not all(runtime.is_initialized(parameter) or parameter.is_meta for parameter in parameters):
                    module.reset_parameters()
                runtime.mark_initialized(module)
            elif isinstance(module, QuantizedLayer):
                runtime.mark_initialized(module)
                if isinstance(module, QuantizedLinear) and module.bias is not None:
                    initialization.zeros_(module.bias)  # It skips a loaded tensor.
        if self.config.upcycled:
            # A dense backbone's initializer does not handle routers.
            for experts_name in find_orbit_experts(self):
                router_weight = self.get_parameter(f"{find_router_name(self, experts_name)}.weight")
                initialization.normal_(router_weight, std=_ROUTER_INIT_STD)
        # For a class defined outside Transformers, the base method skips modules that have no parameters, but some of
        # those initialize their children.
        if not all(map(runtime.is_initialized, self.parameters())):
            self.model.initialize_weights()
        super().initialize_weights()

    def __getattr__(self, name: str) -> Any:
        # PEFT reads `peft_config` before it injects an adapter, even if it was imported after this package.
        if name == "peft_config":
            enable_peft_support()
        return super().__getattr__(name)

    def get_submodule(self, target: str) -> nn.Module:
        """As in PyTorch. It also gives PEFT's prompt learning the embedding, which may have no float weight."""
        if target == _PEFT_EMBEDDING_NAME:
            enable_peft_support()
            return self.get_input_embeddings()
        return super().get_submodule(target)

    def load_adapter(self, *args: Any, **kwargs: Any) -> Any:
        """As in Transformers, but an adapter for the experts of another model raises ValueError and is deleted."""
        earlier_adapters = set(getattr(self, "peft_config", ()))
        loading_info: Any = super().load_adapter(*args, **kwargs)
        new_adapters = [name for name in self.peft_config if name not in earlier_adapters]
        try:
            check_loaded_adapters(self, new_adapters, loading_info)
        except ValueError:
            self.delete_adapter(new_adapters)
            raise
        return loading_info

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the activations. Scales and angles are always float32."""
        embedding = self.get_input_embeddings()
        embedding = getattr(embedding, "base_layer", embedding)  # A PEFT wrapper's `weight` would dequantize it.
        tensor = embedding.dtype_marker if isinstance(embedding, QuantizedLayer) else embedding.weight
        return cast(Tensor, tensor).dtype

    def pack(self, angle_bits: int | None = None) -> PackReport:
        """Store substrates as trits and angles as codes, in place, for deployment.

        Args:
            angle_bits: 8, 6 or 4, to quantize every angle to a code of that width. By default, codes have the config's
                width, and a rotation whose training update they would lose also keeps its float `angle_bias`.

        Returns:
            The quantization error of the angles.
        """
        angle_count = 0
        squared_error = 0.0
        max_error = 0.0
        for module in find_orbit_experts(self).values():
            errors = module.pack(angle_bits, keep_training=True, was_unpacked=self.config.was_unpacked)
            if len(errors):
                angle_count += len(errors)
                squared_error += errors.square().sum().item()
                max_error = max(max_error, errors.abs().max().item())
        self._sync_config()
        self.config.__dict__.pop("was_unpacked", None)
        angle_biases = [module.angle_bias for module in self.modules() if isinstance(module, Angles)]
        report = PackReport(
            angles=angle_count,
            rms_error=(squared_error / max(angle_count, 1)) ** 0.5,
            max_error=max_error,
            float_angles=sum(bias.numel() for bias in angle_biases if bias.any()),
        )
        logger.info("Packed %d angles with an error of %.2g radians (RMS), at most %.2g; %d stay float", *report)
        return report

    def unpack(self, layers: Iterable[int] | None = None) -> None:
        """Convert substrates to trainable float32 weights, in place. The model's outputs do not change.

        Args:
            layers: The indices of the layers to unpack. By default, all.

        Raises:
            ValueError: If an index in `layers` is not that of a layer with experts.
            MemoryError: If the weights and their gradients exceed a device's free memory.
        """
        modules = find_orbit_experts(self, layers).values()
        _check_memory_for_unpacking(modules)
        if any(module.packed for module in modules):
            self.config.was_unpacked = True
        for module in modules:
            module.unpack()
        self._sync_config()

    def add_orbits(self, rotations: Iterable[str] | str = ROTATIONS, layers: Iterable[int] | None = None) -> None:
        """Give each expert its own trainable butterflies, in place. The model's outputs do not change.

        Args:
            rotations: Any of "input", "gate", "up", "hidden" and "output". One that each expert already has is kept.
            layers: The indices of the layers to change. By default, all.

        Raises:
            ValueError: If a name or an index is invalid, or the experts are offloaded.
        """
        names = rotations if isinstance(rotations, str) else list(rotations)
        for module in find_orbit_experts(self, layers).values():
            module.add_orbits(names)
        self._sync_config()

    def add_experts(self, like: Sequence[int], noise: float = 0.1) -> None:
        """Append copies of existing experts in every layer, and extend the routers and the config.

        Args:
            like: For each new expert, the index of the expert to copy.
            noise: The standard deviation of the noise added to the copies: in radians for angles, and relative to the
                RMS of the router's weight for router rows.

        Raises:
            ValueError: If an index in `like` is out of range, or a router or the config cannot be extended.
        """
        source_experts = list(like)
        modules = find_orbit_experts(self)
        routers = {name: self.get_submodule(find_router_name(self, name)) for name in modules}
        expert_count = next(iter(modules.values())).num_experts
        text_config = self.config.text_config
        count_fields = [field for field in EXPERT_COUNT_FIELDS if getattr(text_config, field, None) == expert_count]
        if not count_fields:
            raise ValueError(
                f"Cannot add experts: none of the text_config fields {EXPERT_COUNT_FIELDS} equals the number of "
                f"experts, {expert_count}."
            )
        for name, module in modules.items():
            module.check_expert_indices(source_experts)
            check_router_extensible(routers[name], expert_count)
        for name, module in modules.items():
            module.add_experts(source_experts, noise)
            moe_block = self.get_submodule(name.rpartition(".")[0])
            extend_router(moe_block, routers[name], expert_count, source_experts, noise)
        text_config.update(dict.fromkeys(count_fields, expert_count + len(source_experts)))
        substrate_indices = {name: list(module.substrate_indices) for name, module in modules.items()}
        self._record_expert_option("substrate_of", substrate_indices)

    def block_experts(self, experts: Iterable[int] | Mapping[int, Iterable[int]]) -> None:
        """Exclude experts from routing. The setting is not saved.

        Each call replaces the previous setting, so `block_experts([])` unblocks all experts.

        Args:
            experts: The expert indices to block in every layer, or a mapping from layer index to expert indices.

        Raises:
            ValueError: If an expert index is out of range, or a layer index is not that of a layer with experts.
        """
        if isinstance(experts, Mapping):
            selections = [(find_orbit_experts(self, [layer]), list(indices)) for layer, indices in experts.items()]
        else:
            selections = [(find_orbit_experts(self), list(experts))]
        blocked_by_name: dict[str, list[int]] = {}
        for modules, expert_indices in selections:
            for name, module in modules.items():
                module.check_expert_indices(expert_indices)
                blocked_by_name[name] = expert_indices
        for name, hooks in install_router_hooks(self.model).items():
            hooks.blocked_experts = blocked_by_name.get(f"model.{name}", [])


class ButterflyMoeModel(ButterflyMoePreTrainedModel):
    """The backbone and experts without the language modeling head. It returns hidden states."""

    def __init__(self, config: ButterflyMoeConfig) -> None:
        super().__init__(config)
        source = build_backbone(config)
        self._unused_prefixes = tuple(f"{name}." for name, _ in source.named_children() if name != "model")
        self._init_from_source(source, ["model"])

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> ModelOutput | tuple[Any, ...]:
        """Run the backbone. `kwargs` are those of the source's base model, and `output_gate_decisions`."""
        return self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            **kwargs,
        )


class ButterflyMoeForCausalLM(
    ButterflyMoePreTrainedModel, CacheConfigurationMixin, FastProcessorsMixin, SingleSequenceMixin, GenerationMixin
):
    """A causal language model with orbit experts.

    In training, `loss` includes `router_aux_loss_coef` times the balance loss, `aux_loss`. A loss that the caller
    computes gets the same gradient, unless it uses `aux_loss` or `router_logits` itself.
    """

    def __init__(self, config: ButterflyMoeConfig) -> None:
        super().__init__(config)
        source = build_backbone(config)
        self._source_class = type(source)
        self._step_cache = StepCache()
        # The source's forward reads attributes that its constructor set, such as `router_aux_loss_coef`.
        self.__dict__.update({name: value for name, value in vars(source).items() if name not in vars(self)})
        self._source_ties = dict(source.all_tied_weights_keys)
        self._tied_weights_keys = resolve_tied_keys(source, self._source_ties)
        runtime.copy_generation_overrides(source, self)
        self._init_from_source(source, [name for name, _ in source.named_children()])

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> ModelOutput | tuple[Any, ...]:
        """Run the source's forward pass. `kwargs` are those of the source's causal LM, and `output_gate_decisions`."""
        kwargs |= {
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            "position_ids": position_ids,
            "inputs_embeds": inputs_embeds,
            "labels": labels,
            "logits_to_keep": logits_to_keep,
        }
        output = try_replay_step(self, self._source_class.forward, kwargs)
        if output is not None:
            return output
        source_forward = functools.partial(self._source_class.forward, self)
        return run_routed_forward(self.model, source_forward, kwargs, ButterflyMoeCausalLMOutput)

    @functools.wraps(GenerationMixin.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with replay_scope(self, [*args, *kwargs.values()]):
            return super().generate(*args, **kwargs)

    def can_skip_input_preparation(self) -> bool:
        if get_isolated_scope(self) is None or self.device.type != "cpu":
            return False
        return all(
            name not in vars(self)
            and getattr(type(self), name) is getattr(ButterflyMoeForCausalLM, name)
            and getattr(self._source_class, name) is getattr(GenerationMixin, name)
            for name in STEP_METHODS
        )

    # `generate` inspects this signature to find which arguments, such as the cache, the model accepts.
    @functools.wraps(GenerationMixin.prepare_inputs_for_generation)
    def prepare_inputs_for_generation(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        # A family's override calls `super()`, so it needs an instance of its own class. This one shares `__dict__`.
        source = nn.Module.__new__(self._source_class)
        object.__setattr__(source, "__dict__", vars(self))
        # The instance's attribute could be a wrapper of this method, and calling it would recurse.
        return cast(Any, self._source_class).prepare_inputs_for_generation(source, *args, **kwargs)
