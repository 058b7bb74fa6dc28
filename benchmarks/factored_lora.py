"""PEFT's LoRA on a source's gated experts, computed without the dense updates that take most of its step on a CPU."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn

_ADAPTER_NAME = "default"


def _make_projections(wrapper: Any) -> list[partial[Tensor]]:
    """Return `x -> W x + scaling * B (A x)` for each expert of the parameter that `wrapper` adapts."""
    lora_b, lora_a, scaling = wrapper.get_delta_factors(_ADAPTER_NAME)

    def project(weight: Tensor, a: Tensor, b: Tensor, x: Tensor) -> Tensor:
        return torch.addmm(F.linear(x, weight), F.linear(x, a), b.T, alpha=scaling)

    return [
        partial(project, *tensors) for tensors in zip(wrapper.get_param(), lora_a, lora_b.contiguous(), strict=True)
    ]


def _run_experts(wrapper: Any, x: Tensor, expert_index: Tensor, routing_weights: Tensor) -> Tensor:
    projections = {layer.parameter_name: _make_projections(layer) for layer in (wrapper, wrapper.base_layer)}
    experts = wrapper.get_base_layer()
    order = expert_index.flatten().argsort()
    token_index = order // expert_index.shape[1]
    row_counts = expert_index.flatten().bincount(minlength=experts.num_experts).tolist()
    outputs = []
    for index, rows in enumerate(x.index_select(0, token_index).split(row_counts)):
        gate, up = projections["gate_up_proj"][index](rows).chunk(2, dim=-1)
        outputs.append(projections["down_proj"][index](experts.act_fn(gate) * up))
    return torch.zeros_like(x).index_add(0, token_index, torch.cat(outputs) * routing_weights.flatten()[order, None])


def _compare_with_peft(wrapper: Any) -> None:
    """Raise AssertionError unless the output and every gradient equal PEFT's, for random inputs and adapter weights."""
    experts = wrapper.get_base_layer()
    parameters = [parameter for parameter in wrapper.parameters() if parameter.requires_grad]
    initial_values = [parameter.data for parameter in parameters]
    for parameter in parameters:
        parameter.data = 0.02 * torch.randn_like(parameter)
    x = torch.randn(16, experts.gate_up_proj.shape[2], requires_grad=True)
    routing_weights, expert_index = torch.rand(16, experts.num_experts, requires_grad=True).topk(2)
    results = []
    for run_experts in (wrapper, partial(_run_experts, wrapper)):
        output = run_experts(x, expert_index, routing_weights)
        results.append([output, *torch.autograd.grad(output.square().sum(), [x, routing_weights, *parameters])])
    for expected, actual in zip(*results, strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * expected.abs().max().item())
    for parameter, value in zip(parameters, initial_values, strict=True):
        parameter.data = value


def factor_expert_lora(model: nn.Module) -> None:
    """Replace the `forward` of each layer's adapted experts, after comparing the two on the first layer."""
    wrappers: list[Any] = [
        module
        for module in model.modules()
        if isinstance(module, ParamWrapper) and isinstance(module.base_layer, ParamWrapper)
    ]
    _compare_with_peft(wrappers[0])
    for wrapper in wrappers:
        wrapper.forward = partial(_run_experts, wrapper)
