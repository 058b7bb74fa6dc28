"""Running calibration windows through a model one layer at a time, using the model's own forward code."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from bmoe_conversion.utils.modeling import ExpertInputs, build_layer_output, get_hidden_states, get_layers
from bmoe_conversion.utils.sparse_attention import replace_key_selection

#: The number of tokens in one forward pass of a layer.
BATCH_TOKENS = 2048


class _StopForward(Exception):
    """Raised by a hook to abort a forward pass once it has captured its tensors."""


class _LayerArguments(NamedTuple):
    """The arguments of a layer after the hidden states, such as the attention mask and position embeddings."""

    args: tuple[object, ...]
    kwargs: dict[str, object]


@contextmanager
def _replace_layer_forwards(model: nn.Module, forward: Callable[..., Tensor]) -> Iterator[None]:
    """Replace the layers by shallow copies that call `forward`. A model may still read their attributes."""

    def run_forward(layer: nn.Module, *args: object, **kwargs: object) -> object:
        return build_layer_output(layer, forward(*args, **kwargs))

    decoder = model.get_submodule("model")
    layers = get_layers(model)
    replacements = nn.ModuleList(copy.copy(layer) for layer in layers)
    for layer, replacement in zip(layers, replacements, strict=True):
        replacement.forward = partial(run_forward, layer)
    decoder.layers = replacements
    try:
        yield
    finally:
        decoder.layers = layers


@contextmanager
def _replace_output(module: nn.Module, output: object) -> Iterator[None]:
    """Make `module` return `output` without computing anything."""
    module.forward = lambda *args, **kwargs: output
    try:
        yield
    finally:
        del module.forward


def run_until_called(modules: Collection[nn.Module], run_forward: Callable[[], object]) -> None:
    """Call `run_forward`, as far as the forward pre-hooks of the last of `modules` to be called."""
    uncalled_modules = set(modules)

    def stop_at_last_module(module: nn.Module, args: tuple[Tensor, ...]) -> None:
        uncalled_modules.discard(module)
        if not uncalled_modules:
            raise _StopForward

    with ExitStack() as hooks, suppress(_StopForward):
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(stop_at_last_module))
        run_forward()


def compute_logits(model: nn.Module, hidden_states: Tensor) -> Tensor:
    """Apply the final norm and head to one window's last hidden states (length, hidden_size).

    Returns:
        The logits (length, vocab_size), including any scaling or capping that the architecture applies.
    """
    dummy_ids = torch.zeros(1, len(hidden_states), dtype=torch.int64, device=hidden_states.device)
    with _replace_layer_forwards(model, lambda *args, **kwargs: hidden_states[None]):
        return model(input_ids=dummy_ids, use_cache=False).logits[0]


def compute_expert_outputs(experts: nn.Module, inputs: ExpertInputs) -> Tensor:
    """Return the outputs (token_count, hidden_size) of `experts`, computed in batches."""
    starts = range(0, len(inputs.hidden_states), BATCH_TOKENS)
    return torch.cat([experts(*inputs.select_tokens(slice(start, start + BATCH_TOKENS))) for start in starts])


class LayerActivations:
    """The hidden states of a set of windows at one layer boundary, starting with the embedding's output.

    Args:
        model: A model whose embedding is loaded.
        windows: Token IDs with shape (window_count, length).

    Attributes:
        batches: The current hidden states, each with shape (batch_size, length, hidden_size).
    """

    def __init__(self, model: PreTrainedModel, windows: Tensor) -> None:
        self.batches: list[Tensor] = []
        # Windows are never padded, so the arguments of each layer depend only on the shape of the batch.
        self._arguments_by_shape: dict[torch.Size, list[_LayerArguments]] = {}
        # By batch index: the attention module of the current layer, and its output during `capture_expert_inputs`.
        self._attention_outputs: dict[int, tuple[nn.Module, object]] = {}
        self.append_windows(model, windows)

    def append_windows(self, model: PreTrainedModel, windows: Tensor) -> None:
        """Add batches for `windows` (window_count, length), of any length. Call this before the first layer."""
        device = next(model.get_input_embeddings().parameters()).device
        batch_size = max(BATCH_TOKENS // windows.shape[1], 1)
        for start in range(0, len(windows), batch_size):
            self._embed_batch(model, windows[start : start + batch_size].to(device))

    def _embed_batch(self, model: PreTrainedModel, input_ids: Tensor) -> None:
        layer_arguments: list[_LayerArguments] = []

        def record_arguments(hidden_states: Tensor, *args: object, **kwargs: object) -> Tensor:
            if not layer_arguments:
                self.batches.append(hidden_states)
            kwargs = replace_key_selection(model.config, hidden_states, kwargs)
            layer_arguments.append(_LayerArguments(args, kwargs))
            return hidden_states

        with _replace_layer_forwards(model, record_arguments):
            model.get_submodule("model")(input_ids=input_ids, use_cache=False)
        self._arguments_by_shape[input_ids.shape] = layer_arguments

    def restore_batches(self, saved_batches: list[Tensor]) -> None:
        """Continue from saved hidden states. The list itself is adopted, so `advance_layer` updates it in place."""
        saved_batches[:] = [saved.to(self.batches[0].device, self.batches[0].dtype) for saved in saved_batches]
        self.batches = saved_batches

    def run_layer(self, model: nn.Module, layer_index: int, hidden_states: Tensor) -> Tensor:
        """Return a layer's output for one batch, without changing `batches`."""
        args, kwargs = self._arguments_by_shape[hidden_states.shape[:2]][layer_index]
        return get_hidden_states(get_layers(model)[layer_index](hidden_states, *args, **kwargs))

    def advance_layer(self, model: nn.Module, layer_index: int) -> None:
        """Replace `batches` by the layer's outputs. Raises `ValueError` if they are not finite."""
        for batch_index, hidden_states in enumerate(self.batches):
            cached = self._attention_outputs.pop(batch_index, None)
            with nullcontext() if cached is None else _replace_output(*cached):
                self.batches[batch_index] = self.run_layer(model, layer_index, hidden_states)
            if not self.batches[batch_index].isfinite().all():
                raise ValueError(f"the outputs of layer {layer_index} overflow or are NaN")

    def run_layer_until_called(
        self, model: nn.Module, layer_index: int, batches: Iterable[Tensor], modules: Collection[nn.Module]
    ) -> None:
        """Apply `run_until_called` to a layer's forward pass on each of `batches`."""
        for hidden_states in batches:
            run_until_called(modules, partial(self.run_layer, model, layer_index, hidden_states))

    def capture_expert_inputs(
        self, model: nn.Module, layer_index: int, experts: nn.Module, *, cache_attention: bool = False
    ) -> ExpertInputs:
        """Return the inputs of a layer's `experts` module for all tokens, without changing `batches`.

        With `cache_attention`, the next `advance_layer` reuses the outputs of the layer's `self_attn`, if it has one.
        It must be for the same layer, in which only the experts' block may have changed.
        """
        calls: list[tuple[Tensor, ...]] = []
        attention = getattr(get_layers(model)[layer_index], "self_attn", None)

        def cache_output(module: nn.Module, args: object, output: object) -> None:
            if isinstance(output, tuple):  # the other values, such as attention weights, are large and unused
                self._attention_outputs[len(calls)] = (module, (output[0].clone(), *[None] * (len(output) - 1)))

        with ExitStack() as hooks:
            hooks.enter_context(experts.register_forward_pre_hook(lambda module, args: calls.append(args)))
            if cache_attention and isinstance(attention, nn.Module):
                hooks.enter_context(attention.register_forward_hook(cache_output))
            self.run_layer_until_called(model, layer_index, self.batches, [experts])
        return ExpertInputs(*(torch.cat(tensors) for tensors in zip(*calls, strict=True)))

    def iterate_logits(self, model: nn.Module) -> Iterator[Tensor]:
        """After the last layer, yield the logits (length, vocab_size) of each window."""
        return (compute_logits(model, hidden_states) for batch in self.batches for hidden_states in batch)
