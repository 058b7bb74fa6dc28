"""The PEFT layer for `target_parameters` on orbit experts."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor, nn

from bmoe_hf._compat.peft import BufferDict
from bmoe_hf.modules.experts import OrbitExperts
from bmoe_hf.modules.merging import build_merged_banks
from bmoe_hf.serialization.shards import view_bytes
from bmoe_kernels.operands import LowRankUpdate

CHECKSUM_NAME = "lora_base_checksum"
_CHECKSUM_BYTES = 4


def get_source_parameters(experts: OrbitExperts) -> dict[str, tuple[str, ...]]:
    """Return the names of the source's fused weights, in its order, and the projections that each holds."""
    parameters: dict[str, tuple[str, ...]]
    parameters = {"up_proj": ("up",)} if experts.w_gate is None else {"gate_up_proj": ("gate", "up")}
    return parameters if experts.w_down is None else parameters | {"down_proj": ("down",)}


def create_placeholder(experts: OrbitExperts, parameter_name: str) -> nn.Parameter:
    """Return a parameter of shape (E, rows, columns), like the source's `parameter_name`, that stores one number."""
    banks = [experts.projections()[name].substrates for name in get_source_parameters(experts)[parameter_name]]
    shape = (experts.num_experts, sum(bank.row_count for bank in banks), banks[0].column_count)
    zero = torch.zeros((), dtype=torch.float32, device=next(banks[0].parameters()).device)
    return nn.Parameter(zero.expand(shape), requires_grad=False)


def _compute_base_checksum(experts: OrbitExperts) -> Tensor:
    """Return the CRC-32 of the up projection's codes as bytes, which survive a cast, or zeros if there are none."""
    codes = getattr(experts.w_up.substrates, "packed_weights", None)
    checksum = zlib.crc32(view_bytes(codes).data) if type(codes) is nn.Parameter and not codes.is_meta else 0
    return torch.tensor(list(checksum.to_bytes(_CHECKSUM_BYTES)), dtype=torch.float32, device="cpu")


@dataclass(frozen=True)
class _Merge:
    """The substrates that a merge has replaced, by projection. Holding them here keeps them out of the state dict."""

    banks: Mapping[str, nn.Module]


class ParamWrapper(lora.ParamWrapper):
    """LoRA on one fused weight of `OrbitExperts`. PEFT recognizes the class by its name.

    Conversion reorders each expert's neurons, so an adapter fits only the conversion that it was trained on. It stores
    a checksum of that conversion's codes.
    """

    other_param_names = (*lora.ParamWrapper.other_param_names, CHECKSUM_NAME)

    def __init__(self, base_layer: nn.Module, adapter_name: str, parameter_name: str | None, **kwargs: Any) -> None:
        if parameter_name is None:
            raise ValueError(
                f"target_modules cannot name the experts module {kwargs.get('target_name')}: "
                'pass target_parameters=["experts.gate_up_proj", "experts.down_proj"]'
            )
        super().__init__(base_layer, adapter_name, parameter_name, **kwargs)
        self._merges: list[_Merge] = []
        self.register_load_state_dict_pre_hook(_check_loaded_adapters)

    def _get_experts(self) -> OrbitExperts:
        return cast(OrbitExperts, self.get_base_layer())

    def get_param(self) -> nn.Parameter:
        return create_placeholder(self._get_experts(), self.parameter_name)

    def update_layer(self, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        if not hasattr(self, CHECKSUM_NAME):
            self.lora_base_checksum = BufferDict(persistent=True)
        self.lora_base_checksum[adapter_name] = _compute_base_checksum(self._get_experts())
        super().update_layer(adapter_name, *args, **kwargs)

    def get_checksum_state(self, prefix: str, adapter_name: str) -> dict[str, Tensor]:
        """Return the entry for the checksum in a saved adapter, where this layer's keys start with `prefix`."""
        return {f"{prefix}{CHECKSUM_NAME}": self.lora_base_checksum[adapter_name]}

    def check_base(self, checksum: Tensor | None) -> None:
        """Raise ValueError unless an adapter that has stored `checksum`, or none, fits these experts."""
        if checksum is None:
            origin = "the source model"
            suggestion = "reorder it with `bmoe convert-adapter MODEL OUT --adapter DIR`"
        else:
            expected = _compute_base_checksum(self._get_experts())
            if checksum.is_meta or not (checksum.any() and expected.any()) or checksum.tolist() == expected.tolist():
                return
            origin = "other substrates"
            suggestion = "merge the adapter into the model that it was trained on"
        raise ValueError(
            f"the adapter's target_parameters {self.parameter_name!r} were trained on {origin}, whose neurons have "
            f"another order: {suggestion}"
        )

    def _build_update(self, adapter_name: str) -> LowRankUpdate:
        left, right, scaling = self.get_delta_factors(adapter_name)
        projections = get_source_parameters(self._get_experts())[self.parameter_name]
        return LowRankUpdate(projections=projections, left=left * scaling, right=right)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.disable_adapters or self.merged or kwargs.get("adapter_names") is not None:
            return super().forward(x, *args, **kwargs)
        kwargs.pop("adapter_names", None)
        updates = [self._build_update(name) for name in self.active_adapters if name in self.lora_A]
        kwargs["updates"] = [*kwargs.get("updates", ()), *updates]
        return self.base_layer(x, *args, **kwargs)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """Requantize the substrates with the adapters. The values are always checked, as by `safe_merge`."""
        experts = self._get_experts()
        projections = experts.projections()
        for adapter_name in check_adapters_to_merge(self, adapter_names):
            if adapter_name in self.lora_A:
                banks = build_merged_banks(experts, self._build_update(adapter_name))
                self._merges.append(_Merge({name: projections[name].substrates for name in banks}))
                for name, bank in banks.items():
                    projections[name].substrates = bank
                self.merged_adapters.append(adapter_name)

    def unmerge(self) -> None:
        """Restore the substrates exactly."""
        projections = self._get_experts().projections()
        device = self.get_param().device
        while self._merges:
            self.merged_adapters.pop()
            for name, bank in self._merges.pop().banks.items():
                projections[name].register_module("substrates", bank.to(device).train(self.training))


def _check_loaded_adapters(layer: ParamWrapper, state_dict: Mapping[str, Tensor], prefix: str, *_: object) -> None:
    for adapter_name in layer.lora_A:
        if f"{prefix}lora_A.{adapter_name}.weight" in state_dict:
            layer.check_base(state_dict.get(f"{prefix}{CHECKSUM_NAME}.{adapter_name}"))
