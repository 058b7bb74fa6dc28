"""The implementations that the kernels are compared with."""

import sys
from collections.abc import Iterator
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import MixtralConfig
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from bmoe_hf._compat.experts import set_experts_implementation

from ..shapes import Batch, BlockShape
from .timing import Measurement, Workload, measure_workload

#: batched_mm copies an expert's weights for each token that uses it, and is the slowest well below this size.
_MAX_COPIED_BYTES = 2**31


def make_transformers_experts(shape: BlockShape, device: torch.device) -> MixtralExperts:
    """Return Transformers' experts module, with random bfloat16 weights."""
    config = MixtralConfig(
        hidden_size=shape.width, intermediate_size=shape.expert_width, num_local_experts=shape.expert_count
    )
    with torch.device("meta"):
        module = MixtralExperts(config).bfloat16()
    for weight in module.to_empty(device=device).parameters():
        nn.init.normal_(weight, std=0.02)
    return module


def iterate_implementations(module: MixtralExperts, pair_count: int) -> Iterator[str]:
    """Switch `module` to each of Transformers' experts implementations, and yield its name."""
    copied_bytes = pair_count * sum(weight[0].nbytes for weight in module.parameters())
    for name in ("eager", *ALL_EXPERTS_FUNCTIONS):
        if name != "auto" and (name != "batched_mm" or copied_bytes <= _MAX_COPIED_BYTES):
            set_experts_implementation(cast(MixtralConfig, module.config), name)
            yield name


def measure_fastest_baseline(
    module: MixtralExperts, batch: Batch, workload: Workload, device: torch.device
) -> Measurement:
    measurements = []
    for implementation in iterate_implementations(module, batch.expert_index.numel()):
        try:
            measurements.append(measure_workload(implementation, workload, device))
        except Exception as error:  # Some need a package or a GPU architecture, and each raises a different type.
            print(f"skipped {implementation}: {str(error).strip().splitlines()[:1]}", file=sys.stderr)
    if not measurements:
        raise SystemExit("none of Transformers' experts implementations ran")
    return min(measurements)


def _make_gemlite_linear(weight: Tensor) -> nn.Module:
    from gemlite.helper import A8W158_INT_dynamic  # type: ignore[import-not-found]

    scale = weight.abs().mean()
    return A8W158_INT_dynamic(weight.device).from_weights((weight / scale).round().clamp(-1, 1), scale)


def _make_torchao_linear(weight: Tensor) -> nn.Module:
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_  # type: ignore[import-not-found]

    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight.clone())
    quantize_(nn.Sequential(layer), Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    return layer


#: By package, the function that quantizes a weight matrix into a linear layer: int8 with torchao, ternary with GemLite.
LINEAR_FACTORIES = {"torchao": _make_torchao_linear, "gemlite": _make_gemlite_linear}


class LibraryExperts:
    """Experts built from another library's quantized linear layers."""

    def __init__(self, library: str, shape: BlockShape, device: torch.device) -> None:
        module = make_transformers_experts(shape, device)
        make_linear = LINEAR_FACTORIES[library]
        self.gate_up_layers = [make_linear(weight) for weight in module.gate_up_proj.detach()]
        self.down_layers = [make_linear(weight) for weight in module.down_proj.detach()]

    def make_workload(self, batch: Batch) -> Workload:
        """Return the forward pass for `batch`. Pairs are sorted outside the timed region, which favors the library."""
        pair_experts = batch.expert_index.flatten()
        pair_counts = pair_experts.bincount(minlength=len(self.down_layers)).tolist()
        order = pair_experts.argsort()
        inverse_order = order.argsort()
        token_index = order // batch.expert_index.shape[1]

        def forward() -> Tensor:
            expert_inputs = batch.x[token_index].split(pair_counts)
            outputs = []
            for rows, gate_up, down in zip(expert_inputs, self.gate_up_layers, self.down_layers, strict=True):
                if len(rows):
                    gate, up = gate_up(rows).chunk(2, dim=1)
                    outputs.append(down(F.silu(gate) * up))
            pair_outputs = torch.cat(outputs)[inverse_order].view(*batch.expert_index.shape, -1)
            return (pair_outputs * batch.routing_weights[..., None]).sum(dim=1)

        return forward
