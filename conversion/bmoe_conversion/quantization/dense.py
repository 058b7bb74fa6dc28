"""A source's experts as dense matrices, independent of the architecture's weight layout."""

from dataclasses import dataclass
from typing import Self, cast

from torch import Tensor, nn

from bmoe_hf.modules.interface import (
    ExpertArguments,
    SourceExperts,
    get_expert_biases,
    get_expert_weights,
    infer_expert_arguments,
)


@dataclass(frozen=True)
class DenseExperts:
    """The weights of E experts, by projection name: "gate" (if gated), "up" and "down"."""

    config: ExpertArguments  # the arguments of an `OrbitExperts` of the same shape
    weights: dict[str, Tensor]  # each (E, out_features, in_features)
    biases: dict[str, Tensor]  # each (E, out_features); empty if the experts have no biases

    @classmethod
    def from_module(cls, experts: nn.Module) -> Self:
        """Return views of the parameters of a Transformers experts module."""
        experts = cast(SourceExperts, experts)
        return cls(infer_expert_arguments(experts), get_expert_weights(experts), get_expert_biases(experts))

    def __len__(self) -> int:
        return len(self.weights["up"])

    @property
    def input_projection_names(self) -> list[str]:
        """The projections that are applied to the hidden states: "gate" (if gated) and "up"."""
        return [name for name in self.weights if name != "down"]
