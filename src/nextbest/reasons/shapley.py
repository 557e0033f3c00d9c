"""Shapley values of raw columns, for any model, by walks (Štrumbelj and Kononenko, 2014).

A walk starts at a background row and takes on the real row's cells, one column at a time. A
column's effect is the mean change at its step. So effects add up, and an unused column gets 0.
Every walk is also made in the opposite order, and all rows take the same walks.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl

from nextbest.arrays import Floats, Indices
from nextbest.errors import InputError
from nextbest.features.encoder import CHUNK_ROWS, Encoder
from nextbest.features.graph import Feed
from nextbest.features.profile import Profile
from nextbest.reasons.background import background
from nextbest.tables.layout import Kind

STEPS = 256  # runs of the model for one row, whatever its width: a few milliseconds
MOST_EXPLAINED = 2_000  # columns; a walk's cells grow with their square
# Rows of the wide background that `bias` is measured on, at most, and its runs of the model.
WIDE_ROWS, WIDE_STEPS = 1_000, 15_000

# From the packed steps of some rows, and those rows' places, to [row, step, figure].
Figures = Callable[[Feed, Indices], Floats]


class Walks:
    """They take steps only in the `used` columns, so that those get more walks."""

    def __init__(
        self, encoder: Encoder, kinds: Mapping[str, Kind], profile: Profile, used: Sequence[str]
    ) -> None:
        if (width := len(kinds)) > MOST_EXPLAINED:
            raise InputError(
                f"This policy reads {width:,} columns, past the limit of {MOST_EXPLAINED:,} for "
                "reasons. Train it on fewer, with --features."
            )
        self._encoder, self.kinds, self._profile = encoder, kinds, profile
        places = {name: place for place, name in enumerate(kinds)}
        self._owners = {
            tensor: np.array([places[name] for name in columns], np.intp)
            for tensor, columns in encoder.packed_columns().items()
        }
        self._used, width = [places[name] for name in used], len(used)
        pairs = max(1, STEPS // (2 * width + 2))
        random = np.random.RandomState(1)
        ranks = np.array([random.permutation(width) for _ in range(pairs)], np.intp)
        self._ranks = np.vstack([ranks, width - 1 - ranks])  # [walk, column]: the column's step
        taken = np.ones((2 * pairs * (width + 1), len(kinds)), bool)
        taken[:, self._used] = np.vstack(
            [rank < np.arange(width + 1)[:, None] for rank in self._ranks]
        )
        self._masks = {name: taken[:, owners] for name, owners in self._owners.items()}
        self._starts = background(profile, kinds, pairs)
        at = np.tile(np.arange(pairs), 2).repeat(width + 1)
        self._behind = {name: cells[at] for name, cells in self._encoder.pack(self._starts).items()}

    def effects(self, feed: Feed, figures: Figures) -> Floats:
        """[row, column, figure], for rows as the encoder packs them."""
        walks, width = self._ranks.shape

        def of(rows: Indices) -> Floats:
            own = {name: feed[name][rows] for name in self._owners}
            found = figures(self._mixed(own), rows)
            changes = np.diff(found.reshape(len(rows), walks, width + 1, -1), axis=2)
            effects = np.zeros((len(rows), len(self.kinds), changes.shape[-1]))
            effects[:, self._used] = changes[:, np.arange(walks)[:, None], self._ranks].mean(axis=1)
            return effects

        count, size = len(next(iter(feed.values()))), max(1, 2 * CHUNK_ROWS // walks // width)
        chunks = np.split(np.arange(count), range(size, count, size))
        if len(chunks) == 1:
            return of(chunks[0])
        with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
            return np.concatenate(list(pool.map(of, chunks)))

    def bias(self, outputs: Callable[[Feed], Floats]) -> Floats:
        """[column, output]: how far a column's few starting cells move the mean output.

        Added to the effects, it makes them as exact for an additive model as a wide background
        would, at no cost for each row.
        """
        width, starts = len(self._used), len(self._starts)
        rows = max(1, min(WIDE_ROWS, WIDE_STEPS // width) // starts) * starts
        wide = self._encoder.pack(background(self._profile, self.kinds, rows))
        few = self._encoder.pack(self._starts[np.arange(rows) % starts])
        usual = outputs(wide)
        moved = np.zeros((len(self.kinds), usual.shape[1]))
        for column in self._used:
            feed = {
                name: np.where(owners == column, *_padded(few[name], wide[name]))
                for name, owners in self._owners.items()
            }
            moved[column] = (outputs(feed) - usual).mean(axis=0)
        return moved

    def _mixed(self, own: Feed) -> Feed:
        """Every step of every walk, for each of these rows."""
        mixed = {}
        for name, mask in self._masks.items():
            real, made = _padded(own[name], self._behind[name])
            steps = np.where(mask if made.ndim > 1 else mask[:, 0], real[:, None], made)
            mixed[name] = steps.reshape(-1, *made.shape[1:])
        return mixed


def _padded(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Lists of ids differ in length, and are filled up with zeros."""
    if first.shape[1:] == second.shape[1:]:
        return first, second
    width = max(first.shape[1], second.shape[1])
    first, second = (np.pad(m, ((0, 0), (0, width - m.shape[1]))) for m in (first, second))
    return first, second
