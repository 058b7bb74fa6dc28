from unittest.mock import Mock

import torch

import tiny
from bmoe_conversion.calibration.activations import LayerActivations


@torch.no_grad()
def test_advance_layer_reuses_the_cached_attention_outputs(monkeypatch):
    monkeypatch.setattr("bmoe_conversion.calibration.activations.BATCH_TOKENS", 16)
    model = tiny.make_source_model().eval()
    layer = model.model.layers[0]
    activations = LayerActivations(model, tiny.make_token_ids(3, 16))
    activations.capture_expert_inputs(model, 0, layer.mlp.experts, cache_attention=True)
    layer.mlp.experts.down_proj *= 2
    expected = [activations.run_layer(model, 0, batch) for batch in activations.batches]

    hook = Mock(return_value=None)
    layer.self_attn.q_proj.register_forward_hook(hook)
    activations.advance_layer(model, 0)
    assert torch.equal(torch.cat(activations.batches), torch.cat(expected))
    assert not hook.called
    activations.advance_layer(model, 0)
    assert hook.call_count == 3
