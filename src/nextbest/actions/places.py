"""Lists of items as matrices of their indices, with -1 in the places that are not filled."""

from collections.abc import Iterator
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextbest.arrays import Indices

Places = NDArray[np.int32]


class Listed:
    """A column of lists, where null stands for all `count` items without spelling them out."""

    def __init__(self, lists: pl.Series, count: int = 0) -> None:
        own = lists.list.len().fill_null(0).to_numpy().astype(np.int64)
        self._flat = np.append(
            lists.explode(empty_as_null=False, keep_nulls=False).to_numpy(), np.int32(-1)
        )
        self._starts = own.cumsum() - own
        self._every = lists.is_null().to_numpy()
        self.lengths = np.where(self._every, count, own)

    @classmethod
    def taken(cls, actions: pl.Series) -> Self:
        """An ACTION column, of single items or of slates."""
        return cls(
            actions
            if actions.dtype == pl.List
            else pl.select(pl.concat_list(actions).list.drop_nulls()).to_series()
        )

    def first(self, width: int, rows: Indices | slice = slice(None)) -> Places:
        return self._at(np.arange(width)[None], rows)

    def sample(self, width: int, random: np.random.Generator) -> Places:
        """All of a row's items if they fit. Otherwise evenly spaced ones, from a random start."""
        stride = np.maximum(self.lengths / width, 1)[:, None]
        spots = (np.arange(width) + random.random((len(stride), 1))) * stride
        return self._at(spots.astype(np.int64), slice(None))

    def groups(self, cells: int) -> Iterator[tuple[Indices, Places]]:
        """Every row once with all of its items, about `cells` at a time, and few places empty."""
        order, start = np.argsort(-self.lengths, kind="stable"), 0
        while start < len(order):
            width = max(1, int(self.lengths[order[start]]))
            rows = order[start : (start := start + max(1, cells // width))]
            yield rows, self.first(width, rows)

    def _at(self, spots: NDArray[np.int64], rows: Indices | slice) -> Places:
        listed = self._flat.take(self._starts[rows, None] + spots, mode="clip")
        items = np.where(self._every[rows, None], spots, listed)
        return np.where(spots < self.lengths[rows, None], items, -1).astype(np.int32)


def taken_first(taken: Places, others: Places) -> Places:
    """The items that were taken, in order, then the others. As wide as `others`."""
    for column in taken.T:
        others = np.where(others == column[:, None], -1, others)
    both = np.hstack([taken, others])
    return np.take_along_axis(both, np.argsort(both < 0, axis=1, kind="stable"), 1)[
        :, : others.shape[1]
    ]
