"""The old rule's habit: where it put one amount in each state, and how widely.

An amount is modelled as centre(state) + spread(state) times a deviate of any shape.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]

BOOSTING = {
    "learning_rate": 0.15,
    "num_leaves": 15,
    "min_data_in_leaf": 40,
    "max_bin": 127,
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}
MOST_TREES = 200
RIDGE = 1e-4  # of the number of rows


@dataclass(frozen=True, eq=False)
class Habit:
    """Trees alone would blur a rule that is a straight line, so they only correct one."""

    slopes: Floats
    intercept: float
    bend: Any  # a LightGBM Booster for what the line misses
    log_spread: Any  # and one for the spread
    deviates: Floats  # of the log's own amounts, sorted

    def centre(self, state: Floats) -> Floats:
        return np.asarray(state @ self.slopes + self.intercept + self.bend.predict(state))

    def spread(self, state: Floats) -> Floats:
        return np.asarray(np.exp(self.log_spread.predict(state, raw_score=True)))


def fit_habit(state: Floats, amount: Floats, codes: list[int], seed: int = 0) -> Habit:
    """`codes` are the columns of `state` that hold labels' codes."""
    checked = np.random.default_rng(seed).permutation(len(amount)) % 4 == 3
    slopes, intercept = _line(state, amount, codes, checked)
    missed = amount - state @ slopes - intercept
    bend = _boost(state, missed, codes, checked, "l2")
    missed = missed - bend.predict(state)
    distance = np.abs(missed) + 0.01 * np.abs(missed).mean() + 1e-7  # above 0, for the logarithm
    log_spread = _boost(state, distance, codes, checked, "gamma")
    # Rows that were not fitted show how far new rows will fall.
    deviates = (missed / log_spread.predict(state))[checked if checked.any() else ~checked]
    return Habit(slopes, intercept, bend, log_spread, np.sort(deviates))


def _line(
    state: Floats, amount: Floats, codes: list[int], checked: NDArray[np.bool_]
) -> tuple[Floats, float]:
    """Least squares, shrunk as far as the checked rows ask."""
    middle, mean = state.mean(axis=0, dtype=np.float64), amount.mean()
    centred = state - middle
    centred[:, codes] = 0
    fitted = centred[~checked]
    damped = fitted.T @ fitted + RIDGE * len(fitted) * np.diag(centred.var(axis=0) + 1e-9)
    slopes = np.linalg.solve(damped, fitted.T @ (amount[~checked] - mean))
    guess = centred[checked] @ slopes
    slopes *= np.clip(guess @ (amount[checked] - mean) / (guess @ guess + 1e-30), 0, 1)
    return slopes, float(mean - middle @ slopes)


def _boost(
    state: Floats, target: Floats, codes: list[int], checked: NDArray[np.bool_], objective: str
) -> Any:
    import lightgbm

    settings = BOOSTING | {"objective": objective}
    rows = lightgbm.Dataset(state[~checked], target[~checked], categorical_feature=codes)
    if not checked.any():
        return lightgbm.train(settings, rows, 1)
    check = rows.create_valid(state[checked], target[checked])
    return lightgbm.train(settings | {"early_stopping_round": 5}, rows, MOST_TREES, [check])
