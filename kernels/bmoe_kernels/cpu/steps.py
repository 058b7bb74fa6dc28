"""Building a list of steps: instructions for one token, whose operands are still tensors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .._compat import disable_dispatch_modes, list_tensors
from ..layout import count_full_stages
from ..operands import SCALES_OFFSET, Activation
from .derived_weights import DerivedWeights
from .dtypes import DTYPE_CODES, FLOAT_DTYPE_CODES
from .instructions import MAX_OPERAND_COUNT, Opcode

#: PyTorch multiplies by a larger float matrix faster than `float_ops` does.
_MAX_FLOAT_MATRIX_ELEMENTS = 1 << 21


class UnrecordableError(Exception):
    """The traced code does something that no instruction can reproduce."""


@dataclass
class Step:
    """An instruction whose operands are still tensors. `Opcode` describes the operands and arguments."""

    opcode: Opcode
    operands: list[Tensor]
    row_count: int
    column_count: int
    int_argument: int = 0
    float_argument: float = 0.0
    weights: list[Tensor | None] = field(default_factory=list)  # the entries of the instruction's address table
    activation: Activation | None = None
    callee: Any = None  # for CALL, a `replay.Program`

    def get_result_keys(self) -> set[StorageWeakRef]:
        """Return the storage keys of the operands that the step writes."""
        has_more_results = self.opcode in (Opcode.TOP_K, Opcode.QUANTIZED_LINEAR)
        return collect_storage_keys([self.operands[0], self.operands[2:] if has_more_results else []])


def get_storage_key(tensor: Tensor) -> StorageWeakRef:
    """Return a key for the storage of `tensor`. Unlike an address, it is not reused after the storage is freed."""
    return StorageWeakRef(tensor.untyped_storage())


def collect_storage_keys(tree: object) -> set[StorageWeakRef]:
    return set(map(get_storage_key, list_tensors(tree)))


def require_recordable(condition: object, reason: str) -> None:
    """Raise `UnrecordableError(reason)` if `condition` is false."""
    if not condition:
        raise UnrecordableError(reason)


def _view_as_rows(tensor: Tensor) -> Tensor:
    """Return a view (rows, columns) with the same last dimension. At most one other dimension may be longer than 1."""
    leading_sizes = [size for size in tensor.shape[:-1] if size != 1]
    require_recordable(
        tensor.ndim and tensor.numel() and len(leading_sizes) <= 1,
        f"a tensor of one token has the unsupported shape {tuple(tensor.shape)}",
    )
    return tensor.view(-1, tensor.shape[-1])


def _has_contiguous_rows(tensor: Tensor) -> bool:
    return tensor.shape[-1:] == (1,) or tensor.stride()[-1:] == (1,)


class StepBuilder:
    """Appends steps, after checking that the kernels can run them. Otherwise, a method raises UnrecordableError.

    Steps may read `weights`, `inputs` and intermediate results. The values of intermediate results are not computed.

    Attributes:
        steps: The recorded steps, in order.
        weight_keys: The storage keys of `weights`, and of tensors computed from weights alone.
        input_keys: The storage keys of `inputs`, in order.
        intermediate_keys: The storage keys of the steps' results.
        derived_weights: None if the steps stay correct when weights are modified in place. Otherwise they read a
            tensor derived from weights, such as the packed codes of latent weights.
    """

    def __init__(self, weights: Iterable[Tensor], inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.weight_keys = set(map(get_storage_key, weights))
        self.input_keys = list(map(get_storage_key, inputs))
        self.intermediate_keys: set[StorageWeakRef] = set()
        self.derived_weights: DerivedWeights | None = None
        self._half_weights: dict[StorageWeakRef, Tensor] = {}  # flattened, by the key of the float32 copy

    def _prepare_derived_weights(self, source_keys: set[StorageWeakRef]) -> DerivedWeights:
        """Return `derived_weights`, for a step or a derived tensor that reads the tensors with `source_keys`."""
        if self.derived_weights is None:
            self.derived_weights = DerivedWeights()
        if not source_keys.isdisjoint(self._half_weights):
            self.derived_weights.disable_refresh()  # The float32 copy was made outside the trace.
        return self.derived_weights

    def upcast_weight(self, weight: Tensor) -> Tensor:
        """Return a float32 copy of a 16-bit `weight`. Where traced code reads the copy, the steps read `weight`."""
        require_recordable(weight.is_contiguous(), f"a weight of {weight.dtype} is not contiguous")
        float32_copy = weight.detach().float()
        self.weight_keys.add(get_storage_key(float32_copy))
        self._half_weights[get_storage_key(float32_copy)] = weight.detach().view(-1)
        return float32_copy

    def get_stored_weight(self, tensor: Tensor) -> Tensor:
        """Return `tensor`, or if it is a view of a result of `upcast_weight`, that view of the 16-bit weight."""
        weight = self._half_weights.get(get_storage_key(tensor))
        if weight is None:
            return tensor
        return weight.as_strided(tensor.shape, tensor.stride(), weight.storage_offset() + tensor.storage_offset())

    def make_constant(self, value: Tensor | float) -> Tensor:
        """Return a number as a float32 weight. A tensor is returned as it is."""
        if isinstance(value, Tensor):
            return value
        constant = torch.tensor(value, dtype=torch.float32, device="cpu")
        self.weight_keys.add(get_storage_key(constant))
        return constant

    def make_dense(self, x: Tensor) -> Tensor:
        """Return `x`, or a recorded copy of it, that fills its storage, so that a batch of tokens is contiguous."""
        fills_storage = x.is_contiguous() and x.nbytes == x.untyped_storage().nbytes()
        if fills_storage and get_storage_key(x) not in self.weight_keys:
            return x
        return self.make_copy(x, x.dtype)

    def make_copy(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Record a contiguous copy of `x` in `dtype`, and return it."""
        with disable_dispatch_modes():
            out = x.to(dtype, copy=True, memory_format=torch.contiguous_format)
            self.record_copy(out, x)
        return out

    def append_step(self, step: Step) -> None:
        self.intermediate_keys |= step.get_result_keys()
        for key in collect_storage_keys((step.operands, step.weights)):
            require_recordable(
                key in self.intermediate_keys or key in self.weight_keys or key in self.input_keys,
                "an operand is not a weight, an input or an intermediate result",
            )
        for operand in step.operands:
            require_recordable(operand.dtype in DTYPE_CODES, f"{step.opcode.name} has an operand of {operand.dtype}")
        self.steps.append(step)

    def record_call(self, callee: object, out: Tensor, inputs: Sequence[Tensor]) -> None:
        """Record a run of `callee`, whose external tensors must have the shapes and dtypes of `out` and `inputs`."""
        require_recordable(len(inputs) < MAX_OPERAND_COUNT, f"a call has {len(inputs)} inputs")
        operands = [out, *map(self.make_dense, inputs)]
        self.append_step(Step(Opcode.CALL, operands, row_count=1, column_count=1, callee=callee))

    def record_copy(self, out: Tensor, x: Tensor) -> None:
        """Record `out.copy_(x)`."""
        x = self.get_stored_weight(x).expand_as(out)
        require_recordable(out.dtype != torch.int64 or not x.is_floating_point(), f"{x.dtype} is converted to int64")
        if all(tensor.dtype in FLOAT_DTYPE_CODES and _has_contiguous_rows(tensor) for tensor in (out, x)):
            self._append_rowwise_step(Opcode.CONVERT, [out, x])
        else:
            self.record_scalar(Opcode.COPY, out, x)

    def record_scalar(
        self, opcode: Opcode, out: Tensor, *sources: Tensor, int_argument: int = 0, float_argument: float = 0.0
    ) -> None:
        """Record an opcode from COPY to SCATTER. The operands must have the same number of rows."""
        # These opcodes compute in float32, which is exact for the indices from TOP_K but not for every int64.
        require_recordable(
            all(tensor.dtype != torch.int64 or get_storage_key(tensor) not in self.weight_keys for tensor in sources),
            f"{opcode.name} reads a weight of int64",
        )
        self._append_rowwise_step(opcode, [out, *map(self.get_stored_weight, sources)], int_argument, float_argument)

    def record_vectorized(
        self, opcode: Opcode, out: Tensor, x: Tensor, other: Tensor | None = None, float_argument: float = 0.0
    ) -> None:
        """Record an opcode from ADD to TOP_K, after a copy of each source that it cannot read as it is."""
        require_recordable(
            out.dtype == x.dtype == torch.float32, f"{opcode.name} maps {x.dtype} to {out.dtype}, and not float32"
        )
        require_recordable(_has_contiguous_rows(out), f"the rows that {opcode.name} writes are not contiguous")
        operands = [out, self._prepare_rows(x)]
        if other is not None:
            operands.append(self._prepare_rows(other, allows_broadcast=opcode <= Opcode.DIVIDE))
        self._append_rowwise_step(opcode, operands, float_argument=float_argument)

    def record_arithmetic(self, opcode: Opcode, out: Tensor, a: Tensor, b: Tensor | float) -> None:
        """Record an opcode from ADD to DIVIDE, with broadcasting."""
        b = self.make_constant(b)
        require_recordable(a.dtype == b.dtype, f"{opcode.name} has operands of {a.dtype} and {b.dtype}")
        # Only the second operand is broadcast along a row without a copy.
        if opcode in (Opcode.ADD, Opcode.MULTIPLY) and a.shape[-1:] != out.shape[-1:]:
            a, b = b, a
        self.record_vectorized(opcode, out, a.expand_as(out), b.expand_as(out))

    def _prepare_rows(self, x: Tensor, allows_broadcast: bool = False) -> Tensor:
        """Return `x`, or a recorded copy if it is stored in 16 bits or its rows are not contiguous."""
        weight = self._half_weights.get(get_storage_key(x))
        if weight is not None:
            x = self.make_copy(weight, torch.float32).as_strided(x.shape, x.stride(), x.storage_offset())
        if _has_contiguous_rows(x) or (allows_broadcast and x.stride()[-1:] == (0,)):
            return x
        return self.make_copy(x, x.dtype)

    def _append_rowwise_step(
        self, opcode: Opcode, tensors: list[Tensor], int_argument: int = 0, float_argument: float = 0.0
    ) -> None:
        operands = list(map(_view_as_rows, tensors))
        row_count, column_count = operands[1].shape
        require_recordable(
            all(len(rows) == row_count for rows in operands), f"the operands of {opcode.name} differ in their row count"
        )
        self.append_step(Step(opcode, operands, row_count, column_count, int_argument, float_argument))

    def prepare_vector(self, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return `x`, which must be one row of `dtype`, as the dense operand of a matmul."""
        require_recordable(
            x.dtype == dtype and x.numel() == x.shape[-1],
            f"a matmul needs one row of {dtype}, got {x.dtype} of shape {tuple(x.shape)}",
        )
        return self.make_dense(x)

    def require_constant_weights(self, tensors: Iterable[Tensor | None]) -> None:
        """Check that a matmul can read `tensors` by address, as they are."""
        for tensor in list_tensors(list(tensors)):
            key = get_storage_key(tensor)
            require_recordable(
                tensor.is_contiguous() and key in self.weight_keys,
                "the weights of a matmul depend on the token, or are not contiguous",
            )
            if key in self._half_weights:
                self._prepare_derived_weights({key})

    def record_float_linear(self, out: Tensor, x: Tensor, matrix: Tensor) -> None:
        require_recordable(
            matrix.ndim == 2 and matrix.numel() <= _MAX_FLOAT_MATRIX_ELEMENTS,
            f"a float weight of shape {tuple(matrix.shape)} is not a matrix of at most "
            f"{_MAX_FLOAT_MATRIX_ELEMENTS} elements",
        )
        matrix = self.get_stored_weight(matrix)
        self.require_constant_weights([matrix])
        row_count, column_count = matrix.shape
        self.append_step(Step(Opcode.FLOAT_LINEAR, [out, x, matrix], row_count, column_count))

    def record_quantized_linear(self, out: Tensor, x: Tensor, substrate_tensors: Sequence[Tensor]) -> None:
        self.require_constant_weights(substrate_tensors)
        fusable_step = self._find_fusable_linear(x, group_count=substrate_tensors[SCALES_OFFSET].shape[2])
        if fusable_step is not None:
            fusable_step.operands.append(out)
            fusable_step.weights += substrate_tensors
            self.intermediate_keys.add(get_storage_key(out))
            return
        column_count = x.shape[-1]
        stage_count = count_full_stages(column_count)
        self.append_step(
            Step(Opcode.QUANTIZED_LINEAR, [out, x], 1, column_count, stage_count, weights=list(substrate_tensors))
        )

    def _find_fusable_linear(self, x: Tensor, group_count: int) -> Step | None:
        """Return an earlier quantized linear of `x` that can take one more matrix, such as that of the queries."""
        x_key = get_storage_key(x)
        for step in reversed(self.steps):
            if get_storage_key(step.operands[0]) == x_key or step.opcode == Opcode.ATTENTION:
                return None
            if step.opcode == Opcode.QUANTIZED_LINEAR and get_storage_key(step.operands[1]) == x_key:
                scales = cast(Tensor, step.weights[SCALES_OFFSET])
                return step if len(step.operands) < MAX_OPERAND_COUNT and scales.shape[2] == group_count else None
        return None

    def record_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        """Record scaled dot-product attention.

        Args:
            queries: Shape (1, query heads, 1, key_dim).
            keys: Shape (1, key heads, 1, key_dim). The number of key heads must divide that of query heads.
            values: Shape (1, key heads, 1, value_dim).
            scale: The factor of the scores.
            sinks: Shape (query heads,). Scores that take part in the softmax, and have no value.

        Returns:
            A placeholder for the result, of shape (1, 1, query heads, value_dim).
        """
        with disable_dispatch_modes():
            _, query_head_count, _, key_dim = queries.shape
            _, key_head_count, _, value_dim = values.shape
            require_recordable(
                keys.shape == (1, key_head_count, 1, key_dim)
                and values.numel() == key_head_count * value_dim
                and queries.numel() == query_head_count * key_dim
                and query_head_count % key_head_count == 0
                and queries.dtype == keys.dtype == values.dtype == torch.float32,
                "queries, keys and values are not float32, or have incompatible shapes "
                f"{tuple(queries.shape)}, {tuple(keys.shape)} and {tuple(values.shape)}",
            )
            out = queries.new_zeros(1, 1, query_head_count, value_dim)
            operands = [out, *map(self.make_dense, (queries, keys, values))]
            if sinks is not None:
                require_recordable(
                    sinks.shape == (query_head_count,) and get_storage_key(sinks) in self.weight_keys,
                    f"the attention sinks, of shape {tuple(sinks.shape)}, are not a weight for each query head",
                )
                operands.append(self.make_copy(sinks, torch.float32))
            queries_per_key = query_head_count // key_head_count
            self.append_step(Step(Opcode.ATTENTION, operands, key_head_count, key_dim, queries_per_key, scale))
        return out

    def select_steps(self, first_index: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Step]:
        """Return those of `steps[first_index:]` that compute `outputs`.

        Raises:
            UnrecordableError: Unless they compute `outputs` from `inputs` and weights alone, and the other steps from
                `first_index` on use neither `inputs` nor any result of them.
        """
        used_keys = collect_storage_keys(outputs)
        selected_steps: list[Step] = []
        other_keys: set[StorageWeakRef] = set()
        for step in reversed(self.steps[first_index:]):
            if step.get_result_keys() & used_keys:
                selected_steps.insert(0, step)
                used_keys |= collect_storage_keys(step.operands)
            else:
                other_keys |= collect_storage_keys(step.operands)
        used_keys -= self.weight_keys
        earlier_keys = set(self.input_keys).union(*(step.get_result_keys() for step in self.steps[:first_index]))
        input_keys = collect_storage_keys(inputs)
        require_recordable(
            used_keys & earlier_keys <= input_keys
            and not (used_keys | input_keys) & other_keys
            and not any(step.get_result_keys() & input_keys for step in selected_steps),
            "the operations on cached tensors are not independent of those on the new token",
        )
        return selected_steps
