import copy

import pytest
import torch
from torch.func import functional_call

from operands import compute_relative_error
from tiny import make_butterfly_model, make_token_ids

LEARNING_RATE = 2e-4
LAYER = "model.layers.0"
SCALES = f"{LAYER}.mlp.experts.w_up.substrates.scales"
LATENT = f"{LAYER}.mlp.experts.w_up.substrates.latent"
ANGLES = f"{LAYER}.mlp.experts.theta_in.angle_bias"
NORM = f"{LAYER}.input_layernorm.weight"
ROUTER = f"{LAYER}.mlp.gate.weight"


def backpropagate_loss(model):
    model.zero_grad()
    loss = model(make_token_ids(), labels=make_token_ids()).loss
    loss.backward()
    return loss


def measure_first_step(model, name, optimizer_class=torch.optim.AdamW):
    """Return the parameter `name` before one optimizer step, and its change."""
    parameter = model.get_parameter(name)
    initial = parameter.detach().clone()
    backpropagate_loss(model)
    optimizer_class([parameter], LEARNING_RATE, weight_decay=0).step()
    return initial, parameter.detach() - initial


@pytest.mark.parametrize(
    ("state", "name", "factor", "is_relative"),
    [
        ("packed", SCALES, 8, True),
        ("packed", NORM, 8, True),
        ("packed", ROUTER, 0.1, False),
        ("packed", ANGLES, 1.5, False),
        ("shared", ANGLES, 1, False),
        ("unpacked", ROUTER, 0.1, False),
        ("copied", ROUTER, 0.1, False),
        ("new", SCALES, 4, True),
        ("new", ANGLES, 4, False),
        ("new", LATENT, 2, False),
        ("new", ROUTER, 1, False),
    ],
)
def test_adam_step_has_the_documented_size(state, name, factor, is_relative):
    model = make_butterfly_model(packed=state != "new", rotations="layer" if state == "shared" else "expert")
    if state == "unpacked":
        model.unpack()
    if state == "copied":
        model = copy.deepcopy(model)
    initial, change = measure_first_step(model, name)
    step = change / initial if is_relative else change
    assert step.abs().median().item() == pytest.approx(factor * LEARNING_RATE, rel=0.02)


def test_config_sets_angle_step_of_new_model():
    _, change = measure_first_step(make_butterfly_model(angle_lr_multiplier=2), ANGLES)
    assert change.abs().median().item() == pytest.approx(2 * LEARNING_RATE, rel=0.02)


@pytest.mark.parametrize("use_closure", [False, True])
def test_scales_follow_an_explicit_exponential_parametrization(use_closure):
    model = make_butterfly_model(packed=True, quantise_activations=False)
    reference = copy.deepcopy(model)
    initial = model.get_parameter(SCALES).detach().clone()
    offset = torch.zeros_like(initial, requires_grad=True)
    reference_optimizer = torch.optim.Adam([offset], 0.003)
    optimizer = torch.optim.AdamW([model.get_parameter(SCALES)], 0.003, weight_decay=0.5, fused=True)
    for _ in range(4):
        scales = {SCALES: initial * (8 * offset).exp()}
        functional_call(reference, scales, make_token_ids(), {"labels": make_token_ids()}).loss.backward()
        reference_optimizer.step()
        reference_optimizer.zero_grad()
        if use_closure:
            assert optimizer.step(lambda: backpropagate_loss(model)) > 0
        else:
            backpropagate_loss(model)
            optimizer.step()
    assert compute_relative_error((model.get_parameter(SCALES) / initial).log(), 8 * offset) < 1e-3
    assert list(map(id, optimizer.state)) == [id(model.get_parameter(SCALES))]


def test_optimizer_recovers_from_an_exception_in_a_step():
    model = make_butterfly_model(packed=True)
    scales = model.get_parameter(SCALES)
    initial = scales.detach().clone()
    optimizer = torch.optim.AdamW([scales], LEARNING_RATE)
    backpropagate_loss(model)
    with optimizer.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        optimizer.step()
    assert torch.equal(scales, initial)
    optimizer.step()
    assert optimizer.param_groups[0]["params"][0] is scales
    assert not torch.equal(scales, initial)


def test_other_optimizer_updates_parameters_directly_and_warns(caplog):
    model = make_butterfly_model(packed=True)
    _, change = measure_first_step(model, NORM, torch.optim.Adamax)
    assert change.abs().median().item() == pytest.approx(LEARNING_RATE, rel=0.02)
    assert "Adamax updates scales" in caplog.text


def test_parameters_outside_a_model_are_not_parametrized():
    model = make_butterfly_model(packed=True)
    standalone_scales = copy.deepcopy(model.model.layers[0].mlp.experts).w_up.substrates.scales
    initial = standalone_scales.detach().clone()
    standalone_scales.grad = torch.ones_like(initial)
    torch.optim.Adam([standalone_scales], LEARNING_RATE).step()
    torch.testing.assert_close(standalone_scales.detach(), initial - LEARNING_RATE)
