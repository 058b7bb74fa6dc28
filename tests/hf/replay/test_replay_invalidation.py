"""Replay and bound kernels run only for the arguments and state that they handle."""

import copy
import gc
import sys
import weakref
from contextlib import ExitStack

import pytest
import torch
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from bmoe_hf.modules.norm import FusedRMSNorm
from bmoe_hf.replay.scope import replay_scope
from bmoe_kernels.cpu.replay import Replay
from operands import compute_relative_error
from tiny import make_butterfly_model, make_token_ids

GREEDY = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None, "cache_config": {"dtype": "float32"}}


def compute_reference_logits(model, input_ids, **arguments):
    """With gradients enabled, neither replay nor a bound kernel runs."""
    with torch.enable_grad():
        return model(input_ids, **arguments).logits.detach()


def generate_with_mutation(model, mutate, callback_kind="logits_processor"):
    """Return the logits of each step. A callback of `callback_kind` calls `mutate()` after the second step."""
    call_count = 0

    def count_call(trigger_count):
        nonlocal call_count
        call_count += 1
        if call_count == trigger_count:
            mutate()

    def process_logits(input_ids, scores):
        count_call(2)
        return scores

    def should_stop(input_ids, scores, **kwargs):
        count_call(2)
        return torch.zeros(len(input_ids), dtype=torch.bool)

    class Streamer:
        def put(self, tokens):
            count_call(3)  # The first call passes the prompt.

        def end(self):
            pass

    callbacks = {"logits_processor": [process_logits], "stopping_criteria": [should_stop], "streamer": Streamer()}
    options = GREEDY | {callback_kind: callbacks[callback_kind], "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(make_token_ids(), **options).logits)


def assert_mutation_applies_at_next_step(build_model, mutate, monkeypatch, callback_kind="logits_processor"):
    def run_generation(mutation):
        model = build_model()
        with ExitStack() as cleanup:
            return generate_with_mutation(model, lambda: mutation(model, cleanup), callback_kind)

    unmodified = run_generation(lambda model, cleanup: None)
    actual = run_generation(mutate)
    monkeypatch.setenv("BMOE_REPLAY", "0")
    monkeypatch.setattr("bmoe_kernels.BoundKernelCache.get_kernel", lambda self, x: None)
    expected = run_generation(mutate)
    assert compute_relative_error(unmodified[2], expected[2]) > 1e-3
    assert compute_relative_error(actual, expected) < 1e-5


def block_experts(model, cleanup):
    model.block_experts([0, 1])


def add_module_hook(model, cleanup):
    model.model.layers[0].self_attn.v_proj.register_forward_hook(lambda module, args, output: -output)


def add_global_hook(model, cleanup):
    target = model.model.layers[0].self_attn.v_proj
    register_hook = nn.modules.module.register_module_forward_hook
    cleanup.enter_context(register_hook(lambda module, args, output: -output if module is target else None))


def set_epsilon(model, cleanup):
    model.model.layers[0].input_layernorm.variance_epsilon = 1.0


def set_top_k(model, cleanup):
    model.model.layers[0].block_sparse_moe.router.top_k = 1


def replace_weight_data(model, cleanup):
    model.model.layers[0].input_layernorm.weight.data = torch.linspace(-1, 1, 32)


def narrow_router_weight(model, cleanup):
    weight = model.model.layers[0].block_sparse_moe.router.weight
    weight.data = weight.data[:2]


def patch_class_forward(model, cleanup):
    block_class = type(model.model.layers[0].block_sparse_moe)
    cleanup.enter_context(pytest.MonkeyPatch.context()).setattr(block_class, "forward", lambda self, x: x)


def patch_modeling_function(model, cleanup):
    modeling_module = sys.modules[type(model.model.layers[0].self_attn).__module__]
    cleanup.enter_context(pytest.MonkeyPatch.context()).setattr(modeling_module, "rotate_half", lambda x: 50 * x)


@pytest.mark.parametrize(
    ("mutate", "callback_kind"),
    [
        (block_experts, "logits_processor"),
        (block_experts, "streamer"),
        (add_module_hook, "logits_processor"),
        (add_module_hook, "stopping_criteria"),
        (add_global_hook, "streamer"),
        (set_epsilon, "logits_processor"),
        (set_top_k, "stopping_criteria"),
        (replace_weight_data, "logits_processor"),
        (narrow_router_weight, "logits_processor"),
        (patch_class_forward, "logits_processor"),
        (patch_modeling_function, "logits_processor"),
    ],
)
def test_mutation_during_generate_applies_at_next_step(mutate, callback_kind, make_converted_model, monkeypatch):
    assert_mutation_applies_at_next_step(lambda: make_converted_model("granitemoe"), mutate, monkeypatch, callback_kind)


@pytest.mark.parametrize("bypasses_version_counter", [False, True])
def test_in_place_edit_of_latent_weight_during_generate_applies_at_next_step(bypasses_version_counter, monkeypatch):
    def negate_latent(model, cleanup):
        latent = model.model.layers[0].mlp.experts.w_up.substrates.latent
        (latent.data if bypasses_version_counter else latent).neg_()

    assert_mutation_applies_at_next_step(make_butterfly_model, negate_latent, monkeypatch)


def test_replay_continues_with_callback_and_after_attribute_change(make_converted_model, monkeypatch):
    model = make_converted_model("granitemoe")
    replays = []
    run_with_cache = Replay.run_with_cache

    def record_replay(replay, *args):
        replays.append(replay)
        return run_with_cache(replay, *args)

    monkeypatch.setattr(Replay, "run_with_cache", record_replay)
    generate_with_mutation(model, lambda: set_epsilon(model, None))
    assert len(replays) == 8
    assert len(set(replays[0::2])) == 2
    assert len(set(replays[1::2])) == 1


@pytest.mark.parametrize("is_traced", [False, True])
@torch.no_grad()
def test_is_causal_false_matches_forward_with_gradients(is_traced, make_converted_model):
    model = make_converted_model("granitemoe")
    causal = compute_reference_logits(model, make_token_ids())
    expected = compute_reference_logits(model, make_token_ids(), is_causal=False)
    if is_traced:
        model(make_token_ids())
    assert compute_relative_error(causal, expected) > 1e-2
    assert compute_relative_error(model(make_token_ids(), is_causal=False).logits, expected) < 1e-5
    assert compute_relative_error(model(make_token_ids()).logits, causal) < 1e-5


def test_zero_attention_scaling_is_not_replaced_by_default(make_converted_model, monkeypatch):
    model = make_converted_model("granitemoe")
    model.model.layers[0].self_attn.scaling = 0.0
    prompt = make_token_ids(length=1)  # With more tokens, PyTorch's causal kernel returns NaN for scale=0.
    options = GREEDY | {"output_logits": True, "return_dict_in_generate": True}
    actual = torch.stack(model.generate(prompt, **options).logits)
    monkeypatch.setenv("BMOE_REPLAY", "0")
    assert compute_relative_error(actual, torch.stack(model.generate(prompt, **options).logits)) < 1e-5


def test_overridden_sdpa_runs_at_each_decoding_step(make_converted_model, monkeypatch):
    model = make_converted_model()
    model.generate(make_token_ids(), **GREEDY)
    query_lengths = []
    original_attention = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def record_query_length(module, query, *args, **kwargs):
        query_lengths.append(query.shape[2])
        return original_attention(module, query, *args, **kwargs)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", record_query_length)
    model.generate(make_token_ids(), **GREEDY)
    assert query_lengths == [12] * 2 + [1] * 6


@torch.no_grad()
def test_bound_norm_uses_new_epsilon():
    norm = FusedRMSNorm(nn.Parameter(torch.ones(8)), 1e-6)
    x = torch.randn(3, 8)
    norm(x)
    norm.variance_epsilon = 1.0
    torch.testing.assert_close(norm(x), nn.functional.rms_norm(x, (8,), eps=1.0))


@torch.no_grad()
def test_final_norm_uses_new_epsilon(make_converted_model):
    model = make_converted_model()
    before = model(make_token_ids()).logits
    model.model.norm.variance_epsilon = 1.0
    actual = model(make_token_ids()).logits
    expected = compute_reference_logits(model, make_token_ids())
    assert compute_relative_error(actual, expected) < 1e-5 < 1e-3 < compute_relative_error(before, expected)


@pytest.mark.parametrize("is_global", [False, True])
@torch.no_grad()
def test_bound_kernel_does_not_skip_submodule_hook(is_global, make_converted_model):
    head = make_converted_model().lm_head
    x = torch.randn(3, 32)
    before = head(x)

    def double_scales(module, args, output):
        return output._replace(scales=2 * output.scales) if module is head.substrates else None

    register_global_hook = nn.modules.module.register_module_forward_hook
    with (register_global_hook if is_global else head.substrates.register_forward_hook)(double_scales):
        torch.testing.assert_close(head(x), 2 * before)


@torch.no_grad()
def test_shallow_copy_of_layer_uses_its_own_attributes(make_converted_model):
    model = make_converted_model("granitemoe")
    model(make_token_ids())
    original = model.model.layers[0]
    model.model.layers[0] = copy.copy(original)
    model.model.layers[0].residual_multiplier = 0.25
    assert (
        compute_relative_error(model(make_token_ids()).logits, compute_reference_logits(model, make_token_ids())) < 1e-5
    )


def test_deleted_model_is_freed_without_garbage_collection(make_converted_model):
    model = make_converted_model("granitemoe")
    gc.disable()
    try:
        model.generate(make_token_ids(), **GREEDY)
        references = {name: weakref.ref(tensor) for name, tensor in model.named_parameters()}
        del model
        assert [name for name, reference in references.items() if reference() is not None] == []
    finally:
        gc.enable()


@torch.no_grad()
def test_attribute_change_applies_inside_scope_without_user_code(make_converted_model):
    """Another thread, such as the consumer of a built-in streamer, can still change the model."""
    model = make_converted_model("granitemoe")
    with replay_scope(model):
        model(make_token_ids())
        before = model(make_token_ids()).logits
        set_top_k(model, None)
        actual = model(make_token_ids()).logits
    expected = compute_reference_logits(model, make_token_ids())
    assert compute_relative_error(actual, expected) < 1e-5 < 1e-3 < compute_relative_error(before, expected)


@torch.no_grad()
def test_hook_outside_layers_can_replace_weight_data_inside_scope(make_converted_model):
    model = make_converted_model("granitemoe")
    should_replace = False

    def replace_when_enabled(module, args):
        if should_replace:
            replace_weight_data(model, None)

    model.model.embed_tokens.register_forward_pre_hook(replace_when_enabled)
    with replay_scope(model):
        model(make_token_ids())
        before = model(make_token_ids()).logits
        should_replace = True
        actual = model(make_token_ids()).logits
    expected = compute_reference_logits(model, make_token_ids())
    assert compute_relative_error(actual, expected) < 1e-5 < 1e-3 < compute_relative_error(before, expected)
