import json
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from bmoe_conversion import convert, evaluate
from bmoe_conversion.distillation import trainer
from bmoe_conversion.distillation.memory import DistillationMode
from bmoe_conversion.distillation.trainer import Distiller
from bmoe_conversion.pipeline import resource_plan
from bmoe_conversion.utils.metrics import Scores


@pytest.fixture
def convert_source(source_directory, text_path, tmp_path_factory):
    def convert_to_new_directory(**options):
        return convert(
            source_directory, tmp_path_factory.mktemp("out"), data=text_path, calibration_tokens=1024, **options
        )

    return convert_to_new_directory


def read_shards(conversion):
    return [path.read_bytes() for path in sorted(conversion.out.glob("*.safetensors"))]


@pytest.mark.parametrize("target", [{"planes": 1}, {"substrates": 1}])
def test_more_effort_reduces_the_divergence_of_the_saved_model(convert_source, source_directory, text_path, target):
    untrained, short, long = (convert_source(effort=effort, **target) for effort in (0, 4096, 12288))
    assert untrained.kl_divergence >= short.kl_divergence >= long.kl_divergence
    untrained_scores = evaluate(untrained.out, text_path, source_directory)
    assert evaluate(long.out, text_path, source_directory).kl_divergence < untrained_scores.kl_divergence
    assert len({path.stat().st_mode for path in long.out.glob("model*")}) == 1


@pytest.mark.parametrize(
    ("token_count", "divergence", "expected"),
    [
        (1020, 0.9, True),
        (1020, 1.08, True),
        (1020, 1.1, False),
        (100_000, 1.02, False),
        (16, 1.11, False),
        (1020, float("nan"), False),
    ],
)
def test_round_is_rejected_only_if_the_divergence_increases_significantly(token_count, divergence, expected):
    scores = Scores(tokens=token_count, perplexity=5.0, kl_divergence=divergence)
    assert trainer.is_round_accepted(scores, lowest_divergence=1.0) is expected


@pytest.mark.parametrize("learning_rate", [30.0, 1e30])
def test_diverged_training_leaves_the_quantized_model_unchanged(convert_source, monkeypatch, learning_rate):
    monkeypatch.setattr(trainer, "_BASE_LEARNING_RATE", learning_rate)
    monkeypatch.setattr(trainer, "_MAX_LEARNING_RATE", learning_rate)
    expected = read_shards(convert_source(effort=0, planes=1))
    assert expected
    assert read_shards(convert_source(effort=1, planes=1)) == expected


@pytest.mark.parametrize(("effort", "expected_step_count"), [("1min", 8), ("2min", 12), ("2.1min", 16)])
def test_effort_in_minutes_stops_after_the_first_round_that_reaches_the_limit(
    convert_source, monkeypatch, effort, expected_step_count
):
    # A round is four steps, and on the trainer's fake clock each step takes ten seconds.
    step_count = 0
    run_step = Distiller.run_step

    def run_counted_step(distiller):
        nonlocal step_count
        step_count += 1
        run_step(distiller)

    monkeypatch.setattr(Distiller, "run_step", run_counted_step)
    monkeypatch.setattr(trainer, "time", SimpleNamespace(monotonic=lambda: 1000.0 + 10 * step_count))
    result = convert_source(effort=effort, planes=1)
    assert step_count == expected_step_count
    assert result.kl_divergence < convert_source(effort=0, planes=1).kl_divergence


def test_distillation_is_skipped_with_a_note_if_memory_is_insufficient(convert_source, monkeypatch):
    # Free memory drops after planning, which would otherwise reject the conversion.
    monkeypatch.setattr(resource_plan, "get_free_bytes", Mock(side_effect=[10**12, 1000]))
    monkeypatch.delattr("bmoe_conversion.pipeline.convert.distill_model")
    assert "distillation was skipped" in convert_source(planes=1).notes[0]


@pytest.mark.parametrize("target", [{"planes": 1}, {"substrates": 1}])
def test_low_memory_mode_recomputes_layers_and_trains_as_well(convert_source, monkeypatch, target):
    untrained = convert_source(effort=0, **target).kl_divergence
    fast_gain = untrained - convert_source(effort=1, **target).kl_divergence
    monkeypatch.setattr(resource_plan, "select_distillation_mode", lambda *arguments: DistillationMode.LOW_MEMORY)
    monkeypatch.setattr(trainer, "run_with_checkpointing", Mock(wraps=trainer.run_with_checkpointing))
    assert untrained - convert_source(effort=1, **target).kl_divergence > 0.8 * fast_gain > 0
    assert trainer.run_with_checkpointing.called


def test_two_processes_write_one_distilled_model(
    convert_source, run_two_processes, source_directory, text_path, tmp_path
):
    untrained = convert_source(effort=0, planes=1)
    options = ["--data", text_path, "--calibration-tokens", "1024", "--planes", "1", "--json"]
    stdout = run_two_processes("-m", "bmoe_cli", "convert", source_directory, tmp_path / "out", *options)
    assert json.loads(stdout)["kl_divergence"] < 0.95 * untrained.kl_divergence
    untrained_scores = evaluate(untrained.out, text_path, source_directory)
    assert evaluate(tmp_path / "out", text_path, source_directory).kl_divergence < untrained_scores.kl_divergence
