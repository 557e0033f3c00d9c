"""The conditions that a small tree may split on, and the best one of a single column."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextbest.arrays import Flags, Floats, Indices
from nextbest.reasons.tree import Condition

BINS = 32  # of a column, in the search over pairs. `best_condition` then tries every value.
EVERY_SUBSET = 6  # up to this many labels, every way to part them is tried


@dataclass(frozen=True)
class RawColumn:
    """Plain arrays, since a search makes thousands of small selections."""

    name: str
    values: NDArray[Any]  # numbers; or places among `labels`, and just past them for any other
    labels: Sequence[str] | None = None  # those that a condition may name

    @classmethod
    def of(cls, cells: pl.Series, labels: Sequence[str] | None = None) -> "RawColumn":
        if labels is None:
            return cls(cells.name, cells.to_numpy())
        places = cells.fill_null("").cast(pl.Enum(labels), strict=False).to_physical()
        return cls(cells.name, places.cast(pl.Int64).fill_null(len(labels)).to_numpy(), labels)

    def where(self, rows: Flags) -> "RawColumn":
        return RawColumn(self.name, self.values[rows], self.labels)

    def meets(self, condition: Condition) -> Flags:
        if self.labels is None:
            return condition.holds_for(self.values)
        named = set(condition.labels)
        return np.asarray(np.array([*(each in named for each in self.labels), False])[self.values])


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


def binned(cells: RawColumn, gains: Floats) -> Binned | None:
    """None if nothing parts the rows. `gains` is [row, option]."""
    values = cells.values
    if cells.labels is not None:
        counts = np.bincount(values, minlength=len(cells.labels) + 1)
        common = np.argsort(-counts[:-1], kind="stable")[
            : min(BINS - 1, np.count_nonzero(counts[:-1]))
        ]
        places = np.full(len(counts), len(common))
        places[common] = np.arange(len(common))
        labels, codes = [cells.labels[each] for each in common], places[values]
        return (
            Binned(cells.name, codes, _subsets(codes, len(labels), gains), labels)
            if labels
            else None
        )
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
    cells: RawColumn, gain: Floats, fewest: int, slack: float = 0.0
) -> tuple[Condition, bool] | None:
    """The one that best picks out the rows with a `gain`, and whether they are those that meet it.

    Each side keeps `fewest` rows. With `slack`, a threshold is the roundest that loses no more.
    What the rows never held, be it a blank or a label, goes with the larger side.
    """
    if cells.labels is not None:
        return _best_labels(cells, cells.labels, gain, fewest, slack)
    values = cells.values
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
    threshold = distinct[last + 1]
    if slack:
        threshold = _roundest(distinct, curve >= curve[last] - slack, int(last))
    if blanks_down if not filled.all() else 2 * rows_below[last] > len(gain):
        return Condition(column=cells.name, low=threshold), bool(up)
    return Condition(column=cells.name, high=threshold), not up


def _best_labels(
    cells: RawColumn, labels: Sequence[str], gain: Floats, fewest: int, slack: float
) -> tuple[Condition, bool] | None:
    sums, counts = (np.bincount(cells.values, each, len(labels) + 1) for each in (gain, None))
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
