"""The dtype of the cache that `generate` creates, long prompts, and the masks that the attention kernel handles."""

import pytest
import torch
from transformers import DynamicCache

from bmoe_hf.replay.kv_cache import CACHE_ARGUMENT
from operands import compute_relative_error
from tiny import make_butterfly_model, make_token_ids

GREEDY = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None}


def generate_output(model, input_ids, dtype=None, **options):
    cache_config = None if dtype is None else {"dtype": dtype}
    options = GREEDY | options | {"cache_config": cache_config}
    output = model.generate(input_ids, output_logits=True, return_dict_in_generate=True, **options)
    return torch.stack(output.logits, dim=1), output


def compute_median_error(actual, expected):
    """A near tie can change a token's experts, and so single tokens have larger errors."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median()


@pytest.mark.parametrize("is_replayed", [True, False])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize(
    ("dtype", "stored_dtype", "max_error"),
    [(None, torch.float16, 0.01), ("bfloat16", torch.bfloat16, 0.03), (torch.int8, torch.int8, 0.03)],
)
@torch.no_grad()
def test_narrow_cache_approximates_float32(
    dtype, stored_dtype, max_error, family, is_replayed, replay_calls, monkeypatch
):
    monkeypatch.setenv("BMOE_REPLAY", str(int(is_replayed)))
    model = make_butterfly_model(family, packed=True)
    logits, output = generate_output(model, make_token_ids(), dtype)
    assert replay_calls == (["prefill"] * 2 + ["decode"] * 6 if is_replayed else [])
    assert {layer.keys.dtype for layer in output[CACHE_ARGUMENT].layers} == {stored_dtype}
    assert compute_median_error(logits, model(output.sequences[:, :-1]).logits[:, -4:]) < max_error


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_narrow_cache_supports_beam_search_cropping_and_gradients(dtype):
    model = make_butterfly_model(packed=True)
    _, output = generate_output(model, make_token_ids(batch_size=1), dtype, num_beams=2)
    assert output[CACHE_ARGUMENT].layers[0].keys.dtype == getattr(torch, dtype)
    logits, output = generate_output(model, make_token_ids(), dtype)
    cache = output[CACHE_ARGUMENT]
    cache.crop(-2)
    with torch.no_grad():
        assert torch.equal(model(output.sequences[:, -3:-2], **{CACHE_ARGUMENT: cache}).logits[:, 0], logits[:, -2])
    actual = model(output.sequences[:, -2:-1], **{CACHE_ARGUMENT: cache}).logits[:, 0]
    assert cache.layers[0].keys.requires_grad
    assert compute_median_error(actual, logits[:, -1]) < 0.03


@pytest.mark.parametrize("is_replayed", [True, False])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("cached_length", [0, 12])
@torch.no_grad()
def test_layer_that_overflows_float16_is_widened(cached_length, family, is_replayed, monkeypatch):
    monkeypatch.setenv("BMOE_REPLAY", str(int(is_replayed)))
    model = make_butterfly_model(family, packed=True)
    input_ids = make_token_ids()
    options = {}
    if cached_length:
        _, output = generate_output(model, input_ids, max_new_tokens=1)
        input_ids = output.sequences
        options[CACHE_ARGUMENT] = output[CACHE_ARGUMENT]
    model.model.layers[0].self_attn.v_proj.weight.mul_(1e6)
    logits, output = generate_output(model, input_ids, attention_mask=torch.ones_like(input_ids), **options)
    cache = output[CACHE_ARGUMENT]
    assert [layer.values.dtype for layer in cache.layers] == [torch.float32, torch.float16]
    assert cache.layers[0].values.abs().max() > 1e5
    assert cache.get_seq_length() == input_ids.shape[1] + 3
    assert logits.isfinite().all()


def test_given_cache_and_latent_attention_keep_the_dtype_of_the_model():
    model = make_butterfly_model(packed=True)
    _, output = generate_output(model, make_token_ids(), **{CACHE_ARGUMENT: DynamicCache(config=model.config)})
    assert output[CACHE_ARGUMENT].layers[0].keys.dtype == torch.float32
    _, output = generate_output(make_butterfly_model("deepseek_v3", packed=True), make_token_ids())
    assert output[CACHE_ARGUMENT].layers[0].keys.dtype == torch.float32


@pytest.mark.parametrize(
    ("family", "dtype", "options", "message"),
    [
        ("mixtral", "int4", {}, "'int4' must be one of float32, float16, bfloat16, int8"),
        ("mixtral", "int8", {"cache_implementation": "static"}, "requires the default cache_implementation"),
        ("deepseek_v3", "int8", {}, "without latent attention"),
    ],
)
def test_unsupported_cache_dtype_is_rejected(family, dtype, options, message):
    with pytest.raises(ValueError, match=message):
        generate_output(make_butterfly_model(family), make_token_ids(), dtype, **options)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "deepseek_v3"])
def test_chunks_within_layer_do_not_change_logits(family, monkeypatch):
    model = make_butterfly_model(family, packed=True)
    attention_mask = torch.tensor([[0] * 7 + [1] * 33, [1] * 40])
    expected, _ = generate_output(model, make_token_ids(length=40), attention_mask=attention_mask)
    monkeypatch.setattr("bmoe_kernels.cpu.replay.CHUNK_TOKENS", 17)
    assert torch.equal(generate_output(model, make_token_ids(length=40), attention_mask=attention_mask)[0], expected)


def test_long_prompt_is_read_in_chunks_into_one_buffer(monkeypatch):
    model = make_butterfly_model(packed=True)
    input_ids = make_token_ids(length=300)
    attention_mask = torch.tensor([[0] * 7 + [1] * 293, [1] * 300])
    expected, _ = generate_output(model, input_ids, attention_mask=attention_mask)
    monkeypatch.setattr("bmoe_hf.replay.generation.CHUNK_TOKENS", 128)
    lengths = []
    addresses = set()

    def record_call(module, args, kwargs, output):
        lengths.append(kwargs["input_ids"].shape[1])
        addresses.add(output[CACHE_ARGUMENT].layers[0].keys.data_ptr())

    model.register_forward_hook(record_call, with_kwargs=True)
    assert compute_median_error(generate_output(model, input_ids, attention_mask=attention_mask)[0], expected) < 1e-5
    assert lengths == [128, 128, 44, 1, 1, 1]
    assert len(addresses) == 1


def test_prompt_with_sliding_window_is_read_in_chunks_and_released(monkeypatch):
    model = make_butterfly_model("gpt_oss", packed=True)
    input_ids = make_token_ids(length=300)
    expected, output = generate_output(model, input_ids, "float32")
    assert output[CACHE_ARGUMENT].layers[0].kv_buffers.keys.shape[2] < 100
    monkeypatch.setattr("bmoe_hf.replay.generation.CHUNK_TOKENS", 128)
    lengths = []
    model.get_input_embeddings().register_forward_pre_hook(lambda module, args: lengths.append(args[0].shape[1]))
    assert compute_median_error(generate_output(model, input_ids, "float32")[0], expected) < 1e-5
    assert lengths == [128, 128, 44, 1, 1, 1]
    _, output = generate_output(model, input_ids, output_hidden_states=True)
    assert output.hidden_states[0][0].shape[1] == 300


@pytest.mark.parametrize(
    ("modify_mask", "expected_call"),
    [
        (lambda mask: mask, "prefill"),
        (lambda mask: mask.float().log(), "prefill"),
        (lambda mask: mask & (torch.arange(12) != 3), "fallback"),
        (lambda mask: mask.float().log() - torch.arange(12), "fallback"),
        (lambda mask: ~mask.triu(-1).tril(-1) * torch.finfo(torch.float32).min, "fallback"),
    ],
    ids=["boolean", "additive", "gap", "biases", "finite_empty_row"],
)
@torch.no_grad()
def test_custom_mask_matches_forward(modify_mask, expected_call, replay_calls, monkeypatch):
    model = make_butterfly_model(packed=True)
    mask = modify_mask(torch.ones(1, 1, 12, 12, dtype=torch.bool).tril())
    actual = model(make_token_ids(), attention_mask=mask).logits
    assert replay_calls == [expected_call] * 2
    monkeypatch.setenv("BMOE_REPLAY", "0")
    assert compute_relative_error(actual, model(make_token_ids(), attention_mask=mask).logits) < 1e-5
