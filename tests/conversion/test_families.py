"""Converts every mixture-of-experts family of the installed Transformers. docs/families.md lists the outcomes."""

import copy
import re
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import families
import tiny
from bmoe_conversion import convert
from bmoe_hf.modules.interface import find_source_experts, get_expert_biases, get_expert_weights

FAMILIES_PAGE = (Path(__file__).parents[2] / "docs/families.md").read_text("utf-8")
DOCUMENTED_OUTCOMES = {
    family: outcome
    for names, outcome in re.findall(r"^\| (`.*`) \| (.*) \|$", FAMILIES_PAGE, re.MULTILINE)
    for family in re.findall(r"`(\w+)`", names)
}


def copy_with_perturbed_experts(model, perturb_experts):
    model = copy.deepcopy(model)
    for _, experts in find_source_experts(model):
        perturb_experts(experts)
    return model


def swap_first_two_experts(experts):
    for weights in get_expert_weights(experts).values():
        weights.data[:2] = weights.data[[1, 0]]


def zero_bias(projection_name, experts):
    get_expert_biases(experts)[projection_name].data.zero_()


def add_quantization_noise(experts):
    """Add the error of 27-level quantization. Its effect on the logits differs greatly between families."""
    for weights in get_expert_weights(experts).values():
        weights.data += 0.067 * weights.std() * torch.randn_like(weights)


def assert_logits_match_source(family, source_model, model):
    error = families.compute_median_error(source_model, model)
    tolerance = 2 * families.compute_median_error(
        source_model, copy_with_perturbed_experts(source_model, add_quantization_noise)
    )
    if family in tiny.FAMILIES:
        tolerance = min(tolerance, families.THREE_PLANE_ERROR)
    assert error < tolerance

    # The comparison must be able to detect misplaced experts and lost biases.
    _, first_experts = next(find_source_experts(source_model))
    perturbations = [swap_first_two_experts, *(partial(zero_bias, name) for name in get_expert_biases(first_experts))]
    for perturbation in perturbations:
        assert families.compute_median_error(copy_with_perturbed_experts(source_model, perturbation), model) > 2 * error


def assert_cached_generation_matches(model):
    options = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None}
    input_ids = tiny.make_token_ids()
    actual = model.generate(input_ids, cache_config={"dtype": model.dtype}, **options)
    assert torch.equal(actual, model.generate(input_ids, use_cache=False, **options))


def assert_model_trains_and_saves(model, output_directory):
    input_ids = tiny.make_token_ids()
    optimizer = torch.optim.Adam(model.train().parameters(), lr=1e-3)
    model(input_ids, labels=input_ids).loss.backward()
    assert all(bank.scales.grad.any() for name, bank in model.named_modules() if name.endswith("w_up.substrates"))
    with torch.no_grad():
        initial_loss = model.eval()(input_ids, labels=input_ids).loss
        optimizer.step()
        output = model(input_ids, labels=input_ids)
        assert output.loss < initial_loss
        model.save_pretrained(output_directory)
        assert torch.equal(AutoModelForCausalLM.from_pretrained(output_directory)(input_ids).logits, output.logits)


def convert_and_check_family(family, directory):
    """Return the outcome in the wording of docs/families.md."""
    source_model = families.make_source_model(family)
    source_model.save_pretrained(directory / "source")
    tiny.make_tokenizer().save_pretrained(directory / "source")
    try:
        convert(directory / "source", directory / "out", dry_run=True)
    except ValueError as error:
        assert re.match(rf"the architecture {family}(_text)? is not supported", str(error))
        return "refused: " + str(error).rpartition("supported: ")[2]

    convert(directory / "source", directory / "out", planes=5, calibration_tokens=512, effort=1)
    model = AutoModelForCausalLM.from_pretrained(directory / "out")
    assert_logits_match_source(family, families.copy_with_converted_backbone(source_model, model), model)
    assert_cached_generation_matches(model)
    assert_model_trains_and_saves(model, directory / "trained")
    return "converts"


def mark_if_rare(family):
    if DOCUMENTED_OUTCOMES.get(family) == "converts" and family not in tiny.FAMILIES:
        return pytest.param(family, marks=pytest.mark.rare_family)
    return family


@pytest.mark.parametrize("family", [mark_if_rare(family) for family in families.MODEL_TYPES])
def test_family_converts_or_is_rejected_as_documented(family, tmp_path, monkeypatch):
    monkeypatch.setattr("bmoe_conversion.distillation.effort.ROUND_TOKENS", 128)
    outcome = convert_and_check_family(family, tmp_path)
    assert outcome == DOCUMENTED_OUTCOMES.get(family, outcome)
    assert outcome == "converts" or family not in tiny.FAMILIES


def test_documentation_lists_every_family():
    assert set(families.MODEL_TYPES) <= set(DOCUMENTED_OUTCOMES)
