"""What every source does: tidy each piece's names, and stack the pieces as one table."""

from collections.abc import Sequence

import polars as pl

from nextbest.errors import InputError, listing
from nextbest.scratch import Scratch
from nextbest.tables.layout import RESERVED, ROW
from nextbest.tables.table import Piece, Table, check_width, find_name, reading


def stacked(name: str, pieces: Sequence[Piece], scratch: Scratch) -> Table:
    """The `scratch` folder lasts as long as the table does."""
    with reading(name):
        frame = pl.concat(_aligned(pieces), how="vertical_relaxed").with_row_index(ROW)
        frame = frame.with_columns(pl.col(ROW).cast(pl.Int64))
        frame.collect_schema()
    if not any(piece.typed for piece in pieces) and len(frame.collect_schema()) > 2:
        # An empty line is no row. With one column, it is a missing value.
        frame = frame.filter(pl.any_horizontal(pl.exclude(ROW).cast(pl.String).str.contains(r"\S")))
    return Table(name, frame, tuple(pieces), scratch)


def piece_of(name: str, frame: pl.LazyFrame, header: list[str] | None = None) -> Piece:
    """Tidy the names, and drop columns that have none."""
    check_width(name, len(header or frame.collect_schema()))
    stored = frame.collect_schema().names()
    names = {old: new.strip() for old, new in zip(stored, header or stored, strict=False)}
    names = {old: new for old, new in names.items() if new and not new.startswith("Unnamed: ")}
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
    """Every file with the first one's columns, in its order."""
    first = pieces[0].frame.collect_schema()
    frames = []
    for piece in pieces:
        schema = piece.frame.collect_schema()
        own = {name: find_name(name, schema) for name in first}
        odd = [name for name in first if own[name] is None]
        if odd := odd + [name for name in schema if name not in own.values()]:
            raise InputError(
                f"{piece.name} and {pieces[0].name} disagree about the columns {listing(odd)}. "
                "Give every file the same columns, or read them apart."
            )
        frames.append(piece.frame.select(pl.col(str(own[name])).alias(name) for name in first))
        with reading(f"{piece.name}, beside {pieces[0].name},"):
            pl.concat([frames[0], frames[-1]], how="vertical_relaxed").collect_schema()
    return frames
