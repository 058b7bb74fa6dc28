"""`bmoe generate`: a response to one prompt, or a chat on stdin."""

import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from transformers import Cache, PreTrainedTokenizerBase, TextStreamer
from transformers.generation import GenerateDecoderOnlyOutput

from bmoe_conversion.checkpoint.adapters import ModelLocation, locate_model
from bmoe_conversion.checkpoint.loading import load_model
from bmoe_conversion.tools.generating import prepare_generation, select_static_cache
from bmoe_hf.replay.kv_cache import CACHE_ARGUMENT, PreallocatedCacheLayer

from .startup import report_compilation

type _Messages = list[dict[str, str]]

_CLEAR_COMMAND = "/clear"
_STDIN_PROMPT = "-"


@dataclass(frozen=True, kw_only=True)
class _CachedPrefix:
    """The KV cache of the previous response, and the tokens that it holds."""

    token_ids: Tensor  # (1, length)
    kv_cache: Cache | None

    def crop_to_prefix(self, input_ids: Tensor) -> Cache | None:
        """Return the cache with only the tokens that `input_ids` starts with, or None if it cannot be reused.

        A chat template may render an earlier response as other tokens than those that were generated.
        """
        cached_length = self.token_ids.shape[1]
        max_length = min(cached_length, input_ids.shape[1] - 1)
        is_equal = self.token_ids[0, :max_length] == input_ids[0, :max_length]
        common_length = int(is_equal.cumprod(dim=0).sum())
        if self.kv_cache is None or common_length == 0:
            return None
        if common_length < cached_length:
            # A sliding window or a recurrent state cannot be rolled back.
            if any(type(layer) is not PreallocatedCacheLayer for layer in self.kv_cache.layers):
                return None
            self.kv_cache.crop(common_length - cached_length)
        return self.kv_cache


class _TimedDecoder:
    """The tokenizer of a `TextStreamer`, which decodes as soon as a token is generated.

    A subclass of the streamer would count as user code, for which replay checks the weights at every token.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._start_time = time.perf_counter()
        self._first_token_time: float | None = None

    def decode(self, *args: Any, **kwargs: Any) -> str:
        if self._first_token_time is None:
            self._first_token_time = time.perf_counter()
        return str(self._tokenizer.decode(*args, **kwargs))

    def format_speed(self, prompt_length: int, new_token_count: int) -> str:
        end_time = time.perf_counter()
        first_token_time = self._first_token_time or end_time
        text = f"prompt: {prompt_length} tokens in {first_token_time - self._start_time:.1f} s"
        if new_token_count < 2 or end_time == first_token_time:
            return text
        rate = (new_token_count - 1) / (end_time - first_token_time)
        return f"{text}; response: {new_token_count} tokens at {rate:.1f} tokens/s"


def _build_sampling_kwargs(options: Namespace) -> dict[str, object]:
    """Return the arguments of `generate` that `options` override. Any option of sampling enables it."""
    sampling = {"temperature": options.temperature, "top_p": options.top_p, "top_k": options.top_k}
    kwargs: dict[str, object] = {name: value for name, value in sampling.items() if value is not None}
    if options.temperature == 0:
        kwargs = {"do_sample": False}
    elif kwargs:
        kwargs["do_sample"] = True
    if options.repetition_penalty is not None:
        kwargs["repetition_penalty"] = options.repetition_penalty
    return kwargs


class _ResponseGenerator:
    """Loads the model and streams its responses to stdout, reusing the KV cache between them."""

    def __init__(self, options: Namespace, location: ModelLocation, tokenizer: PreTrainedTokenizerBase) -> None:
        base_model = load_model(location.model)
        self.model = location.apply_adapter(base_model)  # PEFT inserts its layers into `base_model`
        can_use_graph = prepare_generation(base_model, options.device, cpu_experts=options.cpu_experts)
        self.uses_graph = can_use_graph and options.cache_dtype is None  # a static cache has the model's dtype
        self.tokenizer = tokenizer
        self.max_new_tokens: int = options.max_new_tokens
        self.fixed_kwargs = _build_sampling_kwargs(options)
        if options.cache_dtype is not None:
            self.fixed_kwargs["cache_config"] = {"dtype": options.cache_dtype}
        self.cached_prefix: _CachedPrefix | None = None
        if options.seed is not None:
            torch.manual_seed(options.seed)

    def _build_generation_kwargs(self, input_ids: Tensor) -> dict[str, object]:
        prompt_length = input_ids.shape[1]
        max_length = getattr(self.model.config, "max_position_embeddings", prompt_length + self.max_new_tokens)
        if prompt_length >= max_length:
            raise ValueError(
                f"the prompt has {prompt_length} tokens, but must have fewer than {max_length} "
                "(the model's max_position_embeddings)"
            )
        kwargs = self.fixed_kwargs | {"max_new_tokens": min(self.max_new_tokens, max_length - prompt_length)}
        if self.cached_prefix is not None:
            kwargs[CACHE_ARGUMENT] = self.cached_prefix.crop_to_prefix(input_ids)
            self.cached_prefix = None
        if self.uses_graph:
            token_count = min(prompt_length + self.max_new_tokens, max_length)
            kwargs[CACHE_ARGUMENT] = select_static_cache(self.model, kwargs.get(CACHE_ARGUMENT), token_count)
        return kwargs

    @torch.inference_mode()
    def stream_response(self, input_ids: Tensor) -> str:
        """Print the response while it is generated, then its speed to stderr, and return it.

        Args:
            input_ids: The prompt, of shape (1, length).

        Raises:
            ValueError: If the prompt fills the model's context.
        """
        input_ids = input_ids.to(self.model.device)
        generate = cast(Callable[..., GenerateDecoderOnlyOutput], self.model.generate)
        decoder = _TimedDecoder(self.tokenizer)
        output = generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            streamer=TextStreamer(cast(PreTrainedTokenizerBase, decoder), skip_prompt=True, skip_special_tokens=True),
            return_dict_in_generate=True,
            **self._build_generation_kwargs(input_ids),
        )
        # The last token has not been through the model, so the cache does not hold it.
        self.cached_prefix = _CachedPrefix(token_ids=output.sequences[:, :-1], kv_cache=output.get(CACHE_ARGUMENT))
        response_ids = output.sequences[0, input_ids.shape[1] :]
        print(decoder.format_speed(input_ids.shape[1], len(response_ids)), file=sys.stderr)
        return str(self.tokenizer.decode(response_ids, skip_special_tokens=True))


def _encode_messages(tokenizer: PreTrainedTokenizerBase, messages: _Messages, *, raw: bool) -> Tensor:
    """Return the prompt's token IDs (1, length). Without a chat template, the prompt is only the last message."""
    if raw or not tokenizer.chat_template:
        return torch.tensor([tokenizer.encode(messages[-1]["content"])])
    return torch.tensor([tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)])


def _read_user_inputs() -> Iterator[str]:
    """Yield the non-blank lines of stdin. On a terminal, print an input prompt before each."""
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        print(f"Type a message. {_CLEAR_COMMAND} clears the history, and Ctrl-D exits.", file=sys.stderr)
    while True:
        if is_interactive:
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _list_initial_messages(options: Namespace, tokenizer: PreTrainedTokenizerBase) -> _Messages:
    if options.system is None:
        return []
    if options.raw or not tokenizer.chat_template:
        reason = "--raw disables it" if options.raw else f"{options.model} has none"
        raise ValueError(f"--system requires a chat template, but {reason}")
    return [{"role": "system", "content": options.system}]


def _run_chat(options: Namespace, location: ModelLocation, tokenizer: PreTrainedTokenizerBase) -> None:
    initial_messages = _list_initial_messages(options, tokenizer)
    generator = _ResponseGenerator(options, location, tokenizer)
    history = initial_messages
    for user_input in _read_user_inputs():
        if user_input.strip() == _CLEAR_COMMAND:
            history = initial_messages
            continue
        messages = [*history, {"role": "user", "content": user_input}]
        try:
            response = generator.stream_response(_encode_messages(tokenizer, messages, raw=options.raw))
        except ValueError as error:
            if not sys.stdin.isatty():
                raise
            print(f"bmoe: {error}; {_CLEAR_COMMAND} clears the history", file=sys.stderr)
            continue
        history = [*messages, {"role": "assistant", "content": response}]


def _answer_prompt(options: Namespace, location: ModelLocation, tokenizer: PreTrainedTokenizerBase) -> None:
    messages = _list_initial_messages(options, tokenizer)
    prompt = options.prompt
    if prompt == _STDIN_PROMPT:
        prompt = sys.stdin.read().rstrip("\r\n")
        if not prompt:
            raise ValueError("the prompt is empty: stdin has no text")
    input_ids = _encode_messages(tokenizer, [*messages, {"role": "user", "content": prompt}], raw=options.raw)
    if input_ids.numel() == 0:
        raise ValueError("the prompt is empty")
    _ResponseGenerator(options, location, tokenizer).stream_response(input_ids)


def run_generate(options: Namespace) -> None:
    location = locate_model(options.model, options.adapter)
    tokenizer = location.load_tokenizer(options.trust_remote_code)
    with report_compilation():
        if options.prompt is None:
            _run_chat(options, location, tokenizer)
        else:
            _answer_prompt(options, location, tokenizer)
