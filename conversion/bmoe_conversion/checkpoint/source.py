"""Reading a source checkpoint one layer at a time."""

import copy
import functools
import hashlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, GenerationConfig, PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME

from bmoe_conversion import _compat
from bmoe_conversion.utils.hashing import compute_digest
from bmoe_conversion.utils.modeling import (
    LAYERS_PREFIX,
    UNUSED_OUTPUT_COUNT_ATTRIBUTE,
    ExpertInputs,
    get_layer_prefix,
    get_layers,
)
from bmoe_conversion.utils.progress import disable_progress_bars
from bmoe_hf import ButterflyMoeConfig
from bmoe_hf.modules.interface import ExpertArguments, find_source_experts, infer_expert_arguments
from bmoe_hf.modules.names import format_names
from bmoe_hf.serialization.shards import open_tensors

from .compatibility import find_unsupported_reason
from .dequantize import dequantize_tensors, get_dequantized_keys, get_quantization_config
from .keys import MTP_LAYER_COUNT_FIELDS, format_key_prefixes, get_mtp_layer_prefixes, map_language_model_keys
from .loading import has_tokenizer, load_config, load_tokenizer
from .resolve import download_weights, find_weight_files, read_weight_map, resolve_model_directory, sum_file_sizes

#: Config keys that describe the environment and not the model.
_ENVIRONMENT_CONFIG_KEYS = ("_name_or_path", "transformers_version")


def _run_experts_in_float32(
    experts_reference: weakref.ref[nn.Module], hidden_states: Tensor, expert_indices: Tensor, routing_weights: Tensor
) -> Tensor:
    """Run the original `forward` of 16-bit experts in float32, upcasting one expert at a time."""
    experts = cast(nn.Module, experts_reference())
    num_experts = len(experts.get_parameter("down_proj"))
    inputs = ExpertInputs(hidden_states, expert_indices, routing_weights)
    output = torch.zeros_like(hidden_states)
    for expert_index, (token_indices, weights) in enumerate(inputs.group_by_expert(num_experts)):
        if not len(token_indices):
            continue
        single_expert = _compat.copy_with_parameters(
            experts, {name: parameter[expert_index, None].float() for name, parameter in experts.named_parameters()}
        )
        vars(single_expert)["num_experts"] = 1
        zero_indices = expert_indices.new_zeros(len(token_indices), 1)
        result = type(experts).forward(single_expert, hidden_states[token_indices], zero_indices, weights[:, None])
        output.index_add_(0, token_indices, result)
        del single_expert, result  # free them before the next expert is upcast
    return output


class Source:
    """The checkpoint to convert. The constructor reads only the config; `open` fetches the tokenizer and weights.

    Args:
        name: A directory or a Hub repository ID.
        require_experts: Whether to reject a model that has no supported experts modules.
        revision: A branch, tag or commit on the Hub.

    Attributes:
        device: Where weights are loaded and computed: the CPU, until the caller sets another.
        revision: The resolved commit hash, from which the weights are also read. None for a local directory.
        expert_configs: For each experts module by name, the arguments of an `OrbitExperts` of the same shape.
        notes: After `open`, where the loaded model differs from the checkpoint's files or config.

    Raises:
        ValueError: If the architecture or quantization method is not supported, or the model is already converted.
    """

    def __init__(self, name: str | Path, *, require_experts: bool = True, revision: str | None = None) -> None:
        self.name = name
        self.device = torch.device("cpu")
        self.directory = resolve_model_directory(name, revision=revision)
        self.revision = None if Path(name).is_dir() else self.directory.name

        self.config = load_config(self.directory)
        # Experts stay in the dtype of the checkpoint. Everything else is loaded in float32.
        self._expert_dtype = cast(torch.dtype, self.config.dtype or torch.bfloat16)
        if isinstance(self.config, ButterflyMoeConfig):
            raise ValueError(f"{name} is already converted")
        unsupported = f"the architecture {self.config.model_type} is not supported"
        if type(self.config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ValueError(f"{unsupported}: it is not a causal language model")
        self._quantization_config = get_quantization_config(name, self.config)
        vars(self.config).pop("quantization_config", None)

        self._unused_output_counts: list[int | None] = []
        meta_model = self.build_meta_model()
        self._multimodal_model = None
        text_config = meta_model.config.get_text_config()
        if text_config is not meta_model.config and type(text_config) in MODEL_FOR_CAUSAL_LM_MAPPING:
            self._multimodal_model = meta_model
            self.config = text_config
            self.config.tie_word_embeddings = getattr(meta_model.config, "tie_word_embeddings", False)
            meta_model = self.build_meta_model()
        self.config = copy.deepcopy(meta_model.config)
        self.expert_configs: dict[str, ExpertArguments] = {}
        for module_name, module in find_source_experts(meta_model):
            try:
                self.expert_configs[module_name] = infer_expert_arguments(module)
            except ValueError as error:
                if require_experts:
                    raise ValueError(f"{unsupported}: {error}") from error
        if require_experts and not self.expert_configs:
            raise ValueError(
                f"{unsupported}: it has no Mixtral-style experts. To convert a dense model, pass --experts N"
            )
        if reason := find_unsupported_reason(meta_model, self.device):
            raise ValueError(f"{unsupported}: {reason}")
        self.num_layers = len(get_layers(meta_model))
        self._unused_output_counts = [
            getattr(layer, UNUSED_OUTPUT_COUNT_ATTRIBUTE, None) for layer in get_layers(meta_model)
        ]
        self._mtp_layer_prefixes = get_mtp_layer_prefixes(self.config, self.num_layers)
        self.notes: list[str] = []
        # `DenseSource` adds entries to `expert_configs` that the checkpoint does not have.
        self._checkpoint_expert_names = list(self.expert_configs)

    @property
    def expert_itemsize(self) -> int:
        """Bytes that one weight of a loaded expert takes."""
        return min(self._expert_dtype.itemsize, 4)

    def estimate_download_bytes(self, weight_count: int) -> int:
        """Estimate how much of a model with `weight_count` weights is not yet in the Hub cache."""
        if not self.revision:
            return 0
        itemsize = 1 if self._quantization_config else self.expert_itemsize
        cached_bytes = sum_file_sizes(self.directory.glob("*.safetensors"))
        return max(weight_count * itemsize - cached_bytes, 0)

    def validate_metadata(self, trust_remote_code: bool = False) -> None:
        """Check the generation config, tokenizer and shard index, where present, without fetching any weights.

        Raises:
            OSError, ValueError: If one of them is invalid, or does not match the config.
        """
        self._load_generation_config()
        if has_tokenizer(self.directory):
            # Added tokens are not counted: some tokenizers have more than the model, and no text contains them.
            token_count = load_tokenizer(self.directory, trust_remote_code).vocab_size
            if token_count > self.config.vocab_size:
                raise ValueError(
                    f"the tokenizer of {self.name} has {token_count} tokens, "
                    f"but the model has vocab_size={self.config.vocab_size}"
                )
        indexed_keys = get_dequantized_keys(read_weight_map(self.directory), self._quantization_config)
        if indexed_keys:
            with disable_progress_bars():
                mismatches = _compat.find_key_mismatches(
                    self.build_meta_model(), self._select_keys(indexed_keys).values()
                )
            self._reject_mismatches(mismatches)

    def open(self, trust_remote_code: bool = False) -> Self:
        """Load the tokenizer, then fetch the weight files and validate their headers against the config.

        Raises:
            OSError: If the tokenizer or a weight file is missing.
            ValueError: If the keys, shapes or dtypes do not match the config.
        """
        self.tokenizer = load_tokenizer(self.directory, trust_remote_code)
        if self.revision:
            download_weights(str(self.name), self.directory)
        self.weight_files = find_weight_files(self.directory)
        stored_tensors = dequantize_tensors(open_tensors(self.weight_files), self._quantization_config)
        selected_keys = self._select_keys(stored_tensors)
        self._tensors = {key: stored_tensors[stored_key] for stored_key, key in selected_keys.items()}
        meta_model = self.build_meta_model()
        self._model_keys = _compat.map_checkpoint_keys(meta_model, self._tensors)
        self._validate_headers(meta_model)
        self._untie_differing_weights(meta_model)
        model_keys = set(meta_model.state_dict())
        used_keys = {stored_key for stored_key, key in selected_keys.items() if self._model_keys[key] in model_keys}
        self._record_ignored_keys(stored_tensors.keys() - used_keys)

        expert_dtypes = {tensor.dtype for key, tensor in self._tensors.items() if self._is_expert_weight(key)}
        self._expert_dtype = cast(torch.dtype, expert_dtypes.pop()) if len(expert_dtypes) == 1 else torch.float32
        return self

    def _select_keys(self, stored_keys: Iterable[str]) -> dict[str, str]:
        """Map each stored key that is not from another modality or prediction layer to its key for the loader."""
        if self._multimodal_model is None:
            keys = {key: key for key in stored_keys}
        else:
            keys = map_language_model_keys(self._multimodal_model, stored_keys)
        return {stored_key: key for stored_key, key in keys.items() if not key.startswith(self._mtp_layer_prefixes)}

    def _record_ignored_keys(self, keys: set[str]) -> None:
        if keys:
            self.notes.append(f"Ignored the tensors that text generation does not use: {format_key_prefixes(keys)}.")
        if any(key.startswith(self._mtp_layer_prefixes) for key in keys):
            # Other runtimes would look for these layers in an export.
            self.config.update({field: 0 for field in MTP_LAYER_COUNT_FIELDS if hasattr(self.config, field)})

    def _untie_differing_weights(self, meta_model: PreTrainedModel) -> None:
        """Untie the head, as `from_pretrained` does, if the checkpoint stores it with other values."""
        tensors = {self._model_keys[key]: tensor for key, tensor in self._tensors.items()}
        for target_key, source_key in meta_model.all_tied_weights_keys.items():
            are_both_stored = target_key in tensors and source_key in tensors
            if are_both_stored and not torch.equal(tensors[target_key][...], tensors[source_key][...]):
                self.config.tie_word_embeddings = False
                self.notes.append(
                    f"The source has tie_word_embeddings=true, but its {target_key} differs from {source_key}, "
                    "so both were kept."
                )

    def _is_expert_weight(self, checkpoint_key: str) -> bool:
        module_name, _, parameter_name = self._model_keys[checkpoint_key].rpartition(".")
        return module_name in self.expert_configs and parameter_name.endswith("_proj")

    def _validate_headers(self, meta_model: PreTrainedModel) -> None:
        for key, tensor in self._tensors.items():
            if isinstance(tensor.dtype, str):
                raise ValueError(f"{self.name} contains unsupported {tensor.dtype} tensors, such as {key}")
        shapes = {key: tensor.shape for key, tensor in self._tensors.items()}
        with disable_progress_bars():
            self._reject_mismatches(_compat.find_checkpoint_mismatches(meta_model, shapes))

    def _reject_mismatches(self, mismatches: _compat.CheckpointMismatches) -> None:
        for problem, keys in (
            ("cannot assemble", mismatches.unconvertible_keys),
            ("wrong shape or missing expert in", mismatches.misshapen_keys),
            ("missing tensor", mismatches.missing_keys),
            ("unexpected tensor", mismatches.unexpected_keys),
        ):
            if keys:
                raise ValueError(f"{self.name} does not match its config: {problem} {format_names(keys)}")

    @functools.cached_property
    def digest(self) -> str:
        """A digest of the config, tokenizer and weights that does not depend on their location."""
        config = {key: value for key, value in self.config.to_dict().items() if key not in _ENVIRONMENT_CONFIG_KEYS}
        vocabulary = sorted(self.tokenizer.get_vocab().items())
        file_digests = []
        for path in self.weight_files:
            with path.open("rb") as file:
                file_digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        return compute_digest(
            [config, self._quantization_config, vocabulary, self.tokenizer.chat_template, *file_digests]
        )

    def _load_generation_config(self) -> GenerationConfig:
        if not (self.directory / GENERATION_CONFIG_NAME).is_file():
            return GenerationConfig.from_model_config(self.config)
        try:
            return GenerationConfig.from_pretrained(self.directory)
        except (ValueError, TypeError) as error:
            raise ValueError(f"the {GENERATION_CONFIG_NAME} of {self.name} is invalid: {error}") from error

    def save_generation_config(self, output_directory: Path) -> None:
        # `save_pretrained` rejects harmless settings that many models ship, such as a temperature without sampling.
        self._load_generation_config().to_json_file(output_directory / GENERATION_CONFIG_NAME)

    def get_expert_module_names(self, layer_index: int) -> list[str]:
        return [name for name in self.expert_configs if name.startswith(get_layer_prefix(layer_index))]

    def get_converted_config_fields(self) -> dict[str, Any]:
        """Return the arguments of `ButterflyMoeConfig` that describe the source."""
        return {"text_config": self.config}

    def build_meta_model(self) -> PreTrainedModel:
        """Build the source's model in float32, with weights on the meta device and buffers on `self.device`."""
        with torch.device("meta"):
            config = copy.deepcopy(self.config)
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
        for name, buffer in list(model.named_non_persistent_buffers()):
            module_name, _, buffer_name = name.rpartition(".")
            setattr(model.get_submodule(module_name), buffer_name, torch.empty_like(buffer, device=self.device))
        _compat.reinitialize_weights(model)  # recomputes the rotary embedding tables
        model.config.output_router_logits = False
        for layer_index, count in enumerate(self._unused_output_counts):
            setattr(get_layers(model)[layer_index], UNUSED_OUTPUT_COUNT_ATTRIBUTE, count)
        return model.eval().requires_grad_(False)

    def build_moe_meta_model(self) -> PreTrainedModel:
        """Build a meta model whose layers have the modules that they have after `load_layer`."""
        return self.build_meta_model()

    def _load_weights(self, model: PreTrainedModel, should_load: Callable[[str], bool]) -> None:
        """Load the tensors whose state dict keys satisfy `should_load`, and check that they are finite."""
        tensors = {key: self._tensors[key] for key, model_key in self._model_keys.items() if should_load(model_key)}
        has_tied_weights = any(should_load(key) for key in model.all_tied_weights_keys)
        with disable_progress_bars():
            _compat.load_tensors(model, tensors, self.device, tie_weights=has_tied_weights)
        for key, tensor in model.state_dict().items():
            if should_load(key) and tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
                raise ValueError(f"{self.name} is corrupted: {key} contains NaN or infinity")
        model.requires_grad_(False)

    def load_embedding_and_head(self) -> PreTrainedModel:
        """Return a model with the embedding, final norm and head loaded, and the layers on the meta device."""
        model = self.build_meta_model()
        self._load_weights(model, lambda key: not key.startswith(LAYERS_PREFIX))
        return model

    def _use_16_bit_experts(self, experts: nn.Module) -> None:
        for parameter in experts.parameters():
            if parameter.ndim == 3:
                parameter.data = parameter.data.to(self._expert_dtype)
        # A strong reference would form a cycle, and keep the weights in memory until the next garbage collection.
        experts.forward = functools.partial(_run_experts_in_float32, weakref.ref(experts))

    def load_layer(self, model: PreTrainedModel, layer_index: int) -> None:
        """Load one layer's weights into `model`. Raises `ValueError` if any is NaN or infinite."""
        prefix = get_layer_prefix(layer_index)
        if self.expert_itemsize < 4:
            for name in self._checkpoint_expert_names:
                if name.startswith(prefix):
                    self._use_16_bit_experts(model.get_submodule(name))
        self._load_weights(model, lambda key: key.startswith(prefix))

    @contextmanager
    def use_layer(self, model: PreTrainedModel, layer_index: int) -> Iterator[None]:
        """Load a layer for the duration of the context. On exit its weights and any changes to it are discarded."""
        layers = get_layers(model)
        meta_layer = layers[layer_index]
        layers[layer_index] = copy.deepcopy(meta_layer, memo={id(model.config): model.config})
        try:
            self.load_layer(model, layer_index)
            yield
        finally:
            layers[layer_index] = meta_layer
