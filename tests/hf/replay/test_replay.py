import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import CompileConfig, pipeline

from bmoe_hf.replay.expansion import Expansion
from bmoe_hf.replay.kv_cache import CACHE_ARGUMENT
from bmoe_kernels.cpu.replay import Program
from operands import compute_relative_error
from tiny import FAMILIES, make_butterfly_model, make_token_ids, make_tokenizer

#: Each has one layer with softmax attention, and one without.
HYBRID_FAMILIES = ("jamba", "qwen3_next")
DEFAULT_CACHE_GREEDY = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": None}
#: Rounding to a 16-bit cache would amplify differences in the last bits.
GREEDY = DEFAULT_CACHE_GREEDY | {"cache_config": {"dtype": "float32"}}
NO_CACHE = {CACHE_ARGUMENT: None}


def generate_logits(model, input_ids, **options):
    """Return the logits of each generation step, of shape (step_count, batch_size, vocab_size)."""
    output = model.generate(input_ids, output_logits=True, return_dict_in_generate=True, **GREEDY | options)
    return torch.stack(output.logits)


def generate_logits_without_replay(model, input_ids, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BMOE_REPLAY", "0")
        return generate_logits(model, input_ids, **options)


def assert_replay_matches_forward(model, input_ids, **options):
    actual = generate_logits(model, input_ids, **options)
    assert compute_relative_error(actual, generate_logits_without_replay(model, input_ids, **options)) < 1e-5


def randomize_norms_and_biases(model):
    """Initial values of 1 and 0 would hide a missing operation."""
    for name, parameter in model.named_parameters():
        if "norm" in name or name.endswith((".bias", ".sinks")):
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_replay_matches_forward_on_padded_batch(family, make_converted_model, replay_calls):
    model = randomize_norms_and_biases(make_converted_model(family))
    attention_mask = torch.tensor([[0] * 3 + [1] * 9, [1] * 12])
    actual = generate_logits(model, make_token_ids(), attention_mask=attention_mask)
    expected = generate_logits_without_replay(model, make_token_ids(), attention_mask=attention_mask)
    assert compute_relative_error(actual, expected) < 1e-5
    if family != "qwen3_next":  # Its norms are not the standard RMS norm.
        layer_count = 1 if family in HYBRID_FAMILIES else len(model.model.layers)
        assert replay_calls == ["prefill"] * layer_count + ["decode"] * 4 * layer_count


@pytest.mark.parametrize("family", HYBRID_FAMILIES)
def test_moe_block_of_layer_without_attention_is_replayed(family, make_converted_model, monkeypatch):
    model = make_converted_model(family)
    token_counts = []
    run = Program.run

    def record_token_count(program, token_count, addresses):
        token_counts.append(token_count)
        run(program, token_count, addresses)

    monkeypatch.setattr(Program, "run", record_token_count)
    generate_logits(model, make_token_ids())
    assert token_counts == [24, 2, 2, 2, 2]


@pytest.mark.parametrize(
    ("family", "model_options"),
    [
        ("deepseek_v2", {"topk_method": "group_limited_greedy", "n_group": 2, "q_lora_rank": None}),
        ("deepseek_v3", {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "rope_interleave": False}),
        ("mixtral", {"router_type": "ternary"}),
        ("mixtral", {"router_type": "ternary", "target_active_experts": 1.5}),
    ],
)
def test_router_variant_is_replayed(family, model_options, replay_calls):
    model = make_butterfly_model(family, packed=True, **model_options)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.2)
    assert_replay_matches_forward(model, make_token_ids(length=3))
    assert replay_calls.count("decode") == 4 * len(model.model.layers)


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
@pytest.mark.parametrize(
    "options",
    [{"num_beams": 2}, {"cache_implementation": "static"}, {"use_cache": False}, {"prompt_lookup_num_tokens": 2}],
)
def test_latent_and_sink_attention_are_replayed_with_any_cache(family, options, replay_calls):
    model = randomize_norms_and_biases(make_butterfly_model(family, packed=True))
    assert_replay_matches_forward(model, make_token_ids(batch_size=1, length=3).repeat(1, 2), **options)
    assert replay_calls


@pytest.mark.parametrize(("max_bytes", "expected_lengths"), [(2**20, [3] * 3), (0, sorted([4, 5, 6, 7] * 3))])
def test_latent_cache_is_expanded_once_within_size_limit(max_bytes, expected_lengths, monkeypatch):
    lengths = []
    expand_states = Expansion.expand_states

    def record_length(expansion, keys, values):
        lengths.append(keys.shape[2])
        return expand_states(expansion, keys, values)

    monkeypatch.setattr(Expansion, "expand_states", record_length)
    monkeypatch.setattr("bmoe_hf.replay.expansion.MAX_EXPANDED_BYTES", max_bytes)
    assert_replay_matches_forward(make_butterfly_model("deepseek_v2", packed=True), make_token_ids(length=3))
    assert lengths == expected_lengths


@pytest.mark.parametrize(
    "mutate",
    [
        lambda model, cache: cache.crop(-1),
        lambda model, cache: cache.layers[0].keys.neg_(),
        lambda model, cache: model(make_token_ids(length=2), **{CACHE_ARGUMENT: cache}),
        lambda model, cache: setattr(model.model.layers[0].self_attn, "kv_b_proj", nn.Linear(16, 64).eval()),
    ],
)
@torch.no_grad()
def test_expanded_states_follow_changes_to_cache_and_model(mutate, monkeypatch):
    model = make_butterfly_model("deepseek_v2", packed=True)
    cache = model.generate(make_token_ids(length=2), return_dict_in_generate=True, **GREEDY)[CACHE_ARGUMENT]
    mutate(model, cache)
    cache_copy = copy.deepcopy(cache)
    actual = model(make_token_ids(length=1), **{CACHE_ARGUMENT: cache}).logits
    monkeypatch.setenv("BMOE_REPLAY", "0")
    expected = model(make_token_ids(length=1), **{CACHE_ARGUMENT: cache_copy}).logits
    assert compute_relative_error(actual, expected) < 1e-5


@torch.no_grad()
def test_boolean_mask_has_its_eager_meaning_for_sink_attention(monkeypatch):
    model = make_butterfly_model("gpt_oss", packed=True)
    mask = torch.tensor([False, True, True]).expand(2, 1, 1, 3)

    def decode_token():
        cache = model(make_token_ids(length=2))[CACHE_ARGUMENT]
        return model(make_token_ids(length=1), attention_mask=mask, **{CACHE_ARGUMENT: cache}).logits

    actual = decode_token()
    monkeypatch.setenv("BMOE_REPLAY", "0")
    assert compute_relative_error(actual, decode_token()) < 1e-5


@pytest.mark.parametrize("patched_name", ["eager_attention_forward", "repeat_kv"])
def test_modified_sink_attention_is_not_replayed(patched_name, monkeypatch, replay_calls):
    model = make_butterfly_model("gpt_oss", packed=True)
    modeling_module = sys.modules[type(model.model.layers[0].self_attn).__module__]
    function = getattr(modeling_module, patched_name)
    replacements = {
        "eager_attention_forward": lambda *args, **kwargs: function(*args, **kwargs),
        "repeat_kv": lambda *args: 2 * function(*args),
    }
    monkeypatch.setattr(modeling_module, patched_name, replacements[patched_name])
    generate_logits(model, make_token_ids())
    assert replay_calls == []


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v2", "gpt_oss", "phimoe"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_16_bit_model_is_replayed_in_float32(family, dtype, make_converted_model, replay_calls):
    model = randomize_norms_and_biases(make_converted_model(family)).to(dtype)
    float32_model = copy.deepcopy(model).float()
    output = model.generate(make_token_ids(), output_logits=True, return_dict_in_generate=True, **DEFAULT_CACHE_GREEDY)
    assert replay_calls.count("decode") == 4 * len(model.model.layers)
    assert output[CACHE_ARGUMENT].layers[0].keys.dtype == dtype
    expected_logits = float32_model(output.sequences[:, :-1]).logits[:, -5:]
    errors = (torch.stack(output.logits, dim=1) - expected_logits).norm(dim=-1) / expected_logits.norm(dim=-1)
    assert errors.median() < 0.06  # as for the ordinary forward pass; a near tie can change a token's experts

    hidden_states = torch.randn(2, 1, 32).to(dtype)
    embeddings = model.model.rotary_emb(hidden_states, torch.tensor([[3]]))
    float32_embeddings = tuple(map(torch.Tensor.float, embeddings)) if type(embeddings) is tuple else embeddings
    actual = model.model.layers[1](hidden_states, position_embeddings=embeddings, attention_mask=None, **NO_CACHE)
    expected = float32_model.model.layers[1](
        hidden_states.float(), position_embeddings=float32_embeddings, attention_mask=None, **NO_CACHE
    )
    assert torch.equal(actual, expected.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pipeline_with_sampling_padding_and_lora_is_replayed(dtype, make_converted_model, replay_calls):
    model = make_converted_model().to(dtype)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    generator = pipeline("text-generation", model, tokenizer=make_tokenizer(), device="cpu")
    generator(["a", "a longer prompt"], batch_size=2, **DEFAULT_CACHE_GREEDY | {"do_sample": True, "top_p": 0.9})
    assert replay_calls == ["prefill"] * 2 + ["decode"] * 8
    if dtype == torch.float32:
        assert_replay_matches_forward(model, make_token_ids(length=3))


@pytest.mark.parametrize("max_threads", [3, 64])
def test_logits_are_independent_of_thread_count(max_threads, make_converted_model, monkeypatch):
    """The tasks run for each of `max_threads` thread indices, on however many threads the pool has."""
    model = make_converted_model(hidden_size=128, num_local_experts=40, num_attention_heads=8)
    input_ids = make_token_ids(length=43)
    expected = generate_logits(model, input_ids)
    monkeypatch.setattr("bmoe_kernels.cpu.replay.launch_kernel", lambda kernel, *args: kernel(max_threads, *args))
    assert torch.equal(generate_logits(model, input_ids), expected)


@pytest.mark.parametrize(
    "model_options",
    [
        {"head_dim": 48, "num_key_value_heads": 1},
        {"hidden_size": 40, "num_experts_per_tok": 1, "num_local_experts": 7},
        {"sliding_window": 4},
        {"gains": True, "rotations": "layer"},
        {"expert_form": "linear"},
    ],
)
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}, {"use_cache": False}])
def test_float_backbone_is_replayed_with_any_cache(model_options, options, replay_calls):
    model = randomize_norms_and_biases(make_butterfly_model(packed=True, **model_options))
    assert_replay_matches_forward(model, make_token_ids(), **options)
    assert len(replay_calls) == 10


@pytest.mark.parametrize(
    "mutate",
    [
        lambda layer: setattr(layer, "residual_multiplier", 0.5),
        lambda layer: setattr(layer.block_sparse_moe.router, "top_k", 1),
        lambda layer: layer.input_layernorm.weight.data.mul_(2),
        lambda layer: setattr(layer.input_layernorm.weight, "data", torch.rand(32)),
        lambda layer: setattr(layer.self_attn, "o_proj", nn.Linear(32, 32).eval()),
        lambda layer: layer.self_attn.v_proj.register_forward_hook(lambda module, args, output: -output),
        lambda layer: layer.register_forward_pre_hook(lambda module, args: 2 * args[0]),
        lambda layer: setattr(layer.block_sparse_moe, "forward", torch.zeros_like),
        lambda layer: layer.block_sparse_moe.experts.w_up.substrates.scales.data.neg_(),
    ],
)
def test_mutation_after_tracing_takes_effect(mutate, make_converted_model):
    model = make_converted_model("granitemoe")
    unmodified = generate_logits(model, make_token_ids())
    mutate(model.model.layers[0])
    actual = generate_logits(model, make_token_ids())
    expected = generate_logits_without_replay(model, make_token_ids())
    assert compute_relative_error(actual, expected) < 1e-5
    assert compute_relative_error(unmodified, expected) > 1e-3


def test_latent_model_is_traced_again_for_each_generate(replay_calls):
    model = make_butterfly_model()
    unmodified = generate_logits(model, make_token_ids())
    model.model.layers[0].mlp.experts.w_up.substrates.latent.data.neg_()
    actual = generate_logits(model, make_token_ids())
    expected = generate_logits_without_replay(model, make_token_ids())
    assert compute_relative_error(actual, expected) < 1e-5
    assert compute_relative_error(unmodified, expected) > 1e-3
    assert replay_calls.count("decode") == 16


@pytest.mark.parametrize("flag", ["output_hidden_states", "output_router_logits"])
@torch.no_grad()
def test_replay_resumes_after_call_that_captures_outputs(flag, make_converted_model, replay_calls):
    model = make_converted_model()
    expected = model(make_token_ids()).logits
    setattr(model.config, flag, True)
    assert len(model(make_token_ids())[flag.removeprefix("output_")]) >= 2
    setattr(model.config, flag, False)
    assert torch.equal(model(make_token_ids()).logits, expected)
    assert len(replay_calls) == 4


def test_user_module_runs_at_every_step(make_converted_model):
    input_lengths = []

    class LengthRecorder(nn.Identity):
        def forward(self, x):
            input_lengths.append(x.shape[1])
            return x

    model = make_converted_model()
    model.model.layers[1].input_layernorm = LengthRecorder().eval()
    model.generate(make_token_ids(), **GREEDY)
    assert input_lengths == [12, 1, 1, 1, 1]


def test_logits_are_independent_of_other_sequences_in_batch(make_converted_model):
    model = make_converted_model("granitemoe")
    input_ids = make_token_ids(batch_size=11, length=1)
    assert torch.equal(generate_logits(model, input_ids)[:, 9], generate_logits(model, input_ids[9:10])[:, 0])


def test_nan_in_router_propagates_to_logits(make_converted_model, replay_calls):
    model = make_converted_model()
    model.model.layers[0].mlp.gate.weight.data[3, 0] = torch.nan
    assert generate_logits(model, make_token_ids()).isnan().all()
    assert replay_calls


@pytest.mark.parametrize("copy_model", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copied_model_replays_its_own_weights(copy_model, make_converted_model, replay_calls):
    model = make_converted_model()
    expected = generate_logits(model, make_token_ids())
    clone = copy_model(model)
    model.model.layers[0].input_layernorm.weight.data.zero_()
    assert torch.equal(generate_logits(clone, make_token_ids()), expected)
    assert len(replay_calls) == 20


def test_concurrent_threads_match_sequential_generation(make_converted_model):
    model = make_converted_model()
    prompts = [make_token_ids(batch_size=1 + seed % 2, seed=seed) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda prompt: generate_logits(model, prompt), prompts))
    for actual, prompt in zip(results, prompts, strict=True):
        assert torch.equal(actual, generate_logits(model, prompt))


def test_decoding_step_compiles_into_one_graph_with_static_cache(make_converted_model):
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    model = make_converted_model("granitemoe")
    config = CompileConfig(fullgraph=True, mode=None, backend=record_graph)
    config._compile_all_devices = True
    actual = generate_logits(model, make_token_ids(), cache_implementation="static", compile_config=config)
    assert len(graphs) == 1
    assert compute_relative_error(actual, generate_logits(model, make_token_ids())) < 1e-5


def test_forked_dataloader_workers_can_generate(make_converted_model):
    model = make_converted_model(hidden_size=128)
    prompts = [make_token_ids(length=40, seed=seed) for seed in range(2)]

    def generate_tokens(prompt):
        return model.generate(prompt, **GREEDY)

    expected_outputs = [generate_tokens(prompt) for prompt in prompts]
    loader = torch.utils.data.DataLoader(
        prompts, batch_size=None, collate_fn=generate_tokens, num_workers=2, multiprocessing_context="fork", timeout=120
    )
    for actual, expected in zip(loader, expected_outputs, strict=True):
        assert torch.equal(actual, expected)


def test_added_orbits_are_replayed(make_trellis_model, replay_calls, monkeypatch):
    model = make_trellis_model(rotations={"input": "layer", "hidden": "layer", "up": "none", "output": "none"})
    initial_logits = generate_logits(model, make_token_ids())
    model.add_orbits()
    for name, parameter in model.named_parameters():
        if name.endswith(".angle_bias"):
            parameter.data = 0.1 * torch.randn(parameter.shape)
    replay_calls.clear()
    actual = generate_logits(model, make_token_ids())
    assert replay_calls.count("decode") == 8
    assert compute_relative_error(actual, initial_logits) > 0.1
    monkeypatch.setenv("BMOE_REPLAY", "0")
    assert compute_relative_error(actual, generate_logits(model, make_token_ids())) < 1e-5
