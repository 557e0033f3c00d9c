"""What every source shares: its options, its name, and how its pieces are stacked as one table.

Columns that came with several types get one that loses no digit. A Polars or pandas frame is the
simplest source, and is opened here.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from nextbest.data.layout import MOST_EXACT, RESERVED, ROW
from nextbest.data.table import Piece, Table, check_width, fold, reading
from nextbest.errors import InputError, listing
from nextbest.files import Scratch
from nextbest.journal.format import json_cells

_SCHEME = re.compile(r"(?:jdbc:)?([a-z][a-z0-9]+)(?:\+\w+)?://", re.IGNORECASE)
# Up to the last @ before any settings, since people leave / and @ in a password unescaped.
_IN_ADDRESS = re.compile(
    r"(?<=:/)(?P<before>/?[^:/]*:)(?P<secret>((?!/[^/?@]*\?\w+=).)*)(?=@)", re.DOTALL
)
# A key is a secret only among a URL's settings: store_key=5/ is an ordinary folder.
_IN_SETTING = re.compile(
    r"(?P<before>(password|pwd|secret|[?&;][\w-]*(token|signature|sig|key))\s*=\s*)"
    r"(?P<secret>'[^']*'|[^&\s]*)",
    re.IGNORECASE,
)

MOST_INTEGER = 2**127

# What pandas calls an index, or a column, that had no name.
UNNAMED = re.compile(r"|Unnamed: .*|__index_level_\d+__|__null_dask_index__", re.DOTALL)

NAME = "the frame"


@dataclass(frozen=True)
class ReadOptions:
    encoding: str = "utf-8"
    query: str | None = None
    blank_rows: bool = False  # whether a row of blank cells counts, as it must for `predict`
    several: bool = False  # whether there are other sources; a shell makes many of one glob
    root: Path | None = None  # the folder that they all are partitions of
    scratch: Scratch = field(default_factory=Scratch)


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def scheme_of(source: Any) -> str | None:
    """Return a URL's scheme, without the driver that SQLAlchemy's form names."""
    found = _SCHEME.match(source) if isinstance(source, str) else None
    return found[1].lower() if found else None


def shown(source: Any) -> str:
    """A source's name for messages and reports, which never holds a password."""
    return _IN_ADDRESS.sub(r"\g<before>***", _IN_SETTING.sub(r"\g<before>***", str(source)))


def passwords_in(url: str) -> list[str]:
    found = (match for each in (_IN_ADDRESS, _IN_SETTING) for match in each.finditer(url))
    return [match["secret"] for match in found if match["secret"]]


def column_of(name: str, cells: Sequence[Any]) -> pl.Series:
    """Make a column of Python values, where None is missing."""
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


def spooled(batches: Iterable[pl.DataFrame], scratch: Scratch) -> pl.LazyFrame:
    """One or more batches as a frame on the disk. All must come, so no part passes for a whole."""
    copies = []
    for batch in batches:
        batch.write_ipc(path := scratch.file(".arrow"), compression="lz4")
        copies.append(pl.scan_ipc(path, glob=False))
    return pl.concat(alike(copies), how="vertical_relaxed")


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
        return json_cells(cell).alias(name)
    if dtype == pl.Binary:
        return cell.bin.encode("hex")
    return cell.dt.to_string() if dtype in (pl.Duration, pl.Time) else cell.cast(pl.String)


def stacked(name: str, pieces: Sequence[Piece], options: ReadOptions) -> Table:
    """The scratch folder lasts as long as the table does."""
    if not (pieces := [piece for piece in pieces if not piece.empty]):
        raise InputError(f"{name} is empty. A table needs a header and at least one row.")
    with reading(name):
        frame = pl.concat(_aligned(pieces), how="vertical_relaxed").with_row_index(ROW)
        frame = frame.with_columns(pl.col(ROW).cast(pl.Int64))
        schema = frame.collect_schema()
    table = Table(name, frame, tuple(pieces), options.scratch)
    if options.blank_rows:
        starts = zip(table.starts, pieces, strict=True)
        gaps = [start + gap for start, piece in starts for gap in piece.gaps]
        return replace(table, frame=frame.filter(~pl.col(ROW).is_in(gaps))) if gaps else table
    if all(piece.typed for piece in pieces) or len(schema) <= 2:
        return table  # with one column, an empty line is a missing value
    filled = (
        pl.col(name).str.contains(r"\S") if dtype == pl.String else pl.col(name).is_not_null()
        for name, dtype in table.schema.items()
    )
    return replace(table, frame=frame.filter(pl.any_horizontal(filled)))


def piece_of(name: str, frame: pl.LazyFrame, header: list[str] | None = None) -> Piece:
    """Tidy the names, and drop columns that have none."""
    check_width(name, len(header or frame.collect_schema()))
    stored = frame.collect_schema().names()
    names = {old: new.strip() for old, new in zip(stored, header or stored, strict=False)}
    names = {old: new for old, new in names.items() if not UNNAMED.fullmatch(new)}
    seen: set[str] = set()
    for new in names.values():
        if new in seen:
            raise InputError(f'{name} has two columns named "{new}". Rename one.')
        if RESERVED.fullmatch(new):
            raise InputError(f'{name}: "{new}" cannot be a column\'s name. Rename it.')
        seen.add(new)
    rows = frame.select(pl.len()).collect(engine="streaming").item()
    return Piece(name, frame.select(pl.col(old).alias(new) for old, new in names.items()), rows)


def _aligned(pieces: Sequence[Piece]) -> list[pl.LazyFrame]:
    """Every piece with the same columns, named and ordered as they first came."""
    homes: dict[str, Piece] = {}  # the first piece that has each column
    renamed = []
    for piece in pieces:
        own = piece.frame.collect_schema().names()
        spare = {fold(name): name for name in homes.keys() - set(own)}
        names = {name: name if name in homes else spare.pop(fold(name), name) for name in own}
        homes |= {name: piece for name in names.values() if name not in homes}
        renamed.append({new: pl.col(old) for old, new in names.items()})
    for piece, columns in reversed(list(zip(pieces, renamed, strict=True))):
        if (lacking := [name for name in homes if name not in columns]) and not piece.sparse:
            other = homes[lacking[0]]
            odd = renamed[pieces.index(other)].keys() ^ columns.keys()
            raise InputError(
                f"{piece.name} and {other.name} disagree about the columns "
                f"{listing(name for name in homes if name in odd)}. "
                "Give every file the same columns, or read them apart."
            )
    frames = alike(
        [
            piece.frame.with_columns(columns.get(n, pl.lit(None)).alias(n) for n in homes).select(
                homes.keys()
            )
            for piece, columns in zip(pieces, renamed, strict=True)
        ]
    )
    for piece, frame in zip(pieces[1:], frames[1:], strict=True):
        with reading(f"{piece.name}, beside {pieces[0].name},"):
            pl.concat([frames[0], frame], how="vertical_relaxed").collect_schema()
    return frames


def open_frame(source: Any, options: ReadOptions) -> list[Piece] | None:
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
