"""Shapley values of raw columns, by permutation sampling (Štrumbelj and Kononenko, 2014).

A walk is one permutation of the columns. It starts at a background row and takes on the real row's
cells, one column at a time. A column's effect is the mean change of the output at its step. So
effects add up, and an unused column gets 0. Every walk is also made in the opposite order
(antithetic sampling), and all rows take the same walks.

Background rows are made up from the run's profile, with each column drawn by itself.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl

from nextbest.arrays import Floats, Indices
from nextbest.data.kinds import KINDS, ColumnKind, Kind
from nextbest.errors import InputError
from nextbest.policy.features.encoder import CHUNK_ROWS, Encoder
from nextbest.policy.features.graph import Feed
from nextbest.policy.features.profile import ColumnProfile, Profile

# The most runs of the model for one row, on the columns that matter. A few pairs of walks do
# where their effects are this close to those, as a share of their size. Steps and rules need more.
MOST_STEPS, FEW_PAIRS, CLOSE = 256, 8, 0.05
TRIED_ROWS = 128  # on which that is tried
MOST_EXPLAINED = 2_000  # columns; a walk's cells grow with their square
# Rows of the wide background that columns are tried on, at most, and its runs of the model.
WIDE_ROWS, WIDE_STEPS = 1_000, 30_000
MINOR = 0.1  # of the largest sway; a column with less is hardly ever a leading reason

# From the packed steps of some rows, and those rows' places, to [row, step, figure].
Figures = Callable[[Feed, Indices], Floats]
Model = Callable[[Feed], Floats]  # to [row, output]

RARE = "(a rare label)"  # an encoder reads it as it does any that it never saw
MOST_APART, COSINES = 12, 3  # columns that are evened out, and how finely
SWAPS, FEW_ROWS = 2, 100  # for each cell; and the rows past which chance is even enough


class Background:
    """The rows that walks start from, and how one column's cells are swapped for others."""

    def __init__(self, encoder: Encoder, kinds: Mapping[str, Kind], profile: Profile) -> None:
        if (width := len(kinds)) > MOST_EXPLAINED:
            raise InputError(
                f"This policy reads {width:,} columns, past the limit of {MOST_EXPLAINED:,} for "
                "reasons. Train it on fewer, with --features."
            )
        self._encoder, self._kinds, self._profile, self.width = encoder, kinds, profile, width
        places = {name: place for place, name in enumerate(kinds)}
        self.owners = {
            tensor: np.array([places[name] for name in columns], np.intp)
            for tensor, columns in encoder.packed_columns().items()
        }

    def rows(self, count: int, columns: Sequence[int]) -> Feed:
        return self._encoder.pack(background_rows(self._profile, self._kinds, count, columns))

    def sways(self, model: Model, columns: Sequence[int]) -> Floats:
        """The root mean square change of the outputs, when each column takes another row's cell."""
        wide = self.rows(
            count := int(np.clip(WIDE_STEPS // 2 // len(columns), 2, WIDE_ROWS)), columns
        )
        before = model(wide)

        def swapped(column: int) -> Feed:
            return {
                name: np.where(owners == column, np.roll(wide[name], count // 2, 0), wide[name])
                for name, owners in self.owners.items()
            }

        changes = np.array([model(swapped(column)) for column in columns]) - before
        return np.asarray(np.sqrt((changes**2).mean(axis=(1, 2))))


class Walks:
    """Walks through some of the columns. The others keep the real row's cells, but for the `later`.

    Those stay where their own one walk will start, so that no interaction is counted twice.
    """

    def __init__(
        self, background: Background, columns: Sequence[int], walks: int, later: Sequence[int] = ()
    ) -> None:
        """The second half of the `walks` go back through the orders of the first."""
        self._background, self.columns, width = background, list(columns), len(columns)
        pairs = -(-walks // 2)
        random = np.random.RandomState(1)
        ranks = np.array([random.permutation(width) for _ in range(pairs)], np.intp)
        self._ranks = np.vstack([ranks, width - 1 - ranks])[:walks]  # [walk, column]: its step
        # A pair of walks shares its first step, and all share their last, so each is run once.
        self._steps = np.arange(walks * (width + 1)).reshape(walks, width + 1)
        self._steps[:, 0] = self._steps[np.arange(walks) % pairs, 0]
        self._steps[:, -1] = self._steps[0, -1]
        run, self._steps = np.unique(self._steps, return_inverse=True)
        walk, step = np.divmod(run, width + 1)
        taken = np.ones((len(run), background.width), bool)
        taken[:, self.columns] = self._ranks[walk] < step[:, None]
        taken[:, list(later)] = False
        self._masks = {name: taken[:, owners] for name, owners in background.owners.items()}
        starts, middle = background.rows(pairs, columns), background.rows(1, later)
        self._behind = {
            name: np.where(np.isin(owners, later), *_padded(middle[name], starts[name]))[
                walk % pairs
            ]
            for name, owners in background.owners.items()
        }

    def effects(self, feed: Feed, figures: Figures) -> Floats:
        """[row, own column, figure], for rows as the encoder packs them."""
        runs, walks = self._steps.max() + 1, np.arange(len(self._ranks))[:, None]

        def of(rows: Indices) -> Floats:
            own = {name: feed[name][rows] for name in self._masks}
            found = figures(self._mixed(own), rows).reshape(len(rows), runs, -1)
            changes = np.diff(found[:, self._steps], axis=2)
            return np.asarray(changes[:, walks, self._ranks].mean(axis=1))

        count, size = len(next(iter(feed.values()))), max(1, 2 * CHUNK_ROWS // runs)
        chunks = np.split(np.arange(count), range(size, count, size))
        if len(chunks) == 1:
            return of(chunks[0])
        with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
            return np.concatenate(list(pool.map(of, chunks)))

    def bias(self, model: Model) -> Floats:
        """[own column, output]: what the few starting rows take off every row's effects.

        Over rows like the background's, effects should average 0. So adding this makes them nearly
        as exact as a wide background would, at no cost for each row.
        """
        count = int(np.clip(WIDE_STEPS // (self._steps.max() + 1), 2, WIDE_ROWS))
        wide = self._background.rows(count, self.columns)
        return np.asarray(-self.effects(wide, lambda steps, _: model(steps)).mean(axis=0))

    def _mixed(self, own: Feed) -> Feed:
        """Every step of every walk, for each of these rows."""
        mixed = {}
        for name, mask in self._masks.items():
            real, made = _padded(own[name], self._behind[name])
            steps = np.where(mask if made.ndim > 1 else mask[:, 0], real[:, None], made)
            mixed[name] = steps.reshape(-1, *made.shape[1:])
        return mixed


def planned(background: Background, columns: Sequence[int], model: Model | None) -> list[Walks]:
    """Plan many walks through the columns that move the model, and one through the rest."""
    minor: list[int] = []
    if model:
        sway = background.sways(model, columns)
        minor = [c for c, own in zip(columns, sway, strict=True) if own < MINOR * sway.max()]
    major = sorted(set(columns) - set(minor))
    pairs = max(1, MOST_STEPS // (2 * len(major) - 1))
    first = Walks(background, major, 2 * pairs, minor)
    if model and pairs > FEW_PAIRS:
        few, rows = (
            Walks(background, major, 2 * FEW_PAIRS, minor),
            background.rows(TRIED_ROWS, major),
        )
        rough, fine = (each.effects(rows, lambda steps, _: model(steps)) for each in (few, first))
        is_close = (rough - fine).var(axis=0).sum() <= CLOSE**2 * fine.var(axis=0).sum()
        first = few if is_close else first
    return [first, *([Walks(background, minor, 1)] if minor else [])]


def _padded(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Lists of ids differ in length, and are filled up with zeros."""
    if first.shape[1:] == second.shape[1:]:
        return first, second
    width = max(first.shape[1], second.shape[1])
    first, second = (np.pad(m, ((0, 0), (0, width - m.shape[1]))) for m in (first, second))
    return first, second


def background_rows(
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
