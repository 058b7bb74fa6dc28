"""A decoding step that is replayed in one call must equal the same step with a call for each layer."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import TextStreamer

from bmoe_hf.modules.quantized_linear import quantize_module
from bmoe_hf.replay import step, step_tracing, tracing
from bmoe_hf.replay.kv_cache import CACHE_ARGUMENT
from operands import compute_relative_error
from tiny import make_butterfly_model, make_token_ids


@pytest.fixture
def replayed_steps(monkeypatch):
    """For each decoding step that was eligible, whether it ran in one call."""
    results = []
    try_step = step.StepReplay.try_step

    def record_result(*args):
        output = try_step(*args)
        results.append(output is not None)
        return output

    monkeypatch.setattr(step.StepReplay, "try_step", record_result)
    return results


def make_model(family="mixtral", **options):
    model = make_butterfly_model(family, packed=True, **options)
    model.lm_head = quantize_module(model.lm_head, bits=8).eval()
    return model


def generate_output(model, **options):
    defaults = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": None, "return_dict_in_generate": True}
    return model.generate(make_token_ids(length=3), output_logits=True, **defaults | options)


def generate_logits(model, **options):
    return torch.stack(generate_output(model, **options).logits)


def generate_logits_by_layer(model, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(step, "_is_decoding_step", lambda arguments: False)
        return generate_logits(model, **options)


class CallbackTokenizer:
    """Runs `callback` after the second new token, as another thread could. Replay does not detect it as user code."""

    def __init__(self, callback):
        self.callback = callback
        self.call_count = 0

    def decode(self, token_ids):
        self.call_count += 1
        if self.call_count == 3:
            self.callback()
        return ""


def generate_with_callback(model, callback):
    streamer = TextStreamer(CallbackTokenizer(callback))
    options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None, "return_dict_in_generate": True}
    output = model.generate(make_token_ids(batch_size=1, length=3), streamer=streamer, output_logits=True, **options)
    return torch.stack(output.logits)


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "qwen2_moe", "qwen3_moe", "glm4_moe"])
def test_step_matches_separate_layers(family, replayed_steps):
    model = make_model(family)
    assert torch.equal(generate_logits(model), generate_logits_by_layer(model))
    assert replayed_steps == [True] * 4


@pytest.mark.parametrize(
    "options", [{"max_new_tokens": 70}, {"num_beams": 2}, {"cache_config": {"dtype": "int8"}}], ids=str
)
def test_step_follows_reallocated_and_quantized_caches(options, replayed_steps):
    model = make_model()
    assert torch.equal(generate_logits(model, **options), generate_logits_by_layer(model, **options))
    assert replayed_steps == [True] * (options.get("max_new_tokens", 5) - 1)


def test_step_returns_logits_in_model_dtype(replayed_steps):
    model = make_model().to(torch.bfloat16)
    options = {"max_new_tokens": 2}
    assert compute_relative_error(generate_logits(model, **options), generate_logits_by_layer(model, **options)) < 2**-7
    assert replayed_steps == [True]


def test_step_includes_expert_lora_and_follows_its_weights(replayed_steps, monkeypatch):
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = LoraConfig(target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False)
    model = get_peft_model(make_model(), config).eval()
    initial_logits = generate_logits(model)
    assert replayed_steps == [True] * 4
    for name, parameter in model.named_parameters():
        if "experts" in name and "lora_B" in name:
            parameter.data.mul_(-4)
    with monkeypatch.context() as patch:
        patch.delattr(tracing, "trace_layer")
        updated_logits = generate_logits(model)
    assert not torch.allclose(updated_logits, initial_logits, atol=1e-2)
    monkeypatch.setenv("BMOE_REPLAY", "0")
    assert compute_relative_error(updated_logits, generate_logits(model)) < 2e-3


def test_step_includes_lora_adapter(replayed_steps):
    config = LoraConfig(target_modules=["embed_tokens", "q_proj"], init_lora_weights=False)
    model = get_peft_model(make_model(), config).eval()
    assert torch.equal(generate_logits(model), generate_logits_by_layer(model))
    assert replayed_steps == [True] * 4


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_sliding_window_and_latent_attention_use_separate_layers(family, replayed_steps):
    options = {"sliding_window": 4} if family == "mixtral" else {}
    generate_logits(make_model(family, **options))
    assert replayed_steps == [False] * 4


def test_padded_batch_uses_separate_layers(replayed_steps):
    generate_logits(make_model(), attention_mask=torch.tensor([[0, 1, 1], [1, 1, 1]]))
    assert not replayed_steps


def test_step_is_traced_again_only_after_change(monkeypatch):
    traces = []
    trace_step = step_tracing.trace_step
    monkeypatch.setattr(step_tracing, "trace_step", lambda *args: traces.append(None) or trace_step(*args))
    model = make_model()
    for _ in range(2):
        generate_logits(model)
    assert len(traces) == 1
    for norm in (model.model.norm, model.model.layers[1].input_layernorm):
        norm.weight.data = norm.weight.data * 2
        assert torch.equal(generate_logits(model), generate_logits_by_layer(model))
    assert len(traces) == 3


@pytest.mark.parametrize(
    "change_model",
    [
        lambda model: setattr(model.model.norm, "variance_epsilon", 1.0),
        lambda model: model.lm_head.register_forward_hook(lambda module, args, output: -output),
        lambda model: model.block_experts([0, 1]),
    ],
    ids=["attribute", "hook", "blocked_experts"],
)
def test_change_during_generate_applies_at_next_step(change_model, monkeypatch):
    model = make_model()
    unchanged = generate_with_callback(model, lambda: None)
    actual = generate_with_callback(model, lambda: change_model(model))
    monkeypatch.setattr(step, "_is_decoding_step", lambda arguments: False)
    model = make_model()
    expected = generate_with_callback(model, lambda: change_model(model))
    assert compute_relative_error(actual, expected) < 1e-5
    assert compute_relative_error(actual[2], unchanged[2]) > 1e-4


def test_float16_overflow_in_step_widens_cache(replayed_steps):
    model = make_model()
    value_weight = model.model.layers[1].self_attn.v_proj.weight

    def scale_values():
        value_weight.data.mul_(1e8)

    assert generate_with_callback(model, scale_values).isfinite().all()
    assert replayed_steps[:2] == [True, False]


def test_returned_cache_has_all_tokens():
    cache = generate_output(make_model())[CACHE_ARGUMENT]
    assert [layer.keys.shape[2] for layer in cache.layers] == [7] * len(cache.layers)
