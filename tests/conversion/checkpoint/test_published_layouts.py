"""Tiny checkpoints with the tensor names, dtypes and extra files of published mixtures of experts."""

import io
import json
import re

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Gemma4Config

import families
import tiny
from bmoe_conversion import convert, export
from bmoe_conversion.analysis.evaluation import compute_source_logits
from bmoe_conversion.checkpoint.source import Source
from bmoe_conversion.utils.progress import Progress

FAST_OPTIONS = {"planes": 5, "effort": 0, "calibration_tokens": 128}


def write_sharded_checkpoint(directory, tensors, **config_changes):
    """Replace the weights in `directory` by one indexed shard of `tensors`, and update its config."""
    (directory / "model.safetensors").unlink()
    save_file(tensors, directory / "model-00001-of-00001.safetensors", {"format": "pt"})
    weight_map = dict.fromkeys(tensors, "model-00001-of-00001.safetensors")
    (directory / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    config_path = directory / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | config_changes))


def save_bfloat16_source(model, directory):
    """Save `model` with a tokenizer, and return a copy of its stored tensors."""
    model.bfloat16().save_pretrained(directory)
    tiny.make_tokenizer().save_pretrained(directory)
    return {key: tensor.clone() for key, tensor in load_file(directory / "model.safetensors").items()}


@torch.no_grad()
def assert_source_matches_transformers(directory):
    input_ids = tiny.make_token_ids()
    actual = torch.stack(list(compute_source_logits(Source(directory).open(), input_ids, Progress(enabled=False), "")))
    expected = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)(input_ids).logits
    torch.testing.assert_close(actual.cpu(), expected)


def add_mtp_layer(tensors, layer_index):
    """Add a multi-token prediction layer as DeepSeek-V3 and GLM-4.5 store it, after the last decoder layer."""
    prefix = f"model.layers.{layer_index}."
    for key in [key for key in tensors if key.startswith(f"model.layers.{layer_index - 1}.")]:
        tensors[prefix + key.split(".", 3)[3]] = tensors[key].clone()
    tensors[prefix + "eh_proj.weight"] = torch.ones(32, 64)
    tensors[prefix + "embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    for name in ("enorm", "hnorm", "shared_head.norm"):
        tensors[f"{prefix}{name}.weight"] = torch.ones(32)


@pytest.mark.parametrize("family", ["glm4_moe", pytest.param("deepseek_v3", marks=pytest.mark.rare_family)])
def test_mtp_layer_is_ignored_and_reported(family, text_path, tmp_path):
    tensors = save_bfloat16_source(families.make_source_model(family), tmp_path / "source")
    for key in [key for key in tensors if key.endswith("e_score_correction_bias")]:
        tensors[key] = 0.1 * torch.randn(4)  # published in float32
    add_mtp_layer(tensors, 3)
    write_sharded_checkpoint(tmp_path / "source", tensors, num_nextn_predict_layers=1)
    assert_source_matches_transformers(tmp_path / "source")
    result = convert(tmp_path / "source", tmp_path / "out", data=text_path, **FAST_OPTIONS)
    assert result.notes == ("Ignored the tensors that text generation does not use: model.layers.3.",)
    export(result.out, tmp_path / "exported")
    assert json.loads((tmp_path / "exported/config.json").read_text())["num_nextn_predict_layers"] == 0


@pytest.mark.parametrize("is_head_equal", [False, True])
def test_stored_head_is_tied_only_if_it_equals_the_embedding(is_head_equal, text_path, tmp_path):
    tensors = save_bfloat16_source(families.make_source_model("mixtral"), tmp_path / "source")
    if is_head_equal:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    write_sharded_checkpoint(tmp_path / "source", tensors, tie_word_embeddings=True)
    result = convert(tmp_path / "source", tmp_path / "out", data=text_path, **FAST_OPTIONS)
    model = AutoModelForCausalLM.from_pretrained(result.out)
    assert model.config.text_config.tie_word_embeddings == is_head_equal
    assert bool(result.notes) != is_head_equal
    expected = tensors["lm_head.weight"].float()
    assert (model.lm_head.dequantize(torch.float32) - expected).norm() < 0.1 * expected.norm()


def test_sentencepiece_model_alone_converts_and_is_exported(text_path, tmp_path):
    tiny.make_source_model(max_position_embeddings=64).save_pretrained(tmp_path / "source")
    model_file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        input=text_path, model_writer=model_file, model_type="bpe", vocab_size=100, num_threads=1, minloglevel=2
    )
    (tmp_path / "source/tokenizer.model").write_bytes(model_file.getvalue())
    convert(tmp_path / "source", tmp_path / "out", data=text_path, **FAST_OPTIONS)
    export(tmp_path / "out", tmp_path / "exported")
    assert (tmp_path / "exported/tokenizer.model").read_bytes() == model_file.getvalue()
    text = "Line 12: 144 is 12 squared"
    expected = sentencepiece.SentencePieceProcessor(model_proto=model_file.getvalue()).encode(text)
    assert AutoTokenizer.from_pretrained(tmp_path / "exported").encode(text, add_special_tokens=False) == expected


def test_gemma4_converts_without_its_vision_encoder(text_path, tmp_path):
    text_config = tiny.SIZES | {
        "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 48, "head_dim": 8,
        "global_head_dim": 16, "num_global_key_value_heads": 1, "attention_k_eq_v": True, "sliding_window": 8,
        "hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0, "use_bidirectional_attention": "vision",
        "max_position_embeddings": 64, "layer_types": ["sliding_attention", "full_attention"],
    }  # fmt: skip
    vision_config = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "position_embedding_size": 4}
    model = AutoModelForCausalLM.from_config(Gemma4Config(text_config=text_config, vision_config=vision_config))
    tensors = save_bfloat16_source(model, tmp_path / "source")
    assert "model.language_model.layers.0.experts.gate_up_proj" in tensors
    write_sharded_checkpoint(tmp_path / "source", tensors)
    assert_source_matches_transformers(tmp_path / "source")
    result = convert(tmp_path / "source", tmp_path / "out", data=text_path, **FAST_OPTIONS)
    assert result.notes[0].endswith("model.embed_vision, model.vision_tower.")
    assert AutoModelForCausalLM.from_pretrained(result.out).config.text_config.model_type == "gemma4_text"


def test_layers_with_an_unused_second_output_run_one_at_a_time(tmp_path):
    save_bfloat16_source(families.make_source_model("glm_moe_dsa"), tmp_path)
    assert_source_matches_transformers(tmp_path)


def make_shared_indexer_config(index_topk):
    config = families.make_source_model("glm_moe_dsa").config
    config.indexer_types = ["full", "shared"] * 2
    config.index_topk = index_topk
    return config


def test_shared_indexers_that_select_a_whole_window_convert(text_path, tmp_path):
    save_bfloat16_source(AutoModelForCausalLM.from_config(make_shared_indexer_config(64)), tmp_path / "source")
    assert_source_matches_transformers(tmp_path / "source")
    result = convert(tmp_path / "source", tmp_path / "out", data=text_path, **FAST_OPTIONS)
    assert AutoModelForCausalLM.from_pretrained(result.out)(tiny.make_token_ids()).logits.isfinite().all()


def test_shared_indexers_that_select_part_of_a_window_are_rejected(tmp_path):
    config = make_shared_indexer_config(8)
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="pass more than hidden states"):
        Source(tmp_path)


#: By model: its family, a key in its published index, and the prefix of the prediction layer that it ships, if any.
PUBLISHED_MODELS = {
    "Mixtral-8x7B": ("mixtral", "model.layers.1.block_sparse_moe.experts.3.w2.weight", None),
    "Qwen3-30B-A3B": ("qwen3_moe", "model.layers.1.mlp.experts.3.down_proj.weight", None),
    "Qwen3-Next-80B-A3B": ("qwen3_next", "model.layers.1.mlp.experts.3.down_proj.weight", "mtp."),
    "Qwen3.5-35B-A3B": ("qwen3_5_moe", "model.language_model.layers.1.mlp.experts.down_proj", "mtp."),
    "gpt-oss-20b": ("gpt_oss", "model.layers.1.mlp.experts.down_proj_blocks", None),
    "OLMoE-1B-7B": ("olmoe", "model.layers.1.mlp.experts.3.down_proj.weight", None),
    "DeepSeek-V2-Lite": ("deepseek_v2", "model.layers.1.self_attn.q_proj.weight", None),
    "granite-4.0-h-tiny": ("granitemoehybrid", "model.layers.1.block_sparse_moe.input_linear.weight", None),
}


def save_mxfp4_source(directory):
    model = tiny.make_source_model("gpt_oss", intermediate_size=64)
    tensors = save_bfloat16_source(model, directory)
    for key in [key for key in tensors if key.endswith("_proj")]:
        num_experts, column_count, row_count = tensors.pop(key).shape
        shape = (num_experts, row_count, column_count // 32)
        tensors[key + "_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[key + "_scales"] = torch.full(shape, 122, dtype=torch.uint8)
    write_sharded_checkpoint(directory, tensors, quantization_config={"quant_method": "mxfp4"})


def save_published_layout(family, mtp_prefix, directory):
    if family == "gpt_oss":
        save_mxfp4_source(directory)
        return
    if family == "deepseek_v2":
        model = tiny.make_source_model(family, q_lora_rank=None, n_shared_experts=2, max_position_embeddings=64)
    else:
        model = families.make_source_model(family)
    tensors = save_bfloat16_source(model, directory)
    config_changes = {}
    if family == "deepseek_v2":
        config_changes = {"auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV2ForCausalLM"}}
    if family == "qwen3_5_moe":  # multimodal, with fused experts
        state_dict = model.state_dict()
        tensors = {re.sub(r"^model\.", "model.language_model.", key): state_dict[key] for key in state_dict}
        tensors["model.visual.pos_embed.weight"] = torch.ones(4, 4)
        config_changes = {"model_type": family, "text_config": model.config.to_dict()}
    if mtp_prefix:
        tensors[f"{mtp_prefix}fc.weight"] = torch.ones(32, 64)
    write_sharded_checkpoint(directory, tensors, **config_changes)


@pytest.mark.rare_family
@pytest.mark.parametrize("name", PUBLISHED_MODELS)
def test_published_layout_converts(name, text_path, tmp_path):
    family, published_key, mtp_prefix = PUBLISHED_MODELS[name]
    save_published_layout(family, mtp_prefix, tmp_path / "source")
    assert published_key in load_file(tmp_path / "source/model-00001-of-00001.safetensors")
    if family != "gpt_oss":  # test_dequantize.py checks MXFP4 against its specification
        assert_source_matches_transformers(tmp_path / "source")
    result = convert(tmp_path / "source", tmp_path / "out", data=text_path, **FAST_OPTIONS)
    assert any("mtp.fc" in note for note in result.notes) == bool(mtp_prefix)
    model = AutoModelForCausalLM.from_pretrained(result.out)
    assert model.generate(tiny.make_token_ids(1, 4), max_new_tokens=2, eos_token_id=None).shape == (1, 6)
