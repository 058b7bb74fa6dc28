import pytest
import torch
from transformers import AutoModelForCausalLM

from bmoe_hf.attention import kernel_attention_forward
from bmoe_kernels import reference
from bmoe_kernels.cpu import standalone_attention
from operands import compute_relative_error
from tiny import make_butterfly_model, make_source_model, make_token_ids

GREEDY = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None, "cache_config": {"dtype": "float32"}}


@pytest.fixture
def kernel_calls(monkeypatch):
    calls = []
    compute_attention = standalone_attention.compute_attention
    monkeypatch.setattr(
        standalone_attention, "compute_attention", lambda *args: calls.append(None) or compute_attention(*args)
    )
    return calls


def generate_logits(model, **options):
    output = model.generate(make_token_ids(), output_logits=True, return_dict_in_generate=True, **GREEDY | options)
    return torch.stack(output.logits)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("padding_length", [0, 3])
def test_source_model_matches_its_default_attention(family, padding_length, kernel_calls):
    model = make_source_model(family)
    options = {"attention_mask": torch.tensor([[0] * padding_length + [1] * (12 - padding_length), [1] * 12])}
    expected = generate_logits(model, cache_config=None, **options)
    model.set_attn_implementation("bmoe")
    assert compute_relative_error(generate_logits(model, cache_config=None, **options), expected) < 1e-5
    assert len(kernel_calls) == 4 * len(model.model.layers)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_converted_model_loads_generates_and_trains_with_kernel_attention(family, tmp_path, kernel_calls):
    default_model = make_butterfly_model(family, packed=True)
    default_model.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="bmoe")
    assert compute_relative_error(generate_logits(model), generate_logits(default_model)) < 1e-5
    assert not kernel_calls  # Replay includes the kernel.
    assert compute_relative_error(generate_logits(model, output_hidden_states=True), generate_logits(model)) < 1e-5
    assert kernel_calls
    assert compute_relative_error(model(make_token_ids()).logits, default_model(make_token_ids()).logits) < 1e-5


@pytest.mark.parametrize("has_gap", [False, True])
@torch.no_grad()
def test_sinks_and_strided_states_match_reference_beyond_one_chunk(has_gap, kernel_calls):
    query = torch.randn(2, 4, 600, 8)
    key, value = torch.randn(2, 2, 2, 700, 8)[..., :650, :]
    sinks = torch.randn(4)
    mask = torch.ones(1, 1, 600, 650, dtype=torch.bool).tril(50)
    mask[..., 5] = not has_gap
    output, _ = kernel_attention_forward(torch.nn.Module(), query, key, value, mask, scaling=0.3, s_aux=sinks)
    assert compute_relative_error(output, reference.attention(query, key, value, mask, 0.3, sinks)) < 1e-5
    assert len(kernel_calls) == (not has_gap)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"dropout": 0.1, "s_aux": torch.zeros(2)}, "dropout=0.1"), ({"block_indices": torch.zeros(1)}, "block-sparse")],
)
def test_unsupported_attention_is_refused(options, message):
    states = torch.randn(1, 2, 3, 8)
    with pytest.raises(ValueError, match=message):
        kernel_attention_forward(torch.nn.Module(), states, states, states, None, **options)
