"""Vectors and structs that a CSV or a database holds as text."""

from collections.abc import Iterable

import polars as pl

from nextbest.errors import InputError
from nextbest.tables.spellings import NO_VALUE, tidy
from nextbest.tables.table import Table

PREVIEW_ROWS = 1_000
_NUMBER = r"(-?\d+\.?\d*([eE][+-]?\d+)?|null|nan|NaN|None)"
VECTOR = rf"^\[\s*({_NUMBER}[\s,]*)*\]$"
STRUCT = r'^\{\s*["}]'


def printed_columns(
    table: Table, needed: Iterable[str], whole: set[str | None]
) -> tuple[list[str], list[str]]:
    """The text columns that hold vectors, and those that hold JSON objects."""
    needed = set(needed)
    texts = [n for n, t in table.schema.items() if t == pl.String and n not in whole | needed]
    if not texts:
        return [], []
    preview = table.collect(
        table.frame.select(tidy(pl.col(n), NO_VALUE) for n in texts).head(PREVIEW_ROWS)
    )
    vectors, structs = [], []
    for cells in map(pl.Series.drop_nulls, preview):
        if f"{cells.name}.0" in needed:
            vectors.append(cells.name)
        elif cells.is_empty() or cells[0][0] not in "[{":
            continue
        elif cells.str.contains(VECTOR).all() and cells.str.contains(r"\d[.eE]").any():
            vectors.append(cells.name)  # whole numbers are ids, as they are in a list
        elif cells.str.contains(STRUCT).all():
            structs.append(cells.name)
    return vectors, structs


def places(name: str) -> pl.Expr:
    """A vector's places as text, from JSON, from NumPy's print, or from 0.5|1.5."""
    inner = tidy(pl.col(name), NO_VALUE).str.strip_chars("'[] \n")
    return inner.str.replace_all(r"\s*[,|]\s*|\s+", "|").str.split("|")


def decoded(table: Table, name: str) -> pl.Expr:
    """JSON objects as a struct with every field that any of them has."""
    text, shapes = tidy(pl.col(name), NO_VALUE), []
    for batch in table.batches(table.frame.select(text), "Reading JSON"):
        try:
            cells = batch.to_series().str.json_decode(infer_schema_length=None)
        except pl.exceptions.PolarsError:
            raise InputError(
                f'{table.name}: "{name}" holds JSON objects, but not in every row. '
                "Correct the column, or leave it out with --ignore."
            ) from None
        shapes.append(cells.clear().to_frame())
    return text.str.json_decode(pl.concat(shapes, how="vertical_relaxed").schema[name])
