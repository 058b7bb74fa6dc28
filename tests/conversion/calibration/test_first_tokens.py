import pytest
import torch

import tiny
from bmoe_conversion.calibration.first_tokens import select_first_tokens
from bmoe_conversion.checkpoint.source import Source


@pytest.fixture
def source(source_directory):
    return Source(source_directory).open()


def test_first_tokens_include_frequent_tokens_and_span_the_vocabulary(source):
    windows = torch.arange(100, 116).repeat(2, 8)
    first_tokens = select_first_tokens(source, windows)
    assert first_tokens.shape == (32, 1)
    assert len(first_tokens.unique()) == 32
    assert first_tokens[:16, 0].tolist() == list(range(100, 116))
    assert first_tokens.max() > 0.9 * tiny.VOCAB_SIZE


def test_small_vocabulary_is_selected_whole(source):
    first_tokens = select_first_tokens(source, tiny.make_token_ids(32, 512))
    assert sorted(first_tokens[:, 0].tolist()) == list(range(tiny.VOCAB_SIZE))


def test_no_first_tokens_if_every_window_starts_with_bos(source):
    windows = tiny.make_token_ids(2, 64)
    windows[:, 0] = source.tokenizer.bos_token_id
    assert select_first_tokens(source, windows).shape == (0, 1)


def test_no_first_tokens_for_recurrent_layers(tmp_path):
    tiny.save_source(tmp_path, "qwen3_next")
    assert select_first_tokens(Source(tmp_path).open(), tiny.make_token_ids(2, 64)).shape == (0, 1)
