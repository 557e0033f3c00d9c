"""The conditions that a small tree may split on, and the best one of a single column."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import polars as pl

from nextbest.arrays import Flags, Floats, Indices
from nextbest.reasons.tree import Condition

BINS = 32  # of a column, in the search over pairs. `best_condition` then tries every value.
EVERY_SUBSET = 6  # up to this many labels, every way to part them is tried

Names = Mapping[str, Sequence[str]]  # the labels that a condition may name, for each such column


@dataclass(frozen=True)
class Binned:
    """A column's rows in at most BINS bins, and the ways to part those."""

    column: str
    codes: Indices
    sides: Flags  # [condition, bin]: whether the bin's rows meet it
    values: Sequence[float] | Sequence[str]  # each bin's lowest, but for the last: blank or rare

    def condition(self, index: int) -> Condition:
        met = np.flatnonzero(self.sides[index]).tolist()
        if isinstance(self.values[0], str):
            return Condition(column=self.column, labels=sorted(self.values[each] for each in met))
        after = met[-1] + 1
        return Condition(
            column=self.column,
            low=self.values[met[0]] if met[0] else None,
            high=self.values[after] if after < len(self.values) else None,
        )


def binned(cells: pl.Series, gains: Floats, names: Names) -> Binned | None:
    """None if nothing parts the rows. `gains` is [row, option]."""
    if cells.name in names:
        labels, codes = _coded(cells, names[cells.name])
        return (
            Binned(cells.name, codes, _subsets(codes, len(labels), gains), labels)
            if labels
            else None
        )
    values = cells.to_numpy()
    known = np.sort(values[filled := np.isfinite(values)])
    lowest = np.unique(known)
    if len(lowest) >= BINS:
        lowest = np.unique(known[np.arange(BINS - 1) * len(known) // (BINS - 1)])
    if len(lowest) < 1 + filled.all():
        return None
    below = np.tri(len(lowest), len(lowest) + 1, dtype=bool)
    above = below[-1] & ~below[:-1]
    sides = below[:-1] if filled.all() else np.vstack([below, above])
    codes = np.where(filled, np.searchsorted(lowest, values, "right") - 1, len(lowest))
    return Binned(cells.name, codes, sides, lowest.tolist())


def _coded(cells: pl.Series, names: Sequence[str]) -> tuple[list[str], Indices]:
    """The commonest labels that may be named, and each row's place among them or just after."""
    cells = cells.fill_null("").alias("label")
    counts = cells.filter(cells.is_in(names)).value_counts()
    labels = counts.sort("count", "label", descending=[True, False])["label"].head(BINS - 1)
    places = cells.cast(pl.Enum(labels), strict=False).to_physical().cast(pl.Int64)
    return labels.to_list(), places.fill_null(len(labels)).to_numpy()


def _subsets(codes: Indices, count: int, gains: Floats) -> Flags:
    """Every set of a few labels. Of more: each alone, and those that gain most from an option."""
    if count <= EVERY_SUBSET:
        return np.asarray(np.arange(1, 2**count)[:, None] >> np.arange(count + 1) & 1, bool)
    advantages = (gains - gains.mean(axis=1, keepdims=True)).T
    means = np.array([np.bincount(codes, each)[:count] for each in advantages])
    ranks = (-means / np.bincount(codes)[:count]).argsort(axis=1).argsort(axis=1)
    sizes = np.unique(np.linspace(2, count, max(2, 2 * BINS // len(ranks))).round())
    sets = np.vstack([np.eye(count, dtype=bool), *(ranks < size for size in sizes)])
    return np.pad(np.unique(sets, axis=0), ((0, 0), (0, 1)))


def best_condition(
    cells: pl.Series, gain: Floats, names: Names, fewest: int, slack: float = 0.0
) -> tuple[Condition, bool] | None:
    """The one that best picks out the rows with a `gain`, and whether they are those that meet it.

    Each side keeps `fewest` rows. A threshold is the roundest that loses no more than `slack`.
    What the rows never held, be it a blank or a label, goes with the larger side.
    """
    if cells.name in names:
        return _best_labels(cells, gain, names[cells.name], fewest, slack)
    values = cells.to_numpy()
    filled = np.isfinite(values)
    distinct, place = np.unique(values[filled], return_inverse=True)
    below, rows_below = np.bincount(place, gain[filled]).cumsum(), np.bincount(place).cumsum()
    if not len(distinct):
        return None
    # [blanks go up or down, the highest value that goes down]
    sums = np.array([below, below + gain[~filled].sum()])
    counts = np.array([rows_below, rows_below + (~filled).sum()])
    allowed = np.minimum(counts, len(gain) - counts) >= fewest
    earned = np.where(allowed, np.array([sums, gain.sum() - sums]), -np.inf)
    up, blanks_down, last = np.unravel_index(earned.argmax(), earned.shape)
    if not allowed[blanks_down, last]:
        return None
    if last == len(distinct) - 1:
        return Condition(column=cells.name), not up
    curve = earned[up, blanks_down]
    threshold = _roundest(distinct, curve >= curve[last] - slack, int(last))
    if blanks_down if not filled.all() else 2 * rows_below[last] > len(gain):
        return Condition(column=cells.name, low=threshold), bool(up)
    return Condition(column=cells.name, high=threshold), not up


def _best_labels(
    cells: pl.Series, gain: Floats, names: Sequence[str], fewest: int, slack: float
) -> tuple[Condition, bool] | None:
    labels, codes = _coded(cells, names)
    sums, counts = (np.bincount(codes, each, len(labels) + 1) for each in (gain, None))
    rest_gains = sums[-1] > 0 if counts[-1] else 2 * counts[sums > 0].sum() > len(gain)
    named = (-sums if rest_gains else sums)[:-1] > slack / len(sums)
    if not fewest <= counts[:-1][named].sum() <= len(gain) - fewest:
        return None
    chosen = sorted(label for label, each in zip(labels, named, strict=True) if each)
    return Condition(column=cells.name, labels=chosen), not rest_gains


def _roundest(distinct: Floats, good: Flags, best: int) -> float:
    """The number with the fewest digits, near the `best` value, that parts them just after a
    `good` one."""
    near, size = Decimal(distinct[best + 1]), Decimal(np.abs(distinct[best : best + 2]).max())
    for power in range(size.adjusted() + 2, size.adjusted() - 15, -1):
        for step in (Decimal(10) ** power, Decimal(10) ** power / 2):
            whole = (near / step).to_integral_value()
            for threshold in (float((whole + more) * step) + 0.0 for more in (0, -1, 1)):
                last = int(np.searchsorted(distinct, threshold)) - 1
                if 0 <= last < len(distinct) - 1 and good[last]:
                    return threshold
    return float(near)
