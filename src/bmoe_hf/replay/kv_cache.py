"""Layers of `DynamicCache` that append in place, and can store fewer bits than the model computes with.

`DynamicLayer` copies all keys and values for every token.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, DynamicLayer
from transformers.cache_utils import DynamicSlidingWindowLayer

from bmoe_hf._compat.generation import CACHE_ARGUMENT as CACHE_ARGUMENT
from bmoe_kernels.layout import FLOAT16_OVERFLOW, KV_SCALE_BYTES
from bmoe_kernels.reference import dequantize_kv_states, quantize_kv_states

_MIN_SPARE_TOKENS = 64

#: The number of heads, and their dimension.
type HeadShape = tuple[int, int]


class KVBuffers(NamedTuple):
    """Both have shape (batch_size, head_count, capacity, head_size)."""

    keys: Tensor
    values: Tensor


def _allocate_buffer(states: Tensor, capacity: int) -> Tensor:
    """Return a buffer for `capacity` tokens that starts with a copy of `states`."""
    batch_size, head_count, length, head_size = states.shape
    with torch.inference_mode(False):  # An inference tensor is writable only in inference mode.
        buffer = states.new_empty(batch_size, head_count, capacity, head_size)
    buffer[:, :, :length] = states
    return buffer


def _is_compatible(buffer: Tensor, states: Tensor) -> bool:
    return buffer.shape[:2] == states.shape[:2] and buffer.dtype == states.dtype


def _encode_states(states: Tensor, storage_dtype: torch.dtype) -> Tensor:
    return quantize_kv_states(states) if storage_dtype is torch.int8 else states.to(storage_dtype)


def _decode_states(stored: Tensor, dtype: torch.dtype) -> Tensor:
    return (dequantize_kv_states(stored) if stored.dtype is torch.int8 else stored).to(dtype)


def _overflows_float16(states: Tensor) -> bool:
    return states.dtype is not torch.float16 and bool((states.abs() >= FLOAT16_OVERFLOW).any())


class PreallocatedCacheLayer(DynamicLayer):
    """A `DynamicLayer` whose `keys` and `values` are views of buffers with spare capacity.

    Only spare capacity is written, so a tensor that was returned earlier never changes. Assigning `keys` or `values`,
    as `crop` and `reorder_cache` do, releases the buffers.

    Args:
        layer: A layer whose contents become those of this one.

    Attributes:
        storage_dtype: That of `keys` and `values`, or None for that of the states. It can be set while the layer is
            empty. With int8, their rows are those of `quantize_kv_states`. `update` returns the dtype that it is given.
        min_length: The number of tokens to allocate for. Growing with each chunk of a prompt would fragment the heap.
        kv_buffers: None before the first update and after an assignment.
        start: The position in `kv_buffers` of the first token of `keys` and `values`.
        length: The number of tokens in `kv_buffers`, including those before `start`.
        expanded_layer: For latent attention, the keys and values that `expansion` has computed from this layer.
    """

    storage_dtype: torch.dtype | None = None
    min_length = 0
    kv_buffers: KVBuffers | None = None
    start = 0
    length = 0
    expanded_layer: "PreallocatedCacheLayer | None" = None
    # The contents while `kv_buffers` is None.
    _assigned_keys: Tensor | None = None
    _assigned_values: Tensor | None = None

    def __init__(self, layer: DynamicLayer | None = None) -> None:
        super().__init__()
        if layer is not None:
            self._copy_attributes(layer)

    def _copy_attributes(self, layer: DynamicLayer) -> None:
        for name, value in vars(layer).items():
            setattr(self, name, value)

    @property
    def keys(self) -> Tensor | None:
        buffers = self.kv_buffers
        return self._assigned_keys if buffers is None else buffers.keys[:, :, self.start : self.length]

    @keys.setter
    def keys(self, keys: Tensor | None) -> None:
        self._assign_states(keys, self.values)

    @property
    def values(self) -> Tensor | None:
        buffers = self.kv_buffers
        return self._assigned_values if buffers is None else buffers.values[:, :, self.start : self.length]

    @values.setter
    def values(self, values: Tensor | None) -> None:
        self._assign_states(self.keys, values)

    def _assign_states(self, keys: Tensor | None, values: Tensor | None) -> None:
        self._assigned_keys = keys
        self._assigned_values = values
        self.kv_buffers = None
        self.expanded_layer = None

    def __getstate__(self) -> dict[str, Any]:
        # A copy must not share the spare capacity.
        contents = {"_assigned_keys": self.keys, "_assigned_values": self.values}
        return vars(self) | contents | {"kv_buffers": None, "expanded_layer": None}

    def get_seq_length(self) -> int:
        return super().get_seq_length() if self.kv_buffers is None else self.length

    def reserve_capacity(self, token_count: int) -> KVBuffers:
        """Return buffers with capacity for `token_count` more tokens. The layer must not be empty."""
        buffers = self.kv_buffers
        if buffers is not None and self.length + token_count <= buffers.keys.shape[2]:
            return buffers
        keys = self.keys
        values = self.values
        assert keys is not None and values is not None
        return self._reallocate_buffers(keys, values, token_count)

    def _reallocate_buffers(self, keys: Tensor, values: Tensor, token_count: int) -> KVBuffers:
        """Copy `keys` and `values` to new buffers with capacity for at least `token_count` more tokens."""
        length = keys.shape[2]
        expected_length = max(length + token_count, self.min_length)
        capacity = expected_length + max(expected_length // 8, _MIN_SPARE_TOKENS)
        buffers = KVBuffers(_allocate_buffer(keys, capacity), _allocate_buffer(values, capacity))
        self._assign_states(None, None)
        self.kv_buffers = buffers
        self.start = 0
        self.length = length
        return buffers

    def prepare_buffers(
        self, batch_size: int, key_shape: HeadShape, value_shape: HeadShape, dtype: torch.dtype, token_count: int
    ) -> KVBuffers | None:
        """Return CPU buffers to which a kernel can append `token_count` tokens of states of `dtype`.

        Returns:
            None if the layer's contents have another shape, dtype or device.
        """
        dtype = self.storage_dtype or dtype
        scale_bytes = KV_SCALE_BYTES if dtype is torch.int8 else 0
        if not self.get_seq_length():
            keys, values = (
                torch.empty(batch_size, head_count, 0, head_dim + scale_bytes, dtype=dtype, device="cpu")
                for head_count, head_dim in (key_shape, value_shape)
            )
            self.lazy_initialization(keys, values)
            return self._reallocate_buffers(keys, values, token_count)
        buffers = self.reserve_capacity(token_count)
        keys, values = buffers
        shape = keys.shape
        capacity = shape[2]
        is_compatible = (
            shape == (batch_size, key_shape[0], capacity, key_shape[1] + scale_bytes)
            and values.shape == (batch_size, value_shape[0], capacity, value_shape[1] + scale_bytes)
            and keys.dtype is values.dtype is dtype
            and keys.is_cpu
            and values.is_cpu
        )
        return buffers if is_compatible else None

    def commit_tokens(self, token_count: int) -> None:
        """Include the tokens that a kernel has written from position `length` of `kv_buffers` on."""
        self.length += token_count

    def widen_storage(self, dtype: torch.dtype) -> None:
        """Convert the contents to `dtype`, which is that of the states, and store later states as they are."""
        self.storage_dtype = None
        keys = self.keys
        values = self.values
        if keys is not None and values is not None and self.get_seq_length():
            self._assign_states(_decode_states(keys, dtype), _decode_states(values, dtype))

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Append states of shape (batch_size, head_count, token_count, head_size), and return all keys and values.

        The storage is widened if the states need gradients, or exceed the range of a float16 `storage_dtype`.
        """
        if self.storage_dtype is not None and (
            key_states.requires_grad
            or value_states.requires_grad
            or (self.storage_dtype is torch.float16 and any(map(_overflows_float16, (key_states, value_states))))
        ):
            self.widen_storage(key_states.dtype)
        if self.storage_dtype is None:
            return self._append_states(key_states, value_states, *args, **kwargs)
        keys, values = self._append_states(
            _encode_states(key_states, self.storage_dtype),
            _encode_states(value_states, self.storage_dtype),
            *args,
            **kwargs,
        )
        return _decode_states(keys, key_states.dtype), _decode_states(values, value_states.dtype)

    def _append_states(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return super().update(key_states, value_states, *args, **kwargs)
        if self.get_seq_length():
            token_count = key_states.shape[2]
            buffers = self.reserve_capacity(token_count)
            if not (_is_compatible(buffers.keys, key_states) and _is_compatible(buffers.values, value_states)):
                # The base class promotes the dtype, or raises an error for the shape.
                return super().update(key_states, value_states, *args, **kwargs)
            buffers.keys[:, :, self.length : self.length + token_count] = key_states
            buffers.values[:, :, self.length : self.length + token_count] = value_states
            self.length += token_count
        else:
            self.lazy_initialization(key_states, value_states)
            buffers = self._reallocate_buffers(key_states, value_states, 0)
        return buffers.keys[:, :, : self.length], buffers.values[:, :, : self.length]


class PreallocatedSlidingWindowLayer(DynamicSlidingWindowLayer, PreallocatedCacheLayer):
    """A `DynamicSlidingWindowLayer` that the kernels append to in place. Its `update` concatenates."""

    update = PreallocatedCacheLayer.update
    _append_states = DynamicSlidingWindowLayer.update

    def __init__(self, layer: DynamicSlidingWindowLayer) -> None:
        super().__init__(layer.sliding_window)
        self._copy_attributes(layer)

    def commit_tokens(self, token_count: int) -> None:
        super().commit_tokens(token_count)
        self.cumulative_length += token_count
        self.start = max(self.start, self.length - (self.sliding_window - 1))
        if token_count > self.sliding_window:
            self._assign_states(self.keys, self.values)
            self.reserve_capacity(0)  # The copy releases the tokens before the window.


def replace_dynamic_layer(cache: Cache, layer_index: int) -> object:
    """Replace a dynamic layer of `cache` by its subclass in this module, and return the layer at `layer_index`."""
    layer = cache.layers[layer_index]
    if type(layer) is DynamicLayer:
        cache.layers[layer_index] = layer = PreallocatedCacheLayer(layer)
    elif type(layer) is DynamicSlidingWindowLayer:
        cache.layers[layer_index] = layer = PreallocatedSlidingWindowLayer(layer)
    return layer


def prepare_cache_layer(cache: Cache, layer_index: int) -> PreallocatedCacheLayer | None:
    """Return the cache's layer, after replacing a dynamic one, or None if the kernels cannot append to it."""
    if layer_index >= len(cache.layers) or cache.offloading:
        return None
    layer = replace_dynamic_layer(cache, layer_index)
    if type(layer) is PreallocatedSlidingWindowLayer:
        # For speculative decoding, the layer keeps the tokens before the window until the next `crop`.
        return None if getattr(layer, "record_past", False) else layer
    return layer if type(layer) is PreallocatedCacheLayer else None
