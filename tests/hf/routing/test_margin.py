"""The ternary gate with a sparsity target."""

import math

import pytest
import torch

from bmoe_hf import ButterflyMoeForCausalLM, TernaryGate
from tiny import make_butterfly_model, make_token_ids

SPARSE_GATE = {"router_type": "ternary", "target_active_experts": 1.5}


def make_identity_gate(margin):
    gate = TernaryGate(4, 4, top_k=3, target_active_experts=1.5)
    torch.nn.init.eye_(gate.weight)
    torch.nn.init.constant_(gate.selector.margin, margin)
    return gate


def get_margins(model):
    return [layer.mlp.gate.selector.margin for layer in model.model.layers]


def test_gate_weights_experts_within_margin_by_softmax():
    gate = make_identity_gate(0.5)
    scores = torch.tensor([[1, 0, 0.6, 0.4], [-0.6, -0.3, -1, -1], [-1.0] * 4])
    _, routing_weights, expert_index = gate(scores)
    assert expert_index.tolist() == [[0, 2, 4], [1, 4, 4], [4, 4, 4]]
    first_weight = 1 / (1 + math.exp(-0.4))
    torch.testing.assert_close(routing_weights, torch.tensor([[first_weight, 1 - first_weight, 0], [1, 0, 0], [0] * 3]))
    routing_weights[:, 0].sum().backward()
    assert gate.weight.grad.isfinite().all()
    assert gate.weight.grad.any(dim=1).tolist() == [True, False, True, False]


def test_negative_margin_keeps_best_expert():
    _, _, expert_index = make_identity_gate(-1)(torch.tensor([[0.1, 0.2, 0.3, 0.4]]))
    assert expert_index.tolist() == [[3, 4, 4]]


def test_nan_score_propagates_to_routing_weights():
    _, routing_weights, _ = make_identity_gate(0.5)(torch.tensor([[math.nan, 0, 0, 0]]))
    assert routing_weights.isnan().all()


@pytest.mark.parametrize("target", [1.2, 2.5])
def test_optimizer_moves_margin_to_target(target):
    torch.manual_seed(0)
    gate = TernaryGate(16, 16, top_k=3, target_active_experts=target)
    optimizer = torch.optim.Adam(gate.selector.parameters(), lr=0.01)
    for _ in range(150):
        optimizer.zero_grad()
        gate(torch.randn(256, 16))[1].sum().backward()
        optimizer.step()
    _, _, expert_index = gate(torch.randn(4096, 16))
    assert (expert_index < 16).sum().item() / 4096 == pytest.approx(target, abs=0.05)


def test_margin_gradient_follows_loss_scale_and_excludes_tokens_without_gradient():
    def compute_margin_gradient(scores, loss_scale):
        gate = make_identity_gate(0.5)
        (loss_scale * gate(scores)[1][0, 0]).backward()
        return gate.selector.margin.grad.item()

    scores = torch.tensor([[1.0, 0, 0, 0], [1.0, 1, 1, 1]])
    assert compute_margin_gradient(scores, 1) == 1 - 1.5
    assert compute_margin_gradient(scores, 1024) == 1024 * (1 - 1.5)


def test_gradient_checkpointing_preserves_margin_gradients():
    gradients = []
    for uses_checkpointing in (False, True):
        model = make_butterfly_model(**SPARSE_GATE).train()
        if uses_checkpointing:
            model.activation_checkpointing_enable()
        model(make_token_ids(), labels=make_token_ids()).loss.backward()
        gradients.append(torch.cat([margin.grad for margin in get_margins(model)]))
    assert gradients[0].any()
    assert torch.equal(*gradients)


def test_margin_survives_adding_experts_casting_and_saving(tmp_path):
    model = make_butterfly_model(**SPARSE_GATE)
    for margin in get_margins(model):
        torch.nn.init.constant_(margin, 0.123)
    model.add_experts([3])
    model.to(torch.bfloat16).save_pretrained(tmp_path)
    restored = ButterflyMoeForCausalLM.from_pretrained(tmp_path)
    assert restored.config.target_active_experts == 1.5
    assert all(torch.equal(margin, torch.tensor([0.123])) for margin in get_margins(restored))


@pytest.mark.parametrize(
    "options",
    [{"router_type": "softmax"}, *({"target_active_experts": target} for target in (1, 2, math.nan, "1.5"))],
    ids=str,
)
def test_invalid_target_raises(options):
    with pytest.raises(ValueError, match="target_active_experts"):
        make_butterfly_model(**SPARSE_GATE | options)


def test_generate_reuses_replay_trace():
    model = make_butterfly_model(packed=True, **SPARSE_GATE)
    traces = []
    for _ in range(2):
        model.generate(make_token_ids(), max_new_tokens=2, pad_token_id=0)
        traces.append(model.model.layers[0]._trace_cache.entry.trace)
    assert traces[0] is not None
    assert traces[0] is traces[1]
