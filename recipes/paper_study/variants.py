"""The model variants that the study compares. All have the same embedding, attention and norms."""

import math

import torch
from transformers import MistralConfig, MistralForCausalLM, MixtralConfig, MixtralForCausalLM, PreTrainedModel

from bmoe_conversion.training.settings import build_pretraining_config
from bmoe_hf import ButterflyMoeConfig, ButterflyMoeForCausalLM
from bmoe_hf.serialization.checkpoint import encode_state_dict
from command_line import Config

# A variant is identified by its label in the report.
ORBITS = "orbits"
TWO_PLANES = "orbits, two planes, 4-bit angles"
STANDARD_MOE = "standard MoE"
DENSE_SAME_BYTES = "dense, same bytes"
DENSE_SAME_COMPUTE = "dense, same compute"
DENSE_TERNARY = "dense ternary"
FROZEN_ROTATIONS = "frozen rotations"
DEFAULTS = "pretraining defaults"
DENSE_DEFAULT_BYTES = "dense, the bytes of the defaults"
SPARSE_GATE = "pretraining defaults, sparse gate"

#: The learning rate is tuned for each of these. Ablations use that of `ORBITS`.
MAIN_VARIANTS = (ORBITS, TWO_PLANES, STANDARD_MOE, DENSE_SAME_BYTES, DENSE_SAME_COMPUTE, DENSE_TERNARY)
#: These do not depend on the expert count, so they are trained at only one.
FIXED_SIZE_VARIANTS = (DENSE_SAME_COMPUTE, DENSE_TERNARY)

_BFLOAT16_BYTES = 2
_MATRICES_PER_MLP = 3


def get_ablation_overrides(expert_count: int) -> dict[str, Config]:
    """Return, for each ablation, the config fields in which it differs from `ORBITS`."""
    return {
        "float substrate": {"quantise_substrates": False},
        "independent ternary experts": {"num_substrates": expert_count, "rotations": "none"},
        FROZEN_ROTATIONS: {},
        "no rotations": {"rotations": "none"},
        "two stages": {"num_stages": 2},
        "ternary gate": {"router_type": "ternary"},
    }


def get_default_overrides(config: Config) -> dict[str, Config]:
    """Return, for each variant that `bmoe pretrain` builds, the config fields in which it differs from the defaults."""
    return {DEFAULTS: {}, SPARSE_GATE: config["sparse_gate"]}


def count_feed_forward_bytes(model: PreTrainedModel) -> int:
    """Return the checkpoint bytes of the experts and routers, or of the dense MLPs.

    A `ButterflyMoeForCausalLM` must be packed. Any other model is counted in bfloat16.
    """
    state_dict = {key: tensor for key, tensor in model.state_dict().items() if ".mlp." in key}
    if not isinstance(model, ButterflyMoeForCausalLM):
        return _BFLOAT16_BYTES * sum(tensor.numel() for tensor in state_dict.values())
    return sum(tensor.nbytes for tensor in encode_state_dict(model, state_dict).values())


def _build_dense_model(model_config: Config, intermediate_size: int) -> MistralForCausalLM:
    overrides: Config = {"intermediate_size": intermediate_size, "sliding_window": None}
    return MistralForCausalLM(MistralConfig(**model_config | overrides))


def _build_dense_model_of_same_bytes(model_config: Config, orbit_config: ButterflyMoeConfig) -> MistralForCausalLM:
    """Return a dense model with the packed feed-forward bytes and the `initializer_range` of `orbit_config`."""
    with torch.random.fork_rng():
        orbit_model = ButterflyMoeForCausalLM(orbit_config)
        orbit_model.pack()
    weights_per_neuron = _MATRICES_PER_MLP * model_config["hidden_size"] * model_config["num_hidden_layers"]
    neuron_count = math.ceil(count_feed_forward_bytes(orbit_model) / (_BFLOAT16_BYTES * weights_per_neuron))
    return _build_dense_model(model_config | {"initializer_range": orbit_config.initializer_range}, neuron_count)


def _build_butterfly_model(variant: str, model_config: Config, orbits_config: Config) -> ButterflyMoeForCausalLM:
    overrides: dict[str, Config] = {
        **get_ablation_overrides(model_config["num_local_experts"]),
        ORBITS: {},
        TWO_PLANES: {"num_planes": 2, "angle_bits": 4},
        DENSE_TERNARY: {"num_local_experts": 1, "num_experts_per_tok": 1, "rotations": "none"},
    }
    model = ButterflyMoeForCausalLM(ButterflyMoeConfig(**model_config | orbits_config | overrides[variant]))
    if variant == FROZEN_ROTATIONS:
        for name, parameter in model.named_parameters():
            if name.endswith("angle_bias"):
                parameter.requires_grad_(False)
    return model


def build_model(variant: str, expert_count: int, config: Config) -> PreTrainedModel:
    """Return an untrained model.

    Args:
        variant: One of the labels above, or a key of `get_ablation_overrides`.
        expert_count: Experts per layer. For a dense model, those of the model whose size it matches.
        config: The study's config, with the table "model" and, if the variant needs it, "orbits" or "sparse_gate".
    """
    model_config = config["model"] | {"num_local_experts": expert_count}
    if variant == STANDARD_MOE:
        # Mixtral adds its load balancing loss only when it returns the router logits.
        return MixtralForCausalLM(MixtralConfig(**model_config, output_router_logits=True))
    if variant == DENSE_SAME_COMPUTE:
        return _build_dense_model(model_config, model_config["intermediate_size"] * model_config["num_experts_per_tok"])
    if variant == DENSE_SAME_BYTES:
        return _build_dense_model_of_same_bytes(model_config, ButterflyMoeConfig(**model_config | config["orbits"]))
    if variant == DENSE_DEFAULT_BYTES:
        return _build_dense_model_of_same_bytes(model_config, build_pretraining_config(model_config))
    if variant in (DEFAULTS, SPARSE_GATE):
        return ButterflyMoeForCausalLM(build_pretraining_config(model_config | get_default_overrides(config)[variant]))
    return _build_butterfly_model(variant, model_config, config["orbits"])
