"""Write a checkpoint with a large model's shapes and tensor names and random weights, to benchmark conversion.

python recipes/shaped.py OUT --shape Qwen3-30B-A3B --layers 2 --tokenizer NAME_OR_DIRECTORY
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from transformers import AutoConfig, MixtralConfig, PreTrainedConfig, Qwen3MoeConfig

from bmoe_conversion.checkpoint.loading import load_tokenizer
from bmoe_conversion.checkpoint.writer import get_shard_path, stage_output_directory, write_shard_index, write_tensors

#: The shape of each module's weight, by module name.
type _Shapes = dict[str, tuple[int, ...]]

#: Each takes further config fields. The fields that are not given have the published model's values by default.
CONFIG_FACTORIES: dict[str, Callable[..., PreTrainedConfig]] = {
    "Mixtral-8x7B": MixtralConfig,
    "Qwen3-30B-A3B": partial(AutoConfig.for_model, "qwen3_moe", head_dim=128, norm_topk_prob=True),
}


def _get_non_layer_shapes(config: PreTrainedConfig) -> _Shapes:
    return {
        "model.norm": (config.hidden_size,),
        "model.embed_tokens": (config.vocab_size, config.hidden_size),
        "lm_head": (config.vocab_size, config.hidden_size),
    }


def _get_layer_shapes(config: PreTrainedConfig, layer_index: int) -> _Shapes:
    hidden_size = config.hidden_size
    head_size = config.head_dim or hidden_size // config.num_attention_heads
    query_size = head_size * config.num_attention_heads
    key_value_size = head_size * config.num_key_value_heads
    shapes: _Shapes = {
        "input_layernorm": (hidden_size,),
        "post_attention_layernorm": (hidden_size,),
        "self_attn.q_proj": (query_size, hidden_size),
        "self_attn.k_proj": (key_value_size, hidden_size),
        "self_attn.v_proj": (key_value_size, hidden_size),
        "self_attn.o_proj": (hidden_size, query_size),
    }
    if isinstance(config, Qwen3MoeConfig):
        shapes |= {"self_attn.q_norm": (head_size,), "self_attn.k_norm": (head_size,)}
        block_name, gate_name, up_name, down_name = "mlp", "gate_proj", "up_proj", "down_proj"
        intermediate_size = config.moe_intermediate_size
    else:
        block_name, gate_name, up_name, down_name = "block_sparse_moe", "w1", "w3", "w2"
        intermediate_size = config.intermediate_size
    shapes[f"{block_name}.gate"] = (config.num_experts, hidden_size)
    for expert_index in range(config.num_experts):
        prefix = f"{block_name}.experts.{expert_index}"
        shapes[f"{prefix}.{gate_name}"] = (intermediate_size, hidden_size)
        shapes[f"{prefix}.{down_name}"] = (hidden_size, intermediate_size)
        shapes[f"{prefix}.{up_name}"] = (intermediate_size, hidden_size)
    return {f"model.layers.{layer_index}.{name}": shape for name, shape in shapes.items()}


def write_random_checkpoint(output_directory: Path, config: PreTrainedConfig, tokenizer_name: str | Path) -> None:
    """Write one bfloat16 shard for each layer, and one for the embedding, final norm and head."""
    # Sampling every weight would take longer than writing it, so the matrices are overlapping slices of one sample.
    generator = torch.Generator().manual_seed(0)
    max_element_count = config.hidden_size * max(config.vocab_size, config.intermediate_size, config.hidden_size)
    samples = (torch.randn(2 * max_element_count, generator=generator) * config.initializer_range).bfloat16()

    def make_weight(shape: torch.Size) -> torch.Tensor:
        start = int(torch.randint(max_element_count, (), generator=generator))
        if len(shape) == 1:
            return samples.new_ones(shape)
        return samples[start : start + shape.numel()].view(shape).clone()

    shards = [_get_non_layer_shapes(config)]
    shards += [_get_layer_shapes(config, layer_index) for layer_index in range(config.num_hidden_layers)]
    with stage_output_directory(output_directory) as staging_directory:
        load_tokenizer(tokenizer_name).save_pretrained(staging_directory)
        for shard_index, shapes in enumerate(shards):
            tensors = {f"{name}.weight": make_weight(torch.Size(shape)) for name, shape in shapes.items()}
            write_tensors(tensors, get_shard_path(staging_directory, shard_index, len(shards)))
        write_shard_index(staging_directory, len(shards))
        config.save_pretrained(staging_directory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the output directory")
    parser.add_argument("--shape", choices=CONFIG_FACTORIES, default="Mixtral-8x7B", help="(default: %(default)s)")
    parser.add_argument("--layers", type=int, default=2, help="the number of layers (default: 2)")
    parser.add_argument("--tokenizer", required=True, help="any tokenizer that fits the shape's vocabulary")
    options = parser.parse_args()
    model_config = CONFIG_FACTORIES[options.shape](num_hidden_layers=options.layers, dtype="bfloat16")
    write_random_checkpoint(options.out, model_config, options.tokenizer)
