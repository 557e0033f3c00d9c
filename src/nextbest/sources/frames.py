"""A Polars or pandas frame as a piece of a table."""

from collections import Counter
from typing import Any

import numpy as np
import polars as pl

from nextbest.errors import InputError
from nextbest.sources.opening import Opening
from nextbest.sources.pieces import piece_of
from nextbest.sources.types import column_of
from nextbest.tables.table import Piece, reading

NAME = "the frame"


def open_frame(source: Any, opening: Opening) -> list[Piece] | None:
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        source = from_pandas(source)
    if not isinstance(source, pl.DataFrame | pl.LazyFrame):
        return None
    with reading(NAME):
        return [piece_of(NAME, source.lazy())]


def from_pandas(frame: Any) -> pl.DataFrame:
    for name, count in Counter(map(str, frame.columns)).items():
        if count > 1:
            raise InputError(f'{NAME} has two columns named "{name}". Rename one.')
    columns = [_column(str(name), cells) for name, cells in frame.items()]
    return pl.DataFrame(columns, height=len(frame))


def _column(name: str, cells: Any) -> pl.Series:
    """Column by column, because pl.from_pandas needs PyArrow for text, a 100 MB install."""
    if getattr(cells.dtype, "tz", None):
        return _column(name, cells.dt.tz_convert(None)).dt.replace_time_zone("UTC")
    if isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "biufmM":
        values = cells.to_numpy()
        if values.dtype.name.endswith("[s]"):  # Polars has no unit so coarse
            values = values.astype(f"{values.dtype.kind}8[ms]")
        return pl.Series(name, values, nan_to_null=True)
    # Through Python's integers: with one NA, NumPy would make floats of a whole column.
    series = column_of(name, cells.astype(object).where(cells.notna(), None).tolist())
    printable = not series.dtype.is_nested() and series.dtype not in (pl.Duration, pl.Binary)
    labels = cells.dtype == "category" and printable
    return series.cast(pl.String).cast(pl.Categorical) if labels else series
