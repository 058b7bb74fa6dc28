"""Loading configs, tokenizers and entire models from a directory or the Hub."""

import json
from pathlib import Path
from typing import cast

import torch
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from bmoe_hf import ButterflyMoeConfig, ButterflyMoeForCausalLM

from .resolve import resolve_model_directory

TOKENIZER_CONFIG_NAME = "tokenizer_config.json"
_VOCABULARY_PATTERNS = ("tokenizer.json", "*.model", "*.tiktoken", "vocab.*", "tekken.json")
SENTENCEPIECE_MODEL_NAME = "tokenizer.model"


def load_config(name_or_path: str | Path) -> PreTrainedConfig:
    """Load a config without running remote code. Raises `ValueError` if its `model_type` is unknown."""
    directory = resolve_model_directory(name_or_path)
    config_dict, _ = PreTrainedConfig.get_config_dict(directory)
    model_type = config_dict.get("model_type")
    if model_type not in CONFIG_MAPPING:
        raise ValueError(f"the architecture {model_type} is not supported: the installed Transformers does not have it")
    return AutoConfig.from_pretrained(directory, trust_remote_code=False)


def load_converted_config(name_or_path: str | Path) -> ButterflyMoeConfig:
    """Load the config of a converted model. Raises `ValueError` for any other model."""
    config = load_config(name_or_path)
    if not isinstance(config, ButterflyMoeConfig):
        raise ValueError(
            f"{name_or_path} is a {config.model_type} model, not a converted one; run `bmoe convert` on it first"
        )
    return config


def has_tokenizer(name_or_path: str | Path) -> bool:
    directory = resolve_model_directory(name_or_path)
    return any((directory / name).is_file() for name in (TOKENIZER_CONFIG_NAME, SENTENCEPIECE_MODEL_NAME))


def _has_custom_tokenizer_code(directory: Path) -> bool:
    config_path = directory / TOKENIZER_CONFIG_NAME
    return config_path.is_file() and "auto_map" in json.loads(config_path.read_text(encoding="utf-8"))


def load_tokenizer(name_or_path: str | Path, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
    """Load the tokenizer of a model, or of a directory that contains only a tokenizer.

    Raises:
        FileNotFoundError: If there are no tokenizer files.
        ValueError: If the tokenizer fails to load, or needs custom code and `trust_remote_code` is False.
    """
    directory = Path(name_or_path)
    if not (directory / TOKENIZER_CONFIG_NAME).is_file():
        directory = resolve_model_directory(name_or_path)
    failure: Exception = FileNotFoundError(
        f"{name_or_path} has no tokenizer files; save the tokenizer there with tokenizer.save_pretrained"
    )
    try:
        tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=trust_remote_code)
        tokenizer.init_kwargs.pop("local_files_only", None)  # otherwise offline mode changes the saved files
        # Without tokenizer files, Transformers may return a tokenizer that has only special tokens.
        if len(tokenizer) > len(set(tokenizer.all_special_ids)) + 1:
            return tokenizer
    except (ValueError, OSError, TypeError) as error:
        # Without any vocabulary, Transformers reports that it cannot convert one without sentencepiece.
        has_vocabulary = any(any(directory.glob(pattern)) for pattern in _VOCABULARY_PATTERNS)
        if has_vocabulary or "sentencepiece" not in str(error):
            failure = ValueError(f"{name_or_path} has no tokenizer that loads: {error}")
    if not trust_remote_code and _has_custom_tokenizer_code(directory):
        raise ValueError(f"the tokenizer of {name_or_path} has custom code; pass --trust-remote-code to run it")
    raise failure


def load_model(name_or_path: str | Path) -> PreTrainedModel:
    """Load a converted model in its saved dtype, or any other causal language model in float32."""
    is_converted = isinstance(load_config(name_or_path), ButterflyMoeConfig)
    dtype = "auto" if is_converted else torch.float32
    return AutoModelForCausalLM.from_pretrained(name_or_path, dtype=dtype, trust_remote_code=False)


def load_converted_model(name_or_path: str | Path) -> ButterflyMoeForCausalLM:
    """Load a converted model in its saved dtype. Raises `ValueError` for any other model."""
    config = load_converted_config(name_or_path)
    return cast(
        ButterflyMoeForCausalLM, AutoModelForCausalLM.from_pretrained(name_or_path, config=config, dtype="auto")
    )
