import json
import operator
import re
from pathlib import Path

import pytest
import torch

from bmoe_kernels.layout import BITS_PER_CODE

pytestmark = pytest.mark.ahead_of_time

#: The limit per program on sm_86 and sm_89, which is lower than on the architectures compiled for.
MAX_SHARED_BYTES = 99 * 1024
PTX_OPERATORS = {
    "shr": operator.rshift,
    "shl": operator.lshift,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "add": operator.add,
    "mov": operator.pos,
}


@pytest.fixture(scope="module")
def reports(compiler_processes):
    reports = {}
    for architecture, (process, report_path) in compiler_processes.items():
        assert process.wait() == 0, report_path.with_suffix(".log").read_text()
        reports[architecture] = json.loads(report_path.read_text())
    return reports


@pytest.fixture(params=[80, 87, 90], ids="sm_{}".format)
def report(request, reports):
    """By workload, the resource usage of each kernel that it launches."""
    return reports[request.param]


def find_launches(report, kernel_name=None, workload_suffix=""):
    launches = [
        kernel | {"workload": workload}
        for workload, kernels in report.items()
        for kernel in kernels
        if kernel_name in (None, kernel["name"]) and workload.endswith(workload_suffix)
    ]
    assert launches
    return launches


def test_every_kernel_is_compiled(report):
    import bmoe_kernels

    sources = "".join(path.read_text() for path in (Path(bmoe_kernels.__file__).parent / "triton").glob("*.py"))
    defined_names = set(re.findall(r"@triton\.jit.*\ndef (\w+_kernel)\(", sources))
    assert {kernel["name"] for kernel in find_launches(report)} == defined_names


def test_no_kernel_spills_registers(report):
    assert not [kernel for kernel in find_launches(report) if kernel["spilled_bytes"]]


def test_every_kernel_fits_in_shared_memory(report):
    assert not [kernel for kernel in find_launches(report) if kernel["shared_bytes"] > MAX_SHARED_BYTES]


@pytest.mark.parametrize(
    ("kernel_name", "pattern"),
    [
        ("matmul_kernel", r"mma.*\.s8\.s8"),
        ("input_gradient_kernel", r"mma.*\.bf16\.bf16"),
        ("weight_gradient_kernel", r"mma.*\.bf16\.bf16"),
        ("matvec_kernel", "dp4a"),
    ],
)
def test_products_use_hardware_dot_instructions(report, kernel_name, pattern):
    for kernel in find_launches(report, kernel_name):
        assert kernel["dot_instructions"], kernel
        assert all(re.search(pattern, instruction) for instruction in kernel["dot_instructions"]), kernel


def test_large_batches_use_wgmma_on_sm_90(reports):
    for kernel in find_launches(reports[90], "matmul_kernel", "4096 tokens"):
        assert kernel["dot_instructions"][0].startswith("wgmma"), kernel


def test_matmul_copies_weights_asynchronously(report):
    assert all(kernel["has_async_copies"] for kernel in find_launches(report, "matmul_kernel", "Mixtral, 16 tokens"))


@pytest.mark.parametrize(
    ("shape_name", "expected_counts"),
    [("Mixtral", [4, 6, 6, 6]), ("Qwen3-30B", [2, 4, 6, 6]), ("paper", [4, 7, 7, 7])],
)
def test_block_launch_count(report, shape_name, expected_counts):
    counts = [len(report[f"{shape_name}, {token_count} tokens"]) for token_count in (1, 16, 256, 4096)]
    assert counts == expected_counts


def test_trellis_block_decodes_in_two_launches(report):
    assert len(report["trellis block"]) == 2


def test_fused_linear_layer_is_one_launch(report):
    assert len(report["fused linear layer"]) == 1


def evaluate_ptx(ptx, registers):
    """Return register $0 after the instructions of `ptx`, which starts with one declaration."""
    for line in ptx.split(";")[1:-1]:
        opcode, _, destination, *sources = re.findall(r"[$\w]+", line)
        values = [registers[source] if source in registers else int(source, 0) for source in sources]
        registers[destination] = PTX_OPERATORS[opcode](*values) & 0xFFFFFFFF
    return registers["$0"]


@pytest.mark.parametrize(("levels", "bits"), BITS_PER_CODE.items())
@pytest.mark.parametrize("centered", [False, True])
def test_unpack_ptx_extracts_codes(levels, bits, centered):
    """The interpreter does not run inline assembly, so this test evaluates it."""
    from bmoe_kernels.triton.packing import _make_unpack_ptx

    codes = torch.randint(levels, (4, 4096, 4))
    zero_point = levels // 2 if centered else 0
    byte_shifts = 8 * torch.arange(4)
    packed_codes = sum(codes[quad] << quad * bits for quad in range(4))
    vectors = [((packed_codes >> 8 * vector & 255) << byte_shifts).sum(dim=1) for vector in range(bits // 2)]
    for quad in range(4):
        registers = {"$1": vectors[quad * bits // 8], "$2": vectors[(quad * bits + bits - 1) // 8]}
        words = evaluate_ptx(_make_unpack_ptx(quad * bits % 8, bits, zero_point), registers)
        assert torch.equal((words[:, None] >> byte_shifts).to(torch.int8), (codes[quad] - zero_point).to(torch.int8))
