import pytest
import torch

from bmoe_conversion import bench, convert, evaluate, finetune, pack, pretrain
from bmoe_conversion.utils.devices import resolve_device, select_device


def test_auto_without_gpu_is_cpu_and_estimates_nothing(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert select_device("auto", pytest.fail).format_message() == "Running on the CPU."


@pytest.mark.usefixtures("mock_gpus")
@pytest.mark.parametrize(
    ("device", "gigabytes", "message"),
    [
        ("auto", 7, "Running on cuda:0 (mock GPU)."),
        ("auto", 9, "Running on the CPU: cuda:0 has 8.0 GB free, and about 9.5 GB are needed."),
        ("cuda", 9, "Running on cuda:0 (mock GPU)."),
        (torch.device("cuda", 1), 1, "Running on cuda:1 (mock GPU)."),
        ("cpu", 1, "Running on the CPU."),
    ],
)
def test_only_auto_depends_on_free_memory(device, gigabytes, message):
    assert select_device(device, lambda: gigabytes * 1e9).format_message() == message


@pytest.mark.usefixtures("mock_gpus")
def test_auto_avoids_gpu_that_kernels_cannot_use(monkeypatch):
    monkeypatch.setenv("BMOE_BACKEND", "cpu")
    assert resolve_device("auto").format_message() == "Running on the CPU: BMOE_BACKEND is 'cpu'."
    assert resolve_device("cuda").device.type == "cuda"


@pytest.mark.usefixtures("mock_gpus")
def test_each_process_uses_gpu_of_its_local_rank(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert select_device("auto", pytest.fail).device == torch.device("cuda:1")
    with pytest.raises(ValueError, match="every process on one GPU"):
        resolve_device("cuda:0")


@pytest.mark.parametrize(("device", "message"), [("gpu", "must be 'auto', 'cpu'"), ("cuda:99", "CUDA device 99")])
def test_every_command_rejects_invalid_device_before_reading_files(device, message, tmp_path):
    out = tmp_path / "out"
    for function, arguments in ((convert, ["./no", out]), (pack, ["./no", out]), (bench, ["./no"])):
        with pytest.raises(ValueError, match=message):
            function(*arguments, device=device)
    for function, arguments in ((evaluate, ["./no"]), (finetune, ["./no", out]), (pretrain, [out])):
        with pytest.raises(ValueError, match=message):
            function(*arguments, data="./no", device=device)


@pytest.mark.usefixtures("mock_gpus")
@pytest.mark.parametrize(
    ("device", "config", "message"),
    [("cuda:1", None, "CUDA_VISIBLE_DEVICES"), ("cuda", {"training": {"use_cpu": True}}, "conflicts with use_cpu")],
)
def test_training_rejects_device_that_trainer_would_not_use(device, config, message, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(ValueError, match=message):
        pretrain(tmp_path / "out", data="./no", config=config, device=device)
