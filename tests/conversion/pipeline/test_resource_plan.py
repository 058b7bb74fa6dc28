import shutil
from types import SimpleNamespace

import pytest
from transformers import MixtralConfig, Qwen3MoeConfig

from bmoe_conversion import convert
from bmoe_conversion.calibration import teacher
from bmoe_conversion.pipeline import resource_plan


@pytest.fixture
def plan_mixtral(tmp_path, monkeypatch):
    """A function that calls `convert` on only the config of Mixtral-8x7B, with the given free memory and disk space."""

    def call_convert(memory_gb, disk_gb=1000, layer_count=32, dry_run=True, **options):
        MixtralConfig(dtype="bfloat16", num_hidden_layers=layer_count).save_pretrained(tmp_path / "source")
        monkeypatch.setattr(resource_plan, "get_free_bytes", lambda device: memory_gb * 10**9)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=disk_gb * 10**9))
        return convert(tmp_path / "source", tmp_path / "out", dry_run=dry_run, **options)

    return call_convert


def test_plan_skips_whole_model_stages_that_do_not_fit(plan_mixtral, tmp_path):
    limited = plan_mixtral(memory_gb=16)
    assert round(limited.weights / 1e8) == 467
    assert limited.refusal is None
    assert [stage.name for stage in limited.stages if stage.left_out] == ["Sampling text"]
    assert "Sampling text is skipped" in limited.format_summary()
    assert "allenai/c4" in limited.format_summary()

    unlimited = plan_mixtral(memory_gb=200)
    assert not any(stage.left_out for stage in unlimited.stages)
    assert not unlimited.text
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize("options", [{"planes": 2}, {"substrates": 1}, {"size": 50_000}, {"bits": 100}], ids=str)
def test_planned_size_is_close_to_the_converted_size(source_directory, text_path, tmp_path, options):
    arguments = {"data": text_path, "calibration_tokens": 512, "effort": 0} | options
    plan = convert(source_directory, tmp_path / "out", dry_run=True, **arguments)
    converted_bytes = convert(source_directory, tmp_path / "out", **arguments).bytes
    assert converted_bytes == pytest.approx(plan.bytes, rel=0.03)


def test_memory_estimate_does_not_depend_on_the_layer_count(plan_mixtral):
    shallow = plan_mixtral(memory_gb=16, layer_count=2, data="text.txt", effort=0)
    deep = plan_mixtral(memory_gb=16, layer_count=32, data="text.txt", effort=0)
    assert shallow.memory_bytes == deep.memory_bytes < 12e9


@pytest.mark.parametrize(
    ("memory_gb", "disk_gb", "message"), [(4, 1000, "GB of memory, and 4.0 GB"), (16, 10, "GB of disk")]
)
def test_insufficient_resources_are_rejected_before_weights_are_read(plan_mixtral, memory_gb, disk_gb, message):
    with pytest.raises(ValueError, match=message):
        plan_mixtral(memory_gb, disk_gb, dry_run=False)


@pytest.mark.parametrize(
    ("memory_gb", "disk_gb", "suggestion"), [(16, 20, "it would fit with bits=2.3"), (4, 1000, "does not make it fit")]
)
def test_refusal_names_an_option_that_would_fit(plan_mixtral, memory_gb, disk_gb, suggestion):
    assert plan_mixtral(memory_gb, disk_gb).refusal.endswith(suggestion)


def test_qwen3_30b_is_planned_with_distillation_in_10_gigabytes(tmp_path, monkeypatch):
    Qwen3MoeConfig(num_hidden_layers=48, head_dim=128, dtype="bfloat16").save_pretrained(tmp_path / "source")
    monkeypatch.setattr(resource_plan, "get_free_bytes", lambda device: 9 * 10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**12))
    plan = convert(tmp_path / "source", tmp_path / "out", bits=2.3, dry_run=True)
    assert plan.refusal is None
    assert plan.memory_bytes < 10e9
    assert [stage.name for stage in plan.stages if stage.left_out] == ["Sampling text"]
    (choice,) = (choice for choice in plan.sizes if choice.bits == 2.3)
    assert choice.bytes == pytest.approx(plan.bytes)
    assert choice.bytes < choice.memory_bytes < choice.bytes + 2e9


def test_effort_that_exceeds_memory_is_rejected_before_sampling(source_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(resource_plan, "get_free_bytes", lambda device: 10**8)
    with pytest.raises(ValueError, match="it would fit with effort=16384"):
        convert(source_directory, tmp_path / "out", effort="4M")


def test_source_too_large_to_sample_uses_the_fallback_datasets(source_directory, text_path, tmp_path, monkeypatch):
    monkeypatch.setattr(resource_plan, "estimate_kv_cache_bytes", lambda config: 10**12)
    monkeypatch.delattr(teacher, "sample_windows")
    monkeypatch.setattr(resource_plan, "FALLBACK_DATASETS", [str(tmp_path / "missing.txt")])
    with pytest.raises(ValueError, match="pass --data"):
        convert(source_directory, tmp_path / "out")
    monkeypatch.setattr(resource_plan, "FALLBACK_DATASETS", [str(text_path)])
    assert convert(source_directory, tmp_path / "out", planes=5, effort=0).kl_divergence < 0.01


@pytest.mark.usefixtures("mock_gpus")
@pytest.mark.parametrize(
    ("device", "gpu_gb", "host_gb", "expected_device", "expected_text"),
    [
        ("auto", 200, 200, "cuda:0", "The host needs"),
        ("auto", 16, 16, "cuda:0", "The host needs"),
        ("auto", 16, 200, "cpu", "the 16.0 GB free on cuda:0 do not hold every stage"),
        ("cuda", 200, 4, "cuda:0", "of host memory, and 4.0 GB are free"),
    ],
)
def test_plan_budgets_gpu_and_host(tmp_path, monkeypatch, device, gpu_gb, host_gb, expected_device, expected_text):
    MixtralConfig(dtype="bfloat16", num_hidden_layers=16).save_pretrained(tmp_path / "source")
    free_bytes = {"cuda": gpu_gb * 10**9, "cpu": host_gb * 10**9}
    monkeypatch.setattr(resource_plan, "get_free_bytes", lambda device: free_bytes[device.type])
    monkeypatch.setattr(resource_plan, "measure_flops_per_second", lambda device: 1e12)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**12))
    plan = convert(tmp_path / "source", tmp_path / "out", device=device, dry_run=True)
    assert plan.device == expected_device
    assert expected_text in (plan.refusal or plan.format_summary())
