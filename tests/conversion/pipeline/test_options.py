from unittest.mock import Mock

import pytest

import tiny
from bmoe_conversion import convert
from bmoe_conversion.pipeline import resource_plan


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"substrates": 5}, "substrates=5 .* 4 experts in a layer"),
        ({"substrates": 0}, "from 1 to"),
        ({"planes": 6}, "from 1 to 5"),
        ({"size": "1MB", "bits": 2}, "only one of size and bits"),
        ({"ram": "1GB", "planes": 2}, "only one of ram and"),
        ({"size": "small"}, "such as 400MB"),
        ({"bits": float("nan")}, "positive number"),
        ({"effort": "30m"}, "such as 30min"),
        ({"context": 512}, "context=512 requires ram"),
        ({"experts": 4}, "already has experts"),
        ({"calibration_tokens": 10**9}, "4,194,304"),
        ({"seed": -1}, "seed"),
        ({"columns": "text"}, "columns='text' requires data"),
    ],
)
def test_invalid_options_are_rejected(source_directory, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        convert(source_directory, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_cache_inside_the_output_directory_is_rejected(source_directory, tmp_path):
    with pytest.raises(ValueError, match="must be outside"):
        convert(source_directory, tmp_path / "out", cache=tmp_path / "out/cache")


@pytest.mark.parametrize(
    ("expert_count", "options", "expected_token_counts"),
    [
        (16, {}, (16384, 16384)),
        (8, {"bits": 3}, (16384, 32768)),
        (16, {"bits": 3}, (32768, 32768)),
        (8, {"substrates": 1}, (32768, 98304)),
    ],
)
def test_default_calibration_and_training_tokens(tmp_path, monkeypatch, expert_count, options, expected_token_counts):
    tiny.make_source_config(num_local_experts=expert_count).save_pretrained(tmp_path / "source")
    monkeypatch.setattr("bmoe_conversion.distillation.effort.ROUND_TOKENS", 16384)  # the tests use shorter rounds
    estimator_class = Mock(wraps=resource_plan._ResourceEstimator)
    monkeypatch.setattr(resource_plan, "_ResourceEstimator", estimator_class)
    convert(tmp_path / "source", tmp_path / "out", dry_run=True, **options)
    calibration = estimator_class.call_args.args[2]
    assert (calibration.calibration_tokens, calibration.training_tokens) == expected_token_counts
