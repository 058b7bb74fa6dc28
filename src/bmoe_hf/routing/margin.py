"""The score margin with which the ternary gate meets a target for the mean number of active experts."""

from typing import Any

import torch
from torch import Tensor, nn

from bmoe_hf.modules.base import Float32Module, prepare_operand

#: About the difference between the two highest scores of an untrained router.
_INITIAL_MARGIN = 0.1


class _MarginGradient(torch.autograd.Function):
    """Passes the routing weights through, and sets the margin's gradient to the mean of `excess_counts`.

    The optimizer then acts as an integral controller. Unlike an update in the forward pass, this is correct under
    gradient checkpointing, gradient accumulation and data parallelism. The gradient is multiplied by the norm of the
    weights' gradient, so it follows any loss scaling. Tokens without a gradient, such as padding, are excluded.
    """

    @staticmethod
    def forward(ctx: Any, routing_weights: Tensor, margin: Tensor, excess_counts: Tensor) -> Tensor:
        ctx.save_for_backward(excess_counts)
        return routing_weights.clone()

    @staticmethod
    def backward(ctx: Any, weights_gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        (excess_counts,) = ctx.saved_tensors
        has_gradient = (weights_gradient != 0).any(dim=-1)
        mean_excess = (excess_counts * has_gradient).sum() / has_gradient.sum().clamp(min=1)
        return weights_gradient, (mean_excess * weights_gradient.norm()).reshape(1), None


class MarginSelector(Float32Module):
    """Selects the experts whose score is within the parameter `margin` of a token's highest, weighted by softmax.

    Args:
        top_k: The maximum number of active experts for each token.
        target_active_experts: The mean number of active experts toward which training moves `margin`.

    Raises:
        ValueError: Unless `target_active_experts` is a number strictly between 1 and `top_k`.
    """

    def __init__(self, top_k: int, target_active_experts: float) -> None:
        if not isinstance(target_active_experts, int | float) or not 1 < target_active_experts < top_k:
            raise ValueError(
                f"target_active_experts must be above 1 and below top_k={top_k}, got {target_active_experts!r}."
            )
        super().__init__()
        self.target_active_experts = target_active_experts
        self.margin = nn.Parameter(torch.empty(1, dtype=torch.float32))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.margin, _INITIAL_MARGIN)

    def forward(self, top_scores: Tensor, is_blocked: Tensor) -> tuple[Tensor, Tensor]:
        """Return the routing weights and the mask of empty slots, for `top_scores` in descending order.

        All shapes are (token_count, top_k). A slot at which `is_blocked` is true is empty.
        """
        margin = prepare_operand(self.margin)
        gaps = top_scores[:, :1] - top_scores
        # A negative margin keeps the best expert. Replay would trace `margin.clamp(min=0)` again in each `generate`.
        is_empty = is_blocked | (gaps > margin).masked_fill(gaps <= 0, False)
        # With -inf, a token whose slots are all empty would have NaN gradients.
        active_scores = top_scores.masked_fill(is_empty, torch.finfo(top_scores.dtype).min)
        routing_weights = active_scores.softmax(dim=-1)
        if torch.is_grad_enabled() and margin.requires_grad:
            excess_counts = (~is_empty).sum(dim=-1) - float(self.target_active_experts)
            routing_weights = _MarginGradient.apply(routing_weights, margin, excess_counts)
        return routing_weights, is_empty

    def extra_repr(self) -> str:
        return f"target_active_experts={self.target_active_experts}"
