import pytest
import torch

from bmoe_conversion.calibration import prompts, sampling
from bmoe_conversion.calibration.sampling import load_int8_model, sample_windows
from bmoe_conversion.checkpoint.resume_store import ResumeStore
from bmoe_conversion.checkpoint.source import Source
from bmoe_conversion.utils.progress import Progress


@pytest.fixture
def source(source_directory):
    return Source(source_directory).open()


@pytest.fixture
def generate_windows(source, tmp_path_factory):
    progress = Progress(enabled=False)
    with torch.no_grad():
        model = load_int8_model(source, progress)

    def sample_with_new_store(window_count, length):
        store = ResumeStore(tmp_path_factory.mktemp("store"))
        return sample_windows(
            model, source.tokenizer, window_count=window_count, length=length, seed=0, store=store, progress=progress
        )

    return sample_with_new_store


def test_each_window_joins_sequences_from_several_prompt_categories(source, generate_windows):
    windows = generate_windows(window_count=3, length=256)
    assert windows.shape == (3, 256)
    categories = prompts.PROSE, prompts.CHAT, prompts.CODE, prompts.MATHEMATICS, prompts.LANGUAGES
    texts = source.tokenizer.batch_decode(windows.view(6, 128)[:5])
    assert all(category[0] in text for category, text in zip(categories, texts, strict=True))
    assert "<|user|>" in texts[1]


def test_sampled_windows_do_not_depend_on_the_kv_cache_or_window_count(generate_windows, monkeypatch):
    expected = generate_windows(window_count=3, length=131)
    assert expected.shape == (3, 131)
    monkeypatch.setattr(sampling, "_create_kv_cache", lambda model: None)
    assert torch.equal(generate_windows(window_count=5, length=131)[:3], expected)
