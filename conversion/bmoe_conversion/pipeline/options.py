"""Validation and defaults of the keywords of `convert`."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from bmoe_conversion.allocation.layer_plan import EXPERT_RATES
from bmoe_conversion.allocation.targets import CompressionTarget
from bmoe_conversion.calibration.teacher import CalibrationConfig
from bmoe_conversion.checkpoint.source import Source
from bmoe_conversion.distillation.effort import MAX_TOKENS, Effort, parse_effort
from bmoe_conversion.utils.devices import DeviceOption
from bmoe_conversion.utils.modeling import get_top_k
from bmoe_conversion.utils.validation import check_integer_range, to_list
from bmoe_hf.modules.experts import MAX_EXPERTS

_MAX_UPCYCLED_EXPERTS = 1024
_DEFAULT_EFFORT = Effort(rounds=1)
_BUDGET_EFFORT = Effort(rounds=2)
#: Orbits also train their substrates and angles, which continue to improve for much longer than scales do.
_ORBIT_EFFORT = Effort(rounds=6)
_DEFAULT_CALIBRATION_TOKENS = 16384
#: The default is doubled for orbits, and for a budget if the average expert would receive fewer tokens than this.
_MIN_TOKENS_PER_EXPERT = 4096


@dataclass(frozen=True, kw_only=True)
class ConversionOptions:
    """The arguments of `convert`, which documents them.

    Raises:
        ValueError: If a value is out of range, or options conflict.
    """

    source: str | Path
    output_directory: Path
    target: CompressionTarget
    experts: int | None
    effort: int | str | None
    data: str | Path | Sequence[str | Path]
    columns: str | Sequence[str]
    calibration_tokens: int | None
    cache: str | Path | None
    seed: int
    revision: str | None
    trust_remote_code: bool
    push_to_hub: str | None
    public: bool
    device: DeviceOption

    def __post_init__(self) -> None:
        self._check_combinations()
        self._check_ranges()

    def _check_combinations(self) -> None:
        target = self.target
        size_options = {
            "size": target.size,
            "bits": target.bits,
            "ram": target.ram,
            "substrates or planes": target.substrates or target.planes,
        }
        given_names = [name for name, value in size_options.items() if value is not None]
        if len(given_names) > 1:
            raise ValueError(f"pass only one of {' and '.join(given_names)}")
        if target.context is not None and target.ram is None:
            raise ValueError(f"context={target.context} requires ram. Pass ram (for example '8GB') or omit context.")
        if self.public and self.push_to_hub is None:
            raise ValueError("public=True requires push_to_hub. Pass a repository or omit public.")
        if self.columns and not self.data:
            raise ValueError(f"columns={self.columns!r} requires data. Pass a table as data or omit columns.")
        if self.cache is not None and Path(self.cache).resolve().is_relative_to(self.output_directory.resolve()):
            raise ValueError(
                f"cache={self.cache} must be outside out={self.output_directory}, which holds only the model"
            )

    def _check_ranges(self) -> None:
        bits = self.target.bits
        if bits is not None and (type(bits) not in (int, float) or not 0 < bits < math.inf):
            raise ValueError(f"bits must be a positive number, got {bits!r}")
        check_integer_range("substrates", self.target.substrates, 1, MAX_EXPERTS)
        check_integer_range("experts", self.experts, 1, _MAX_UPCYCLED_EXPERTS)
        check_integer_range("planes", self.target.planes, EXPERT_RATES[0], EXPERT_RATES[-1])
        check_integer_range("context", self.target.context, 1, 2**24)
        check_integer_range("calibration_tokens", self.calibration_tokens, 1, MAX_TOKENS)
        check_integer_range("seed", self.seed, 0, 2**63 - 1)
        if self.effort is not None:
            parse_effort(self.effort)

    @property
    def _may_have_orbits(self) -> bool:
        return self.target.substrates is not None or self.experts is not None

    @property
    def distillation_effort(self) -> Effort:
        if self.effort is not None:
            return parse_effort(self.effort)
        if self._may_have_orbits:
            return _ORBIT_EFFORT
        return _BUDGET_EFFORT if self.target.has_budget else _DEFAULT_EFFORT

    def build_calibration_config(self, source: Source) -> CalibrationConfig:
        num_experts = max(config["num_experts"] for config in source.expert_configs.values())
        is_sparse = _DEFAULT_CALIBRATION_TOKENS * get_top_k(source.config) < _MIN_TOKENS_PER_EXPERT * num_experts
        needs_more_tokens = self._may_have_orbits or (self.target.has_budget and is_sparse)
        default_tokens = 2 * _DEFAULT_CALIBRATION_TOKENS if needs_more_tokens else _DEFAULT_CALIBRATION_TOKENS
        return CalibrationConfig(
            calibration_tokens=self.calibration_tokens or default_tokens,
            training_tokens=self.distillation_effort.tokens,
            data=to_list(self.data),
            columns=to_list(self.columns),
            seed=self.seed,
        )

    def get_recorded_options(self) -> dict[str, object]:
        """Return the options for the command in the model card. None marks a default."""
        return asdict(self.target) | {
            "experts": self.experts,
            "effort": self.effort,
            "calibration_tokens": self.calibration_tokens,
            "seed": self.seed or None,
        }
