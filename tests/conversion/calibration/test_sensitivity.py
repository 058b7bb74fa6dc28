import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import tiny
from bmoe_conversion.allocation.layer_plan import EXPERT_RATES
from bmoe_conversion.allocation.neurons import NeuronAllocator
from bmoe_conversion.calibration.activations import LayerActivations
from bmoe_conversion.calibration.sensitivity import (
    EXPERT_GPTQ_ERROR_RATIO,
    _sample_logit_gradient,
    measure_first_token_sensitivities,
    measure_sensitivities,
    save_layer_inputs,
    smooth_sensitivities,
)
from bmoe_conversion.checkpoint.resume_store import ResumeStore
from bmoe_conversion.checkpoint.source import Source
from bmoe_conversion.quantization.dense import DenseExperts
from bmoe_conversion.quantization.rtn import load_int8_embedding_and_head, use_int8_layer
from bmoe_conversion.utils.progress import Progress
from operands import compute_relative_error

EXPERTS_NAME = "model.layers.0.mlp.experts"


def compute_sensitivities(source_directory, windows):
    source = Source(source_directory).open()
    model = load_int8_embedding_and_head(source)
    activations = LayerActivations(model, windows)
    with tempfile.TemporaryDirectory() as store_directory:
        store = ResumeStore(Path(store_directory))
        for layer_index in range(source.num_layers):
            save_layer_inputs(store, layer_index, activations, len(windows))
            with use_int8_layer(source, model, layer_index):
                activations.advance_layer(model, layer_index)
        save_layer_inputs(store, source.num_layers, activations, len(windows))
        return measure_sensitivities(source, model, windows, 0, store, Progress(enabled=False))


@pytest.mark.parametrize("weight_name", ["gate", "up", "down", "embedding"])
@torch.no_grad()
def test_sensitivity_predicts_the_divergence_from_weight_noise(weight_name, tmp_path):
    # The prediction is exact if routing cannot change and no token attends to another.
    model = tiny.save_source(tmp_path, num_experts_per_tok=4)
    input_ids = tiny.make_token_ids(512, 1)
    sensitivities = compute_sensitivities(tmp_path, input_ids)
    if weight_name == "embedding":
        weight = model.model.embed_tokens.weight
        sensitivity = sensitivities["model.embed_tokens"]
    else:
        weight = DenseExperts.from_module(model.get_submodule(EXPERTS_NAME)).weights[weight_name][1]
        sensitivity = sensitivities[f"{EXPERTS_NAME}.w_{weight_name}"][1] / EXPERT_GPTQ_ERROR_RATIO

    def compute_log_probabilities():
        return model(input_ids).logits.double().log_softmax(dim=-1)

    noise_level = 0.02
    original_weight = weight.clone()
    row_rms = original_weight.square().mean(dim=1, keepdim=True).sqrt()
    reference = compute_log_probabilities()
    divergences = []
    for _ in range(8):
        weight.copy_(original_weight + noise_level * row_rms * torch.randn_like(original_weight))
        divergences.append(
            F.kl_div(compute_log_probabilities(), reference, reduction="batchmean", log_target=True).item()
        )
    assert sum(divergences) / 8 == pytest.approx(noise_level**2 * sensitivity.sum().item(), rel=0.25)


@torch.no_grad()
def test_first_token_sensitivity_predicts_the_relative_error_from_weight_noise(tmp_path, monkeypatch):
    monkeypatch.setattr("bmoe_conversion.calibration.sensitivity._FIRST_TOKEN_DIVERGENCE", 1)
    model = tiny.save_source(tmp_path)
    source = Source(tmp_path).open()
    first_tokens = tiny.make_token_ids(512, 1)
    sensitivities = measure_first_token_sensitivities(source, load_int8_embedding_and_head(source), first_tokens, 0)
    assert all(name.startswith("model.layers.0.") for name in sensitivities)

    def compute_layer_outputs():
        return model(first_tokens, output_hidden_states=True).hidden_states[1]

    noise_level = 0.02
    reference = compute_layer_outputs()
    weights = DenseExperts.from_module(model.get_submodule(EXPERTS_NAME)).weights["down"]
    weights += noise_level * weights.square().mean(dim=2, keepdim=True).sqrt() * torch.randn_like(weights)
    norms = reference.norm(dim=2)
    errors = (compute_layer_outputs() - reference).norm(dim=2) / norms.maximum(norms.median())
    predicted = noise_level**2 * sensitivities[f"{EXPERTS_NAME}.w_down"].sum().item() / EXPERT_GPTQ_ERROR_RATIO
    assert errors.square().mean().item() == pytest.approx(predicted, rel=0.25)


def test_logit_gradient_has_the_fisher_information_as_its_covariance():
    probabilities = torch.tensor([0.9, 0.07, 0.03])
    gradients = _sample_logit_gradient(probabilities.log().expand(20000, -1), torch.Generator().manual_seed(0))
    expected = probabilities.diag() - probabilities.outer(probabilities)
    assert compute_relative_error(gradients.T @ gradients / len(gradients), expected) < 0.03


def test_smoothing_gives_unused_experts_and_tokens_positive_sensitivity(source_directory):
    measured = {
        f"{EXPERTS_NAME}.w_up": torch.tensor([[1.0, 1], [0, 0]]),
        f"{EXPERTS_NAME}.w_down": torch.tensor([[1.0, 1], [0, 0]]),
        "model.embed_tokens": torch.tensor([[1.0, 0]]),
    }
    experts, _, tokens = smooth_sensitivities(Source(source_directory).open(), measured).values()
    assert 0.1 < experts[1, 0] / experts[0, 0] < 0.5
    assert 0.1 < tokens[0, 1] / tokens[0, 0] < 0.5


def test_backbone_matrix_without_gradients_gets_highest_sensitivity(source_directory):
    values = {"q_proj": 1.0, "v_proj": 3.0, "indexer.wk": 0.0}
    measured = {f"model.layers.0.self_attn.{name}": torch.full((1, 4), value) for name, value in values.items()}
    smoothed = smooth_sensitivities(Source(source_directory).open(), measured)
    assert [rows.mean().item() for rows in smoothed.values()] == pytest.approx([1, 3, 3])


@pytest.mark.parametrize("input_sensitivity", [0, 1e-6])
def test_expert_that_creates_attention_sink_is_not_pruned(source_directory, input_sensitivity):
    """Expert 0 has a sensitive down projection only. Expert 1 is insensitive, and the others are typical."""
    measured = {f"{EXPERTS_NAME}.w_{name}": torch.ones(5, 32) for name in ("gate", "up", "down")}
    for sensitivities in measured.values():
        sensitivities[:2] = input_sensitivity
    measured[f"{EXPERTS_NAME}.w_down"][0] = 1000
    smoothed = smooth_sensitivities(Source(source_directory).open(), measured)
    projections = {name: smoothed[f"{EXPERTS_NAME}.w_{name}"] for name in ("gate", "up", "down")}
    plan = NeuronAllocator(projections, 32, EXPERT_RATES).plan_experts(lagrange_multiplier=0.02)
    assert plan.params["down"].stored_column_counts[:2].tolist() == [32, 0]
    assert plan.params["up"].rates[0].min() >= 4


@torch.no_grad()
def test_reference_backend_measures_the_same_sensitivities(source_directory, monkeypatch):
    def compute_flat_sensitivities():
        sensitivities = compute_sensitivities(source_directory, tiny.make_token_ids(4, 32))
        return torch.cat([sensitivity.flatten() for sensitivity in sensitivities.values()])

    expected = compute_flat_sensitivities()
    monkeypatch.setenv("BMOE_BACKEND", "reference")
    assert compute_relative_error(compute_flat_sensitivities(), expected) < 0.05
