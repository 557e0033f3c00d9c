"""The result of judging a policy, and how its numbers are shown."""

import json
import math
import unicodedata
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation

from nextbest.data.groups import Proxy
from nextbest.display import Output, as_html, as_output, as_tables
from nextbest.errors import Decided, InputError
from nextbest.files import strict_json

Verdict = Literal["better", "worse", "unclear"]
VERDICTS: dict[int, Verdict] = {1: "better", -1: "worse", 0: "unclear"}  # by a lift's sign

ROUNDING = 1e-15  # what is left of a figure that is 0, such as the lift of the old rule itself

MANY_GROUPS = (
    "Do not read much into one group of many: by chance alone, about 1 interval in 20 misses its "
    "true figure. Test a surprise on new data before acting on it."
)
# The tables that a notebook shows.
SHOWN = ("figures", "actions", "rankings", "metrics", "limits", "segments")
PAIRED = ("against", "over_policy")  # estimates that may have nothing to be paired with
RATE = "rate"  # as the units of an outcome that is 0 or 1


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

    @property
    def half_width(self) -> float | None:
        return None if self.low is None or self.high is None else (self.high - self.low) / 2

    def times(self, sign: int) -> "Estimate":
        """Return it as it is, or turned over for a sign of -1."""
        if sign > 0:
            return self
        return Estimate(*(None if x is None else 0 - x for x in (self.value, self.high, self.low)))


@dataclass(frozen=True)
class Allowance:
    """How far an error that is not sampling noise moves each end of an interval outwards."""

    down: float = 0.0
    up: float = 0.0
    shift: float = 0.0  # of the value

    @classmethod
    def towards(cls, bias: float) -> "Allowance":
        """Return the allowance for a truth that may lie this far to one side of the estimate."""
        return cls(float(max(-bias, 0)), float(max(bias, 0)))

    def __add__(self, other: "Allowance") -> "Allowance":
        return Allowance(self.down + other.down, self.up + other.up, self.shift + other.shift)

    def times(self, factor: float) -> "Allowance":
        """Return that of the figure times a factor. A negative one swaps the ends."""
        down, up = (self.down, self.up) if factor >= 0 else (self.up, self.down)
        return Allowance(abs(factor) * down, abs(factor) * up, factor * self.shift + 0)

    def applied(self, estimate: Estimate) -> Estimate:
        """Return the estimate with this allowed for. One without an interval stays as it is."""
        value, low, high = estimate.value, estimate.low, estimate.high
        if value is None or low is None or high is None:
            return estimate
        return Estimate(float(value + self.shift), float(low - self.down), float(high + self.up))


@dataclass(frozen=True)
class Effect:
    """What the policy does to one outcome, per episode."""

    logged: Estimate
    policy: Estimate
    lift: Estimate
    against: Estimate | None = None  # under the baseline, if that is not the old rule

    def times(self, sign: int) -> "Effect":
        return Effect(*(each and each.times(sign) for each in vars(self).values()))


@dataclass(frozen=True)
class ActionEffect:
    """What a row would earn if all got one action, and how much more than under the control."""

    value: Estimate
    effect: Estimate


@dataclass(frozen=True)
class RankPoint:
    share: float
    gain: Estimate  # for each row of the log, from treating this top share


@dataclass(frozen=True)
class Ranking:
    """How well a score puts first the rows that a treatment does most for."""

    area: Estimate  # between its curve and that of a random order
    curve: list[RankPoint]
    deciles: list[Estimate]  # the effect in each tenth, from the highest scores down
    over_policy: Estimate | None = None  # its area less the policy's, paired by row
    over: dict[str, Estimate] = field(default_factory=dict)  # and less each other score's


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
    checked: bool = True  # false where the log lacks too much of an outcome that the limit is on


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
class SmallerStep:
    """A policy nearer to the old rule, which is proved `better` where the best guess is not."""

    folder: Annotated[str, Field(pattern=r"^step-\w+$")]  # within the run's own
    lift: Estimate


@dataclass(frozen=True)
class Balance:
    """How far a recorded column went with the action."""

    column: str
    odds: float  # the most that it moved the odds of an action, to set beside `breaks_at`
    before: float  # the largest standardised difference in it between actions
    after: float  # the same, weighted by the estimated propensities


@dataclass(frozen=True)
class Segment:
    """The episodes that start with one value of a column, or within one range."""

    share: float  # of the episodes
    lift: Estimate  # in each of its own
    actions: dict[str, dict[str, float]]  # each one's share of decisions, "logged" and "policy"


@dataclass(frozen=True)
class Evaluation:
    """The verdict on a policy, with the figures behind it.

    Its fields are those of the JSON that the reference describes. Values are mean discounted
    returns of an episode, and each estimate has a `value` and the `low` and `high` of its 95%
    interval.

    Attributes:
        verdict: "better", "worse" or "unclear".
        reason: Why, in plain words.
        logged: What the old rule earned.
        policy: What the policy would earn.
        lift: What it would earn over the baseline, which is the old rule unless one was named.
        warnings: What to know before acting on the verdict.
        decided: What nextbest decided about the log by itself, and the flags that overrule it.

    Example:
        >>> run.evaluation.lift.low > 0
        True
        >>> run.evaluation.scores().columns
        ['episode', 'unit', 'weight', 'baseline', 'policy']
    """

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
    segments: dict[str, dict[str, Segment]] = field(default_factory=dict)  # protected columns too
    proxies: list[Proxy] = field(default_factory=list)
    limits: list[LimitUse] = field(default_factory=list)
    curve: list[CurvePoint] = field(default_factory=list)
    policy_id: str | None = None  # of the run that was judged, if it is a run
    against_policy: str | None = None  # the id of the run that the lift is over, if it is a run
    live_episodes: int | None = None  # roughly how many a live test with equal arms would need
    # Of the sampling noise alone, for each of the four figures above that has an interval.
    standard_errors: dict[str, float] = field(default_factory=dict)
    allowances: dict[str, Allowance] = field(default_factory=dict)  # in the lift's, by their cause
    decided: list[Decided] = field(default_factory=list)
    step: SmallerStep | None = None
    control: str | None = None  # the action that the next two are taken over
    actions: dict[str, ActionEffect] = field(default_factory=dict)
    rankings: dict[str, Ranking] = field(default_factory=dict)
    next: str = ""  # what to do now
    one_step: bool = False  # whether each row of the log was a decision by itself
    units: str | None = None  # of the reward; RATE where it is one
    rates: list[str] = field(default_factory=list)  # the metrics that are rates
    episode_scores: SkipValidation[Callable[[], Any] | None] = field(
        default=None, repr=False, compare=False
    )

    def __getstate__(self) -> dict[str, Any]:
        """A pickle leaves the log and its models behind."""
        return vars(self) | {"episode_scores": None}

    def scores(self, output: Output = "polars") -> Any:
        """Give each judged episode's doubly robust scores.

        Args:
            output: "polars" or "pandas".

        Returns:
            A frame of `episode`, `unit`, `weight`, `baseline` and `policy`. The weighted mean of
            `policy - baseline` is the lift before any allowance. Without an episode column,
            `episode` is the row's place in the source, from 0. A run folder keeps no scores. Past
            about 200,000 rows they are worked out on request, from the log's temporary files.
        """
        if not self.episodes:
            raise InputError(f"There are no scores, since no episode was judged. {self.reason}")
        if self.episode_scores is None:
            raise InputError(
                "This verdict has no scores, since a run folder keeps nothing about single "
                "episodes. They come with a verdict that train or evaluate has just given."
            )
        return as_output(self.episode_scores(), output)

    @property
    def is_provisional(self) -> bool:
        """Whether the verdict stands only if nothing hidden biased the log."""
        return bool(self.proviso) and self.verdict != "unclear"

    def to_dict(self) -> dict[str, Any]:
        """Return it as `--json` prints it."""
        fields = asdict(replace(self, episode_scores=None))
        del fields["episode_scores"]
        return dict(json.loads(strict_json(fields)))

    @property
    def unit(self) -> str:
        """What its figures are means over."""
        return "row" if self.one_step else "episode"

    def units_of(self, metric: str) -> str | None:
        return RATE if metric in self.rates else None

    @property
    def headline(self) -> str:
        return self.verdict + ", on an assumption" * self.is_provisional

    def tables(self, output: Output = "polars") -> dict[str, Any]:
        """Give the figures as frames.

        Args:
            output: "polars" or "pandas".

        Returns:
            By name: "figures" and "estimates", and any actions, rankings, ranking_curves,
            ranking_deciles, metrics, limits, segments, segment_actions, proxies, curve and balance.
            An estimate takes three columns, such as `lift`, `lift_low` and `lift_high`.
        """
        figures = {name: getattr(self, name) for name in ("logged", "against", "policy", "lift")}
        groups = [
            ({"column": column, "group": title}, segment)
            for column, titles in self.segments.items()
            for title, segment in titles.items()
        ]
        records = {
            "figures": [
                {"figure": n, **vars(e)} for n, e in figures.items() if e and self.estimator
            ],
            "actions": [{"action": n, **_flat(each)} for n, each in self.actions.items()],
            "rankings": [{"score": n, **_flat(each)} for n, each in self.rankings.items()],
            "ranking_curves": [
                {"score": name, **_flat(point)}
                for name, each in self.rankings.items()
                for point in each.curve
            ],
            "ranking_deciles": [
                {"score": name, "decile": at, **vars(effect)}
                for name, each in self.rankings.items()
                for at, effect in enumerate(each.deciles, start=1)
            ],
            "metrics": [{"metric": n, **_flat(effect)} for n, effect in self.metrics.items()],
            "limits": list(map(_flat, self.limits)),
            "segments": [key | _flat(segment) for key, segment in groups],
            "segment_actions": [
                key | {"action": action, **shares}
                for key, segment in groups
                for action, shares in segment.actions.items()
            ],
            "proxies": list(map(_flat, self.proxies)),
            "curve": list(map(_flat, self.curve)),
            "balance": list(map(_flat, self.balance)),
            "estimates": [{"estimator": n, **vars(e)} for n, e in self.estimates.items()],
        }
        return as_tables(records, output)

    def _repr_html_(self) -> str:
        """A figure without an interval would be read as a finding, so it is left out."""
        tables = {
            n: t for n, t in self.tables().items() if n in SHOWN and self.lift.low is not None
        }
        said = [self.reason, self.proviso, self.next, self.single.reason if self.single else ""]
        said += [f"Decided: {each.message}" for each in self.decided]
        said += [f"Warning: {each}" for each in self.warnings if each != self.reason]
        return as_html(f"Verdict: {self.headline}", said, tables)


def _flat(record: Any) -> dict[str, Any]:
    """Return it as a table's row, where an estimate takes three columns."""
    row: dict[str, Any] = {}
    for name, cell in vars(record).items():
        if isinstance(cell, Estimate):
            row |= {name: cell.value, f"{name}_low": cell.low, f"{name}_high": cell.high}
        elif not isinstance(cell, dict | list) and (cell is not None or name not in PAIRED):
            row[name] = cell
    return row


def figure(value: float | None, beside: Estimate | None = None, sign: str = "") -> str:
    """Write a number with the digits that the interval `beside` it can vouch for."""
    if value is None:
        return "unknown"
    unit = abs(value) / 10
    if beside and beside.low is not None and beside.high is not None:
        unit = max((beside.high - beside.low) / 2, abs(value) / 1e4)
    if unit < 1e-8 or abs(value) >= 1e15:
        return f"{value:{sign}.3g}" if abs(value) > ROUNDING or (beside and beside.sign) else "0"
    return f"{value:{sign}z,.{max(0, 1 - math.floor(math.log10(unit)))}f}"


def span(estimate: Estimate, sign: str = "") -> str:
    if estimate.low is None or estimate.high is None:
        return "no interval"
    return f"{figure(estimate.low, estimate, sign)} to {figure(estimate.high, estimate, sign)}"


def worded(value: float | None, beside: Estimate, units: str | None, sign: str = "") -> str:
    """Write a figure in its units. A rate is in percent, and with a `sign`, in points."""
    if value is None or not units:
        return figure(value, beside, sign)
    if units == RATE:
        hundredfold = Estimate(*(x and 100 * x for x in vars(beside).values()))
        return figure(100 * value, hundredfold, sign) + (" points" if sign else "%")
    number = figure(value, beside, sign)
    if unicodedata.category(units[-1]) != "Sc":  # a currency's symbol stands first
        return f"{number} {units}"
    return number[0] + units + number[1:] if number[0] in "+-" else units + number


def worded_span(estimate: Estimate, units: str | None, sign: str = "") -> str:
    if estimate.low is None or estimate.high is None:
        return "no interval"
    low, high = (worded(end, estimate, units, sign) for end in (estimate.low, estimate.high))
    return f"{low.removesuffix(' points').removesuffix(f' {units}')} to {high}"


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.095 else f"{100 * share:.2g}%"
