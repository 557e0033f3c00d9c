"""Means over episodes, and their intervals for sampling noise.

A few large weights or rewards may dominate such a mean, so the interval is not the normal one. A
log may not fit in memory, so a `Mean` holds only sums, which add up part by part.
"""

import math
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, TypeVar, cast

import numpy as np
from scipy.special import stdtrit

from nextbest.arrays import Flags, Floats
from nextbest.evaluation.result import Estimate
from nextbest.models.decisions import Decisions
from nextbest.significance import CHEAP_FALSE_ALARMS, FALSE_ALARMS

# Levels of intervals: the verdict's, those of the two kinds of check, and one standard error.
USUAL, SURE, LIKELY, ONE_ERROR = 0.95, 1 - FALSE_ALARMS, 1 - CHEAP_FALSE_ALARMS, 0.68
FEWEST_SHOWN = 5  # effective episodes, for an estimator to have an interval or contradict another
# Effective units. Twenty of uneven sizes count as about this many, and fewer leave the variance
# itself too uncertain.
FEWEST_UNITS = 12
# The heaviest tail that is allowed for. A Pareto tail passes any level by 1 / (index - 1) of that
# level on average. The scoreboard's `strains/pareto` needs all of it.
HEAVIEST_INDEX = 1.5
NEXT_RECORD = 1 / (HEAVIEST_INDEX - 1)
GROUPS = 4096  # episodes are summed in random groups, so memory does not grow with the log
ROUNDING = 1e-10  # of the sums that a difference is taken between

S = TypeVar("S")


@dataclass(frozen=True)
class Term:
    """A figure for each episode, such as its doubly robust score.

    The figure moves by each decision's weight times its residual. The interval reads from those two
    how large an event the log may have missed.
    """

    values: Floats  # [episode]
    weights: Floats  # [decision]
    residuals: Floats  # [decision]

    def __sub__(self, other: "Term") -> "Term":
        return Term(self.values - other.values, self.weights - other.weights, self.residuals)

    def summed(
        self, decisions: Decisions, beside: Floats | float = 0.0, among: Flags | None = None
    ) -> "Mean":
        """Return the mean by the sampling weights, over all episodes or those `among` some."""
        weight = decisions.weight if among is None else decisions.weight * among[decisions.episode]
        groups, counted = decisions.groups(GROUPS)[decisions.first], weight[decisions.first]
        values = np.where(counted > 0, counted * self.values, 0)
        sums, counts = (np.bincount(groups, x, GROUPS).astype(float) for x in (values, counted))
        return Mean(sums, counts, tails(weight * self.weights), tails(self.residuals), beside)


@dataclass(frozen=True)
class Mean:
    """A mean over episodes, as the sums that it and its interval need."""

    by_group: Floats
    episodes: Floats  # in each group, by their sampling weights
    weights: Floats  # as `tails` gives them
    residuals: Floats
    beside: Floats | float = 0.0  # of a difference: sums of the size that it was taken between

    @np.errstate(all="ignore")
    def __add__(self, other: "Mean") -> "Mean":
        """Add two figures of the same episodes. `added` joins one figure of different ones."""
        return replace(
            self, by_group=self.by_group + other.by_group, weights=self.weights + other.weights
        )

    def __sub__(self, other: "Mean") -> "Mean":
        return self + replace(other, by_group=-other.by_group)

    @np.errstate(all="ignore")
    def estimate(self, level: float = USUAL) -> Estimate:
        jumps = jump_sizes(self.weights, self.residuals)
        return interval(self._sums, self.episodes, jumps, level)

    @property
    def value(self) -> float:
        """The mean, or 0 where the log cannot say."""
        return self.estimate().value or 0.0

    @property
    @np.errstate(all="ignore")
    def standard_error(self) -> float | None:
        """The clustered standard error (Liang and Zeger, 1986), if there is one."""
        error = _standard_error(_errors(self._sums, self.episodes))
        return error if math.isfinite(error) else None

    def nearest_to_zero(self, level: float) -> float:
        """Return the end of the interval that is nearest to 0, or 0 if the interval holds it."""
        estimate = self.estimate(level)
        return {1: estimate.low, -1: estimate.high}.get(estimate.sign) or 0.0

    @property
    def units(self) -> float:
        """Kish's effective number of the groups. Where it is small, each group is one unit."""
        return float(self.episodes.sum() ** 2 / (self.episodes @ self.episodes or 1))

    @property
    def is_ample(self) -> bool:
        return self.units >= FEWEST_UNITS

    @property
    def _sums(self) -> Floats:
        is_rounding = np.abs(self.by_group) < ROUNDING * np.abs(self.beside).max()
        return np.where(is_rounding, 0, self.by_group)


def added(one: S, other: S) -> S:
    """Join the sums of two parts of a log. Dataclasses and dicts are added entry by entry."""
    a: Any = one
    b: Any = other
    if is_dataclass(one):
        a = type(a)(*(added(getattr(a, f.name), getattr(b, f.name)) for f in fields(a)))
    elif a is not None:
        a = {key: added(a[key], b[key]) for key in a} if isinstance(a, dict) else a + b
    return cast(S, a)


@dataclass(frozen=True)
class Jumps:
    """The sizes of the events that a log may have happened to miss."""

    down: float = 0.0
    up: float = 0.0
    tail: float = 0.0  # how heavy the rewards' tail is, from 0 to 1


def interval(
    sums: Floats, counts: Floats, jumps: Jumps | None = None, level: float = USUAL
) -> Estimate:
    """Return the mean over episodes, from the sums and sizes of random groups of them.

    Two things set this apart from mean +- 1.96 errors, which fails on rare and heavy-tailed
    rewards. The degrees of freedom fall when a few groups make up the variance. And, as in
    Wilson's interval, each end uses the variance that would hold if the mean were there, having
    got there by `jumps`. Where the groups themselves lean one way, the other end draws in by
    Johnson's (1978) term.
    """
    total, is_skewed, jumps = counts.sum(), jumps is not None, jumps or Jumps()
    mean = float(sums.sum() / total)
    if not math.isfinite(mean):
        return Estimate()
    errors = _errors(sums, counts)
    groups, variance = len(errors), errors @ errors
    if groups < 2 or not math.isfinite(variance + jumps.down + jumps.up):
        return Estimate(mean)
    shares = errors**2 / (variance or 1)
    freedom = min(groups - 1, 2 / max(((shares - 1 / groups) ** 2).sum(), 1e-12))
    half_width = stdtrit(freedom, (1 + level) / 2) * _standard_error(errors)
    largest = (errors @ shares**2) / (shares @ shares or 1)  # with its sign
    largest *= jumps.tail and jumps.tail * _next_record(np.sign(largest) * errors)
    skew = is_skewed * (errors @ shares)
    squared = stdtrit(groups - 1, (1 + level) / 2) ** 2
    down = squared / 2 * max(jumps.down / total, -largest, -skew)
    up = squared / 2 * max(jumps.up / total, largest, skew)
    drawn = np.clip((2 * squared + 1) / 6 * skew, -half_width / 2, half_width / 2)
    low = mean - down - math.hypot(half_width, down) + max(drawn, 0)
    high = mean + up + math.hypot(half_width, up) + min(drawn, 0)
    return Estimate(mean, float(low), float(high))


def _next_record(errors: Floats) -> float:
    """Return how large a missed error may be, as a multiple of the largest positive one.

    Hill's (1975) estimator gives the tail's index, from about 2 sqrt(events) of the largest. It is
    taken one standard error lower, since the logs that lack their large events also look light.
    From an index of 2 up, the variance is finite, and the standard error speaks for the tail.
    """
    events = np.abs(errors).sum() ** 2 / (errors @ errors or 1)
    top = np.sort(errors[errors > 0])[::-1][: 1 + int(2 * events**0.5)]
    if len(top) < 2:
        return NEXT_RECORD
    index = (1 - (len(top) - 1) ** -0.5) / (np.log(top[:-1] / top[-1]).mean() or 1e-9)
    return float(np.interp(index, (HEAVIEST_INDEX, 2), (NEXT_RECORD, 0)))


def _errors(sums: Floats, counts: Floats) -> Floats:
    """Return what each group that holds any episode adds to the error of the mean."""
    total = counts.sum()
    return np.asarray((sums - sums.sum() / total * counts)[counts > 0] / total)


def _standard_error(errors: Floats) -> float:
    groups = len(errors)
    return math.sqrt(errors @ errors * groups / (groups - 1)) if groups > 1 else math.nan


def plain_interval(values: Floats, level: float = USUAL) -> Estimate:
    return interval(values, np.ones(len(values)), level=level)


def tails(values: Floats) -> Floats:
    """Return the sums of the first four powers of the sizes below 0, and then of those above."""
    sizes = np.maximum(-values, 0), np.maximum(values, 0)
    return np.array([[x.sum(), x @ x, x @ (x * x), (x * x) @ (x * x)] for x in sizes]).ravel()


def jump_sizes(weights: Floats, residuals: Floats) -> Jumps:
    """Return a typical weight times a typical residual, from the `tails` of each.

    Typical is weighted by size. The two are taken apart, because the danger is a large reward
    that has not yet met a large weight.
    """
    (less, _, more, _), (loss, far_loss, gain, far_gain) = (
        sums[1::2] / np.maximum(sums[::2], 1e-300) for sums in (weights, residuals)
    )
    # The far size over the typical one is 1 for clicks, and 1.5 for normal noise, which has two
    # equal sides. Half a unit more than that marks a heavy tail.
    (short, _), (long, typical) = sorted([(far_loss, loss), (far_gain, gain)])
    tail = np.clip(2 * (long / typical - 1) - short / long, 0, 1) if long else 0.0
    return Jumps(max(more * loss, less * gain), max(more * gain, less * loss), tail)
