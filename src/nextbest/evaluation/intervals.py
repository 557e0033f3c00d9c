"""Intervals for means that a few large weights or rewards may dominate."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from nextbest.arrays import Floats
from nextbest.evaluation.result import Estimate

USUAL = 0.95
SURE = 0.999  # for checks, which must seldom raise a false alarm
RESAMPLES = 400  # puts ten beyond each end of a 95% interval
# With the heaviest tails, the next large episode is taken to be this many times the largest so far.
# The fewer the effective events that a log holds, the further the next record may pass the last.
EVENTS, NEXT_LARGE = (100, 180), (1.5, 0.5)


@dataclass(frozen=True)
class Jumps:
    """The sizes of the events that a log may have happened to miss."""

    down: float = 0.0
    up: float = 0.0
    tail: float = 0.0  # how heavy the rewards' tail is, from 0 to 1


def interval(
    sums: Floats, counts: Floats, jumps: Jumps | None = None, level: float = USUAL
) -> Estimate:
    """The mean over episodes, from the sums and sizes of random groups of them.

    Two things set this apart from mean +- 1.96 errors, which fails on rare and heavy-tailed
    rewards. The degrees of freedom fall when a few groups make up the variance. And, as in
    Wilson's interval, each end uses the variance that would hold if the mean were there, having
    got there by `jumps`. Where the groups themselves lean one way, the other end draws in by
    Johnson's (1978) term.
    """
    total, leaning, jumps = counts.sum(), jumps is not None, jumps or Jumps()
    mean = float(sums.sum() / total)
    if not math.isfinite(mean):
        return Estimate()
    errors = (sums - mean * counts)[counts > 0] / total
    groups, variance = len(errors), errors @ errors
    if groups < 2 or not math.isfinite(variance + jumps.down + jumps.up):
        return Estimate(mean)
    shares = errors**2 / (variance or 1)
    freedom = min(groups - 1, 2 / max(((shares - 1 / groups) ** 2).sum(), 1e-12))
    half_width = stdtrit(freedom, (1 + level) / 2) * math.sqrt(variance * groups / (groups - 1))
    largest = (errors @ shares**2) / (shares @ shares or 1)  # with its sign
    largest *= jumps.tail * np.interp(np.sqrt(shares).sum() ** 2, EVENTS, NEXT_LARGE)
    skew = leaning * (errors @ shares)
    squared = stdtrit(groups - 1, (1 + level) / 2) ** 2
    down = squared / 2 * max(jumps.down / total, -largest, -skew)
    up = squared / 2 * max(jumps.up / total, largest, skew)
    drawn = np.clip((2 * squared + 1) / 6 * skew, -half_width / 2, half_width / 2)
    low = mean - down - math.hypot(half_width, down) + max(drawn, 0)
    high = mean + up + math.hypot(half_width, up) + min(drawn, 0)
    return Estimate(mean, float(low), float(high))


def plain_interval(values: Floats, level: float = USUAL) -> Estimate:
    return interval(values, np.ones(len(values)), level=level)


def tails(values: Floats) -> Floats:
    """The sums of the first four powers of the sizes below 0, and then of those above."""
    sizes = np.maximum(-values, 0), np.maximum(values, 0)
    return np.array([[x.sum(), x @ x, x @ (x * x), (x * x) @ (x * x)] for x in sizes]).ravel()


def jump_sizes(weights: Floats, surprises: Floats) -> Jumps:
    """From `tails` of each: a typical weight times a typical surprise.

    Typical is weighted by size. The two are taken apart, because the danger is a large reward
    that has not yet met a large weight.
    """
    (less, _, more, _), (loss, far_loss, gain, far_gain) = (
        sums[1::2] / np.maximum(sums[::2], 1e-300) for sums in (weights, surprises)
    )
    # The far size over the typical one is 1 for clicks, and 1.5 for normal noise, which has two
    # equal sides. Half a unit more than that marks a heavy tail.
    (short, _), (long, typical) = sorted([(far_loss, loss), (far_gain, gain)])
    tail = np.clip(2 * (long / typical - 1) - short / long, 0, 1) if long else 0.0
    return Jumps(max(more * loss, less * gain), max(more * gain, less * loss), tail)


def resamples(groups: int) -> Floats:
    """Weights of the Bayesian bootstrap, after a first row that is the log itself."""
    weights = np.random.default_rng(0).exponential(size=(1 + RESAMPLES, groups))
    weights[0] = 1
    return weights


def percentile_interval(values: Floats) -> Estimate:
    """From a figure worked out on each row of `resamples`."""
    if not np.isfinite(values).all():
        return Estimate()
    low, high = np.quantile(values[1:], [(1 - USUAL) / 2, (1 + USUAL) / 2])
    return Estimate(float(values[0]), float(min(low, values[0])), float(max(high, values[0])))
