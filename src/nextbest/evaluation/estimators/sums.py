"""Sums over episodes, which add up part by part and do not depend on how a log was cut."""

from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Self, TypeVar, cast

import numpy as np

from nextbest.arrays import Flags, Floats
from nextbest.evaluation.estimators.table import DecisionTable
from nextbest.evaluation.intervals import (
    USUAL,
    interval,
    jump_sizes,
    percentile_interval,
    resamples,
    tails,
)
from nextbest.evaluation.result import Estimate
from nextbest.models.decisions import Decisions

GROUPS = 4096  # episodes are summed in random groups, so memory does not grow with the log
STEP_GROUPS, MOST_STEPS = 256, 500  # the same for sums by step; later steps share the last
# Effective units. Twenty of uneven sizes count as about this many, and fewer leave the variance
# itself too uncertain.
FEWEST_UNITS = 12
ROUNDING = 1e-10  # of the sums that a difference is taken between

S = TypeVar("S")


def added(one: S, other: S) -> S:
    """Numbers and arrays are added, and dataclasses and dicts entry by entry."""
    a: Any = one
    b: Any = other
    if is_dataclass(one):
        a = type(a)(*(added(getattr(a, f.name), getattr(b, f.name)) for f in fields(a)))
    elif a is not None:
        a = {key: added(a[key], b[key]) for key in a} if isinstance(a, dict) else a + b
    return cast(S, a)


@dataclass(frozen=True)
class Mean:
    """A mean over episodes, with what its interval needs."""

    by_group: Floats
    episodes: Floats  # in each group, by their sampling weights
    weights: Floats  # as `tails` gives them
    surprises: Floats
    beside: Floats | float = 0.0  # of a difference: sums of the size that it was taken between

    def __add__(self, other: "Mean") -> "Mean":
        """Of two figures on the same episodes."""
        return replace(
            self, by_group=self.by_group + other.by_group, weights=self.weights + other.weights
        )

    def __sub__(self, other: "Mean") -> "Mean":
        return self + replace(other, by_group=-other.by_group)

    def estimate(self, level: float = USUAL) -> Estimate:
        rounded = np.abs(self.by_group) < ROUNDING * np.abs(self.beside).max()
        jumps = jump_sizes(self.weights, self.surprises)
        return interval(np.where(rounded, 0, self.by_group), self.episodes, jumps, level)

    @property
    def units(self) -> float:
        """Kish's effective number of the groups. Where it is small, each group is one unit."""
        return float(self.episodes.sum() ** 2 / (self.episodes @ self.episodes or 1))

    @property
    def is_ample(self) -> bool:
        return self.units >= FEWEST_UNITS

    @property
    def value(self) -> float:
        """0 where the log cannot say."""
        return self.estimate().value or 0.0

    def surely(self, level: float) -> float:
        """The end of the interval that is nearest to 0, or 0 if the interval holds it."""
        found = self.estimate(level)
        return {1: found.low, -1: found.high}.get(found.sign) or 0.0


@dataclass(frozen=True)
class Term:
    """A figure for each episode, which each decision's surprise moves by its weight."""

    values: Floats
    weights: Floats
    surprises: Floats

    def __sub__(self, other: "Term") -> "Term":
        return Term(self.values - other.values, self.weights - other.weights, self.surprises)

    def summed(
        self, seen: Decisions, beside: Floats | float = 0.0, among: Flags | None = None
    ) -> Mean:
        """By the episodes' sampling weights. `among` picks some of the episodes."""
        weight = seen.weight if among is None else seen.weight * among[seen.episode]
        groups, each = seen.groups(GROUPS)[seen.first], weight[seen.first]
        values = np.where(each > 0, each * self.values, 0)
        sums, counts = (np.bincount(groups, x, GROUPS).astype(float) for x in (values, each))
        return Mean(sums, counts, tails(weight * self.weights), tails(self.surprises), beside)


@dataclass(frozen=True)
class NormalisedMean:
    """A start, plus at each step a weighted mean whose weights are made to average 1."""

    sums: Floats  # [4, group, step]: weights, those that end there, weighted figures, starts
    episodes: Floats

    @classmethod
    def of(cls, table: DecisionTable, weighted: Floats, start: Floats | float = 0.0) -> Self:
        seen, steps = table.seen, min(table.longest, MOST_STEPS)
        groups, weights = seen.groups(STEP_GROUPS), table.cumulative_ratio * (seen.step < steps)
        cell = groups * steps + np.minimum(seen.step, steps - 1)
        figures = weights, weights * seen.last, weighted, start * seen.first
        sums = [np.bincount(cell, seen.weight * figure, STEP_GROUPS * steps) for figure in figures]
        episodes = np.bincount(groups, seen.weight * seen.first, STEP_GROUPS).astype(float)
        return cls(np.reshape(sums, (len(figures), STEP_GROUPS, steps)), episodes)

    def estimate(self) -> Estimate:
        """By the bootstrap, since each resample is normalised by its own weights.

        An episode that is over keeps its last weight and earns nothing, so that uneven lengths
        do not inflate the later steps.
        """
        draws = resamples(STEP_GROUPS)
        going, ending, weighted, start = draws @ self.sums
        over = np.cumsum(np.pad(ending[:, :-1], ((0, 0), (1, 0))), axis=1)
        total = np.where(going + over == 0, np.inf, going + over)
        values = start[:, 0] / (draws @ self.episodes) + (weighted / total).sum(axis=1)
        return percentile_interval(np.where(going[:, 0] > 0, values, np.nan))
