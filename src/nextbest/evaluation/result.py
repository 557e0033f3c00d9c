"""The result of judging a policy."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval. A figure that the log cannot give is None."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Evaluation:
    verdict: Literal["better", "worse", "unclear"] = "unclear"
    logged: Estimate = Estimate()
    policy: Estimate = Estimate()
    lift: Estimate = Estimate()
    estimator: str | None = None
    estimates: dict[str, Estimate] = field(default_factory=dict)
    episodes: int = 0
    effective_sample_size: float | None = None
    warnings: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """As `--json` prints it."""
        return asdict(self)
