import copy

import pytest
import torch
from transformers import AutoConfig

from bmoe_hf import ButterflyMoeConfig, ButterflyMoeForCausalLM
from tiny import make_source_config


def test_config_forwards_backbone_fields_to_text_config():
    config = ButterflyMoeConfig(hidden_size=64, num_local_experts=256, num_planes=2)
    config.num_experts_per_tok = 3
    text_config = config.get_text_config()
    assert text_config.model_type == "mixtral"
    assert text_config.hidden_size == 64
    assert text_config.num_experts_per_tok == 3
    assert config.num_local_experts == 256
    assert config.num_planes == 2
    assert not hasattr(text_config, "num_planes")


def test_save_and_deepcopy_preserve_every_field(tmp_path):
    fields = {
        "num_substrates": 2, "num_planes": [1, 3], "substrate_of": [0, 0, 0, 1], "rotations": {"up": "none"},
        "num_stages": 3, "gains": True, "packed": True, "angle_init_std": 0.3, "expert_form": "linear", "angle_bits": 6,
        "quantise_activations": False, "quantise_substrates": False, "router_type": "ternary", "block_threshold": -0.2,
    }  # fmt: skip
    config = ButterflyMoeConfig(make_source_config("qwen3_moe"), **fields)
    config.save_pretrained(tmp_path)
    for restored in (AutoConfig.from_pretrained(tmp_path), copy.deepcopy(config)):
        assert {name: getattr(restored, name) for name in fields} == fields
        assert restored.text_config.to_dict() == config.text_config.to_dict()


def test_save_omits_fields_that_describe_source_files(tmp_path):
    source = make_source_config(
        quantization_config={"quant_method": "mxfp4"}, auto_map={"AutoModel": "elsewhere.Model"}
    )
    source.name_or_path = "/home/someone"
    ButterflyMoeConfig(source).save_pretrained(tmp_path)
    assert not any(word in (tmp_path / "config.json").read_text() for word in ("mxfp4", "elsewhere", "someone"))


def test_paper_preset_has_one_substrate_and_two_butterflies_per_expert():
    with torch.device("meta"):
        experts = ButterflyMoeForCausalLM(ButterflyMoeConfig.paper(num_local_experts=8)).model.layers[0].mlp.experts
    assert {name: tuple(parameter.shape) for name, parameter in experts.named_parameters()} == {
        "theta_in.angle_bias": (8, 9, 256),
        "w_up.substrates.latent": (1, 2048, 512),
        "w_up.substrates.scales": (1, 2048, 1),
        "w_up.phi.angle_bias": (8, 11, 1024),
        "w_shared": (512, 2048),
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format_version": 3}, "upgrade"),
        ({"entropy_coded": True}, "only in format 1"),
        ({"router_type": "hash"}, "router_type"),
        ({"angle_lr_multiplier": 0}, "angle_lr_multiplier"),
        ({"num_hidden_layers": 10**9}, "layers"),
        ({"expert_overrides": {"a": {"color": 1}}}, "color"),
    ],
)
def test_invalid_field_raises(options, message):
    with pytest.raises(ValueError, match=message):
        ButterflyMoeConfig(**options)


@pytest.mark.parametrize("name", ["dtype", "model_type", "output_hidden_states", "origin"])
def test_from_dict_names_field_of_wrong_type(name):
    with pytest.raises(ValueError, match=f"{name} cannot be"):
        ButterflyMoeConfig.from_dict(ButterflyMoeConfig().to_dict() | {name: [1]})
