"""The `effort` option: how long end-to-end distillation runs."""

import math
from dataclasses import dataclass

from bmoe_conversion.utils.validation import parse_quantity

MAX_TOKENS = 2**22
MAX_MINUTES = 7 * 24 * 60
#: Distillation evaluates the model after each round of this many tokens.
ROUND_TOKENS = 16384
#: The amount of text that is prepared for each minute of a time limit. Faster training repeats it.
_TOKENS_PER_MINUTE = 12288
_TOKENS_PER_UNIT = {"": 1, "k": 1000, "M": 1000**2}
_MINUTES_PER_UNIT = {"min": 1, "h": 60}


@dataclass(frozen=True, kw_only=True)
class Effort:
    """A number of rounds, or a time limit in `minutes`, in which case `rounds` only sets the amount of text."""

    rounds: int
    minutes: float | None = None

    @property
    def tokens(self) -> int:
        return self.rounds * ROUND_TOKENS


def count_steps_per_round(tokens_per_step: int) -> int:
    return math.ceil(ROUND_TOKENS / tokens_per_step)


def parse_effort(value: int | str) -> Effort:
    """Parse a token count, such as 200000 or "200k", or a duration, such as "30min" or "2h".

    Raises:
        ValueError: If `value` is malformed, or exceeds `MAX_TOKENS` or `MAX_MINUTES`.
    """
    number, unit = parse_quantity(value)
    if unit in _TOKENS_PER_UNIT:
        tokens = number * _TOKENS_PER_UNIT[unit]
        if tokens <= MAX_TOKENS:
            return Effort(rounds=math.ceil(tokens / ROUND_TOKENS))
    elif unit in _MINUTES_PER_UNIT:
        minutes = number * _MINUTES_PER_UNIT[unit]
        if minutes <= MAX_MINUTES:
            tokens = min(minutes * _TOKENS_PER_MINUTE, MAX_TOKENS)
            return Effort(rounds=math.ceil(tokens / ROUND_TOKENS), minutes=minutes)
    raise ValueError(
        f"effort must be up to {MAX_TOKENS:,} tokens, such as 200k or 1M, or up to a week, such as 30min or 2h; "
        f"got {value!r}"
    )
