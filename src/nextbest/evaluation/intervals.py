"""Intervals for means that a few large weights or rewards may dominate."""

import math

import numpy as np
from scipy.special import stdtrit

from nextbest.evaluation.decisions import Floats
from nextbest.evaluation.result import Estimate

USUAL = 0.95
SURE = 0.999  # for checks, which must seldom raise a false alarm
RESAMPLES = 400


def interval(
    sums: Floats, counts: Floats, jumps: tuple[float, float] = (0, 0), level: float = USUAL
) -> Estimate:
    """The mean over episodes, from the sums and sizes of random groups of them.

    Two things set this apart from mean +- 1.96 errors, which fails on rare and heavy-tailed
    rewards. The degrees of freedom fall when a few groups make up the variance. And, as in
    Wilson's interval, each end uses the variance that would hold if the mean were there, having
    got there by events that this log happened to miss; `jumps` is their size, down and up.
    """
    total, filled = counts.sum(), counts > 0
    mean = float(sums.sum() / total)
    if not math.isfinite(mean):
        return Estimate()
    squares = ((sums - mean * counts)[filled] / total) ** 2
    groups, variance = len(squares), squares.sum()
    if groups < 2 or not math.isfinite(variance + sum(jumps)):
        return Estimate(mean)
    unevenness = ((squares / (variance or 1) - 1 / groups) ** 2).sum()
    freedom = min(groups - 1, 2 / max(unevenness, 1e-12))
    reach = stdtrit(freedom, (1 + level) / 2) * math.sqrt(variance * groups / (groups - 1))
    down, up = (stdtrit(groups - 1, (1 + level) / 2) ** 2 * jump / (2 * total) for jump in jumps)
    low, high = mean - down - math.hypot(reach, down), mean + up + math.hypot(reach, up)
    return Estimate(mean, float(low), float(high))


def plain_interval(values: Floats, level: float = USUAL) -> Estimate:
    return interval(values, np.ones(len(values)), level=level)


def tails(values: Floats) -> Floats:
    """Sums of the sizes and squares of the values below 0, and of those above."""
    below, above = np.maximum(-values, 0), np.maximum(values, 0)
    return np.array([below.sum(), below @ below, above.sum(), above @ above])


def jump_sizes(weights: Floats, surprises: Floats) -> tuple[float, float]:
    """From `tails` of each: a typical weight times a typical surprise, downwards and upwards.

    Typical is weighted by size. The two are taken apart, because the danger is a large reward
    that has not yet met a large weight.
    """
    (less, more), (loss, gain) = (
        t[1::2] / np.maximum(t[::2], 1e-300) for t in (weights, surprises)
    )
    return float(max(more * loss, less * gain)), float(max(more * gain, less * loss))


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
