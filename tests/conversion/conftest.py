import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import tiny
from bmoe_conversion import convert
from bmoe_conversion.utils import devices
from bmoe_hf.modules.substrates import SubstrateBank


@pytest.fixture(scope="session")
def source_directory(tmp_path_factory):
    """A tiny sharded Mixtral with a tokenizer."""
    directory = tmp_path_factory.mktemp("source")
    tiny.save_source(directory, max_shard_size="100KB")
    return directory


@pytest.fixture(scope="session")
def text_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    lines = (f"Line {n}: {n * n} is {n} squared, café {'xyz' * (n % 4)}.\n" for n in range(300))
    path.write_text("".join(lines), "utf-8")
    return path


@pytest.fixture(scope="session")
def default_conversion(source_directory, tmp_path_factory):
    """The `Conversion` of the source with default options, calibrated on generated text."""
    return convert(source_directory, tmp_path_factory.mktemp("converted") / "model", calibration_tokens=1024)


@pytest.fixture(scope="session")
def pruned_model_directory(tmp_path_factory):
    """One layer of 64 x 64 trellis-coded experts with known rates. Expert 2 is half pruned, and expert 3 entirely."""
    model = tiny.make_butterfly_model(
        hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_substrates=4, num_planes=3, packed=True
    )
    for name, projection in model.model.layers[0].mlp.experts.projections().items():
        if name == "down":
            rates = torch.tensor([[1, 1, 1, 1], [2, 2, 2, 2], [2, 2, 2, 2], [0, 0, 0, 0]])
            stored_column_counts = torch.tensor([64, 64, 32, 0])
        else:
            rates = torch.tensor([[1, 1, 1, 1], [2, 2, 2, 2], [3, 3, 0, 0], [0, 0, 0, 0]])
            stored_column_counts = torch.tensor([64, 64, 64, 0])
        projection.substrates = SubstrateBank.create_trellis([27] * 4, 64, 64, stored_column_counts, rates, "cpu")
    directory = tmp_path_factory.mktemp("pruned")
    model.save_pretrained(directory)
    return directory


@pytest.fixture
def run_two_processes():
    """A function that runs Python with the given arguments in two single-threaded ranks, and returns their stdout."""

    def run_processes(*arguments):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = [*launcher, "--nproc-per-node=2", *arguments]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        return subprocess.run(command, env=environment, check=True, timeout=300, stdout=subprocess.PIPE).stdout

    return run_processes


@pytest.fixture
def mock_gpus(monkeypatch):
    """Makes device selection see two GPUs with 8 GB free. Nothing can be computed on them."""
    cuda = SimpleNamespace(is_available=lambda: True, device_count=lambda: 2, get_device_name=lambda device: "mock GPU")
    monkeypatch.setattr(devices, "torch", SimpleNamespace(cuda=cuda, device=torch.device))
    monkeypatch.setattr(devices, "get_free_bytes", lambda device: 8e9)
    monkeypatch.setenv("BMOE_BACKEND", "reference")
