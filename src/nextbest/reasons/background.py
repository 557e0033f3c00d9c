"""Made-up rows that stand for what a run learned from. Each column is drawn by itself."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from nextbest.arrays import Floats
from nextbest.features.profile import ColumnProfile, Profile
from nextbest.tables.layout import Kind
from nextbest.tables.survey import MAP

RARE = "(a rare label)"  # an encoder reads it as it does any that it never saw


def background(profile: Profile, kinds: Mapping[str, Kind], rows: int) -> pl.DataFrame:
    """A Latin hypercube in the form of layout.py, and the same one every time."""
    random = np.random.RandomState(0)  # whose stream NumPy keeps from one version to the next
    return pl.DataFrame(
        _column(profile.columns[name], kind, rows, random).alias(name)
        for name, kind in kinds.items()
    )


def _column(kept: ColumnProfile, kind: Kind, rows: int, random: np.random.RandomState) -> pl.Series:
    def levels() -> Floats:
        return np.asarray((random.permutation(rows) + 0.5) / rows)

    if kind == "label":
        labels = pl.Series([None, *kept.shares, RARE], dtype=pl.String)
        return labels[np.cumsum([kept.missing, *kept.shares.values()]).searchsorted(levels())]
    if kind in ("list", "map"):
        held = {label: levels() < share for label, share in kept.shares.items()}
        cells = [[label for label in held if held[label][row]] for row in range(rows)]
        if kind == "list":
            return pl.Series(cells, dtype=pl.List(pl.String))
        entries = [[{"key": key, "value": kept.scores[key]} for key in cell] for cell in cells]
        return pl.Series(entries, dtype=MAP)
    values, count = np.array([np.nan, *kept.quantiles]), len(kept.quantiles)
    ends = np.linspace(kept.missing, 1, count + 1)[:-1]
    return pl.Series(values[ends.searchsorted(levels())], nan_to_null=True)
