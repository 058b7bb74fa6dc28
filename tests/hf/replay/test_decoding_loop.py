"""The loop for one sequence must return what Transformers' general loop does."""

import pytest
import torch
from transformers import DynamicCache, GenerationMixin, TextStreamer

from bmoe_hf.replay.kv_cache import CACHE_ARGUMENT
from tiny import FAMILIES, make_butterfly_model, make_token_ids, make_tokenizer


@pytest.fixture
def general_loop_calls(monkeypatch):
    calls = []
    sample = GenerationMixin._sample

    def record_call(*args, **kwargs):
        calls.append(None)
        return sample(*args, **kwargs)

    monkeypatch.setattr(GenerationMixin, "_sample", record_call)
    return calls


def generate_tokens(model, **options):
    torch.manual_seed(0)
    defaults = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None}
    return model.generate(make_token_ids(batch_size=1, length=5), **defaults | options)


def generate_with_general_loop(model, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(model), "can_skip_input_preparation", lambda model: False)
        return generate_tokens(model, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_match_general_loop(family):
    model = make_butterfly_model(family, packed=True)
    assert torch.equal(generate_tokens(model), generate_with_general_loop(model))


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_p": 0.9, "temperature": 1.5},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"guidance_scale": 2.0},
        {"prefill_chunk_size": 2},
        {"position_ids": torch.tensor([[3, 5, 7, 9, 11]])},
        {"max_new_tokens": 1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_match_general_loop(options, general_loop_calls):
    model = make_butterfly_model(packed=True, sliding_window=6)
    actual = generate_tokens(model, **options)
    assert not general_loop_calls
    assert torch.equal(actual, generate_with_general_loop(model, **options))


def test_stop_token_streamer_and_cache_match_general_loop(general_loop_calls, capsys):
    model = make_butterfly_model(packed=True)
    stop_token = int(generate_tokens(model)[0, 8])
    results = []
    for generate in (generate_tokens, generate_with_general_loop):
        options = {"streamer": TextStreamer(make_tokenizer()), CACHE_ARGUMENT: DynamicCache(config=model.config)}
        output = generate(model, eos_token_id=stop_token, return_dict_in_generate=True, **options)
        keys = output[CACHE_ARGUMENT].layers[-1].keys
        results.append((list(output), output.sequences.tolist(), keys.tolist(), capsys.readouterr().out))
    assert len(general_loop_calls) == 1
    assert results[0] == results[1]
    assert results[0][1][0][-1] == stop_token


@pytest.mark.parametrize(
    "options",
    [
        {"attention_mask": torch.tensor([[0, 1, 1, 1, 1]])},
        {"output_scores": True, "return_dict_in_generate": True},
        {"use_cache": False},
        {"logits_processor": [lambda input_ids, scores: scores]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_calls_use_general_loop(options, general_loop_calls):
    generate_tokens(make_butterfly_model(packed=True), max_new_tokens=2, **options)
    assert general_loop_calls


def test_patched_input_preparation_uses_general_loop(general_loop_calls):
    model = make_butterfly_model(packed=True)
    model.prepare_inputs_for_generation = model.prepare_inputs_for_generation
    generate_tokens(model, max_new_tokens=2)
    assert general_loop_calls
