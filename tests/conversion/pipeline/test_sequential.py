import gc

import torch
from torch import nn

import tiny
from bmoe_conversion import convert
from bmoe_conversion.checkpoint.source import Source
from bmoe_conversion.pipeline import sequential


def count_tensor_bytes():
    """Return the size of the CPU storage of all tensors that the garbage collector tracks and has not frozen."""
    tensors = [value for value in gc.get_objects() if type(value) in (torch.Tensor, nn.Parameter)]
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.device.type == "cpu"]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def test_memory_does_not_grow_with_layers(text_path, tmp_path, monkeypatch, request):
    samples = []
    load_layer = Source.load_layer

    def load_layer_and_sample(source, model, layer_index):
        load_layer(source, model, layer_index)
        samples.append(count_tensor_bytes())

    def measure_peak_bytes(layer_count):
        directory = tmp_path / str(layer_count)
        tiny.save_source(directory / "source", hidden_size=64, intermediate_size=512, num_hidden_layers=layer_count)
        samples.clear()
        gc.freeze()  # excludes all objects that exist before the conversion
        convert(directory / "source", directory / "out", data=text_path, calibration_tokens=512, planes=3, effort=0)
        return max(samples)

    monkeypatch.setattr(Source, "load_layer", load_layer_and_sample)
    request.addfinalizer(gc.unfreeze)
    layer_weight_count = 4 * 3 * 64 * 512
    two_layers_bytes = measure_peak_bytes(2)
    assert two_layers_bytes > 4 * layer_weight_count  # the samples include the loaded float32 layer
    # Retaining the four additional layers, even quantized, would take at least one byte for each of their weights.
    assert measure_peak_bytes(6) - two_layers_bytes < layer_weight_count


def test_only_the_early_layers_are_calibrated_on_first_tokens(source_directory, text_path, tmp_path, monkeypatch):
    token_counts = []
    quantize_experts_gptq = sequential.quantize_experts_gptq

    def count_tokens_and_quantize(dense, plan, inputs, outputs):
        token_counts.append(len(inputs.hidden_states))
        return quantize_experts_gptq(dense, plan, inputs, outputs)

    monkeypatch.setattr(sequential, "quantize_experts_gptq", count_tokens_and_quantize)
    convert(source_directory, tmp_path / "out", data=text_path, calibration_tokens=512, effort=0)
    assert token_counts == [512 + 64, 512]
