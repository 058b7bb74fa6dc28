"""`bmoe serve`: Transformers' server on the loopback interface, with continuous batching and a bounded KV cache."""

import shlex
import socket
import sys
from argparse import Namespace
from dataclasses import dataclass
from itertools import pairwise

import torch
import transformers
from transformers import PreTrainedConfig
from transformers.utils import import_utils

from bmoe_conversion.allocation.runtime_memory import (
    RUNTIME_BYTES,
    estimate_activation_count,
    estimate_kv_cache_bytes,
    has_only_attention_layers,
)
from bmoe_conversion.allocation.targets import DEFAULT_CONTEXT
from bmoe_conversion.checkpoint.adapters import locate_model
from bmoe_conversion.checkpoint.loading import load_converted_config
from bmoe_conversion.checkpoint.resolve import find_weight_files, resolve_model_directory, sum_file_sizes
from bmoe_conversion.utils.validation import parse_bytes
from bmoe_hf import ButterflyMoeConfig
from bmoe_hf.memory import get_free_bytes

from .startup import compile_kernels

_HOST = "127.0.0.1"
_DEFAULT_CACHE_TOKENS = 16384
#: The tokens in a page of the cache. A prefix is reused in whole pages, and a system prompt can be short.
_PAGE_TOKENS = 16
#: The tokens in a forward pass. Other requests wait for it while a long prompt is read.
_BATCH_TOKENS = 512
_BATCH_REQUESTS = 64
#: The server's HTTP process and the model's process each import the libraries.
_PROCESS_COUNT = 2
#: The loaded adapter, and the scaled and the transposed factors of replay.
_ADAPTER_COPY_COUNT = 3
_MIN_TRANSFORMERS_VERSION = (5, 27)


@dataclass(frozen=True, kw_only=True)
class MemoryEstimate:
    fixed_bytes: int
    token_bytes: int  # for each token of the cache

    def count_fitting_tokens(self, byte_limit: int) -> int:
        return (byte_limit - self.fixed_bytes) // self.token_bytes // _PAGE_TOKENS * _PAGE_TOKENS

    def format_total(self, token_count: int) -> str:
        return f"{(self.fixed_bytes + token_count * self.token_bytes) / 1e9:.2f} GB"


def estimate_server_memory(config: PreTrainedConfig, weight_bytes: int) -> MemoryEstimate:
    # The server allocates a float32 attention mask between a whole batch and the whole cache.
    token_bytes = estimate_kv_cache_bytes(config, element_bytes=2) + 4 * _BATCH_TOKENS
    batch_bytes = 4 * (_BATCH_TOKENS * estimate_activation_count(config) + _BATCH_REQUESTS * config.vocab_size)
    return MemoryEstimate(
        fixed_bytes=_PROCESS_COUNT * RUNTIME_BYTES + weight_bytes + batch_bytes, token_bytes=token_bytes
    )


def _find_converted_context(config: ButterflyMoeConfig) -> int | None:
    """Return the context length for which `convert --ram` has left memory, or None if it was not given."""
    arguments = dict(pairwise(shlex.split(config.origin.get("command", ""))))
    return int(arguments.get("--context", DEFAULT_CONTEXT)) if "--ram" in arguments else None


def choose_cache_tokens(options: Namespace, config: ButterflyMoeConfig, memory: MemoryEstimate, free_bytes: int) -> int:
    """Return the capacity of the KV cache.

    Raises:
        ValueError: If `options.ram` is malformed, or too low for one page.
        MemoryError: If the server would need more than `free_bytes`.
    """
    free_tokens = memory.count_fitting_tokens(free_bytes)
    if options.ram is not None:
        token_count = memory.count_fitting_tokens(parse_bytes("ram", options.ram))
        if token_count < _PAGE_TOKENS:
            minimum = memory.format_total(_PAGE_TOKENS)
            raise ValueError(f"--ram {options.ram} is too low: serving {options.model} needs about {minimum}")
    else:
        default_count = min(_find_converted_context(config) or _DEFAULT_CACHE_TOKENS, max(free_tokens, _PAGE_TOKENS))
        token_count = options.context or default_count
    if token_count > free_tokens:
        raise MemoryError(
            f"serving {options.model} with a KV cache of {token_count:,} tokens needs about "
            f"{memory.format_total(token_count)}, but {free_bytes / 1e9:.2f} GB is free"
        )
    return token_count


def _check_dependencies() -> None:
    version = tuple(map(int, transformers.__version__.split(".")[:2]))
    if version < _MIN_TRANSFORMERS_VERSION or not import_utils.is_serve_available():
        raise RuntimeError("bmoe serve requires: pip install 'bmoe-hf[serve]'")


def _check_port(port: int) -> None:
    """The server would find that the port is in use only after it has loaded the model."""
    try:
        socket.create_server((_HOST, port)).close()
    except OSError as error:
        raise OSError(f"cannot listen on {_HOST} with --port {port}: {error.strerror}") from error


def run_serve(options: Namespace) -> None:
    _check_dependencies()
    from ._compat import PluginServer

    location = locate_model(options.model)
    config = load_converted_config(location.model)
    location.load_tokenizer(trust_remote_code=False)
    _check_port(options.port)
    weight_bytes = sum_file_sizes(find_weight_files(resolve_model_directory(location.model, with_weights=True)))
    if location.adapter_weights is not None:
        weight_bytes += _ADAPTER_COPY_COUNT * location.adapter_weights.stat().st_size
    memory = estimate_server_memory(config.text_config, weight_bytes)
    # This process's libraries are part of the estimate, and are no longer free.
    free_bytes = get_free_bytes(torch.device("cpu")) + RUNTIME_BYTES
    cache_tokens = choose_cache_tokens(options, config, memory, free_bytes)
    batching_config = None
    if has_only_attention_layers(config.text_config):
        batching_config = transformers.ContinuousBatchingConfig(
            page_size=_PAGE_TOKENS,
            num_blocks=-(-cache_tokens // _PAGE_TOKENS),
            max_batch_tokens=_BATCH_TOKENS,
            max_requests_per_batch=_BATCH_REQUESTS,
            auto_switch_to_flash=False,
        )
    else:
        print("bmoe: continuous batching does not support this architecture, so requests are queued", file=sys.stderr)
    compile_kernels()
    print(
        f"bmoe: starting http://{_HOST}:{options.port}/v1 for the model {options.model}, with a KV cache of "
        f"{cache_tokens:,} tokens and about {memory.format_total(cache_tokens)} of memory",
        file=sys.stderr,
    )
    max_length = min(cache_tokens, getattr(config, "max_position_embeddings", cache_tokens))
    PluginServer(options.model, batching_config, host=_HOST, port=options.port, max_model_len=max_length)
