"""Made-up rows that stand for what a run learned from. Each column is drawn by itself."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from nextbest.arrays import Floats, Indices
from nextbest.features.profile import ColumnProfile, Profile
from nextbest.tables.kinds import KINDS, ColumnKind, Kind

RARE = "(a rare label)"  # an encoder reads it as it does any that it never saw
MOST_APART, COSINES = 12, 3  # columns that are evened out, and how finely
SWAPS, FEW_ROWS = 2, 100  # for each cell; and the rows past which chance is even enough


def background(
    profile: Profile, kinds: Mapping[str, Kind], rows: int, apart: Sequence[int] = ()
) -> pl.DataFrame:
    """A Latin hypercube in the form of layout.py, and the same one every time.

    The columns in the places `apart` are also kept from going together by chance.
    """
    random = np.random.RandomState(0)  # whose stream NumPy keeps from one version to the next
    ranks = np.array([random.permutation(rows) for _ in kinds])
    if 1 < len(apart) <= MOST_APART and len(apart) < rows <= FEW_ROWS:
        ranks[list(apart)] = _least_dependent(len(apart), rows, random)
    return pl.DataFrame(
        _column(profile.columns[name], KINDS[kind], (own + 0.5) / rows, random).alias(name)
        for (name, kind), own in zip(kinds.items(), ranks, strict=True)
    )


def _least_dependent(columns: int, rows: int, random: np.random.RandomState) -> Indices:
    """Swaps within a column are kept where they even out each pair's joint distribution.

    That is measured by the products of the first cosines of the ranks, which should sum to 0.
    """
    ranks = np.array([random.permutation(rows) for _ in range(columns)])
    orders = np.arange(1, COSINES + 1)
    waves = np.cos(np.pi * np.outer(np.arange(rows) + 0.5, orders) / rows) / orders
    for column in np.arange(SWAPS * columns * rows) % columns:
        own = waves[ranks[column]]
        others = np.hstack([waves[each] for each in np.delete(ranks, column, axis=0)])
        one = random.randint(rows)
        moves = (own - own[one])[:, :, None] * (others[one] - others)[:, None]
        other = ((own.T @ others + moves) ** 2).sum(axis=(1, 2)).round(9).argmin()
        ranks[column, [one, other]] = ranks[column, [other, one]]
    return ranks


def _column(
    kept: ColumnProfile, kind: ColumnKind, levels: Floats, random: np.random.RandomState
) -> pl.Series:
    rows = len(levels)
    if kind.is_categorical:
        labels = pl.Series([None, *kept.shares, RARE], dtype=pl.String)
        return labels[np.cumsum([kept.missing, *kept.shares.values()]).searchsorted(levels)]
    if kind.is_nested:
        held = {label: random.permutation(levels) < share for label, share in kept.shares.items()}
        cells = [[label for label in held if held[label][row]] for row in range(rows)]
        scored = ({key: kept.scores[key] for key in cell} for cell in cells)
        return kind.series("", scored if kind.is_scored else cells)
    values, count = np.array([np.nan, *kept.quantiles]), len(kept.quantiles)
    ends = np.linspace(kept.missing, 1, count + 1)[:-1]
    return pl.Series(values[ends.searchsorted(levels)], nan_to_null=True)
