"""Whether a log's few states hold all of the past that matters.

State ratios that follow an episode's earlier actions are safe where rows forget something, but
over six steps they can double the interval. Where states repeat, the need for them can be tested.
"""

import numpy as np
import polars as pl

from nextbest.arrays import Floats, Indices
from nextbest.maths.returns import returns_to_go
from nextbest.models.decisions import Decisions
from nextbest.tables.layout import ACTION

FEWEST_ALIKE = 8  # rows that share a state, a step and an action, on average
TELLING = 3.0  # standard errors; of a dozen idle columns, one passes this in 3% of logs


def is_markov(seen: Decisions, columns: int, gamma: float) -> bool:
    """The first `columns` are the state. None of the others may tell of what an action brings."""
    if not seen.rows[ACTION].dtype.is_integer():
        return False
    own = pl.DataFrame(np.column_stack([seen.state[:, :columns], seen.step]))
    state = _numbered(own.hash_rows().to_numpy())
    cell = _numbered(
        state * (1 + seen.rows[ACTION].to_numpy().max()) + seen.rows[ACTION].to_numpy()
    )
    if len(seen) < FEWEST_ALIKE * (cell.max() + 1):
        return False
    discount = np.where(seen.last, 0.0, gamma)
    value = _means(returns_to_go(seen.reward, discount), state)
    brought = seen.reward + discount * np.roll(value, -1)
    surprise = _centred(brought, cell)
    scores = (surprise * _centred(each.astype(float), cell) for each in seen.state.T[columns:])
    return all(abs(each.sum()) <= TELLING * np.linalg.norm(each) for each in scores)


def _numbered(keys: np.ndarray) -> Indices:
    return np.unique(keys, return_inverse=True)[1]


def _means(values: Floats, group: Indices) -> Floats:
    return np.asarray((np.bincount(group, values) / np.bincount(group))[group])


def _centred(values: Floats, group: Indices) -> Floats:
    """What is left is 0 where it is only rounding."""
    left = values - _means(values, group)
    return np.where(np.abs(left) > 1e-9 * np.abs(values).max(), left, 0)
