import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import DynamicLayer
from transformers.cache_utils import DynamicSlidingWindowLayer

from bmoe_hf.replay.kv_cache import PreallocatedCacheLayer, PreallocatedSlidingWindowLayer

GRAD_MODES = {"inference": torch.inference_mode, "gradient": torch.enable_grad}


def make_states(token_count, batch_size=2):
    """Return random keys and values with different head sizes."""
    return torch.randn(batch_size, 3, token_count, 4), torch.randn(batch_size, 3, token_count, 5)


@given(st.lists(st.sampled_from([1, 1, 70, "crop", "reorder", "inference", "gradient"]), max_size=12))
def test_cache_matches_dynamic_layer_and_never_modifies_returned_tensors(actions):
    """An integer action appends that many tokens, and the name of a grad mode appends two in that mode."""
    reference = DynamicLayer()
    preallocated = PreallocatedCacheLayer()
    returned_pairs = []
    for action in [3, *actions]:
        states = make_states(action if isinstance(action, int) else 2)
        for layer in (reference, preallocated):
            if action == "crop":
                layer.crop(-1)
            elif action == "reorder":
                layer.reorder_cache(torch.tensor([1, 1]))
            else:
                with GRAD_MODES.get(action, torch.no_grad)():
                    layer.update(*states)
        returned_pairs += [(preallocated.keys, reference.keys), (preallocated.values, reference.values)]
        assert preallocated.get_seq_length() == reference.get_seq_length()
    assert all(torch.equal(actual, expected) for actual, expected in returned_pairs)


@torch.no_grad()
def test_sliding_window_layer_matches_transformers_across_reallocations():
    reference = DynamicSlidingWindowLayer(6)
    reference.update(*make_states(2))
    preallocated = PreallocatedSlidingWindowLayer(reference)
    for step in range(150):
        states = make_states(1)
        reference.update(*states)
        if step == 100:
            preallocated.update(*states)
        else:
            for buffer, new_states in zip(preallocated.reserve_capacity(1), states, strict=True):
                buffer[:, :, preallocated.length] = new_states[:, :, 0]
            preallocated.commit_tokens(1)
        assert torch.equal(preallocated.keys, reference.keys)
        assert torch.equal(preallocated.values, reference.values)
        assert preallocated.get_seq_length() == reference.get_seq_length()


@torch.no_grad()
def test_update_appends_without_reallocating():
    layer = PreallocatedCacheLayer()
    first_keys, _ = layer.update(*make_states(5))
    second_keys, _ = layer.update(*make_states(1))
    assert first_keys.data_ptr() == second_keys.data_ptr()


@pytest.mark.parametrize("copy_layer", [copy.copy, copy.deepcopy])
@torch.no_grad()
def test_copy_does_not_share_spare_capacity(copy_layer):
    layer = PreallocatedCacheLayer()
    layer.update(*make_states(5))
    clone = copy_layer(layer)
    keys, values = make_states(1)
    layer.update(keys, values)
    clone.update(*make_states(1))
    assert torch.equal(layer.keys[:, :, 5:], keys)


@torch.no_grad()
def test_update_rejects_different_batch_size():
    layer = PreallocatedCacheLayer()
    layer.update(*make_states(5))
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        layer.update(*make_states(1, batch_size=1))
