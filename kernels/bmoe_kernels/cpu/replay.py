"""Memory planning for a recording, and its execution on any number of tokens."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ..huge_pages import allocate_huge_tensor
from ..layout import CHUNK_TOKENS, VECTOR_BYTES
from ..operands import Activation
from .addresses import make_address_table
from .attention.cache_view import EMPTY_CACHE_VIEW, CacheView
from .dtypes import DTYPE_CODES
from .elementwise import encode_activation
from .heap import trim_heap_if_grown
from .instructions import (
    FIRST_EXTERNAL_SPACE,
    INSTRUCTION_DTYPE,
    MAX_EXTERNAL_COUNT,
    OPERAND_BUFFER_OFFSET,
    OPERAND_SPACE,
    WEIGHT_SPACE,
    WORKSPACE,
    Opcode,
    Operand,
)
from .program import run_program
from .steps import Step, get_storage_key, require_recordable
from .threads import launch_kernel

_FLOAT_BYTES = 4


class _WorkspacePlan(NamedTuple):
    """The layout of the intermediate results, in bytes for one token."""

    offsets: dict[StorageWeakRef, int]
    total_bytes: int


class _AttentionBuffer(NamedTuple):
    """An operand of attention in the workspace."""

    offset: int  # in bytes, for one token
    head_count: int
    head_dim: int


def _get_storage_bytes(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes()


def _plan_workspace(steps: Sequence[Step], excluded_keys: set[StorageWeakRef]) -> _WorkspacePlan:
    """Assign a buffer to each operand that is not in `excluded_keys`, reusing buffers after their last use.

    A buffer is reused only for a tensor of the same size, so threads that process different tokens never overlap.
    """
    sizes_by_step = [
        {
            get_storage_key(operand): _get_storage_bytes(operand)
            for operand in step.operands
            if get_storage_key(operand) not in excluded_keys
        }
        for step in steps
    ]
    last_use = {key: step_index for step_index, sizes in enumerate(sizes_by_step) for key in sizes}
    offsets: dict[StorageWeakRef, int] = {}
    free_offsets_by_size: defaultdict[int, list[int]] = defaultdict(list)
    total_bytes = 0
    for step_index, sizes in enumerate(sizes_by_step):
        for key, size in sizes.items():
            if key in offsets:
                continue
            if free_offsets_by_size[size]:
                offsets[key] = free_offsets_by_size[size].pop()
            else:
                offsets[key] = total_bytes
                padding = -size % VECTOR_BYTES
                total_bytes += size + padding
        for key, size in sizes.items():
            if last_use[key] == step_index:
                free_offsets_by_size[size].append(offsets[key])
    return _WorkspacePlan(offsets, total_bytes)


class Program:
    """Steps that were recorded for one token, encoded to run on any number of tokens.

    Its methods take `addresses`, one for each of `external_keys`. Each is of a contiguous tensor that repeats the
    recorded one for each token.

    Args:
        steps: The recorded steps.
        weight_keys: The storage keys of the operands that are the same for every token.
        external_keys: The storage keys of the outputs and inputs, each of which fills its storage.

    Raises:
        UnrecordableError: If `external_keys` has a duplicate or is too long.
    """

    def __init__(
        self, steps: Sequence[Step], weight_keys: set[StorageWeakRef], external_keys: Sequence[StorageWeakRef]
    ) -> None:
        external_spaces = {key: space for space, key in enumerate(external_keys, start=FIRST_EXTERNAL_SPACE)}
        require_recordable(len(external_spaces) == len(external_keys), "an output is an input or another output")
        require_recordable(
            len(external_keys) <= MAX_EXTERNAL_COUNT,
            f"{len(external_keys)} inputs and outputs are more than {MAX_EXTERNAL_COUNT}",
        )
        self._unused_addresses = (0,) * (MAX_EXTERNAL_COUNT - len(external_keys))
        operands = [operand for step in steps for operand in step.operands]
        token_bytes = {get_storage_key(operand): _get_storage_bytes(operand) for operand in operands}
        self._external_token_bytes = [token_bytes.get(key, 0) for key in external_keys]
        plan = _plan_workspace(steps, weight_keys.union(external_keys))
        self._workspace_bytes = plan.total_bytes
        self._workspace_offsets = plan.offsets
        # The instructions hold addresses, which these references keep valid even if the modules drop their weights.
        self._keepalive: list[Tensor | np.ndarray | Program] = []

        def locate_operand(tensor: Tensor) -> Operand:
            key = get_storage_key(tensor)
            row_stride = tensor.element_size() * tensor.stride(0)
            location = Operand(row_stride=row_stride, element_stride=tensor.stride(-1), dtype=DTYPE_CODES[tensor.dtype])
            if key in weight_keys:
                self._keepalive.append(tensor.detach())
                return location._replace(space=WEIGHT_SPACE, view_offset=tensor.data_ptr())
            return location._replace(
                space=external_spaces.get(key, WORKSPACE),
                buffer_offset=plan.offsets.get(key, 0),
                view_offset=tensor.element_size() * int(tensor.storage_offset()),
                token_stride=_get_storage_bytes(tensor),
            )

        self._callee_offsets: dict[tuple[int, ...], int] = {}
        encoded_steps = [self._encode_step(step, list(map(locate_operand, step.operands))) for step in steps]
        self._instructions = np.concatenate(encoded_steps, dtype=INSTRUCTION_DTYPE)

    def _inline_call(self, callee: "Program", operands: list[Operand]) -> np.ndarray:
        """Return the instructions of `callee`, with `operands` as its external tensors."""
        # Only callees with the same buffers share a workspace, for the reason that `_plan_workspace` gives.
        buffer_bounds = (*sorted(set(callee._workspace_offsets.values())), callee._workspace_bytes)
        if buffer_bounds not in self._callee_offsets:
            self._callee_offsets[buffer_bounds] = self._workspace_bytes
            self._workspace_bytes += callee._workspace_bytes
        self._keepalive.append(callee)
        workspace = Operand(space=WORKSPACE, buffer_offset=self._callee_offsets[buffer_bounds])
        locations_by_space = np.array([Operand(space=WEIGHT_SPACE), workspace, *operands])
        instructions = callee._instructions.copy()
        fields = instructions["operands"]
        locations = locations_by_space[fields[..., OPERAND_SPACE]]
        fields[..., OPERAND_SPACE] = locations[..., OPERAND_SPACE]
        fields[..., OPERAND_BUFFER_OFFSET] += locations[..., OPERAND_BUFFER_OFFSET]
        return instructions

    def _encode_step(self, step: Step, operands: list[Operand]) -> np.ndarray:
        """Return the instructions for `step`, as an array of INSTRUCTION_DTYPE."""
        if step.callee is not None:
            return self._inline_call(step.callee, operands)
        instructions = np.zeros(1, INSTRUCTION_DTYPE)
        instruction = instructions[0]
        address_table = make_address_table(step.weights)
        activation = encode_activation(step.activation or Activation())
        self._keepalive += [weight.detach() for weight in step.weights if weight is not None]
        self._keepalive += [address_table, activation]
        instruction["opcode"] = step.opcode
        instruction["row_count"] = step.row_count
        instruction["column_count"] = step.column_count
        instruction["out_column_count"] = step.operands[0].shape[-1]
        instruction["int_argument"] = step.int_argument
        instruction["float_argument"] = step.float_argument
        instruction["table_address"] = address_table.ctypes.data
        instruction["table_length"] = len(address_table)
        instruction["activation_address"] = activation.ctypes.data
        instruction["operands"][: len(operands)] = operands
        return instructions

    def share_between_tokens(self, external_index: int) -> None:
        """Make an external tensor the same for all tokens. Only operands that are read for one token may use it."""
        self._external_token_bytes[external_index] = 0

    def run(self, token_count: int, addresses: Sequence[int]) -> None:
        """Run the program, which must have no attention, on `token_count` tokens."""
        trim_heap_if_grown(token_count)
        self._run_chunks(token_count, addresses, EMPTY_CACHE_VIEW)

    def run_with_cache(self, token_count: int, addresses: Sequence[int], cache: CacheView) -> bool:
        """Run the whole program, attention included, and write the keys and values of its tokens to `cache`.

        Returns:
            Whether a key or value overflowed a float16 cache, so that the outputs may not be finite.
        """
        if token_count > len(cache.sequences):  # Decoding allocates too little to grow the heap.
            trim_heap_if_grown(token_count)
        return self._run_chunks(token_count, addresses, cache)

    def _run_chunks(self, token_count: int, addresses: Sequence[int], cache: CacheView) -> bool:
        """Return whether a key or value overflowed a float16 cache."""
        if token_count <= CHUNK_TOKENS:
            return self._launch(token_count, addresses, cache)
        chunk_count = -(-token_count // CHUNK_TOKENS)
        has_overflow = False
        for start, stop in pairwise(token_count * index // chunk_count for index in range(chunk_count + 1)):
            chunk_addresses = [
                address + start * token_bytes
                for address, token_bytes in zip(addresses, self._external_token_bytes, strict=True)
            ]
            has_overflow |= self._launch(stop - start, chunk_addresses, cache.select_tokens(start, stop))
        return has_overflow

    def _launch(self, token_count: int, addresses: Sequence[int], cache: CacheView) -> bool:
        workspace_bytes = token_count * self._workspace_bytes
        all_addresses = (0, *addresses, *self._unused_addresses)
        return launch_kernel(run_program, self._instructions, token_count, workspace_bytes, all_addresses, *cache)


class Replay(Program):
    """A program with one attention, which can also be computed outside it.

    Attributes:
        key_shape: The number of key heads, and their dimension.
        value_shape: The number of value heads, and their dimension.

    Raises:
        UnrecordableError: If the steps do not have exactly one attention, between intermediate results.
    """

    def __init__(
        self, steps: Sequence[Step], weight_keys: set[StorageWeakRef], external_keys: Sequence[StorageWeakRef]
    ) -> None:
        super().__init__(steps, weight_keys, external_keys)
        attention_indices = [index for index, step in enumerate(steps) if step.opcode == Opcode.ATTENTION]
        require_recordable(len(attention_indices) == 1, f"attention runs {len(attention_indices)} times, and not once")
        attention_index = attention_indices[0]
        attention_operands = steps[attention_index].operands[:4]
        require_recordable(
            all(get_storage_key(operand) in self._workspace_offsets for operand in attention_operands),
            "an operand of attention is an input or an output",
        )
        self._attention_buffers = [
            _AttentionBuffer(
                self._workspace_offsets[get_storage_key(tensor)], tensor.numel() // tensor.shape[-1], tensor.shape[-1]
            )
            for tensor in attention_operands
        ]
        _, _, key_buffer, value_buffer = self._attention_buffers
        self.key_shape = (key_buffer.head_count, key_buffer.head_dim)
        self.value_shape = (value_buffer.head_count, value_buffer.head_dim)
        self._instructions_before_attention = self._instructions[:attention_index]
        self._instructions_after_attention = self._instructions[attention_index + 1 :]

    def run_with_attention(
        self,
        batch_size: int,
        length: int,
        addresses: Sequence[int],
        compute_attention: Callable[[Tensor, Tensor, Tensor], Tensor],
    ) -> None:
        """Run the program on `batch_size * length` tokens, with `compute_attention` in place of its attention.

        `compute_attention` maps queries, keys and values (batch_size, heads, length, head_dim) to a result
        (batch_size, length, heads, head_dim). Its arguments are overwritten later, so it must copy what it stores.
        """
        token_count = batch_size * length
        trim_heap_if_grown(token_count)
        workspace = allocate_huge_tensor((token_count * self._workspace_bytes // _FLOAT_BYTES,), np.float32)
        out, queries, keys, values = (
            workspace.as_strided(
                size=(batch_size, length, head_count, head_dim),
                stride=(length * head_count * head_dim, head_count * head_dim, head_dim, 1),
                storage_offset=offset * token_count // _FLOAT_BYTES,
            )
            for offset, head_count, head_dim in self._attention_buffers
        )
        arguments = (token_count, 0, (workspace.data_ptr(), *addresses, *self._unused_addresses), *EMPTY_CACHE_VIEW)
        launch_kernel(run_program, self._instructions_before_attention, *arguments)
        out.copy_(compute_attention(queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2)))
        launch_kernel(run_program, self._instructions_after_attention, *arguments)
