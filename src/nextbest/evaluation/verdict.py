"""From scores to a verdict. `wording.py` puts it into words afterwards.

An interval starts from the scores' sampling noise. Each other source of error then moves its ends
by a named allowance. The verdict is `better` or `worse` if the lift's interval excludes 0, unless
the log gives a reason to doubt that it can carry an interval at all.
"""

import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from nextbest.evaluation.estimators import DR, Estimator
from nextbest.evaluation.intervals import FEWEST_SHOWN, LIKELY, SURE, Mean
from nextbest.evaluation.kinds.kind import MOST_EXCESS
from nextbest.evaluation.power import growth_needed
from nextbest.evaluation.result import VERDICTS, Allowance, Effect, Estimate, Verdict
from nextbest.evaluation.scores import OutcomeSums, Scores, Totals
from nextbest.evaluation.stages import for_selection
from nextbest.evaluation.unseen.bounds import unseen_allowance
from nextbest.evaluation.value_models import return_bounds
from nextbest.significance import FEWEST_EFFECTIVE, ROUNDED_PROPENSITY, USUAL_ERRORS

FEWEST_REWARDED = 10  # episodes; the usual rule of thumb for the events behind a rate
FEWEST_JUDGING = 20  # units; with fewer, intervals that cluster by them are known to be too short
# Times the step to the next narrower window, which keeps a little of the bias itself. The
# scoreboard's `traps/dip` needs it (`interval/no-window-room`), and held less often with 1.
WINDOW_BIAS = 1.25
# Of the way from the estimate to the near end of its interval. With 0 closer than this, about 1.3
# standard errors, the lift may well be 0, and then no number of episodes settles it.
PROMISING = 0.66

Obstacle = Literal["slates", "amounts", "long_episodes", "few_paths"]  # to a bound on hidden bias


class Doubt(NamedTuple):
    """A reason to give no interval."""

    kind: Literal[
        "few_episodes",
        "few_units",
        "few_weights",
        "wrong_propensities",
        "finding",
        "too_alike",
        "little_overlap",
        "constant",
        "few_rewards",
        "no_bound",
    ]
    side: str = "policy"
    growth: float | None = None  # how many times larger a log would remove it, if any would
    message: str = ""  # of a finding about the log


class LeftOut(NamedTuple):
    """What columns that no model saw would do to the lift, if they came before the decision."""

    allowance: Allowance = Allowance()
    question: str = ""
    changes_verdict: bool = False


@dataclass(frozen=True)
class Measurement:
    """A mean of scores, with its sampling noise apart from its other errors."""

    mean: Mean
    allowances: Mapping[str, Allowance]

    @property
    def estimate(self) -> Estimate:
        return sum(self.allowances.values(), Allowance()).applied(self.mean.estimate())


@dataclass(frozen=True)
class Assessment:
    """What the scores show. Estimates are in the user's sign, and measurements in the scores'."""

    scores: Scores
    hidden: Mapping[str, Allowance] = field(default_factory=dict)  # for hidden bias, by figure
    unbounded: Obstacle | None = None  # why hidden bias cannot be allowed for, if that was asked
    breaks_limit: bool = False  # or could not be checked against one; it is then never `better`
    left_out: LeftOut = field(default_factory=LeftOut)

    @cached_property
    def verdict(self) -> Verdict:
        if self.contradicting or self.is_impossible or self.is_vetoed:
            return "unclear"
        if self.left_out.changes_verdict:
            return "unclear"
        return VERDICTS[self.direction]

    @property
    def direction(self) -> int:
        """1 if the lift's interval shows a gain, -1 if it shows a loss, and otherwise 0."""
        return self.lift.sign * self.scores.log.sign

    @property
    def is_vetoed(self) -> bool:
        """Whether a limit is all that keeps the verdict from being `better`."""
        sound = not (self.contradicting or self.is_impossible)
        return self.breaks_limit and sound and self.direction > 0

    @cached_property
    def lift(self) -> Estimate:
        return self.estimate("lift")

    @property
    def logged(self) -> Estimate:
        logged = self.totals.logged.estimate()
        logged = logged if self.episodes >= FEWEST_SHOWN else Estimate(logged.value)
        return self._shown(logged, "logged")

    @property
    def base(self) -> float:
        """The value of what the lift is taken over."""
        return (self.estimate("against") if self.scores.baseline else self.logged).value or 0.0

    def estimate(self, figure: str) -> Estimate:
        """Return the "lift", or the value of "policy" or "against", as the verdict shows it."""
        measured = self.measurement(figure)
        estimate = Estimate(measured.mean.estimate().value) if self.doubts else measured.estimate
        return self._shown(estimate, figure)

    def measurement(self, figure: str) -> Measurement:
        """Return the same figure before it is withheld or cut to what the rewards allow."""
        choice = self.scores.choice
        mean, window = self._smoothed(figure)
        allowances = {
            "window": window,
            "untried_actions": self._untried(self.return_range)[figure],
            "unseen_outcomes": unseen_allowance(self.scores.tables, figure),
            "hidden_bias": self.hidden.get(figure, Allowance()),
        }
        if figure == "against":
            return Measurement(mean, allowances)
        allowances["left_out_columns"] = self.left_out.allowance
        allowances |= {cause: Allowance.towards(bias) for cause, bias in choice.biases.items()}
        if (candidates := self.scores.target.picked_from) > 1:
            allowances["selection"] = for_selection(mean.standard_error or 0, candidates)
        if lead := self.scores.lead:
            # The same lead moves the policy's value, so the lift says whether it may rise.
            lift = Measurement(self._smoothed("lift")[0], allowances).estimate
            allowances["saved_policy"] = lead.allowance(lift)
        return Measurement(mean, allowances)

    @property
    def standard_errors(self) -> dict[str, float]:
        """The sampling noise alone, of each figure that has an interval."""
        figures = [x for x in ("lift", *self.totals.sides) if self.estimate(x).low is not None]
        means = {"logged": self.totals.logged} if self.logged.low is not None else {}
        means |= {figure: self.measurement(figure).mean for figure in figures}
        return {n: error for n, mean in means.items() if (error := mean.standard_error) is not None}

    @property
    def allowances(self) -> dict[str, Allowance]:
        """Those that moved the lift's interval, in the user's sign.

        They are rounded, since one of them follows from a single episode's return.
        """
        allowances = self.measurement("lift").allowances if self.lift.low is not None else {}
        return {
            cause: Allowance(
                *(float(f"{x:z.2g}") for x in astuple(each.times(self.scores.log.sign)))
            )
            for cause, each in allowances.items()
            if 0 < np.abs(astuple(each)).max() < math.inf
        }

    def effect(self, sums: OutcomeSums) -> Effect:
        """Return the estimates of another outcome, or of the reward in a group of episodes.

        They have intervals only where the verdict does, and are in the sign of the sums.
        """
        logged, policy, lift = (mean.estimate() for mean in (sums.logged, sums.policy, sums.lift))
        if self.doubts or not sums.lift.is_ample:
            return Effect(logged, Estimate(policy.value), Estimate(lift.value))
        untried = self._untried(sums.extremes, sums.logged.value)

        # The saved policy learned from these episodes, so any part of its lead on them may be real.
        lead = Allowance.towards(sums.lead.value if sums.lead else 0)
        policy, lift = (
            (untried["policy"] + lead).applied(policy),
            (untried["lift"] + lead).applied(lift),
        )
        against = untried["against"].applied(sums.against.estimate()) if sums.against else None
        return Effect(logged, policy, lift, against)

    @property
    def totals(self) -> Totals:
        return self.scores.totals

    @property
    def estimator(self) -> Estimator:
        return self.scores.choice.estimator

    @property
    def episodes(self) -> int:
        return self.totals.episodes

    @property
    def effective_sample_size(self) -> float:
        return self.totals.effective_size(self.estimator)

    @cached_property
    def unsupported(self) -> dict[str, float]:
        """The share of each side's decisions that surely leave what the log tried."""
        length, shares = self.totals.length, {}
        slack = MOST_EXCESS if self.scores.nuisances.ratios.estimated else ROUNDED_PROPENSITY / 2
        for side, totals in self.totals.sides.items():
            rare = totals.unsupported.value * (totals.unsupported.nearest_to_zero(LIKELY) > 0)
            # Ratios average below 1 by the share of the policy that the old rule never follows.
            missing = -totals.excess.value * (totals.excess.nearest_to_zero(SURE) < -slack * length)
            shares[side] = min(max(0.0, rare, missing) / length, 1.0)
        return shares

    @cached_property
    def missing(self) -> dict[str, float]:
        """The share of each side's episodes that take a path which the log does not show.

        An episode's last weight must average 1. A policy that takes two rare actions has paths
        that no log of this size holds, and their weight is missing (Bottou and others, 2013).
        """
        totals, nuisances, shares = self.totals, self.scores.nuisances, {}
        slack = MOST_EXCESS if nuisances.ratios.estimated else ROUNDED_PROPENSITY
        for side, share in self.unsupported.items():
            # Modelled weights also fall short where their model errs, so exact ones go first.
            is_exact = totals.effective_size(DR, [side]) >= FEWEST_EFFECTIVE
            ending = totals.sides[side].ending[DR if is_exact else self.estimator]
            # Coarse weights have nothing to vouch for them, so all of their shortfall counts.
            is_coarse = nuisances.is_coarse(self.scores.targets[side])
            shortfall = ending.value if is_coarse else ending.nearest_to_zero(LIKELY)
            lacking = self.scores.log.size.longest > 1 and shortfall < -slack
            shares[side] = min(max(-ending.value * lacking, share * totals.length), 1)
        return shares

    @property
    def is_hidden_by_untried(self) -> bool:
        """Whether untried actions, more than noise, keep the lift's interval around 0."""
        if self.doubts or self.direction or not any(self.missing.values()):
            return False
        lift = self.measurement("lift")
        others = {name: each for name, each in lift.allowances.items() if name != "untried_actions"}
        without = Measurement(lift.mean, others).estimate
        return bool(without.sign or (lift.estimate.half_width or 0) > 2 * (without.half_width or 0))

    @cached_property
    def misfit(self) -> str | None:
        """The finding that the logged propensities cannot be right, if there is one."""
        finding = self.scores.log.diagnosis.first("wrong_propensities")
        return finding.message if finding else self.scores.nuisances.ratios.misfit

    @cached_property
    def doubts(self) -> list[Doubt]:
        """The reasons to give no interval, with the one to mend first in front."""
        totals, log, size = self.totals, self.scores.log, self.effective_sample_size
        growth = 2 * FEWEST_EFFECTIVE / max(size, 1)
        unbounded = [Doubt("no_bound")] if self.unbounded else []
        doubts = [Doubt("finding", message=each.message) for each in log.diagnosis.doubts]
        doubts += [Doubt("wrong_propensities")] if self.misfit and not doubts else []
        for side in totals.sides:
            if totals.sides[side].excess.nearest_to_zero(SURE) > MOST_EXCESS * totals.length:
                doubts.append(Doubt("too_alike", side))
        if totals.episodes < FEWEST_EFFECTIVE:
            return [Doubt("few_episodes", growth=growth), *doubts, *unbounded]
        if log.has_units and (log.units < FEWEST_JUDGING or not totals.logged.is_ample):
            doubts.insert(0, Doubt("few_units", growth=2 * FEWEST_JUDGING / totals.logged.units))
        elif totals.weighed_size < FEWEST_EFFECTIVE:
            doubts.insert(0, Doubt("few_weights", growth=growth))
        elif size < FEWEST_EFFECTIVE:
            doubts.append(Doubt("little_overlap", growth=growth if size > 1 else None))
        ranges = self.return_range, self.scores.nuisances.reward_range
        if totals.differs and not np.ptp(ranges, axis=1).any():
            doubts.append(Doubt("constant"))
        elif totals.differs and totals.rewarded < FEWEST_REWARDED:
            doubts.append(
                Doubt("few_rewards", growth=3 * FEWEST_REWARDED / max(totals.rewarded, 1))
            )
        return [*doubts, *unbounded]

    @property
    def overruled(self) -> tuple[Estimator, ...]:
        """Wrong propensities set the estimators apart too, and are then the cause to name."""
        return () if self.misfit else self.scores.choice.overruled

    @cached_property
    def contradicting(self) -> list[Estimator]:
        """The overruled estimators that do not point the way that the interval does."""
        lifts, way = self.totals.lifts, self.direction
        return [each for each in self.overruled if not way or np.sign(lifts[each].value) != way]

    @cached_property
    def is_impossible(self) -> bool:
        """Whether the policy's value lies outside what the logged rewards allow."""
        if self.doubts or not self.totals.lifts[self.estimator].value:
            return False
        return self.estimate("policy").value is None

    def is_off_balance(self, side: str) -> bool:
        """Whether a side's ratios average far enough from 1 to be remarked on."""
        excess = self.totals.sides[side].excess
        # Logged propensities are taken on trust, until chance no longer explains the excess.
        suspect = self.scores.nuisances.ratios.estimated or bool(excess.nearest_to_zero(LIKELY))
        far = abs(excess.value) > MOST_EXCESS * self.totals.length
        return suspect and far and self.episodes >= FEWEST_EFFECTIVE

    @cached_property
    def more_episodes(self) -> int | None:
        """To two figures, how many would settle a lift that is what it seems, if any would."""
        lift = self.lift
        if self.contradicting or self.is_impossible or self.hidden or self.is_hidden_by_untried:
            return None
        if self.left_out.changes_verdict:
            return None
        if self.doubts:
            growth = max(doubt.growth or math.inf for doubt in self.doubts)
        elif lift.value and lift.low is not None and lift.high is not None and not lift.sign:
            way = abs(lift.value / (lift.value - (lift.low if lift.value > 0 else lift.high)))
            growth = growth_needed(way * USUAL_ERRORS) if way >= PROMISING else math.inf
        else:
            return None
        more = self.episodes * (growth - 1)
        return math.ceil(float(f"{more:.2g}")) if growth < 1e6 else None

    @cached_property
    def estimates(self) -> dict[Estimator, Estimate]:
        """The policy's value by each estimator, with an interval only where that can be trusted."""
        totals, estimates = self.totals, {}
        biased = totals.rewarded < FEWEST_REWARDED or any(not x.growth for x in self.doubts)
        biased = biased or self.missing["policy"] > 0  # these intervals have no allowances
        for estimator, estimate in self._unadjusted.items():
            enough = totals.effective_size(estimator, ["policy"]) >= FEWEST_SHOWN
            sound = estimator.has_interval and enough and estimator not in self.out_of_range
            shown = estimate if sound and not biased else Estimate(estimate.value)
            estimates[estimator] = self._shown(shown, "policy")
        return estimates

    @cached_property
    def out_of_range(self) -> list[Estimator]:
        """The estimators whose value of the policy the logged rewards rule out."""
        return [
            estimator
            for estimator, estimate in self._unadjusted.items()
            if estimate.value is not None
            and within(Estimate(estimate.value), *self.bounds).value is None
        ]

    @cached_property
    def _unadjusted(self) -> dict[Estimator, Estimate]:
        return {each: sums.estimate() for each, sums in self.totals.sides["policy"].values.items()}

    @property
    def bounds(self) -> tuple[float, float]:
        """The least and the most that an episode could return, by the logged rewards."""
        nuisances = self.scores.nuisances
        return return_bounds(*nuisances.reward_range, nuisances.log.size.longest, nuisances.gamma)

    @cached_property
    def return_range(self) -> list[float]:
        """The lowest and the highest return of an episode in the sample."""
        returns = self.scores.tables["policy"].returns().values
        return [returns.min(), returns.max()]

    @cached_property
    def halvings(self) -> int:
        """How often an amount's window is halved, until no narrower one contradicts it.

        This is Lepski's (1991) rule. Other kinds of action have no window.
        """
        steps = self._narrower("lift")
        for halvings, step in enumerate(steps):
            if not any((later - step).nearest_to_zero(LIKELY) for later in steps[halvings + 1 :]):
                return halvings
        return 0

    def _narrower(self, figure: str) -> list[Mean]:
        """Return what each window adds to the figure by the widest, which comes first."""
        sides = self.totals.sides
        steps = list(sides["policy" if figure == "lift" else figure].narrower.values())
        if figure == "lift" and "against" in sides:
            others = sides["against"].narrower.values()
            steps = [step - other for step, other in zip(steps, others, strict=True)]
        return steps

    def _smoothed(self, figure: str) -> tuple[Mean, Allowance]:
        """Return the figure by the chosen window, and the allowance for that window's bias."""
        totals = self.totals
        widest = (totals.lifts if figure == "lift" else totals.sides[figure].values)[self.estimator]
        assert isinstance(widest, Mean)
        if not (steps := self._narrower(figure)):
            return widest, Allowance()
        narrower = min(self.halvings + 1, len(steps) - 1)
        bias = WINDOW_BIAS * (steps[narrower] - steps[narrower - 1]).value
        return widest + steps[self.halvings], Allowance.towards(bias)

    def _untried(self, extremes: list[float], mean: float | None = None) -> dict[str, Allowance]:
        """Allow for untried actions to earn as little or as much as any episode (Manski, 1990).

        The estimate holds the model's word for them. For another outcome, that is about its `mean`.
        """
        low, high, sides = min(extremes), max(extremes), {}
        for side, share in self.missing.items():
            totals, assumed = self.totals.sides[side], mean
            if assumed is None and totals.unsupported.nearest_to_zero(LIKELY) > 0:
                assumed = totals.unsupported_value.value / totals.unsupported.value
            assumed = np.clip(self.totals.logged.value if assumed is None else assumed, low, high)
            worst = Allowance(float(assumed - low), float(high - assumed))
            sides[side] = worst.times(share)
        lift = sides["policy"] + sides.get("against", Allowance()).times(-1)
        return sides | {"lift": lift if self.totals.differs else Allowance()}

    def _shown(self, estimate: Estimate, figure: str) -> Estimate:
        """Cut off what the rewards rule out, and turn the figure into the user's sign."""
        low, high = self.bounds
        if figure == "lift" and self.scores.baseline:
            low, high = low - high, high - low
        elif figure == "lift":
            logged = self.totals.logged.estimate()
            ends = (self.totals.logged.value if x is None else x for x in (logged.low, logged.high))
            least, most = ends
            low, high = min(low - most, 0), max(high - least, 0)
        if self.episodes >= FEWEST_EFFECTIVE:  # fewer do not show what the rewards allow
            estimate = within(estimate, low, high)
        return estimate.times(self.scores.log.sign)


def within(estimate: Estimate, low: float, high: float) -> Estimate:
    """Cut an estimate to these bounds. One that lies wholly outside them becomes unknown."""
    value, slack = estimate.value, 1e-6 * max(abs(low), abs(high))
    if value is None:
        return estimate
    if estimate.low is None or estimate.high is None:
        return estimate if low - slack <= value <= high + slack else Estimate()
    if estimate.high < low - slack or estimate.low > high + slack:
        return Estimate()
    return Estimate(*(min(max(x, low), high) for x in (value, estimate.low, estimate.high)))
