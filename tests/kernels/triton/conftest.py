"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter, with every memory access checked."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from operands import map_tensors

REPOSITORY_ROOT = Path(__file__).parents[3]

if importlib.util.find_spec("triton") is None:
    collect_ignore_glob = ["test_*.py"]
elif not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    # PyTorch may already have imported Triton, whose standard library was then defined for the compiler.
    for module_name in ("triton.language.standard", "triton.language"):
        if module_name in sys.modules:
            importlib.reload(sys.modules[module_name])


@pytest.fixture(scope="session", autouse=True)
def compiler_processes(request, tmp_path_factory):
    """By architecture, a compiling process and the path of its report. They run concurrently with the other tests."""
    output_directory = tmp_path_factory.mktemp("compilations")
    import_paths = [str(REPOSITORY_ROOT), str(REPOSITORY_ROOT / "kernels"), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(filter(None, import_paths))}
    processes = {}
    if any("reports" in getattr(item, "fixturenames", ()) for item in request.session.items):
        for architecture in (80, 87, 90):
            report_path = output_directory / f"{architecture}.json"
            command = [sys.executable, Path(__file__).with_name("ahead_of_time.py"), str(architecture), report_path]
            with report_path.with_suffix(".log").open("w") as log:
                processes[architecture] = (subprocess.Popen(command, env=environment, stderr=log), report_path)
    yield processes
    for process, _ in processes.values():
        process.kill()
        process.wait()


class AccessChecker:
    """Detects out-of-bounds accesses and write races. The interpreter reads any address and runs programs serially."""

    #: If set, only this many programs run, from the end of each launch.
    max_program_count = None

    def begin_launch(self, arguments, program_count):
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.is_contiguous() for tensor in tensors)
        self.starts = np.array([[tensor.data_ptr()] for tensor in tensors], np.uint64)
        self.ends = np.array([[tensor.data_ptr() + tensor.nbytes] for tensor in tensors], np.uint64)
        self.stored_addresses = []
        self.skipped_program_count = max(program_count - (self.max_program_count or program_count), 0)

    def check_access(self, pointers, mask, is_store):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        is_in_bounds = (self.starts <= addresses) & (addresses < self.ends)
        assert is_in_bounds.any(axis=0).all(), "an access is outside the kernel's tensors"
        if is_store:
            self.stored_addresses.append(addresses)

    def end_launch(self):
        addresses = np.concatenate([np.empty(0, np.uint64), *self.stored_addresses])
        assert len(np.unique(addresses)) == len(addresses), "two stores race for one address"


@pytest.fixture(autouse=True)
def access_checker(monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    monkeypatch.setenv("BMOE_BACKEND", "triton")
    checker = AccessChecker()
    original_run = InterpretedFunction.run
    original_set_grid_index = InterpreterBuilder.set_grid_idx

    def run_with_checks(kernel, *arguments, grid, **options):
        checker.begin_launch(arguments, grid[0])
        with np.errstate(all="ignore"):
            original_run(kernel, *arguments, grid=(grid[0] - checker.skipped_program_count,), **options)
        checker.end_launch()

    def set_shifted_grid_index(builder, x, y, z):
        original_set_grid_index(builder, x, y, z)
        builder.grid_idx = (x + checker.skipped_program_count, y, z)

    def patch_access(method_name, pointer_argument, mask_argument, is_store=False):
        original_access = getattr(InterpreterBuilder, method_name)

        def access_with_check(builder, *arguments):
            checker.check_access(arguments[pointer_argument], arguments[mask_argument], is_store)
            return original_access(builder, *arguments)

        monkeypatch.setattr(InterpreterBuilder, method_name, access_with_check)

    monkeypatch.setattr(InterpretedFunction, "run", run_with_checks)
    monkeypatch.setattr(InterpreterBuilder, "set_grid_idx", set_shifted_grid_index)
    patch_access("create_masked_load", pointer_argument=0, mask_argument=1)
    patch_access("create_masked_store", pointer_argument=0, mask_argument=2, is_store=True)
    patch_access("create_atomic_rmw", pointer_argument=1, mask_argument=3)
    return checker


@pytest.fixture(autouse=True)
def first_use_settings(request, monkeypatch):
    """Tests compare with the reference themselves, and force configurations. Only those that ask check or tune."""
    from bmoe_kernels.triton import tuning, verification

    for name in ("_is_valid_by_operands", "_verified_configurations", "_failure_messages", "_reported_failures"):
        monkeypatch.setattr(verification, name, type(getattr(verification, name))())
    monkeypatch.setattr(tuning, "_choices", {})
    monkeypatch.setenv("BMOE_AUTOTUNE", "0")
    if "verification" not in request.fixturenames:
        monkeypatch.setattr(verification, "should_verify", lambda device: False)


@pytest.fixture
def verification():
    """Enables the first-use check, and returns its module."""
    from bmoe_kernels.triton import verification

    return verification


@pytest.fixture
def device():
    """The last GPU, which is not the current device if there are several."""
    return torch.device(f"cuda:{torch.cuda.device_count() - 1}" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def on_device(device):
    """A decorator that moves a function's operands to `device`, and its result back to the CPU."""

    def wrap_function(function):
        return lambda *operands: function(*map_tensors(lambda tensor: tensor.to(device), operands)).cpu()

    return wrap_function


@pytest.fixture
def multi_row_programs(monkeypatch):
    """Selects the row kernels' configuration for thousands of rows, which would be too slow to interpret."""
    monkeypatch.setattr("bmoe_kernels.triton.row_transform.MAX_LATENCY_BOUND_ROWS", 0)


@pytest.fixture
def select_path(monkeypatch):
    """A function that forces blocks and linear layers onto one path: "matmul", "matvec" or "fused matvec"."""

    def patch_thresholds(path):
        monkeypatch.setattr("bmoe_kernels.triton.block.should_sort_pairs", lambda *operands: path == "matmul")
        monkeypatch.setattr("bmoe_kernels.triton.backend.MAX_MATVEC_ROWS", 0 if path == "matmul" else sys.maxsize)
        # Several tiles per program need fewer programs, which the interpreter runs faster, and cover the edge masks.
        from bmoe_kernels.triton import matvec

        config = matvec.MatvecConfig(row_tiles=4, column_tiles=4, warp_count=4, fuse_input=path == "fused matvec")
        monkeypatch.setattr(matvec, "select_matvec_config", lambda *sizes: config)

    return patch_thresholds


@pytest.fixture(params=["matmul", "matvec", "fused matvec"])
def every_path(request, select_path):
    select_path(request.param)
