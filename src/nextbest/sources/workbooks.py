"""The first visible sheet of a workbook, as text.py gives a text file."""

import re
from bisect import bisect_left
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from nextbest.errors import InputError
from nextbest.sources.text import PREVIEW_ROWS, Sheet, header_row, refuse_total

# A time of day is stored as a share of a day, and so is read as a moment on the calendar's day 0.
# Workbooks have two calendars. For each: day 0, and how far past it a time such as 24:00 may be.
DAY_ZERO = {datetime(1899, 12, 31): timedelta(days=59), datetime(1904, 1, 1): timedelta(days=1)}


def scan_workbook(path: Path, name: str) -> Sheet:
    import fastexcel

    try:
        book = fastexcel.read_excel(path)
        sheets = (
            book.load_sheet(n, header_row=None, skip_rows=0, dtypes="string")
            for n in book.sheet_names
        )
        if (sheet := next((each for each in sheets if each.visible == "visible"), None)) is None:
            raise InputError(f"{name} has no visible sheet. Unhide the one that holds the table.")
        top = pl.DataFrame(sheet).head(PREVIEW_ROWS).cast(pl.String).fill_null("").rows()
        above = header_row(top, name) + 1
        texts = _below(book, sheet.name, above, dtypes="string")
        typed = _typed(name, book, sheet, above, {})
    except fastexcel.FastExcelError as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{name} is not a readable workbook ({cause}). Save it again.") from None
    rows = pl.DataFrame([_with_words(_as_time(a), b) for a, b in zip(typed, texts, strict=True)])
    printable = rows.tail(1).select(~pl.selectors.duration())
    for last in printable.cast(pl.String).fill_null("").rows():
        refuse_total(name, top[above:], last)
    return Sheet(rows.lazy(), list(top[above - 1]), above)


def _below(book: Any, sheet: str, above: int, **options: Any) -> pl.DataFrame:
    return pl.DataFrame(
        book.load_sheet(sheet, header_row=None, skip_rows=above, schema_sample_rows=None, **options)
    )


def _typed(name: str, book: Any, sheet: Any, above: int, dtypes: dict[str, str]) -> pl.DataFrame:
    """`dtypes` settles the columns that fastexcel could not type by itself."""
    import fastexcel

    load = partial(_below, book, sheet.name, above, dtypes=dtypes or None)
    try:
        return load()
    except fastexcel.FastExcelError as error:
        if not (column := re.search(r"__UNNAMED__(\d+)", str(error))) or column[0] in dtypes:
            raise
        if re.search(r"\{(Duration, String|String, Duration)\}", str(error)):
            return _typed(name, book, sheet, above, dtypes | {column[0]: "duration"})
        letters = _letters(sheet.selected_columns[int(column[1])].absolute_index)
        row = above + _rows_until(error, load, sheet.height - above)
        fault = "holds another kind of value than the cells above it"
        if formula := re.search(r"cell error: (.*)", str(error)):
            fault = f"is {formula[1]}, a formula's error"
        raise InputError(f"{name}, row {row:,}: cell {letters}{row} {fault}. Correct it.") from None


def _rows_until(error: Exception, load: Callable[..., object], most: int) -> int:
    """The fewest rows that give this error. fastexcel names only the column."""

    def fails(rows: int) -> bool:
        try:
            load(n_rows=rows)
        except type(error) as found:
            return str(found).splitlines()[-1] == str(error).splitlines()[-1]
        return False

    return bisect_left(range(most), True, 1, key=fails)


def _letters(column: int) -> str:
    """A for 0, and AA for 26."""
    return (_letters(column // 26 - 1) if column >= 26 else "") + chr(ord("A") + column % 26)


def _as_time(cells: pl.Series) -> pl.Series:
    """Times of day as such, and not as moments in 1899."""
    if cells.dtype == pl.String:
        return cells.str.replace(r"^(1899-12-31|1904-01-01) (\d\d:)", "${2}")
    if cells.dtype == pl.Datetime and cells.count():
        for zero, reach in DAY_ZERO.items():
            since = (cells - zero).drop_nulls()
            today = since.is_between(timedelta(0), timedelta(days=1), closed="left")
            if today.all():
                return cells.dt.time()
            if today.any() and (since <= reach).all():
                return cells - zero
    return cells


def _with_words(typed: pl.Series, texts: pl.Series) -> pl.Series:
    """Among numbers, fastexcel drops words such as None, which may be labels. Its text rounds."""
    if typed.null_count() <= texts.null_count():
        return typed
    if typed.dtype == pl.Duration:
        typed = typed.dt.total_milliseconds() / 1000
    return pl.select(pl.coalesce(typed.cast(pl.String), texts)).to_series()
