"""One type for cells that came as several, without losing a digit.

Where no type holds them all, they become text, which tables/survey.py reads or refuses.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np
import polars as pl

from nextbest.tables.limits import MOST_EXACT

MOST_INTEGER = 2**127


def column_of(name: str, cells: Sequence[Any]) -> pl.Series:
    """From Python values, where None is missing."""
    types = set(map(type, cells)) - {type(None)}
    if any(issubclass(kind, np.ndarray | np.generic | tuple | set) for kind in types):
        cells = [_plain(cell) for cell in cells]
        types = set(map(type, cells)) - {type(None)}
    if types <= {int, float} and int in types:
        largest = max(abs(cell) for cell in cells if type(cell) is int)
        if float in types and largest < MOST_EXACT:
            return pl.Series(name, cells, pl.Float64)
        if float not in types and largest < MOST_INTEGER:
            return pl.Series(name, cells, pl.Int64 if largest < 2**63 else pl.Int128)
    elif len(types) <= 1 and not _mixes_zones(types, cells):
        with suppress(TypeError, ValueError, OverflowError, pl.exceptions.PolarsError):
            if (
                series := pl.Series(name, cells, strict=not types & {list, dict})
            ).dtype != pl.Object:
                return series
    return pl.Series(name, [None if cell is None else _text(cell) for cell in cells], pl.String)


def _plain(cell: Any) -> Any:
    if isinstance(cell, np.datetime64 | np.timedelta64):
        return cell.astype(f"{cell.dtype.kind}8[us]").item()
    if isinstance(cell, np.ndarray | np.generic):
        return cell.tolist()
    return list(cell) if isinstance(cell, tuple | set) else cell


def _mixes_zones(types: set[type], cells: Sequence[Any]) -> bool:
    timed = any(issubclass(kind, datetime) for kind in types)
    return timed and len({cell.tzinfo is None for cell in cells if cell is not None}) > 1


def _text(cell: Any) -> str:
    if isinstance(cell, list | dict | bool):
        return json.dumps(cell, default=str, skipkeys=True)
    return str(cell)


def alike(frames: Sequence[pl.LazyFrame]) -> list[pl.LazyFrame]:
    """Frames with the same names, changed so that stacking them relaxed loses nothing."""
    schemas = [frame.collect_schema() for frame in frames]
    changes: list[list[pl.Expr]] = [[] for _ in frames]
    for name in schemas[0]:
        dtypes = [schema[name] for schema in schemas]
        if len(kinds := set(dtypes) - {pl.Null()}) <= 1:
            continue
        families = set(map(_family, kinds))
        as_text = len(families) > 1 or (families == {"number"} and _too_fine(name, frames, dtypes))
        for change, dtype in zip(changes, dtypes, strict=True):
            if as_text:
                change.append(text_of(name, dtype))
            elif dtype == pl.Float32:  # widened as it prints, or its 9.9 would not be the others'
                change.append(pl.col(name).cast(pl.String).cast(pl.Float64))
            elif families == {"zoned"} and dtype != pl.Null:
                change.append(pl.col(name).dt.convert_time_zone("UTC"))
    return [frame.with_columns(change) for frame, change in zip(frames, changes, strict=True)]


def _family(dtype: pl.DataType) -> object:
    if dtype.is_numeric() or dtype == pl.Boolean:
        return "number"
    if dtype in (pl.Date, pl.Datetime):
        return "zoned" if getattr(dtype, "time_zone", None) else "naive"
    if dtype in (pl.List, pl.Array):
        return "list"
    return "text" if dtype in (pl.String, pl.Categorical, pl.Enum) else dtype.base_type()


def _too_fine(name: str, frames: Sequence[pl.LazyFrame], dtypes: Sequence[pl.DataType]) -> bool:
    """Whether there are floats beside integers that they cannot hold."""
    size = pl.col(name).cast(pl.Float64).abs().max()
    return any(dtype.is_float() for dtype in dtypes) and any(
        (frame.select(size).collect(engine="streaming").item() or 0) >= MOST_EXACT
        for frame, dtype in zip(frames, dtypes, strict=True)
        if dtype.is_integer()
    )


def text_of(name: str, dtype: pl.DataType) -> pl.Expr:
    """A column as text that reads back as the same values. What is nested becomes JSON."""
    cell = pl.col(name)
    if dtype.is_nested():
        text = pl.struct(cell.alias("_")).struct.json_encode()
        return pl.when(cell.is_not_null()).then(text.str.slice(5).str.head(-1)).alias(name)
    if dtype == pl.Binary:
        return cell.bin.encode("hex")
    return cell.dt.to_string() if dtype in (pl.Duration, pl.Time) else cell.cast(pl.String)
