"""What `monitor` found."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from nextbest.evaluation.result import Estimate, LimitUse
from nextbest.files import strict_json

# Standard errors. A check is repeated every week, so a false alarm is held to 1 in 1,000.
ALARM = 3.1


@dataclass(frozen=True)
class Alert:
    kind: Literal["drift", "missing", "reward", "limit", "unchecked"]
    column: str | None
    message: str


@dataclass(frozen=True)
class ColumnDrift:
    """A feature in the latest decisions, beside what the policy learned from."""

    distance: float  # the largest gap between the two, as a share of rows
    missing: float
    was_missing: float
    bins: list[str]
    shares: list[float]
    was_shares: list[float]


@dataclass(frozen=True)
class ArmTotal:
    episodes: int
    reward: float | None  # the mean of an episode
    waiting: int  # episodes that are left out, since a decision has no reward yet


@dataclass(frozen=True)
class Point:
    """An estimate, as of a decision's time."""

    time: str
    estimate: Estimate


@dataclass(frozen=True)
class Monitoring:
    policy: str
    time: str
    decisions: int = 0  # in the whole journal
    alerts: list[Alert] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what needs no action
    experiment: Estimate | None = None  # policy less control, per episode
    control: str | None = None
    arms: dict[str, ArmTotal] = field(default_factory=dict)
    experiment_so_far: list[Point] = field(default_factory=list)
    promised: Estimate | None = None
    reward: Estimate | None = None  # as the policy earns it without --explore
    rewards: list[Point] = field(default_factory=list)  # as served, over the latest decisions
    limits: list[LimitUse] = field(default_factory=list)
    columns: dict[str, ColumnDrift] = field(default_factory=dict)
    minimize: bool = False

    def to_dict(self) -> dict[str, Any]:
        """As `--json` prints it."""
        return dict(json.loads(strict_json(asdict(self))))
