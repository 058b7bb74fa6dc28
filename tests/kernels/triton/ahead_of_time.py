"""Compile the kernels that the backend launches, without a GPU, and write their resource usage as JSON.

    python ahead_of_time.py ARCHITECTURE OUTPUT_PATH [WORKLOAD_PATTERN]

The tensors are on the meta device, so reading one on the host, which a CUDA graph cannot capture, fails here.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import triton
from benchmarks.shapes import SHAPES, TOKEN_COUNTS, BlockShape
from triton.backends.compiler import GPUTarget

from bmoe_kernels import Activation, Experts, Projection, Rotation, Substrates
from bmoe_kernels import triton as backend
from bmoe_kernels.layout import compute_packed_offsets, count_full_stages, count_tiles
from bmoe_kernels.trellis_layout import TABLE_HEADER_COLUMNS
from bmoe_kernels.triton import matmul, matvec


class FakeDriver:
    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


def make_empty_index(*shape):
    return torch.empty(shape, dtype=torch.int64)


def make_empty_substrates(levels, row_count, column_count, group_count=1):
    packed_weights = torch.empty(compute_packed_offsets(levels, row_count, column_count)[-1], dtype=torch.uint8)
    scales = torch.empty(len(levels), row_count, group_count)
    return Substrates(packed_weights, make_empty_index(len(levels), 2), scales)


def make_empty_trellis_substrates(substrate_count, row_count, column_count):
    packed_weights = torch.empty(substrate_count * row_count * column_count // 4, dtype=torch.uint8)
    table = make_empty_index(substrate_count, TABLE_HEADER_COLUMNS + count_tiles(row_count))
    return Substrates(packed_weights, table, torch.empty(substrate_count, row_count, 1))


def make_empty_block(shape, has_gain_and_bias=False, activation=Activation(), is_trellis=False, is_broadcast=False):  # noqa: B008
    levels = [3] * (1 if shape.has_orbits else shape.expert_count)

    def make_rotation(width):
        size = (shape.expert_count if shape.has_orbits else 1, count_full_stages(width), width // 2)
        angles = torch.empty(()).expand(size) if is_trellis or is_broadcast else torch.empty(size)
        return Rotation(angles, torch.empty(size, dtype=torch.uint8))

    def make_projection(row_count, column_count):
        phi = make_rotation(row_count) if shape.has_orbits else None
        vectors = torch.empty(shape.expert_count, row_count) if has_gain_and_bias else None
        if is_trellis:
            substrates = make_empty_trellis_substrates(len(levels), row_count, column_count)
        else:
            substrates = make_empty_substrates(levels, row_count, column_count)
        return Projection(substrates, phi, gain=vectors, bias=vectors)

    return Experts(
        substrate_of=make_empty_index(shape.expert_count),
        theta_in=make_rotation(shape.width),
        theta_hidden=make_rotation(shape.expert_width),
        gate=make_projection(shape.expert_width, shape.width),
        up=make_projection(shape.expert_width, shape.width),
        down=make_projection(shape.width, shape.expert_width),
        activation=activation,
    )


def run_inference(shape, token_count, block, dtype=torch.bfloat16):
    x = torch.empty(token_count, shape.width, dtype=dtype)
    routing_weights = torch.empty(token_count, shape.top_k, dtype=dtype)
    backend.experts(x, make_empty_index(token_count, shape.top_k), routing_weights, block)


def run_training(pair_count, column_count, theta, substrates, transposes):
    x = torch.empty(pair_count, column_count)
    grad_output = torch.empty(pair_count, substrates.scales.shape[1])
    row_offsets = make_empty_index(len(substrates.table) + 1)
    for transpose in transposes:
        backend.rotate(x, theta.angles, make_empty_index(pair_count), transpose)
        backend.rotate_backward(x, x, theta.angles, make_empty_index(pair_count), transpose)
    backend.multiply(x, substrates, row_offsets)
    backend.multiply_backward_input(grad_output, substrates, row_offsets, column_count)
    backend.multiply_backward_weight(grad_output, x, row_offsets)


def run_all(run, candidates, problem, device):
    """Run each candidate that is meant to fit on every GPU."""
    return [run(config) for config in candidates if config != matmul.MAXIMAL_CONFIG][-1]


def run_workloads():
    """Run each workload, and then yield its name."""
    # Granite's widths lie between those of the other shapes, so its kernels would only add compile time.
    shapes = {shape.name: shape for shape in SHAPES if shape.name != "Granite"}
    for shape in shapes.values():
        block = make_empty_block(shape)
        for token_count in TOKEN_COUNTS:
            run_inference(shape, token_count, block)
            yield f"{shape.name}, {token_count} tokens"
        pair_count = TOKEN_COUNTS[-1] * shape.top_k
        transposes = (True, False) if shape.has_orbits else (True,)
        run_training(pair_count, shape.width, block.theta_in, block.up.substrates, transposes)
        run_training(pair_count, shape.expert_width, block.theta_hidden, block.down.substrates, transposes)
        yield f"{shape.name}, training"

    # A loaded model has broadcast angles, here at the widest rows and with a rotation for each expert.
    for shape in (shapes["Mixtral"], shapes["paper"]):
        for token_count in (TOKEN_COUNTS[0], TOKEN_COUNTS[-1]):
            run_inference(shape, token_count, make_empty_block(shape, is_broadcast=True))
    yield "broadcast angles"

    # A trellis kernel has a branch for each rate and compiles slowly, so each appears once or twice.
    qwen_shape = shapes["Qwen3-30B"]
    run_inference(qwen_shape, 1, make_empty_block(qwen_shape, is_trellis=True))
    yield "trellis block"
    trellis_substrates = make_empty_trellis_substrates(1, 4096, 4096)
    for token_count in (TOKEN_COUNTS[0], TOKEN_COUNTS[-1]):
        backend.linear(torch.empty(token_count, 4096, dtype=torch.float16), trellis_substrates)
    backend.decode_trellis_rows(trellis_substrates, make_empty_index(3), 4096)
    yield "trellis backbone"
    states = torch.empty(8, dtype=torch.uint8)
    backend.search_trellis(torch.empty(8, 192), torch.empty(8, 16), make_empty_index(8), states, 128)
    yield "trellis search"

    with mock.patch.object(matvec, "run_fastest", run_all), mock.patch.object(matmul, "run_fastest", run_all):
        for token_count in (1, 256, 4096):
            run_inference(qwen_shape, token_count, make_empty_block(qwen_shape, is_trellis=True))
        backend.linear(torch.empty(1, 4096, dtype=torch.float16), trellis_substrates)
    yield "tuning candidates"

    for token_count in (TOKEN_COUNTS[0], TOKEN_COUNTS[-1]):
        mixed_substrates = make_empty_substrates([3, 9, 27], 512, 1024)
        backend.multiply(torch.empty(token_count, 1024), mixed_substrates, make_empty_index(4))
        yield f"mixed grids, {token_count} tokens"
        for levels, group_count in ((256, 1), (16, 64)):
            x = torch.empty(token_count, 4096, dtype=torch.float16)
            backend.linear(x, make_empty_substrates([levels], 4096, 4096, group_count))
        yield f"backbone, {token_count} tokens"
    backend.linear(torch.empty(1, 2048, dtype=torch.float16), make_empty_substrates([256], 4096, 2048))
    yield "fused linear layer"

    # A launch specializes an integer argument that equals 1 to a constant, which the interpreter does not.
    for shape, token_count in ((BlockShape("ones", 1, 1, 1, 1), 2), (BlockShape("odd", 7, 10, 3, 3, True), 1)):
        block = make_empty_block(shape, has_gain_and_bias=True, activation=Activation("gelu", 1.0, 7.0, 1.0))
        run_inference(shape, token_count, block, torch.float32)
    wide_block = make_empty_block(BlockShape("wide", 18432, 16, 1, 1))
    run_training(1, 18432, wide_block.theta_in, wide_block.up.substrates, [True])
    backend.dequantize_unscaled(wide_block.up.substrates, 18432)
    backend.pack_codes(torch.empty(20, 33, dtype=torch.uint8), 27)
    yield "edge cases"


def inspect_kernel(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    resources = {name: int(count) for name, count in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage)}
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "register_count": resources["REG"],
        "spilled_bytes": resources["STACK"] + resources["LOCAL"],
        "shared_bytes": kernel.metadata.shared,
        "dot_instructions": sorted(set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync|dp4a)\S*", ptx))),
        "has_async_copies": "cp.async" in ptx,
    }


def main():
    architecture, output_path, *patterns = sys.argv[1:]
    triton.runtime.driver.set_active(FakeDriver(int(architecture)))
    torch.set_default_device("meta")
    original_run = triton.JITFunction.run
    usage_by_hash = {}
    launches = []

    def defer_launch(function, *arguments, warmup, **options):
        launches.append(partial(original_run, function, *arguments, warmup=True, **options))

    def compile_and_inspect(launch):
        kernel = launch()
        if kernel.hash not in usage_by_hash:
            usage_by_hash[kernel.hash] = inspect_kernel(kernel)
        return usage_by_hash[kernel.hash]

    triton.JITFunction.run = defer_launch
    report = {}
    for workload in run_workloads():
        if all(re.search(pattern, workload) for pattern in patterns):
            report[workload] = list(map(compile_and_inspect, launches))
        launches.clear()
    Path(output_path).write_text(json.dumps(report))


if __name__ == "__main__":
    main()
