"""Selective activation checkpointing: the backward pass recomputes everything but the matmuls, which take most time.

Their outputs are saved in bfloat16. The forward pass is exact, and the rounding changes only gradients.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .operands import Substrates
from .reference.matmul import MultiplyFunction

#: A deterministic function of some tensors. It must not capture one that requires a gradient.
type BlockFunction = Callable[[Sequence[Tensor | None], MultiplyFunction], Tensor]
#: A differentiable `multiply`. If its last argument is not None, that is the output, which it does not compute.
type ResumableMultiply = Callable[[Tensor, Substrates, Tensor, Tensor | None], Tensor]


class _RecomputedBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run_block: BlockFunction, multiply: ResumableMultiply, *tensors: Tensor | None) -> Tensor:
        matmul_outputs = []

        def multiply_and_save(x: Tensor, substrates: Substrates, row_offsets: Tensor) -> Tensor:
            y = multiply(x, substrates, row_offsets, None)
            matmul_outputs.append(y.bfloat16())
            return y

        output = run_block(tensors, multiply_and_save)
        ctx.run_block = run_block
        ctx.multiply = multiply
        ctx.save_for_backward(*tensors, *matmul_outputs)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        needs_grads = ctx.needs_input_grad[2:]
        saved_tensors = ctx.saved_tensors
        inputs = [
            tensor.detach().requires_grad_(needs_grad) if tensor is not None else None
            for tensor, needs_grad in zip(saved_tensors, needs_grads, strict=False)
        ]
        matmul_outputs = iter(saved_tensors[len(inputs) :])
        with torch.enable_grad():
            output = ctx.run_block(inputs, lambda *operands: ctx.multiply(*operands, next(matmul_outputs)))
        leaves = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
        gradients = iter(torch.autograd.grad(output, leaves, grad_output))
        return None, None, *(next(gradients) if needs_grad else None for needs_grad in needs_grads)


def run_with_recomputation(
    run_block: BlockFunction, tensors: Sequence[Tensor | None], multiply: ResumableMultiply
) -> Tensor:
    """Return `run_block(tensors, multiply)`, and save only `tensors` and the outputs of `multiply` for backward."""
    return _RecomputedBlock.apply(run_block, multiply, *tensors)
