import copy
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

import bmoe_kernels
from bmoe_hf.modules.butterfly import Angles
from operands import compute_relative_error, make_random_experts, make_random_routing, map_tensors, run_with_gradients
from tiny import make_butterfly_model, make_token_ids

BACKBONE = {"model.layers.*.self_attn.q_proj": {"bits": 4, "group_size": 16}, "lm_head": {"bits": 8}}
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")


@pytest.fixture
def run_on_reference(monkeypatch):
    def call_function(function, *arguments, **options):
        with monkeypatch.context() as context:
            context.setenv("BMOE_BACKEND", "reference")
            return function(*arguments, **options)

    return call_function


@pytest.fixture(params=[1, 2], ids=["matvec", "matmul"])
def block_operands(request, device):
    x = torch.randn(request.param, 8)
    routing = make_random_routing(request.param, 2, 2, empty_fraction=0.2)
    block = make_random_experts(2, 8, 6, gated=False, latent=True)
    return map_tensors(lambda tensor: tensor.to(device), (x, *routing, block))


def compute_loss_and_gradients(model, input_ids):
    loss = model(input_ids, labels=input_ids).loss
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [loss, *torch.autograd.grad(loss, parameters)]


@pytest.mark.parametrize("options", [{}, {"packed": True, "backbone": BACKBONE}], ids=["latent", "packed"])
def test_model_loss_and_gradients_match_reference(run_on_reference, device, options):
    model = run_on_reference(make_butterfly_model, num_hidden_layers=1, **options)
    input_ids = make_token_ids(1, 3)
    actual = compute_loss_and_gradients(copy.deepcopy(model).to(device), input_ids.to(device))
    expected = run_on_reference(compute_loss_and_gradients, model, input_ids)
    assert all(compute_relative_error(*pair) < 2e-3 for pair in zip(actual, expected, strict=True))


@torch.no_grad()
def test_loaded_model_matches_reference_and_survives_device_round_trip(run_on_reference, tmp_path):
    model = run_on_reference(make_butterfly_model, num_hidden_layers=1, packed=True, backbone=BACKBONE)
    input_ids = make_token_ids(1, 2)
    model.save_pretrained(tmp_path)
    expected = run_on_reference(model, input_ids).logits
    loaded_model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto")
    assert compute_relative_error(loaded_model(input_ids.to(loaded_model.device)).logits, expected) < 2e-3
    if len(getattr(loaded_model, "hf_device_map", ())) < 2:
        assert torch.equal(run_on_reference(loaded_model.to("cpu"), input_ids).logits, expected)


@pytest.mark.parametrize("block_operands", [2], indirect=True)
def test_block_compiles_as_full_graph_with_and_without_gradients(block_operands, device):
    compiler = "inductor" if device.type == "cuda" else "aot_eager"
    compiled_experts = torch.compile(bmoe_kernels.experts, backend=compiler, fullgraph=True)
    assert torch.equal(compiled_experts(*block_operands), bmoe_kernels.experts(*block_operands))
    actual = run_with_gradients(compiled_experts, *block_operands)
    expected = run_with_gradients(bmoe_kernels.experts, *block_operands)
    assert all(compute_relative_error(*pair) < 1e-4 for pair in zip(actual, expected, strict=True))


@requires_gpu
def test_cuda_graph_replay_uses_new_inputs_and_routing(block_operands, device):
    x, expert_index, *_ = block_operands
    initial_output = bmoe_kernels.experts(*block_operands)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device):
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            graph_output = bmoe_kernels.experts(*block_operands)
        x.normal_()
        expert_index.copy_(1 - expert_index)
        graph.replay()
    assert torch.equal(graph_output, bmoe_kernels.experts(*block_operands))
    assert not torch.equal(graph_output, initial_output)


@requires_gpu
@torch.no_grad()
@pytest.mark.parametrize("experts_device", ["cpu", None], ids=["CPU experts", "GPU experts"])
def test_device_map_matches_reference(run_on_reference, device, tmp_path, monkeypatch, experts_device):
    model = run_on_reference(make_butterfly_model, packed=True, backbone=BACKBONE)
    model.save_pretrained(tmp_path)
    input_ids = make_token_ids(1, 5)
    expected = run_on_reference(model, input_ids).logits
    monkeypatch.delenv("BMOE_BACKEND")
    device_map = {"": device, "*.experts": "cpu"} if experts_device else {"": device}
    loaded_model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map)
    assert compute_relative_error(loaded_model(input_ids.to(device)).logits, expected) < 2e-3
    for module in loaded_model.modules():
        if isinstance(module, Angles):
            assert module.codes.is_cpu if experts_device else module.angle_bias.untyped_storage().nbytes() == 4


@requires_gpu
@pytest.mark.usefixtures("verification")
def test_generate_with_static_cache_replays_cuda_graph(monkeypatch):
    from bmoe_conversion.tools.generating import can_capture_decoding, select_static_cache
    from bmoe_hf.replay.kv_cache import CACHE_ARGUMENT

    monkeypatch.delenv("BMOE_BACKEND")
    model = make_butterfly_model(num_hidden_layers=1, packed=True, backbone=BACKBONE).cuda()
    assert can_capture_decoding(model)
    input_ids = make_token_ids(1, 4).cuda()
    options = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None}
    expected = model.generate(input_ids, **options)
    with mock.patch.object(
        torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay
    ) as replay:
        actual = model.generate(input_ids, **options, **{CACHE_ARGUMENT: select_static_cache(model, None, 12)})
    assert torch.equal(actual, expected)
    assert replay.call_count >= 4
