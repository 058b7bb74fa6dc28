"""The private PyTorch APIs in `bmoe_hf._compat.tensors`. A failure names the API that changed."""

import torch
from torch import nn

from bmoe_hf._compat import tensors


class RecordingTensor(torch.Tensor):
    last_function = None

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.last_function = function
        return super().__torch_function__(function, types, args, kwargs)


def test_module_to_calls_apply():
    module = tensors.DtypePreservingModule()
    module.weight = nn.Parameter(torch.ones(2))
    module.to("meta", torch.bfloat16)
    assert module.weight.is_meta
    assert module.weight.dtype == torch.float32, "Module.to no longer converts tensors through Module._apply"


def test_parent_to_calls_finish_move(monkeypatch):
    moved_modules = []
    monkeypatch.setattr(tensors.DtypePreservingModule, "finish_move", lambda module: moved_modules.append(module))
    parent = nn.Sequential(tensors.DtypePreservingModule()).to("meta")
    assert moved_modules == [parent[0]], "Module.to no longer calls _apply on its children"


def test_in_place_operation_on_view_increments_version():
    tensor = torch.zeros(4)
    initial_version = tensors.get_version_counter(tensor)
    tensor[1:].add_(1)
    assert tensors.get_version_counter(tensor) > initial_version, "Tensor._version no longer counts in-place edits"


def test_is_alias_of_distinguishes_views_from_copies():
    tensor = torch.zeros(4)
    assert tensors.shares_storage(tensor[1:], tensor), "torch._C._is_alias_of no longer recognizes a view"
    assert not tensors.shares_storage(tensor.clone(), tensor), "torch._C._is_alias_of accepts a copy"


def test_base_getter_is_dispatched_to_subclass():
    _ = torch.zeros(4).as_subclass(RecordingTensor)._base
    assert tensors.is_base_getter(RecordingTensor.last_function), "Tensor._base dispatches as another function"


def test_subclass_dispatch_can_be_disabled():
    tensor = torch.zeros(4).as_subclass(RecordingTensor)
    with tensors.disable_subclass_dispatch():
        result = tensor + 1
    assert type(result) is torch.Tensor, "torch._C.DisableTorchFunctionSubclass no longer skips __torch_function__"
