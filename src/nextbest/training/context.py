"""What bore on a log's actions and rewards, although the policy will not see it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from nextbest.arrays import Floats, Indices, Matrix
from nextbest.features.encoder import Encoder, fit_encoder
from nextbest.logs.log import Log
from nextbest.tables.layout import TIME


@dataclass(frozen=True, eq=False)
class Context:
    """Sets each row's confounders and time beside its state. Labels' codes still come last."""

    encoder: Encoder  # of the state
    confounders: Encoder | None
    times: Floats | None  # of a sample, in order

    @classmethod
    def fit(cls, log: Log, rows: pl.DataFrame, encoder: Encoder) -> Self:
        confounders = fit_encoder(rows, log.confounders) if log.confounders else None
        # Without --time, the order of rows may come from their actions or their outcomes.
        return cls(encoder, confounders, np.sort(_times(rows)) if log.columns.time else None)

    def __call__(self, rows: pl.DataFrame, state: Matrix) -> Matrix:
        parts = [(state, self.encoder)]
        if self.confounders:
            parts.append((self.confounders.encode(rows), self.confounders))
        numbers: list[Floats | Matrix] = [encoded[:, : each.dense] for encoded, each in parts]
        if self.times is not None:
            earlier = np.searchsorted(self.times, _times(rows)) / len(self.times)
            numbers.append((earlier[:, None] - 0.5) * 12**0.5)
        numbers.append(np.zeros((len(rows), int(not self.encoder.dense))))  # lines need a column
        codes = [encoded[:, each.dense : each.plain] for encoded, each in parts]
        return np.hstack(numbers + codes, dtype=np.float32)

    @property
    def dense(self) -> int:
        more = self.confounders.dense if self.confounders else 0
        return max(self.encoder.dense, 1) + more + (self.times is not None)

    @cached_property
    def own(self) -> Indices:
        """Where the state's own columns are."""
        dense, plain = self.encoder.dense, self.encoder.plain
        return np.append(np.arange(dense), self.dense + np.arange(plain - dense))


def _times(rows: pl.DataFrame) -> Floats:
    return rows[TIME].cast(pl.Float64).fill_null(strategy="forward").fill_null(0).to_numpy()
