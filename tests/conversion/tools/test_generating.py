import pytest
import torch
from transformers import CompileConfig

from bmoe_conversion.analysis import gpu_memory
from bmoe_conversion.checkpoint.source import Source
from bmoe_conversion.tools import generating
from bmoe_conversion.utils.devices import DeviceChoice
from bmoe_hf.replay.kv_cache import CACHE_ARGUMENT
from tiny import make_butterfly_model, make_source_model, make_token_ids

GREEDY = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None}


@pytest.fixture
def model():
    return make_butterfly_model(packed=True, num_hidden_layers=1)


def test_chat_turns_decode_in_one_compiled_graph(model, monkeypatch):
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    # Replay computes prefill in another order than a GPU, which has none.
    monkeypatch.setenv("BMOE_REPLAY", "0")
    compile_config = CompileConfig(backend=record_graph, mode=None, fullgraph=True)
    compile_config._compile_all_devices = True
    input_ids = make_token_ids(1, 4)
    cache = generating.select_static_cache(model, None, 7)
    for _ in range(2):
        assert generating.select_static_cache(model, cache, input_ids.shape[1] + 3) is cache
        expected = model.generate(input_ids, **GREEDY)
        with torch.inference_mode():
            actual = model.generate(input_ids, compile_config=compile_config, **{CACHE_ARGUMENT: cache}, **GREEDY)
        assert torch.equal(actual, expected)
        input_ids = torch.cat([expected, make_token_ids(1, 2)], dim=1)
    assert len(graphs) == 1
    assert generating.select_static_cache(model, cache, 2049).layers[0].max_cache_len == 4096


@pytest.mark.parametrize(("family", "expected"), [("granitemoe", True), ("gpt_oss", False), ("jamba", False)])
def test_static_cache_requires_full_attention(family, expected):
    assert generating.has_only_full_attention(make_source_model(family)) is expected


@pytest.mark.parametrize("cpu_experts", [False, True])
def test_move_model_keeps_only_requested_experts_on_cpu(model, monkeypatch, cpu_experts):
    monkeypatch.setattr(generating, "select_device", lambda device, estimate: DeviceChoice(torch.device("meta")))
    generating.move_model(model, "auto", cpu_experts=cpu_experts)
    assert all(tensor.is_cpu == (cpu_experts and ".experts." in name) for name, tensor in model.named_parameters())
    assert not generating.can_capture_decoding(model)


def test_cpu_experts_require_gpu_and_converted_model(model):
    with pytest.raises(ValueError, match="requires a GPU for the other layers, but --device is cpu"):
        generating.move_model(model, "cpu", cpu_experts=True)
    with pytest.raises(ValueError, match="requires a converted model"):
        generating.move_model(make_source_model(), "cpu", cpu_experts=True)


@pytest.mark.usefixtures("mock_gpus")
def test_model_that_does_not_fit_stays_on_cpu(model, monkeypatch):
    monkeypatch.setattr("bmoe_conversion.utils.devices.get_free_bytes", lambda device: 10**6)
    assert "0.0 GB free" in generating.move_model(model, "auto").reason
    assert model.device.type == "cpu"


def test_memory_estimates_grow_with_what_is_on_gpu(model, source_directory):
    backbone_bytes = gpu_memory.estimate_weight_bytes(model, cpu_experts=True)
    weight_bytes = gpu_memory.estimate_weight_bytes(model)
    scoring_bytes = gpu_memory.estimate_scoring_bytes(model, 8)
    assert 0 < backbone_bytes < weight_bytes < scoring_bytes < gpu_memory.estimate_training_bytes(model, 8)
    source = Source(source_directory)
    assert gpu_memory.estimate_source_scoring_bytes(source, 1, 8) < gpu_memory.estimate_source_scoring_bytes(
        source, 2, 8
    )
