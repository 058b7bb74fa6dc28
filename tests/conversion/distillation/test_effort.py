from bmoe_conversion.distillation.effort import parse_effort


def test_parse_effort_accepts_durations_and_rounds_tokens_up():
    assert parse_effort("1.5h").minutes == 90
    assert parse_effort(0).rounds == 0
    assert 200_000 <= parse_effort("200k").tokens < 200_000 + parse_effort(1).tokens
