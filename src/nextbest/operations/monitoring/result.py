"""What `monitor` found, as figures and in sentences."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from nextbest.errors import counted
from nextbest.evaluation.result import Estimate, LimitUse, figure, span
from nextbest.files import strict_json
from nextbest.journal.format import CALLER, CONTROL, POLICY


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
    decisions_per_id: float = 1.0  # a one-step policy's arms count ids, but earn by the decision
    experiment_so_far: list[Point] = field(default_factory=list)
    promised: Estimate | None = None
    reward: Estimate | None = None  # as the policy earns it without --explore
    rewards: list[Point] = field(default_factory=list)  # as served, over the latest decisions
    limits: list[LimitUse] = field(default_factory=list)
    columns: dict[str, ColumnDrift] = field(default_factory=dict)
    minimize: bool = False

    def to_dict(self) -> dict[str, Any]:
        """Return it as `--json` prints it."""
        return dict(json.loads(strict_json(asdict(self))))


def findings(checked: Monitoring) -> list[str]:
    sentences = [reward(checked), experiment(checked), *map(limit, checked.limits)]
    decisions = counted(checked.decisions, "decision")
    size = f"Policy {checked.policy} is live. The journal holds {decisions}."
    return [size, *filter(None, sentences)]


def reward(checked: Monitoring) -> str | None:
    if checked.reward is None:
        return None
    promise = f" Its verdict promised {_shown(checked.promised)}." if checked.promised else ""
    return f"Where it does not explore, it earns {_shown(checked.reward)} an episode.{promise}"


def experiment(checked: Monitoring) -> str | None:
    if (lift := checked.experiment) is None:
        return None
    control = "your own rule" if checked.control == CALLER else f"policy {checked.control}"
    unit = "ids" if checked.decisions_per_id > 1 else "episodes"
    sizes = f"{checked.arms[POLICY].episodes:,} {unit} against {checked.arms[CONTROL].episodes:,}"
    if lift.low is None:
        return f"The test against {control} has too few episodes so far: {sizes}."
    sign = -lift.sign if checked.minimize else lift.sign
    standing = {1: "better than", -1: "worse than", 0: "not yet clearly apart from"}[sign]
    return f"It is {standing} the control, {control}: {_shown(lift, '+')} an episode, from {sizes}."


def limit(use: LimitUse) -> str:
    bound = f"at least {use.at_least:.4g}" if use.at_most is None else f"at most {use.at_most:.4g}"
    return f'The limit "{use.name}" is {bound}; the latest episodes are at {_shown(use.policy)}.'


def _shown(estimate: Estimate, sign: str = "") -> str:
    return f"{figure(estimate.value, estimate, sign)} ({span(estimate, sign)})"
