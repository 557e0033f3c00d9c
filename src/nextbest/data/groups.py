"""A column's values as a few named groups: for segments, and for checks within groups."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from nextbest.arrays import Indices
from nextbest.data.kinds import KINDS, Kind
from nextbest.data.privacy import FEWEST_CUSTOMERS, rounded_among
from nextbest.errors import listing

MOST_GROUPS = 20  # labels; the rarer ones are taken together
MOST_STRATA = 6  # likewise, where each group must be large enough for a check of its own
STRATA_ROWS = 10_000  # place a quartile to within a hundredth of the rows
FEW_NUMBERS = 8  # a column with no more is shown by its values, and any other by quarters
NAMED_DIGITS = 5  # as in a price or a postcode; a longer number may be one customer's
BLANK, OTHERS = "(blank)", "(the others)"


@dataclass(frozen=True)
class Proxy:
    """What stands in for a protected column."""

    protected: str
    columns: list[str]  # one feature, or several that tell it together
    strength: float  # from 0 to 1

    @property
    def warning(self) -> str:
        one = len(self.columns) == 1
        return (
            f"{listing(self.columns)} {'stands' if one else 'together stand'} in for the protected "
            f'column "{self.protected}", and account{"s" * one} for {self.strength:.0%} of its '
            f"variation. A policy that sees {'it' if one else 'them'} can still treat the groups "
            f"differently. See the results by group, or add {'it' if one else 'them'} to --ignore."
        )


def groups_of(
    cells: pl.Series, most: int = MOST_GROUPS, common: Collection[Any] | None = None
) -> dict[str, pl.Expr]:
    """Return a condition on the column for each group. Every value meets exactly one.

    If the `common` values are given, no other gets a group of its own.
    """
    cell = pl.col(cells.name)
    if cells.dtype.is_float():
        cell = pl.when(cell.is_finite()).then(cell)
    filled = cells.to_frame().select(cell).to_series().drop_nulls().sort()
    ordered = cells.dtype != pl.String
    found = (
        _quarters(cell, filled)
        if ordered and filled.n_unique() > FEW_NUMBERS
        else _values(cell, filled, most, common)
    )
    return found | {BLANK: cell.is_null()}


def strata_of(cells: pl.Series, kind: Kind) -> tuple[list[str], Indices]:
    """Return the names of a few groups, and each row's group. Dates go by their weekday."""
    column = pl.select(value=KINDS[kind].stratum(pl.lit(cells)))
    groups = groups_of(column["value"].sample(min(len(cells), STRATA_ROWS), seed=0), MOST_STRATA)
    codes = pl.coalesce(pl.when(held).then(code) for code, held in enumerate(groups.values()))
    return list(groups), column.select(codes).to_series().to_numpy().astype(np.intp)


def _quarters(cell: pl.Expr, ordered: pl.Series) -> dict[str, pl.Expr]:
    """Group by quartiles, which are rounded, since each is one row's value."""
    edges = ordered.gather([(len(ordered) - 1) * n // 4 for n in (1, 2, 3)])
    if edges.dtype.is_numeric():
        edges = pl.Series(rounded_among(edges.to_numpy(), ordered.to_numpy(), np.ceil))
    elif edges[-1] - edges[0] > timedelta(days=2):
        edges = edges.dt.truncate("1d")
    edges = edges.unique().sort()
    between = {
        f"over {_text(low)}, up to {_text(high)}": cell.is_between(low, high, "right")
        for low, high in pairwise(edges)
    }
    first, last = edges[0], edges[-1]
    return {f"up to {_text(first)}": cell <= first, **between, f"over {_text(last)}": cell > last}


def _values(
    cell: pl.Expr, filled: pl.Series, most: int, common: Collection[Any] | None
) -> dict[str, pl.Expr]:
    if common is not None:
        filled = filled.filter(filled.is_in(pl.Series(list(common), dtype=filled.dtype).implode()))
    counts = filled.alias("value").value_counts().sort("count", "value", descending=[True, False])
    if len(counts) > most:
        counts = counts.filter(pl.col("count") >= FEWEST_CUSTOMERS).head(most)
    named = counts["value"].sort()
    named = named.filter(~named.is_in([BLANK, OTHERS])) if named.dtype == pl.String else named
    others = cell.is_not_null() & ~cell.is_in(named.implode())
    groups: dict[str, pl.Expr] = {}
    for value in named:
        name = _text(value)
        if isinstance(value, float) and float(f"{value:.{NAMED_DIGITS}g}") != value:
            short = float(rounded_among(value, named.to_numpy()))
            name = name if short == value else f"about {_text(short)}"
        groups[name] = groups[name] | (cell == value) if name in groups else cell == value
    return groups | {OTHERS: others}


def _text(value: Any) -> str:
    if isinstance(value, datetime):
        return value.isoformat(" ", "seconds").removesuffix(" 00:00:00")
    return value if isinstance(value, str) else repr(value).lower().removesuffix(".0")
