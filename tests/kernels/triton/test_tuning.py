import pytest
import torch

import bmoe_kernels
from bmoe_kernels import reference
from operands import ROTATIONS, compute_relative_error, make_random_experts, make_random_routing

CANDIDATES = ("default", "fast", "broken")
CPU = torch.device("cpu")


@pytest.fixture
def tuning(monkeypatch, tmp_path):
    from bmoe_kernels.triton import tuning

    monkeypatch.delenv("BMOE_AUTOTUNE")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    return tuning


@pytest.fixture
def seconds_by_config(tuning, monkeypatch):
    """Mocks a GPU on which a call takes the time in this dict, and fails for a configuration that is not in it."""
    seconds = {"default": 2.0, "fast": 1.0}
    monkeypatch.setattr(tuning, "_get_device_name", lambda device: "mock GPU")
    monkeypatch.setattr(tuning, "_measure_seconds", lambda run, device: seconds[run()])
    return seconds


@pytest.fixture
def select_config(tuning, seconds_by_config):
    return lambda problem=1: tuning.run_fastest(str, CANDIDATES, problem, CPU)


def test_fastest_config_is_cached_on_disk_by_problem_and_gpu(tuning, select_config, seconds_by_config, monkeypatch):
    assert select_config() == "fast"
    seconds_by_config["fast"] = 1.99  # within the noise
    tuning._choices.clear()
    assert select_config() == "fast"
    assert select_config(problem=2) == "default"
    tuning._choices.clear()
    monkeypatch.setattr(tuning, "_get_device_name", lambda device: "another GPU")
    assert select_config() == "default"


@pytest.mark.parametrize("content", [b"", b"3", b"-1", b"\xff"])
def test_corrupted_cache_is_tuned_again(tuning, select_config, tmp_path, content):
    select_config()
    (path,) = (tmp_path / "bmoe-tuning").iterdir()
    path.write_bytes(content)
    tuning._choices.clear()
    assert select_config() == "fast"
    assert path.read_text() == "1"


def test_unwritable_cache_is_ignored(select_config, tmp_path):
    (tmp_path / "bmoe-tuning").touch()
    assert select_config() == "fast"


def test_default_is_used_during_graph_capture_and_when_disabled(tuning, select_config, monkeypatch):
    with monkeypatch.context() as context:
        context.setattr(tuning, "is_capturing_graph", lambda device: True)
        assert select_config() == "default"
    assert select_config() == "fast"
    with monkeypatch.context() as context:
        context.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
        assert select_config() == "default"
    monkeypatch.setenv("BMOE_AUTOTUNE", "0")
    assert select_config() == "default"


@pytest.mark.parametrize("token_count", [1, 2], ids=["matvec", "matmul"])
def test_every_candidate_of_block_matches_reference(on_device, monkeypatch, token_count):
    def run_all(run, candidates, problem, device):
        first_result, *other_results = map(run, candidates)
        assert other_results
        assert all(compute_relative_error(result, first_result) < 2e-6 for result in other_results)
        return first_result

    for module_name in ("matmul", "matvec"):
        monkeypatch.setattr(f"bmoe_kernels.triton.{module_name}.run_fastest", run_all)
    block = make_random_experts(2, 16, 16, rotations=dict.fromkeys(ROTATIONS, "none"), gated=False)
    operands = (torch.randn(token_count, 16), *make_random_routing(token_count, 2, 2), block)
    assert compute_relative_error(on_device(bmoe_kernels.experts)(*operands), reference.experts(*operands)) < 1e-5


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")
def test_gpu_timer_selects_less_work(tuning, device):
    def multiply_matrices(size):
        matrix = torch.ones(size, size, device=device)
        return matrix @ matrix

    assert len(tuning.run_fastest(multiply_matrices, (4096, 64), "size", device)) == 64
