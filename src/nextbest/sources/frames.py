"""A Polars or pandas frame as a table."""

from typing import Any

import polars as pl

from nextbest.errors import InputError
from nextbest.scratch import Scratch
from nextbest.sources.pieces import piece_of, stacked
from nextbest.tables.table import Table

NAME = "the frame"


def open_frame(source: Any, encoding: str) -> Table | None:
    if hasattr(source, "iloc"):
        source = from_pandas(source)
    if not isinstance(source, pl.DataFrame | pl.LazyFrame):
        return None
    return stacked(NAME, [piece_of(NAME, source.lazy())], Scratch())


def from_pandas(frame: Any) -> pl.DataFrame:
    if frame.columns.has_duplicates:
        raise InputError(f"{NAME} has two columns with one name. Rename one.")
    return pl.DataFrame([_column(str(name), cells) for name, cells in frame.items()])


def _column(name: str, cells: Any) -> pl.Series:
    """Column by column, because pl.from_pandas needs PyArrow for text, a 100 MB install."""
    values = cells.to_numpy()
    if values.dtype != object and cells.dtype.name != "category":
        return pl.Series(name, values, nan_to_null=True)
    series = pl.Series(name, cells.astype(object).where(cells.notna(), None).tolist(), strict=False)
    return series.cast(pl.String).cast(pl.Categorical) if cells.dtype == "category" else series
