"""Tracing the ops that PyTorch code applies to one token, as the steps that `replay` turns into instructions."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .._compat import OpOverload, TorchDispatchMode, can_decompose, disable_dispatch_modes, is_mutating_op
from ..checks import check_experts, check_linear, check_updates
from ..operands import SUBSTRATES_TENSOR_COUNT, Activation, Substrates, unflatten_experts
from .instructions import Opcode
from .steps import Step, StepBuilder, UnrecordableError, collect_storage_keys, get_storage_key, require_recordable


def _require_last_dimension(opcode: Opcode, x: Tensor, dim: int) -> None:
    # A last dimension of size 1 could be that of the tokens, and nothing may be reduced across tokens. The exception is
    # (tokens, 1), which a router with one group of experts has.
    require_recordable(
        dim % x.ndim == x.ndim - 1 and (x.shape[-1] > 1 or x.shape == (1, 1)),
        f"{opcode.name} with dim={dim} on shape {tuple(x.shape)} is not over a last dimension longer than 1",
    )


def _skip_experts(
    x: Tensor,
    expert_index: Tensor,
    routing_weights: Tensor,
    flat_block: list[Tensor | None],
    flat_updates: list[Tensor | None],
    *activation: Any,
) -> Tensor:
    """Check the arguments of `bmoe::experts`, and return zeros. Running it would compile a kernel for one call."""
    block = unflatten_experts(flat_block, Activation(*activation))
    check_experts(x, expert_index, routing_weights, block)
    if flat_updates:
        check_updates(x, block, flat_updates)
    return x.new_zeros(len(x), block.output_projection.substrates.scales.shape[1])


def _skip_linear(x: Tensor, packed_weights: Tensor, table: Tensor, scales: Tensor) -> Tensor:
    """Check the arguments of `bmoe::linear`, and return zeros."""
    check_linear(x, Substrates(packed_weights, table, scales))
    return x.new_zeros(len(x), scales.shape[1])


#: By the name of an op whose values a trace does not need, the function that replaces it.
_SKIPPED_OPS: dict[str, Callable[..., Tensor]] = {"bmoe::experts": _skip_experts, "bmoe::linear": _skip_linear}


class Recorder(StepBuilder, TorchDispatchMode):
    """A dispatch mode that collects `steps`, and raises UnrecordableError for an op that it cannot record.

    It must be entered in inference mode, where composite ops such as `linear` are not decomposed first. The traced code
    may read `weights`, `inputs` and its intermediate results, and may write only to the intermediate results.
    """

    def __init__(self, weights: Iterable[Tensor], inputs: Iterable[Tensor]) -> None:
        super().__init__(weights, inputs)
        self._derived_weight_keys: set[StorageWeakRef] = set()

    def pause(self) -> AbstractContextManager[object]:
        """Return a context in which ops run without being recorded."""
        return disable_dispatch_modes()

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__
        argument_keys = collect_storage_keys((args, kwargs))
        is_constant = argument_keys <= self.weight_keys and torch.Tag.nondeterministic_seeded not in op.tags
        if is_mutating_op(op):
            writable_keys = self._derived_weight_keys if is_constant else self.intermediate_keys
            require_recordable(
                name.endswith("_") and get_storage_key(args[0]) in writable_keys, f"{op} modifies a weight or an input"
            )
        lower_op: Callable[..., None] | None = getattr(self, f"_lower_{name.strip('_')}", None)
        if lower_op is None and not is_constant and can_decompose(op):
            with self:
                return op.decompose(*args, **kwargs)
        run_op = op if is_constant else _SKIPPED_OPS.get(op.name(), op)
        result = run_op(*args, **kwargs)
        result_keys = collect_storage_keys(result)
        is_view = bool(result_keys) and result_keys <= argument_keys and not is_mutating_op(op)
        if is_constant:
            if not is_view:
                self._prepare_derived_weights(argument_keys).record_call(op, args, kwargs, result)
            self._derived_weight_keys |= result_keys - argument_keys
            self.weight_keys |= result_keys
        elif lower_op is not None:
            lower_op(result, *args, **kwargs)
        else:
            require_recordable(is_view, f"there is no instruction for {op}")
        return result

    def _record_elementwise(
        self, opcode: Opcode, out: Tensor, *sources: Tensor | float, float_argument: float = 0.0
    ) -> None:
        """Record a scalar opcode, with broadcasting."""
        operands = [self.make_constant(source).expand_as(out) for source in sources]
        self.record_scalar(opcode, out, *operands, float_argument=float_argument)

    # `__torch_dispatch__` finds `_lower_<op name>` by name. It takes the op's result, then the op's arguments, whose
    # keyword-only parameters must keep PyTorch's names.

    def _lower_add(self, out: Tensor, a: Tensor, b: Tensor | float, alpha: float = 1) -> None:
        require_recordable(alpha == 1, f"add has alpha={alpha}")
        self.record_arithmetic(Opcode.ADD, out, a, b)

    def _lower_sub(self, out: Tensor, a: Tensor, b: Tensor | float, alpha: float = 1) -> None:
        require_recordable(alpha == 1, f"sub has alpha={alpha}")
        self.record_arithmetic(Opcode.SUBTRACT, out, a, b)

    def _lower_mul(self, out: Tensor, a: Tensor, b: Tensor | float) -> None:
        if not out.is_complex():
            self.record_arithmetic(Opcode.MULTIPLY, out, a, b)
            return
        b = self.make_constant(b)
        require_recordable(
            a.dtype == b.dtype == torch.complex64, f"a complex mul has operands of {a.dtype} and {b.dtype}"
        )
        operands = [tensor.expand_as(out) for tensor in (out, a, b)]
        require_recordable(
            all(tensor.stride()[-1:] == (1,) for tensor in operands), "the rows of a complex mul are not contiguous"
        )
        out_pairs, a_pairs, b_pairs = (torch.view_as_real(tensor).flatten(-2) for tensor in operands)
        self.record_vectorized(Opcode.COMPLEX_MULTIPLY, out_pairs, a_pairs, b_pairs)

    def _lower_div(self, out: Tensor, a: Tensor, b: Tensor | float, rounding_mode: str | None = None) -> None:
        require_recordable(rounding_mode is None, f"div has rounding_mode={rounding_mode!r}")
        self.record_arithmetic(Opcode.DIVIDE, out, a, b)

    def _lower_neg(self, out: Tensor, x: Tensor) -> None:
        self.record_arithmetic(Opcode.MULTIPLY, out, x, -1.0)

    def _lower_abs(self, out: Tensor, x: Tensor) -> None:
        negated = x.new_empty(x.shape)
        self._lower_neg(negated, x)
        self._record_elementwise(Opcode.MAXIMUM, out, x, negated)

    def _lower_clamp(
        self, out: Tensor, x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None
    ) -> None:
        if min is None or max is not None:
            raise UnrecordableError("clamp has an upper bound")
        self._record_elementwise(Opcode.MAXIMUM, out, x, min)

    def _lower_gt(self, out: Tensor, a: Tensor, b: Tensor | float) -> None:
        self._record_elementwise(Opcode.GREATER, out, a, b)

    def _lower_lt(self, out: Tensor, a: Tensor, b: Tensor | float) -> None:
        self._record_elementwise(Opcode.GREATER, out, b, a)

    def _lower_le(self, out: Tensor, a: Tensor, b: Tensor | float) -> None:
        self._record_elementwise(Opcode.GREATER_EQUAL, out, b, a)

    def _lower_bitwise_not(self, out: Tensor, x: Tensor) -> None:
        require_recordable(out.dtype == torch.bool, f"bitwise_not has a result of {out.dtype}")
        self._lower_le(out, x, 0.0)

    def _lower_bitwise_or(self, out: Tensor, a: Tensor, b: Tensor | float) -> None:
        require_recordable(out.dtype == torch.bool, f"bitwise_or has a result of {out.dtype}")
        self._record_elementwise(Opcode.MAXIMUM, out, a, b)

    def _lower_masked_fill(self, out: Tensor, x: Tensor, mask: Tensor, value: Tensor | float) -> None:
        if isinstance(value, Tensor):
            raise UnrecordableError("masked_fill has a tensor as its value")
        self._record_elementwise(Opcode.MASKED_FILL, out, x, mask, float_argument=value)

    def _lower_gather(self, out: Tensor, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> None:
        _require_last_dimension(Opcode.GATHER, x, dim)
        self.record_scalar(Opcode.GATHER, out, index, x, int_argument=x.shape[-1])

    def _lower_scatter(
        self, out: Tensor, x: Tensor, dim: int, index: Tensor, value: Tensor | float, reduce: str | None = None
    ) -> None:
        if isinstance(value, Tensor) or reduce is not None:
            raise UnrecordableError("scatter has a tensor as its source, or a reduction")
        _require_last_dimension(Opcode.SCATTER, x, dim)
        self.record_copy(out, x)
        self.record_scalar(Opcode.SCATTER, out, index, float_argument=value)

    def _lower_clone(self, out: Tensor, x: Tensor, memory_format: torch.memory_format | None = None) -> None:
        self.record_copy(out, x)

    def _lower_to_copy(self, out: Tensor, x: Tensor, **options: object) -> None:
        require_recordable(out.is_cpu, f"a tensor is copied to the device {out.device}")
        self.record_copy(out, x)

    def _lower_copy(self, out: Tensor, destination: Tensor, source: Tensor, non_blocking: bool = False) -> None:
        self.record_copy(out, source)

    def _lower_new_empty(self, out: Tensor, x: Tensor, size: Sequence[int], **options: object) -> None:
        self.intermediate_keys.add(get_storage_key(out))

    def _lower_zeros_like(self, out: Tensor, x: Tensor, **options: object) -> None:
        self.record_copy(out, self.make_constant(0.0))

    def _lower_cat(self, out: Tensor, tensors: list[Tensor], dim: int = 0) -> None:
        require_recordable(dim % out.ndim == out.ndim - 1, f"cat with dim={dim} is not over the last dimension")
        destinations = out.split([tensor.shape[-1] for tensor in tensors], dim=-1)
        for destination, tensor in zip(destinations, tensors, strict=True):
            if tensor.numel():
                self.record_copy(destination, tensor)

    def _lower_sigmoid(self, out: Tensor, x: Tensor) -> None:
        self.record_vectorized(Opcode.SIGMOID, out, x)

    def _lower_tanh(self, out: Tensor, x: Tensor) -> None:
        self._record_elementwise(Opcode.TANH, out, x)

    def _lower_silu(self, out: Tensor, x: Tensor) -> None:
        self.record_vectorized(Opcode.SILU, out, x)

    def _lower_softmax(self, out: Tensor, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> None:
        _require_last_dimension(Opcode.SOFTMAX, x, dim)
        self.record_vectorized(Opcode.SOFTMAX, out, x)

    def _lower_sum(
        self,
        out: Tensor,
        x: Tensor,
        dim: Sequence[int] | None = None,
        keepdim: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        is_over_last_dimension = dim is not None and len(dim) == 1 and dim[0] % x.ndim == x.ndim - 1 > 0
        require_recordable(is_over_last_dimension, f"sum with dim={dim} is not over the last dimension alone")
        self.record_vectorized(Opcode.SUM, out if keepdim else out[..., None], x)

    def _lower_topk(
        self, out: tuple[Tensor, Tensor], x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
    ) -> None:
        require_recordable(largest, "topk has largest=False")
        _require_last_dimension(Opcode.TOP_K, x, dim)
        values, indices = out
        self.record_vectorized(Opcode.TOP_K, values, x, indices)

    def _lower_max(
        self, out: Tensor | tuple[Tensor, Tensor], x: Tensor, dim: Tensor | int | None = None, keepdim: bool = False
    ) -> None:
        if not isinstance(dim, int):
            raise UnrecordableError("max is not over one dimension")
        values, indices = (result if keepdim else result[..., None] for result in out)
        self._lower_topk((values, indices), x, 1, dim)

    def _lower_rms_norm(
        self,
        out: Tensor,
        x: Tensor,
        normalized_shape: Sequence[int],
        weight: Tensor | None = None,
        eps: float | None = None,
    ) -> None:
        if len(normalized_shape) != 1 or weight is not None or eps is None:
            raise UnrecordableError("rms_norm has several normalized dimensions, a weight, or eps=None")
        _require_last_dimension(Opcode.RMS_NORM, x, dim=-1)
        self.record_vectorized(Opcode.RMS_NORM, out, x, float_argument=eps)

    def _lower_layer_norm(
        self,
        out: Tensor,
        x: Tensor,
        normalized_shape: Sequence[int],
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
        cudnn_enable: bool = True,
    ) -> None:
        mean = x.new_empty(*x.shape[:-1], 1)
        self.record_vectorized(Opcode.SUM, mean, x)
        self._lower_div(mean, mean, x.shape[-1])
        self._lower_sub(out, x, mean)
        self._lower_rms_norm(out, out, normalized_shape, eps=eps)
        if weight is not None:
            self._lower_mul(out, out, weight)
        if bias is not None:
            self._lower_add(out, out, bias)

    def _lower_linear(self, out: Tensor, x: Tensor, *weights: Tensor) -> None:
        """Lower `aten::linear`, which takes a matrix and a bias, or `bmoe::linear`, which takes substrates."""
        x = self.prepare_vector(x)
        if len(weights) == SUBSTRATES_TENSOR_COUNT:
            self.record_quantized_linear(out, x, weights)
            return
        matrix, *biases = weights
        self.record_float_linear(out, x, matrix)
        for bias in filter(torch.is_tensor, biases):
            self._lower_add(out, out, bias)

    def _lower_experts(
        self,
        out: Tensor,
        x: Tensor,
        expert_index: Tensor,
        routing_weights: Tensor,
        flat_block: list[Tensor | None],
        flat_updates: list[Tensor | None],
        name: str,
        slope: float,
        limit: float | None,
        shift: float,
    ) -> None:
        operands = [
            out,
            self.prepare_vector(x),
            self.prepare_vector(expert_index, torch.int64),
            self.prepare_vector(routing_weights),
        ]
        weights = [*flat_block, *flat_updates]
        self.require_constant_weights(weights)
        step = Step(
            Opcode.EXPERTS,
            operands,
            row_count=1,
            column_count=x.shape[1],
            int_argument=expert_index.shape[1],
            weights=weights,
            activation=Activation(name, slope, limit, shift),
        )
        self.append_step(step)
