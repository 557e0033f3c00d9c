"""Write a table, a batch at a time, in the format that its name asks for."""

import csv
import gzip
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import polars as pl

from nextbest.errors import InputError
from nextbest.files import PathLike, Scratch, replacing
from nextbest.outputs import check_file
from nextbest.sources.formats import DELIMITED, JSON_LINES, PARQUET, format_of
from nextbest.sources.pieces import spooled, text_of

MOST_HEADER = 10_000_000  # characters that are read of a file that is in the way
_NUMBER = r"^ *[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?$"
# Spreadsheets pass over white space and control characters, and some take full-width signs.
_FORMULA = r"^([\t\r]|[\s\p{Cc}\p{Cf}]*[=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}])"


def check_table(
    path: PathLike, is_earlier: Callable[[list[str]], bool], reads: Iterable[Any] = ()
) -> Path:
    """As `outputs.check_file`. `is_earlier` tells an earlier output by the names of its columns."""
    if format_of(Path(path)) not in DELIMITED | JSON_LINES | PARQUET:
        raise InputError(f"{path} cannot be written. Name a .csv, .tsv, .parquet or .jsonl file.")
    return check_file(path, lambda there: is_earlier(_columns_of(there)), reads)


def is_earlier_list(now: Sequence[str], there: Sequence[str]) -> bool:
    """By their columns: it ends with the answers, and has no other that the new list lacks."""
    added = "score.", "effect."
    plain = [n for n in there if n not in ("arm", "explanation") and not n.startswith(added)]
    return plain[-2:] == ["action", "probability"] and set(plain) <= set(now)


def _columns_of(path: Path) -> list[str]:
    """Empty for a file that `write_table` cannot have written."""
    with suppress(OSError, EOFError, ValueError, TypeError, csv.Error, pl.exceptions.PolarsError):
        if format_of(path) in PARQUET:
            return list(pl.read_parquet_schema(path))
        with _opener(path)(path, "rt", encoding="utf-8") as file:
            first = file.readline(MOST_HEADER)
        if format_of(path) in JSON_LINES:
            return list(json.loads(first))
        return next(csv.reader([first], delimiter=_separator(path)))
    return []


def _opener(path: Path) -> Any:
    return gzip.open if path.suffix.lower() == ".gz" else open


def _separator(path: Path) -> str:
    return "\t" if format_of(path) in (".tsv", ".tab") else ","


def write_table(batches: Iterable[pl.DataFrame], path: Path | None = None) -> None:
    """Write batches in the format that the path asks for, or else as CSV on standard output."""
    if path is None or format_of(path) not in PARQUET:
        batches = (batch.with_columns(pl.selectors.binary().bin.encode("hex")) for batch in batches)
    if path is None:
        _write_delimited(batches, sys.stdout.buffer, ",")
        return
    kind, scratch = format_of(path), Scratch()
    with replacing(path) as draft, _opener(path)(draft, "wb") as file:
        if kind in PARQUET:
            spooled(batches, scratch).sink_parquet(file)
        elif kind in JSON_LINES:
            file.writelines(batch.write_ndjson().encode() for batch in batches)
        else:
            _write_delimited(batches, file, _separator(path))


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
    formula = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
    return pl.when(~formula).then(text).otherwise("'" + text)
