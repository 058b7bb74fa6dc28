"""Finding and loading a model's PEFT or orbit adapter. PEFT is slow to import, so only its adapters import it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import ADAPTER_CONFIG_NAME

from bmoe_hf.adapters import ORBITS_NAME, load_orbits
from bmoe_hf.serialization.shards import open_tensors

from .loading import TOKENIZER_CONFIG_NAME, load_tokenizer
from .resolve import is_adapter_directory, resolve_model_directory

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel

PEFT_WEIGHTS_NAME = "adapter_model.safetensors"


def load_peft_config(adapter_directory: Path) -> "PeftConfig":
    from peft import PeftConfig

    return PeftConfig.from_pretrained(str(adapter_directory))


def find_adapter_weights(adapter_directory: Path) -> Path:
    paths = [
        adapter_directory / name for name in (ORBITS_NAME, PEFT_WEIGHTS_NAME) if (adapter_directory / name).is_file()
    ]
    if len(paths) != 1:
        raise FileNotFoundError(f"adapter={adapter_directory} must contain either {ORBITS_NAME} or {PEFT_WEIGHTS_NAME}")
    return paths[0]


def _has_tokenizer(adapter_directory: Path) -> bool:
    return (adapter_directory / TOKENIZER_CONFIG_NAME).is_file()


def copy_adapter_tokenizer(adapter_directory: Path, output_directory: Path, trust_remote_code: bool) -> None:
    """Save the adapter's tokenizer, which may have added tokens, if it has one."""
    if _has_tokenizer(adapter_directory):
        load_tokenizer(adapter_directory, trust_remote_code).save_pretrained(output_directory)


def _load_peft_adapter(model: PreTrainedModel, adapter_directory: Path) -> "PeftModel":
    from peft import PeftModel, PeftType

    config = load_peft_config(adapter_directory)
    if config.is_prompt_learning:
        peft_type = PeftType(config.peft_type).value
        raise ValueError(f"adapter={adapter_directory} has peft_type={peft_type}, which has no weights to merge")
    # An adapter that was trained with added tokens contains the resized embedding.
    embedding_name = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    for key, tensor in open_tensors([adapter_directory / PEFT_WEIGHTS_NAME]).items():
        if f"{embedding_name}." in key and key.endswith(".weight") and "lora" not in key:
            model.resize_token_embeddings(tensor.shape[0], mean_resizing=False)
    return PeftModel.from_pretrained(model, adapter_directory).eval()


@dataclass(frozen=True, kw_only=True)
class ModelLocation:
    """The directory or Hub repository ID of a model, and the weight file of its adapter."""

    model: str | Path
    adapter_weights: Path | None

    def find_tokenizer_source(self) -> str | Path:
        """Return the adapter's directory if it has a tokenizer, which may have added tokens, or else the model."""
        if self.adapter_weights is not None and _has_tokenizer(self.adapter_weights.parent):
            return self.adapter_weights.parent
        return self.model

    def load_tokenizer(self, trust_remote_code: bool) -> PreTrainedTokenizerBase:
        return load_tokenizer(self.find_tokenizer_source(), trust_remote_code)

    def apply_adapter(self, model: PreTrainedModel) -> PreTrainedModel:
        """Insert the adapter, if there is one, into `model`. Return `model`, or the `PeftModel` that wraps it."""
        if self.adapter_weights is None:
            return model
        if self.adapter_weights.name == ORBITS_NAME:
            load_orbits(model, self.adapter_weights.parent)
            return model
        return cast(PreTrainedModel, _load_peft_adapter(model, self.adapter_weights.parent))


def _read_base_model(adapter_directory: Path) -> str:
    config_path = adapter_directory / ADAPTER_CONFIG_NAME
    advice = f"pass that model, and --adapter {adapter_directory}, to `bmoe generate` or `bmoe pack`"
    try:
        config = json.loads(config_path.read_bytes()) if config_path.is_file() else {}
        base_model = config.get("base_model_name_or_path")
    except (ValueError, AttributeError) as error:
        raise ValueError(f"{config_path} is not a valid adapter config: {error}") from error
    if not base_model or not isinstance(base_model, str):
        raise ValueError(f"{adapter_directory} is an adapter that does not name its base model; {advice}")
    try:
        resolve_model_directory(base_model)
    except OSError as error:
        raise ValueError(f"{adapter_directory} is an adapter for {base_model}, but {error}; {advice}") from error
    return base_model


def locate_model(model: str | Path, adapter: str | Path | None = None) -> ModelLocation:
    """Return the base model and the adapter. `model` may itself be the directory of an adapter that names its base.

    Raises:
        FileNotFoundError: If the adapter has no weights.
        ValueError: If `model` is an adapter whose base model is not found, or `adapter` is given too.
    """
    directory = Path(model)
    if is_adapter_directory(directory):
        if adapter is not None:
            raise ValueError(f"--adapter {adapter} requires a model, but {model} is an adapter too")
        return ModelLocation(model=_read_base_model(directory), adapter_weights=find_adapter_weights(directory))
    return ModelLocation(model=model, adapter_weights=None if adapter is None else find_adapter_weights(Path(adapter)))
