"""Write a table, a batch at a time, in the format that its name asks for."""

import gzip
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import polars as pl

from nextbest.errors import InputError
from nextbest.files import replacing
from nextbest.scratch import Scratch
from nextbest.sources.formats import DELIMITED, JSON_LINES, PARQUET, format_of
from nextbest.sources.types import text_of

_NUMBER = r"^[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?$"


def check_writable(path: Path) -> None:
    if path.is_dir() or format_of(path) not in DELIMITED | JSON_LINES | PARQUET:
        raise InputError(f"{path} cannot be written. Name a .csv, .tsv, .parquet or .jsonl file.")


def write_table(batches: Iterable[pl.DataFrame], path: Path | None = None) -> None:
    """Without a path, as CSV on standard output."""
    if path is None or format_of(path) not in PARQUET:
        batches = (batch.with_columns(pl.selectors.binary().bin.encode("hex")) for batch in batches)
    if path is None:
        _write_delimited(batches, sys.stdout.buffer, ",")
        return
    check_writable(path)
    kind = format_of(path)
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with replacing(path) as draft, opener(draft, "wb") as file:
        if kind in PARQUET:
            _write_parquet(batches, file)
        elif kind in JSON_LINES:
            file.writelines(batch.write_ndjson().encode() for batch in batches)
        else:
            _write_delimited(batches, file, "\t" if kind in (".tsv", ".tab") else ",")


def _write_parquet(batches: Iterable[pl.DataFrame], file: IO[bytes]) -> None:
    scratch, pieces = Scratch(), []
    for batch in batches:
        batch.write_ipc(piece := scratch.file(".arrow"))
        pieces.append(piece)
    pl.scan_ipc(pieces).sink_parquet(file)


def _write_delimited(batches: Iterable[pl.DataFrame], file: IO[bytes], separator: str) -> None:
    for index, batch in enumerate(batches):
        flat = batch.select(_as_cell(name, kind) for name, kind in batch.schema.items())
        flat.columns = pl.select(_defused(pl.lit(pl.Series(flat.columns)))).to_series().to_list()
        file.write(flat.write_csv(include_header=not index, separator=separator).encode())
    file.flush()


def _as_cell(name: str, kind: pl.DataType) -> pl.Expr:
    cell = pl.col(name)
    if kind in (pl.List, pl.Array) and not kind.inner.is_nested():  # type: ignore[attr-defined]
        items = cell.cast(pl.List(pl.String))
        plain = (
            items.list.eval(pl.element().str.contains(r"[|\[]").fill_null(True)).list.any().not_()
        )
        return pl.when(plain).then(_defused(items.list.join("|"))).otherwise(text_of(name, kind))
    if kind.is_nested() or kind == pl.Duration:
        return text_of(name, kind)
    if kind in (pl.String, pl.Categorical, pl.Enum):
        return _defused(cell.cast(pl.String))
    return cell


def _defused(text: pl.Expr) -> pl.Expr:
    """A spreadsheet would run text that starts like a formula; an apostrophe keeps it text."""
    formula = text.str.contains(r"^[=+\-@\t\r]") & ~text.str.contains(_NUMBER)
    return pl.when(~formula).then(text).otherwise("'" + text)
