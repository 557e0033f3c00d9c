"""mu(a | s) for one amount, as a location-scale model.

The amount is centre(s) + spread(s) times a deviate, whose shape is taken from the log.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nextbest.arrays import Floats, Matrix
from nextbest.models.boosting import BoostedTrees

BOOSTING: dict[str, Any] = {"learning_rate": 0.15, "num_leaves": 15, "min_data_in_leaf": 40}
MOST_TREES = 200
TAIL = 0.01  # the share of amounts at each end that is too thin to learn from
SLIPS = 0.0005  # the share at each end that may be mistyped, and must not bend the fit
RIDGE = 1e-4  # of the number of rows


@dataclass(frozen=True, eq=False)
class AmountBehaviour:
    """Trees alone would blur a rule that is a straight line, so they only correct one."""

    slopes: Floats
    intercept: float
    bend: BoostedTrees  # what the line misses
    log_spread: BoostedTrees
    deviates: Floats  # of the log's own amounts

    def standardised(self, state: Matrix, amount: Floats) -> tuple[Floats, Floats]:
        """Each amount's deviate, and the spread that it is measured in."""
        centre = state @ self.slopes + self.intercept + self.bend(state)
        spread = np.exp(self.log_spread(state))
        return (amount - centre) / spread, spread

    def calibrated(self, state: Matrix, amount: Floats) -> Self:
        """On rows that were not fitted, which show how far new rows will fall."""
        return replace(self, deviates=self.standardised(state, amount)[0]) if len(amount) else self

    def density(self, state: Matrix, amount: Floats) -> Floats:
        """From a histogram of the deviates, which keeps a hard edge hard. It is never 0."""
        deviates, spread = self.standardised(state, amount)
        low, high = np.quantile(self.deviates, [TAIL, 1 - TAIL])
        bins = int(np.ceil(2 * len(self.deviates) ** (1 / 3)))
        counts, edges = np.histogram(self.deviates, bins, (low, max(high, low + 1e-6)))
        heights = np.maximum(counts, 1) / len(self.deviates) / np.diff(edges)
        return np.asarray(heights[np.digitize(deviates, edges[1:-1])] / spread)


def fit_amount_behaviour(
    state: Matrix, amount: Floats, codes: Sequence[int] = ()
) -> AmountBehaviour:
    """Rows come in random order. `codes` are the columns of `state` that hold labels' codes."""
    held = np.arange(len(amount)) % 4 == 3
    amount = np.clip(amount, *np.quantile(amount, [SLIPS, 1 - SLIPS]))
    slopes, intercept = _line(state, amount, codes, held)

    def boosted(target: Floats, objective: str) -> BoostedTrees:
        rows, checked = state.astype(np.float32), held if held.any() else None
        return BoostedTrees.fit(
            rows, target, MOST_TREES, checked, codes, objective=objective, **BOOSTING
        )

    missed = amount - state @ slopes - intercept
    bend = boosted(missed, "l2")
    missed = missed - bend(state)
    usual = np.abs(missed).mean() or 1.0
    log_spread = boosted(np.abs(missed) / usual + 0.01, "gamma")  # which needs targets above 0
    behaviour = AmountBehaviour(slopes, intercept, bend, log_spread, np.zeros(1))
    return behaviour.calibrated(state[held], amount[held])


def _line(
    state: Matrix, amount: Floats, codes: Sequence[int], held: NDArray[np.bool_]
) -> tuple[Floats, float]:
    """Least squares, shrunk as far as the held rows ask."""
    middle, mean = state.mean(axis=0, dtype=np.float64), amount.mean()
    centred = state - middle
    centred[:, list(codes)] = 0
    fitted = centred[~held]
    damped = fitted.T @ fitted + RIDGE * len(fitted) * np.diag(centred.var(axis=0) + 1e-9)
    slopes = np.linalg.solve(damped, fitted.T @ (amount[~held] - mean))
    guess = centred[held] @ slopes
    slopes *= np.clip(guess @ (amount[held] - mean) / (guess @ guess + 1e-30), 0, 1)
    return slopes, float(mean - middle @ slopes)
