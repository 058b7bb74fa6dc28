"""The settings of a training run: the defaults, then a config, then the options."""

import copy
import dataclasses
import math
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from bmoe_hf import ButterflyMoeConfig

from .methods import DEFAULT_LEARNING_RATES, Method, parse_method

#: A TOML document, or one of its tables.
type Config = dict[str, Any]

#: The default `learning_rate` depends on the method.
FINETUNING_DEFAULTS: Config = {
    "method": "lora",
    "lora_rank": 4,
    "unpack_layers": [],
    "data": {"length": 512, "max_characters": 20_000_000, "held_out_characters": 30_000},
    "training": {
        "num_train_epochs": 1,
        "per_device_train_batch_size": 1,
        "per_device_eval_batch_size": 1,
        "warmup_steps": 0.05,
        "save_steps": 40,
        "save_total_limit": 1,
    },
}
PRETRAINING_DEFAULTS: Config = {
    "data": {"length": 128, "max_characters": 20_000_000, "held_out_characters": 100_000},
    "model": {
        "vocab_size": 2048,
        "hidden_size": 128,
        "intermediate_size": 512,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "num_local_experts": 64,
        "num_experts_per_tok": 2,
        "tie_word_embeddings": True,
        "router_aux_loss_coef": 0.01,
        "num_planes": 2,
        # Only the output is rotated: the other rotations would be 94% of the angles, for little gain in perplexity.
        "rotations": {"input": "none", "gate": "none", "up": "none", "hidden": "none"},
        "angle_init_std": 0.02,
        "angle_lr_multiplier": 2.0,
    },
    "training": {
        "num_train_epochs": 1,
        "per_device_train_batch_size": 8,
        "learning_rate": 4e-3,
        "warmup_steps": 40,
        "weight_decay": 0.1,
        "adam_beta2": 0.95,
        "save_steps": 200,
        "save_total_limit": 1,
    },
}
#: The default `initializer_range` times the square root of `hidden_size`.
_INITIALIZER_GAIN = 0.5


def check_integer(name: str, value: object, minimum: int = 1) -> None:
    """Raise ValueError unless `value` is an int of at least `minimum`."""
    if type(value) is not int or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")


def build_pretraining_config(fields: Config) -> ButterflyMoeConfig:
    """Return the config of the model that `pretrain` builds, with `fields` overriding its defaults."""
    fields = PRETRAINING_DEFAULTS["model"] | fields
    check_integer("hidden_size", fields["hidden_size"])
    fields.setdefault("initializer_range", _INITIALIZER_GAIN / math.sqrt(fields["hidden_size"]))
    return ButterflyMoeConfig(**copy.deepcopy(fields))


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """The table `data` of a config.

    Attributes:
        length: The tokens in a window, and the maximum in a conversation.
        max_characters: The maximum to read from each source.
        held_out_characters: The maximum from each source for each of the validation and test splits.
    """

    length: int
    max_characters: int
    held_out_characters: int

    def __post_init__(self) -> None:
        check_integer("length", self.length, minimum=2)
        check_integer("max_characters", self.max_characters)
        check_integer("held_out_characters", self.held_out_characters)


def _check_keys(description: str, table: Mapping[str, object], known_keys: Collection[str]) -> None:
    unknown_keys = sorted(set(table) - set(known_keys))
    if unknown_keys:
        raise ValueError(f"{description} has the unknown keys {unknown_keys}")


def _read_config(config: str | Path | Config | None) -> Config:
    if not isinstance(config, str | Path):
        return config or {}
    try:
        return tomllib.loads(Path(config).read_text("utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"config={config} is not a TOML file: {error}") from error


def _check_training_table(table: Config) -> None:
    fields = {field.name for field in dataclasses.fields(transformers.TrainingArguments)} - {"output_dir"}
    _check_keys("the config's table [training]", table, fields)
    learning_rate = table["learning_rate"]
    if type(learning_rate) not in (int, float) or not 0 < learning_rate < math.inf:
        raise ValueError(f"learning_rate must be a finite, positive number, got {learning_rate!r}")


def resolve_settings(
    defaults: Config,
    config: str | Path | Config | None,
    *,
    steps: int | None,
    learning_rate: float | None,
    batch_size: int | None,
    length: int | None,
    seed: int | None,
) -> Config:
    """Return `defaults`, updated table by table from `config`, and then from the options that are not None.

    Raises:
        ValueError: If `config` has an unknown key, or a value is invalid.
        OSError: If `config` is a path that cannot be read.
    """
    overrides = _read_config(config)
    _check_keys("the config", overrides, defaults)
    settings = {}
    for key, default in defaults.items():
        value = overrides.get(key, default)
        if not isinstance(value, type(default)):
            raise ValueError(f"{key} in the config must be a {type(default).__name__}, got {value!r}")
        settings[key] = default | value if isinstance(default, dict) else value
    for name, count in (("steps", steps), ("batch_size", batch_size)):
        if count is not None:
            check_integer(name, count)
    if seed is not None:
        check_integer("seed", seed, minimum=0)
    options = {
        "max_steps": steps,
        "learning_rate": learning_rate,
        "per_device_train_batch_size": batch_size,
        "seed": seed,
    }
    settings["training"] |= {name: value for name, value in options.items() if value is not None}
    if length is not None:
        settings["data"]["length"] = length
    _check_keys("the config's table [data]", settings["data"], defaults["data"])
    _check_training_table(settings["training"])
    return settings


def resolve_finetuning_settings(config: str | Path | Config | None, method: str | None, **options: Any) -> Config:
    """As `resolve_settings`, with `FINETUNING_DEFAULTS` and the rate of the method, which becomes a `Method`."""
    overrides = _read_config(config)
    if method is None:
        method = overrides.get("method", FINETUNING_DEFAULTS["method"])
    selected_method = parse_method(method)
    training_defaults = FINETUNING_DEFAULTS["training"] | {"learning_rate": DEFAULT_LEARNING_RATES[selected_method]}
    settings = resolve_settings(FINETUNING_DEFAULTS | {"training": training_defaults}, overrides, **options)
    check_integer("lora_rank", settings["lora_rank"])
    if settings["unpack_layers"] and selected_method is Method.LORA:
        raise ValueError(
            f"unpack_layers={settings['unpack_layers']} trains substrates, which method 'lora' freezes. "
            "Pass --method scales or --method orbits."
        )
    return settings | {"method": selected_method}
