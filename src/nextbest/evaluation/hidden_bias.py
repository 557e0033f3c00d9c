"""Sensitivity to hidden bias, by the marginal sensitivity model (Tan, 2006).

Something unlogged may have multiplied the odds of the logged action by any factor between 1 / odds
and odds. The most that this can add to a doubly robust score is a pinball loss of the outcome about
one of its quantiles (Dorn, Guo and Kallus, 2024). Any centre gives a valid bound, and the true
quantile gives the sharp one. The balance table shows how far recorded columns moved the same odds.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nextbest import memory
from nextbest.arrays import Flags, Floats, Indices
from nextbest.data.groups import strata_of
from nextbest.evaluation.estimators import DR, DecisionTable
from nextbest.evaluation.result import Allowance, Balance
from nextbest.evaluation.scores import Scores, terms
from nextbest.evaluation.verdict import Assessment, Obstacle
from nextbest.models.boosting import BoostedTrees
from nextbest.significance import FEWEST_EFFECTIVE

LONGEST = 8  # steps; the bound compounds, so on longer episodes it says nothing
# These four only make the bound sharper. It is valid with any cells.
CELL_ROWS = 100  # that share a quantile
MOST_LEVELS, MOST_SPREADS = 12, 5  # cells, by a row's expected outcome and by its spread
SPREAD_ROUNDS = 15
MOST_ODDS = 1e4  # a verdict that withstands these has no breaking point to speak of
PRECISION = 0.005  # of the breaking point, as a share of it
MOST_LISTED, BALANCE_ROWS = 20, 40_000  # columns in the balance table, and rows that it is from
PRIOR_ROWS = 20  # at the usual share, added to each segment so that a small one has no wild odds


class HiddenBias:
    """Works out bounds on the sample, and widens the whole log's figures by them."""

    def __init__(self, scores: Scores) -> None:
        self.scores, self.ratios = scores, scores.nuisances.ratios

    def allowing(self, odds: float | None) -> Assessment:
        """Return the assessment that allows for these odds. None, like 1, allows for nothing."""
        if (odds := odds or 1) == 1:
            return Assessment(self.scores)
        if self.obstacle:
            return Assessment(self.scores, unbounded=self.obstacle)
        allowances = {figure: self._allowance(figure, odds, (-1, 1)) for figure in self._exposures}
        return Assessment(self.scores, allowances)

    def breaks_at(self) -> float | None:
        """Return the least odds that make the verdict unclear, if they can be found."""
        plain = Assessment(self.scores)

        def stands(odds: float) -> bool:
            allowance = self._allowance("lift", odds, (-plain.direction,))
            return Assessment(self.scores, {"lift": allowance}).direction == plain.direction

        if plain.verdict == "unclear":
            return 1.0
        return None if self.obstacle else breaking_point(stands)

    @cached_property
    def obstacle(self) -> Obstacle | None:
        """Why no bound is available, if none is."""
        longest = self.scores.log.size.longest
        if self._propensity is None:
            return "slates"
        if longest > 1 and not self.ratios.discrete:
            return "amounts"
        if longest > LONGEST:
            return "long_episodes"
        if longest > 1 and self.scores.totals.effective_size(DR) < FEWEST_EFFECTIVE:
            return "few_paths"
        return None

    def balance(self) -> list[Balance]:
        """Return how far each column went with the action, before and after weighting.

        The strongest is first. Each figure is the largest over the actions, each against the rest.
        """
        if self._propensity is None:
            return []
        sample, kinds = self.scores.sample, self.scores.nuisances.columns
        stride = 1 + len(sample) // min(BALANCE_ROWS, memory.SMALL_SAMPLE // (len(kinds) + 1))
        rows, weight = sample.rows.gather_every(stride), sample.weight[::stride]
        arms = [
            (taken.to_numpy(), rest.to_numpy())
            for taken, offered in self.ratios.arms(rows)
            if taken.any() and (rest := offered & ~taken).any()
        ]
        inverse, table = weight / self._propensity[::stride], []
        for name, kind in kinds.items() if arms else ():
            segment = strata_of(rows[name], kind)[1]
            values = (segment[:, None] == np.unique(segment)).astype(float)
            if kind in ("number", "date") and rows[name].count():
                values = (
                    rows[name].fill_null(strategy="mean").clip(-1e100, 1e100).to_numpy()[:, None]
                )
            values = (values - values.mean(axis=0)) / np.maximum(values.std(axis=0), 1e-300)
            before, after = (max(_gap(values, w, *arm) for arm in arms) for w in (weight, inverse))
            odds = max(_odds(segment, weight / weight.mean(), *arm) for arm in arms)
            table.append(Balance(name, odds, before, after))
        return sorted(table, key=lambda each: -each.odds)[:MOST_LISTED]

    @cached_property
    def _propensity(self) -> Floats | None:
        return self.ratios.propensities(self.scores.sample)

    @np.errstate(all="ignore")
    def _allowance(self, figure: str, odds: float, ways: tuple[int, ...]) -> Allowance:
        """Return how much further each end of the bound's own interval lies than the estimate's."""
        sample, term = (
            self.scores.sample,
            terms(self.scores.tables, self.scores.choice.estimator)[figure],
        )
        plain, further = term.summed(sample).estimate(), {-1: 0.0, 1: 0.0}
        for way in ways:
            most = sum(part.most(odds, way * sign) for sign, part in self._exposures[figure])
            bound = replace(term, values=term.values + way * most).summed(sample).estimate()
            far, near = (bound.high, plain.high) if way > 0 else (bound.low, plain.low)
            further[way] = np.inf if far is None or near is None else max(way * (far - near), 0)
        return Allowance(further[-1], further[1])

    @cached_property
    def _exposures(self) -> dict[str, list[tuple[int, "Exposure"]]]:
        """What each figure is made of, with the sign of each part."""
        assert self._propensity is not None
        propensity, totals = self._propensity * self.ratios.discrete, self.scores.totals
        tables = {side: self.scores.tables[side] for side in totals.sides}
        sides = {
            n: Exposure(table, table.tilt * table.ratio, propensity) for n, table in tables.items()
        }
        lift = [(1, sides["policy"])]
        if (other := sides.get("against")) and self.scores.log.size.longest == 1:
            # Where both policies agree, the same bias meets both, and cancels.
            lift = [(1, replace(sides["policy"], weights=sides["policy"].weights - other.weights))]
        elif other:
            lift.append((-1, other))
        lift = lift if totals.differs else []
        return {side: [(1, exposure)] for side, exposure in sides.items()} | {"lift": lift}


@dataclass(frozen=True)
class Exposure:
    """How far hidden bias could move one estimate."""

    table: DecisionTable
    weights: Floats  # of each decision's own ratio; signed only where episodes have one step
    propensity: Floats  # of the logged action; 0 for an amount

    def most(self, odds: float, way: int) -> Floats:
        """Return for each episode the most that could be added (1) or taken away (-1).

        It goes back from the last step, as what could be added later is part of a step's outcome.
        """
        decisions, gamma = self.table.decisions, self.table.gamma
        bound, plain = np.zeros((2, len(decisions) + 1))
        turned, size = way * np.sign(self.weights), np.abs(self.weights)
        for rows, cells in self._steps:
            error, going = turned[rows] * self.table.td_error[rows], gamma * ~decisions.last[rows]
            outcome = error + going * bound[rows + 1]
            doubt = size[rows] * (1 - self.propensity[rows])
            level = turned[rows] * self.table.action_value[rows]
            loss = _least_loss(
                [outcome, outcome + level], doubt * decisions.weight[rows], cells, odds
            )
            bound[rows] = size[rows] * outcome + doubt * loss
            plain[rows] = size[rows] * (error + going * plain[rows + 1])
        return np.asarray((bound - plain)[:-1][decisions.first])

    @cached_property
    def _steps(self) -> list[tuple[Indices, list[Indices]]]:
        """From the last step: the weighted rows, and each cell's places among them."""
        decisions, spread, steps = self.table.decisions, _spreads(self.table), []
        for step in range(decisions.step.max(), -1, -1):
            rows = np.flatnonzero((decisions.step == step) & (self.weights != 0))
            count = len(rows) // CELL_ROWS
            spreads = int(np.clip(count**0.5, 1, MOST_SPREADS))
            levels = int(np.clip(count // spreads, 1, MOST_LEVELS))
            cells = [np.flatnonzero(self.weights[rows] * sign > 0) for sign in (1, -1)]
            for values, parts in ((spread, spreads), (self.table.action_value, levels)):
                cells = [cell[at] for cell in cells for at in _parted(values[rows][cell], parts)]
            steps.append((rows, cells))
        return steps


def pinball(misses: Floats, odds: float) -> Floats:
    """Return the most that (u - 1) miss can be, for u between 1 / odds and odds."""
    return np.maximum((odds - 1) * misses, (1 / odds - 1) * misses)


def _least_loss(
    outcomes: list[Floats], weight: Floats, cells: list[Indices], odds: float
) -> Floats:
    """Each cell takes the form of the outcome that gives the tighter bound.

    Errors suit an outcome that shifts with its mean, and the outcome itself suits a yes or no.
    """
    loss, level = np.zeros(len(weight)), odds / (1 + odds)
    for cell in cells:
        shares = weight[cell] + 1e-12
        forms = (outcome[cell] for outcome in outcomes)
        losses = [
            pinball(form - np.quantile(form, level, weights=shares, method="inverted_cdf"), odds)
            for form in forms
        ]
        loss[cell] = min(losses, key=shares.dot)
    return loss


def _parted(values: Floats, parts: int) -> list[Indices]:
    """Return the places of the values between each pair of quantiles. Ties stay together."""
    if not len(values):
        return []
    part = np.searchsorted(np.quantile(values, np.arange(1, parts) / parts), values)
    return [np.flatnonzero(part == each) for each in np.unique(part)]


def _spreads(table: DecisionTable) -> Floats:
    """Rank the rows by the size of error that their state leads one to expect."""
    decisions, sizes = table.decisions, np.abs(table.td_error)
    sizes = (sizes - sizes.mean()) / (sizes.std() or 1)
    trees = BoostedTrees.start(
        decisions.state, decisions.categorical, num_leaves=6, min_gain_to_split=12
    )
    for _ in range(SPREAD_ROUNDS):
        if not trees.grow(trees.fitted - sizes, np.ones(len(decisions))):
            break
    return trees.fitted


def breaking_point(stands: Callable[[float], bool]) -> float | None:
    """Return the least odds at which a verdict no longer stands, rounded up."""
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


def _gap(values: Floats, weight: Floats, taken: Flags, rest: Flags) -> float:
    """Return the largest standardised mean difference."""
    arm, other = (weight * side @ values / (weight @ side or 1) for side in (taken, rest))
    return float(np.abs(arm - other).max())


def _odds(segment: Indices, weight: Floats, taken: Flags, rest: Flags) -> float:
    """Return the largest factor between the odds of the action in a segment and in the log."""
    arm, other = (np.bincount(segment, weight * side) + 1e-9 for side in (taken, rest))
    share = arm.sum() / (arm + other).sum()
    odds = (arm + PRIOR_ROWS * share) / (other + PRIOR_ROWS * (1 - share)) * (1 - share) / share
    return float(np.maximum(odds, 1 / odds).max())
