"""The meta device, or a fake tensor, replaces the GPU. `tests/kernels/triton/test_model.py` tests on a real one."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from transformers import AutoModelForCausalLM

import bmoe_kernels
from bmoe_hf import OrbitExperts
from tiny import make_butterfly_model

FIRST_EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    make_butterfly_model(packed=True).save_pretrained(directory)
    return directory


@pytest.mark.parametrize(("key", "cpu_name"), [("*.experts", ".experts."), (FIRST_EXPERTS, FIRST_EXPERTS)])
def test_cpu_experts_are_neither_moved_nor_offloaded(model_directory, key, cpu_name):
    model = AutoModelForCausalLM.from_pretrained(model_directory, device_map={"": "meta", key: "cpu"})
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        assert tensor.device.type == ("cpu" if cpu_name in name else "meta"), name
    assert not any(hasattr(module, "_hf_hook") for module in model.modules())


def test_cpu_experts_combine_with_offloading(model_directory, compute_logits, tmp_path, monkeypatch):
    monkeypatch.setenv("BMOE_REPLAY", "0")  # An offloaded layer is not replayed.
    device_map = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head", "*.experts"), "cpu")
    model, _ = AutoModelForCausalLM.from_pretrained(
        model_directory,
        device_map=device_map | {"model.layers": "disk"},
        offload_folder=tmp_path,
        output_loading_info=True,
    )
    assert {name for name, parameter in model.model.layers.named_parameters() if not parameter.is_meta} == {
        name for name, _ in model.model.layers.named_parameters() if ".experts." in name
    }
    expected = compute_logits(AutoModelForCausalLM.from_pretrained(model_directory))
    assert torch.equal(compute_logits(model), expected)


def test_key_that_matches_no_experts_is_rejected(model_directory):
    with pytest.raises(ValueError, match=r"'model\.layers\.9\.\*\.experts' matches no experts module"):
        AutoModelForCausalLM.from_pretrained(
            model_directory, device_map={"": "meta", "model.layers.9.*.experts": "cpu"}
        )


@torch.no_grad()
def test_cpu_experts_copy_only_activations(monkeypatch):
    devices = []

    def record_devices(x, expert_index, routing_weights, block, **options):
        devices.extend(tensor.device.type for tensor in (x, expert_index, routing_weights, block.up.substrates.scales))
        return x

    experts = OrbitExperts(2, 8, 8, packed=True)
    monkeypatch.setattr(bmoe_kernels, "experts", record_devices)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.device("meta"):
        output = experts(torch.empty(1, 8), torch.empty(1, 2, dtype=torch.int64), torch.empty(1, 2))
    assert devices == ["cpu"] * 4
    assert output.device.type == "meta"
