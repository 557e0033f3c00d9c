"""How far each recorded column went with the action, before and after weighting."""

from collections.abc import Iterator, Mapping

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.arrays import Flags, Floats, Indices
from nextbest.evaluation.result import Balance
from nextbest.logs.groups import strata_of
from nextbest.models.decisions import Decisions
from nextbest.tables.kinds import Kind
from nextbest.tables.layout import ACTION, AVAILABLE

MOST_COMPARED, MOST_LISTED = 6, 20  # actions, and columns
MOST_ROWS = 40_000
PRIOR_ROWS = 20  # at the usual share, added to each segment so that a small one has no wild odds


def balance(seen: Decisions, kinds: Mapping[str, Kind], propensity: Floats) -> list[Balance]:
    """Strongest first. Each figure is the largest over the actions, each set against the rest."""
    stride = 1 + len(seen) // min(MOST_ROWS, memory.SMALL_SAMPLE // (len(kinds) + 1))
    rows, weight = seen.rows.gather_every(stride), seen.weight[::stride]
    arms, inverse = list(_arms(rows)), weight / propensity[::stride]
    found = []
    for name, kind in kinds.items() if arms else ():
        segment = strata_of(rows[name], kind)[1]
        values = (segment[:, None] == np.unique(segment)).astype(float)
        if kind in ("number", "date") and rows[name].count():
            values = rows[name].fill_null(strategy="mean").clip(-1e100, 1e100).to_numpy()[:, None]
        values = (values - values.mean(axis=0)) / np.maximum(values.std(axis=0), 1e-300)
        before, after = (max(_gap(values, w, *arm) for arm in arms) for w in (weight, inverse))
        odds = max(_odds(segment, weight / weight.mean(), *arm) for arm in arms)
        found.append(Balance(name, odds, before, after))
    return sorted(found, key=lambda each: -each.odds)[:MOST_LISTED]


def _arms(rows: pl.DataFrame) -> Iterator[tuple[Flags, Flags]]:
    """The rows that took an action, and those that could have. Amounts are high or low."""
    action = rows[ACTION]
    if action.dtype.is_integer():
        common = np.argsort(-np.bincount(action.to_numpy()), kind="stable")[:MOST_COMPARED]
        listed = rows[AVAILABLE].list
        arms = [(action == a, listed.contains(a).fill_null(True)) for a in common.tolist()]
    else:
        arms = [(action.arr.first() > action.arr.first().median(), action.is_not_null())]
    for taken, offered in arms:
        if taken.any() and (rest := offered & ~taken).any():
            yield taken.to_numpy(), rest.to_numpy()


def _gap(values: Floats, weight: Floats, taken: Flags, rest: Flags) -> float:
    """The standardised mean difference."""
    own, other = (weight * side @ values / (weight @ side or 1) for side in (taken, rest))
    return float(np.abs(own - other).max())


def _odds(segment: Indices, weight: Floats, taken: Flags, rest: Flags) -> float:
    """The largest factor between the odds of the action in a segment and in the whole log."""
    own, other = (np.bincount(segment, weight * side) + 1e-9 for side in (taken, rest))
    share = own.sum() / (own + other).sum()
    odds = (own + PRIOR_ROWS * share) / (other + PRIOR_ROWS * (1 - share)) * (1 - share) / share
    return float(np.maximum(odds, 1 / odds).max())
