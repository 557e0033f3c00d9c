"""The result of judging a policy."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from nextbest.files import strict_json

Verdict = Literal["better", "worse", "unclear"]


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval. A figure that the log cannot give is None."""

    value: float | None = None
    low: float | None = None
    high: float | None = None

    @property
    def sign(self) -> int:
        """1 if the whole interval is above 0, -1 if it is below, and otherwise 0."""
        if self.low is None or self.high is None:
            return 0
        return (self.low > 0) - (self.high < 0)

    def times(self, sign: int) -> "Estimate":
        """As it is, or turned over for a sign of -1."""
        if sign > 0:
            return self
        return Estimate(*(None if x is None else 0 - x for x in (self.value, self.high, self.low)))


@dataclass(frozen=True)
class Effect:
    """What the policy does to one outcome, per episode."""

    logged: Estimate
    policy: Estimate
    lift: Estimate

    def times(self, sign: int) -> "Effect":
        return Effect(self.logged.times(sign), self.policy.times(sign), self.lift.times(sign))


@dataclass(frozen=True)
class LimitUse:
    """How much of a limit is used in an episode, undiscounted, or the ratio that it is on."""

    name: str
    logged: Estimate
    policy: Estimate
    holds: bool | None  # None where the interval reaches both sides, as it does when a limit binds
    at_most: float | None = None
    at_least: float | None = None
    price: float | None = None  # what one more unit of it would earn, if the run has a price on it
    note: str = ""  # the price in plain words


@dataclass(frozen=True)
class CurvePoint:
    """What one level of the first limit would gain."""

    spend: float
    lift: Estimate
    random: Estimate = Estimate()  # the lift if the same actions went to rows picked at random


@dataclass(frozen=True)
class OverSingle:
    """The policy, set against the best action that is the same for everyone."""

    action: str
    lift: Estimate
    verdict: Verdict
    reason: str


@dataclass(frozen=True)
class Balance:
    """How far a recorded column went with the action."""

    column: str
    odds: float  # the most that it moved the odds of an action, to set beside `breaks_at`
    before: float  # the largest standardised difference in it between actions
    after: float  # the same, weighted by the estimated propensities


@dataclass(frozen=True)
class Evaluation:
    """Values are mean discounted returns of an episode."""

    verdict: Verdict = "unclear"
    logged: Estimate = Estimate()
    policy: Estimate = Estimate()
    lift: Estimate = Estimate()  # over `against` if there is one, and otherwise over `logged`
    estimator: str | None = None
    estimates: dict[str, Estimate] = field(default_factory=dict)
    episodes: int = 0
    effective_sample_size: float | None = None
    warnings: list[str] = field(default_factory=list)
    reason: str = ""  # for the verdict, in plain words
    more_episodes: int | None = None  # roughly how many would settle an unclear verdict
    against: Estimate | None = None
    unsupported: float | None = None  # the share of decisions that leave what the log tried
    propensities: Literal["logged", "estimated"] | None = None
    gamma: float | None = None
    assumptions: list[str] = field(default_factory=list)
    minimize: bool = False  # whether a negative lift is the better one
    metrics: dict[str, Effect] = field(default_factory=dict)
    over: str = "the old rule"  # what the lift is taken over
    single: OverSingle | None = None
    proviso: str = ""  # what the verdict takes on trust, where nobody logged a coin's toss
    hidden_bias: float | None = None  # the odds that the intervals allow for
    breaks_at: float | None = None  # the least such odds that make the verdict unclear
    balance: list[Balance] = field(default_factory=list)  # the strongest column first
    limits: list[LimitUse] = field(default_factory=list)
    curve: list[CurvePoint] = field(default_factory=list)

    @property
    def is_provisional(self) -> bool:
        """Whether the verdict stands only if nothing hidden biased the log."""
        return bool(self.proviso) and self.verdict != "unclear"

    def to_dict(self) -> dict[str, Any]:
        """As `--json` prints it."""
        return dict(json.loads(strict_json(asdict(self))))
