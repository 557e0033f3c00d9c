"""Bounds under hidden bias, by the marginal sensitivity model (Tan, 2006).

Something unlogged may have multiplied the odds of the logged action by any factor between 1 / odds
and odds. The most that this can add to a doubly robust term is a pinball loss of the outcome about
one of its quantiles (Dorn, Guo and Kallus, 2024). Any centre gives a valid bound, and the true
quantile gives the sharp one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nextbest.arrays import Floats, Indices
from nextbest.evaluation.estimators.table import DecisionTable
from nextbest.models.boosting import BoostedTrees

LONGEST = 8  # steps; the bound compounds, so on longer episodes it says nothing
CELL_ROWS = 100  # that share a quantile
MOST_LEVELS, MOST_SPREADS = 12, 5  # cells, by a row's expected outcome and by its spread
SPREAD_ROUNDS = 15
MOST_ODDS = 1e4  # a verdict that withstands these has no breaking point to speak of
PRECISION = 0.005  # of the breaking point, as a share of it


@dataclass(frozen=True)
class Exposure:
    """How far hidden bias could move one estimate."""

    table: DecisionTable
    weights: Floats  # of each decision's own ratio; signed only where episodes have one step
    propensity: Floats  # of the logged action; 0 for an amount

    def most(self, odds: float, way: int) -> Floats:
        """For each episode, the most that could be added (1) or taken away (-1).

        Backwards from the last step, as what could be added later is part of a step's outcome.
        """
        seen, gamma = self.table.seen, self.table.gamma
        bound, plain = np.zeros((2, len(seen) + 1))
        turned, size = way * np.sign(self.weights), np.abs(self.weights)
        for rows, cells in self._steps:
            error, going = turned[rows] * self.table.td_error[rows], gamma * ~seen.last[rows]
            outcome = error + going * bound[rows + 1]
            doubt = size[rows] * (1 - self.propensity[rows])
            level = turned[rows] * self.table.predictions.taken[rows]
            loss = _least_loss([outcome, outcome + level], doubt * seen.weight[rows], cells, odds)
            bound[rows] = size[rows] * outcome + doubt * loss
            plain[rows] = size[rows] * (error + going * plain[rows + 1])
        return np.asarray((bound - plain)[:-1][seen.first])

    @cached_property
    def _steps(self) -> list[tuple[Indices, list[Indices]]]:
        """From the last step: the rows that have weight, and each cell's places among them."""
        seen, spread, found = self.table.seen, _spreads(self.table), []
        for step in range(seen.step.max(), -1, -1):
            rows = np.flatnonzero((seen.step == step) & (self.weights != 0))
            count = len(rows) // CELL_ROWS
            spreads = int(np.clip(count**0.5, 1, MOST_SPREADS))
            levels = int(np.clip(count // spreads, 1, MOST_LEVELS))
            cells = [np.flatnonzero(self.weights[rows] * sign > 0) for sign in (1, -1)]
            for values, parts in ((spread, spreads), (self.table.predictions.taken, levels)):
                cells = [own[at] for own in cells for at in _parted(values[rows][own], parts)]
            found.append((rows, cells))
        return found


def pinball(misses: Floats, odds: float) -> Floats:
    """The most that (u - 1) miss can be, for u between 1 / odds and odds."""
    return np.maximum((odds - 1) * misses, (1 / odds - 1) * misses)


def _least_loss(
    outcomes: list[Floats], weight: Floats, cells: list[Indices], odds: float
) -> Floats:
    """Each cell takes the form of the outcome that gives the tighter bound.

    Errors suit an outcome that shifts with its mean, and the outcome itself suits a yes or no.
    """
    loss, level = np.zeros(len(weight)), odds / (1 + odds)
    for own in cells:
        shares = weight[own] + 1e-12
        forms = (each[own] for each in outcomes)
        losses = [
            pinball(form - np.quantile(form, level, weights=shares, method="inverted_cdf"), odds)
            for form in forms
        ]
        loss[own] = min(losses, key=shares.dot)
    return loss


def _parted(values: Floats, parts: int) -> list[Indices]:
    """The places of the values between each pair of quantiles. Equal values stay together."""
    if not len(values):
        return []
    part = np.searchsorted(np.quantile(values, np.arange(1, parts) / parts), values)
    return [np.flatnonzero(part == each) for each in np.unique(part)]


def _spreads(table: DecisionTable) -> Floats:
    """Ranks the rows by the size of error that their state leads one to expect."""
    seen, sizes = table.seen, np.abs(table.td_error)
    sizes = (sizes - sizes.mean()) / (sizes.std() or 1)
    trees = BoostedTrees.start(seen.state, seen.categorical, num_leaves=6, min_gain_to_split=12)
    for _ in range(SPREAD_ROUNDS):
        if not trees.grow(trees.fitted - sizes, np.ones(len(seen))):
            break
    return trees.fitted


def breaking_point(stands: Callable[[float], bool]) -> float | None:
    """The least odds at which a verdict no longer stands, rounded up."""
    low, high = 1.0, 2.0
    if not stands(low):
        return low
    while stands(high):
        low, high = high, high**2
        if low > MOST_ODDS:
            return None
    while high > low * (1 + PRECISION):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if stands(middle) else (low, middle)
    return float(np.ceil(high * 1000) / 1000)
