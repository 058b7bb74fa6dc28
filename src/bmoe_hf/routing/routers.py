"""The backbone's routers: finding them, replacing them with the ternary gate, and extending them with new experts."""

import torch
from torch import nn

from bmoe_hf.modules.base import extend_parameter
from bmoe_hf.routing.gate import TernaryGate
from bmoe_hf.routing.margin import MarginSelector

#: The attribute names that Transformers' families use for the number of routed experts, in configs and on modules.
EXPERT_COUNT_FIELDS = ("num_local_experts", "num_experts", "n_routed_experts")
#: The names that they use for the router, which is a sibling of the experts module.
ROUTER_NAMES = ("gate", "router")


def find_router_name(model: nn.Module, experts_name: str) -> str:
    """Return the name in `model` of the router that is a sibling of the module `experts_name`.

    Raises:
        ValueError: If no sibling is named `gate` or `router`.
    """
    block_name = experts_name.rpartition(".")[0]
    for name, _ in model.get_submodule(block_name).named_children():
        if name in ROUTER_NAMES:
            return f"{block_name}.{name}"
    raise ValueError(f"{block_name} has no module named gate or router, so its routing cannot be read or changed.")


def find_scoring_module(router: nn.Module, num_experts: int) -> nn.Module:
    """Return the last `nn.Linear` in `router` with one output for each expert, or `router` if there is none.

    A PEFT layer counts as the layer that it wraps, because its own linear layers compute only the update.
    """
    scoring_module = router
    wrapped_modules: set[nn.Module] = set()
    for module in router.modules():
        if module in wrapped_modules:
            continue
        layer = getattr(module, "base_layer", module)
        if isinstance(layer, nn.Linear) and layer.out_features == num_experts:
            scoring_module = module
        if layer is not module:
            wrapped_modules.update(module.modules())
    return scoring_module


def create_ternary_gate(
    router: nn.Module, num_experts: int, hidden_size: int, block_threshold: float, target_active_experts: float | None
) -> TernaryGate:
    """Return a gate with the same parameter names, `top_k` and outputs as `router`, which is on the meta device.

    Raises:
        ValueError: If `router` is not a single linear layer that returns (scores, weights, index).
    """
    state = router.state_dict()
    if set(state) in ({"weight"}, {"weight", "bias"}) and router.forward.__code__.co_argcount == 2:
        weight = state["weight"]
        outputs = router(weight.new_empty(2, hidden_size))
        if isinstance(outputs, tuple) and [output.is_floating_point() for output in outputs] == [True, True, False]:
            top_k = outputs[2].shape[-1]
            return TernaryGate(
                hidden_size,
                num_experts,
                top_k,
                block_threshold,
                bias="bias" in state,
                dtype=weight.dtype,
                target_active_experts=target_active_experts,
            )
    raise ValueError(
        f"router_type='ternary' cannot replace {type(router).__name__}. It requires a router that is one linear layer "
        "and returns (scores, weights, index)."
    )


def check_router_extensible(router: nn.Module, num_experts: int) -> None:
    """Raise ValueError unless `extend_router` can add experts to `router`."""
    group_count = getattr(router, "num_group", 1) or 1
    if group_count > 1:
        raise ValueError(f"Cannot add experts to {type(router).__name__}: it routes by {group_count} expert groups.")
    for name, tensor in router.state_dict().items():
        is_margin = isinstance(router.get_submodule(name.rpartition(".")[0]), MarginSelector)
        if not is_margin and tensor.shape[:1] != (num_experts,):
            raise ValueError(
                f"Cannot add experts to {type(router).__name__}: {name} has shape {tuple(tensor.shape)}, not one row "
                f"for each of {num_experts} experts."
            )


@torch.no_grad()
def extend_router(
    moe_block: nn.Module, router: nn.Module, num_experts: int, source_experts: list[int], noise: float
) -> None:
    """Append a row for each new expert to the tensors of `router`, and update the expert counts.

    Args:
        moe_block: The parent of `router`, which can also store the number of experts.
        router: Modified in place.
        num_experts: The number of experts before the call.
        source_experts: For each new expert, the index of the row to copy.
        noise: The standard deviation of the noise added to a matrix's new rows, relative to the matrix's RMS.
    """
    for module in router.modules():
        if isinstance(module, MarginSelector):
            continue
        parameters = dict(module.named_parameters(recurse=False))
        buffers = dict(module.named_buffers(recurse=False))
        for name, tensor in (parameters | buffers).items():
            noise_std = noise * tensor.square().mean().sqrt().item() if tensor.ndim == 2 else 0.0
            extended = extend_parameter(tensor, source_experts, noise_std)
            setattr(module, name, extended if name in parameters else extended.data)
    for module in (moe_block, *router.modules()):
        for name in (*EXPERT_COUNT_FIELDS, "out_features"):
            if getattr(module, name, None) == num_experts:
                setattr(module, name, num_experts + len(source_experts))
