import os
import time
from functools import partial
from itertools import chain
from pathlib import Path

import pytest
import torch


@pytest.fixture(autouse=True)
def add_repository_to_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3])


def test_failing_jobs_do_not_lose_other_rows():
    from benchmarks.gpu.jobs import Row, run_jobs

    jobs = {
        "raises": partial(map, int, ["x"]),
        "passes": partial(chain, [Row("warm-up"), None, Row("measurement")]),
        "exits": partial(map, os._exit, [1]),
    }
    rows = [(row.name, row.note[:10], row.is_failure) for row in run_jobs(jobs, 120, 120)]
    assert rows == [
        ("raises", "ValueError", True),
        ("warm-up", "", False),
        ("exits", "the proces", True),
        ("measurement", "", False),
    ]
    (row,) = run_jobs({"sleeps": partial(map, time.sleep, [60])}, 0.1, 0.1)
    assert row == Row("sleeps", note="timed out", is_failure=True)


def test_table_joins_rows_of_same_name():
    from benchmarks.gpu.check import format_table
    from benchmarks.gpu.jobs import Row

    rows = [Row("step", 0.001), Row("tests", note="a|b", is_failure=True), Row("step", baseline_seconds=0.003)]
    assert format_table(rows).splitlines()[2:] == [
        "| step | 1.000 | 3.000 | 3.00x |  |",
        r"| tests |  |  |  | **failed**: a\|b |",
    ]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")
def test_model_jobs_fill_one_table(tmp_path, monkeypatch, device):
    from benchmarks.gpu import whole_model
    from benchmarks.gpu.check import format_table
    from benchmarks.shapes import BlockShape

    monkeypatch.setattr(whole_model, "_CALL_COUNT", 1)
    size = whole_model.ModelSize(
        block=BlockShape("tiny", 32, 32, 2, 1),
        layer_count=1,
        head_count=2,
        vocab_size=64,
        token_count=8,
        new_token_count=4,
        converted_layer_count=1,
        calibration_tokens=512,
    )
    rows = []
    for job in (whole_model.measure_converted_model, whole_model.measure_source_model):
        first_item, *job_rows = job(size, device)
        assert first_item is None
        rows += job_rows
    _, conversion_row = whole_model.measure_conversion(size, device, tmp_path)
    _, _, *model_lines, conversion_line = format_table([*rows, conversion_row]).splitlines()
    assert [line.split(" | ")[3][-1] for line in model_lines] == ["x"] * 3
    assert "KL divergence 0.0" in conversion_line


def test_check_requires_gpu(monkeypatch, capsys):
    from benchmarks.gpu.check import main

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        main([])
    assert "no CUDA device" in capsys.readouterr().err
