"""The ternary gate: a router that activates, skips or blocks each expert, so that a token uses 0 to `top_k` experts."""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from bmoe_hf.routing.margin import MarginSelector

BLOCK_THRESHOLD = -0.5


class Gate(IntEnum):
    """The decision for one token and one expert."""

    BLOCK = -1  # The score is below `block_threshold`. This has precedence.
    SKIP = 0
    ACTIVATE = 1  # The score is among the `top_k` highest, and positive or, with a sparsity target, within the margin.


def check_gate_options(top_k: int, block_threshold: float) -> None:
    if type(top_k) is not int or top_k < 1:
        raise ValueError(f"top_k must be a positive integer, got {top_k!r}.")
    if not isinstance(block_threshold, int | float) or math.isnan(block_threshold):
        raise ValueError(f"block_threshold must be a number, got {block_threshold!r}.")


def select_active_experts(
    scores: Tensor, top_k: int, block_threshold: float, selector: MarginSelector | None = None
) -> tuple[Tensor, Tensor]:
    """Apply the gate to `scores` of shape (token_count, num_experts).

    Without a `selector`, an active expert has a positive score, and its weight is the tanh of that score.

    Returns:
        The routing weights and the expert index, both of shape (token_count, min(top_k, num_experts)), as from
        `torch.topk`. An empty slot has weight 0 and index `num_experts`.
    """
    num_experts = scores.shape[-1]
    top_scores, expert_index = scores.topk(min(top_k, num_experts), dim=-1)
    # Every comparison is false for NaN, so a NaN score propagates to the output and is not skipped silently.
    is_blocked = top_scores < block_threshold
    if selector is None:
        routing_weights = top_scores.tanh()
        is_empty = is_blocked | (top_scores <= 0)
    else:
        routing_weights, is_empty = selector(top_scores, is_blocked)
    return routing_weights.masked_fill(is_empty, 0), expert_index.masked_fill(is_empty, num_experts)


def compute_gate_decisions(expert_index: Tensor, is_blocked: Tensor) -> Tensor:
    """Return `Gate` values of shape (token_count, num_experts), as int8.

    Args:
        expert_index: The active experts, of shape (token_count, top_k). An empty slot holds `num_experts`.
        is_blocked: Shape (token_count, num_experts).
    """
    decisions = F.pad(is_blocked.to(torch.int8) * Gate.BLOCK.value, (0, 1))
    return decisions.scatter(1, expert_index.long(), Gate.ACTIVATE.value)[:, :-1]


def load_balance(activations: Tensor) -> float:
    """Return `max(1 - sum_i |f_i - 1 / num_experts|, 0)`, where `f` is each expert's fraction of the activations.

    Args:
        activations: The activation count of each expert, of shape (num_experts,). If all are 0, the result is 1.
    """
    if not activations.any():
        return 1.0
    fractions = activations.double() / activations.sum()
    return max(1 - (fractions - 1 / len(activations)).abs().sum().item(), 0.0)


class TernaryGate(nn.Linear):
    """The ternary gate as a model's router.

    Args:
        hidden_size: The size of the input.
        num_experts: The number of scores for each token.
        top_k: The maximum number of active experts for each token.
        block_threshold: An expert with a lower score is blocked.
        bias: Whether the scores have a bias.
        dtype: The dtype of the parameters.
        target_active_experts: If given, a `MarginSelector` selects this many experts for each token on average.

    Raises:
        ValueError: If `top_k` is not a positive integer, `block_threshold` is not a number, or
            `target_active_experts` is not strictly between 1 and `top_k`.
    """

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        block_threshold: float = BLOCK_THRESHOLD,
        bias: bool = False,
        dtype: torch.dtype | None = None,
        target_active_experts: float | None = None,
    ) -> None:
        check_gate_options(top_k, block_threshold)
        super().__init__(hidden_size, num_experts, bias, dtype=dtype)
        self.top_k = top_k
        self.block_threshold = block_threshold
        self.selector = None if target_active_experts is None else MarginSelector(top_k, target_active_experts)

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        """Route `hidden_states` of shape (..., hidden_size), whose leading dimensions are flattened.

        Returns:
            The scores, of shape (token_count, num_experts), and the results of `select_active_experts`.
        """
        scores = super().forward(hidden_states.flatten(0, -2))
        routing_weights, expert_index = select_active_experts(
            scores.float(), self.top_k, self.block_threshold, self.selector
        )
        return scores, routing_weights, expert_index

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, top_k={self.top_k}, block_threshold={self.block_threshold}"


class RoutingResult(NamedTuple):
    """The result of `TernaryGateRouter.route`: each expert's decision, and the expert indices for each decision."""

    gates: list[Gate]
    active_experts: list[int]
    blocked_experts: list[int]
    skipped_experts: list[int]


def _find_experts_with_decision(gates: list[Gate], decision: Gate) -> list[int]:
    return [index for index, gate in enumerate(gates) if gate is decision]


class TernaryGateRouter:
    """A standalone ternary gate, for named experts whose scores the caller computes.

    Args:
        top_k: The maximum number of active experts.
        block_threshold: An expert with a lower score is blocked.

    Raises:
        ValueError: If `top_k` is not a positive integer, or `block_threshold` is not a number.
    """

    def __init__(self, top_k: int = 2, block_threshold: float = BLOCK_THRESHOLD) -> None:
        check_gate_options(top_k, block_threshold)
        self.top_k = top_k
        self.block_threshold = block_threshold
        self._expert_functions: dict[str, Callable[[Tensor], Tensor]] = {}
        self._activation_counts: list[int] = []
        self._routing_count = 0

    def add_expert(self, name: str, function: Callable[[Tensor], Tensor] | None = None) -> int:
        """Add an expert that computes `function`, by default the identity, and return its index.

        Raises:
            ValueError: If an expert already has this `name`.
            TypeError: If `function` is not callable.
        """
        if name in self._expert_functions:
            raise ValueError(f"An expert with name={name!r} already exists.")
        if function is not None and not callable(function):
            raise TypeError(f"function must be callable, got {function!r}.")
        self._expert_functions[name] = nn.Identity() if function is None else function
        self._activation_counts.append(0)
        return len(self._activation_counts) - 1

    def route(self, scores: Sequence[float] | Tensor) -> RoutingResult:
        """Apply the gate to `scores` of shape (expert_count,), and count the activations.

        Raises:
            ValueError: If `scores` has another shape, or contains NaN.
        """
        scores = torch.as_tensor(scores, dtype=torch.float64).detach()
        if scores.shape != (self.expert_count(),):
            raise ValueError(
                f"scores must have one value for each of {self.expert_count()} experts, "
                f"got shape {tuple(scores.shape)}."
            )
        if scores.isnan().any():
            raise ValueError(f"scores must not contain NaN, got {scores.tolist()}.")
        _, expert_index = select_active_experts(scores[None], self.top_k, self.block_threshold)
        decisions = compute_gate_decisions(expert_index, scores[None] < self.block_threshold)
        gates = [Gate(value) for value in decisions[0].tolist()]
        result = RoutingResult(
            gates=gates,
            active_experts=_find_experts_with_decision(gates, Gate.ACTIVATE),
            blocked_experts=_find_experts_with_decision(gates, Gate.BLOCK),
            skipped_experts=_find_experts_with_decision(gates, Gate.SKIP),
        )
        for index in result.active_experts:
            self._activation_counts[index] += 1
        self._routing_count += 1
        return result

    def sparse_forward(self, x: Tensor | ArrayLike, result: RoutingResult) -> Tensor:
        """Run only the active experts of `result` on `x`, and return the sum of their outputs, or zeros like `x`.

        Raises:
            ValueError: If `result` is for a different number of experts.
        """
        if len(result.gates) != self.expert_count():
            raise ValueError(f"result is for {len(result.gates)} experts, but the router has {self.expert_count()}.")
        inputs = torch.as_tensor(x)
        functions = list(self._expert_functions.values())
        outputs = [torch.as_tensor(functions[index](inputs)) for index in result.active_experts]
        return sum(outputs[1:], outputs[0]) if outputs else torch.zeros_like(inputs)

    def load_balance(self) -> float:
        """Return a value from 0 to 1, which is 1 if all experts were activated equally often."""
        return load_balance(torch.tensor(self._activation_counts))

    def most_active(self) -> str | None:
        """Return the name of the expert with the most activations, or None if there were none."""
        max_count = max(self._activation_counts, default=0)
        if not max_count:
            return None
        return list(self._expert_functions)[self._activation_counts.index(max_count)]

    def expert_count(self) -> int:
        return len(self._expert_functions)

    def routing_count(self) -> int:
        """Return the number of successful calls to `route`."""
        return self._routing_count
