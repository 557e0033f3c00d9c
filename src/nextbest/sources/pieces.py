"""What every source does: tidy each piece's names, and stack the pieces as one table."""

import re
from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from nextbest.errors import InputError, listing
from nextbest.sources.opening import Opening
from nextbest.sources.types import alike
from nextbest.tables.layout import RESERVED, ROW
from nextbest.tables.table import Piece, Table, check_width, fold, reading

# What pandas calls an index, or a column, that had no name.
UNNAMED = re.compile(r"|Unnamed: .*|__index_level_\d+__|__null_dask_index__", re.DOTALL)


def stacked(name: str, pieces: Sequence[Piece], opening: Opening) -> Table:
    """The scratch folder lasts as long as the table does."""
    if not (pieces := [piece for piece in pieces if not piece.empty]):
        raise InputError(f"{name} is empty. A table needs a header and at least one row.")
    with reading(name):
        frame = pl.concat(_aligned(pieces), how="vertical_relaxed").with_row_index(ROW)
        frame = frame.with_columns(pl.col(ROW).cast(pl.Int64))
        schema = frame.collect_schema()
    table = Table(name, frame, tuple(pieces), opening.scratch)
    if opening.blank_rows:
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
