"""Latent attention, whose cache holds compressed states that the layer expands to keys and values.

A layer's own forward expands every cached token again at each step. Decoding stores the expanded states instead.
"""

import weakref
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from bmoe_hf._compat.runtime import get_tensor_version
from bmoe_hf.replay.kv_cache import HeadShape, KVBuffers, PreallocatedCacheLayer

if TYPE_CHECKING:
    from bmoe_kernels.cpu.replay import Program

#: For one layer. Expanded states can be 70 times the size of the cache, so larger ones are not stored.
MAX_EXPANDED_BYTES = 128 * 2**20


def _allocate_states(batch_size: int, length: int, shape: HeadShape, dtype: torch.dtype) -> Tensor:
    """Return states of shape (batch_size, heads, length, head_dim), with each token contiguous in memory."""
    return torch.empty(batch_size, length, *shape, dtype=dtype, device="cpu").transpose(1, 2)


class Expansion:
    """The traced operations between a layer's cache update and its attention.

    Args:
        program: Its addresses are those of the keys, the values and the two cached tensors, all float32.
        cached_shapes: Of the two tensors that the layer passes to `Cache.update`.
        expanded_shapes: Of the keys and the values.
    """

    def __init__(self, program: "Program", cached_shapes: list[HeadShape], expanded_shapes: list[HeadShape]) -> None:
        self._program = program
        self._cached_shapes = cached_shapes
        self._expanded_shapes = expanded_shapes

    def allocate_cached_states(self, batch_size: int, length: int, dtype: torch.dtype) -> list[Tensor]:
        """Return the two tensors in which a replayed layer writes the arguments of `Cache.update`."""
        return [_allocate_states(batch_size, length, shape, dtype) for shape in self._cached_shapes]

    def count_token_bytes(self, dtype: torch.dtype) -> int:
        """Return the size of one token's keys and values."""
        return dtype.itemsize * sum(head_count * head_dim for head_count, head_dim in self._expanded_shapes)

    def expand_states(self, cached_keys: Tensor, cached_values: Tensor) -> tuple[Tensor, Tensor]:
        """Return float32 keys and values. All four tensors have shape (batch_size, heads, length, head_dim).

        Raises:
            ValueError: If the cached tensors are not on the CPU, or their shapes are not those of this layer.
        """
        batch_size, _, length, _ = cached_keys.shape
        inputs = []
        for states, (head_count, head_dim) in zip((cached_keys, cached_values), self._cached_shapes, strict=True):
            expected_shape = (batch_size, head_count, length, head_dim)
            if states.shape != expected_shape or not states.is_cpu:
                raise ValueError(
                    f"the cache must hold states of shape {expected_shape} on the CPU, "
                    f"got {tuple(states.shape)} on {states.device}"
                )
            inputs.append(states.transpose(1, 2).float().contiguous())
        keys, values = (_allocate_states(batch_size, length, shape, torch.float32) for shape in self._expanded_shapes)
        self._program.run(batch_size * length, [tensor.data_ptr() for tensor in (keys, values, *inputs)])
        return keys, values


class _ExpandedCacheLayer(PreallocatedCacheLayer):
    """The expanded states of another cache layer, which is called the source."""

    def __init__(self, expansion: Expansion) -> None:
        super().__init__()
        self._get_expansion = weakref.ref(expansion)  # A cache must not keep the model's weights alive.
        self._source_buffers: KVBuffers | None = None
        self._source_state: list[int] = []

    @staticmethod
    def _get_state(source: PreallocatedCacheLayer) -> list[int]:
        return [source.length, *map(get_tensor_version, source.kv_buffers or ())]

    def mark_current(self, source: PreallocatedCacheLayer) -> None:
        self._source_buffers = source.kv_buffers
        self._source_state = self._get_state(source)

    def is_current(self, source: PreallocatedCacheLayer, expansion: Expansion) -> bool:
        """Return whether the trace and the contents of `source` are those at the last `mark_current`."""
        return (
            self._get_expansion() is expansion
            and source.kv_buffers is self._source_buffers
            and self._source_state == self._get_state(source)
        )


def prepare_expanded_layer(
    source: PreallocatedCacheLayer, expansion: Expansion, dtype: torch.dtype
) -> PreallocatedCacheLayer | None:
    """Return the expanded states of the non-empty `source`, or None if they would exceed MAX_EXPANDED_BYTES.

    They are reused if only `append_cached_states` has changed `source` since they were computed.
    """
    expanded_layer = source.expanded_layer
    source.expanded_layer = None  # It is outdated once a token is appended to it, until `append_cached_states`.
    keys, values = source.kv_buffers or source.reserve_capacity(1)
    length = source.length
    if len(keys) * length * expansion.count_token_bytes(dtype) > MAX_EXPANDED_BYTES:
        return None
    if isinstance(expanded_layer, _ExpandedCacheLayer) and expanded_layer.is_current(source, expansion):
        return expanded_layer
    expanded_keys, expanded_values = expansion.expand_states(keys[:, :, :length], values[:, :, :length])
    expanded_layer = _ExpandedCacheLayer(expansion)
    expanded_layer.update(expanded_keys.to(dtype), expanded_values.to(dtype))
    return expanded_layer


def append_cached_states(
    source: PreallocatedCacheLayer, expanded_layer: PreallocatedCacheLayer, cached_states: list[Tensor]
) -> None:
    """Append one token to `source`, after the kernel has appended it to the result of `prepare_expanded_layer`."""
    assert isinstance(expanded_layer, _ExpandedCacheLayer)
    source.update(*cached_states)
    if source.kv_buffers is not None:
        expanded_layer.mark_current(source)
        source.expanded_layer = expanded_layer
