from threading import Thread

import pytest
import torch
from transformers import DynamicCache, TextIteratorStreamer, pipeline

from bmoe_hf.replay.kv_cache import CACHE_ARGUMENT
from tiny import FAMILIES, make_butterfly_model, make_token_ids, make_tokenizer

#: Tokens are compared exactly with those of other caches, which are float32.
GREEDY = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None, "cache_config": {"dtype": "float32"}}


@pytest.mark.parametrize("family", FAMILIES)
def test_generate_uses_cache_and_matches_uncached_tokens(family, make_converted_model):
    model = make_converted_model(family)
    prompt = make_token_ids()
    expected = model.generate(prompt, use_cache=False, **GREEDY)
    input_lengths = []
    model.get_input_embeddings().register_forward_pre_hook(lambda module, args: input_lengths.append(args[0].shape[1]))
    assert torch.equal(model.generate(prompt, **GREEDY), expected)
    assert input_lengths == [12, 1, 1, 1, 1, 1]


def test_generate_fills_and_continues_given_cache(make_converted_model):
    model = make_converted_model()
    prompt = make_token_ids()
    cache = DynamicCache(config=model.config)
    first_output = model.generate(prompt, **{CACHE_ARGUMENT: cache}, **GREEDY)
    assert cache.get_seq_length() == 17
    expected = model.generate(prompt, **GREEDY | {"max_new_tokens": 12})
    assert torch.equal(model.generate(first_output, **{CACHE_ARGUMENT: cache}, **GREEDY), expected)


def test_static_cache_matches_dynamic_cache(make_converted_model):
    model = make_converted_model()
    actual = model.generate(make_token_ids(), cache_implementation="static", **GREEDY)
    assert torch.equal(actual, model.generate(make_token_ids(), **GREEDY))


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "gpt_oss", "deepseek_v3"])
def test_padded_batch_matches_individual_prompts(family, make_converted_model):
    model = make_converted_model(family)
    tokenizer = make_tokenizer()
    texts = ["Hi", "A longer prompt"]
    outputs = model.generate(**tokenizer(texts, padding=True, padding_side="left", return_tensors="pt"), **GREEDY)
    for text, output in zip(texts, outputs, strict=True):
        expected = model.generate(**tokenizer(text, return_tensors="pt"), **GREEDY)[0]
        assert torch.equal(output[-6:], expected[-6:])


def test_sampling_is_determined_by_seed(make_converted_model):
    model = make_converted_model()
    samples = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        samples.append(model.generate(make_token_ids(), **GREEDY | {"do_sample": True, "top_p": 0.9}))
    assert torch.equal(samples[0], samples[1])
    assert not torch.equal(samples[0], samples[2])


def test_beam_search_reorders_cache(make_converted_model):
    model = make_converted_model()
    options = GREEDY | {"num_beams": 3, "num_return_sequences": 3}
    beams = model.generate(make_token_ids(), **options)
    assert len(beams.unique(dim=0)) == 6
    assert torch.equal(beams, model.generate(make_token_ids(), use_cache=False, **options))


def test_generate_streams_from_another_thread(make_converted_model):
    model = make_converted_model()
    prompt = make_token_ids(batch_size=1)
    tokenizer = make_tokenizer()
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=120)
    Thread(target=model.generate, args=(prompt,), kwargs=GREEDY | {"streamer": streamer}).start()
    assert "".join(streamer) == tokenizer.decode(model.generate(prompt, **GREEDY)[0, 12:])


def test_generate_accepts_inputs_embeds(make_converted_model):
    model = make_converted_model()
    prompt = make_token_ids()
    actual = model.generate(inputs_embeds=model.get_input_embeddings()(prompt), **GREEDY)
    assert torch.equal(actual, model.generate(prompt, **GREEDY)[:, 12:])


def test_output_router_logits_in_config_does_not_change_generation():
    prompt = make_token_ids()
    options = GREEDY | {"attention_mask": torch.tensor([[0] * 3 + [1] * 9, [1] * 12])}
    expected = make_butterfly_model().generate(prompt, **options)
    assert torch.equal(make_butterfly_model(output_router_logits=True).generate(prompt, **options), expected)


def test_chat_pipeline_matches_generate(make_converted_model):
    model = make_converted_model()
    tokenizer = make_tokenizer()
    messages = [{"role": "user", "content": "Hi"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    expected = tokenizer.decode(model.generate(prompt, **GREEDY)[0, prompt.shape[1] :], skip_special_tokens=True)
    outputs = pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")(messages, **GREEDY)
    assert outputs[0]["generated_text"][-1]["content"] == expected
